//! Questions and standing yeses, in the store and in memory. A change is committed before anything acts on it.

use std::sync::Arc;

use anyhow::{Result, ensure};
use foldhash::HashMap;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use sqlx::AnyExecutor;
use tokio::sync::watch;

use super::question::{Answer, Asked, Question, State, View};
use super::releases::{Release, Releases};
use super::spool::StoredSpool;
use super::{Spool, Spooler, webhook};
use crate::clock;
use crate::events::Events;
use crate::lease::{Lease, Leases};
use crate::policy::Reason;
use crate::quota::{Claim, Quota};
use crate::settings::Settings;
use crate::store::{Overtaken, Store, Topic, Writing};

/// How long a question can still be looked up after it expires.
const KEPT_AFTER_EXPIRY: i64 = 3_600_000;

pub struct Ledger {
    pub releases: Releases,
    /// Rings when the webhook has something new to deliver. `None` without a webhook.
    pub(super) outbox: Option<tokio::sync::Notify>,
    pub(super) store: Arc<Store>,
    events: Events,
    admin_url: String,
    index: Mutex<Index>,
}

#[derive(Default)]
struct Index {
    by_id: HashMap<String, Arc<Question>>,
    /// By the request's identity and a reason's key.
    by_reason: HashMap<[String; 2], Arc<Question>>,
    open_by_lease: HashMap<String, Quota>,
}

#[derive(Serialize, Deserialize)]
struct Stored<A> {
    asked: A,
    state: State,
    body: Option<StoredSpool>,
}

/// Questions' next states, and the standing yeses that come with them.
#[derive(Default)]
pub(super) struct Change {
    pub states: Vec<Step>,
    pub releases: Vec<Release>,
}

pub(super) struct Step {
    pub question: Arc<Question>,
    /// The stage that it was decided on. Another node may have moved the question on since, here too.
    from: i64,
    to: State,
}

impl Step {
    /// For a question that is new or pending.
    pub fn new(question: Arc<Question>, to: State) -> Self {
        Self { question, from: State::Pending.stage(), to }
    }

    pub fn spending(question: Arc<Question>, answer: Answer) -> Self {
        Self { question, from: State::Allowed(answer.clone()).stage(), to: State::Spent(answer) }
    }
}

impl FromIterator<Step> for Change {
    fn from_iter<I: IntoIterator<Item = Step>>(states: I) -> Self {
        Self { states: states.into_iter().collect(), releases: Vec::new() }
    }
}

fn news_of(state: &State) -> &'static str {
    if matches!(state, State::Pending) { webhook::REQUESTED } else { webhook::RESOLVED }
}

impl Ledger {
    pub(super) async fn load(
        store: Arc<Store>,
        leases: &Leases,
        spooler: &Spooler,
        events: Events,
        settings: &Settings,
    ) -> Result<Self> {
        let (outbox, admin_url) = (settings.approvals.webhook.is_some().then(Default::default), settings.admin.url());
        let ledger = Self { releases: Releases::default(), outbox, store, events, admin_url, index: Mutex::default() };
        ledger.forget_old().await?;
        let db = &ledger.store.db;
        for record in
            sqlx::query_scalar::<_, String>("SELECT record FROM releases ORDER BY expires_at").fetch_all(db).await?
        {
            ledger.releases.insert(serde_json::from_str(&record)?);
        }
        let mut bodies = Vec::new();
        let query = sqlx::query_as::<_, (String, String)>("SELECT id, sealed FROM questions ORDER BY forget_at");
        let mut stored = query.fetch_all(db).await?;
        if let Some(feed) = &ledger.store.feed {
            // These may be younger than `leases`, and the feed brings each after its lease.
            let coming = feed.unread(db, Topic::Question).await?;
            stored.retain(|(id, _)| !coming.contains(id));
        }
        for (id, sealed) in stored {
            let question = ledger.restore(ledger.unseal(&id, &sealed)?, leases, spooler);
            bodies.extend(question.and_then(|question| question.body()));
        }
        spooler.remove_all_but(&bodies)?;
        Ok(ledger)
    }

    fn unseal(&self, id: &str, sealed: &str) -> Result<Stored<Asked>> {
        Ok(serde_json::from_slice(&self.store.unseal(id, sealed)?)?)
    }

    async fn read(&self, id: &str, db: impl AnyExecutor<'_>) -> Result<Option<Stored<Asked>>> {
        let query = sqlx::query_scalar("SELECT sealed FROM questions WHERE id = $1").bind(id);
        query.fetch_optional(db).await?.map(|sealed: String| self.unseal(id, &sealed)).transpose()
    }

    fn restore(
        &self,
        Stored { asked, state, body }: Stored<Asked>,
        leases: &Leases,
        spooler: &Spooler,
    ) -> Option<Arc<Question>> {
        let absent = || Lease::absent(&asked.lease_id, &asked.terms, asked.is_of_run && self.store.is_shared());
        let lease = leases.get_even_ended(&asked.lease_id).unwrap_or_else(absent);
        let Ok(body) = body.map(|body| spooler.restore(&asked.terms.agent, body)).transpose() else {
            tracing::warn!("the body of {} is lost, so that question is dropped; a retry asks again", asked.id);
            return None;
        };
        let slot = matches!(state, State::Pending).then(|| self.take_slot(&lease, usize::MAX)).flatten();
        Some(Self::question(asked, lease, state, body, slot)).inspect(|question| self.index(question))
    }

    /// Takes over what another node has made of a question.
    pub async fn reload(&self, id: &str, leases: &Leases, spooler: &Spooler) -> Result<()> {
        let Some(stored) = self.read(id, &self.store.db).await? else { return Ok(()) };
        match self.get(id) {
            Some(known) if known.state.borrow().stage() < stored.state.stage() => self.enter(&known, stored.state),
            Some(_) => {}
            None => self.restore(stored, leases, spooler).iter().for_each(|question| self.announce(question)),
        }
        Ok(())
    }

    pub async fn reload_release(&self, id: &str) -> Result<()> {
        let query = sqlx::query_scalar("SELECT record FROM releases WHERE id = $1").bind(id);
        match query.fetch_optional(&self.store.db).await? {
            Some::<String>(record) => self.releases.insert(serde_json::from_str(&record)?),
            None => self.releases.retain(|release| release.id != id),
        }
        Ok(())
    }

    pub(super) fn question(
        asked: Asked,
        lease: Arc<Lease>,
        state: State,
        body: Option<Arc<Spool>>,
        slot: Option<Claim>,
    ) -> Arc<Question> {
        Arc::new(Question { asked, lease, state: watch::Sender::new(state), open: Mutex::new((body, slot)) })
    }

    pub(super) fn take_slot(&self, lease: &Lease, limit: usize) -> Option<Claim> {
        self.index.lock().open_by_lease.entry(lease.root().id.clone()).or_default().take_one(limit)
    }

    fn index(&self, question: &Arc<Question>) {
        let (mut index, Asked { id, request, reasons, .. }) = (self.index.lock(), &question.asked);
        index.by_id.insert(id.clone(), question.clone());
        index
            .by_reason
            .extend(reasons.iter().map(|reason| ([request.identity.clone(), reason.key.clone()], question.clone())));
    }

    pub fn get(&self, id: &str) -> Option<Arc<Question>> {
        self.index.lock().by_id.get(id).cloned()
    }

    pub fn view(&self, question: &Question) -> View {
        question.view_in(&question.state.borrow(), &self.admin_url)
    }

    /// The oldest first.
    pub fn list(&self, wanted: impl Fn(&Question) -> bool) -> Vec<Arc<Question>> {
        let mut questions: Vec<_> =
            self.index.lock().by_id.values().filter(|question| wanted(question)).cloned().collect();
        questions.sort_by_key(|question| question.asked.created_at);
        questions
    }

    /// The question that this reason of this request already has.
    pub(super) fn find(&self, identity: &str, reason: &Reason) -> Option<Arc<Question>> {
        let index = self.index.lock();
        index
            .by_reason
            .get(&[identity.into(), reason.key.clone()])
            .filter(|question| question.takes_retries(clock::now()))
            .cloned()
    }

    /// A new question is one whose next state is `Pending`. It fails with [`Overtaken`] if another node got there first.
    pub(super) async fn commit(&self, Change { states, releases }: Change) -> Result<()> {
        let mut writing = self.store.write().await?;
        for release in &releases {
            let query = sqlx::query(
                "INSERT INTO releases (id, record, expires_at) VALUES ($1, $2, $3) ON CONFLICT (id) DO UPDATE SET record = $2, expires_at = $3",
            );
            query
                .bind(&release.id)
                .bind(serde_json::to_string(release)?)
                .bind(release.expires_at)
                .execute(writing.db())
                .await?;
            writing.tell(Topic::Release, &release.id).await?;
        }
        for Step { question, from, to } in &states {
            let (Asked { id, expires_at, .. }, opens) = (&question.asked, matches!(to, State::Pending));
            ensure!(!(opens && self.has_twin(&question.asked, &mut writing).await?), Overtaken);
            let body = question.body().filter(|_| opens).map(|body| body.stored());
            let stored = Stored { asked: &question.asked, state: to.clone(), body };
            let query = sqlx::query(
                "INSERT INTO questions (id, sealed, forget_at, stage) VALUES ($1, $2, $3, $4) \
                 ON CONFLICT (id) DO UPDATE SET sealed = $2, stage = $4 WHERE questions.stage <= $5",
            );
            let query = query
                .bind(id)
                .bind(self.store.seal(id, &serde_json::to_vec(&stored)?)?)
                .bind(expires_at + KEPT_AFTER_EXPIRY);
            ensure!(query.bind(to.stage()).bind(from).execute(writing.db()).await?.rows_affected() == 1, Overtaken);
            writing.tell(Topic::Question, id).await?;
            if self.outbox.is_some() && *from == State::Pending.stage() {
                let view = serde_json::json!(question.view_in(to, &self.admin_url));
                webhook::enqueue(&self.store, writing.db(), news_of(to), &view).await?;
            }
        }
        let _hold = writing.commit().await?;
        releases.into_iter().for_each(|release| self.releases.insert(release));
        states.into_iter().for_each(|Step { question, to, .. }| self.enter(&question, to));
        self.outbox.iter().for_each(tokio::sync::Notify::notify_one);
        Ok(())
    }

    /// Whether another node has just asked about the same request.
    async fn has_twin(&self, asked: &Asked, writing: &mut Writing<'_>) -> Result<bool> {
        let identity = &asked.request.identity;
        for id in writing.unread(Topic::Question).await?.into_iter().filter(|id| self.get(id).is_none()) {
            if self.read(&id, writing.db()).await?.is_some_and(|other| other.asked.request.identity == *identity) {
                return Ok(true);
            }
        }
        Ok(asked.reasons.iter().any(|reason| self.find(identity, reason).is_some()))
    }

    /// In memory, once it is so in the store.
    fn enter(&self, question: &Arc<Question>, state: State) {
        let opens = matches!(state, State::Pending);
        question.body().into_iter().for_each(|body| body.outlive_process(opens));
        if opens {
            self.index(question);
        } else {
            // A child's question keeps its slot for its full time, or short-lived children could ask without limit.
            let mut open = question.open.lock();
            let keeps_slot = matches!(state, State::Expired)
                && question.asked.terms.parent_id.is_some()
                && clock::now() < question.asked.expires_at;
            *open = (None, open.1.take().filter(|_| keeps_slot));
        }
        // Spending a yes is no news.
        if matches!(question.state.send_replace(state), State::Pending) {
            self.announce(question);
        }
    }

    fn announce(&self, question: &Question) {
        let kind = news_of(&question.state.borrow());
        self.events.announce(kind, Some(&question.asked.id), || serde_json::json!(self.view(question)));
    }

    pub(super) async fn revoke(&self, id: &str) -> Result<bool> {
        let mut writing = self.store.write().await?;
        let deleted = sqlx::query("DELETE FROM releases WHERE id = $1").bind(id).execute(writing.db()).await?;
        writing.tell(Topic::Release, id).await?;
        let _hold = writing.commit().await?;
        self.releases.retain(|release| release.id != id);
        Ok(deleted.rows_affected() > 0)
    }

    pub async fn forget_old(&self) -> Result<()> {
        let now = clock::now();
        sqlx::query("DELETE FROM questions WHERE forget_at <= $1").bind(now).execute(&self.store.db).await?;
        sqlx::query("DELETE FROM releases WHERE expires_at <= $1").bind(now).execute(&self.store.db).await?;
        sqlx::query("DELETE FROM bodies WHERE forget_at <= $1").bind(now).execute(&self.store.db).await?;
        self.releases.retain(|release| now < release.expires_at);
        let mut index = self.index.lock();
        index.by_id.retain(|_, question| now < question.asked.expires_at + KEPT_AFTER_EXPIRY);
        index
            .by_id
            .values()
            .filter(|question| question.asked.expires_at <= now)
            .for_each(|question| question.open.lock().1 = None);
        index.by_reason.retain(|_, question| question.takes_retries(now));
        index.open_by_lease.retain(|_, open| open.used() > 0);
        Ok(())
    }
}
