//! Starting each proxy, tuned as well as is known. All verify the origin's certificate and log each request.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use futures_util::future::try_join_all;
use serde_json::{Value, json};

use crate::client::{Call, Http2, Route, exchange};
use crate::process::{Process, free_port};
use crate::stage::{SECRET, Stage, nginx};

pub const PROXY_CORE: &str = "1";
/// What these do not allow is refused, which would stop the run.
const BODY_RULES: &str = "rules_first = [
  { paths = '/v1/backend/sink', json = { '$.amount' = { max = 5000 }, '$.currency' = 'eur' }, action = 'allow' },
  { paths = '/v1/backend/app.git/**', git = { op = 'push', refs = 'refs/heads/agent/**' }, action = 'allow' },
  { paths = '/v1/backend/**', action = 'deny' },
]";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, ValueEnum)]
pub enum Kind {
    Keyward,
    Squid,
    Hudsucker,
    Nginx,
    Mitmproxy,
    Relay,
    LargePolicy,
    ManyLeases,
    TwoWorkers,
    Parked,
    BodyRules,
    Token,
    Sigv4,
    FromCommand,
    /// The binary given with --baseline
    Baseline,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Keyward => "Keyward",
            Self::Squid => "Squid",
            Self::Hudsucker => "hudsucker",
            Self::Nginx => "nginx",
            Self::Mitmproxy => "mitmproxy",
            Self::Relay => "blind relay",
            Self::LargePolicy => "Keyward, a large organisation",
            Self::ManyLeases => "Keyward, 100,000 leases",
            Self::TwoWorkers => "Keyward, two workers",
            Self::Parked => "Keyward, 10,000 parked requests",
            Self::BodyRules => "Keyward, with a rule that reads it",
            Self::Token => "Keyward, an OAuth token",
            Self::Sigv4 => "Keyward, SigV4",
            Self::FromCommand => "Keyward, a key from a command",
            Self::Baseline => "baseline",
        }
    }
}

pub struct Peer {
    pub process: Process,
    pub route: Route,
    _parked: Vec<h2::client::ResponseFuture>,
}

impl Peer {
    pub async fn start(kind: Kind, stage: &Stage, keyward: &Path) -> Result<Self> {
        let (port, folder) = (free_port()?, stage.path());
        let (root, number, bearer) = (folder.to_string_lossy(), port.to_string(), format!("Bearer {SECRET}"));
        let mut route =
            Route { proxy: port, origin: stage.origin, connects: true, token: None, credential: None, admin: None };
        let ours = |name| anyhow::Ok(std::env::current_exe()?.with_file_name(name).to_string_lossy().into_owned());
        let start = |words: &[&str]| Process::start(PROXY_CORE, words, port, folder);
        let process = match kind {
            Kind::Hudsucker => start(&[&ours("hudsucker")?, &number, &root, &bearer])?,
            Kind::Relay => {
                route.credential = Some(bearer);
                start(&[&ours("relay")?, &number])?
            }
            Kind::Squid => start(&["squid", "-N", "-n", &format!("bench{port}"), "-f", &squid_config(stage, port)?])?,
            Kind::Mitmproxy => {
                fs::write(
                    folder.join("mitmproxy-ca.pem"),
                    [fs::read(folder.join("ca.key"))?, fs::read(folder.join("ca.pem"))?].concat(),
                )?;
                let options = [
                    &format!("confdir={root}"),
                    &format!("ssl_verify_upstream_trusted_ca={root}/ca.pem"),
                    &format!("modify_headers=/~q/Authorization/{bearer}"),
                    "stream_large_bodies=64k",
                    "connection_strategy=lazy",
                    "upstream_cert=false",
                ];
                start(
                    &[
                        &["mitmdump", "--listen-host", "127.0.0.1", "-p", &number][..],
                        &options.map(|option| ["--set", option]).concat(),
                    ]
                    .concat(),
                )?
            }
            Kind::Nginx => {
                route.connects = false;
                nginx(folder, PROXY_CORE, port, &reverse_proxy(stage, port))?
            }
            _ => start_keyward(kind, stage, keyward, &mut route).await?,
        };
        let _parked = if kind == Kind::Parked { park(&route, 50).await? } else { Vec::new() };
        Ok(Self { process, route, _parked })
    }
}

/// Opens 200 questions on each connection, under a lease of their own.
pub async fn park(route: &Route, connections: usize) -> Result<Vec<h2::client::ResponseFuture>> {
    let mut admin = route.admin().await?;
    let lease = admin.call("POST /leases", json!({"agent": "default"})).await?;
    let (route, mut parked) = (Route { token: lease["token"].as_str().map(String::from), ..route.clone() }, Vec::new());
    for _ in 0..connections {
        let mut connection = Http2::open(&route, &Call::get("/v1/ask")).await?;
        for _ in 0..200 {
            parked.push(connection.begin_distinct(parked.len()).await?);
        }
    }
    for _ in 0..60 {
        tokio::time::sleep(Duration::from_secs(2)).await;
        if admin.call("GET /approvals?state=pending", Value::Null).await?["approvals"].as_array().map(Vec::len)
            == Some(parked.len())
        {
            return Ok(parked);
        }
    }
    anyhow::bail!("the requests were not all parked")
}

/// A build without scrubbing or audit would score better, and must not.
async fn check_defaults(route: &Route, home: &Path) -> Result<()> {
    let (head, mut echo) = (route.head("localhost", &Call::get("/v1/echo"), ""), Vec::with_capacity(4096));
    exchange(&mut route.open("localhost", false, false).await?, [&head, &[]], 200, &mut echo).await?;
    ensure!(String::from_utf8(echo)?.contains(&"*".repeat(SECRET.len())), "the echo is not masked");
    tokio::time::sleep(Duration::from_millis(300)).await;
    ensure!(fs::read_to_string(home.join("state/audit.jsonl"))?.contains("/v1/echo"), "the request is not recorded");
    Ok(())
}

fn reverse_proxy(stage: &Stage, port: u16) -> String {
    let (root, origin) = (stage.path().display(), stage.origin);
    format!(
        "upstream origin {{ server 127.0.0.1:{origin}; keepalive 128; keepalive_requests 1000000000; }}
         map $http_upgrade $upgrading {{ default upgrade; '' ''; }}
         server {{
           listen 127.0.0.1:{port} ssl http2 backlog=4096;
           access_log {root}/nginx-{port}.log combined buffer=64k;
           location / {{
             proxy_pass https://origin;
             proxy_ssl_verify on; proxy_ssl_trusted_certificate {root}/ca.pem; proxy_ssl_name localhost;
             proxy_ssl_protocols TLSv1.3;
             proxy_set_header Authorization 'Bearer {SECRET}';
             proxy_set_header Upgrade $http_upgrade; proxy_set_header Connection $upgrading;
             proxy_buffer_size 256k; proxy_buffers 4 256k; client_body_buffer_size 256k;
           }}
         }}"
    )
}

fn squid_config(stage: &Stage, port: u16) -> Result<String> {
    let root = stage.path().display();
    let (generator, certificates) = ("/usr/lib/squid/security_file_certgen", format!("{root}/squid-{port}"));
    ensure!(Command::new(generator).args(["-c", "-s", &certificates, "-M", "4MB"]).output()?.status.success());
    ensure!(Command::new("chmod").args(["-R", "a+rwX", &certificates]).status()?.success());
    fs::write(stage.path().join("hosts"), "127.0.0.1 localhost\n")?;
    // Peeking at the origin before bumping would make its new connections far slower.
    let config = format!(
        "http_port 127.0.0.1:{port} ssl-bump tls-cert={root}/ca.pem tls-key={root}/ca.key generate-host-certificates=on options=NO_TICKET
         sslcrtd_program {generator} -s {certificates} -M 4MB
         sslcrtd_children 1
         ssl_bump bump all
         tls_outgoing_options cafile={root}/ca.pem
         request_header_add Authorization \"Bearer {SECRET}\" all
         http_access allow all
         cache deny all
         server_pconn_for_nonretriable allow all
         read_ahead_gap 256 KB
         buffered_logs on
         access_log stdio:{certificates}/access.log
         cache_log /dev/stderr
         pid_filename none
         netdb_filename none
         pinger_enable off
         hosts_file {root}/hosts
         dns_nameservers 127.0.0.1
         visible_hostname localhost
         max_filedescriptors 16384
        "
    );
    fs::write(format!("{certificates}.conf"), config)?;
    Ok(format!("{certificates}.conf"))
}

async fn start_keyward(kind: Kind, stage: &Stage, binary: &Path, route: &mut Route) -> Result<Process> {
    let (port, admin_port, Stage { origin, far_origin, http1_origin, .. }) = (route.proxy, free_port()?, stage);
    let home = stage.path().join(format!("keyward-{port}"));
    fs::create_dir_all(home.join("policies"))?;
    let settings = format!(
        "proxy.listen = '127.0.0.1:{port}'
         admin.listen = '127.0.0.1:{admin_port}'
         upstream.ca_files = '../ca.pem'
         approvals.hold = '1h'
         limits.open_questions = 10000
         [upstream.resolve]
         'localhost:{http1_origin}' = '127.0.0.1:{http1_origin}'
         'localhost:{origin}' = '127.0.0.1:{origin}'
         'localhost:{far_origin}' = '127.0.0.1:{far_origin}'
         '*.bench.test:{origin}' = '127.0.0.1:{origin}'"
    );
    fs::write(home.join("keyward.toml"), settings)?;
    let hosts = format!(
        "['localhost:{origin}', 'localhost:{http1_origin}', 'localhost:{far_origin}', '*.bench.test:{origin}']"
    );
    fs::write(home.join("policies/main.toml"), policy(&hosts, kind) + &form(kind, *origin))?;
    let cores = if kind == Kind::TwoWorkers { "0,1" } else { PROXY_CORE };
    let process = Process::start(
        cores,
        &[&binary.to_string_lossy(), "serve", "--home", &home.to_string_lossy()],
        admin_port,
        stage.path(),
    )?;
    for _ in 0..1000 {
        if !home.join("state/server.json").exists() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }

    route.admin = Some((admin_port, fs::read_to_string(home.join("state/owner.token"))?));
    let mut admin = route.admin().await?;
    let secret = match kind {
        Kind::Token => json!({"key": "KEY", "variables": {"CLIENT_ID": "rig", "CLIENT_SECRET": "rig"}}),
        // The origin looks for the key's id, and does not check the signature.
        Kind::Sigv4 => {
            json!({"key": "KEY", "variables": {"AWS_ACCESS_KEY_ID": SECRET, "AWS_SECRET_ACCESS_KEY": "k".repeat(40)}})
        }
        _ => json!({"key": "KEY", "value": SECRET}),
    };
    if kind != Kind::FromCommand {
        admin.call("POST /secrets", secret).await?;
    }
    let lease = admin.call("POST /leases", json!({"agent": "default"})).await?;
    route.token = Some(lease.get("token").and_then(Value::as_str).context("a lease's token")?.into());
    check_defaults(route, &home).await?;
    if kind == Kind::ManyLeases {
        let issue = async || {
            let mut admin = route.admin().await?;
            for _ in 0..100_000 / 32 {
                admin.call("POST /leases", json!({"agent": "default"})).await?;
            }
            anyhow::Ok(())
        };
        try_join_all((0..32).map(|_| issue())).await?;
    }
    Ok(process)
}

/// The lines that follow the connection's table.
fn form(kind: Kind, origin: u16) -> String {
    match kind {
        Kind::Token => format!("auth.oauth2.token_url = 'https://localhost:{origin}/token'"),
        Kind::Sigv4 => "auth.sigv4 = { region = 'eu-west-1', service = 's3' }".into(),
        Kind::FromCommand => format!("[secrets.KEY]\nfrom.command = ['echo', '{SECRET}']"),
        _ => String::new(),
    }
}

/// 200 rules of which the last matches; or 10,000, in a large organisation.
pub fn policy(hosts: &str, kind: Kind) -> String {
    let large = kind == Kind::LargePolicy;
    let rules = |count: usize| -> String {
        let shapes = ["/v1/kind#/*", "/v1/*/part#/**", "/v1/{a,b}#/*/items", "/v2/files#/*.json"];
        let rule = |n: usize| {
            format!(
                "{{ methods = ['GET', 'POST'], paths = '{}', action = 'deny' }},\n",
                shapes[n % 4].replace('#', &n.to_string())
            )
        };
        let ask = "{ paths = '/v1/ask', action = 'ask' },\n".to_owned();
        (2..count)
            .map(rule)
            .chain([ask])
            .chain(["{ methods = ['GET', 'POST', 'WEBSOCKET'], paths = '/v1/**', action = 'allow' }".into()])
            .collect()
    };
    let mut text = format!(
        "[connections.api]\nhosts = {hosts}\nsecret = 'KEY'\nscope = 'instance'\nrules = [{}]\n",
        rules(if large { 5005 } else { 200 })
    );
    if kind == Kind::BodyRules {
        text += BODY_RULES;
    }
    if large {
        text += &organisation(&rules(5));
    }
    text
}

/// 10 orgs, 1,000 teams with a connection each, 10,000 agents, and 10,000 resources, of which requests name one.
fn organisation(rules: &str) -> String {
    let orgs = (0..10).map(|n| format!("[orgs.o{n}]\naccess = {{ pypi = true }}\n"));
    let teams = (0..1000).map(|n| {
        format!("[teams.t{n}]\norg = 'o{}'\n[connections.c{n}]\nhosts = '*.c{n}.test'\nsecret = 'KEY'\nscope = 'team:t{n}'\nrules = [{rules}]\n", n % 10)
    });
    let agents_and_resources = (0..10_000).map(|n| {
        let (agent, item) =
            if n == 0 { ("default".into(), "charges".into()) } else { (format!("a{n}"), format!("item{n}")) };
        let team = n % 1000;
        format!(
            "[agents.{agent}]\nteam = 't{team}'\naccess = {{ npm = true }}\n\
             [resources.r{n}]\nconnector = 'api'\npaths = '/v1/{item}/**'\naccess = {{ 'team:t{team}' = 'write' }}\n"
        )
    });
    orgs.chain(teams).chain(agents_and_resources).collect()
}
