//! `/secrets`: values, what is said of them, and who is granted them.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use http::header::{ETAG, IF_MATCH};
use http::{HeaderMap, StatusCode};
use schemars::JsonSchema;
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::auth::Actor;
use super::error::{ApiError, Id, Sent, present};
use super::subjects::{Found, Kind};
use super::tables::edit;
use super::{Answer, ok};
use crate::app::App;
use crate::config::Name;
use crate::credential::{Details, Secret, Turn, Value};
use crate::policy::{Policy, Scope, Section, with};

const LONGEST_DESCRIPTION: usize = 1000;

/// What a POST or a PATCH says. What it leaves out stays as it is.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Written {
    /// For a POST.
    key: Option<String>,
    #[schemars(with = "Option<String>")]
    value: Option<SecretString>,
    /// A POST replaces them all. A PATCH sets those that it names, and removes those that are null.
    #[schemars(with = "Option<BTreeMap<String, Option<String>>>")]
    variables: Option<BTreeMap<String, Option<SecretString>>>,
    #[serde(default, deserialize_with = "present")]
    description: Option<Option<String>>,
    write_only: Option<bool>,
    available_to_agents: Option<bool>,
    /// For a POST: `false` refuses a name that is in use.
    overwrite: Option<bool>,
}

impl Written {
    fn value(&mut self, base: Option<&Value>) -> Result<Value, ApiError> {
        let value = match (self.value.take(), self.variables.take(), base) {
            (Some(_), Some(_), _) | (None, None, None) => {
                return Err(ApiError::invalid("value: send either that or `variables`."));
            }
            (Some(_), None, Some(Value::Bundle(_))) => {
                return Err(ApiError::invalid("value: this is a bundle; send `variables`."));
            }
            (None, Some(_), Some(Value::One(_))) => {
                return Err(ApiError::invalid("variables: this is no bundle; send `value`."));
            }
            (None, None, Some(base)) => base.clone(),
            (Some(value), None, _) => Value::One(value),
            (None, Some(changes), base) => {
                let mut variables = base.map(Value::bundle).unwrap_or_default();
                variables.retain(|name, _| !changes.contains_key(name));
                variables.extend(changes.into_iter().filter_map(|(name, value)| Some((name, value?))));
                Value::Bundle(variables)
            }
        };
        check_value(&value).map(|()| value)
    }

    fn details(self, old: Details) -> Result<Details, ApiError> {
        let description = self.description.unwrap_or(old.description);
        if description.as_ref().is_some_and(|text| text.len() > LONGEST_DESCRIPTION) {
            return Err(ApiError::invalid(format!("description: at most {LONGEST_DESCRIPTION} bytes.")));
        }
        Ok(Details {
            description,
            write_only: self.write_only.unwrap_or(old.write_only),
            is_kept_from_agents: self.available_to_agents.map_or(old.is_kept_from_agents, |available| !available),
            ..old
        })
    }
}

pub fn check_name(key: &str) -> Result<(), ApiError> {
    Name::check_secret(key).map_err(|fault| ApiError::invalid(format!("key: {fault}.")))
}

pub fn check_value(value: &Value) -> Result<(), ApiError> {
    match value {
        Value::One(value) if value.expose_secret().trim().is_empty() => {
            Err(ApiError::invalid("value: a secret cannot be empty."))
        }
        Value::Bundle(variables) if variables.is_empty() => {
            Err(ApiError::invalid("variables: a bundle needs at least one."))
        }
        Value::Bundle(variables) if !variables.keys().all(|name| Value::is_variable_name(name)) => {
            Err(ApiError::invalid(
                "variables: a name is at most 128 letters, digits and `_`, and does not start with a digit.",
            ))
        }
        Value::Bundle(_) if value.text().len() > 1 << 20 => {
            Err(ApiError::invalid("variables: a bundle holds at most 1 MiB."))
        }
        _ => Ok(()),
    }
}

/// Whether policy leaves this name to the store.
pub fn check_storable(policy: &Policy, key: &str) -> Result<(), String> {
    match policy.subject(key).map(|subject| (&subject.connection, &subject.source)) {
        Some((Some(_), _)) => Err("that is a connection's id; set the secret that it names".into()),
        Some((_, Some(source))) => {
            Err(format!("policy takes that secret from {source}; remove its `from` to store it"))
        }
        _ => Ok(()),
    }
}

pub fn is_refreshed(policy: &Policy, key: &str, secret: &Secret) -> bool {
    let mut routes = policy.users_of(key).iter().flat_map(|user| user.routes());
    secret.has_refresh_token() && routes.any(|route| route.minter.is_some())
}

pub async fn store(
    app: &Arc<App>,
    actor: &Actor,
    turn: &Turn<'_>,
    key: &str,
    (value, mut details): (Value, Details),
) -> Result<(), ApiError> {
    let (policy, old) = (app.fresh_policy().await, app.vault.get(key));
    check_storable(&policy, key).map_err(|why| ApiError::conflict(format!("key: {why}.")))?;
    let is_newly_kept = details.is_kept_from_agents && !old.as_ref().is_some_and(|old| old.details.is_kept_from_agents);
    if is_newly_kept && policy.subject(key).is_some_and(|subject| !subject.grants.is_empty()) {
        return Err(ApiError::conflict("availableToAgents: it is granted to some; remove those grants first."));
    }
    let is_new_value = old.as_ref().is_none_or(|old| old.value != value);
    if !is_new_value && old.as_ref().is_some_and(|old| old.details == details) {
        return Ok(());
    }
    if is_new_value {
        disown(app, actor, key).await?;
        details.generated_by = None;
    }
    turn.set(key, value, details).await?;
    let deed = if is_new_value { "set the secret" } else { "changed the settings of the secret" };
    Ok(app.changes.record(&actor.name(), &format!("{deed} {key}")).await?)
}

pub async fn set(
    State(app): State<Arc<App>>,
    Extension(actor): Extension<Actor>,
    Sent(mut written): Sent<Written>,
) -> Answer {
    let key = written.key.take().ok_or_else(|| ApiError::invalid("key: it is required."))?;
    check_name(&key)?;
    let turn = app.vault.turn().await;
    if written.overwrite == Some(false) && app.vault.get(&key).is_some() {
        return Err(ApiError::conflict("A secret of that name is stored already."));
    }
    let old = app.vault.get(&key).map(|old| old.details.clone()).unwrap_or_default();
    store(&app, &actor, &turn, &key, (written.value(None)?, written.details(old)?)).await.map(|()| ok())
}

pub async fn patch(
    State(app): State<Arc<App>>,
    Extension(actor): Extension<Actor>,
    Id(key): Id,
    headers: HeaderMap,
    Sent(mut written): Sent<Written>,
) -> Result<Versioned, ApiError> {
    let turn = app.vault.turn().await;
    let old = app.vault.get(&key).ok_or_else(missing)?;
    if is_refreshed(&app.policy.current(), &key, &old) {
        return Err(ApiError::conflict("Keyward refreshes this secret; sign in again, or POST a whole new one."));
    }
    let expected = headers.get(IF_MATCH).ok_or_else(|| {
        ApiError::new(StatusCode::PRECONDITION_REQUIRED, "precondition_required", "Send the secret's ETag in If-Match.")
    })?;
    let mut tags = expected
        .to_str()
        .unwrap_or_default()
        .split(',')
        .map(|tag| tag.trim().trim_start_matches("W/").trim_matches('"'));
    if !tags.any(|tag| tag == "*" || tag.parse() == Ok(old.version)) {
        return Err(ApiError::new(
            StatusCode::PRECONDITION_FAILED,
            "precondition_failed",
            "The secret has changed; read it again.",
        ));
    }
    if written.key.as_ref().is_some_and(|own| *own != key) {
        return Err(ApiError::invalid("key: a secret cannot be renamed."));
    }
    if old.details.write_only && written.write_only == Some(false) {
        return Err(ApiError::conflict("writeOnly: only a POST with a whole value can end that."));
    }
    store(&app, &actor, &turn, &key, (written.value(Some(&old.value))?, written.details(old.details.clone())?)).await?;
    show(State(app.clone()), Extension(actor), Id(key)).await
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Described {
    key: String,
    description: Option<String>,
    /// Their names, in order. Empty unless it is a bundle.
    variables: Vec<String>,
    version: i64,
    available_to_agents: bool,
    write_only: bool,
    /// Its value comes from elsewhere, or Keyward refreshes it.
    managed: bool,
    grants: Vec<Scope>,
    updated_at: i64,
}

/// With the version as its `ETag`.
pub struct Versioned(Described);

impl IntoResponse for Versioned {
    fn into_response(self) -> Response {
        ([(ETAG, format!("\"{}\"", self.0.version))], Json(self.0)).into_response()
    }
}

pub async fn show(
    State(app): State<Arc<App>>,
    Extension(actor): Extension<Actor>,
    Id(key): Id,
) -> Result<Versioned, ApiError> {
    let Found { subject, policy, .. } = Found::one(&app, &actor, &key, None).await?;
    let secret = match &subject {
        Some(subject) if subject.connection.is_some() => None,
        Some(subject) => app.vault.value_of(subject, None).await.ok(),
        None => app.vault.get(&key),
    };
    let (secret, grants) = (secret.ok_or_else(missing)?, subject.iter().flat_map(|subject| &subject.grants));
    Ok(Versioned(Described {
        managed: subject.as_ref().is_some_and(|subject| subject.source.is_some())
            || is_refreshed(&policy, &key, &secret),
        key,
        description: secret.details.description.clone(),
        variables: secret.value.variables(),
        version: secret.version,
        available_to_agents: !secret.details.is_kept_from_agents,
        write_only: secret.details.write_only,
        grants: grants.filter(|scope| actor.sees(&policy, scope)).cloned().collect(),
        updated_at: secret.updated_at,
    }))
}

pub async fn remove(State(app): State<Arc<App>>, Extension(actor): Extension<Actor>, Id(key): Id) -> Answer {
    let turn = app.vault.turn().await;
    app.vault.get(&key).ok_or_else(missing)?;
    disown(&app, &actor, &key).await?;
    turn.remove(&key).await?;
    app.changes.record(&actor.name(), &format!("removed the secret {key}")).await?;
    Ok(ok())
}

pub async fn restore(State(app): State<Arc<App>>, Extension(actor): Extension<Actor>, Id(key): Id) -> Answer {
    let turn = app.vault.turn().await;
    let removed = turn.removed(&key).await?;
    let (value, details) =
        removed.ok_or_else(|| ApiError::not_found("No secret of that name was removed in the last 30 days."))?;
    if app.vault.get(&key).is_some() {
        return Err(ApiError::conflict("That name is in use, and a restore never overwrites."));
    }
    turn.set(&key, value, details).await?;
    app.changes.record(&actor.name(), &format!("restored the secret {key}")).await?;
    Ok(ok())
}

/// An agent that generated a secret must not be granted whatever takes that value's place.
pub async fn disown(app: &Arc<App>, actor: &Actor, key: &str) -> Result<(), ApiError> {
    match app.vault.get(key).and_then(|secret| secret.details.generated_by.as_ref()?.parse().ok()) {
        Some(agent) => set_grant(app, &actor.name(), key, Scope::Agent(agent), false).await,
        None => Ok(()),
    }
}

pub async fn set_grant(app: &Arc<App>, by: &str, key: &str, scope: Scope, granted: bool) -> Result<(), ApiError> {
    if granted && app.vault.get(key).is_some_and(|secret| secret.details.is_kept_from_agents) {
        return Err(ApiError::conflict("That secret is not available to agents."));
    }
    let name = key.to_owned();
    edit(app, by, (Section::Secrets, key), move |policy, table| {
        let mut grants = policy.subject(&name).map(|subject| subject.grants.clone()).unwrap_or_default();
        if grants.contains(&scope) == granted {
            return Ok(table.cloned());
        }
        grants.retain(|other| *other != scope);
        grants.extend(granted.then(|| scope.clone()));
        let table = with(table, [("grants", if grants.is_empty() { json!(null) } else { json!(grants) })]);
        Ok(Some(table).filter(|table| !table.is_empty()))
    })
    .await
    .map(drop)
}

pub async fn grant<const GRANTED: bool>(
    State(app): State<Arc<App>>,
    Extension(actor): Extension<Actor>,
    Id((key, scope)): Id<(String, String)>,
) -> Answer {
    let scope = scope.parse().map_err(|fault| ApiError::invalid(format!("The scope is wrong: {fault}.")))?;
    let _turn = app.vault.turn().await;
    Found::one(&app, &actor, &key, Some(Kind::Secret)).await?;
    set_grant(&app, &actor.name(), &key, scope, GRANTED).await.map(|()| ok())
}

fn missing() -> ApiError {
    ApiError::not_found("There is no such secret.")
}

#[derive(Serialize, JsonSchema)]
pub struct Keys {
    keys: Vec<String>,
}

pub async fn list(State(app): State<Arc<App>>, Extension(actor): Extension<Actor>) -> Json<Keys> {
    let known = Found::all(&app, &actor).await.into_iter().map(|found| found.id);
    Json(Keys { keys: known.filter(|id| app.vault.get(id).is_some()).collect() })
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Reveal {
    key: String,
}

#[derive(Serialize, JsonSchema)]
pub struct Revealed {
    /// A bundle's is its variables as a JSON object, in text.
    value: String,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    variables: BTreeMap<String, String>,
}

pub async fn reveal(
    State(app): State<Arc<App>>,
    Extension(actor): Extension<Actor>,
    Sent(Reveal { key }): Sent<Reveal>,
) -> Answer<Revealed> {
    let secret = app.vault.get(&key).ok_or_else(missing)?;
    if secret.details.write_only {
        return Err(ApiError::forbidden("That secret is write-only, so it is never revealed."));
    }
    app.changes.record(&actor.name(), &format!("revealed the secret {key}")).await?;
    let value = app.vault.up_to_date(&secret).await?;
    let variables = value.parts().into_iter().filter_map(|(name, value)| Some((name?.into(), value.into())));
    Ok(Json(Revealed { value: value.text().to_string(), variables: variables.collect() }))
}
