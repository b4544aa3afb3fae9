//! A server's chores.

use std::time::Duration;

use anyhow::Result;
use tokio::time::sleep;

use super::App;
use crate::clock;

/// For a connection to a shared store that has gone silent.
const LONGEST_CHORE: Duration = Duration::from_secs(60);

impl App {
    /// Never ends.
    pub async fn keep_tidy(&self) {
        for second in (0..600).cycle() {
            // Its loss has been logged once.
            if self.store.is_reachable() {
                self.save_what_waits().await;
                if second == 0 {
                    self.forget_what_is_old().await;
                }
            }
            sleep(Duration::from_secs(1)).await;
        }
    }

    async fn save_what_waits(&self) {
        self.chore(self.suspensions.settle()).await;
        self.chore(self.vault.grants.settle(false)).await;
        self.chore(self.approvals.expire()).await;
        self.chore(self.save_figures()).await;
        self.chore(async {
            let mut recorded = self.recorded_policy.lock().await;
            let current = self.policy.current().clone();
            self.record_policy(&mut recorded, current, None).await
        })
        .await;
    }

    async fn forget_what_is_old(&self) {
        let (now, policy) = (clock::now(), self.policy.current().clone());
        self.rates.forget_old(now);
        self.logins.retain(|_, login| now < login.expires_at);
        self.chore(self.audit_log().forget_before(now - self.settings.audit.keep.millis())).await;
        self.chore(self.passes.forget_expired()).await;
        self.chore(self.tally.forget_old()).await;
        self.chore(self.leases.forget_expired()).await;
        self.chore(self.vault.forget_removed(&policy)).await;
        self.chore(self.approvals.ledger.forget_old()).await;
        if let Some(feed) = &self.store.feed {
            self.chore(feed.forget_old(&self.store.db)).await;
        }
    }

    /// One that fails does not keep the others from being done.
    async fn chore(&self, work: impl Future<Output = Result<()>>) {
        if let Err(error) = clock::within(self.store.patience(LONGEST_CHORE), work).await {
            tracing::warn!("cannot tidy the store: {error:#}");
        }
    }
}
