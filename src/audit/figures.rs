//! What the records add up to since this process started, for `GET /metrics`.

use std::collections::BTreeMap;

use super::{Counts, Record};

/// In milliseconds.
pub const DURATIONS: [u64; 10] = [1, 5, 25, 100, 250, 1000, 5000, 30_000, 120_000, 600_000];

#[derive(Clone, Default)]
pub struct Figures {
    pub decisions: Counts,
    /// By Keyward's own code, of which there are few.
    pub errors: BTreeMap<&'static str, u64>,
    pub bytes_up: u64,
    pub bytes_down: u64,
    pub scrubbed: u64,
    /// How many took longer than the bound before, and at most this one.
    pub durations: [u64; DURATIONS.len()],
    pub total_ms: u64,
}

impl Figures {
    pub(super) fn count(&mut self, record: &Record) {
        self.decisions.count(record.decision);
        record.error.into_iter().for_each(|error| *self.errors.entry(error).or_default() += 1);
        self.bytes_up += record.bytes_up;
        self.bytes_down += record.bytes_down;
        self.scrubbed += record.scrubbed as u64;
        self.total_ms += record.duration_ms;
        let bucket = DURATIONS.iter().zip(&mut self.durations).find(|(bound, _)| record.duration_ms < **bound);
        bucket.into_iter().for_each(|(_, count)| *count += 1);
    }

    pub(super) fn add(&mut self, other: Self) {
        self.decisions = self.decisions.plus(&other.decisions);
        other.errors.into_iter().for_each(|(error, count)| *self.errors.entry(error).or_default() += count);
        self.bytes_up += other.bytes_up;
        self.bytes_down += other.bytes_down;
        self.scrubbed += other.scrubbed;
        self.total_ms += other.total_ms;
        self.durations.iter_mut().zip(other.durations).for_each(|(own, more)| *own += more);
    }
}
