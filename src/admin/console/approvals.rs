//! Approvals: a card for each open question, and the standing yeses.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Extension;
use axum::extract::State;
use http_body_util::BodyExt;
use maud::{Markup, html};
use serde_json::json;

use super::frame::Frame;
use super::parts::{Button, Listing, ROWS, address, ago, empty, foreign, icon, number, pill};
use super::{View, view};
use crate::admin::approvals::{find, view as described};
use crate::admin::auth::Actor;
use crate::admin::error::{ApiError, Id, Params};
use crate::app::App;
use crate::approval::{self, Question, Release, Status};
use crate::config::Size;
use crate::policy::{Email, ReasonKind};
use crate::proxy::{INTERNAL_HOST, SSH_AGENT_PATH};
use crate::text::excerpt;

const LONGEST_SHOWN_BODY: usize = 32 << 10;
/// In a list, which is fetched again and again.
const LONGEST_LISTED: usize = 1500;
const MANY_QUESTIONS: usize = 12;
const MOST_AGENTS: usize = 12;

pub fn pending(app: &App, actor: &Actor) -> Vec<Arc<Question>> {
    let policy = app.policy.current();
    app.approvals.ledger.list(|question| question.status() == Status::Pending && actor.may_read(&policy, question))
}

fn frame<'a>(app: &'a App, actor: &'a Actor) -> Frame<'a> {
    Frame {
        app,
        actor,
        title: "Approvals",
        about: "Requests that wait for a person. Nothing is sent until somebody says yes.",
    }
}

/// `q` is one agent's name.
pub async fn page(
    State(app): State<Arc<App>>,
    Extension(actor): Extension<Actor>,
    Params(listing): Params<Listing>,
) -> View {
    let mut questions = pending(&app, &actor);
    let agents = by_agent(&questions, &listing.q);
    questions.retain(|question| listing.q.is_empty() || question.asked.terms.agent == listing.q);
    let notify = html! { button #notify type="button" { (icon("bell")) "Notify me" } };
    frame(&app, &actor).around(
        notify,
        html! {
            (agents)
            div #cards { @for question in listing.of(&questions) { (card(&app, &actor, question)) } }
            @if questions.is_empty() {
                (empty("approvals", "Nothing is waiting", html! {
                    @match &actor.holder.email {
                        _ if actor.is_owner() => "When a rule or a gate asks about a request, it appears here at once.",
                        Some(own) => { "A question appears here if its rule or gate names " (own) " among its approvers." }
                        None => "Your token has no email, so no question can name you.",
                    }
                }))
            } @else {
                (listing.pager("approvals", &[], questions.len()))
                p #keys .keys.quiet { kbd { "J" } kbd { "K" } " choose a card. Then a button's letter presses it, and " kbd { "N" } " writes a note." }
            }
            @if actor.is_owner() { (standing(&app.approvals.ledger.releases.list())) }
        },
    )
}

/// Where a webhook's link leads.
pub async fn one(State(app): State<Arc<App>>, Extension(actor): Extension<Actor>, Id(id): Id) -> View {
    let hint = html! { "It has been forgotten, or it is not yours to answer." };
    let shown = match find(&app, &actor, &id) {
        Ok(question) => card_within(&app, &actor, &question, usize::MAX),
        Err(_) => empty("approvals", "There is no such question", hint),
    };
    frame(&app, &actor)
        .around(html! { a.button href="/console/approvals" { "All approvals" } }, html! { div #cards { (shown) } })
}

/// So that one agent's flood does not bury another's question.
fn by_agent(questions: &[Arc<Question>], chosen: &str) -> Markup {
    let mut counts = BTreeMap::<&str, usize>::new();
    questions.iter().for_each(|question| *counts.entry(&question.asked.terms.agent).or_default() += 1);
    let mut counts = Vec::from_iter(counts);
    counts.sort_by_key(|(agent, count)| (*agent != chosen, *count));
    let chip = |agent: &str, label: &str, count: usize| {
        html! { a href=(address("approvals", &[("q", agent)])) aria-current=[(agent == chosen).then_some("true")] { (label) " " b { (number(count)) } } }
    };
    html! {
        div #agents .chips {
            @if !chosen.is_empty() || (counts.len() > 1 && questions.len() > MANY_QUESTIONS) {
                (chip("", "All", questions.len()))
                @for (agent, count) in counts.iter().take(MOST_AGENTS) { (chip(agent, agent, *count)) }
            }
        }
    }
}

pub fn card(app: &App, actor: &Actor, question: &Question) -> Markup {
    card_within(app, actor, question, LONGEST_LISTED)
}

/// A card is never clipped, and one that is cut cannot be allowed: what matters could be in the part that is missing.
fn card_within(app: &App, actor: &Actor, question: &Question, longest: usize) -> Markup {
    let mut shown = described(app, actor, question);
    let is_cut = [&shown.url, &shown.summary].iter().any(|text| text.chars().nth(longest).is_some());
    (shown.url, shown.summary) = (excerpt(&shown.url, longest), excerpt(&shown.summary, longest));
    let length = question.body().map_or(0, |body| body.length);
    let is_request = !shown.url.starts_with(&format!("http://{INTERNAL_HOST}/"));
    html! {
        article.card id=(shown.id) tabindex="-1" {
            h2 { (sentence(&shown, is_request)) }
            p.why { @for kind in &shown.reasons { (pill("warn", reason(*kind))) " " } (foreign(shown.why.as_deref().unwrap_or_default())) }
            @if !shown.summary.is_empty() {
                @if !is_request && !shown.url.ends_with(SSH_AGENT_PATH) { p.quiet { "The agent says:" } }
                pre { (foreign(&shown.summary)) }
            }
            @if is_request {
                details data-load={ "/console/view/approvals/" (shown.id) "/headers" } { summary { "Headers" } div data-loaded {} }
            }
            @if length > 0 {
                details data-load={ "/console/view/approvals/" (shown.id) "/body" } {
                    summary { "Exact body, " (Size(length)) }
                    div data-loaded {}
                }
            }
            @if shown.state == Status::Pending { (choices(&shown, actor, is_cut)) } @else { (outcome(&shown)) }
            p.facts.quiet {
                span { "Asked " (ago(shown.created_at)) }
                @if shown.state == Status::Pending { span { "Expires " (ago(shown.expires_at)) } }
                span.conversation { "Conversation " (foreign(&shown.conversation_id)) }
            }
        }
    }
}

fn sentence(shown: &approval::View, is_request: bool) -> Markup {
    let subject = html! { strong { (foreign(shown.subject.as_deref().unwrap_or_default())) } };
    let url = shown.url.strip_prefix("https://").unwrap_or(&shown.url);
    let (host, path) = url.split_at(
        url.match_indices('/').nth(if url.starts_with("http://") { 2 } else { 0 }).map_or(url.len(), |(at, _)| at),
    );
    html! {
        strong { (shown.agent) } " wants "
        @if is_request {
            "to " code.request { span.method { (foreign(&shown.method)) } " " b { (foreign(host)) } (foreign(path)) }
            @if shown.subject.is_some() { " with " (subject) } @else { " with no credential" }
        } @else if shown.reasons.contains(&ReasonKind::Wanted) { "the secret " (subject)
        } @else if shown.reasons.contains(&ReasonKind::Widen) { "to send " (subject) " to more hosts"
        } @else if shown.url.ends_with(SSH_AGENT_PATH) { "to sign with the SSH key " (subject)
        } @else { "to have " (subject) " released" }
    }
}

fn reason(kind: ReasonKind) -> &'static str {
    match kind {
        ReasonKind::Rule => "Rule",
        ReasonKind::HostGuard | ReasonKind::Widen => "Host guard",
        ReasonKind::Gate => "Gate",
        ReasonKind::Wanted => "Secret",
    }
}

fn choices(shown: &approval::View, actor: &Actor, is_cut: bool) -> Markup {
    let may_allow =
        shown.approvers.is_empty() || actor.holder.email.as_ref().is_some_and(|own| shown.approvers.contains(own));
    let is_lasting = shown.reasons.iter().any(|kind| matches!(kind, ReasonKind::Wanted | ReasonKind::Widen));
    let yes = |label: &str, key: &str, lasts: &str| {
        html! {
            button type="button" .primary[lasts == "use"] data-key=(key) data-done="Allowed"
                data-body=(json!({ "decision": "allow", "lasts": lasts })) { (label) kbd { (key) } }
        }
    };
    html! {
        form.choices data-call={ "POST /approvals/" (shown.id) } data-buttons-only {
            div.actions {
                @if let Some(link) = &shown.link {
                    a.button.primary href=(link) target="_blank" rel="noopener" { "Supply the value" }
                } @else if is_cut {
                    a.button.primary href={ "/console/approvals/" (shown.id) } { "Read all of it" }
                } @else if may_allow {
                    (yes(if is_lasting { "Allow" } else { "Allow once" }, "A", "use"))
                    @if shown.longer_yes_covers.is_some() { (yes("For 15 minutes", "M", "15m")) (yes("For the conversation", "C", "conversation")) }
                } @else {
                    p.quiet { "Only " (Vec::from_iter(shown.approvers.iter().map(Email::to_string)).join(", ")) " can allow this." }
                }
            }
            div.actions.refusal {
                input name="note" maxlength="1000" autocomplete="off" placeholder="Note for the agent" aria-label="Note for the agent";
                button.deny type="button" data-key="D" data-done="Denied" data-body=(json!({ "decision": "deny" })) { "Deny" kbd { "D" } }
            }
        }
        @if let Some(covers) = shown.longer_yes_covers.as_ref().filter(|_| may_allow) { p.covers.quiet { "A longer yes covers " (foreign(covers)) "." } }
    }
}

fn outcome(shown: &approval::View) -> Markup {
    html! {
        p.outcome {
            @match shown.state {
                Status::Allowed => (pill("good", "Allowed")),
                Status::Denied => (pill("bad", "Denied")),
                Status::Pending | Status::Expired => (pill("", "Expired")),
            }
            @if let Some(person) = &shown.answered_by { " by " (person) }
            @if let Some(note) = &shown.note { ": " q { (foreign(note)) } }
        }
    }
}

fn standing(releases: &[Release]) -> Markup {
    html! {
        section #standing {
            @if !releases.is_empty() {
                h2 { "Standing yeses" }
                div.rows {
                    @for release in releases.iter().rev().take(10 * ROWS) {
                        div.row id=(release.id) {
                            div.grow {
                                p { strong { (release.agent) } " may go on with " (foreign(&release.covers)) }
                                p.facts.quiet {
                                    span { "By " (release.approved_by) } span { "Ends " (ago(release.expires_at)) }
                                    span.conversation { "Conversation " (foreign(&release.conversation_id)) }
                                }
                            }
                            (Button { label: "Revoke", call: format!("DELETE /releases/{}", release.id), done: Some("Revoked"), ..Button::default() })
                        }
                    }
                }
                @if releases.len() > 10 * ROWS { p.quiet { "These are the latest of " (number(releases.len())) "." } }
            }
        }
    }
}

pub async fn headers(State(app): State<Arc<App>>, Extension(actor): Extension<Actor>, Id(id): Id) -> View {
    let headers = &find(&app, &actor, &id)?.asked.request.headers;
    view(html! { pre { @for (name, value) in headers { b { (foreign(name)) ": " } (foreign(value)) "\n" } } })
}

pub async fn body(State(app): State<Arc<App>>, Extension(actor): Extension<Actor>, Id(id): Id) -> View {
    let spool = find(&app, &actor, &id)?.body().ok_or_else(|| ApiError::not_found("This question is closed."))?;
    let (mut frames, mut start) = (spool.read(), Vec::new());
    while start.len() < LONGEST_SHOWN_BODY
        && let Some(frame) = frames.frame().await
    {
        start.extend(frame.map_err(anyhow::Error::from_boxed)?.into_data().unwrap_or_default());
    }
    start.truncate(LONGEST_SHOWN_BODY);
    let text: String =
        start.utf8_chunks().map(|chunk| format!("{}{}", chunk.valid(), chunk.invalid().escape_ascii())).collect();
    view(html! {
        pre { (foreign(&text)) }
        p {
            @if spool.length > start.len() { strong { "Only the first " (Size(start.len())) " are shown. " } }
            button.link type="button" data-download={ "/approvals/" (id) "/body" } { "Download all " (Size(spool.length)) }
        }
    })
}
