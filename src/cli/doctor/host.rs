//! Whether this machine can run Keyward.

use std::process::{Command, Stdio};

use anyhow::{Context as _, Result, ensure};

use super::{Findings, proxy_variable};
use crate::cli::client::{Client, text};
use crate::cli::{Context, check};
use crate::home::Home;
use crate::net::{Acceptor, tls};
use crate::settings::Settings;

pub async fn examine(context: &Context, findings: &mut Findings) -> Option<()> {
    let home = findings.check("home", context.home(), |home| home.root().display().to_string())?;
    let settings = findings.check("settings", Settings::load(home.root()).map_err(Into::into), |_| "load".into())?;
    let policy =
        findings.check("policy", check::load(&home, &settings), |policy| format!("version {}", policy.version))?;

    let client = findings.check("store", open(context).await, |_| "opens".into())?;
    let good = if client.has_server() { "answers" } else { "works, though no server is running" };
    let warnings = findings.check("admin API", check::warnings(&client, &policy).await, |_| good.into())?;
    warnings.into_iter().for_each(|warning| findings.warn("policy", warning));
    if !client.has_server() {
        let listeners = settings.proxy.listeners.iter().map(|listener| listener.listen);
        for address in [settings.proxy.listen, settings.admin.listen].into_iter().chain(listeners) {
            if let Err(error) = Acceptor::bind(address.0) {
                findings.warn("ports", format!("`keyward serve` {error}"));
            }
        }
    }
    drop(client);

    findings.check("upstream", upstream(&home, &settings).await, Clone::clone);
    if settings.upstream.proxy.is_none() && proxy_variable().is_some_and(|url| !url.contains("kwl_")) {
        findings.warn(
            "upstream",
            "Keyward ignores this shell's HTTPS_PROXY; if that is the way out, set `[upstream] proxy`",
        );
    }
    if settings.proxy.listen.0.ip().is_unspecified() && settings.proxy.advertise.is_none() {
        findings
            .warn("settings", "leases will name 127.0.0.1 as the proxy; for other machines, set `[proxy] advertise`");
    }
    findings.check("confinement", confine(&home), |()| "works".into())
}

/// A running server has the store open already, and is asked about it.
async fn open(context: &Context) -> Result<Client> {
    let client = Client::new(context).await?;
    // This call makes it try the store, of which the next tells.
    client.get("/status").await?;
    ensure!(text(&client.get("/readyz").await?, "state") == "ready", "the server cannot reach it; its log says why");
    Ok(client)
}

async fn upstream(home: &Home, settings: &Settings) -> Result<String> {
    let roots = tls::trusted_roots(home.root(), &settings.upstream)?;
    ensure!(!roots.is_empty(), "no root certificate is trusted; install ca-certificates, or set `[upstream] ca_files`");
    let mut good = format!("{} root certificates", roots.len());
    if let Some(parent) = &settings.upstream.proxy {
        let dialer = settings.dialer(&roots, Vec::new())?;
        dialer.open(&parent.origin).await.context("check `[upstream] proxy`")?;
        good += &format!(", and the parent proxy {parent} answers");
    }
    Ok(good)
}

fn confine(home: &Home) -> Result<()> {
    let (mut trial, folder) = (Command::new(std::env::current_exe()?), tempfile::tempdir()?);
    trial.arg("--home").arg(home.root()).args(["run", "--", "true"]).current_dir(&folder).stdin(Stdio::null());
    let output = trial.output()?;
    ensure!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr).trim().trim_start_matches("keyward: ")
    );
    Ok(())
}
