//! How many requests had each decision, minute by minute. The log itself is too long to count on demand.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::Result;
use parking_lot::Mutex;

use super::Figures;
use crate::clock;
use crate::policy::Action;
use crate::store::Store;

const MINUTE: i64 = 60_000;
const KEPT_MINUTES: i64 = 8 * 24 * 60;

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Counts {
    pub allowed: i64,
    pub asked: i64,
    pub refused: i64,
}

impl Counts {
    pub(super) fn count(&mut self, decision: Action) {
        match decision {
            Action::Allow => self.allowed += 1,
            Action::Ask => self.asked += 1,
            Action::Deny => self.refused += 1,
        }
    }

    pub fn plus(self, other: &Self) -> Self {
        Self {
            allowed: self.allowed + other.allowed,
            asked: self.asked + other.asked,
            refused: self.refused + other.refused,
        }
    }

    pub fn total(&self) -> i64 {
        self.allowed + self.asked + self.refused
    }
}

pub struct Tally {
    store: Arc<Store>,
    /// By minute.
    unsaved: Mutex<BTreeMap<i64, Counts>>,
    pub since_start: Mutex<Figures>,
    /// The log cannot be written.
    pub is_failing: AtomicBool,
}

impl Tally {
    pub fn new(store: Arc<Store>) -> Self {
        Self { store, unsaved: Mutex::default(), since_start: Mutex::default(), is_failing: false.into() }
    }

    pub(super) fn note(&self, figures: Figures) {
        self.add(clock::now() / MINUTE, &figures.decisions);
        self.since_start.lock().add(figures);
    }

    fn add(&self, minute: i64, counts: &Counts) {
        if counts.total() > 0 {
            self.unsaved.lock().entry(minute).and_modify(|known| *known = known.plus(counts)).or_insert(*counts);
        }
    }

    pub async fn save(&self) -> Result<()> {
        while let Some((minute, counts)) = self.next_unsaved() {
            let query = sqlx::query(
                "INSERT INTO tallies (minute, allowed, asked, refused) VALUES ($1, $2, $3, $4) ON CONFLICT (minute) DO UPDATE \
                 SET allowed = tallies.allowed + $2, asked = tallies.asked + $3, refused = tallies.refused + $4",
            );
            let query = query.bind(minute).bind(counts.allowed).bind(counts.asked).bind(counts.refused);
            query.execute(&self.store.db).await.inspect_err(|_| self.add(minute, &counts))?;
        }
        Ok(())
    }

    fn next_unsaved(&self) -> Option<(i64, Counts)> {
        self.unsaved.lock().pop_first()
    }

    /// The latest `count` stretches of so many `minutes`, the oldest first, each with its start.
    pub async fn latest(&self, count: i64, minutes: i64) -> Result<Vec<(i64, Counts)>> {
        let first = clock::now() / MINUTE / minutes + 1 - count;
        let query = sqlx::query_as(
            "SELECT minute / $1 AS stretch, CAST(SUM(allowed) AS BIGINT), CAST(SUM(asked) AS BIGINT), \
             CAST(SUM(refused) AS BIGINT) FROM tallies WHERE minute >= $2 GROUP BY stretch",
        );
        let rows: Vec<(i64, i64, i64, i64)> =
            query.bind(minutes).bind(first * minutes).fetch_all(&self.store.db).await?;
        let known: BTreeMap<_, _> = rows
            .into_iter()
            .map(|(stretch, allowed, asked, refused)| (stretch, Counts { allowed, asked, refused }))
            .collect();
        Ok((first..first + count)
            .map(|stretch| (stretch * minutes * MINUTE, known.get(&stretch).copied().unwrap_or_default()))
            .collect())
    }

    pub async fn forget_old(&self) -> Result<()> {
        let query = sqlx::query("DELETE FROM tallies WHERE minute < $1").bind(clock::now() / MINUTE - KEPT_MINUTES);
        query.execute(&self.store.db).await?;
        Ok(())
    }
}
