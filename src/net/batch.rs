//! h2 flushes after every DATA frame, which costs a system call for each. This sends all that one poll wrote at once.

use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::BytesMut;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_util::io::poll_write_buf;

use super::{Io, spare};

const WORTH_ITS_OWN_CALL: usize = 64 << 10;

/// One clone goes to the connection, and another must [`drive`](Self::drive) it.
#[derive(Clone)]
pub struct Batched(Arc<Mutex<Inner>>);

struct Inner {
    io: Io,
    unsent: Option<BytesMut>,
}

impl Batched {
    pub fn new(io: Io) -> Self {
        Self(Arc::new(Mutex::new(Inner { io, unsent: None })))
    }

    /// `None` if what the connection wrote could not be sent.
    pub async fn drive<T>(self, connection: impl Future<Output = T>) -> Option<T> {
        let mut connection = pin!(connection);
        poll_fn(|cx| match connection.as_mut().poll(cx) {
            Poll::Ready(outcome) => Poll::Ready(Some(outcome)),
            Poll::Pending => match self.0.lock().poll_send(cx) {
                Poll::Ready(Err(_)) => Poll::Ready(None),
                _ => Poll::Pending,
            },
        })
        .await
    }
}

impl Inner {
    fn poll_send(&mut self, cx: &mut Context) -> Poll<io::Result<()>> {
        while let Some(unsent) = self.unsent.as_mut().filter(|unsent| !unsent.is_empty()) {
            if ready!(poll_write_buf(Pin::new(&mut self.io), cx, unsent))? == 0 {
                return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
            }
        }
        self.unsent.take().into_iter().for_each(spare::give_back);
        Pin::new(&mut self.io).poll_flush(cx)
    }
}

impl AsyncRead for Batched {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context, out: &mut ReadBuf) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0.lock().io).poll_read(cx, out)
    }
}

impl AsyncWrite for Batched {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(self: Pin<&mut Self>, cx: &mut Context, parts: &[IoSlice]) -> Poll<io::Result<usize>> {
        let mut inner = self.0.lock();
        let is_large = parts.iter().any(|part| part.len() >= WORTH_ITS_OWN_CALL);
        if is_large || inner.unsent.as_ref().is_some_and(|unsent| unsent.len() == unsent.capacity()) {
            ready!(inner.poll_send(cx))?;
        }
        if is_large {
            return Pin::new(&mut inner.io).poll_write_vectored(cx, parts);
        }
        let unsent = inner.unsent.get_or_insert_with(spare::borrow);
        let before = unsent.len();
        for part in parts {
            unsent.extend_from_slice(part.get(..unsent.capacity() - unsent.len()).unwrap_or(part));
        }
        Poll::Ready(Ok(unsent.len() - before))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    /// `drive` does it.
    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        let mut inner = self.0.lock();
        ready!(inner.poll_send(cx))?;
        Pin::new(&mut inner.io).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};

    use super::*;

    #[tokio::test]
    async fn bytes_arrive_whole_and_in_order_whatever_the_sizes_and_without_a_shutdown() {
        let mut random = fastrand::Rng::with_seed(7);
        for room in [100, 5000, 100_000, 4 << 20] {
            let pieces = Vec::from_iter((0..40).map(|piece| vec![piece; random.usize(..1 << (piece % 20))]));
            let ((near, mut far), sent) = (duplex(room), pieces.concat());
            let mut batched = Batched::new(Box::new(near));
            let _writer = tokio::spawn(batched.clone().drive(async move {
                for (number, piece) in pieces.iter().enumerate() {
                    batched.write_all(piece).await.unwrap();
                    if number % 7 == 0 {
                        tokio::task::yield_now().await;
                    }
                }
                std::future::pending::<()>().await
            }));
            let mut received = vec![0; sent.len()];
            far.read_exact(&mut received).await.unwrap();
            assert!(received == sent);
        }
    }

    #[tokio::test]
    async fn a_peer_that_does_not_read_holds_up_the_writer_after_one_buffer() {
        let (near, _far) = duplex(100);
        let mut batched = Batched::new(Box::new(near));
        let taken: usize = std::iter::from_fn(|| batched.write(&[0; 1000]).now_or_never()?.ok()).take(1000).sum();
        assert_eq!(taken, spare::SIZE);
    }
}
