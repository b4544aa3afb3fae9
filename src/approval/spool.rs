//! A request body, kept whole so that exactly these bytes can be sent later. A large one goes to disk, sealed.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use futures_util::stream::{self, StreamExt};
use http::{HeaderMap, StatusCode};
use http_body::Frame;
use http_body_util::StreamBody;
use http_body_util::combinators::UnsyncBoxBody;
use tokio::task::spawn_blocking;

use crate::config::Size;
use crate::crypto::{SealingKey, random};
use crate::net::BoxError;
use crate::quota::{FairClaim, FairQuota};
use crate::refusal::{Code, Refusal};
use crate::settings::Limits;

const BLOCK: usize = 256 << 10;
const SEALED_BLOCK: usize = BLOCK + SealingKey::OVERHEAD;
/// Of all bodies together. Past it, even small ones go to disk.
const IN_MEMORY: usize = 256 << 20;

pub struct Spooler {
    folder: PathBuf,
    limits: Limits,
    space: FairQuota,
    memory: FairQuota,
}

impl Spooler {
    pub fn new(folder: PathBuf, limits: Limits) -> Self {
        Self { folder, limits, space: FairQuota::new(limits.parked_bodies.0), memory: FairQuota::new(IN_MEMORY) }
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
        let Self { buffer, disk, length, space, memory, .. } = self;
        let in_memory = Bytes::copy_from_slice(&buffer);
        Ok(Arc::new(Spool { in_memory, disk: disk.map(|(disk, _)| disk), length, trailers, _claims: (space, memory) }))
    }

    async fn write_block(&mut self) -> Result<(), Refusal> {
        let block = self.buffer.split_to(self.buffer.len().min(BLOCK));
        let (disk, folder) = (self.disk.take(), self.spooler.folder.clone());
        let write = move || -> anyhow::Result<_> {
            let new = || {
                anyhow::Ok((
                    Arc::new(Disk { file: tempfile::tempfile_in(folder)?, key: SealingKey::new(&random::<32>())? }),
                    0,
                ))
            };
            let (disk, number) = disk.map_or_else(new, Ok)?;
            disk.file.write_all_at(&disk.key.seal(&purpose(number), &block)?, (number * SEALED_BLOCK) as u64)?;
            Ok((disk, number + 1))
        };
        let written = spawn_blocking(write).await.map_err(anyhow::Error::from).flatten();
        self.disk = Some(written.map_err(|error| {
            tracing::error!("cannot spool a request body: {error}");
            Refusal::new(Code::Unavailable, "The request's body cannot be stored, so nothing was sent. Retry later.")
                .retry_after(30)
        })?);
        Ok(())
    }
}

struct Disk {
    file: File,
    key: SealingKey,
}

fn purpose(block: usize) -> String {
    format!("block {block}")
}

pub struct Spool {
    in_memory: Bytes,
    disk: Option<Arc<Disk>>,
    pub length: usize,
    pub trailers: Option<HeaderMap>,
    _claims: (FairClaim, Option<FairClaim>),
}

impl Spool {
    /// The body from its start.
    pub fn read(self: &Arc<Self>) -> UnsyncBoxBody<Bytes, BoxError> {
        let (spool, blocks) = (self.clone(), if self.disk.is_some() { self.length.div_ceil(BLOCK) } else { 1 });
        let data = stream::iter(0..blocks).then(move |number| spool.clone().block(number));
        let trailers = stream::iter(self.trailers.clone().map(|trailers| Ok(Frame::trailers(trailers))));
        UnsyncBoxBody::new(StreamBody::new(data.chain(trailers)))
    }

    async fn block(self: Arc<Self>, number: usize) -> Result<Frame<Bytes>, BoxError> {
        let Some(disk) = self.disk.clone() else { return Ok(Frame::data(self.in_memory.clone())) };
        let read = move || {
            let mut sealed = vec![0; (self.length - number * BLOCK).min(BLOCK) + SealingKey::OVERHEAD];
            disk.file.read_exact_at(&mut sealed, (number * SEALED_BLOCK) as u64)?;
            Ok(Frame::data(Bytes::from_owner(disk.key.open(&purpose(number), &sealed)?)))
        };
        spawn_blocking(read).await?
    }
}
