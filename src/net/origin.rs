//! Scheme, host and port: the one parser for every host that an agent or an owner writes.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;
use std::sync::Arc;

use http::uri::PathAndQuery;

use crate::config::from_text;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scheme {
    Http,
    Https,
}

impl Scheme {
    pub fn default_port(self) -> u16 {
        match self {
            Self::Http => 80,
            Self::Https => 443,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Http => "http",
            Self::Https => "https",
        }
    }

    /// The scheme that `url` starts with, if any, and the rest.
    pub fn split(url: &str) -> Result<(Option<Self>, &str), &'static str> {
        match url.split_once("://") {
            None => Ok((None, url)),
            Some((name, rest)) if name.eq_ignore_ascii_case("https") => Ok((Some(Self::Https), rest)),
            Some((name, rest)) if name.eq_ignore_ascii_case("http") => Ok((Some(Self::Http), rest)),
            Some(_) => Err("the scheme must be http or https"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Origin {
    pub scheme: Scheme,
    /// Lower case, without a final dot; an IP address in its one canonical spelling, IPv6 in brackets.
    host: Arc<str>,
    pub port: u16,
}

impl Origin {
    /// Reads `host` or `host:port`.
    pub fn parse(scheme: Scheme, authority: &str) -> Result<Self, &'static str> {
        let (host, port) = split_port(authority)?;
        Ok(Self { scheme, host: canonical_host(host)?.into(), port: port.unwrap_or(scheme.default_port()) })
    }

    pub fn host(&self) -> &str {
        &self.host
    }

    pub fn ip(&self) -> Option<IpAddr> {
        self.host.trim_matches(['[', ']']).parse().ok()
    }

    pub fn with_scheme(&self, scheme: Scheme) -> Self {
        Self { scheme, ..self.clone() }
    }

    /// As a `Host` header gives it.
    pub fn authority(&self) -> String {
        if self.port == self.scheme.default_port() {
            self.host.to_string()
        } else {
            format!("{}:{}", self.host, self.port)
        }
    }

    /// Whether `authority` names this origin in the canonical spelling of its host.
    pub fn is_spelled(&self, authority: &str) -> bool {
        authority.strip_prefix(&*self.host).is_some_and(|rest| match rest.strip_prefix(':') {
            Some(port) => parse_port(port) == Ok(self.port) && !port.starts_with('0'),
            None => rest.is_empty() && self.port == self.scheme.default_port(),
        })
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}://{}", self.scheme.name(), self.authority())
    }
}

/// An address that an owner gives Keyward to call.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Url {
    pub origin: Origin,
    pub path: PathAndQuery,
}

impl Url {
    /// This address with `more` after its path, and without its query.
    pub fn join(&self, more: &str) -> Result<Self, &'static str> {
        format!("{}{}{more}", self.origin, self.path.path().trim_end_matches('/')).parse()
    }
}

impl FromStr for Url {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (scheme, rest) = Scheme::split(text.trim())?;
        let (authority, path) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
        let origin = Origin::parse(scheme.ok_or("a URL starts with https:// or http://")?, authority)?;
        let path = format!("/{}", path.strip_prefix('/').unwrap_or(path));
        Ok(Self { origin, path: path.try_into().map_err(|_| "the URL's path must be percent-encoded")? })
    }
}

impl fmt::Display for Url {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}{}", self.origin, self.path)
    }
}

from_text!(Url);

pub(super) fn split_port(authority: &str) -> Result<(&str, Option<u16>), &'static str> {
    match authority.rsplit_once(':') {
        Some((host, _)) if host.contains(':') && !host.starts_with('[') => Err("an IPv6 address goes in brackets"),
        Some((host, port)) if !port.ends_with(']') => Ok((host, Some(parse_port(port)?))),
        _ => Ok((authority, None)),
    }
}

fn parse_port(digits: &str) -> Result<u16, &'static str> {
    let port = digits.parse().ok().filter(|port| *port != 0 && !digits.starts_with('+'));
    port.ok_or("the port must be a number from 1 to 65535")
}

pub(super) fn canonical_host(host: &str) -> Result<String, &'static str> {
    if let Some(inner) = host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
        let address: Ipv6Addr = inner.parse().map_err(|_| "the brackets do not hold an IPv6 address")?;
        return Ok(address.to_ipv4_mapped().map_or_else(|| format!("[{address}]"), |v4| v4.to_string()));
    }
    if !host.is_ascii() {
        return Err("an international host name must be written in its xn-- form");
    }
    let name = host.strip_suffix('.').unwrap_or(host).to_ascii_lowercase();
    let is_label = |label: &str| {
        (1..=63).contains(&label.len())
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    if name.len() > 253 || !name.split('.').all(is_label) {
        return Err("a host is labels of letters, digits and hyphens, joined by dots");
    }
    // Resolvers read `0x7f.1` and `2130706433` as addresses, which no host rule would recognise.
    let last = name.rsplit('.').next().unwrap_or_default();
    let numeric = last.starts_with("0x") || last.bytes().all(|byte| byte.is_ascii_digit());
    if numeric && name.parse::<Ipv4Addr>().is_err() {
        return Err("an IPv4 address must be four decimal numbers");
    }
    Ok(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_host_has_one_spelling() {
        for (written, canonical) in [
            ("API.Example.com.", "https://api.example.com"),
            ("a.test:443", "https://a.test"),
            ("a.test:08443", "https://a.test:8443"),
            ("[2001:DB8:0::1]", "https://[2001:db8::1]"),
            ("[::ffff:192.0.2.1]:8", "https://192.0.2.1:8"),
        ] {
            assert_eq!(Origin::parse(Scheme::Https, written).unwrap().to_string(), canonical);
        }
    }

    #[test]
    fn ambiguous_hosts_are_refused() {
        let hosts =
            ["", ".", "a..b", "a.b..", "u@a.b", "a.b:", "a.b:0", "a.b:+1", "a.b:65536", "::1", "[a]", "[::1%25lo]"];
        for host in hosts.into_iter().chain(["0x7f.1", "2130706433", "127.1", "0177.0.0.1", "a%2eb", "é.test", "a b"])
        {
            assert!(Origin::parse(Scheme::Https, host).is_err(), "{host}");
        }
    }
}
