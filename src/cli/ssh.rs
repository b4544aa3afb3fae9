//! `keyward ssh-agent` and `keyward ssh-proxy`: SSH's two ways into the proxy. Neither holds a key.

use std::io::ErrorKind;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context as _, Result, anyhow, ensure};
use bytes::Bytes;
use http::Request;
use http_body_util::{BodyExt, Full};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};

use super::client::{dialer_for, text};
use crate::credential::ssh::{self, FAILURE, LONGEST_MESSAGE};
use crate::net::{Dialer, Io, Origin, ProxyUrl, Scheme, send_once};
use crate::proxy::{INTERNAL_HOST, SSH_AGENT_PATH};
use crate::text::inert;

const BUFFER: usize = 256 << 10;

#[derive(Clone)]
pub struct Door {
    /// With the lease's token.
    proxy: ProxyUrl,
    dialer: Arc<Dialer>,
}

impl Door {
    pub fn new(proxy_url: &str) -> Result<Self> {
        let proxy: ProxyUrl = proxy_url.parse().map_err(|fault| anyhow!("the proxy's address is wrong: {fault}"))?;
        Ok(Self { dialer: dialer_for(&proxy.origin)?, proxy })
    }

    fn from_environment() -> Result<Self> {
        Self::new(&std::env::var("HTTPS_PROXY").context("HTTPS_PROXY is not set; this command is for a sandbox")?)
    }

    async fn connect(&self, target: &str) -> Result<Io> {
        let tunnel = self.proxy.connect(self.dialer.open(&self.proxy.origin).await?, target).await;
        tunnel.map_err(|error| anyhow!("the proxy did not open {target}: {error}"))
    }

    /// Ends only if the socket dies.
    pub async fn serve_agent(self, socket: UnixListener) -> Result<()> {
        loop {
            tokio::spawn(self.clone().converse(socket.accept().await?.0));
        }
    }

    async fn converse(self, client: UnixStream) -> Result<()> {
        let mut client = BufReader::new(client);
        loop {
            let length = client.read_u32().await? as usize;
            ensure!(length <= LONGEST_MESSAGE);
            let mut message = vec![0; length];
            client.read_exact(&mut message).await?;
            let answer = tokio::select! {
                answer = self.answer(message) => answer,
                // A yes must not be spent on a client that has left.
                Ok([]) = client.fill_buf() => return Ok(()),
            };
            client.write_all(&[&u32::try_from(answer.len())?.to_be_bytes()[..], &answer].concat()).await?;
        }
    }

    async fn answer(&self, message: Vec<u8>) -> Bytes {
        // ssh tries an extension on each connection, which is not worth a record or a complaint.
        let answer = if ssh::Request::parse(&message).is_some() { Some(self.post(message).await) } else { None };
        let complain = |error: &anyhow::Error| eprintln!("keyward: {}", inert(&format!("{error:#}")));
        answer.and_then(|answer| answer.inspect_err(complain).ok()).unwrap_or(Bytes::from_static(&[FAILURE]))
    }

    async fn post(&self, message: Vec<u8>) -> Result<Bytes> {
        let origin = Origin::parse(Scheme::Http, INTERNAL_HOST).map_err(anyhow::Error::msg)?;
        let request = Request::post(SSH_AGENT_PATH).body(Full::from(message))?;
        let (head, body) =
            send_once(self.connect(&format!("{INTERNAL_HOST}:80")).await?, &origin, request).await?.into_parts();
        let body = body.collect().await?.to_bytes();
        ensure!(head.status.is_success(), "{}", text(&serde_json::from_slice(&body)?, "message"));
        Ok(body)
    }
}

pub async fn agent(socket: &Path) -> Result<()> {
    let door = Door::from_environment()?;
    let is_socket = socket.symlink_metadata().is_ok_and(|file| file.file_type().is_socket());
    if is_socket && UnixStream::connect(socket).await.is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused) {
        std::fs::remove_file(socket)?;
    }
    // Whoever can connect can sign.
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o177));
    door.serve_agent(UnixListener::bind(socket).with_context(|| format!("cannot listen on {}", socket.display()))?)
        .await
}

pub async fn proxy(host: &str, port: u16) -> Result<()> {
    let target = if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") };
    let (from_host, mut to_host) = tokio::io::split(Door::from_environment()?.connect(&target).await?);
    tokio::spawn(async move {
        let _ = tokio::io::copy_buf(&mut BufReader::with_capacity(BUFFER, tokio::io::stdin()), &mut to_host).await;
        to_host.shutdown().await
    });
    let mut from_host = BufReader::with_capacity(BUFFER, from_host);
    let relayed = async {
        ensure!(
            !from_host.fill_buf().await?.starts_with(b"HTTP/"),
            "no tunnel to {target}. It needs an egress rule with `tunnel = true`, and a host that is up and \
             public or in `allow_private`"
        );
        Ok(tokio::io::copy_buf(&mut from_host, &mut tokio::io::stdout()).await?)
    };
    // The runtime would wait for the thread that reads standard input.
    std::process::exit(relayed.await.inspect_err(|error| eprintln!("keyward: {error:#}")).is_err().into())
}
