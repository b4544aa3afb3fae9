//! An origin that misbehaves as each request's path, `/v1/rough/HOW/NUMBER`, tells it to.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use memchr::memmem;
use tokio::io::{AsyncReadExt, AsyncWriteExt, copy, repeat, sink};
use tokio::net::TcpStream;
use tokio::time::sleep;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::aws_lc_rs::default_provider;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};

use super::SETTLING;
use crate::backend::listen;

/// The length of a body that a slow peer sends byte by byte.
pub const SHORT: usize = 20;
pub const DRIP: Duration = Duration::from_millis(200);
/// More than the buffers on the way can hold.
pub const LONG: u64 = 256 << 20;

pub fn start(folder: &Path) -> Result<u16> {
    let chain = vec![CertificateDer::from_pem_file(folder.join("origin.pem"))?];
    let config = ServerConfig::builder_with_provider(default_provider().into())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, PrivateKeyDer::from_pem_file(folder.join("origin.key"))?)?;
    let acceptor = TlsAcceptor::from(Arc::new(config));
    listen(move |tcp| serve(acceptor.clone(), tcp))
}

async fn serve(acceptor: TlsAcceptor, tcp: TcpStream) -> Result<()> {
    let (mut tls, mut request) = (acceptor.accept(tcp).await?, Vec::with_capacity(4096));
    let body = loop {
        ensure!(tls.read_buf(&mut request).await? > 0, "no request came");
        if let Some(end) = memmem::find(&request, b"\r\n\r\n") {
            break request.len() - end - 4;
        }
    };
    let head = |length: u64| format!("HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: {length}\r\n\r\n");
    let (short, half) = (head(SHORT as u64), head(SHORT as u64) + "half");
    match String::from_utf8_lossy(&request).split('/').nth(3).context("a path")? {
        "sink" => {
            tls.read_exact(&mut vec![0; SHORT.saturating_sub(body)]).await?;
            tls.write_all(head(0).as_bytes()).await?;
        }
        "slow" => {
            tls.write_all(short.as_bytes()).await?;
            for _ in 0..SHORT {
                sleep(DRIP).await;
                tls.write_all(b"\n").await?;
            }
        }
        "long" => {
            tls.write_all(head(LONG).as_bytes()).await?;
            copy(&mut repeat(0).take(LONG), &mut tls).await?;
        }
        "silent" => {}
        "stalls" => tls.write_all(half.as_bytes()).await?,
        "leaves" => return Ok(tls.write_all(half.as_bytes()).await?),
        "half-closes" => {
            tls.write_all(half.as_bytes()).await?;
            tls.shutdown().await?;
        }
        // Outlasts the wait for Keyward's descriptors, so that Keyward has to let go first.
        "deaf" => sleep(SETTLING * 2).await,
        how => bail!("no such way to misbehave: {how}"),
    }
    tls.flush().await?;
    copy(&mut tls, &mut sink()).await?;
    Ok(())
}
