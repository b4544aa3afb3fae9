//! Sending a permitted request, again if that is safe.

use std::sync::Arc;

use http::header::{ACCEPT_ENCODING, CONTENT_LENGTH, COOKIE, TRANSFER_ENCODING};
use http::{HeaderMap, HeaderValue, Method, Request, Response, StatusCode, Uri, Version, uri};

use super::exchange::Exchange;
use super::headers;
use super::target::Target;
use super::upload::{Attempt, Content, Upload};
use crate::aside::aside;
use crate::credential::Credential;
use crate::net::{Download, Pooled, Scheme, Window};
use crate::policy::Permit;
use crate::refusal::{Code, Refusal};

const MOST_ATTEMPTS: u32 = 4;

pub async fn send(
    exchange: &Arc<Exchange>,
    target: &Target,
    permit: &Permit,
    credential: Option<&Credential<'_>>,
    content: Content,
) -> Result<(Response<Download>, Pooled<Attempt>), Refusal> {
    let (pool, method) = (&exchange.link.worker.pool, &exchange.head.method);
    let to = credential.and_then(|credential| credential.destination.as_ref()).unwrap_or(permit.destination());
    exchange.notes.lock().secret_version = credential.map(Credential::version);
    let window = Window::for_lease_with(exchange.caller.get().map_or(0, |caller| caller.lease().requests.used()));
    let upload = Upload::new(exchange, content);
    let (mut body, mut attempts) = (upload.attempt(), 0);
    while let Some(attempt) = body.take() {
        attempts += 1;
        let fresh = target.is_websocket || attempts > 2;

        let mut connection = if fresh {
            aside(|| pool.dial(to, (!target.is_websocket).then_some(window))).await?
        } else {
            pool.get(to, window).await?
        };
        let mut request = request(exchange, target, credential, attempt, connection.is_http2(), upload.is_empty())?;
        if permit.lists_tools() {
            request.headers_mut().insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        }
        match connection.send(request).await {
            Ok(response) => {
                if let (Some(credential), StatusCode::UNAUTHORIZED) = (credential, response.status()) {
                    credential.rejected();
                }
                // An origin that ignored the body would take it for the start of the next agent's request.
                let was_read =
                    [Method::POST, Method::PUT, Method::PATCH].contains(method) && response.status().is_success();
                connection.reusable = upload.is_empty() || was_read;
                return Ok((response, connection));
            }
            Err(failure)
                if attempts < MOST_ATTEMPTS
                    && (failure.unprocessed || (connection.reused && is_safe(exchange, target))) =>
            {
                exchange.check_not_stopped()?;
                body = upload.attempt();
            }
            Err(_) => {}
        }
    }
    exchange.check_not_stopped()?;
    // hyper's own words are left out, because they can quote what the origin sent.
    let message =
        format!("{} broke the connection, or did not answer in HTTP. It may have acted on the request.", to.origin);
    Err(Refusal::new(Code::UpstreamFailed, message))
}

/// Whether sending it twice does no harm. What a person approved was approved once.
pub fn is_safe(exchange: &Exchange, target: &Target) -> bool {
    let overridden = exchange.head.headers.keys().any(|name| name.as_str().contains("method"))
        || target.path_and_query.query().is_some_and(|query| query.contains("_method"));
    exchange.head.method.is_safe() && !overridden && exchange.notes.lock().approved.is_empty()
}

fn request(
    exchange: &Exchange,
    target: &Target,
    credential: Option<&Credential>,
    body: Attempt,
    h2: bool,
    bodiless: bool,
) -> Result<Request<Attempt>, Refusal> {
    let head = &exchange.head;
    let path = credential.map_or(&target.path_and_query, |credential| &credential.target).clone();
    let mut request = Request::new(body);
    *request.method_mut() = head.method.clone();
    *request.headers_mut() = headers::for_origin(&head.headers, target, credential, !h2);
    if h2 {
        let mut uri = uri::Parts::default();
        uri.scheme = Some(if target.origin.scheme == Scheme::Https { uri::Scheme::HTTPS } else { uri::Scheme::HTTP });
        (uri.authority, uri.path_and_query) = (Some(target.authority.clone()), Some(path));
        *request.uri_mut() = Uri::from_parts(uri).map_err(Refusal::bad_request)?;
        *request.version_mut() = Version::HTTP_2;
        return Ok(request);
    }
    *request.uri_mut() = path.into();
    if head.version == Version::HTTP_2 {
        join_cookies(request.headers_mut());
        if !bodiless && !head.headers.contains_key(CONTENT_LENGTH) {
            request.headers_mut().insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
        }
    } else {
        // They hold the letter case of the names.
        request.extensions_mut().clone_from(&head.extensions);
    }
    Ok(request)
}

/// HTTP/2 may split `Cookie`; HTTP/1.1 servers expect one.
fn join_cookies(headers: &mut HeaderMap) {
    let crumbs: Vec<_> = headers.get_all(COOKIE).iter().map(HeaderValue::as_bytes).collect();
    if crumbs.len() > 1
        && let Ok(joined) = HeaderValue::from_bytes(&crumbs.join(&b"; "[..]))
    {
        headers.insert(COOKIE, joined);
    }
}
