//! Keeping a credential out of what comes back.

mod decode;
mod search;
mod sieve;

use std::ops::Range;

use base64::prelude::*;
use bytes::Bytes;
use http::{HeaderMap, HeaderValue};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

pub use decode::{Coding, Decoder};
pub use sieve::{Cut, Sieve};

use self::search::Search;

/// Anything shorter would match ordinary text.
pub const SHORTEST_SCRUBBED: usize = 8;
pub const URL_ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// Finds one value in each form that it is commonly echoed in.
pub struct Scrubber {
    forms: Search,
    /// In lower case, as a header's name would hold it.
    as_name: String,
    value: Bytes,
    mask: u8,
    reach: usize,
}

impl Scrubber {
    /// `carriers` are whole headers or parameters that hold the value. They are all that is masked of a short one.
    pub fn new(value: &str, carriers: &[String]) -> Self {
        let mut forms = if value.len() >= SHORTEST_SCRUBBED { all_forms(value) } else { Vec::new() };
        for carrier in carriers {
            forms.extend(if carrier.len() >= SHORTEST_SCRUBBED { all_forms(carrier) } else { escaped_forms(carrier) });
            forms.extend(carrier.split_once(": ").map(|(name, value)| format!("{}: {value}", title_case(name))));
        }
        // From lengths alone, so that what is held back says nothing of the bytes. No escape takes more than six.
        let reach = 6 * carriers.iter().map(String::len).fold(value.len(), usize::max);
        Self {
            forms: Search::new(forms.into_iter().map(String::into_bytes).collect()),
            as_name: value.to_ascii_lowercase(),
            value: Bytes::copy_from_slice(value.as_bytes()),
            mask: if value.contains("**") { b'#' } else { b'*' },
            reach,
        }
    }

    pub fn is_in(&self, bytes: &[u8]) -> bool {
        self.forms.is_in(bytes)
    }

    /// Overwrites each occurrence, and says where they were.
    pub fn mask(&self, bytes: &mut [u8]) -> Vec<Range<usize>> {
        let hits = self.forms.find_all(bytes);
        for hit in &hits {
            bytes.get_mut(hit.clone()).unwrap_or_default().fill(self.mask);
        }
        hits
    }

    /// A masked copy, if `bytes` hold the value or are just the value.
    pub fn masked(&self, bytes: &[u8]) -> Option<Vec<u8>> {
        if self.value == bytes {
            return Some(vec![self.mask; bytes.len()]);
        }
        let mut copy = self.is_in(bytes).then(|| bytes.to_vec())?;
        self.mask(&mut copy);
        Some(copy)
    }

    /// Masks values and drops fields whose name holds the secret. Returns how many there were.
    pub fn scrub_headers(&self, headers: &mut HeaderMap) -> usize {
        let (mut hits, mut named) = (0, Vec::new());
        for (name, value) in headers.iter_mut() {
            if let Some(masked) = self.masked(value.as_bytes()) {
                *value = HeaderValue::from_bytes(&masked).unwrap_or(HeaderValue::from_static(""));
                hits += 1;
            }
            if (SHORTEST_SCRUBBED..=name.as_str().len()).contains(&self.as_name.len())
                && name.as_str().contains(&self.as_name)
            {
                named.push(name.clone());
            }
        }
        hits + named.iter().filter_map(|name| headers.remove(name)).count()
    }
}

fn all_forms(value: &str) -> Vec<String> {
    let mut forms = escaped_forms(value);
    for engine in [&BASE64_STANDARD_NO_PAD, &BASE64_URL_SAFE_NO_PAD] {
        for offset in 0..3_usize {
            // Inside a longer text, the characters at either end also hold bits of their neighbours.
            let encoded = engine.encode([&vec![0; offset], value.as_bytes()].concat());
            let own = (offset * 8).div_ceil(6)..(offset + value.len()) * 8 / 6;
            forms.extend(encoded.get(own).map(String::from));
        }
        forms.push(engine.encode(value));
    }
    forms.push(BASE64_STANDARD.encode(value));
    forms
}

/// The text itself, URL-encoded and JSON-escaped.
fn escaped_forms(text: &str) -> Vec<String> {
    const KEEPS_SLASH: &AsciiSet = &URL_ESCAPED.remove(b'/');
    let mut forms = vec![text.to_owned()];
    let encoded = [URL_ESCAPED, KEEPS_SLASH].map(|set| utf8_percent_encode(text, set).to_string());
    for upper in encoded.into_iter().chain([form_urlencoded::byte_serialize(text.as_bytes()).collect()]) {
        let lower_digits = |escaped: &str| {
            escaped.split_at_checked(2).map(|(digits, rest)| format!("%{}{rest}", digits.to_lowercase()))
        };
        let mut pieces = upper.split('%');
        forms.push(pieces.next().map(String::from).into_iter().chain(pieces.filter_map(lower_digits)).collect());
        forms.push(upper);
    }
    let quoted = serde_json::Value::from(text).to_string();
    let json = quoted.get(1..quoted.len() - 1).unwrap_or_default();
    // PHP escapes slashes, Go escapes what HTML would read, and Python all that is not ASCII.
    let escaping = |escapes: fn(char) -> bool| {
        let escape =
            |c: char| c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")).collect::<String>();
        json.chars().map(|c| if escapes(c) { escape(c) } else { c.into() }).collect()
    };
    forms.extend([json.into(), json.replace('/', "\\/"), escaping(|c| "<>&".contains(c)), escaping(|c| !c.is_ascii())]);
    forms
}

fn title_case(name: &str) -> String {
    let word = |word: &str| word.split_at_checked(1).map(|(first, rest)| first.to_uppercase() + rest);
    name.split_inclusive('-').filter_map(word).collect()
}
