//! `from`: where a secret's value is, if not in the store.

use std::fmt;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use schemars::JsonSchema;
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{Error, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::Variable;
use crate::config::{List, Span, written_as};
use crate::net::Url;

const FILE_TTL: Duration = Duration::from_millis(500);
const TTL: Duration = Duration::from_secs(300);
const TIMEOUT: Duration = Duration::from_secs(10);

/// Tried in order. There is at least one.
#[derive(Clone, Debug, PartialEq)]
pub struct Sources(Arc<[Source]>);

#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize)]
#[serde(try_from = "Written")]
pub struct Source {
    pub place: Place,
    pub format: Option<Format>,
    pub ttl: Duration,
    pub timeout: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Place {
    Env(Variable),
    File(PathBuf),
    Command { program: PathBuf, arguments: Vec<String> },
    Vault(Box<VaultPath>),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct VaultPath {
    pub url: Url,
    pub mount: Option<String>,
    pub path: String,
    pub field: Option<String>,
    pub token: Option<Variable>,
    pub token_file: Option<PathBuf>,
    pub namespace: Option<String>,
}

/// How text is read as a bundle.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    Dotenv,
    Json,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Source")]
struct Written {
    env: Option<Variable>,
    file: Option<PathBuf>,
    command: Option<List<String>>,
    vault: Option<VaultPath>,
    format: Option<Format>,
    ttl: Option<Span>,
    timeout: Option<Span>,
}

impl TryFrom<Written> for Source {
    type Error = &'static str;

    fn try_from(Written { env, file, command, vault, mut format, ttl, timeout }: Written) -> Result<Self, Self::Error> {
        let place = match (env, file, command.as_deref(), vault) {
            (Some(_), None, None, None) if ttl.is_some() || timeout.is_some() => {
                return Err("a variable is read once, so it takes no `ttl` or `timeout`");
            }
            (Some(variable), None, None, None) => Place::Env(variable),
            (None, Some(path), None, None) => Place::File(path),
            (None, None, Some([line]), None) if line.contains(' ') && !Path::new(line).is_file() => {
                return Err("no shell reads a command, so write it word by word: [\"op\", \"read\", \"...\"]");
            }
            (None, None, Some([program, arguments @ ..]), None) => {
                Place::Command { program: program.into(), arguments: arguments.into() }
            }
            (None, None, None, Some(vault)) => {
                vault.check()?;
                format = if vault.field.is_none() { Some(Format::Json) } else { format };
                Place::Vault(vault.into())
            }
            _ => return Err("a source has one of `env`, `file`, `command` and `vault`; write several as a list"),
        };
        let usual_ttl = if matches!(place, Place::File(_)) { FILE_TTL } else { TTL };
        Ok(Self {
            place,
            format,
            ttl: ttl.map_or(usual_ttl, |ttl| ttl.0),
            timeout: timeout.map_or(TIMEOUT, |time| time.0),
        })
    }
}

impl VaultPath {
    fn check(&self) -> Result<(), &'static str> {
        if self.mount.is_none() && !self.path.trim_matches('/').contains('/') {
            Err("`path` starts with the mount, as in \"secret/billing\"")
        } else if self.token.is_some() && self.token_file.is_some() {
            Err("write `token` or `token_file`, not both")
        } else {
            Ok(())
        }
    }

    /// Below `/v1/`.
    pub fn segments(&self) -> impl Iterator<Item = &str> {
        let path = self.path.trim().trim_start_matches('/');
        let (mount, path) = self.mount.as_deref().map(|mount| (mount, path)).unwrap_or_else(|| {
            let (mount, path) = path.split_once('/').unwrap_or_default();
            (mount, path.strip_prefix("data/").unwrap_or(path))
        });
        [mount, "data", path].into_iter().flat_map(|part| part.split('/')).filter(|segment| !segment.is_empty())
    }

    pub fn token_name(&self) -> &str {
        self.token.as_ref().map_or("VAULT_TOKEN", |name| &name.0)
    }
}

impl Sources {
    pub(super) fn with_format(&self, format: Option<Format>) -> Self {
        Self(self.iter().map(|source| Source { format: source.format.or(format), ..source.clone() }).collect())
    }

    pub fn variables(&self) -> impl Iterator<Item = &Variable> {
        self.iter().filter_map(|source| if let Place::Env(variable) = &source.place { Some(variable) } else { None })
    }

    pub fn may_give_bundle(&self) -> bool {
        self.iter().any(|source| source.format.is_some())
    }
}

/// Where a path that a source names leads.
pub fn locate(home: &Path, path: &Path) -> PathBuf {
    match (path.strip_prefix("~"), std::env::home_dir()) {
        (Ok(below), Some(user_home)) => user_home.join(below),
        _ => home.join(path),
    }
}

impl Deref for Sources {
    type Target = [Source];

    fn deref(&self) -> &[Source] {
        &self.0
    }
}

/// Agents read this, so a command's arguments are left out.
impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Env(variable) => write!(f, "the variable {variable}"),
            Self::File(path) => write!(f, "the file {}", path.display()),
            Self::Command { program, .. } => write!(f, "the command {}", program.display()),
            Self::Vault(vault) => write!(f, "{} in Vault at {}", vault.path, vault.url.origin),
        }
    }
}

impl fmt::Display for Sources {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&Vec::from_iter(self.iter().map(|source| source.place.to_string())).join(", else "))
    }
}

impl<'de> Deserialize<'de> for Sources {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(OneOrMore)
    }
}

written_as!(Sources => |schemas| schemas.subschema_for::<List<Written>>());

struct OneOrMore;

impl<'de> Visitor<'de> for OneOrMore {
    type Value = Sources;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a table such as { env = \"NAME\" }, or a list of them")
    }

    fn visit_map<A: MapAccess<'de>>(self, table: A) -> Result<Sources, A::Error> {
        Source::deserialize(MapAccessDeserializer::new(table)).map(|source| Sources([source].into()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Sources, A::Error> {
        let sources = Vec::deserialize(SeqAccessDeserializer::new(items))?;
        (!sources.is_empty()).then(|| Sources(sources.into())).ok_or_else(|| A::Error::custom("`from` needs a source"))
    }
}
