//! The tables of `keyward.toml` that are about the network.

use std::net::SocketAddr;
use std::path::PathBuf;

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::Deserialize;

use super::{AddrRange, HostPattern, NoProxy, ProxyUrl};
use crate::config::{List, Text};

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Tls {
    pub cert: PathBuf,
    pub key: PathBuf,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Upstream {
    pub ca_files: List<PathBuf, true>,
    pub resolve: IndexMap<HostPattern, List<Text<SocketAddr>>>,
    pub allow_private: List<AddrRange, true>,
    pub proxy: Option<ProxyUrl>,
    pub no_proxy: List<NoProxy, true>,
}
