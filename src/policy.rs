//! What owners allow: the documents, their compiled form, and the decision.

mod auth;
mod catalog;
mod compile;
mod decide;
mod document;
mod edit;
mod gate;
mod limit;
mod live;
mod matchers;
mod minter;
mod overlay;
mod paths;
mod pieces;
mod plan;
mod present;
mod query;
mod reach;
mod readings;
mod recipe;
mod resources;
mod rule;
mod rules;
mod scopes;
mod source;
mod subject;
mod switches;
mod tables;
mod template;
mod trial;
mod vars;
mod warnings;

use std::sync::{Arc, OnceLock};

use foldhash::HashMap;

pub use crate::config::Fields;
pub use auth::{AWS_KEYS, Auth, SigV4, Slot};
pub use catalog::Card;
pub use compile::version as version_of;
pub use decide::{Attach, Denial, Facts, Pending, Permit, Reason, ReasonKind, Step, Verdict};
pub use document::{Delivery, Document, Guard, Section, Variable};
pub use edit::Change;
pub use gate::{Email, Gate, GateScope};
pub use limit::{Limit, Per};
pub use live::{EditError, LivePolicy, is_document};
pub use minter::{ClientAuth, Gcp, GithubApp, Grant, Minter, OAuth2};
pub use overlay::{Additions, Overlay, VarsOf};
pub use present::{KEY_HEADERS, basic_login, same_header};
pub use query::{FormFields, FormScanner, same_param};
pub use reach::Reach;
pub use resources::{Mode, Resource};
pub use rule::{Action, MethodName, Rule};
pub use rules::Placed;
pub use scopes::{Level, Scope};
pub use source::{Format, Place, Source, Sources, VaultPath, locate};
pub use subject::{Connection, Route, Subject, is_placeholder, placeholder};
pub use switches::Switch;
pub use tables::{Address, with};
pub use template::Template;
pub use trial::{FAILED_TEST, Sample};
pub use vars::{VarValue, Vars};

use self::catalog::BUILT_IN;
use crate::config::{Name, SourceFile};
use crate::net::HostPattern;

/// The hosts that one agent has kept of each subject's list.
pub type Narrowed = HashMap<String, Vec<HostPattern>>;

/// One immutable snapshot of every policy file.
pub struct Policy {
    /// A digest of the files, the same wherever they are the same.
    pub version: Arc<str>,
    /// How many tests it has passed.
    pub tests: usize,
    pub scopes: scopes::Tree,
    pub resources: resources::Resources,
    subjects: HashMap<Arc<str>, Arc<Subject>>,
    /// The owner's own.
    connectors: compile::Entries<document::Service>,
    /// The connectors that some scope switches, each without a login.
    bare: HashMap<String, Arc<Subject>>,
    /// By connection or connector.
    exceptions: HashMap<Name, Vec<recipe::Exception>>,
    egress: rules::Rules,
    /// The egress rules that say `encoded_slash = "data"`.
    keeping_slashes: Vec<Arc<Placed>>,
    has_tunnels: bool,
    connections_by_secret: HashMap<Arc<str>, Vec<Arc<Subject>>>,
    files: Vec<pieces::File>,
    places: OnceLock<HashMap<(Section, Name), Arc<SourceFile>>>,
}

impl std::fmt::Debug for Policy {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "policy {}", self.version)
    }
}

impl Policy {
    /// In order of name.
    pub fn documents(&self) -> impl Iterator<Item = SourceFile> {
        self.files.iter().map(|file| SourceFile::new(&file.name, file.text()))
    }

    pub fn has_agent(&self, agent: &str) -> bool {
        self.scopes.agent(agent).is_some()
    }

    pub fn subject(&self, id: &str) -> Option<&Arc<Subject>> {
        self.subjects.get(id)
    }

    /// Whether some scope switches this connector, which has no login there.
    pub fn switches(&self, connector: &str) -> bool {
        self.bare.contains_key(connector)
    }

    /// In order of id.
    pub fn subjects(&self) -> Vec<&Arc<Subject>> {
        let mut subjects: Vec<_> = self.subjects.values().collect();
        subjects.sort_by_key(|subject| &subject.id);
        subjects
    }

    /// The rules, and the default.
    pub fn egress(&self) -> (&[Arc<Placed>], &Placed) {
        (self.egress.list(), &self.egress.default)
    }

    /// The connections that use a secret.
    pub fn users_of(&self, secret: &str) -> &[Arc<Subject>] {
        self.connections_by_secret.get(secret).map_or(&[], Vec::as_slice)
    }

    /// The table of a connection's secret, whose guard and gate bind the connection too.
    fn secret_behind(&self, subject: &Subject) -> Option<&Arc<Subject>> {
        self.subject(subject.secret.as_ref().filter(|name| **name != subject.id)?)
    }

    /// What must be released before `subject` is used.
    pub fn gates(&self, subject: &Subject) -> Vec<Reason> {
        let gated = [subject].into_iter().chain(self.secret_behind(subject).map(Arc::as_ref));
        // A value that has been handed over cannot be taken back after one use.
        gated.filter_map(|own| Some(own.gate.as_ref()?.reason(&own.id, subject.delivery.hands_over()))).collect()
    }
}
