//! From documents to a policy: merging the files, and checking what one part says of another.

mod access;
mod egress;
mod subjects;

use std::ops::{Deref, Range};
use std::sync::Arc;

use indexmap::IndexMap;

use super::document::{Document, Table};
use super::pieces::{File, Piece};
use super::rule::{Action, Rule};
use super::{Placed, Policy};
use crate::config::{Name, Problem, SourceFile, Spanned};
use crate::crypto::Fingerprint;
use crate::net::HostPattern;

pub type Result<T> = std::result::Result<T, Problem>;

/// A table, with where it was found.
pub struct Entry<T> {
    pub file: Arc<SourceFile>,
    pub name: Spanned<Name>,
    pub table: Arc<T>,
}

impl<T> Clone for Entry<T> {
    fn clone(&self) -> Self {
        Self { file: self.file.clone(), name: self.name.clone(), table: self.table.clone() }
    }
}

impl<T> Entry<T> {
    pub fn problem(&self, message: impl Into<String>) -> Problem {
        self.file.problem(self.name.span(), message)
    }

    /// At a key's value, or at the table's name where the key is left out.
    fn problem_at<V>(&self, value: Option<&Spanned<V>>, message: impl Into<String>) -> Problem {
        self.file.problem(value.map_or(self.name.span(), Spanned::span), message)
    }

    pub fn place(&self) -> String {
        self.file.place(&self.name.span())
    }

    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.table, &other.table)
    }
}

pub type Entries<T> = IndexMap<Name, Entry<T>, foldhash::fast::RandomState>;
type Pieces = [Arc<Piece>];

impl Policy {
    pub fn compile(files: &[SourceFile]) -> Result<Self> {
        Self::compile_after(None, files)
    }

    /// Takes over from an `earlier` policy what has not changed.
    pub fn compile_after(earlier: Option<&Self>, files: &[SourceFile]) -> Result<Self> {
        let known = |name: &str| earlier?.files.iter().find(|file| file.name == name);
        let in_pieces = files.iter().map(|file| File::in_pieces(file, known(&file.name))).collect::<Result<_>>();
        // Only the whole files can say where a fault is, or that there is none.
        in_pieces
            .and_then(|pieces| Self::link(version(files), pieces, earlier))
            .or_else(|_| Self::link(version(files), files.iter().map(File::whole).collect::<Result<_>>()?, None))
    }

    fn link(version: String, files: Vec<File>, earlier: Option<&Self>) -> Result<Self> {
        let pieces: &Pieces = &files.iter().flat_map(|file| file.pieces.iter().cloned()).collect::<Vec<_>>();
        let scopes = access::tree(pieces)?;
        let egress = egress::rules(pieces, &scopes)?;
        let mut policy = Self {
            version: version.into(),
            tests: 0,
            scopes,
            subjects: Default::default(),
            connectors: merge(pieces, |document| &document.connectors)?,
            bare: Default::default(),
            exceptions: Default::default(),
            resources: Default::default(),
            keeping_slashes: egress
                .list()
                .iter()
                .filter(|placed| placed.rule.encoded_slash.is_some())
                .cloned()
                .collect(),
            has_tunnels: egress.list().iter().any(|placed| placed.rule.tunnel),
            egress,
            connections_by_secret: Default::default(),
            files,
            places: Default::default(),
        };
        policy.add_subjects(pieces, earlier)?;
        policy.set_access(pieces, earlier)?;
        for piece in pieces {
            piece.document.tests.iter().try_for_each(|test| policy.run_test(&piece.source, test))?;
            policy.tests += piece.document.tests.len();
        }
        Ok(policy)
    }
}

pub fn version(files: &[SourceFile]) -> String {
    let mut digest = Fingerprint::default();
    files.iter().fold(&mut digest, |digest, file| digest.field(&file.name).field(&file.text));
    digest.finish().chars().take(12).collect()
}

fn merge<T>(pieces: &Pieces, section: fn(&Document) -> &Table<T>) -> Result<Entries<T>> {
    let mut merged = Entries::default();
    for Piece { source: file, document } in pieces.iter().map(Arc::as_ref) {
        for (name, table) in section(document) {
            let entry = Entry { file: file.clone(), name: name.clone(), table: table.clone() };
            if let Some(first) = merged.insert(name.get_ref().clone(), entry) {
                return Err(
                    file.problem(name.span(), format!("`{}` is already defined at {}", name.get_ref(), first.place()))
                );
            }
        }
    }
    Ok(merged)
}

/// Refuses a list that names something twice, where one of the two is probably meant otherwise.
fn each_once<T: std::hash::Hash + Eq + std::fmt::Display>(items: &[T]) -> std::result::Result<(), String> {
    let mut seen = foldhash::HashSet::default();
    items.iter().find(|item| !seen.insert(*item)).map_or(Ok(()), |item| Err(format!("`{item}` is in this list twice")))
}

fn at_most_one<'a, T>(
    mut written: impl Iterator<Item = (&'a SourceFile, &'a Spanned<T>)>,
    complaint: &str,
) -> Result<Option<(&'a SourceFile, &'a Spanned<T>)>> {
    match (written.next(), written.next()) {
        (Some((first_file, first)), Some((file, second))) => {
            Err(file.problem(second.span(), format!("{complaint}, at {}", first_file.place(&first.span()))))
        }
        (first, _) => Ok(first),
    }
}

pub fn listed<T>(list: &Option<impl Deref<Target = [T]>>) -> &[T] {
    list.as_deref().unwrap_or_default()
}

pub fn credential_hosts(file: &SourceFile, span: Range<usize>, hosts: Vec<HostPattern>) -> Result<Vec<HostPattern>> {
    if hosts.iter().any(HostPattern::is_any_host) {
        return Err(file.problem(span, "`*` would hand the credential to any host; name the hosts that may have it"));
    }
    Ok(hosts)
}

pub fn place(file: &SourceFile, span: Range<usize>, rule: Rule) -> Result<Arc<Placed>> {
    if rule.approvers.is_some() && rule.action != Action::Ask {
        return Err(file.problem(span, "only an `ask` rule has `approvers`"));
    }
    if (rule.limit.is_some() && (rule.action != Action::Allow || rule.tunnel))
        || (rule.per.is_some() && rule.limit.is_none())
    {
        return Err(
            file.problem(span, "only an `allow` rule that is no tunnel has a `limit`, and only a `limit` has `per`")
        );
    }
    if [rule.git.is_some(), rule.graphql.is_some(), rule.mcp.is_some()].iter().filter(|is| **is).count() > 1
        || (rule.git.is_some() && rule.json.is_some())
    {
        return Err(file.problem(span, "no request is two of git, GraphQL and MCP; write a rule for each"));
    }
    if rule.json.as_ref().is_some_and(|json| json.is_empty())
        || rule.query.iter().chain(&rule.headers).any(IndexMap::is_empty)
    {
        return Err(file.problem(
            span,
            "an empty `query`, `headers` or `json` would cover everything; fill it, or leave the key out",
        ));
    }
    if let Some(name) =
        rule.headers.iter().flat_map(IndexMap::keys).find(|name| name.parse::<http::HeaderName>().is_err())
    {
        return Err(file.problem(span, format!("`{name}` is not a header's name")));
    }
    Ok(Arc::new(Placed::new(rule, Some(file.place(&span)), false)))
}

pub fn default(written: Option<(&SourceFile, &Spanned<Action>)>) -> Arc<Placed> {
    let rule = Rule { action: written.map(|(_, action)| *action.get_ref()).unwrap_or_default(), ..Rule::default() };
    Arc::new(Placed::new(rule, written.map(|(file, action)| file.place(&action.span())), true))
}
