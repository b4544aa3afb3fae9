//! What surrounds every page: the navigation, and the banners.

use std::sync::Arc;

use axum::Extension;
use axum::extract::State;
use maud::{Markup, html};

use super::parts::{Button, brand, foreign, icon, number};
use super::{ISSUERS, OWNERS, READERS, View, approvals, leases, view};
use crate::admin::auth::Actor;
use crate::admin::error::Params;
use crate::app::App;
use crate::text::excerpt;
use crate::token::Role;

const PAGES: [(&str, &[Role]); 6] = [
    ("Approvals", READERS),
    ("Activity", OWNERS),
    ("Access", READERS),
    ("Secrets", READERS),
    ("Leases", ISSUERS),
    ("Changes", OWNERS),
];

/// The first page that the caller may see.
pub async fn home(app: State<Arc<App>>, actor: Extension<Actor>) -> View {
    match actor.holder.role {
        Role::Issuer => leases::page(app, actor, Params(Default::default())).await,
        _ => approvals::page(app, actor, Params(Default::default())).await,
    }
}

pub struct Frame<'a> {
    pub app: &'a App,
    pub actor: &'a Actor,
    pub title: &'a str,
    pub about: &'a str,
}

impl Frame<'_> {
    /// `tools` stand beside the title.
    pub fn around(self, tools: Markup, content: Markup) -> View {
        let Self { app, actor, title, about } = self;
        let waiting = approvals::pending(app, actor).len();
        let count = if waiting > 0 { format!("({waiting}) ") } else { String::new() };
        view(html! {
            header.side {
                a href="/console" { (brand()) }
                nav aria-label="Pages" {
                    @for (name, _) in PAGES.iter().filter(|(_, roles)| roles.contains(&actor.holder.role)) {
                        a href={ "/console/" (name.to_lowercase()) } aria-current=[(*name == title).then_some("page")] {
                            (icon(&name.to_lowercase())) span { (name) }
                            @if *name == "Approvals" && waiting > 0 { b.count { (number(waiting)) } }
                        }
                    }
                }
                div.who {
                    span { (actor.holder.email.as_ref().map_or(format!("{:?}", actor.holder.role), ToString::to_string)) }
                    (Button { label: "Sign out", call: "DELETE /console/session".into(), class: "link", ..Button::default() })
                }
            }
            main id=(title.to_lowercase()) data-title={ (count) (title) " · Keyward" } {
                div #banners { (banners(app, actor, title)) }
                div.heading { div { h1 { (title) } p.quiet { (about) } } div.actions { (tools) } }
                (content)
            }
        })
    }
}

fn banners(app: &App, actor: &Actor, title: &str) -> Markup {
    let suspended = app.suspensions.list();
    html! {
        @if let Some(problem) = app.policy.error() {
            div #policy-error .banner.warn role="alert" {
                p { strong { "The policy on disk does not load." } " The last good one stays in force, and cannot be edited here until that is mended." }
                @if actor.is_owner() { pre { (foreign(&problem.to_string())) } }
            }
        }
        @if suspended.contains("instance") {
            div #stopped .banner.bad role="alert" {
                p { strong { "All agents are stopped." } " Every request is refused until an owner resumes them." }
                @if actor.is_owner() { (leases::resume("instance")) }
            }
        } @else if actor.is_owner() && title != "Leases" && !suspended.is_empty() {
            div #some-stopped .banner.bad {
                p { strong { "Stopped:" } " " (excerpt(&Vec::from_iter(suspended.iter().map(String::as_str)).join(", "), 200)) }
                a.button href="/console/leases" { "Kill switch" }
            }
        }
    }
}
