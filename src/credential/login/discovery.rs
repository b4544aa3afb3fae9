//! Finding a resource's authorization server (RFC 9728) and that server's endpoints (RFC 8414, OpenID).

use http::header::WWW_AUTHENTICATE;
use serde_json::Value;

use crate::credential::outside::{Answer, Outside, Way, get};
use crate::net::{Origin, Scheme, Url};
use crate::policy::OAuth2;
use crate::text::excerpt;

#[derive(Default)]
pub struct Found {
    pub resource: Option<String>,
    /// Those that the resource names.
    pub scopes: Vec<String>,
    /// The authorization server's. Null if it was not needed.
    metadata: Value,
    /// Whether what it names must be https.
    is_secure: bool,
}

impl Found {
    pub fn issuer(&self) -> Option<&str> {
        self.metadata.get("issuer")?.as_str()
    }

    pub fn endpoint(&self, name: &str) -> Result<Option<Url>, String> {
        self.metadata.get(name).and_then(Value::as_str).map(|text| named_url(text, self.is_secure)).transpose()
    }

    /// `None` if the server has no such list.
    pub fn supports(&self, list: &str, item: &str) -> Option<bool> {
        Some(self.metadata.get(list)?.as_array()?.iter().any(|own| own == item))
    }

    pub fn names_itself_in_answers(&self) -> bool {
        self.metadata.get("authorization_response_iss_parameter_supported") == Some(&Value::Bool(true))
    }
}

pub struct Discovery<'a> {
    pub outside: &'a Outside,
    pub way: &'a Way,
}

impl Discovery<'_> {
    /// `host` is the connection's first, which is taken for the resource if the form names none.
    pub async fn run(&self, form: &OAuth2, host: Option<Origin>) -> Result<Found, String> {
        let mut found = Found::default();
        let root = |origin: &Origin| Url { origin: origin.clone(), path: http::uri::PathAndQuery::from_static("/") };
        let resource = form.resource.as_ref().and_then(|text| text.parse().ok()).or(host.as_ref().map(root));
        let named = match (&form.issuer, &resource) {
            (None, Some(resource)) => self.server_of(resource, &mut found).await?,
            _ => form.issuer.clone(),
        };
        let issuer = named.or(form.token_url.as_ref().or(resource.as_ref()).map(|url| root(&url.origin)));
        let issuer = issuer.ok_or("its `oauth2` needs a `resource` or an `issuer`")?;
        (found.metadata, found.is_secure) = (self.metadata_of(&issuer).await?, issuer.origin.scheme == Scheme::Https);
        Ok(found)
    }

    async fn server_of(&self, resource: &Url, found: &mut Found) -> Result<Option<Url>, String> {
        let is_secure = resource.origin.scheme == Scheme::Https;
        let unauthorized = self.fetch(resource).await?;
        let challenge = |name| {
            unauthorized
                .headers
                .get_all(WWW_AUTHENTICATE)
                .iter()
                .find_map(|value| parameter(value.to_str().ok()?, name))
        };
        let pointed_to = challenge("resource_metadata").map(|text| named_url(text, is_secure)).transpose()?;
        let usual =
            [resource.path.path(), ""].map(|path| well_known(&resource.origin, "oauth-protected-resource", path));
        let Some(answer) =
            self.first_with("resource", pointed_to.into_iter().chain(usual.into_iter().flatten())).await?
        else {
            return Ok(None);
        };
        // Or this server could have the sign-in made out for another, and be handed that one's tokens.
        let claimed = answer.text("resource").unwrap_or_default();
        if !claimed.parse().is_ok_and(|claimed| is_within(resource, &claimed)) {
            return Err(format!("the metadata of {resource} is about another resource, {}", excerpt(claimed, 200)));
        }
        let supported = answer.json.get("scopes_supported").and_then(Value::as_array).into_iter().flatten();
        found.scopes = match challenge("scope") {
            Some(scopes) => scopes.split(' ').map(String::from).collect(),
            None => supported.filter_map(Value::as_str).map(String::from).collect(),
        };
        found.resource = Some(claimed.into());
        let first = answer.json.pointer("/authorization_servers/0").and_then(Value::as_str);
        first.map(|text| named_url(text, is_secure)).transpose()
    }

    async fn metadata_of(&self, issuer: &Url) -> Result<Value, String> {
        let inserted = ["oauth-authorization-server", "openid-configuration"]
            .map(|name| well_known(&issuer.origin, name, issuer.path.path()));
        let places = inserted.into_iter().flatten().chain(issuer.join("/.well-known/openid-configuration"));
        let answer = self.first_with("issuer", places).await?.ok_or_else(|| {
            format!("{issuer} publishes no metadata; set `issuer`, or `token_url` with `authorize_url` or `device_url`")
        })?;
        let claimed = answer.text("issuer").unwrap_or_default();
        if claimed.parse::<Url>().and_then(|claimed| claimed.join("")) != issuer.join("") {
            return Err(format!("the metadata of {issuer} is about another issuer, {}", excerpt(claimed, 200)));
        }
        Ok(answer.json)
    }

    async fn first_with(&self, field: &str, places: impl Iterator<Item = Url>) -> Result<Option<Answer>, String> {
        for url in Vec::from_iter(places) {
            let answer = self.fetch(&url).await?;
            if answer.status.is_success() && answer.text(field).is_some() {
                return Ok(Some(answer));
            }
        }
        Ok(None)
    }

    async fn fetch(&self, url: &Url) -> Result<Answer, String> {
        self.outside.call(url, self.way, get()).await.map_err(|why| format!("{} {why}", url.origin))
    }
}

/// An address that a server gave.
pub fn named_url(text: &str, is_secure: bool) -> Result<Url, String> {
    let url = text.parse::<Url>().ok().filter(|url| url.origin.scheme == Scheme::Https || !is_secure);
    url.ok_or_else(|| format!("the server names {}, which is no https address", excerpt(text, 200)))
}

fn well_known(origin: &Origin, name: &str, path: &str) -> Option<Url> {
    format!("{origin}/.well-known/{name}{}", path.trim_end_matches('/')).parse().ok()
}

fn is_within(url: &Url, top: &Url) -> bool {
    let rest = url.path.path().strip_prefix(top.path.path().trim_end_matches('/'));
    url.origin == top.origin && rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

/// A quoted parameter of a challenge.
fn parameter<'a>(challenge: &'a str, name: &str) -> Option<&'a str> {
    let mut pieces = challenge.split('"');
    std::iter::from_fn(|| pieces.next().zip(pieces.next()))
        .find_map(|(before, value)| (before.strip_suffix('=')?.rsplit([' ', ',']).next()? == name).then_some(value))
}
