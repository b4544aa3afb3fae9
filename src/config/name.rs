//! What owners may call things.

use std::fmt;
use std::ops::Deref;
use std::str::FromStr;
use std::sync::Arc;

/// The id of a connection, connector, agent or secret.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Name(Arc<str>);

impl std::borrow::Borrow<str> for Name {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl Name {
    /// For looking one up, or for a table that has none.
    pub(crate) fn unchecked(text: &str) -> Self {
        Self(text.into())
    }

    pub fn is_name_byte(byte: u8) -> bool {
        byte.is_ascii_alphanumeric() || byte == b'_' || byte == b'-'
    }

    pub fn is_variable(name: &str) -> bool {
        name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
            && name.starts_with(|first: char| !first.is_ascii_digit())
    }

    /// A secret's name also names a variable, and a path of the admin API.
    pub fn check_secret(name: &str) -> Result<(), &'static str> {
        if !Self::is_variable(name) || name.len() > 128 {
            Err("a secret's name is at most 128 letters, digits and `_`, and does not start with a digit")
        } else if ["generate", "inventory", "reveal", "gates", "hosts", "policy", "request", "wanted", "import"]
            .contains(&name)
        {
            Err("the admin API uses that word under /secrets/, so a secret cannot have it as its name")
        } else {
            Ok(())
        }
    }
}

impl FromStr for Name {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let valid = (1..=128).contains(&text.len()) && text.bytes().all(Self::is_name_byte);
        valid.then(|| Self(text.into())).ok_or("a name is 1 to 128 letters, digits, `_` and `-`")
    }
}

impl Deref for Name {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

super::from_text!(Name);
