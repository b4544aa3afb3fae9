//! Reading the TOML files that owners write, and pointing at what is wrong in them.

mod dotenv;
mod name;
mod values;

use std::ops::Range;
use std::path::Path;
use std::sync::OnceLock;

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};
use serde::de::DeserializeOwned;

pub use dotenv::{Assignment, DotEnv};
pub use name::Name;
pub use values::{List, Size, Span, Spanned, Text, TextVisitor};
pub(crate) use values::{from_text, written_as};

/// A mistake in a file.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{report}")]
pub struct Problem {
    /// The complaint alone.
    pub message: String,
    /// The file's name, and an offset in it.
    pub place: Option<(String, usize)>,
    /// The complaint with file, line and the text underlined.
    report: String,
}

impl Problem {
    pub fn in_file(name: &str, message: impl std::fmt::Display) -> Self {
        Self { message: message.to_string(), place: None, report: format!("{name}: {message}") }
    }
}

#[derive(Clone, Debug)]
pub struct SourceFile {
    /// Relative to the home, as errors show it.
    pub name: String,
    pub text: String,
    /// For a part of a file.
    lines_before: usize,
    line_ends: Vec<usize>,
    fields: OnceLock<Fields>,
}

pub type Fields = serde_json::Map<String, serde_json::Value>;

impl SourceFile {
    pub fn new(name: impl Into<String>, text: impl Into<String>) -> Self {
        let text = text.into();
        let line_ends = memchr::memchr_iter(b'\n', text.as_bytes()).collect();
        Self { name: name.into(), lines_before: 0, line_ends, text, fields: OnceLock::new() }
    }

    pub fn after_lines(self, lines_before: usize) -> Self {
        Self { lines_before, ..self }
    }

    pub fn lines_before(&self) -> usize {
        self.lines_before
    }

    /// As JSON.
    pub fn fields(&self) -> &Fields {
        self.fields.get_or_init(|| self.parse().unwrap_or_default())
    }

    pub fn read(home: &Path, name: &str) -> Result<Self, Problem> {
        let text = std::fs::read_to_string(home.join(name)).map_err(|error| Problem::in_file(name, error))?;
        Ok(Self::new(name, text))
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, Problem> {
        toml::from_str(&self.text).map_err(|error| {
            let (span, mut message) = (error.span().unwrap_or(0..0), reword(error.message()));
            let line_start = self.text.get(..span.start).and_then(|before| before.rfind('\n')).map_or(0, |end| end + 1);
            let line = self.text.get(line_start..).and_then(|rest| rest.lines().next()).unwrap_or_default();
            // Pasting from a document brings these, and they look like what they replace.
            if let Some(odd) = line.chars().find(|c| "\u{a0}\u{200b}\u{feff}‘’“”".contains(*c)) {
                message += &format!(" (this line holds U+{:04X}, not a plain space or quote)", u32::from(odd));
            }
            self.problem(span, message)
        })
    }

    /// `FILE:LINE`.
    pub fn place(&self, span: &Range<usize>) -> String {
        format!("{}:{}", self.name, self.lines_before + self.line_ends.partition_point(|end| *end < span.start) + 1)
    }

    pub fn problem(&self, span: Range<usize>, message: impl Into<String>) -> Problem {
        let (message, place) = (message.into(), Some((self.name.clone(), span.start)));
        let snippet = Snippet::source(&self.text).path(&self.name).annotation(AnnotationKind::Primary.span(span));
        let report = Renderer::plain().render(&[Level::ERROR.no_name().primary_title(&message).element(snippet)]);
        Problem { message, place, report }
    }
}

/// Turns serde's list of every valid name into the one that was probably meant.
fn reword(message: &str) -> String {
    let Some((kind, rest)) = [("key", "unknown field "), ("value", "unknown variant ")]
        .into_iter()
        .find_map(|(kind, opening)| Some((kind, message.strip_prefix(opening)?)))
    else {
        return message.replace("missing field", "missing key");
    };
    let mut quoted = rest.split('`').skip(1).step_by(2);
    let wrong = quoted.next().unwrap_or_default();
    let valid: Vec<_> = quoted.collect();
    match nearest(wrong, valid.iter().copied()) {
        Some(meant) => format!("unknown {kind} `{wrong}`; did you mean `{meant}`?"),
        None if valid.is_empty() => format!("unknown {kind} `{wrong}`; this table takes none"),
        None => format!("unknown {kind} `{wrong}`; here it can be `{}`", valid.join("`, `")),
    }
}

pub fn unknown<'a>(kind: &str, name: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let hint = nearest(name, known).map(|meant| format!("; did you mean `{meant}`?"));
    format!("there is no {kind} `{}`{}", crate::text::excerpt(name, 128), hint.unwrap_or_default())
}

/// The candidate that `wrong` is most likely a slip for. Of equals, the first by name.
pub fn nearest<'a>(wrong: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let wrong = wrong.to_lowercase();
    let scored = candidates.into_iter().map(|name| (strsim::jaro_winkler(&wrong, &name.to_lowercase()), name));
    scored.filter(|(score, _)| *score > 0.8).max_by(|a, b| a.0.total_cmp(&b.0).then(b.1.cmp(a.1))).map(|(_, name)| name)
}
