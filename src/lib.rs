//! Keyward: a forward proxy that lets an agent use credentials it never holds. ARCHITECTURE.md is the map.

#![deny(unsafe_code)]
#![warn(clippy::unwrap_used, clippy::expect_used, clippy::panic, clippy::indexing_slicing)]

pub mod admin;
mod app;
mod approval;
mod aside;
mod audit;
mod changes;
pub mod cli;
mod clock;
pub mod config;
pub mod credential;
mod crypto;
mod events;
mod home;
pub mod inspect;
mod lease;
mod narrowing;
pub mod net;
mod pass;
pub mod policy;
mod proxy;
mod quota;
mod rate;
pub mod refusal;
mod sandbox;
pub mod scrub;
mod settings;
mod store;
mod suspension;
mod text;
mod token;
