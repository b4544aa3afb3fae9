//! One rule, and whether it covers one reading of a request.

use std::fmt;
use std::ops::Deref;
use std::str::FromStr;
use std::sync::OnceLock;

use globset::{Candidate, Glob, GlobBuilder, GlobMatcher};
use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::matchers::{Git, GraphQl, Mcp, Query, Wanted};
use super::paths::PathPattern;
use super::query::same_param;
use super::readings::Reading;
use super::vars::{Patterns, Vars};
use super::{Email, Limit, Per, Scope};
use crate::config::{List, Name, from_text, nearest};
use crate::net::{HostPattern, Origin};

/// The strictest comes last.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Allow,
    Ask,
    #[default]
    Deny,
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum EncodedSlash {
    Data,
}

type Globs = IndexMap<String, Patterns<ValueGlob>>;

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hosts: Option<Patterns<HostPattern>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub methods: Option<List<MethodName>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub paths: Option<Patterns<PathPattern>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub query: Option<Globs>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub query_only: Option<List<String, true>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub headers: Option<Globs>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub git: Option<Box<Git>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub graphql: Option<Box<GraphQl>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mcp: Option<Box<Mcp>>,
    /// By JSONPath: values in a JSON or form body, and query parameters.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub json: Option<Box<IndexMap<Query, Wanted>>>,
    /// For an exception: a connection's id, or a connector's name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub connection: Option<Name>,
    /// For an egress rule or an exception.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scopes: Option<List<Scope>>,
    /// The rule is left out once one of these vars differs from its default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unless_set: Option<List<String>>,
    pub action: Action,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub why: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub approvers: Option<List<Email>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limit: Option<Limit>,
    /// Whose uses a `limit` counts. Left out, each agent's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub per: Option<Per>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub tunnel: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub encoded_slash: Option<EncodedSlash>,
}

/// One reading of a request, with one value for each parameter and header that rules look at.
#[derive(Clone, Copy)]
pub struct Case<'a> {
    /// Whether the agent is in a scope.
    pub is_within: &'a dyn Fn(&Scope) -> bool,
    pub origin: &'a Origin,
    /// In upper case.
    pub method: &'a str,
    pub path: &'a Reading<'a>,
    pub values: &'a [Value<'a>],
    /// The name of every parameter.
    pub params: &'a [&'a str],
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Value<'a> {
    pub in_header: bool,
    pub name: &'a str,
    pub bytes: &'a [u8],
}

impl Rule {
    pub(super) fn filled(&self, vars: &Vars) -> Result<Self, String> {
        let mut rule = self.clone();
        rule.unless_set.iter().flat_map(|names| names.iter()).try_for_each(|name| vars.get(name).map(drop))?;
        rule.hosts.iter_mut().try_for_each(|hosts| hosts.fill(vars))?;
        rule.paths.iter_mut().try_for_each(|paths| paths.fill(vars))?;
        let globs = rule.query.iter_mut().chain(&mut rule.headers);
        globs.flat_map(IndexMap::values_mut).try_for_each(|globs| globs.fill(vars))?;
        rule.git.iter_mut().try_for_each(|git| git.fill(vars))?;
        rule.graphql.iter_mut().try_for_each(|graphql| graphql.fill(vars))?;
        rule.mcp.iter_mut().try_for_each(|mcp| mcp.fill(vars))?;
        rule.json.iter_mut().flat_map(|json| json.values_mut()).try_for_each(|wanted| wanted.fill(vars))?;
        Ok(rule)
    }

    /// As far as the head says.
    pub fn covers(&self, case: &Case) -> bool {
        self.covers_reading(case, self.action != Action::Allow)
    }

    /// A `loose` reading ignores letter case, and takes names as some framework might.
    pub fn covers_reading(&self, case: &Case, loose: bool) -> bool {
        let param = |sent: &str, name: &str| if loose { same_param(sent, name) } else { sent == name };
        let header = |sent: &str, name: &str| {
            if loose { super::same_header(sent, name) } else { sent.eq_ignore_ascii_case(name) }
        };
        let holds = |globs: &Option<Globs>, in_header, same_name: &dyn Fn(&str, &str) -> bool| {
            globs.iter().flatten().all(|(name, globs)| {
                let mut values =
                    case.values.iter().filter(|value| value.in_header == in_header && same_name(value.name, name));
                values.any(|value| globs.iter().any(|glob| glob.matches(value.bytes, loose)))
            })
        };
        let only_named = |others: &List<String, true>| {
            let named = || others.iter().chain(self.query.iter().flat_map(IndexMap::keys));
            case.params.iter().all(|sent| named().any(|name| param(sent, name)))
        };
        self.covers_path(case, loose)
            && holds(&self.query, false, &param)
            && holds(&self.headers, true, &header)
            && self.query_only.as_ref().is_none_or(only_named)
    }

    /// Whatever the query and the headers are.
    pub fn covers_path(&self, case: &Case, loose: bool) -> bool {
        any_or_all(&self.methods, |method| method.0 == case.method)
            && self.covers_host(case.origin)
            && any_or_all(&self.paths, |pattern| pattern.matches(case.path, loose))
            && any_or_all(&self.scopes, case.is_within)
    }

    /// Whoever denies a host does not mean to leave its other ports open.
    pub fn covers_host(&self, origin: &Origin) -> bool {
        any_or_all(&self.hosts, |host| {
            if self.action == Action::Deny { host.covers_loosely(origin) } else { host.covers(origin) }
        })
    }

    pub fn looks_beyond_hosts(&self) -> bool {
        self.methods.is_some() || self.paths.is_some() || self.looks_at_values() || self.looks_at_body()
    }

    pub fn looks_at_body(&self) -> bool {
        self.git.is_some() || self.graphql.is_some() || self.mcp.is_some() || self.json.is_some()
    }

    pub fn looks_at_values(&self) -> bool {
        self.query.is_some() || self.query_only.is_some() || self.headers.is_some()
    }
}

/// A matcher left out covers everything.
pub fn any_or_all<T>(list: &Option<impl Deref<Target = [T]>>, fits: impl FnMut(&T) -> bool) -> bool {
    list.as_ref().is_none_or(|list| list.iter().any(fits))
}

/// An HTTP method in upper case, or `WEBSOCKET`.
#[derive(Clone, Debug)]
pub struct MethodName(pub String);

impl FromStr for MethodName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const KNOWN: &str = "GET HEAD POST PUT PATCH DELETE OPTIONS QUERY WEBSOCKET TRACE CONNECT PURGE SEARCH REPORT COPY \
            MOVE LOCK UNLOCK LINK UNLINK MKCOL MKCALENDAR PROPFIND PROPPATCH MERGE LIST ACL BIND UNBIND REBIND";
        let name = text.trim().to_ascii_uppercase();
        if name == "*" || name == "ANY" || name == "ALL" {
            return Err("to cover every method, leave `methods` out".into());
        }
        if name.is_empty() || !name.bytes().all(|byte| byte.is_ascii_uppercase() || byte == b'-') {
            return Err("a method is one word; write several as a list: [\"GET\", \"HEAD\"]".into());
        }
        // A slip in a deny rule would leave the real method open.
        let known = || KNOWN.split_whitespace();
        match nearest(&name, known()).filter(|meant| strsim::damerau_levenshtein(meant, &name) == 1) {
            Some(meant) if known().all(|method| method != name) => {
                Err(format!("unknown method; did you mean `{meant}`?"))
            }
            _ => Ok(Self(name)),
        }
    }
}

impl fmt::Display for MethodName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// A glob on a parameter's or a header's value. It is compiled when first used, which keeps a large policy quick to load.
#[derive(Clone, Debug)]
pub struct ValueGlob {
    exact: (Glob, OnceLock<GlobMatcher>),
    any_case: (Glob, OnceLock<GlobMatcher>),
}

impl ValueGlob {
    pub fn matches(&self, value: &[u8], ignore_case: bool) -> bool {
        let (glob, matcher) = if ignore_case { &self.any_case } else { &self.exact };
        matcher.get_or_init(|| glob.compile_matcher()).is_match_candidate(&Candidate::from_bytes(value))
    }
}

impl FromStr for ValueGlob {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.len() > 4096 {
            return Err("a glob is at most 4096 bytes".into());
        }
        if !text.contains(['\\', '[']) {
            super::paths::expand(text)?;
        }
        let build = |ignore_case| {
            let glob = GlobBuilder::new(text).case_insensitive(ignore_case).empty_alternates(true).build();
            glob.map(|glob| (glob, OnceLock::new())).map_err(|error| error.kind().to_string())
        };
        Ok(Self { exact: build(false)?, any_case: build(true)? })
    }
}

impl fmt::Display for ValueGlob {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.exact.0.fmt(f)
    }
}

from_text!(MethodName, ValueGlob);
