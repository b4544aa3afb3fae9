//! Secret values: sealed in the store, and open in memory.

use std::sync::Arc;

use anyhow::{Result, ensure};
use dashmap::DashMap;
use foldhash::{HashMap, HashSet};
use serde::{Deserialize, Serialize};

use super::grants::Grants;
use super::kept::Kept;
use super::oauth::REFRESH_TOKEN;
use super::outside::Outside;
use super::{Details, Secret, Value};
use crate::clock;
use crate::config::Span;
use crate::home::Home;
use crate::net::Dialer;
use crate::policy::{Additions, Policy, Source, Variable};
use crate::store::{Overtaken, Store, Topic};

const RESTORABLE_FOR: Span = Span::seconds(30 * 86_400);

/// Values that the caller of `keyward run` brought for one lease, each as `$VARIABLE`.
#[derive(Default)]
pub struct Given(HashMap<String, Arc<Secret>>);

impl Given {
    pub(super) fn get(&self, name: &str) -> Option<Arc<Secret>> {
        self.0.get(name).cloned()
    }
}

impl FromIterator<(String, Value)> for Given {
    fn from_iter<I: IntoIterator<Item = (String, Value)>>(values: I) -> Self {
        Self(values.into_iter().map(|(name, value)| (name, Secret::new(value, Details::default(), 1, 0))).collect())
    }
}

pub struct Vault {
    /// By variable.
    environment: Given,
    store: Arc<Store>,
    secrets: DashMap<String, Arc<Secret>, foldhash::fast::RandomState>,
    writing: tokio::sync::Mutex<()>,
    pub(super) sourced: DashMap<Source, Arc<Kept>, foldhash::fast::RandomState>,
    pub(super) outside: Outside,
    pub grants: Grants,
}

/// The column `details`.
#[derive(Deserialize, Serialize)]
struct Described {
    #[serde(default)]
    is_bundle: bool,
    #[serde(flatten)]
    details: Details,
}

fn purpose(name: &str) -> String {
    format!("secret {name}")
}

fn unseal(store: &Store, name: &str, sealed: &str, described: &str) -> Result<(Value, Details)> {
    let Described { is_bundle, details } = serde_json::from_str(described)?;
    Ok((Value::from_text(&store.unseal(&purpose(name), sealed)?, is_bundle)?, details))
}

type Row = (String, String, String, Option<String>, i64, i64);

fn from_row(
    store: &Store,
    (name, sealed, described, generated_by, version, updated_at): Row,
) -> Result<(String, Arc<Secret>)> {
    let (value, details) = unseal(store, &name, &sealed, &described)?;
    Ok((name, Secret::new(value, Details { generated_by, ..details }, version, updated_at)))
}

impl Vault {
    pub async fn load(
        store: Arc<Store>,
        home: &Home,
        dialer: Option<Arc<Dialer>>,
        reads_environment: bool,
    ) -> Result<Arc<Self>> {
        let query = sqlx::query_as("SELECT name, sealed, details, generated_by, version, updated_at FROM secrets");
        let rows: Vec<Row> = query.fetch_all(&store.db).await?;
        let secrets = rows.into_iter().map(|row| from_row(&store, row));
        let texts =
            std::env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        let set = texts.filter(|(_, value)| reads_environment && !value.trim().is_empty());
        Ok(Arc::new(Self {
            environment: set.map(|(name, value)| (name, Value::One(value.into()))).collect(),
            secrets: secrets.collect::<Result<_>>()?,
            writing: Default::default(),
            sourced: Default::default(),
            outside: Outside::new(home.root().into(), dialer),
            grants: Grants::new(store.clone()),
            store,
        }))
    }

    pub async fn reload(&self, name: &str) -> Result<()> {
        let query = sqlx::query_as(
            "SELECT name, sealed, details, generated_by, version, updated_at FROM secrets WHERE name = $1",
        );
        let row = query.bind(name).fetch_optional(&self.store.db).await?;
        match row.map(|row| from_row(&self.store, row)).transpose()? {
            // It keeps the tokens that were made from it.
            Some((_, stored))
                if self
                    .get(name)
                    .is_some_and(|known| known.version == stored.version && known.value == stored.value) => {}
            Some((name, stored)) => drop(self.secrets.insert(name, stored)),
            None => drop(self.secrets.remove(name)),
        }
        Ok(())
    }

    pub(super) fn variable(&self, name: &Variable, given: Option<&Given>) -> Option<Arc<Secret>> {
        given.and_then(|given| given.get(&Additions::secret_name(name))).or_else(|| self.environment.get(&name.0))
    }

    /// The value with the latest refresh token of its line.
    pub async fn up_to_date(&self, secret: &Secret) -> Result<Value> {
        let Some(first) = secret.variable(REFRESH_TOKEN) else { return Ok(secret.value.clone()) };
        let (mut variables, latest) = (secret.value.bundle(), self.grants.latest(first).await?);
        variables.extend((latest != first).then(|| (REFRESH_TOKEN.into(), latest.as_str().into())));
        Ok(Value::Bundle(variables))
    }

    /// A stored one.
    pub fn get(&self, name: &str) -> Option<Arc<Secret>> {
        self.secrets.get(name).map(|secret| secret.clone())
    }

    /// The stored ones, in order of name.
    pub fn list(&self) -> Vec<(String, Arc<Secret>)> {
        let mut secrets: Vec<_> = self.secrets.iter().map(|entry| (entry.key().clone(), entry.clone())).collect();
        secrets.sort_by(|a, b| a.0.cmp(&b.0));
        secrets
    }

    pub fn generated_by(&self, agent: &str) -> usize {
        self.secrets.iter().filter(|secret| secret.details.generated_by.as_deref() == Some(agent)).count()
    }

    /// Lets go of the values that policy or the store no longer has.
    pub async fn forget_removed(&self, policy: &Policy) -> Result<()> {
        let subjects = policy.subjects();
        let named: HashSet<_> = subjects.iter().flat_map(|subject| subject.source.as_deref()).flatten().collect();
        self.sourced.retain(|source, _| named.contains(source));
        let before = clock::now() - RESTORABLE_FOR.millis();
        let query = sqlx::query_scalar("DELETE FROM removed_secrets WHERE removed_at < $1 RETURNING name");
        let gone: Vec<String> = query.bind(before).fetch_all(&self.store.db).await?;
        // A secret that has moved to a source goes on with its line of refresh tokens.
        for name in gone.iter().filter(|name| self.get(name).is_none() && policy.subject(name).is_none()) {
            sqlx::query("DELETE FROM grants WHERE secret = $1").bind(name).execute(&self.store.db).await?;
        }
        Ok(())
    }

    /// The sole right to write, so that what a caller has checked still holds when it does.
    pub async fn turn(&self) -> Turn<'_> {
        Turn { vault: self, _writing: self.writing.lock().await }
    }
}

pub struct Turn<'a> {
    vault: &'a Vault,
    _writing: tokio::sync::MutexGuard<'a, ()>,
}

impl Turn<'_> {
    pub async fn set(&self, name: &str, value: Value, details: Details) -> Result<()> {
        self.set_all(vec![(name.into(), value, details)]).await
    }

    /// All of them or none.
    pub async fn set_all(&self, secrets: Vec<(String, Value, Details)>) -> Result<()> {
        let (store, now, mut written) = (&self.vault.store, clock::now(), Vec::new());
        let mut writing = store.write().await?;
        for (name, value, details) in secrets {
            // A version is not used again after a removal, or a stale If-Match would pass.
            let removed = sqlx::query_scalar("SELECT version FROM removed_secrets WHERE name = $1").bind(&name);
            let removed: Option<i64> = removed.fetch_optional(writing.db()).await?;
            let stored = sqlx::query_scalar("SELECT version FROM secrets WHERE name = $1").bind(&name);
            let stored: Option<i64> = stored.fetch_optional(writing.db()).await?;
            ensure!(stored == self.vault.get(&name).map(|old| old.version), Overtaken);
            let version = stored.max(removed).unwrap_or(0) + 1;
            sqlx::query(
                "INSERT INTO secrets (name, sealed, version, updated_at, generated_by, details) VALUES ($1, $2, $3, $4, $5, $6) \
                 ON CONFLICT (name) DO UPDATE SET sealed = $2, version = $3, updated_at = $4, generated_by = $5, details = $6",
            )
            .bind(&name)
            .bind(store.seal(&purpose(&name), value.text().as_bytes())?)
            .bind(version)
            .bind(now)
            .bind(details.generated_by.clone())
            .bind(serde_json::to_string(&Described { is_bundle: value.is_bundle(), details: details.clone() })?)
            .execute(writing.db())
            .await?;
            writing.tell(Topic::Secret, &name).await?;
            written.push((name, Secret::new(value, details, version, now)));
        }
        let _hold = writing.commit().await?;
        written.into_iter().for_each(|(name, secret)| drop(self.vault.secrets.insert(name, secret)));
        Ok(())
    }

    pub async fn remove(&self, name: &str) -> Result<()> {
        let mut writing = self.vault.store.write().await?;
        sqlx::query("DELETE FROM removed_secrets WHERE name = $1").bind(name).execute(writing.db()).await?;
        let keep = "INSERT INTO removed_secrets SELECT name, sealed, version, details, $2 FROM secrets WHERE name = $1";
        sqlx::query(keep).bind(name).bind(clock::now()).execute(writing.db()).await?;
        sqlx::query("DELETE FROM secrets WHERE name = $1").bind(name).execute(writing.db()).await?;
        writing.tell(Topic::Secret, name).await?;
        let _hold = writing.commit().await?;
        self.vault.secrets.remove(name);
        Ok(())
    }

    /// What can still be restored under a name.
    pub async fn removed(&self, name: &str) -> Result<Option<(Value, Details)>> {
        let query = sqlx::query_as("SELECT sealed, details FROM removed_secrets WHERE name = $1 AND removed_at >= $2");
        let query = query.bind(name).bind(clock::now() - RESTORABLE_FOR.millis());
        let row: Option<(String, String)> = query.fetch_optional(&self.vault.store.db).await?;
        row.map(|(sealed, described)| unseal(&self.vault.store, name, &sealed, &described)).transpose()
    }
}
