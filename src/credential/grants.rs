//! Refresh tokens that have been rotated. Each is stored under the digest of the first in its line, which the secret
//! goes on holding. So it makes no difference where that secret comes from, or how often it is set again.

use std::sync::Arc;

use anyhow::Result;
use dashmap::DashMap;
use tokio::sync::{Mutex, OwnedMutexGuard};
use zeroize::Zeroizing;

use crate::crypto::sha256;
use crate::store::Store;

type Token = Zeroizing<String>;

pub struct Grants {
    store: Arc<Store>,
    /// For each line: the right to spend its token, and a token that the store has yet to take.
    turns: DashMap<String, Arc<Mutex<Option<Token>>>>,
}

/// The sole right to spend a line's latest token.
pub struct Claim<'a> {
    store: &'a Store,
    line: String,
    secret: &'a str,
    unsaved: OwnedMutexGuard<Option<Token>>,
    pub token: Token,
}

fn purpose(line: &str) -> String {
    format!("grant {line}")
}

impl Grants {
    pub fn new(store: Arc<Store>) -> Self {
        Self { store, turns: DashMap::new() }
    }

    pub async fn claim<'a>(&'a self, secret: &'a str, first: &str) -> Result<Claim<'a>> {
        let line = hex::encode(sha256(first));
        let turn = self.turns.entry(line.clone()).or_default().clone();
        let unsaved = turn.lock_owned().await;
        let mut claim = Claim { store: &self.store, line, secret, unsaved, token: Token::default() };
        claim.save().await?;
        claim.token = self.latest(first).await?;
        Ok(claim)
    }

    pub async fn latest(&self, first: &str) -> Result<Token> {
        let line = hex::encode(sha256(first));
        let query = sqlx::query_scalar("SELECT sealed FROM grants WHERE line = $1").bind(&line);
        let sealed: Option<String> = query.fetch_optional(&self.store.db).await?;
        let Some(sealed) = sealed else { return Ok(Token::new(first.into())) };
        Ok(Token::new(str::from_utf8(&self.store.unseal(&purpose(&line), &sealed)?)?.into()))
    }

    /// Ends once the refreshes that are under way have.
    pub async fn settled(&self) {
        for turn in Vec::from_iter(self.turns.iter().map(|turn| turn.clone())) {
            drop(turn.lock().await);
        }
    }
}

impl Claim<'_> {
    pub async fn rotate(mut self, next: Option<&str>) -> Result<()> {
        *self.unsaved = next.filter(|next| *next != *self.token).map(|next| Token::new(next.into()));
        self.save().await
    }

    async fn save(&mut self) -> Result<()> {
        let Some(token) = &*self.unsaved else { return Ok(()) };
        sqlx::query(
            "INSERT INTO grants (line, secret, sealed) VALUES ($1, $2, $3) ON CONFLICT (line) DO UPDATE SET secret = $2, sealed = $3",
        )
        .bind(&self.line)
        .bind(self.secret)
        .bind(self.store.seal(&purpose(&self.line), token.as_bytes())?)
        .execute(&self.store.db)
        .await?;
        *self.unsaved = None;
        Ok(())
    }
}
