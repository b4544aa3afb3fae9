//! The CA in the store and in `certs/`, and replacing it in two steps.

use std::fs;

use anyhow::{Context, Result, ensure};
use rustls::pki_types::CertificateDer;
use zeroize::Zeroizing;

use super::App;
use crate::home::{Home, PUBLIC, write_atomically};
use crate::net::{Authority, StoredAuthority, tls};
use crate::store::{Store, Topic, Writing};

const CURRENT: &str = "certificate authority";
const NEXT: &str = "next certificate authority";

async fn read(store: &Store) -> Result<Option<Authority>> {
    let one = async |name| anyhow::Ok(store.key(name).await?.map(|key| serde_json::from_slice(&key)).transpose()?);
    let (current, next): (Option<StoredAuthority>, _) = (one(CURRENT).await?, one(NEXT).await?);
    current.map(|current| Authority::new(&current, next.as_ref())).transpose()
}

/// Unless another node has just done so.
async fn add(store: &Store, writing: &mut Writing<'_>, name: &str, key: &[u8]) -> Result<()> {
    let query = sqlx::query("INSERT INTO keys (name, sealed) VALUES ($1, $2) ON CONFLICT DO NOTHING");
    query.bind(name).bind(store.seal(name, key)?).execute(writing.db()).await?;
    Ok(())
}

fn generate() -> Result<Zeroizing<Vec<u8>>> {
    Ok(Zeroizing::new(serde_json::to_vec(&StoredAuthority::generate()?)?))
}

pub(super) async fn load(home: &Home, store: &Store) -> Result<Authority> {
    if let Some(authority) = read(store).await? {
        return Ok(authority);
    }
    let published = home.certs().join("ca.pem");
    ensure!(
        !published.exists(),
        "{} is trusted by sandboxes, but the store has no key for it; restore the store, or delete that file to make a new CA",
        published.display()
    );
    let mut writing = store.write().await?;
    add(store, &mut writing, CURRENT, &generate()?).await?;
    drop(writing.commit().await?);
    read(store).await?.context("the CA has gone from the store")
}

impl App {
    pub(super) async fn reload_authority(&self) -> Result<()> {
        self.read_authority().await?;
        // This must not hold up later changes, and the next start tries again.
        self.publish_authority().unwrap_or_else(|error| tracing::error!("certs/ is out of date: {error:#}"));
        Ok(())
    }

    async fn read_authority(&self) -> Result<()> {
        self.authority.store(read(&self.store).await?.context("the CA has gone from the store")?.into());
        Ok(())
    }

    /// Makes the next CA or, if there is one, switches to it. Says whether it has switched.
    pub async fn rotate_authority(&self) -> Result<bool> {
        let (store, mut writing) = (&self.store, self.store.write().await?);
        let query = sqlx::query_scalar("DELETE FROM keys WHERE name = $1 RETURNING sealed").bind(NEXT);
        let next: Vec<String> = query.fetch_all(writing.db()).await?;
        match next.first() {
            Some(sealed) => {
                sqlx::query("DELETE FROM keys WHERE name = $1").bind(CURRENT).execute(writing.db()).await?;
                add(store, &mut writing, CURRENT, &store.unseal(NEXT, sealed)?).await?;
            }
            None => add(store, &mut writing, NEXT, &generate()?).await?,
        }
        writing.tell(Topic::Authority, "").await?;
        let _hold = writing.commit().await?;
        self.read_authority().await?;
        self.publish_authority().map(|()| !next.is_empty())
    }

    /// Loading the system's roots is slow, so it is done only for a change.
    pub(super) fn publish_authority(&self) -> Result<()> {
        let (pem, read) =
            (self.authority.load().pem().to_owned(), |name| fs::read_to_string(self.home.certs().join(name)));
        if !read("ca.pem").is_ok_and(|published| published == pem) || !self.home.certs().join("bundle.pem").exists() {
            // In this order, a crash between the two is mended at the next start.
            self.publish_bundle(&tls::trusted_roots(self.home.root(), &self.settings.upstream)?)?;
            write_atomically(&self.home.certs().join("ca.pem"), pem.as_bytes(), PUBLIC)?;
        }
        Ok(())
    }

    pub fn publish_bundle(&self, roots: &[CertificateDer]) -> Result<()> {
        let (path, pem) = (self.home.certs().join("bundle.pem"), tls::bundle(roots, self.authority.load().pem()));
        if fs::read_to_string(&path).is_ok_and(|published| published == pem) {
            Ok(())
        } else {
            write_atomically(&path, pem.as_bytes(), PUBLIC)
        }
    }
}
