//! `/bindings` and `/access`: what each scope may use.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::extract::State;
use axum::{Extension, Json};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::auth::Actor;
use super::error::{ApiError, Id, Params, Sent};
use super::tables::{edit, edit_all, shown};
use super::{Answer, ok};
use crate::app::App;
use crate::config::Name;
use crate::policy::{Fields, Level, Mode, Policy, Reach, Scope, Section, Switch, with};
use crate::text::excerpt;

fn find<'p>(actor: &Actor, policy: &'p Policy, scope: &Scope) -> Option<&'p Level> {
    policy.scopes.has(scope).then(|| policy.scopes.get(scope).ok())?.filter(|_| actor.sees(policy, scope))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Binding {
    scope: Scope,
    /// `github`, or `github.merge_pull_request`.
    item: String,
    enabled: bool,
    /// Left out, the scope keeps the login that it has.
    connection: Option<Name>,
}

pub async fn bind(
    State(app): State<Arc<App>>,
    Extension(actor): Extension<Actor>,
    Sent(binding): Sent<Binding>,
) -> Answer {
    let Binding { scope, item, enabled, connection } = binding;
    rebind(&app, actor, Item { scope, item }, Some(Switch { is_on: enabled, login: connection })).await
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Item {
    scope: Scope,
    item: String,
}

pub async fn unbind(
    State(app): State<Arc<App>>,
    Extension(actor): Extension<Actor>,
    Params(item): Params<Item>,
) -> Answer {
    rebind(&app, actor, item, None).await
}

async fn rebind(app: &Arc<App>, actor: Actor, Item { scope, item }: Item, wanted: Option<Switch>) -> Answer {
    let caller = actor.clone();
    edit_all(app, &actor.name(), move |policy| {
        let level =
            find(&actor, policy, &scope).ok_or_else(|| ApiError::not_found("scope: there is no such scope."))?;
        if !actor.may_set(policy, &scope) {
            return Err(ApiError::forbidden("scope: a member sets switches only within their org."));
        }
        let (connector, tool) =
            item.split_once('.').map_or((&*item, None), |(connector, tool)| (connector, Some(tool)));
        // A wider scope may close what only a narrower one has a login for.
        let seen = policy
            .subjects()
            .into_iter()
            .filter(|login| login.connector() == connector && actor.sees_subject(policy, login));
        let known = policy.connector_table(connector).is_some() || seen.clone().any(|login| login.connection.is_some());
        let has_tool = |tool| {
            tool == "*"
                || policy.reach_of(level).tools_of(connector).contains(tool)
                || seen.clone().any(|login| login.has_tool(tool))
        };
        if level.written.get(&item).is_none() && !(known && tool.is_none_or(has_tool)) {
            return Err(ApiError::not_found("item: there is no such connector or tool."));
        }
        let switch = match wanted.clone() {
            Some(Switch { login: Some(_), .. }) if tool.is_some() => {
                return Err(ApiError::invalid("connection: a tool has none."));
            }
            Some(Switch { is_on, login }) => {
                let usable = |id: &Name| policy.login_for(&scope, connector, id).map(drop);
                login.iter().try_for_each(usable).map_err(|why| ApiError::invalid(format!("connection: {why}.")))?;
                Some(Switch { is_on, login: login.or_else(|| level.written.get(&item)?.login.clone()) })
            }
            None => None,
        };
        Ok(Vec::from_iter(policy.switching(level, vec![(&item, switch)])))
    })
    .await
    .map_err(|error| error.for_caller(&caller))?;
    Ok(ok())
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NewRow {
    mode: Mode,
}

pub async fn set_row(
    State(app): State<Arc<App>>,
    Extension(actor): Extension<Actor>,
    Id(row): Id<(String, String)>,
    Sent(NewRow { mode }): Sent<NewRow>,
) -> Answer {
    write_row(&app, actor, row, Some(mode)).await
}

pub async fn remove_row(
    State(app): State<Arc<App>>,
    Extension(actor): Extension<Actor>,
    Id(row): Id<(String, String)>,
) -> Answer {
    write_row(&app, actor, row, None).await
}

/// One row, so that two people who edit one list do not undo each other.
async fn write_row(app: &Arc<App>, actor: Actor, (id, scope): (String, String), mode: Option<Mode>) -> Answer {
    let scope: Scope = scope.parse().map_err(|fault| ApiError::invalid(format!("The scope is wrong: {fault}.")))?;
    let (caller, name) = (actor.clone(), id.clone());
    let edited = edit(app, &actor.name(), (Section::Resources, &id), move |policy, whole| {
        let found = whole.zip(shown(&caller, policy, (Section::Resources, &name)));
        let (whole, seen) = found.ok_or_else(|| ApiError::not_found("There is no such resource."))?;
        find(&caller, policy, &scope).ok_or_else(|| ApiError::not_found("There is no such scope."))?;
        if !caller.may_set(policy, &scope) {
            return Err(ApiError::forbidden("A member sets rows only within their org."));
        }
        let rows = seen.get("access").and_then(Value::as_object);
        let written = rows.into_iter().flat_map(Fields::keys).find(|key| key.parse().as_ref() == Ok(&scope));
        let rows = with(rows, [(&*written.cloned().unwrap_or(scope.to_string()), serde_json::json!(mode))]);
        let sent = with(Some(&seen), [("access", rows.into())]);
        if caller.is_owner() {
            Ok(Some(sent))
        } else {
            save_list(&caller, policy, &name, (whole, &seen), &sent).map(Some)
        }
    })
    .await;
    edited.map(|_| ok()).map_err(|error| error.for_caller(&actor))
}

/// A resource's table after a member has `sent` it. They change only rows of their own org, and the rows that they
/// cannot see stay.
pub fn save_list(
    actor: &Actor,
    policy: &Policy,
    id: &str,
    (whole, seen): (&Fields, &Fields),
    sent: &Fields,
) -> Result<Fields, ApiError> {
    let is_theirs =
        |owner: &Scope| actor.may_set(policy, owner) || (*owner == Scope::Instance && actor.holder.org.is_some());
    if !policy.resources.get(id).is_some_and(|resource| is_theirs(resource.owner())) {
        return Err(ApiError::forbidden("A member changes the access lists of their own org only."));
    }
    if let Some((key, _)) = sent.iter().find(|(key, value)| *key != "access" && seen.get(*key) != Some(value)) {
        return Err(ApiError::forbidden(format!("{}: a member changes only the access list.", excerpt(key, 64))));
    }
    let Some(sent) = sent.get("access") else { return Ok(whole.clone()) };
    let sent =
        sent.as_object().ok_or_else(|| ApiError::invalid("access: expected an object with a mode for each scope."))?;
    let mut rows = whole.get("access").and_then(Value::as_object).cloned().unwrap_or_default();
    let may_set = |scope: &str| scope.parse().is_ok_and(|scope| actor.may_set(policy, &scope));
    let is_as_seen = |scope: &str, mode: &Value| seen.get("access").and_then(|rows| rows.get(scope)) == Some(mode);
    if let Some((scope, _)) = sent.iter().find(|(scope, mode)| !may_set(scope) && !is_as_seen(scope, mode)) {
        return Err(ApiError::invalid(format!("access.{}: there is no such scope in your org.", excerpt(scope, 140))));
    }
    rows.retain(|scope, _| !may_set(scope) || sent.contains_key(scope));
    rows.extend(sent.clone());
    Ok(with(Some(whole), [("access", rows.into())]))
}

#[derive(Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Access {
    pub connectors: Vec<Connector>,
    pub secrets: Vec<String>,
    /// By secret: the narrowest scope that grants it.
    pub secret_scopes: BTreeMap<String, Scope>,
    pub resources: Vec<Row>,
}

#[derive(Deserialize, Serialize, JsonSchema)]
pub struct Connector {
    #[serde(flatten)]
    pub switch: Switched,
    pub connection: Option<String>,
    pub tools: Vec<Switched>,
}

#[derive(Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Switched {
    pub id: String,
    pub enabled: bool,
    /// The scope whose setting decides. Null where nothing is set.
    pub source_scope: Option<Scope>,
    /// This scope's own setting, as it is written.
    pub overlay: Option<Value>,
}

#[derive(Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Row {
    pub id: String,
    pub mode: Mode,
    pub source_scope: Option<Scope>,
}

pub async fn show(State(app): State<Arc<App>>, Extension(actor): Extension<Actor>, Id(scope): Id) -> Answer<Access> {
    let policy = app.fresh_policy().await;
    let scope = scope.parse().map_err(|fault| ApiError::not_found(format!("There is no such scope: {fault}.")))?;
    let level = find(&actor, &policy, &scope).ok_or_else(|| ApiError::not_found("There is no such scope."))?;
    let reach = policy.reach_of(level);
    let secrets = reach.subjects().into_iter().filter(|subject| subject.connection.is_none());
    let secret_scopes: BTreeMap<_, _> =
        secrets.filter_map(|secret| Some((secret.id.to_string(), reach.source_of(secret)?.clone()))).collect();
    let resources = reach.resources().filter(|(resource, ..)| actor.sees_resource(&policy, resource));
    Ok(Json(Access {
        connectors: reach.connectors().into_iter().map(|(id, tools)| connector(&reach, level, id, tools)).collect(),
        secrets: secret_scopes.keys().cloned().collect(),
        secret_scopes,
        resources: resources
            .map(|(resource, mode, scope)| Row { id: resource.id.to_string(), mode, source_scope: scope.cloned() })
            .collect(),
    }))
}

fn connector(reach: &Reach, level: &Level, id: String, tools: impl IntoIterator<Item = String>) -> Connector {
    let setting = reach.setting(&id);
    let enabled = setting.is_some_and(|setting| setting.is_on);
    let tool = |tool: String| {
        // A connector that is off keeps all its tools off.
        let deciding = reach.tool_setting(&id, &tool).filter(|_| enabled).or(setting);
        Switched {
            enabled: deciding.is_some_and(|setting| setting.is_on),
            source_scope: deciding.map(|setting| setting.scope.clone()),
            overlay: level.written.get(&format!("{id}.{tool}")).map(Switch::json),
            id: tool,
        }
    };
    Connector {
        connection: reach.login(&id).filter(|login| !login.is_bare()).map(|login| login.id.to_string()),
        tools: tools.into_iter().map(tool).collect(),
        switch: Switched {
            enabled,
            source_scope: setting.map(|setting| setting.scope.clone()),
            overlay: level.written.get(&id).map(Switch::json),
            id,
        },
    }
}
