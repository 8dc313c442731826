//! What a rank on this host would use, and which rails join two hosts, for the diagnostic commands.
//!
//! The answers come from opening an [`Endpoint`] and from the code that pairs ports for a dial, so they cannot
//! differ from what a job does.

use std::io;
use std::net::IpAddr;

use hawser_sys::interfaces::Interface;
use serde::{Deserialize, Serialize};

use super::address::{self, Address, share_prefix};
use super::{Endpoint, EndpointConfig};
use crate::verbs::{MAX_PORTS, Mismatch, mismatch, pairings};

/// With its headers, a packet of this size crosses any Ethernet.
const SMALL_MTU_BYTES: u16 = 1024;

/// One host's end of a rail.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum RailEnd {
    /// As in `mlx5_0:1`.
    Port(String),
    Interface(String, IpAddr),
    /// For hosts that share no subnet: whichever address answers.
    AnyTcp,
}

impl RailEnd {
    pub fn name(&self) -> &str {
        match self {
            Self::Port(name) | Self::Interface(name, _) => name,
            Self::AnyTcp => "TCP",
        }
    }

    pub fn is_port(&self) -> bool {
        matches!(self, Self::Port(_))
    }
}

/// Whether a rail ought to work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reachability {
    Sure,
    /// It needs a router, or the two ports may be on separate networks.
    Guess,
    Never(Mismatch),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HostInfo {
    address: Address,
    /// Name, address and length of prefix.
    interfaces: Vec<(String, IpAddr, u8)>,
    /// How many of the address's ports a rank on this CPU takes. Ranks elsewhere on the host take the others.
    nearest: usize,
    pub notices: Vec<String>,
}

impl HostInfo {
    /// If the host has more ports than one rank takes, the rest of `candidates` are tried one by one.
    pub fn take(config: &EndpointConfig, candidates: &[String]) -> io::Result<Self> {
        let Endpoint { inventory, found, .. } = Endpoint::open(config.clone())?;
        let (mut address, notices) = (inventory.address, found.notices);
        drop((found.rails, inventory.ports));
        let nearest = address.rdma.len();
        for name in candidates.iter().filter(|_| nearest == MAX_PORTS) {
            if address.rdma.iter().all(|port| port.name != *name)
                && let Ok(alone) = Endpoint::open_on(config.clone(), &RailEnd::Port(name.clone()))
            {
                address.rdma.extend(alone.inventory.address.rdma);
            }
        }
        let interfaces = inventory.interfaces.into_iter().map(|one| (one.name, one.address, one.prefix_bits));
        Ok(Self { address, interfaces: interfaces.collect(), nearest, notices })
    }

    /// If the port could be opened: its MTU, and whether it is among the nearest.
    pub fn port(&self, name: &str) -> Option<(u16, bool)> {
        let index = self.address.rdma.iter().position(|port| port.name == name)?;
        Some((self.address.rdma[index].mtu_bytes, index < self.nearest))
    }

    /// The addresses at which peers may send data over TCP, the best first, each with its interface.
    pub fn tcp_addresses(&self) -> impl Iterator<Item = (&str, IpAddr)> {
        self.address.ips.iter().filter(|_| self.address.tcp).filter_map(|&ip| {
            Some((self.interfaces.iter().find(|interface| interface.1 == ip)?.0.as_str(), ip))
        })
    }

    /// Our end and theirs of each rail, RDMA first. No port is in two.
    pub fn rails_to(&self, far: &Self) -> Vec<([RailEnd; 2], Reachability)> {
        let mut rails = self.rdma_rails_to(far);
        if self.address.tcp && far.address.tcp {
            let shared = self.subnets_shared_with(far);
            let any = shared.is_empty().then_some([RailEnd::AnyTcp, RailEnd::AnyTcp]);
            rails.extend(shared.into_iter().chain(any).map(|ends| (ends, Reachability::Sure)));
        }
        rails
    }

    fn rdma_rails_to(&self, far: &Self) -> Vec<([RailEnd; 2], Reachability)> {
        let (ours, theirs) = (&self.address.rdma, &far.address.rdma);
        let paired = pairings(ours, theirs);
        let possible = paired.iter().map(|(reach, pairing)| {
            let prospect = if reach.is_sure() { Reachability::Sure } else { Reachability::Guess };
            (&ours[usize::from(pairing.near.port)], &theirs[usize::from(pairing.far.port)], prospect)
        });
        // Explain why ports of the same name do not pair. If none pair at all, the first two serve as the example.
        let twins =
            ours.iter().filter_map(|near| Some((near, theirs.iter().find(|far| far.name == near.name)?)));
        let firsts = ours.first().zip(theirs.first());
        let impossible = twins.chain(firsts).filter_map(|(near, far)| {
            let why = mismatch(near, far).filter(|why| paired.is_empty() || *why != Mismatch::LinkLayer)?;
            Some((near, far, Reachability::Never(why)))
        });
        let mut rails: Vec<([RailEnd; 2], Reachability)> = Vec::new();
        for (near, far, prospect) in possible.chain(impossible) {
            let ends = [near, far].map(|port| RailEnd::Port(port.name.clone()));
            if rails.iter().all(|(taken, _)| taken[0] != ends[0] && taken[1] != ends[1]) {
                rails.push((ends, prospect));
            }
        }
        rails
    }

    fn subnets_shared_with(&self, far: &Self) -> Vec<[RailEnd; 2]> {
        let interface = |(name, address, prefix_bits)| Interface { name, address, prefix_bits };
        let ours = Vec::from_iter(self.interfaces.iter().cloned().map(interface));
        let mut shared: Vec<[RailEnd; 2]> = Vec::new();
        for ip in address::to_dial(&ours, &far.address.ips) {
            let near = ours.iter().find(|own| share_prefix(own.address, ip, own.prefix_bits));
            if let Some(near) = near.filter(|near| address::leads_to_other_hosts(near))
                && self.address.ips.contains(&near.address)
                && shared.iter().all(|ends| ends[0].name() != near.name)
                && let Some((name, _)) = far.tcp_addresses().find(|theirs| theirs.1 == ip)
            {
                shared.push([
                    RailEnd::Interface(near.name.clone(), near.address),
                    RailEnd::Interface(name.into(), ip),
                ]);
            }
        }
        shared
    }
}

impl Endpoint {
    /// An endpoint that can use only this one rail, so that a fault shows instead of causing a failover.
    pub fn open_on(mut config: EndpointConfig, outlet: &RailEnd) -> io::Result<Self> {
        (config.rdma, config.tcp) = (outlet.is_port(), !outlet.is_port());
        if let RailEnd::Port(name) = outlet {
            config.devices.keep_to_port(name);
        }
        let mut endpoint = Self { pads_handshakes: false, ..Self::open(config)? };
        let address = &mut endpoint.inventory.address;
        address.spare_ips.clear();
        match outlet {
            RailEnd::Port(name) if !address.rdma.iter().map(|port| &port.name).eq([name]) => {
                return Err(io::Error::other(format!("{name} is down, or cannot be opened")));
            }
            RailEnd::Interface(_, ip) => address.ips = vec![*ip],
            _ => {}
        }
        Ok(endpoint)
    }

    /// Keeps RDMA packets small, which tells a hop that drops long ones from a dead one.
    pub fn shrink_packets(&mut self) {
        for port in &mut self.inventory.address.rdma {
            port.mtu_bytes = port.mtu_bytes.min(SMALL_MTU_BYTES);
        }
    }
}
