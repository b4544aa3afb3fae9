//! Putting a request to a person.

use http::{HeaderName, StatusCode};

use super::exchange::Exchange;
use super::identify::Caller;
use super::look;
use super::retries::Identity;
use super::target::Target;
use super::upload::Content;
use crate::approval::{Parked, Shown};
use crate::config::Size;
use crate::inspect::{Need, params};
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
    content: &mut Content,
    pending: Pending,
) -> Result<(), Refusal> {
    let (app, head, lease) = (exchange.app(), &exchange.head, caller.lease());
    lease.check_attended()?;
    let limit = app.settings.limits.parked_body;
    let message =
        format!("This request needs approval, but its body is over {limit} (`limits.parked_body`). Do not retry.");
    let too_large = Refusal::new(Code::BodyUnreadable, message).with_status(StatusCode::PAYLOAD_TOO_LARGE);
    let (mut identity, mut start) = (Identity::new(&lease.terms, target, head), Vec::new());
    let watch = |bytes: &[u8]| {
        identity.feed(bytes);
        start.extend(bytes.iter().take(PREVIEW - start.len()));
    };
    let is_push = look::is_push(exchange, target);
    let push = if is_push { look::read(exchange, caller, content, Need::Commands, None).await.ok() } else { None };
    *content = std::mem::take(content).keep(exchange, caller, (limit.0, too_large), watch).await?;
    let body = if let Content::Kept(spool) = &content { Some(spool.clone()) } else { None };
    let read = if is_push { push } else { look::read(exchange, caller, content, Need::Whole, None).await.ok() };

    let trailers = body.as_ref().and_then(|body| body.trailers.as_ref());
    let fields = head.headers.iter().chain(trailers.into_iter().flatten());
    let in_url: Vec<_> = params(target.path_and_query.query().unwrap_or_default().as_bytes()).collect();
    let preview = summary(&start, body.as_ref().map_or(0, |body| body.length));
    let summary = read.as_ref().map_or(Ok(preview.clone()), |read| read.summary(&in_url, &head.headers, preview))?;
    let push = read.as_ref().filter(|_| is_push).and_then(|read| read.push().ok());
    let shown = Shown {
        identity: match push.filter(|push| !push.commands.is_empty()) {
            Some(push) => identity.of_push(push),
            None => identity.finish(trailers),
        },
        subject: pending.subject().map(|id| id.to_string()),
        method: target.method(head).into(),
        url: inert(&format!("{}{}", target.origin, target.path_and_query)),
        headers: fields.map(|(name, value)| (name.to_string(), shown(name, value.as_bytes()))).collect(),
        summary,
        hosts: Vec::new(),
    };
    read.into_iter().for_each(|read| look::note(exchange, &read));
    let yes = app
        .approvals
        .ask(Parked { shown, lease: lease.clone(), reasons: pending.reasons().to_vec(), body, spends: true })
        .await?;
    exchange.notes.lock().note_yes(yes);
    Ok(())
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
