//! The address guard: which addresses an agent's request may be sent to.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::str::FromStr;

use ipnet::{IpNet, Ipv4Net, Ipv6Net};

use crate::config::from_text;

/// An address that passed the guard. The dialer takes no other kind.
#[derive(Clone, Copy, Debug)]
pub struct VettedAddr(SocketAddr);

impl VettedAddr {
    pub fn get(self) -> SocketAddr {
        self.0
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Blocked {
    SpecialPurpose,
    OwnListener,
}

#[derive(Debug, Default)]
pub struct Guard {
    pub allow_private: Vec<AddrRange>,
    pub own_listeners: Vec<SocketAddr>,
}

impl Guard {
    pub fn vet(&self, address: SocketAddr, exceptions: &[AddrRange]) -> Result<VettedAddr, Blocked> {
        let vetted = self.vet_configured(address)?;
        let excepted = || self.allow_private.iter().chain(exceptions).any(|range| range.contains(address));
        if is_public(address.ip()) || excepted() { Ok(vetted) } else { Err(Blocked::SpecialPurpose) }
    }

    /// For an address that the owner wrote into the settings, which may be private.
    pub fn vet_configured(&self, address: SocketAddr) -> Result<VettedAddr, Blocked> {
        let ip = address.ip().to_canonical();
        let reaches = |own: &SocketAddr| {
            // Only an address of this machine can be bound.
            let local = || own.ip().is_unspecified() && UdpSocket::bind((ip, 0)).map_or_else(maybe_local, |_| true);
            own.port() == address.port() && (own.ip().to_canonical() == ip || ip.is_unspecified() || local())
        };
        if self.own_listeners.iter().any(reaches) { Err(Blocked::OwnListener) } else { Ok(VettedAddr(address)) }
    }
}

fn maybe_local(bind_error: std::io::Error) -> bool {
    bind_error.kind() != std::io::ErrorKind::AddrNotAvailable
}

const fn v4(octets: [u8; 4], prefix: u8) -> Ipv4Net {
    Ipv4Net::new_assert(Ipv4Addr::from_octets(octets), prefix)
}

const fn v6(first: u16, second: u16, prefix: u8) -> Ipv6Net {
    Ipv6Net::new_assert(Ipv6Addr::new(first, second, 0, 0, 0, 0, 0, 0), prefix)
}

/// IANA's special-purpose blocks that are not globally reachable, multicast, and Azure's host agent.
const SPECIAL_V4: [Ipv4Net; 15] = [
    v4([0, 0, 0, 0], 8),
    v4([10, 0, 0, 0], 8),
    v4([100, 64, 0, 0], 10),
    v4([127, 0, 0, 0], 8),
    v4([168, 63, 129, 16], 32),
    v4([169, 254, 0, 0], 16),
    v4([172, 16, 0, 0], 12),
    v4([192, 0, 0, 0], 24),
    v4([192, 0, 2, 0], 24),
    v4([192, 88, 99, 0], 24),
    v4([192, 168, 0, 0], 16),
    v4([198, 18, 0, 0], 15),
    v4([198, 51, 100, 0], 24),
    v4([203, 0, 113, 0], 24),
    v4([224, 0, 0, 0], 3),
];
const GLOBAL_UNICAST: Ipv6Net = v6(0x2000, 0, 3);
/// Protocol assignments (Teredo among them) and documentation.
const SPECIAL_V6: [Ipv6Net; 3] = [v6(0x2001, 0, 23), v6(0x2001, 0xdb8, 32), v6(0x3fff, 0, 20)];

fn is_public(ip: IpAddr) -> bool {
    let embedded = |high: u16, low: u16| is_public(Ipv4Addr::from(u32::from(high) << 16 | u32::from(low)).into());
    match ip.to_canonical() {
        IpAddr::V4(ip) => !SPECIAL_V4.iter().any(|block| block.contains(&ip)),
        IpAddr::V6(ip) => match ip.segments() {
            // NAT64 and 6to4 lead to the IPv4 address that they hold.
            [0x64, 0xff9b, 0, 0, 0, 0, high, low] | [0x2002, high, low, ..] => embedded(high, low),
            _ => GLOBAL_UNICAST.contains(&ip) && !SPECIAL_V6.iter().any(|block| block.contains(&ip)),
        },
    }
}

/// `10.20.0.0/16`, `10.20.0.5`, or one port of one address: `127.0.0.1:9000`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AddrRange {
    block: IpNet,
    port: Option<u16>,
}

impl AddrRange {
    pub fn contains(&self, address: SocketAddr) -> bool {
        self.block.contains(&address.ip().to_canonical()) && self.port.is_none_or(|port| port == address.port())
    }
}

impl FromStr for AddrRange {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        if let Ok(address) = text.parse::<SocketAddr>() {
            return Ok(Self { block: address.ip().to_canonical().into(), port: Some(address.port()) });
        }
        let block = text.parse().or_else(|_| text.parse().map(|ip: IpAddr| ip.to_canonical().into()));
        let block = block.map_err(|_| "expected an address (10.0.0.5), a block (10.0.0.0/16) or address:port")?;
        Ok(Self { block, port: None })
    }
}

impl fmt::Display for AddrRange {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.port {
            Some(port) => SocketAddr::new(self.block.addr(), port).fmt(f),
            None => self.block.fmt(f),
        }
    }
}

from_text!(AddrRange);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn special_purpose_addresses_are_not_public() {
        let special = "0.0.0.0 10.1.2.3 100.100.100.200 127.8.8.8 168.63.129.16 169.254.169.254 172.31.255.255 \
            192.0.0.192 192.168.0.1 198.19.0.1 224.0.0.1 255.255.255.255 :: ::1 ::10.0.0.1 ::ffff:10.0.0.1 \
            64:ff9b::a9fe:a9fe 64:ff9b:1::1 2002:7f00:1:: 2001::1 2001:db8::1 fd00:ec2::254 fe80::1 fec0::1 ff02::1";
        for ip in special.split_whitespace() {
            assert!(!is_public(ip.parse().unwrap()), "{ip}");
        }
        for ip in "1.1.1.1 100.128.0.1 172.32.0.1 223.0.0.1 ::ffff:1.1.1.1 64:ff9b::101:101 2606:4700::1".split(' ') {
            assert!(is_public(ip.parse().unwrap()), "{ip}");
        }
    }

    #[test]
    fn exceptions_never_open_keywards_own_listeners() {
        let guard = Guard {
            allow_private: vec!["127.0.0.0/8".parse().unwrap(), "0.0.0.0".parse().unwrap()],
            own_listeners: vec!["127.0.0.1:8381".parse().unwrap(), "0.0.0.0:8380".parse().unwrap()],
        };
        let vet = |address: &str| guard.vet(address.parse().unwrap(), &["10.0.0.1:80".parse().unwrap()]).err();
        for own in ["127.0.0.1:8381", "[::ffff:127.0.0.1]:8381", "0.0.0.0:8381", "127.0.0.2:8380"] {
            assert_eq!(vet(own), Some(Blocked::OwnListener), "{own}");
        }
        assert_eq!(vet("127.0.0.1:9000"), None);
        assert_eq!(vet("10.0.0.1:80"), None);
        assert_eq!(vet("10.0.0.1:81"), Some(Blocked::SpecialPurpose));
    }
}
