//! One question: what was asked, who may answer, and what has become of it.

use std::sync::Arc;

use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::Spool;
use crate::clock;
use crate::config::Span;
use crate::lease::{Lease, Terms};
use crate::net::HostPattern;
use crate::policy::{Email, Reason, ReasonKind};
use crate::quota::Claim;
use crate::text::inert;

const NO_IS_REMEMBERED: i64 = 60_000;

/// A request as a person is shown it. The agent's text in it is inert already.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Shown {
    /// Equal for requests that are retries of one another.
    pub identity: String,
    pub subject: Option<String>,
    pub method: String,
    pub url: String,
    pub headers: Vec<(String, String)>,
    pub summary: String,
    /// Where an agent wants a secret to go.
    #[serde(default)]
    pub hosts: Vec<HostPattern>,
}

impl Shown {
    /// The identity of what a conversation asks for through the admin API, before any request.
    pub fn in_advance(terms: &Terms) -> String {
        format!("{} {}", terms.agent, terms.conversation_id)
    }
}

/// A question as the admin API, the event stream and the webhook give it.
#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(rename = "Question")]
pub struct View {
    pub id: String,
    pub state: Status,
    pub reasons: Vec<ReasonKind>,
    pub agent: String,
    pub conversation_id: String,
    pub subject: Option<String>,
    pub method: String,
    pub url: String,
    pub headers: Vec<(String, String)>,
    pub why: Option<String>,
    pub summary: String,
    /// Empty means any owner.
    pub approvers: Vec<Email>,
    /// Null where a yes can be for one use only.
    pub longer_yes_covers: Option<String>,
    pub created_at: i64,
    pub expires_at: i64,
    pub answered_by: Option<String>,
    pub note: Option<String>,
    /// Its card in the console.
    pub console_url: String,
    /// For owners, where an agent wants a secret that is not set: a page that takes its value, once.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub link: Option<String>,
}

impl View {
    pub fn for_owners(self, link: Option<String>, cautions: &[String]) -> Self {
        let why = self.why.map(|why| format!("{why}. {}", cautions.join(" ")).trim_end().into());
        Self { link, why, ..self }
    }
}

/// The part of a question that never changes.
#[derive(Debug, Serialize, Deserialize)]
pub struct Asked {
    pub id: String,
    pub request: Shown,
    pub lease_id: String,
    /// Its lease is in one node's memory only.
    #[serde(default)]
    pub is_of_run: bool,
    pub terms: Terms,
    pub reasons: Vec<Reason>,
    /// Who can answer all of the reasons. Empty means any owner.
    pub approvers: Vec<Email>,
    pub created_at: i64,
    pub expires_at: i64,
}

pub struct Question {
    pub asked: Asked,
    pub(super) lease: Arc<Lease>,
    pub(super) state: watch::Sender<State>,
    /// What it holds only while it is pending.
    pub(super) open: Mutex<(Option<Arc<Spool>>, Option<Claim>)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum State {
    Pending,
    /// A yes that has yet to send its one request.
    Allowed(Answer),
    Spent(Answer),
    Denied(Answer),
    Expired,
}

impl State {
    /// It only ever rises.
    pub fn stage(&self) -> i64 {
        match self {
            Self::Pending => 0,
            Self::Allowed(_) => 1,
            Self::Spent(_) | Self::Denied(_) | Self::Expired => 2,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Answer {
    pub by: String,
    pub note: Option<String>,
    pub at: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Pending,
    Allowed,
    Denied,
    Expired,
}

/// An answer as it is sent, by a caller of the admin API or by the webhook's receiver.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Reply {
    pub decision: Decision,
    pub lasts: Option<Lasts>,
    pub note: Option<String>,
    pub by: Option<Email>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Decision {
    Allow,
    Deny,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Lasts {
    Use,
    Conversation,
    For(Span),
}

impl std::str::FromStr for Lasts {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "use" => Ok(Self::Use),
            "conversation" => Ok(Self::Conversation),
            time => time
                .parse()
                .map(Self::For)
                .map_err(|_| "a yes lasts for \"use\", \"conversation\" or a time such as \"15m\""),
        }
    }
}

impl std::fmt::Display for Lasts {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Use => f.write_str("use"),
            Self::Conversation => f.write_str("conversation"),
            Self::For(time) => time.fmt(f),
        }
    }
}

crate::config::from_text!(Lasts);

/// Who is answering, once their token or signature has been checked.
pub struct Answerer {
    pub person: Option<Email>,
    /// May answer the questions that name nobody, and refuse any.
    pub for_owners: bool,
    /// What the record calls them if they are no known person.
    pub otherwise: &'static str,
}

impl Question {
    pub fn status(&self) -> Status {
        self.status_in(&self.state.borrow())
    }

    fn status_in(&self, state: &State) -> Status {
        match state {
            State::Pending if self.is_live(clock::now()) => Status::Pending,
            State::Pending | State::Expired => Status::Expired,
            State::Allowed(_) | State::Spent(_) => Status::Allowed,
            State::Denied(_) => Status::Denied,
        }
    }

    pub fn body(&self) -> Option<Arc<Spool>> {
        self.open.lock().0.clone()
    }

    pub fn names(&self, person: Option<&Email>) -> bool {
        person.is_some_and(|person| self.asked.approvers.contains(person))
    }

    pub(super) fn may_be_answered_by(&self, who: &Answerer, decision: Decision) -> bool {
        self.names(who.person.as_ref())
            || (who.for_owners && (self.asked.approvers.is_empty() || decision == Decision::Deny))
    }

    pub(super) fn is_live(&self, now: i64) -> bool {
        now < self.asked.expires_at && self.lease.is_live(now)
    }

    /// Whether an identical request belongs to this question, and not to a new one.
    pub(super) fn takes_retries(&self, now: i64) -> bool {
        match &*self.state.borrow() {
            State::Pending | State::Allowed(_) => self.is_live(now),
            State::Denied(answer) => now < answer.at + NO_IS_REMEMBERED,
            State::Spent(_) | State::Expired => false,
        }
    }

    /// Ends once it is no longer pending.
    pub async fn settled(&self) {
        let _ = self.state.subscribe().wait_for(|state| !matches!(state, State::Pending)).await;
    }

    pub(super) fn view_in(&self, state: &State, admin_url: &str) -> View {
        let Asked { id, request, terms, reasons, approvers, created_at, expires_at, .. } = &self.asked;
        let answer = match state {
            State::Allowed(answer) | State::Spent(answer) | State::Denied(answer) => Some(answer),
            State::Pending | State::Expired => None,
        };
        let joined = |part: fn(&Reason) -> Option<&String>| {
            reasons
                .iter()
                .map(|reason| part(reason).map(|text| inert(text)))
                .collect::<Option<Vec<_>>>()
                .map(|parts| parts.join("; "))
        };
        let Shown { subject, method, url, headers, summary, .. } = request.clone();
        View {
            id: id.clone(),
            state: self.status_in(state),
            reasons: reasons.iter().map(|reason| reason.kind).collect(),
            agent: terms.agent.clone(),
            conversation_id: inert(&terms.conversation_id),
            subject,
            method,
            url,
            headers,
            why: joined(|reason| Some(&reason.why)),
            summary,
            approvers: approvers.clone(),
            longer_yes_covers: joined(|reason| reason.longer_yes_covers.as_ref()),
            created_at: *created_at,
            expires_at: *expires_at,
            answered_by: answer.map(|answer| answer.by.clone()),
            note: answer.and_then(|answer| answer.note.clone()),
            console_url: format!("{admin_url}/console/approvals/{id}"),
            link: None,
        }
    }
}

/// Reasons share a question when one person can answer them all.
pub(super) fn group(reasons: impl IntoIterator<Item = Reason>) -> Vec<(Vec<Email>, Vec<Reason>)> {
    let mut groups: Vec<(Vec<Email>, Vec<Reason>)> = Vec::new();
    for reason in reasons {
        let shares = |approvers: &[Email]| {
            *approvers == reason.approvers || approvers.iter().any(|person| reason.approvers.contains(person))
        };
        match groups.iter_mut().find(|(approvers, _)| shares(approvers)) {
            Some((approvers, group)) => {
                approvers.retain(|person| reason.approvers.contains(person));
                group.push(reason);
            }
            None => groups.push((reason.approvers.clone(), vec![reason])),
        }
    }
    groups
}
