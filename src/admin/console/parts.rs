//! What the pages are made of.

use std::fmt::Display;

use maud::{Markup, html};
use percent_encoding::utf8_percent_encode;
use serde::Deserialize;
use serde_json::Value;

pub use super::foreign::foreign;
use crate::scrub::URL_ESCAPED;

pub const ROWS: usize = 50;

pub fn brand() -> Markup {
    html! { span.brand { img src="/console/assets/logo.svg" alt="" width="26" height="26"; "Keyward" } }
}

pub fn icon(name: &str) -> Markup {
    html! { span class={ "icon " (name) } aria-hidden="true" {} }
}

/// The script writes it out, relative to now.
pub fn ago(millis: i64) -> Markup {
    html! { time data-at=(millis) {} }
}

/// The script writes it out, in the reader's time zone.
pub fn clock(millis: i64) -> Markup {
    html! { time data-at=(millis) data-clock {} }
}

pub fn number(count: impl Display) -> String {
    let digits = count.to_string();
    let groups = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy);
    Vec::from_iter(groups).join(",")
}

/// `tone` is `good`, `warn`, `bad` or nothing.
pub fn pill(tone: &str, text: impl Display) -> Markup {
    html! { span class={ "pill " (tone) } { (text.to_string()) } }
}

pub fn empty(symbol: &str, title: &str, hint: Markup) -> Markup {
    html! { div.empty { (icon(symbol)) h3 { (title) } p { (hint) } } }
}

/// A part of a path of the admin API.
pub fn segment(text: impl Display) -> String {
    utf8_percent_encode(&text.to_string(), URL_ESCAPED).to_string()
}

/// A page's address, with the parameters that are not empty.
pub fn address(page: &str, params: &[(&str, &str)]) -> String {
    let set = params.iter().filter(|(_, value)| !value.is_empty());
    let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(set).finish();
    format!("/console/{page}{}{query}", if query.is_empty() { "" } else { "?" })
}

/// A button that makes one call of the admin API, such as `DELETE /leases/ID`.
#[derive(Default)]
pub struct Button<'a> {
    pub label: &'a str,
    pub call: String,
    pub body: Option<Value>,
    pub class: &'a str,
    /// A question to ask first.
    pub confirm: Option<String>,
    /// What to say afterwards.
    pub done: Option<&'a str>,
}

impl maud::Render for Button<'_> {
    fn render(&self) -> Markup {
        html! {
            button type="button" class=(self.class) data-call=(self.call) data-body=[&self.body]
                data-confirm=[&self.confirm] data-done=[self.done] { (self.label) }
        }
    }
}

/// Which part of a long list is shown.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Listing {
    /// What its names must hold.
    pub q: String,
    pub skip: usize,
}

impl Listing {
    pub fn finds(&self, name: &str) -> bool {
        let wanted = self.q.trim().as_bytes();
        wanted.is_empty() || name.as_bytes().windows(wanted.len()).any(|part| part.eq_ignore_ascii_case(wanted))
    }

    /// The last page, if the list has shrunk below this one.
    fn start(&self, total: usize) -> usize {
        self.skip.min(total.saturating_sub(1) / ROWS * ROWS)
    }

    pub fn of<'a, T>(&self, all: &'a [T]) -> &'a [T] {
        all.get(self.start(all.len())..).and_then(|rest| rest.chunks(ROWS).next()).unwrap_or_default()
    }

    /// `kept` are the page's other parameters.
    pub fn search(&self, page: &str, kept: &[(&str, &str)], hint: &str) -> Markup {
        html! {
            form.search action={ "/console/" (page) } role="search" {
                @for (name, value) in kept { input type="hidden" name=(name) value=(value); }
                input type="search" name="q" value=(self.q) placeholder=(hint) aria-label=(hint);
            }
        }
    }

    pub fn pager(&self, page: &str, kept: &[(&str, &str)], total: usize) -> Markup {
        let start = self.start(total);
        let to = |skip: usize| address(page, &[kept, &[("q", &self.q), ("skip", &skip.to_string())]].concat());
        html! {
            @if total > ROWS {
                div.pager {
                    span.quiet { (number(start + 1)) "–" (number(total.min(start + ROWS))) " of " (number(total)) }
                    @if start > 0 { a.button href=(to(start.saturating_sub(ROWS))) { "Previous" } }
                    @if start + ROWS < total { a.button href=(to(start + ROWS)) { "Next" } }
                }
            }
        }
    }
}
