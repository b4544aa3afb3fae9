//! The `access` table of a scope.

use std::fmt;
use std::sync::Arc;

use indexmap::IndexMap;
use serde::de::value::MapAccessDeserializer;
use serde::de::{Error, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::{Value, json};

use super::Fields;
use crate::config::{Name, Spanned, written_as};

#[derive(Clone, Debug, PartialEq)]
pub struct Switch {
    pub is_on: bool,
    pub login: Option<Name>,
}

impl Switch {
    /// As it is written.
    pub fn json(&self) -> Value {
        match &self.login {
            Some(login) if self.is_on => json!(login),
            Some(login) => json!({ "enabled": false, "connection": login }),
            None => json!(self.is_on),
        }
    }
}

/// By item: `github`, or `github.merge_pull_request`.
#[derive(Clone, Debug, Default)]
pub struct Switches(Option<Arc<[Item]>>);

type Item = (Spanned<String>, Switch);

impl Switches {
    pub fn iter(&self) -> impl Iterator<Item = &Item> {
        self.0.iter().flat_map(|list| list.iter())
    }

    pub fn get(&self, item: &str) -> Option<&Switch> {
        self.iter().find(|(own, _)| own.get_ref() == item).map(|(_, switch)| switch)
    }

    pub fn json(&self) -> Fields {
        self.iter().map(|(item, switch)| (item.get_ref().clone(), switch.json())).collect()
    }
}

written_as!(Switches => |_| schemars::json_schema!({ "type": "object", "additionalProperties": { "type": ["boolean", "string", "object"] } }));

enum Written {
    Switch(Switch),
    /// TOML makes a table of `github.merge = false` where the key has no quotes.
    Tools(IndexMap<String, Written>),
}

impl<'de> Deserialize<'de> for Switches {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (mut list, mut unread) =
            (Vec::new(), Vec::from_iter(IndexMap::<Spanned<String>, Written>::deserialize(deserializer)?));
        unread.reverse();
        while let Some((item, written)) = unread.pop() {
            match written {
                Written::Switch(switch) => list.push((item, switch)),
                Written::Tools(tools) => {
                    let named =
                        |(tool, written)| (Spanned::new(item.span(), format!("{}.{tool}", item.get_ref())), written);
                    unread.extend(tools.into_iter().rev().map(named));
                }
            }
        }
        Ok(Self(Some(list.into())))
    }
}

impl<'de> Deserialize<'de> for Written {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(WrittenVisitor)
    }
}

struct WrittenVisitor;

impl<'de> Visitor<'de> for WrittenVisitor {
    type Value = Written;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("true, false, or a connection's id in quotes")
    }

    fn visit_bool<E: Error>(self, is_on: bool) -> Result<Written, E> {
        Ok(Written::Switch(Switch { is_on, login: None }))
    }

    fn visit_str<E: Error>(self, id: &str) -> Result<Written, E> {
        if ["true", "false"].iter().any(|word| id.trim().eq_ignore_ascii_case(word)) {
            return Err(E::custom("write true and false without quotes"));
        }
        Ok(Written::Switch(Switch { is_on: true, login: Some(id.trim().parse().map_err(E::custom)?) }))
    }

    fn visit_map<A: MapAccess<'de>>(self, table: A) -> Result<Written, A::Error> {
        let table = IndexMap::<String, Written>::deserialize(MapAccessDeserializer::new(table))?;
        Ok(match (table.get("enabled"), table.get("connection"), table.len()) {
            (
                Some(Written::Switch(Switch { is_on, login: None })),
                Some(Written::Switch(Switch { login: login @ Some(_), .. })),
                2,
            ) => Written::Switch(Switch { is_on: *is_on, login: login.clone() }),
            _ => Written::Tools(table),
        })
    }
}
