//! Activity: the audit log, and why a request was refused.

use std::sync::Arc;

use axum::Extension;
use axum::extract::State;
use maud::{Markup, html};
use serde::Deserialize;
use serde_json::Value;

use super::chart::chart;
use super::frame::Frame;
use super::parts::{ROWS, address, clock, empty, foreign, pill};
use super::{View, view};
use crate::admin::auth::Actor;
use crate::admin::error::{ApiError, Id, Params};
use crate::admin::history::{self, AuditPage};
use crate::app::App;
use crate::audit::{self, Past};
use crate::config::Size;
use crate::policy::{Action, Fields, Verdict};
use crate::text::excerpt;

/// A name, how many bars, their length in minutes, and that in words.
const RANGES: [(&str, i64, i64, &str); 3] =
    [("Hour", 60, 1, "a minute"), ("Day", 72, 20, "20 minutes"), ("Week", 56, 180, "3 hours")];
/// As the log has them, and as people say them.
const DECISIONS: [(&str, &str, &str); 3] =
    [("allow", "good", "Allowed"), ("ask", "warn", "Asked"), ("deny", "bad", "Refused")];

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Filter {
    agent: String,
    subject: String,
    host: String,
    conversation: String,
    decision: String,
    range: String,
    before: Option<u64>,
}

impl Filter {
    fn fields(&self) -> [(&'static str, &str); 5] {
        let Self { agent, subject, host, conversation, decision, .. } = self;
        [("agent", agent), ("subject", subject), ("host", host), ("conversation", conversation), ("decision", decision)]
            .map(|(name, value)| (name, value.trim()))
    }

    fn address(&self, more: &[(&str, &str)]) -> String {
        address("activity", &[&self.fields(), more].concat())
    }
}

pub async fn page(
    State(app): State<Arc<App>>,
    Extension(actor): Extension<Actor>,
    Params(filter): Params<Filter>,
) -> View {
    let [agent, subject, host, conversation_id, decision] =
        filter.fields().map(|(_, value)| (!value.is_empty()).then(|| value.to_owned()));
    let (host, before, limit) = (host.map(|host| host.to_lowercase()), filter.before, Some(ROWS as u16));
    let wanted = AuditPage { agent, subject, host, conversation_id, decision, before, limit, after: None };
    let found = history::audit(State(app.clone()), Params(wanted)).await?.0;
    let (range, bars, minutes, each) = RANGES.into_iter().find(|(name, ..)| *name == filter.range).unwrap_or(RANGES[0]);
    let ranges = html! {
        div.chips {
            @for (name, ..) in RANGES { a href=(filter.address(&[("range", name)])) aria-current=[(name == range).then_some("true")] { (name) } }
        }
    };
    let is_filtered = filter.fields().iter().any(|(_, value)| !value.is_empty());
    let content = html! {
        (chart(&app.tally.latest(bars, minutes).await?, each, ranges))
        (filters(&filter, is_filtered))
        div #log .rows.log { @for (record, offset) in found.records.iter().zip(&found.offsets) { (row(record, *offset)) } }
        @if found.records.is_empty() && found.next.is_some() {
            (empty("activity", "Nothing recent matches", html! { "The log goes further back." }))
        } @else if found.records.is_empty() && is_filtered {
            (empty("activity", "Nothing matches", html! { "A filter takes a whole name." }))
        } @else if found.records.is_empty() {
            (empty("activity", "No requests in the log", html! { "Start an agent with " code { "keyward run -- COMMAND" } "." }))
        }
        div.pager {
            @if before.is_some() { a.button href=(filter.address(&[("range", &filter.range)])) { "Newest" } }
            @if let Some(next) = found.next { a.button href=(filter.address(&[("range", &filter.range), ("before", &next.to_string())])) { "Older" } }
        }
    };
    let about = "Every request, as it was before a credential was attached. The list holds still while a row is open.";
    Frame { app: &app, actor: &actor, title: "Activity", about }
        .around(html! { @if before.is_none() { span.live { "Live" } } }, content)
}

fn filters(filter: &Filter, is_filtered: bool) -> Markup {
    let Filter { agent, subject, host, conversation, .. } = filter;
    html! {
        form #filters .filters action="/console/activity" role="search" {
            input type="hidden" name="range" value=(filter.range);
            @for (name, value, label) in [("agent", agent, "Agent"), ("subject", subject, "Credential"), ("host", host, "Host"), ("conversation", conversation, "Conversation")] {
                input name=(name) value=(value) placeholder=(label) aria-label=(label) autocapitalize="off";
            }
            select name="decision" aria-label="Decision" data-submit {
                option value="" { "Any decision" }
                @for (value, _, label) in DECISIONS { option value=(value) selected[filter.decision == value] { (label) } }
            }
            button { "Filter" }
            @if is_filtered { a.button href="/console/activity" { "Clear" } }
        }
    }
}

fn text<'a>(record: &'a Fields, field: &str) -> &'a str {
    record.get(field).and_then(Value::as_str).unwrap_or_default()
}

fn count(record: &Fields, field: &str) -> Option<i64> {
    record.get(field)?.as_i64()
}

fn row(record: &Fields, offset: u64) -> Markup {
    let (_, tone, decision) =
        DECISIONS.into_iter().find(|(name, ..)| *name == text(record, "decision")).unwrap_or_default();
    let (tone, decision) = match (text(record, "error"), text(record, "approvedBy")) {
        ("approval_denied", _) => ("bad", "Denied"),
        (_, "") => (tone, decision),
        _ => ("good", "Approved"),
    };
    html! {
        details id={ "at-" (offset) } data-load={ "/console/view/activity/" (offset) } {
            summary {
                span.when.quiet { (clock(count(record, "time").unwrap_or_default())) }
                span.verdict { (pill(tone, decision)) }
                strong.agent { (foreign(text(record, "agent"))) }
                code.request {
                    span.method { (foreign(&excerpt(text(record, "method"), 20))) } " "
                    b { (foreign(&excerpt(text(record, "host"), 260))) } (foreign(&excerpt(text(record, "path"), 300)))
                }
                span.subject.quiet { (foreign(text(record, "subject"))) }
                span.status.quiet { @if let Some(status) = count(record, "status") { (status) } }
            }
            div.detail data-loaded {}
        }
    }
}

pub async fn record(State(app): State<Arc<App>>, Id(offset): Id<u64>) -> View {
    let log = app.audit_log();
    let line = tokio::task::spawn_blocking(move || log.line_before(offset))
        .await
        .map_err(anyhow::Error::from)??
        .unwrap_or_default();
    let record: Fields =
        serde_json::from_str(&line).map_err(|_| ApiError::not_found("That record is no longer in the log."))?;
    let past = serde_json::from_str::<Past>(&line).ok().filter(|past| past.decision != Action::Allow);
    let named = [
        ("Path", "path"),
        ("Operation", "operation"),
        ("Rule", "rule"),
        ("Error", "error"),
        ("Approved by", "approvedBy"),
        ("Conversation", "conversationId"),
        ("Lease", "leaseId"),
        ("Request", "requestId"),
    ];
    let size = |field| Size(count(&record, field).unwrap_or_default() as usize);
    view(html! {
        @if let Some(past) = &past { (explanation(&app, past)) }
        dl {
            @for (label, field) in named.iter().filter(|(_, field)| !text(&record, field).is_empty()) {
                dt { (label) } dd { code { (foreign(text(&record, field))) } }
            }
            dt { "Traffic" } dd { (size("bytesUp")) " up, " (size("bytesDown")) " down, in " (count(&record, "durationMs").unwrap_or_default()) " ms" }
            @if let Some(hits @ 1..) = count(&record, "scrubbed") { dt { "Masked" } dd { "Echoes of the credential: " (hits) } }
        }
    })
}

fn explanation(app: &App, past: &Past) -> Markup {
    let policy = app.policy.current();
    let suspension = app.suspensions.check(&policy, &past.agent, past.subject.as_deref());
    html! {
        h3 { "What the policy in force says" }
        @if let Err(refusal) = suspension { p { (refusal) } }
        @match past.explain(&policy) {
            Ok((verdict, steps)) => {
                @match verdict {
                    Verdict::Deny(denial) => p { (foreign(&denial.refusal.to_string())) },
                    Verdict::Ask(_) => p { "It asks a person." },
                    _ => p { "Its rules allow this method and path. The query, headers and body are not recorded." },
                }
                ol.steps { @for step in steps { li { (foreign(&step.says)) @if let Some(source) = step.source { " " code.quiet { (source) } } } } }
            }
            Err(why) => p { "It cannot be judged again: " (why) "." },
        }
        @match audit::rules_for(past, &policy).map(|rules| rules.join("\n")) {
            Ok(rules) if rules.is_empty() => {}
            Ok(rules) => {
                h3 { "The rule that would allow it" }
                pre.rule { (foreign(&rules)) }
                p.quiet { "An agent chose this request. Read the rule before you save it in " code { "policies/" } ". " button.link type="button" data-copy { "Copy" } }
            }
            Err(why) => p.quiet { "No new rule would allow it: " (why) "." },
        }
    }
}
