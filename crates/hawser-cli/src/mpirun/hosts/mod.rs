//! The hosts that a command line names, and which of them is this one.

mod site;
mod syntax;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::net::{IpAddr, UdpSocket};

use serde::{Deserialize, Serialize};

pub use self::site::{Named, Site};
pub use self::syntax::{parse_list, read_file};
use super::placement::Pattern;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Host {
    pub name: String,
    /// Absent when it is the host's number of cores.
    pub slots: Option<u32>,
    pub max_slots: Option<u32>,
    /// `NAME:*` asks for all of its slots, where a bare name in a list means one.
    pub is_whole: bool,
    /// `^NAME` leaves it out.
    pub is_excluded: bool,
    /// With `slots+=N` or `slots-=N`, whether `slots` is added to those that the host has, or taken from them.
    pub rises: Option<bool>,
    /// For the login.
    pub user: Option<String>,
    pub port: Option<u16>,
    #[serde(skip)]
    pub binding: Option<Pattern>,
    /// A field of its line that has no effect, with the reason.
    #[serde(skip)]
    pub ignored: Option<&'static str>,
}

impl Host {
    pub fn named(name: &str) -> Host {
        Host { name: name.into(), ..Host::default() }
    }
}

/// The `b` of `a@b`.
pub fn without_user(name: &str) -> &str {
    name.rsplit('@').next().unwrap_or(name)
}

/// Adds up the mentions of each host. One of several that gives no count counts one slot.
pub fn merge(mentions: Vec<Host>) -> Vec<Host> {
    let mut hosts: Vec<Host> = Vec::new();
    let mut positions = HashMap::new();
    for mut mention in mentions {
        mention.slots = mention.slots.or(mention.max_slots);
        let position = *positions.entry(mention.name.to_lowercase()).or_insert(hosts.len());
        match hosts.get_mut(position) {
            Some(host) => {
                host.slots = Some(host.slots.unwrap_or(1).saturating_add(mention.slots.unwrap_or(1)));
                host.max_slots = host.max_slots.zip(mention.max_slots).map(|(a, b)| a.saturating_add(b));
            }
            None => hosts.push(mention),
        }
    }
    hosts
}

/// Decides without a name server, which may be slow or out of reach.
pub fn is_this_host(name: &str, this_host: &str) -> bool {
    if let Ok(address) = name.parse::<IpAddr>() {
        // Connecting a datagram socket sends nothing. The route to our own address starts at that address.
        let any: IpAddr = if address.is_ipv4() { [0u8; 4].into() } else { [0u8; 16].into() };
        let source = UdpSocket::bind((any, 0))
            .and_then(|socket| socket.connect((address, 9)).and(socket.local_addr()));
        return source.is_ok_and(|source| source.ip() == address);
    }
    let is_short_for = |short: &str, long: &str| {
        long.split('.').next().is_some_and(|first| first.eq_ignore_ascii_case(short))
    };
    name.eq_ignore_ascii_case(this_host)
        || is_short_for("localhost", name)
        || is_short_for(name, this_host)
        || is_short_for(this_host, name)
}
