//! Wiring: everything that the proxy and the admin API share.

use std::fs;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use dashmap::DashMap;
use rustls::pki_types::CertificateDer;
use serde_json::json;
use zeroize::Zeroizing;

use crate::approval::{Approvals, Spooler};
use crate::audit::{Tally, Usage};
use crate::changes::{BY_HAND, Changes};
use crate::credential::{Login, Vault};
use crate::events::Events;
use crate::home::{Home, HomeLock, PUBLIC, write_atomically};
use crate::lease::Leases;
use crate::narrowing::Narrowings;
use crate::net::{Authority, Dialer, StoredAuthority, tls};
use crate::pass::Passes;
use crate::policy::{LivePolicy, Policy};
use crate::quota::FairQuota;
use crate::rate::Rates;
use crate::settings::{Settings, reachable};
use crate::store::Store;
use crate::suspension::Suspensions;
use crate::token::Tokens;

const AUTHORITY: &str = "certificate authority";

pub struct App {
    pub home: Home,
    pub settings: Settings,
    pub store: Arc<Store>,
    pub policy: LivePolicy,
    pub authority: Authority,
    pub vault: Arc<Vault>,
    /// Those that wait for a person, by id.
    pub logins: DashMap<String, Login>,
    pub tokens: Tokens,
    pub passes: Passes,
    pub suspensions: Suspensions,
    pub events: Events,
    pub changes: Changes,
    pub narrowings: Narrowings,
    pub usage: Arc<Usage>,
    pub tally: Arc<Tally>,
    /// The policy that `changes` has got to.
    pub recorded_policy: tokio::sync::Mutex<Arc<Policy>>,
    pub leases: Leases,
    pub approvals: Arc<Approvals>,
    pub spooler: Spooler,
    pub rates: Rates,
    /// The memory of the bodies that rules are reading.
    pub inspecting: FairQuota,
    _lock: HomeLock,
}

impl App {
    /// A server that `keyward run` started serves other commands too, so it must not use the first one's environment.
    pub async fn open(
        home: Home,
        lock: HomeLock,
        settings: Settings,
        dialer: Option<Arc<Dialer>>,
        is_temporary: bool,
    ) -> Result<Arc<Self>> {
        LivePolicy::recover(home.root())?;
        let policy = LivePolicy::load(home.root(), settings.limits.policy)?;
        let store = Arc::new(Store::open(&home).await?);
        let (leases, events) = (Leases::load(store.clone()).await?, Events::default());
        let spooler = Spooler::new(home.state("bodies"), settings.limits);
        let app = Self {
            authority: authority(&home, &store).await?,
            vault: Vault::load(store.clone(), &home, dialer, !is_temporary).await?,
            logins: DashMap::new(),
            tokens: Tokens::load(store.clone()).await?,
            passes: Passes(store.clone()),
            tally: Tally::new(store.clone()).into(),
            suspensions: Suspensions::load(store.clone()).await?,
            changes: Changes(store.clone()),
            narrowings: Narrowings::load(store.clone()).await?,
            usage: Usage::load(store.clone()).await?.into(),
            recorded_policy: policy.current().clone().into(),
            approvals: Approvals::load(store.clone(), &settings, &leases, &spooler, events.clone()).await?,
            store,
            leases,
            spooler,
            rates: Rates::default(),
            inspecting: FairQuota::new(settings.limits.rule_bodies.0),
            events,
            policy,
            home,
            settings,
            _lock: lock,
        };
        if app.publish("ca.pem", app.authority.pem())? || !app.home.certs().join("bundle.pem").exists() {
            app.publish_bundle(&tls::trusted_roots(app.home.root(), &app.settings.upstream)?)?;
        }
        Ok(Arc::new(app))
    }

    pub fn publish_bundle(&self, roots: &[CertificateDer]) -> Result<()> {
        self.publish("bundle.pem", &tls::bundle(roots, self.authority.pem())).map(drop)
    }

    /// Whether the file had to change.
    fn publish(&self, name: &str, pem: &str) -> Result<bool> {
        let path = self.home.certs().join(name);
        let stale = fs::read_to_string(&path).ok().is_none_or(|published| published != pem);
        if stale {
            write_atomically(&path, pem.as_bytes(), PUBLIC)?;
        }
        Ok(stale)
    }

    /// How sandboxes reach the proxy.
    pub fn proxy_url(&self, token: &str) -> String {
        let proxy = &self.settings.proxy;
        let (scheme, authority) = match &proxy.advertise {
            Some(url) => (url.origin.scheme.name(), format!("{}:{}", url.origin.host(), url.origin.port)),
            None => (if proxy.tls.is_some() { "https" } else { "http" }, reachable(proxy.listen.0).to_string()),
        };
        format!("{scheme}://keyward:{token}@{authority}")
    }

    /// The policy with any save that has just been made, for callers who may be acting on that save.
    pub async fn fresh_policy(self: &Arc<Self>) -> Arc<Policy> {
        if self.policy.is_behind() {
            let app = self.clone();
            let _ = tokio::task::spawn_blocking(move || app.policy.catch_up()).await;
        }
        self.policy.current().clone()
    }

    /// Tells the change log and the event stream of a step from the `recorded` policy to a `new` one.
    pub async fn record_policy(&self, recorded: &mut Arc<Policy>, new: Arc<Policy>, by: &str) -> Result<()> {
        if recorded.version == new.version {
            return Ok(());
        }
        self.events.announce("policy.loaded", None, || json!({ "policyVersion": new.version }));
        self.changes.record_policy(by, std::mem::replace(recorded, new.clone()), new).await
    }

    /// What has been taken from the audit records.
    pub async fn save_figures(&self) -> Result<()> {
        self.usage.save().await.and(self.tally.save().await)
    }

    /// Never ends.
    pub async fn keep_tidy(&self) {
        for second in (0..600).cycle() {
            if let Err(error) = self.tidy(second == 0).await {
                tracing::warn!("cannot tidy the store: {error:#}");
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    async fn tidy(&self, thoroughly: bool) -> Result<()> {
        self.approvals.expire().await?;
        self.save_figures().await?;
        if thoroughly {
            self.passes.forget_expired().await?;
            self.tally.forget_old().await?;
            self.leases.forget_expired().await?;
            self.rates.forget_old(crate::clock::now());
            self.logins.retain(|_, login| crate::clock::now() < login.expires_at);
            let policy = self.policy.current().clone();
            self.vault.forget_removed(&policy).await?;
            self.approvals.ledger.forget_old().await?;
        }
        let mut recorded = self.recorded_policy.lock().await;
        let current = self.policy.current().clone();
        self.record_policy(&mut recorded, current, BY_HAND).await
    }
}

async fn authority(home: &Home, store: &Store) -> Result<Authority> {
    if let Some(stored) = store.key(AUTHORITY).await? {
        return Authority::new(&serde_json::from_slice(&stored)?);
    }
    let published = home.certs().join("ca.pem");
    ensure!(
        !published.exists(),
        "{} is trusted by sandboxes, but the store has no key for it; restore state/keyward.db, or delete that file to make a new CA",
        published.display()
    );
    let stored = StoredAuthority::generate()?;
    store.add_key(AUTHORITY, &Zeroizing::new(serde_json::to_vec(&stored)?)).await?;
    Authority::new(&stored)
}
