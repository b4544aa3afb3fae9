//! The nested scopes, and what is set at each.

use std::fmt;
use std::str::FromStr;
use std::sync::{Arc, OnceLock};

use foldhash::{HashMap, HashSet};

use super::resources::Mode;
use super::switches::Switches;
use super::{Email, Section, Subject};
use crate::config::{Name, from_text, unknown};
use crate::net::HostIndex;

/// The widest comes first.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Scope {
    #[default]
    Instance,
    Org(Name),
    Team(Name),
    Agent(Name),
}

impl Scope {
    /// Where its table is.
    pub fn address(&self) -> (Section, &str) {
        match self {
            Self::Instance => (Section::Instance, ""),
            Self::Org(name) => (Section::Orgs, name),
            Self::Team(name) => (Section::Teams, name),
            Self::Agent(name) => (Section::Agents, name),
        }
    }

    pub fn at(section: Section, id: &str) -> Option<Self> {
        let name = id.parse().ok();
        match section {
            Section::Instance => Some(Self::Instance),
            Section::Orgs => name.map(Self::Org),
            Section::Teams => name.map(Self::Team),
            Section::Agents => name.map(Self::Agent),
            _ => None,
        }
    }
}

impl FromStr for Scope {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (kind, name) = text.split_once(':').map_or((text, None), |(kind, name)| (kind, Some(name.trim())));
        match (&*kind.trim().to_ascii_lowercase(), name) {
            ("instance", None) => Ok(Self::Instance),
            ("org", Some(name)) => name.parse().map(Self::Org),
            ("team", Some(name)) => name.parse().map(Self::Team),
            ("agent", Some(name)) => name.parse().map(Self::Agent),
            _ => Err("a scope is \"instance\", \"org:NAME\", \"team:NAME\" or \"agent:NAME\""),
        }
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Instance => f.write_str("instance"),
            Self::Org(name) => write!(f, "org:{name}"),
            Self::Team(name) => write!(f, "team:{name}"),
            Self::Agent(name) => write!(f, "agent:{name}"),
        }
    }
}

from_text!(Scope);

/// What one scope sets for itself and all below it.
#[derive(Debug, Default)]
pub struct Level {
    pub scope: Scope,
    parent: Option<usize>,
    /// For a private team: the only members who see it.
    pub operators: Option<Vec<Email>>,
    pub written: Switches,
    /// By connector. A login that is declared here counts as `true`, unless `access` says otherwise.
    pub(super) switches: HashMap<String, bool>,
    /// By connector, and then by tool or `*`.
    pub(super) tools: HashMap<String, HashMap<String, bool>>,
    /// By connector: the one that `access` names, else the one that is declared here.
    pub(super) logins: HashMap<String, Arc<Subject>>,
    /// The connections that are declared here.
    pub(super) by_host: HostIndex<Vec<Arc<Subject>>>,
    pub(super) granted: HashSet<Arc<str>>,
    /// By the resource's number.
    pub(super) rows: HashMap<usize, Mode>,
    /// By connector: the least that this scope may do with any of its resources.
    pub(super) least_modes: OnceLock<HashMap<Name, Mode>>,
}

impl Level {
    /// Gives the login that the connector had here, if any.
    pub(super) fn declare(&mut self, login: &Arc<Subject>) -> Option<Arc<Subject>> {
        self.index(login);
        self.switches.insert(login.connector().into(), true);
        self.logins.insert(login.connector().into(), login.clone())
    }

    pub(super) fn index(&mut self, connection: &Arc<Subject>) {
        connection.hosts.iter().flatten().for_each(|host| self.by_host.entry(Some(host)).push(connection.clone()));
    }
}

/// Every scope's level. A parent comes before its children.
#[derive(Default)]
pub struct Tree {
    levels: Vec<Level>,
    /// Orgs, teams and agents, by name.
    numbers: [HashMap<Name, usize>; 3],
}

impl Tree {
    pub(super) fn add(&mut self, scope: Scope, parent: Option<&Scope>) -> Result<&mut Level, String> {
        let (parent, [orgs, teams, agents]) =
            (parent.map(|parent| self.number(parent)).transpose()?, &mut self.numbers);
        match &scope {
            Scope::Instance => None,
            Scope::Org(name) => orgs.insert(name.clone(), self.levels.len()),
            Scope::Team(name) => teams.insert(name.clone(), self.levels.len()),
            Scope::Agent(name) => agents.insert(name.clone(), self.levels.len()),
        };
        Ok(self.levels.push_mut(Level { scope, parent, ..Level::default() }))
    }

    fn find(&self, scope: &Scope) -> Result<usize, (&'static str, &HashMap<Name, usize>)> {
        let [orgs, teams, agents] = &self.numbers;
        let (kind, name, numbers) = match scope {
            Scope::Instance => return Ok(0),
            Scope::Org(name) => ("org", name, orgs),
            Scope::Team(name) => ("team", name, teams),
            Scope::Agent(name) => ("agent", name, agents),
        };
        numbers.get(name).copied().ok_or((kind, numbers))
    }

    /// The complaint suggests another scope's name, so it is for owners.
    fn number(&self, scope: &Scope) -> Result<usize, String> {
        self.find(scope).map_err(|(kind, known)| unknown(kind, scope.address().1, known.keys().map(|name| &**name)))
    }

    pub fn has(&self, scope: &Scope) -> bool {
        self.find(scope).is_ok()
    }

    pub fn get(&self, scope: &Scope) -> Result<&Level, String> {
        self.levels.get(self.number(scope)?).ok_or_else(String::new)
    }

    pub(super) fn get_mut(&mut self, scope: &Scope) -> Result<&mut Level, String> {
        let number = self.number(scope)?;
        self.levels.get_mut(number).ok_or_else(String::new)
    }

    pub fn agent(&self, name: &str) -> Option<&Level> {
        let [.., agents] = &self.numbers;
        self.levels.get(*agents.get(name)?)
    }

    pub fn has_orgs(&self) -> bool {
        let [orgs, ..] = &self.numbers;
        !orgs.is_empty()
    }

    /// The level and those above it, the narrowest first.
    pub fn chain<'a>(&'a self, level: &'a Level) -> impl Iterator<Item = &'a Level> + Clone {
        std::iter::successors(Some(level), |level| self.levels.get(level.parent?))
    }

    pub fn is_within(&self, inner: &Scope, outer: &Scope) -> bool {
        self.get(inner).is_ok_and(|level| self.chain(level).any(|above| above.scope == *outer))
    }

    pub fn levels(&self) -> &[Level] {
        &self.levels
    }
}
