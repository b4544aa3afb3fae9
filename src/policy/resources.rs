//! Items behind a connector, each with an access list of its own.

use std::sync::Arc;

use foldhash::HashMap;
use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::paths::{PathIndex, PathPattern};
use super::readings::Reading;
use super::{Reach, Scope, document};
use crate::config::Name;

/// The least comes first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    #[default]
    None,
    Read,
    Write,
}

pub struct Resource {
    pub id: Name,
    pub(super) table: Arc<document::Resource>,
}

impl Resource {
    pub fn connector(&self) -> &Name {
        self.table.connector.get_ref()
    }

    pub fn paths(&self) -> &[PathPattern] {
        &self.table.paths
    }

    pub fn owner(&self) -> &Scope {
        self.table.scope.as_ref().map_or(&Scope::Instance, crate::config::Spanned::get_ref)
    }

    /// The scopes on its access list.
    pub fn listed(&self) -> impl Iterator<Item = Scope> {
        self.table.access.keys().filter_map(|scope| scope.get_ref().parse().ok())
    }
}

#[derive(Default)]
pub struct Resources {
    pub list: IndexMap<Name, Resource, foldhash::fast::RandomState>,
    by_connector: Arc<HashMap<Name, PathIndex>>,
}

impl Resources {
    /// The index is most of the work, and a change to access lists leaves it as it was.
    pub(super) fn new(list: IndexMap<Name, Resource, foldhash::fast::RandomState>, earlier: Option<&Self>) -> Self {
        let is_alike = |(a, b): (&Resource, &Resource)| {
            Arc::ptr_eq(&a.table, &b.table) || (a.connector() == b.connector() && a.paths() == b.paths())
        };
        if let Some(earlier) = earlier.filter(|earlier| {
            earlier.list.len() == list.len() && earlier.list.values().zip(list.values()).all(is_alike)
        }) {
            return Self { list, by_connector: earlier.by_connector.clone() };
        }
        let mut by_connector = HashMap::<_, PathIndex>::default();
        for (number, resource) in list.values().enumerate() {
            let index = by_connector.entry(resource.connector().clone()).or_default();
            resource.paths().iter().for_each(|path| index.insert(Some(path), number));
        }
        Self { list, by_connector: by_connector.into() }
    }

    pub fn get(&self, id: &str) -> Option<&Resource> {
        self.list.get(id)
    }

    pub(super) fn any_of(&self, connector: &str) -> bool {
        self.by_connector.contains_key(connector)
    }
}

impl<'p> Reach<'p> {
    /// An agent's own row decides. Without one, the best of the rows above it does.
    fn mode(&self, resource: usize) -> Option<(Mode, &'p Scope)> {
        let rows = self.levels().filter_map(|level| Some((*level.rows.get(&resource)?, &level.scope)));
        let own = rows.clone().find(|(_, scope)| matches!(scope, Scope::Agent(_)));
        own.or_else(|| rows.rev().max_by_key(|(mode, _)| *mode))
    }

    /// Every resource, with what may be done with it and the scope whose row says so.
    pub fn resources(&self) -> impl Iterator<Item = (&'p Resource, Mode, Option<&'p Scope>)> {
        self.policy.resources.list.values().enumerate().map(|(number, resource)| {
            let (mode, scope) = self.mode(number).unzip();
            (resource, mode.unwrap_or_default(), scope)
        })
    }

    /// The least that may be done with the resources that some reading of a path names.
    pub(super) fn mode_at(&self, connector: &str, paths: &[Reading]) -> Mode {
        let (resources, mut least) = (&self.policy.resources, Mode::Write);
        for (index, path) in resources
            .by_connector
            .get(connector)
            .into_iter()
            .flat_map(|index| paths.iter().map(move |path| (index, path)))
        {
            index.candidates(path, &mut |numbers| {
                let is_named = |resource: &Resource| resource.paths().iter().any(|pattern| pattern.matches(path, true));
                for number in numbers
                    .iter()
                    .filter(|number| resources.list.get_index(**number).is_some_and(|(_, resource)| is_named(resource)))
                {
                    least = least.min(self.mode(*number).map_or(Mode::None, |(mode, _)| mode));
                }
            });
        }
        least
    }

    /// The least that may be done with any of a connector's resources.
    pub(super) fn least_mode(&self, connector: &str) -> Mode {
        let count = || {
            let mut least = HashMap::default();
            for (resource, mode, _) in self.resources() {
                least
                    .entry(resource.connector().clone())
                    .and_modify(|known: &mut Mode| *known = mode.min(*known))
                    .or_insert(mode);
            }
            least
        };
        self.own.least_modes.get_or_init(count).get(connector).copied().unwrap_or(Mode::Write)
    }
}
