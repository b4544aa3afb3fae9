//! TLS settings shared by both sides, and the roots that origins are checked against.

use std::path::Path;
use std::sync::{Arc, LazyLock};

use anyhow::{Context, Result, ensure};
use base64::prelude::*;
use rustls::client::Resumption;
use rustls::crypto::CryptoProvider;
use rustls::crypto::aws_lc_rs::{self, cipher_suite, kx_group};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, RootCertStore, ServerConfig};

use super::{Tls, Upstream};

pub const H2: &[u8] = b"h2";
pub const HTTP1: &[u8] = b"http/1.1";

/// How much rustls encrypts before it must write. Larger writes mean fewer system calls.
pub const WRITE_BUFFER: usize = 256 << 10;

/// rustls's own algorithms, the fastest first. A first key share that the origin lacks costs a round trip, and the
/// post-quantum one brings a plain X25519 share along.
fn provider() -> CryptoProvider {
    let mut provider = aws_lc_rs::default_provider();
    let fastest = [
        cipher_suite::TLS13_AES_128_GCM_SHA256,
        cipher_suite::TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256,
        cipher_suite::TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256,
    ];
    provider.cipher_suites.sort_by_key(|suite| !fastest.contains(suite));
    provider.kx_groups = vec![kx_group::X25519MLKEM768, kx_group::X25519, kx_group::SECP256R1, kx_group::SECP384R1];
    provider
}

/// Towards agents, who open a connection for each command, the handshake is most of the cost.
pub static TOWARDS_AGENTS: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
    let kx_groups = vec![kx_group::X25519, kx_group::SECP256R1, kx_group::X25519MLKEM768, kx_group::SECP384R1];
    Arc::new(CryptoProvider { kx_groups, ..provider() })
});

/// The system's roots, and those of `ca_files`.
pub fn trusted_roots(home: &Path, upstream: &Upstream) -> Result<Vec<CertificateDer<'static>>> {
    Ok([rustls_native_certs::load_native_certs().certs, extra_roots(home, upstream)?].concat())
}

pub fn extra_roots(home: &Path, upstream: &Upstream) -> Result<Vec<CertificateDer<'static>>> {
    let files: Result<Vec<_>> = upstream.ca_files.iter().map(|file| read_certificates(&home.join(file))).collect();
    Ok(files.context("[upstream] ca_files")?.concat())
}

pub fn client_config(roots: &[CertificateDer<'static>], protocols: &[&[u8]]) -> Result<Arc<ClientConfig>> {
    let mut store = RootCertStore::empty();
    store.add_parsable_certificates(roots.iter().cloned());
    let builder = ClientConfig::builder_with_provider(provider().into()).with_safe_default_protocol_versions()?;
    let mut config = builder.with_root_certificates(store).with_no_client_auth();
    config.alpn_protocols = protocols.iter().map(|name| name.to_vec()).collect();
    Ok(Arc::new(config))
}

/// Equal only to its own clones, so that a new certificate gets new connections.
#[derive(Clone, Debug)]
pub struct ClientCertificate(Arc<SingleCertAndKey>);

impl ClientCertificate {
    /// `None` unless the key belongs to the chain's first certificate.
    pub fn from_pem(chain: &str, key: &str) -> Option<Self> {
        let chain = CertificateDer::pem_slice_iter(chain.as_bytes()).collect::<Result<_, _>>().ok()?;
        let key =
            CertifiedKey::from_der(chain, PrivateKeyDer::from_pem_slice(key.as_bytes()).ok()?, &provider()).ok()?;
        Some(Self(Arc::new(key.into())))
    }

    pub(super) fn presented_by(&self, config: &ClientConfig) -> Arc<ClientConfig> {
        let mut config = config.clone();
        // A resumed session would carry this identity to a request that has no right to it.
        (config.client_auth_cert_resolver, config.resumption) = (self.0.clone(), Resumption::disabled());
        Arc::new(config)
    }
}

impl PartialEq for ClientCertificate {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for ClientCertificate {}

impl std::hash::Hash for ClientCertificate {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.0).hash(state);
    }
}

/// For a listener that has a certificate of the owner's.
pub fn listener_config(home: &Path, files: &Tls) -> Result<Arc<ServerConfig>> {
    let chain = read_certificates(&home.join(&files.cert))?;
    let key = PrivateKeyDer::from_pem_file(home.join(&files.key))
        .with_context(|| format!("cannot read a PEM private key from {}", files.key.display()))?;
    let builder = ServerConfig::builder_with_provider(provider().into()).with_safe_default_protocol_versions()?;
    let mut config = builder.with_no_client_auth().with_single_cert(chain, key)?;
    config.alpn_protocols = vec![HTTP1.to_vec()];
    Ok(Arc::new(config))
}

pub fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let certificates: Vec<_> = CertificateDer::pem_file_iter(path)
        .and_then(Iterator::collect)
        .with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(!certificates.is_empty(), "{} holds no PEM certificate", path.display());
    Ok(certificates)
}

pub fn bundle(roots: &[CertificateDer], ca_pem: &str) -> String {
    // After `eval "$(keyward env)"` the system's roots are an earlier bundle.
    roots.iter().map(|root| to_pem(root)).filter(|root| !ca_pem.contains(root)).collect::<String>() + ca_pem
}

pub fn to_pem(certificate: &[u8]) -> String {
    let lines: String = certificate.chunks(48).map(|line| BASE64_STANDARD.encode(line) + "\n").collect();
    format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n")
}
