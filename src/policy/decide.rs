//! The decision: compiled policy and a request's facts in, a verdict out, and no side effect.

mod verdict;

use std::borrow::Cow;
use std::sync::Arc;

use http::HeaderMap;
use smallvec::{SmallVec, smallvec};

pub use verdict::{Attach, Denial, Pending, Permit, Reason, ReasonKind, Verdict};

use super::document::Guard;
use super::present::Presented;
use super::query::{FormFields, params, same_param};
use super::readings::{Reading, readings};
use super::rule::{Action, any_or_all};
use super::rules::{Deciding, Question, Rules};
use super::subject::Route;
use super::{Auth, Connection, Narrowed, Placed, Policy, Slot, Subject, same_header};
use crate::crypto::Fingerprint;
use crate::net::{Destination, HostPattern, Origin, Scheme};
use crate::refusal::{Code, Refusal};
use crate::text::excerpt;

const OVERRIDE_HEADERS: [&str; 3] = ["x-http-method-override", "x-http-method", "x-method-override"];
const OVERRIDE_PARAM: &str = "_method";
const MOST_METHODS: usize = 8;

#[derive(Clone, Copy)]
pub struct Facts<'a> {
    pub agent: &'a str,
    /// The subjects that the lease is narrowed to.
    pub only: Option<&'a [String]>,
    pub narrowed: Option<&'a Narrowed>,
    /// `WEBSOCKET` for a WebSocket handshake.
    pub method: &'a str,
    pub origin: &'a Origin,
    pub path: &'a str,
    pub query: &'a str,
    pub headers: &'a HeaderMap,
    /// `None` while the body may be a form that nobody has read.
    pub form: Option<&'a FormFields>,
}

type Methods<'a> = SmallVec<[Cow<'a, str>; 1]>;
type Params<'a> = Vec<(Cow<'a, str>, Cow<'a, str>)>;

impl Policy {
    pub fn decide(&self, facts: Facts) -> Verdict {
        let mut decision =
            Decision { policy: self, facts, subject: None, reasons: Vec::new(), rule: None, form_needs: Vec::new() };
        match decision.run() {
            Err(refusal) => {
                let subject = decision.subject.map(|subject| subject.id.clone());
                Verdict::Deny(Denial {
                    refusal,
                    subject,
                    rule: decision.rule.filter(|placed| placed.rule.action == Action::Deny).cloned(),
                })
            }
            Ok(_) if !decision.form_needs.is_empty() => Verdict::NeedsForm(decision.form_needs),
            Ok(permit) if decision.reasons.is_empty() => Verdict::Allow(permit),
            Ok(permit) => Verdict::Ask(Pending { permit, reasons: decision.reasons }),
        }
    }

    /// Leave to relay a CONNECT without opening it.
    pub fn tunnel(&self, agent: &str, origin: &Origin) -> Option<Permit> {
        if !self.has_tunnels || !self.has_agent(agent) || self.connections_at(origin).next().is_some() {
            return None;
        }
        let rule = Some(self.egress.tunnel(origin)?.clone());
        let destination = Destination { origin: origin.clone(), allow_private: None };
        Some(Permit { destination, attach: Attach::Nothing, connection: None, rule })
    }
}

/// A decision under way.
struct Decision<'p, 'f> {
    policy: &'p Policy,
    facts: Facts<'f>,
    subject: Option<&'p Arc<Subject>>,
    reasons: Vec<Reason>,
    /// The strictest rule so far.
    rule: Option<&'p Arc<Placed>>,
    form_needs: Vec<String>,
}

impl<'p, 'f> Decision<'p, 'f> {
    fn run(&mut self) -> Result<Permit, Refusal> {
        let (policy, Facts { agent, origin, path, query, headers, .. }) = (self.policy, self.facts);
        if !policy.has_agent(agent) {
            return Err(self.denied(format_args!("the agent {agent} no longer exists")));
        }
        let params: Params = if query.is_empty() { Vec::new() } else { params(query.as_bytes()).collect() };
        let methods = self.methods(&params)?;
        let presented = self.presented(&params)?;
        let connection = self.connection(presented)?;
        // Another name for the credential that the connection attaches anyway is the connection.
        let is_own =
            |subject: &&Arc<Subject>| connection.is_some_and(|own| own.secret == subject.secret && self.may_use(own));
        // One that has no secret is only text.
        let foreign = presented.filter(|subject| !is_own(subject) && subject.secret.is_some());
        self.subject = foreign.or(connection.filter(|connection| self.may_use(connection)));
        let service = self.subject.and(connection).and_then(|subject| Some((subject, subject.connection.as_ref()?)));

        let slash_is_data = service.is_some_and(|(_, service)| service.slash_is_data)
            || policy.slash_is_data.iter().any(|host| host.covers(origin));
        let paths = readings(path, slash_is_data).map_err(Refusal::bad_request)?;
        let question = Question { origin, methods: &methods, paths: &paths, params: &params, headers };

        let straying = self.guard();
        if self.subject.is_none() || foreign.is_some_and(|subject| !subject.lists(origin)) {
            self.apply(&policy.egress, question).map_err(|refusal| self.near_miss().unwrap_or(refusal))?;
        } else {
            self.apply_denials(&policy.egress, question)?;
        }
        self.apply_guard(straying)?;

        let route = match service {
            Some((connection, service)) => {
                // Egress's word on slashes is not the connection's.
                let own_paths = (slash_is_data != service.slash_is_data).then(|| readings(path, false));
                let own_paths = own_paths.transpose().map_err(Refusal::bad_request)?;
                let question = Question { paths: own_paths.as_ref().unwrap_or(&paths), ..question };
                Some((
                    connection.clone(),
                    self.apply_connection(connection, service, foreign.is_some(), question)?.clone(),
                ))
            }
            None => None,
        };

        let attach = match (foreign, &route) {
            (Some(subject), _) => Attach::Swap(subject.clone()),
            (None, Some((_, route))) if !matches!(route.auth, Auth::Client) => Attach::Connection,
            (None, _) => Attach::Nothing,
        };
        if let Some(subject) = self.subject.filter(|_| !matches!(attach, Attach::Nothing)) {
            self.reasons.extend(policy.gates(subject));
        }
        let allow_private = service.and_then(|(_, service)| service.allow_private.clone());
        let destination = Destination { origin: origin.clone(), allow_private };
        Ok(Permit { destination, attach, connection: route, rule: self.rule.cloned() })
    }

    /// The method, and each one that a server might obey in its place.
    fn methods(&self, params: &Params) -> Result<Methods<'f>, Refusal> {
        let Facts { method, headers, form, .. } = self.facts;
        let lower = method.bytes().any(|byte| byte.is_ascii_lowercase());
        let mut methods: Methods = smallvec![if lower { method.to_ascii_uppercase().into() } else { method.into() }];

        for (name, value) in headers {
            if OVERRIDE_HEADERS.iter().any(|known| same_header(name.as_str(), known)) {
                add_overrides(&mut methods, value.to_str().unwrap_or_default())?;
            }
        }
        for (_, value) in params.iter().filter(|(name, _)| same_param(name, OVERRIDE_PARAM)) {
            add_overrides(&mut methods, value)?;
        }
        for (_, value) in form.into_iter().flatten().filter(|(name, _)| name == OVERRIDE_PARAM) {
            add_overrides(&mut methods, value)?;
        }
        if methods.iter().any(|method| method == "TRACE" || method == "TRACK") {
            return Err(self.denied("TRACE would echo the request's credential"));
        }
        Ok(methods)
    }

    fn presented(&self, params: &Params) -> Result<Option<&'p Arc<Subject>>, Refusal> {
        match self.policy.presented(self.facts.path, params, self.facts.headers) {
            Presented::Nothing => Ok(None),
            Presented::One(subject) if self.may_use(subject) => Ok(Some(subject)),
            Presented::One(subject) => Err(self.not_granted(&subject.id)),
            Presented::Unknown(id) => Err(self.not_granted(&id)),
            Presented::Two(a, b) => Err(self.denied(format_args!("it presents both {} and {}; send one", a.id, b.id))),
        }
    }

    /// The agent's connection for this host, even if the lease is narrowed to other subjects.
    fn connection(&self, presented: Option<&'p Arc<Subject>>) -> Result<Option<&'p Arc<Subject>>, Refusal> {
        let fit = |connection: &Subject| {
            let chosen = presented.map(|subject| (subject.id == connection.id, subject.secret == connection.secret));
            (chosen, self.may_use(connection))
        };
        let mut candidates = SmallVec::<[_; 2]>::new();
        self.policy.connections_at(self.facts.origin).for_each(|connection| candidates.push(connection));
        candidates.retain(|connection| connection.is_granted_to(self.facts.agent));
        let Some(best) = candidates.iter().copied().max_by_key(|connection| fit(connection)) else { return Ok(None) };
        match candidates.iter().find(|other| other.id != best.id && fit(other) == fit(best)) {
            Some(other) if presented.is_some() || self.may_use(best) => Err(self.denied(format_args!(
                "both {} and {} cover this host; send the placeholder of one",
                other.id, best.id
            ))),
            _ => Ok(Some(best)),
        }
    }

    fn may_use(&self, subject: &Subject) -> bool {
        subject.is_usable(self.facts.agent, self.facts.only)
    }

    /// The guard that applies, if the subject is aimed off its own list or off that of the secret behind it.
    fn guard(&self) -> Option<Guard> {
        let (subject, origin) = (self.subject?, self.facts.origin);
        let behind = self.policy.secret_behind(subject);
        let own = (!subject.lists(origin))
            .then(|| subject.guard.max(behind.and_then(|secret| secret.guard)).unwrap_or_default());
        let inherited = behind.filter(|secret| secret.hosts.is_some() && !secret.lists(origin));
        let strays = |hosts: &Vec<HostPattern>| !hosts.iter().any(|host| host.covers(origin));
        let narrowed = self
            .facts
            .narrowed
            .filter(|lists| subject.secret.iter().chain([&subject.id]).any(|id| lists.get(&**id).is_some_and(strays)));
        own.max(inherited.map(|secret| secret.guard.unwrap_or_default()))
            .max(narrowed.map(|_| subject.guard.unwrap_or_default().max(Guard::Ask)))
    }

    fn apply_guard(&mut self, guard: Option<Guard>) -> Result<(), Refusal> {
        let (Some(guard), Some(subject), origin) = (guard, self.subject, self.facts.origin) else { return Ok(()) };
        match guard {
            _ if origin.scheme == Scheme::Http => {
                Err(self.denied(format_args!("{} goes in clear text only to an http:// host on its list", subject.id)))
            }
            Guard::Deny => Err(self.denied(format_args!("this host is not on the list of {}", subject.id))),
            Guard::Ask => {
                let why = format!("{origin} is not on the list of {}, and will learn its value", subject.id);
                let covers = format!("sending {} to {origin}", subject.id);
                self.reasons.push(self.reason(ReasonKind::HostGuard, &[], why, covers));
                Ok(())
            }
            Guard::Off => Ok(()),
        }
    }

    /// The connection's rules, and the route that the request takes.
    fn apply_connection(
        &mut self,
        connection: &Subject,
        service: &'p Connection,
        swaps: bool,
        question: Question,
    ) -> Result<&'p Arc<Route>, Refusal> {
        let route = choose_route(service, question.origin, question.paths)?;
        let below = match &route.auth {
            Auth::Path(_) if swaps => {
                return Err(self.denied(format_args!("only {} can be used on this host", connection.id)));
            }
            Auth::Path(lead) => {
                Some(readings(lead.path_below(self.facts.path), service.slash_is_data).map_err(Refusal::bad_request)?)
            }
            _ => None,
        };
        let mut params = Cow::from(question.params);
        if swaps || !matches!(route.auth, Auth::Client) {
            self.refuse_keys(service, &params)?;
            for slot in &connection.slots {
                // It never reaches the origin as the client sent it.
                let Slot::Query(name) = slot else { continue };
                params.to_mut().retain(|(sent, _)| sent != name);
            }
        }
        self.apply(
            &service.rules,
            Question { paths: below.as_deref().unwrap_or(question.paths), params: &params, ..question },
        )?;
        Ok(route)
    }

    fn refuse_keys(&mut self, service: &Connection, params: &[(Cow<str>, Cow<str>)]) -> Result<(), Refusal> {
        for slot in &service.refuse_keys {
            let sent = match (slot, self.facts.form) {
                (Slot::Header(name), _) => {
                    self.facts.headers.keys().any(|sent| same_header(sent.as_str(), name.as_str()))
                }
                (Slot::Query(name), _) => params.iter().any(|(sent, _)| same_param(sent, name)),
                (Slot::Form(name), Some(fields)) => fields.iter().any(|(sent, _)| sent == name),
                (Slot::Form(name), None) => {
                    self.form_needs.push(name.clone());
                    false
                }
            };
            if sent {
                return Err(self.denied(format_args!("it brings a key of its own in {slot}; leave that out")));
            }
        }
        Ok(())
    }

    fn apply(&mut self, rules: &'p Rules, question: Question) -> Result<(), Refusal> {
        let deciding = self.judge(rules, question, |placed| placed.rule.action != Action::Allow)?;
        self.obey(&deciding, question.methods)
    }

    /// Egress's `deny` rules hold whatever credential a request carries; the rest of egress is for bare requests.
    fn apply_denials(&mut self, rules: &'p Rules, question: Question) -> Result<(), Refusal> {
        if rules.list().is_empty() {
            return Ok(());
        }
        let binds = |placed: &Placed| placed.rule.action == Action::Deny && !placed.is_default;
        let mut deciding = self.judge(rules, question, binds)?;
        deciding.retain(|placed| binds(placed));
        self.obey(&deciding, question.methods)
    }

    /// Also notes whether a `_method` in an unread form could bring in another rule that `binds`.
    fn judge(
        &mut self,
        rules: &'p Rules,
        question: Question,
        binds: impl Fn(&Placed) -> bool,
    ) -> Result<Deciding<'p>, Refusal> {
        let deciding = rules.judge(question).map_err(Refusal::bad_request)?;
        if self.facts.form.is_none() {
            let methods: Vec<_> = rules.methods.iter().map(Cow::from).collect();
            let otherwise = rules.judge(Question { methods: &methods, ..question }).map_err(Refusal::bad_request)?;
            if otherwise.iter().any(|other| binds(other) && !deciding.iter().any(|known| Arc::ptr_eq(known, other))) {
                self.form_needs.push(OVERRIDE_PARAM.into());
            }
        }
        Ok(deciding)
    }

    fn obey(&mut self, deciding: &Deciding<'p>, methods: &[Cow<str>]) -> Result<(), Refusal> {
        if let Some(strictest) = deciding.first()
            && self.rule.is_none_or(|known| known.rule.action <= strictest.rule.action)
        {
            self.rule = Some(strictest);
        }
        for placed in deciding {
            let Placed { rule, is_default, .. } = placed.as_ref();
            let why = |otherwise: &str| match &rule.why {
                Some(why) => why.trim_end_matches('.').to_owned(),
                None if *is_default => "no rule covers it".into(),
                None => otherwise.into(),
            };
            match rule.action {
                Action::Allow => {}
                Action::Deny => return Err(self.denied(why("a rule denies it"))),
                Action::Ask => {
                    let content = serde_json::to_vec(rule).unwrap_or_default();
                    let path = if *is_default { self.facts.path } else { "" };
                    let (methods, mut why) = (methods.join(" or "), why("a rule says to ask"));
                    if methods != self.facts.method {
                        why += &format!(" (the origin may take it as {methods})");
                    }
                    let covers = match is_default {
                        true => {
                            format!("{methods} {}{}, with any query and body", self.facts.origin, excerpt(path, 300))
                        }
                        false => format!("every {methods} to {} under the rule {}", self.facts.origin, placed.label()),
                    };
                    let reason =
                        self.reason(ReasonKind::Rule, &[&content, methods.as_bytes(), path.as_bytes()], why, covers);
                    self.reasons
                        .push(Reason { approvers: rule.approvers.as_deref().unwrap_or_default().to_vec(), ..reason });
                }
            }
        }
        Ok(())
    }

    fn reason(&self, kind: ReasonKind, fields: &[&[u8]], why: String, covers: String) -> Reason {
        let mut key = Fingerprint::default();
        key.field(self.subject.map_or("", |subject| &subject.id)).field(self.facts.origin.to_string());
        fields.iter().fold(&mut key, Fingerprint::field);
        Reason { kind, key: key.finish(), why, approvers: Vec::new(), longer_yes_covers: Some(covers) }
    }

    fn denied(&self, why: impl std::fmt::Display) -> Refusal {
        let Facts { method, origin, path, .. } = self.facts;
        let scheme = if origin.scheme == Scheme::Http { "http://" } else { "" };
        let request = excerpt(&format!("{method} {scheme}{}{path}", origin.authority()), 300);
        Refusal::new(Code::Denied, format!("{request} is refused by policy: {why}. Do not retry."))
    }

    /// A better refusal than "no rule covers it", where a connection nearly applied.
    fn near_miss(&self) -> Option<Refusal> {
        let Facts { agent, origin, .. } = self.facts;
        self.rule.filter(|rule| rule.is_default && self.subject.is_none())?;
        let mut nearby = self.policy.connections_by_host.get(origin.host()).flatten();
        let connection = nearby.find(|connection| connection.is_granted_to(agent))?;
        if connection.lists(origin) {
            return Some(self.not_granted(&connection.id));
        }
        let host = connection.hosts.iter().flatten().find(|host| host.names(origin.host()))?;
        let (scheme, port) = host.service();
        Some(self.denied(format_args!("{} covers this host only over {} on port {port}", connection.id, scheme.name())))
    }

    fn not_granted(&self, id: &str) -> Refusal {
        let message = format!(
            "{} is not granted to this agent and lease. Do not retry; an owner can grant it.",
            excerpt(id, 128)
        );
        Refusal::new(Code::NotGranted, message)
    }
}

fn add_overrides(methods: &mut Methods, list: &str) -> Result<(), Refusal> {
    for name in list.split(',').map(str::trim) {
        let is_word = !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphabetic() || byte == b'-');
        if !is_word || methods.len() == MOST_METHODS {
            return Err(Refusal::bad_request("its method override cannot be read"));
        }
        methods.push(name.to_ascii_uppercase().into());
    }
    Ok(())
}

/// The first route that covers the request. The readings of its path, in either letter case, must agree on it.
fn choose_route<'a>(service: &'a Connection, origin: &Origin, paths: &[Reading]) -> Result<&'a Arc<Route>, Refusal> {
    if service.routes.is_empty() {
        return Ok(&service.main_route);
    }
    let mut chosen = paths.iter().flat_map(|path| [(path, false), (path, true)]).map(|(path, ignore_case)| {
        let covers = |route: &&Arc<Route>| {
            any_or_all(&route.hosts, |host| host.covers(origin))
                && any_or_all(&route.paths, |pattern| pattern.matches(path, ignore_case))
        };
        service.routes.iter().find(covers).unwrap_or(&service.main_route)
    });
    let first = chosen.next().filter(|first| chosen.all(|other| Arc::ptr_eq(first, other)));
    first.ok_or_else(|| Refusal::bad_request("its path can be read as more than one of the connection's routes"))
}
