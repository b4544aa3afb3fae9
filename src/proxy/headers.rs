//! Which header fields belong to one hop, and the head that goes on to the next.

use http::StatusCode;
use http::header::*;

use super::target::Target;
use crate::credential::Credential;
use crate::policy::same_header;
use crate::refusal::{Code, Refusal};
use crate::scrub::Coding;
use crate::settings::Limits;

/// The items of a comma-separated field.
pub fn tokens<'a>(headers: &'a HeaderMap, name: &HeaderName) -> impl Iterator<Item = &'a str> + use<'a> {
    // What is not text must not pass for an empty list.
    let values = headers.get_all(name).into_iter().map(|value| value.to_str().unwrap_or("?"));
    values.flat_map(|list| list.split(',')).map(str::trim).filter(|token| !token.is_empty())
}

fn is_hop_by_hop(name: &HeaderName) -> bool {
    matches!(
        name.as_str(),
        "connection"
            | "keep-alive"
            | "proxy-connection"
            | "proxy-authorization"
            | "proxy-authenticate"
            | "te"
            | "transfer-encoding"
            | "upgrade"
            | "http2-settings"
    )
}

pub fn replaces_path(name: &HeaderName) -> bool {
    ["x-original-url", "x-rewrite-url"].iter().any(|known| same_header(name.as_str(), known))
}

pub fn is_just_chunked(headers: &HeaderMap) -> bool {
    let mut codings = tokens(headers, &TRANSFER_ENCODING);
    codings.next().is_some_and(|coding| coding.eq_ignore_ascii_case("chunked")) && codings.next().is_none()
}

/// hyper drops a `Content-Length` that stands beside `Transfer-Encoding`, so only the raw head still shows it. That
/// of a pipelined request is not known.
pub fn may_have_two_lengths(headers: &HeaderMap, raw_head: &[u8]) -> bool {
    headers.contains_key(TRANSFER_ENCODING) && {
        let mut fields = [httparse::EMPTY_HEADER; 100];
        let whole = httparse::Request::new(&mut fields).parse(raw_head).is_ok_and(|status| status.is_complete());
        !whole || fields.iter().any(|field| field.name.eq_ignore_ascii_case("content-length"))
    }
}

pub fn too_large(limits: &Limits) -> Refusal {
    let message = format!(
        "The request head is over {} (`limits.request_head`) or 100 fields. Do not retry it unchanged.",
        limits.request_head
    );
    Refusal::new(Code::LimitExceeded, message).with_status(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE)
}

/// `HeaderMap::remove` moves the last field into the gap; this keeps the order.
pub fn retain(headers: &mut HeaderMap, keep: impl Fn(&HeaderName) -> bool) {
    if !headers.keys().all(&keep) {
        let mut kept = HeaderMap::with_capacity(headers.len());
        for (name, value) in headers.iter().filter(|(name, _)| keep(name)) {
            kept.append(name, value.clone());
        }
        *headers = kept;
    }
}

/// Drops the fields that `Connection` names, short of those that say how the message is framed or read.
pub fn drop_nominated(headers: &mut HeaderMap) {
    let usual = |token: &&str| token.eq_ignore_ascii_case("keep-alive") || token.eq_ignore_ascii_case("close");
    let nominated: Vec<HeaderName> =
        tokens(headers, &CONNECTION).filter(|token| !usual(token)).filter_map(|token| token.parse().ok()).collect();
    if !nominated.is_empty() {
        let vital = |name: &HeaderName| is_hop_by_hop(name) || [HOST, CONTENT_LENGTH, CONTENT_ENCODING].contains(name);
        retain(headers, |name| vital(name) || !nominated.contains(name));
    }
}

/// The client's fields in their order, less the hop's own, with the credential in its place.
pub fn for_origin(sent: &HeaderMap, target: &Target, credential: Option<&Credential>, with_host: bool) -> HeaderMap {
    let mut headers = HeaderMap::with_capacity(sent.len() + 2);
    let host = || HeaderValue::from_str(target.authority.as_str()).unwrap_or(HeaderValue::from_static(""));
    if with_host && !sent.contains_key(HOST) {
        headers.insert(HOST, host());
    }
    for (name, value) in sent {
        let fixed = |text| Some(HeaderValue::from_static(text));
        let value = match (name.as_str(), credential) {
            ("host", _) => with_host.then(|| if value == target.authority.as_str() { value.clone() } else { host() }),
            ("upgrade" | "connection", _) if target.is_websocket => Some(value.clone()),
            ("te", _) if wants_trailers(sent) && !headers.contains_key(TE) => fixed("trailers"),
            ("transfer-encoding", _) if with_host => fixed("chunked"),
            // hyper invites the body itself, once the request is allowed.
            ("expect", _) => None,
            _ if is_hop_by_hop(name) => None,
            // The answer must come in a form that can be scrubbed.
            ("accept-encoding", Some(_)) => Some(scannable_codings(value)),
            ("grpc-accept-encoding", Some(_)) => fixed("identity"),
            ("sec-websocket-extensions", Some(_)) => None,
            (_, Some(credential)) if credential.displaces(name) => {
                credential.headers().iter().find(|(own, _)| own == name).map(|(_, value)| value.clone())
            }
            _ => Some(value.clone()),
        };
        if let Some(value) = value {
            headers.append(name, value);
        }
    }
    if target.is_websocket {
        headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
        headers.insert(UPGRADE, HeaderValue::from_static("websocket"));
    }
    for (name, value) in credential.map(Credential::headers).unwrap_or_default() {
        headers.insert(name, value.clone());
    }
    headers
}

pub fn wants_trailers(sent: &HeaderMap) -> bool {
    tokens(sent, &TE).any(|token| token.eq_ignore_ascii_case("trailers"))
}

fn scannable_codings(accepted: &HeaderValue) -> HeaderValue {
    let scannable = |item: &&str| {
        let name = item.split(';').next().unwrap_or_default().trim();
        Coding::named(name).is_some() || name.eq_ignore_ascii_case("identity")
    };
    let items = accepted.to_str().unwrap_or_default().split(',');
    if items.clone().all(|item| scannable(&item)) {
        return accepted.clone();
    }
    let kept = items.filter(scannable).map(str::trim).collect::<Vec<_>>().join(", ");
    HeaderValue::try_from(kept).ok().filter(|kept| !kept.is_empty()).unwrap_or(HeaderValue::from_static("identity"))
}

/// `Alt-Svc` goes too, because it would send the client around the proxy.
pub fn for_client(headers: &mut HeaderMap, is_websocket: bool) {
    if !headers.keys().any(|name| is_hop_by_hop(name) || name == ALT_SVC) {
        return;
    }
    drop_nominated(headers);
    let chunked = headers.contains_key(TRANSFER_ENCODING);
    retain(headers, |name| {
        let upgrades = is_websocket && (name == UPGRADE || name == CONNECTION);
        upgrades || !(is_hop_by_hop(name) || name == ALT_SVC || (chunked && name == CONTENT_LENGTH))
    });
}
