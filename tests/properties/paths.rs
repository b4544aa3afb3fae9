//! However a denied path is spelled, it is not allowed.

use std::sync::LazyLock;

use http::HeaderMap;
use keyward::policy::{Action, Policy};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use crate::{decide, policy, seeded};

static POLICY: LazyLock<Policy> = LazyLock::new(|| {
    policy(
        "[connections.c]\nhosts = 'a.test'\nsecret = 'KEY'\ndefault = 'allow'\n\
         rules = [{ paths = '/admin/*/keys/**', action = 'deny' }]",
    )
});

fn action(path: &str) -> Action {
    decide(&POLICY, "GET", "a.test", path, &HeaderMap::new()).action()
}

/// Each letter as it is, in upper case, escaped, or escaped twice.
fn word(word: &'static str) -> impl Strategy<Value = String> {
    vec(0..8, word.len()).prop_map(move |ways| {
        let spell = |(letter, way): (u8, i32)| match way {
            0 => char::from(letter.to_ascii_uppercase()).into(),
            1 => format!("%{letter:02x}"),
            2 => format!("%{:02X}", letter.to_ascii_uppercase()),
            3 => format!("%25{letter:02x}"),
            _ => char::from(letter).to_string(),
        };
        word.bytes().zip(ways).map(spell).collect()
    })
}

fn separator() -> impl Strategy<Value = &'static str> {
    let plain = ["/", "/", "/", "//", "///", "%2F", "%2f", "%5C", "\\", "%252F", ";x=1/", "%3Bx/", "/;/", "/%2f"];
    let detours = ["/./", "/x/../", "/x/%2e%2E/", "/x/..;y/", "/x%2F..%2F", "/x/.%252e/", "/x\\..\\"];
    prop_oneof![9 => select(plain.to_vec()), 1 => select(detours.to_vec())]
}

proptest! {
    #![proptest_config(seeded(3000))]

    #[test]
    fn no_spelling_of_a_denied_path_is_allowed(
        start in select(&["/", "//", "/%2F", "/;x/"][..]),
        words in (word("admin"), word("acme"), word("keys")),
        separators in (separator(), separator()),
        end in select(&["", "/", "//", ";v=1", "/7", "%2F", "%2f7"][..]),
    ) {
        let path = format!("{start}{}{}{}{}{}{end}", words.0, separators.0, words.1, separators.1, words.2);
        prop_assert_eq!(action(&path), Action::Deny, "{}", path);
    }

    #[test]
    fn the_same_spellings_of_another_path_are_allowed(
        words in (word("admin"), word("acme"), word("keep")),
        separator in select(&["/", "//", "%2F", ";x/"][..]),
    ) {
        let path = format!("/{}/{}{separator}{}", words.0, words.1, words.2);
        prop_assert_eq!(action(&path), Action::Allow, "{}", path);
    }

    #[test]
    fn a_path_without_the_denied_word_is_allowed_unless_it_is_malformed(path in "/([/;\\\\.%ab2é]|%2[5efF]|%c0|%ae|%00){0,20}") {
        match decide(&POLICY, "GET", "a.test", &path, &HeaderMap::new()) {
            keyward::policy::Verdict::Deny(denial) => prop_assert_eq!(denial.refusal.code().name(), "bad_request"),
            verdict => prop_assert_eq!(verdict.action(), Action::Allow),
        }
    }
}
