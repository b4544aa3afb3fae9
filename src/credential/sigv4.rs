//! AWS Signature Version 4.

use std::borrow::Cow;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use aws_lc_rs::hmac;
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::{HeaderMap, HeaderName, HeaderValue};
use percent_encoding::{AsciiSet, percent_decode_str, percent_encode};
use quick_cache::sync::Cache;
use smallvec::SmallVec;
use zeroize::Zeroizing;

use super::inject::{Headers, sensitive};
use crate::crypto::sha256;
use crate::policy::SigV4;
use crate::scrub::{SHORTEST_SCRUBBED, Scrubber, URL_ESCAPED};

const ALGORITHM: &str = "AWS4-HMAC-SHA256";
const DATE: HeaderName = HeaderName::from_static("x-amz-date");
const TOKEN: HeaderName = HeaderName::from_static("x-amz-security-token");
const PAYLOAD: HeaderName = HeaderName::from_static("x-amz-content-sha256");
const EMPTY_HASH: &str = "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855";
const SEGMENTS: &AsciiSet = &URL_ESCAPED.remove(b'/');
const CACHED_KEYS: usize = 64;

/// What a signature covers, less the headers.
pub struct Request<'a> {
    method: &'a str,
    host: &'a str,
    path: &'a str,
    query: &'a str,
    region: &'a str,
    service: &'a str,
    /// The body's SHA-256 in hex, or what stands for it. `None` until the body has been read.
    pub payload: Option<Cow<'a, str>>,
    /// S3 wants that in a header, which the client left out.
    adds_payload: bool,
}

impl<'a> Request<'a> {
    /// The error says why it cannot be signed.
    pub fn new(
        form: &'a SigV4,
        (method, host, target): (&'a str, &'a str, &'a str),
        headers: &'a HeaderMap,
        has_body: bool,
    ) -> Result<Self, &'static str> {
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let is_presigned = |name: &str| {
            ["X-Amz-Signature", "X-Amz-Credential", "AWSAccessKeyId"].iter().any(|own| own.eq_ignore_ascii_case(name))
        };
        if crate::inspect::params(query.as_bytes()).any(|(name, _)| is_presigned(&name)) {
            return Err("it is a presigned URL, which Keyward does not sign again; send a plain request");
        }
        let signature = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()).unwrap_or_default();
        if signature.starts_with("AWS4-ECDSA") {
            return Err("it is signed with SigV4A, and Keyward signs with SigV4; use a regional endpoint");
        }
        let (region, service) = scope(signature).unzip();
        let (region, service) = form
            .region
            .as_deref()
            .or(region)
            .zip(form.service.as_deref().or(service))
            .ok_or("it has no SigV4 signature that names a region and a service; sign it with the placeholders")?;
        let mut declared = headers.get_all(PAYLOAD).iter().map(|value| value.to_str().unwrap_or_default());
        let mut request = Self { method, host, path, query, region, service, payload: None, adds_payload: false };
        request.payload = match (declared.next(), declared.next()) {
            (Some(_), Some(_)) => return Err("it has two x-amz-content-sha256 headers"),
            (Some(hash), _) if hash.starts_with("STREAMING-AWS4") => {
                return Err(
                    "its body is signed chunk by chunk; turn chunked encoding or payload signing off in the client",
                );
            }
            (Some(hash), _) => Some(hash.into()),
            (None, _) => {
                request.adds_payload = request.is_s3();
                if has_body { request.is_s3().then_some("UNSIGNED-PAYLOAD".into()) } else { Some(EMPTY_HASH.into()) }
            }
        };
        Ok(request)
    }

    fn is_s3(&self) -> bool {
        ["s3", "s3express", "s3-object-lambda", "s3-outposts"].contains(&self.service)
    }

    /// S3 escapes each segment afresh. Other services merge its slashes, and escape it a second time.
    fn write_target(&self, text: &mut String) {
        if self.is_s3() {
            for segment in self.path.split('/').skip(1) {
                text.push('/');
                text.extend(percent_encode(&Cow::from(percent_decode_str(segment)), URL_ESCAPED));
            }
        } else {
            let parts = self.path.split_inclusive('/').enumerate().filter(|(at, part)| *at == 0 || *part != "/");
            text.extend(parts.flat_map(|(_, part)| percent_encode(part.as_bytes(), SEGMENTS)));
        }
        text.push('\n');
        let canonical = |part: &str| {
            percent_encode(&Cow::from(percent_decode_str(&part.replace('+', " "))), URL_ESCAPED).collect::<String>()
        };
        let pairs = self.query.split('&').filter(|pair| !pair.is_empty());
        let pairs = pairs.map(|pair| pair.split_once('=').unwrap_or((pair, "")));
        let mut pairs: Vec<_> = pairs.map(|(name, value)| (canonical(name), canonical(value))).collect();
        pairs.sort_unstable();
        for (at, (name, value)) in pairs.iter().enumerate() {
            text.extend([if at == 0 { "" } else { "&" }, name, "=", value]);
        }
    }
}

/// The region and service in `AWS4-HMAC-SHA256 Credential=KEY/DATE/REGION/SERVICE/aws4_request, ...`.
pub fn scope(signature: &str) -> Option<(&str, &str)> {
    let credential =
        signature.strip_prefix(ALGORITHM)?.split(',').find_map(|part| part.trim().strip_prefix("Credential="))?;
    let mut parts = credential.strip_suffix("/aws4_request")?.rsplit('/');
    let (service, region) = (parts.next()?, parts.next()?);
    (SigV4::is_name(region) && SigV4::is_name(service)).then_some((region, service))
}

pub struct Signer {
    key_id: String,
    key: Zeroizing<String>,
    token: Option<Option<HeaderValue>>,
    /// By date, region and service.
    derived: Cache<String, Arc<hmac::Key>>,
    pub(super) scrubber: Arc<Scrubber>,
}

impl Signer {
    pub fn new(key_id: &str, key: &str, token: Option<&str>) -> Self {
        // S3's errors spell the signed headers out in hex too.
        let spelled = token.map(|token| Vec::from_iter(token.bytes().map(|byte| format!("{byte:02x}"))).join(" "));
        let sought = [key_id].into_iter().chain(token).chain(spelled.as_deref());
        let sought: Vec<_> = sought.filter(|text| text.len() >= SHORTEST_SCRUBBED).map(String::from).collect();
        Self {
            key_id: key_id.into(),
            key: format!("AWS4{key}").into(),
            token: token.map(|token| sensitive(token.into())),
            derived: Cache::new(CACHED_KEYS),
            scrubber: Scrubber::new(key, &sought).into(),
        }
    }

    /// The headers to add to those `passed_on`. `None` if a key cannot be sent in a header.
    pub fn sign<'h>(
        &self,
        request: &Request,
        passed_on: impl Iterator<Item = (&'h HeaderName, &'h HeaderValue)>,
        now: i64,
    ) -> Option<Headers> {
        let mut time =
            humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_millis(now.try_into().ok()?)).to_string();
        time.retain(|c| c != '-' && c != ':');
        let payload = request.payload.as_deref()?;
        let mut added = Headers::with_capacity(4);
        added.push((DATE, HeaderValue::try_from(&time).ok()?));
        if request.adds_payload {
            added.push((PAYLOAD, HeaderValue::try_from(payload).ok()?));
        }
        if let Some(token) = &self.token {
            added.push((TOKEN, token.clone()?));
        }

        let mut signed = SmallVec::<[_; 12]>::new();
        let is_signed =
            |name: &HeaderName| name.as_str().starts_with("x-amz-") || name == CONTENT_TYPE || name == "content-md5";
        signed.extend(
            passed_on.filter(|(name, _)| is_signed(name)).map(|(name, value)| (name.as_str(), value.as_bytes())),
        );
        signed.extend(added.iter().map(|(name, value)| (name.as_str(), value.as_bytes())));
        signed.push(("host", request.host.as_bytes()));
        signed.sort_by_key(|(name, _)| *name);
        let (canonical, names) = canonical_request(request, &signed, payload);
        drop(signed);

        let scope = [time.get(..8)?, "/", request.region, "/", request.service, "/aws4_request"].concat();
        let mut digits = [0; 64];
        let to_sign = [ALGORITHM, "\n", &time, "\n", &scope, "\n", hex_of(&sha256(canonical), &mut digits)?].concat();
        let signature = hmac::sign(&self.key_for(&scope), to_sign.as_bytes());
        let signature = hex_of(signature.as_ref(), &mut digits)?;
        let header = [
            ALGORITHM,
            " Credential=",
            &self.key_id,
            "/",
            &scope,
            ", SignedHeaders=",
            &names,
            ", Signature=",
            signature,
        ];
        added.push((AUTHORIZATION, sensitive(header.concat())?));
        Some(added)
    }

    fn key_for(&self, scope: &str) -> Arc<hmac::Key> {
        let derive = || {
            let key = |bytes: &[u8]| hmac::Key::new(hmac::HMAC_SHA256, bytes);
            let next = |own: hmac::Key, part: &str| key(hmac::sign(&own, part.as_bytes()).as_ref());
            Ok::<_, Infallible>(Arc::new(scope.split('/').fold(key(self.key.as_bytes()), next)))
        };
        let Ok(key) = self.derived.get_or_insert_with(scope, derive);
        key
    }
}

/// With the names of the `signed` headers, which come sorted.
fn canonical_request(request: &Request, signed: &[(&str, &[u8])], payload: &str) -> (Vec<u8>, String) {
    let (mut text, mut names) = (String::with_capacity(1024), String::with_capacity(128));
    text.extend([request.method, "\n"]);
    request.write_target(&mut text);
    let (mut text, mut last) = (text.into_bytes(), "");
    for (name, value) in signed {
        if std::mem::replace(&mut last, name) == *name {
            text.push(b',');
        } else {
            names.extend([if names.is_empty() { "" } else { ";" }, name]);
            ["\n", name, ":"].iter().for_each(|part| text.extend_from_slice(part.as_bytes()));
        }
        for (at, word) in value.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty()).enumerate() {
            text.extend((at > 0).then_some(b' '));
            text.extend_from_slice(word);
        }
    }
    ["\n\n", &names, "\n", payload].iter().for_each(|part| text.extend_from_slice(part.as_bytes()));
    (text, names)
}

fn hex_of<'a>(digest: &[u8], digits: &'a mut [u8; 64]) -> Option<&'a str> {
    hex::encode_to_slice(digest, digits).ok()?;
    str::from_utf8(digits).ok()
}
