//! `keyward check --replay`.

use std::sync::Arc;

use anyhow::Result;
use serde_json::{Value, json};

use super::table::table;
use crate::audit::{self, Past, kinds_of_request};
use crate::home::Home;
use crate::policy::{Action, Fields, Placed, Policy, with};

const MOST_SHOWN: usize = 200;

/// The verdict now and its rule, or why there is none.
type Outcome = Result<(Action, Option<Arc<Placed>>), &'static str>;

/// One half of the report.
struct Listed {
    requests: usize,
    items: Vec<Fields>,
    text: String,
}

/// For programs, and for people.
pub fn report(home: &Home, policy: &Policy) -> Result<(Value, String)> {
    let differs = |past: &Past| match past.verdict(policy) {
        Ok(verdict) if verdict.action() == past.decision => None,
        outcome => Some(outcome.map(|verdict| (verdict.action(), verdict.rule().cloned()))),
    };
    let (kinds, total) = kinds_of_request(&audit::Files::of(home), differs)?;
    let (changed, unjudged) = kinds.iter().partition(|(_, (outcome, _))| outcome.is_ok());
    let changed = list("Would now get another verdict", changed);
    let unjudged = list("Cannot be judged from their records", unjudged);
    let text = format!(
        "{}{}\nOf {total} recorded requests, {} would get another verdict, and {} cannot be judged.\n",
        changed.text, unjudged.text, changed.requests, unjudged.requests
    );
    let report = json!({
        "requests": total, "changedCount": changed.requests, "unjudgedCount": unjudged.requests,
        "changed": changed.items, "unjudged": unjudged.items,
    });
    Ok((report, text))
}

/// The most frequent first.
fn list(title: &str, mut kinds: Vec<(&Past, &(Outcome, usize))>) -> Listed {
    kinds.sort_by_key(|(_, (_, count))| std::cmp::Reverse(*count));
    let (mut rows, mut items) = (Vec::new(), Vec::new());
    for (past, (outcome, count)) in kinds.iter().take(MOST_SHOWN) {
        let (now, said) = describe(outcome);
        let request = format!("{} {}{}", past.method, past.host, past.path);
        items.push(with(json!(past).as_object(), [("count", json!(count)), ("now", now)]));
        rows.push([count.to_string(), past.agent.to_string(), request, past.decision.to_string(), said]);
    }
    let mut text = String::new();
    if !rows.is_empty() {
        text = format!("\n{title}:\n{}", table(["COUNT", "AGENT", "REQUEST", "WAS", "NOW"], rows));
        text.extend((kinds.len() > MOST_SHOWN).then(|| format!("and {} more kinds\n", kinds.len() - MOST_SHOWN)));
    }
    Listed { requests: kinds.iter().map(|(_, (_, count))| count).sum(), items, text }
}

fn describe(outcome: &Outcome) -> (Value, String) {
    match outcome {
        Ok((now, Some(rule))) => {
            (json!({ "decision": now, "rule": rule.label() }), format!("{now}, by {}", rule.describe()))
        }
        Ok((now, None)) => (json!({ "decision": now, "rule": null }), now.to_string()),
        Err(why) => (json!({ "why": why }), why.to_string()),
    }
}
