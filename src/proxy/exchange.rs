//! One request, from its first byte to its last. Its audit record is written when the last holder lets go.

use std::collections::BTreeSet;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};
use std::time::Instant;

use bytes::Bytes;
use futures_util::task::AtomicWaker;
use http::header::{CONNECTION, CONTENT_LENGTH, TRANSFER_ENCODING};
use http::request::Parts;
use http::{HeaderValue, Method, Request, Response, StatusCode, Version};
use parking_lot::Mutex;
use serde_json::json;

use super::dialect::{self, Dialect};
use super::headers;
use super::identify::Caller;
use super::link::Link;
use super::reply::Reply;
use super::target::Target;
use crate::app::App;
use crate::approval::Yes;
use crate::audit::Record;
use crate::clock;
use crate::events::Events;
use crate::lease::{Refused, Terms};
use crate::policy::{Action, FormFields, Placed, Reason};
use crate::refusal::{About, Code, Refusal};

pub struct Exchange {
    pub link: Arc<Link>,
    /// As the client sent it. What goes to the origin is built from it, and it is never given a credential.
    pub head: Parts,
    pub may_have_two_lengths: bool,
    pub time: i64,
    pub caller: OnceLock<Caller>,
    pub target: OnceLock<Target>,
    pub notes: Mutex<Notes>,
    id: [u8; 24],
    started: Instant,
    parsed: bool,
    /// Its place among the worker's requests under way.
    key: usize,
    stopped: OnceLock<Refusal>,
    on_stop: AtomicWaker,
}

#[derive(Default)]
pub struct Notes {
    pub unrecorded: bool,
    pub policy_version: Option<Arc<str>>,
    pub decision: Action,
    pub subject: Option<Arc<str>>,
    pub rule: Option<Arc<Placed>>,
    /// It has leave to go, which a new policy can take back.
    pub permitted: bool,
    pub form: Option<FormFields>,
    /// A rule has read the body.
    pub was_read: bool,
    pub operation: Option<String>,
    pub dialect: Option<Dialect>,
    pub approved: Vec<Reason>,
    pub approved_by: BTreeSet<String>,
    pub secret_version: Option<i64>,
    pub status: Option<StatusCode>,
    pub error: Option<&'static str>,
    pub finished: bool,
    pub bytes_up: u64,
    pub bytes_down: u64,
    pub scrubbed: usize,
}

impl Notes {
    /// Whether this request has had a yes for `reason`, or a standing one covers it.
    pub fn has_yes(&mut self, app: &App, terms: &Terms, reason: &Reason) -> bool {
        self.approved.iter().any(|yes| yes.key == reason.key)
            || app.approvals.ledger.releases.covering(terms, reason).is_some_and(|release| {
                self.note_yes(Yes { by: vec![release.approved_by], reasons: vec![reason.clone()] });
                true
            })
    }

    pub fn note_yes(&mut self, yes: Yes) {
        self.approved.extend(yes.reasons);
        self.approved_by.extend(yes.by);
    }
}

impl Exchange {
    /// `head` is `None` for bytes that were no request.
    pub fn begin(link: Arc<Link>, head: Option<Parts>) -> Arc<Self> {
        let parsed = head.is_some();
        let mut head = head.unwrap_or_else(|| Request::new(()).into_parts().0);
        let may_have_two_lengths = {
            let mut state = link.state.lock();
            state.requests += 1;
            state.in_flight += 1;
            let may_have_two_lengths = headers::may_have_two_lengths(&head.headers, &state.head);
            state.head.clear();
            may_have_two_lengths
        };
        // Before anything is judged, or a rule could see a header that the origin will not.
        headers::drop_nominated(&mut head.headers);
        let mut id = [0; 24];
        let _ = hex::encode_to_slice(fastrand::u128(..).to_le_bytes().split_at(12).0, &mut id);
        Arc::new_cyclic(|exchange| {
            let key = link.worker.under_way.lock().insert(exchange.clone());
            Self {
                link,
                head,
                may_have_two_lengths,
                time: clock::now(),
                caller: OnceLock::new(),
                target: OnceLock::new(),
                notes: Mutex::default(),
                id,
                started: Instant::now(),
                parsed,
                key,
                stopped: OnceLock::new(),
                on_stop: AtomicWaker::new(),
            }
        })
    }

    pub fn app(&self) -> &Arc<App> {
        self.link.app()
    }

    fn id(&self) -> &str {
        str::from_utf8(&self.id).unwrap_or_default()
    }

    /// Ends the request, wherever it has got to.
    pub fn stop(&self, why: Refusal) {
        self.notes.lock().error.get_or_insert(why.code().name());
        let _ = self.stopped.set(why);
        self.on_stop.wake();
    }

    pub fn check_not_stopped(&self) -> Result<(), Refusal> {
        self.stopped.get().map_or(Ok(()), |why| Err(why.clone()))
    }

    pub fn poll_stopped(&self, cx: &Context) -> Poll<Refusal> {
        self.on_stop.register(cx.waker());
        self.stopped.get().map_or(Poll::Pending, |why| Poll::Ready(why.clone()))
    }

    pub fn unless_stopped<T>(
        &self,
        mut work: Pin<&mut impl Future<Output = Result<T, Refusal>>>,
    ) -> impl Future<Output = Result<T, Refusal>> {
        poll_fn(move |cx| {
            self.check_not_stopped()?;
            match work.as_mut().poll(cx) {
                Poll::Pending => self.poll_stopped(cx).map(Err),
                done => done,
            }
        })
    }

    pub fn refuse(self: &Arc<Self>, refusal: &Refusal) -> Response<Reply> {
        let mut response = self.refusal(refusal);
        let sent = &self.head.headers;
        let has_body =
            sent.contains_key(TRANSFER_ENCODING) || sent.get(CONTENT_LENGTH).is_some_and(|length| length != "0");
        if (has_body || refusal.code() == Code::Unavailable) && self.head.version != Version::HTTP_2 {
            // The rest of the body may still be on its way; or the retry should get to another node.
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
        response
            .map(|json| Reply::whole(self.clone(), if self.head.method == Method::HEAD { Bytes::new() } else { json }))
    }

    /// The refusal as bytes of HTTP/1.1, for a connection that hyper has given up on.
    pub fn refuse_unparsed(&self, refusal: &Refusal) -> Vec<u8> {
        let response = self.refusal(refusal);
        let mut text = format!("HTTP/1.1 {}\r\nconnection: close\r\n", response.status()).into_bytes();
        for (name, value) in response.headers() {
            text.extend([name.as_str().as_bytes(), b": ", value.as_bytes(), b"\r\n"].concat());
        }
        [&text, &b"\r\n"[..], response.body()].concat()
    }

    fn refusal(&self, refusal: &Refusal) -> Response<Bytes> {
        let mut notes = self.notes.lock();
        let rule = notes.rule.as_ref().map(|rule| rule.label());
        if let Some(run) = self.caller.get().and_then(|caller| caller.lease().run.as_ref()) {
            run.count(Refused {
                error: refusal.code().name().into(),
                host: self.target.get().map(|target| target.origin.to_string().trim_start_matches("https://").into()),
                subject: notes.subject.as_deref().map(String::from),
                rule: rule.map(String::from),
            });
        }
        self.app().events.announce(Events::REFUSED, None, || {
            let agent = self.caller.get().map(|caller| &caller.lease().terms.agent);
            let (error, message) = (refusal.code().name(), refusal.to_string());
            json!({ "requestId": self.id(), "agent": agent, "subject": notes.subject, "rule": rule, "error": error, "message": message })
        });
        let mut response =
            refusal.to_response(About { subject: notes.subject.as_deref(), rule, request_id: self.id() });
        dialect::translate(&mut response, refusal, &self.head, notes.dialect.as_ref());
        (notes.status, notes.error) = (Some(response.status()), Some(refusal.code().name()));
        response
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        let (link, notes) = (&self.link, self.notes.lock());
        link.worker.under_way.lock().remove(self.key);
        {
            let mut state = link.state.lock();
            state.in_flight -= 1;
            state.unflushed = true;
        }
        if notes.unrecorded {
            return;
        }
        let lease = self.caller.get().map(Caller::lease).or(link.tunnel.get().map(|tunnel| &tunnel.lease));
        let origin = self.target.get().map(|target| &target.origin).or(link.tunnel.get().map(|tunnel| &tunnel.origin));
        let approved_by = notes.approved_by.iter().cloned().reduce(|all, next| format!("{all}, {next}"));
        link.worker.audit.push(&Record {
            time: self.time,
            request_id: self.id(),
            agent: lease.map(|lease| &*lease.terms.agent),
            lease_id: lease.map(|lease| &*lease.id),
            conversation_id: lease.map(|lease| &*lease.terms.conversation_id),
            labels: lease.map(|lease| &lease.terms.labels),
            client: &link.client_name,
            method: self
                .parsed
                .then(|| self.target.get().map_or(self.head.method.as_str(), |target| target.method(&self.head))),
            host: origin.map(|origin| origin.host()).or(self.head.uri.host()),
            port: origin.map(|origin| origin.port).or(self.head.uri.port_u16()),
            path: self.parsed.then(|| self.head.uri.path()),
            operation: notes.operation.as_deref(),
            lease_has_terms: lease.is_some_and(|lease| lease.has_terms()),
            policy_version: notes.policy_version.as_deref(),
            secret_version: notes.secret_version,
            decision: notes.decision,
            subject: notes.subject.as_deref(),
            rule: notes.rule.as_ref().map(|rule| rule.label()),
            error: notes.error.or((!notes.finished).then_some("abandoned")),
            approved_by: approved_by.as_deref(),
            status: notes.status.map(|status| status.as_u16()),
            bytes_up: notes.bytes_up,
            bytes_down: notes.bytes_down,
            duration_ms: self.started.elapsed().as_millis() as u64,
            scrubbed: notes.scrubbed,
        });
    }
}
