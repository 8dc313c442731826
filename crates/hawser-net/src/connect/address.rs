//! What a rank publishes about itself, and which of a peer's IP addresses are worth dialling.

use std::io;
use std::net::{IpAddr, Ipv4Addr};

use hawser_sys::interfaces::Interface;
use serde::{Deserialize, Serialize};

use super::sockets::SocketInfo;
use crate::verbs::PortInfo;

/// Launchers limit the size of what a rank publishes.
const MAX_ADDRESSES: usize = 8;
/// Bridges and tunnels that container and virtual-machine tools make, which seldom lead to another host.
const PRIVATE_NETWORKS: [&str; 9] =
    ["docker", "br-", "virbr", "lxcbr", "lxdbr", "podman", "cni", "vmnet", "vboxnet"];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Address {
    pub host: String,
    pub port: u16,
    pub ips: Vec<IpAddr>,
    /// Addresses on interfaces that the user has excluded from data. They are dialled only to see if the rank
    /// lives.
    pub spare_ips: Vec<IpAddr>,
    /// Whether it lets TCP carry data. The handshake may use it regardless.
    pub tcp: bool,
    pub rdma: Vec<PortInfo>,
    /// Whether it lets those ports make reliable connections.
    pub connects: bool,
    pub sockets: Vec<SocketInfo>,
    /// The launcher holds version 0. Later ones, after a device has come up, travel with handshakes.
    pub version: u32,
}

impl Address {
    pub fn encode(&self) -> Vec<u8> {
        postcard::to_allocvec(self).expect("an address can be encoded")
    }

    /// What a handshake must carry: nothing while this is the published version.
    pub fn update(&self) -> Vec<u8> {
        if self.version == 0 { Vec::new() } else { self.encode() }
    }

    pub fn decode(bytes: &[u8]) -> io::Result<Self> {
        postcard::from_bytes(bytes)
            .map_err(|_| io::Error::other("it published an address that makes no sense"))
    }
}

/// Whether two addresses of one family agree in their first `bits`.
pub(crate) fn share_prefix(a: IpAddr, b: IpAddr, bits: u8) -> bool {
    let agreeing = match (a, b) {
        (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
        (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
        _ => return false,
    };
    agreeing >= u32::from(bits)
}

fn is_private_network(interface: &Interface) -> bool {
    PRIVATE_NETWORKS.iter().any(|prefix| interface.name.starts_with(prefix))
}

/// Whether two hosts that share this interface's subnet can be taken to share a network.
pub(crate) fn leads_to_other_hosts(interface: &Interface) -> bool {
    let link_local = matches!(interface.address, IpAddr::V4(address) if address.is_link_local());
    !(link_local || is_private_network(interface))
}

/// The addresses by which other hosts may reach this one, the likeliest first.
pub fn to_publish(interfaces: &[Interface], ipv6: bool) -> Vec<IpAddr> {
    let mut usable = Vec::from_iter(interfaces.iter().filter(|interface| match interface.address {
        IpAddr::V4(address) => !address.is_loopback(),
        IpAddr::V6(address) => ipv6 && !address.is_loopback() && !address.is_unicast_link_local(),
    }));
    usable.sort_by_key(|interface| (is_private_network(interface), interface.address.is_ipv6()));
    usable.iter().map(|interface| interface.address).take(MAX_ADDRESSES).collect()
}

/// The addresses of a peer on another node to try, the likeliest first.
pub fn to_dial(ours: &[Interface], theirs: &[IpAddr]) -> Vec<IpAddr> {
    // An address that we have too, like docker0's, would lead back here.
    let mut foreign =
        Vec::from_iter(theirs.iter().copied().filter(|ip| ours.iter().all(|own| own.address != *ip)));
    foreign.sort_by_key(|&ip| match ours.iter().find(|own| share_prefix(own.address, ip, own.prefix_bits)) {
        Some(own) if is_private_network(own) => 2,
        Some(_) => 0,
        None => 1,
    });
    // With no address of its own, the other node can only be this host under another name.
    if foreign.is_empty() { vec![Ipv4Addr::LOCALHOST.into()] } else { foreign }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn host(interfaces: &[(&str, &str, u8)]) -> Vec<Interface> {
        let interface = |&(name, address, prefix_bits): &(&str, &str, u8)| Interface {
            name: name.into(),
            address: address.parse().unwrap(),
            prefix_bits,
        };
        interfaces.iter().map(interface).collect()
    }

    fn ips(addresses: &[&str]) -> Vec<IpAddr> {
        addresses.iter().map(|address| address.parse().unwrap()).collect()
    }

    fn typical() -> Vec<Interface> {
        host(&[
            ("lo", "127.0.0.1", 8),
            ("docker0", "172.17.0.1", 16),
            ("virbr0", "192.168.122.1", 24),
            ("eth0", "fe80::1", 64),
            ("eth0", "fd00::1", 64),
            ("eth0", "10.0.0.1", 24),
        ])
    }

    #[test]
    fn real_interfaces_are_published_first_and_local_addresses_never() {
        assert_eq!(
            to_publish(&typical(), true),
            ips(&["10.0.0.1", "fd00::1", "172.17.0.1", "192.168.122.1"])
        );
        assert_eq!(to_publish(&typical(), false), ips(&["10.0.0.1", "172.17.0.1", "192.168.122.1"]));
    }

    #[test]
    fn a_shared_subnet_is_dialled_before_a_routed_one_and_our_own_address_never() {
        let theirs = ips(&["192.168.122.7", "172.17.0.1", "10.5.0.2", "10.0.0.2"]);
        assert_eq!(to_dial(&typical(), &theirs), ips(&["10.0.0.2", "10.5.0.2", "192.168.122.7"]));
    }

    #[test]
    fn this_host_under_another_name_is_dialled_on_loopback() {
        assert_eq!(to_dial(&typical(), &to_publish(&typical(), true)), ips(&["127.0.0.1"]));
    }
}
