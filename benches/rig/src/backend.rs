//! What nginx cannot serve by itself (an upload sink, event streams, a WebSocket echo), and a link with a delay.

use std::convert::Infallible;
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{Request, Response};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, StreamBody};
use hudsucker::tokio_tungstenite::WebSocketStream;
use hudsucker::tokio_tungstenite::tungstenite::handshake::derive_accept_key;
use hudsucker::tokio_tungstenite::tungstenite::protocol::Role;
use hyper::body::{Frame, Incoming};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpSocket, TcpStream};
use tokio::time::{Instant, sleep, sleep_until};

pub static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);
const ONE_WAY: Duration = Duration::from_millis(25);

pub fn listen<F: Future<Output = Result<()>> + Send + 'static>(
    serve: impl Fn(TcpStream) -> F + Send + 'static,
) -> Result<u16> {
    let socket = TcpSocket::new_v4()?;
    socket.set_nodelay(true)?;
    socket.bind(([127, 0, 0, 1], 0).into())?;
    let (port, listener) = (socket.local_addr()?.port(), socket.listen(4096)?);
    tokio::spawn(async move {
        while let Ok((tcp, _)) = listener.accept().await {
            tokio::spawn(serve(tcp));
        }
    });
    Ok(port)
}

pub fn start() -> Result<u16> {
    listen(|tcp| async {
        let connection = hyper::server::conn::http1::Builder::new()
            .serve_connection(TokioIo::new(tcp), hyper::service::service_fn(answer));
        Ok(connection.with_upgrades().await?)
    })
}

async fn answer(mut request: Request<Incoming>) -> Result<Response<UnsyncBoxBody<Bytes, Infallible>>> {
    if let Some(key) = request.headers().get("sec-websocket-key") {
        let response = Response::builder().status(101).header("upgrade", "websocket").header("connection", "upgrade");
        let response = response.header("sec-websocket-accept", derive_accept_key(key.as_bytes()));
        tokio::spawn(async {
            let io = TokioIo::new(hyper::upgrade::on(request).await?);
            let (sink, messages) = WebSocketStream::from_raw_socket(io, Role::Server, None).await.split();
            anyhow::Ok(messages.forward(sink).await?)
        });
        return Ok(response.body(UnsyncBoxBody::default())?);
    }
    if request.uri().path().ends_with("/events") {
        // Ten a second on average, each holding the time when it was sent.
        let events = stream::repeat(()).then(|()| async {
            sleep(Duration::from_millis(fastrand::u64(50..150))).await;
            Ok(Frame::data(Bytes::from(format!("data: {:020} {}\n\n", EPOCH.elapsed().as_micros(), "x".repeat(100)))))
        });
        return Ok(Response::builder()
            .header("content-type", "text/event-stream")
            .body(StreamBody::new(events).boxed_unsync())?);
    }
    while request.body_mut().frame().await.transpose()?.is_some() {}
    Ok(Response::default())
}

/// A port that leads to `port` with a round trip of 50 ms, and no limit on what is in flight.
pub fn far(port: u16) -> Result<u16> {
    listen(move |near| async move {
        let far = TcpStream::connect(("127.0.0.1", port)).await?;
        far.set_nodelay(true)?;
        let ((from_near, to_near), (from_far, to_far)) = (near.into_split(), far.into_split());
        tokio::try_join!(delay(from_near, to_far), delay(from_far, to_near)).map(drop)
    })
}

async fn delay(mut from: OwnedReadHalf, mut to: OwnedWriteHalf) -> Result<()> {
    let (send, mut in_flight) = tokio::sync::mpsc::channel::<(Instant, Vec<u8>)>(1024);
    let read = async move {
        let mut buffer = vec![0; 256 << 10];
        while let length @ 1.. = from.read(&mut buffer).await? {
            send.send((Instant::now() + ONE_WAY, buffer[..length].to_vec())).await?;
        }
        anyhow::Ok(())
    };
    let write = async move {
        while let Some((arrives, bytes)) = in_flight.recv().await {
            if arrives > Instant::now() {
                sleep_until(arrives).await;
            }
            to.write_all(&bytes).await?;
        }
        Ok(to.shutdown().await?)
    };
    tokio::try_join!(read, write).map(drop)
}
