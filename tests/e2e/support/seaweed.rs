//! A real S3 server, SeaweedFS, that checks every signature. It has one bucket, `files`, which holds `welcome`.

use std::fs;
use std::net::SocketAddr;
use std::sync::Arc;

use serde_json::json;
use tempfile::TempDir;
use tokio::net::TcpStream;

use super::daemon::{Daemon, Reserved, Shared, program};
use super::process::Output;
use super::{Home, SECRET, command, eventually, fixture, python, run};

const PORTS: [&str; 9] = [
    "s3.port",
    "s3.port.https",
    "s3.port.grpc",
    "master.port",
    "master.port.grpc",
    "volume.port",
    "volume.port.grpc",
    "filer.port",
    "filer.port.grpc",
];
const AMAZON: &str = "s3.eu-west-1.amazonaws.com";

pub struct Seaweed {
    clear_text: SocketAddr,
    tls: SocketAddr,
    ports: [Reserved; PORTS.len()],
    daemon: Daemon,
}

impl Seaweed {
    /// Its secret key is [`SECRET`].
    pub const KEY_ID: &str = "AKIAREALREALREALREAL";

    /// Uploads stall for its first 15 seconds, so tests that overlap share one server. It ends with the last of them.
    pub async fn shared() -> Arc<Self> {
        static RUNNING: Shared<Seaweed> = Shared::new();
        RUNNING.get_or(Self::launch()).await
    }

    async fn launch() -> Self {
        let root = TempDir::new().unwrap();
        let names = ["s3.test".to_owned(), AMAZON.to_owned(), format!("files.{AMAZON}")];
        let made = rcgen::generate_simple_self_signed(names).unwrap();
        let credentials = [json!({"accessKey": Self::KEY_ID, "secretKey": SECRET})];
        let identities = json!({"identities": [{"name": "agent", "credentials": credentials, "actions": ["Admin"]}]});
        fs::write(root.path().join("s3.json"), identities.to_string()).unwrap();
        fs::write(root.path().join("cert.pem"), made.cert.pem()).unwrap();
        fs::write(root.path().join("key.pem"), made.signing_key.serialize_pem()).unwrap();

        let flags = "-logtostderr server -dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false
            -master.peers=none -volume.minFreeSpace=0 -filer.localSocket=filer.sock -s3 -s3.localSocket=s3.sock
            -s3.port.iceberg=0 -s3.config=s3.json -s3.cert.file=cert.pem -s3.key.file=key.pem";
        let ports = PORTS.map(|_| Reserved::any());
        let mut weed = command(program("weed"), root.path());
        weed.args(flags.split_whitespace()).arg(format!("-s3.domainName={AMAZON}"));
        weed.args(PORTS.iter().zip(&ports).map(|(flag, port)| format!("-{flag}={}", port.addr.port())));
        // One volume at a time, not seven.
        weed.env("WEED_MASTER_VOLUME_GROWTH_COPY_1", "1");
        let daemon = Daemon::start("SeaweedFS", weed, root, "added volume server").await;

        let server = Self { clear_text: ports[0].addr, tls: ports[1].addr, ports, daemon };
        for addr in [server.clear_text, server.tls] {
            eventually("SeaweedFS to listen", async || TcpStream::connect(addr).await.ok()).await;
        }
        server.directly(Self::KEY_ID, SECRET, &["prepare"]).await.ok();
        server
    }

    /// A home that finds this server at `s3.test`, with and without TLS, and under all of Amazon's names.
    pub fn home(&self, policy: &str) -> Home {
        let home = Home::new(policy).without_library_logs().resolving("s3.test:80", self.clear_text);
        home.write("origins.pem", fs::read(self.daemon.path("cert.pem")).unwrap());
        home.resolving("s3.test:443", self.tls).resolving("*.amazonaws.com:443", self.tls)
    }

    /// Runs `aws_client.py` with these keys, not through the proxy.
    pub async fn directly(&self, key_id: &str, secret_key: &str, args: &[&str]) -> Output {
        let mut client = command(python(), self.daemon.root.path());
        client.env("AWS_ACCESS_KEY_ID", key_id).env("AWS_SECRET_ACCESS_KEY", secret_key);
        client.env("AWS_EC2_METADATA_DISABLED", "true").arg(fixture("aws_client.py"));
        run(client.arg(format!("http://{}", self.clear_text)).args(args), "").await
    }
}

impl Drop for Seaweed {
    /// No flag moves these sockets into the scratch folder.
    fn drop(&mut self) {
        for (flag, port) in PORTS.iter().zip(&self.ports) {
            if let Some(part) = flag.strip_suffix(".port.grpc") {
                fs::remove_file(format!("/tmp/seaweedfs-{part}-grpc-{}.sock", port.addr.port())).ok();
            }
        }
    }
}
