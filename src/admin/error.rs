//! The admin API's errors, and extractors that fail in that form.

use std::sync::Arc;

use axum::Json;
use axum::extract::{FromRequest, FromRequestParts, Request};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use http::StatusCode;
use http::request::Parts;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize};

use super::auth::Actor;
use crate::app::App;
use crate::clock;
use crate::inspect::json;
use crate::policy::FAILED_TEST;
use crate::refusal::Refusal;
use crate::text::excerpt;

#[derive(Debug, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ApiError {
    #[serde(skip)]
    status: StatusCode,
    #[serde(rename = "error")]
    code: &'static str,
    message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    approval_id: Option<String>,
}

impl ApiError {
    pub fn new(status: StatusCode, code: &'static str, message: impl Into<String>) -> Self {
        Self { status, code, message: message.into(), approval_id: None }
    }

    pub fn malformed(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "bad_request", message)
    }

    /// For a well-formed request that is wrong.
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(StatusCode::UNPROCESSABLE_ENTITY, "invalid", message)
    }

    /// For a complaint that is not yet a sentence.
    pub fn invalid_because(why: String) -> Self {
        Self::invalid(if why.ends_with('?') { why } else { why + "." })
    }

    pub fn forbidden(message: impl Into<String>) -> Self {
        Self::new(StatusCode::FORBIDDEN, "forbidden", message)
    }

    pub fn not_found(message: impl Into<String>) -> Self {
        Self::new(StatusCode::NOT_FOUND, "not_found", message)
    }

    pub fn conflict(message: impl Into<String>) -> Self {
        Self::new(StatusCode::CONFLICT, "conflict", message)
    }

    pub fn too_many(message: impl Into<String>) -> Self {
        Self::new(StatusCode::TOO_MANY_REQUESTS, "limit_exceeded", message)
    }

    /// A policy's test may be about what a member cannot see.
    pub fn for_caller(self, actor: &super::auth::Actor) -> Self {
        match !actor.is_owner() && self.message.contains(FAILED_TEST) {
            true => Self::invalid("A test of the policy would fail; an owner can see which."),
            false => self,
        }
    }

    pub fn unauthorized(message: &str) -> Self {
        Self::new(StatusCode::UNAUTHORIZED, "unauthorized", message)
    }

    pub fn wrong_method() -> Self {
        Self::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", "This route does not take that method.")
    }
}

impl From<anyhow::Error> for ApiError {
    fn from(error: anyhow::Error) -> Self {
        if error.is::<crate::store::Overtaken>() {
            return Self::conflict(error.to_string());
        }
        tracing::error!("an admin call failed: {error:#}");
        Self::new(
            StatusCode::SERVICE_UNAVAILABLE,
            "unavailable",
            "The store could not be used; Keyward's log says why.",
        )
    }
}

impl From<Refusal> for ApiError {
    fn from(refusal: Refusal) -> Self {
        Self {
            approval_id: refusal.approval_id().map(String::from),
            ..Self::new(refusal.status(), refusal.code().name(), refusal.to_string())
        }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        (self.status, Json(self)).into_response()
    }
}

/// A JSON body, whatever type it declares.
pub struct Sent<T>(pub T);

impl<T: DeserializeOwned> FromRequest<Arc<App>> for Sent<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, app: &Arc<App>) -> Result<Self, ApiError> {
        let actor = request.extensions().get::<Actor>().cloned();
        let body = Bytes::from_request(request, app).await.map_err(|rejection| match rejection.status() {
            status @ StatusCode::PAYLOAD_TOO_LARGE => {
                ApiError::new(status, "limit_exceeded", "The body is over `limits.admin_request`.")
            }
            _ => ApiError::malformed("The body broke off."),
        })?;
        // A caller can hold a body back for as long as it likes, and lose its rights meanwhile.
        if let Some(actor) = actor {
            app.store.check_recent(clock::now())?;
            if !actor.is_still_admitted(app).await {
                return Err(ApiError::unauthorized("This caller was revoked or suspended while its call arrived."));
            }
        }
        let json = json::parse(&body).map_err(|error| match error.inner().is_data() {
            true => ApiError::invalid(format!("{}: {}.", excerpt(&error.path().to_string(), 200), error.inner())),
            false => ApiError::malformed(format!("The body is not JSON: {}.", error.inner())),
        })?;
        if !json.is_object() {
            return Err(ApiError::invalid("The body must be a JSON object."));
        }
        serde_path_to_error::deserialize(json).map(Self).map_err(|error| {
            let place = if error.path().iter().next().is_some() {
                format!("{}: ", excerpt(&error.path().to_string(), 100))
            } else {
                String::new()
            };
            ApiError::invalid(format!("{place}{}.", without_value(&error.inner().to_string())))
        })
    }
}

/// serde quotes what it got, which may be a secret in the wrong field.
fn without_value(complaint: &str) -> String {
    match complaint.rsplit_once(", expected ") {
        Some((_, expected)) if complaint.starts_with("unknown field") => format!("no such field; expected {expected}"),
        Some((_, expected)) => format!("expected {expected}"),
        None => complaint.into(),
    }
}

/// The query's parameters.
pub struct Params<T>(pub T);

impl<S: Sync, T: DeserializeOwned> FromRequestParts<S> for Params<T> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, ApiError> {
        let query = axum::extract::Query::try_from_uri(&parts.uri);
        query
            .map(|query| Self(query.0))
            .map_err(|rejection| ApiError::malformed(format!("{}.", excerpt(&rejection.body_text(), 300))))
    }
}

/// The path's variable parts.
pub struct Id<T = String>(pub T);

impl<S: Sync + Send, T: DeserializeOwned + Send> FromRequestParts<S> for Id<T> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, ApiError> {
        let path = axum::extract::Path::from_request_parts(parts, state).await;
        path.map(|path| Self(path.0)).map_err(|_| ApiError::malformed("The path is not UTF-8."))
    }
}

/// Tells a null from a field that is left out.
pub fn present<'de, D: Deserializer<'de>, T: Deserialize<'de>>(field: D) -> Result<Option<T>, D::Error> {
    T::deserialize(field).map(Some)
}
