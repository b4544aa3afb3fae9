//! The documents' tables as JSON.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use serde_json::Value;

use super::pieces::Piece;
use super::{Fields, Policy, Section, Subject};
use crate::config::{Name, SourceFile};

/// One table, such as `[connections.billing]`.
pub type Address<'a> = (Section, &'a str);

/// `table` with these keys set. A null removes one.
pub fn with<const N: usize>(table: Option<&Fields>, keys: [(&str, Value); N]) -> Fields {
    let mut table = table.cloned().unwrap_or_default();
    table.extend(keys.map(|(key, value)| (key.into(), value)));
    table.retain(|_, value| !value.is_null());
    table
}

fn table_in<'a>(source: &'a SourceFile, (section, id): Address) -> Option<&'a Fields> {
    let tables = source.fields().get(section.name())?;
    if section == Section::Instance { tables } else { tables.get(id)? }.as_object()
}

impl Policy {
    pub(super) fn pieces(&self) -> impl Iterator<Item = &Arc<Piece>> {
        self.files.iter().flat_map(|file| &file.pieces)
    }

    pub(super) fn source_of(&self, (section, id): Address) -> Option<&Arc<SourceFile>> {
        let index = || {
            let mut places = HashMap::default();
            for (piece, section) in self.pieces().flat_map(|piece| Section::ALL.map(|section| (piece, section))) {
                piece.document.each_id(section, |id| drop(places.insert((section, id), piece.source.clone())));
            }
            places
        };
        self.places.get_or_init(index).get(&(section, Name::unchecked(id)))
    }

    /// `FILE:LINE`, found afresh: a table that has only moved is not read again.
    pub fn place_of(&self, subject: &Subject) -> Option<String> {
        let section = if subject.connection.is_some() { Section::Connections } else { Section::Secrets };
        let source = self.source_of((section, &subject.id))?;
        let pieces = &self.files.iter().find(|file| file.name == source.name)?.pieces;
        let (mut lines, mut pieces) = (0, pieces.iter());
        let own = pieces.find(|piece| {
            Arc::ptr_eq(&piece.source, source) || {
                lines += piece.source.text.matches('\n').count();
                false
            }
        })?;
        let mut names = own.document.connections.keys().chain(own.document.secrets.keys());
        let start = names.find(|name| **name.get_ref() == *subject.id)?.span().start;
        Some(format!("{}:{}", source.name, lines + source.text.get(..start)?.matches('\n').count() + 1))
    }

    pub fn table(&self, address: Address) -> Option<&Fields> {
        table_in(self.source_of(address)?, address)
    }

    /// In the order of the files.
    pub fn ids(&self, section: Section) -> Vec<Name> {
        let mut ids = Vec::new();
        self.pieces().for_each(|piece| piece.document.each_id(section, |id| ids.push(id)));
        ids
    }

    /// A connection's own value for a key, else its connector's.
    pub fn inherited(&self, table: &Fields, key: &str) -> Option<Value> {
        let connectors = || {
            let id = table.get("connector")?.as_str()?;
            table_in(&self.connector(id).ok()?.file, (Section::Connectors, id))?.get(key).cloned()
        };
        table.get(key).cloned().or_else(connectors)
    }

    /// As one document: the tables whose text `other` does not have.
    pub fn tables_unlike(&self, other: &Self) -> Fields {
        let theirs: HashSet<&str> = other.pieces().map(|piece| &*piece.source.text).collect();
        let mut merged = Value::Null;
        for piece in self.pieces().filter(|piece| !theirs.contains(&*piece.source.text)) {
            merge(&mut merged, piece.source.fields().clone().into());
        }
        merged.as_object().cloned().unwrap_or_default()
    }
}

fn merge(into: &mut Value, more: Value) {
    match (into, more) {
        (Value::Object(all), Value::Object(more)) => {
            more.into_iter().for_each(|(key, value)| merge(all.entry(key).or_insert(Value::Null), value))
        }
        (Value::Array(all), Value::Array(more)) => all.extend(more),
        (place, value) => *place = value,
    }
}
