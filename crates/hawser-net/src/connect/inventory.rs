//! The ports and interfaces that this rank uses, and the task that follows hot-plugging.
//!
//! A device that comes up after the start is added, and a port whose device is removed is closed. What is merely
//! down stays listed and is retried. Peers name a port by its index, so indices never change.

use std::cmp::Reverse;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use hawser_boot::Device;
use hawser_sys::interfaces::{Interface, live_interfaces};
use hawser_sys::locality::Locality;

use super::address::{self, Address, share_prefix};
use super::{EndpointConfig, Shared, rail_of};
use crate::executor::sleep;
use crate::rail::{ConnectorEvent, Rail};
use crate::route::Route;
use crate::verbs::{self, Port, VerbsRail};

const CHECK_EVERY: Duration = Duration::from_secs(2);
/// Launchers limit the size of what a rank publishes.
const MAX_SPARE_ADDRESSES: usize = 2;

#[derive(Clone)]
pub(super) struct Inventory {
    pub address: Address,
    pub interfaces: Vec<Interface>,
    /// In the order of `address.rdma`. `None` while the device is gone.
    pub ports: Vec<Option<Arc<Port>>>,
    for_tcp: Vec<Interface>,
    listens_on_ipv6: bool,
}

pub(super) struct NewRails {
    /// Each with its port's index.
    pub rails: Vec<(usize, VerbsRail)>,
    pub notices: Vec<String>,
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
        let (host, tcp) = (config.host.clone(), config.tcp);
        let address =
            Address { host, port, ips: Vec::new(), spare_ips: Vec::new(), tcp, rdma: Vec::new(), version: 0 };
        Self { address, interfaces: Vec::new(), ports: Vec::new(), for_tcp: Vec::new(), listens_on_ipv6 }
    }

    /// Adds what is up and the user allows, the best first.
    pub fn add_live(&mut self, config: &EndpointConfig, locality: &Locality, live: &[Interface]) -> NewRails {
        let mut ports = if config.rdma { verbs::live_ports(locality) } else { Vec::new() };
        let port_names = ports.iter().map(|port| Device::Port(&port.name));
        let devices = Vec::from_iter(
            port_names.chain(live.iter().map(|one| Device::Interface(&one.name, one.address))),
        );
        let (allowed, mut notices) = config.devices.apply(&devices);
        // With RDMA turned off, a list of ports is expected to name nothing.
        notices.retain(|_| config.rdma);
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

        ports.retain(|port| {
            let open = self.index_of(&port.name).filter(|&index| self.ports[index].is_some());
            // A port that comes back may have another LID, or its GIDs in other places.
            open.map(|index| self.address.rdma[index] = port.info(&self.interfaces)).is_none()
        });
        let (opened, memlock) = verbs::open_rails(ports, self.ports.iter().flatten().count());
        notices.extend(memlock);
        let mut rails = Vec::new();
        for (candidate, rail) in opened {
            let info = candidate.info(&self.interfaces);
            let index = self.index_of(&info.name).unwrap_or_else(|| {
                self.address.rdma.push(info.clone());
                self.ports.push(None);
                self.ports.len() - 1
            });
            (self.address.rdma[index], self.ports[index]) = (info, Some(rail.port()));
            rails.push((index, rail));
        }
        NewRails { rails, notices }
    }

    fn index_of(&self, port: &str) -> Option<usize> {
        self.address.rdma.iter().position(|info| info.name == port)
    }

    pub fn rdma_route(&self, index: usize) -> Route {
        Route::Rdma { port: self.address.rdma[index].name.clone() }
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

/// Changes when a port or an interface comes or goes. Reading it is cheap, and opens no device.
#[derive(PartialEq)]
pub(super) struct DeviceSnapshot {
    pub interfaces: Vec<Interface>,
    ports: String,
}

impl DeviceSnapshot {
    pub fn read(config: &EndpointConfig) -> std::io::Result<Self> {
        let ports = if config.rdma { hawser_sys::verbs::port_states() } else { String::new() };
        Ok(Self { interfaces: live_interfaces()?, ports })
    }
}

/// Follows the host's devices for as long as tasks run.
pub(super) async fn follow_hotplug(shared: Arc<Shared>, config: EndpointConfig, mut seen: DeviceSnapshot) {
    let (mut changed_last_time, config) = (false, &config);
    loop {
        sleep(CHECK_EVERY).await;
        let Ok(snapshot) = DeviceSnapshot::read(config) else { continue };
        let changed = shared.close_removed_ports() || snapshot != seen;
        // The kernel fills in a port's GIDs a little after its addresses, so each change gets two looks.
        if std::mem::replace(&mut changed_last_time, changed) || changed {
            shared.add_live(config, &snapshot.interfaces);
        }
        seen = snapshot;
    }
}

impl Shared {
    /// Closes the ports of devices that are being removed, since the kernel may wait for that. Returns whether
    /// there were any.
    fn close_removed_ports(&self) -> bool {
        let mut next = Inventory::clone(&self.inventory());
        let mut events = Vec::new();
        for (index, port) in next.ports.iter_mut().enumerate() {
            if port.take_if(|port| port.is_removed()).is_some() {
                events.push(ConnectorEvent::Rail { index: rail_of(index), rail: None });
            }
        }
        let any = !events.is_empty();
        self.publish(next, events);
        any
    }

    fn add_live(&self, config: &EndpointConfig, live: &[Interface]) {
        let before = self.inventory();
        let mut next = Inventory::clone(&before);
        let rails = next.add_live(config, &self.locality, live).rails.into_iter();
        let mut events = Vec::from_iter(rails.map(|(index, rail)| ConnectorEvent::Rail {
            index: rail_of(index),
            rail: Some(Box::new(rail) as Box<dyn Rail>),
        }));
        if next.address != before.address {
            next.address.version += 1;
            events.push(ConnectorEvent::NewRoutes(None));
        }
        self.publish(next, events);
    }

    /// Does both under one lock, so that no path is reported before its rail, and a dial that the events start sees
    /// the new inventory.
    fn publish(&self, next: Inventory, events: Vec<ConnectorEvent>) {
        let mut current = self.inventory.lock().expect("no thread panics with the lock");
        events.into_iter().for_each(|outcome| self.report(outcome));
        *current = Arc::new(next);
    }
}
