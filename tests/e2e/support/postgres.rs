//! PostgreSQL clusters in scratch folders, and a database in one for each store.

use std::fs;
use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};

use tempfile::TempDir;

use super::daemon::Reserved;
use super::{OTHER_SECRET, PKI, lossy};

const NOBODY: u32 = 65534;

/// A canary, so every test notices if it reaches a log or an error.
const PASSWORD: &str = OTHER_SECRET;

/// A node takes up to 10 connections. Without fsync, a commit still outlives a crash of the server.
const SETTINGS: &str = "
listen_addresses = '127.0.0.1'
unix_socket_directories = ''
max_connections = 1000
shared_buffers = '64MB'
dynamic_shared_memory_type = mmap
fsync = off
";

/// Its input closes when the cluster is dropped or the tests end, however they end.
const WATCHDOG: &str = r#"read -r _; pg_ctl stop --mode immediate; rm -rf "$1""#;

/// Debian keeps the server's programs off `PATH`, in a folder for each version.
static PATH: LazyLock<String> = LazyLock::new(|| {
    let folders = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().map(|entry| entry.unwrap().path());
    let newest = folders.filter(|folder| folder.join("bin/initdb").exists()).max();
    newest.map(|folder| format!("{}/bin:", folder.display())).unwrap_or_default() + &std::env::var("PATH").unwrap()
});

pub struct Cluster {
    root: PathBuf,
    port: Reserved,
    databases: AtomicUsize,
    watchdog: Child,
}

impl Cluster {
    /// For the tests that leave it running.
    pub fn shared() -> Arc<Self> {
        static SHARED: LazyLock<Arc<Cluster>> = LazyLock::new(Cluster::private);
        SHARED.clone()
    }

    pub fn private() -> Arc<Self> {
        let (root, port) = (TempDir::new().unwrap().keep(), Reserved::any());
        if rustix::process::geteuid().is_root() {
            chown(&root, Some(NOBODY), Some(NOBODY)).unwrap();
        }
        let mut watchdog = unprivileged("sh", &root);
        watchdog.args(["-c", WATCHDOG, "sh"]).arg(&root).process_group(0);
        let watchdog = watchdog.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        let cluster = Self { root, port, databases: AtomicUsize::new(0), watchdog };

        fs::write(cluster.root.join("password"), PASSWORD).unwrap();
        let flags = "--username=keyward --pwfile=password --auth=scram-sha-256 --encoding=UTF8 --no-locale --no-sync";
        cluster.run("initdb", &Vec::from_iter(flags.split(' ')));
        let settings = format!("{SETTINGS}port = {}\n", cluster.port.addr.port());
        fs::write(cluster.root.join("data/postgresql.conf"), settings).unwrap();
        cluster.run("pg_ctl", &["start", "--log", "log"]);
        Arc::new(cluster)
    }

    pub fn database(self: &Arc<Self>) -> Arc<Database> {
        let name = format!("store{}", self.databases.fetch_add(1, Ordering::Relaxed));
        self.run("createdb", &[&name]);
        Arc::new(Database { cluster: self.clone(), name })
    }

    pub async fn start(self: &Arc<Self>) {
        self.run_aside("pg_ctl", &["start", "--log", "log"]).await;
    }

    /// `mode` is `fast`, or `immediate` for a crash.
    pub async fn stop(self: &Arc<Self>, mode: &'static str) {
        self.run_aside("pg_ctl", &["stop", "--mode", mode]).await;
    }

    /// With the origins' certificate.
    pub async fn require_tls(self: &Arc<Self>) {
        self.stop("fast").await;
        let script = r#"umask 077; cd data; echo "$1" > server.crt; echo "$2" > server.key
            echo 'ssl = on' >> postgresql.conf; echo 'hostssl all all all scram-sha-256' > pg_hba.conf"#;
        self.run("sh", &["-ec", script, "sh", &PKI.cert, &PKI.key]);
        self.start().await;
    }

    /// Copies the files of a stopped cluster.
    pub fn snapshot(&self) {
        self.run("cp", &["-a", "data", "snapshot"]);
    }

    /// Puts a stopped cluster back to its snapshot.
    pub fn rewind(&self) {
        self.run("sh", &["-ec", "rm -r data; mv snapshot data"]);
    }

    /// Lets the test's own clients and origins go on meanwhile.
    async fn run_aside(self: &Arc<Self>, program: &'static str, args: &[&'static str]) {
        let (cluster, args) = (self.clone(), args.to_vec());
        tokio::task::spawn_blocking(move || cluster.run(program, &args)).await.unwrap();
    }

    fn run(&self, program: &str, args: &[&str]) -> String {
        let output = self.command(program).args(args).output();
        let output =
            output.unwrap_or_else(|error| panic!("cannot run {program}, which scripts/test installs: {error}"));
        let log = || fs::read_to_string(self.root.join("log")).unwrap_or_default();
        assert!(output.status.success(), "{program}: {}\n{}", lossy(&output.stderr), log());
        lossy(&output.stdout)
    }

    fn command(&self, program: &str) -> Command {
        let mut command = unprivileged(program, &self.root);
        command.envs([("PGHOST", "127.0.0.1"), ("PGUSER", "keyward"), ("PGPASSWORD", PASSWORD)]);
        command.env("PGPORT", self.port.addr.port().to_string());
        command
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        // Waiting closes its input.
        self.watchdog.wait().ok();
    }
}

/// PostgreSQL refuses to run as root.
fn unprivileged(program: &str, root: &Path) -> Command {
    let mut command = Command::new(program);
    command.env_clear().env("PATH", &*PATH).env("PGDATA", root.join("data")).current_dir(root).stdin(Stdio::null());
    if rustix::process::geteuid().is_root() {
        command.uid(NOBODY).gid(NOBODY);
    }
    command
}

pub struct Database {
    pub cluster: Arc<Cluster>,
    name: String,
}

impl Database {
    pub fn url(&self) -> String {
        format!("postgres://keyward:{PASSWORD}@{}/{}", self.cluster.port.addr, self.name)
    }

    pub fn execute(&self, sql: &str) -> String {
        self.cluster.run("psql", &["--no-psqlrc", "--tuples-only", "--command", sql, &self.name])
    }

    pub fn dump(&self) -> String {
        self.cluster.run("pg_dump", &["--data-only", &self.name])
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        self.cluster.command("dropdb").args(["--force", &self.name]).output().ok();
    }
}
