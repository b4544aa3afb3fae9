//! The web console. The browser loads one static page, whose script fetches views from here and makes its changes
//! through the admin API.

mod access;
mod activity;
mod approvals;
mod changes;
mod chart;
mod foreign;
mod frame;
mod leases;
mod parts;
mod resources;
mod secrets;
pub mod session;

use std::sync::Arc;

use axum::Router;
use axum::extract::{DefaultBodyLimit, Request, State};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{Html, IntoResponse, Redirect, Response};
use axum::routing::{MethodRouter, delete, get, post};
use http::header::*;
use include_dir::{Dir, include_dir};
use maud::{DOCTYPE, Markup, html};

pub use session::owners_link;

use super::auth::admit;
use super::error::{ApiError, Id};
use crate::app::App;
use crate::token::Role::{self, Issuer, Member, Owner};

pub const ROLES: &[Role] = &[Owner, Member, Issuer];
const OWNERS: &[Role] = &[Owner];
const READERS: &[Role] = &[Owner, Member];
const ISSUERS: &[Role] = &[Owner, Issuer];

static ASSETS: Dir = include_dir!("$CARGO_MANIFEST_DIR/src/admin/console/assets");

const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    base-uri 'none'; form-action 'self'; frame-ancestors 'none'";
const PROTECTIONS: [(HeaderName, &str); 6] = [
    (CONTENT_SECURITY_POLICY, POLICY),
    (X_FRAME_OPTIONS, "DENY"),
    (X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (REFERRER_POLICY, "no-referrer"),
    (CACHE_CONTROL, "no-store"),
    (HeaderName::from_static("cross-origin-opener-policy"), "same-origin"),
];

/// A part of the page.
type View = Result<Html<String>, ApiError>;

fn view(markup: Markup) -> View {
    Ok(Html(markup.into_string()))
}

/// For the admin listener alone: an agent must not reach it through `keyward.internal`.
pub fn router(app: Arc<App>) -> Router {
    let only = |roles, handler: MethodRouter<_>| handler.route_layer(from_fn_with_state((app.clone(), roles), admit));
    let views = Router::new()
        .route("/home", only(ROLES, get(frame::home)))
        .route("/approvals", only(READERS, get(approvals::page)))
        .route("/approvals/{id}", only(READERS, get(approvals::one)))
        .route("/approvals/{id}/body", only(READERS, get(approvals::body)))
        .route("/approvals/{id}/headers", only(READERS, get(approvals::headers)))
        .route("/activity", only(OWNERS, get(activity::page)))
        .route("/activity/{offset}", only(OWNERS, get(activity::record)))
        .route("/access", only(READERS, get(access::page)))
        .route("/secrets", only(READERS, get(secrets::page)))
        .route("/leases", only(ISSUERS, get(leases::page)))
        .route("/changes", only(OWNERS, get(changes::page)))
        .fallback(async || ApiError::not_found("There is no such page."));
    Router::new()
        .route("/", get(async || Redirect::temporary("/console")))
        .route("/console", get(shell))
        .route("/console/", get(shell))
        .route("/console/{page}", get(shell))
        .route("/console/approvals/{id}", get(shell))
        .route("/console/assets/{name}", get(asset))
        .route("/console/session", post(session::begin).merge(only(ROLES, delete(session::end))))
        .nest("/console/view", views)
        .route_layer(from_fn_with_state(app.clone(), protect))
        .layer(DefaultBodyLimit::max(4096))
        .with_state(app)
}

async fn protect(State(app): State<Arc<App>>, request: Request, next: Next) -> Response {
    match session::check_host(&app, request.headers()) {
        Ok(()) => (PROTECTIONS, next.run(request).await).into_response(),
        Err(error) => error.into_response(),
    }
}

async fn asset(Id(name): Id) -> Result<impl IntoResponse, ApiError> {
    let file = ASSETS.get_file(&name).ok_or_else(|| ApiError::not_found("There is no such file."))?;
    let kind = match name.rsplit('.').next() {
        Some("js") => "text/javascript; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        _ => "image/svg+xml",
    };
    Ok(([(CONTENT_TYPE, kind)], file.contents()))
}

pub fn document(body: Markup) -> Response {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { "Keyward" }
                link rel="icon" href="/console/assets/logo.svg";
                @for sheet in ["base", "layout", "pages"] { link rel="stylesheet" href={ "/console/assets/" (sheet) ".css" }; }
            }
            body { (body) }
        }
    };
    (PROTECTIONS, Html(page.into_string())).into_response()
}

async fn shell() -> Response {
    document(html! {
        div #app {}
        main #sign-in .gate hidden {
            (parts::brand())
            h1 { "Sign in" }
            p.quiet { "Run " code { "keyward console" } " for a link, or paste your token." }
            form {
                label { "Token" input type="password" name="token" required autocomplete="current-password" placeholder="kwa_…"; }
                p.error role="alert" {}
                button.primary { "Sign in" }
            }
        }
        dialog #confirm {
            form method="dialog" {
                p {}
                div.actions { button value="" autofocus { "Cancel" } button.danger value="yes" {} }
            }
        }
        dialog #revealed {
            form method="dialog" {
                h2 {}
                pre {}
                p.quiet { "This is recorded under Changes." }
                div.actions { button autofocus { "Close" } }
            }
        }
        div #toast role="status" {}
        noscript { main.gate { "The console needs JavaScript." } }
        script type="module" src="/console/assets/main.js" {}
    })
}
