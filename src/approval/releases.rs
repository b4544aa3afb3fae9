//! Standing yeses.

use dashmap::DashMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::clock;
use crate::crypto::Fingerprint;
use crate::lease::Terms;
use crate::policy::Reason;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Release {
    pub id: String,
    pub agent: String,
    pub conversation_id: String,
    pub subject: Option<String>,
    pub reason_key: String,
    pub covers: String,
    pub approved_by: String,
    pub created_at: i64,
    pub expires_at: i64,
}

impl Release {
    /// One reason has one standing yes, on whichever node it is given, or revoking the listed one would leave another.
    pub(super) fn id_for(terms: &Terms, reason: &Reason) -> String {
        let mut digest = Fingerprint::default();
        digest.field(&terms.agent).field(&terms.conversation_id).field(&reason.key);
        format!("release_{:.32}", digest.finish())
    }
}

/// By agent, conversation and reason.
#[derive(Default)]
pub struct Releases(DashMap<[String; 3], Release>);

impl Releases {
    pub(super) fn insert(&self, release: Release) {
        self.0.insert([release.agent.clone(), release.conversation_id.clone(), release.reason_key.clone()], release);
    }

    /// The standing yes for this reason, if there is one.
    pub fn covering(&self, terms: &Terms, reason: &Reason) -> Option<Release> {
        let release = self.0.get(&[terms.agent.clone(), terms.conversation_id.clone(), reason.key.clone()])?;
        (clock::now() < release.expires_at).then(|| release.clone())
    }

    /// The oldest first.
    pub fn list(&self) -> Vec<Release> {
        let mut releases: Vec<_> = self.0.iter().map(|release| release.clone()).collect();
        releases.retain(|release| clock::now() < release.expires_at);
        releases.sort_by_key(|release| release.created_at);
        releases
    }

    pub(super) fn retain(&self, keep: impl Fn(&Release) -> bool) {
        self.0.retain(|_, release| keep(release));
    }
}
