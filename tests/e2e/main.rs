//! Black-box tests of the `keyward` binary. Run them with `scripts/test`, which installs the clients they use.
//!
//! Each test starts its own proxy and its own origins on loopback, and ends with the canary check that
//! [`support::Home`] makes when it is dropped.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, clippy::indexing_slicing)]

/// For tests of what only a store on SQLite keeps in files. [`postgres`] leaves them out of its second run.
macro_rules! sqlite_only {
    ($($item:item)*) => { $($item)* };
}

mod access;
mod agent_api;
mod approvals;
mod audit;
mod aws;
mod bodies;
mod bundles;
mod certificates;
mod confinement;
mod connectors;
mod console;
mod control;
mod credentials;
mod docs;
mod doctor;
mod edges;
mod faults;
mod fleet;
mod gates;
mod judging;
mod lifecycle;
mod limits;
mod login;
mod matrix;
mod members;
mod network;
mod operations;
mod postgres;
mod reaching;
mod relaying;
mod resources;
mod roles;
mod run;
mod scrubbing;
mod secrets;
mod slack;
mod sources;
mod ssh;
mod support;
mod suspension;
mod tokens;
mod webhook;
mod websocket;
mod writing;
