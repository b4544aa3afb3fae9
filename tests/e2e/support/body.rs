//! Bodies that are whole, or that a test feeds piece by piece.

use std::io;

use bytes::Bytes;
use http::HeaderMap;
use http_body::Frame;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use tokio::sync::mpsc;

use super::within;

pub type Body = UnsyncBoxBody<Bytes, io::Error>;

pub fn full(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(|never| match never {}).boxed_unsync()
}

/// A body of unknown length, which ends when its feed is dropped.
pub fn pipe() -> (Feed, Body) {
    let (sender, mut receiver) = mpsc::channel(4);
    let frames = futures_util::stream::poll_fn(move |cx| receiver.poll_recv(cx));
    (Feed(sender), StreamBody::new(frames).boxed_unsync())
}

pub struct Feed(mpsc::Sender<io::Result<Frame<Bytes>>>);

impl Feed {
    pub async fn data(&self, bytes: impl Into<Bytes>) {
        self.push(Ok(Frame::data(bytes.into()))).await;
    }

    pub async fn trailer(self, name: &'static str, value: &str) {
        let mut trailers = HeaderMap::new();
        trailers.insert(name, value.parse().unwrap());
        self.push(Ok(Frame::trailers(trailers))).await;
    }

    pub async fn abort(self) {
        self.push(Err(io::Error::other("aborted by the test"))).await;
    }

    async fn push(&self, frame: io::Result<Frame<Bytes>>) {
        assert!(within("room in a body", self.0.send(frame)).await.is_ok(), "the body's reader has gone");
    }
}
