//! The decision: compiled policy and a request's facts in, a verdict out, and no side effect.

mod choose;
mod methods;
mod obey;
mod resources;
mod verdict;

use std::borrow::Cow;
use std::mem::take;
use std::sync::Arc;

use http::HeaderMap;

pub use verdict::{Attach, Denial, Pending, Permit, Reason, ReasonKind, Step, Verdict};

use super::query::{FormFields, same_param};
use super::readings::{Reading, readings};
use super::rule::{Action, any_or_all};
use super::rules::{Question, Tool};
use super::subject::Route;
use super::{Auth, Connection, Narrowed, Placed, Reach, Scope, Slot, Subject, same_header};
use crate::config::Size;
use crate::inspect::{Inspection, Need, params};
use crate::net::{Destination, Origin, Scheme};
use crate::refusal::{Code, Refusal};
use crate::text::excerpt;

#[derive(Clone, Copy)]
pub struct Facts<'a> {
    /// The lists of hosts that the agent has narrowed for itself.
    pub narrowed: Option<&'a Narrowed>,
    /// `WEBSOCKET` for a WebSocket handshake.
    pub method: &'a str,
    pub origin: &'a Origin,
    pub path: &'a str,
    pub query: &'a str,
    pub headers: &'a HeaderMap,
    /// `None` while the body may be a form that nobody has read.
    pub form: Option<&'a FormFields>,
    pub body: &'a Inspection,
}

impl Facts<'_> {
    pub fn denied(self, why: impl std::fmt::Display) -> Refusal {
        let Facts { method, origin, path, .. } = self;
        let scheme = if origin.scheme == Scheme::Http { "http://" } else { "" };
        let request = excerpt(&format!("{method} {scheme}{}{path}", origin.authority()), 300);
        Refusal::new(Code::Denied, format!("{request} is refused by policy: {why}. Do not retry."))
    }
}

type Params<'a> = Vec<(Cow<'a, str>, Cow<'a, str>)>;

impl Reach<'_> {
    pub fn decide(&self, facts: Facts) -> Verdict {
        Decision::new(self, facts, None).verdict()
    }

    pub fn explain(&self, facts: Facts) -> (Verdict, Vec<Step>) {
        let mut decision = Decision::new(self, facts, Some(Vec::new()));
        (decision.verdict(), decision.steps.unwrap_or_default())
    }

    /// Leave to relay a CONNECT without opening it.
    pub fn tunnel(&self, origin: &Origin) -> Option<Permit> {
        let is_set = |connection: &Subject| connection.lists(origin) && self.setting(connection.connector()).is_some();
        if !self.policy.has_tunnels || self.connections_near(origin).any(|(_, connection)| is_set(connection)) {
            return None;
        }
        let rule = Some(self.policy.egress.tunnel(origin, |scope| self.is_within(scope))?.clone());
        let destination = Destination::new(origin.clone(), None);
        Some(Permit {
            destination,
            attach: Attach::Nothing,
            connection: None,
            rule,
            limited: Vec::new(),
            lists_tools: false,
        })
    }
}

/// A decision under way.
struct Decision<'p, 'f> {
    reach: &'f Reach<'p>,
    facts: Facts<'f>,
    subject: Option<&'p Arc<Subject>>,
    reasons: Vec<Reason>,
    /// The strictest rule so far.
    rule: Option<&'p Arc<Placed>>,
    switched_off: Option<&'p Arc<Placed>>,
    form_needs: Vec<String>,
    body_limit: Option<Size>,
    limited: Vec<(Arc<Placed>, usize)>,
    lists_tools: bool,
    /// Kept only for an explanation.
    steps: Option<Vec<Step>>,
}

/// What ends a decision early.
enum Halt {
    Refused(Refusal),
    Needs(Need),
}

impl From<Refusal> for Halt {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

impl<'p, 'f> Decision<'p, 'f> {
    fn new(reach: &'f Reach<'p>, facts: Facts<'f>, steps: Option<Vec<Step>>) -> Self {
        let (subject, reasons, rule, switched_off, form_needs, body_limit, limited, lists_tools) = Default::default();
        Self { reach, facts, subject, reasons, rule, switched_off, form_needs, body_limit, limited, lists_tools, steps }
    }

    fn verdict(&mut self) -> Verdict {
        match self.run() {
            Err(Halt::Needs(need)) => Verdict::NeedsBody(need, self.body_limit),
            Err(Halt::Refused(refusal)) => {
                let rule = self.switched_off.or(self.rule.filter(|placed| placed.rule.action == Action::Deny)).cloned();
                Verdict::Deny(Denial { refusal, subject: self.subject.map(|subject| subject.id.clone()), rule })
            }
            Ok(_) if !self.form_needs.is_empty() => Verdict::NeedsForm(take(&mut self.form_needs)),
            Ok(permit) if self.reasons.is_empty() => Verdict::Allow(permit),
            Ok(permit) => Verdict::Ask(Pending { permit, reasons: take(&mut self.reasons) }),
        }
    }

    fn note(&mut self, step: &str, what: impl FnOnce() -> (String, Option<String>)) {
        if let Some(steps) = &mut self.steps {
            let (says, source) = what();
            steps.push(Step { step: step.into(), says, source });
        }
    }

    fn run(&mut self) -> Result<Permit, Halt> {
        let (reach, policy, Facts { origin, path, query, headers, .. }) = (self.reach, self.reach.policy, self.facts);
        let params: Params = if query.is_empty() { Vec::new() } else { params(query.as_bytes()).collect() };
        let methods = self.methods(&params)?;
        let presented = self.presented(&params)?;
        let connection = self.connection(presented)?;
        // Another name for the credential that the connection attaches anyway is the connection.
        let is_own =
            |subject: &&Arc<Subject>| connection.is_some_and(|own| own.secret == subject.secret && reach.may_use(own));
        // One that has no secret is only text.
        let foreign = presented.filter(|subject| !is_own(subject) && subject.secret.is_some());
        self.subject = foreign.or(connection.filter(|connection| reach.may_use(connection)));
        let service = self.subject.and(connection).and_then(|subject| Some((subject, subject.connection.as_ref()?)));

        self.body_limit = service.and_then(|(_, service)| service.body_limit);
        self.note_subject(foreign.is_some());

        let is_within = &|scope: &Scope| reach.is_within(scope);
        let keeps_slashes = |placed: &Arc<Placed>| {
            any_or_all(&placed.rule.hosts, |host| host.covers(origin)) && any_or_all(&placed.rule.scopes, is_within)
        };
        let slash_is_data = service.is_some_and(|(_, service)| service.slash_is_data)
            || policy.keeping_slashes.iter().any(keeps_slashes);
        let paths = readings(path, slash_is_data).map_err(Refusal::bad_request)?;
        let question = Question {
            is_within,
            tool: None,
            origin,
            methods: &methods,
            paths: &paths,
            params: &params,
            query: self.facts.query,
            headers,
            body: self.facts.body,
        };

        if let Some(subject) = foreign.filter(|subject| subject.stays_here()) {
            let why =
                format_args!("{} only makes tokens or signatures, and never takes a placeholder's place", subject.id);
            return Err(self.denied(why).into());
        }
        let straying = self.guard();
        if self.subject.is_none() || foreign.is_some_and(|subject| !subject.lists(origin)) {
            self.apply_egress(question).map_err(|halt| self.near_miss().map_or(halt, Halt::Refused))?;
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
            for gate in policy.gates(subject) {
                self.note("gate", || (gate.why.clone(), policy.place_of(subject)));
                self.reasons.push(gate);
            }
        }
        let allow_private = service.and_then(|(_, service)| service.allow_private.clone());
        let destination = Destination::new(origin.clone(), allow_private);
        Ok(Permit {
            destination,
            attach,
            connection: route,
            rule: self.rule.cloned(),
            limited: take(&mut self.limited),
            lists_tools: self.lists_tools,
        })
    }

    /// The connection's rules, and the route that the request takes.
    fn apply_connection(
        &mut self,
        connection: &Subject,
        service: &'p Connection,
        swaps: bool,
        question: Question,
    ) -> Result<&'p Arc<Route>, Halt> {
        let route = choose_route(service, question.origin, question.paths)?;
        let below = match &route.auth {
            Auth::Path(_) if swaps => {
                return Err(self.denied(format_args!("only {} can be used on this host", connection.id)).into());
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
        let question = Question { paths: below.as_deref().unwrap_or(question.paths), params: &params, ..question };
        self.apply_resources(service, question)?;
        let reach = self.reach;
        let tool =
            |name: &str| match reach.tool_setting(&service.connector, name).map(|set| (set.is_on, set.is_by_name))? {
                (true, is_by_name) => is_by_name.then_some(Tool::On),
                (false, is_by_name) => Some(if is_by_name { Tool::Off } else { Tool::OffWithTheRest }),
            };
        let tool = reach.switches_tools_of(&service.connector).then_some(&tool as _);
        self.apply("rules", &service.rules, Question { tool, ..question })?;
        if let Some(narrower) = self.reach.overlay.and_then(|overlay| overlay.narrower.get(&service.connector)) {
            self.apply("the lease's vars", narrower, question)?;
        }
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

    fn denied(&self, why: impl std::fmt::Display) -> Refusal {
        self.facts.denied(why)
    }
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
