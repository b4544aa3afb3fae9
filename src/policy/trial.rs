//! Policy tests: requests that are judged and never sent.

use std::str::FromStr;

use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderName, HeaderValue};
use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::Deserialize;

use super::compile::Entry;
use super::document::Service;
use super::recipe::Recipe;
use super::rule::MethodName;
use super::{
    Action, Denial, Facts, FormScanner, Narrowed, Overlay, Policy, Reach, Scope, Section, Step, Vars, Verdict,
};
use crate::config::{Name, Problem, Size, SourceFile, Spanned, Text};
use crate::inspect::{Inspection, may_be_form};
use crate::net::Url;

/// Part of the complaint about one.
pub const FAILED_TEST: &str = "but the verdict is";

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Test {
    agent: Option<Name>,
    /// For a connector's own test.
    vars: Option<Vars>,
    request: Text<RequestLine>,
    #[serde(default)]
    headers: IndexMap<Text<HeaderName>, Text<HeaderValue>>,
    #[serde(default)]
    body: String,
    expect: Action,
    /// The name of the rule that must decide.
    rule: Option<String>,
}

struct RequestLine(MethodName, Url);

impl FromStr for RequestLine {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (method, url) = text
            .split_once(char::is_whitespace)
            .ok_or("expected a method and a URL, such as \"GET https://api.example.com/v1/things\"")?;
        Ok(Self(method.parse()?, url.trim().parse()?))
    }
}

/// A request that is judged and not sent.
pub struct Sample<'a> {
    pub method: &'a str,
    pub url: &'a Url,
    pub headers: &'a HeaderMap,
    /// As it would be sent.
    pub body: &'a [u8],
}

impl Sample<'_> {
    /// As the proxy does: first without the body, and then with as much as the verdict needs.
    pub fn judge(&self, reach: &Reach, narrowed: Option<&Narrowed>, limit: Size) -> (Verdict, Vec<Step>) {
        let Self { method, url, headers, body } = *self;
        // Whoever types JSON here means a client that labels it.
        let mut headers = headers.clone();
        if matches!(body.trim_ascii_start().first(), Some(b'{' | b'[')) {
            headers.entry(CONTENT_TYPE).or_insert(HeaderValue::from_static("application/json"));
        }
        let headers = &headers;
        let (origin, path, query) = (&url.origin, url.path.path(), url.path.query().unwrap_or_default());
        let (mut form, mut inspection) =
            ((body.is_empty() || !may_be_form(method, headers)).then(Vec::new), Inspection::default());
        loop {
            let facts =
                Facts { narrowed, method, origin, path, query, headers, form: form.as_ref(), body: &inspection };
            match reach.explain(facts) {
                (Verdict::NeedsForm(fields), _) => {
                    let mut scanner = FormScanner::new(fields, body.starts_with(b"--"));
                    scanner.feed(body);
                    scanner.finish();
                    form = Some(scanner.found);
                }
                (Verdict::NeedsBody(need, own), steps) => {
                    match Inspection::read(need, body, headers, own.unwrap_or(limit)) {
                        Ok(read) => inspection = read,
                        Err(refusal) => return (Verdict::Deny(Denial { refusal, subject: None, rule: None }), steps),
                    }
                }
                explained => return explained,
            }
        }
    }
}

impl Test {
    fn run(&self, reach: &Reach) -> Result<(), String> {
        let RequestLine(MethodName(method), url) = &self.request.0;
        let headers: HeaderMap = self.headers.iter().map(|(name, value)| (name.0.clone(), value.0.clone())).collect();
        let sample = Sample { method, url, headers: &headers, body: self.body.as_bytes() };
        let (verdict, _) = sample.judge(reach, None, Size(usize::MAX));

        let rule = verdict.rule();
        let is_by_rule = self.rule.as_ref().is_none_or(|name| rule.is_some_and(|rule| rule.label() == name));
        if verdict.action() == self.expect && is_by_rule {
            return Ok(());
        }
        let grounds = match (rule, &verdict) {
            (Some(rule), _) => format!(" by {}", rule.describe()),
            (None, Verdict::Deny(denial)) => format!(" ({})", denial.refusal),
            (None, _) => String::new(),
        };
        let by_rule = self.rule.as_ref().map(|name| format!(" by `{name}`")).unwrap_or_default();
        let (expect, found) = (self.expect, verdict.action());
        Err(format!("the test of {method} {url} expects {expect}{by_rule}, {FAILED_TEST} {found}{grounds}"))
    }
}

impl Policy {
    pub(super) fn run_test(&self, file: &SourceFile, written: &Spanned<Test>) -> Result<(), Problem> {
        let test = written.get_ref();
        let agent = test.agent.as_deref().unwrap_or("default");
        let outcome = match self.reach(agent) {
            _ if test.vars.is_some() => Err("`vars` is for a connector's own tests".into()),
            Some(reach) => test.run(&reach),
            None => Scope::at(Section::Agents, agent).map_or(Ok(()), |scope| self.scopes.get(&scope).map(drop)),
        };
        outcome.map_err(|fault| file.problem(written.span(), fault))
    }

    /// Each is judged as if a login to this connector were the whole policy.
    pub(super) fn run_connector_tests(connector: &Entry<Service>) -> Result<(), Problem> {
        for written in &connector.table.tests {
            let (test, nothing, mut overlay) = (written.get_ref(), Self::compile(&[])?, Overlay::default());
            let login = Recipe::of_connector(connector.clone(), Some("KEY".into())).with_vars(test.vars.as_ref());
            overlay.level.declare(&login.build()?.into());
            let outcome = match nothing.reach("default").filter(|_| test.agent.is_none()) {
                Some(reach) => test.run(&reach.under(&overlay)),
                None => Err("a connector's own test has no `agent`".into()),
            };
            outcome.map_err(|fault| connector.file.problem(written.span(), fault))?;
        }
        Ok(())
    }
}
