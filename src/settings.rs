//! `keyward.toml`.

use std::net::{Ipv4Addr, SocketAddr};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::ensure;
use rustls::pki_types::CertificateDer;
use schemars::JsonSchema;
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;

use crate::config::{List, Name, Problem, Size, SourceFile, Span, Text};
use crate::net::{AddrRange, Dialer, ProxyUrl, Tls, Upstream, Url, tls};
use crate::policy::Policy;

pub const FILE: &str = "keyward.toml";

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub proxy: Proxy,
    pub admin: Admin,
    pub upstream: Upstream,
    pub approvals: Approvals,
    pub audit: Audit,
    pub store: Store,
    pub limits: Limits,
    pub run: Run,
}

impl Settings {
    pub fn load(home: &Path) -> Result<Self, Problem> {
        // A link that leads nowhere is an error, not a reason to run on the defaults.
        if home.join(FILE).symlink_metadata().is_err() {
            return Ok(Self::default());
        }
        let file = SourceFile::read(home, FILE)?;
        // A complaint quotes its line, and goes to logs.
        file.parse().map_err(|_| {
            let masked =
                SourceFile::new(FILE, String::from_iter(file.text.split_inclusive('\n').map(without_password)));
            masked
                .parse::<Self>()
                .err()
                .unwrap_or_else(|| Problem::in_file(FILE, "a URL's password must be percent-encoded"))
        })
    }

    /// `own` are the addresses that this process listens on.
    pub fn dialer(&self, roots: &[CertificateDer<'static>], own: Vec<SocketAddr>) -> anyhow::Result<Dialer> {
        Dialer::new(&self.upstream, self.limits.connect_timeout.0, roots, own)
    }

    pub fn key_files(&self) -> impl Iterator<Item = &PathBuf> {
        self.proxy.tls.iter().chain(&self.admin.tls).map(|tls| &tls.key)
    }

    /// Checks what the settings say of other files.
    pub fn check(&self, home: &Path, policy: &Policy) -> anyhow::Result<()> {
        for Listener { agent, only, .. } in &self.proxy.listeners {
            ensure!(
                policy.has_agent(agent),
                "{FILE}: a listener names the agent `{agent}`, which no policy file defines"
            );
            for id in only.iter() {
                ensure!(
                    policy.subject(id).is_some(),
                    "{FILE}: a listener names the subject `{id}`, which no policy file defines"
                );
            }
        }
        for files in self.proxy.tls.iter().chain(&self.admin.tls) {
            tls::listener_config(home, files)?;
        }
        tls::extra_roots(home, &self.upstream).map(drop)
    }
}

fn without_password(line: &str) -> String {
    let masked = || {
        let (scheme, rest) = line.split_once("://")?;
        let (login, host) = rest.rsplit_once('@')?;
        Some(format!("{scheme}://{}:PASSWORD@{host}", login.split_once(':')?.0))
    };
    masked().unwrap_or_else(|| line.into())
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Proxy {
    pub listen: Text<SocketAddr>,
    pub advertise: Option<ProxyUrl>,
    pub workers: Option<NonZeroUsize>,
    pub tls: Option<Tls>,
    /// How long requests that are under way get after SIGTERM.
    pub drain: Span,
    pub listeners: Vec<Listener>,
}

impl Default for Proxy {
    fn default() -> Self {
        let listen = Text(([127, 0, 0, 1], 8380).into());
        Self { listen, advertise: None, workers: None, tls: None, drain: Span::seconds(25), listeners: Vec::new() }
    }
}

/// A port that stands for one agent, for clients that cannot send a proxy password.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Listener {
    pub listen: Text<SocketAddr>,
    pub agent: String,
    pub from: List<AddrRange>,
    #[serde(default)]
    pub only: List<String, true>,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Admin {
    pub listen: Text<SocketAddr>,
    pub advertise: Option<ProxyUrl>,
    pub tls: Option<Tls>,
}

impl Default for Admin {
    fn default() -> Self {
        Self { listen: Text(([127, 0, 0, 1], 8381).into()), advertise: None, tls: None }
    }
}

impl Admin {
    /// How people reach this listener.
    pub fn url(&self) -> String {
        let listened =
            || format!("{}://{}", if self.tls.is_some() { "https" } else { "http" }, reachable(self.listen.0));
        self.advertise.as_ref().map_or_else(listened, |url| url.origin.to_string())
    }
}

/// An address at which this machine reaches a listener.
pub fn reachable(listener: SocketAddr) -> SocketAddr {
    if listener.ip().is_unspecified() { (Ipv4Addr::LOCALHOST, listener.port()).into() } else { listener }
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Approvals {
    pub hold: Span,
    pub expire: Span,
    pub webhook: Option<Webhook>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Webhook {
    pub url: Url,
    /// A stored secret's name.
    pub secret: Name,
}

impl Default for Approvals {
    fn default() -> Self {
        Self { hold: Span::seconds(50), expire: Span::seconds(3600), webhook: None }
    }
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Store {
    #[schemars(with = "Option<String>")]
    url: Option<SecretString>,
    /// How long a node serves from memory while it cannot reach the database.
    pub grace: Span,
}

impl Default for Store {
    fn default() -> Self {
        Self { url: None, grace: Span::seconds(30) }
    }
}

impl Store {
    /// `None` for SQLite.
    pub fn url(&self) -> Option<String> {
        let written = self.url.as_ref().map(|url| url.expose_secret().to_owned());
        let urls = std::env::var("KEYWARD_STORE_URL").ok().into_iter().chain(written);
        urls.map(|url| url.trim().to_owned()).find(|url| !url.is_empty())
    }
}

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Audit {
    pub output: AuditOutput,
    /// The size at which a new file is begun.
    pub rotate: Size,
    pub keep: Span,
}

impl Default for Audit {
    fn default() -> Self {
        Self { output: AuditOutput::File, rotate: Size(256 << 20), keep: Span::seconds(90 * 86_400) }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum AuditOutput {
    #[default]
    File,
    Stdout,
}

/// What a confined command sees. A path starts with `/` or `~/`, or is below the command's working directory.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Run {
    pub write: List<PathBuf, true>,
    pub show: List<PathBuf, true>,
    pub hide: List<PathBuf, true>,
}

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    pub request_head: Size,
    pub head_timeout: Span,
    pub handshake_timeout: Span,
    pub connect_timeout: Span,
    pub silence: Span,
    pub connections: usize,
    pub rule_body: Size,
    pub rule_bodies: Size,
    pub parked_body: Size,
    pub parked_body_memory: Size,
    pub parked_bodies: Size,
    pub open_questions: usize,
    pub admin_request: Size,
    pub policy: Size,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            request_head: Size(64 << 10),
            head_timeout: Span::seconds(30),
            handshake_timeout: Span::seconds(10),
            connect_timeout: Span::seconds(10),
            silence: Span::seconds(15 * 60),
            connections: 10_000,
            rule_body: Size(8 << 20),
            rule_bodies: Size(1 << 30),
            parked_body: Size(2 << 30),
            parked_body_memory: Size(1 << 20),
            parked_bodies: Size(8 << 30),
            open_questions: 100,
            admin_request: Size(1 << 20),
            policy: Size(16 << 20),
        }
    }
}
