//! SSH keys, and the two requests of the agent protocol that Keyward answers.

use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::rsa::{KeyPairComponents, PublicKeyComponents};
use aws_lc_rs::signature::{self, EcdsaKeyPair, Ed25519KeyPair, KeyPair, RsaKeyPair};
use bytes::Buf;
use num_bigint::{BigInt, BigUint, Sign};
use ssh_key::private::{KeypairData, RsaKeypair};
use ssh_key::{EcdsaCurve, PrivateKey};

use super::rsa;
use crate::text::excerpt;

pub const LONGEST_MESSAGE: usize = 256 << 10;
pub const FAILURE: u8 = 5;
const LIST: u8 = 11;
const LISTED: u8 = 12;
const SIGN: u8 = 13;
const SIGNED: u8 = 14;
const RSA_SHA2_256: u32 = 2;
const RSA_SHA2_512: u32 = 4;
/// RFC 4252, section 7.
const USERAUTH_REQUEST: u8 = 50;

pub enum Request {
    List,
    Sign(Signing),
}

pub struct Signing {
    pub public_key: Vec<u8>,
    pub data: Vec<u8>,
    flags: u32,
}

impl Request {
    /// `None` for all else: adding, removing, locking and extensions.
    pub fn parse(message: &[u8]) -> Option<Self> {
        match message.split_first()? {
            (&LIST, []) => Some(Self::List),
            (&SIGN, mut rest) => {
                let (public_key, data) = (string(&mut rest)?.into(), string(&mut rest)?.into());
                let flags = rest.try_get_u32().ok()?;
                rest.is_empty().then_some(Self::Sign(Signing { public_key, data, flags }))
            }
            _ => None,
        }
    }
}

impl Signing {
    /// The user that the data logs in as, if that is what it does.
    pub fn user(&self) -> Option<&[u8]> {
        let rest = &mut &*self.data;
        let (_session, kind) = (string(rest)?, rest.try_get_u8().ok()?);
        let (user, service) = (string(rest)?, string(rest)?);
        (kind == USERAUTH_REQUEST && service == b"ssh-connection").then_some(user)
    }

    /// What the signature would do, in words.
    pub fn purpose(&self) -> String {
        let shown = |name: &[u8]| excerpt(&String::from_utf8_lossy(name), 100);
        let namespace = || string(&mut self.data.strip_prefix(b"SSHSIG")?);
        match (self.user(), namespace()) {
            (Some(user), _) => format!("log in as {}", shown(user)),
            (None, Some(namespace)) => format!("sign for {}", shown(namespace)),
            (None, None) => format!("sign {} bytes that are no login", self.data.len()),
        }
    }
}

/// On the wire, a string has its length before it.
fn string<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = bytes.try_get_u32().ok()?;
    bytes.split_off(..length as usize)
}

fn strings(parts: &[&[u8]]) -> Option<Vec<u8>> {
    parts.iter().try_fold(Vec::new(), |mut bytes, part| {
        bytes.extend(u32::try_from(part.len()).ok()?.to_be_bytes().iter().chain(*part));
        Some(bytes)
    })
}

/// In two's complement, as short as it can be.
fn integer(unsigned: &[u8]) -> Vec<u8> {
    BigInt::from_bytes_be(Sign::Plus, unsigned).to_signed_bytes_be()
}

/// The answer that lists these keys under these names.
pub fn listing(keys: &[(&Key, &str)]) -> Option<Vec<u8>> {
    let parts: Vec<_> = keys.iter().flat_map(|(key, name)| [&*key.public, name.as_bytes()]).collect();
    Some([&[LISTED][..], &u32::try_from(keys.len()).ok()?.to_be_bytes(), &strings(&parts)?].concat())
}

pub struct Key {
    pub public: Vec<u8>,
    pair: Pair,
}

enum Pair {
    Ed25519(Ed25519KeyPair),
    Ecdsa(EcdsaKeyPair, String),
    Rsa(RsaKeyPair),
}

impl Key {
    /// The error goes on from "the secret NAME".
    pub(super) fn parse(text: &str) -> Result<Self, &'static str> {
        let unknown = "is no private SSH key: Ed25519, ECDSA, or RSA of 2048 bits or more, in OpenSSH's format, which `ssh-keygen -p` writes";
        let locked = "has a passphrase, which `ssh-keygen -p` removes from a copy";
        match PrivateKey::from_openssh(rsa::unfolded(text).as_bytes()) {
            Ok(key) if key.is_encrypted() => Err(locked),
            Ok(key) => Self::from_openssh(&key).ok_or(unknown),
            Err(_) if text.contains("ENCRYPTED") => Err(locked),
            Err(_) if ssh_key::PublicKey::from_openssh(text).is_ok() => {
                Err("is a public key, where the private one is needed")
            }
            Err(_) => rsa::from_pem(text).and_then(Self::from_rsa).ok_or(unknown),
        }
    }

    fn from_openssh(key: &PrivateKey) -> Option<Self> {
        let pair = match key.key_data() {
            KeypairData::Ed25519(pair) => Pair::Ed25519(
                Ed25519KeyPair::from_seed_and_public_key(pair.private.as_ref(), pair.public.as_ref()).ok()?,
            ),
            KeypairData::Ecdsa(pair) => {
                let algorithm = match pair.curve() {
                    EcdsaCurve::NistP256 => &signature::ECDSA_P256_SHA256_FIXED_SIGNING,
                    EcdsaCurve::NistP384 => &signature::ECDSA_P384_SHA384_FIXED_SIGNING,
                    EcdsaCurve::NistP521 => &signature::ECDSA_P521_SHA512_FIXED_SIGNING,
                };
                let (private, public) = (pair.private_key_bytes(), pair.public_key_bytes());
                let own = EcdsaKeyPair::from_private_key_and_public_key(algorithm, private, public).ok()?;
                Pair::Ecdsa(own, pair.algorithm().as_str().into())
            }
            KeypairData::Rsa(pair) => Pair::Rsa(rsa_pair(pair)?),
            _ => return None,
        };
        Some(Self { public: key.public_key().to_bytes().ok()?, pair })
    }

    fn from_rsa(pair: RsaKeyPair) -> Option<Self> {
        let [exponent, modulus] = [pair.public_key().exponent(), pair.public_key().modulus()]
            .map(|number| integer(number.big_endian_without_leading_zero()));
        Some(Self { public: strings(&[b"ssh-rsa", &exponent, &modulus])?, pair: Pair::Rsa(pair) })
    }

    /// The answer that holds the signature. `None` if an RSA key is asked to sign with SHA-1.
    pub fn sign(&self, Signing { data, flags, .. }: &Signing) -> Option<Vec<u8>> {
        let signature = match &self.pair {
            Pair::Ed25519(pair) => strings(&[b"ssh-ed25519", pair.sign(data).as_ref()]),
            Pair::Ecdsa(pair, name) => {
                let fixed = pair.sign(&SystemRandom::new(), data).ok()?;
                let (r, s) = fixed.as_ref().split_at(fixed.as_ref().len() / 2);
                strings(&[name.as_bytes(), &strings(&[&integer(r), &integer(s)])?])
            }
            Pair::Rsa(pair) if flags & RSA_SHA2_256 != 0 => {
                strings(&[b"rsa-sha2-256", &rsa::sign(pair, &signature::RSA_PKCS1_SHA256, data)?])
            }
            Pair::Rsa(pair) if flags & RSA_SHA2_512 != 0 => {
                strings(&[b"rsa-sha2-512", &rsa::sign(pair, &signature::RSA_PKCS1_SHA512, data)?])
            }
            Pair::Rsa(_) => None,
        };
        Some([vec![SIGNED], strings(&[&signature?])?].concat())
    }
}

/// OpenSSH's format leaves out the two reduced exponents.
fn rsa_pair(pair: &RsaKeypair) -> Option<RsaKeyPair> {
    let (public, private) = (pair.public(), pair.private());
    let [n, e, d, p, q, inverse] = [public.n(), public.e(), private.d(), private.p(), private.q(), private.iqmp()]
        .map(|number| BigUint::from_bytes_be(number.as_bytes()));
    let reduced = |prime: &BigUint| (prime.bits() > 1).then(|| &d % (prime - 1_u8));
    let (by_p, by_q) = (reduced(&p)?, reduced(&q)?);
    let [n, e, d, p, q, by_p, by_q, inverse] = [n, e, d, p, q, by_p, by_q, inverse].map(|number| number.to_bytes_be());
    let public_key = PublicKeyComponents { n, e };
    RsaKeyPair::from_components(&KeyPairComponents { public_key, d, p, q, dP: by_p, dQ: by_q, qInv: inverse }).ok()
}
