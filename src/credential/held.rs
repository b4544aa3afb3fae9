//! From a subject to what goes on its requests: the value, wherever that is kept, and any token made from it.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use super::fault::{Cause, Fault};
use super::kept::Kept;
use super::mint::{self, Minting};
use super::outside::Way;
use super::{Given, Secret, Vault, oauth};
use crate::aside::aside;
use crate::policy::{Attach, Auth, Delivery, Minter, Permit, Route, Subject};
use crate::refusal::{Code, Refusal};

const TOKEN_PATIENCE: Duration = Duration::from_secs(15);
/// While the old token lasts. It is worth a short wait, because some servers revoke that token as they renew it.
const RENEWAL_PATIENCE: Duration = Duration::from_secs(1);

pub struct Held<'a> {
    pub(super) subject: &'a Subject,
    /// What `{secret}` stands for.
    pub(super) secret: Arc<Secret>,
    /// Where that is kept, if it is a token.
    pub(super) token: Option<Arc<Kept>>,
}

impl Vault {
    /// `None` if the request goes as the client sent it.
    pub async fn hold<'a>(
        self: &Arc<Self>,
        permit: &'a Permit,
        given: Option<&Given>,
    ) -> Result<Option<Held<'a>>, Refusal> {
        let subject = permit.subject().filter(|_| !matches!(permit.attach(), Attach::Nothing));
        let Some(subject) = subject.filter(|subject| subject.secret.is_some()) else { return Ok(None) };
        let minter = permit.attached_route().and_then(|route| route.minter.as_ref());
        let secret = check_signed_in(minter, subject, self.value_of(subject, given).await);
        let secret = secret.map_err(|fault| fault.refusal(subject))?;
        secret.check_usable_as(subject)?;
        let Some(minter) = minter else { return Ok(Some(Held { subject, secret, token: None })) };
        let kept = secret.token_of(minter);
        let token = match kept.current() {
            Some(token) => token,
            None => aside(|| self.renew_token(subject, secret, minter, &kept)).await,
        };
        Ok(Some(Held { subject, secret: token.map_err(|fault| fault.refusal(subject))?, token: Some(kept) }))
    }

    /// The value behind a subject. It may take as long as its sources may.
    pub async fn value_of(self: &Arc<Self>, subject: &Subject, given: Option<&Given>) -> Result<Arc<Secret>, Fault> {
        match &subject.source {
            Some(sources) => aside(|| self.read_sources(sources, given)).await,
            None => self.last_known(subject, given).ok_or_else(Fault::not_set),
        }
    }

    /// For describing a value, not for using it.
    pub fn last_known(&self, subject: &Subject, given: Option<&Given>) -> Option<Arc<Secret>> {
        let name = subject.secret.as_deref()?;
        match &subject.source {
            Some(sources) => self.last_read(sources, given),
            None => given.and_then(|given| given.get(name)).or_else(|| self.get(name)),
        }
    }

    /// What stands in the way of using a subject. It reads sources, but fetches no token.
    pub async fn fault_of(self: &Arc<Self>, subject: &Subject) -> Option<Fault> {
        let value = self.value_of(subject, None).await;
        let check = |route: Option<&Arc<Route>>| {
            let minter = route.and_then(|route| route.minter.as_ref());
            let secret = check_signed_in(minter, subject, value.clone())?;
            match route.map(|route| &route.auth) {
                _ if subject.delivery == Delivery::SshAgent => secret.ssh_key().map(drop),
                Some(Auth::SigV4(_)) => secret.aws_signer().map(drop),
                Some(Auth::Mtls) => secret.certificate().map(drop),
                _ => minter.map_or(Ok(()), |minter| {
                    let kept = secret.token_of(minter);
                    kept.fault()
                        .map_or_else(|| kept.latest().map_or_else(|| mint::check(minter, &secret), |_| Ok(())), Err)
                }),
            }
        };
        subject.secret.as_ref().and(subject.routes().map(Some).chain([None]).try_for_each(check).err())
    }

    async fn renew_token(
        self: &Arc<Self>,
        subject: &Subject,
        secret: Arc<Secret>,
        minter: &Arc<Minter>,
        kept: &Arc<Kept>,
    ) -> Result<Arc<Secret>, Fault> {
        let name = subject.secret.clone().unwrap_or_default();
        let (earlier, last_fault) = (kept.latest(), kept.fault());
        let minting = Minting { vault: self.clone(), name, secret, way: Way::of(subject), earlier, last_fault };
        let renewal = kept.clone().renew(&self.outside.runtime, minting.run(minter.clone()));
        let deadline = match kept.unexpired() {
            Some(_) => kept.fetching_since().unwrap_or_else(Instant::now) + RENEWAL_PATIENCE,
            None => Instant::now() + TOKEN_PATIENCE,
        };
        timeout_at(deadline, renewal).await.unwrap_or_else(|_| {
            kept.unexpired()
                .ok_or_else(|| Fault::new(Cause::Outage, "yields no token: its endpoint did not answer in time"))
        })
    }
}

impl Secret {
    pub fn check_usable_as(&self, subject: &Subject) -> Result<(), Refusal> {
        if self.details.is_kept_from_agents && subject.connection.is_none() {
            return Err(Refusal::new(
                Code::NotGranted,
                format!("{} is not available to agents. Do not retry.", subject.id),
            ));
        }
        Ok(())
    }
}

fn check_signed_in(
    minter: Option<&Arc<Minter>>,
    subject: &Subject,
    value: Result<Arc<Secret>, Fault>,
) -> Result<Arc<Secret>, Fault> {
    let Some(Minter::OAuth2(form)) = minter.map(Arc::as_ref) else { return value };
    let secret =
        if subject.source.is_some() { Some(&**value.as_ref().map_err(Fault::clone)?) } else { value.as_deref().ok() };
    if oauth::is_delegated(form, secret) && !secret.is_some_and(oauth::is_signed_in) {
        return Err(Fault::new(Cause::Login, "holds no live sign-in"));
    }
    value
}
