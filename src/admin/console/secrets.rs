//! Secrets: the inventory. No view holds a value.

use std::sync::Arc;

use axum::Extension;
use axum::extract::State;
use maud::{Markup, html};
use serde_json::json;

use super::frame::Frame;
use super::parts::{Button, Listing, ROWS, ago, empty, foreign, pill};
use super::{View, approvals};
use crate::admin::auth::Actor;
use crate::admin::error::Params;
use crate::admin::inventory::{Entry, entries};
use crate::admin::secrets::{check_storable, is_refreshed};
use crate::admin::subjects::Found;
use crate::admin::wanted::is_wish;
use crate::app::App;
use crate::config::Span;
use crate::policy::{Email, GateScope, Guard};

const MOST_HOSTS: usize = 3;
/// A slower source shows at the next refresh.
const SOURCE_PATIENCE: Span = Span(std::time::Duration::from_millis(40));

pub async fn page(
    State(app): State<Arc<App>>,
    Extension(actor): Extension<Actor>,
    Params(listing): Params<Listing>,
) -> View {
    let mut all = Found::all(&app, &actor).await;
    all.retain(|found| listing.finds(&found.id));
    let shown = listing.of(&all);
    let entries = entries(&app, &actor, shown, SOURCE_PATIENCE).await;
    let (connections, secrets): (Vec<_>, Vec<_>) =
        shown.iter().zip(&entries).partition(|(_, entry)| entry.label.is_some());
    let wishes =
        Vec::from_iter(approvals::pending(&app, &actor).into_iter().filter(|question| is_wish(question)).take(ROWS));
    let content = html! {
        section #wishes {
            @if !wishes.is_empty() { h2 { "Asked for by agents" } }
            div #cards { @for question in &wishes { (approvals::card(&app, &actor, question)) } }
        }
        @if actor.is_owner() {
            form #add .panel.add data-call="POST /secrets" data-body=(json!({ "overwrite": false })) data-done="Stored" {
                label { "Name" input name="key" required pattern="[A-Za-z_][A-Za-z0-9_]*" title="Letters, digits and _" placeholder="STRIPE_KEY" autocomplete="off"; }
                label { "Value" (password("value", true)) }
                button.primary { "Add secret" }
            }
        }
        @for (id, title, rows) in [("stored", "Secrets", secrets), ("connections", "Connections", connections)] {
            section id=(id) {
                @if !rows.is_empty() { h2 { (title) } }
                div.rows { @for (found, entry) in rows { (row(&app, &actor, found, entry)) } }
            }
        }
        @if all.is_empty() { (empty("secrets", "No secrets here", html! { "A stored value is sealed, and no agent can use it until policy says so." })) }
        (listing.pager("secrets", &[], all.len()))
    };
    let about = "What Keyward holds, where it may go, and when it was last used.";
    Frame { app: &app, actor: &actor, title: "Secrets", about }
        .around(listing.search("secrets", &[], "Find by name"), content)
}

fn password(name: &str, is_required: bool) -> Markup {
    html! { input type="password" name=(name) required[is_required] autocomplete="new-password"; }
}

fn row(app: &App, actor: &Actor, found: &Found, entry: &Entry) -> Markup {
    let is_rejected = entry.last_use.as_ref().is_some_and(|last| last.status == Some(401));
    html! {
        div.row.secret id={ "subject-" (entry.key) } {
            div.grow {
                p {
                    strong { (entry.key) } " "
                    @match entry.status {
                        _ if entry.needs_login => (pill("bad", "Needs a sign-in")),
                        "missing" => (pill("bad", "Missing")),
                        _ if is_rejected => (pill("warn", "Rejected at its last use")),
                        "connected" => (pill("good", "Connected")),
                        _ => (pill("good", "Set")),
                    }
                }
                p.quiet {
                    "From " (entry.stored_at)
                    @if let Some(first) = entry.required_by.first() {
                        ". Used by " (first.resource_id) @if entry.required_by.len() > 1 { " and " (entry.required_by.len() - 1) " more" }
                    }
                }
                @if let Some(problem) = entry.problem.as_ref().filter(|_| entry.needs_login || found.subject.as_ref().is_some_and(|own| own.source.is_some() || own.stays_here())) {
                    p.error { (foreign(problem)) }
                }
            }
            (facts(found, entry))
            div.actions { @if actor.is_owner() && check_storable(&found.policy, &entry.key).is_ok() { (actions(app, found, entry)) } }
        }
    }
}

fn facts(found: &Found, entry: &Entry) -> Markup {
    html! {
        dl {
            dt { "Last use" }
            dd {
                @match &entry.last_use {
                    Some(last) => span title=(last.detail) { (ago(last.at)) ", by " (last.agent) },
                    None => span.quiet { "Never" },
                }
            }
            @if let Some(hosts) = entry.hosts.as_ref().filter(|hosts| !hosts.list.is_empty()) {
                dt { "Guard" }
                dd {
                    (Vec::from_iter(hosts.list.iter().take(MOST_HOSTS).map(ToString::to_string)).join(", "))
                    @if hosts.list.len() > MOST_HOSTS { " and " (hosts.list.len() - MOST_HOSTS) " more" }
                    span.quiet { @match found.guard() { Guard::Off => "; goes anywhere else too", Guard::Ask => "; elsewhere it asks", Guard::Deny => "; nowhere else" } }
                }
            }
            @if let Some(gate) = &entry.gate {
                dt { "Gate" }
                dd {
                    (Vec::from_iter(gate.approvers.iter().map(Email::to_string)).join(", "))
                    span.quiet { @if gate.scope == GateScope::Use { "; each use" } @else { "; each conversation" } }
                }
            }
        }
    }
}

fn actions(app: &App, found: &Found, entry: &Entry) -> Markup {
    let (key, stored) = (&entry.key, app.vault.get(&entry.key));
    let bundle = stored.as_ref().filter(|secret| secret.value.is_bundle());
    let (call, body) = match bundle {
        Some(_) => (format!("PATCH /secrets/{key}"), None),
        None => ("POST /secrets".into(), Some(json!({ "key": key }))),
    };
    let is_signed_in = entry.needs_login || bundle.is_some_and(|secret| is_refreshed(&found.policy, key, secret));
    html! {
        @if !is_signed_in {
            button type="button" data-open={ "replace-" (key) } { @if stored.is_some() { "Replace" } @else { "Set" } }
            dialog id={ "replace-" (key) } {
                form data-call=(call) data-body=[body] data-version=[bundle.map(|secret| secret.version)] data-done="Stored" {
                    h2 { (key) }
                    @match bundle {
                        Some(secret) => {
                            p.quiet { "A variable that you leave empty stays as it is." }
                            @for name in secret.value.variables() { label { (name) (password(&format!("variables.{name}"), false)) } }
                        }
                        None => label { "New value" (password("value", true)) },
                    }
                    p.error role="alert" {}
                    div.actions { button type="button" data-close { "Cancel" } button.primary { "Store" } }
                }
            }
        }
        @if entry.revealable { button type="button" data-reveal=(key) { "Reveal" } }
        @if stored.is_some() {
            @let confirm = Some(format!("Remove {key}? Requests that need it will be refused. For 30 days, `keyward secret restore` brings it back."));
            (Button { label: "Remove", call: format!("DELETE /secrets/{key}"), class: "deny", confirm, done: Some("Removed"), body: None })
        }
    }
}
