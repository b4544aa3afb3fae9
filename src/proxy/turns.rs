//! Sharing a worker's thread among pieces of work that keep it long.

use std::sync::Arc;

use foldhash::HashMap;
use tokio::sync::{Mutex, OwnedMutexGuard};

/// By agent.
#[derive(Default)]
pub struct Turns(parking_lot::Mutex<HashMap<String, Arc<Mutex<()>>>>);

impl Turns {
    /// An agent does one piece at a time, and all else that is ready goes first.
    pub async fn take(&self, agent: &str) -> OwnedMutexGuard<()> {
        let turn = self.0.lock().entry(agent.into()).or_default().clone();
        let turn = turn.lock_owned().await;
        tokio::task::yield_now().await;
        turn
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_agent_waits_for_one_piece_of_a_flood_and_not_for_all() {
        let (turns, mut pieces) = (Arc::new(Turns::default()), tokio::task::JoinSet::new());
        for agent in ["flood"; 20].into_iter().chain(["quiet"]) {
            let turns = turns.clone();
            pieces.spawn(async move {
                drop(turns.take(agent).await);
                agent
            });
        }
        assert!(pieces.join_all().await.iter().take(2).any(|agent| *agent == "quiet"));
    }
}
