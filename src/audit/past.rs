//! The recorded requests, for judging them again.

use std::borrow::Cow;
use std::io::{self, BufRead, BufReader};

use http::HeaderMap;
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use super::Files;
use crate::inspect::Inspection;
use crate::net::{Origin, Scheme};
use crate::policy::{Action, Facts, Policy, Reach, Step, Verdict, placeholder};

pub const NOT_RECORDED: &str = "a rule looks at its query, headers or body, which are not recorded";

/// A request that policy judged, as far as its record says.
#[derive(Clone, PartialEq, Eq, Hash, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Past<'a> {
    #[serde(borrow)]
    pub agent: Cow<'a, str>,
    #[serde(borrow)]
    pub method: Cow<'a, str>,
    #[serde(borrow)]
    pub host: Cow<'a, str>,
    pub port: u16,
    #[serde(borrow)]
    pub path: Cow<'a, str>,
    pub operation: Option<String>,
    pub subject: Option<String>,
    pub decision: Action,
    pub rule: Option<String>,
    #[serde(default, skip_serializing)]
    pub lease_has_terms: bool,
    #[serde(skip_serializing)]
    pub error: Option<String>,
    /// A record without one never came before policy.
    #[serde(skip_serializing)]
    policy_version: Present,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Present;

impl<'de> Deserialize<'de> for Present {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        <&str>::deserialize(deserializer).map(|_| Self)
    }
}

/// Calls `visit` with each recorded request, in order, and gives how many there were.
fn each_request(log: &Files, mut visit: impl FnMut(Past)) -> io::Result<usize> {
    let (mut line, mut count) = (Vec::new(), 0);
    for part in log.parts()? {
        let mut reader = BufReader::with_capacity(1 << 20, part?.file);
        while reader.read_until(b'\n', &mut line)? > 0 {
            if let Some(past) = str::from_utf8(&line).ok().and_then(|line| serde_json::from_str(line).ok()) {
                count += 1;
                visit(past);
            }
            line.clear();
        }
    }
    Ok(count)
}

/// The requests for which `wanted` gives something, each kind once with its count; and the number of all.
pub fn kinds_of_request<T>(log: &Files, mut wanted: impl FnMut(&Past) -> Option<T>) -> io::Result<(Kinds<T>, usize)> {
    let mut kinds = Kinds::default();
    let total = each_request(log, |past| {
        if let Some(finding) = wanted(&past) {
            let own = |text: Cow<str>| Cow::Owned(text.into_owned());
            let Past { agent, method, host, path, .. } = past;
            let past = Past {
                agent: own(agent),
                method: own(method),
                host: own(host),
                path: own(path),
                port: past.port,
                operation: past.operation,
                subject: past.subject,
                decision: past.decision,
                rule: past.rule,
                lease_has_terms: past.lease_has_terms,
                error: past.error,
                policy_version: Present,
            };
            kinds.entry(past).or_insert((finding, 0)).1 += 1;
        }
    })?;
    Ok((kinds, total))
}

pub type Kinds<T> = IndexMap<Past<'static>, (T, usize), foldhash::fast::RandomState>;

impl Past<'_> {
    /// The record has no scheme; clear text on another port than 80 is taken for TLS unless its subject lists it.
    pub fn origin(&self, policy: &Policy) -> Option<Origin> {
        let origin = Origin::parse(Scheme::Http, &format!("{}:{}", self.host, self.port)).ok()?;
        let is_listed =
            self.subject.as_ref().and_then(|id| policy.subject(id)).is_some_and(|subject| subject.lists(&origin));
        let in_egress = policy.egress().0.iter().filter_map(|placed| placed.rule.hosts.as_deref());
        let is_open = || in_egress.flatten().any(|host| host.covers(&origin));
        Some(if self.port == 80 || (self.port != 443 && (is_listed || is_open())) {
            origin
        } else {
            origin.with_scheme(Scheme::Https)
        })
    }

    /// The verdict now, or why its record is not enough to say.
    pub fn verdict(&self, policy: &Policy) -> Result<Verdict, &'static str> {
        self.judge(policy, |reach, facts| (reach.decide(facts), ())).map(|(verdict, ())| verdict)
    }

    pub fn explain(&self, policy: &Policy) -> Result<(Verdict, Vec<Step>), &'static str> {
        self.judge(policy, |reach, facts| reach.explain(facts))
    }

    fn judge<T>(
        &self,
        policy: &Policy,
        decide: impl Fn(&Reach, Facts) -> (Verdict, T),
    ) -> Result<(Verdict, T), &'static str> {
        if self.lease_has_terms {
            return Err("its lease had terms of its own");
        }
        if self.method == "CONNECT" {
            return Err("it was a tunnel");
        }
        if !["denied", "not_granted", "not_found"].contains(&self.error.as_deref().unwrap_or("denied"))
            && self.decision == Action::Deny
        {
            return Err("it was refused for its form, not by a rule");
        }
        let (origin, reach) = (
            self.origin(policy).ok_or("its host cannot be read")?,
            policy.reach(&self.agent).ok_or("its agent no longer exists")?,
        );
        // A connection is found by its host. A secret was presented.
        let is_presented = |id: &&String| {
            policy.subject(id).is_some_and(|subject| subject.connection.is_none() || !subject.lists(&origin))
        };
        let presented =
            self.subject.as_ref().filter(is_presented).and_then(|id| placeholder("", id, None).try_into().ok());
        let headers = HeaderMap::from_iter(presented.map(|value| (http::header::AUTHORIZATION, value)));
        let (form, body) = (Some(&Vec::new()), &Inspection::of_record());
        match decide(
            &reach,
            Facts {
                narrowed: None,
                method: &self.method,
                origin: &origin,
                path: &self.path,
                query: "",
                headers: &headers,
                form,
                body,
            },
        ) {
            (Verdict::NeedsBody(..), _) => Err(NOT_RECORDED),
            judged => Ok(judged),
        }
    }
}
