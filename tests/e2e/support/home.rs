//! A scratch home for the proxy, and the canary check that ends every test.

use std::collections::BTreeMap;
use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tempfile::TempDir;
use tokio::process::Command;
use toml::Table;

use super::canary::Canary;
use super::process::Output;
use super::{Cluster, Database, Keyward, PKI, command, lossy, run};

/// Of every home on PostgreSQL.
pub const MASTER_KEY: &str = "bWFzdGVyLWtleS1vZi10aGUtdGVzdHMtMDEyMzQ1Njc=";

const SETTINGS: &str = "
    proxy = { listen = '127.0.0.1:0', workers = 2 }
    admin = { listen = '127.0.0.1:0' }
    upstream = { ca_files = ['origins.pem'] }
";

/// Dropping it fails the test if a secret reached any client, command output, admin answer, log, file or database.
pub struct Home {
    /// Holds the home itself, the server's log and the clients' working directory.
    root: TempDir,
    pub(super) settings: Table,
    pub(super) canary: Canary,
    log_filter: &'static str,
    /// For the server and every command.
    pub variables: BTreeMap<&'static str, String>,
    database: Option<Arc<Database>>,
}

impl Home {
    /// Its store is on SQLite, unless the test is under [`crate::postgres`].
    pub fn new(policy: &str) -> Self {
        let root = TempDir::new().unwrap();
        let home = Self {
            root,
            settings: Table::new(),
            canary: Canary::default(),
            log_filter: "trace",
            variables: BTreeMap::new(),
            database: None,
        };
        fs::create_dir_all(home.path("policies")).unwrap();
        fs::create_dir(home.workdir()).unwrap();
        home.write("policies/main.toml", policy);
        home.write("origins.pem", &PKI.ca);
        let home = home.settings(SETTINGS);
        // The test runner names each thread after its test.
        let is_second_run = std::thread::current().name().is_some_and(|test| test.starts_with("postgres::"));
        if is_second_run { home.on(&Cluster::shared().database()) } else { home }
    }

    pub fn on(mut self, database: &Arc<Database>) -> Self {
        self.database = Some(database.clone());
        self.env("KEYWARD_STORE_URL", &database.url()).env("KEYWARD_MASTER_KEY", MASTER_KEY)
    }

    pub fn database(&self) -> Option<&Database> {
        self.database.as_deref()
    }

    pub fn env(mut self, name: &'static str, value: &str) -> Self {
        self.variables.insert(name, value.into());
        self
    }

    /// Sends every name under `.test` to `origin`.
    pub fn reaching(self, origin: SocketAddr) -> Self {
        [80, 443, 8443].into_iter().fold(self, |home, port| home.resolving(&format!("*.test:{port}"), origin))
    }

    pub fn resolving(self, authority: &str, origin: SocketAddr) -> Self {
        self.settings(&format!("upstream.resolve.'{authority}' = '{origin}'"))
    }

    /// Merges TOML into `keyward.toml`.
    pub fn settings(mut self, toml: &str) -> Self {
        merge(&mut self.settings, toml.parse().unwrap());
        self.write("keyward.toml", self.settings.to_string());
        self
    }

    /// For bulk traffic, where libraries would log every frame.
    pub fn without_library_logs(mut self) -> Self {
        self.log_filter = "keyward=trace";
        self
    }

    pub async fn serve(self) -> Keyward {
        if self.database.is_some() && self.path("policies/main.toml").exists() {
            self.cli(&["policy", "push"]).await.ok();
        }
        Keyward::serve(self).await
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.root.path().join("home").join(file)
    }

    pub fn workdir(&self) -> PathBuf {
        self.root.path().join("work")
    }

    pub fn write(&self, file: &str, content: impl AsRef<[u8]>) {
        fs::write(self.path(file), content).unwrap();
    }

    /// Empty if the file is missing.
    pub fn read(&self, file: &str) -> String {
        read(&self.path(file))
    }

    /// The server's standard output and error.
    pub fn log(&self) -> String {
        read(&self.log_path())
    }

    pub async fn cli(&self, args: &[&str]) -> Output {
        self.cli_with_input(args, "").await
    }

    pub async fn cli_with_input(&self, args: &[&str], input: &str) -> Output {
        run(self.keyward().args(args), input).await.inspected(&self.canary)
    }

    pub(super) fn log_path(&self) -> PathBuf {
        self.root.path().join("serve.log")
    }

    pub(super) fn keyward(&self) -> Command {
        let mut command = command(env!("CARGO_BIN_EXE_keyward"), &self.workdir());
        command.env("KEYWARD_HOME", self.root.path().join("home")).env("KEYWARD_LOG", self.log_filter);
        command.envs(&self.variables);
        command
    }
}

impl Drop for Home {
    fn drop(&mut self) {
        let log = self.log();
        if std::thread::panicking() {
            let lines: Vec<_> = log.lines().filter(|line| !line.contains("TRACE") && !line.contains(" h2::")).collect();
            eprintln!("--- the end of the server's log\n{}", lines[lines.len().saturating_sub(30)..].join("\n"));
            return;
        }
        self.canary.inspect_tree(self.root.path());
        if let Some(database) = &self.database {
            self.canary.inspect("the database", database.dump().as_bytes());
        }
        let leaks = self.canary.leaks();
        assert!(leaks.is_empty(), "a secret leaked:\n{}", leaks.join("\n"));
        if let Some(start) = log.find("panicked at") {
            panic!("the server {}", log[start..].lines().take(5).collect::<Vec<_>>().join("\n"));
        }
    }
}

fn read(path: &Path) -> String {
    lossy(&fs::read(path).unwrap_or_default())
}

fn merge(base: &mut Table, additions: Table) {
    for (key, value) in additions {
        match (base.get_mut(&key), value) {
            (Some(toml::Value::Table(inner)), toml::Value::Table(more)) => merge(inner, more),
            (_, value) => drop(base.insert(key, value)),
        }
    }
}
