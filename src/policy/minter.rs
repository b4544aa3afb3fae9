//! The forms of `auth` in which Keyward trades the secret for a token.

use std::collections::BTreeMap;
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::config::{List, from_text};
use crate::net::Url;

#[derive(Debug, PartialEq, Eq)]
pub enum Minter {
    OAuth2(Box<OAuth2>),
    GithubApp(GithubApp),
    Gcp(Gcp),
}

#[derive(Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct OAuth2 {
    pub token_url: Option<Url>,
    pub grant: Option<Grant>,
    pub scopes: List<String, true>,
    pub resource: Option<String>,
    pub audience: Option<String>,
    pub client_auth: Option<ClientAuth>,
    pub issuer: Option<Url>,
    pub authorize_url: Option<Url>,
    pub device_url: Option<Url>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Grant {
    ClientCredentials,
    RefreshToken,
}

/// How a client's secret is sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ClientAuth {
    Basic,
    Post,
}

#[derive(Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct GithubApp {
    pub app_id: GithubId,
    pub installation_id: GithubId,
    pub repositories: Option<List<Repository>>,
    pub permissions: Option<BTreeMap<String, String>>,
    pub api_url: Option<Url>,
}

#[derive(Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(untagged, expecting = "an id is a number, or text in quotes")]
pub enum GithubId {
    Number(u64),
    Text(String),
}

impl fmt::Display for GithubId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Number(number) => number.fmt(f),
            Self::Text(text) => text.trim().fmt(f),
        }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct Repository(String);

impl std::str::FromStr for Repository {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let fault = "GitHub takes a repository's plain name here, without its owner or a wildcard";
        (!text.contains(['/', '*'])).then(|| Self(text.trim().into())).ok_or(fault)
    }
}

impl fmt::Display for Repository {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

from_text!(Repository);

#[derive(Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Gcp {
    pub scopes: Option<List<String>>,
    /// A user, for domain-wide delegation.
    pub subject: Option<String>,
}

impl Minter {
    pub(super) fn check(&self) -> Result<(), &'static str> {
        match self {
            Self::OAuth2(form) if form.grant == Some(Grant::ClientCredentials) && form.token_url.is_none() => {
                Err("client credentials need a `token_url`")
            }
            Self::GithubApp(app) if app.permissions.as_ref().is_some_and(BTreeMap::is_empty) => {
                Err("empty `permissions` would not narrow the token; fill them, or leave the key out")
            }
            Self::GithubApp(app) if app.installation_id.to_string().parse::<u64>().is_err() => {
                Err("`installation_id` is a number")
            }
            _ => Ok(()),
        }
    }
}
