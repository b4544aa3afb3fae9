//! The indexed matcher against a model that tries each rule in turn.

use http::HeaderMap;
use keyward::policy::Action;
use proptest::collection::vec;
use proptest::option::of;
use proptest::prelude::*;
use proptest::sample::select;

use crate::{decide, policy, seeded};

#[derive(Clone, Debug)]
struct Rule {
    host: Option<&'static str>,
    methods: Option<Vec<&'static str>>,
    paths: Option<Vec<Vec<&'static str>>>,
    query: Option<&'static str>,
    header: Option<&'static str>,
    action: Action,
}

#[derive(Clone, Debug)]
struct Request {
    host: &'static str,
    methods: (&'static str, Option<&'static str>),
    path: Vec<&'static str>,
    query: Vec<&'static str>,
    header: Vec<&'static str>,
}

fn method() -> impl Strategy<Value = &'static str> {
    select(&["GET", "POST", "DELETE"][..])
}

fn action() -> impl Strategy<Value = Action> {
    select(&[Action::Allow, Action::Ask, Action::Deny][..])
}

fn rule() -> impl Strategy<Value = Rule> {
    let host = select(&["a.test", "b.a.test", "*.a.test", "*.test"][..]);
    let path = vec(select(&["a", "b", "A", "*", "*", "**", "**", "a*", "*b", "a*a*", "{a,ab}"][..]), 0..4);
    let glob = || proptest::option::weighted(0.2, select(&["a", "A", "a*", "*b", "{a,b}"][..]));
    (of(host), of(vec(method(), 1..3)), proptest::option::weighted(0.8, vec(path, 1..3)), glob(), glob(), action())
        .prop_map(|(host, methods, paths, query, header, action)| Rule { host, methods, paths, query, header, action })
}

fn request() -> impl Strategy<Value = Request> {
    let word = || select(&["a", "b", "A", "ab", "aB", "aba"][..]);
    let host = select(&["a.test", "b.a.test", "ba.test"][..]);
    (
        host,
        (method(), proptest::option::weighted(0.2, method())),
        vec(word(), 0..4),
        vec(word(), 0..3),
        vec(word(), 0..3),
    )
        .prop_map(|(host, methods, path, query, header)| Request { host, methods, path, query, header })
}

fn glob(pattern: &str, text: &str) -> bool {
    if let Some(choices) = pattern.strip_prefix('{') {
        return choices.trim_end_matches('}').split(',').any(|choice| choice == text);
    }
    match pattern.split_once('*') {
        None => pattern == text,
        Some((start, rest)) => {
            text.strip_prefix(start).is_some_and(|text| (0..=text.len()).any(|at| glob(rest, &text[at..])))
        }
    }
}

fn path_matches(pattern: &[&str], path: &[&str], fits: &impl Fn(&str, &str) -> bool) -> bool {
    match pattern {
        [] => path.is_empty(),
        ["**", rest @ ..] => (0..=path.len()).any(|at| path_matches(rest, &path[at..], fits)),
        [first, rest @ ..] => !path.is_empty() && fits(first, path[0]) && path_matches(rest, &path[1..], fits),
    }
}

fn model(rules: &[Rule], default: Action, request: &Request) -> Action {
    let each = |values: &[&'static str]| {
        if values.is_empty() { vec![None] } else { values.iter().copied().map(Some).collect() }
    };
    let mut strictest = Action::Allow;
    for method in [request.methods.0].into_iter().chain(request.methods.1) {
        for query in each(&request.query) {
            for header in each(&request.header) {
                let first = rules.iter().find(|rule| {
                    let fits = |pattern: &str, text: &str| match rule.action {
                        Action::Allow => glob(pattern, text),
                        _ => glob(&pattern.to_lowercase(), &text.to_lowercase()),
                    };
                    rule.host.is_none_or(|host| glob(host, request.host))
                        && rule.methods.as_ref().is_none_or(|methods| methods.contains(&method))
                        && rule
                            .paths
                            .as_ref()
                            .is_none_or(|paths| paths.iter().any(|path| path_matches(path, &request.path, &fits)))
                        && rule.query.is_none_or(|pattern| query.is_some_and(|value| fits(pattern, value)))
                        && rule.header.is_none_or(|pattern| header.is_some_and(|value| fits(pattern, value)))
                });
                strictest = strictest.max(first.map_or(default, |rule| rule.action));
            }
        }
    }
    strictest
}

fn to_toml(rules: &[Rule], default: Action) -> String {
    let name = |action: Action| format!("{action:?}").to_lowercase();
    let mut text = format!("[connections.c]\nhosts = '*.test'\nsecret = 'KEY'\ndefault = '{}'\n", name(default));
    for rule in rules {
        let paths = rule
            .paths
            .as_ref()
            .map(|paths| paths.iter().map(|path| format!("/{}", path.join("/"))).collect::<Vec<_>>());
        let keys = [
            rule.host.map(|host| format!("hosts = '{host}'\n")),
            rule.methods.as_ref().map(|methods| format!("methods = {methods:?}\n")),
            paths.map(|paths| format!("paths = {paths:?}\n")),
            rule.query.map(|glob| format!("query.q = '{glob}'\n")),
            rule.header.map(|glob| format!("headers.X-H = '{glob}'\n")),
        ];
        text += &format!("[[connections.c.rules]]\naction = '{}'\n", name(rule.action));
        text.extend(keys.into_iter().flatten());
    }
    text
}

proptest! {
    #![proptest_config(seeded(600))]

    #[test]
    fn the_matcher_agrees_with_a_naive_model(rules in vec(rule(), 0..10), default in action(), requests in vec(request(), 20)) {
        let policy = policy(&to_toml(&rules, default));
        for request in requests {
            let mut headers = HeaderMap::new();
            let overrides = request.methods.1.iter().map(|method| ("x-http-method-override", method));
            for (name, value) in request.header.iter().map(|value| ("x-h", value)).chain(overrides) {
                headers.append(name, value.parse().unwrap());
            }
            let query: Vec<_> = request.query.iter().map(|value| format!("q={value}")).collect();
            let target = format!("/{}?{}", request.path.join("/"), query.join("&"));
            let verdict = decide(&policy, request.methods.0, request.host, &target, &headers);
            prop_assert_eq!(verdict.action(), model(&rules, default, &request), "{:?}", request);
        }
    }
}
