//! The Access page's resources, and their access lists.

use maud::{Markup, html};
use serde_json::{Value, json};

use super::access::{Place, scope_link};
use super::parts::{Button, Listing, segment};
use crate::admin::access::Row;
use crate::admin::tables::shown;
use crate::policy::{Mode, Scope, Section};

fn name(mode: Mode) -> &'static str {
    match mode {
        Mode::None => "No access",
        Mode::Read => "Read",
        Mode::Write => "Write",
    }
}

/// The buttons for one scope's row. `is_written` if it has one.
fn modes(place: &Place, resource: &str, scope: &Scope, (mode, is_written): (Mode, bool)) -> Markup {
    let (path, may_set) =
        (format!("/resources/{resource}/access/{}", segment(scope)), place.actor.may_set(place.policy, scope));
    // Only an agent's row can take away what is granted above it.
    let is_offered = |own: &Mode| *own != Mode::None || matches!(scope, Scope::Agent(_)) || mode == Mode::None;
    html! {
        @if is_written && may_set { (Button { label: "Reset", call: format!("DELETE {path}"), class: "link", ..Button::default() }) }
        div.modes role="group" aria-label="Access" {
            @for own in [Mode::None, Mode::Read, Mode::Write].into_iter().filter(is_offered) {
                button type="button" aria-pressed=(own == mode) disabled[!may_set || own == mode]
                    data-call={ "PUT " (path) } data-body=(json!({ "mode": own })) { (name(own)) }
            }
        }
    }
}

pub fn list(place: &Place, all: &[Row], listing: &Listing) -> Markup {
    let (rows, scope) = (Vec::from_iter(all.iter().filter(|row| listing.finds(&row.id))), place.scope.to_string());
    let has_row = |row: &Row| {
        place.policy.resources.get(&row.id).is_some_and(|own| own.listed().any(|listed| listed == *place.scope))
    };
    html! {
        section #resources {
            @if !all.is_empty() {
                div.heading { h2 { "Resources" } (listing.search("access", &[("scope", &scope)], "Find a resource")) }
                div.rows {
                    @for row in listing.of(&rows) {
                        @let is_decided_here = row.source_scope.as_ref() == Some(place.scope);
                        div.row id={ "resource-" (row.id) } {
                            div.grow {
                                p { a.opens href=(place.address(&[("resource", &row.id)])) { strong { (row.id) } } }
                                p.quiet {
                                    (place.caption(row.source_scope.as_ref(), is_decided_here))
                                    @if has_row(row) && !is_decided_here { ", which gives more than the row here" }
                                }
                            }
                            (modes(place, &row.id, place.scope, (row.mode, has_row(row))))
                        }
                    }
                }
                (listing.pager("access", &[("scope", &scope)], rows.len()))
            }
        }
    }
}

pub fn one(place: &Place, id: &str) -> Option<Markup> {
    let (table, resource) =
        (shown(place.actor, place.policy, (Section::Resources, id))?, place.policy.resources.get(id)?);
    let written = table.get("access").and_then(Value::as_object).into_iter().flatten();
    let rows = written
        .filter_map(|(scope, mode)| Some((scope.parse::<Scope>().ok()?, serde_json::from_value(mode.clone()).ok()?)));
    Some(html! {
        section #resource {
            h2 { a href=(place.address(&[])) { "Resources" } " / " (id) }
            p.quiet { "Behind " (resource.connector()) ", at " @for path in resource.paths() { code { (path) } " " } }
            div.rows {
                @for (scope, mode) in rows {
                    div.row id={ "row-" (scope) } { div.grow { (scope_link(&scope, false)) } (modes(place, id, &scope, (mode, true))) }
                }
                form #new-row .row data-call={ "PUT /resources/" (id) "/access/{scope}" } data-done="Added" {
                    input.grow name="scope" required placeholder="team:NAME, org:NAME or agent:NAME" aria-label="Scope" autocapitalize="off";
                    select name="mode" aria-label="Access" { @for mode in [Mode::Read, Mode::Write, Mode::None] { option value=[json!(mode).as_str()] { (name(mode)) } } }
                    button { "Add" }
                }
            }
        }
    })
}
