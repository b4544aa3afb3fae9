//! The variables that put a sandbox behind Keyward.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use crate::credential::{Secret, variables_of};
use crate::net::{HostPattern, Origin};
use crate::policy::{Reach, Subject};

/// httpx throws on a range or a bracketed address here.
const NO_PROXY: [&str; 3] = ["localhost", "127.0.0.1", "::1"];
/// These add to the system's roots, so they name the CA alone.
pub const ADDS_TRUST: [&str; 2] = ["NODE_EXTRA_CA_CERTS", "DENO_CERT"];
/// These replace the system's roots, so they name the bundle.
pub const REPLACES_TRUST: [&str; 11] = [
    "SSL_CERT_FILE",
    "CURL_CA_BUNDLE",
    "REQUESTS_CA_BUNDLE",
    "PIP_CERT",
    "GIT_SSL_CAINFO",
    "CARGO_HTTP_CAINFO",
    "AWS_CA_BUNDLE",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
    "HTTPLIB2_CA_CERTS",
    "CLOUDSDK_CORE_CUSTOM_CA_CERTS_FILE",
    "NIX_SSL_CERT_FILE",
];

pub struct Sandbox<'a> {
    /// With the lease's token in it.
    pub proxy_url: &'a str,
    /// Where the sandbox sees `certs/`.
    pub certs: &'a Path,
    pub no_proxy: &'a [String],
}

#[derive(Default)]
pub struct Holding {
    pub secret: Option<Arc<Secret>>,
    pub is_handed_over: bool,
}

impl Sandbox<'_> {
    pub fn variables(&self, reach: &Reach, mut secret_of: impl FnMut(&Subject) -> Holding) -> BTreeMap<String, String> {
        let mut subjects = reach.subjects();
        // Where several name one variable, a secret's placeholder wins, because it works on a connection's hosts too;
        // and then that of the narrowest scope.
        subjects.sort_by_cached_key(|subject| (subject.connection.is_none(), reach.source_of(subject)));
        let forges =
            subjects.iter().flat_map(|subject| &subject.connection).flat_map(|connection| &connection.git_hosts);
        let mut variables = git_over_https(forges);
        for subject in subjects {
            let Holding { secret, is_handed_over } = secret_of(subject);
            // An agent must not get to set PATH or LD_PRELOAD for its future sandboxes, or shadow a connection's variable.
            let is_keys_name = ["KEY", "TOKEN", "SECRET", "PASSWORD"].iter().any(|end| subject.id.ends_with(end));
            let is_agents =
                subject.connection.is_none() && secret.as_ref().is_some_and(|secret| secret.is_named_by_agent());
            if !is_agents || (is_keys_name && !variables.contains_key(&*subject.id)) {
                variables.extend(variables_of(subject, secret.as_deref(), is_handed_over));
            }
        }

        let no_proxy: Vec<_> = NO_PROXY.into_iter().chain(self.no_proxy.iter().map(String::as_str)).collect();
        for (name, value) in
            [("HTTP_PROXY", self.proxy_url), ("HTTPS_PROXY", self.proxy_url), ("NO_PROXY", &no_proxy.join(","))]
        {
            variables.extend([(name.into(), value.into()), (name.to_lowercase(), value.into())]);
        }
        variables.insert("NODE_USE_ENV_PROXY".into(), "1".into());
        for (names, file) in [(&ADDS_TRUST[..], "ca.pem"), (&REPLACES_TRUST[..], "bundle.pem")] {
            variables.extend(names.iter().map(|name| (name.to_string(), self.certs.join(file).display().to_string())));
        }
        variables
    }
}

/// Has git take a forge's SSH remotes for their HTTPS equals, which the proxy can judge.
fn git_over_https<'a>(forges: impl Iterator<Item = &'a HostPattern>) -> BTreeMap<String, String> {
    let rewrites = forges.filter_map(HostPattern::origin).flat_map(|origin: Origin| {
        let (key, host) = (format!("url.{origin}/.insteadOf"), origin.host());
        [format!("git@{host}:"), format!("ssh://git@{host}/")].map(|remote| (key.clone(), remote))
    });
    let mut variables = BTreeMap::new();
    for (number, (key, remote)) in rewrites.enumerate() {
        variables.insert(format!("GIT_CONFIG_KEY_{number}"), key);
        variables.insert(format!("GIT_CONFIG_VALUE_{number}"), remote);
        variables.insert("GIT_CONFIG_COUNT".into(), (number + 1).to_string());
    }
    variables
}
