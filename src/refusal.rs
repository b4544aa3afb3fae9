//! Keyward's own answers to an agent: the one place where a failure becomes a response.

use bytes::Bytes;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE, PROXY_AUTHENTICATE, RETRY_AFTER};
use http::{HeaderValue, Response, StatusCode};
use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    ProxyAuthRequired,
    BadRequest,
    HostMismatch,
    Denied,
    NotGranted,
    NotFound,
    AddressBlocked,
    BodyUnreadable,
    ApprovalPending,
    ApprovalDenied,
    NobodyToAsk,
    RateLimited,
    LimitExceeded,
    Unavailable,
    SecretUnavailable,
    UpstreamFailed,
}

impl Code {
    pub fn name(self) -> &'static str {
        self.meaning().0
    }

    /// Its name, its usual status, and whether a retry could go differently.
    fn meaning(self) -> (&'static str, StatusCode, bool) {
        match self {
            Self::ProxyAuthRequired => ("proxy_auth_required", StatusCode::PROXY_AUTHENTICATION_REQUIRED, false),
            Self::BadRequest => ("bad_request", StatusCode::BAD_REQUEST, false),
            Self::HostMismatch => ("host_mismatch", StatusCode::MISDIRECTED_REQUEST, false),
            Self::Denied => ("denied", StatusCode::FORBIDDEN, false),
            Self::NotGranted => ("not_granted", StatusCode::FORBIDDEN, false),
            Self::NotFound => ("not_found", StatusCode::NOT_FOUND, false),
            Self::AddressBlocked => ("address_blocked", StatusCode::FORBIDDEN, false),
            Self::BodyUnreadable => ("body_unreadable", StatusCode::BAD_REQUEST, false),
            Self::ApprovalPending => ("approval_pending", StatusCode::SERVICE_UNAVAILABLE, true),
            Self::ApprovalDenied => ("approval_denied", StatusCode::FORBIDDEN, false),
            Self::NobodyToAsk => ("nobody_to_ask", StatusCode::FORBIDDEN, false),
            Self::RateLimited => ("rate_limited", StatusCode::TOO_MANY_REQUESTS, true),
            Self::LimitExceeded => ("limit_exceeded", StatusCode::PAYLOAD_TOO_LARGE, false),
            Self::Unavailable => ("unavailable", StatusCode::SERVICE_UNAVAILABLE, true),
            Self::SecretUnavailable => ("secret_unavailable", StatusCode::SERVICE_UNAVAILABLE, false),
            Self::UpstreamFailed => ("upstream_failed", StatusCode::BAD_GATEWAY, true),
        }
    }
}

/// Boxed, so that the results which carry one stay small.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{}", .0.message)]
pub struct Refusal(Box<Details>);

#[derive(Clone, Debug)]
struct Details {
    code: Code,
    status: StatusCode,
    message: String,
    retry_after: Option<u32>,
    may_mend: bool,
    approval_id: Option<String>,
}

/// What is known of the refused request.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct About<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub subject: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rule: Option<&'a str>,
    pub request_id: &'a str,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Json<'a> {
    error: &'a str,
    message: &'a str,
    #[serde(flatten)]
    about: About<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    approval_id: Option<&'a str>,
}

impl Refusal {
    /// The message tells a model what was refused, why, and whether to retry.
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        let ((_, status, may_mend), message) = (code.meaning(), message.into());
        Self(Box::new(Details { code, status, message, retry_after: None, may_mend, approval_id: None }))
    }

    pub fn bad_request(fault: impl std::fmt::Display) -> Self {
        Self::new(Code::BadRequest, format!("The request is refused: {fault}. Do not retry it unchanged."))
    }

    /// `why` goes on from "the body".
    pub fn unreadable(why: impl std::fmt::Display) -> Self {
        Self::new(
            Code::BodyUnreadable,
            format!("Policy must read this request's body, which {why}. Do not retry it unchanged."),
        )
    }

    pub fn with_status(mut self, status: StatusCode) -> Self {
        self.0.status = status;
        self
    }

    pub fn retry_after(mut self, seconds: u32) -> Self {
        self.0.retry_after = Some(seconds);
        self
    }

    /// For a request that is on its way, and must not be invited to run twice.
    pub fn too_late(mut self) -> Self {
        let cause = self.0.message.trim_end_matches(" Retry later.");
        self.0.message = format!("{cause} The origin may have acted on the request.");
        (self.0.retry_after, self.0.may_mend) = (None, false);
        self
    }

    pub fn with_approval(mut self, id: &str) -> Self {
        self.0.approval_id = Some(id.into());
        self
    }

    pub fn code(&self) -> Code {
        self.0.code
    }

    pub fn approval_id(&self) -> Option<&str> {
        self.0.approval_id.as_deref()
    }

    pub fn status(&self) -> StatusCode {
        self.0.status
    }

    pub fn to_response(&self, about: About) -> Response<Bytes> {
        let Details { code, status, message, retry_after, may_mend, approval_id } = &*self.0;
        let error = code.name();
        let json = Json { error, message, about, approval_id: approval_id.as_deref() };
        let mut body = serde_json::to_vec(&json).unwrap_or_default();
        body.push(b'\n');

        let length = body.len();
        let mut response = Response::new(Bytes::from(body));
        *response.status_mut() = *status;
        let headers = response.headers_mut();
        headers.insert("x-keyward-error", HeaderValue::from_static(error));
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        headers.insert(CONTENT_LENGTH, length.into());
        if let Some(seconds) = retry_after {
            headers.insert(RETRY_AFTER, (*seconds).into());
        } else if !may_mend {
            headers.insert("x-should-retry", HeaderValue::from_static("false"));
        }
        if *status == StatusCode::PROXY_AUTHENTICATION_REQUIRED {
            headers.insert(PROXY_AUTHENTICATE, HeaderValue::from_static("Basic realm=\"keyward\""));
        }
        response
    }
}
