//! The lease of one command, from asking for it to its end.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Context as _, Result, bail};
use axum::body::Body;
use clap::Args;
use http::Method;
use http_body_util::BodyExt;
use serde_json::{from_value, json};
use tempfile::TempDir;

use crate::admin::{Counted, Ended, Issued, Needs};
use crate::cli::client::{Client, item};
use crate::cli::env::{STALE_POLICY, Terms};
use crate::config::Name;
use crate::home::Home;
use crate::net::{HostPattern, ProxyUrl, tls};
use crate::policy::{Additions, Card, VarValue, Variable, Vars, is_placeholder};
use crate::sandbox::SourcePaths;

#[derive(Args)]
pub struct Requests {
    /// Log in to these connectors with the keys in your environment; `keyward connectors` lists them
    #[arg(long, value_delimiter = ',', value_name = "CONNECTOR,...", value_parser = |name: &str| name.trim().parse::<Name>())]
    pub connect: Vec<Name>,
    /// Let any request to these hosts out, without a credential
    #[arg(long, value_delimiter = ',', value_name = "HOST,...")]
    pub allow: Vec<HostPattern>,
    /// Set a connector's var, as in github.repos=acme/app; repeat it or use commas for several values
    #[arg(long, value_name = "CONNECTOR.NAME=VALUE")]
    var: Vec<Assignment>,
    #[command(flatten)]
    terms: Terms,
}

#[derive(Clone)]
struct Assignment {
    connector: String,
    name: String,
    values: Vec<VarValue>,
}

impl FromStr for Assignment {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parts = text.split_once('=').and_then(|(var, values)| Some((var.trim().split_once('.')?, values)));
        let ((connector, name), values) = parts.ok_or("expected CONNECTOR.NAME=VALUE, as in github.repos=acme/app")?;
        let values = if values.contains('{') {
            vec![values.parse()?]
        } else {
            values.split(',').map(str::parse).collect::<Result<_, _>>()?
        };
        Ok(Self { connector: connector.into(), name: name.into(), values })
    }
}

pub struct Grant {
    lease: Issued,
    pub additions: Additions,
    /// The connected connectors that have a login in policy too.
    pub shadowed: Vec<String>,
    pub connectors: Vec<Card>,
    /// Where this machine reaches the proxy.
    pub proxy: ProxyUrl,
    /// The same for the command, without the token.
    pub seen_as: String,
    pub withhold: BTreeSet<String>,
    pub source_paths: SourcePaths,
    pub certs: PathBuf,
    /// For a remote server's certificates.
    _scratch: Option<TempDir>,
    /// The lease ends when this is dropped.
    _hold: Body,
}

impl Grant {
    pub async fn obtain(client: &Client, home: &Home, requests: &Requests) -> Result<Self> {
        let names: Vec<_> = requests.connect.iter().map(Name::to_string).collect();
        let needs: Needs = from_value(client.get(&format!("/runs/needs?connect={}", names.join(","))).await?)?;
        if needs.policy_is_stale {
            eprintln!("{STALE_POLICY}");
        }
        let additions = additions(requests, &needs.connectors)?;
        for name in &needs.shadowed {
            eprintln!(
                "keyward: --connect {name} takes the place of its connection in your policy, with its vars and rules"
            );
        }
        let mut secrets = BTreeMap::new();
        // A server of the owner's has an environment of its own.
        for variable in needs.sources.iter().filter(|_| client.is_temporary()) {
            secrets.extend(value_of(&variable.0).map(|value| (Additions::secret_name(variable), json!(value))));
        }
        let mut source_paths = if client.local.is_some() { needs.source_paths } else { SourcePaths::default() };
        for card in &needs.connectors {
            let Some(Some(variable)) = additions.connect.get(&card.id) else { continue };
            secrets.insert(Additions::secret_name(variable), key_of(card, variable)?);
            source_paths
                .files
                .extend(value_of(&variable.0).filter(|_| card.is_in_file).map(std::path::absolute).transpose()?);
        }

        let scratch = client.local.is_none().then(TempDir::new).transpose()?;
        let certs = scratch.as_ref().map_or_else(|| home.certs(), |scratch| scratch.path().into()).canonicalize()?;
        let mut terms = requests.terms.json(Some(&certs));
        if let Some(only) = terms.get_mut("only").and_then(|only| only.as_array_mut()) {
            only.retain(|id| !names.iter().any(|name| id == name));
            only.extend(names.into_iter().map(Into::into));
        }
        let asked = json!({ "lease": terms, "additions": additions, "secrets": secrets });
        let mut hold = client.open(Method::POST, "/runs", Some(asked)).await?.into_body();
        let lease: Issued = serde_json::from_str(&first_event(&mut hold).await?)?;
        if scratch.is_some() {
            fs::write(certs.join("ca.pem"), &lease.ca_pem)?;
            fs::write(
                certs.join("bundle.pem"),
                tls::bundle(&rustls_native_certs::load_native_certs().certs, &lease.ca_pem),
            )?;
        }
        let proxy = client
            .local
            .as_ref()
            .map_or(lease.proxy_url.clone(), |(running, _)| format!("http://{}", running.local_proxy));
        let proxy: ProxyUrl = proxy.parse().map_err(anyhow::Error::msg)?;
        let seen_as = format!("{}://{}:{}", proxy.origin.scheme.name(), proxy.origin.host(), proxy.origin.port);
        Ok(Self {
            lease,
            additions,
            shadowed: needs.shadowed,
            connectors: needs.connectors,
            proxy,
            seen_as,
            withhold: needs.withhold,
            source_paths,
            certs,
            _scratch: scratch,
            _hold: hold,
        })
    }

    pub fn has_ssh_keys(&self) -> bool {
        !self.lease.ssh_keys.is_empty()
    }

    pub fn with_token(&self, proxy: &str) -> String {
        proxy.replacen("://", &format!("://keyward:{}@", self.lease.token), 1)
    }

    pub fn variables(&self) -> impl Iterator<Item = (&str, String)> {
        let proxy_url = self.with_token(&self.seen_as);
        let seen = move |value: &String| if *value == self.lease.proxy_url { proxy_url.clone() } else { value.clone() };
        self.lease.env.iter().map(move |(name, value)| (&**name, seen(value)))
    }

    /// Gives what was refused.
    pub async fn end(self, client: &Client) -> Result<Vec<Counted>> {
        Ok(from_value::<Ended>(client.call(Method::DELETE, &item("/runs", &self.lease.id), None).await?)?.refused)
    }
}

fn value_of(variable: &str) -> Option<String> {
    std::env::var(variable).ok().filter(|value| !value.trim().is_empty())
}

fn key_of(card: &Card, Variable(variable): &Variable) -> Result<serde_json::Value> {
    let value = value_of(variable).unwrap_or_default();
    Ok(if card.is_in_file {
        fs::read_to_string(value).with_context(|| format!("cannot read the file that {variable} names"))?.into()
    } else if card.bundle.is_empty() {
        value.into()
    } else {
        card.bundle.iter().filter_map(|name| Some((name, value_of(name)?))).collect()
    })
}

fn additions(requests: &Requests, connectors: &[Card]) -> Result<Additions> {
    let mut additions = Additions { allow: requests.allow.clone(), ..Additions::default() };
    for Assignment { connector, name, values } in &requests.var {
        let Vars(vars) = additions.vars.entry(connector.clone()).or_default();
        let all = vars.remove(name).into_iter().flatten().chain(values.iter().cloned());
        vars.insert(name.clone(), all.collect::<Vec<_>>().into());
    }
    for Card { id, variables, needs, .. } in connectors {
        let found = variables.iter().find_map(|variable| Some((variable, value_of(variable)?)));
        match found {
            None if !variables.is_empty() => {
                bail!("--connect {id} needs its key in {}, which is not set", variables.join(" or "))
            }
            Some((variable, value)) if is_placeholder(&value) => {
                bail!(
                    "--connect {id} needs its key in {variable}, which holds a placeholder: this shell is behind Keyward"
                )
            }
            _ => additions.connect.insert(id.clone(), found.map(|(variable, _)| Variable(variable.clone()))),
        };
        if let Some(var) =
            needs.iter().find(|var| additions.vars.get(id).is_none_or(|Vars(set)| !set.contains_key(*var)))
        {
            bail!("--connect {id} needs --var {id}.{var}=VALUE");
        }
    }
    Ok(additions)
}

async fn first_event(stream: &mut Body) -> Result<String> {
    let mut text = Vec::new();
    while memchr::memmem::find(&text, b"\n\n").is_none() {
        text.extend(stream.frame().await.context("the server sent no lease")??.into_data().unwrap_or_default());
    }
    Ok(String::from_utf8(text)?.lines().filter_map(|line| line.strip_prefix("data:")).collect())
}
