//! The proxy: listeners, and the workers that serve their connections.

mod answer;
mod connection;
mod dialect;
mod exchange;
mod form;
mod headers;
mod identify;
mod internal;
mod link;
mod listing;
mod look;
mod park;
mod pipeline;
mod reply;
mod retries;
mod send;
mod signing;
mod ssh_agent;
mod target;
mod tunnel;
mod turns;
mod unread;
mod upload;
mod websocket;
mod worker;

use std::io;
use std::net::TcpListener;
use std::sync::Arc;
use std::thread::JoinHandle;

use anyhow::{Context, Result};
use rustls::ServerConfig;
use tokio::net::TcpStream;
use tokio::runtime::Handle;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

pub use internal::HOST as INTERNAL_HOST;
pub use ssh_agent::PATH as SSH_AGENT_PATH;

use self::link::{Entrance, Link};
use self::worker::{Shared, Worker};
use crate::app::App;
use crate::audit::Audit;
use crate::lease::{Lease, Terms};
use crate::net::{Acceptor, Dialer, tls};
use crate::settings;

const SETTLING: std::time::Duration = std::time::Duration::from_millis(50);

pub struct Proxy {
    listening: JoinSet<io::Result<()>>,
    workers: Vec<Arc<Worker>>,
    threads: Vec<JoinHandle<()>>,
    stop: CancellationToken,
}

impl Proxy {
    /// `fixed` are the sockets of `[[proxy.listeners]]`, in order.
    pub fn start(
        app: &Arc<App>,
        audit: &Audit,
        dialer: Arc<Dialer>,
        admin: axum::Router,
        (main, without_tls): (TcpListener, Option<TcpListener>),
        fixed: Vec<TcpListener>,
    ) -> Result<Self> {
        let settings = &app.settings.proxy;
        let tls = settings
            .tls
            .as_ref()
            .map(|files| tls::listener_config(app.home.root(), files))
            .transpose()
            .context("[proxy] tls")?;
        let mut doors = vec![(main, tls, Entrance::Token)];
        doors.extend(without_tls.map(|socket| (socket, None, Entrance::Token)));
        for (socket, listener) in fixed.into_iter().zip(&settings.listeners) {
            doors.push((socket, None, fixed_entrance(listener)));
        }

        let shared = Arc::new(Shared::new(app.clone(), dialer, admin));
        let stop = CancellationToken::new();
        let count = settings.workers.map_or_else(std::thread::available_parallelism, Ok)?.get();
        let started = (0..count).map(|_| Worker::start(shared.clone(), audit.new_queue(), stop.clone()));
        let (workers, threads): (Vec<_>, _) = started.collect::<Result<_>>()?;

        let mut listening = JoinSet::new();
        for ((socket, tls, entrance), worker) in doors.into_iter().zip(workers.iter().cycle()) {
            listening.spawn_on(accept(socket, tls, entrance, workers.clone()), &worker.runtime);
        }
        Ok(Self { listening, workers, threads, stop })
    }

    /// Ends only if a listener dies.
    pub async fn failure(&mut self) -> anyhow::Error {
        match self.listening.join_next().await {
            Some(Ok(Err(error))) => anyhow::Error::new(error).context("a proxy listener died"),
            _ => anyhow::anyhow!("a proxy listener died"),
        }
    }

    /// Closes the listeners, and ends once no request is under way.
    pub async fn drain(&mut self) {
        self.listening.shutdown().await;
        let is_busy = || self.workers.iter().any(|worker| !worker.under_way.lock().is_empty());
        loop {
            let was_busy = is_busy();
            // The last bytes of an answer leave after its request has ended.
            tokio::time::sleep(SETTLING).await;
            if !was_busy && !is_busy() {
                return;
            }
        }
    }

    /// Ends every connection, which queues the audit record of each request that was under way.
    pub fn stop(self) {
        self.stop.cancel();
        self.threads.into_iter().for_each(|thread| drop(thread.join()));
    }
}

fn fixed_entrance(listener: &settings::Listener) -> Entrance {
    let terms = Terms { agent: listener.agent.clone(), only: Some(listener.only.to_vec()), ..Terms::default() };
    Entrance::Fixed { lease: Lease::for_listener(listener.listen.0, terms), from: (*listener.from).into() }
}

/// Deals connections out to the workers in turn.
async fn accept(
    socket: TcpListener,
    tls: Option<Arc<ServerConfig>>,
    entrance: Entrance,
    workers: Vec<Arc<Worker>>,
) -> io::Result<()> {
    let acceptor = Acceptor::new(socket)?;
    for worker in workers.iter().cycle() {
        let (tcp, client) = acceptor.accept().await?;
        let link = Link::new(worker.clone(), client, &entrance);
        let tls = tls.clone();
        if worker.runtime.id() == Handle::current().id() {
            tokio::spawn(connection::serve(link, tcp, tls));
        } else if let Ok(tcp) = tcp.into_std() {
            worker.runtime.spawn(async move { connection::serve(link, TcpStream::from_std(tcp).ok()?, tls).await });
        }
    }
    Ok(())
}
