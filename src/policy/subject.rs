//! A secret or a connection, compiled: something that an agent can use without holding it.

use std::sync::{Arc, LazyLock};

use memchr::memmem::Finder;
use serde_json_path::JsonPath;

use super::auth::{Auth, Slot};
use super::document::{Delivery, Guard};
use super::gate::Gate;
use super::paths::PathPattern;
use super::recipe::{ANY_TOOL, Recipe};
use super::rules::Rules;
use super::scopes::Scope;
use super::vars::Patterns;
use super::{Minter, Sources};
use crate::config::Name;
use crate::net::{AddrRange, HostPattern, Origin};

const PLACEHOLDER_START: &str = "keyward_";
const MOST_VARIABLES: usize = 16;
const LONGEST_ENDING: usize = 160;
const PLACEHOLDER_END: &str = "_placeholder";

#[derive(Debug)]
pub struct Subject {
    pub id: Arc<str>,
    /// The stored secret behind it. A connection that only lets clients authenticate themselves has none.
    pub secret: Option<Arc<str>>,
    pub source: Option<Sources>,

    pub grants: Vec<Scope>,
    /// Where it goes unasked. `None` is nowhere, and says nothing about the connections that use a secret.
    pub hosts: Option<Vec<HostPattern>>,
    /// As written.
    pub guard: Option<Guard>,
    pub gate: Option<Gate>,
    pub delivery: Delivery,
    pub placeholder_prefix: String,
    /// Where its placeholder counts, beside the well-known headers.
    pub slots: Vec<Slot>,
    /// The sandbox's variables.
    pub env: Vec<(String, String)>,
    /// They are just the secret's name, or for a bundle its variables.
    pub has_default_env: bool,
    pub connection: Option<Connection>,
}

#[derive(Debug)]
pub struct Connection {
    pub connector: String,
    pub owner: Scope,
    pub cross_resource: Vec<PathPattern>,
    pub is_provider: bool,
    /// A connector on its own: policy switches it, and no login stands behind it.
    pub is_bare: bool,
    /// It can be used without a credential.
    pub is_anonymous: bool,
    pub rules: Arc<Rules>,
    pub git_hosts: Vec<HostPattern>,
    pub routes: Vec<Arc<Route>>,
    /// For requests that no route covers.
    pub main_route: Arc<Route>,
    pub body_limit: Option<crate::config::Size>,
    pub cookies: bool,
    pub refuse_keys: Vec<Slot>,
    pub slash_is_data: bool,
    pub allow_private: Option<Arc<[AddrRange]>>,
    pub(super) recipe: Recipe,
}

#[derive(Debug)]
pub struct Route {
    pub hosts: Option<Patterns<HostPattern>>,
    pub paths: Option<Patterns<PathPattern>>,
    pub auth: Auth,
    /// Its own or the connection's. `{secret}` then stands for the token.
    pub minter: Option<Arc<Minter>>,
    pub presents_certificate: bool,
    pub hide: Vec<JsonPath>,
}

impl Route {
    /// For all requests, on a connection whose own form is `main`.
    pub(super) fn new(auth: Auth, main: &Auth) -> Self {
        let inherited = if auth.derives() || matches!(auth, Auth::Client) { &auth } else { main };
        let (minter, presents_certificate) = (inherited.minter().cloned(), matches!(inherited, Auth::Mtls));
        Self { hosts: None, paths: None, auth, minter, presents_certificate, hide: Vec::new() }
    }
}

impl Subject {
    pub fn lists(&self, origin: &Origin) -> bool {
        self.hosts.iter().flatten().any(|host| host.covers(origin))
    }

    /// Empty for a secret.
    pub fn connector(&self) -> &str {
        self.connection.as_ref().map_or("", |connection| &connection.connector)
    }

    pub fn has_tool(&self, name: &str) -> bool {
        self.connection
            .as_ref()
            .is_some_and(|connection| connection.recipe.tools().any(|tool| tool == name || tool == ANY_TOOL))
    }

    pub fn is_bare(&self) -> bool {
        self.connection.as_ref().is_some_and(|connection| connection.is_bare)
    }

    /// Its connection's, the main one first.
    pub fn routes(&self) -> impl Iterator<Item = &Arc<Route>> {
        self.connection.iter().flat_map(|connection| [&connection.main_route].into_iter().chain(&connection.routes))
    }

    /// Whether its value only makes tokens or signatures, and so must never take a placeholder's place.
    pub fn stays_here(&self) -> bool {
        self.delivery == Delivery::SshAgent || self.routes().any(|route| route.auth.derives())
    }

    /// Goes on from "an owner can".
    pub fn how_to_set(&self) -> String {
        let name = self.secret.as_deref().unwrap_or_default();
        match (&self.source, name.strip_prefix('$')) {
            (Some(sources), _) => match sources.variables().next().filter(|_| sources.len() == 1) {
                Some(variable) => format!("set {variable} where Keyward starts"),
                None => "mend that source".into(),
            },
            (None, Some(variable)) => format!("set {variable} for `keyward run`"),
            (None, None) => match self.routes().find_map(|route| route.auth.bundle()) {
                Some(variables) => {
                    format!("run `keyward secret import FILE --bundle {name}`, with {variables} in that file")
                }
                None => format!("run `keyward secret set {name}`"),
            },
        }
    }

    pub(super) fn recipe(&self) -> Option<Recipe> {
        self.connection.as_ref().map(|connection| connection.recipe.clone())
    }

    /// `text` with the first placeholder for the value, or for each variable of a bundle, swapped for what `value`
    /// gives. `None` if it holds none.
    pub fn swap<'v>(&self, text: &str, mut value: impl FnMut(Option<&str>) -> &'v str) -> Option<String> {
        let (opening, mut swapped, mut seen, mut rest) =
            ([PLACEHOLDER_START, &self.id].concat(), String::new(), Vec::new(), text);
        while let Some((before, after)) = rest.split_once(&opening) {
            let end =
                after.get(..after.floor_char_boundary(LONGEST_ENDING)).and_then(|near| near.find(PLACEHOLDER_END));
            let parts = end.and_then(|end| after.get(..end).zip(after.get(end + PLACEHOLDER_END.len()..)));
            let field = parts.and_then(|(name, after)| match name.strip_prefix('-') {
                Some(variable) => Name::is_variable(variable).then_some((Some(variable), after)),
                None => name.is_empty().then_some((None, after)),
            });
            match field.filter(|(variable, _)| seen.len() < MOST_VARIABLES && !seen.contains(variable)) {
                Some((variable, after)) => {
                    seen.push(variable);
                    swapped.extend([before.strip_suffix(&self.placeholder_prefix).unwrap_or(before), value(variable)]);
                    rest = after;
                }
                None => {
                    swapped.extend([before, &opening]);
                    rest = after;
                }
            }
        }
        (!seen.is_empty()).then(|| swapped + rest)
    }
}

pub fn placeholder(prefix: &str, id: &str, variable: Option<&str>) -> String {
    let dash = if variable.is_some() { "-" } else { "" };
    [prefix, PLACEHOLDER_START, id, dash, variable.unwrap_or_default(), PLACEHOLDER_END].concat()
}

/// A quick test that nearly every header fails.
pub fn may_hold_placeholder(text: &[u8]) -> bool {
    static START: LazyLock<Finder> = LazyLock::new(|| Finder::new(PLACEHOLDER_START));
    text.len() > PLACEHOLDER_START.len() + PLACEHOLDER_END.len() && START.find(text).is_some()
}

/// The subject that each placeholder in `text` names, and after a `-` perhaps a bundle's variable.
pub fn placeholders(text: &str) -> impl Iterator<Item = &str> {
    let words = text.split(|c: char| !u8::try_from(c).is_ok_and(Name::is_name_byte));
    words.filter_map(|word| Some(word.split_once(PLACEHOLDER_START)?.1.rsplit_once(PLACEHOLDER_END)?.0))
}

pub fn is_placeholder(text: &str) -> bool {
    text.ends_with(PLACEHOLDER_END) && placeholders(text).next().is_some()
}
