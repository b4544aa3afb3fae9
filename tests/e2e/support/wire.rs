//! A socket driven byte by byte, for what an HTTP library would refuse to send or would tidy up.

use std::io;

use http::HeaderName;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::{Reply, client_config, lossy, within};

pub trait Io: AsyncRead + AsyncWrite + Unpin + Send {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send> Io for T {}

pub struct Wire(BufReader<Box<dyn Io>>);

impl Wire {
    pub fn new(stream: impl Io + 'static) -> Self {
        Self(BufReader::new(Box::new(stream)))
    }

    pub fn into_io(self) -> Box<dyn Io> {
        Box::new(self.0)
    }

    pub async fn handshake(self, name: &str, ca: &str, alpn: &[&str]) -> io::Result<TlsStream<Box<dyn Io>>> {
        let connector = TlsConnector::from(client_config(ca, alpn));
        within("a TLS handshake", connector.connect(name.to_owned().try_into().unwrap(), self.into_io())).await
    }

    pub async fn send(&mut self, bytes: impl AsRef<[u8]>) {
        self.try_send(bytes).await.unwrap();
    }

    /// For where the peer may rightly hang up before it has read everything.
    pub async fn try_send(&mut self, bytes: impl AsRef<[u8]>) -> io::Result<()> {
        within("a write", self.0.write_all(bytes.as_ref())).await?;
        within("a flush", self.0.flush()).await
    }

    /// Sends a request head for `api.test`. `line` is the method and the target.
    pub async fn request(&mut self, line: &str, headers: &[&str]) {
        let headers: String = headers.iter().flat_map(|header| [header, "\r\n"]).collect();
        self.send(format!("{line} HTTP/1.1\r\nHost: api.test\r\n{headers}\r\n")).await;
    }

    pub async fn respond(&mut self, body: &str) {
        self.send(format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{body}", body.len())).await;
    }

    /// Sends the head of a response whose body follows through [`Self::chunk`].
    pub async fn respond_chunked(&mut self, headers: &[&str]) {
        let headers: String = headers.iter().flat_map(|header| [header, "\r\n"]).collect();
        self.send(format!("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n{headers}\r\n")).await;
    }

    /// An empty chunk ends the body.
    pub async fn chunk(&mut self, data: impl AsRef<[u8]>) {
        let data = data.as_ref();
        self.send([format!("{:x}\r\n", data.len()).as_bytes(), data, b"\r\n"].concat()).await;
    }

    pub async fn close_write(&mut self) {
        within("a shutdown", self.0.shutdown()).await.unwrap();
    }

    /// Reads through the first `end`.
    pub async fn until(&mut self, end: &str) -> String {
        let mut bytes = Vec::new();
        while !bytes.ends_with(end.as_bytes()) {
            let read =
                within(&format!("{end:?}"), self.0.read_until(*end.as_bytes().last().unwrap(), &mut bytes)).await;
            assert!(matches!(read, Ok(1..)), "closed before {end:?} ({read:?}), after {:?}", lossy(&bytes));
        }
        lossy(&bytes)
    }

    pub async fn head(&mut self) -> String {
        self.until("\r\n\r\n").await
    }

    pub async fn take(&mut self, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        within("more bytes", self.0.read_exact(&mut bytes)).await.unwrap();
        bytes
    }

    /// All that comes until the peer closes, cleanly or not.
    pub async fn rest(&mut self) -> String {
        let mut bytes = Vec::new();
        within("the peer to close", self.0.read_to_end(&mut bytes)).await.ok();
        lossy(&bytes)
    }

    /// Reads one response, which has a body only if it declares a length or is chunked.
    pub async fn reply(&mut self) -> Reply {
        let head = self.head().await;
        let mut reply = Reply { status: head[9..12].parse().unwrap(), ..Reply::default() };
        for (name, value) in head.lines().skip(1).filter_map(|line| line.split_once(':')) {
            reply.headers.append(name.parse::<HeaderName>().unwrap(), value.trim().parse().unwrap());
        }
        if let Some(length) = reply.header("content-length") {
            reply.body = self.take(length.parse().unwrap()).await.into();
        } else if reply.header("transfer-encoding").is_some() {
            reply.body = self.chunked_body().await.into();
        }
        reply
    }

    pub async fn chunked_body(&mut self) -> Vec<u8> {
        let mut body = Vec::new();
        loop {
            let length = usize::from_str_radix(self.until("\r\n").await.trim(), 16).unwrap();
            body.extend(self.take(length).await);
            self.until("\r\n").await;
            if length == 0 {
                return body;
            }
        }
    }
}
