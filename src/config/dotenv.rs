//! `.env` files. Values are taken as they are written, and no error quotes the file.

use std::collections::HashMap;
use std::ops::Range;

use super::Name;

pub struct DotEnv<'a> {
    text: &'a str,
    /// In order. A name comes more than once only with the same value.
    pub assignments: Vec<Assignment<'a>>,
}

pub struct Assignment<'a> {
    pub line: usize,
    pub name: &'a str,
    /// Less its quotes.
    written: &'a str,
    place: Range<usize>,
}

impl Assignment<'_> {
    /// Line ends are the editor's, not the value's.
    pub fn value(&self) -> String {
        self.written.replace("\r\n", "\n")
    }
}

impl<'a> DotEnv<'a> {
    pub fn parse(text: &'a str) -> Result<Self, String> {
        let (mut rest, mut assignments, mut by_name) =
            (text.trim_start_matches('\u{feff}'), Vec::<Assignment>::new(), HashMap::new());
        let (mut line, mut counted) = (1, 0);
        loop {
            rest = rest.trim_start();
            let offset = text.len() - rest.len();
            line += lines_in(text.get(std::mem::replace(&mut counted, offset)..offset).unwrap_or_default());
            if rest.is_empty() {
                return Ok(Self { text, assignments });
            }
            if rest.starts_with('#') {
                rest = first_line(rest).1;
                continue;
            }
            let (name, written, after) = assignment(rest).map_err(|fault| format!("line {line}: {fault}"))?;
            let start = written.as_ptr().addr() - text.as_ptr().addr();
            let (first_line, first) = *by_name.entry(name).or_insert((line, written));
            if first != written {
                return Err(format!(
                    "line {line}: line {first_line} gives the same name another value; remove one of them"
                ));
            }
            assignments.push(Assignment { line, name, written, place: start..start + written.len() });
            rest = after;
        }
    }

    /// The text with other values, and all else as it was.
    pub fn with_values<'v>(&self, value: impl Fn(&Assignment) -> Option<&'v str>) -> String {
        let (mut text, mut copied) = (String::new(), 0);
        for (assignment, new) in self.assignments.iter().filter_map(|assignment| Some((assignment, value(assignment)?)))
        {
            text.extend([self.text.get(copied..assignment.place.start).unwrap_or_default(), new]);
            copied = assignment.place.end;
        }
        text + self.text.get(copied..).unwrap_or_default()
    }
}

fn lines_in(text: &str) -> usize {
    text.matches(['\n', '\r']).count() - text.matches("\r\n").count()
}

fn first_line(text: &str) -> (&str, &str) {
    text.split_at(text.find(['\n', '\r']).unwrap_or(text.len()))
}

/// The name, the value, and what follows the line that the value ends on.
fn assignment(text: &str) -> Result<(&str, &str, &str), &'static str> {
    let (line, later) = first_line(text);
    let (name, value) = line.split_once('=').ok_or("expected NAME=VALUE; a value of several lines needs quotes")?;
    let name = name
        .strip_prefix("export")
        .filter(|rest| rest.starts_with(char::is_whitespace) && !rest.trim().is_empty())
        .unwrap_or(name)
        .trim();
    if !Name::is_variable(name) {
        return Err("a name is letters, digits and `_`, and does not start with a digit");
    }
    let written = value.trim_start();
    match written.chars().next() {
        Some(quote @ ('"' | '\'')) => {
            let inside = text.get(line.len() - written.len() + 1..).unwrap_or_default();
            let (value, after) =
                quoted(inside, quote).ok_or("a quote is opened, and not closed at the end of the value")?;
            Ok((name, value, first_line(after).1))
        }
        Some('‘' | '’' | '“' | '”') => Err("the value starts with a typographic quote; write a plain one"),
        _ => {
            let comment = value
                .match_indices('#')
                .map(|(at, _)| at)
                .find(|at| value.get(..*at).is_some_and(|before| before.ends_with(char::is_whitespace)));
            Ok((name, value.get(..comment.unwrap_or(value.len())).unwrap_or(value).trim(), later))
        }
    }
}

/// The closing quote is the first that only a comment follows. Over several lines it must be the first of all, or a
/// forgotten one would swallow the assignments below.
fn quoted(inside: &str, quote: char) -> Option<(&str, &str)> {
    let line = first_line(inside).0;
    let closes = |(at, _): (usize, &str)| {
        let (value, after) = inside.get(..at).zip(inside.get(at + 1..))?;
        let next = after.trim_start_matches(|c: char| c.is_whitespace() && c != '\n' && c != '\r');
        (next.is_empty() || next.starts_with(['\n', '\r']) || (next.starts_with('#') && next.len() < after.len()))
            .then_some((value, after))
    };
    match line.contains(quote) {
        true => line.match_indices(quote).find_map(closes),
        false => inside.match_indices(quote).next().and_then(closes),
    }
}
