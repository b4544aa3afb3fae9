//! The audit log: one JSON line for each request, written in batches by a thread of its own.

mod figures;
mod files;
mod learn;
mod past;
mod search;
mod ship;
mod tally;
mod usage;

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::net::SocketAddr;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result};
use foldhash::HashMap;
use parking_lot::Mutex;
use serde::Serialize;

pub use figures::{DURATIONS, Figures};
pub use files::Files;
pub use learn::{learn, rules_for};
pub use past::{NOT_RECORDED, Past, kinds_of_request};
pub use search::{Log, Page};
pub use ship::Shipper;
pub use tally::{Counts, Tally};
pub use usage::{Usage, Use};

use self::files::{AlsoPrinted, Appender};
use crate::home::Home;
use crate::policy::Action;
use crate::refusal::{Code, Refusal};
use crate::settings::{self, AuditOutput};

const WRITE_EVERY: Duration = Duration::from_millis(50);
/// A queue is shared out by agent only once it is this long, which a working disk never lets it get.
const BACKLOG: usize = 8 << 20;
const AGENTS_SHARE: usize = 4 << 20;

/// Declares the record's fields, and writes them as JSON under names that need no escaping.
macro_rules! record {
    ($($field:ident as $name:literal: $kind:ty,)+) => {
        /// A request as it was before injection, without query values or bodies.
        pub struct Record<'a> {
            /// The start.
            pub time: i64,
            $(pub $field: $kind,)+
        }

        impl Record<'_> {
            fn write(&self, line: &mut Vec<u8>) -> serde_json::Result<()> {
                line.extend_from_slice(b"{\"time\":");
                serde_json::to_writer(&mut *line, &self.time)?;
                $(
                    line.extend_from_slice(concat!(",\"", $name, "\":").as_bytes());
                    Field::write(&self.$field, line)?;
                )+
                line.extend_from_slice(b"}\n");
                Ok(())
            }
        }
    };
}

record! {
    request_id as "requestId": &'a str,
    agent as "agent": Option<&'a str>,
    lease_id as "leaseId": Option<&'a str>,
    conversation_id as "conversationId": Option<&'a str>,
    labels as "labels": Option<&'a BTreeMap<String, String>>,
    client as "client": &'a str,
    method as "method": Option<&'a str>,
    host as "host": Option<&'a str>,
    port as "port": Option<u16>,
    path as "path": Option<&'a str>,
    operation as "operation": Option<&'a str>,
    lease_has_terms as "leaseHasTerms": bool,
    policy_version as "policyVersion": Option<&'a str>,
    secret_version as "secretVersion": Option<i64>,
    decision as "decision": Action,
    subject as "subject": Option<&'a str>,
    rule as "rule": Option<&'a str>,
    error as "error": Option<&'static str>,
    approved_by as "approvedBy": Option<&'a str>,
    status as "status": Option<u16>,
    bytes_up as "bytesUp": u64,
    bytes_down as "bytesDown": u64,
    duration_ms as "durationMs": u64,
    scrubbed as "scrubbed": usize,
}

trait Field: Serialize {
    fn write(&self, line: &mut Vec<u8>) -> serde_json::Result<()> {
        serde_json::to_writer(line, self)
    }
}

impl Field for bool {}
impl Field for u64 {}
impl Field for usize {}
impl Field for Action {}
impl Field for Option<i64> {}
impl Field for Option<u16> {}
impl Field for Option<&BTreeMap<String, String>> {}

impl Field for Option<&str> {
    fn write(&self, line: &mut Vec<u8>) -> serde_json::Result<()> {
        // Without an early exit this test is vectorised, and nearly all text passes it.
        let is_plain =
            |text: &&str| !text.bytes().fold(false, |odd, byte| odd | (byte < b' ') | (byte == b'"') | (byte == b'\\'));
        let Some(plain) = self.filter(is_plain) else { return serde_json::to_writer(line, self) };
        [b"\"", plain.as_bytes(), b"\""].iter().for_each(|part| line.extend_from_slice(part));
        Ok(())
    }
}

impl Field for &str {
    fn write(&self, line: &mut Vec<u8>) -> serde_json::Result<()> {
        Some(*self).write(line)
    }
}

pub struct Audit {
    queues: Mutex<Vec<Arc<Queue>>>,
    output: Mutex<Output>,
    usage: Arc<Usage>,
    tally: Arc<Tally>,
}

struct Output {
    sink: Box<dyn Write + Send>,
    /// What a failed write left over.
    unwritten: Vec<u8>,
}

/// One worker's records, on their way to the writer.
#[derive(Default)]
pub struct Queue {
    waiting: Mutex<Waiting>,
    failing: AtomicBool,
}

#[derive(Default)]
struct Waiting {
    lines: Vec<u8>,
    /// Bytes past the backlog, by agent.
    shares: HashMap<String, usize>,
    /// Where each subject's latest use is among the lines.
    uses: HashMap<String, Range<usize>>,
    figures: Figures,
}

impl Audit {
    /// A log that `is_shipped` needs its files even if it is also printed.
    pub fn open(
        home: &Home,
        settings: settings::Audit,
        is_shipped: bool,
        usage: Arc<Usage>,
        tally: Arc<Tally>,
    ) -> Result<Self> {
        let file =
            || Appender::open(Files::of(home), settings.rotate, is_shipped).context("cannot open state/audit.jsonl");
        let sink: Box<dyn Write + Send> = match settings.output {
            AuditOutput::Stdout if is_shipped => Box::new(AlsoPrinted(file()?)),
            AuditOutput::Stdout => Box::new(io::stdout()),
            AuditOutput::File => Box::new(file()?),
        };
        Ok(Self { queues: Mutex::default(), output: Mutex::new(Output { sink, unwritten: Vec::new() }), usage, tally })
    }

    pub fn new_queue(&self) -> Arc<Queue> {
        let queue = Arc::new(Queue::default());
        self.queues.lock().push(queue.clone());
        queue
    }

    /// Blocks for ever.
    pub fn write_continually(&self) -> ! {
        loop {
            std::thread::sleep(WRITE_EVERY);
            self.flush();
        }
    }

    pub fn flush(&self) {
        let queues = self.queues.lock().clone();
        let mut output = self.output.lock();
        let written = output.write().and_then(|()| {
            queues.iter().try_for_each(|queue| {
                let mut waiting = queue.waiting.lock();
                std::mem::swap(&mut waiting.lines, &mut output.unwritten);
                waiting.shares.clear();
                let (uses, figures) = (std::mem::take(&mut waiting.uses), std::mem::take(&mut waiting.figures));
                drop(waiting);
                self.tally.note(figures);
                uses.into_values().filter_map(|line| output.unwritten.get(line)).for_each(|line| self.usage.note(line));
                output.write()
            })
        });
        let was_failing = self.tally.is_failing.swap(written.is_err(), Relaxed);
        queues.iter().for_each(|queue| queue.failing.store(written.is_err(), Relaxed));
        match written {
            Err(error) if !was_failing => {
                tracing::error!("the audit log cannot be written, so requests are refused: {error}")
            }
            Ok(()) if was_failing => tracing::info!("the audit log is written again"),
            _ => {}
        }
    }
}

impl Output {
    fn write(&mut self) -> io::Result<()> {
        while !self.unwritten.is_empty() {
            match self.sink.write(&self.unwritten)? {
                0 => return Err(io::ErrorKind::WriteZero.into()),
                written => drop(self.unwritten.drain(..written)),
            }
        }
        self.unwritten.shrink_to(BACKLOG / 8);
        self.sink.flush()
    }
}

impl Queue {
    pub fn push(&self, record: &Record) {
        let mut waiting = self.waiting.lock();
        let before = waiting.lines.len();
        // Writing to memory cannot fail.
        let _ = record.write(&mut waiting.lines);
        waiting.figures.count(record);
        if let Some(subject) = record.subject.filter(|_| record.secret_version.is_some()) {
            let line = before..waiting.lines.len();
            match waiting.uses.get_mut(subject) {
                Some(latest) => *latest = line,
                None => drop(waiting.uses.insert(subject.into(), line)),
            }
        }
        if before > BACKLOG {
            let added = waiting.lines.len() - before;
            *waiting.shares.entry(record.agent.unwrap_or_default().into()).or_default() += added;
        }
    }

    /// An agent that has used up its share gets no more requests taken, so that no record ever has to be dropped.
    pub fn has_room_for(&self, agent: Option<&str>) -> bool {
        self.waiting.lock().shares.get(agent.unwrap_or_default()).is_none_or(|used| *used < AGENTS_SHARE)
    }

    pub fn check_writable(&self) -> Result<(), Refusal> {
        if self.failing.load(Relaxed) { Err(Self::refusal()) } else { Ok(()) }
    }

    pub fn refusal() -> Refusal {
        Refusal::new(Code::Unavailable, "The audit log cannot be written, so nothing was sent. Retry later.")
            .retry_after(5)
    }
}

/// A client's address as records give it.
pub fn client_name(address: SocketAddr) -> String {
    SocketAddr::new(address.ip().to_canonical(), address.port()).to_string()
}
