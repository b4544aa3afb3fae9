//! The request's path. Every form of request takes it, and each step needs what only the step before can give.

use std::mem::take;
use std::pin::pin;
use std::sync::{Arc, LazyLock};

use http::{Method, Response};
use hyper::body::Incoming;

use super::exchange::Exchange;
use super::identify::{self, Caller, identify};
use super::reply::Reply;
use super::target::Target;
use super::upload::Content;
use super::{answer, form, internal, look, park, send, signing, tunnel};
use crate::aside::aside;
use crate::clock;
use crate::credential::Credential;
use crate::inspect::{Inspection, may_be_form};
use crate::policy::{Action, Denial, Facts, FormFields, Permit, Policy, Verdict};
use crate::refusal::{Code, Refusal};

static UNREAD: LazyLock<Inspection> = LazyLock::new(Inspection::default);

pub async fn handle(exchange: Arc<Exchange>, body: Incoming) -> Response<Reply> {
    let forwarded = exchange.unless_stopped(pin!(forward(&exchange, body))).await;
    forwarded.unwrap_or_else(|refusal| exchange.refuse(&refusal))
}

async fn forward(exchange: &Arc<Exchange>, body: Incoming) -> Result<Response<Reply>, Refusal> {
    let mut content = Content::new(exchange, body);
    let caller = match identify(exchange) {
        Err(_) if identify::may_be_new(exchange) && aside(|| exchange.app().store.catch_up()).await.is_ok() => {
            identify(exchange)
        }
        caller => caller,
    }?;
    let target = Target::parse(exchange)?;
    if exchange.head.method == Method::CONNECT {
        return tunnel::open(exchange, caller, target, content).await;
    }
    exchange.link.worker.audit.check_writable()?;
    exchange.app().check_serving(exchange.time)?;
    if target.origin.host() == internal::HOST {
        return aside(|| internal::serve(exchange, caller, target, content)).await;
    }
    let permit = match permit(exchange, caller, target, &mut content).await {
        Err(refusal) if look::is_push(exchange, target) => {
            aside(|| look::hear_out_push(exchange, caller, content)).await;
            return Err(refusal);
        }
        permit => permit?,
    };
    let signing = signing::request(exchange, (caller, target), &permit, &mut content).await?;
    let held = exchange.app().vault.hold(&permit, caller.lease().given()).await?;
    let sent = (&target.path_and_query, &exchange.head.headers);
    let credential = held.map(|held| Credential::prepare(&permit, held, sent, signing)).transpose()?;
    let (response, connection) = send::send(exchange, target, &permit, credential.as_ref(), content).await?;
    answer::relay(exchange, &permit, credential.and_then(|credential| credential.scrubber), response, connection).await
}

/// Decides, reading the body or asking a person where the verdict calls for it, and then decides again.
async fn permit(
    exchange: &Arc<Exchange>,
    caller: &Caller,
    target: &Target,
    content: &mut Content,
) -> Result<Permit, Refusal> {
    if target.is_websocket && !content.is_empty() {
        return Err(Refusal::bad_request("a WebSocket handshake has no body"));
    }
    if content.is_empty() || !may_be_form(exchange.head.method.as_str(), &exchange.head.headers) {
        exchange.notes.lock().form = Some(FormFields::new());
    }
    let (app, lease) = (exchange.app(), caller.lease());
    let mut read: Option<Box<Inspection>> = None;
    loop {
        let verdict = {
            let _turn = match read.as_ref().is_some_and(|read| read.is_large()) {
                true => Some(aside(|| exchange.link.worker.turns.take(&lease.terms.agent)).await),
                false => None,
            };
            let policy = app.policy.current();
            let verdict = decide(exchange, caller, target, &policy, read.as_deref());
            let suspension = app.suspensions.check(&policy, &lease.terms.agent, verdict.subject().map(|id| &**id));
            suspension.inspect_err(|_| exchange.notes.lock().decision = Action::Deny).map(|()| verdict)
        };
        if let Some(read) = &read {
            look::note(exchange, read);
        }
        match verdict? {
            Verdict::Allow(permit) if permit.limited().is_empty() => return Ok(permit),
            Verdict::Allow(permit) => return app.rates.take(lease, &permit, clock::now()).map(|()| permit),
            Verdict::Deny(denial) => return Err(denial.refusal),
            Verdict::NeedsBody(need, limit) => {
                read = Some(aside(|| look::read(exchange, caller, content, need, limit)).await?.into())
            }
            // What has been parsed is let go of before a wait, because it can be large.
            Verdict::NeedsForm(fields) => {
                read = None;
                *content = aside(|| form::read(exchange, caller, take(content), fields)).await?;
            }
            Verdict::Ask(pending) => {
                read = None;
                aside(|| park::ask(exchange, caller, target, content, pending)).await?;
            }
        }
        let now = clock::now();
        lease.check_live(now).and_then(|()| app.check_up_to_date(now))?;
    }
}

fn judge(
    exchange: &Exchange,
    (caller, target): (&Caller, &Target),
    policy: &Policy,
    form: Option<&FormFields>,
    body: &Inspection,
) -> Verdict {
    let narrowings = exchange.app().narrowings.by_agent();
    let facts = Facts {
        narrowed: narrowings.get(&caller.lease().terms.agent),
        method: target.method(&exchange.head),
        origin: &target.origin,
        path: target.path_and_query.path(),
        query: target.path_and_query.query().unwrap_or_default(),
        headers: &exchange.head.headers,
        form,
        body,
    };
    let verdict = caller.lease().with_reach(policy, |reach| reach.decide(facts));
    verdict.unwrap_or_else(|why| Verdict::Deny(Denial { refusal: facts.denied(why), subject: None, rule: None }))
}

/// Whether some call of an MCP tool, sent as this request was, would not be denied.
pub fn could_call(exchange: &Exchange, tool: &str) -> bool {
    let (policy, call) = (exchange.app().policy.current(), Inspection::of_any_call(tool));
    let request = exchange.caller.get().zip(exchange.target.get());
    request
        .is_some_and(|request| !matches!(judge(exchange, request, &policy, Some(&Vec::new()), &call), Verdict::Deny(_)))
}

/// Policy's verdict, less the questions that have had their yes. It is noted for the audit record.
fn decide(
    exchange: &Exchange,
    caller: &Caller,
    target: &Target,
    policy: &Policy,
    read: Option<&Inspection>,
) -> Verdict {
    let (terms, mut notes) = (&caller.lease().terms, exchange.notes.lock());
    let verdict = judge(exchange, (caller, target), policy, notes.form.as_ref(), read.unwrap_or(&UNREAD));
    notes.policy_version = Some(policy.version.clone());
    (notes.decision, notes.subject, notes.rule) =
        (verdict.action(), verdict.subject().cloned(), verdict.rule().cloned());
    let verdict = verdict.given(|reason| notes.has_yes(exchange.app(), terms, reason));
    notes.permitted = matches!(verdict, Verdict::Allow(_));
    verdict
}

/// Whether a request that is under way may go on.
pub fn reconsider(exchange: &Exchange) -> Result<(), Refusal> {
    let Some((caller, target)) = exchange.caller.get().zip(exchange.target.get()) else { return Ok(()) };
    caller.lease().check_live(clock::now())?;
    exchange.app().check_up_to_date(clock::now()).map_err(|refusal| {
        let is_on_its_way = exchange.notes.lock().permitted;
        if is_on_its_way && !send::is_safe(exchange, target) { refusal.too_late() } else { refusal }
    })?;
    let policy = exchange.app().policy.current();
    let mut notes = exchange.notes.lock();
    exchange.app().suspensions.check(&policy, &caller.lease().terms.agent, notes.subject.as_deref())?;
    if !notes.permitted || notes.policy_version.as_ref() == Some(&policy.version) {
        return Ok(());
    }
    let (decision, subject, rule, was_read) =
        (notes.decision, notes.subject.clone(), notes.rule.clone(), notes.was_read);
    // A form that is on its way can no longer be read.
    notes.form.get_or_insert_default();
    drop(notes);
    let allowed = if exchange.head.method == Method::CONNECT {
        exchange.notes.lock().policy_version = Some(policy.version.clone());
        caller.lease().with_reach(&policy, |reach| reach.tunnel(&target.origin).is_some()) == Ok(true)
    } else {
        match decide(exchange, caller, target, &policy, None) {
            // The body has gone, and was allowed to. Only the answer is left.
            Verdict::NeedsBody(..) if was_read => true,
            verdict => matches!(verdict, Verdict::Allow(_)) && verdict.subject() == subject.as_ref(),
        }
    };
    // The record keeps what the request was sent with.
    let mut notes = exchange.notes.lock();
    (notes.decision, notes.subject, notes.rule, notes.permitted) = (decision, subject, rule, allowed);
    allowed
        .then_some(())
        .ok_or_else(|| Refusal::new(Code::Denied, "A new policy no longer allows this request, which was under way."))
}
