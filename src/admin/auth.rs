//! Who is calling the admin API.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;
use http::HeaderMap;
use http::header::AUTHORIZATION;

use super::console::session;
use super::error::ApiError;
use crate::app::App;
use crate::crypto::{Digest, new_token, sha256};
use crate::home::{Home, PRIVATE, write_atomically};
use crate::lease::Lease;
use crate::pass::Session;
use crate::policy::Email;
use crate::token::{Holder, Role};

pub const OWNER_VARIABLE: &str = "KEYWARD_OWNER_TOKEN";
const SHORTEST: usize = 16;

/// From the environment, else from `state/owner.token`, which the first start writes.
pub fn owner_token(home: &Home) -> Result<String> {
    let path = home.state("owner.token");
    let (source, token) = match std::env::var(OWNER_VARIABLE) {
        Ok(token) => (OWNER_VARIABLE.into(), token),
        Err(_) => {
            if !path.exists() {
                write_atomically(&path, format!("{}\n", new_token("kwa")).as_bytes(), PRIVATE)?;
            }
            (
                path.display().to_string(),
                std::fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))?,
            )
        }
    };
    ensure!(token.trim().len() >= SHORTEST, "the owner's token in {source} must be at least {SHORTEST} characters");
    Ok(token.trim().into())
}

/// Who a call comes from.
#[derive(Clone)]
pub struct Actor {
    pub holder: Arc<Holder>,
    pub token_hash: Digest,
    /// For an agent.
    pub lease: Option<Arc<Lease>>,
    /// For a browser.
    pub session: Option<Arc<Session>>,
}

impl Actor {
    fn agent(lease: &Arc<Lease>) -> Self {
        let holder = Holder {
            id: format!("agent:{}", lease.terms.agent),
            role: Role::Agent,
            email: None,
            org: None,
            created_at: 0,
        };
        Self { holder: holder.into(), token_hash: Digest::default(), lease: Some(lease.clone()), session: None }
    }

    pub async fn is_still_admitted(&self, app: &App) -> bool {
        if let Some(lease) = &self.lease {
            return lease.is_live(crate::clock::now())
                && app.suspensions.check(&app.policy.current(), &lease.terms.agent, None).is_ok();
        }
        app.tokens.find(&self.token_hash).is_some()
            && match &self.session {
                Some(session) => app.passes.find(session).await.is_ok_and(|found| found.is_some()),
                None => true,
            }
    }

    /// What the change log calls them.
    pub fn name(&self) -> String {
        self.holder.email.as_ref().map_or_else(|| self.holder.id.clone(), Email::to_string)
    }

    /// An agent may name no agent or conversation but its own.
    pub fn check_own(&self, agent: Option<&str>, conversation: Option<&str>) -> Result<(), ApiError> {
        let strays = |lease: &Arc<Lease>| {
            agent.is_some_and(|agent| agent != lease.terms.agent)
                || conversation.is_some_and(|id| id != lease.terms.conversation_id)
        };
        match self.lease.as_ref().is_some_and(strays) {
            true => Err(ApiError::forbidden("An agent acts only for itself, in its own conversation.")),
            false => Ok(()),
        }
    }
}

pub async fn admit(
    State((app, roles)): State<(Arc<App>, &'static [Role])>,
    mut request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    // Behind a load balancer, the caller's last write may have gone to another node.
    let _ = app.store.catch_up().await;
    app.store
        .check_recent(crate::clock::now())
        .or_else(|refusal| if roles.contains(&Role::Monitor) { Ok(()) } else { Err(refusal) })?;
    let session = session::presented(&app, request.headers())?.map(Arc::new);
    let token_hash = match &session {
        Some(session) => app.passes.find(session).await?,
        None => token(request.headers()).map(sha256),
    };
    let actor = token_hash
        .and_then(|token_hash| Some(Actor { holder: app.tokens.find(&token_hash)?, token_hash, lease: None, session }));
    // Only the proxy can put a lease there.
    let actor = request
        .extensions()
        .get()
        .map(Actor::agent)
        .or(actor)
        .ok_or_else(|| ApiError::unauthorized("Send a valid token as `Authorization: Bearer TOKEN`."))?;
    if !roles.contains(&actor.holder.role) {
        return Err(ApiError::forbidden("This token's role may not make this call."));
    }
    request.extensions_mut().insert(actor);
    Ok(next.run(request).await)
}

fn token(headers: &HeaderMap) -> Option<&str> {
    let text = |name: &str| headers.get(name)?.to_str().ok();
    let bearer = text(AUTHORIZATION.as_str())
        .and_then(|value| value.split_once(' '))
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    bearer.map(|(_, token)| token).or(text("x-intentic-control")).map(str::trim)
}
