//! The one way out: resolve, vet, connect, and check the certificate.

use std::fmt::Display;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::select_ok;
use http::header::HOST;
use http::{Request, Response, StatusCode};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use rustix::net::sockopt;
use rustls::ClientConfig;
use rustls::pki_types::{CertificateDer, ServerName};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use super::guard::{Blocked, Guard, VettedAddr};
use super::tls::ClientCertificate;
use super::{AddrRange, HostIndex, Io, NoProxy, Origin, ProxyUrl, Scheme, Socket, Upstream, tls};
use crate::refusal::{Code, Refusal};

/// How long an address has to itself before the next one joins the race (RFC 8305).
const HEAD_START: Duration = Duration::from_millis(250);
const PROBE_AFTER: Duration = Duration::from_secs(30);

/// Where a request goes, with all that decides whether it may. Connections are shared only between equal ones.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Destination {
    pub origin: Origin,
    /// The connection's own exceptions to the address guard.
    pub allow_private: Option<Arc<[AddrRange]>>,
    pub certificate: Option<ClientCertificate>,
}

impl Destination {
    pub fn new(origin: Origin, allow_private: Option<Arc<[AddrRange]>>) -> Self {
        Self { origin, allow_private, certificate: None }
    }
}

pub struct Dialer {
    guard: Guard,
    resolve: HostIndex<Vec<(u16, Vec<SocketAddr>)>>,
    parent: Option<ProxyUrl>,
    no_proxy: Vec<NoProxy>,
    any_version: Arc<ClientConfig>,
    http1_only: Arc<ClientConfig>,
    timeout: Duration,
}

impl Dialer {
    pub fn new(
        upstream: &Upstream,
        timeout: Duration,
        roots: &[CertificateDer<'static>],
        own: Vec<SocketAddr>,
    ) -> anyhow::Result<Self> {
        let mut resolve = HostIndex::<Vec<_>>::default();
        for (name, addresses) in &upstream.resolve {
            resolve.entry(Some(name)).push((name.service().1, addresses.iter().map(|address| address.0).collect()));
        }
        let any_version = tls::client_config(roots, &[tls::H2, tls::HTTP1])?;
        let mut http1_only = ClientConfig::clone(&any_version);
        http1_only.alpn_protocols = vec![tls::HTTP1.to_vec()];
        Ok(Self {
            guard: Guard { allow_private: upstream.allow_private.to_vec(), own_listeners: own },
            resolve,
            parent: upstream.proxy.clone(),
            no_proxy: upstream.no_proxy.to_vec(),
            any_version,
            http1_only: http1_only.into(),
            timeout,
        })
    }

    /// A connection to speak HTTP on, and whether the origin chose HTTP/2.
    pub async fn http(&self, to: &Destination, offer_h2: bool) -> Result<(Io, bool), Refusal> {
        self.in_time(&to.origin, async {
            let io = self.connect(to, Socket::to_origin).await?;
            let config = if offer_h2 { &self.any_version } else { &self.http1_only };
            let config = to.certificate.as_ref().map_or_else(|| config.clone(), |own| own.presented_by(config));
            secure(&to.origin, io, config).await
        })
        .await
    }

    /// A connection for bytes that Keyward does not read.
    pub async fn raw(&self, to: &Destination) -> Result<Io, Refusal> {
        self.in_time(&to.origin, self.connect(to, Socket::new)).await
    }

    /// A connection to an address that an owner gave Keyward for its own use, which may be private.
    pub async fn open(&self, origin: &Origin) -> Result<Io, Refusal> {
        self.in_time(origin, self.connect_configured(origin, Socket::new)).await
    }

    /// One request on such a connection.
    pub async fn call(&self, origin: &Origin, request: Request<Full<Bytes>>) -> anyhow::Result<Response<Incoming>> {
        send_once(self.open(origin).await?, origin, request).await
    }

    async fn in_time<T>(&self, origin: &Origin, dial: impl Future<Output = Result<T, Refusal>>) -> Result<T, Refusal> {
        tokio::time::timeout(self.timeout, dial).await.unwrap_or_else(|_| {
            Err(failed(origin, "connect", "time-out (`limits.connect_timeout`)")
                .with_status(StatusCode::GATEWAY_TIMEOUT))
        })
    }

    async fn connect(&self, to: &Destination, wrap: fn(TcpStream) -> Socket) -> Result<Io, Refusal> {
        let origin = &to.origin;
        if let Some(parent) = &self.parent
            && !self.no_proxy.iter().any(|entry| entry.covers(origin))
        {
            return self.connect_through(parent, to, wrap).await;
        }
        let judged = self.judge(to).await.map_err(|error| failed(origin, "DNS", error))?;
        let tcp = race(keep_vetted(origin, judged)?).await.map_err(|error| failed(origin, "connect", error))?;
        Ok(Box::new(wrap(tcp)))
    }

    async fn connect_through(
        &self,
        parent: &ProxyUrl,
        to: &Destination,
        wrap: fn(TcpStream) -> Socket,
    ) -> Result<Io, Refusal> {
        let origin = &to.origin;
        // The parent resolves the name itself and may pick any address, so all that are known here must pass. A name
        // that only the parent can resolve is the parent's to guard.
        let judged = self.judge(to).await.unwrap_or_default();
        if let Some(blocked) = judged.iter().find_map(|address| address.err()) {
            return Err(refuse(origin, blocked));
        }
        let pinned = self.pinned(origin).and_then(<[_]>::first);
        let target = pinned.map_or_else(|| format!("{}:{}", origin.host(), origin.port), SocketAddr::to_string);

        let io = self.connect_configured(&parent.origin, wrap).await?;
        parent.connect(io, &target).await.map_err(|error| failed(origin, "CONNECT through the parent proxy", error))
    }

    async fn connect_configured(&self, origin: &Origin, wrap: fn(TcpStream) -> Socket) -> Result<Io, Refusal> {
        let addresses = self.addresses(origin).await.map_err(|error| failed(origin, "DNS", error))?;
        let judged = addresses.into_iter().map(|address| self.guard.vet_configured(address)).collect();
        let tcp = race(keep_vetted(origin, judged)?).await.map_err(|error| failed(origin, "connect", error))?;
        Ok(secure(origin, Box::new(wrap(tcp)), self.http1_only.clone()).await?.0)
    }

    async fn judge(&self, to: &Destination) -> io::Result<Vec<Result<VettedAddr, Blocked>>> {
        let pinned = self.pinned(&to.origin).is_some();
        let exceptions = to.allow_private.as_deref().unwrap_or_default();
        let vet =
            |address| if pinned { self.guard.vet_configured(address) } else { self.guard.vet(address, exceptions) };
        Ok(self.addresses(&to.origin).await?.into_iter().map(vet).collect())
    }

    async fn addresses(&self, origin: &Origin) -> io::Result<Vec<SocketAddr>> {
        Ok(match (self.pinned(origin), origin.ip()) {
            (Some(pinned), _) => pinned.to_vec(),
            (None, Some(ip)) => vec![(ip, origin.port).into()],
            (None, None) => tokio::net::lookup_host((origin.host(), origin.port)).await?.collect(),
        })
    }

    fn pinned(&self, origin: &Origin) -> Option<&[SocketAddr]> {
        let mut entries = self.resolve.get(origin.host()).flatten();
        entries.find(|(port, _)| *port == origin.port).map(|(_, addresses)| addresses.as_slice())
    }

    /// TLS inside a tunnel that somebody else has opened.
    pub async fn secure(&self, origin: &Origin, io: Io) -> Result<Io, Refusal> {
        Ok(secure(origin, io, self.http1_only.clone()).await?.0)
    }
}

async fn secure(origin: &Origin, io: Io, config: Arc<ClientConfig>) -> Result<(Io, bool), Refusal> {
    if origin.scheme == Scheme::Http {
        return Ok((io, false));
    }
    let name = match origin.ip() {
        Some(ip) => ServerName::from(ip),
        None => ServerName::try_from(origin.host().to_owned()).map_err(|error| failed(origin, "TLS", error))?,
    };
    let handshake = TlsConnector::from(config).connect(name, io);
    let mut stream = handshake.await.map_err(|error| failed(origin, "TLS", error))?;
    let session = stream.get_mut().1;
    session.set_buffer_limit(Some(tls::WRITE_BUFFER));
    let h2 = session.alpn_protocol() == Some(tls::H2);
    Ok((Box::new(stream), h2))
}

pub async fn send_once(
    io: Io,
    origin: &Origin,
    mut request: Request<Full<Bytes>>,
) -> anyhow::Result<Response<Incoming>> {
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(io)).await?;
    tokio::spawn(connection);
    request.headers_mut().insert(HOST, origin.authority().try_into()?);
    Ok(sender.send_request(request).await?)
}

fn keep_vetted(origin: &Origin, judged: Vec<Result<VettedAddr, Blocked>>) -> Result<Vec<VettedAddr>, Refusal> {
    match judged.first() {
        None => Err(failed(origin, "DNS", "the name has no address")),
        Some(Err(blocked)) if judged.iter().all(Result::is_err) => Err(refuse(origin, *blocked)),
        Some(_) => Ok(judged.into_iter().flatten().collect()),
    }
}

/// Tries the addresses in turn, alternating families, without waiting for a silent one. There is at least one.
async fn race(addresses: Vec<VettedAddr>) -> io::Result<TcpStream> {
    let preferred = addresses.first().map(|address| address.get().is_ipv6());
    let (first, second): (Vec<_>, Vec<_>) =
        addresses.into_iter().map(VettedAddr::get).partition(|address| Some(address.is_ipv6()) == preferred);
    let turns = (0..).step_by(2).zip(first).chain((1..).step_by(2).zip(second));
    let mut turns: Vec<(u32, _)> = turns.collect();
    turns.sort_unstable();
    let attempts = (0..).zip(turns).map(|(turn, (_, address))| {
        Box::pin(async move {
            if turn > 0 {
                tokio::time::sleep(HEAD_START * turn).await;
            }
            TcpStream::connect(address).await
        })
    });
    let (tcp, _) = select_ok(attempts).await?;
    tcp.set_nodelay(true)?;
    // A silent model call must outlast the time-outs of address translators.
    sockopt::set_socket_keepalive(&tcp, true)?;
    sockopt::set_tcp_keepidle(&tcp, PROBE_AFTER)?;
    sockopt::set_tcp_keepintvl(&tcp, PROBE_AFTER / 6)?;
    Ok(tcp)
}

fn failed(origin: &Origin, step: &str, error: impl Display) -> Refusal {
    let message = format!("{origin} could not be reached: {step} failed: {error}. Nothing was sent; a retry may work.");
    Refusal::new(Code::UpstreamFailed, message)
}

/// The address is left out: what a private name resolves to is not the agent's to learn.
fn refuse(origin: &Origin, blocked: Blocked) -> Refusal {
    let why = match blocked {
        Blocked::OwnListener => "it is one of Keyward's own listeners, which no setting opens",
        Blocked::SpecialPurpose => "its address is private or reserved. An owner can open it with `allow_private`",
    };
    Refusal::new(Code::AddressBlocked, format!("{origin} is refused: {why}. Do not retry."))
}
