//! Secret values: where they come from, what is made of them, and putting that on requests.

mod fault;
mod grants;
mod held;
mod inject;
mod kept;
mod login;
mod mint;
mod oauth;
mod outside;
mod rsa;
mod secret;
pub mod sigv4;
mod sources;
pub mod ssh;
mod vault;

pub use fault::Fault;
pub use inject::Credential;
pub use login::{Invitation, LONGEST as LONGEST_LOGIN, Login};
pub use secret::{Details, Secret, Value, variables_of};
pub use vault::{Given, Turn, Vault};
