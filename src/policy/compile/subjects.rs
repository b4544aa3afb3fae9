//! Secrets, connectors and connections.

use std::sync::Arc;

use super::{Entries, Entry, Pieces, Result, credential_hosts, each_once, listed, merge};
use crate::config::{Name, Spanned, unknown};
use crate::policy::document::{self, Service};
use crate::policy::recipe::{Exception, Recipe, SSH_HAS_NO_HOSTS, Shared};
use crate::policy::subject::placeholder;
use crate::policy::{Action, BUILT_IN, Delivery, Policy, Scope, Slot, Subject};

impl Policy {
    pub(super) fn add_subjects(&mut self, pieces: &Pieces, earlier: Option<&Self>) -> Result<()> {
        let secrets = merge(pieces, |document| &document.secrets)?;
        secrets.values().try_for_each(|entry| self.add_secret(entry))?;
        for (name, entry) in &self.connectors {
            if !earlier.and_then(|earlier| earlier.connectors.get(name)).is_some_and(|known| known.is(entry)) {
                check_connector(entry)?;
            }
            self.tests += entry.table.tests.len();
        }
        let (connections, mut shared) = (merge(pieces, |document| &document.connections)?, Shared::default());
        self.add_exceptions(pieces, &connections)?;
        for (id, entry) in &connections {
            let recipe = self.recipe(entry, &connections, &secrets)?;
            let known = earlier.and_then(|earlier| earlier.subject(id));
            let subject =
                match known.filter(|known| known.connection.as_ref().is_some_and(|known| known.recipe.is(&recipe))) {
                    Some(known) => known.clone(),
                    None => Arc::new(recipe.build_with(&mut shared)?),
                };
            self.add_connection(entry, subject, &connections)?;
        }
        Ok(())
    }

    fn add_exceptions(&mut self, pieces: &Pieces, connections: &Entries<Service>) -> Result<()> {
        for (file, written) in
            pieces.iter().flat_map(|piece| piece.document.exceptions.iter().map(|rule| (&piece.source, rule)))
        {
            let rule = written.get_ref();
            let name = match &rule.connection {
                Some(name) if rule.action == Action::Allow && !rule.tunnel && rule.encoded_slash.is_none() => name,
                _ => return Err(file.problem(written.span(), "an exception is an `allow` rule with a `connection`")),
            };
            let scopes = listed(&rule.scopes).iter().try_for_each(|scope| self.scopes.get(scope).map(drop));
            let is_known = connections.contains_key(name) || self.connector(name).is_ok();
            let known =
                is_known.then_some(()).ok_or_else(|| unknown("connection", name, connections.keys().map(|id| &**id)));
            scopes.and(known).map_err(|fault| file.problem(written.span(), fault))?;
            self.exceptions.entry(name.clone()).or_default().push((file.clone(), written.clone()));
        }
        Ok(())
    }

    fn exceptions_of(&self, name: &str) -> Vec<Exception> {
        self.exceptions.get(name).cloned().unwrap_or_default()
    }

    /// For a connector that has no table as a connection.
    pub(in crate::policy) fn recipe_of(
        &self,
        connector: &str,
        secret: Option<Arc<str>>,
    ) -> std::result::Result<Recipe, String> {
        Ok(Recipe {
            exceptions: self.exceptions_of(connector),
            ..Recipe::of_connector(self.connector(connector)?, secret)
        })
    }

    fn add_secret(&mut self, entry: &Entry<document::Secret>) -> Result<()> {
        let subject = Arc::new(secret(entry)?);
        let in_grants = |fault| entry.problem_at(entry.table.grants.as_ref(), fault);
        each_once(&subject.grants).map_err(in_grants)?;
        for scope in &subject.grants {
            self.scopes.get_mut(scope).map_err(in_grants)?.granted.insert(subject.id.clone());
        }
        self.subjects.insert(subject.id.clone(), subject);
        Ok(())
    }

    fn recipe(
        &self,
        entry: &Entry<Service>,
        connections: &Entries<Service>,
        secrets: &Entries<document::Secret>,
    ) -> Result<Recipe> {
        let (Entry { file, table, .. }, id) = (entry, entry.name.get_ref());
        if let Some(secret) = secrets.get(id) {
            return Err(
                entry.problem(format!("`{id}` is also a secret, at {}; the two share their names", secret.place()))
            );
        }
        if let Some(test) = table.tests.first() {
            return Err(file.problem(test.span(), "a connection's tests go under [[tests]]"));
        }
        if let Some(name) = &table.secret {
            Name::check_secret(name.get_ref()).map_err(|fault| file.problem(name.span(), fault))?;
            if connections.contains_key(name.get_ref()) {
                return Err(
                    file.problem(name.span(), "that is a connection's id; secrets and connections share their names")
                );
            }
        }
        let secret = table.secret.as_ref().map(|name| &**name.get_ref());
        let connector =
            |name: &Spanned<Name>| self.connector(name.get_ref()).map_err(|why| file.problem(name.span(), why));
        Ok(Recipe {
            own: entry.clone(),
            connector: table.connector.as_ref().map(connector).transpose()?,
            secret: secret.map(Arc::from),
            source: secret.and_then(|name| secrets.get(name)?.table.sources()),
            overrides: Vec::new(),
            exceptions: [
                self.exceptions_of(id),
                table
                    .connector
                    .iter()
                    .map(Spanned::get_ref)
                    .filter(|name| *name != id)
                    .flat_map(|name| self.exceptions_of(name))
                    .collect(),
            ]
            .concat(),
            is_bare: false,
        })
    }

    fn add_connection(
        &mut self,
        entry: &Entry<Service>,
        subject: Arc<Subject>,
        connections: &Entries<Service>,
    ) -> Result<()> {
        let written = entry.table.scope.as_ref();
        if written.is_none() && self.scopes.has_orgs() {
            let id = &subject.id;
            return Err(entry.problem(format!(
                "once there is an org, the connection `{id}` needs a `scope`; \"instance\" shares it with all"
            )));
        }
        let owner = written.map_or(&Scope::Instance, Spanned::get_ref);
        let level = self.scopes.get_mut(owner).map_err(|fault| entry.problem_at(written, fault))?;
        if let Some(first) = level.declare(&subject).and_then(|first| connections.get(&*first.id)) {
            let (name, place) = (first.name.get_ref(), first.place());
            return Err(entry.problem(format!("this connector already has a login at {owner}: `{name}` at {place}")));
        }
        if let Some(secret) = &subject.secret {
            self.connections_by_secret.entry(secret.clone()).or_default().push(subject.clone());
        }
        self.subjects.insert(subject.id.clone(), subject);
        Ok(())
    }

    /// An owner's connector hides a built-in one of the same name, so that a new release never changes a policy.
    pub(in crate::policy) fn connector(&self, name: &str) -> std::result::Result<Entry<Service>, String> {
        match (self.connectors.get(name), BUILT_IN.get(name)) {
            (Some(own), _) => Ok(own.clone()),
            (None, Some(built_in)) => built_in.entry().map_err(|problem| problem.to_string()),
            (None, None) => Err(unknown(
                "connector",
                name,
                self.connectors.keys().map(|name| &**name).chain(BUILT_IN.keys().copied()),
            )),
        }
    }
}

fn secret(entry: &Entry<document::Secret>) -> Result<Subject> {
    let (Entry { file, table, .. }, name) = (entry, entry.name.get_ref());
    Name::check_secret(name).map_err(|fault| entry.problem(fault))?;
    if let Some(slots) =
        table.slots.as_ref().filter(|slots| slots.get_ref().iter().any(|slot| matches!(slot, Slot::Form(_))))
    {
        return Err(file.problem(slots.span(), "a body is never rewritten, so a slot is a header or a query parameter"));
    }
    if table.format.is_some() && table.from.is_none() {
        return Err(entry.problem("`format` says how a source is read, so it needs a `from`"));
    }
    let signs = table.delivery == Some(Delivery::SshAgent);
    if let Some(hosts) = table.hosts.as_ref().filter(|hosts| signs && !hosts.get_ref().is_empty()) {
        return Err(file.problem(hosts.span(), SSH_HAS_NO_HOSTS));
    }
    let placeholder_prefix = table.placeholder_prefix.as_ref().map(|prefix| prefix.0.clone()).unwrap_or_default();
    Ok(Subject {
        id: (**name).into(),
        secret: Some((**name).into()),
        source: table.sources(),
        grants: table.grants.as_ref().map(|grants| grants.get_ref().to_vec()).unwrap_or_default(),
        hosts: table
            .hosts
            .as_ref()
            .map(|hosts| credential_hosts(file, hosts.span(), hosts.get_ref().to_vec()))
            .transpose()?,
        guard: table.guard,
        gate: table.gate.clone(),
        delivery: table.delivery.unwrap_or_default(),
        slots: table.slots.as_ref().map(|slots| slots.get_ref().to_vec()).unwrap_or_default(),
        env: Vec::from_iter((!signs).then(|| (name.to_string(), placeholder(&placeholder_prefix, name, None)))),
        has_default_env: !signs,
        placeholder_prefix,
        connection: None,
    })
}

fn check_connector(entry: &Entry<Service>) -> Result<()> {
    let Service { connector, secret, unprotect, scope, .. } = &*entry.table;
    let names = connector.iter().chain(secret).map(Spanned::span);
    match names.chain(unprotect.iter().map(Spanned::span)).chain(scope.iter().map(Spanned::span)).next() {
        Some(span) => Err(entry.file.problem(span, "this key belongs on a connection, not on a connector")),
        None => Policy::run_connector_tests(entry),
    }
}
