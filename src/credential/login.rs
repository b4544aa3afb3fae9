//! A person's sign-in: registering a client (RFC 7591), then PKCE (RFC 7636) or the device flow (RFC 8628).

mod discovery;

use std::sync::Arc;
use std::time::Duration;

use base64::prelude::*;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use self::discovery::{Discovery, Found, named_url};
use super::oauth::{self, *};
use super::outside::{Answer, Way, post_json};
use super::{Value, Vault};
use crate::clock;
use crate::config::Span;
use crate::crypto::{random, sha256};
use crate::net::{HostPattern, Scheme, Url};
use crate::policy::{ClientAuth, Grant, Minter, OAuth2, Subject};
use crate::text::excerpt;

const DEVICE_GRANT: &str = "urn:ietf:params:oauth:grant-type:device_code";
pub const LONGEST: Span = Span::seconds(30 * 60);
/// The device flow's usual pause in seconds, and what each `slow_down` or failure adds to it.
const POLL_STEP: i64 = 5;

/// One that has begun. Its errors go on from "cannot sign in:".
pub struct Login {
    pub subject: Arc<Subject>,
    pub expires_at: i64,
    vault: Arc<Vault>,
    client: Client,
    is_registered: bool,
    token_url: Url,
    resource: Option<String>,
    flow: Flow,
}

enum Flow {
    Browser { state: String, verifier: String, redirect_uri: String, found: Found },
    Device { code: String, pause: i64 },
}

/// Where the person goes.
#[derive(Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Invitation {
    pub url: String,
    /// To type there, in the device flow.
    pub user_code: Option<String>,
    /// What the browser must bring back, in the other.
    pub state: Option<String>,
}

fn form_of(subject: &Subject) -> Result<&OAuth2, String> {
    let mut forms = subject.routes().filter_map(|route| match route.minter.as_deref()? {
        Minter::OAuth2(form) if form.grant != Some(Grant::ClientCredentials) => Some(&**form),
        _ => None,
    });
    forms.next().ok_or_else(|| "its `auth` is not `oauth2` with a refresh token".into())
}

fn failed(url: &Url, why: impl std::fmt::Display) -> String {
    format!("{}{} {why}", url.origin, url.path.path())
}

impl Login {
    /// Without a `redirect_uri` it takes the device flow.
    pub async fn begin(
        vault: Arc<Vault>,
        subject: Arc<Subject>,
        redirect_uri: Option<String>,
    ) -> Result<(Self, Invitation), String> {
        let (form, way) = (form_of(&subject)?, Way::of(&subject));
        let (written, name) = match redirect_uri {
            Some(_) => (&form.authorize_url, "authorization_endpoint"),
            None => (&form.device_url, "device_authorization_endpoint"),
        };
        let host = subject.hosts.iter().flatten().find_map(HostPattern::origin);
        let found = match form.token_url.is_some() && written.is_some() {
            true => Found::default(),
            false => Discovery { outside: &vault.outside, way: &way }.run(form, host).await?,
        };
        let endpoint = |written: &Option<Url>, name| match written {
            Some(url) => Ok(url.clone()),
            None => found.endpoint(name)?.ok_or_else(|| format!("its server has no {name}")),
        };
        let (start, token_url) = (endpoint(written, name)?, endpoint(&form.token_url, "token_endpoint")?);
        let scope = if form.scopes.is_empty() { &found.scopes[..] } else { &form.scopes }.join(" ");
        let resource = form.resource.clone().or(found.resource.clone());

        // A client that Keyward registered is not used again: it may be another server's, and its port has changed.
        let stored = vault.last_known(&subject, None).filter(|secret| secret.variable(CLIENT_REGISTERED).is_none());
        let own = stored.and_then(|secret| Client::of(form, &secret).ok());
        let is_registered = own.is_none();
        let mut client = match own {
            Some(client) => client,
            None => register(&vault, &way, &found, redirect_uri.as_deref(), &scope).await?,
        };
        if !is_registered
            && found.supports("token_endpoint_auth_methods_supported", "client_secret_basic") == Some(false)
        {
            client.auth = form.client_auth.unwrap_or(ClientAuth::Post);
        }

        let mut fields = Vec::from_iter(oauth::target(resource.as_deref(), form));
        fields.extend((!scope.is_empty()).then_some(("scope", &*scope)));
        let (flow, invitation, life) = match redirect_uri {
            Some(redirect_uri) => by_browser(&start, &client, fields, redirect_uri, found)?,
            None => by_device(&start, client.post(&vault.outside, (&start, &way), &fields).await)?,
        };
        let expires_at = clock::now() + life.min(LONGEST.millis());
        Ok((Self { subject, expires_at, vault, client, is_registered, token_url, resource, flow }, invitation))
    }

    /// The bundle to store. `callback` is the query that the browser brought back; the device flow waits instead.
    pub async fn finish(&self, callback: &str) -> Result<Value, String> {
        let answer = match &self.flow {
            Flow::Browser { state, verifier, redirect_uri, found } => {
                let code = code_in(callback, state, found)?;
                let proof = [("code", &*code), ("code_verifier", verifier), ("redirect_uri", redirect_uri)];
                self.ask_for_token("authorization_code", &proof).await?
            }
            Flow::Device { code, pause } => self.poll(code, *pause).await?,
        };
        let access = answer.text("access_token").filter(|_| answer.status.is_success());
        let access = access.ok_or_else(|| failed(&self.token_url, answer.complaint()))?;
        let (refresh, token_url) = (answer.text("refresh_token"), self.token_url.to_string());
        let end = answer
            .seconds("expires_in")
            .filter(|_| refresh.is_none())
            .map(|life| (clock::now() + life * 1000).to_string());
        let learned = [
            (CLIENT_ID, Some(&*self.client.id)),
            (CLIENT_SECRET, self.client.secret.as_deref()),
            (CLIENT_AUTH, (self.client.auth == ClientAuth::Post).then_some("post")),
            (CLIENT_REGISTERED, self.is_registered.then_some("true")),
            (REFRESH_TOKEN, refresh),
            (ACCESS_TOKEN, refresh.is_none().then_some(access)),
            (EXPIRES_AT, end.as_deref()),
            (TOKEN_URL, Some(&token_url)),
            (RESOURCE, self.resource.as_deref()),
        ];
        let mut variables =
            self.vault.last_known(&self.subject, None).map(|old| old.value.bundle()).unwrap_or_default();
        for (name, value) in learned {
            match value {
                Some(value) => variables.insert(name.into(), value.into()),
                None => variables.remove(name),
            };
        }
        Ok(Value::Bundle(variables))
    }

    async fn poll(&self, code: &str, mut pause: i64) -> Result<Answer, String> {
        while clock::now() + pause * 1000 < self.expires_at {
            tokio::time::sleep(Duration::from_secs(pause.unsigned_abs())).await;
            match self.ask_for_token(DEVICE_GRANT, &[("device_code", code)]).await {
                Ok(answer) if answer.error() == Some("authorization_pending") => {}
                Ok(answer) if answer.error() != Some("slow_down") && !answer.status.is_server_error() => {
                    return Ok(answer);
                }
                _ => pause += POLL_STEP,
            }
        }
        Err("the code has expired".into())
    }

    async fn ask_for_token(&self, grant: &str, proof: &[(&str, &str)]) -> Result<Answer, String> {
        let mut fields = [&[("grant_type", grant)], proof].concat();
        fields.extend(self.resource.as_deref().map(|resource| ("resource", resource)));
        let answer = self.client.post(&self.vault.outside, (&self.token_url, &Way::of(&self.subject)), &fields).await;
        answer.map_err(|why| failed(&self.token_url, why))
    }
}

async fn register(
    vault: &Vault,
    way: &Way,
    found: &Found,
    redirect_uri: Option<&str>,
    scope: &str,
) -> Result<Client, String> {
    let url = found.endpoint("registration_endpoint")?;
    let url = url.ok_or("its server registers no clients, so the secret must be a bundle with a CLIENT_ID of yours")?;
    let is_offered = |method: &&str| found.supports("token_endpoint_auth_methods_supported", method) == Some(true);
    let method = ["none", "client_secret_basic", "client_secret_post"]
        .into_iter()
        .find(is_offered)
        .unwrap_or("client_secret_basic");
    let wanted = [
        ("client_name", json!("Keyward")),
        ("application_type", json!("native")),
        ("grant_types", json!([redirect_uri.map_or(DEVICE_GRANT, |_| "authorization_code"), "refresh_token"])),
        ("response_types", json!(Vec::from_iter(redirect_uri.map(|_| "code")))),
        ("redirect_uris", json!(redirect_uri.map(|uri| [uri]))),
        ("token_endpoint_auth_method", json!(method)),
        ("scope", json!(Some(scope).filter(|scope| !scope.is_empty()))),
    ];
    let request = post_json(&wanted.into_iter().filter(|(_, value)| !value.is_null()).collect());
    let answer = vault.outside.call(&url, way, request).await.map_err(|why| failed(&url, why))?;
    let id = answer
        .text("client_id")
        .filter(|_| answer.status.is_success())
        .ok_or_else(|| failed(&url, answer.complaint()))?;
    let method = answer.text("token_endpoint_auth_method").unwrap_or(method);
    Ok(Client {
        id: id.into(),
        secret: answer.text("client_secret").filter(|_| method != "none").map(String::from),
        auth: if method == "client_secret_post" { ClientAuth::Post } else { ClientAuth::Basic },
    })
}

/// With how long the person has.
type Started = Result<(Flow, Invitation, i64), String>;

fn by_browser(start: &Url, client: &Client, fields: Vec<(&str, &str)>, redirect_uri: String, found: Found) -> Started {
    if found.supports("code_challenge_methods_supported", "S256") == Some(false) {
        return Err("its server does not support PKCE with S256".into());
    }
    let [state, verifier] = [(); 2].map(|()| BASE64_URL_SAFE_NO_PAD.encode(random::<32>()));
    let query = form_urlencoded::Serializer::new(String::new())
        .extend_pairs([
            ("response_type", "code"),
            ("client_id", &client.id),
            ("redirect_uri", &redirect_uri),
            ("state", &state),
        ])
        .append_pair("code_challenge", &BASE64_URL_SAFE_NO_PAD.encode(sha256(&verifier)))
        .append_pair("code_challenge_method", "S256")
        .extend_pairs(fields)
        .finish();
    let url = format!("{start}{}{query}", if start.path.query().is_some() { '&' } else { '?' });
    let invitation = Invitation { url, user_code: None, state: Some(state.clone()) };
    Ok((Flow::Browser { state, verifier, redirect_uri, found }, invitation, LONGEST.millis()))
}

fn by_device(start: &Url, answer: Result<Answer, String>) -> Started {
    let answer = answer.map_err(|why| failed(start, why))?;
    // Google says `verification_url`.
    let place =
        ["verification_uri_complete", "verification_uri", "verification_url"].iter().find_map(|name| answer.text(name));
    let (Some(code), Some(user_code), Some(place)) = (answer.text("device_code"), answer.text("user_code"), place)
    else {
        return Err(failed(start, answer.complaint()));
    };
    let url = named_url(place, start.origin.scheme == Scheme::Https)?.to_string();
    Ok((
        Flow::Device { code: code.into(), pause: answer.seconds("interval").unwrap_or(POLL_STEP) },
        Invitation { url, user_code: Some(excerpt(user_code, 64)), state: None },
        answer.seconds("expires_in").map_or(LONGEST.millis(), |seconds| seconds * 1000),
    ))
}

fn code_in(callback: &str, state: &str, found: &Found) -> Result<String, String> {
    let field = |name| form_urlencoded::parse(callback.as_bytes()).find(|(own, _)| own == name).map(|(_, value)| value);
    // RFC 9207: a code that another server issued must not go to this one.
    let is_issuers = match (field("iss"), found.issuer()) {
        (Some(named), Some(expected)) => named == expected,
        (named, _) => named.is_some() || !found.names_itself_in_answers(),
    };
    if field("state").is_none_or(|own| own != state) || !is_issuers {
        return Err("the browser's answer belongs to another sign-in".into());
    }
    let error = field("error").and_then(|error| known_error(&error)).unwrap_or("no code");
    field("code").map(String::from).ok_or_else(|| format!("its server refused ({error})"))
}
