//! A worker: one thread with its own runtime, pool and audit queue, so that a request meets no other core.

use std::sync::{Arc, Weak};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::Result;
use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};
use slab::Slab;
use tokio::runtime::{Builder, Handle};
use tokio_util::sync::CancellationToken;

use super::exchange::Exchange;
use super::pipeline;
use super::turns::Turns;
use super::upload::Attempt;
use crate::app::App;
use crate::audit::Queue;
use crate::net::{Dialer, Pool};
use crate::quota::Quota;

const REVIEW_EVERY: Duration = Duration::from_millis(250);

/// What all workers have in common.
pub struct Shared {
    pub app: Arc<App>,
    pub dialer: Arc<Dialer>,
    pub admin: axum::Router,
    /// Connections that have shown no lease yet.
    pub strangers: Quota,
    descriptors: usize,
}

impl Shared {
    pub fn new(app: Arc<App>, dialer: Arc<Dialer>, admin: axum::Router) -> Self {
        let descriptors =
            getrlimit(Resource::Nofile).current.and_then(|limit| limit.try_into().ok()).unwrap_or(1 << 20);
        Self { app, dialer, admin, strangers: Quota::default(), descriptors }
    }

    /// Each connection may need a second descriptor for its origin, and some must be left for other leases.
    pub fn connections_per_lease(&self) -> usize {
        self.app.settings.limits.connections.min(self.descriptors / 5 * 2)
    }

    pub fn is_crowded_by_strangers(&self) -> bool {
        self.strangers.used() > self.descriptors / 8
    }
}

pub struct Worker {
    pub shared: Arc<Shared>,
    pub runtime: Handle,
    pub pool: Pool<Attempt>,
    pub audit: Arc<Queue>,
    pub under_way: Mutex<Slab<Weak<Exchange>>>,
    pub turns: Turns,
}

impl Worker {
    pub fn start(
        shared: Arc<Shared>,
        audit: Arc<Queue>,
        stop: CancellationToken,
    ) -> Result<(Arc<Self>, JoinHandle<()>)> {
        // Looking for new input less often lets more requests share each write to an origin.
        let runtime = Builder::new_current_thread().enable_all().event_interval(255).build()?;
        let pool = Pool::new(shared.dialer.clone());
        let (under_way, turns) = Default::default();
        let worker = Arc::new(Self { shared, runtime: runtime.handle().clone(), pool, audit, under_way, turns });
        let own = worker.clone();
        let thread = std::thread::Builder::new().name("worker".into()).spawn(move || {
            runtime.block_on(stop.run_until_cancelled(own.review()));
            runtime.shutdown_timeout(Duration::from_millis(100));
        })?;
        Ok((worker, thread))
    }

    /// Ends the streams that a revocation or a new policy no longer allows, and closes idle connections to origins.
    async fn review(&self) {
        loop {
            tokio::time::sleep(REVIEW_EVERY).await;
            let under_way: Vec<_> =
                self.under_way.lock().iter().filter_map(|(_, exchange)| exchange.upgrade()).collect();
            for exchange in under_way {
                if let Err(refusal) = pipeline::reconsider(&exchange) {
                    exchange.stop(refusal);
                }
            }
            self.pool.sweep(self.shared.descriptors / 8);
        }
    }
}
