//! Every route, with the roles that may call it. Nothing else can add one, so none is left without a guard.

use std::sync::Arc;

use axum::Extension;
use axum::extract::DefaultBodyLimit;
use axum::handler::Handler;
use axum::routing::{MethodFilter, MethodRouter, on};
use http::Method;
use schemars::SchemaGenerator;

use super::openapi::{self, Described, Operation};
use super::{
    access, approvals, console, documents, events, explain, generate, guards, history, import, inventory, leases,
    logins, metrics, rules, runs, secrets, server, tables, tokens, wanted,
};
use crate::app::App;
use crate::policy::Section;
use crate::token::Role::{self, *};

pub struct Route {
    pub method: Method,
    pub path: String,
    /// `None` needs no token.
    pub(super) roles: Option<&'static [Role]>,
    pub(super) handler: MethodRouter<Arc<App>>,
    pub(super) operation: fn(&mut SchemaGenerator) -> Operation,
}

fn route<T: 'static, A, H: Handler<T, Arc<App>> + Described<A>>(
    method: Method,
    path: &str,
    roles: Option<&'static [Role]>,
    handler: H,
) -> Route {
    let handler =
        MethodFilter::try_from(method.clone()).map_or_else(|_| MethodRouter::new(), |filter| on(filter, handler));
    Route { method, path: path.into(), roles, handler, operation: H::operation }
}

impl Route {
    /// In place of `limits.admin_request`.
    fn taking(self, bytes: usize) -> Self {
        Self { handler: self.handler.layer(DefaultBodyLimit::max(bytes)), ..self }
    }
}

pub fn routes() -> Vec<Route> {
    const OWNERS: Option<&[Role]> = Some(&[Owner]);
    const MONITORS: Option<&[Role]> = Some(&[Owner, Monitor]);
    const ISSUERS: Option<&[Role]> = Some(&[Owner, Issuer]);
    const APPROVERS: Option<&[Role]> = Some(&[Owner, Member, Relay]);
    const READERS: Option<&[Role]> = Some(&[Owner, Member]);
    const READERS_AND_AGENTS: Option<&[Role]> = Some(&[Owner, Member, Agent]);
    const OWNERS_AND_AGENTS: Option<&[Role]> = Some(&[Owner, Agent]);
    let mut routes = vec![
        route(Method::GET, "/healthz", None, server::health),
        route(Method::GET, "/readyz", None, server::ready),
        route(Method::GET, "/ca.pem", None, server::ca),
        route(Method::GET, "/openapi.json", None, openapi::document),
        route(Method::GET, "/me", Some(&[Agent]), rules::me),
        route(Method::POST, "/explain", READERS_AND_AGENTS, explain::explain),
        route(Method::GET, "/changes", OWNERS, history::changes),
        route(Method::GET, "/audit", OWNERS, history::audit),
        route(Method::GET, "/status", MONITORS, server::status),
        route(Method::GET, "/metrics", MONITORS, metrics::metrics),
        route(Method::POST, "/key/rotate", OWNERS, server::rotate_key),
        route(Method::POST, "/ca/rotate", OWNERS, server::rotate_ca),
        route(Method::GET, "/policy", OWNERS, documents::pull),
        route(Method::PUT, "/policy", OWNERS, documents::push).taking(documents::LARGEST),
        route(Method::PUT, "/suspensions/{target}", OWNERS, server::suspend),
        route(Method::DELETE, "/suspensions/{target}", OWNERS, server::resume),
        route(Method::GET, "/secrets", READERS_AND_AGENTS, secrets::list),
        route(Method::POST, "/secrets", OWNERS, secrets::set),
        route(Method::GET, "/secrets/{key}", READERS_AND_AGENTS, secrets::show),
        route(Method::PATCH, "/secrets/{key}", OWNERS, secrets::patch),
        route(Method::POST, "/secrets/{key}/restore", OWNERS, secrets::restore),
        route(Method::DELETE, "/secrets/{key}", OWNERS, secrets::remove),
        route(Method::POST, "/secrets/generate", OWNERS_AND_AGENTS, generate::generate),
        route(Method::POST, "/secrets/import", OWNERS, import::import).taking(import::LARGEST),
        route(Method::POST, "/secrets/wanted", Some(&[Agent]), wanted::ask),
        // The token in the path is all that these two need.
        route(Method::GET, "/secrets/wanted/{token}", None, wanted::form),
        route(Method::POST, "/secrets/wanted/{token}", None, wanted::supply),
        route(Method::GET, "/secrets/inventory", READERS, inventory::inventory),
        route(Method::POST, "/secrets/reveal", OWNERS, secrets::reveal),
        route(Method::PUT, "/secrets/{key}/grants/{scope}", OWNERS, secrets::grant::<true>),
        route(Method::DELETE, "/secrets/{key}/grants/{scope}", OWNERS, secrets::grant::<false>),
        route(Method::GET, "/secrets/gates", READERS_AND_AGENTS, guards::gates),
        route(Method::PUT, "/secrets/gates/{subject}", OWNERS, guards::set_gate),
        route(Method::DELETE, "/secrets/gates/{subject}", OWNERS, guards::remove_gate),
        route(Method::GET, "/secrets/hosts", READERS_AND_AGENTS, guards::guards),
        route(Method::PUT, "/secrets/hosts/{subject}", OWNERS_AND_AGENTS, guards::set_guard),
        route(Method::GET, "/secrets/policy/{subject}", READERS_AND_AGENTS, rules::show),
        route(Method::PUT, "/secrets/policy/{subject}", OWNERS, rules::put),
        route(Method::POST, "/secrets/request", OWNERS_AND_AGENTS, guards::request),
        route(Method::POST, "/logins", OWNERS, logins::begin),
        route(Method::POST, "/logins/{id}", OWNERS, logins::finish),
        route(Method::PUT, "/bindings", READERS, access::bind),
        route(Method::DELETE, "/bindings", READERS, access::unbind),
        route(Method::PUT, "/resources/{id}/access/{scope}", READERS, access::set_row),
        route(Method::DELETE, "/resources/{id}/access/{scope}", READERS, access::remove_row),
        route(Method::GET, "/access/{scope}", READERS, access::show),
        route(Method::GET, "/leases", ISSUERS, leases::list),
        route(Method::POST, "/leases", Some(&[Owner, Issuer, Agent]), leases::issue),
        route(Method::DELETE, "/leases", ISSUERS, leases::revoke_labelled),
        route(Method::PATCH, "/leases/{id}", ISSUERS, leases::renew),
        route(Method::DELETE, "/leases/{id}", ISSUERS, leases::revoke),
        route(Method::GET, "/runs/needs", ISSUERS, runs::needs),
        route(Method::POST, "/runs", ISSUERS, runs::start),
        route(Method::DELETE, "/runs/{id}", ISSUERS, runs::end),
        route(Method::GET, "/approvals", APPROVERS, approvals::list),
        route(Method::GET, "/approvals/{id}", Some(&[Owner, Member, Relay, Agent]), approvals::show),
        route(Method::GET, "/approvals/{id}/body", APPROVERS, approvals::body),
        route(Method::POST, "/approvals/{id}", APPROVERS, approvals::answer),
        route(Method::GET, "/releases", OWNERS, approvals::releases),
        route(Method::DELETE, "/releases/{id}", OWNERS, approvals::revoke),
        route(Method::GET, "/events", APPROVERS, events::stream),
        route(Method::POST, "/console/links", Some(console::ROLES), console::session::link),
        route(Method::GET, "/tokens", OWNERS, tokens::list),
        route(Method::POST, "/tokens", OWNERS, tokens::issue),
        route(Method::DELETE, "/tokens/{id}", OWNERS, tokens::revoke),
    ];
    for section in
        [Section::Connections, Section::Connectors, Section::Orgs, Section::Teams, Section::Agents, Section::Resources]
    {
        let (all, one) = (format!("/{}", section.name()), format!("/{}/{{id}}", section.name()));
        let writers = if section == Section::Resources { READERS } else { OWNERS };
        let of_section = [
            route(Method::GET, &all, READERS, tables::list),
            route(Method::GET, &one, READERS, tables::show),
            route(Method::PUT, &one, writers, tables::put),
            route(Method::DELETE, &one, OWNERS, tables::remove),
        ];
        routes.extend(of_section.map(|route| Route { handler: route.handler.layer(Extension(section)), ..route }));
    }
    routes
}
