//! Putting a request to a person.

use http::{HeaderName, StatusCode};

use super::exchange::Exchange;
use super::identify::Caller;
use super::target::Target;
use super::upload::Content;
use crate::approval::Request;
use crate::config::Size;
use crate::crypto::Fingerprint;
use crate::policy::{KEY_HEADERS, Pending};
use crate::refusal::{Code, Refusal};
use crate::text::{excerpt, inert};

const PREVIEW: usize = 2000;

/// Waits for a yes, and notes it on the exchange. The body is read first, so that the yes is for exactly these bytes,
/// and so that hyper notices if the client leaves.
pub async fn ask(
    exchange: &Exchange,
    caller: &Caller,
    target: &Target,
    content: Content,
    pending: Pending,
) -> Result<Content, Refusal> {
    let (app, head, lease) = (exchange.app(), &exchange.head, caller.lease());
    let (method, url) = (target.method(head), format!("{}{}", target.origin, target.path_and_query));

    let mut fingerprint = Fingerprint::default();
    fingerprint.field(&lease.terms.agent).field(&lease.terms.conversation_id).field(method).field(&url);
    pending.reasons().iter().fold(&mut fingerprint, |fingerprint, reason| fingerprint.field(&reason.key));
    let mut lasting: Vec<_> = head.headers.iter().filter(|(name, _)| !changes_on_retry(name)).collect();
    lasting.sort_by_key(|(name, _)| name.as_str());
    lasting.iter().fold(&mut fingerprint, |fingerprint, (name, value)| fingerprint.field(name).field(value)).field("");

    let limit = app.settings.limits.parked_body;
    let message =
        format!("This request needs approval, but its body is over {limit} (`limits.parked_body`). Do not retry.");
    let too_large = Refusal::new(Code::BodyUnreadable, message).with_status(StatusCode::PAYLOAD_TOO_LARGE);
    let mut start = Vec::new();
    let look = |bytes: &[u8]| {
        fingerprint.stream(bytes);
        start.extend(bytes.iter().take(PREVIEW - start.len()));
    };
    let content = content.keep(exchange, caller, (limit.0, too_large), look).await?;
    if let Content::Kept(spool) = &content {
        spool
            .trailers
            .iter()
            .flatten()
            .fold(&mut fingerprint, |fingerprint, (name, value)| fingerprint.field(name).field(value));
    }

    let (fingerprint, summary) = (fingerprint.finish(), summary(&start, content.length().unwrap_or_default() as usize));
    let request = || Request {
        fingerprint: fingerprint.clone(),
        lease: lease.clone(),
        subject: pending.subject().cloned(),
        method: method.into(),
        url: inert(&url),
        headers: head.headers.iter().map(|(name, value)| (name.to_string(), shown(name, value.as_bytes()))).collect(),
        summary: summary.clone(),
        reasons: pending.reasons().to_vec(),
    };
    let yes = app.approvals.ask(request).await?;
    let mut notes = exchange.notes.lock();
    notes.approved.extend(yes.reasons);
    notes.approved_by = Some(yes.by);
    Ok(content)
}

/// Dates, trace ids, retry counters and the like, which do not make a request another one.
fn changes_on_retry(name: &HeaderName) -> bool {
    const NAMES: [&str; 14] = [
        "date",
        "x-amz-date",
        "traceparent",
        "tracestate",
        "baggage",
        "b3",
        "sentry-trace",
        "x-amzn-trace-id",
        "x-request-id",
        "x-correlation-id",
        "amz-sdk-request",
        "amz-sdk-invocation-id",
        "proxy-authorization",
        "proxy-connection",
    ];
    let name = name.as_str();
    NAMES.contains(&name)
        || name.starts_with("x-b3-")
        || name.ends_with("idempotency-key")
        || name.ends_with("retry-count")
}

/// A token that the client brought is not the approver's to see.
fn shown(name: &HeaderName, value: &[u8]) -> String {
    let private = KEY_HEADERS.contains(&name.as_str()) || name == "proxy-authorization" || name == "cookie";
    if private { "[hidden]".into() } else { excerpt(&String::from_utf8_lossy(value), PREVIEW) }
}

fn summary(start: &[u8], length: usize) -> String {
    let text = start.utf8_chunks().next().map_or("", |chunk| chunk.valid());
    match length - text.len() {
        0 => inert(text),
        // Only a character that the preview's end split is missing.
        _ if length > start.len() && start.len() - text.len() < 4 => {
            format!("{}… [cut: {} in all]", inert(text), Size(length))
        }
        _ => format!("[{} that are not text]", Size(length)),
    }
}
