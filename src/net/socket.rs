//! TCP sockets that make few system calls and hold no buffer while idle.

use std::io::{self, IoSlice};
use std::net::{SocketAddr, TcpListener};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, BufMut, BytesMut};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

use super::spare;

const BACKLOG: i32 = 4096;
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

/// A socket under any number of layers of TLS.
pub type Io = Box<dyn Stream>;

/// rustls asks for 4 KiB at a time. This reads all that the kernel has, into a buffer that it borrows meanwhile.
pub struct Socket {
    tcp: TcpStream,
    ahead: Option<BytesMut>,
    reads_past_reset: bool,
}

impl Socket {
    pub fn new(tcp: TcpStream) -> Self {
        Self { tcp, ahead: None, reads_past_reset: false }
    }

    /// An origin may answer an upload early and close. Failing the next write would lose that answer, so the write
    /// stalls instead, and the reading side reports the answer or the reset.
    pub fn to_origin(tcp: TcpStream) -> Self {
        Self { reads_past_reset: true, ..Self::new(tcp) }
    }

    fn written(&self, result: io::Result<usize>) -> Poll<io::Result<usize>> {
        let reset =
            |error: &io::Error| matches!(error.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset);
        if self.reads_past_reset && result.as_ref().is_err_and(reset) { Poll::Pending } else { Poll::Ready(result) }
    }
}

impl AsyncRead for Socket {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context, out: &mut ReadBuf) -> Poll<io::Result<()>> {
        let mut ahead = match self.ahead.take() {
            Some(ahead) => ahead,
            None if out.remaining() >= spare::SIZE / 4 => return Pin::new(&mut self.tcp).poll_read(cx, out),
            None => {
                ready!(self.tcp.poll_read_ready(cx))?;
                let mut buffer = spare::borrow();
                let read = tokio_util::io::poll_read_buf(Pin::new(&mut self.tcp), cx, &mut buffer);
                if !matches!(read, Poll::Ready(Ok(_))) {
                    spare::give_back(buffer);
                    return read.map_ok(drop);
                }
                buffer
            }
        };
        out.put((&mut ahead).take(out.remaining()));
        if ahead.is_empty() {
            spare::give_back(ahead);
        } else {
            self.ahead = Some(ahead);
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let result = ready!(Pin::new(&mut self.tcp).poll_write(cx, bytes));
        self.written(result)
    }

    fn poll_write_vectored(mut self: Pin<&mut Self>, cx: &mut Context, parts: &[IoSlice]) -> Poll<io::Result<usize>> {
        // `send` skips the file layer that `writev` goes through.
        if let [only] = parts {
            return self.poll_write(cx, only);
        }
        let result = ready!(Pin::new(&mut self.tcp).poll_write_vectored(cx, parts));
        self.written(result)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.tcp).poll_shutdown(cx)
    }
}

pub struct Acceptor(tokio::net::TcpListener);

impl Acceptor {
    pub fn bind(address: SocketAddr) -> anyhow::Result<TcpListener> {
        TcpListener::bind(address)
            .and_then(Self::tuned)
            .map_err(|error| anyhow::anyhow!("cannot listen on {address}: {error}; `listen` in keyward.toml moves it"))
    }

    pub fn tuned(listener: TcpListener) -> io::Result<TcpListener> {
        rustix::net::listen(&listener, BACKLOG)?;
        // Accepted sockets inherit it.
        rustix::net::sockopt::set_tcp_nodelay(&listener, true)?;
        listener.set_nonblocking(true)?;
        Ok(listener)
    }

    pub fn new(listener: TcpListener) -> io::Result<Self> {
        tokio::net::TcpListener::from_std(listener).map(Self)
    }

    /// Waits out what can pass, such as having no descriptors left. An error means that the listener is dead.
    pub async fn accept(&self) -> io::Result<(TcpStream, SocketAddr)> {
        use rustix::io::Errno;
        loop {
            let error = match self.0.accept().await {
                Ok(connection) => return Ok(connection),
                Err(error) => error,
            };
            match Errno::from_io_error(&error) {
                None | Some(Errno::BADF | Errno::INVAL | Errno::NOTSOCK) => return Err(error),
                Some(Errno::CONNABORTED) => {}
                Some(_) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    tokio::time::sleep(ACCEPT_PAUSE).await;
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_dead_listener_is_reported_and_not_retried() {
        let listener = Acceptor::bind(([127, 0, 0, 1], 0).into()).unwrap();
        rustix::net::shutdown(&listener, rustix::net::Shutdown::Both).unwrap();
        let acceptor = Acceptor::new(listener).unwrap();
        assert!(tokio::time::timeout(Duration::from_secs(5), acceptor.accept()).await.unwrap().is_err());
    }
}
