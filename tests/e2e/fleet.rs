//! Several nodes on PostgreSQL behind HAProxy, as `docs/nodes.md` describes them.

mod keys;
mod mishaps;
mod outages;
mod partitions;
mod policy;
mod questions;
mod sharing;

use std::collections::BTreeMap;
use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures_util::future::join_all;
use rustix::process::Signal;
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::task::JoinSet;

use crate::support::*;

/// For [`Load`], which needs no credential and so is not affected by what a test does to one.
const OPEN_HOST: &str = "\n[[egress.rules]]\nhosts = 'other.test'\naction = 'allow'\n";
const SHORT_HOLD: &str = "approvals.hold = '100ms'";

/// A GET passes, and anything else asks.
fn reads() -> String {
    api("default = 'ask'\nrules = [{ methods = 'GET', action = 'allow' }]") + OPEN_HOST
}

async fn start(settings: &str) -> (Origin, Fleet) {
    start_in(Cluster::shared(), settings).await
}

async fn start_in(cluster: Arc<Cluster>, settings: &str) -> (Origin, Fleet) {
    let origin = Origin::start().await;
    let fleet = Fleet::start(cluster, || Home::new(&reads()).reaching(origin.addr).settings(settings)).await;
    (origin, fleet)
}

fn arrivals(origin: &Origin, path: &str) -> usize {
    origin.targets().iter().filter(|target| *target == path).count()
}

/// The status of a GET, or `None` if its connection failed.
async fn attempt(sandbox: &Sandbox, host: &str, path: &str) -> Option<u16> {
    let mut wire = sandbox.watched(TcpStream::connect(sandbox.proxy).await.ok()?);
    wire.try_send(sandbox.proxy_head(&format!("GET https://{host}{path}"), host)).await.ok()?;
    let mut start = [0; "HTTP/1.1 200".len()];
    within("a response", wire.into_io().read_exact(&mut start)).await.ok()?;
    str::from_utf8(&start[9..]).ok()?.parse().ok()
}

/// Waits until a node has started itself afresh.
async fn restarted(node: &Keyward) {
    let is_back = async || (node.home.log().matches("Keyward is serving").count() == 2).then_some(());
    eventually("the node to start afresh", is_back).await;
}

/// Requests through the balancer in the background, each for a path of its own.
struct Load {
    is_over: Arc<AtomicBool>,
    clients: JoinSet<Vec<(String, Option<u16>)>>,
}

impl Load {
    fn on(fleet: &Fleet) -> Self {
        let mut load = Self { is_over: Arc::default(), clients: JoinSet::new() };
        for client in 0..3 {
            let (agent, is_over) = (fleet.agent.clone(), load.is_over.clone());
            load.clients.spawn(async move {
                let mut outcomes = Vec::new();
                while outcomes.is_empty() || (outcomes.len() < 2000 && !is_over.load(Ordering::Relaxed)) {
                    let path = format!("/load/{client}/{}", outcomes.len());
                    let status = attempt(&agent, "other.test", &path).await;
                    outcomes.push((path, status));
                    pause(25).await;
                }
                outcomes
            });
        }
        load
    }

    async fn finish(self) -> BTreeMap<String, Option<u16>> {
        self.is_over.store(true, Ordering::Relaxed);
        self.clients.join_all().await.into_iter().flatten().collect()
    }

    async fn assert_served(self) {
        let failed = Vec::from_iter(self.finish().await.into_iter().filter(|(_, status)| *status != Some(200)));
        assert_eq!(failed, []);
    }
}

/// Waits until `keyward log` on each node has every record of every node's own files, and asserts that it has no others.
async fn assert_one_log(fleet: &Fleet) {
    let sorted = |mut lines: Vec<String>| {
        lines.sort();
        lines
    };
    // A SIGKILL can cut a line short.
    let records = |text: &str| {
        Vec::from_iter(text.lines().filter_map(|line| Some(serde_json::from_str::<Value>(line).ok()?.to_string())))
    };
    // A node begins a new file at each start.
    let written = || {
        let files = fleet.nodes.iter().flat_map(|node| fs::read_dir(node.home.path("state")).unwrap());
        let logs = files.map(|file| file.unwrap().path()).filter(|path| path.extension() == Some("jsonl".as_ref()));
        sorted(logs.flat_map(|path| records(&fs::read_to_string(path).unwrap())).collect())
    };
    for node in &fleet.nodes {
        eventually("the log to have every record", async || {
            let shown = sorted(records(&node.home.cli(&["log", "--json", "-n", "100000"]).await.ok()));
            let written = written();
            assert!(shown.len() <= written.len(), "{} records were written, and {} shown", written.len(), shown.len());
            (shown == written).then_some(())
        })
        .await;
    }
}
