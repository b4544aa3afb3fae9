//! A Keyward with a workload's own settings and policy.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::client::Route;
use crate::peers::PROXY_CORE;
use crate::process::{Process, free_port, succeed};
use crate::stage::{SECRET, Stage};

const OWNER_TOKEN: &str = "KEYWARD_OWNER_TOKEN";

#[derive(Default)]
pub struct Setup<'a> {
    /// Lines with dotted keys.
    pub settings: &'a str,
    pub policy: &'a str,
    pub variables: &'a [(&'a str, String)],
}

pub struct Server {
    pub process: Process,
    pub route: Route,
    pub home: PathBuf,
    /// From its start until it was ready.
    pub start_up: Duration,
    binary: PathBuf,
}

impl Server {
    /// A server that has the origin's secret, and a lease for the agent `default`.
    pub async fn start(stage: &Stage, binary: &Path, setup: Setup<'_>) -> Result<Self> {
        let mut server = Self::start_empty(stage, binary, setup).await?;
        server.furnish().await?;
        Ok(server)
    }

    pub async fn start_empty(stage: &Stage, binary: &Path, setup: Setup<'_>) -> Result<Self> {
        let (proxy, admin, origin) = (free_port()?, free_port()?, stage.origin);
        let home = tempfile::tempdir_in(stage.path())?.keep();
        fs::create_dir(home.join("policies"))?;
        fs::write(home.join("policies/main.toml"), setup.policy)?;
        let settings = format!(
            "proxy.listen = '127.0.0.1:{proxy}'
             admin.listen = '127.0.0.1:{admin}'
             upstream.ca_files = '../ca.pem'
             upstream.resolve.'localhost:{origin}' = '127.0.0.1:{origin}'
             {}",
            setup.settings
        );
        fs::write(home.join("keyward.toml"), settings)?;

        let variables: Vec<_> = setup.variables.iter().map(|(name, value)| format!("{name}={value}")).collect();
        let serve = [&binary.to_string_lossy(), "serve", "--home", &home.to_string_lossy()];
        let words: Vec<_> = ["env"].into_iter().chain(variables.iter().map(String::as_str)).chain(serve).collect();
        let started = Instant::now();
        let process = Process::start(PROXY_CORE, &words, admin, stage.path())?;
        while !home.join("state/server.json").exists() {
            ensure!(started.elapsed() < Duration::from_secs(30), "Keyward did not become ready");
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        let start_up = started.elapsed();

        let token = match setup.variables.iter().find(|(name, _)| *name == OWNER_TOKEN) {
            Some((_, token)) => token.clone(),
            None => fs::read_to_string(home.join("state/owner.token"))?,
        };
        let route = Route { proxy, origin, connects: true, token: None, credential: None, admin: Some((admin, token)) };
        Ok(Self { process, route, home, start_up, binary: binary.into() })
    }

    pub async fn furnish(&mut self) -> Result<()> {
        self.call("POST /secrets", json!({"key": "KEY", "value": SECRET})).await?;
        self.route = self.lease("default").await?;
        Ok(())
    }

    /// The way through this server under a new lease.
    pub async fn lease(&self, agent: &str) -> Result<Route> {
        let lease = self.call("POST /leases", json!({"agent": agent})).await?;
        Ok(Route { token: Some(lease["token"].as_str().context("a lease's token")?.into()), ..self.route.clone() })
    }

    /// One call of the admin API, on a connection of its own.
    pub async fn call(&self, line: &str, body: Value) -> Result<Value> {
        self.route.admin().await?.call(line, body).await.context(line.to_owned())
    }

    /// Runs the command line in this server's home.
    pub fn command(&self, words: &[&str], variables: &[(&str, String)]) -> Result<()> {
        let variables = variables.iter().map(|(name, value)| (name, value));
        succeed(Command::new(&self.binary).arg("--home").arg(&self.home).args(words).envs(variables))
    }
}

/// The variables that make servers the nodes of one store.
pub fn node_variables(url: String) -> [(&'static str, String); 3] {
    // 43 characters of base64 hold 32 bytes if the last one's spare bits are zero.
    [("KEYWARD_STORE_URL", url), ("KEYWARD_MASTER_KEY", random_text(42) + "A="), (OWNER_TOKEN, random_text(48))]
}

pub fn random_text(length: usize) -> String {
    (0..length).map(|_| fastrand::alphanumeric()).collect()
}
