//! Named people, one of whom must say yes.

use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Reason, ReasonKind};
use crate::config::{List, from_text};
use crate::crypto::Fingerprint;

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Gate {
    pub approvers: List<Email>,
    #[serde(default)]
    pub scope: GateScope,
}

impl Gate {
    pub(super) fn reason(&self, subject: &str, is_handed_over: bool) -> Reason {
        let lasts = is_handed_over || self.scope == GateScope::Conversation;
        // A release ends when the gate changes, so that it never outlives its approver's place on the list.
        let mut key = Fingerprint::default();
        key.field("gate").field(subject).field(serde_json::to_vec(self).unwrap_or_default()).field([u8::from(lasts)]);
        Reason {
            kind: ReasonKind::Gate,
            key: key.finish(),
            why: match (is_handed_over, lasts) {
                (true, _) => format!("A yes hands the agent the value of {subject} itself, which cannot be taken back"),
                (_, true) => {
                    format!("{subject} must be released; a yes holds for the conversation, unless it says otherwise")
                }
                _ => format!("{subject} must be released for each use"),
            },
            approvers: self.approvers.to_vec(),
            longer_yes_covers: lasts.then(|| format!("the gate on {subject}")),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum GateScope {
    #[default]
    Use,
    Conversation,
}

/// In lower case.
#[derive(Clone, Debug, PartialEq)]
pub struct Email(String);

impl FromStr for Email {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        let is_part = |part: &str| {
            !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_graphic() && !b"@,;<>".contains(&byte))
        };
        let valid =
            text.len() <= 254 && text.split_once('@').is_some_and(|(name, domain)| is_part(name) && is_part(domain));
        valid
            .then(|| Self(text.to_ascii_lowercase()))
            .ok_or("expected one email address, such as \"oncall@corp.example\"")
    }
}

impl fmt::Display for Email {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

from_text!(Email);
