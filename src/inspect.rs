//! What a request's body says. Nothing is read, or parsed, until a rule asks.

mod describe;
pub mod git;
pub mod graphql;
pub mod json;
pub mod mcp;
mod read;

use std::borrow::Cow;
use std::sync::OnceLock;

use bytes::Bytes;
use http::HeaderMap;
use http::header::CONTENT_TYPE;
use serde_json::{Map, Value};

pub use read::{MULTIPART, Reader, URL_ENCODED, declares, may_be_form};

use self::git::Push;

const MOST_FORM_FIELDS: usize = 10_000;

/// How much of a body must be read.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Need {
    /// A push's commands, which come before its pack.
    Commands,
    Whole,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Stop {
    Needs(Need),
    /// Goes on from "the body".
    Unreadable(Cow<'static, str>),
}

impl<T: Into<Cow<'static, str>>> From<T> for Stop {
    fn from(why: T) -> Self {
        Self::Unreadable(why.into())
    }
}

pub type Params<'a> = [(Cow<'a, str>, Cow<'a, str>)];

/// Names and values, decoded. Where `;` could separate them too, both readings are given.
pub fn params(query: &[u8]) -> impl Iterator<Item = (Cow<'_, str>, Cow<'_, str>)> {
    query.split(|byte| *byte == b'&').flat_map(|pair| {
        let could_split = pair.split(|byte| *byte == b';').skip(1).any(|piece| piece.contains(&b'='));
        let pieces = pair.split(|byte| *byte == b';').filter(move |piece| could_split && piece.contains(&b'='));
        [pair].into_iter().chain(pieces).flat_map(form_urlencoded::parse)
    })
}

/// As much of a body as has been read, and what has been made of it.
#[derive(Default)]
pub struct Inspection {
    /// With its `Content-Encoding` undone.
    whole: Option<Bytes>,
    push: OnceLock<Result<Push, Stop>>,
    document: OnceLock<Result<Document, Stop>>,
    graphql: OnceLock<Result<Vec<graphql::Field>, Stop>>,
    stands_for: Option<StandIn>,
}

#[derive(PartialEq)]
enum StandIn {
    /// A request of which only the method, host and path were recorded.
    Recorded,
    /// A call of some tool, with whichever arguments would get it through.
    AnyCall,
}

/// A body can be both: `curl --data` labels JSON as a form.
#[derive(Default)]
pub struct Document {
    pub json: Option<Value>,
    /// URL-encoded.
    pub form: Bytes,
    pub is_labelled_json: bool,
}

impl Inspection {
    /// Whether parsing it takes as long as many small requests.
    pub fn is_large(&self) -> bool {
        self.whole.as_ref().is_some_and(|whole| whole.len() > 16 << 10)
    }

    pub fn of(whole: impl Into<Bytes>) -> Self {
        Self { whole: Some(whole.into()), ..Self::default() }
    }

    pub fn of_push(push: Push) -> Self {
        Self { push: Ok(push).into(), ..Self::default() }
    }

    pub fn of_record() -> Self {
        Self { stands_for: Some(StandIn::Recorded), ..Self::default() }
    }

    pub fn of_any_call(tool: &str) -> Self {
        let call = serde_json::json!({ "jsonrpc": "2.0", "id": 0, "method": mcp::CALL, "params": { "name": tool } });
        let document = Ok(Document { json: Some(call), form: Bytes::new(), is_labelled_json: true }).into();
        Self { whole: Some(Bytes::new()), document, stands_for: Some(StandIn::AnyCall), ..Self::default() }
    }

    pub fn is_of_record(&self) -> bool {
        self.stands_for == Some(StandIn::Recorded)
    }

    pub fn is_of_any_call(&self) -> bool {
        self.stands_for == Some(StandIn::AnyCall)
    }

    pub fn length(&self) -> usize {
        self.whole.as_ref().map_or(0, Bytes::len)
    }

    pub fn push(&self) -> Result<&Push, Stop> {
        if self.push.get().is_none() && self.whole.is_none() {
            return Err(Stop::Needs(Need::Commands));
        }
        let parse = || Push::parse(self.whole.as_deref().unwrap_or_default()).map_err(|fault| fault.why().into());
        self.push.get_or_init(parse).as_ref().map_err(Stop::clone)
    }

    pub fn document(&self, headers: &HeaderMap) -> Result<&Document, Stop> {
        let whole = self.whole.as_ref().ok_or(Stop::Needs(Need::Whole))?;
        self.document.get_or_init(|| Document::read(whole, headers)).as_ref().map_err(Stop::clone)
    }

    pub fn graphql(&self, params: &Params, headers: &HeaderMap) -> Result<&[graphql::Field], Stop> {
        let whole = self.whole.as_ref().ok_or(Stop::Needs(Need::Whole))?;
        let read = || {
            let mut url: Vec<_> = params.iter().map(|(name, value)| (&**name, &**value)).collect();
            // A server may read only the URL or only the body, and so miss the variables or the name.
            let is_split = |key| !whole.is_empty() && params.iter().any(|(name, _)| name == key || name == "query");
            url.extend(graphql::AS_IF_ABSENT.into_iter().filter(|(key, _)| is_split(*key)));
            if media_type(headers)?.eq_ignore_ascii_case("application/graphql") {
                url.push(("query", str::from_utf8(whole).map_err(|_| "is not UTF-8")?));
                return Ok(graphql::root_fields(&[], &url)?);
            }
            let Document { json, form, .. } = self.document(headers)?;
            let form: Vec<_> = self::params(form).collect();
            url.extend(form.iter().map(|(name, value)| (&**name, &**value)));
            let requests: Vec<_> = match json {
                Some(Value::Array(batch)) => batch.iter().collect(),
                one => one.iter().collect(),
            };
            Ok(graphql::root_fields(&requests, &url)?)
        };
        self.graphql.get_or_init(read).as_deref().map_err(Stop::clone)
    }

    /// Whether it is an LFS batch call that only downloads.
    pub fn is_lfs_download(&self, headers: &HeaderMap) -> Result<bool, Stop> {
        let is_known = |batch: &&Map<String, Value>| {
            batch.keys().all(|key| ["operation", "objects", "transfers", "ref", "hash_algo"].contains(&&**key))
        };
        let batch = self.document(headers)?.json.as_ref().and_then(Value::as_object).filter(is_known);
        match batch.and_then(|batch| batch.get("operation")?.as_str()) {
            Some(operation @ ("download" | "upload")) => Ok(operation == "download"),
            _ => Err("is no LFS batch".into()),
        }
    }
}

/// Without its parameters. Empty if there is none.
fn media_type(headers: &HeaderMap) -> Result<&str, Stop> {
    let mut declared = headers.get_all(CONTENT_TYPE).iter().map(|value| value.to_str().unwrap_or("?"));
    let (kind, None) = (declared.next().unwrap_or_default(), declared.next()) else {
        return Err("has two types".into());
    };
    let mut parts = kind.split(';').map(str::trim);
    let is_other_charset = |part: &str| {
        let (name, value) = part.split_once('=').unwrap_or_default();
        name.trim().eq_ignore_ascii_case("charset")
            && !["utf-8", "utf8", "us-ascii"]
                .iter()
                .any(|known| value.trim_matches([' ', '"']).eq_ignore_ascii_case(known))
    };
    match (parts.next().unwrap_or_default(), parts.any(is_other_charset)) {
        (kind, false) if !kind.contains(',') => Ok(kind),
        _ => Err("has two types, or a charset other than UTF-8".into()),
    }
}

impl Document {
    fn read(body: &Bytes, headers: &HeaderMap) -> Result<Self, Stop> {
        if body.is_empty() {
            return Ok(Self::default());
        }
        let kind = media_type(headers)?;
        let is_form = kind.is_empty() || kind.eq_ignore_ascii_case(URL_ENCODED);
        // Many servers read JSON whatever the type says, some after a byte-order mark.
        let looks_like_json = matches!(body.trim_ascii_start().first(), Some(b'{' | b'[' | 0 | 0xef | 0xfe | 0xff));
        if kind.get(..10).is_some_and(|start| start.eq_ignore_ascii_case("multipart/")) {
            return Err("is multipart, which rules cannot read".into());
        }
        let json = (looks_like_json || !is_form).then(|| json::parse(body)).transpose();
        let json = json.map_err(|error| format!("is not valid JSON ({})", error.inner()))?;
        let is_labelled_json = kind.rsplit(['/', '+']).next().is_some_and(|last| last.eq_ignore_ascii_case("json"))
            || kind.starts_with("application/x-amz-json");
        let form = if is_form { body.clone() } else { Bytes::new() };
        if params(&form).nth(MOST_FORM_FIELDS).is_some() {
            return Err("has more than 10,000 fields".into());
        }
        Ok(Self { json, form, is_labelled_json })
    }
}
