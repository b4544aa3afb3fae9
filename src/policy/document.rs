//! A policy file, as it is written.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json_path::JsonPath;

use super::auth::{Auth, Slot};
use super::gate::{Email, Gate};
use super::paths::PathPattern;
use super::resources::Mode;
use super::rule::{Action, EncodedSlash, Rule};
use super::scopes::Scope;
use super::source::{Format, Sources};
use super::switches::Switches;
use super::template::EnvTemplate;
use super::trial::Test;
use super::vars::{Patterns, Vars};
use crate::config::{List, Name, Size, Spanned, Text, from_text};
use crate::net::{AddrRange, HostPattern};

pub type Table<T> = IndexMap<Spanned<Name>, Arc<T>>;
pub type RuleList = Vec<Spanned<Rule>>;

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Document {
    pub connections: Table<Service>,
    pub connectors: Table<Service>,
    pub secrets: Table<Secret>,
    pub instance: Option<Spanned<Instance>>,
    pub orgs: Table<Instance>,
    pub teams: Table<Team>,
    pub agents: Table<Agent>,
    pub resources: Table<Resource>,
    pub egress: Egress,
    /// Allow what a connection's rules would ask about, or its default decide.
    pub exceptions: RuleList,
    pub tests: Vec<Spanned<Test>>,
}

/// The parts of a document whose tables the admin API reads and writes one at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Section {
    Connections,
    Connectors,
    Secrets,
    Orgs,
    Teams,
    Agents,
    Resources,
    /// It is one table, whose id is empty.
    Instance,
}

impl Section {
    pub const ALL: [Self; 8] = [
        Self::Connections,
        Self::Connectors,
        Self::Secrets,
        Self::Orgs,
        Self::Teams,
        Self::Agents,
        Self::Resources,
        Self::Instance,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Connections => "connections",
            Self::Connectors => "connectors",
            Self::Secrets => "secrets",
            Self::Orgs => "orgs",
            Self::Teams => "teams",
            Self::Agents => "agents",
            Self::Resources => "resources",
            Self::Instance => "instance",
        }
    }
}

impl Document {
    /// Calls `visit` with the id of each table of a section.
    pub fn each_id(&self, section: Section, mut visit: impl FnMut(Name)) {
        let mut one = |name: &Spanned<Name>| visit(name.get_ref().clone());
        match section {
            Section::Connections => self.connections.keys().for_each(one),
            Section::Connectors => self.connectors.keys().for_each(one),
            Section::Secrets => self.secrets.keys().for_each(one),
            Section::Orgs => self.orgs.keys().for_each(one),
            Section::Teams => self.teams.keys().for_each(one),
            Section::Agents => self.agents.keys().for_each(one),
            Section::Resources => self.resources.keys().for_each(one),
            Section::Instance => {
                self.instance.iter().for_each(|table| one(&Spanned::new(table.span(), Name::unchecked(""))))
            }
        }
    }

    pub fn has_rules(&self) -> bool {
        let mut services = self.connections.values().chain(self.connectors.values());
        services.any(|service| service.has_rules())
            || self.egress.default.is_some()
            || !self.egress.rules.is_empty()
            || !self.exceptions.is_empty()
    }
}

/// A connection or a connector. What a connection leaves out comes from its connector.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Service {
    pub connector: Option<Spanned<Name>>,
    pub secret: Option<Spanned<Name>>,
    pub scope: Option<Spanned<Scope>>,
    pub description: Option<String>,
    pub docs: Option<String>,
    pub vars: Option<Spanned<Vars>>,
    pub anonymous: Option<bool>,
    pub hosts: Option<Spanned<Patterns<HostPattern>>>,
    pub git_hosts: Option<Patterns<HostPattern>>,
    pub cross_resource: Option<Patterns<PathPattern>>,
    pub guard: Option<Guard>,
    pub gate: Option<Gate>,
    pub delivery: Option<Delivery>,
    pub auth: Option<Auth>,
    pub routes: Option<Vec<Spanned<Route>>>,
    pub env: Option<Spanned<IndexMap<Variable, EnvTemplate>>>,
    pub placeholder_prefix: Option<Prefix>,
    pub default: Option<Spanned<Action>>,
    pub rules: Option<RuleList>,
    pub rules_first: Option<RuleList>,
    pub protected: RuleList,
    pub unprotect: Option<Spanned<List<String, true>>>,
    /// In place of `limits.rule_body`.
    pub body_limit: Option<Size>,
    pub provider: Option<bool>,
    pub cookies: Option<bool>,
    pub refuse_keys: Option<List<Slot, true>>,
    pub encoded_slash: Option<EncodedSlash>,
    pub allow_private: Option<List<AddrRange, true>>,
    pub tests: Vec<Spanned<Test>>,
}

impl Service {
    pub fn has_rules(&self) -> bool {
        self.rules.is_some() || self.rules_first.is_some() || !self.protected.is_empty() || self.default.is_some()
    }

    pub fn written_rules(&self) -> impl Iterator<Item = &Rule> {
        self.protected.iter().chain(self.rules_first.iter().chain(&self.rules).flatten()).map(Spanned::get_ref)
    }
}

/// Another form of the credential for some requests.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Route {
    pub hosts: Option<Patterns<HostPattern>>,
    pub paths: Option<Patterns<PathPattern>>,
    pub auth: Option<Auth>,
    #[serde(default)]
    pub hide: List<Text<JsonPath>, true>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Secret {
    pub from: Option<Sources>,
    /// For those sources that name none.
    pub format: Option<Format>,
    pub grants: Option<Spanned<List<Scope, true>>>,
    pub hosts: Option<Spanned<List<HostPattern, true>>>,
    pub guard: Option<Guard>,
    pub gate: Option<Gate>,
    pub delivery: Option<Delivery>,
    pub slots: Option<Spanned<List<Slot, true>>>,
    pub placeholder_prefix: Option<Prefix>,
}

impl Secret {
    pub fn sources(&self) -> Option<Sources> {
        self.from.as_ref().map(|sources| sources.with_format(self.format))
    }
}

/// Also an org.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Instance {
    pub access: Switches,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Team {
    pub org: Option<Spanned<Name>>,
    pub access: Switches,
    pub private: bool,
    pub operators: List<Email, true>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Agent {
    pub team: Option<Spanned<Name>>,
    pub access: Switches,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Resource {
    pub connector: Spanned<Name>,
    pub scope: Option<Spanned<Scope>>,
    pub paths: List<PathPattern>,
    #[serde(default)]
    pub access: IndexMap<Spanned<String>, Mode>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Egress {
    pub default: Option<Spanned<Action>>,
    pub rules: RuleList,
}

/// What happens to a subject that is aimed off its list of hosts. The strictest comes last.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Guard {
    Off,
    #[default]
    Ask,
    Deny,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Delivery {
    /// The sandbox gets a placeholder.
    #[default]
    Gateway,
    /// The sandbox gets the value.
    Raw,
    /// The same, for a connection that has no hosts.
    Direct,
    /// The value is a key that signs for the sandbox.
    #[serde(rename = "ssh-agent")]
    SshAgent,
}

impl Delivery {
    pub fn hands_over(self) -> bool {
        matches!(self, Self::Raw | Self::Direct)
    }
}

/// The name of an environment variable.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Variable(pub String);

impl FromStr for Variable {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let fault = "a variable's name is letters, digits and `_`, and does not start with a digit";
        Name::is_variable(text).then(|| Self(text.into())).ok_or(fault)
    }
}

impl fmt::Display for Variable {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// How a placeholder starts, for clients that check a key's shape.
#[derive(Clone, Debug)]
pub struct Prefix(pub String);

impl FromStr for Prefix {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let valid = text.len() <= 64 && text.bytes().all(|byte| Name::is_name_byte(byte) || b".:".contains(&byte));
        valid.then(|| Self(text.into())).ok_or("a prefix is at most 64 letters, digits, `_`, `-`, `.` and `:`")
    }
}

impl fmt::Display for Prefix {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

from_text!(Variable, Prefix);
