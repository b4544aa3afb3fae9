//! HTTP/2 to an origin, on h2 itself: hyper's client would give every request a task and three channels.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::{Either, select};
use h2::client::{Builder, SendRequest};
use h2::{Ping, PingPong, Reason, RecvStream, SendStream};
use http::header::CONTENT_LENGTH;
use http::{HeaderMap, Method, Request, Response};
use http_body::{Body, Frame, SizeHint};
use tokio::time::{sleep, timeout};

use super::linger::{self, Wanted};
use super::{Batched, Failure, Io, RESPONSE_HEAD, Window};
use crate::quota::Claim;

const MOST_STREAMS: usize = 100;
const SEND_BUFFER: usize = 1 << 20;
const SENT_WITH_HEAD: usize = 16 << 10;
/// gRPC servers allow no more pings than this.
const PING_EVERY: Duration = Duration::from_secs(300);
const PONG_WITHIN: Duration = Duration::from_secs(20);

/// It closes when its last clone and its last stream are gone.
#[derive(Clone)]
pub struct Connection {
    sender: SendRequest<Bytes>,
    /// Some answer has moved since the last look.
    heard: Arc<AtomicBool>,
}

impl Connection {
    pub async fn start(io: Io, window: Window) -> Result<Self, h2::Error> {
        let io = Batched::new(io);
        let (sender, mut connection) = Builder::new()
            .initial_window_size(window.bytes())
            // Room for every stream's window, so that one agent's stalled reader cannot hold up another's.
            .initial_connection_window_size(window.bytes() * (MOST_STREAMS as u32 + 1))
            .initial_max_send_streams(MOST_STREAMS)
            .max_frame_size(256 << 10)
            .max_header_list_size(RESPONSE_HEAD)
            .max_send_buffer_size(SEND_BUFFER)
            .enable_push(false)
            .handshake(io.clone())
            .await?;
        let heard = Arc::<AtomicBool>::default();
        let dead = until_dead(connection.ping_pong(), heard.clone());
        tokio::spawn(async move { drop(select(pin!(io.drive(connection)), pin!(dead)).await) });
        Ok(Self { sender, heard })
    }

    /// Whether it still takes new requests.
    pub fn is_open(&mut self) -> bool {
        matches!(self.sender.poll_ready(&mut Context::from_waker(Waker::noop())), Poll::Ready(Ok(())))
    }

    pub fn most_streams(&self) -> usize {
        self.sender.current_max_send_streams().min(MOST_STREAMS)
    }

    /// The request must have no hop-by-hop field. `seat` counts its stream among the connection's.
    pub async fn send<B>(&mut self, request: Request<B>, seat: &Claim) -> Result<Response<Download>, Failure>
    where
        B: Body<Data = Bytes, Error: Send> + Send + Unpin + 'static,
    {
        let (head, body) = request.into_parts();
        let (is_head, bodiless) = (head.method == Method::HEAD, body.is_end_stream());
        let sent = self.sender.send_request(Request::from_parts(head, ()), bodiless);
        let (answer, stream) = sent.map_err(|_| Failure { unprocessed: true, spares_connection: false })?;
        let (answer, _upload) = if bodiless {
            drop(stream);
            (answer.await?, None)
        } else {
            match select(Box::pin(upload(body, stream)), answer).await {
                Either::Left(((), answer)) => (answer.await?, None),
                Either::Right((answer, upload)) => {
                    let seat = seat.another();
                    (answer?, Some(linger::spawn(upload.map(|()| drop(seat)))))
                }
            }
        };
        self.heard.store(true, Relaxed);
        let left = if is_head { Some(0) } else { declared_length(answer.headers()) };
        Ok(answer.map(|stream| Download { stream, left, heard: self.heard.clone(), _upload }))
    }
}

impl From<h2::Error> for Failure {
    fn from(error: h2::Error) -> Self {
        // RFC 9113, section 8.7: streams that a GOAWAY passes over, and refused ones, were not processed.
        let passed_over = error.is_go_away() || error.reason() == Some(Reason::REFUSED_STREAM);
        Self { unprocessed: error.is_remote() && passed_over, spares_connection: error.is_reset() }
    }
}

/// A connection that died unnoticed would hang every request that shares it.
async fn until_dead(pings: Option<PingPong>, heard: Arc<AtomicBool>) {
    let Some(mut pings) = pings else { return };
    loop {
        sleep(PING_EVERY).await;
        if !heard.swap(false, Relaxed) && timeout(PONG_WITHIN, pings.ping(Ping::opaque())).await.is_err() {
            return;
        }
    }
}

async fn upload(body: impl Body<Data = Bytes> + Unpin, mut stream: SendStream<Bytes>) {
    if send_whole(body, &mut stream).await.is_none() {
        stream.send_reset(Reason::CANCEL);
    }
}

async fn send_whole(mut body: impl Body<Data = Bytes> + Unpin, stream: &mut SendStream<Bytes>) -> Option<()> {
    let mut unchecked = SENT_WITH_HEAD;
    loop {
        let next = poll_fn(|cx| match stream.poll_reset(cx) {
            Poll::Ready(_) => Poll::Ready(None),
            Poll::Pending => Pin::new(&mut body).poll_frame(cx).map(|frame| frame.transpose().ok()),
        });
        let bytes = match next.await?.map(Frame::into_data) {
            Some(Ok(bytes)) => bytes,
            Some(Err(frame)) => return stream.send_trailers(frame.into_trailers().ok()?).ok(),
            None => return stream.send_data(Bytes::new(), true).ok(),
        };
        // h2 buffers without bound, so a chunk waits for room. A small first one need not, and shares a write with the head.
        if bytes.len() > std::mem::take(&mut unchecked) {
            stream.reserve_capacity(1);
            while stream.capacity() == 0 {
                poll_fn(|cx| stream.poll_capacity(cx)).await?.ok()?;
            }
        }
        let is_last = body.is_end_stream();
        stream.send_data(bytes, is_last).ok()?;
        if is_last {
            return Some(());
        }
    }
}

fn declared_length(headers: &HeaderMap) -> Option<u64> {
    let mut lengths = headers.get_all(CONTENT_LENGTH).iter();
    lengths.next().filter(|first| lengths.all(|other| other == *first))?.to_str().ok()?.parse().ok()
}

/// The body of an answer.
pub struct Download {
    stream: RecvStream,
    left: Option<u64>,
    heard: Arc<AtomicBool>,
    /// If the answer began before the request had ended.
    _upload: Option<Wanted>,
}

impl Body for Download {
    type Data = Bytes;
    type Error = h2::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Option<Result<Frame<Bytes>, h2::Error>>> {
        let Some(bytes) = ready!(self.stream.poll_data(cx)?) else {
            return self
                .stream
                .poll_trailers(cx)
                .map_ok(|trailers| trailers.map(Frame::trailers))
                .map(Result::transpose);
        };
        // It fails only for a stream that is over.
        let _ = self.stream.flow_control().release_capacity(bytes.len());
        self.left = self.left.map(|left| left.saturating_sub(bytes.len() as u64));
        self.heard.store(true, Relaxed);
        Poll::Ready(Some(Ok(Frame::data(bytes))))
    }

    fn is_end_stream(&self) -> bool {
        self.stream.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.left.map_or_else(SizeHint::default, SizeHint::with_exact)
    }
}

#[cfg(test)]
mod tests {
    use http_body_util::Empty;
    use tokio::io::duplex;
    use tokio::time::Instant;

    use super::*;
    use crate::quota::Quota;

    async fn get(io: Io) -> Result<Response<Download>, Failure> {
        let request = Request::get("https://api.test/").body(Empty::new()).unwrap();
        Connection::start(io, Window::Narrow).await.unwrap().send(request, &Quota::default().empty_claim()).await
    }

    #[tokio::test(start_paused = true)]
    async fn a_request_to_an_origin_that_has_gone_silent_fails_as_one_that_may_have_been_acted_on() {
        let ((near, _far), began) = (duplex(1 << 16), Instant::now());
        assert!(!get(Box::new(near)).await.err().unwrap().unprocessed);
        assert_eq!(began.elapsed(), PING_EVERY + PONG_WITHIN);
    }

    #[tokio::test(start_paused = true)]
    async fn an_origin_that_answers_pings_may_think_for_an_hour() {
        let (near, far) = duplex(1 << 16);
        tokio::spawn(async move {
            let mut connection = h2::server::handshake(far).await.unwrap();
            let (_request, mut answer) = connection.accept().await.unwrap().unwrap();
            assert!(timeout(Duration::from_secs(3600), connection.accept()).await.is_err());
            answer.send_response(Response::new(()), true).unwrap();
            connection.accept().await;
        });
        assert!(get(Box::new(near)).await.is_ok());
    }
}
