//! Counting what is in use against a limit.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

#[derive(Clone, Debug, Default)]
pub struct Quota(Arc<AtomicUsize>);

/// A part of a quota, given back on drop.
#[derive(Debug)]
pub struct Claim {
    quota: Quota,
    amount: usize,
}

impl Quota {
    pub fn used(&self) -> usize {
        self.0.load(Relaxed)
    }

    pub fn take_one(&self, limit: usize) -> Option<Claim> {
        let mut claim = self.empty_claim();
        claim.grow(1, limit).then_some(claim)
    }

    pub fn empty_claim(&self) -> Claim {
        Claim { quota: self.clone(), amount: 0 }
    }
}

impl Claim {
    /// As much again, whatever the limit.
    pub fn another(&self) -> Self {
        self.quota.0.fetch_add(self.amount, Relaxed);
        Self { quota: self.quota.clone(), amount: self.amount }
    }

    pub fn is_of(&self, quota: &Quota) -> bool {
        Arc::ptr_eq(&self.quota.0, &quota.0)
    }

    /// Takes `amount` more, unless the whole quota would then be past `limit`.
    #[must_use]
    pub fn grow(&mut self, amount: usize, limit: usize) -> bool {
        let within = |used: usize| used.checked_add(amount).filter(|total| *total <= limit);
        let granted = self.quota.0.fetch_update(Relaxed, Relaxed, within).is_ok();
        if granted {
            self.amount += amount;
        }
        granted
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.quota.0.fetch_sub(self.amount, Relaxed);
    }
}

/// A quota of which no agent can take all: each may have most of what the others leave.
#[derive(Debug)]
pub struct FairQuota {
    limit: usize,
    total: Quota,
    by_agent: dashmap::DashMap<String, Quota>,
}

#[derive(Debug)]
pub struct FairClaim {
    limit: usize,
    total: Claim,
    own: Claim,
}

impl FairQuota {
    pub fn new(limit: usize) -> Self {
        Self { limit, total: Quota::default(), by_agent: Default::default() }
    }

    pub fn empty_claim(&self, agent: &str) -> FairClaim {
        let own = self.by_agent.entry(agent.into()).or_default().empty_claim();
        FairClaim { limit: self.limit, total: self.total.empty_claim(), own }
    }
}

impl FairClaim {
    #[must_use]
    pub fn grow(&mut self, amount: usize) -> bool {
        let others = self.total.quota.used().saturating_sub(self.own.quota.used());
        let left = self.limit.saturating_sub(others);
        self.own.grow(amount, left - left / 8) && self.total.grow(amount, self.limit)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_greedy_agent_leaves_room_for_another() {
        let quota = FairQuota::new(800);
        let mut greedy = quota.empty_claim("a");
        assert!(greedy.grow(700));
        assert!(!quota.empty_claim("a").grow(1));
        assert!(quota.empty_claim("b").grow(80));
        drop(greedy);
        assert!(quota.empty_claim("b").grow(700));
    }
}
