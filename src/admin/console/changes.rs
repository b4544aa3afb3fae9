//! Changes: who changed what.

use std::sync::Arc;

use axum::Extension;
use axum::extract::State;
use maud::html;
use serde::Deserialize;

use super::View;
use super::frame::Frame;
use super::parts::{ROWS, address, clock, empty, foreign};
use crate::admin::auth::Actor;
use crate::admin::error::Params;
use crate::app::App;

#[derive(Deserialize)]
pub struct Before {
    before: Option<i64>,
}

pub async fn page(
    State(app): State<Arc<App>>,
    Extension(actor): Extension<Actor>,
    Params(Before { before }): Params<Before>,
) -> View {
    let mut changes = app.changes.list(before.unwrap_or(i64::MAX), ROWS as i64 + 1).await?;
    let older = changes.split_off(changes.len().min(ROWS));
    let content = html! {
        div.rows {
            @for change in &changes {
                div.row.change id={ "change-" (change.id) } {
                    p.grow { strong { (foreign(&change.by)) } (foreign(change.sentence.strip_prefix(&change.by).unwrap_or(&change.sentence))) }
                    span.quiet { (clock(change.at)) }
                }
            }
        }
        @if changes.is_empty() { (empty("changes", "Nothing has changed yet", html! { "Edits to policy, secrets and tokens are listed here." })) }
        div.pager {
            @if before.is_some() { a.button href="/console/changes" { "Newest" } }
            @if let Some(next) = older.first() { a.button href=(address("changes", &[("before", &(next.id + 1).to_string())])) { "Older" } }
        }
    };
    Frame {
        app: &app,
        actor: &actor,
        title: "Changes",
        about: "Who changed what, hand edits too. The newest is first.",
    }
    .around(html! {}, content)
}
