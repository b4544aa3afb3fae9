//! Access: what one scope may use, and where each setting comes from.

use std::sync::Arc;

use axum::Extension;
use axum::extract::State;
use maud::{Markup, html};
use serde::Deserialize;
use serde_json::json;

use super::frame::Frame;
use super::parts::{Button, Listing, address, empty, number, pill, segment};
use super::{View, resources};
use crate::admin::access::{self, Access, Connector, Switched};
use crate::admin::auth::Actor;
use crate::admin::error::{ApiError, Id, Params};
use crate::app::App;
use crate::policy::{Action, Level, Policy, Scope};

const MOST_SCOPES: usize = 24;

#[derive(Deserialize)]
pub struct Wanted {
    scope: Option<Scope>,
    /// Part of a scope's name.
    #[serde(default)]
    find: String,
    connector: Option<String>,
    resource: Option<String>,
}

/// One scope, as one person sees it.
pub struct Place<'a> {
    pub actor: &'a Actor,
    pub policy: &'a Policy,
    pub scope: &'a Scope,
}

pub async fn page(
    State(app): State<Arc<App>>,
    Extension(actor): Extension<Actor>,
    Params(wanted): Params<Wanted>,
    Params(listing): Params<Listing>,
) -> View {
    let scope = wanted.scope.or(actor.holder.org.clone().map(Scope::Org)).unwrap_or_default();
    let access = access::show(State(app.clone()), Extension(actor.clone()), Id(scope.to_string())).await?.0;
    let policy = app.policy.current();
    let place = Place { actor: &actor, policy: &policy, scope: &scope };
    let details = match (&wanted.connector, &wanted.resource) {
        (Some(id), _) => {
            access.connectors.iter().find(|connector| connector.switch.id == *id).map(|own| place.tools(own))
        }
        (None, Some(id)) => resources::one(&place, id),
        (None, None) => Some(place.overview(&access, &listing)),
    };
    let details = details.ok_or_else(|| ApiError::not_found("There is no such connector or resource."))?;
    let find = html! {
        form.search action="/console/access" role="search" {
            input type="hidden" name="scope" value=(scope);
            input type="search" name="find" value=(wanted.find) placeholder="Find an org, team or agent" aria-label="Find an org, team or agent";
        }
    };
    let about = "What each org, team and agent may use. The narrowest setting wins.";
    Frame { app: &app, actor: &actor, title: "Access", about }
        .around(find, html! { (place.scopes(&wanted.find)) (details) })
}

pub fn scope_link(scope: &Scope, is_current: bool) -> Markup {
    let (text, href) = (scope.to_string(), address("access", &[("scope", &scope.to_string())]));
    html! {
        a href=(href) aria-current=[is_current.then_some("true")] {
            @match text.split_once(':') { Some((kind, name)) => { span.quiet { (kind) } " " (name) } None => "Instance" }
        }
    }
}

impl Place<'_> {
    pub fn address(&self, more: &[(&str, &str)]) -> String {
        address("access", &[&[("scope", &*self.scope.to_string())], more].concat())
    }

    pub fn may_set(&self) -> bool {
        self.actor.may_set(self.policy, self.scope)
    }

    /// Where a setting comes from.
    pub fn caption(&self, source: Option<&Scope>, is_written: bool) -> Markup {
        html! {
            @match source {
                _ if is_written => span.here { "Set here" },
                Some(source) if source == self.scope => "Follows a connection or a switch of this scope",
                Some(source) => { "Inherited from " (source) }
                None => "Not set anywhere",
            }
        }
    }

    /// The way here, and the scopes just below or those that were searched for.
    fn scopes(&self, find: &str) -> Markup {
        let (tree, search) = (&self.policy.scopes, Listing { q: find.into(), skip: 0 });
        let way = Vec::from_iter(tree.get(self.scope).into_iter().flat_map(|level| tree.chain(level)));
        let is_listed = |level: &&Level| match find.trim() {
            "" => tree.chain(level).nth(1).is_some_and(|parent| parent.scope == *self.scope),
            _ => search.finds(&level.scope.to_string()),
        };
        let listed = Vec::from_iter(
            tree.levels().iter().filter(is_listed).filter(|level| self.actor.sees(self.policy, &level.scope)),
        );
        html! {
            section.panel.scopes {
                nav.way aria-label="Scope" { @for level in way.iter().rev() { (scope_link(&level.scope, level.scope == *self.scope)) } }
                @if !listed.is_empty() || !find.is_empty() {
                    div.chips {
                        @for level in listed.iter().take(MOST_SCOPES) { (scope_link(&level.scope, false)) }
                        @if listed.len() > MOST_SCOPES { span.quiet { "and " (number(listed.len() - MOST_SCOPES)) " more" } }
                        @if listed.is_empty() { span.quiet { "No scope has such a name." } }
                    }
                }
            }
        }
    }

    fn overview(&self, access: &Access, listing: &Listing) -> Markup {
        let (set, unset): (Vec<_>, Vec<_>) =
            access.connectors.iter().partition(|own| own.switch.source_scope.is_some());
        html! {
            section #connectors {
                h2 { "Connectors" }
                @if !self.may_set() { p.quiet { "A member sets switches only within their own org." } }
                div.rows { @for connector in &set { (self.connector(connector)) } }
                @if set.is_empty() { (empty("access", "Nothing is switched on", html! { "Add a connection to the policy, or switch on a connector that needs no key." })) }
                details #unset .more { summary { (unset.len()) " more, which are off" } div.rows { @for connector in unset { (self.connector(connector)) } } }
            }
            section #granted {
                @if !access.secrets.is_empty() {
                    h2 { "Granted secrets" }
                    div.rows {
                        @for (name, source) in &access.secret_scopes {
                            div.row { div.grow { p { strong { (name) } } p.quiet { (self.caption(Some(source), source == self.scope)) } } }
                        }
                    }
                }
            }
            (resources::list(self, &access.resources, listing))
        }
    }

    fn connector(&self, connector: &Connector) -> Markup {
        let (id, card) = (&connector.switch.id, self.policy.card(&connector.switch.id).ok());
        let off = connector.tools.iter().filter(|tool| connector.switch.enabled && !tool.enabled).count();
        let title = html! {
            a.opens href=(self.address(&[("connector", id)])) { strong { (id) } } " "
            @match &connector.connection {
                Some(login) if login != id => (pill("", login)),
                None if connector.switch.enabled && card.as_ref().is_some_and(|card| !card.variables.is_empty()) => (pill("warn", "No login")),
                _ => {}
            }
            @if off > 0 { " " (pill("warn", format!("{off} of {} tools off", connector.tools.len()))) }
            @if let Some(card) = card { " " span.about.quiet { (card.description) } }
        };
        self.switch(id, title, &connector.switch, true)
    }

    fn switch(&self, item: &str, title: Markup, switch: &Switched, can_matter: bool) -> Markup {
        let reset = format!("DELETE /bindings?scope={}&item={}", segment(self.scope), segment(item));
        html! {
            div.row id={ "item-" (item) } {
                div.grow { p { (title) } p.quiet { (self.caption(switch.source_scope.as_ref(), switch.overlay.is_some())) } }
                @if switch.overlay.is_some() && self.may_set() { (Button { label: "Reset", call: reset, class: "link", ..Button::default() }) }
                button.switch type="button" role="switch" aria-checked=(switch.enabled) aria-label=(item) disabled[!self.may_set() || !can_matter]
                    data-call="PUT /bindings" data-body=(json!({ "scope": self.scope, "item": item, "enabled": !switch.enabled })) {}
            }
        }
    }

    fn tools(&self, connector: &Connector) -> Markup {
        let Switched { id, enabled, .. } = &connector.switch;
        let subjects = self.policy.subjects();
        let is_usable = |login: &str| self.policy.login_for(self.scope, id, login).is_ok();
        let logins = Vec::from_iter(subjects.iter().filter(|login| login.connector() == id && is_usable(&login.id)));
        let rules = self
            .policy
            .scopes
            .get(self.scope)
            .ok()
            .and_then(|level| self.policy.reach_of(level).login(id)?.connection.as_ref());
        let rule = |name: &str| rules?.rules.list().iter().find(|placed| placed.rule.name.as_deref() == Some(name));
        // A switch makes no difference to a rule that denies, so those come last.
        let mut tools = Vec::from_iter(&connector.tools);
        tools.sort_by_key(|tool| rule(&tool.id).map(|placed| placed.rule.action));
        html! {
            section #connector { h2 { a href=(self.address(&[])) { "Connectors" } " / " (id) } div.rows { (self.connector(connector)) } }
            section #logins {
                @if !logins.is_empty() {
                    h2 { "Logins" }
                    div.rows {
                        @for login in logins {
                            div.row {
                                div.grow {
                                    p { strong { (login.id) } }
                                    p.quiet { @if let Some(own) = &login.connection { "Owned by " (own.owner) } @if let Some(name) = &login.secret { ", with the secret " (name) } }
                                }
                                @if connector.connection.as_deref() == Some(&login.id) { (pill("good", "In use")) } @else if self.may_set() {
                                    @let body = json!({ "scope": self.scope, "item": id, "enabled": enabled, "connection": login.id });
                                    (Button { label: "Use here", call: "PUT /bindings".into(), body: Some(body), ..Button::default() })
                                }
                            }
                        }
                    }
                }
            }
            section #tools {
                @if !connector.tools.is_empty() {
                    h2 { "Tools" }
                    p.quiet { "A tool that is on follows its rule. One that is off is refused." }
                    div.rows {
                        @for tool in tools {
                            @let title = html! {
                                strong { (tool.id) }
                                @if let Some(placed) = rule(&tool.id) {
                                    " " @match placed.rule.action {
                                        Action::Allow => (pill("good", "Allows")),
                                        Action::Ask => (pill("warn", "Asks")),
                                        Action::Deny => (pill("bad", "Denies")),
                                    }
                                    " " span.about.quiet { (placed.rule.why.as_deref().unwrap_or_default()) }
                                }
                            };
                            (self.switch(&format!("{id}.{}", tool.id), title, tool, *enabled))
                        }
                    }
                }
            }
        }
    }
}
