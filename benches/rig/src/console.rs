//! The console's pages, in a large organisation with a long history.

use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::commands::write_records;
use crate::peers::{Kind, Peer, park};
use crate::report::median;
use crate::stage::Stage;

const TURNS: usize = 21;
/// Each with something that it must show.
const VIEWS: [(&str, &str); 12] = [
    ("approvals", "of 1,000"),
    ("activity", "milestones/999999"),
    ("activity?decision=ask&range=Week", "milestones/999990"),
    ("activity?agent=nobody", "Nothing"),
    ("access", "of 10,000"),
    ("access?scope=agent:a7", "Inherited from org:o7"),
    ("access?scope=team:t7&connector=github", "merge_pull_request"),
    ("access?find=a99", "more"),
    ("secrets", "of 1,002"),
    ("leases", "of 10,001"),
    ("leases?q=a99", "a99"),
    ("changes", "set the secret"),
];
const WEEK_OF_TALLIES: &str = "import sqlite3, sys, time
with sqlite3.connect(sys.argv[1]) as db:
    db.executemany('INSERT INTO tallies VALUES (?, 90, 9, 1)', [[int(time.time()) // 60 - n] for n in range(5, 10080)])";

pub async fn run(stage: &Stage, keyward: &Path) -> Result<String> {
    let Peer { process: _process, route, .. } = Peer::start(Kind::LargePolicy, stage, keyward).await?;
    let (state, mut admin) = (stage.path().join(format!("keyward-{}/state", route.proxy)), route.admin().await?);
    for number in 1..10_000 {
        admin.call("POST /leases", json!({"agent": format!("a{number}")})).await?;
    }
    write_records(&state.join("audit.jsonl"))?;
    ensure!(Command::new("python3").args(["-c", WEEK_OF_TALLIES]).arg(state.join("keyward.db")).status()?.success());
    let _parked = park(&route, 5).await?;

    let mut table =
        "### The console\n\n| Page | Median, ms | Slowest, ms | KiB |\n| --- | ---: | ---: | ---: |\n".to_owned();
    for (view, expected) in VIEWS {
        let (mut times, mut size) = (Vec::new(), 0);
        for _ in 0..TURNS {
            let started = Instant::now();
            let page = admin.text(&format!("GET /console/view/{view}"), Value::Null).await?;
            times.push(started.elapsed().as_secs_f64() * 1e3);
            ensure!(page.contains(expected), "{view} lacks {expected}");
            size = page.len() >> 10;
        }
        let slowest = times.iter().copied().fold(0.0, f64::max);
        table += &format!("| `{view}` | {:.1} | {slowest:.1} | {size} |\n", median(times.into_iter()));
    }
    Ok(table)
}
