//! Showing text that somebody else wrote.

/// Control characters, spaces other than the plain one, and what Unicode calls default ignorable, which includes the
/// direction marks.
pub fn is_hidden(c: char) -> bool {
    c.is_control()
        || (c.is_whitespace() && c != ' ')
        || matches!(c, '\u{ad}' | '\u{34f}' | '\u{61c}' | '\u{115f}' | '\u{1160}' | '\u{17b4}' | '\u{17b5}'
            | '\u{180b}'..='\u{180f}' | '\u{200b}'..='\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2060}'..='\u{206f}'
            | '\u{2800}' | '\u{3164}' | '\u{fe00}'..='\u{fe0f}' | '\u{feff}' | '\u{ffa0}' | '\u{fff0}'..='\u{fffb}'
            | '\u{1bca0}'..='\u{1bca3}' | '\u{1d173}'..='\u{1d17a}' | '\u{e0000}'..='\u{e0fff}')
}

/// Spells out hidden characters, so that they cannot redraw or disguise what is shown.
pub fn inert(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if is_hidden(c) {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    shown
}

/// At most `limit` characters of `text`, saying so if there were more.
pub fn excerpt(text: &str, limit: usize) -> String {
    match text.char_indices().nth(limit).and_then(|(at, _)| text.split_at_checked(at)) {
        Some((shown, rest)) => format!("{}… [cut: {} more bytes]", inert(shown), rest.len()),
        None => inert(text),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_and_overrides_are_spelled_out() {
        assert_eq!(inert("é\x1b[2J\n\u{202e}x"), r"é\u{1b}[2J\n\u{202e}x");
        assert_eq!(excerpt("ééé", 2), "éé… [cut: 2 more bytes]");
    }
}
