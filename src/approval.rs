//! Questions for people. Every change of a question's state is one step under one lock, so that a yes, a no and the
//! clock can race and still leave one outcome.

mod spool;

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

pub use spool::{Spool, Spooler};

use crate::clock;
use crate::crypto::new_id;
use crate::lease::Lease;
use crate::policy::Reason;
use crate::quota::{Claim, Quota};
use crate::refusal::{Code, Refusal};
use crate::settings;

const NO_IS_REMEMBERED: i64 = 60_000;

/// What a person is asked.
#[derive(Debug)]
pub struct Request {
    /// Equal for requests that are retries of one another.
    pub fingerprint: String,
    pub lease: Arc<Lease>,
    pub subject: Option<Arc<str>>,
    pub method: String,
    pub url: String,
    pub headers: Vec<(String, String)>,
    pub summary: String,
    pub reasons: Vec<Reason>,
}

#[derive(Debug)]
pub struct Question {
    pub id: String,
    pub request: Request,
    pub created_at: i64,
    pub expires_at: i64,
    state: watch::Sender<State>,
}

#[derive(Debug)]
enum State {
    Pending {
        _slot: Claim,
    },
    Answered(Answer),
    /// The yes has sent its request.
    Spent(Answer),
    Expired,
}

#[derive(Clone, Debug)]
pub struct Answer {
    pub decision: Decision,
    pub by: String,
    pub note: Option<String>,
    pub at: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Decision {
    Allow,
    Deny,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Pending,
    Allowed,
    Denied,
    Expired,
}

/// Leave for one request.
pub struct Yes {
    pub by: String,
    pub reasons: Vec<Reason>,
}

impl Question {
    pub fn status(&self) -> Status {
        match &*self.state.borrow() {
            State::Pending { .. } if self.is_open(clock::now()) => Status::Pending,
            State::Pending { .. } | State::Expired => Status::Expired,
            State::Answered(Answer { decision: Decision::Deny, .. }) => Status::Denied,
            State::Answered(_) | State::Spent(_) => Status::Allowed,
        }
    }

    pub fn answered(&self) -> Option<Answer> {
        match &*self.state.borrow() {
            State::Answered(answer) | State::Spent(answer) => Some(answer.clone()),
            State::Pending { .. } | State::Expired => None,
        }
    }

    /// Whether the question was still waiting for one.
    pub fn answer(&self, answer: Answer) -> bool {
        self.change(|state| {
            (matches!(state, State::Pending { .. }) && self.is_open(answer.at)).then_some(State::Answered(answer))
        })
    }

    fn is_open(&self, now: i64) -> bool {
        now < self.expires_at && self.request.lease.is_live(now)
    }

    /// Whether an identical request belongs to this question, and not to a new one.
    fn takes_retries(&self, now: i64) -> bool {
        match &*self.state.borrow() {
            State::Answered(Answer { decision: Decision::Deny, at, .. }) => now < at + NO_IS_REMEMBERED,
            State::Pending { .. } | State::Answered(_) => self.is_open(now),
            State::Spent(_) | State::Expired => false,
        }
    }

    fn change(&self, next: impl FnOnce(&State) -> Option<State>) -> bool {
        self.state.send_if_modified(|state| next(state).map(|next| *state = next).is_some())
    }

    /// Waits for the answer. `None` if another request used the yes, or the question expired.
    async fn outcome(&self) -> Option<Result<Yes, Refusal>> {
        self.state.subscribe().wait_for(|state| !matches!(state, State::Pending { .. })).await.ok()?;
        let answer = self.answered()?;
        if answer.decision == Decision::Deny {
            let note = answer.note.map(|note| format!(" Their note: {note}")).unwrap_or_default();
            let refusal =
                Refusal::new(Code::ApprovalDenied, format!("A person refused this request; do not retry it.{note}"));
            return Some(Err(refusal.with_approval(&self.id)));
        }
        let spent = self.change(|state| matches!(state, State::Answered(_)).then(|| State::Spent(answer.clone())));
        spent.then(|| Ok(Yes { by: answer.by, reasons: self.request.reasons.clone() }))
    }
}

pub struct Approvals {
    hold: Duration,
    expire: i64,
    open_limit: usize,
    book: Mutex<Book>,
}

#[derive(Default)]
struct Book {
    by_id: HashMap<String, Arc<Question>>,
    by_fingerprint: HashMap<String, Arc<Question>>,
    open_by_lease: HashMap<String, Quota>,
}

impl Approvals {
    pub fn new(settings: &settings::Approvals, open_limit: usize) -> Self {
        Self { hold: settings.hold.0, expire: settings.expire.millis(), open_limit, book: Mutex::default() }
    }

    /// Parks a request until a person answers or `hold` is over. The question outlives the wait.
    pub async fn ask(&self, request: impl Fn() -> Request) -> Result<Yes, Refusal> {
        let deadline = tokio::time::Instant::now() + self.hold;
        loop {
            let question = self.join_or_open(request())?;
            match tokio::time::timeout_at(deadline, question.outcome()).await {
                Ok(Some(outcome)) => return outcome,
                Ok(None) => {}
                Err(_) => {
                    let message = format!(
                        "This request waits for a person (`keyward approve {}`), and nothing was sent. Retry it unchanged: it goes through once approved.",
                        question.id
                    );
                    return Err(Refusal::new(Code::ApprovalPending, message)
                        .with_approval(&question.id)
                        .retry_after(1));
                }
            }
        }
    }

    fn join_or_open(&self, request: Request) -> Result<Arc<Question>, Refusal> {
        let (mut book, now) = (self.book.lock(), clock::now());
        if let Some(known) = book.by_fingerprint.get(&request.fingerprint).filter(|known| known.takes_retries(now)) {
            return Ok(known.clone());
        }
        let _slot =
            book.open_by_lease.entry(request.lease.id.clone()).or_default().take_one(self.open_limit).ok_or_else(
                || {
                    let message = format!(
                        "This lease has {} questions open (`limits.open_questions`). Retry when some are answered.",
                        self.open_limit
                    );
                    Refusal::new(Code::RateLimited, message).retry_after(30)
                },
            )?;
        let state = watch::Sender::new(State::Pending { _slot });
        let question =
            Arc::new(Question { id: new_id("ask"), request, created_at: now, expires_at: now + self.expire, state });
        book.by_id.insert(question.id.clone(), question.clone());
        book.by_fingerprint.insert(question.request.fingerprint.clone(), question.clone());
        drop(book);
        let Request { lease, method, url, .. } = &question.request;
        let shown = crate::text::excerpt(url.split('?').next().unwrap_or(url), 200);
        tracing::info!("{} asks to {method} {shown}; answer with `keyward approve {}`", lease.terms.agent, question.id);
        Ok(question)
    }

    pub fn get(&self, id: &str) -> Option<Arc<Question>> {
        self.book.lock().by_id.get(id).cloned()
    }

    /// The oldest first.
    pub fn list(&self) -> Vec<Arc<Question>> {
        let mut questions: Vec<_> = self.book.lock().by_id.values().cloned().collect();
        questions.sort_by_key(|question| question.created_at);
        questions
    }

    /// Closes the questions whose time or lease has ended, and forgets old ones.
    pub fn sweep(&self) {
        let (mut book, now) = (self.book.lock(), clock::now());
        for question in book.by_id.values().filter(|question| !question.is_open(now)) {
            question.change(|state| matches!(state, State::Pending { .. }).then_some(State::Expired));
        }
        book.by_id.retain(|_, question| now < question.expires_at + self.expire);
        book.by_fingerprint.retain(|_, question| question.takes_retries(now));
        book.open_by_lease.retain(|_, open| open.used() > 0);
    }
}
