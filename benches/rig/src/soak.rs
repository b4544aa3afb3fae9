//! A long run of checked traffic beside peers that misbehave, which must leave nothing behind.

mod fairness;
mod ledger;
mod origin;
mod rough;
mod steady;

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tokio::time::{Instant, sleep, sleep_until};

use self::ledger::Ledger;
use crate::client::Route;
use crate::report::number;
use crate::server::{Server, Setup};
use crate::stage::Stage;

const HOST: &str = "localhost";
const SILENCE: Duration = Duration::from_secs(3);
const MOST_PER_SECOND: f64 = 2000.0;
/// At about 500 bytes each, these and the rough requests keep the log under 2 GB.
const MOST_REQUESTS: f64 = 2e6;
/// Longer than Keyward keeps an idle connection to an origin.
const SETTLING: Duration = Duration::from_secs(75);

pub fn minutes(text: &str) -> Result<f64> {
    let minutes = text.parse()?;
    ensure!((0.05..=600.0).contains(&minutes), "it must be from 0.05 to 600");
    Ok(minutes)
}

struct Footprint {
    descriptors: usize,
    mib: f64,
}

impl Footprint {
    fn of(server: &Server) -> Result<Self> {
        Ok(Self { descriptors: server.process.descriptors()?, mib: server.process.resident_kib() / 1024.0 })
    }

    /// The allocator keeps some pages, and code that had not run yet becomes resident.
    fn most_mib(&self) -> f64 {
        self.mib * 1.25 + 8.0
    }
}

/// Prints its tables, and fails if a check does.
pub async fn run(stage: &Stage, keyward: &Path, length: Duration) -> Result<()> {
    println!("{}", fairness::run(stage, keyward, (length / 10).min(Duration::from_secs(5))).await?);

    let rough_origin = origin::start(stage.path())?;
    let settings = format!(
        "upstream.resolve.'localhost:{rough_origin}' = '127.0.0.1:{rough_origin}'
         limits.silence = '{}s'
         limits.head_timeout = '2s'
         audit.rotate = '1MiB'",
        SILENCE.as_secs()
    );
    let hosts = format!("['localhost:{}', 'localhost:{rough_origin}']", stage.origin);
    let setup = Setup { settings: &settings, policy: &policy(&hosts, 0), variables: &[] };
    let server = Server::start(stage, keyward, setup).await?;
    let (ledger, rate) = (Ledger::default(), MOST_PER_SECOND.min(MOST_REQUESTS / length.as_secs_f64()));
    ledger.loaded(version(&server).await?);

    // What the first requests allocate once is part of the baseline.
    steady::run(&server.route, &ledger, rate, Instant::now() + Duration::from_secs(1)).await?;
    sleep(Duration::from_secs(1)).await;
    let before = Footprint::of(&server)?;

    let (end, rough_route) = (Instant::now() + length, Route { origin: rough_origin, ..server.route.clone() });
    let ((), (), (), most) = tokio::try_join!(
        steady::run(&server.route, &ledger, rate, end),
        rough::run(&rough_route, &ledger, end),
        flip(&server, &hosts, &ledger, end),
        watch(&server, end),
    )?;

    // A record may take a second to be written.
    sleep(Duration::from_millis(1500)).await;
    let (stopped, mut after) = (Instant::now(), Footprint::of(&server)?);
    while (after.descriptors > before.descriptors || after.mib > before.most_mib()) && stopped.elapsed() < SETTLING {
        sleep(Duration::from_millis(250)).await;
        after = Footprint::of(&server)?;
    }
    println!(
        "### Soak of {} minutes: the server\n\n| | Before | Most under load | After |\n| --- | ---: | ---: | ---: |\n\
         | Descriptors | {} | {} | {} |\n| MiB resident | {} | {} | {} |\n",
        length.as_secs_f64() / 60.0,
        before.descriptors,
        most.descriptors,
        after.descriptors,
        number(before.mib),
        number(most.mib),
        number(after.mib)
    );

    let (table, mut faults) = ledger.compare(&server.home.join("state"))?;
    println!("{table}");
    if after.descriptors > before.descriptors {
        faults.push(format!(
            "{} descriptors are open, and {} were before the load",
            after.descriptors, before.descriptors
        ));
    }
    if after.mib > before.most_mib() {
        faults.push(format!("{:.1} MiB are resident, and {:.1} were before the load", after.mib, before.mib));
    }
    ensure!(faults.is_empty(), "{}", faults.join("\n"));
    Ok(())
}

/// Only the rule `flip` differs between saves. Its `why` gives each save a version of its own.
fn policy(hosts: &str, save: usize) -> String {
    let action = if ledger::flip_allows(save) { "allow" } else { "deny" };
    format!(
        "[connections.api]\nhosts = {hosts}\nsecret = 'KEY'\nrules = [
           {{ paths = '/v1/denied/*', action = 'deny' }},
           {{ name = 'flip', paths = '/v1/flip/*', action = '{action}', why = 'Save {save}' }},
           {{ paths = '/v1/backend/read/*', json = {{ '$.amount' = {{ max = 5000 }} }}, action = 'allow' }},
           {{ paths = ['/v1/allowed/*', '/v1/rough/**'], action = 'allow' }},
         ]"
    )
}

async fn version(server: &Server) -> Result<String> {
    let status = server.call("GET /status", Value::Null).await?;
    ensure!(status["policyError"].is_null(), "the policy did not load: {status}");
    Ok(status["policyVersion"].as_str().context("the policy's version")?.into())
}

/// Saves the policy each second, and notes the version that each save gets.
async fn flip(server: &Server, hosts: &str, ledger: &Ledger, end: Instant) -> Result<()> {
    let (draft, mut last) = (server.home.join("draft"), version(server).await?);
    for save in (1..).take_while(|_| Instant::now() < end) {
        fs::write(&draft, policy(hosts, save))?;
        fs::rename(&draft, server.home.join("policies/main.toml"))?;
        let (saved, previous) = (Instant::now(), last.clone());
        while last == previous {
            ensure!(
                saved.elapsed() < Duration::from_secs(10),
                "save {save} of the policy was not loaded in ten seconds"
            );
            sleep(Duration::from_millis(50)).await;
            last = version(server).await?;
        }
        ledger.loaded(last.clone());
        sleep_until(saved + Duration::from_secs(1)).await;
    }
    Ok(())
}

/// The most that the server holds until `end`.
async fn watch(server: &Server, end: Instant) -> Result<Footprint> {
    let mut most = Footprint::of(server)?;
    while Instant::now() < end {
        sleep(Duration::from_millis(500)).await;
        let now = Footprint::of(server)?;
        most = Footprint { descriptors: most.descriptors.max(now.descriptors), mib: most.mib.max(now.mib) };
    }
    Ok(most)
}
