//! The sealed blocks of a large body: in a file and, where nodes share a store, in that too.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Context, Result};
use base64::prelude::*;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;

use crate::clock;
use crate::crypto::SealingKey;
use crate::store::Store;

pub const BLOCK: usize = 256 << 10;
pub const SEALED_BLOCK: usize = BLOCK + SealingKey::OVERHEAD;

/// Bodies must leave most of the store's connections to everything else.
static COPYING: Semaphore = Semaphore::const_new(2);

pub struct Disk {
    /// `None` if it is in the store alone.
    file: Option<File>,
    pub path: PathBuf,
    pub key_bytes: [u8; 32],
    pub key: SealingKey,
    /// A stored question needs it, so dropping it leaves the blocks.
    pub outlives_process: AtomicBool,
    shared: Option<Arc<Store>>,
    is_in_store: AtomicBool,
}

impl Disk {
    pub fn open(path: PathBuf, key_bytes: [u8; 32], is_new: bool, shared: Option<Arc<Store>>) -> Result<Arc<Self>> {
        let open = || File::options().read(true).write(is_new).create_new(is_new).open(&path);
        let file = (is_new || shared.is_none())
            .then(open)
            .transpose()
            .with_context(|| format!("cannot open {}", path.display()))?;
        let (key, outlives_process, is_in_store) =
            (SealingKey::new(&key_bytes)?, (!is_new).into(), file.is_none().into());
        Ok(Arc::new(Self { file, path, key, key_bytes, outlives_process, shared, is_in_store }))
    }

    pub fn file(&self) -> Result<&File> {
        self.file.as_ref().context("the body is on another node")
    }

    fn name(&self) -> String {
        self.path.file_name().unwrap_or_default().display().to_string()
    }

    /// Of a body of this `length`.
    pub async fn sealed_block(self: Arc<Self>, number: usize, length: usize) -> Result<Vec<u8>> {
        if let Some(store) = self.shared.as_ref().filter(|_| self.file.is_none()) {
            let query = sqlx::query_scalar("SELECT block FROM bodies WHERE name = $1 AND number = $2");
            let block: String = store.in_time(query.bind(self.name()).bind(number as i64).fetch_one(&store.db)).await?;
            return Ok(BASE64_STANDARD.decode(block)?);
        }
        let mut sealed = vec![0; (length - number * BLOCK).min(BLOCK) + SealingKey::OVERHEAD];
        spawn_blocking(move || {
            Ok(self.file()?.read_exact_at(&mut sealed, (number * SEALED_BLOCK) as u64).map(|()| sealed)?)
        })
        .await?
    }

    pub fn must_be_shared(&self) -> bool {
        self.shared.is_some() && !self.is_in_store.load(Relaxed)
    }

    /// Copies the blocks to the store, which keeps them for at most `life` milliseconds.
    pub async fn share(self: Arc<Self>, length: usize, life: i64) -> Result<()> {
        let Some(store) = self.shared.clone() else { return Ok(()) };
        self.is_in_store.store(true, Relaxed);
        for number in 0..length.div_ceil(BLOCK) {
            let _turn = COPYING.acquire().await?;
            let block = BASE64_STANDARD.encode(self.clone().sealed_block(number, length).await?);
            let query = sqlx::query("INSERT INTO bodies (name, number, block, forget_at) VALUES ($1, $2, $3, $4)");
            let query = query.bind(self.name()).bind(number as i64).bind(block).bind(clock::now() + life);
            store.in_time(query.execute(&store.db)).await?;
        }
        Ok(())
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        if *self.outlives_process.get_mut() {
            return;
        }
        let _ = fs::remove_file(&self.path);
        if let (Some(store), true) = (self.shared.take(), *self.is_in_store.get_mut()) {
            let query = sqlx::query("DELETE FROM bodies WHERE name = $1").bind(self.name());
            store.runtime.clone().spawn(async move { store.in_time(query.execute(&store.db)).await });
        }
    }
}
