//! RSA keys in PEM, and the JWTs that they sign.

use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{RSA_PKCS1_SHA256, RsaEncoding, RsaKeyPair};
use base64::prelude::*;
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;
use serde_json::{Value, json};

use super::Fault;

/// A key on one line, as variables often hold it, has `\n` for each line end. Neither can be part of base64.
pub fn unfolded(pem: &str) -> zeroize::Zeroizing<String> {
    zeroize::Zeroizing::new(pem.replace("\\n", "\n").lines().flat_map(|line| [line.trim(), "\n"]).collect())
}

pub fn from_pem(pem: &str) -> Option<RsaKeyPair> {
    match PrivateKeyDer::from_pem_slice(unfolded(pem).as_bytes()).ok()? {
        PrivateKeyDer::Pkcs1(key) => RsaKeyPair::from_der(key.secret_pkcs1_der()).ok(),
        key => RsaKeyPair::from_pkcs8(key.secret_der()).ok(),
    }
}

pub fn sign(key: &RsaKeyPair, padding: &'static dyn RsaEncoding, message: &[u8]) -> Option<Vec<u8>> {
    let mut signature = vec![0; key.public_modulus_len()];
    key.sign(padding, &SystemRandom::new(), message, &mut signature).ok().map(|()| signature)
}

pub fn signer(pem: &str) -> Result<RsaKeyPair, Fault> {
    from_pem(pem).ok_or_else(|| Fault::of_value("holds no RSA private key in PEM, without a passphrase"))
}

pub fn jwt(pem: &str, key_id: Option<&str>, claims: &Value) -> Result<String, Fault> {
    let header =
        key_id.map_or(json!({ "alg": "RS256", "typ": "JWT" }), |id| json!({ "alg": "RS256", "typ": "JWT", "kid": id }));
    let signed = [&header, claims].map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
    let signature =
        sign(&signer(pem)?, &RSA_PKCS1_SHA256, signed.as_bytes()).ok_or_else(|| Fault::of_value("cannot sign"))?;
    Ok(format!("{signed}.{}", BASE64_URL_SAFE_NO_PAD.encode(signature)))
}
