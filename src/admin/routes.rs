//! Every route, with the roles that may call it. Nothing else can add one, so none is left without a guard.

use std::sync::Arc;

use axum::handler::Handler;
use axum::routing::{MethodFilter, MethodRouter, on};
use http::Method;

use super::{approvals, events, leases, secrets, server, tokens};
use crate::app::App;
use crate::token::Role::{self, *};

pub struct Route {
    pub method: Method,
    pub path: &'static str,
    /// `None` needs no token.
    pub(super) roles: Option<&'static [Role]>,
    pub(super) handler: MethodRouter<Arc<App>>,
}

fn route<T: 'static>(
    method: Method,
    path: &'static str,
    roles: Option<&'static [Role]>,
    handler: impl Handler<T, Arc<App>>,
) -> Route {
    let handler =
        MethodFilter::try_from(method.clone()).map_or_else(|_| MethodRouter::new(), |filter| on(filter, handler));
    Route { method, path, roles, handler }
}

pub fn routes() -> Vec<Route> {
    const OWNERS: Option<&[Role]> = Some(&[Owner]);
    const ISSUERS: Option<&[Role]> = Some(&[Owner, Issuer]);
    const APPROVERS: Option<&[Role]> = Some(&[Owner, Member, Relay]);
    vec![
        route(Method::GET, "/healthz", None, server::health),
        route(Method::GET, "/ca.pem", None, server::ca),
        route(Method::GET, "/status", OWNERS, server::status),
        route(Method::PUT, "/suspensions/{target}", OWNERS, server::suspend),
        route(Method::DELETE, "/suspensions/{target}", OWNERS, server::resume),
        route(Method::GET, "/secrets", Some(&[Owner, Member]), secrets::list),
        route(Method::POST, "/secrets", OWNERS, secrets::set),
        route(Method::DELETE, "/secrets/{key}", OWNERS, secrets::remove),
        route(Method::GET, "/leases", ISSUERS, leases::list),
        route(Method::POST, "/leases", ISSUERS, leases::issue),
        route(Method::DELETE, "/leases", ISSUERS, leases::revoke_labelled),
        route(Method::PATCH, "/leases/{id}", ISSUERS, leases::renew),
        route(Method::DELETE, "/leases/{id}", ISSUERS, leases::revoke),
        route(Method::GET, "/approvals", APPROVERS, approvals::list),
        route(Method::GET, "/approvals/{id}", APPROVERS, approvals::show),
        route(Method::GET, "/approvals/{id}/body", APPROVERS, approvals::body),
        route(Method::POST, "/approvals/{id}", APPROVERS, approvals::answer),
        route(Method::GET, "/releases", OWNERS, approvals::releases),
        route(Method::DELETE, "/releases/{id}", OWNERS, approvals::revoke),
        route(Method::GET, "/events", APPROVERS, events::stream),
        route(Method::GET, "/tokens", OWNERS, tokens::list),
        route(Method::POST, "/tokens", OWNERS, tokens::issue),
        route(Method::DELETE, "/tokens/{id}", OWNERS, tokens::revoke),
    ]
}
