//! How time and memory grow when one input becomes ten times as large.

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use crate::client::{Call, Http2, Route, exchange};
use crate::report::{median, number};
use crate::server::{Server, Setup, random_text};
use crate::stage::{SECRET, Stage, order};

const HOST: &str = "localhost";
const SETTINGS: &str = "approvals.hold = '1h'\nlimits.open_questions = 10000";
const STREAMS: usize = 200;

#[derive(Clone, Copy, PartialEq)]
enum Input {
    Head,
    Body,
    Nesting,
    ParkedBody,
    Questions,
    Connections,
    Children,
    Secret,
    Import,
    Policy,
}

/// Each with its usual size.
const ROWS: [(Input, &str, usize); 10] = [
    (Input::Head, "Request head, KiB; 100 requests", 6),
    (Input::Body, "Body that a rule reads, KiB; 5 requests", 600),
    (Input::Nesting, "JSON nesting, levels; 100 requests", 12),
    (Input::ParkedBody, "Parked body, MiB; parked, allowed and sent", 10),
    (Input::Questions, "Open questions", STREAMS),
    (Input::Connections, "Connections, with a request each", 400),
    (Input::Children, "Children of a lease", 9),
    (Input::Secret, "Secret value, bytes; stored, then 100 requests", 1600),
    (Input::Import, "`.env` import, values", 200),
    (Input::Policy, "Policy, rules; start-up", 5000),
];

pub async fn run(stage: &Stage, keyward: &Path, rounds: usize) -> Result<String> {
    let mut table = format!(
        "### Growth\n\n| | Usual | Tenfold | ms, usual | ms, tenfold | Ratio | Peak MiB, usual | Peak MiB, tenfold | Ratio |\n| --- |{}\n",
        " ---: |".repeat(8)
    );
    for (input, name, usual) in ROWS {
        let (sizes, mut samples) = ([usual, usual * 10], [Vec::new(), Vec::new()]);
        for _ in 0..rounds {
            for (size, samples) in sizes.into_iter().zip(&mut samples) {
                let sample = timeout(Duration::from_secs(60), sample(stage, keyward, input, size)).await;
                samples.push(sample.context("timed out").flatten().with_context(|| format!("{name}: {size}"))?);
            }
        }
        let cells = |figure: usize| {
            let [usual, tenfold] =
                samples.each_ref().map(|samples| median(samples.iter().map(|sample| sample[figure])));
            format!("{} | {} | {:.1}", number(usual), number(tenfold), tenfold / usual)
        };
        let sizes = sizes.map(|size| number(size as f64).replace(".0", "")).join(" | ");
        table += &format!("| {name} | {sizes} | {} | {} |\n", cells(0), cells(1));
    }
    Ok(table)
}

/// The milliseconds and the peak MiB, on a fresh server.
async fn sample(stage: &Stage, keyward: &Path, input: Input, size: usize) -> Result<[f64; 2]> {
    let policy = policy(stage.origin, if input == Input::Policy { size } else { 0 });
    let server = Server::start(stage, keyward, Setup { settings: SETTINGS, policy: &policy, variables: &[] }).await?;
    let (route, small) = (&server.route, Call::get("/v1/charges"));
    // The first request mints a certificate and dials the origin.
    repeat(route, &small, "", 1).await?;
    let time = match input {
        Input::Head => {
            let field = |n| format!("X-Field-{n:02}: {}\r\n", random_text((size << 10) / 32 - 14));
            repeat(route, &small, &(0..32).map(field).collect::<String>(), 100).await?
        }
        Input::Body => repeat(route, &Call::post("/v1/backend/read", order(size << 10)), "", 5).await?,
        Input::Nesting => {
            let nested = format!("{}1{}", r#"{"a":"#.repeat(size - 1), "}".repeat(size - 1));
            repeat(route, &Call::post("/v1/backend/read", format!(r#"{{"amount":1,"a":{nested}}}"#)), "", 100).await?
        }
        Input::ParkedBody => park_body(&server, size << 20).await?,
        Input::Questions => ask(&server, size).await?,
        Input::Connections => connect(route, size).await?,
        Input::Children => make_children(route, size).await?,
        Input::Secret => {
            // The origin checks only how the value starts.
            let (value, started) = (SECRET.to_owned() + &random_text(size - SECRET.len()), Instant::now());
            server.call("POST /secrets", json!({"key": "KEY", "value": value})).await?;
            started.elapsed() + repeat(route, &small, "", 100).await?
        }
        Input::Import => import(&server, size).await?,
        Input::Policy => server.start_up,
    };
    let (peak, home) = (server.process.peak_kib() / 1024.0, server.home.clone());
    drop(server);
    fs::remove_dir_all(home)?;
    Ok([time.as_secs_f64() * 1e3, peak])
}

fn policy(origin: u16, more_rules: usize) -> String {
    let rule = |n| format!("{{ methods = ['GET', 'POST'], paths = '/v1/kind{n}/*', action = 'deny' }},\n");
    format!(
        "[connections.api]\nhosts = 'localhost:{origin}'\nsecret = 'KEY'\nrules = [{}
           {{ paths = '/v1/backend/read', json = {{ '$.amount' = {{ max = 5000 }} }}, action = 'allow' }},
           {{ paths = '/v1/backend/ask', action = 'ask' }},
           {{ paths = '/v1/charges', action = 'allow' }},
         ]",
        (0..more_rules).map(rule).collect::<String>()
    )
}

async fn repeat(route: &Route, call: &Call, fields: &str, count: usize) -> Result<Duration> {
    let (mut tls, head) = (route.open(HOST, false, true).await?, route.head(HOST, call, fields));
    let (mut buffer, started) = (Vec::with_capacity(4096), Instant::now());
    for _ in 0..count {
        exchange(&mut tls, [&head, &call.body], 200, &mut buffer).await?;
    }
    Ok(started.elapsed())
}

async fn await_questions(server: &Server, count: usize) -> Result<()> {
    // Listing the questions would cost more the more there are.
    let (mut admin, line) = (server.route.admin().await?, format!("\nkeyward_open_questions {count}\n"));
    while !admin.text("GET /metrics", Value::Null).await?.contains(&line) {
        sleep(Duration::from_millis(2)).await;
    }
    Ok(())
}

async fn park_body(server: &Server, bytes: usize) -> Result<Duration> {
    let call = Call { media_type: "application/octet-stream", ..Call::post("/v1/backend/ask", vec![0; bytes]) };
    let allow = async {
        await_questions(server, 1).await?;
        let pending = server.call("GET /approvals?state=pending", Value::Null).await?;
        let id = pending["approvals"][0]["id"].as_str().context("a question's id")?;
        server.call(&format!("POST /approvals/{id}"), json!({"decision": "allow"})).await
    };
    Ok(tokio::try_join!(repeat(&server.route, &call, "", 1), allow)?.0)
}

async fn ask(server: &Server, count: usize) -> Result<Duration> {
    let (started, mut parked) = (Instant::now(), Vec::new());
    for _ in 0..count / STREAMS {
        let mut connection = Http2::open(&server.route, &Call::get("/v1/backend/ask")).await?;
        for _ in 0..STREAMS {
            parked.push(connection.begin_distinct(parked.len()).await?);
        }
    }
    await_questions(server, count).await?;
    Ok(started.elapsed())
}

async fn connect(route: &Route, count: usize) -> Result<Duration> {
    let (head, started) = (route.head(HOST, &Call::get("/v1/charges"), ""), Instant::now());
    let one = async |_| {
        let mut tls = route.open(HOST, false, false).await?;
        exchange(&mut tls, [&head, &[]], 200, &mut Vec::with_capacity(4096)).await?;
        anyhow::Ok(tls)
    };
    let _open: Vec<_> = stream::iter(0..count).map(one).buffer_unordered(16).try_collect().await?;
    Ok(started.elapsed())
}

async fn make_children(route: &Route, count: usize) -> Result<Duration> {
    let body = json!({"agent": "default"}).to_string();
    let request = format!(
        "POST http://keyward.internal/leases HTTP/1.1\r\nHost: keyward.internal\r\n\
         Proxy-Authorization: Bearer {}\r\nContent-Length: {}\r\n\r\n{body}",
        route.token.as_ref().context("a lease")?,
        body.len()
    );
    let mut tcp = TcpStream::connect(("127.0.0.1", route.proxy)).await?;
    let (mut buffer, started) = (Vec::with_capacity(16 << 10), Instant::now());
    for _ in 0..count {
        exchange(&mut tcp, [request.as_bytes(), &[]], 200, &mut buffer).await?;
    }
    Ok(started.elapsed())
}

async fn import(server: &Server, count: usize) -> Result<Duration> {
    let file = server.home.join("import.env");
    fs::write(&file, (0..count).map(|n| format!("KEY_{n}={}\n", random_text(40))).collect::<String>())?;
    let started = Instant::now();
    server.command(&["secret", "import", &file.to_string_lossy()], &[])?;
    let time = started.elapsed();
    let stored = server.call("GET /secrets", Value::Null).await?["keys"].as_array().map(Vec::len);
    ensure!(stored == Some(count + 1), "not every value was imported");
    Ok(time)
}
