//! The tests of the store, a second time. A [`Home`] that is made by a test under this module is on PostgreSQL.

#![allow(clippy::duplicate_mod, dead_code, unused_imports)]

use crate::support::*;

/// Leaves out what the macro of this name in `main.rs` keeps.
macro_rules! sqlite_only {
    ($($item:item)*) => {};
}

#[path = "access.rs"]
mod access;
#[path = "agent_api.rs"]
mod agent_api;
#[path = "approvals.rs"]
mod approvals;
#[path = "audit.rs"]
mod audit;
#[path = "bundles.rs"]
mod bundles;
#[path = "control.rs"]
mod control;
#[path = "gates.rs"]
mod gates;
#[path = "lifecycle.rs"]
mod lifecycle;
#[path = "members.rs"]
mod members;
#[path = "secrets.rs"]
mod secrets;
#[path = "suspension.rs"]
mod suspension;
#[path = "webhook.rs"]
mod webhook;

#[path = "console"]
mod console {
    use crate::console::*;
    use crate::support::*;

    mod sessions;
}

#[path = "tokens"]
mod tokens {
    use crate::tokens::*;

    mod rotation;
}

#[tokio::test]
async fn a_home_under_this_module_keeps_its_store_in_postgresql() {
    let keyward = Home::new(&allow_all()).serve().await;

    let dump = keyward.home.database().unwrap().dump();
    ["API_KEY", "[connections.api]", keyward.agent.lease_id()].iter().for_each(|part| assert_contains(&dump, part));
    assert!(!keyward.home.path("state/keyward.db").exists());
}

#[test]
#[should_panic(expected = "a secret leaked")]
fn a_secret_left_in_the_database_fails_the_test() {
    Home::new("").database().unwrap().execute(&format!("CREATE TABLE stray AS SELECT '{SECRET}'"));
}
