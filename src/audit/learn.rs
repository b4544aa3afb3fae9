//! Narrow rules for what was refused or asked about.

use std::collections::{BTreeMap, BTreeSet};

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use toml::Value;

use super::{Files, NOT_RECORDED, Past, kinds_of_request};
use crate::config::SourceFile;
use crate::policy::{Action, Document, MethodName, Policy, Rule, Verdict};
use crate::text::{excerpt, inert};

const MOST_RULES: usize = 500;
const MOST_LEFT_OUT: usize = 20;
/// So many ids in one place stand for any.
const ENOUGH_IDS: usize = 3;
/// What a pattern would take for syntax.
const SPECIAL: &AsciiSet = &CONTROLS.add(b'*').add(b'{').add(b'}').add(b'$').add(b':').add(b'<').add(b' ').add(b',');

/// All of a rule but its paths.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Shape {
    /// `None` for egress.
    connection: Option<String>,
    agent: String,
    host: String,
    method: String,
    /// The rule that decided.
    instead_of: String,
    /// A matcher on the body, as TOML.
    body: String,
    /// The path with `*` for each id.
    outline: String,
}

/// A policy file for all that the `log` holds, or for one agent's part of it.
pub fn learn(log: &Files, policy: &Policy, agent: Option<&str>) -> std::io::Result<String> {
    let wanted =
        |past: &Past| (past.decision != Action::Allow && agent.is_none_or(|agent| agent == past.agent)).then_some(());
    let (kinds, _) = kinds_of_request(log, wanted)?;

    let (mut shapes, mut left_out) = (BTreeMap::<Shape, (BTreeSet<String>, usize)>::new(), BTreeSet::new());
    for (past, ((), count)) in &kinds {
        match shapes_of(past, policy) {
            Ok(found) => {
                for shape in found {
                    let (paths, total) = shapes.entry(shape).or_default();
                    *total += count;
                    paths.extend((paths.len() < ENOUGH_IDS).then(|| literal(&past.path)));
                }
            }
            Err(why) if left_out.len() < MOST_LEFT_OUT => {
                left_out.insert(format!("{} {}{}: {why}", past.method, past.host, excerpt(&past.path, 100)));
            }
            Err(_) => {}
        }
    }
    let mut rules: Vec<_> = shapes.iter().collect();
    rules.sort_by_key(|(_, (_, count))| std::cmp::Reverse(*count));
    let more = rules.len().saturating_sub(MOST_RULES);
    let commented = |(shape, (paths, count)): (&Shape, &(BTreeSet<String>, usize))| {
        Some(format!("\n# Requests: {count}. In place of: {}\n{}", shape.instead_of, shape.rule(paths)?))
    };
    let rules: String = rules.into_iter().take(MOST_RULES).filter_map(commented).collect();

    let mut text = match rules.is_empty() {
        true => "# Nothing that was refused or asked about needs a rule.\n".to_owned(),
        false => format!("# An agent chose these requests. Read each rule before you save this in policies/.\n{rules}"),
    };
    text.extend((more > 0).then(|| format!("\n# {more} rarer kinds of request are left out.\n")));
    text.extend(
        left_out
            .iter()
            .map(|line| format!("\n# Left out: {}", inert(line)))
            .chain((!left_out.is_empty()).then(|| "\n".into())),
    );
    Ok(text)
}

/// The rules that would allow one request, or why there are none. Empty if it is allowed by now.
pub fn rules_for(past: &Past, policy: &Policy) -> Result<Vec<String>, &'static str> {
    let paths = BTreeSet::from([literal(&past.path)]);
    shapes_of(past, policy)?
        .iter()
        .map(|shape| shape.rule(&paths).ok_or("its path cannot be written as a rule"))
        .collect()
}

fn literal(path: &str) -> String {
    utf8_percent_encode(path, SPECIAL).to_string()
}

/// One for each thing that its body held. None if it is allowed by now.
fn shapes_of(past: &Past, policy: &Policy) -> Result<Vec<Shape>, &'static str> {
    let verdict = past.verdict(policy);
    let is_read_by_rule = matches!(verdict, Err(NOT_RECORDED));
    let (action, rule) = match verdict {
        Ok(Verdict::Allow(_)) => return Ok(Vec::new()),
        Ok(verdict) => (verdict.action(), verdict.rule().map(|rule| rule.label().to_owned())),
        Err(_) if !policy.has_agent(&past.agent) => return Ok(Vec::new()),
        Err(_) => (past.decision, past.rule.clone()),
    };
    let is_login = |id: &&String| {
        policy.subject(id).is_some_and(|subject| subject.connection.is_some()) || policy.card(id).is_ok()
    };
    let connection = past.subject.as_ref().filter(is_login).cloned();
    match (action, rule.as_deref(), &connection) {
        (_, None, _) => return Err("a switch, a grant, a resource, a guard or a gate stops it, not a rule"),
        (_, _, None) if past.subject.is_some() => return Err("it takes a secret off its list of hosts"),
        (_, Some("default"), _) | (Action::Ask, _, Some(_)) => {}
        (Action::Ask, _, None) => return Err("an egress rule asks about it; change that rule"),
        _ => return Err("a rule denies it"),
    }
    let origin = past.origin(policy).ok_or("its host cannot be read")?;
    // An egress rule in another file could come before these, which an exception cannot.
    let is_stricter = |rule: &Rule| {
        rule.action != Action::Allow
            && rule.covers_host(&origin)
            && rule.methods.iter().all(|own| own.iter().any(|own| own.0 == past.method))
    };
    if connection.is_none() && policy.egress().0.iter().any(|placed| is_stricter(&placed.rule)) {
        return Err("egress rules deny or ask on this host, so a new one must be placed by hand");
    }
    let host = origin.to_string().trim_start_matches("https://").to_owned();
    let method = past.method.parse::<MethodName>().map_err(|_| "its method is unknown")?.0;
    let is_id = |part: &str| {
        !part.is_empty()
            && (part.bytes().all(|byte| byte.is_ascii_digit())
                || (part.len() >= 16 && part.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-')))
    };
    let outline = past.path.split('/').map(|part| if is_id(part) { "*".into() } else { literal(part) });
    let outline = outline.collect::<Vec<_>>().join("/");
    let is_opaque = ["/git-receive-pack", "/graphql", "/mcp"]
        .iter()
        .any(|end| past.path.trim_end_matches('/').to_lowercase().ends_with(end));
    // Elsewhere, a body may only pose as one of those.
    let bodies = match past.operation.as_ref().filter(|_| is_opaque) {
        Some(operation) => operation
            .split(", ")
            .map(matcher)
            .collect::<Option<_>>()
            .ok_or("its operation cannot be written as a rule")?,
        None if is_opaque && method == "POST" => {
            return Err("its body was not read, so a rule would allow anything there");
        }
        None if is_read_by_rule => return Err(NOT_RECORDED),
        None => vec![String::new()],
    };
    Ok(bodies
        .into_iter()
        .map(|body| Shape {
            connection: connection.clone(),
            agent: past.agent.to_string(),
            host: host.clone(),
            method: method.clone(),
            instead_of: inert(rule.as_deref().unwrap_or_default()),
            body,
            outline: outline.clone(),
        })
        .collect())
}

fn matcher(operation: &str) -> Option<String> {
    let words: Vec<_> = operation.split(' ').collect();
    let is_plain =
        |word: &&str| !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || "_-./".contains(c));
    Some(match *words.iter().all(is_plain).then_some(&words[..])? {
        ["push", change, name] => format!("git = {{ op = \"push\", refs = [\"{name}\"], change = [\"{change}\"] }}\n"),
        [op @ ("query" | "mutation" | "subscription"), field] => {
            format!("graphql = {{ op = \"{op}\", fields = [\"{field}\"] }}\n")
        }
        ["tools/call", tool] => format!("mcp = {{ tools = [\"{tool}\"] }}\n"),
        [method] if method != "tools/call" => format!("mcp = {{ methods = [\"{method}\"] }}\n"),
        _ => return None,
    })
}

impl Shape {
    /// `None` where what an agent sent is no pattern at all.
    fn rule(&self, paths: &BTreeSet<String>) -> Option<String> {
        let Self { connection, agent, host, method, body, outline, .. } = self;
        let list = |items: Vec<&String>| Value::from(items.into_iter().cloned().collect::<Vec<_>>());
        let heading = connection
            .as_ref()
            .map_or("[[egress.rules]]".into(), |id| format!("[[exceptions]]\nconnection = {}", Value::from(&**id)));
        let paths = list(if paths.len() < ENOUGH_IDS { paths.iter().collect() } else { vec![outline] });
        let (scopes, hosts, methods) = (list(vec![&format!("agent:{agent}")]), list(vec![host]), list(vec![method]));
        let rule = format!(
            "{heading}\nscopes = {scopes}\nhosts = {hosts}\nmethods = {methods}\npaths = {paths}\n{body}action = \"allow\"\n"
        );
        SourceFile::new("", &rule).parse::<Document>().is_ok().then_some(rule)
    }
}
