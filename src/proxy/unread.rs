//! The rest of an HTTP/2 body that nobody wants, as after a refusal. Dropping it resets the stream, upon which curl
//! throws away the answer that it has had.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tokio::time::timeout;

use super::connection::LINGER;
use super::link::Link;

/// A body that is read on for a moment once it is dropped.
pub struct HeardOut {
    /// Until it is dropped.
    body: Option<Incoming>,
    link: Arc<Link>,
}

impl HeardOut {
    pub fn new(body: Incoming, link: Arc<Link>) -> Self {
        Self { body: Some(body), link }
    }
}

impl Body for HeardOut {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        self.body.as_mut().map_or(Poll::Ready(None), |body| Pin::new(body).poll_frame(cx))
    }

    fn is_end_stream(&self) -> bool {
        self.body.as_ref().is_none_or(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.body.as_ref().map(Body::size_hint).unwrap_or_default()
    }
}

impl Drop for HeardOut {
    fn drop(&mut self) {
        let Some(mut body) = self.body.take().filter(|body| !body.is_end_stream()) else { return };
        // It counts as a request, which bounds how many there are. One that was refused for the limit needs room too.
        let limit = self.link.app().settings.limits.connections.saturating_mul(2);
        let Some(claim) = self.link.tunnel.get().and_then(|tunnel| tunnel.lease.requests.take_one(limit)) else {
            return;
        };
        self.link.worker.runtime.spawn(async move {
            let _claim = claim;
            timeout(LINGER, async { while let Some(Ok(_)) = body.frame().await {} }).await
        });
    }
}
