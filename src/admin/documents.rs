//! `/policy`: the documents in a shared store, whole.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::extract::State;
use axum::{Extension, Json};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Answer;
use super::auth::Actor;
use super::error::{ApiError, Sent};
use crate::app::{App, documents};
use crate::config::SourceFile;
use crate::policy::{Policy, is_document, version_of};
use crate::store::Overtaken;
use crate::text::excerpt;

/// JSON's escapes need room beyond `limits.policy`.
pub const LARGEST: usize = 128 << 20;

#[derive(Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Documents {
    /// In a PUT, that of the policy which these files replace. An empty store needs none.
    pub version: Option<String>,
    /// By name: `policies/main.toml`.
    pub files: BTreeMap<String, String>,
}

fn check_shared(app: &App) -> Result<(), ApiError> {
    let message = "This server follows the files in its policies/. Pull and push are for a store on PostgreSQL.";
    app.store.is_shared().then_some(()).ok_or_else(|| ApiError::conflict(message))
}

pub async fn pull(State(app): State<Arc<App>>) -> Answer<Documents> {
    check_shared(&app)?;
    let files = documents::read(&app.store.db).await?;
    Ok(Json(Documents {
        version: Some(version_of(&files)),
        files: files.into_iter().map(|file| (file.name, file.text)).collect(),
    }))
}

#[derive(Serialize, JsonSchema)]
pub struct Pushed {
    version: Arc<str>,
}

pub async fn push(
    State(app): State<Arc<App>>,
    Extension(actor): Extension<Actor>,
    Sent(sent): Sent<Documents>,
) -> Answer<Pushed> {
    check_shared(&app)?;
    if let Some(name) = sent.files.keys().find(|name| !is_document(name)) {
        return Err(ApiError::invalid(format!("files: {} is not a name like policies/main.toml.", excerpt(name, 200))));
    }
    let limit = app.settings.limits.policy;
    if sent.files.values().map(String::len).sum::<usize>() > limit.0 {
        return Err(ApiError::invalid(format!("The policy would be over {limit} (`limits.policy`).")));
    }
    let files = Vec::from_iter(sent.files.into_iter().map(|(name, text)| SourceFile::new(name, text)));
    let (mut recorded, before) = (app.recorded_policy.lock().await, app.policy.current().clone());
    let earlier = before.clone();
    let compiled = tokio::task::spawn_blocking(move || Policy::compile_after(Some(&earlier), &files))
        .await
        .map_err(anyhow::Error::from)?;
    let after = Arc::new(compiled.map_err(|problem| ApiError::invalid(problem.to_string()))?);

    let is_harmless = before.version == after.version || before.documents().next().is_none();
    let base = if is_harmless { before.version.to_string() } else { sent.version.unwrap_or_default() };
    documents::replace(&app, &base, after.clone()).await.map_err(|error| match error.is::<Overtaken>() {
        true => ApiError::conflict(
            "The stored policy has changed since these files were pulled; keep a copy of yours, pull with --force, and make the change again.",
        ),
        false => error.into(),
    })?;
    app.record_policy(&mut recorded, before, None).await?;
    app.record_policy(&mut recorded, after.clone(), Some(&actor.name())).await?;
    Ok(Json(Pushed { version: after.version.clone() }))
}
