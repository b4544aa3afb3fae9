//! Keyward's own calls to Vault and to authorization servers.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::{ACCEPT, CONTENT_TYPE, USER_AGENT};
use http::{HeaderMap, HeaderValue, Request, StatusCode, request};
use http_body_util::{BodyExt, Full, Limited};
use serde_json::Value;
use tokio::runtime::Handle;
use tokio::sync::OnceCell;

use crate::net::{AddrRange, Destination, Dialer, Url, send_once, tls};
use crate::policy::Subject;
use crate::settings::Settings;

const LONGEST_ANSWER: usize = 2 << 20;
/// Longer than a request waits, because an answer that is given up on may hold a rotated refresh token.
pub const PATIENCE: Duration = Duration::from_secs(60);

pub struct Outside {
    pub home: PathBuf,
    pub runtime: Handle,
    /// A command that runs without a server makes one only if it must, because loading the roots is slow.
    dialer: OnceCell<Arc<Dialer>>,
}

/// Which addresses a call may reach.
#[derive(Clone)]
pub enum Way {
    /// Any but Keyward's own: the owner named this one for Keyward's use.
    Configured,
    /// Those that a connection may, with its exceptions.
    Guarded(Option<Arc<[AddrRange]>>),
}

impl Way {
    pub fn of(subject: &Subject) -> Self {
        Self::Guarded(subject.connection.as_ref().and_then(|connection| connection.allow_private.clone()))
    }
}

pub struct Answer {
    pub status: StatusCode,
    pub headers: HeaderMap,
    /// Null if the body is something else.
    pub json: Value,
}

impl Answer {
    pub fn text(&self, field: &str) -> Option<&str> {
        self.json.get(field)?.as_str().filter(|text| !text.is_empty())
    }

    /// Some servers put numbers in quotes.
    pub fn seconds(&self, field: &str) -> Option<i64> {
        let value = self.json.get(field)?;
        let seconds = value.as_f64().or_else(|| value.as_str()?.parse().ok())?;
        Some(seconds.min(1e9) as i64).filter(|seconds| *seconds > 0)
    }
}

pub fn get() -> (request::Builder, Bytes) {
    (Request::get("/"), Bytes::new())
}

pub fn post_json(body: &Value) -> (request::Builder, Bytes) {
    (Request::post("/").header(CONTENT_TYPE, "application/json"), body.to_string().into())
}

pub fn post_form(fields: &[(&str, &str)]) -> (request::Builder, Bytes) {
    let body = form_urlencoded::Serializer::new(String::new()).extend_pairs(fields).finish();
    (Request::post("/").header(CONTENT_TYPE, crate::inspect::URL_ENCODED), body.into())
}

impl Outside {
    pub fn new(home: PathBuf, dialer: Option<Arc<Dialer>>) -> Self {
        Self { home, runtime: Handle::current(), dialer: OnceCell::new_with(dialer) }
    }

    /// The error goes on from the address, and quotes nothing that came back.
    pub async fn call(&self, url: &Url, way: &Way, (head, body): (request::Builder, Bytes)) -> Result<Answer, String> {
        let request = head.uri(url.path.clone()).header(USER_AGENT, "keyward").body(Full::new(body));
        let mut request = request.map_err(|_| "cannot be sent a value with a line break in it")?;
        request.headers_mut().entry(ACCEPT).or_insert(HeaderValue::from_static("application/json"));
        request.headers_mut().values_mut().for_each(|value| value.set_sensitive(true));
        let exchange = async {
            let dialer = self.dialer().await.map_err(|error| format!("cannot be called: {error:#}"))?;
            let io = match way {
                Way::Configured => dialer.open(&url.origin).await,
                Way::Guarded(exceptions) => dialer
                    .http(&Destination::new(url.origin.clone(), exceptions.clone()), false)
                    .await
                    .map(|(io, _)| io),
            };
            let response =
                send_once(io.map_err(|refusal| format!("was not called ({refusal})"))?, &url.origin, request).await;
            let (head, body) = response.map_err(|_| "did not answer in HTTP")?.into_parts();
            // An MCP server may answer with a stream that never ends.
            let json = if crate::inspect::declares(&head.headers, "text/event-stream") {
                Value::Null
            } else {
                let body = Limited::new(body, LONGEST_ANSWER).collect().await;
                serde_json::from_slice(&body.map_err(|_| "broke off, or sent too much")?.to_bytes()).unwrap_or_default()
            };
            Ok(Answer { status: head.status, headers: head.headers, json })
        };
        tokio::time::timeout(PATIENCE, exchange).await.unwrap_or_else(|_| Err("did not answer in time".into()))
    }

    async fn dialer(&self) -> anyhow::Result<&Arc<Dialer>> {
        let make = async || {
            let settings = Settings::load(&self.home)?;
            settings.dialer(&tls::trusted_roots(&self.home, &settings.upstream)?, Vec::new()).map(Arc::new)
        };
        self.dialer.get_or_try_init(make).await
    }
}
