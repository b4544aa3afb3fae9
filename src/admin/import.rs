//! `/secrets/import`: many values at once, all or none.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::extract::State;
use axum::{Extension, Json};
use schemars::JsonSchema;
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Serialize};

use super::Answer;
use super::auth::Actor;
use super::error::{ApiError, Sent};
use super::secrets::{check_name, check_storable, check_value, disown};
use crate::app::App;
use crate::config::Name;
use crate::credential::{Details, Value};
use crate::policy::{Policy, placeholder};

/// A file of 1 MiB, with room for JSON's escapes and names.
pub const LARGEST: usize = 8 << 20;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Import {
    /// Names and values.
    #[schemars(with = "Vec<(String, String)>")]
    values: Vec<(String, SecretString)>,
    /// Adds them to this bundle, in place of making a secret of each.
    bundle: Option<String>,
    /// Replaces stored values that differ.
    #[serde(default)]
    overwrite: bool,
}

#[derive(Deserialize, Serialize, JsonSchema)]
pub struct Imported {
    /// By name.
    pub placeholders: BTreeMap<String, String>,
}

pub async fn import(
    State(app): State<Arc<App>>,
    Extension(actor): Extension<Actor>,
    Sent(import): Sent<Import>,
) -> Answer<Imported> {
    let (turn, policy) = (app.vault.turn().await, app.fresh_policy().await);
    let mut placeholders = BTreeMap::new();
    for (place, (name, value)) in import.values.iter().enumerate() {
        let (key, variable) = import.bundle.as_ref().map_or((name, None), |bundle| (bundle, Some(&**name)));
        let at = |why: &str| format!("values[{place}]: {why}.");
        variable.is_none().then(|| Name::check_secret(name)).transpose().map_err(|why| ApiError::invalid(at(why)))?;
        check_storable(&policy, key).map_err(|why| ApiError::conflict(at(&why)))?;
        let old = app.vault.get(key);
        if old.as_ref().is_some_and(|old| old.value.is_bundle() != variable.is_some()) {
            return Err(ApiError::conflict(at(
                "an import does not turn a bundle into one value, or one value into a bundle",
            )));
        }
        if !import.overwrite
            && old.is_some_and(|old| old.value.part(variable).is_some_and(|old| old != value.expose_secret()))
        {
            return Err(ApiError::conflict(at("another value is stored under this name; `overwrite` replaces it")));
        }
        if placeholders.insert(name.clone(), placeholder_of(&policy, key, variable)).is_some() {
            return Err(ApiError::invalid(at("this name is in the list twice")));
        }
    }

    let mut values: Vec<_> = match import.bundle {
        Some(key) => {
            check_name(&key)?;
            let mut variables = app.vault.get(&key).map(|old| old.value.bundle()).unwrap_or_default();
            variables.extend(import.values);
            vec![(key, Value::Bundle(variables))]
        }
        None => import.values.into_iter().map(|(name, value)| (name, Value::One(value))).collect(),
    };
    values.iter().try_for_each(|(_, value)| check_value(value))?;
    values.retain(|(key, value)| app.vault.get(key).is_none_or(|old| old.value != *value));
    let mut secrets = Vec::new();
    for (key, value) in values {
        disown(&app, &actor, &key).await?;
        let details = app.vault.get(&key).map(|old| Details { generated_by: None, ..old.details.clone() });
        secrets.push((key, value, details.unwrap_or_default()));
    }
    let names = secrets.iter().map(|(key, ..)| &**key).collect::<Vec<_>>().join(", ");
    turn.set_all(secrets).await?;
    if !names.is_empty() {
        app.changes.record(&actor.name(), &format!("imported {}", crate::text::excerpt(&names, 1000))).await?;
    }
    Ok(Json(Imported { placeholders }))
}

fn placeholder_of(policy: &Policy, key: &str, variable: Option<&str>) -> String {
    placeholder(policy.subject(key).map_or("", |subject| &subject.placeholder_prefix), key, variable)
}
