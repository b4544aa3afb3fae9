//! What lets a browser act as a token for a while: a one-time link, and then a session.

use std::sync::Arc;

use anyhow::Result;
use hex::FromHex;

use crate::clock;
use crate::config::Span;
use crate::crypto::{Digest, Fingerprint, new_token};
use crate::store::Store;

pub const LINK_LIFE: Span = Span::seconds(15 * 60);
pub const SESSION_LIFE: Span = Span::seconds(12 * 3600);

pub struct Passes(pub Arc<Store>);

/// Browsers send a cookie to every port of a host, an agent's published one too. So a session has a second half, which
/// only the console's own origin can read.
pub struct Session {
    pub cookie: String,
    pub key: String,
}

impl Session {
    fn hash(&self) -> String {
        hash(&[&self.cookie, &self.key])
    }
}

fn hash(parts: &[&str]) -> String {
    let mut digest = Fingerprint::default();
    parts.iter().fold(&mut digest, Fingerprint::field);
    digest.finish()
}

impl Passes {
    pub async fn new_link(&self, token_hash: &Digest) -> Result<String> {
        let code = new_token("kwc");
        self.add(&hash(&[&code]), token_hash, LINK_LIFE).await.map(|()| code)
    }

    /// The digest of the token that it stood for.
    pub async fn spend_link(&self, code: &str) -> Result<Option<Digest>> {
        let query = sqlx::query_scalar("DELETE FROM passes WHERE hash = $1 AND expires_at > $2 RETURNING token_hash");
        let spent: Vec<String> = query.bind(hash(&[code])).bind(clock::now()).fetch_all(&self.0.db).await?;
        Ok(spent.first().map(Digest::from_hex).transpose()?)
    }

    pub async fn new_session(&self, token_hash: &Digest) -> Result<Session> {
        let session = Session { cookie: new_token("kws"), key: new_token("kwk") };
        self.add(&session.hash(), token_hash, SESSION_LIFE).await.map(|()| session)
    }

    /// The digest of its token, while it lasts.
    pub async fn find(&self, session: &Session) -> Result<Option<Digest>> {
        let query = sqlx::query_scalar("SELECT token_hash FROM passes WHERE hash = $1 AND expires_at > $2");
        let found: Option<String> = query.bind(session.hash()).bind(clock::now()).fetch_optional(&self.0.db).await?;
        Ok(found.map(Digest::from_hex).transpose()?)
    }

    pub async fn end(&self, session: &Session) -> Result<()> {
        sqlx::query("DELETE FROM passes WHERE hash = $1").bind(session.hash()).execute(&self.0.db).await?;
        Ok(())
    }

    pub async fn forget_expired(&self) -> Result<()> {
        sqlx::query("DELETE FROM passes WHERE expires_at <= $1").bind(clock::now()).execute(&self.0.db).await?;
        Ok(())
    }

    async fn add(&self, hash: &str, token_hash: &Digest, life: Span) -> Result<()> {
        let query = sqlx::query("INSERT INTO passes (hash, token_hash, expires_at) VALUES ($1, $2, $3)");
        query.bind(hash).bind(hex::encode(token_hash)).bind(clock::now() + life.millis()).execute(&self.0.db).await?;
        Ok(())
    }
}
