//! What a store on PostgreSQL costs, and a second node.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;
use serde_json::Value;
use tokio::time::sleep;

use crate::client::{Call, Route, Tls, status_of};
use crate::load::{Shape, measure};
use crate::peers::{Kind, policy};
use crate::postgres::Postgres;
use crate::report::{median, number, percentile};
use crate::server::{Server, Setup, node_variables};
use crate::stage::Stage;

const SUSPENSIONS: usize = 21;

struct Row<'a> {
    name: &'static str,
    nodes: &'a [Server],
    postgres: Option<&'a Postgres>,
    /// Each node's questions are answered on the next.
    crosses: bool,
}

struct Turn {
    per_cpu_second: f64,
    per_second: f64,
    /// Sorted.
    latencies: Vec<Duration>,
    postgres_micros: f64,
}

/// Prints a table for each workload.
pub async fn run(stage: &Stage, keyward: &Path, rounds: usize, turn: Duration) -> Result<()> {
    let (postgres, policy) =
        (Postgres::start(stage.path())?, policy(&format!("'localhost:{}'", stage.origin), Kind::Keyward));
    let alone = [Server::start(stage, keyward, Setup { policy: &policy, ..Setup::default() }).await?];
    let one = start_nodes(stage, keyward, &policy, postgres.database("one")?, 1).await?;
    let two = start_nodes(stage, keyward, &policy, postgres.database("two")?, 2).await?;
    let postgres = Some(&postgres);
    let rows = [
        Row { name: "One node on SQLite", nodes: &alone, postgres: None, crosses: false },
        Row { name: "One node on PostgreSQL", nodes: &one, postgres, crosses: false },
        Row { name: "Two nodes on PostgreSQL", nodes: &two, postgres, crosses: false },
        Row { name: "Two nodes, with the yes on the other", nodes: &two, postgres, crosses: true },
    ];

    for (title, shape, path, rows, turn) in [
        ("keep-alive HTTP/1.1, 1 KiB, 32 connections", Shape::KeepAlive, "/v1/charges", &rows[..3], turn),
        ("making leases, 32 at a time", Shape::Leases, "/v1/charges", &rows[..3], turn / 2),
        ("from a yes to the origin's answer", Shape::Yes, "/v1/ask", &rows[..], turn / 2),
    ] {
        let (call, mut turns) = (Call::get(path), Vec::from_iter(rows.iter().map(|_| Vec::new())));
        // Round 0 only warms up.
        for round in 0..=rounds {
            for place in (0..rows.len()).map(|step| (round + step) % rows.len()) {
                let (row, length) = (&rows[place], if round == 0 { turn / 5 } else { turn });
                let taken =
                    tokio::time::timeout(length + Duration::from_secs(60), row.take_turn(stage, shape, &call, length));
                let taken = taken.await.context("timed out").flatten().context(row.name).context(title)?;
                turns[place].extend((round > 0).then_some(taken));
            }
        }
        println!("{}", table(title, rows, &turns));
    }
    println!("{}", suspensions(&two).await?);
    Ok(())
}

async fn start_nodes(stage: &Stage, keyward: &Path, policy: &str, url: String, count: usize) -> Result<Vec<Server>> {
    let variables = node_variables(url);
    let setup = || Setup { policy, variables: &variables, ..Setup::default() };
    let mut nodes = vec![Server::start_empty(stage, keyward, setup()).await?];
    nodes[0].command(&["policy", "push"], &variables)?;
    nodes[0].furnish().await?;
    while nodes.len() < count {
        let mut node = Server::start_empty(stage, keyward, setup()).await?;
        node.route.token = nodes[0].route.token.clone();
        nodes.push(node);
    }
    Ok(nodes)
}

impl Row<'_> {
    /// That of the nodes, and that of PostgreSQL.
    fn cpu_seconds(&self) -> (f64, f64) {
        (
            self.nodes.iter().map(|node| node.process.cpu_seconds()).sum(),
            self.postgres.map_or(0.0, Postgres::cpu_seconds),
        )
    }

    async fn take_turn(&self, stage: &Stage, shape: Shape, call: &Call, length: Duration) -> Result<Turn> {
        let (before, count) = (self.cpu_seconds(), self.nodes.len());
        let load = async |place: usize, clients, length| {
            let (node, answering) = (&self.nodes[place], &self.nodes[(place + usize::from(self.crosses)) % count]);
            let route = Route { admin: answering.route.admin.clone(), ..node.route.clone() };
            measure(stage, (&node.process, &route), (shape, clients, call), length).await
        };
        let mut samples = Vec::new();
        let seconds = if shape == Shape::Yes {
            // One question is open at a time, so the nodes follow each other.
            for place in 0..count {
                samples.push(load(place, 1, length / count as u32).await?);
            }
            samples.iter().map(|sample| sample.seconds).sum()
        } else {
            samples = try_join_all((0..count).map(|place| load(place, 32 / count, length))).await?;
            samples.iter().map(|sample| sample.seconds).fold(0.0, f64::max)
        };
        self.rest(shape).await;

        let after = self.cpu_seconds();
        let mut latencies: Vec<_> = samples.into_iter().flat_map(|sample| sample.latencies).collect();
        latencies.sort_unstable();
        let operations = latencies.len() as f64;
        Ok(Turn {
            per_cpu_second: operations / (after.0 - before.0),
            per_second: operations / seconds,
            latencies,
            postgres_micros: (after.1 - before.1) * 1e6 / operations,
        })
    }

    /// Waits until the work that a turn left behind is done, so that it counts for that turn.
    async fn rest(&self, shape: Shape) {
        if shape == Shape::KeepAlive && self.postgres.is_some() {
            // A node has a second to copy its audit records to the store.
            sleep(Duration::from_millis(900)).await;
        }
        for _ in 0..100 {
            let before = self.cpu_seconds();
            sleep(Duration::from_millis(100)).await;
            let after = self.cpu_seconds();
            if after.0 + after.1 - before.0 - before.1 < 0.01 {
                break;
            }
        }
    }
}

fn table(title: &str, rows: &[Row], turns: &[Vec<Turn>]) -> String {
    let mut table = format!(
        "### Nodes: {title}\n\n| | per CPU-second of the nodes | SQLite ÷ this | Per second | p50, ms | p99, ms \
         | PostgreSQL's CPU for each, µs |\n| --- |{}\n",
        " ---: |".repeat(6)
    );
    for (row, own) in rows.iter().zip(turns) {
        let of = |cell: fn(&Turn) -> f64| median(own.iter().map(cell));
        let ratio = median(turns[0].iter().zip(own).map(|(first, own)| first.per_cpu_second / own.per_cpu_second));
        let on_postgres = |cell: String| row.postgres.map(|_| cell).unwrap_or_default();
        table += &format!(
            "| {} | {} | {} | {} | {:.3} | {:.3} | {} |\n",
            row.name,
            number(of(|turn| turn.per_cpu_second)),
            on_postgres(format!("{ratio:.2}")),
            number(of(|turn| turn.per_second)),
            of(|turn| percentile(&turn.latencies, 50)),
            of(|turn| percentile(&turn.latencies, 99)),
            on_postgres(number(of(|turn| turn.postgres_micros))),
        );
    }
    table
}

/// Timed from sending the suspension to one node until the other refuses a request.
async fn suspensions(nodes: &[Server]) -> Result<String> {
    let mut times = Vec::new();
    for trial in 0..SUSPENSIONS {
        let (mut admin, other) = (nodes[trial % 2].route.admin().await?, &nodes[1 - trial % 2].route);
        let mut tls = other.open("localhost", false, false).await?;
        await_status(&mut tls, other, 200).await?;
        // Trials must not fall into step with a node's own timers.
        sleep(Duration::from_millis(fastrand::u64(..100))).await;
        let started = Instant::now();
        admin.call("PUT /suspensions/agent:default", Value::Null).await?;
        await_status(&mut tls, other, 403).await.context("a suspension did not reach the other node")?;
        times.push(started.elapsed());
        admin.call("DELETE /suspensions/agent:default", Value::Null).await?;
        await_status(&mut other.open("localhost", false, false).await?, other, 200).await?;
    }
    times.sort_unstable();
    Ok(format!(
        "### Nodes: until a suspension holds on the other\n\n| Trials | Median, ms | Slowest, ms |\n\
         | ---: | ---: | ---: |\n| {SUSPENSIONS} | {:.1} | {:.1} |\n",
        percentile(&times, 50),
        times[SUSPENSIONS - 1].as_secs_f64() * 1e3
    ))
}

async fn await_status(tls: &mut Tls, route: &Route, status: u16) -> Result<()> {
    let started = Instant::now();
    while status_of(tls, route, &Call::get("/v1/charges")).await? != status {
        ensure!(started.elapsed() < Duration::from_secs(5), "no {status} within five seconds");
        sleep(Duration::from_millis(1)).await;
    }
    Ok(())
}
