//! Whole messages, as a client or an origin received them.

use bytes::Bytes;
use http::{HeaderMap, Version};
use serde_json::Value;

use super::lossy;

#[derive(Debug, Default)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Bytes,
    pub trailers: HeaderMap,
}

impl Reply {
    pub fn header(&self, name: &str) -> Option<&str> {
        only_value(&self.headers, name)
    }

    pub fn text(&self) -> String {
        lossy(&self.body)
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }

    #[track_caller]
    pub fn ok(self) -> Self {
        assert_eq!(self.status, 200, "{self:?}");
        self
    }

    /// Asserts that this is a well-formed refusal of the proxy's own, and returns its message.
    #[track_caller]
    pub fn refused(&self, status: u16, code: &str) -> String {
        assert_eq!((self.status, self.header("x-keyward-error")), (status, Some(code)), "{self:?}");
        let body = self.json();
        assert_eq!(body["error"], code);
        body["message"].as_str().expect("a refusal has a message").to_owned()
    }

    #[track_caller]
    pub fn denied(&self) -> String {
        self.refused(403, "denied")
    }
}

/// A request that reached an origin.
#[derive(Clone, Debug)]
pub struct Seen {
    pub method: String,
    /// Path and query.
    pub target: String,
    pub version: Version,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Seen {
    pub fn header(&self, name: &str) -> Option<&str> {
        only_value(&self.headers, name)
    }

    /// Empty if there was none.
    pub fn authorization(&self) -> &str {
        self.header("authorization").unwrap_or_default()
    }
}

/// A repeated header fails the test, so that one which was added can never pass for one which was replaced.
fn only_value<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    assert!(headers.get_all(name).iter().count() <= 1, "{name} is repeated in {headers:?}");
    headers.get(name).map(|value| value.to_str().unwrap())
}
