//! SigV4 against AWS's own signer, and the SSH agent's parser against any bytes.

use std::time::{Duration, UNIX_EPOCH};

use aws_credential_types::Credentials;
use aws_sigv4::http_request::{
    PayloadChecksumKind, PercentEncodingMode, SignableBody, SignableRequest, SigningSettings, UriPathNormalizationMode,
    sign,
};
use aws_sigv4::sign::v4;
use http::{HeaderMap, HeaderName};
use keyward::credential::{sigv4, ssh};
use keyward::policy::SigV4;
use proptest::collection::vec;
use proptest::prelude::*;

use crate::seeded;

const HOST: &str = "bucket.aws.test:8443";
const KEYS: [&str; 2] = ["AKIAOFNOACCOUNT", "not/a+real/key"];
const SEGMENT: &str = "([a-zA-Z0-9_~-]|%20|%2B|%2F|%C3%A9){0,4}";
const PARAMETER: &str = "([abAB0_~.*:/-]|%20|%2b|%3D|\\+|%C3%A9){1,3}(=([abAB0=,]|%26|\\+){0,3})?";

fn aws_signature(
    target: &str,
    fields: &[(String, String)],
    (service, token): (&str, Option<&str>),
    now: u64,
) -> String {
    let mut settings = SigningSettings::default();
    if service == "s3" {
        settings.percent_encoding_mode = PercentEncodingMode::Single;
        settings.uri_path_normalization_mode = UriPathNormalizationMode::Disabled;
        settings.payload_checksum_kind = PayloadChecksumKind::XAmzSha256;
    }
    let identity = Credentials::new(KEYS[0], KEYS[1], token.map(String::from), None, "test").into();
    let params = v4::SigningParams::builder().identity(&identity).region("eu-west-1").name(service);
    let params = params.time(UNIX_EPOCH + Duration::from_secs(now)).settings(settings).build().unwrap().into();
    let fields = fields.iter().map(|(name, value)| (&**name, &**value));
    let request = SignableRequest::new("GET", format!("https://{HOST}{target}"), fields, SignableBody::Bytes(&[]));
    let signed = sign(request.unwrap(), &params).unwrap().into_parts().0;
    signed.headers().find(|(name, _)| *name == "authorization").unwrap().1.into()
}

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn a_signature_is_the_one_that_aws_makes(
        segments in vec(SEGMENT, 0..5),
        parameters in vec(PARAMETER, 0..4),
        fields in vec(("x-amz-meta-[ab]|x-amz-meta-a-b|content-type", "[a-c,] {0,3}[a-c]"), 0..4),
        service in prop::sample::select(&["s3", "sts", "s3tables"]),
        token in prop::option::of("[A-Za-z0-9/+]{20}="),
        now in 1_700_000_000_u64..4_000_000_000,
    ) {
        let target = format!("/{}?{}", segments.join("/"), parameters.join("&"));
        let headers: HeaderMap =
            fields.iter().map(|(name, value)| (name.parse::<HeaderName>().unwrap(), value.parse().unwrap())).collect();
        let form = SigV4 { region: Some("eu-west-1".into()), service: Some(service.into()) };
        let request = sigv4::Request::new(&form, ("GET", HOST, &target), &headers, false).unwrap();
        let added = sigv4::Signer::new(KEYS[0], KEYS[1], token.as_deref()).sign(&request, headers.iter(), now as i64 * 1000);
        let own = added.unwrap().into_iter().find(|(name, _)| name == "authorization").unwrap().1;
        prop_assert_eq!(own.to_str().unwrap(), aws_signature(&target, &fields, (service, token.as_deref()), now));
    }

    #[test]
    fn only_a_whole_request_to_sign_is_taken_and_its_purpose_is_plain_text(
        key in vec(any::<u8>(), 0..40),
        user in vec(any::<u8>(), 0..200),
        cut in any::<prop::sample::Index>(),
    ) {
        let string = |bytes: &[u8]| [&(bytes.len() as u32).to_be_bytes(), bytes].concat();
        let data = [string(b"session"), vec![50], string(&user), string(b"ssh-connection")].concat();
        let message = [vec![13], string(&key), string(&data), vec![0; 4]].concat();
        let Some(ssh::Request::Sign(signing)) = ssh::Request::parse(&message) else { panic!("not parsed") };
        prop_assert_eq!((&signing.public_key, signing.user()), (&key, Some(&*user)));
        prop_assert!(signing.purpose().starts_with("log in as ") && !signing.purpose().contains(char::is_control));
        prop_assert!(ssh::Request::parse(&message[..cut.index(message.len())]).is_none());
        prop_assert!(ssh::Request::parse(&[&message[..], &[0]].concat()).is_none());
    }
}
