//! Somebody else's text on a page. maud escapes its markup. This spells out what would be invisible, reorder its
//! neighbours, or push them out of sight.

use maud::{Markup, html};

use crate::text::is_hidden;

const MOST_SPACES: usize = 64;
const MOST_LINE_ENDS: usize = 3;
const MOST_ACCENTS: usize = 4;
/// A browser takes seconds over many more. The rest are spelled out all the same.
const MOST_MARKS: usize = 500;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Plain,
    Blank,
    Accent,
    Hidden,
}

fn kind(c: char) -> Kind {
    match c {
        ' ' | '\n' => Kind::Blank,
        _ if is_hidden(c) => Kind::Hidden,
        // Of the rest, it escapes combining marks and what is unassigned.
        _ if !c.is_ascii() && c.escape_debug().len() > 1 => Kind::Accent,
        _ => Kind::Plain,
    }
}

/// Each run of one kind, with what to show in its place.
fn runs(mut text: &str) -> impl Iterator<Item = (&str, Option<String>)> {
    std::iter::from_fn(move || {
        let own = kind(text.chars().next()?);
        let run;
        (run, text) = text.split_at(text.find(|c| kind(c) != own).unwrap_or(text.len()));
        let line_ends = || run.matches('\n').count();
        let spelled = match own {
            Kind::Blank if run.len() > MOST_SPACES || line_ends() > MOST_LINE_ENDS => {
                Some(format!("[{} spaces and {} line ends]", run.len() - line_ends(), line_ends()))
            }
            Kind::Accent if run.chars().count() > MOST_ACCENTS => Some(run.escape_default().to_string()),
            Kind::Hidden => Some(run.escape_default().to_string()),
            _ => None,
        };
        Some((run, spelled))
    })
}

pub fn foreign(text: &str) -> Markup {
    let mut marks = 0..MOST_MARKS;
    html! {
        bdi {
            @for (run, spelled) in runs(text) {
                @match spelled {
                    Some(spelled) if marks.next().is_some() => mark { (spelled) },
                    Some(spelled) => (spelled),
                    None => (run),
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_could_hide_or_displace_text_is_spelled_out() {
        for (text, shown) in [
            ("<b>नमस्ते e\u{301}\n\n  x", "&lt;b&gt;नमस्ते e\u{301}\n\n  x"),
            ("a\u{fe01}\u{e0100}\u{2003}b", "a<mark>\\u{fe01}\\u{e0100}\\u{2003}</mark>b"),
            ("a\n \n\n\nb", "a<mark>[1 spaces and 4 line ends]</mark>b"),
            (&format!("a{}", "\u{301}".repeat(5)), &format!("a<mark>{}</mark>", "\\u{301}".repeat(5))),
        ] {
            assert_eq!(foreign(text).into_string(), format!("<bdi>{shown}</bdi>"));
        }
        let flood = foreign(&"a\u{1}".repeat(2000)).into_string();
        assert_eq!((flood.matches("<mark>").count(), flood.matches("\\u{1}").count()), (MOST_MARKS, 2000));
    }
}
