//! Finishing an upload whose answer has come and gone.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{Either, select};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep};

const LONGEST_STALL: Duration = Duration::from_secs(2);

/// Held by whoever waits for a task.
pub struct Wanted {
    _held: oneshot::Sender<()>,
}

/// Runs `work` for as long as it is wanted, and then until it stalls: an origin that has answered may read no further.
pub fn spawn(work: impl Future<Output: Send> + Send + 'static) -> Wanted {
    let (_held, unwanted) = oneshot::channel();
    tokio::spawn(async move {
        if let Either::Right((_, work)) = select(pin!(work), unwanted).await {
            until_stalled(work).await;
        }
    });
    Wanted { _held }
}

async fn until_stalled(mut work: impl Future + Unpin) {
    let mut stall = pin!(sleep(LONGEST_STALL));
    poll_fn(|cx| {
        if work.poll_unpin(cx).is_ready() || stall.poll_unpin(cx).is_ready() {
            return Poll::Ready(());
        }
        stall.as_mut().reset(Instant::now() + LONGEST_STALL);
        stall.poll_unpin(cx)
    })
    .await;
}
