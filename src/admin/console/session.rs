//! Signing a browser in, and telling its requests from those that another site has it make.

use std::sync::Arc;

use axum::extract::State;
use axum::response::IntoResponse;
use axum::{Extension, Json};
use http::header::{COOKIE, HOST, SET_COOKIE};
use http::{HeaderMap, StatusCode};
use schemars::JsonSchema;
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::ROLES;
use crate::admin::auth::{Actor, owner_token};
use crate::admin::error::{ApiError, Sent};
use crate::admin::{Answer, ok};
use crate::app::App;
use crate::crypto::{Digest, sha256};
use crate::net::{Origin, Scheme};
use crate::pass::{SESSION_LIFE, Session};

/// It holds the session's key. Another site cannot add a header without leave, which is never given.
const HEADER: &str = "x-keyward-console";

/// Two servers on one host would share a cookie of one name.
fn cookie_name(app: &App) -> String {
    let admin = &app.settings.admin;
    format!("keyward_{}", admin.advertise.as_ref().map_or(admin.listen.0.port(), |url| url.origin.port))
}

fn set_cookie(app: &App, value: &str, seconds: u64) -> [(http::HeaderName, String); 1] {
    let secure = if app.settings.admin.url().starts_with("https:") { "; Secure" } else { "" };
    [(
        SET_COOKIE,
        format!("{}={value}; Max-Age={seconds}; Path=/; HttpOnly; SameSite=Strict{secure}", cookie_name(app)),
    )]
}

/// A stranger's name that has been pointed at this address (DNS rebinding) is not served.
pub fn check_host(app: &App, headers: &HeaderMap) -> Result<(), ApiError> {
    let named = headers.get(HOST).and_then(|host| Origin::parse(Scheme::Http, host.to_str().ok()?).ok());
    let advertised = app.settings.admin.advertise.as_ref().map(|url| url.origin.host());
    if named.is_some_and(|named| named.ip().is_some() || [Some("localhost"), advertised].contains(&Some(named.host())))
    {
        return Ok(());
    }
    let message = "The console answers at an IP address, at localhost, and at the name in `[admin] advertise`.";
    Err(ApiError::new(StatusCode::MISDIRECTED_REQUEST, "host_mismatch", message))
}

fn check_origin(app: &App, headers: &HeaderMap) -> Result<(), ApiError> {
    if !headers.contains_key(HEADER) || headers.get("sec-fetch-site").is_some_and(|site| site != "same-origin") {
        return Err(ApiError::forbidden("Only the console's own pages may do this."));
    }
    check_host(app, headers)
}

pub fn presented(app: &App, headers: &HeaderMap) -> Result<Option<Session>, ApiError> {
    let Some(key) = headers.get(HEADER).and_then(|key| key.to_str().ok()) else { return Ok(None) };
    check_origin(app, headers)?;
    let pairs = headers.get_all(COOKIE).iter().filter_map(|list| list.to_str().ok()).flat_map(|list| list.split(';'));
    // One that another port has planted under a longer path comes first.
    let cookie = Vec::from_iter(pairs)
        .into_iter()
        .rev()
        .filter_map(|pair| pair.trim().split_once('='))
        .find(|(name, _)| *name == cookie_name(app));
    Ok(cookie.map(|(_, cookie)| Session { cookie: cookie.into(), key: key.into() }))
}

/// The code is in the fragment, which no server or log sees.
async fn link_for(app: &App, token_hash: &Digest) -> anyhow::Result<String> {
    Ok(format!("{}/console#{}", app.settings.admin.url(), app.passes.new_link(token_hash).await?))
}

pub async fn owners_link(app: &App) -> anyhow::Result<String> {
    link_for(app, &sha256(owner_token(&app.home)?)).await
}

#[derive(Serialize, JsonSchema)]
pub struct Link {
    url: String,
}

pub async fn link(State(app): State<Arc<App>>, Extension(actor): Extension<Actor>) -> Answer<Link> {
    let url = match (&*actor.holder.id, &actor.session) {
        (_, Some(_)) => return Err(ApiError::forbidden("A session cannot prolong itself; a link needs a token.")),
        // The command line's own token would end with this process.
        ("owner", None) => owners_link(&app).await?,
        (_, None) => link_for(&app, &actor.token_hash).await?,
    };
    Ok(Json(Link { url }))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "lowercase")]
pub enum Proof {
    Token(SecretString),
    Link(SecretString),
}

pub async fn begin(
    State(app): State<Arc<App>>,
    headers: HeaderMap,
    Sent(proof): Sent<Proof>,
) -> Result<impl IntoResponse, ApiError> {
    check_origin(&app, &headers)?;
    let (token_hash, complaint) = match proof {
        Proof::Token(token) => {
            (Some(sha256(token.expose_secret().trim())), "That token is unknown, or has been revoked.")
        }
        Proof::Link(code) => {
            (app.passes.spend_link(code.expose_secret()).await?, "That link has been used, or has expired.")
        }
    };
    let known = token_hash.and_then(|hash| Some((hash, app.tokens.find(&hash)?)));
    let (token_hash, holder) = known.ok_or_else(|| ApiError::unauthorized(complaint))?;
    if !ROLES.contains(&holder.role) {
        return Err(ApiError::forbidden("That token is for a program, and does not open the console."));
    }
    let Session { cookie, key } = app.passes.new_session(&token_hash).await?;
    Ok((set_cookie(&app, &cookie, SESSION_LIFE.0.as_secs()), Json(json!({ "key": key }))))
}

pub async fn end(
    State(app): State<Arc<App>>,
    Extension(actor): Extension<Actor>,
) -> Result<impl IntoResponse, ApiError> {
    if let Some(session) = &actor.session {
        app.passes.end(session).await?;
    }
    Ok((set_cookie(&app, "", 0), ok()))
}
