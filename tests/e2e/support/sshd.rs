//! A real `sshd` at `build.test`, whose only account is `deploy`.

use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use super::daemon::{Daemon, Reserved};
use super::{command, run};

/// In namespaces of its own, sshd has the test's accounts, and needs no privileges whoever runs the tests.
const LAUNCH: &str = r#"
    mount --bind passwd /etc/passwd
    exec unshare --map-user=1000 --map-group=1000 "$(PATH=$PATH:/usr/sbin command -v sshd)" -De -f sshd_config"#;

pub struct Sshd {
    pub addr: SocketAddr,
    daemon: Daemon,
}

impl Sshd {
    pub async fn start() -> Self {
        let (root, port) = (TempDir::new().unwrap(), Reserved::any());
        let (folder, addr) = (root.path().display(), port.addr);
        let settings = format!(
            "ListenAddress {addr}
            HostKey {folder}/host
            AuthorizedKeysFile {folder}/authorized_keys
            AuthenticationMethods publickey
            DisableForwarding yes
            PidFile none
            StrictModes no
            Subsystem sftp internal-sftp
            "
        );
        fs::write(root.path().join("sshd_config"), settings).unwrap();
        fs::write(root.path().join("passwd"), format!("deploy:x:1000:1000::{folder}:/bin/sh\n")).unwrap();
        generate(root.path(), "host", "-t ed25519").await;

        let mut sshd = command("unshare", root.path());
        sshd.args(["-Urm", "sh", "-ec", LAUNCH]);
        Self { addr, daemon: Daemon::start("sshd", sshd, root, "Server listening").await }
    }

    /// Makes the one key that the account accepts from now on, and returns it. `flags` are for `ssh-keygen`.
    pub async fn new_key(&self, flags: &str) -> String {
        generate(self.daemon.root.path(), "key", flags).await;
        fs::rename(self.path("key.pub"), self.path("authorized_keys")).unwrap();
        let key = fs::read_to_string(self.path("key")).unwrap();
        fs::remove_file(self.path("key")).unwrap();
        key
    }

    /// The accepted key's type and public half.
    pub fn public_key(&self) -> String {
        fs::read_to_string(self.path("authorized_keys")).unwrap().trim().to_owned()
    }

    /// A line for `known_hosts`.
    pub fn known_host(&self) -> String {
        format!("build.test {}", fs::read_to_string(self.path("host.pub")).unwrap())
    }

    /// A path in the account's home.
    pub fn path(&self, file: &str) -> PathBuf {
        self.daemon.path(file)
    }

    pub fn logins(&self) -> usize {
        self.daemon.log().matches("Accepted publickey for deploy").count()
    }
}

async fn generate(folder: &Path, file: &str, flags: &str) {
    let mut keygen = command("ssh-keygen", folder);
    run(keygen.args(["-q", "-N", "", "-C", "", "-f", file]).args(flags.split(' ')), "").await.ok();
}
