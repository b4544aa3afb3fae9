//! The web console: in Chromium, and as plain HTTP.

mod access;
mod activity;
mod answering;
mod browser;
mod hostile;
mod leases;
mod routes;
mod secrets;
pub mod sessions;
mod signing_in;

use self::browser::Page;
use crate::support::*;

pub const ONCALL: &str = "oncall@corp.example";
pub const FINANCE: &str = "finance@corp.example";
pub const PAGES: [&str; 6] = ["approvals", "activity", "access", "secrets", "leases", "changes"];

/// For [`api`]. A GET passes, a POST asks, and the rest is refused.
pub const RULES: &str = "rules = [
    { name = 'read', methods = 'GET', action = 'allow' },
    { name = 'spend', methods = 'POST', action = 'ask', why = 'Moves money' },
]";

/// Two orgs. The name of the second is part of the name of all that is its own.
pub const ORGS: &str = "
[orgs.acme]
[teams.research]
org = 'acme'
[agents.scout]
team = 'research'

[orgs.zebra]
[teams.zebra_team]
org = 'zebra'
[agents.zebra_bot]
team = 'zebra_team'

[connectors.forge]
hosts = ['api.test']
rules = [{ name = 'read', methods = 'GET', action = 'allow' }, { name = 'write', methods = 'POST', action = 'allow' }]

[connections.shared]
connector = 'forge'
secret = 'API_KEY'
scope = 'org:acme'

[connections.zebra_login]
connector = 'forge'
secret = 'ZEBRA_KEY'
scope = 'org:zebra'
gate = { approvers = ['oncall@corp.example'] }

[resources.book]
connector = 'forge'
scope = 'org:acme'
paths = '/book/**'
access = { 'org:acme' = 'read' }

[resources.zebra_book]
connector = 'forge'
scope = 'org:zebra'
paths = '/stripes/**'
access = { 'org:zebra' = 'read' }
";

/// A request that asks gets its `approval_pending` at once.
pub async fn start(policy: &str) -> (Origin, Keyward) {
    start_holding(policy, "10ms").await
}

pub async fn start_holding(policy: &str, hold: &str) -> (Origin, Keyward) {
    let origin = Origin::start().await;
    let home = Home::new(policy).reaching(origin.addr).without_library_logs();
    (origin, home.settings(&format!("approvals.hold = '{hold}'")).serve().await)
}

pub fn owner(keyward: &Keyward) -> String {
    keyward.home.read("state/owner.token").trim().into()
}

pub async fn member_of(keyward: &Keyward, org: &str) -> String {
    let issued = keyward.admin("POST /tokens", json!({"role": "member", "org": org, "email": ONCALL})).await;
    issued.ok().json()["token"].as_str().unwrap().into()
}

pub async fn link_for(keyward: &Keyward, token: &str) -> String {
    let link = keyward.admin_as(Some(token), "POST /console/links", Value::Null).await;
    link.ok().json()["url"].as_str().unwrap().into()
}

pub fn id(question: &Value) -> &str {
    question["id"].as_str().unwrap()
}

/// An agent's request for a secret.
pub fn wish(key: &str, why: &str) -> Call {
    post_json("http://keyward.internal/secrets/wanted", json!({"key": key, "why": why, "hosts": ["api.test"]}))
}
