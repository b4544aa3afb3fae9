//! A blind relay: it answers CONNECT and copies bytes, which is the least that any proxy can do.
//!
//! Argument: the port.

use anyhow::{Context, Result};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, copy_bidirectional_with_sizes};
use tokio::net::{TcpListener, TcpStream};

#[global_allocator]
static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let listener = TcpListener::bind(("127.0.0.1", std::env::args().nth(1).context("a port")?.parse()?)).await?;
    loop {
        tokio::spawn(relay(listener.accept().await?.0));
    }
}

async fn relay(client: TcpStream) -> Result<()> {
    client.set_nodelay(true)?;
    let (mut reader, mut head) = (BufReader::new(client), String::new());
    while reader.read_line(&mut head).await? > 2 {}
    let port = head.split([' ', ':']).nth(2).context("a CONNECT line")?.parse()?;
    let (mut client, mut origin) = (reader.into_inner(), TcpStream::connect(("127.0.0.1", port)).await?);
    origin.set_nodelay(true)?;
    client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
    copy_bidirectional_with_sizes(&mut client, &mut origin, 256 << 10, 256 << 10).await?;
    Ok(())
}
