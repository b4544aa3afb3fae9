//! How often an `allow` rule may be used.

use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::config::{Span, from_text};

/// Such as `"100/hour"` or `"5/10m"`.
#[derive(Clone, Debug)]
pub struct Limit {
    pub count: usize,
    pub window: Span,
    text: String,
}

impl Limit {
    pub fn per_minute(count: usize) -> Self {
        Self { count, window: Span::seconds(60), text: format!("{count}/m") }
    }
}

impl FromStr for Limit {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = || {
            let (count, window) = text.split_once('/')?;
            let one = if window.trim().starts_with(char::is_alphabetic) { "1" } else { "" };
            let window = format!("{one}{}", window.trim()).parse().ok()?;
            Some(Self {
                count: count.trim().parse().ok().filter(|count| *count > 0)?,
                window,
                text: text.trim().into(),
            })
        };
        parse().ok_or("expected a count above zero and a time, such as \"100/hour\" or \"5/10m\"")
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.text)
    }
}

from_text!(Limit);

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Per {
    Agent,
    /// With its children.
    Lease,
}
