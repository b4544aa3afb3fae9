//! A request's body on its way to the origin.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::{StatusCode, Version};
use http_body::{Body, Frame, SizeHint};
use http_body_util::BodyExt;
use http_body_util::combinators::UnsyncBoxBody;
use hyper::body::Incoming;
use parking_lot::Mutex;

use super::exchange::Exchange;
use super::identify::Caller;
use super::unread::HeardOut;
use crate::approval::Spool;
use crate::net::BoxError;
use crate::refusal::{Code, Refusal};

/// How much of a body is kept for a second attempt, until the origin answers.
const REPLAYABLE: usize = 512 << 10;

#[derive(Default)]
pub enum Content {
    #[default]
    Empty,
    Streaming(UnsyncBoxBody<Bytes, BoxError>),
    Kept(Arc<Spool>),
}

impl Content {
    pub fn new(exchange: &Exchange, body: Incoming) -> Self {
        match (body.is_end_stream(), exchange.head.version) {
            (true, _) => Self::Empty,
            (_, Version::HTTP_2) => {
                Self::Streaming(HeardOut::new(body, exchange.link.clone()).map_err(BoxError::from).boxed_unsync())
            }
            _ => Self::Streaming(body.map_err(BoxError::from).boxed_unsync()),
        }
    }

    pub fn is_empty(&self) -> bool {
        matches!(self, Self::Empty)
    }

    pub fn length(&self) -> Option<u64> {
        match self {
            Self::Empty => Some(0),
            Self::Streaming(body) => body.size_hint().exact(),
            Self::Kept(spool) => Some(spool.length as u64),
        }
    }

    pub fn into_body(self) -> Option<UnsyncBoxBody<Bytes, BoxError>> {
        match self {
            Self::Empty => None,
            Self::Streaming(body) => Some(body),
            Self::Kept(spool) => Some(spool.read()),
        }
    }

    /// Reads the body whole, showing each piece to `look`. Past `limit` it is refused with `too_large`.
    pub async fn keep(
        self,
        exchange: &Exchange,
        caller: &Caller,
        (limit, too_large): (usize, Refusal),
        mut look: impl FnMut(&[u8]),
    ) -> Result<Self, Refusal> {
        if self.length().is_some_and(|length| length > limit as u64) {
            return Err(too_large);
        }
        let kept = if let Self::Kept(spool) = &self { Some(spool.clone()) } else { None };
        let Some(mut body) = self.into_body() else { return Ok(Self::Empty) };
        let mut spooling = exchange.app().spooler.start(&caller.lease().terms.agent);
        let (mut length, mut trailers) = (0, None);
        while let Some(frame) = body.frame().await {
            match frame.map_err(broken)?.into_data() {
                Ok(bytes) if length + bytes.len() > limit => return Err(too_large),
                Ok(bytes) => {
                    length += bytes.len();
                    look(&bytes);
                    if kept.is_none() {
                        spooling.write(&bytes).await?;
                    }
                }
                Err(frame) => trailers = frame.into_trailers().ok(),
            }
        }
        Ok(Self::Kept(match kept {
            Some(spool) => spool,
            None => spooling.finish(trailers).await?,
        }))
    }
}

/// Whether clients give up an upload on seeing this answer.
pub fn ends_upload(status: StatusCode) -> bool {
    status.as_u16() >= 300
}

pub fn broken(error: BoxError) -> Refusal {
    match error.downcast::<Refusal>() {
        Ok(refusal) => *refusal,
        Err(_) => Refusal::new(Code::BadRequest, "The request's body broke off or is malformed."),
    }
}

/// A body that can start over, as long as little of it has gone out.
pub struct Upload(Option<Arc<Mutex<Source>>>);

struct Source {
    body: UnsyncBoxBody<Bytes, BoxError>,
    exchange: Arc<Exchange>,
    ended: bool,
    /// All that has gone out, while that is little.
    sent: Option<VecDeque<Bytes>>,
    length: usize,
    attempts: u32,
}

/// The body, for one attempt at sending it.
pub struct Attempt {
    source: Option<Arc<Mutex<Source>>>,
    replay: VecDeque<Bytes>,
    number: u32,
}

impl Upload {
    pub fn new(exchange: &Arc<Exchange>, content: Content) -> Self {
        let source = |body| Source {
            body,
            exchange: exchange.clone(),
            ended: false,
            sent: Some(VecDeque::new()),
            length: 0,
            attempts: 0,
        };
        Self(content.into_body().map(|body| Arc::new(Mutex::new(source(body)))))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    /// `None` if too much has gone out to start over. An earlier attempt can read no further.
    pub fn attempt(&self) -> Option<Attempt> {
        let Some(shared) = &self.0 else { return Some(Attempt { source: None, replay: VecDeque::new(), number: 0 }) };
        let mut source = shared.lock();
        source.attempts += 1;
        Some(Attempt { source: Some(shared.clone()), replay: source.sent.clone()?, number: source.attempts })
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        if let Some(source) = &self.0 {
            source.lock().sent = None;
        }
    }
}

impl Source {
    fn poll_frame(&mut self, cx: &mut Context) -> Poll<Option<Result<Frame<Bytes>, Refusal>>> {
        self.exchange.check_not_stopped()?;
        let Some(frame) = (if self.ended { None } else { ready!(Pin::new(&mut self.body).poll_frame(cx)) }) else {
            self.ended = true;
            return Poll::Ready(None);
        };
        let frame = frame.map_err(broken).inspect_err(|refusal| {
            if !self.exchange.notes.lock().status.is_some_and(ends_upload) {
                self.exchange.stop(refusal.clone());
            }
        })?;
        self.length += frame.data_ref().map_or(0, Bytes::len);
        match (&mut self.sent, frame.data_ref()) {
            (Some(sent), Some(bytes)) if self.length <= REPLAYABLE && sent.len() < 256 => sent.push_back(bytes.clone()),
            _ => self.sent = None,
        }
        Poll::Ready(Some(Ok(frame)))
    }
}

impl Drop for Source {
    fn drop(&mut self) {
        self.exchange.notes.lock().bytes_up = self.length as u64;
    }
}

impl Body for Attempt {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        if let Some(bytes) = self.replay.pop_front() {
            return Poll::Ready(Some(Ok(Frame::data(bytes))));
        }
        match self.source.as_ref().map(|source| source.lock()) {
            None => Poll::Ready(None),
            Some(source) if source.attempts != self.number => {
                Poll::Ready(Some(Err("a later attempt has the body".into())))
            }
            Some(mut source) => source.poll_frame(cx).map_err(BoxError::from),
        }
    }

    fn is_end_stream(&self) -> bool {
        let is_over = |source: &Source| source.attempts == self.number && (source.ended || source.body.is_end_stream());
        self.replay.is_empty() && self.source.as_ref().is_none_or(|source| is_over(&source.lock()))
    }

    /// The client's own `Content-Length`, or its absence, frames the body.
    fn size_hint(&self) -> SizeHint {
        SizeHint::default()
    }
}
