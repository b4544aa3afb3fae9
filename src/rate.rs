//! Counting uses of the rules that have a `limit`. The counts are in memory, so a restart clears them.

use std::collections::VecDeque;
use std::sync::LazyLock;

use dashmap::DashMap;

use crate::lease::Lease;
use crate::policy::{Limit, Per, Permit};
use crate::refusal::{Code, Refusal};

/// Uses within this part of a window are counted together, as of the last of them, which bounds the memory.
const SLICES: i64 = 1000;

static CHANGES: LazyLock<Limit> = LazyLock::new(|| Limit::per_minute(120));

/// By the agent or lease, the subject, and the rule's content.
#[derive(Default)]
pub struct Rates(DashMap<(String, String, String), Uses>);

#[derive(Default)]
struct Uses {
    /// When each slice stops counting, and its uses. The oldest comes first.
    slices: VecDeque<(i64, usize)>,
    total: usize,
}

impl Rates {
    /// Counts the request against each of its rules, or against none.
    pub fn take(&self, lease: &Lease, permit: &Permit, now: i64) -> Result<(), Refusal> {
        let mut taken = Vec::new();
        for (placed, uses) in permit.limited() {
            let Some(limit) = &placed.rule.limit else { continue };
            let who = if placed.rule.per == Some(Per::Lease) { &lease.root().id } else { &lease.terms.agent };
            let key = (
                who.clone(),
                permit.subject().map(|subject| subject.id.to_string()).unwrap_or_default(),
                placed.content().into(),
            );
            let outcome = self.0.entry(key.clone()).or_default().take(limit, *uses, now);
            if let Err(wait) = outcome {
                taken.into_iter().for_each(|(key, uses)| self.0.alter(&key, |_, own: Uses| own.give_back(uses)));
                let seconds = in_seconds(wait);
                let advice = if *uses > limit.count {
                    "Send fewer calls in one request.".into()
                } else {
                    format!("Retry in {seconds} seconds.")
                };
                let message = format!(
                    "The rule {} allows {limit}, and that is used up. Nothing was sent. {advice}",
                    placed.label()
                );
                return Err(Refusal::new(Code::RateLimited, message).retry_after(seconds));
            }
            taken.push((key, *uses));
        }
        Ok(())
    }

    /// Counts one of an agent's own changes, each of which every node must take over.
    pub fn take_change(&self, agent: &str, now: i64) -> Result<(), Refusal> {
        let outcome = self.0.entry((agent.into(), String::new(), String::new())).or_default().take(&CHANGES, 1, now);
        outcome.map_err(|wait| {
            let message = format!("An agent may change its hosts {} times a minute. Retry later.", CHANGES.count);
            Refusal::new(Code::RateLimited, message).retry_after(in_seconds(wait))
        })
    }

    pub fn forget_old(&self, now: i64) {
        self.0.retain(|_, uses| uses.slices.back().is_some_and(|(until, _)| *until > now));
    }
}

fn in_seconds(wait: i64) -> u32 {
    u32::try_from(wait / 1000 + 1).unwrap_or(u32::MAX)
}

impl Uses {
    /// Or says how many milliseconds to wait.
    fn take(&mut self, limit: &Limit, uses: usize, now: i64) -> Result<(), i64> {
        while let Some((_, old)) = self.slices.pop_front_if(|(until, _)| *until <= now) {
            self.total -= old;
        }
        let (window, mut left) = (limit.window.millis(), self.total);
        if left + uses > limit.count {
            let freeing = self.slices.iter().find(|(_, old)| {
                left -= old;
                left + uses <= limit.count
            });
            return Err(freeing.map_or(window, |(until, _)| until - now));
        }
        let (until, slice) = (now + window, (window / SLICES).max(1));
        let earlier =
            self.slices.pop_back_if(|(last, _)| *last / slice == until / slice).map_or(0, |(_, earlier)| earlier);
        self.slices.push_back((until, earlier + uses));
        self.total += uses;
        Ok(())
    }

    fn give_back(mut self, uses: usize) -> Self {
        if let Some((_, latest)) = self.slices.back_mut() {
            self.total -= uses.min(*latest);
            *latest = latest.saturating_sub(uses);
        }
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_use_is_refused_just_when_its_window_is_full() {
        let (limit, mut uses, mut random) = ("5/10s".parse().unwrap(), Uses::default(), fastrand::Rng::with_seed(7));
        let (mut now, mut allowed) = (0, Vec::new());
        for _ in 0..5000 {
            now += random.i64(0..900);
            let within = |millis| allowed.iter().filter(|then| now - **then < millis).count();
            if uses.take(&limit, 1, now).is_ok() {
                assert!(within(10_000) < 5);
                allowed.push(now);
            } else {
                assert!(within(10_010) >= 5);
            }
        }
    }
}
