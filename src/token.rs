//! Tokens for the admin API, and the roles that they carry. Only a token's hash is kept.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Result;
use dashmap::DashMap;
use hex::FromHex;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::clock;
use crate::config::Name;
use crate::crypto::{Digest, new_id, new_token, sha256};
use crate::policy::Email;
use crate::store::{Store, Topic};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::ValueEnum, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    /// Everything
    Owner,
    /// Answers the questions that name their email, and sets switches and access lists in their org
    Member,
    /// Makes, renews and revokes leases
    Issuer,
    /// Reads questions, and answers for a person whom it has verified
    Relay,
    /// Reads the status and the metrics
    Monitor,
    /// A lease, at keyward.internal
    #[value(skip)]
    Agent,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Holder {
    pub id: String,
    pub role: Role,
    pub email: Option<Email>,
    /// For a member.
    #[serde(default)]
    pub org: Option<Name>,
    pub created_at: i64,
}

pub struct Tokens {
    store: Arc<Store>,
    by_hash: DashMap<Digest, Arc<Holder>>,
    /// Those that come from the home or the environment, which the API neither lists nor revokes.
    owners: DashMap<Digest, Arc<Holder>>,
}

impl Tokens {
    pub async fn load(store: Arc<Store>) -> Result<Self> {
        let tokens = Self { by_hash: DashMap::new(), owners: DashMap::new(), store };
        tokens.reload().await.map(|()| tokens)
    }

    pub async fn reload(&self) -> Result<()> {
        let rows: Vec<(String, String)> =
            sqlx::query_as("SELECT token_hash, record FROM tokens").fetch_all(&self.store.db).await?;
        let stored =
            rows.into_iter().map(|(hash, record)| Ok((Digest::from_hex(hash)?, serde_json::from_str(&record)?)));
        let stored: HashMap<_, _> = stored.collect::<Result<_>>()?;
        self.by_hash.retain(|hash, _| stored.contains_key(hash));
        stored.into_iter().for_each(|(hash, holder)| drop(self.by_hash.insert(hash, holder)));
        Ok(())
    }

    pub fn admit_owner(&self, token: &str) {
        self.owners.insert(
            sha256(token),
            Arc::new(Holder { id: "owner".into(), role: Role::Owner, email: None, org: None, created_at: 0 }),
        );
    }

    /// Looking up a digest takes a time that says nothing about the token.
    pub fn find(&self, hash: &Digest) -> Option<Arc<Holder>> {
        self.owners.get(hash).or_else(|| self.by_hash.get(hash)).map(|holder| holder.clone())
    }

    /// The oldest first.
    pub fn list(&self) -> Vec<Arc<Holder>> {
        let mut holders: Vec<_> = self.by_hash.iter().map(|holder| holder.clone()).collect();
        holders.sort_by_key(|holder| holder.created_at);
        holders
    }

    /// Its id, and the token, which cannot be had again.
    pub async fn issue(&self, role: Role, email: Option<Email>, org: Option<Name>) -> Result<(String, String)> {
        let (id, token) = (new_id("token"), new_token("kwa"));
        let holder = Holder { id: id.clone(), role, email, org, created_at: clock::now() };
        let mut writing = self.store.write().await?;
        let query = sqlx::query("INSERT INTO tokens (id, token_hash, record) VALUES ($1, $2, $3)");
        query
            .bind(&id)
            .bind(hex::encode(sha256(&token)))
            .bind(serde_json::to_string(&holder)?)
            .execute(writing.db())
            .await?;
        writing.tell(Topic::Tokens, "").await?;
        let _hold = writing.commit().await?;
        self.by_hash.insert(sha256(&token), holder.into());
        Ok((id, token))
    }

    /// Whether there was such a token.
    pub async fn revoke(&self, id: &str) -> Result<bool> {
        let mut writing = self.store.write().await?;
        let deleted = sqlx::query("DELETE FROM tokens WHERE id = $1").bind(id).execute(writing.db()).await?;
        writing.tell(Topic::Tokens, "").await?;
        let _hold = writing.commit().await?;
        self.by_hash.retain(|_, holder| holder.id != id);
        Ok(deleted.rows_affected() > 0)
    }
}
