//! Turning the origin's response into the client's.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, TRAILER, TRANSFER_ENCODING};
use http::response::Parts;
use http::{HeaderMap, HeaderValue, Response, StatusCode, Version};
use http_body::Body;
use hyper::ext::ReasonPhrase;
use memchr::memmem;
use serde_json::Value;
use serde_json_path::JsonPath;
use tokio::time::timeout;

use super::exchange::Exchange;
use super::listing::Listing;
use super::reply::{Broken, Relay, Reply};
use super::upload::{Attempt, ends_upload};
use super::{headers, websocket};
use crate::aside::aside;
use crate::net::{Download, Pooled};
use crate::policy::Permit;
use crate::refusal::{Code, Refusal};
use crate::scrub::{Coding, Cut, Decoder, Scrubber, Sieve};

/// How long a compressed response's head waits for its body, which can be masked only while nothing has gone out.
const GATHER: Duration = Duration::from_millis(180);
const IN_PLACE_WORK: usize = 64 << 20;
const READ_WHOLE: Duration = Duration::from_secs(30);

pub async fn relay(
    exchange: &Arc<Exchange>,
    permit: &Permit,
    scrubber: Option<Arc<Scrubber>>,
    mut response: Response<Download>,
    connection: Pooled<Attempt>,
) -> Result<Response<Reply>, Refusal> {
    let switching = response.status() == StatusCode::SWITCHING_PROTOCOLS;
    if switching {
        aside(|| websocket::accept(exchange, &mut response, scrubber.clone())).await?;
    }
    let (mut head, body) = response.into_parts();
    if head.headers.contains_key(TRANSFER_ENCODING) && !headers::is_just_chunked(&head.headers) {
        return Err(withheld("its Transfer-Encoding is more than chunked"));
    }
    head.version = Version::HTTP_11;
    headers::for_client(&mut head.headers, switching);
    let is_grpc =
        content_type(&head.headers).is_some_and(|kind| kind.starts_with("application/grpc") && !kind.contains("-text"));
    let hide = permit.route().map_or(&[][..], |route| &route.hide);
    let hides = !hide.is_empty() && !body.is_end_stream() && content_type(&head.headers).is_none_or(may_be_json);
    let coding = if (scrubber.is_some() || hides) && !body.is_end_stream() { coding(&head.headers)? } else { None };
    let hits = scrubber.as_deref().map_or(0, |scrubber| scrub_head(scrubber, &mut head));
    {
        let mut notes = exchange.notes.lock();
        (notes.status, notes.scrubbed) = (Some(head.status), hits);
    }

    let keeps_length = exchange.head.version == Version::HTTP_2
        || !make_room_for_trailers(exchange, &mut head.headers, is_grpc, &body);
    let sieve = scrubber.clone().map(|scrubber| Sieve::new(scrubber, coding));
    let mut relay = Relay::new(body, connection, sieve, is_grpc, keeps_length);
    // On seeing such a head, curl ends an HTTP/2 upload short of its length, which resets the stream before any later body.
    let turns_down_upload = ends_upload(head.status)
        && exchange.head.version == Version::HTTP_2
        && exchange.head.headers.contains_key(CONTENT_LENGTH);
    let rewrites = hides || ((coding.is_some() || turns_down_upload) && holds_secret(&mut relay).await?);
    let reply = if rewrites {
        let rewrite = Rewrite { coding, scrubber, hide: if hides { hide } else { &[] } };
        Reply::whole(exchange.clone(), aside(|| rewrite.apply(exchange, &mut head, relay)).await?)
    } else {
        Reply::relayed(exchange.clone(), relay)
    };
    let listing = permit.lists_tools().then(|| Listing::of(&head.headers)).flatten();
    if listing.is_some() {
        headers::retain(&mut head.headers, |name| name != CONTENT_LENGTH);
    }
    Ok(Response::from_parts(head, reply.through(listing)))
}

pub fn withheld(why: impl std::fmt::Display) -> Refusal {
    Refusal::new(Code::UpstreamFailed, format!("The origin answered, but its answer is withheld: {why}."))
}

fn content_type(headers: &HeaderMap) -> Option<&str> {
    headers.get(CONTENT_TYPE)?.to_str().ok()
}

/// Servers label JSON carelessly. What is labelled as binary or as a stream is left to stream.
fn may_be_json(kind: &str) -> bool {
    let kind = kind.to_ascii_lowercase();
    ["json", "javascript", "text/plain", "text/html"].iter().any(|label| kind.contains(label))
}

fn coding(headers: &HeaderMap) -> Result<Option<Coding>, Refusal> {
    // Some S3 servers keep an upload's `aws-chunked` label, and return it with the plain object.
    let is_plain = |name: &&str| ["identity", "aws-chunked"].iter().any(|plain| name.eq_ignore_ascii_case(plain));
    let mut names = headers::tokens(headers, &CONTENT_ENCODING).filter(|name| !is_plain(name));
    match (names.next().map(Coding::named), names.next()) {
        (None, _) => Ok(None),
        (Some(Some(coding)), None) => Ok(Some(coding)),
        _ => Err(withheld(Cut::Unreadable)),
    }
}

fn scrub_head(scrubber: &Scrubber, head: &mut Parts) -> usize {
    let masked = head.extensions.get::<ReasonPhrase>().and_then(|reason| scrubber.masked(reason.as_bytes()));
    let in_reason = masked
        .map(|masked| head.extensions.insert(ReasonPhrase::try_from(masked).unwrap_or(ReasonPhrase::from_static(b""))));
    usize::from(in_reason.is_some()) + scrubber.scrub_headers(&mut head.headers)
}

/// HTTP/1.1 carries trailers only in a chunked body, and hyper only those that `Trailer` names. Says whether the
/// length had to go.
fn make_room_for_trailers(exchange: &Exchange, headers: &mut HeaderMap, is_grpc: bool, body: &Download) -> bool {
    if body.is_end_stream() || !headers::wants_trailers(&exchange.head.headers) {
        return false;
    }
    if is_grpc && !headers.contains_key(TRAILER) {
        headers.insert(TRAILER, HeaderValue::from_static("grpc-status, grpc-message, grpc-status-details-bin"));
    }
    let expected = headers.contains_key(TRAILER);
    headers::retain(headers, |name| !expected || name != CONTENT_LENGTH);
    expected
}

/// Reads the start of a body before its head goes out.
async fn holds_secret(relay: &mut Relay) -> Result<bool, Refusal> {
    match timeout(GATHER, relay.gather()).await {
        Ok(Ok(())) | Err(_) => Ok(false),
        Ok(Err(Broken::Cut(Cut::Secret))) => Ok(true),
        Ok(Err(broken)) => Err(withheld(broken)),
    }
}

/// For the bodies that can be masked only whole.
struct Rewrite<'a> {
    coding: Option<Coding>,
    scrubber: Option<Arc<Scrubber>>,
    hide: &'a [JsonPath],
}

impl Rewrite<'_> {
    async fn apply(self, exchange: &Exchange, head: &mut Parts, relay: Relay) -> Result<Bytes, Refusal> {
        let limit = exchange.app().settings.limits.rule_body;
        let unmaskable = || {
            exchange.notes.lock().scrubbed += 1;
            withheld(format_args!("it must be masked, but is partial, malformed or over {limit} (`limits.rule_body`)"))
        };
        let raw = timeout(READ_WHOLE, relay.read_unchecked(limit.0)).await.ok().flatten();
        let raw = raw.filter(|_| head.status != StatusCode::PARTIAL_CONTENT).ok_or_else(unmaskable)?;
        let mut text = match self.coding {
            Some(coding) => Decoder::new(coding).decode_all(&raw, limit.0).ok_or_else(unmaskable)?,
            None => raw.clone(),
        };
        let labelled = content_type(&head.headers).is_some_and(|kind| kind.to_ascii_lowercase().contains("json"));
        let is_json = text.trim_ascii_start().first().is_some_and(|first| labelled || b"{[".contains(first));
        let mut hits =
            if is_json && !self.hide.is_empty() { hide(&mut text, self.hide).ok_or_else(unmaskable)? } else { 0 };
        hits += self.scrubber.map_or(0, |scrubber| scrubber.mask(&mut text).len());
        if hits == 0 {
            return Ok(raw.into());
        }
        exchange.notes.lock().scrubbed += hits;
        headers::retain(&mut head.headers, |name| name != CONTENT_ENCODING);
        head.headers.insert(CONTENT_LENGTH, text.len().into());
        Ok(text.into())
    }
}

/// Masks every string at or below `paths`, and counts the matches. `None` if `text` is not JSON.
fn hide(text: &mut Vec<u8>, paths: &[JsonPath]) -> Option<usize> {
    fn mask(value: &mut Value, text: &mut [u8]) {
        match value {
            Value::String(_) => {
                let quoted = value.to_string();
                let mask = Value::from("*".repeat(quoted.len() - 2));
                for at in memmem::find_iter(text, &quoted).collect::<Vec<_>>() {
                    text.get_mut(at + 1..at + quoted.len() - 1).unwrap_or_default().fill(b'*');
                }
                *value = mask;
            }
            Value::Array(items) => items.iter_mut().for_each(|item| mask(item, text)),
            Value::Object(fields) => fields.values_mut().for_each(|field| mask(field, text)),
            _ => *value = Value::Null,
        }
    }
    let mut json: Value = serde_json::from_slice(text).ok()?;
    let nodes = paths.iter().flat_map(|path| path.query_located(&json));
    let pointers: Vec<_> = nodes.map(|node| node.location().to_json_pointer()).collect();
    // Masking in place keeps all else as it came. It is slow for many values, and misses unusual escapes.
    let in_place = if pointers.len() * text.len() < IN_PLACE_WORK { text.as_mut_slice() } else { &mut [] };
    for pointer in &pointers {
        json.pointer_mut(pointer).into_iter().for_each(|value| mask(value, in_place));
    }
    if serde_json::from_slice::<Value>(text).ok()? != json {
        *text = serde_json::to_vec(&json).ok()?;
    }
    Some(pointers.len())
}
