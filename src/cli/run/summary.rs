//! What `keyward run` says once the command has ended.

use std::fs::File;

use indexmap::IndexSet;
use serde_json::json;

use crate::admin::Counted;
use crate::home::Home;
use crate::lease::Refused;
use crate::policy::{Additions, Card};
use crate::text::inert;

const MOST_NAMED: usize = 5;

/// One line, and only if something was refused.
pub fn print(refused: &[Counted]) {
    let total = match refused.iter().map(|kind| kind.count).sum() {
        0_u64 => return,
        1 => "1 request was".into(),
        total => format!("{total} requests were"),
    };
    let named = || refused.iter().take(MOST_NAMED);
    let mut kinds: Vec<_> = named().map(describe).collect();
    kinds.extend((refused.len() > MOST_NAMED).then(|| "and more".into()));
    let remedies: Vec<_> = named().filter_map(remedy).collect::<IndexSet<_>>().into_iter().collect();
    let remedies = if remedies.is_empty() { String::new() } else { format!(" To allow: {}.", remedies.join("; ")) };
    eprintln!("keyward: {}", inert(&format!("{total} refused: {}.{remedies}", kinds.join(", "))));
}

fn describe(Counted { kind: Refused { error, host, rule, subject }, count, .. }: &Counted) -> String {
    let grounds = match (&**error, rule.as_deref()) {
        ("denied", None | Some("default")) => String::new(),
        ("denied", Some(rule)) => format!(" by the rule {rule}"),
        (error, _) => format!(" ({error})"),
    };
    match (host.as_deref().unwrap_or("other hosts"), subject) {
        (host, Some(key)) if host.ends_with(crate::proxy::INTERNAL_HOST) => {
            format!("{count} to sign with {key}{grounds}")
        }
        (host, _) => format!("{count} to {host}{grounds}"),
    }
}

fn remedy(Counted { kind: Refused { error, host, subject, rule }, connector, .. }: &Counted) -> Option<String> {
    Some(match (&**error, subject, rule.as_deref(), connector) {
        ("denied", None, Some("default"), Some(connector)) => format!("--connect {connector}"),
        ("denied", None, Some("default"), None) => format!("--allow {}", host.as_ref()?),
        ("denied", Some(subject), Some(_), _) => format!("change the vars or rules of {subject}"),
        ("denied", None, Some(_), _) => "change the egress rules in your policy".into(),
        ("approval_pending", ..) => "answer with `keyward approvals --watch` in another terminal".into(),
        ("nobody_to_ask", ..) => "leave out --unattended".into(),
        ("not_granted", ..) => "grant the secret or connection to the agent".into(),
        ("address_blocked", ..) => "add its address to `allow_private` in keyward.toml".into(),
        ("secret_unavailable", ..) => "set the secret that `keyward check` names".into(),
        _ => return None,
    })
}

/// The first time that a command is given something, shows the policy that gives the same for good.
pub fn greet(home: &Home, additions: &Additions, in_policy: &[String], cards: &[Card]) {
    let mut additions = additions.clone();
    additions.connect.retain(|connector, _| !in_policy.contains(connector));
    if additions.connect.is_empty() && additions.allow.is_empty() || File::create_new(home.state("greeted")).is_err() {
        return;
    }
    let (mut tables, mut sources, mut switches) = (Vec::new(), IndexSet::new(), Vec::new());
    for (connector, variable) in &additions.connect {
        let vars = additions.vars.get(connector).into_iter().flat_map(|vars| &vars.0);
        let vars: String = vars.map(|(name, values)| format!("vars.{name} = {}\n", json!(values))).collect();
        if variable.is_none() && vars.is_empty() {
            switches.push(format!("{connector} = true"));
            continue;
        }
        let secret = variable.as_ref().map(|variable| format!("secret = \"{variable}\"\n")).unwrap_or_default();
        tables.push(format!("[connections.{connector}]\nconnector = \"{connector}\"\n{secret}{vars}"));
        let card = cards.iter().find(|card| card.id == *connector);
        sources.extend(variable.iter().map(|name| format!("[secrets.{name}]\nfrom = {}\n", source(card, &name.0))));
    }
    tables.extend(sources);
    tables.extend((!switches.is_empty()).then(|| format!("[instance]\naccess = {{ {} }}\n", switches.join(", "))));
    let hosts = json!(additions.allow);
    tables.extend(
        (!additions.allow.is_empty()).then(|| format!("[[egress.rules]]\nhosts = {hosts}\naction = \"allow\"\n")),
    );
    let file = home.root().join("policies/main.toml");
    eprintln!(
        "keyward: that access ended with the command. To keep it, add this to {}:\n\n{}",
        file.display(),
        tables.join("\n")
    );
}

/// Where policy finds the key that `--connect` took from this variable.
fn source(card: Option<&Card>, variable: &str) -> String {
    match card {
        Some(card) if card.is_in_file => {
            let path = std::env::var_os(variable).and_then(|path| std::path::absolute(path).ok()).unwrap_or_default();
            format!("{{ file = {} }}", json!(path))
        }
        Some(card) if !card.bundle.is_empty() => {
            r#"{ command = ["aws", "configure", "export-credentials", "--format", "env"], format = "dotenv" }"#.into()
        }
        _ => format!("{{ env = \"{variable}\" }}"),
    }
}
