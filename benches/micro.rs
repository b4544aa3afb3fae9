//! The three costs that are Keyward's own: deciding, scrubbing and minting a certificate.

use std::hint::black_box;
use std::sync::Arc;

use bytes::Bytes;
use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use http::{HeaderMap, HeaderValue};
use keyward::config::SourceFile;
use keyward::net::{Authority, Origin, Scheme, StoredAuthority};
use keyward::policy::{Action, Facts, Policy};
use keyward::scrub::{Scrubber, Sieve};

const SECRET: &str = "sk-bench-7Qw2Zr9LmXv4Tb8NcY1pHd6KfJ3sGa5UeR0o";

fn policy_file(rules: usize) -> [SourceFile; 1] {
    let denials: String = (1..rules).map(|n| format!("{{ paths = '/v1/*/part{n}/**', action = 'deny' }},\n")).collect();
    let rules = format!("[{denials}{{ methods = 'GET', paths = '/v1/**', action = 'allow' }}]");
    [SourceFile::new("main.toml", format!("[connections.api]\nhosts = 'api.test'\nsecret = 'KEY'\nrules = {rules}"))]
}

fn decide(criterion: &mut Criterion) {
    let (origin, form) = (&Origin::parse(Scheme::Https, "api.test").unwrap(), Vec::new());
    let fields = [("user-agent", "bench/1.0"), ("accept", "*/*"), ("authorization", "Bearer keyward_api_placeholder")];
    let headers: &HeaderMap =
        &fields.iter().map(|(name, value)| (name.parse().unwrap(), HeaderValue::from_static(value))).collect();
    for rules in [200, 10_000] {
        let policy = Policy::compile(&policy_file(rules)).unwrap();
        for (kind, path) in [("plain", "/v1/charges/ch_1/refunds"), ("escaped", "/v1/charges/a%2Fb;v=1/refunds")] {
            let facts = Facts {
                narrowed: None,
                method: "GET",
                origin,
                path,
                query: "",
                headers,
                form: Some(&form),
                body: &Default::default(),
            };
            assert_eq!(policy.reach("default").unwrap().decide(facts).action(), Action::Allow);
            criterion.bench_function(&format!("decide/{rules} rules/{kind}"), |bencher| {
                bencher.iter(|| policy.reach("default").unwrap().decide(black_box(facts)))
            });
        }
    }
    let file = policy_file(10_000);
    criterion.bench_function("load/10000 rules", |bencher| bencher.iter(|| Policy::compile(&file).unwrap()));
}

fn scrub(criterion: &mut Criterion) {
    let mut random = fastrand::Rng::with_seed(1);
    let scrubber = Arc::new(Scrubber::new(SECRET, &[]));
    let binary: Bytes = (0..256 << 10).map(|_| random.u8(..)).collect();
    let letters: Bytes = (0..256 << 10).map(|_| random.alphanumeric() as u8).collect();
    let mut group = criterion.benchmark_group("scrub");
    for (kind, chunk) in [("1 KiB", letters.slice(..1024)), ("letters", letters), ("binary", binary)] {
        let mut sieve = Sieve::new(scrubber.clone(), None);
        let mut pass = || sieve.push(chunk.clone()).map(|()| sieve.pop());
        group.throughput(Throughput::Bytes(chunk.len() as u64)).bench_function(kind, |bencher| bencher.iter(&mut pass));
    }
}

fn mint(criterion: &mut Criterion) {
    let authority = Authority::new(&StoredAuthority::generate().unwrap(), None).unwrap();
    let mut hosts = (0_u64..).map(|n| Origin::parse(Scheme::Https, &format!("h{n}.test")).unwrap());
    criterion
        .bench_function("mint", |bencher| bencher.iter(|| authority.server_config(&hosts.next().unwrap()).unwrap()));
}

criterion_group!(benches, decide, scrub, mint);
criterion_main!(benches);
