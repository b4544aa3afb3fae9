//! Keeping the rare steps of a request out of the way of the usual ones.

use futures_util::future::BoxFuture;

/// A future that is made in place swells its caller's state. Even one that is boxed there swells the caller's stack
/// frame, of which each poll touches every page.
#[inline(never)]
pub fn aside<'a, F: Future + Send + 'a>(step: impl FnOnce() -> F) -> BoxFuture<'a, F::Output> {
    Box::pin(step())
}
