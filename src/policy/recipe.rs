//! Building a connection from its own table, its connector's, and the vars of both.

use std::ops::Range;
use std::sync::Arc;

use super::compile::{Entry, Result, credential_hosts, default, listed, place};
use super::document::{self, Service};
use super::rule::Rule;
use super::rules::{Lists, Placed, Rules};
use super::subject::{Route, placeholder};
use super::{AWS_KEYS, Auth, Connection, Delivery, Minter, Sources, Subject, Vars};
use crate::config::{Name, Problem, SourceFile, Spanned, unknown};
use crate::net::HostPattern;

/// A connection keeps it, so that a lease can have the same with other vars.
#[derive(Clone)]
pub struct Recipe {
    /// The connection's table. For a connector on its own, the connector's.
    pub own: Entry<Service>,
    pub connector: Option<Entry<Service>>,
    pub secret: Option<Arc<str>>,
    pub source: Option<Sources>,
    /// Vars that are set over those of the tables, the last on top.
    pub overrides: Vec<Vars>,
    pub exceptions: Vec<Exception>,
    /// It is a connector that has no login.
    pub is_bare: bool,
}

pub type Exception = (Arc<SourceFile>, Spanned<Rule>);

/// The rules that connections have built from a connector and vars alone, for others like them.
pub type Shared = foldhash::HashMap<(Name, Vars), Arc<Rules>>;

/// Stands for an MCP server's tools, whose names policy does not know.
pub const ANY_TOOL: &str = "";

pub const SSH_HAS_NO_HOSTS: &str = "an SSH signature cannot be bound to `hosts`; leave them out, and name the hosts in an egress rule with `tunnel = true`";

/// The names that a scope can switch.
pub fn tools(table: &Service) -> impl Iterator<Item = &str> {
    table.written_rules().flat_map(|rule| rule.name.as_deref().into_iter().chain(rule.mcp.as_ref().map(|_| ANY_TOOL)))
}

impl std::fmt::Debug for Recipe {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&self.own.place())
    }
}

impl Recipe {
    pub fn of_connector(own: Entry<Service>, secret: Option<Arc<str>>) -> Self {
        Self {
            own,
            connector: None,
            is_bare: secret.is_none(),
            secret,
            source: None,
            overrides: Vec::new(),
            exceptions: Vec::new(),
        }
    }

    pub fn is(&self, other: &Self) -> bool {
        self.own.is(&other.own)
            && self.base().is(other.base())
            && self.source == other.source
            && self
                .exceptions
                .iter()
                .map(|(file, _)| Arc::as_ptr(file))
                .eq(other.exceptions.iter().map(|(file, _)| Arc::as_ptr(file)))
    }

    pub fn tools(&self) -> impl Iterator<Item = &str> {
        self.connector.iter().chain([&self.own]).flat_map(|entry| tools(&entry.table))
    }

    pub fn with_vars(mut self, vars: Option<&Vars>) -> Self {
        self.overrides.extend(vars.cloned());
        self
    }

    /// The connection's own value for a key, else its connector's, with the table that it is in.
    fn placed<T>(&self, key: impl Fn(&Service) -> &Option<T>) -> Option<(&Entry<Service>, &T)> {
        let mut layers = [&self.own].into_iter().chain(&self.connector);
        layers.find_map(|entry| Some((entry, key(&entry.table).as_ref()?)))
    }

    fn get<T>(&self, key: impl Fn(&Service) -> &Option<T>) -> Option<&T> {
        self.placed(key).map(|(_, value)| value)
    }

    /// The table that names the connector and declares its vars.
    fn base(&self) -> &Entry<Service> {
        self.connector.as_ref().unwrap_or(&self.own)
    }

    fn defaults(&self) -> Vars {
        self.base().table.vars.as_ref().map(|vars| vars.get_ref().clone()).unwrap_or_default()
    }

    fn vars(&self) -> Result<Vars> {
        let written = self.own.table.vars.iter().map(Spanned::get_ref);
        let vars = written.chain(&self.overrides).try_fold(self.defaults(), Vars::with);
        let vars = vars.map_err(|fault| self.vars_problem(fault))?;
        match vars.0.iter().find(|(_, values)| values.is_empty()) {
            Some((name, _)) => Err(self.vars_problem(format!("the var `{name}` needs a value"))),
            None => Ok(vars),
        }
    }

    /// A fault that comes of filling in vars is shown where the connection sets them.
    fn vars_problem(&self, fault: String) -> Problem {
        self.own.file.problem(self.own.table.vars.as_ref().map_or(self.own.name.span(), Spanned::span), fault)
    }

    fn fault_at(&self, entry: &Entry<Service>, span: Range<usize>, fault: String) -> Problem {
        if entry.is(&self.own) { entry.file.problem(span, fault) } else { self.vars_problem(fault) }
    }

    pub fn auth(&self) -> Auth {
        self.get(|table| &table.auth).cloned().unwrap_or_default()
    }

    pub fn is_anonymous(&self) -> bool {
        let routes = self.get(|table| &table.routes).into_iter().flatten();
        let is_clients = |auth: &Auth| matches!(auth, Auth::Client);
        self.get(|table| &table.anonymous) == Some(&true)
            || (self.get(|table| &table.auth).is_some_and(is_clients)
                && routes.filter_map(|route| route.get_ref().auth.as_ref()).all(is_clients))
    }

    pub fn build(self) -> Result<Subject> {
        self.build_with(&mut Shared::default())
    }

    fn hosts(&self, vars: &Vars, delivery: Delivery) -> Result<Vec<HostPattern>> {
        match (self.placed(|table| &table.hosts), delivery) {
            (None, Delivery::Direct | Delivery::SshAgent) => Ok(Vec::new()),
            (Some(_), Delivery::SshAgent) => Err(self.own.problem(SSH_HAS_NO_HOSTS)),
            (None, _) => Err(self
                .own
                .problem("a connection needs `hosts`, a `connector` that has them, or `delivery = \"direct\"`")),
            (Some(_), Delivery::Direct) => {
                Err(self.own.problem("`direct` is for a connection without hosts; with them, write \"raw\""))
            }
            (Some((entry, written)), _) => {
                let hosts =
                    written.get_ref().filled(vars).map_err(|fault| self.fault_at(entry, written.span(), fault))?;
                credential_hosts(&entry.file, written.span(), hosts)
            }
        }
    }

    pub fn build_with(self, shared: &mut Shared) -> Result<Subject> {
        let (own, id, vars) = (&self.own, self.own.name.get_ref(), &self.vars()?);
        let delivery = self.get(|table| &table.delivery).copied().unwrap_or_default();
        let hosts = self.hosts(vars, delivery)?;
        if hosts.is_empty() && self.connector.iter().chain([own]).any(|entry| entry.table.has_rules()) {
            return Err(own.problem(
                "without hosts there is no request for `rules` or `default` to judge; a `gate` asks a person",
            ));
        }
        let is_plain = self.connector.is_some()
            && !own.table.has_rules()
            && own.table.unprotect.is_none()
            && self.exceptions.is_empty();
        let key = is_plain.then(|| (self.base().name.get_ref().clone(), vars.clone()));
        let rules = match key.as_ref().and_then(|key| shared.get(key)) {
            Some(rules) => rules.clone(),
            None => Arc::new(self.rules(&hosts, vars)?),
        };
        shared.extend(key.map(|key| (key, rules.clone())));

        let auth = self.auth();
        let is_anonymous = self.is_anonymous();
        if self.secret.is_none() && !is_anonymous && !self.is_bare {
            return Err(own.problem("a connection needs a `secret`, unless its `auth` is \"client\""));
        }
        let main_route = Arc::new(Route::new(self.form(&auth, vars)?, &Auth::Client));
        let routes = self.routes(&main_route.auth, &hosts, vars)?;
        routes.iter().chain([&main_route]).try_for_each(|route| self.check_form(route, &hosts, delivery))?;

        let placeholder_prefix =
            self.get(|table| &table.placeholder_prefix).map(|prefix| prefix.0.clone()).unwrap_or_default();
        let git_hosts = self.get(|table| &table.git_hosts).map(|hosts| hosts.filled(vars)).transpose();
        let cross_resource = self.get(|table| &table.cross_resource).map(|paths| paths.filled(vars)).transpose();
        Ok(Subject {
            id: (**id).into(),
            secret: self.secret.clone(),
            source: self.source.clone(),
            grants: Vec::new(),
            guard: self.get(|table| &table.guard).copied(),
            gate: self.get(|table| &table.gate).cloned(),
            delivery,
            slots: routes.iter().chain([&main_route]).flat_map(|route| route.auth.slots()).collect(),
            has_default_env: self.get(|table| &table.env).is_none()
                && !auth.derives()
                && delivery != Delivery::SshAgent,
            env: self.env(&placeholder_prefix, (&main_route.auth, delivery), vars)?,
            placeholder_prefix,
            connection: Some(Connection {
                connector: self.base().name.get_ref().to_string(),
                is_provider: self.get(|table| &table.provider) == Some(&true),
                is_bare: self.is_bare,
                is_anonymous,
                rules,
                owner: own.table.scope.as_ref().map(|scope| scope.get_ref().clone()).unwrap_or_default(),
                cross_resource: cross_resource.map_err(|fault| self.vars_problem(fault))?.unwrap_or_default(),
                git_hosts: git_hosts.map_err(|fault| self.vars_problem(fault))?.unwrap_or_default(),
                body_limit: self.get(|table| &table.body_limit).copied(),
                cookies: self.get(|table| &table.cookies) == Some(&true),
                refuse_keys: self.get(|table| &table.refuse_keys).map(|slots| slots.to_vec()).unwrap_or_default(),
                slash_is_data: self.get(|table| &table.encoded_slash).is_some(),
                allow_private: self.get(|table| &table.allow_private).map(|ranges| (**ranges).into()),
                routes,
                main_route,
                recipe: self,
            }),
            hosts: Some(hosts),
        })
    }

    fn form(&self, auth: &Auth, vars: &Vars) -> Result<Auth> {
        match self.secret {
            Some(_) => auth.clone().filled(vars).map_err(|fault| self.vars_problem(fault)),
            None => Ok(Auth::Client),
        }
    }

    fn check_form(&self, route: &Route, hosts: &[HostPattern], delivery: Delivery) -> Result<()> {
        let is_own_server = || !hosts.iter().any(|host| host.names("api.github.com"));
        let fault = match route.minter.as_deref() {
            _ if route.auth.derives() && delivery != Delivery::Gateway => {
                "this `auth` keeps the secret with Keyward, so it takes no other `delivery`"
            }
            Some(Minter::GithubApp(app)) if app.api_url.is_none() && is_own_server() => {
                "api.github.com is not among these hosts, so `github_app` needs an `api_url`"
            }
            _ => return Ok(()),
        };
        Err(self.own.problem(fault))
    }

    fn routes(&self, main_auth: &Auth, hosts: &[HostPattern], vars: &Vars) -> Result<Vec<Arc<Route>>> {
        let Some((entry, routes)) = self.placed(|table| &table.routes) else { return Ok(Vec::new()) };
        let compile = |written: &Spanned<document::Route>| {
            let mut route = written.get_ref().clone();
            let fault = |fault| self.fault_at(entry, written.span(), fault);
            route.hosts.iter_mut().try_for_each(|hosts| hosts.fill(vars)).map_err(fault)?;
            route.paths.iter_mut().try_for_each(|paths| paths.fill(vars)).map_err(fault)?;
            self.check_hosts(entry, written.span(), listed(&route.hosts), hosts)?;
            let auth = self.form(route.auth.as_ref().unwrap_or(main_auth), vars)?;
            let hide = route.hide.into_iter().map(|path| path.0).collect();
            Ok(Arc::new(Route { hosts: route.hosts, paths: route.paths, hide, ..Route::new(auth, main_auth) }))
        };
        routes.iter().map(compile).collect()
    }

    fn env(&self, prefix: &str, (auth, delivery): (&Auth, Delivery), vars: &Vars) -> Result<Vec<(String, String)>> {
        let stand_in = |variable: Option<&str>| placeholder(prefix, self.own.name.get_ref(), variable);
        let Some((entry, written)) = self.placed(|table| &table.env) else {
            return Ok(match (auth, delivery) {
                (Auth::SigV4(_), _) => {
                    AWS_KEYS.iter().take(2).map(|key| (key.to_string(), stand_in(Some(key)))).collect()
                }
                (Auth::Mtls, _) | (_, Delivery::SshAgent) => Vec::new(),
                _ => self.secret.iter().map(|name| (name.trim_start_matches('$').into(), stand_in(None))).collect(),
            });
        };
        let (variables, problem) = (written.get_ref(), |fault| self.fault_at(entry, written.span(), fault));
        if !delivery.hands_over() && variables.values().any(|value| value.names_secret) {
            let fault = "`env` takes {placeholder}; it holds {secret} only with `delivery = \"raw\"` or \"direct\"";
            return Err(problem(fault.into()));
        }
        let needed = variables.iter().filter(|(_, value)| self.secret.is_some() || !value.template.holds_secret());
        needed
            .map(|(name, value)| {
                Ok((name.to_string(), value.template.clone().filled(vars).map_err(problem)?.fill(stand_in)))
            })
            .collect()
    }

    fn rules(&self, hosts: &[HostPattern], vars: &Vars) -> Result<Rules> {
        let layers = self.connector.iter().chain([&self.own]);
        let protected: Vec<_> =
            layers.flat_map(|entry| entry.table.protected.iter().map(move |rule| (entry, rule))).collect();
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
            ordinary.into_iter().flatten().flat_map(|(entry, rules)| rules.iter().map(move |rule| (entry, rule)));
        let exception = |(file, written): &Exception| {
            let rule = written.get_ref().filled(vars).map_err(|fault| file.problem(written.span(), fault))?;
            place(file, written.span(), rule)
        };
        let rules = Lists {
            protected: self.filled(kept, hosts, vars)?,
            ordinary: self.filled(ordinary, hosts, vars)?,
            exceptions: self.exceptions.iter().map(exception).collect::<Result<_>>()?,
        };
        let written_default = self.placed(|table| &table.default).map(|(entry, action)| (&*entry.file, action));
        Ok(Rules::new(rules, default(written_default)))
    }

    fn filled<'a>(
        &self,
        written: impl Iterator<Item = (&'a Entry<Service>, &'a Spanned<Rule>)>,
        hosts: &[HostPattern],
        vars: &Vars,
    ) -> Result<Vec<Arc<Placed>>> {
        let (defaults, mut rules) = (self.defaults(), Vec::new());
        for (entry, written) in written {
            let rule = written.get_ref().filled(vars).map_err(|fault| self.fault_at(entry, written.span(), fault))?;
            check_rule(&entry.file, written)?;
            self.check_hosts(entry, written.span(), listed(&rule.hosts), hosts)?;
            if listed(&rule.unless_set).iter().all(|name| vars.0.get(name) == defaults.0.get(name)) {
                rules.push(place(&entry.file, written.span(), rule)?);
            }
        }
        Ok(rules)
    }

    /// A rule for a host that the connection lacks would never apply. A connector's may, when its hosts are replaced.
    fn check_hosts(
        &self,
        entry: &Entry<Service>,
        span: Range<usize>,
        named: &[HostPattern],
        hosts: &[HostPattern],
    ) -> Result<()> {
        let is_inherited = !entry.is(&self.own) && self.own.table.hosts.is_some();
        let connectors = self.base().table.hosts.as_ref().map_or(&[][..], |hosts| hosts.get_ref());
        let overlaps =
            |host: &HostPattern| hosts.iter().chain(connectors).any(|own| own.includes(host) || host.includes(own));
        match named.iter().find(|host| !is_inherited && !overlaps(host)) {
            Some(host) => Err(entry
                .file
                .problem(span, format!("`{host}` is not among the hosts of `{}`", self.own.name.get_ref()))),
            None => Ok(()),
        }
    }
}

fn check_rule(file: &SourceFile, written: &Spanned<Rule>) -> Result<()> {
    if written.get_ref().tunnel
        || written.get_ref().encoded_slash.is_some()
        || written.get_ref().scopes.is_some()
        || written.get_ref().connection.is_some()
    {
        let fault = "`tunnel` and `scopes` are for egress rules, `connection` for exceptions, and `encoded_slash` for those or a whole connection";
        return Err(file.problem(written.span(), fault));
    }
    Ok(())
}
