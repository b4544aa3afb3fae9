//! Invariants, tried on many generated inputs. The seed is fixed, so a failure repeats.

mod bodies;
mod dotenv;
mod errors;
mod git;
mod graphql;
mod json;
mod mcp;
mod paths;
mod posing;
mod recompiling;
mod rules;
mod scopes;
mod scrubbing;
mod signing;
mod warnings;

use http::HeaderMap;
use keyward::config::SourceFile;
use keyward::net::{Origin, Scheme};
use keyward::policy::{Facts, Policy, Verdict};
use proptest::test_runner::{Config, RngSeed};

fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(0x6b65_7977), failure_persistence: None, ..Config::default() }
}

fn policy(text: &str) -> Policy {
    Policy::compile(&[SourceFile::new("main.toml", text)]).unwrap_or_else(|problem| panic!("{problem}"))
}

fn decide(policy: &Policy, method: &str, host: &str, target: &str, headers: &HeaderMap) -> Verdict {
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    let origin = &Origin::parse(Scheme::Https, host).unwrap();
    policy.reach("default").unwrap().decide(Facts {
        narrowed: None,
        method,
        origin,
        path,
        query,
        headers,
        form: Some(&Vec::new()),
        body: &Default::default(),
    })
}
