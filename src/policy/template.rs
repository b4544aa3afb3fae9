//! Text with a secret in it.

use std::fmt;
use std::str::FromStr;

use super::Vars;
use crate::config::{Name, from_text};

/// `{secret}` stands for the value, and `{secret.VAR}` for a bundle's variable.
#[derive(Clone, Debug, Default)]
pub struct Template {
    start: String,
    /// Each field's variable, and the text after it.
    fields: Vec<(Option<String>, String)>,
}

impl Template {
    pub fn after(start: &str) -> Self {
        Self { start: start.into(), fields: vec![(None, String::new())] }
    }

    pub fn holds_secret(&self) -> bool {
        !self.fields.is_empty()
    }

    pub fn variables(&self) -> impl Iterator<Item = Option<&str>> {
        self.fields.iter().map(|(variable, _)| variable.as_deref())
    }

    pub fn fill<T: AsRef<str>>(&self, mut value: impl FnMut(Option<&str>) -> T) -> String {
        let mut text = String::with_capacity(self.start.len() + 128);
        text.push_str(&self.start);
        self.fields.iter().for_each(|(variable, after)| text.extend([value(variable.as_deref()).as_ref(), after]));
        text
    }

    pub(super) fn filled(mut self, vars: &Vars) -> Result<Self, String> {
        for text in self.fields.iter_mut().map(|(_, after)| after).chain([&mut self.start]) {
            *text = vars.fill(text)?;
        }
        Ok(self)
    }

    /// For the `path` form: what follows the leading part, whatever the client put in the secret's place.
    pub fn path_below<'a>(&self, path: &'a str) -> &'a str {
        let below = || {
            let [(_, after)] = &self.fields[..] else { return None };
            let (same_segment, later) = after.split_at(after.find('/').unwrap_or(after.len()));
            let rest = path.strip_prefix(&self.start)?;
            let (token, rest) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
            let rest = rest.strip_prefix(later).filter(|_| token.ends_with(same_segment))?;
            (rest.is_empty() || rest.starts_with('/')).then_some(rest)
        };
        below().unwrap_or(path)
    }

    fn parse(text: &str, field: &str) -> Result<Self, String> {
        let wrong = || format!("the only fields here are {{{field}}} and, for a bundle, {{{field}.NAME}}");
        if text.contains(|c: char| c.is_control() && c != '\t') {
            return Err("a control character cannot be sent".into());
        }
        let opening = format!("{{{field}");
        let mut parts = text.split(&opening);
        let start = parts.next().unwrap_or_default().into();
        let fields = parts.map(|part| match part.split_once('}') {
            Some(("", after)) => Some((None, after.into())),
            Some((dotted, after)) => {
                Some((Some(dotted.strip_prefix('.').filter(|name| Name::is_variable(name))?.into()), after.into()))
            }
            None => None,
        });
        let template = Self { start, fields: fields.collect::<Option<_>>().ok_or_else(wrong)? };

        // `{Secret}`, `${secret}` and the like would go out as they are. `${name}` is a var, checked when it is filled.
        let rest = template.fill(|_| "").replace("${", "");
        let is_word = |word: &str| !word.is_empty() && word.chars().all(|c| c.is_alphanumeric() || "_. ".contains(c));
        let is_slip = rest.split('{').skip(1).filter_map(|opened| Some(opened.split_once('}')?.0)).any(is_word);
        if is_slip || ["$", "{"].iter().any(|before| text.contains(&format!("{before}{opening}"))) {
            Err(wrong())
        } else {
            Ok(template)
        }
    }
}

impl FromStr for Template {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Self::parse(text, "secret")
    }
}

impl fmt::Display for Template {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.fill(|variable| variable.map_or("{secret}".into(), |name| format!("{{secret.{name}}}"))))
    }
}

/// A sandbox variable's value, in which the field is `{placeholder}`. Where the value is handed over, `{secret}` will do.
#[derive(Clone, Debug)]
pub struct EnvTemplate {
    pub template: Template,
    pub names_secret: bool,
}

impl EnvTemplate {
    pub fn is_placeholder(&self) -> bool {
        self.template.start.is_empty() && self.template.fields == [(None, String::new())]
    }
}

impl FromStr for EnvTemplate {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let names_secret = text.contains("{secret");
        Ok(Self { template: Template::parse(text, if names_secret { "secret" } else { "placeholder" })?, names_secret })
    }
}

impl fmt::Display for EnvTemplate {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.template.fmt(f)
    }
}

from_text!(Template, EnvTemplate);
