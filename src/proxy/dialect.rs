//! A refusal in the client's own protocol, for clients that would not show Keyward's JSON.

use bytes::Bytes;
use http::header::{AUTHORIZATION, CONTENT_LENGTH, CONTENT_TYPE};
use http::request::Parts;
use http::{HeaderValue, Response, StatusCode};
use maud::html;
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use serde_json::json;

use crate::credential::sigv4;
use crate::inspect::git::Push;
use crate::inspect::mcp::Waiting;
use crate::inspect::{declares, params};
use crate::refusal::{Code, Refusal};

const GRPC_ESCAPED: &AsciiSet = &CONTROLS.add(b'%');

/// The services that answer in XML, as do all that are sent a form.
const AWS_XML: [&str; 7] = ["s3", "s3express", "s3-object-lambda", "s3-outposts", "route53", "cloudfront", "ec2"];

/// What the body has shown a client to be.
pub enum Dialect {
    Push(Box<Push>),
    Mcp(Waiting),
}

pub fn translate(response: &mut Response<Bytes>, refusal: &Refusal, head: &Parts, dialect: Option<&Dialect>) {
    let (message, status, code) = (refusal.to_string(), refusal.status(), refusal.code());
    let asks_for_refs = || {
        params(head.uri.query().unwrap_or_default().as_bytes())
            .any(|(name, value)| name == "service" && value.starts_with("git-"))
    };
    let is_git =
        (head.uri.path().ends_with("/info/refs") && asks_for_refs()) || declares(&head.headers, "application/x-git-");
    let signature = head.headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()).unwrap_or_default();
    let (is_aws, is_form) = (signature.starts_with("AWS4-"), declares(&head.headers, crate::inspect::URL_ENCODED));
    let is_xml_service = sigv4::scope(signature).is_none_or(|(_, service)| AWS_XML.contains(&service));
    let reads_xml = is_form || (is_xml_service && !declares(&head.headers, "x-amz-json"));
    let rejection =
        dialect.and_then(|dialect| if let Dialect::Push(push) = dialect { push.rejection(&message) } else { None });
    let (status, kind, body) = match (rejection, dialect) {
        _ if status == StatusCode::PROXY_AUTHENTICATION_REQUIRED => return,
        (Some(report), _) => (StatusCode::OK, "application/x-git-receive-pack-result", report),
        (_, Some(Dialect::Mcp(calls))) => {
            (StatusCode::OK, "application/json", calls.refusal(&message).to_string().into())
        }
        _ if is_git => (status, "text/plain; charset=utf-8", format!("{message}\n").into()),
        _ if declares(&head.headers, "application/grpc") => {
            response.headers_mut().insert("grpc-status", grpc_status(code).into());
            let encoded = HeaderValue::try_from(utf8_percent_encode(&message, GRPC_ESCAPED).to_string());
            response
                .headers_mut()
                .extend(encoded.ok().map(|text| (http::HeaderName::from_static("grpc-message"), text)));
            (StatusCode::OK, "application/grpc", Vec::new())
        }
        _ if is_aws && !reads_xml => (
            status,
            "application/x-amz-json-1.1",
            json!({ "__type": code.name(), "message": message }).to_string().into(),
        ),
        _ if is_aws => {
            let error = html! { Error { Code { (code.name()) } Message { (message) } } };
            // Services that take forms put it one level down.
            let whole = if is_form {
                html! { ErrorResponse { (error) } }
            } else {
                error
            };
            (status, "application/xml", whole.into_string().into())
        }
        _ => return,
    };
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(kind));
    response.headers_mut().insert(CONTENT_LENGTH, body.len().into());
    *response.body_mut() = body.into();
}

fn grpc_status(code: Code) -> u16 {
    match code {
        Code::BadRequest | Code::HostMismatch | Code::BodyUnreadable => 3,
        Code::NotFound => 5,
        Code::Denied | Code::NotGranted | Code::AddressBlocked | Code::ApprovalDenied | Code::NobodyToAsk => 7,
        Code::RateLimited | Code::LimitExceeded => 8,
        Code::ApprovalPending | Code::Unavailable | Code::SecretUnavailable | Code::UpstreamFailed => 14,
        Code::ProxyAuthRequired => 16,
    }
}
