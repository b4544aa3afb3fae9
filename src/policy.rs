//! What owners allow: the documents, their compiled form, and the decision.

mod auth;
mod compile;
mod decide;
mod document;
mod gate;
mod live;
mod paths;
mod present;
mod query;
mod readings;
mod rule;
mod rules;
mod subject;

use std::sync::Arc;

use foldhash::{HashMap, HashSet};

pub use auth::{Auth, Slot, Template};
pub use decide::{Attach, Denial, Facts, Pending, Permit, Reason, ReasonKind, Verdict};
pub use document::{Name, Scope};
pub use gate::Email;
pub use live::LivePolicy;
pub use present::{KEY_HEADERS, basic_login, same_header};
pub use query::{FormFields, FormScanner, params, same_param};
pub use rule::Action;
pub use rules::Placed;
pub use subject::{Connection, Subject};

use crate::net::{HostIndex, HostPattern, Origin};

/// One immutable snapshot of every policy file.
#[derive(Debug)]
pub struct Policy {
    /// A digest of the files, the same wherever they are the same.
    pub version: Arc<str>,
    agents: HashSet<String>,
    subjects: HashMap<Arc<str>, Arc<Subject>>,
    connections_by_host: HostIndex<Vec<Arc<Subject>>>,
    egress: rules::Rules,
    /// Hosts of the egress rules that say `encoded_slash = "data"`.
    slash_is_data: Vec<HostPattern>,
    has_tunnels: bool,
}

impl Policy {
    pub fn has_agent(&self, agent: &str) -> bool {
        self.agents.contains(agent)
    }

    pub fn subject(&self, id: &str) -> Option<&Arc<Subject>> {
        self.subjects.get(id)
    }

    /// In order of id.
    pub fn subjects(&self) -> Vec<&Arc<Subject>> {
        let mut subjects: Vec<_> = self.subjects.values().collect();
        subjects.sort_by_key(|subject| &subject.id);
        subjects
    }

    pub fn egress_rules(&self) -> usize {
        self.egress.list().len()
    }

    /// A connection with several patterns that cover `origin` comes once for each.
    fn connections_at<'a>(&'a self, origin: &Origin) -> impl Iterator<Item = &'a Arc<Subject>> {
        self.connections_by_host.get(origin.host()).flatten().filter(|subject| subject.lists(origin))
    }
}
