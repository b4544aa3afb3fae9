//! Which of the caller's variables a command must not inherit.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;

pub type Variables = BTreeMap<OsString, OsString>;

const LAST_WORDS: [&str; 9] =
    ["TOKEN", "KEY", "KEYS", "SECRET", "SECRETS", "PASSWORD", "PASSWD", "PASSPHRASE", "CREDENTIALS"];
const WHOLE_WORDS: [&str; 7] = ["PAT", "PASS", "PWD", "AUTH", "JWT", "DSN", "CREDENTIAL"];
/// Other ways out, and agents that would sign or show things for the command.
const LEADING_OUT: [&str; 7] =
    ["ALL_PROXY", "NPM_CONFIG_PROXY", "NPM_CONFIG_HTTPS_PROXY", "SSH_AGENT_PID", "GPG_AGENT_INFO", "TMUX", "STY"];

/// Whether a variable's name, or a password in a URL, marks it as a credential.
pub fn is_credential(name: &str, value: &str) -> bool {
    let marks = |word: &str| {
        LAST_WORDS.iter().any(|end| word.ends_with(end))
            || WHOLE_WORDS.contains(&word)
            // As against MAX_TOKENS.
            || (word == "TOKENS" && value.parse::<u64>().is_err())
    };
    let login = value.split_once("://").and_then(|(_, rest)| rest.split('/').next()?.rsplit_once('@'));
    let name = name.to_ascii_uppercase();
    (name != "PWD" && name.split(|c: char| !c.is_ascii_alphabetic()).any(marks))
        // These unlock a password manager.
        || name == "BW_SESSION"
        || name.starts_with("OP_SESSION")
        || login.is_some_and(|(login, _)| login.contains(':'))
}

/// A short value, a word or a path turns up in other text by chance.
fn is_traceable(value: &str) -> bool {
    let is_word = value.len() < 16 && value.bytes().all(|byte| byte.is_ascii_alphabetic());
    value.len() >= 8 && !is_word && !std::path::Path::new(value).exists()
}

/// The credentials that were taken out of an environment, by variable.
#[derive(Default)]
pub struct Withheld(BTreeMap<String, String>);

impl Withheld {
    /// Removes from `variables` those that are `named`, that look like credentials, or that hold a copy of either.
    pub fn take(variables: &mut Variables, named: &BTreeSet<String>, keep: &[String]) -> Self {
        let named: BTreeSet<_> = named.iter().map(|name| name.to_ascii_uppercase()).collect();
        let is_kept = |name: &OsString| keep.iter().any(|kept| **kept == *name);
        let is_vital = |name: &OsString| ["PATH", "HOME", "PWD", "USER", "LOGNAME"].iter().any(|vital| name == vital);
        let mut withheld = Self::default();
        variables.retain(|name, value| {
            let (text, value) = (name.to_string_lossy(), value.to_string_lossy());
            let upper = text.to_ascii_uppercase();
            let is_secret = (named.contains(&upper) && !is_vital(name)) || is_credential(&text, &value);
            if is_secret && !is_kept(name) && is_traceable(value.trim()) {
                withheld.0.insert(text.to_string(), value.trim().into());
            }
            is_kept(name) || !(is_secret || upper.starts_with("KEYWARD_") || LEADING_OUT.contains(&&*upper))
        });
        let is_copy = |value: &OsString| withheld.0.values().any(|secret| value.to_string_lossy().contains(secret));
        variables.retain(|name, value| is_kept(name) || is_vital(name) || !is_copy(value));
        withheld
    }

    /// `text` with each value swapped for what its variable holds in the sandbox. `None` if it holds none of them.
    pub fn mask(&self, text: &[u8], sandbox: &Variables) -> Option<Vec<u8>> {
        let mut masked = None;
        for (name, value) in &self.0 {
            let stand_in =
                sandbox.get(std::ffi::OsStr::new(name)).map_or(&b"withheld"[..], |own| own.as_encoded_bytes());
            let (mut rest, mut swapped): (&[u8], _) = (masked.as_deref().unwrap_or(text), Vec::new());
            while let Some(at) = memchr::memmem::find(rest, value.as_bytes()) {
                swapped.extend([rest.get(..at)?, stand_in].concat());
                rest = rest.get(at + value.len()..)?;
            }
            if !swapped.is_empty() {
                masked = Some([&swapped, rest].concat());
            }
        }
        masked
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_mark_credentials_by_their_words() {
        for name in ["github_token", "OPENAI_APIKEY", "PGPASSWORD", "MYSQL_PWD", "AWS_ACCESS_KEY_ID", "API_KEY2"] {
            assert!(is_credential(name, "x"), "{name}");
        }
        for name in ["PATH", "PWD", "OLDPWD", "KEYBOARD", "MAX_TOKENS", "TOKENIZERS_PARALLELISM", "GIT_AUTHOR_NAME"] {
            assert!(!is_credential(name, "1"), "{name}");
        }
        assert!(is_credential("DATABASE_URL", "postgres://app:hunter2@db/app"));
        assert!(!is_credential("REMOTE", "ssh://git@forge:22/a@b:c"));
    }

    #[test]
    fn every_built_in_connector_names_variables_that_are_withheld() {
        for card in crate::policy::Policy::compile(&[]).unwrap().cards() {
            assert!(card.variables.iter().all(|name| is_credential(name, "x")), "{}", card.id);
        }
    }
}
