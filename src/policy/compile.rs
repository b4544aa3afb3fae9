//! From documents to a policy: merging the files, and checking what one part says of another.

use std::ops::Range;
use std::sync::Arc;

use foldhash::HashMap;
use indexmap::IndexMap;
use toml::Spanned;

use super::document::{self, Document, Name, Scope, Service, Table};
use super::rule::{Action, Rule};
use super::rules::Rules;
use super::subject::{Route, placeholder};
use super::{Auth, Connection, Placed, Policy, Slot, Subject};
use crate::config::{List, Problem, SourceFile, nearest};
use crate::crypto::Fingerprint;
use crate::net::{HostIndex, HostPattern, Scheme};

type Result<T> = std::result::Result<T, Problem>;

/// A table, with where it was found.
struct Entry<'a, T> {
    file: &'a SourceFile,
    name: &'a Spanned<Name>,
    table: &'a T,
}

impl<T> Entry<'_, T> {
    fn problem(&self, message: impl Into<String>) -> Problem {
        self.file.problem(self.name.span(), message)
    }

    fn place(&self) -> String {
        self.file.place(&self.name.span())
    }
}

type Entries<'a, T> = IndexMap<&'a str, Entry<'a, T>>;

impl Policy {
    pub fn compile(files: &[SourceFile]) -> Result<Self> {
        let documents = files.iter().map(|file| Ok((file, file.parse()?))).collect::<Result<Vec<_>>>()?;
        let mut agents: foldhash::HashSet<_> =
            merge(&documents, |document| &document.agents)?.keys().map(|name| name.to_string()).collect();
        agents.insert("default".into());
        let secrets = merge(&documents, |document| &document.secrets)?;
        let connectors = merge(&documents, |document| &document.connectors)?;
        let connections = merge(&documents, |document| &document.connections)?;

        let mut subjects = HashMap::default();
        for entry in secrets.values() {
            let subject = secret(entry, &agents)?;
            subjects.insert(subject.id.clone(), Arc::new(subject));
        }
        connectors.values().try_for_each(check_connector)?;
        let mut connections_by_host = HostIndex::<Vec<_>>::default();
        let (mut logins, mut connections_by_secret) = (HashMap::default(), HashMap::<_, Vec<_>>::default());
        for (id, entry) in &connections {
            if let Some(secret) = secrets.get(id) {
                return Err(
                    entry.problem(format!("`{id}` is also a secret, at {}; the two share their names", secret.place()))
                );
            }
            if let Some(secret) = entry.table.secret.as_ref().filter(|name| connections.contains_key(&**name.get_ref()))
            {
                return Err(entry
                    .file
                    .problem(secret.span(), "that is a connection's id; secrets and connections share their names"));
            }
            let subject = Arc::new(Layers::new(entry, &connectors)?.connection()?);
            if let Some(first) =
                subject.connection.as_ref().and_then(|login| logins.insert(login.connector.clone(), entry))
            {
                return Err(entry.problem(format!(
                    "this connector already has a login: `{}` at {}",
                    first.name.get_ref(),
                    first.place()
                )));
            }
            subject.hosts.iter().flatten().for_each(|host| connections_by_host.entry(Some(host)).push(subject.clone()));
            subject
                .secret
                .iter()
                .for_each(|secret| connections_by_secret.entry(secret.clone()).or_default().push(subject.clone()));
            subjects.insert(subject.id.clone(), subject);
        }

        let egress = egress(&documents)?;
        let rules = || egress.list().iter().map(|placed| &placed.rule);
        let slash_is_data =
            rules().filter(|rule| rule.encoded_slash.is_some()).flat_map(|rule| listed(&rule.hosts)).cloned().collect();
        let has_tunnels = rules().any(|rule| rule.tunnel);
        Ok(Self {
            version: version(files).into(),
            agents,
            subjects,
            connections_by_host,
            egress,
            slash_is_data,
            has_tunnels,
            connections_by_secret,
            files: files.into(),
            tables: Default::default(),
        })
    }
}

fn version(files: &[SourceFile]) -> String {
    let mut digest = Fingerprint::default();
    files.iter().fold(&mut digest, |digest, file| digest.field(&file.name).field(&file.text));
    digest.finish().chars().take(12).collect()
}

fn merge<'a, T>(
    documents: &'a [(&SourceFile, Document)],
    section: fn(&Document) -> &Table<T>,
) -> Result<Entries<'a, T>> {
    let mut merged = Entries::new();
    for (file, document) in documents {
        for (name, table) in section(document) {
            if let Some(first) = merged.insert(name.get_ref(), Entry { file, name, table }) {
                return Err(
                    file.problem(name.span(), format!("`{}` is already defined at {}", name.get_ref(), first.place()))
                );
            }
        }
    }
    Ok(merged)
}

fn listed<T>(list: &Option<List<T>>) -> &[T] {
    list.as_deref().unwrap_or_default()
}

fn unknown<'a>(kind: &str, name: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let hint = nearest(name, known).map(|meant| format!("; did you mean `{meant}`?"));
    format!("there is no {kind} `{name}`{}", hint.unwrap_or_default())
}

fn credential_hosts(file: &SourceFile, span: Range<usize>, hosts: &[HostPattern]) -> Result<Vec<HostPattern>> {
    if hosts.iter().any(HostPattern::is_any_host) {
        return Err(file.problem(span, "`*` would hand the credential to any host; name the hosts that may have it"));
    }
    Ok(hosts.to_vec())
}

fn secret(entry: &Entry<document::Secret>, agents: &foldhash::HashSet<String>) -> Result<Subject> {
    let (Entry { file, table, .. }, name) = (entry, entry.name.get_ref());
    Name::check_secret(name).map_err(|fault| entry.problem(fault))?;
    for (span, scope) in
        table.grants.iter().flat_map(|grants| grants.get_ref().iter().map(|scope| (grants.span(), scope)))
    {
        if let Scope::Agent(agent) = scope
            && !agents.contains(&**agent)
        {
            return Err(file.problem(span, unknown("agent", agent, agents.iter().map(String::as_str))));
        }
    }
    if let Some(slots) =
        table.slots.as_ref().filter(|slots| slots.get_ref().iter().any(|slot| matches!(slot, Slot::Form(_))))
    {
        return Err(file.problem(slots.span(), "a body is never rewritten, so a slot is a header or a query parameter"));
    }
    let placeholder_prefix = table.placeholder_prefix.as_ref().map(|prefix| prefix.0.clone()).unwrap_or_default();
    Ok(Subject {
        id: (**name).into(),
        secret: Some((**name).into()),
        grants: table.grants.as_ref().map(|grants| grants.get_ref().to_vec()).unwrap_or_default(),
        hosts: table.hosts.as_ref().map(|hosts| credential_hosts(file, hosts.span(), hosts.get_ref())).transpose()?,
        guard: table.guard,
        gate: table.gate.clone(),
        delivery: table.delivery.unwrap_or_default(),
        slots: table.slots.as_ref().map(|slots| slots.get_ref().to_vec()).unwrap_or_default(),
        env: vec![(name.to_string(), placeholder(&placeholder_prefix, name))],
        placeholder_prefix,
        connection: None,
    })
}

fn check_connector(entry: &Entry<Service>) -> Result<()> {
    let Service { connector, secret, unprotect, .. } = entry.table;
    let misplaced = connector.iter().chain(secret).map(Spanned::span).chain(unprotect.iter().map(Spanned::span)).next();
    misplaced
        .map_or(Ok(()), |span| Err(entry.file.problem(span, "this key belongs on a connection, not on a connector")))
}

/// A connection on top of its connector.
struct Layers<'a> {
    own: &'a Entry<'a, Service>,
    connector: Option<&'a Entry<'a, Service>>,
}

impl<'a> Layers<'a> {
    fn new(own: &'a Entry<'a, Service>, connectors: &'a Entries<'a, Service>) -> Result<Self> {
        let connector = own.table.connector.as_ref().map(|name| {
            let missing =
                || own.file.problem(name.span(), unknown("connector", name.get_ref(), connectors.keys().copied()));
            connectors.get(&**name.get_ref()).ok_or_else(missing)
        });
        Ok(Self { own, connector: connector.transpose()? })
    }

    /// The connection's own value for a key, else its connector's, with the file that it is in.
    fn placed<T>(&self, key: impl Fn(&'a Service) -> &'a Option<T>) -> Option<(&'a SourceFile, &'a T)> {
        [self.own].into_iter().chain(self.connector).find_map(|entry| Some((entry.file, key(entry.table).as_ref()?)))
    }

    fn get<T>(&self, key: impl Fn(&'a Service) -> &'a Option<T>) -> Option<&'a T> {
        self.placed(key).map(|(_, value)| value)
    }

    fn connection(&self) -> Result<Subject> {
        let (own, id) = (self.own, self.own.name.get_ref());
        let (file, hosts) = self
            .placed(|table| &table.hosts)
            .ok_or_else(|| own.problem("a connection needs `hosts`, or a `connector` that has them"))?;
        let hosts = credential_hosts(file, hosts.span(), hosts.get_ref())?;
        let auth = self.get(|table| &table.auth).cloned().unwrap_or_default();
        let routes = self.routes(&auth, &hosts)?;
        let main_route = Arc::new(Route { hosts: None, paths: None, auth, hide: Vec::new() });
        let forms = || routes.iter().chain([&main_route]).map(|route| &route.auth);

        let secret = own.table.secret.as_ref();
        match secret {
            Some(name) => Name::check_secret(name.get_ref()).map_err(|fault| own.file.problem(name.span(), fault))?,
            None if forms().all(|auth| matches!(auth, Auth::Client)) => {}
            None => return Err(own.problem("a connection needs a `secret`, unless its `auth` is \"client\"")),
        }
        let placeholder_prefix =
            self.get(|table| &table.placeholder_prefix).map(|prefix| prefix.0.clone()).unwrap_or_default();
        Ok(Subject {
            id: (**id).into(),
            secret: secret.map(|name| (**name.get_ref()).into()),
            grants: vec![Scope::Instance],
            guard: self.get(|table| &table.guard).copied(),
            gate: self.get(|table| &table.gate).cloned(),
            delivery: self.get(|table| &table.delivery).copied().unwrap_or_default(),
            slots: forms().flat_map(Auth::slots).collect(),
            env: self.env(&placeholder(&placeholder_prefix, id))?,
            placeholder_prefix,
            connection: Some(Connection {
                connector: self.connector.unwrap_or(own).name.get_ref().to_string(),
                is_provider: self.get(|table| &table.provider) == Some(&true),
                rules: self.rules(&hosts)?,
                cookies: self.get(|table| &table.cookies) == Some(&true),
                refuse_keys: self.get(|table| &table.refuse_keys).map(|slots| slots.to_vec()).unwrap_or_default(),
                slash_is_data: self.get(|table| &table.encoded_slash).is_some(),
                allow_private: self.get(|table| &table.allow_private).map(|ranges| (**ranges).into()),
                routes,
                main_route,
            }),
            hosts: Some(hosts),
        })
    }

    fn routes(&self, main_auth: &Auth, hosts: &[HostPattern]) -> Result<Vec<Arc<Route>>> {
        let Some((file, routes)) = self.placed(|table| &table.routes) else { return Ok(Vec::new()) };
        let compile = |written: &Spanned<document::Route>| {
            let route = written.get_ref().clone();
            self.check_hosts(file, written.span(), listed(&route.hosts), hosts)?;
            let auth = route.auth.unwrap_or_else(|| main_auth.clone());
            Ok(Arc::new(Route { hosts: route.hosts, paths: route.paths, auth, hide: route.hide.to_vec() }))
        };
        routes.iter().map(compile).collect()
    }

    fn env(&self, placeholder: &str) -> Result<Vec<(String, String)>> {
        let Some((file, variables)) = self.placed(|table| &table.env) else {
            return Ok(self
                .own
                .table
                .secret
                .iter()
                .map(|name| (name.get_ref().to_string(), placeholder.into()))
                .collect());
        };
        if let Some(name) = variables.keys().find(|name| !Name::is_variable(name.get_ref())) {
            return Err(file.problem(
                name.span(),
                "a variable's name is letters, digits and `_`, and does not start with a digit",
            ));
        }
        Ok(variables.iter().map(|(name, value)| (name.get_ref().clone(), value.fill(placeholder))).collect())
    }

    fn rules(&self, hosts: &[HostPattern]) -> Result<Rules> {
        let layers = || self.connector.into_iter().chain([self.own]);
        let protected: Vec<_> =
            layers().flat_map(|entry| entry.table.protected.iter().map(|rule| (entry.file, rule))).collect();
        let names = || protected.iter().filter_map(|(_, rule)| rule.get_ref().name.as_deref());
        let unprotect = self.own.table.unprotect.as_ref();
        let lifted = unprotect.map_or(&[][..], |list| list.get_ref());
        if let Some((list, name)) = unprotect.zip(lifted.iter().find(|name| names().all(|known| known != *name))) {
            return Err(self.own.file.problem(list.span(), unknown("protected rule", name, names())));
        }

        let kept = protected
            .iter()
            .copied()
            .filter(|(_, rule)| rule.get_ref().name.as_ref().is_none_or(|name| !lifted.contains(name)));
        let ordinary = [self.placed(|table| &table.rules_first), self.placed(|table| &table.rules)];
        let ordinary =
            ordinary.into_iter().flatten().flat_map(|(file, rules)| rules.iter().map(move |rule| (file, rule)));
        let compile = |(file, written): (&SourceFile, &Spanned<Rule>)| {
            let rule = written.get_ref();
            if rule.tunnel || rule.encoded_slash.is_some() {
                return Err(file.problem(
                    written.span(),
                    "`tunnel` is for egress rules, and `encoded_slash` for those or a whole connection",
                ));
            }
            self.check_hosts(file, written.span(), listed(&rule.hosts), hosts)?;
            place(file, written)
        };
        Ok(Rules::new(
            kept.chain(ordinary).map(compile).collect::<Result<_>>()?,
            default(self.placed(|table| &table.default)),
        ))
    }

    /// A rule for a host that the connection lacks would never apply. A connector's may, when its hosts are replaced.
    fn check_hosts(
        &self,
        file: &SourceFile,
        span: Range<usize>,
        named: &[HostPattern],
        hosts: &[HostPattern],
    ) -> Result<()> {
        let connectors =
            self.connector.and_then(|entry| entry.table.hosts.as_ref()).map_or(&[][..], |hosts| hosts.get_ref());
        let overlaps =
            |host: &HostPattern| hosts.iter().chain(connectors).any(|own| own.includes(host) || host.includes(own));
        match named.iter().find(|host| !overlaps(host)) {
            Some(host) => {
                Err(file.problem(span, format!("`{host}` is not among the hosts of `{}`", self.own.name.get_ref())))
            }
            None => Ok(()),
        }
    }
}

fn place(file: &SourceFile, written: &Spanned<Rule>) -> Result<Arc<Placed>> {
    let rule = written.get_ref();
    if rule.approvers.is_some() && rule.action != Action::Ask {
        return Err(file.problem(written.span(), "only an `ask` rule has `approvers`"));
    }
    if rule.query.iter().chain(&rule.headers).any(IndexMap::is_empty) {
        return Err(file.problem(
            written.span(),
            "an empty `query` or `headers` would cover everything; fill it, or leave the key out",
        ));
    }
    if let Some(name) =
        rule.headers.iter().flat_map(IndexMap::keys).find(|name| name.parse::<http::HeaderName>().is_err())
    {
        return Err(file.problem(written.span(), format!("`{name}` is not a header's name")));
    }
    Ok(Arc::new(Placed { rule: rule.clone(), source: Some(file.place(&written.span())), is_default: false }))
}

fn default(written: Option<(&SourceFile, &Spanned<Action>)>) -> Arc<Placed> {
    let rule = Rule { action: written.map(|(_, action)| *action.get_ref()).unwrap_or_default(), ..Rule::default() };
    Arc::new(Placed { rule, source: written.map(|(file, action)| file.place(&action.span())), is_default: true })
}

fn egress(documents: &[(&SourceFile, Document)]) -> Result<Rules> {
    let mut defaults = documents.iter().filter_map(|(file, document)| Some((*file, document.egress.default.as_ref()?)));
    let first = defaults.next();
    if let Some(((first_file, first), (file, second))) = first.zip(defaults.next()) {
        return Err(file
            .problem(second.span(), format!("egress already has a default, at {}", first_file.place(&first.span()))));
    }
    let compile = |(file, written): (&SourceFile, &Spanned<Rule>)| {
        check_egress_rule(written.get_ref()).map_err(|fault| file.problem(written.span(), fault))?;
        place(file, written)
    };
    let rules = documents.iter().flat_map(|(file, document)| document.egress.rules.iter().map(|rule| (*file, rule)));
    Ok(Rules::new(rules.map(compile).collect::<Result<_>>()?, default(first)))
}

fn check_egress_rule(rule: &Rule) -> std::result::Result<(), &'static str> {
    let hosts = listed(&rule.hosts);
    let every_host = hosts.is_empty() || hosts.iter().any(|host| host.to_string() == "*");
    if rule.action == Action::Deny && every_host && !rule.looks_beyond_hosts() {
        Err("this would deny every request, those of connections too; write `default = \"deny\"` under [egress]")
    } else if rule.tunnel && (rule.action != Action::Allow || rule.looks_beyond_hosts()) {
        Err("Keyward cannot see into a tunnel, so its rule has only `hosts` and `action = \"allow\"`")
    } else if rule.tunnel && hosts.iter().any(|host| host.service().0 == Scheme::Http) {
        Err("a tunnel's host is `host` or `host:port`, without http://")
    } else if hosts.is_empty() && (rule.tunnel || rule.encoded_slash.is_some()) {
        Err("`tunnel` and `encoded_slash` need `hosts`")
    } else {
        Ok(())
    }
}
