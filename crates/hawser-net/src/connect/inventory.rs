//! The ports and interfaces that this rank uses.
//!
//! It publishes every live port, since on isolated rails a peer can reach it only over the same rail. A port's pools
//! and queues cost memory and polling, so only the preferred port is opened at once, and each other by its first dial.
//!
//! What goes down stays listed and is retried. Peers name a port by its index, so indices never change.

use std::cmp::Reverse;
use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use hawser_sys::interfaces::Interface;
use hawser_sys::locality::Locality;

use super::adapters::{self, Adapters};
use super::address::{self, Address, share_prefix};
use super::{EndpointConfig, Shared, rail_of};
use crate::datagram::Socket;
use crate::ofi::{self, Discovery};
use crate::rail::{ConnectorEvent, device_removed};
use crate::route::Route;
use crate::verbs::{self, Candidate, Port, PortInfo, VerbsRail};

/// Launchers limit the size of what a rank publishes.
const MAX_SPARE_ADDRESSES: usize = 2;

#[derive(Clone)]
pub(super) struct Inventory {
    pub address: Address,
    pub interfaces: Vec<Interface>,
    /// In the order of `address.rdma`. `None` while the device is gone.
    pub ports: Vec<Option<LocalPort>>,
    /// In the order of `address.sockets`, likewise.
    pub sockets: Vec<Option<Arc<Socket>>>,
    /// The adapters that libfabric drives, named as ports are.
    fabric_ports: Vec<String>,
    pub adapters: Adapters,
    for_tcp: Vec<Interface>,
    listens_on_ipv6: bool,
}

#[derive(Clone)]
pub(super) struct LocalPort {
    pub candidate: Arc<Candidate>,
    pub open: Option<Arc<Port>>,
}

pub(super) struct Found {
    /// The rank's first rail, for the network.
    pub rail: Option<ConnectorEvent>,
    pub notices: Vec<String>,
    /// The sockets that have been opened.
    pub sockets: Vec<usize>,
}

/// How many of the ports are as fast as any. The others are only for failover.
fn count_fastest(ports: &[PortInfo]) -> usize {
    let best = ports.iter().map(PortInfo::megabits).max();
    ports.iter().filter(|port| Some(port.megabits()) == best).count()
}

/// Opens the port that the rank prefers, and forgets those that it tried in vain. So a host that can open none
/// publishes none.
fn open_first(ports: &mut Vec<Candidate>, local_rank: usize) -> Option<(String, VerbsRail)> {
    loop {
        let mut infos = Vec::from_iter(ports.iter().map(|port| port.info(&[])));
        verbs::set_preferences(&mut infos, local_rank);
        let best = infos.iter().position(|info| info.preference == 0)?;
        match verbs::open_rail(&ports[best], count_fastest(&infos)) {
            Ok(rail) => return Some((ports[best].name.clone(), rail)),
            Err(_) => _ = ports.remove(best),
        }
    }
}

fn add_new<'a>(known: &mut Vec<Interface>, found: impl Iterator<Item = &'a Interface>) {
    for interface in found {
        if !known.contains(interface) {
            known.push(interface.clone());
        }
    }
}

impl Inventory {
    pub fn empty(config: &EndpointConfig, port: u16, listens_on_ipv6: bool) -> Self {
        let address = Address {
            host: config.host.clone(),
            port,
            ips: Vec::new(),
            spare_ips: Vec::new(),
            tcp: config.transports.tcp,
            rdma: Vec::new(),
            connects: config.transports.rdma,
            sockets: Vec::new(),
            version: 0,
        };
        Self {
            address,
            interfaces: Vec::new(),
            ports: Vec::new(),
            sockets: Vec::new(),
            fabric_ports: Vec::new(),
            adapters: Adapters::default(),
            for_tcp: Vec::new(),
            listens_on_ipv6,
        }
    }

    /// The first [`Self::add_live`], and libfabric, whose devices are listed only once.
    pub fn add_first(&mut self, config: &EndpointConfig, locality: &Locality, live: &[Interface]) -> Found {
        let Discovery { mut offerings, obstacle } = ofi::discover(config, locality, live);
        let adapters = offerings.iter().filter(|offering| offering.ip.is_none());
        self.fabric_ports = adapters.map(|offering| format!("{}:1", offering.device)).collect();
        let mut found = self.add_live(config, locality, live);
        let mut allowed = adapters::choose(&config.devices, self.fabric_ports.iter(), live).0.into_iter();
        offerings.retain(|offering| match offering.ip {
            Some(ip) => ip.is_loopback() || self.for_tcp.iter().any(|interface| interface.address == ip),
            None => allowed.next() == Some(true),
        });
        // Verbs drives Omni-Path too, and nobody has asked for more.
        let is_missed = config.transports.ofi || self.ports.is_empty();
        let obstacle = self.open_ofi_sockets(offerings).or(obstacle).filter(|_| is_missed);
        found.notices.extend(obstacle.map(|obstacle| format!("{obstacle}, so it is not used")));
        found
    }

    /// Adds what is up and the user allows, the best first.
    pub fn add_live(&mut self, config: &EndpointConfig, locality: &Locality, live: &[Interface]) -> Found {
        let mut ports =
            if config.uses_ports() { self.adapters.live_ports(config, locality, live) } else { Vec::new() };
        let names = ports.iter().map(|port| &port.name).chain(&self.fabric_ports);
        let (mut allowed, mut notices) = adapters::choose(&config.devices, names, live);
        allowed.drain(ports.len()..ports.len() + self.fabric_ports.len());
        // With RDMA turned off, a list of ports is expected to name nothing.
        notices.retain(|_| config.uses_ports());
        let mut allowed = allowed.into_iter();
        ports.retain(|_| allowed.next() == Some(true));
        notices.extend(ports.iter_mut().flat_map(|port| port.keep_to(&config.fabric)));
        add_new(&mut self.for_tcp, live.iter().filter(|_| allowed.next() == Some(true)));
        add_new(&mut self.interfaces, live.iter());
        if !config.single_node {
            let mut best_first = self.for_tcp.clone();
            best_first.sort_by_cached_key(|one| {
                (Reverse(locality.megabits(&one.name)), locality.distance("net", &one.name))
            });
            let ips = address::to_publish(&best_first, self.listens_on_ipv6);
            // An interface that is down reports no speed and so sorts last, which is no reason for a new version.
            if ips.iter().any(|ip| !self.address.ips.contains(ip)) {
                self.address.ips = ips;
            }
        }

        let mut first = None;
        if config.transports.rdma && self.open_ports().next().is_none() && !ports.is_empty() {
            first = open_first(&mut ports, config.local_rank);
            notices.extend(verbs::memlock_notice(first.is_some()));
        }
        // A port that is known may have come back with another LID, or with its GIDs in other places.
        for candidate in ports {
            let info = candidate.info(&self.interfaces);
            let index = self.index_of(&info.name).unwrap_or_else(|| {
                self.address.rdma.push(info.clone());
                self.ports.push(None);
                self.ports.len() - 1
            });
            let open = self.ports[index].take().and_then(|known| known.open);
            self.ports[index] = Some(LocalPort { candidate: Arc::new(candidate), open });
            self.address.rdma[index] = info;
        }
        verbs::set_preferences(&mut self.address.rdma, config.local_rank);
        let rail =
            first.map(|(name, rail)| self.note_open(self.index_of(&name).expect("it was added"), rail));
        Found { rail, notices, sockets: self.open_ud_sockets(config) }
    }

    pub fn count_fastest(&self) -> usize {
        count_fastest(&self.address.rdma)
    }

    fn index_of(&self, port: &str) -> Option<usize> {
        self.address.rdma.iter().position(|info| info.name == port)
    }

    pub fn open_ports(&self) -> impl Iterator<Item = &Arc<Port>> {
        self.ports.iter().flatten().filter_map(|port| port.open.as_ref())
    }

    pub fn port(&self, index: usize) -> io::Result<&LocalPort> {
        self.ports.get(index).and_then(Option::as_ref).ok_or_else(device_removed)
    }

    pub fn is_congested(&self, route: &Route) -> bool {
        let Route::Rdma { port, .. } = route else { return false };
        let local = self.index_of(port).and_then(|index| self.ports[index].as_ref());
        local.and_then(|local| local.open.as_ref()).is_some_and(|open| open.is_congested())
    }

    pub fn open_rail(&self, index: usize) -> io::Result<VerbsRail> {
        verbs::open_rail(&self.port(index)?.candidate, self.count_fastest())
            .map_err(|error| io::Error::other(format!("the port's queues cannot be made: {error}")))
    }

    fn note_open(&mut self, index: usize, rail: VerbsRail) -> ConnectorEvent {
        self.ports[index].as_mut().expect("it has just been opened").open = Some(rail.port());
        ConnectorEvent::Rail { index: rail_of(index), rail: Some(Box::new(rail)) }
    }

    pub fn interface_towards(&self, to: IpAddr) -> Option<&Interface> {
        self.interfaces.iter().find(|own| share_prefix(own.address, to, own.prefix_bits))
    }

    pub fn tcp_route(&self, to: IpAddr, small_packets: bool) -> Route {
        Route::Tcp { to, interface: self.interface_towards(to).map(|own| own.name.clone()), small_packets }
    }

    /// Once, after the first [`Self::add_live`].
    pub fn add_spare_addresses(&mut self) {
        let is_spare = |one: &&Interface| !self.for_tcp.contains(one) && address::leads_to_other_hosts(one);
        let spare = Vec::from_iter(self.interfaces.iter().filter(is_spare).cloned());
        self.address.spare_ips = address::to_publish(&spare, self.listens_on_ipv6);
        self.address.spare_ips.truncate(MAX_SPARE_ADDRESSES);
    }
}

impl Shared {
    /// Opens the port if this is its first use. Like every change to the inventory, it is for the connecting thread.
    pub(super) fn open_port(&self, index: usize) -> io::Result<Arc<Port>> {
        let known = self.inventory();
        if let Some(open) = &known.port(index)?.open {
            return Ok(Arc::clone(open));
        }
        let (rail, mut next) = (known.open_rail(index)?, Inventory::clone(&known));
        let (port, event) = (rail.port(), next.note_open(index, rail));
        self.publish(next, vec![event]);
        Ok(port)
    }

    /// Does both under one lock, so that no path is reported before its rail, and a dial that the events start sees
    /// the new inventory.
    pub(super) fn publish(&self, next: Inventory, events: Vec<ConnectorEvent>) {
        let mut current = self.inventory.lock().expect("no thread panics with the lock");
        events.into_iter().for_each(|outcome| self.report(outcome));
        *current = Arc::new(next);
    }
}
