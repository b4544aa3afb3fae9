//! Putting a command behind Keyward: its variables, and the walls around it.

#[cfg(target_os = "linux")]
pub mod confine;
#[cfg(not(target_os = "linux"))]
#[path = "sandbox/unsupported.rs"]
pub mod confine;
mod environment;
mod files;
mod git;
mod layout;
mod process;
mod stores;
mod withhold;

pub use environment::{ADDS_TRUST, Holding, REPLACES_TRUST, Sandbox};
pub use git::Repositories;
pub use layout::{Layout, SourcePaths, Wishes};
pub use process::{Launch, Report, is_ignored, start_unconfined};
pub use withhold::{Variables, Withheld, is_credential};
