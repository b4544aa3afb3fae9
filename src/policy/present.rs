//! Which subject a request presents a placeholder for.

use std::borrow::Cow;
use std::sync::Arc;

use base64::prelude::*;
use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderValue};

use super::subject::{may_hold_placeholder, placeholders};
use super::{Auth, Reach, Slot, Subject};

/// Headers in which services commonly take a key.
pub const KEY_HEADERS: [&str; 6] =
    ["authorization", "x-api-key", "api-key", "private-token", "x-goog-api-key", "x-auth-token"];

/// CGI and its heirs read `_` and `-` in a header's name alike.
pub fn same_header(sent: &str, name: &str) -> bool {
    let plain = |byte: u8| if byte == b'_' { b'-' } else { byte.to_ascii_lowercase() };
    sent.len() == name.len() && sent.bytes().map(plain).eq(name.bytes().map(plain))
}

/// The `user:password` inside a Basic header.
pub fn basic_login(value: &HeaderValue) -> Option<String> {
    let (scheme, encoded) = value.to_str().ok()?.split_once(' ')?;
    let login = scheme.eq_ignore_ascii_case("basic").then(|| BASE64_STANDARD.decode(encoded.trim()).ok())??;
    String::from_utf8(login).ok()
}

pub enum Presented<'a> {
    Nothing,
    One(&'a Arc<Subject>),
    Unknown(String),
    Two(&'a Subject, &'a Subject),
}

impl<'p> Reach<'p> {
    /// Placeholders count in credential slots only. Anywhere else they are text.
    pub(super) fn presented(&self, path: &str, params: &[(Cow<str>, Cow<str>)], headers: &HeaderMap) -> Presented<'p> {
        let mut presented = Presented::Nothing;
        let mut look_in = |text: &[u8], header: &str, is_slot: &dyn Fn(&Subject) -> bool| {
            let Some(text) = may_hold_placeholder(text).then(|| str::from_utf8(text).ok()).flatten() else { return };
            let well_known = KEY_HEADERS.contains(&header);
            for id in placeholders(text) {
                let of_bundle = || self.subject(id.rsplit_once('-')?.0);
                match (self.subject(id).or_else(of_bundle), &presented) {
                    (None, _) if well_known => presented = Presented::Unknown(id.into()),
                    (Some(subject), _) if !well_known && !is_slot(subject) => {}
                    (Some(subject), Presented::Nothing) => presented = Presented::One(subject),
                    (Some(subject), Presented::One(first)) if first.id != subject.id => {
                        presented = Presented::Two(first, subject)
                    }
                    _ => {}
                }
            }
        };
        for (name, value) in headers {
            let login = (name == AUTHORIZATION).then(|| basic_login(value)).flatten();
            let text = login.as_ref().map_or(value.as_bytes(), String::as_bytes);
            let is_slot = |subject: &Subject| subject.slots.contains(&Slot::Header(name.clone()));
            look_in(text, name.as_str(), &is_slot);
        }
        for (name, value) in params {
            look_in(value.as_bytes(), "", &|subject| subject.slots.contains(&Slot::Query(name.to_string())));
        }
        look_in(path.as_bytes(), "", &|subject| leads_path(subject, path));
        presented
    }
}

/// Whether the subject's placeholder stands where one of its `path` forms puts the secret.
fn leads_path(subject: &Subject, path: &str) -> bool {
    subject.routes().any(|route| {
        let Auth::Path(template) = &route.auth else { return false };
        path.strip_suffix(template.path_below(path)).is_some_and(|lead| placeholders(lead).any(|id| id == &*subject.id))
    })
}
