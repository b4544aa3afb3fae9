//! The certificate authority, and the leaf that it mints for each host.

use std::sync::{Arc, OnceLock};

use anyhow::Result;
use quick_cache::sync::Cache;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, PKCS_ECDSA_P256_SHA256, SanType,
};
use rustls::ServerConfig;
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::server::NoServerSessionStorage;
use rustls::sign::{CertifiedKey, SigningKey, SingleCertAndKey};
use serde::{Deserialize, Serialize};
use time::{Duration, OffsetDateTime};
use zeroize::Zeroize;

use super::{Origin, tls};
use crate::crypto::random;

/// A resumed virtual machine's clock can be days behind.
const CA_BACKDATED: Duration = Duration::days(30);
const LEAF_BACKDATED: Duration = Duration::days(7);
const CA_LIFE: Duration = Duration::days(3650);
const LEAF_LIFE: Duration = Duration::days(30);
/// Long before the end, for clocks that run ahead.
const LEAF_USED_FOR: Duration = Duration::days(1);
const CACHED_LEAVES: usize = 4096;

/// The CA as the store keeps it.
#[derive(Serialize, Deserialize)]
pub struct StoredAuthority {
    certificate: String,
    key: String,
}

impl StoredAuthority {
    pub fn generate() -> Result<Self> {
        let now = OffsetDateTime::now_utc();
        // Two homes' CAs may share a trust store, where equal names would shadow each other.
        let mut params =
            params(&format!("Keyward CA {}", hex::encode(random::<4>())), now - CA_BACKDATED, now + CA_LIFE);
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?;
        Ok(Self { certificate: params.self_signed(&key)?.pem(), key: key.serialize_pem() })
    }
}

impl Drop for StoredAuthority {
    fn drop(&mut self) {
        self.key.zeroize();
    }
}

pub struct Authority {
    pem: String,
    issuer: Issuer<'static, KeyPair>,
    /// One key for all leaves, made when first needed and never stored.
    leaf_key: OnceLock<(KeyPair, Arc<dyn SigningKey>)>,
    leaves: Cache<String, (OffsetDateTime, Arc<ServerConfig>)>,
}

impl Authority {
    /// The `next` one is published with it, and signs nothing yet.
    pub fn new(stored: &StoredAuthority, next: Option<&StoredAuthority>) -> Result<Self> {
        let issuer = Issuer::from_ca_cert_pem(&stored.certificate, KeyPair::from_pem(&stored.key)?)?;
        Ok(Self {
            pem: [stored].into_iter().chain(next).map(|own| &*own.certificate).collect(),
            issuer,
            leaf_key: OnceLock::new(),
            leaves: Cache::new(CACHED_LEAVES),
        })
    }

    fn leaf_key(&self) -> Result<&(KeyPair, Arc<dyn SigningKey>)> {
        if let Some(made) = self.leaf_key.get() {
            return Ok(made);
        }
        let key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?;
        let signer =
            tls::TOWARDS_AGENTS.key_provider.load_private_key(PrivatePkcs8KeyDer::from(key.serialize_der()).into())?;
        Ok(self.leaf_key.get_or_init(|| (key, signer)))
    }

    pub fn pem(&self) -> &str {
        &self.pem
    }

    /// What to answer a TLS hello for `origin` with.
    pub fn server_config(&self, origin: &Origin) -> Result<Arc<ServerConfig>> {
        self.server_config_at(origin, OffsetDateTime::now_utc())
    }

    fn server_config_at(&self, origin: &Origin, now: OffsetDateTime) -> Result<Arc<ServerConfig>> {
        if let Some((minted, config)) = self.leaves.get(origin.host())
            && (now - minted).abs() < LEAF_USED_FOR
        {
            return Ok(config);
        }
        let mut config = ServerConfig::builder_with_provider(tls::TOWARDS_AGENTS.clone())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_cert_resolver(Arc::new(SingleCertAndKey::from(self.mint(origin, now)?)));
        config.alpn_protocols = vec![tls::H2.to_vec(), tls::HTTP1.to_vec()];
        config.ignore_client_order = true;
        // A command-line client exits before it could resume.
        config.send_tls13_tickets = 0;
        config.session_storage = Arc::new(NoServerSessionStorage {});
        let config = Arc::new(config);
        self.leaves.insert(origin.host().into(), (now, config.clone()));
        Ok(config)
    }

    fn mint(&self, origin: &Origin, now: OffsetDateTime) -> Result<CertifiedKey> {
        // The host may not fit a common name, so it is in the alternative name alone.
        let mut params = params("Keyward leaf", now - LEAF_BACKDATED, now + LEAF_LIFE);
        params.subject_alt_names = vec![match origin.ip() {
            Some(ip) => SanType::IpAddress(ip),
            None => SanType::DnsName(origin.host().try_into()?),
        }];
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;
        let (key, signer) = self.leaf_key()?;
        let leaf = params.signed_by(key, &self.issuer)?;
        Ok(CertifiedKey::new(vec![leaf.into()], signer.clone()))
    }
}

fn params(name: &str, not_before: OffsetDateTime, not_after: OffsetDateTime) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    params.serial_number = Some(random::<16>().to_vec().into());
    params.not_before = not_before;
    params.not_after = not_after;
    params
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::net::Scheme;

    fn authority() -> Authority {
        Authority::new(&StoredAuthority::generate().unwrap(), None).unwrap()
    }

    #[test]
    fn a_cached_leaf_is_replaced_long_before_it_expires() {
        let (authority, origin) = (authority(), Origin::parse(Scheme::Https, "a.test").unwrap());
        let at = |days| authority.server_config_at(&origin, OffsetDateTime::now_utc() + Duration::days(days)).unwrap();
        let first = at(0);
        assert!(Arc::ptr_eq(&first, &at(0)));
        let later = at(2);
        assert!(!Arc::ptr_eq(&first, &later));
        assert!(!Arc::ptr_eq(&later, &at(-30)), "a clock that was set back gets a new leaf too");
    }

    #[test]
    fn fifty_thousand_names_keep_no_more_leaves_than_the_cache_holds() {
        let authority = authority();
        let mint = |n| authority.server_config(&Origin::parse(Scheme::Https, &format!("h{n}.test")).unwrap()).unwrap();
        let leaves: Vec<_> = (0..50_000).map(|n| Arc::downgrade(&mint(n))).collect();
        assert!(leaves.iter().filter(|leaf| leaf.strong_count() > 0).count() <= CACHED_LEAVES);
    }
}
