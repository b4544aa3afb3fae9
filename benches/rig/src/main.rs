//! Measures Keyward beside other proxies. `benches/run` installs them and starts this.

mod backend;
mod client;
mod commands;
mod console;
mod growth;
mod load;
mod nodes;
mod peers;
mod postgres;
mod process;
mod report;
mod server;
mod soak;
mod stage;
mod workloads;

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Parser;

use crate::client::{Call, Route};
use crate::load::{Shape, measure};
use crate::peers::{Kind, Peer};
use crate::report::Results;
use crate::stage::Stage;
use crate::workloads::Workload;

#[global_allocator]
static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

const CHARTED: [&str; 6] = ["keep-alive", "http2", "connect", "download", "upload", "idle"];

/// Measures Keyward beside other proxies, and prints Markdown tables.
#[derive(Parser)]
struct Options {
    /// The workloads to run [default: all but soak]
    #[arg(value_parser = ["keep-alive", "http2", "connect", "download", "download-text", "upload", "idle",
        "scale", "http1-origin", "leases", "edits", "yes", "latency", "post", "body-rule", "forms", "push", "gzip",
        "brotli", "events", "websocket", "refusals", "hosts", "far-download", "far-upload", "console",
        "growth", "nodes", "soak",        "run", "clone", "npm", "load", "history"])]
    workloads: Vec<String>,
    /// Only these peers
    #[arg(long, value_delimiter = ',')]
    peers: Vec<Kind>,
    /// How often the peers take their turns
    #[arg(long, default_value_t = 7, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
    /// How long a turn is
    #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u64).range(100..=60_000))]
    milliseconds: u64,
    /// How long the soak's load lasts
    #[arg(long, default_value_t = 10.0, value_parser = soak::minutes)]
    minutes: f64,
    /// The binary to measure
    #[arg(long, default_value = "target/release/keyward")]
    keyward: PathBuf,
    /// Another build of Keyward, to compare with
    #[arg(long)]
    baseline: Option<PathBuf>,
    /// Write a chart to this SVG file
    #[arg(long)]
    chart: Option<PathBuf>,
}

impl Options {
    fn wants(&self, id: &str) -> bool {
        (self.workloads.is_empty() && id != "soak") || self.workloads.iter().any(|wanted| wanted == id)
    }
}

fn main() -> Result<()> {
    let options = Options::parse();
    if options.workloads.is_empty() || options.workloads.iter().any(|id| !commands::IDS.contains(&id.as_str())) {
        compare_peers(&options)?;
    }
    let commands: Vec<_> = commands::IDS.into_iter().filter(|id| options.wants(id)).collect();
    if !commands.is_empty() {
        commands::run(&commands, &options.keyward, options.rounds.into())?;
    }
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn compare_peers(options: &Options) -> Result<()> {
    let stage = Stage::new()?;
    // The origin wants the credential, so each 200 below shows that a peer injected it.
    let direct = Route {
        proxy: stage.origin,
        origin: stage.origin,
        connects: false,
        token: None,
        credential: None,
        admin: None,
    };
    let head = direct.head("localhost", &Call::get("/v1/charges"), "");
    client::exchange(
        &mut direct.open("localhost", false, false).await?,
        [&head, &[]],
        401,
        &mut Vec::with_capacity(4096),
    )
    .await?;

    let (all, mut charted) = (workloads::all(), Vec::new());
    for workload in all.iter().filter(|workload| options.wants(workload.id)) {
        let results = run(options, &stage, workload).await.context(workload.id)?;
        println!("{}", report::table(workload, &results));
        charted.extend(CHARTED.contains(&workload.id).then_some((workload, results)));
    }
    if options.wants("console") {
        println!("{}", console::run(&stage, &options.keyward).await?);
    }
    // Both have many turns, and three rounds keep each under a minute.
    let (rounds, turn) = (options.rounds.min(3).into(), Duration::from_millis(options.milliseconds));
    if options.wants("growth") {
        println!("{}", growth::run(&stage, &options.keyward, rounds).await.context("growth")?);
    }
    if options.wants("nodes") {
        nodes::run(&stage, &options.keyward, rounds, turn).await.context("nodes")?;
    }
    if options.wants("soak") {
        soak::run(&stage, &options.keyward, Duration::from_secs_f64(options.minutes * 60.0)).await.context("soak")?;
    }
    if let Some(file) = &options.chart {
        std::fs::write(file, report::chart(&charted))?;
    }
    Ok(())
}

/// The peers take turns, because the machine's speed drifts: only figures from one round can be compared.
async fn run(options: &Options, stage: &Stage, workload: &Workload) -> Result<Results> {
    let wanted = workload.peers.iter().copied().filter(|kind| options.peers.is_empty() || options.peers.contains(kind));
    let mut results: Results =
        wanted.chain(options.baseline.as_ref().map(|_| Kind::Baseline)).map(|kind| (kind, Vec::new())).collect();
    ensure!(!results.is_empty(), "none of those peers runs this workload");
    let (load, turn) =
        ((workload.shape, workload.clients, &workload.call), Duration::from_millis(options.milliseconds));
    let is_idle = workload.shape == Shape::Idle;

    let mut peers = HashMap::new();
    for round in 0..if is_idle { options.rounds.min(3) } else { options.rounds } {
        let mut turns: Vec<_> = results.iter_mut().collect();
        if round % 2 == 1 {
            turns.reverse();
        }
        for (kind, samples) in turns {
            let take_turn = async {
                if !peers.contains_key(kind) {
                    let binary =
                        options.baseline.as_ref().filter(|_| *kind == Kind::Baseline).unwrap_or(&options.keyward);
                    let peer = Peer::start(*kind, stage, binary).await?;
                    if !is_idle {
                        measure(stage, (&peer.process, &peer.route), load, turn / 2).await?;
                    }
                    peers.insert(*kind, peer);
                }
                let peer: &Peer = &peers[kind];
                let sample = measure(stage, (&peer.process, &peer.route), load, turn).await;
                sample.with_context(|| format!("its log ends:\n{}", peer.process.last_words()))
            };
            samples.push(
                tokio::time::timeout(Duration::from_secs(300), take_turn)
                    .await
                    .context("timed out")
                    .flatten()
                    .context(kind.name())?,
            );
            // Memory that a peer already has would hide what the next connections cost.
            peers.retain(|_, _| !is_idle);
        }
    }
    Ok(results)
}
