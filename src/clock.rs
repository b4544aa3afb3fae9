//! Wall-clock time as the store, the audit log and the admin API keep it, and giving up after a time.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

/// Milliseconds since the epoch.
pub fn now() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |elapsed| elapsed.as_millis() as i64)
}

/// Running out of time is one more error.
pub async fn within<T, E: Into<anyhow::Error>>(
    patience: Duration,
    work: impl Future<Output = Result<T, E>>,
) -> anyhow::Result<T> {
    tokio::time::timeout(patience, work).await?.map_err(Into::into)
}
