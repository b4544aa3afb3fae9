//! The admin API: what owners, control planes and the command line call.

mod access;
mod approvals;
mod auth;
pub(crate) mod console;
mod documents;
mod error;
mod events;
mod explain;
mod generate;
mod guards;
mod history;
mod import;
mod inventory;
mod leases;
mod logins;
mod metrics;
mod openapi;
mod routes;
mod rules;
mod runs;
mod secrets;
mod server;
mod sight;
mod subjects;
mod tables;
mod tokens;
mod wanted;

use std::io;
use std::net::TcpListener;
use std::sync::Arc;

use axum::extract::{DefaultBodyLimit, Request};
use axum::middleware::{Next, from_fn, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::{Json, Router};
use futures_util::FutureExt;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use rustls::ServerConfig;
use schemars::JsonSchema;
use serde::Serialize;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

pub(crate) use access::{Access, Switched};
pub(crate) use auth::{OWNER_VARIABLE, owner_token};
pub(crate) use documents::Documents;
pub(crate) use explain::Explanation;
pub(crate) use generate::Format;
pub(crate) use import::Imported;
pub(crate) use leases::Issued;
pub(crate) use logins::Begun;
pub use routes::{Route, routes};
pub(crate) use runs::{Counted, Ended, Needs};

use self::error::ApiError;
use crate::app::App;
use crate::lease::Lease;
use crate::net::{Acceptor, Io};
use crate::quota::Quota;
use crate::settings::Limits;

const MOST_CONNECTIONS: usize = 1024;

type Answer<T = Done> = Result<Json<T>, ApiError>;

pub(crate) fn router(app: Arc<App>) -> Router {
    let add = |router: Router<_>, Route { path, roles, handler, .. }| match roles {
        Some(roles) => router.route(&path, handler.route_layer(from_fn_with_state((app.clone(), roles), auth::admit))),
        None => router.route(&path, handler),
    };
    routes()
        .into_iter()
        .fold(Router::new(), add)
        .fallback(async || ApiError::not_found("There is no such route."))
        .method_not_allowed_fallback(async || ApiError::wrong_method())
        .layer(from_fn(run_to_the_end))
        .layer(DefaultBodyLimit::max(app.settings.limits.admin_request.0))
        .with_state(app)
}

#[derive(Serialize, JsonSchema)]
struct Done {
    ok: bool,
}

fn ok() -> Json<Done> {
    Json(Done { ok: true })
}

/// A caller that hangs up must not leave a write in the store but not in force. An agent's call stays on its worker,
/// where a flood of them does not hold up the owners'.
async fn run_to_the_end(request: Request, next: Next) -> Response {
    if request.method().is_safe() {
        return next.run(request).await;
    }
    // It goes on counting against an agent that has hung up.
    let claim = request.extensions().get::<Arc<Lease>>().map(|lease| lease.requests.take_one(usize::MAX));
    tokio::spawn(next.run(request).inspect(|_| drop(claim)))
        .await
        .unwrap_or_else(|error| ApiError::from(anyhow::Error::new(error)).into_response())
}

/// Ends only if the listener dies.
pub(crate) async fn serve(
    socket: TcpListener,
    tls: Option<Arc<ServerConfig>>,
    router: Router,
    limits: Limits,
) -> io::Result<()> {
    let (acceptor, open) = (Acceptor::new(socket)?, Quota::default());
    loop {
        let (tcp, _) = acceptor.accept().await?;
        let Some(seat) = open.take_one(MOST_CONNECTIONS) else { continue };
        let (tls, service) = (tls.clone(), TowerToHyperService::new(router.clone()));
        tokio::spawn(async move {
            let _seat = seat;
            let mut io: Io = Box::new(tcp);
            if let Some(config) = tls {
                io = Box::new(
                    timeout(limits.handshake_timeout.0, TlsAcceptor::from(config).accept(io)).await.ok()?.ok()?,
                );
            }
            let mut builder = http1::Builder::new();
            builder
                .timer(TokioTimer::new())
                .header_read_timeout(limits.head_timeout.0)
                .max_header_size(limits.request_head.0);
            builder.serve_connection(TokioIo::new(io), service).await.ok()
        });
    }
}
