//! Why a secret cannot be used. Agents read this, so it never quotes a source or a token endpoint.

use crate::crypto::Digest;
use crate::policy::Subject;
use crate::refusal::{Code, Refusal};

#[derive(Clone, Debug)]
pub struct Fault {
    /// Goes on from "the secret NAME".
    pub(super) why: String,
    pub(super) cause: Cause,
    /// The refresh token that was refused, where another node may have the next one and be late in storing it.
    pub(super) stale_token: Option<Box<Digest>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Cause {
    /// It is missing or malformed, or its source failed.
    Value,
    /// The token endpoint is down or busy.
    Outage,
    /// The token endpoint refuses this client or key.
    Client,
    /// Only a new value helps.
    Revoked,
    /// Only a new sign-in helps.
    Login,
}

impl Fault {
    pub(super) fn new(cause: Cause, why: impl Into<String>) -> Self {
        Self { why: why.into(), cause, stale_token: None }
    }

    pub(super) fn of_value(why: impl Into<String>) -> Self {
        Self::new(Cause::Value, why)
    }

    pub(super) fn not_set() -> Self {
        Self::of_value("is not set")
    }

    pub fn needs_login(&self) -> bool {
        self.cause == Cause::Login
    }

    pub fn is_passing(&self) -> bool {
        self.cause == Cause::Outage
    }

    fn remedy(&self, subject: &Subject) -> String {
        match self.cause {
            Cause::Login if subject.source.is_none() => format!("run `keyward login {}`", subject.id),
            Cause::Value | Cause::Revoked | Cause::Login => subject.how_to_set(),
            Cause::Outage | Cause::Client => format!("check the `auth` of {}, and its secret", subject.id),
        }
    }

    /// For owners.
    pub fn problem(&self, subject: &Subject) -> String {
        format!("the secret {} {}; {}", subject.secret.as_deref().unwrap_or_default(), self.why, self.remedy(subject))
    }

    pub fn refusal(&self, subject: &Subject) -> Refusal {
        let (name, why, remedy) = (subject.secret.as_deref().unwrap_or_default(), &self.why, self.remedy(subject));
        let message = format!("The secret {name} {why}, so nothing was sent. An owner can {remedy}.");
        let refusal = Refusal::new(Code::SecretUnavailable, message);
        if self.is_passing() { refusal.retry_after(5) } else { refusal }
    }
}
