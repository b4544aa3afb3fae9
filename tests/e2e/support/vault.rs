//! A real Vault in development mode, with KV version 2 mounted at `secret`.

use tempfile::TempDir;

use super::daemon::{Daemon, Reserved, program};
use super::{OTHER_SECRET, command, run};

pub struct Vault {
    pub url: String,
    daemon: Daemon,
}

impl Vault {
    /// One of the canaries, so that it is searched for like any secret.
    pub const TOKEN: &str = OTHER_SECRET;

    pub async fn start() -> Self {
        // Vault also takes the next port, for its cluster.
        let pair = |_| {
            let api = Reserved::any();
            Some((Reserved::port(api.addr.port().checked_add(1)?).ok()?, api))
        };
        let (_cluster, api) = (0..100).find_map(pair).expect("two free ports in a row");
        let root = TempDir::new().unwrap();
        let mut server = command(program("vault"), root.path());
        server.args(["server", "-dev", "-dev-no-store-token"]).env("CHECKPOINT_DISABLE", "1");
        server.env("VAULT_DEV_ROOT_TOKEN_ID", Self::TOKEN).env("VAULT_DEV_LISTEN_ADDRESS", api.addr.to_string());
        Self { url: format!("http://{}", api.addr), daemon: Daemon::start("Vault", server, root, "Root Token:").await }
    }

    /// Runs Vault's own client as the root user.
    pub async fn cli(&self, args: &[&str]) -> String {
        let mut client = command(program("vault"), self.daemon.root.path());
        client.env("VAULT_ADDR", &self.url).env("VAULT_TOKEN", Self::TOKEN).env("CHECKPOINT_DISABLE", "1");
        run(client.args(args), "").await.ok()
    }
}
