//! The routes that show and replace whole tables, and the one way in which any route edits policy.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::extract::State;
use axum::{Extension, Json};
use serde_json::{Value, json};

use super::auth::Actor;
use super::error::{ApiError, Id, Sent};
use super::{Answer, access, ok};
use crate::app::{App, documents};
use crate::config::Name;
use crate::policy::{Address, Change, EditError, Fields, Policy, Scope, Section, with};

/// Makes the changes that `plan` gives. It starts from the files as they are now, so it keeps a hand edit; `plan` runs
/// again if another comes meanwhile. Gives the policy before and after.
pub async fn edit_all(
    app: &Arc<App>,
    by: &str,
    plan: impl Fn(&Arc<Policy>) -> Result<Vec<Change>, ApiError> + Send + Sync + 'static,
) -> Result<(Arc<Policy>, Arc<Policy>), ApiError> {
    let (mut recorded, editor) = (app.recorded_policy.lock().await, app.clone());
    let edited = match app.store.is_shared() {
        true => documents::edit(app, plan).await,
        false => tokio::task::spawn_blocking(move || editor.policy.edit(plan)).await.map_err(anyhow::Error::from)?,
    };
    let (before, after) = edited.map_err(|error| match error {
        EditError::Refused(error) => error,
        EditError::Invalid(why) => ApiError::invalid(why),
        EditError::Conflict(why) => ApiError::conflict(why),
        EditError::Unwritable(error) => error.into(),
    })?;
    app.record_policy(&mut recorded, before.clone(), None).await?;
    app.record_policy(&mut recorded, after.clone(), Some(by)).await?;
    Ok((before, after))
}

/// Replaces one table with what `change` makes of it, or removes it.
pub async fn edit(
    app: &Arc<App>,
    by: &str,
    (section, id): Address<'_>,
    change: impl Fn(&Arc<Policy>, Option<&Fields>) -> Result<Option<Fields>, ApiError> + Send + Sync + 'static,
) -> Result<Arc<Policy>, ApiError> {
    let id: Name = id.parse().map_err(|fault| ApiError::invalid(format!("The id is wrong: {fault}.")))?;
    let plan =
        move |policy: &Arc<Policy>| Ok(vec![Change::to((section, &id), change(policy, policy.table((section, &id)))?)]);
    Ok(edit_all(app, by, plan).await?.1)
}

/// A table as far as the caller may see it.
pub fn shown(actor: &Actor, policy: &Policy, (section, id): Address) -> Option<Fields> {
    let table = || policy.table((section, id)).cloned();
    match section {
        Section::Connectors => policy.connector_table(id),
        Section::Connections => {
            policy.subject(id).filter(|subject| actor.sees_subject(policy, subject)).and_then(|_| table())
        }
        Section::Resources => {
            policy.resources.get(id).filter(|resource| actor.sees_resource(policy, resource))?;
            let (mut table, sees) =
                (table()?, |scope: &str| scope.parse().is_ok_and(|scope| actor.sees(policy, &scope)));
            table.retain(|key, value| key != "scope" || value.as_str().is_some_and(sees));
            table
                .get_mut("access")
                .and_then(Value::as_object_mut)
                .into_iter()
                .for_each(|rows| rows.retain(|scope, _| sees(scope)));
            Some(table)
        }
        // The agent `default` needs no table.
        _ => Scope::at(section, id).filter(|scope| actor.sees(policy, scope)).map(|_| table().unwrap_or_default()),
    }
}

/// Each table with its `id`, under the section's name.
pub async fn list(
    State(app): State<Arc<App>>,
    Extension(actor): Extension<Actor>,
    Extension(section): Extension<Section>,
) -> Json<BTreeMap<&'static str, Vec<Fields>>> {
    let policy = app.fresh_policy().await;
    let mut ids: Vec<_> = policy.ids(section).iter().map(Name::to_string).collect();
    ids.extend((section == Section::Agents && !ids.iter().any(|id| id == "default")).then(|| "default".into()));
    let listed = |id: String| Some(with(Some(&shown(&actor, &policy, (section, &id))?), [("id", id.into())]));
    Json([(section.name(), ids.into_iter().filter_map(listed).collect())].into())
}

pub async fn show(
    State(app): State<Arc<App>>,
    Extension(actor): Extension<Actor>,
    Extension(section): Extension<Section>,
    Id(id): Id,
) -> Answer<Fields> {
    shown(&actor, &*app.fresh_policy().await, (section, &id)).map(Json).ok_or_else(missing)
}

pub async fn put(
    State(app): State<Arc<App>>,
    Extension(actor): Extension<Actor>,
    Extension(section): Extension<Section>,
    Id(id): Id,
    Sent(mut table): Sent<Fields>,
) -> Answer<Fields> {
    // An item of the list can be sent back as it came.
    table.retain(|key, value| !value.is_null() && (key != "id" || *value != id));
    let (caller, name) = (actor.clone(), id.clone());
    let by = actor.name();
    let policy = edit(&app, &by, (section, &id), move |policy, old| match old {
        Some(old) if !caller.is_owner() => {
            let seen = shown(&caller, policy, (section, &name)).ok_or_else(missing)?;
            access::save_list(&caller, policy, &name, (old, &seen), &table).map(Some)
        }
        None if !caller.is_owner() => Err(missing()),
        None if section == Section::Resources => Ok(Some(with_starting_row(table.clone()))),
        _ => Ok(Some(table.clone())),
    });
    let policy = policy.await.map_err(|error| error.for_caller(&actor))?;
    Ok(Json(shown(&actor, &policy, (section, &id)).unwrap_or_default()))
}

fn with_starting_row(mut resource: Fields) -> Fields {
    let (owner, mode) = match resource.get("scope").and_then(Value::as_str).map(str::parse) {
        Some(Ok(org @ Scope::Org(_))) => (org, "read"),
        Some(Ok(own @ (Scope::Team(_) | Scope::Agent(_)))) => (own, "write"),
        _ => return resource,
    };
    if let Value::Object(rows) = resource.entry("access").or_insert(json!({}))
        && !rows.keys().any(|scope| scope.parse().as_ref() == Ok(&owner))
    {
        rows.insert(owner.to_string(), mode.into());
    }
    resource
}

pub async fn remove(
    State(app): State<Arc<App>>,
    Extension(actor): Extension<Actor>,
    Extension(section): Extension<Section>,
    Id(id): Id,
) -> Answer {
    let listeners = app.settings.proxy.listeners.clone();
    let (before, after) = edit_all(&app, &actor.name(), move |policy| {
        policy.table((section, &id)).ok_or_else(missing)?;
        let changes = policy.removal((section, &id));
        let is_needed = |change: &Change| match change {
            Change::Table(Section::Agents, agent, None) => {
                agent != "default" && listeners.iter().any(|own| own.agent == *agent)
            }
            Change::Table(Section::Connections, id, None) => listeners.iter().any(|own| own.only.contains(id)),
            _ => false,
        };
        let holds_default =
            Scope::at(section, &id).zip(policy.reach("default")).is_some_and(|(scope, reach)| reach.is_within(&scope));
        if holds_default && section != Section::Agents {
            return Err(ApiError::conflict("The agent `default` is in it, and cannot be removed; move it first."));
        }
        if changes.iter().any(is_needed) {
            return Err(ApiError::conflict(
                "A listener in keyward.toml names what this would remove, and the server would not start without it.",
            ));
        }
        Ok(changes)
    })
    .await?;

    // So that nothing comes back to life with another of the same name.
    let is_gone = |scope: Scope| before.scopes.has(&scope) && !after.scopes.has(&scope);
    let is_left = |agent: &str| {
        before.table((Section::Agents, agent)).is_some() && after.table((Section::Agents, agent)).is_none()
    };
    app.leases.revoke(&app.leases.list(|lease| is_left(&lease.terms.agent))).await?;
    for member in
        app.tokens.list().iter().filter(|holder| holder.org.clone().is_some_and(|org| is_gone(Scope::Org(org))))
    {
        app.tokens.revoke(&member.id).await?;
    }
    Ok(ok())
}

fn missing() -> ApiError {
    ApiError::not_found("No policy file defines that.")
}
