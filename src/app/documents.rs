//! Policy in a shared store: the same TOML files, replaced by compare-and-swap.

use std::sync::Arc;

use anyhow::{Result, ensure};
use sqlx::{Any, Executor};
use tokio::task::spawn_blocking;

use super::App;
use crate::config::SourceFile;
use crate::policy::{Change, EditError, Policy, version_of};
use crate::store::{Overtaken, Topic};

const EDIT_ATTEMPTS: usize = 20;

/// In order of name, as bytes compare.
pub async fn read(db: impl Executor<'_, Database = Any>) -> Result<Vec<SourceFile>> {
    let mut rows: Vec<(String, String)> = sqlx::query_as("SELECT name, content FROM documents").fetch_all(db).await?;
    rows.sort();
    Ok(rows.into_iter().map(|(name, content)| SourceFile::new(name, content)).collect())
}

pub async fn reload(app: &App) -> Result<()> {
    let (files, known) = (read(&app.store.db).await?, app.policy.current().clone());
    if *known.version != version_of(&files) || app.policy.error().is_some() {
        app.policy.replace(spawn_blocking(move || Policy::compile_after(Some(&known), &files).map(Arc::new)).await?);
    }
    Ok(())
}

/// Fails with [`Overtaken`] unless the store still has the `base` version.
pub async fn replace(app: &App, base: &str, policy: Arc<Policy>) -> Result<()> {
    let mut writing = app.store.write().await?;
    let (stored, new) = (read(writing.db()).await?, Vec::from_iter(policy.documents()));
    ensure!(version_of(&stored) == base, Overtaken);
    let is_among = |file: &SourceFile, others: &[SourceFile]| {
        others.iter().any(|other| other.name == file.name && other.text == file.text)
    };
    for file in stored.iter().filter(|file| !is_among(file, &new)) {
        sqlx::query("DELETE FROM documents WHERE name = $1").bind(&file.name).execute(writing.db()).await?;
    }
    for file in new.iter().filter(|file| !is_among(file, &stored)) {
        sqlx::query("INSERT INTO documents VALUES ($1, $2)")
            .bind(&file.name)
            .bind(&file.text)
            .execute(writing.db())
            .await?;
    }
    writing.tell(Topic::Policy, "").await?;
    writing.commit().await.map(|_hold| app.policy.replace(Ok(policy)))
}

/// Gives the policy just before, and after. `plan` runs again if another node's edit comes first.
pub async fn edit<E: Send + 'static>(
    app: &Arc<App>,
    plan: impl Fn(&Arc<Policy>) -> Result<Vec<Change>, E> + Send + Sync + 'static,
) -> Result<(Arc<Policy>, Arc<Policy>), EditError<E>> {
    let plan = Arc::new(plan);
    for _ in 0..EDIT_ATTEMPTS {
        app.store.catch_up().await.map_err(EditError::Unwritable)?;
        let (editor, plan) = (app.clone(), plan.clone());
        let planned = spawn_blocking(move || {
            let before = editor.policy.current().clone();
            let edited = editor.policy.edited(&before, &plan(&before).map_err(EditError::Refused)?)?;
            Ok((edited.map_or(before.clone(), |edited| edited.after), before))
        });
        let (after, before) = planned.await.map_err(|error| EditError::Unwritable(error.into()))??;
        match if Arc::ptr_eq(&before, &after) { Ok(()) } else { replace(app, &before.version, after.clone()).await } {
            Err(error) if error.is::<Overtaken>() => {}
            outcome => return outcome.map(|()| (before, after)).map_err(EditError::Unwritable),
        }
    }
    Err(EditError::Conflict("The policy keeps changing; try again.".into()))
}
