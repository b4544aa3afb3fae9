//! Wherever a response is split, the secret does not get through, and all else does.

use std::io::Write;
use std::sync::Arc;

use base64::prelude::*;
use bytes::Bytes;
use keyward::scrub::{Coding, Cut, Scrubber, Sieve};
use memchr::memmem;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use crate::seeded;

const SECRET: &str = "sk[a-zA-Z0-9/+=&\"\\\\ é-]{12,40}[A-Z]";

fn text() -> impl Strategy<Value = String> {
    "[a-j \n]{0,600}"
}

fn sizes() -> impl Strategy<Value = Vec<usize>> {
    vec(prop_oneof![1..4_usize, 1..400_usize], 1..8)
}

fn coding() -> impl Strategy<Value = Coding> {
    select(&[Coding::Gzip, Coding::Deflate, Coding::Brotli, Coding::Zstd][..])
}

fn echo(secret: &str, form: u8) -> String {
    let escaped = |hex: fn(u8) -> String| {
        let byte =
            |byte: u8| if byte.is_ascii_alphanumeric() || byte == b'-' { char::from(byte).into() } else { hex(byte) };
        secret.bytes().map(byte).collect()
    };
    let json = serde_json::to_string(secret).unwrap();
    match form {
        0 => secret.into(),
        1 => escaped(|byte| format!("%{byte:02X}")),
        2 => escaped(|byte| format!("%{byte:02x}")),
        3 => json,
        4 => json.replace('/', "\\/"),
        5..8 => BASE64_STANDARD.encode(format!("{}{secret}!", "x".repeat(form.into()))),
        _ => BASE64_URL_SAFE.encode(format!("{}{secret}", "x".repeat(form.into()))),
    }
}

/// Flushed after each part, as a streaming origin would.
fn compress(coding: Coding, parts: &[&[u8]]) -> Vec<u8> {
    let (mut packed, level) = (Vec::new(), flate2::Compression::default());
    let mut encoder: Box<dyn Write> = match coding {
        Coding::Gzip => Box::new(flate2::write::GzEncoder::new(&mut packed, level)),
        Coding::Deflate => Box::new(flate2::write::ZlibEncoder::new(&mut packed, level)),
        Coding::Brotli => Box::new(brotli::CompressorWriter::new(&mut packed, 4096, 1, 18)),
        Coding::Zstd => Box::new(zstd::Encoder::new(&mut packed, 1).unwrap().auto_finish()),
    };
    parts.iter().for_each(|part| encoder.write_all(part).and_then(|()| encoder.flush()).unwrap());
    drop(encoder);
    packed
}

/// What has come out after each chunk, and how the stream ended.
fn sift(secret: &str, coding: Option<Coding>, body: &[u8], sizes: &[usize]) -> (Vec<Vec<u8>>, Result<(), Cut>) {
    let mut sieve = Sieve::new(Arc::new(Scrubber::new(secret, &[])), coding);
    let (mut rest, mut steps) = (Bytes::copy_from_slice(body), Vec::new());
    let mut run = || {
        for size in sizes.iter().cycle() {
            let ended = rest.is_empty();
            if ended {
                sieve.finish()?
            } else {
                sieve.push(rest.split_to(rest.len().min(*size)))?
            }
            while sieve.is_busy() {
                sieve.work()?;
            }
            steps.push(std::iter::from_fn(|| sieve.pop()).flatten().collect());
            if ended {
                break;
            }
        }
        Ok(())
    };
    let ended = run();
    (steps, ended)
}

proptest! {
    #![proptest_config(seeded(400))]

    #[test]
    fn no_split_lets_the_secret_through(secret in SECRET, form in 0..11_u8, before in text(), after in text(), sizes in sizes()) {
        let echo = echo(&secret, form);
        let body = format!("{before}{echo}{after}{echo}");
        let (steps, ended) = sift(&secret, None, body.as_bytes(), &sizes);
        let output = steps.concat();
        prop_assert_eq!(ended, Ok(()));
        prop_assert!(output.starts_with(before.as_bytes()) && output.len() == body.len());
        prop_assert_eq!(&output[before.len() + echo.len()..][..after.len()], after.as_bytes());
        prop_assert!(memchr::memchr_iter(b'*', &output).count() >= 2 * secret.len());
        prop_assert_eq!(memmem::find(&output, echo.as_bytes()), None);
    }

    #[test]
    fn a_clean_response_is_unchanged(secret in SECRET, parts in (text(), text()), coding in proptest::option::of(coding()), sizes in sizes()) {
        // All but the secret's last byte, which must not be mistaken for it.
        let parts = [parts.0.as_bytes(), &secret.as_bytes()[..secret.len() - 1], parts.1.as_bytes()];
        let body = coding.map_or(parts.concat(), |coding| compress(coding, &parts));
        let (steps, ended) = sift(&secret, coding, &body, &sizes);
        prop_assert_eq!((steps.concat(), ended), (body, Ok(())));
    }

    #[test]
    fn a_compressed_stream_is_cut_before_the_secret_starts(secret in SECRET, before in text(), split in 0..12_usize, coding in coding(), sizes in sizes()) {
        let (start, end) = secret.as_bytes().split_at(split);
        let body = compress(coding, &[before.as_bytes(), start, end, b"more"]);
        let (steps, ended) = sift(&secret, Some(coding), &body, &sizes);
        prop_assert_eq!(ended, Err(Cut::Secret));
        let (output, mut text) = (steps.concat(), vec![0; 4096]);
        let length = keyward::scrub::Decoder::new(coding).decode(&mut &output[..], &mut text).unwrap();
        prop_assert!(before.as_bytes().starts_with(&text[..length]));
        prop_assert_eq!(memmem::find(&output, end), None);
    }

    #[test]
    fn what_is_held_back_says_nothing_about_the_secret(tail in "[a-z]{20}", guessed in 0..20_usize, before in text(), sizes in sizes()) {
        let body = format!("{before}sk{}", &tail[..guessed]);
        let releases = |secret: String| sift(&secret, None, body.as_bytes(), &sizes).0;
        prop_assert_eq!(releases(format!("sk{tail}")), releases(format!("Z/{}", "+".repeat(20))));
    }

    #[test]
    fn a_secret_in_a_later_member_is_found(secret in SECRET, coding in select(&[Coding::Gzip, Coding::Zstd][..]), sizes in sizes()) {
        let body = [compress(coding, &[b"clean\n"]), compress(coding, &[secret.as_bytes()])].concat();
        prop_assert_eq!(sift(&secret, Some(coding), &body, &sizes).1, Err(Cut::Secret));
    }
}

#[test]
fn a_large_compressed_body_is_decoded_a_piece_at_a_time() {
    for coding in [Coding::Gzip, Coding::Brotli, Coding::Zstd] {
        let body = compress(coding, &[&vec![b'a'; 4 << 20], b"sk-secret-value"]);
        let mut sieve = Sieve::new(Arc::new(Scrubber::new("sk-secret-value", &[])), Some(coding));
        sieve.push(body.into()).unwrap();
        let turns = std::iter::from_fn(|| sieve.is_busy().then(|| sieve.work())).collect::<Vec<_>>();
        assert!(turns.len() >= 16 && turns.last() == Some(&Err(Cut::Secret)), "{coding:?}: {turns:?}");
    }
}

#[test]
fn padding_that_decodes_to_nothing_does_not_pile_up() {
    let skippable_frame = [&[0x50, 0x2a, 0x4d, 0x18, 0, 0, 0, 1][..], &vec![0; 8 << 20]].concat();
    assert_eq!(sift("sk-secret-value", Some(Coding::Zstd), &skippable_frame, &[64 << 10]).1, Err(Cut::Unreadable));
}
