//! What SigV4 needs to know of a request, which may take reading its body.

use http::StatusCode;

use super::exchange::Exchange;
use super::identify::Caller;
use super::target::Target;
use super::upload::Content;
use crate::aside::aside;
use crate::credential::sigv4::Request;
use crate::crypto::Fingerprint;
use crate::policy::{Auth, Permit};
use crate::refusal::{Code, Refusal};

/// `None` unless its route takes SigV4.
pub async fn request<'a>(
    exchange: &'a Exchange,
    (caller, target): (&Caller, &'a Target),
    permit: &'a Permit,
    content: &mut Content,
) -> Result<Option<Request<'a>>, Refusal> {
    let Some(Auth::SigV4(form)) = permit.attached_route().map(|route| &route.auth) else { return Ok(None) };
    let line = (exchange.head.method.as_str(), target.authority.as_str(), target.path_and_query.as_str());
    let mut request =
        Request::new(form, line, &exchange.head.headers, !content.is_empty()).map_err(Refusal::bad_request)?;
    if request.payload.is_none() {
        request.payload = Some(aside(|| hash(exchange, caller, content)).await?.into());
    }
    Ok(Some(request))
}

async fn hash(exchange: &Exchange, caller: &Caller, content: &mut Content) -> Result<String, Refusal> {
    let (limit, mut digest) = (exchange.app().settings.limits.parked_body, Fingerprint::default());
    let message =
        format!("This body must be read to be signed, but is over {limit} (`limits.parked_body`). Do not retry.");
    let too_large = Refusal::new(Code::BodyUnreadable, message).with_status(StatusCode::PAYLOAD_TOO_LARGE);
    *content =
        std::mem::take(content).keep(exchange, caller, (limit.0, too_large), |bytes| digest.stream(bytes)).await?;
    Ok(digest.finish())
}
