//! What a command needs for SSH: an agent's socket and, if it is confined, a way to the proxy.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use tempfile::TempDir;
use tokio::net::UnixListener;

use super::grant::Grant;
use crate::cli::ssh::Door;

const SYSTEM_CONFIG: &str = "/etc/ssh/ssh_config";

pub struct Agent(TempDir);

impl Agent {
    pub fn start(grant: &Grant) -> Result<Self> {
        let private = std::os::unix::fs::PermissionsExt::from_mode(0o700);
        let agent = Self(tempfile::Builder::new().prefix("keyward-ssh").permissions(private).tempdir()?);
        tokio::spawn(
            Door::new(&grant.with_token(&grant.proxy.to_string()))?.serve_agent(UnixListener::bind(agent.socket())?),
        );
        let own = std::env::home_dir().map(|home| home.join(".ssh/known_hosts"));
        let files = own.into_iter().chain(["/etc/ssh/ssh_known_hosts".into()]);
        fs::write(agent.known_hosts(), Vec::from_iter(files.flat_map(fs::read)).join(&b'\n'))?;
        Ok(agent)
    }

    pub fn socket(&self) -> PathBuf {
        self.0.path().join("agent")
    }

    pub fn known_hosts(&self) -> PathBuf {
        self.0.path().join("known_hosts")
    }
}

/// The system's file, and what a confined command finds in it.
pub fn config(agent: Option<&Agent>) -> Result<(PathBuf, Vec<u8>)> {
    let program = std::env::current_exe()?.display().to_string().replace('%', "%%").replace('\'', r"'\''");
    let mut text = format!("ProxyCommand '{program}' ssh-proxy '%h' %p\nUserKnownHostsFile /tmp/.known_hosts\n");
    text.extend(agent.map(|agent| format!("GlobalKnownHostsFile {:?}\n", agent.known_hosts())));
    Ok((SYSTEM_CONFIG.into(), text.into()))
}
