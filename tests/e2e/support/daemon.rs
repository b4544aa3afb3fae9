//! What the real servers have in common: a scratch folder, a log, ports chosen in advance, and an end.

use std::fs::{self, File};
use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Child;
use std::sync::{Arc, Weak};

use tempfile::TempDir;
use tokio::net::TcpSocket;
use tokio::process::Command;
use tokio::sync::Mutex;

use super::tools::programs;
use super::{eventually, lossy};

/// The path of a program from conda-forge.
pub fn program(name: &str) -> String {
    format!("{}/{name}", programs())
}

/// Bound but not listening, it keeps a port from other tests and not from the server that is told to use it.
pub(super) struct Reserved {
    pub addr: SocketAddr,
    _socket: TcpSocket,
}

impl Reserved {
    pub fn any() -> Self {
        Self::port(0).unwrap()
    }

    pub fn port(port: u16) -> io::Result<Self> {
        let socket = TcpSocket::new_v4()?;
        socket.set_reuseaddr(true)?;
        socket.bind(([127, 0, 0, 1], port).into())?;
        Ok(Self { addr: socket.local_addr()?, _socket: socket })
    }
}

pub(super) struct Daemon {
    name: &'static str,
    child: Child,
    pub root: TempDir,
}

impl Daemon {
    /// Returns once the server has printed `ready`.
    pub async fn start(name: &'static str, command: Command, root: TempDir, ready: &str) -> Self {
        let log = File::create(root.path().join("log")).unwrap();
        let child = command.into_std().stdout(log.try_clone().unwrap()).stderr(log).spawn();
        let mut daemon = Self { name, child: child.unwrap_or_else(|error| panic!("cannot run {name}: {error}")), root };
        eventually(&format!("{name} to start"), async || {
            assert_eq!(daemon.child.try_wait().unwrap(), None, "{name} exited");
            daemon.log().contains(ready).then_some(())
        })
        .await;
        daemon
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.root.path().join(file)
    }

    pub fn log(&self) -> String {
        lossy(&fs::read(self.path("log")).unwrap())
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            eprintln!("--- the end of {}'s log\n{}", self.name, lines[lines.len().saturating_sub(15)..].join("\n"));
        }
    }
}

/// One server for the tests that are running at the moment.
pub(super) struct Shared<T>(Mutex<Weak<T>>);

impl<T> Shared<T> {
    pub const fn new() -> Self {
        Self(Mutex::const_new(Weak::new()))
    }

    pub async fn get_or(&self, launch: impl Future<Output = T>) -> Arc<T> {
        let mut running = self.0.lock().await;
        if let Some(server) = running.upgrade() {
            return server;
        }
        let server = Arc::new(launch.await);
        *running = Arc::downgrade(&server);
        server
    }
}
