//! What a rank on this host would use, and which rails join two hosts, for the diagnostic commands.
//!
//! The answers come from opening an [`Endpoint`] and from the code that pairs ports for a dial, so they cannot
//! differ from what a job does.

use std::io;
use std::net::IpAddr;

use hawser_boot::Transports;
use hawser_sys::interfaces::Interface;
use serde::{Deserialize, Serialize};

use super::address::{self, Address, share_prefix};
use super::sockets::ofi_pairs;
use super::{Endpoint, EndpointConfig};
use crate::route::Datagrams;
use crate::verbs::{Mismatch, PortInfo, mismatch, pairings};

/// With its headers, a packet of this size crosses any Ethernet.
const SMALL_MTU_BYTES: u16 = 1024;

/// One host's end of a rail.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum RailEnd {
    /// As in `mlx5_0:1`.
    Port(String),
    /// A device that libfabric drives.
    Fabric(String),
    Interface(String, IpAddr),
    /// For hosts that share no subnet: whichever address answers.
    AnyTcp,
}

impl RailEnd {
    pub fn name(&self) -> &str {
        match self {
            Self::Port(name) | Self::Fabric(name) | Self::Interface(name, _) => name,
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

/// A port that a job can use.
pub struct UsablePort {
    pub mtu_bytes: u16,
    /// It is slower than another, and so is only for failover and for hosts that lack the faster network.
    pub is_standby: bool,
    pub traffic_class: u8,
}

/// An endpoint of libfabric that a job would open.
#[derive(Serialize)]
pub struct FabricEndpoint<'a> {
    pub provider: &'a str,
    pub device: &'a str,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HostInfo {
    address: Address,
    /// Name, address and length of prefix.
    interfaces: Vec<(String, IpAddr, u8)>,
    /// Of each port, what it sends RoCE v2 in.
    traffic_classes: Vec<u8>,
    pub notices: Vec<String>,
}

impl HostInfo {
    /// Opens each port in turn, and leaves out those that a job would fail to open.
    pub fn take(config: &EndpointConfig) -> io::Result<Self> {
        // As in a job that is large enough for datagrams.
        let config = &EndpointConfig { remote_peers: usize::MAX, ..config.clone() };
        let Endpoint { inventory, found, .. } = Endpoint::open(config.clone())?;
        let class_if_usable = |index| {
            let port = inventory
                .port(index)
                .ok()
                .filter(|port| port.open.is_some() || inventory.open_rail(index).is_ok())?;
            Some(config.fabric.traffic_class.unwrap_or(port.candidate.attributes.traffic_class))
        };
        let ports = inventory.address.rdma.iter().enumerate();
        let (rdma, traffic_classes) =
            ports.filter_map(|(index, port)| Some((port.clone(), class_if_usable(index)?))).unzip();
        let interfaces = inventory.interfaces.into_iter().map(|one| (one.name, one.address, one.prefix_bits));
        let address = Address { rdma, ..inventory.address };
        Ok(Self { address, interfaces: interfaces.collect(), traffic_classes, notices: found.notices })
    }

    pub fn port(&self, name: &str) -> Option<UsablePort> {
        let ports = &self.address.rdma;
        let index = ports.iter().position(|port| port.name == name)?;
        Some(UsablePort {
            mtu_bytes: ports[index].mtu_bytes,
            is_standby: Some(ports[index].megabits()) < ports.iter().map(PortInfo::megabits).max(),
            traffic_class: self.traffic_classes[index],
        })
    }

    pub fn fabric_endpoints(&self) -> impl Iterator<Item = FabricEndpoint<'_>> {
        let sockets = self.address.sockets.iter().filter(|socket| socket.kind == Datagrams::Ofi);
        sockets.map(|socket| FabricEndpoint { provider: &socket.provider, device: &socket.name })
    }

    /// Whether that port has opened a queue pair for unreliable datagrams.
    pub fn has_datagrams(&self, port: &str) -> bool {
        self.address.socket(Datagrams::Ud, port).is_some()
    }

    fn interfaces(&self) -> Vec<Interface> {
        let interface = |(name, address, prefix_bits)| Interface { name, address, prefix_bits };
        self.interfaces.iter().cloned().map(interface).collect()
    }

    /// The addresses at which peers may send data over TCP, the best first, each with its interface.
    pub fn tcp_addresses(&self) -> impl Iterator<Item = (&str, IpAddr)> {
        self.address.ips.iter().filter(|_| self.address.tcp).filter_map(|&ip| {
            Some((self.interfaces.iter().find(|interface| interface.1 == ip)?.0.as_str(), ip))
        })
    }

    /// Our end and theirs of each rail, TCP last. No port is in two.
    pub fn rails_to(&self, far: &Self) -> Vec<([RailEnd; 2], Reachability)> {
        let twins = ofi_pairs(&self.address, &self.interfaces(), &far.address)
            .into_iter()
            .filter(|pair| pair.is_sure);
        let ends = twins.map(|pair| {
            pair.ends(&self.address, &far.address).map(|socket| RailEnd::Fabric(socket.name.clone()))
        });
        let mut rails = Vec::from_iter(ends.map(|ends| (ends, Reachability::Sure)));
        rails.extend(self.rdma_rails_to(far));
        if self.address.tcp && far.address.tcp {
            let shared = self.subnets_shared_with(far);
            let any = shared.is_empty().then_some([RailEnd::AnyTcp, RailEnd::AnyTcp]);
            rails.extend(shared.into_iter().chain(any).map(|ends| (ends, Reachability::Sure)));
        }
        rails
    }

    fn rdma_rails_to(&self, far: &Self) -> Vec<([RailEnd; 2], Reachability)> {
        let (ours, theirs) = (&self.address.rdma, &far.address.rdma);
        let paired = pairings(ours, theirs, true);
        let possible = paired.iter().filter(|pair| !pair.is_alternative).map(|pair| {
            let [near, far] = pair.ports(ours, theirs);
            (near, far, if pair.reach.is_sure() { Reachability::Sure } else { Reachability::Guess })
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
        let ours = self.interfaces();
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
        let (allowed, none) = (config.transports, Transports::default());
        config.transports = match outlet {
            RailEnd::Port(_) => Transports { rdma: !allowed.ud, ud: allowed.ud, ..none },
            RailEnd::Fabric(_) => Transports { ofi: true, ..none },
            RailEnd::Interface(..) | RailEnd::AnyTcp => Transports { tcp: true, ..none },
        };
        if let RailEnd::Port(name) = outlet {
            config.devices.keep_to_port(name);
        }
        let mut endpoint = Self { pads_handshakes: false, ..Self::open(config)? };
        let address = &mut endpoint.inventory.address;
        address.spare_ips.clear();
        for socket in address.sockets.iter_mut().filter(|socket| socket.kind == Datagrams::Ofi) {
            socket.carries_data = *outlet == RailEnd::Fabric(socket.name.clone());
        }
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
