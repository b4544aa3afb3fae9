//! Writing a credential into its slot, and taking the client's own out.

use std::sync::Arc;

use base64::prelude::*;
use bytes::Bytes;
use http::header::{AUTHORIZATION, COOKIE};
use http::uri::PathAndQuery;
use http::{HeaderMap, HeaderName, HeaderValue};
use percent_encoding::{AsciiSet, utf8_percent_encode};
use smallvec::SmallVec;

use super::held::Held;
use super::{Fault, Secret, sigv4};
use crate::clock;
use crate::inspect::params;
use crate::net::{Destination, Scheme};
use crate::policy::{Auth, KEY_HEADERS, Permit, Slot, Subject, Template, basic_login, same_header, same_param};
use crate::refusal::Refusal;
use crate::scrub::{SHORTEST_SCRUBBED, Scrubber, URL_ESCAPED};

/// Services that take a key in the path expect these as they are.
const PATH_ESCAPED: &AsciiSet = &URL_ESCAPED.remove(b':').remove(b'/').remove(b'@').remove(b'=');

/// The scrubber's cost grows with both of these.
const LONGEST_VALUE: usize = 16 << 10;
const LONGEST_WRAPPING: usize = 1024;

const UNFIT: &str = "holds a line break or another character that cannot be sent in its place";

pub type Headers = SmallVec<[(HeaderName, HeaderValue); 1]>;

/// What a permit changes in one request.
pub struct Credential<'a> {
    /// The subjects whose slots the client may not fill.
    owners: [Option<&'a Subject>; 2],
    keeps_cookies: bool,
    headers: Headers,
    pub target: PathAndQuery,
    pub scrubber: Option<Arc<Scrubber>>,
    /// In place of the permit's.
    pub destination: Option<Destination>,
    held: Held<'a>,
}

impl<'a> Credential<'a> {
    /// `signing` is for a route that takes SigV4.
    pub fn prepare(
        permit: &'a Permit,
        held: Held<'a>,
        (target, sent): (&PathAndQuery, &HeaderMap),
        signing: Option<sigv4::Request>,
    ) -> Result<Self, Refusal> {
        let (subject, secret) = (held.subject, held.secret.clone());
        let service = permit.connection().and_then(|subject| subject.connection.as_ref());
        let mut credential = Self {
            owners: [Some(subject), permit.connection().filter(|connection| connection.id != subject.id)],
            keeps_cookies: service.is_some_and(|service| service.cookies),
            headers: SmallVec::new(),
            target: target.clone(),
            scrubber: None,
            destination: None,
            held,
        };
        let (route, unusable) = (permit.attached_route(), |fault: Fault| fault.refusal(subject));
        if route.is_some_and(|route| route.presents_certificate) {
            let to = permit.destination().clone();
            if to.origin.scheme == Scheme::Http {
                return Err(Refusal::bad_request("a client certificate needs https://"));
            }
            credential.destination =
                Some(Destination { certificate: Some(secret.certificate().map_err(unusable)?), ..to });
        }
        let mut edit = Edit::of(&secret);
        match route.map(|route| &route.auth) {
            Some(auth) => edit.attach(auth, target.path()),
            None => edit.swap(subject, target, sent),
        }
        credential.apply(edit)?;
        if let Some(request) = signing {
            let signer = secret.aws_signer().map_err(unusable)?;
            let passed_on = sent.iter().filter(|(name, _)| !credential.displaces(name));
            let headers =
                signer.sign(&request, passed_on, clock::now()).ok_or_else(|| unusable(Fault::of_value(UNFIT)))?;
            (credential.headers, credential.scrubber) = (headers, Some(signer.scrubber.clone()));
        }
        Ok(credential)
    }

    fn apply(&mut self, edit: Edit) -> Result<(), Refusal> {
        let (subject, secret) = (self.held.subject, edit.secret);
        let unavailable = |why: &str| Fault::of_value(why).refusal(subject);
        if edit.lacks_value {
            let why = if secret.value.is_bundle() {
                "is a bundle, and lacks the variable that was named"
            } else {
                "is no bundle"
            };
            return Err(unavailable(why));
        }
        let length: usize = edit.values.iter().map(|value| value.len()).sum();
        if length > LONGEST_VALUE {
            return Err(unavailable("is over 16 KiB, which no request head should carry"));
        }
        if edit.carriers.iter().any(|carrier| carrier.len() > 3 * length + LONGEST_WRAPPING) {
            return Err(Refusal::bad_request("the text around its placeholder is too long"));
        }
        self.target = edit.target(&self.target, self.owners).ok_or_else(|| unavailable(UNFIT))?;
        let headers = edit.headers.into_iter().map(|(name, text)| Some((name, sensitive(text)?)));
        self.headers = headers.collect::<Option<_>>().ok_or_else(|| unavailable(UNFIT))?;
        self.scrubber = (!edit.values.is_empty()).then(|| secret.scrubber(&edit.values, edit.carriers));
        Ok(())
    }

    pub fn version(&self) -> i64 {
        self.held.secret.version
    }

    /// The origin has answered 401.
    pub fn rejected(&self) {
        self.held.token.iter().for_each(|kept| kept.reject(&self.held.secret));
    }

    pub fn headers(&self) -> &[(HeaderName, HeaderValue)] {
        &self.headers
    }

    /// Whether a header of the client's could carry a credential of its own.
    pub fn displaces(&self, name: &HeaderName) -> bool {
        let is = |known: &str| same_header(name.as_str(), known);
        KEY_HEADERS.into_iter().any(is)
            || (name == COOKIE && !self.keeps_cookies)
            || slots(self.owners).any(|slot| matches!(slot, Slot::Header(known) if is(known.as_str())))
    }
}

pub(super) fn sensitive(text: String) -> Option<HeaderValue> {
    let mut value = HeaderValue::from_maybe_shared(Bytes::from(text)).ok()?;
    value.set_sensitive(true);
    Some(value)
}

fn slots(owners: [Option<&Subject>; 2]) -> impl Iterator<Item = &Slot> {
    owners.into_iter().flatten().flat_map(|subject| &subject.slots)
}

struct Edit<'s> {
    secret: &'s Secret,
    /// The value, or the bundle's variables, that have gone in.
    values: SmallVec<[&'s str; 2]>,
    lacks_value: bool,
    headers: SmallVec<[(HeaderName, String); 1]>,
    /// As `name=value`, encoded.
    params: Vec<String>,
    path: Option<String>,
    /// Forms of what was sent in which the scrubber would not find the value by itself.
    carriers: Vec<String>,
}

impl<'s> Edit<'s> {
    fn of(secret: &'s Secret) -> Self {
        let (values, headers) = Default::default();
        Self { secret, values, lacks_value: false, headers, params: Vec::new(), path: None, carriers: Vec::new() }
    }

    fn take(&mut self, variable: Option<&str>) -> &'s str {
        let value = self.secret.for_sending(variable);
        self.lacks_value |= value.is_none();
        self.values.extend(value.filter(|value| !self.values.contains(value)));
        value.unwrap_or_default()
    }

    fn fill(&mut self, template: &Template) -> String {
        template.fill(|variable| self.take(variable))
    }

    fn attach(&mut self, auth: &Auth, path: &str) {
        match auth {
            Auth::Client | Auth::SigV4(_) | Auth::Mtls => {}
            Auth::Minted(_) => {
                let text = ["Bearer ", self.take(None)].concat();
                self.header(&AUTHORIZATION, text);
            }
            Auth::Headers(headers) => {
                for (name, template) in headers {
                    let text = self.fill(template);
                    self.header(name, text);
                }
            }
            Auth::Basic { username, password } => {
                let login = format!("{}:{}", self.fill(username), self.fill(password));
                self.basic(&login);
            }
            Auth::Query(params) => {
                for (name, template) in params {
                    let text = self.fill(template);
                    self.param(name, &text);
                }
            }
            Auth::Path(template) => {
                let lead = template.fill(|variable| utf8_percent_encode(self.take(variable), PATH_ESCAPED).to_string());
                self.path = Some(format!("{lead}{}", template.path_below(path)));
                let is_found = self.values.iter().all(|value| lead.contains(value)) && !self.holds_short(&lead);
                self.carriers.extend((!is_found).then_some(lead));
            }
        }
    }

    fn swap(&mut self, subject: &Subject, target: &PathAndQuery, sent: &HeaderMap) {
        let is_slot = |name: &HeaderName| {
            KEY_HEADERS.contains(&name.as_str()) || subject.slots.contains(&Slot::Header(name.clone()))
        };
        for name in sent.keys().filter(|name| is_slot(name)) {
            let (values, mut swap) =
                (|| sent.get_all(name).iter(), |text: &str| subject.swap(text, |variable| self.take(variable)));
            if name == AUTHORIZATION
                && let Some(login) = values().find_map(|value| swap(&basic_login(value)?))
            {
                self.basic(&login);
            } else if let Some(text) = values().find_map(|value| swap(value.to_str().ok()?)) {
                self.header(name, text);
            }
        }
        for slot in &subject.slots {
            let Slot::Query(name) = slot else { continue };
            let mut values = params(target.query().unwrap_or_default().as_bytes()).filter(|(sent, _)| sent == name);
            if let Some(text) = values.find_map(|(_, value)| subject.swap(&value, |variable| self.take(variable))) {
                self.param(name, &text);
            }
        }
    }

    /// Whether it holds a value that is too short to be looked for on its own.
    fn holds_short(&self, text: &str) -> bool {
        self.values.iter().any(|value| value.len() < SHORTEST_SCRUBBED && text.contains(value))
    }

    fn header(&mut self, name: &HeaderName, text: String) {
        if self.holds_short(&text) {
            self.carriers.push(if self.values.contains(&&*text) { format!("{name}: {text}") } else { text.clone() });
        }
        self.headers.push((name.clone(), text));
    }

    fn basic(&mut self, login: &str) {
        let (encoded, is_short) = (BASE64_STANDARD.encode(login), self.holds_short(login));
        self.headers.push((AUTHORIZATION, format!("Basic {encoded}")));
        // The scrubber searches by a carrier's end, which an agent's own text must not be able to shift. The value's
        // base64 is found without it.
        let ends_in_value = self.values.iter().any(|value| login.strip_suffix(':').unwrap_or(login).ends_with(value));
        self.carriers.extend((is_short || ends_in_value).then_some(encoded));
        self.carriers.extend(is_short.then(|| login.into()));
    }

    fn param(&mut self, name: &str, text: &str) {
        let pair = format!("{}={}", utf8_percent_encode(name, URL_ESCAPED), utf8_percent_encode(text, URL_ESCAPED));
        self.carriers.extend(self.holds_short(text).then(|| pair.clone()));
        for value in self.values.iter().filter(|value| value.len() >= SHORTEST_SCRUBBED) {
            self.carriers
                .extend(Some(utf8_percent_encode(value, URL_ESCAPED).to_string()).filter(|encoded| encoded != value));
        }
        self.params.push(pair);
    }

    /// The client's target, byte for byte, but for the credential's own parts.
    fn target(&self, sent: &PathAndQuery, owners: [Option<&Subject>; 2]) -> Option<PathAndQuery> {
        let is_slot =
            |name: &str| slots(owners).any(|slot| matches!(slot, Slot::Query(known) if same_param(name, known)));
        if self.path.is_none() && !slots(owners).any(|slot| matches!(slot, Slot::Query(_))) {
            return Some(sent.clone());
        }
        let mut ours = self.params.iter().map(String::as_str);
        let pairs = sent.query().into_iter().flat_map(|query| query.split('&'));
        let mut pairs: Vec<_> = pairs
            .filter_map(
                |pair| if params(pair.as_bytes()).any(|(name, _)| is_slot(&name)) { ours.next() } else { Some(pair) },
            )
            .collect();
        pairs.extend(ours);
        let mark = if pairs.is_empty() { "" } else { "?" };
        format!("{}{mark}{}", self.path.as_deref().unwrap_or(sent.path()), pairs.join("&")).try_into().ok()
    }
}
