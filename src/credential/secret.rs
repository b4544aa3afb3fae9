//! One secret: a value or a bundle of variables, and what is said of it.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::{Arc, OnceLock};

use anyhow::Result;
use parking_lot::RwLock;
use quick_cache::sync::Cache;
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use super::kept::Kept;
use super::{Fault, rsa, sigv4, ssh};
use crate::config::{DotEnv, Name};
use crate::net::tls::ClientCertificate;
use crate::policy::{Format, Minter, Subject, placeholder};
use crate::scrub::Scrubber;

const CACHED_SCRUBBERS: usize = 16;

#[derive(Clone, Deserialize)]
#[serde(untagged, expecting = "a secret is text, or a table of variables")]
pub enum Value {
    One(SecretString),
    Bundle(BTreeMap<String, SecretString>),
}

impl Value {
    /// A bundle's is a JSON object.
    pub fn text(&self) -> Zeroizing<String> {
        Zeroizing::new(match self {
            Self::One(value) => value.expose_secret().into(),
            Self::Bundle(variables) => {
                let exposed: BTreeMap<_, _> =
                    variables.iter().map(|(name, value)| (name, value.expose_secret())).collect();
                serde_json::to_string(&exposed).unwrap_or_default()
            }
        })
    }

    pub(super) fn from_text(text: &[u8], is_bundle: bool) -> Result<Self> {
        Ok(if is_bundle {
            Self::Bundle(serde_json::from_slice(text)?)
        } else {
            Self::One(str::from_utf8(text)?.into())
        })
    }

    /// A byte-order mark and one final line end are the editor's, not the value's. `None` if it is blank.
    pub fn from_file(text: &str) -> Option<Self> {
        let text = text.strip_prefix('\u{feff}').unwrap_or(text);
        let text = text.strip_suffix("\r\n").or(text.strip_suffix('\n')).unwrap_or(text);
        (!text.trim().is_empty()).then(|| Self::One(text.into()))
    }

    fn from_format(text: &str, format: Format) -> Result<Self, String> {
        let mut variables: BTreeMap<_, SecretString> = match format {
            Format::Dotenv => {
                let file = DotEnv::parse(text).map_err(|fault| format!("is not in the format dotenv ({fault})"))?;
                file.assignments.iter().map(|line| (line.name.to_owned(), line.value().into())).collect()
            }
            Format::Json => {
                let json = crate::inspect::json::parse(text.as_bytes());
                let json = json.map_err(|error| format!("is no JSON object (line {})", error.inner().line()))?;
                let fields = json.as_object().ok_or("is no JSON object")?;
                let set = fields.iter().filter(|(_, value)| !value.is_null());
                set.map(|(name, value)| (name.clone(), value.as_str().map_or(value.to_string(), String::from).into()))
                    .collect()
            }
        };
        variables.retain(|name, value| Self::is_variable_name(name) && !value.expose_secret().trim().is_empty());
        if variables.is_empty() {
            Err("gave no variable with a value, and a name of letters, digits and `_`".into())
        } else {
            Ok(Self::Bundle(variables))
        }
    }

    pub fn is_variable_name(name: &str) -> bool {
        Name::is_variable(name) && name.len() <= 128 && !name.contains("_placeholder")
    }

    pub fn is_bundle(&self) -> bool {
        matches!(self, Self::Bundle(_))
    }

    /// Empty unless it is one.
    pub fn bundle(&self) -> BTreeMap<String, SecretString> {
        if let Self::Bundle(variables) = self { variables.clone() } else { BTreeMap::new() }
    }

    /// The whole value, or each variable.
    pub fn parts(&self) -> Vec<(Option<&str>, &str)> {
        match self {
            Self::One(value) => vec![(None, value.expose_secret())],
            Self::Bundle(variables) => {
                variables.iter().map(|(name, value)| (Some(&**name), value.expose_secret())).collect()
            }
        }
    }

    /// In order. None unless it is a bundle.
    pub fn variables(&self) -> Vec<String> {
        self.parts().into_iter().filter_map(|(name, _)| name.map(String::from)).collect()
    }

    pub fn part(&self, variable: Option<&str>) -> Option<&str> {
        match (self, variable) {
            (Self::One(value), None) => Some(value.expose_secret()),
            (Self::Bundle(variables), Some(name)) => Some(variables.get(name)?.expose_secret()),
            _ => None,
        }
    }
}

impl PartialEq for Value {
    fn eq(&self, other: &Self) -> bool {
        self.parts() == other.parts()
    }
}

#[derive(Clone, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub struct Details {
    pub description: Option<String>,
    /// It is never revealed.
    pub write_only: bool,
    /// Only connections may use it.
    pub is_kept_from_agents: bool,
    /// Who had Keyward make it: an agent's name, or nothing for an owner.
    #[serde(skip)]
    pub generated_by: Option<String>,
}

pub struct Secret {
    pub value: Value,
    pub details: Details,
    pub version: i64,
    pub updated_at: i64,
    /// For a token: it and those before it that may still work, each with its end. An origin can echo any of them.
    lineage: Vec<(SecretString, i64)>,
    made: Made,
}

/// What is made of a value when first needed, and goes when that is replaced.
#[derive(Default)]
struct Made {
    plain_scrubber: OnceLock<Arc<Scrubber>>,
    other_scrubbers: OnceLock<Cache<Vec<String>, Arc<Scrubber>>>,
    /// By format.
    bundles: [OnceLock<Result<Arc<Secret>, String>>; 2],
    tokens: RwLock<Vec<(Arc<Minter>, Arc<Kept>)>>,
    aws_signer: OnceLock<Result<Box<sigv4::Signer>, Fault>>,
    certificate: OnceLock<Result<ClientCertificate, Fault>>,
    ssh_key: OnceLock<Result<Box<ssh::Key>, Fault>>,
}

impl Secret {
    pub(super) fn new(value: Value, details: Details, version: i64, updated_at: i64) -> Arc<Self> {
        Arc::new(Self { value, details, version, updated_at, lineage: Vec::new(), made: Made::default() })
    }

    pub(super) fn token(token: String, version: i64, (now, end): (i64, i64), earlier: Option<&Self>) -> Arc<Self> {
        let earlier = earlier
            .into_iter()
            .flat_map(|earlier| earlier.live_tokens(now))
            .filter(|(own, _)| own.expose_secret() != token);
        let lineage = earlier.cloned().chain([(token.as_str().into(), end)]).collect();
        let (value, details) = (Value::One(token.into()), Details::default());
        Arc::new(Self { value, details, version, updated_at: now, lineage, made: Made::default() })
    }

    pub(super) fn live_tokens(&self, now: i64) -> impl Iterator<Item = &(SecretString, i64)> {
        self.lineage.iter().filter(move |(_, end)| now < *end)
    }

    /// The error goes on from the source's name.
    pub(super) fn read_as(self: &Arc<Self>, format: Option<Format>) -> Result<Arc<Self>, String> {
        let (Some(format), [dotenv, json]) = (format, &self.made.bundles) else { return Ok(self.clone()) };
        let read = || {
            let bundle = Value::from_format(&self.value.text(), format)?;
            Ok(Self::new(bundle, Details::default(), self.version, self.updated_at))
        };
        if format == Format::Dotenv { dotenv } else { json }.get_or_init(read).clone()
    }

    pub(super) fn token_of(&self, minter: &Arc<Minter>) -> Arc<Kept> {
        let find = |tokens: &[(Arc<Minter>, Arc<Kept>)]| Some(tokens.iter().find(|(own, _)| own == minter)?.1.clone());
        let known = find(&self.made.tokens.read());
        known.unwrap_or_else(|| {
            let mut tokens = self.made.tokens.write();
            find(&tokens).unwrap_or_else(|| tokens.push_mut((minter.clone(), Arc::default())).1.clone())
        })
    }

    pub(super) fn aws_signer(&self) -> Result<&sigv4::Signer, Fault> {
        let make = || {
            let [id, key, token] = crate::policy::AWS_KEYS;
            Ok(sigv4::Signer::new(self.required(id)?, self.required(key)?, self.variable(token)).into())
        };
        self.made.aws_signer.get_or_init(make).as_deref().map_err(Fault::clone)
    }

    pub(super) fn certificate(&self) -> Result<ClientCertificate, Fault> {
        let make = || {
            let (chain, key) = (rsa::unfolded(self.required("CERT")?), rsa::unfolded(self.required("KEY")?));
            let fault = "needs a certificate in CERT and its private key in KEY, in PEM and without a passphrase";
            ClientCertificate::from_pem(&chain, &key).ok_or_else(|| Fault::of_value(fault))
        };
        self.made.certificate.get_or_init(make).clone()
    }

    pub fn ssh_key(&self) -> Result<&ssh::Key, Fault> {
        let make = || ssh::Key::parse(self.single()?).map(Box::new).map_err(Fault::of_value);
        self.made.ssh_key.get_or_init(make).as_deref().map_err(Fault::clone)
    }

    pub(super) fn single(&self) -> Result<&str, Fault> {
        self.for_sending(None).ok_or_else(|| Fault::of_value("is a bundle, where one value is needed"))
    }

    /// Unless it is blank.
    pub(super) fn variable(&self, name: &str) -> Option<&str> {
        self.for_sending(Some(name)).filter(|value| !value.is_empty())
    }

    pub(super) fn required(&self, name: &str) -> Result<&str, Fault> {
        self.variable(name).ok_or_else(|| Fault::of_value(format!("is no bundle with the variable {name}")))
    }

    /// Less the spaces and line ends that come along when a key is pasted or read from a file.
    pub fn for_sending(&self, variable: Option<&str>) -> Option<&str> {
        self.value.part(variable).map(str::trim_ascii)
    }

    pub fn has_refresh_token(&self) -> bool {
        self.variable(super::oauth::REFRESH_TOKEN).is_some()
    }

    pub fn is_named_by_agent(&self) -> bool {
        self.details.generated_by.as_ref().is_some_and(|agent| !agent.is_empty())
    }

    /// Finds the `values` that were sent, and the `carriers` that they were sent in.
    pub(super) fn scrubber(&self, values: &[&str], mut carriers: Vec<String>) -> Arc<Scrubber> {
        let longest = values.iter().copied().max_by_key(|value| value.len()).unwrap_or_default();
        let make = |carriers: &[String]| {
            let earlier = self.lineage.iter().rev().skip(1).map(|(token, _)| token.expose_secret().to_owned());
            Arc::new(Scrubber::new(longest, &Vec::from_iter(carriers.iter().cloned().chain(earlier))))
        };
        if carriers.is_empty() && !self.value.is_bundle() {
            return self.made.plain_scrubber.get_or_init(|| make(&[])).clone();
        }
        let is_long = |value: &&&str| self.value.is_bundle() && value.len() >= crate::scrub::SHORTEST_SCRUBBED;
        carriers.extend(values.iter().filter(is_long).map(|value| value.to_string()));
        let cache = self.made.other_scrubbers.get_or_init(|| Cache::new(CACHED_SCRUBBERS));
        let Ok(scrubber) = cache.get_or_insert_with(&carriers, || Ok::<_, Infallible>(make(&carriers)));
        scrubber
    }
}

/// A subject's variables in a sandbox: with placeholders, or with the values if it is `handed_over`.
pub fn variables_of(subject: &Subject, secret: Option<&Secret>, handed_over: bool) -> Vec<(String, String)> {
    let Some(Secret { value, details, .. }) = secret else { return subject.env.clone() };
    if details.is_kept_from_agents && subject.connection.is_none() {
        return Vec::new();
    }
    let stand_in = |name: String| (placeholder(&subject.placeholder_prefix, &subject.id, Some(&name)), name);
    let mut variables = match value.is_bundle() && subject.has_default_env {
        true => value.variables().into_iter().map(stand_in).map(|(text, name)| (name, text)).collect(),
        false => subject.env.clone(),
    };
    for (_, text) in variables.iter_mut().filter(|_| handed_over) {
        let mut is_whole = true;
        let filled = subject.swap(text, |variable| {
            value.part(variable).unwrap_or_else(|| {
                is_whole = false;
                ""
            })
        });
        *text = filled.filter(|_| is_whole).unwrap_or(std::mem::take(text));
    }
    variables
}
