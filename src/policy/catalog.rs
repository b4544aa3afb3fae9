//! The built-in connectors. Each is read when first needed, so that a command pays only for those that it uses.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, LazyLock, OnceLock};

use include_dir::{Dir, include_dir};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::compile::Entry;
use super::document::{Document, Service};
use super::recipe::Recipe;
use super::{AWS_KEYS, Auth, Fields, Minter, Policy};
use crate::config::{Problem, SourceFile};
use crate::net::HostPattern;

static FOLDER: Dir = include_dir!("$CARGO_MANIFEST_DIR/policies/connectors");

pub struct BuiltIn {
    name: &'static str,
    text: &'static str,
    entry: OnceLock<Result<Entry<Service>, Problem>>,
}

pub static BUILT_IN: LazyLock<BTreeMap<&str, BuiltIn>> = LazyLock::new(|| {
    let named = FOLDER.files().filter_map(|file| {
        let (name, text) = (file.path().to_str()?.strip_suffix(".toml")?, file.contents_utf8()?);
        Some((name, BuiltIn { name, text, entry: OnceLock::new() }))
    });
    named.collect()
});

impl BuiltIn {
    fn file(&self) -> SourceFile {
        SourceFile::new(format!("built-in/{}.toml", self.name), self.text)
    }

    pub(super) fn entry(&self) -> Result<Entry<Service>, Problem> {
        let read = || {
            let file = Arc::new(self.file());
            let connector = file.parse::<Document>()?.connectors.pop();
            let (name, table) = connector.ok_or_else(|| Problem::in_file(&file.name, "it holds no connector"))?;
            Ok(Entry { file, name, table })
        };
        self.entry.get_or_init(read).clone()
    }
}

/// What `keyward connectors` and `keyward run --connect` need to know of a connector.
#[derive(Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Card {
    pub id: String,
    pub description: String,
    pub is_built_in: bool,
    /// Those that need no var, or whose var has a default.
    pub hosts: Vec<HostPattern>,
    /// Where a caller usually keeps its key. None if it needs no key.
    pub variables: Vec<String>,
    /// Its key is a bundle of these variables, as far as they are set.
    pub bundle: Vec<String>,
    /// The variable names a file that holds the key.
    pub is_in_file: bool,
    /// The vars that have no default.
    pub needs: Vec<String>,
}

impl Policy {
    /// As JSON.
    pub fn connector_table(&self, id: &str) -> Option<Fields> {
        self.connector(id).ok()?.file.fields().get("connectors")?.get(id)?.as_object().cloned()
    }

    pub fn card(&self, id: &str) -> Result<Card, String> {
        let connector = self.connector(id)?;
        let Service { description, hosts, env, vars, .. } = &*connector.table;
        let vars = vars.as_ref().map(|vars| vars.get_ref().clone()).unwrap_or_default();
        let holders = env.iter().flat_map(|env| env.get_ref()).filter(|(_, value)| value.is_placeholder());
        let mut variables: Vec<_> = holders.map(|(name, _)| name.to_string()).collect();
        let recipe = Recipe::of_connector(connector.clone(), None);
        let (auth, mut bundle) = (recipe.auth(), Vec::new());
        let is_in_file = auth.minter().is_some_and(|minter| matches!(**minter, Minter::Gcp(_)));
        if recipe.is_anonymous() {
            variables.clear();
        } else if matches!(auth, Auth::SigV4(_)) {
            (variables, bundle) = (vec![AWS_KEYS[1].into()], AWS_KEYS.map(String::from).into());
        } else if is_in_file {
            variables = vec!["GOOGLE_APPLICATION_CREDENTIALS".into()];
        } else if variables.is_empty() {
            variables.push(format!("{}_TOKEN", id.to_uppercase().replace('-', "_")));
        }
        Ok(Card {
            id: id.into(),
            description: description.clone().unwrap_or_default(),
            is_built_in: !self.connectors.contains_key(id),
            hosts: hosts.as_ref().and_then(|hosts| hosts.get_ref().filled(&vars).ok()).unwrap_or_default(),
            variables,
            bundle,
            is_in_file,
            needs: vars.0.into_iter().filter(|(_, values)| values.is_empty()).map(|(name, _)| name).collect(),
        })
    }

    /// In order of id.
    pub fn cards(&self) -> Vec<Card> {
        let ids: BTreeSet<_> = self.connectors.keys().map(|name| &**name).chain(BUILT_IN.keys().copied()).collect();
        ids.into_iter().filter_map(|id| self.card(id).ok()).collect()
    }

    /// The text that defines a connector.
    pub fn connector_file(&self, id: &str) -> Result<String, String> {
        Ok(self.connector(id)?.file.text.clone())
    }
}
