//! How a credential rides on a request.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use http::HeaderName;
use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::de::value::MapAccessDeserializer;
use serde::de::{Error, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::{Gcp, GithubApp, Minter, OAuth2, Template, Vars};
use crate::config::{Text, from_text, written_as};

/// The variables of a bundle for SigV4. The last may be missing.
pub const AWS_KEYS: [&str; 3] = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"];

#[derive(Clone, Debug)]
pub enum Auth {
    /// Attaches nothing, and keeps what the client sent.
    Client,
    Headers(Vec<(HeaderName, Template)>),
    Basic {
        username: Template,
        password: Template,
    },
    Query(Vec<(String, Template)>),
    Path(Template),
    Minted(Arc<Minter>),
    SigV4(SigV4),
    Mtls,
}

/// What is left out comes from the client's own signature.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SigV4 {
    pub region: Option<String>,
    pub service: Option<String>,
}

impl SigV4 {
    pub fn is_name(text: &str) -> bool {
        (1..=64).contains(&text.len()) && text.bytes().all(super::Name::is_name_byte)
    }
}

impl Default for Auth {
    fn default() -> Self {
        Self::Headers(vec![(http::header::AUTHORIZATION, Template::after("Bearer "))])
    }
}

impl Auth {
    pub fn slots(&self) -> Vec<Slot> {
        match self {
            Self::Headers(headers) => headers.iter().map(|(name, _)| Slot::Header(name.clone())).collect(),
            Self::Query(params) => params.iter().map(|(name, _)| Slot::Query(name.clone())).collect(),
            Self::SigV4(_) => {
                ["x-amz-date", "x-amz-security-token"].map(|name| Slot::Header(HeaderName::from_static(name))).into()
            }
            Self::Client | Self::Basic { .. } | Self::Path(_) | Self::Minted(_) | Self::Mtls => Vec::new(),
        }
    }

    /// Whether the origin gets something made from the secret, and never the secret.
    pub fn derives(&self) -> bool {
        matches!(self, Self::Minted(_) | Self::SigV4(_) | Self::Mtls)
    }

    /// In words: the variables that this form needs, if it always takes a bundle.
    pub(super) fn bundle(&self) -> Option<&'static str> {
        match self {
            Self::SigV4(_) => Some("AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"),
            Self::Mtls => Some("CERT and KEY"),
            _ => matches!(**self.minter()?, Minter::OAuth2(_)).then_some("CLIENT_ID and CLIENT_SECRET"),
        }
    }

    pub fn minter(&self) -> Option<&Arc<Minter>> {
        if let Self::Minted(minter) = self { Some(minter) } else { None }
    }

    pub(super) fn filled(mut self, vars: &Vars) -> Result<Self, String> {
        for template in self.templates() {
            *template = std::mem::take(template).filled(vars)?;
        }
        Ok(self)
    }

    fn templates(&mut self) -> Vec<&mut Template> {
        match self {
            Self::Client | Self::Minted(_) | Self::SigV4(_) | Self::Mtls => Vec::new(),
            Self::Headers(headers) => headers.iter_mut().map(|(_, template)| template).collect(),
            Self::Basic { username, password } => vec![username, password],
            Self::Query(params) => params.iter_mut().map(|(_, template)| template).collect(),
            Self::Path(template) => vec![template],
        }
    }

    fn check(&mut self) -> Result<(), &'static str> {
        let frames = |name: &HeaderName| {
            ["host", "content-length", "transfer-encoding", "connection", "upgrade", "te", "accept-encoding"]
                .contains(&name.as_str())
        };
        let holds_secret = self.templates().iter().any(|template| template.holds_secret());
        match self {
            Self::Minted(minter) => minter.check(),
            Self::SigV4(form) if !form.region.iter().chain(&form.service).all(|name| SigV4::is_name(name)) => {
                Err("`region` and `service` are letters, digits and `-`, as in \"us-east-1\"")
            }
            Self::SigV4(_) | Self::Mtls => Ok(()),
            _ if !holds_secret => Err("nothing here holds {secret}; to attach no credential, write auth = \"client\""),
            Self::Headers(headers) if headers.iter().any(|(name, _)| frames(name)) => {
                Err("a header that frames the request cannot carry a credential")
            }
            Self::Path(template) => {
                let path = template.to_string();
                let valid = path.starts_with('/') && !path.ends_with('/') && !path.contains(['?', '#', ' ']);
                let once = template.variables().count() == 1;
                (valid && once)
                    .then_some(())
                    .ok_or("`path` is the start of a path with one {secret}, like \"/bot{secret}\"")
            }
            _ => Ok(()),
        }
    }
}

/// The table forms, of which exactly one is written.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Forms {
    headers: Option<IndexMap<Text<HeaderName>, Template>>,
    basic: Option<Basic>,
    query: Option<IndexMap<String, Template>>,
    path: Option<Template>,
    oauth2: Option<Box<OAuth2>>,
    github_app: Option<GithubApp>,
    gcp: Option<Gcp>,
    sigv4: Option<SigV4>,
    mtls: Option<Mtls>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Mtls {}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Basic {
    username: Template,
    #[serde(default)]
    password: Template,
}

impl<'de> Deserialize<'de> for Auth {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(AuthVisitor)
    }
}

written_as!(Auth => |schemas| schemars::json_schema!({ "anyOf": [{ "const": "client" }, schemas.subschema_for::<Forms>()] }));

struct AuthVisitor;

impl<'de> Visitor<'de> for AuthVisitor {
    type Value = Auth;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("\"client\", or a table with one of `headers`, `basic`, `query`, `path`, `oauth2`, `github_app`, `gcp`, `sigv4` and `mtls`")
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Auth, E> {
        if text == "client" { Ok(Auth::Client) } else { Err(self.unexpected()) }
    }

    fn visit_map<A: MapAccess<'de>>(self, table: A) -> Result<Auth, A::Error> {
        let forms = Forms::deserialize(MapAccessDeserializer::new(table))?;
        let minters =
            [forms.oauth2.map(Minter::OAuth2), forms.github_app.map(Minter::GithubApp), forms.gcp.map(Minter::Gcp)];
        let others = [
            forms.headers.map(|all| Auth::Headers(all.into_iter().map(|(name, value)| (name.0, value)).collect())),
            forms.basic.map(|Basic { username, password }| Auth::Basic { username, password }),
            forms.query.map(|params| Auth::Query(params.into_iter().collect())),
            forms.path.map(Auth::Path),
            forms.sigv4.map(Auth::SigV4),
            forms.mtls.map(|_| Auth::Mtls),
        ];
        let minted = minters.into_iter().flatten().map(|minter| Auth::Minted(minter.into()));
        let mut written = others.into_iter().flatten().chain(minted);
        let (Some(mut auth), None) = (written.next(), written.next()) else { return Err(self.unexpected()) };
        auth.check().map_err(A::Error::custom)?;
        Ok(auth)
    }
}

impl AuthVisitor {
    fn unexpected<E: Error>(&self) -> E {
        E::custom(format_args!("`auth` is {}", self as &dyn serde::de::Expected))
    }
}

/// A place in a request where a key can go: `header:X-Foo`, `query:key` or `form:token`.
#[derive(Clone, Debug, PartialEq)]
pub enum Slot {
    Header(HeaderName),
    Query(String),
    Form(String),
}

impl FromStr for Slot {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.split_once(':').map(|(place, name)| (place.trim(), name.trim())).filter(|(_, name)| !name.is_empty())
        {
            Some(("header", name)) => name.parse().map(Self::Header).map_err(|_| "that is not a header's name"),
            Some(("query", name)) => Ok(Self::Query(name.into())),
            Some(("form", name)) => Ok(Self::Form(name.into())),
            _ => Err("expected \"header:NAME\", \"query:NAME\" or \"form:NAME\""),
        }
    }
}

impl fmt::Display for Slot {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Header(name) => write!(f, "header:{name}"),
            Self::Query(name) => write!(f, "query:{name}"),
            Self::Form(name) => write!(f, "form:{name}"),
        }
    }
}

from_text!(Slot);
