//! Wiring: everything that the proxy and the admin API share.

mod authority;
pub mod documents;
mod tidy;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::{Context, Result};
use arc_swap::ArcSwap;
use dashmap::DashMap;
use serde_json::json;

use crate::approval::{Approvals, Spooler};
use crate::audit::{Log, Tally, Usage};
use crate::changes::{BY_HAND, Changes};
use crate::credential::{Login, Vault};
use crate::events::Events;
use crate::home::{Home, HomeLock};
use crate::lease::Leases;
use crate::narrowing::Narrowings;
use crate::net::{Authority, Dialer};
use crate::pass::Passes;
use crate::policy::{LivePolicy, Policy};
use crate::quota::FairQuota;
use crate::rate::Rates;
use crate::refusal::{Code, Refusal};
use crate::settings::{Settings, reachable};
use crate::store::{Store, Topic};
use crate::suspension::Suspensions;
use crate::token::Tokens;

pub struct App {
    pub home: Home,
    pub settings: Settings,
    pub store: Arc<Store>,
    pub policy: LivePolicy,
    pub authority: ArcSwap<Authority>,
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
    /// Rings if this node can no longer follow the store.
    pub out_of_step: tokio::sync::Notify,
    pub is_draining: AtomicBool,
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
        // Before the store, so that a fault in the files leaves nothing behind.
        let in_files = settings
            .store
            .url()
            .is_none()
            .then(|| LivePolicy::load(home.root(), settings.limits.policy))
            .transpose()?;
        let store = Arc::new(Store::open(&home, &settings.store).await?);
        let policy = match in_files {
            Some(policy) => policy,
            None => LivePolicy::of_documents(&documents::read(&store.db).await?, settings.limits.policy)?,
        };
        let (leases, events) = (Leases::load(store.clone()).await?, Events::default());
        let spooler = Spooler::new(home.state("bodies"), settings.limits, &store);
        let app = Self {
            authority: ArcSwap::from_pointee(authority::load(&home, &store).await?),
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
            out_of_step: Default::default(),
            is_draining: false.into(),
            _lock: lock,
        };
        app.publish_authority()?;
        let app = Arc::new(app);
        if app.store.is_shared() {
            tokio::spawn(Self::follow(app.store.clone(), Arc::downgrade(&app)));
        }
        Ok(app)
    }

    /// It holds the app loosely, so that a command's lock on the home ends with the command's use of it.
    async fn follow(store: Arc<Store>, app: Weak<Self>) {
        let Some(feed) = &store.feed else { return };
        let reload = |topic, item: String| {
            let app = app.upgrade();
            async move { app.context("it has ended")?.reload(topic, &item).await }
        };
        let has_ended = async {
            while app.strong_count() > 0 {
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        };
        tokio::select! {
            biased;
            () = has_ended => {}
            () = feed.follow(&store.db, reload) => app.upgrade().iter().for_each(|app| app.out_of_step.notify_one()),
        }
    }

    async fn reload(&self, topic: Topic, item: &str) -> Result<()> {
        match topic {
            Topic::Policy => documents::reload(self).await,
            Topic::Secret => self.vault.reload(item).await,
            Topic::Lease => self.leases.reload(item).await,
            Topic::Question => self.approvals.ledger.reload(item, &self.leases, &self.spooler).await,
            Topic::Release => self.approvals.ledger.reload_release(item).await,
            Topic::Suspensions => self.suspensions.reload().await,
            Topic::Narrowings => self.narrowings.reload().await,
            Topic::Tokens => self.tokens.reload().await,
            Topic::Authority => self.reload_authority().await,
        }
    }

    /// Whether it takes new requests.
    pub fn check_serving(&self, now: i64) -> Result<(), Refusal> {
        if self.is_draining.load(Relaxed) {
            return Err(
                Refusal::new(Code::Unavailable, "This server is stopping, and nothing was sent. Retry.").retry_after(1)
            );
        }
        self.check_up_to_date(now)
    }

    /// Whether it knows enough of what other nodes have changed to let a request go on.
    pub fn check_up_to_date(&self, now: i64) -> Result<(), Refusal> {
        if self.policy.lags_store() {
            let message = "This node cannot load the stored policy. Retry later.";
            return Err(Refusal::new(Code::Unavailable, message).retry_after(5));
        }
        self.store.check_recent(now)
    }

    pub fn begin_draining(&self) {
        self.is_draining.store(true, Relaxed);
        self.approvals.draining.cancel();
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

    /// Tells the change log and the event stream of a step from the `recorded` policy to a `new` one. Without
    /// an author it is a hand edit or, in a shared store, what another node has recorded.
    pub async fn record_policy(&self, recorded: &mut Arc<Policy>, new: Arc<Policy>, by: Option<&str>) -> Result<()> {
        if recorded.version == new.version {
            return Ok(());
        }
        self.events.announce("policy.loaded", None, || json!({ "policyVersion": new.version }));
        let old = std::mem::replace(recorded, new.clone());
        match by.or((!self.store.is_shared()).then_some(BY_HAND)) {
            Some(by) => self.changes.record_policy(by, old, new).await,
            None => Ok(()),
        }
    }

    pub fn audit_log(&self) -> Log {
        Log::new(&self.home, &self.store)
    }

    /// What has been taken from the audit records.
    pub async fn save_figures(&self) -> Result<()> {
        self.usage.save().await.and(self.tally.save().await)
    }
}
