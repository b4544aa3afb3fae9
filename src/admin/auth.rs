//! Who is calling the admin API.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;
use http::header::AUTHORIZATION;
use http::{HeaderMap, StatusCode};

use super::error::ApiError;
use crate::crypto::{Digest, new_token, sha256};
use crate::home::{Home, PRIVATE, write_atomically};

const VARIABLE: &str = "KEYWARD_OWNER_TOKEN";
const SHORTEST: usize = 16;

/// From the environment, else from `state/owner.token`, which the first start writes.
pub fn owner_token(home: &Home) -> Result<String> {
    let path = home.state("owner.token");
    let (source, token) = match std::env::var(VARIABLE) {
        Ok(token) => (VARIABLE.into(), token),
        Err(_) => {
            if !path.exists() {
                write_atomically(&path, format!("{}\n", new_token("kwa")).as_bytes(), PRIVATE)?;
            }
            (
                path.display().to_string(),
                std::fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))?,
            )
        }
    };
    ensure!(token.trim().len() >= SHORTEST, "the owner's token in {source} must be at least {SHORTEST} characters");
    Ok(token.trim().into())
}

pub async fn require_owner(
    State(owners): State<Arc<[Digest]>>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    // Comparing digests takes a time that says nothing about the token.
    if token(request.headers()).is_some_and(|token| owners.contains(&sha256(token))) {
        return Ok(next.run(request).await);
    }
    Err(ApiError::new(StatusCode::UNAUTHORIZED, "unauthorized", "Send a valid token as `Authorization: Bearer TOKEN`."))
}

fn token(headers: &HeaderMap) -> Option<&str> {
    let text = |name: &str| headers.get(name)?.to_str().ok();
    let bearer = text(AUTHORIZATION.as_str())
        .and_then(|value| value.split_once(' '))
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    bearer.map(|(_, token)| token).or(text("x-intentic-control")).map(str::trim)
}
