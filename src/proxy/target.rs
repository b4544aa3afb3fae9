//! Where a request is going. Inside a tunnel the CONNECT target alone decides, and all else must agree with it.

use http::header::{HOST, TRANSFER_ENCODING, UPGRADE};
use http::request::Parts;
use http::uri::{Authority, PathAndQuery};
use http::{Method, Version};

use super::exchange::Exchange;
use super::headers;
use crate::net::{Origin, Scheme};
use crate::refusal::{Code, Refusal};

const WEBSOCKET: &str = "WEBSOCKET";

pub struct Target {
    pub origin: Origin,
    /// As the client wrote it, which a signature may cover, unless a server could read that as another host.
    pub authority: Authority,
    pub path_and_query: PathAndQuery,
    pub is_websocket: bool,
}

impl Target {
    pub fn parse(exchange: &Exchange) -> Result<&Self, Refusal> {
        let (head, tunnel) = (&exchange.head, exchange.link.tunnel.get());
        check_head(exchange)?;
        let mut hosts = head.headers.get_all(HOST).iter().map(|host| host.to_str().unwrap_or_default());
        let (host, authority) = (hosts.next(), head.uri.authority());
        if hosts.next().is_some() {
            return Err(Refusal::bad_request("it has two Host headers"));
        }
        let parse = |scheme, text: &str| {
            Origin::parse(scheme, text)
                .map_err(|fault| Refusal::bad_request(format_args!("its host is invalid: {fault}")))
        };
        let scheme = match head.uri.scheme_str() {
            None => None,
            Some("https") => Some(Scheme::Https),
            Some("http") => Some(Scheme::Http),
            Some(_) => return Err(Refusal::bad_request("its scheme is neither http nor https")),
        };

        let is_connect = head.method == Method::CONNECT;
        let origin = match (tunnel, scheme, authority) {
            (Some(tunnel), ..) if !is_connect => tunnel.origin.clone(),
            (None, None, Some(authority)) if is_connect && authority.port().is_some() => {
                parse(Scheme::Https, authority.as_str())?
            }
            _ if is_connect => return Err(Refusal::bad_request("CONNECT takes host:port, and only outside a tunnel")),
            (None, Some(scheme), Some(authority)) => parse(scheme, authority.as_str())?,
            _ => return Err(Refusal::bad_request("this is a proxy, so send CONNECT or a whole URL")),
        };

        let names = [host.filter(|_| !is_connect), authority.map(Authority::as_str)];
        let mut agrees =
            tunnel.is_none_or(|tunnel| !tunnel.misnamed) && scheme.is_none_or(|scheme| scheme == origin.scheme);
        for name in names.into_iter().flatten().filter(|name| !origin.is_spelled(name)) {
            agrees &= parse(origin.scheme, name)? == origin;
        }
        if !agrees {
            let message = format!(
                "The request's Host, URL or TLS name differs from its target, {origin}. Do not retry it unchanged."
            );
            return Err(Refusal::new(Code::HostMismatch, message));
        }

        let authority = match (host, authority) {
            (Some(host), _) if origin.is_spelled(host) => Authority::try_from(host),
            (None, Some(authority)) if origin.is_spelled(authority.as_str()) => Ok(authority.clone()),
            _ => Authority::try_from(origin.authority()),
        };
        let path_and_query = match head.uri.path_and_query() {
            Some(target) if target.as_str().starts_with('/') => Ok(target.clone()),
            _ if is_connect || head.uri.path() == "/" => {
                PathAndQuery::try_from(head.uri.query().map_or("/".into(), |query| format!("/?{query}")))
            }
            _ => return Err(Refusal::bad_request("its path does not start with /")),
        };
        let is_websocket = head.method == Method::GET
            && head.version == Version::HTTP_11
            && headers::tokens(&head.headers, &UPGRADE).any(|protocol| protocol.eq_ignore_ascii_case("websocket"));
        let (authority, path_and_query) =
            (authority.map_err(Refusal::bad_request)?, path_and_query.map_err(Refusal::bad_request)?);
        Ok(exchange.target.get_or_init(|| Self { origin, authority, path_and_query, is_websocket }))
    }

    /// As rules name it.
    pub fn method<'a>(&self, head: &'a Parts) -> &'a str {
        if self.is_websocket { WEBSOCKET } else { head.method.as_str() }
    }
}

/// Refuses heads that two servers could read in two ways.
fn check_head(exchange: &Exchange) -> Result<(), Refusal> {
    let (head, limits) = (&exchange.head, &exchange.app().settings.limits);
    let mut size = head.uri.path_and_query().map_or(0, |target| target.as_str().len());
    for (name, value) in &head.headers {
        size += name.as_str().len() + value.len();
        if headers::replaces_path(name) {
            return Err(Refusal::bad_request(format_args!("some servers take {name} for its path")));
        }
    }
    if size > limits.request_head.0 {
        Err(headers::too_large(limits))
    } else if exchange.may_have_two_lengths {
        Err(Refusal::bad_request("a chunked request can neither have a Content-Length nor be pipelined"))
    } else if head.headers.contains_key(TRANSFER_ENCODING) && !headers::is_just_chunked(&head.headers) {
        Err(Refusal::bad_request("its Transfer-Encoding is more than chunked"))
    } else if head.method.as_str().eq_ignore_ascii_case(WEBSOCKET) {
        Err(Refusal::bad_request("WEBSOCKET is no method of HTTP"))
    } else {
        Ok(())
    }
}
