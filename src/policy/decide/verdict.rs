//! What a decision yields.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::config::Size;
use crate::inspect::Need;
use crate::net::Destination;
use crate::policy::subject::Route;
use crate::policy::{Action, Email, Placed, Subject};
use crate::refusal::Refusal;

pub enum Verdict {
    Allow(Permit),
    Ask(Pending),
    Deny(Denial),
    /// These fields of the form body could change the verdict. Decide again with what the body holds.
    NeedsForm(Vec<String>),
    /// The same for a rule that reads the body, with the connection's own limit on its size.
    NeedsBody(Need, Option<Size>),
}

impl Verdict {
    pub fn action(&self) -> Action {
        match self {
            Self::Allow(_) => Action::Allow,
            Self::Ask(_) => Action::Ask,
            Self::Deny(_) | Self::NeedsForm(_) | Self::NeedsBody(..) => Action::Deny,
        }
    }

    pub fn subject(&self) -> Option<&Arc<str>> {
        match self {
            Self::Allow(permit) | Self::Ask(Pending { permit, .. }) => permit.subject().map(|subject| &subject.id),
            Self::Deny(denial) => denial.subject.as_ref(),
            Self::NeedsForm(_) | Self::NeedsBody(..) => None,
        }
    }

    pub fn rule(&self) -> Option<&Arc<Placed>> {
        match self {
            Self::Allow(permit) | Self::Ask(Pending { permit, .. }) => permit.rule(),
            Self::Deny(denial) => denial.rule.as_ref(),
            Self::NeedsForm(_) | Self::NeedsBody(..) => None,
        }
    }

    /// The verdict once the reasons to ask that have had their yes are taken out.
    pub fn given(self, mut has_yes: impl FnMut(&Reason) -> bool) -> Self {
        let Self::Ask(mut pending) = self else { return self };
        pending.reasons.retain(|reason| !has_yes(reason));
        if pending.reasons.is_empty() { Self::Allow(pending.permit) } else { Self::Ask(pending) }
    }
}

/// Leave to send one request. Only a decision makes one.
#[derive(Clone, Debug)]
pub struct Permit {
    pub(super) destination: Destination,
    pub(super) attach: Attach,
    /// The connection whose host this is.
    pub(super) connection: Option<(Arc<Subject>, Arc<Route>)>,
    pub(super) rule: Option<Arc<Placed>>,
    /// The rules with a `limit` that allowed it, and how often it uses each.
    pub(super) limited: Vec<(Arc<Placed>, usize)>,
    pub(super) lists_tools: bool,
}

/// One step of a decision, in words.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Step {
    pub step: String,
    pub says: String,
    /// `FILE:LINE`.
    pub source: Option<String>,
}

#[derive(Clone, Debug)]
pub enum Attach {
    Nothing,
    /// The connection's credential, in its route's form.
    Connection,
    /// This subject's value, in place of its placeholder.
    Swap(Arc<Subject>),
}

impl Permit {
    pub fn destination(&self) -> &Destination {
        &self.destination
    }

    pub fn limited(&self) -> &[(Arc<Placed>, usize)] {
        &self.limited
    }

    /// Whether its answer lists MCP tools.
    pub fn lists_tools(&self) -> bool {
        self.lists_tools
    }

    pub fn attach(&self) -> &Attach {
        &self.attach
    }

    pub fn connection(&self) -> Option<&Subject> {
        self.connection.as_ref().map(|(subject, _)| &**subject)
    }

    pub fn route(&self) -> Option<&Arc<Route>> {
        self.connection.as_ref().map(|(_, route)| route)
    }

    /// The route, if the credential goes in its form.
    pub fn attached_route(&self) -> Option<&Arc<Route>> {
        self.route().filter(|_| matches!(self.attach, Attach::Connection))
    }

    pub fn subject(&self) -> Option<&Subject> {
        match &self.attach {
            Attach::Swap(subject) => Some(subject),
            Attach::Nothing | Attach::Connection => self.connection(),
        }
    }

    pub fn rule(&self) -> Option<&Arc<Placed>> {
        self.rule.as_ref()
    }
}

/// A permit that waits for a yes to each of its reasons.
#[derive(Debug)]
pub struct Pending {
    pub(super) permit: Permit,
    pub(super) reasons: Vec<Reason>,
}

impl Pending {
    pub fn reasons(&self) -> &[Reason] {
        &self.reasons
    }

    pub fn subject(&self) -> Option<&Arc<str>> {
        self.permit.subject().map(|subject| &subject.id)
    }
}

/// One reason to ask.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reason {
    pub kind: ReasonKind,
    /// Equal for the same subject, host and rule, wherever in the files that rule stands.
    pub key: String,
    pub why: String,
    /// Empty means any owner.
    pub approvers: Vec<Email>,
    /// In words. `None` if a yes is for one use only.
    pub longer_yes_covers: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ReasonKind {
    Rule,
    HostGuard,
    Gate,
    /// An agent wants a longer list of hosts.
    Widen,
    /// An agent wants a secret.
    Wanted,
}

#[derive(Debug)]
pub struct Denial {
    pub refusal: Refusal,
    pub subject: Option<Arc<str>>,
    pub rule: Option<Arc<Placed>>,
}
