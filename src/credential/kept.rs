//! A value that is fetched once however many wait for it, and again when it is due.

use std::sync::Arc;

use parking_lot::RwLock;
use tokio::runtime::Handle;
use tokio::time::Instant;

use super::Secret;
use super::fault::{Cause, Fault};
use crate::clock;

const LONGEST_PAUSE: i64 = 30_000;
const MINUTE: i64 = 60_000;
/// Every token that may still work is scrubbed, which costs more for each.
const MOST_LIVE_TOKENS: usize = 16;

type Outcome = Result<Arc<Secret>, Fault>;

pub struct Fetched {
    pub value: Arc<Secret>,
    pub renew_at: i64,
    pub expires_at: i64,
}

pub struct Kept {
    state: RwLock<State>,
    flight: Arc<tokio::sync::Mutex<()>>,
    longest_pause: i64,
}

#[derive(Default)]
struct State {
    /// The latest that was fetched, however old.
    value: Option<Arc<Secret>>,
    /// Of the latest fetch.
    fault: Option<Fault>,
    fetched_at: i64,
    renew_at: i64,
    expires_at: i64,
    fetches: u64,
    fetching_since: Option<Instant>,
    /// In a row.
    failures: u32,
    /// Values in a row that an origin has rejected, and whether this is one of them.
    rejections: u32,
    is_rejected: bool,
}

/// After so many setbacks in a row.
fn pause(setbacks: u32) -> i64 {
    setbacks.checked_sub(1).map_or(0, |doublings| (1000 << doublings.min(5)).min(LONGEST_PAUSE))
}

impl State {
    fn outcome(&self, now: i64) -> Outcome {
        let value = self.value.clone().filter(|_| self.fault.is_none() || now < self.expires_at);
        value.ok_or_else(|| self.fault.clone().unwrap_or_else(Fault::not_set))
    }
}

impl Default for Kept {
    fn default() -> Self {
        Self::retrying_within(LONGEST_PAUSE)
    }
}

impl Kept {
    pub fn retrying_within(longest_pause: i64) -> Self {
        Self { state: RwLock::default(), flight: Arc::default(), longest_pause }
    }

    /// `None` if a fetch is due.
    pub fn current(&self) -> Option<Outcome> {
        let (state, now) = (self.state.read(), clock::now());
        (state.fetched_at..state.renew_at).contains(&now).then(|| state.outcome(now))
    }

    pub fn latest(&self) -> Option<Arc<Secret>> {
        self.state.read().value.clone()
    }

    pub fn unexpired(&self) -> Option<Arc<Secret>> {
        let state = self.state.read();
        state.value.clone().filter(|_| clock::now() < state.expires_at)
    }

    pub fn fetching_since(&self) -> Option<Instant> {
        self.state.read().fetching_since
    }

    pub fn fault(&self) -> Option<Fault> {
        self.state.read().fault.clone()
    }

    /// Runs `fetch`, unless another caller does. It gets a task of its own, because it must outlive a caller that leaves.
    pub async fn renew(
        self: Arc<Self>,
        runtime: &Handle,
        fetch: impl Future<Output = Result<Fetched, Fault>> + Send + 'static,
    ) -> Outcome {
        let fetches = self.state.read().fetches;
        let flight = self.flight.clone().lock_owned().await;
        if self.state.read().fetches == fetches && self.current().is_none() {
            self.state.write().fetching_since = Some(Instant::now());
            let kept = self.clone();
            let fetching = runtime.spawn(async move {
                kept.settle(fetch.await);
                drop(flight);
            });
            let _ = fetching.await;
        }
        self.state.read().outcome(clock::now())
    }

    fn settle(&self, fetched: Result<Fetched, Fault>) {
        let (state, now) = (&mut *self.state.write(), clock::now());
        (state.fetches, state.fetching_since) = (state.fetches + 1, None);
        match fetched {
            Ok(Fetched { value, renew_at, expires_at }) => {
                let (fetches, rejections) = (state.fetches, if state.is_rejected { state.rejections } else { 0 });
                let value = Some(value);
                *state =
                    State { value, fetched_at: now, renew_at, expires_at, fetches, rejections, ..State::default() };
            }
            Err(fault) => {
                state.failures += 1;
                state.renew_at = match fault.cause {
                    Cause::Revoked | Cause::Login if fault.stale_token.is_none() => i64::MAX,
                    Cause::Client => now + MINUTE,
                    _ => now + pause(state.failures).min(self.longest_pause),
                };
                (state.fault, state.fetched_at) = (Some(fault), state.fetched_at.min(now));
            }
        }
    }

    /// An agent can provoke a 401, so each further value that is rejected young is kept for longer.
    pub fn reject(&self, value: &Arc<Secret>) {
        let state = &mut *self.state.write();
        if state.is_rejected || !state.value.as_ref().is_some_and(|own| Arc::ptr_eq(own, value)) {
            return;
        }
        if value.live_tokens(clock::now()).count() >= MOST_LIVE_TOKENS {
            return;
        }
        let earlier = if clock::now() - state.fetched_at < MINUTE { state.rejections } else { 0 };
        let end = state.fetched_at + pause(earlier);
        (state.is_rejected, state.rejections, state.expires_at) = (true, earlier + 1, state.expires_at.min(end));
        if state.fault.is_none() {
            state.renew_at = state.renew_at.min(end);
        }
    }
}
