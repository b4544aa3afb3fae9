//! An OAuth client, and what its token endpoint answers (RFC 6749).

use base64::prelude::*;
use http::StatusCode;
use http::header::AUTHORIZATION;
use percent_encoding::utf8_percent_encode;

use super::Secret;
use super::fault::{Cause, Fault};
use super::outside::{Answer, Outside, Way, post_form};
use crate::net::Url;
use crate::policy::{ClientAuth, Grant, OAuth2};
use crate::scrub::URL_ESCAPED;

/// The variables of the bundle. `keyward login` writes them.
pub const CLIENT_ID: &str = "CLIENT_ID";
pub const CLIENT_SECRET: &str = "CLIENT_SECRET";
pub const REFRESH_TOKEN: &str = "REFRESH_TOKEN";
pub const ACCESS_TOKEN: &str = "ACCESS_TOKEN";
/// Of `ACCESS_TOKEN`, in milliseconds since the epoch.
pub const EXPIRES_AT: &str = "EXPIRES_AT";
pub const TOKEN_URL: &str = "TOKEN_URL";
pub const RESOURCE: &str = "RESOURCE";
pub const CLIENT_AUTH: &str = "CLIENT_AUTH";
pub const CLIENT_REGISTERED: &str = "CLIENT_REGISTERED";

/// The standard's word for a grant that is gone, then GitHub's and Slack's.
const REVOKED: [&str; 3] = ["invalid_grant", "bad_refresh_token", "invalid_refresh_token"];
/// Only these are repeated. Any other text of a server's could be an echo of what it was sent.
const KNOWN_ERRORS: &str = "invalid_request invalid_client unauthorized_client unsupported_grant_type invalid_scope \
    invalid_target access_denied expired_token authorization_pending slow_down invalid_redirect_uri \
    invalid_client_metadata unsupported_response_type server_error temporarily_unavailable";

pub fn known_error(error: &str) -> Option<&'static str> {
    KNOWN_ERRORS.split_whitespace().chain(REVOKED).find(|known| *known == error)
}

pub struct Client {
    pub id: String,
    pub secret: Option<String>,
    pub auth: ClientAuth,
}

impl Client {
    pub fn of(form: &OAuth2, secret: &Secret) -> Result<Self, Fault> {
        let found = (secret.variable(CLIENT_AUTH) == Some("post")).then_some(ClientAuth::Post);
        Ok(Self {
            id: secret.required(CLIENT_ID)?.into(),
            secret: secret.variable(CLIENT_SECRET).map(String::from),
            auth: form.client_auth.or(found).unwrap_or(ClientAuth::Basic),
        })
    }

    pub async fn post(
        &self,
        outside: &Outside,
        (url, way): (&Url, &Way),
        fields: &[(&str, &str)],
    ) -> Result<Answer, String> {
        let (mut fields, mut login) = (fields.to_vec(), None);
        match (&self.secret, self.auth) {
            (Some(secret), ClientAuth::Basic) => {
                // Not every server reads `+` as a space.
                let encoded = |text: &String| utf8_percent_encode(text, URL_ESCAPED).to_string();
                login = Some(BASE64_STANDARD.encode([&self.id, secret].map(encoded).join(":")));
            }
            (Some(secret), ClientAuth::Post) => fields.extend([("client_id", &*self.id), ("client_secret", secret)]),
            (None, _) => fields.push(("client_id", &self.id)),
        }
        let (head, body) = post_form(&fields);
        let head = login.into_iter().fold(head, |head, login| head.header(AUTHORIZATION, format!("Basic {login}")));
        outside.call(url, way, (head, body)).await
    }
}

/// Whether its tokens come of a person's sign-in, as against the client's own credentials.
pub fn is_delegated(form: &OAuth2, secret: Option<&Secret>) -> bool {
    match form.grant {
        Some(grant) => grant == Grant::RefreshToken,
        None => {
            form.token_url.is_none()
                || secret.is_some_and(|secret| secret.has_refresh_token() || secret.variable(ACCESS_TOKEN).is_some())
        }
    }
}

pub fn is_signed_in(secret: &Secret) -> bool {
    let has_ended = || {
        secret.variable(EXPIRES_AT).and_then(|end| end.parse().ok()).is_some_and(|end: i64| end <= crate::clock::now())
    };
    secret.has_refresh_token() || (secret.variable(ACCESS_TOKEN).is_some() && !has_ended())
}

/// The fields that say what a token is for.
pub fn target<'a>(resource: Option<&'a str>, form: &'a OAuth2) -> impl Iterator<Item = (&'a str, &'a str)> {
    resource.map(|text| ("resource", text)).into_iter().chain(form.audience.as_deref().map(|text| ("audience", text)))
}

impl Answer {
    pub fn error(&self) -> Option<&'static str> {
        known_error(self.text("error")?)
    }

    /// Goes on from the endpoint's address.
    pub fn complaint(&self) -> String {
        let detail = self.error().or(self.status.is_success().then_some("not what was asked for"));
        format!("answered {}{}", self.status, detail.map(|detail| format!(" ({detail})")).unwrap_or_default())
    }

    pub fn is_revocation(&self) -> bool {
        !self.status.is_server_error() && self.error().is_some_and(|error| REVOKED.contains(&error))
    }

    pub fn cause(&self) -> Cause {
        let is_busy = [StatusCode::REQUEST_TIMEOUT, StatusCode::TOO_MANY_REQUESTS].contains(&self.status);
        if self.status.is_client_error() && !is_busy { Cause::Client } else { Cause::Outage }
    }
}
