//! Questions for people. Changes take turns, one at a time, so that a yes, a no, the clock and a departing client can
//! race and still leave one outcome.

mod disk;
mod ledger;
mod question;
mod releases;
mod spool;
pub mod webhook;

use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::Arc;

use futures_util::future::select_all;
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;

pub use question::{Answerer, Decision, Lasts, Question, Reply, Shown, Status, View};
pub use releases::Release;
pub use spool::{Spool, Spooler};

use self::ledger::{Change, Ledger, Step};
use self::question::{Answer, Asked, State};
use crate::clock;
use crate::config::Span;
use crate::crypto::new_id;
use crate::events::Events;
use crate::lease::{Lease, Leases};
use crate::policy::{Email, Reason, ReasonKind};
use crate::quota::Claim;
use crate::refusal::{Code, Refusal};
use crate::settings::Settings;
use crate::store::{Overtaken, Store};
use crate::text::excerpt;

/// Keyward is not told when a conversation ends.
const LONGEST_CONVERSATION: Span = Span::seconds(30 * 86_400);

pub struct Approvals {
    pub ledger: Ledger,
    hold: Span,
    expire: Span,
    open_limit: usize,
    turn: tokio::sync::Mutex<()>,
    /// The server is stopping.
    pub draining: CancellationToken,
}

/// A request that needs a yes for each of its reasons.
pub struct Parked {
    pub shown: Shown,
    pub lease: Arc<Lease>,
    pub reasons: Vec<Reason>,
    pub body: Option<Arc<Spool>>,
    /// A request made in advance leaves its yes for the use that follows.
    pub spends: bool,
}

/// The reasons that have had a yes for this one request. If there are none, a standing yes may have come.
#[derive(Default)]
pub struct Yes {
    pub by: Vec<String>,
    pub reasons: Vec<Reason>,
}

#[derive(Debug, thiserror::Error)]
pub enum AnswerError {
    #[error("This question can be answered only by: {0}.")]
    NotEntitled(String),
    #[error("This question has been answered already, or has expired.")]
    Closed,
    #[error("This question has a gate for one use, which a yes cannot outlast.")]
    CannotLast,
    #[error(transparent)]
    Store(#[from] anyhow::Error),
}

enum Next {
    Go(Yes),
    Wait(Vec<Arc<Question>>),
}

/// Why a step must be taken again.
enum Detour {
    /// Another node got there first.
    Overtaken,
    /// Other nodes must be able to show the body before its question opens.
    Share(Arc<Spool>),
}

impl Approvals {
    pub async fn load(
        store: Arc<Store>,
        settings: &Settings,
        leases: &Leases,
        spooler: &Spooler,
        events: Events,
    ) -> anyhow::Result<Arc<Self>> {
        let approvals = &settings.approvals;
        let ledger = Ledger::load(store, leases, spooler, events, settings).await?;
        let (hold, expire, open_limit) = (approvals.hold, approvals.expire, settings.limits.open_questions);
        Ok(Arc::new(Self {
            ledger,
            hold,
            expire,
            open_limit,
            turn: Default::default(),
            draining: CancellationToken::new(),
        }))
    }

    /// Parks a request until people have answered or `hold` is over. Its questions outlive the wait.
    pub async fn ask(self: &Arc<Self>, parked: Parked) -> Result<Yes, Refusal> {
        let (parked, deadline) = (Arc::new(parked), Instant::now() + self.hold.0);
        let _expecting = self.ledger.store.expect_news();
        loop {
            // In a task of its own, because a client that leaves must not cut a change short.
            let (approvals, request) = (self.clone(), parked.clone());
            let step = self.ledger.store.runtime.spawn(async move { approvals.step(&request).await }).await;
            let pending = match step.map_err(|error| unavailable(error.into()))?? {
                Next::Go(yes) => return Ok(yes),
                Next::Wait(pending) => pending,
            };
            let settled = timeout_at(deadline, select_all(pending.iter().map(|question| Box::pin(question.settled()))));
            let id = pending.first().map_or("", |question| &question.asked.id);
            let refusal = match self.draining.run_until_cancelled(settled).await {
                Some(Ok(_)) => continue,
                Some(Err(_)) => Refusal::new(
                    Code::ApprovalPending,
                    format!(
                        "This request waits for a person, and nothing was sent. In another terminal, `keyward approvals` shows it and \
                     `keyward approve {id}` answers it. Retry it unchanged: it goes through once approved."
                    ),
                ),
                None => Refusal::new(
                    Code::Unavailable,
                    "This server is stopping, and nothing was sent. The question stays open; retry the request unchanged.",
                ),
            };
            return Err(refusal.with_approval(id).retry_after(1));
        }
    }

    async fn step(&self, parked: &Parked) -> Result<Next, Refusal> {
        // Taken before a body is copied, so that only a question can cost the store that much.
        let mut slot = None;
        loop {
            match self.try_step(parked, &mut slot).await? {
                Break(next) => return Ok(next),
                Continue(Detour::Overtaken) => {}
                Continue(Detour::Share(body)) => {
                    slot = Some(self.take_slot(&parked.lease)?);
                    body.share(self.expire.millis() + self.hold.millis()).await.map_err(unavailable)?;
                }
            }
        }
    }

    /// Opens the questions that are missing, or spends the yeses once all are in. Spending one sooner would lose it
    /// while another is awaited.
    async fn try_step(&self, parked: &Parked, slot: &mut Option<Claim>) -> Result<ControlFlow<Next, Detour>, Refusal> {
        self.ledger.store.catch_up().await.map_err(unavailable)?;
        let _turn = self.turn.lock().await;
        let (mut questions, mut unasked, mut yes) = (Vec::<Arc<Question>>::new(), Vec::new(), Yes::default());
        for reason in
            parked.reasons.iter().filter(|reason| self.ledger.releases.covering(&parked.lease.terms, reason).is_none())
        {
            yes.reasons.push(reason.clone());
            let in_advance = self
                .ledger
                .find(&Shown::in_advance(&parked.lease.terms), reason)
                .filter(|known| known.status() == Status::Allowed);
            match self.ledger.find(&parked.shown.identity, reason).or(in_advance) {
                Some(known) if questions.iter().any(|question| Arc::ptr_eq(question, &known)) => {}
                Some(known) => questions.push(known),
                None => unasked.push(reason.clone()),
            }
        }
        let (mut pending, mut spending) = (Vec::new(), Change::default());
        for question in questions {
            let state = question.state.borrow().clone();
            match state {
                State::Denied(answer) => return Err(denied(&question, answer)),
                State::Allowed(answer) => {
                    yes.by.push(answer.by.clone());
                    spending.states.push(Step::spending(question, answer));
                }
                _ => pending.push(question),
            }
        }
        if let Some(body) = parked.body.clone().filter(|body| !unasked.is_empty() && body.must_be_shared()) {
            return Ok(Continue(Detour::Share(body)));
        }
        for (approvers, reasons) in question::group(unasked) {
            let slot = slot.take().map_or_else(|| self.take_slot(&parked.lease), Ok)?;
            match self.open(parked, approvers, reasons, slot).await {
                Err(error) if error.is::<Overtaken>() => return Ok(Continue(Detour::Overtaken)),
                opened => pending.push(opened.map_err(unavailable)?),
            }
        }
        if !pending.is_empty() {
            return Ok(Break(Next::Wait(pending)));
        }
        match if parked.spends { self.ledger.commit(spending).await } else { Ok(()) } {
            Err(error) if error.is::<Overtaken>() => Ok(Continue(Detour::Overtaken)),
            spent => spent.map(|()| Break(Next::Go(yes))).map_err(unavailable),
        }
    }

    /// The right to open a question.
    fn take_slot(&self, lease: &Lease) -> Result<Claim, Refusal> {
        lease.check_live(clock::now())?;
        lease.check_attended()?;
        let limit = self.open_limit;
        self.ledger.take_slot(lease, limit).ok_or_else(|| {
            let message = format!(
                "This lease has {limit} questions open (`limits.open_questions`). Retry when some are answered."
            );
            Refusal::new(Code::RateLimited, message).retry_after(30)
        })
    }

    async fn open(
        &self,
        parked: &Parked,
        approvers: Vec<Email>,
        reasons: Vec<Reason>,
        slot: Claim,
    ) -> anyhow::Result<Arc<Question>> {
        let (Parked { shown, lease, body, .. }, now) = (parked, clock::now());
        let asked = Asked {
            id: new_id("ask"),
            request: shown.clone(),
            lease_id: lease.id.clone(),
            is_of_run: lease.run.is_some(),
            terms: lease.terms.clone(),
            reasons,
            approvers,
            created_at: now,
            expires_at: now + self.expire.millis(),
        };
        let question = Ledger::question(asked, lease.clone(), State::Pending, body.clone(), Some(slot));
        self.ledger.commit(Change::from_iter([Step::new(question.clone(), State::Pending)])).await?;
        let url = excerpt(shown.url.split('?').next().unwrap_or_default(), 200);
        tracing::info!(
            "{} asks to {} {url}; answer with `keyward approve {}`",
            lease.terms.agent,
            shown.method,
            question.asked.id
        );
        Ok(question)
    }

    /// The caller must run this to its end.
    pub async fn answer(&self, question: &Arc<Question>, who: &Answerer, reply: Reply) -> Result<(), AnswerError> {
        let (_turn, asked) = (self.turn.lock().await, &question.asked);
        if !question.may_be_answered_by(who, reply.decision) {
            let named: Vec<_> = asked.approvers.iter().map(Email::to_string).collect();
            return Err(AnswerError::NotEntitled(if named.is_empty() { "an owner".into() } else { named.join(", ") }));
        }
        if question.status() != Status::Pending {
            return Err(AnswerError::Closed);
        }
        let by = who.person.as_ref().map_or(who.otherwise.into(), Email::to_string);
        let answer = Answer { by, note: reply.note.map(|note| excerpt(&note, 1000)), at: clock::now() };
        let change = match reply.decision {
            Decision::Deny => Change::from_iter([Step::new(question.clone(), State::Denied(answer))]),
            Decision::Allow => self.allow(question, answer, reply.lasts)?,
        };
        let committed = self.ledger.commit(change).await;
        // A longer yes also closes other questions, and it may be one of those that has moved on.
        if committed.as_ref().is_err_and(|error| error.is::<Overtaken>())
            && self.ledger.store.catch_up().await.is_ok()
            && question.status() != Status::Pending
        {
            return Err(AnswerError::Closed);
        }
        Ok(committed?)
    }

    fn allow(&self, question: &Arc<Question>, answer: Answer, lasts: Option<Lasts>) -> Result<Change, AnswerError> {
        let Asked { terms, request, reasons, .. } = &question.asked;
        let mut releases = Vec::new();
        for reason in reasons {
            let is_lasting_gate = reason.kind == ReasonKind::Gate && reason.longer_yes_covers.is_some();
            let time = match lasts.unwrap_or(if is_lasting_gate { Lasts::Conversation } else { Lasts::Use }) {
                Lasts::Use => continue,
                Lasts::Conversation => LONGEST_CONVERSATION,
                Lasts::For(time) => time,
            };
            releases.push(Release {
                id: Release::id_for(terms, reason),
                agent: terms.agent.clone(),
                conversation_id: terms.conversation_id.clone(),
                subject: request.subject.clone(),
                reason_key: reason.key.clone(),
                covers: reason.longer_yes_covers.clone().ok_or(AnswerError::CannotLast)?,
                approved_by: answer.by.clone(),
                created_at: answer.at,
                expires_at: answer.at + time.millis().min(LONGEST_CONVERSATION.millis()),
            });
        }

        // Requests that standing yeses cover go by those, so their questions have nothing left to spend.
        let is_covered = |other: &Question| {
            let stands = |reason: &Reason| {
                releases.iter().any(|new| new.reason_key == reason.key)
                    || self.ledger.releases.covering(terms, reason).is_some()
            };
            (&other.asked.terms.agent, &other.asked.terms.conversation_id) == (&terms.agent, &terms.conversation_id)
                && other.status() == Status::Pending
                && other.asked.reasons.iter().all(stands)
        };
        let covered = if releases.is_empty() { Vec::new() } else { self.ledger.list(is_covered) };
        let mut states: Vec<_> =
            covered.into_iter().map(|other| Step::new(other, State::Spent(answer.clone()))).collect();
        if !states.iter().any(|step| Arc::ptr_eq(&step.question, question)) {
            states.push(Step::new(question.clone(), State::Allowed(answer)));
        }
        Ok(Change { states, releases })
    }

    /// Whether there was such a standing yes.
    pub async fn revoke(&self, id: &str) -> anyhow::Result<bool> {
        let _turn = self.turn.lock().await;
        self.ledger.revoke(id).await
    }

    /// Closes the questions whose time or lease has ended.
    pub async fn expire(&self) -> anyhow::Result<()> {
        let (_turn, now) = (self.turn.lock().await, clock::now());
        let ended =
            self.ledger.list(|question| !question.is_live(now) && matches!(*question.state.borrow(), State::Pending));
        if ended.is_empty() {
            return Ok(());
        }
        match self.ledger.commit(ended.into_iter().map(|question| Step::new(question, State::Expired)).collect()).await
        {
            // Every node tries, and the next round finds what is left.
            Err(error) if error.is::<Overtaken>() => Ok(()),
            outcome => outcome,
        }
    }
}

fn denied(question: &Question, answer: Answer) -> Refusal {
    let note = answer.note.map(|note| format!(" Their note: {note}")).unwrap_or_default();
    Refusal::new(Code::ApprovalDenied, format!("A person refused this request; do not retry it.{note}"))
        .with_approval(&question.asked.id)
}

fn unavailable(error: anyhow::Error) -> Refusal {
    tracing::error!("cannot store a question: {error:#}");
    Refusal::new(Code::Unavailable, "The question cannot be stored, so nothing was sent. Retry later.").retry_after(5)
}
