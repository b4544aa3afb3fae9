//! Leases, and the kill switch.

use std::sync::Arc;

use axum::Extension;
use axum::extract::State;
use maud::{Markup, html};

use super::View;
use super::frame::Frame;
use super::parts::{Button, Listing, ago, empty, foreign, number, pill, segment};
use crate::admin::auth::Actor;
use crate::admin::error::Params;
use crate::app::App;
use crate::lease::{Lease, Terms};

pub async fn page(
    State(app): State<Arc<App>>,
    Extension(actor): Extension<Actor>,
    Params(listing): Params<Listing>,
) -> View {
    let leases = app.leases.list(|Lease { id, terms, .. }| {
        [id, &terms.agent, &terms.conversation_id]
            .into_iter()
            .chain(terms.labels.values())
            .any(|name| listing.finds(name))
    });
    let content = html! {
        @if actor.is_owner() { (kill_switch(&app)) }
        section #live {
            div.heading { h2 { (number(leases.len())) " live" } (listing.search("leases", &[], "Agent, conversation or label")) }
            div.rows { @for lease in listing.of(&leases) { (row(&app, &actor, lease)) } }
            @if leases.is_empty() { (empty("leases", "No live leases", html! { code { "keyward run" } " and " code { "keyward env" } " make one for each sandbox." })) }
            (listing.pager("leases", &[], leases.len()))
        }
    };
    let about = "Each sandbox's token for the proxy. Revoking one ends its streams and its questions.";
    Frame { app: &app, actor: &actor, title: "Leases", about }.around(html! {}, content)
}

pub fn resume(target: &str) -> Button<'static> {
    Button {
        label: "Resume",
        call: format!("DELETE /suspensions/{}", segment(target)),
        done: Some("Resumed"),
        ..Button::default()
    }
}

fn suspend(label: &'static str, target: &str, class: &'static str) -> Button<'static> {
    let whom = if target == "instance" { "every agent" } else { target };
    let confirm =
        Some(format!("Stop {whom}? Its requests are refused, and its open streams end, until you resume it."));
    Button {
        label,
        call: format!("PUT /suspensions/{}", segment(target)),
        class,
        confirm,
        done: Some("Stopped"),
        body: None,
    }
}

fn kill_switch(app: &App) -> Markup {
    let suspended = app.suspensions.list();
    html! {
        section #kill-switch .rows {
            div #stop-all .row {
                div.grow { p { strong { "Kill switch" } } p.quiet { "It holds at once, whatever policy says." } }
                form.actions data-call="PUT /suspensions/{target}" data-confirm="Stop it? Its requests are refused until you resume it." data-done="Stopped" {
                    input name="target" required placeholder="agent:NAME, or a credential" aria-label="What to stop" autocapitalize="off";
                    button { "Stop" }
                }
                @if !suspended.contains("instance") { (suspend("Stop all agents", "instance", "danger")) }
            }
            @for target in suspended.iter() {
                div.row id={ "suspended-" (target) } { p.grow { (pill("bad", "Stopped")) " " strong { (target) } } (resume(target)) }
            }
        }
    }
}

fn row(app: &App, actor: &Actor, lease: &Lease) -> Markup {
    let Terms { agent, conversation_id, only, labels, unattended, parent_id, .. } = &lease.terms;
    let is_stopped = app.suspensions.check(&app.policy.current(), agent, None).is_err();
    let confirm = Some(format!("Revoke this lease of {agent}? Its sandbox loses the proxy for good."));
    html! {
        div.row id=(lease.id) {
            div.grow {
                p.tags {
                    strong { (agent) }
                    @if is_stopped { (pill("bad", "Stopped")) }
                    @if *unattended { (pill("", "Unattended")) }
                    @if parent_id.is_some() { (pill("", "Child")) }
                    @for (name, value) in labels.iter().take(8) { span.pill { (foreign(name)) "=" (foreign(value)) } }
                }
                p.facts.quiet {
                    span { @if lease.run.is_some() { "Ends with its command" } @else { "Expires " (ago(lease.expires_at())) } }
                    @if let Some(only) = only { span { "Only " @if only.is_empty() { "what needs no credential" } @else { (foreign(&only.join(", "))) } } }
                    span.conversation { "Conversation " (foreign(conversation_id)) }
                }
            }
            div.actions {
                @if actor.is_owner() && !is_stopped { (suspend("Stop agent", &format!("agent:{agent}"), "")) }
                (Button { label: "Revoke", call: format!("DELETE /leases/{}", lease.id), class: "deny", confirm, done: Some("Revoked"), body: None })
            }
        }
    }
}
