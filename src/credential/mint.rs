//! Trading a secret for a token.

use std::sync::Arc;
use std::time::UNIX_EPOCH;

use http::header::{ACCEPT, AUTHORIZATION};
use serde::Deserialize;
use serde_json::json;

use super::fault::{Cause, Fault};
use super::grants::Access;
use super::kept::Fetched;
use super::oauth::{self, ACCESS_TOKEN, Client, REFRESH_TOKEN, RESOURCE, TOKEN_URL};
use super::outside::{Answer, Way, post_form, post_json};
use super::{Secret, Vault, rsa};
use crate::clock;
use crate::crypto::sha256;
use crate::net::Url;
use crate::policy::{ClientAuth, Gcp, GithubApp, Minter, OAuth2};

/// In seconds, for a token that states none.
const USUAL_LIFE: i64 = 3600;
const RENEWED_WITHIN: i64 = 60_000;
const GITHUB_API: &str = "https://api.github.com";
const GOOGLE_TOKEN_URL: &str = "https://oauth2.googleapis.com/token";
const GOOGLE_SCOPE: &str = "https://www.googleapis.com/auth/cloud-platform";

/// One fetch of a token.
pub struct Minting {
    pub vault: Arc<Vault>,
    pub name: Arc<str>,
    pub secret: Arc<Secret>,
    pub way: Way,
    /// The token that this one follows.
    pub earlier: Option<Arc<Secret>>,
    /// Of the fetch before this one.
    pub last_fault: Option<Fault>,
}

struct Token {
    text: String,
    issued_at: i64,
    /// In milliseconds.
    life: i64,
}

impl Token {
    fn new(text: String, seconds: Option<i64>) -> Self {
        Self { text, issued_at: clock::now(), life: seconds.unwrap_or(USUAL_LIFE) * 1000 }
    }

    fn renew_at(&self) -> i64 {
        self.issued_at + self.life - RENEWED_WITHIN.min(self.life / 2)
    }
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum GoogleKey {
    ServiceAccount {
        client_email: String,
        private_key: String,
        private_key_id: Option<String>,
        token_uri: Option<String>,
    },
    AuthorizedUser {
        client_id: String,
        client_secret: String,
        refresh_token: String,
        token_uri: Option<String>,
    },
}

impl GoogleKey {
    fn of(secret: &Secret) -> Result<Self, Fault> {
        // serde's own words would quote the key.
        let key = serde_json::from_str(secret.value.text().trim_start_matches('\u{feff}'));
        key.map_err(|_| Fault::of_value("is not the JSON of a Google service account or authorized user"))
    }
}

/// Whether the secret is of the kind that this form trades.
pub fn check(minter: &Minter, secret: &Secret) -> Result<(), Fault> {
    match minter {
        Minter::OAuth2(_) if secret.variable(ACCESS_TOKEN).is_some() => Ok(()),
        Minter::OAuth2(form) => Client::of(form, secret).map(drop),
        Minter::GithubApp(_) => rsa::signer(secret.single()?).map(drop),
        Minter::Gcp(_) => GoogleKey::of(secret).map(drop),
    }
}

impl Minting {
    pub async fn run(self, minter: Arc<Minter>) -> Result<Fetched, Fault> {
        let minted = match &*minter {
            Minter::OAuth2(form) => self.oauth2(form).await,
            Minter::GithubApp(app) => self.github(app).await,
            Minter::Gcp(form) => self.google(form).await,
        };
        let token = minted.inspect_err(|fault| tracing::warn!("the secret {} {}", self.name, fault.why))?;
        let (renew_at, expires_at) = (token.renew_at(), token.issued_at + token.life);
        let value = Secret::token(token.text, self.secret.version, (clock::now(), expires_at), self.earlier.as_deref());
        Ok(Fetched { value, renew_at, expires_at })
    }

    async fn oauth2(&self, form: &OAuth2) -> Result<Token, Fault> {
        let secret = &*self.secret;
        let (is_delegated, first) = (oauth::is_delegated(form, Some(secret)), secret.variable(REFRESH_TOKEN));
        if is_delegated && first.is_none() {
            return Ok(Token::new(secret.required(ACCESS_TOKEN)?.into(), None));
        }
        let url = form.token_url.clone().map_or_else(|| parse_url(secret.required(TOKEN_URL)?), Ok)?;
        let (client, scope) = (Client::of(form, secret)?, form.scopes.join(" "));
        let mut fields = Vec::from_iter(oauth::target(form.resource.as_deref().or(secret.variable(RESOURCE)), form));
        if let Some(first) = first.filter(|_| is_delegated) {
            return self.refresh((&client, &url), first, &fields, Cause::Login).await;
        }
        fields.push(("grant_type", "client_credentials"));
        fields.extend((!scope.is_empty()).then_some(("scope", &*scope)));
        access_token(&url, &answered(&url, client.post(&self.vault.outside, (&url, &self.way), &fields).await)?)
    }

    async fn refresh(
        &self,
        (client, url): (&Client, &Url),
        first: &str,
        target: &[(&str, &str)],
        if_revoked: Cause,
    ) -> Result<Token, Fault> {
        let unstorable = |error: anyhow::Error| {
            tracing::error!("cannot store the refresh token of {}: {error:#}", self.name);
            Fault::new(Cause::Outage, "cannot be refreshed while the store fails")
        };
        let mut claim = self.vault.grants.claim(&self.name, first).await.map_err(unstorable)?;
        let request = hex::encode(sha256(format!("{url} {} {target:?}", client.id)));
        let is_news =
            |token: &str| self.earlier.as_ref().is_none_or(|earlier| earlier.for_sending(None) != Some(token));
        let shared = claim.grant.access.clone().filter(|access| access.request == request);
        let shared = shared.map(|Access { token, issued_at, life, .. }| Token { text: token, issued_at, life });
        let doubtful = claim.doubtful_token().map(Box::new);
        let refused = self.last_fault.clone().filter(|fault| doubtful.is_some() && fault.stale_token == doubtful);
        let outcome = match (shared.filter(|token| is_news(&token.text) && clock::now() < token.renew_at()), refused) {
            (Some(token), _) => Ok(token),
            (None, Some(fault)) => Err(fault),
            (None, None) => {
                let spent = self.spend((client, url), &mut claim.grant.refresh_token, target, if_revoked).await;
                spent.map_err(|fault| Fault { stale_token: doubtful.filter(|_| fault.cause == if_revoked), ..fault })
            }
        };
        if let Ok(Token { text, issued_at, life }) = &outcome {
            claim.grant.access = Some(Access { request, token: text.clone(), issued_at: *issued_at, life: *life });
        }
        claim.release().await.map_err(unstorable).and(outcome)
    }

    /// Leaves the next refresh token in place of this one.
    async fn spend(
        &self,
        (client, url): (&Client, &Url),
        refresh_token: &mut String,
        target: &[(&str, &str)],
        if_revoked: Cause,
    ) -> Result<Token, Fault> {
        let fields = [&[("grant_type", "refresh_token"), ("refresh_token", refresh_token.as_str())], target].concat();
        let answer = answered(url, client.post(&self.vault.outside, (url, &self.way), &fields).await)?;
        if answer.is_revocation() {
            return Err(Fault::new(
                if_revoked,
                format!("has been revoked or has expired: {} {}", url.origin, answer.complaint()),
            ));
        }
        if let Some(next) = answer.text("refresh_token").filter(|_| answer.status.is_success()) {
            *refresh_token = next.into();
        }
        access_token(url, &answer)
    }

    async fn github(&self, app: &GithubApp) -> Result<Token, Fault> {
        // GitHub allows ten minutes, and advises starting one early.
        let now = clock::now() / 1000;
        let claims = json!({ "iss": app.app_id.to_string(), "iat": now - 60, "exp": now + 480 });
        let jwt = rsa::jwt(self.secret.single()?, None, &claims)?;
        let api = app.api_url.clone().map_or_else(|| parse_url(GITHUB_API), Ok)?;
        let url =
            api.join(&format!("/app/installations/{}/access_tokens", app.installation_id)).map_err(Fault::of_value)?;
        let narrowing = [("repositories", json!(app.repositories)), ("permissions", json!(app.permissions))];
        let (head, body) = post_json(&narrowing.into_iter().filter(|(_, value)| !value.is_null()).collect());
        let head = head.header(AUTHORIZATION, format!("Bearer {jwt}")).header(ACCEPT, "application/vnd.github+json");
        let answer = answered(&url, self.vault.outside.call(&url, &self.way, (head, body)).await)?;
        let end = answer.text("expires_at").and_then(|time| humantime::parse_rfc3339(time).ok());
        let life = end.and_then(|end| end.duration_since(UNIX_EPOCH).ok()).map(|end| end.as_secs() as i64 - now);
        Ok(Token::new(token_in(&url, &answer, "token")?, life.filter(|life| *life > 0)))
    }

    async fn google(&self, form: &Gcp) -> Result<Token, Fault> {
        match GoogleKey::of(&self.secret)? {
            GoogleKey::AuthorizedUser { client_id, client_secret, refresh_token, token_uri } => {
                let client = Client { id: client_id, secret: Some(client_secret), auth: ClientAuth::Post };
                let url = parse_url(token_uri.as_deref().unwrap_or(GOOGLE_TOKEN_URL))?;
                let scope = form.scopes.as_ref().map(|scopes| scopes.join(" "));
                let narrowing = Vec::from_iter(scope.as_deref().map(|scope| ("scope", scope)));
                self.refresh((&client, &url), &refresh_token, &narrowing, Cause::Revoked).await
            }
            GoogleKey::ServiceAccount { client_email, private_key, private_key_id, token_uri } => {
                let (now, scope) =
                    (clock::now() / 1000, form.scopes.as_ref().map_or(GOOGLE_SCOPE.into(), |all| all.join(" ")));
                let audience = token_uri.as_deref().unwrap_or(GOOGLE_TOKEN_URL);
                let claims =
                    json!({ "iss": client_email, "scope": scope, "aud": audience, "iat": now, "exp": now + 3600 });
                let claims = crate::policy::with(claims.as_object(), [("sub", json!(form.subject))]).into();
                let (jwt, url) = (rsa::jwt(&private_key, private_key_id.as_deref(), &claims)?, parse_url(audience)?);
                let request =
                    post_form(&[("grant_type", "urn:ietf:params:oauth:grant-type:jwt-bearer"), ("assertion", &jwt)]);
                access_token(&url, &answered(&url, self.vault.outside.call(&url, &self.way, request).await)?)
            }
        }
    }
}

fn parse_url(text: &str) -> Result<Url, Fault> {
    text.parse().map_err(|fault| Fault::of_value(format!("names a token endpoint that is wrong: {fault}")))
}

fn no_token(cause: Cause, url: &Url, why: &str) -> Fault {
    Fault::new(cause, format!("yields no token: {} {why}", url.origin))
}

fn answered(url: &Url, answer: Result<Answer, String>) -> Result<Answer, Fault> {
    answer.map_err(|why| no_token(Cause::Outage, url, &why))
}

fn access_token(url: &Url, answer: &Answer) -> Result<Token, Fault> {
    Ok(Token::new(token_in(url, answer, "access_token")?, answer.seconds("expires_in")))
}

fn token_in(url: &Url, answer: &Answer, field: &str) -> Result<String, Fault> {
    let token = answer.text(field).filter(|token| answer.status.is_success() && !token.trim().is_empty());
    token.map(String::from).ok_or_else(|| no_token(answer.cause(), url, &answer.complaint()))
}
