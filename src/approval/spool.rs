//! A request body, kept whole so that exactly these bytes can be sent later. A large one goes to disk, sealed.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use base64::prelude::*;
use bytes::{Bytes, BytesMut};
use futures_util::stream::{self, StreamExt};
use http::{HeaderMap, StatusCode};
use http_body::Frame;
use http_body_util::StreamBody;
use http_body_util::combinators::UnsyncBoxBody;
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;

use super::disk::{BLOCK, Disk, SEALED_BLOCK};
use crate::config::Size;
use crate::crypto::{new_id, random};
use crate::net::BoxError;
use crate::quota::{FairClaim, FairQuota};
use crate::refusal::{Code, Refusal};
use crate::settings::Limits;
use crate::store::Store;

/// Of all bodies together. Past it, even small ones go to disk.
const IN_MEMORY: usize = 256 << 20;

pub struct Spooler {
    folder: PathBuf,
    limits: Limits,
    space: FairQuota,
    memory: FairQuota,
    /// Where other nodes read large bodies.
    shared: Option<Arc<Store>>,
}

impl Spooler {
    pub fn new(folder: PathBuf, limits: Limits, store: &Arc<Store>) -> Self {
        let shared = store.is_shared().then(|| store.clone());
        Self {
            folder,
            limits,
            shared,
            space: FairQuota::new(limits.parked_bodies.0),
            memory: FairQuota::new(IN_MEMORY),
        }
    }

    /// For showing only: what is sent after a restart is the retry's own body.
    pub(super) fn restore(&self, agent: &str, stored: StoredSpool) -> anyhow::Result<Arc<Spool>> {
        let mut space = self.space.empty_claim(agent);
        // It was within the limit when it came.
        let _ = space.grow(stored.length);
        let disk = stored
            .file
            .map(|(name, key)| Disk::open(self.folder.join(name), key, false, self.shared.clone()))
            .transpose()?;
        // Never removed on drop: another restored question may share the file. The next start removes it.
        let questions = (usize::MAX / 2).into();
        let in_memory = BASE64_STANDARD.decode(stored.in_memory)?.into();
        Ok(Arc::new(Spool {
            in_memory,
            disk,
            length: stored.length,
            trailers: None,
            questions,
            _claims: (space, None),
        }))
    }

    /// Clears away the files that no stored question needs.
    pub(super) fn remove_all_but(&self, needed: &[Arc<Spool>]) -> anyhow::Result<()> {
        let needed: HashSet<_> = needed
            .iter()
            .filter(|_| self.shared.is_none())
            .filter_map(|spool| Some(&spool.disk.as_ref()?.path))
            .collect();
        fs::create_dir_all(&self.folder)?;
        for entry in fs::read_dir(&self.folder)? {
            Some(entry?.path()).filter(|path| !needed.contains(path)).map_or(Ok(()), fs::remove_file)?;
        }
        Ok(())
    }

    pub fn start(&self, agent: &str) -> Spooling<'_> {
        let (space, memory) = (self.space.empty_claim(agent), self.memory.empty_claim(agent));
        Spooling { spooler: self, buffer: BytesMut::new(), disk: None, length: 0, space, memory: Some(memory) }
    }
}

pub struct Spooling<'a> {
    spooler: &'a Spooler,
    buffer: BytesMut,
    disk: Option<(Arc<Disk>, usize)>,
    length: usize,
    space: FairClaim,
    /// Given up once the body goes to disk.
    memory: Option<FairClaim>,
}

impl Spooling<'_> {
    pub async fn write(&mut self, bytes: &[u8]) -> Result<(), Refusal> {
        let Limits { parked_bodies, parked_body_memory: Size(small), .. } = self.spooler.limits;
        if !self.space.grow(bytes.len()) {
            let message = format!(
                "This agent's waiting bodies fill its share of {parked_bodies} (`limits.parked_bodies`). Retry later."
            );
            return Err(Refusal::new(Code::LimitExceeded, message)
                .with_status(StatusCode::TOO_MANY_REQUESTS)
                .retry_after(30));
        }
        self.length += bytes.len();
        self.buffer.extend_from_slice(bytes);
        self.memory.take_if(|memory| self.length > small || !memory.grow(bytes.len()));
        while self.memory.is_none() && self.buffer.len() >= BLOCK {
            self.write_block().await?;
        }
        Ok(())
    }

    pub async fn finish(mut self, trailers: Option<HeaderMap>) -> Result<Arc<Spool>, Refusal> {
        if self.memory.is_none() && !self.buffer.is_empty() {
            self.write_block().await?;
        }
        if let Some((disk, _)) = self.disk.clone() {
            spawn_blocking(move || Ok(disk.file()?.sync_data()?))
                .await
                .map_err(anyhow::Error::from)
                .flatten()
                .map_err(unstorable)?;
        }
        let Self { buffer, disk, length, space, memory, .. } = self;
        let in_memory = Bytes::copy_from_slice(&buffer);
        Ok(Arc::new(Spool {
            in_memory,
            disk: disk.map(|(disk, _)| disk),
            length,
            trailers,
            questions: 0.into(),
            _claims: (space, memory),
        }))
    }

    async fn write_block(&mut self) -> Result<(), Refusal> {
        let block = self.buffer.split_to(self.buffer.len().min(BLOCK));
        let (disk, folder) = (self.disk.take(), self.spooler.folder.clone());
        let shared = self.spooler.shared.clone();
        let write = move || -> anyhow::Result<_> {
            let new = || anyhow::Ok((Disk::open(folder.join(new_id("body")), random(), true, shared)?, 0));
            let (disk, number) = disk.map_or_else(new, Ok)?;
            disk.file()?.write_all_at(&disk.key.seal(&purpose(number), &block)?, (number * SEALED_BLOCK) as u64)?;
            Ok((disk, number + 1))
        };
        let written = spawn_blocking(write).await.map_err(anyhow::Error::from).flatten();
        self.disk = Some(written.map_err(unstorable)?);
        Ok(())
    }
}

fn unstorable(error: anyhow::Error) -> Refusal {
    tracing::error!("cannot spool a request body: {error:#}");
    Refusal::new(Code::Unavailable, "The request's body cannot be stored, so nothing was sent. Retry later.")
        .retry_after(30)
}

/// A body inside its question's sealed record: a small one whole, in base64, and a large one by name and key.
#[derive(Serialize, Deserialize)]
pub(super) struct StoredSpool {
    length: usize,
    in_memory: String,
    file: Option<(PathBuf, [u8; 32])>,
}

fn purpose(block: usize) -> String {
    format!("block {block}")
}

pub struct Spool {
    in_memory: Bytes,
    disk: Option<Arc<Disk>>,
    pub length: usize,
    pub trailers: Option<HeaderMap>,
    questions: AtomicUsize,
    _claims: (FairClaim, Option<FairClaim>),
}

impl Spool {
    pub(super) fn stored(&self) -> StoredSpool {
        let file = self.disk.as_ref().and_then(|disk| Some((disk.path.file_name()?.into(), disk.key_bytes)));
        StoredSpool { length: self.length, in_memory: BASE64_STANDARD.encode(&self.in_memory), file }
    }

    /// Several questions can share one body, so it stays until the last of them is settled.
    pub(super) fn outlive_process(&self, needed: bool) {
        let questions =
            if needed { self.questions.fetch_add(1, Relaxed) + 1 } else { self.questions.fetch_sub(1, Relaxed) - 1 };
        self.disk.iter().for_each(|disk| disk.outlives_process.store(questions > 0, Relaxed));
    }

    pub(super) fn must_be_shared(&self) -> bool {
        self.disk.as_ref().is_some_and(|disk| disk.must_be_shared())
    }

    pub(super) async fn share(self: Arc<Self>, life: i64) -> anyhow::Result<()> {
        match self.disk.clone() {
            Some(disk) => disk.share(self.length, life).await,
            None => Ok(()),
        }
    }

    /// The body from its start.
    pub fn read(self: &Arc<Self>) -> UnsyncBoxBody<Bytes, BoxError> {
        let (spool, blocks) = (self.clone(), if self.disk.is_some() { self.length.div_ceil(BLOCK) } else { 1 });
        let data = stream::iter(0..blocks).then(move |number| spool.clone().block(number));
        let trailers = stream::iter(self.trailers.clone().map(|trailers| Ok(Frame::trailers(trailers))));
        UnsyncBoxBody::new(StreamBody::new(data.chain(trailers)))
    }

    async fn block(self: Arc<Self>, number: usize) -> Result<Frame<Bytes>, BoxError> {
        let Some(disk) = self.disk.clone() else { return Ok(Frame::data(self.in_memory.clone())) };
        let sealed = disk.clone().sealed_block(number, self.length).await?;
        Ok(Frame::data(Bytes::from_owner(spawn_blocking(move || disk.key.open(&purpose(number), &sealed)).await??)))
    }
}
