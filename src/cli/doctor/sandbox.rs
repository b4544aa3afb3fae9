//! Whether the programs of this shell will get through Keyward, and only through it.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context as _, Result, anyhow, ensure};
use http::Request;
use http_body_util::{BodyExt, Full};
use serde_json::Value;

use super::{Findings, proxy_variable};
use crate::cli::Context;
use crate::cli::client::{dialer_for, items, text};
use crate::net::{Io, Origin, ProxyUrl, Scheme, send_once, tls};
use crate::proxy::INTERNAL_HOST;
use crate::sandbox::{ADDS_TRUST, REPLACES_TRUST, is_credential};
use crate::settings::Settings;

const ANEW: &str = "`keyward run` and `keyward env` set them all";

pub async fn examine(context: &Context, findings: &mut Findings) -> Option<()> {
    let proxy = findings.check("variables", variables(), |proxy| format!("the proxy is {proxy}"))?;
    let introduce = |me: &Value| {
        let subjects: Vec<_> = items(me, "subjects").iter().map(|subject| text(subject, "id")).collect();
        format!("the agent {} can use [{}]", text(me, "agent"), subjects.join(", "))
    };
    findings.check("lease", me(&proxy).await, introduce)?;
    findings
        .check("trust", trust(&proxy).await, |()| "every certificate variable names a file with Keyward's CA".into());

    let is_real = |(name, value): &(String, String)| {
        is_credential(name, value) && !value.contains("keyward") && !name.starts_with("GIT_CONFIG_")
    };
    let texts = env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
    let real: Vec<_> = texts.filter(is_real).map(|(name, _)| name).collect();
    if !real.is_empty() {
        findings.warn("secrets", format!("these may hold real credentials: {}; leave them out", real.join(", ")));
    }
    let home = context.home.clone().or_else(|| Some(env::home_dir()?.join(".keyward")));
    if home.is_some_and(|home| std::fs::File::open(home.join("state/keyward.db")).is_ok()) {
        findings.warn("walls", "Keyward's home can be read from here; use `keyward run`, or mount only its certs/");
    }
    let routes = std::fs::read_to_string("/proc/net/route").unwrap_or_default();
    if routes.lines().any(|route| route.split_whitespace().nth(1) == Some("00000000")) {
        findings
            .warn("walls", "there is a default route; unless a firewall closes it, the proxy is not the only way out");
    }
    if node_ignores_proxy() {
        findings.warn("node", "this Node's fetch ignores the proxy variables; it needs 22.21 or later, and not 23");
    }
    Some(())
}

fn variables() -> Result<ProxyUrl> {
    let url = proxy_variable().with_context(|| format!("HTTPS_PROXY is not set; {ANEW}"))?;
    let mut odd = vec!["HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy"];
    odd.retain(|name| env::var(name).as_ref() != Ok(&url));
    ensure!(
        odd.is_empty(),
        "programs differ in which proxy variable they read, and {} is not like the rest; {ANEW}",
        odd.join(" or ")
    );
    let exempts_all = |name: &&str| env::var(name).is_ok_and(|hosts| hosts.split(',').any(|host| host.trim() == "*"));
    ensure!(
        !["NO_PROXY", "no_proxy"].iter().any(exempts_all),
        "NO_PROXY holds `*`, which turns the proxy off; remove that"
    );
    url.parse().map_err(|fault| anyhow!("HTTPS_PROXY is no proxy's address: {fault}"))
}

async fn tunnel(proxy: &ProxyUrl, origin: &Origin) -> Result<Io> {
    let away = "start `keyward serve`, and check that `[proxy] listen` and `advertise` can be reached from here";
    let io = dialer_for(&proxy.origin)?.open(&proxy.origin).await.context(away)?;
    let target = format!("{}:{}", origin.host(), origin.port);
    let connected =
        tokio::time::timeout(Settings::default().limits.connect_timeout.0, proxy.connect(io, &target)).await;
    connected
        .context("the proxy does not answer")?
        .map_err(|error| anyhow!("the proxy does not take this lease ({error}); make a new one"))
}

async fn me(proxy: &ProxyUrl) -> Result<Value> {
    let origin = Origin::parse(Scheme::Http, INTERNAL_HOST).map_err(anyhow::Error::msg)?;
    let response =
        send_once(tunnel(proxy, &origin).await?, &origin, Request::get("/me").body(Full::default())?).await?;
    let is_success = response.status().is_success();
    let answer: Value = serde_json::from_slice(&response.into_body().collect().await?.to_bytes())
        .context("this proxy is not Keyward")?;
    ensure!(is_success, "{}", text(&answer, "message"));
    Ok(answer)
}

async fn trust(proxy: &ProxyUrl) -> Result<()> {
    let mut tried: Vec<PathBuf> = Vec::new();
    for name in REPLACES_TRUST.iter().chain(&ADDS_TRUST) {
        let file = PathBuf::from(env::var_os(name).with_context(|| format!("{name} is not set; {ANEW}"))?);
        if !tried.contains(&file) {
            let remedy =
                "mount Keyward's certs/ there, or give `certsDir` when making the lease; also check this clock";
            handshake(proxy, &file)
                .await
                .with_context(|| format!("{name} does not make the proxy trusted; {remedy}"))?;
            tried.push(file);
        }
    }
    Ok(())
}

async fn handshake(proxy: &ProxyUrl, roots: &Path) -> Result<()> {
    let origin = Origin::parse(Scheme::Https, INTERNAL_HOST).map_err(anyhow::Error::msg)?;
    let dialer = Settings::default().dialer(&tls::read_certificates(roots)?, Vec::new())?;
    Ok(dialer.secure(&origin, tunnel(proxy, &origin).await?).await.map(drop)?)
}

fn node_ignores_proxy() -> bool {
    let version = Command::new("node").arg("--version").output().map(|output| output.stdout).unwrap_or_default();
    let version = String::from_utf8_lossy(&version);
    let mut numbers = version.trim().trim_start_matches('v').split('.').map_while(|number| number.parse::<u32>().ok());
    matches!((numbers.next(), numbers.next()), (Some(..22 | 23), _) | (Some(22), Some(..21)))
}
