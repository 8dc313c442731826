//! A rank's sockets: one for unreliable datagrams on each port that needs one, and those of libfabric.
//!
//! All are opened at the start, since a peer can reach only what has been published. In a small job those on InfiniBand
//! just stand by, to carry handshakes if IP fails. A RoCE port has IP of its own for that.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use hawser_sys::interfaces::Interface;
use hawser_sys::ofi::Offering;
use serde::{Deserialize, Serialize};

use super::address::{Address, share_prefix};
use super::inventory::Inventory;
use super::{EndpointConfig, Shared, rail_of_socket};
use crate::datagram::{DatagramRail, Destination, Device, Resolution, Socket};
use crate::executor::{Workers, no_answer, timeout};
use crate::ofi::OfiDevice;
use crate::rail::{ConnectorEvent, device_removed};
use crate::route::{Datagrams, Route};
use crate::verbs::{FEWEST_RECEIVES, PortPair, UdDevice, ud_address};

/// Over a rank's fastest ports, and the fewest for one that carries data.
const RECEIVE_SLOTS: (usize, usize) = (1024, 256);
/// The one that a rank prefers and one to fail over to. Each costs it much of the adapter's resources.
const MOST_ADAPTERS: usize = 2;
/// Interfaces may each lead to another network.
const MOST_INTERFACES: usize = 4;
/// Two, because a dead remote port can block one of them.
const RESOLVERS: usize = 2;

/// What a rank publishes about a socket.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct SocketInfo {
    pub kind: Datagrams,
    /// Of its port, or of its domain in libfabric.
    pub name: String,
    /// In its device's own form.
    pub address: Vec<u8>,
    /// Otherwise only handshakes.
    pub carries_data: bool,
    /// libfabric's. Both ends must have the same.
    pub provider: String,
    pub ip: Option<IpAddr>,
}

/// One of our sockets and one of the peer's that may reach each other, by their places in the two addresses.
#[derive(Clone, Copy)]
pub(super) struct SocketPair {
    pub near: usize,
    pub far: usize,
    /// For unreliable datagrams.
    ports: Option<PortPair>,
    pub is_sure: bool,
    /// Another of the peer's suits the local one better.
    pub is_alternative: bool,
}

impl SocketPair {
    pub fn ends<'a>(&self, ours: &'a Address, theirs: &'a Address) -> [&'a SocketInfo; 2] {
        [&ours.sockets[self.near], &theirs.sockets[self.far]]
    }

    pub fn route(&self, ours: &Address, theirs: &Address) -> Route {
        let [near, far] = self.ends(ours, theirs);
        Route::datagrams(near.kind, &near.name, &far.name)
    }

    /// What our device needs to reach the peer's socket, and what the peer's needs to answer.
    pub fn addresses(&self, ours: &Address, theirs: &Address) -> [Vec<u8>; 2] {
        let [near, far] = self.ends(ours, theirs);
        match self.ports {
            Some(PortPair { pairing, .. }) => {
                [ud_address(pairing, &far.address), ud_address(pairing.reversed(), &near.address)]
            }
            None => [far.address.clone(), near.address.clone()],
        }
    }
}

/// The pairs for unreliable datagrams, in the order of the ports' own.
pub(super) fn ud_pairs(ours: &Address, theirs: &Address, ports: &[PortPair]) -> Vec<SocketPair> {
    let pair = |ports: &PortPair| {
        let ([near, far], pairing) = (ports.ports(&ours.rdma, &theirs.rdma), ports.pairing);
        let partitions = [pairing.near.partition_index, pairing.far.partition_index].map(Some);
        (partitions == [near.datagram_partition(), far.datagram_partition()]).then_some(())?;
        Some(SocketPair {
            near: ours.socket(Datagrams::Ud, &near.name)?,
            far: theirs.socket(Datagrams::Ud, &far.name)?,
            ports: Some(*ports),
            is_sure: ports.reach.is_sure(),
            is_alternative: ports.is_alternative,
        })
    };
    ports.iter().filter_map(pair).collect()
}

/// Those of libfabric. Interfaces pair by subnet, and adapters by their places in the two ranks' preferences.
pub(super) fn ofi_pairs(ours: &Address, interfaces: &[Interface], theirs: &Address) -> Vec<SocketPair> {
    let of = |address: &Address| {
        Vec::from_iter(
            (0..address.sockets.len()).filter(|&index| address.sockets[index].kind == Datagrams::Ofi),
        )
    };
    let (mut pairs, far_sockets) = (Vec::new(), of(theirs));
    for (own_place, near) in of(ours).into_iter().enumerate() {
        for (far_place, &far) in far_sockets.iter().enumerate() {
            let (own, other) = (&ours.sockets[near], &theirs.sockets[far]);
            let shares_subnet = own.ip.zip(other.ip).map(|(own, other)| {
                interfaces.iter().any(|it| it.address == own && share_prefix(own, other, it.prefix_bits))
            });
            let is_twin = shares_subnet.unwrap_or(own_place == far_place);
            if own.provider == other.provider
                && own.ip.map(|ip| ip.is_ipv4()) == other.ip.map(|ip| ip.is_ipv4())
            {
                pairs.push(SocketPair { near, far, ports: None, is_sure: is_twin, is_alternative: !is_twin });
            }
        }
    }
    // The kernel would send what is meant for another interface through the one on that subnet.
    if pairs.iter().any(|pair| pair.is_sure && ours.sockets[pair.near].ip.is_some()) {
        pairs.retain(|pair| pair.is_sure);
    }
    pairs.sort_by_key(|pair| pair.is_alternative);
    pairs
}

impl Address {
    pub fn socket(&self, kind: Datagrams, name: &str) -> Option<usize> {
        self.sockets.iter().position(|info| info.kind == kind && info.name == name)
    }
}

impl Inventory {
    /// Returns its index. A socket that has had the name before gives up its place.
    fn add_socket(&mut self, info: SocketInfo, device: Box<dyn Device>) -> io::Result<usize> {
        let socket = Some(Arc::new(Socket::new(device)?));
        let index = self.address.socket(info.kind, &info.name).unwrap_or(self.sockets.len());
        if index == self.sockets.len() {
            self.address.sockets.push(info);
            self.sockets.push(socket);
        } else {
            (self.address.sockets[index], self.sockets[index]) = (info, socket);
        }
        Ok(index)
    }

    /// Opens one on each port that should have one and has none, and returns their indices. A port where that fails
    /// still has its connections.
    pub fn open_ud_sockets(&mut self, config: &EndpointConfig) -> Vec<usize> {
        let (carries_data, mut opened) = (config.starts_on_datagrams(), Vec::new());
        let slots = (RECEIVE_SLOTS.0 / self.count_fastest().max(1)).max(RECEIVE_SLOTS.1);
        for port in Vec::from_iter(self.ports.iter().flatten().map(|port| Arc::clone(&port.candidate))) {
            let is_open = self
                .address
                .socket(Datagrams::Ud, &port.name)
                .is_some_and(|index| self.sockets[index].is_some());
            if !is_open
                && (carries_data || !port.attributes.ethernet && !config.single_node)
                && let Ok(device) =
                    UdDevice::open(&port, &config.fabric, if carries_data { slots } else { FEWEST_RECEIVES })
            {
                let (name, address) = (port.name.clone(), device.name());
                let info = SocketInfo {
                    kind: Datagrams::Ud,
                    name,
                    address,
                    carries_data,
                    provider: String::new(),
                    ip: None,
                };
                opened.extend(self.add_socket(info, Box::new(device)));
            }
        }
        opened
    }

    /// Opens the first few that will. If none does, returns why.
    pub fn open_ofi_sockets(&mut self, offerings: Vec<Offering>) -> Option<String> {
        let (mut count, mut failure) = (0, None);
        for offering in offerings {
            if count == if offering.ip.is_some() { MOST_INTERFACES } else { MOST_ADAPTERS } {
                break;
            }
            let (name, provider, ip) = (offering.device.clone(), offering.provider.clone(), offering.ip);
            let what = format!("libfabric's {provider} cannot open {name}");
            let outcome = OfiDevice::open(offering).and_then(|device| {
                let info = SocketInfo {
                    kind: Datagrams::Ofi,
                    name,
                    address: device.name(),
                    carries_data: true,
                    provider,
                    ip,
                };
                self.add_socket(info, Box::new(device))
            });
            count += usize::from(outcome.is_ok());
            failure = failure.or(outcome.err().map(|cause| format!("{what} ({cause})")));
        }
        failure.filter(|_| count == 0)
    }

    /// For a port whose device is being removed.
    pub fn close_ud_socket(&mut self, port: &str) -> Option<ConnectorEvent> {
        let index = self.address.socket(Datagrams::Ud, port)?;
        self.sockets[index].take()?.shut_down();
        Some(ConnectorEvent::Rail { index: rail_of_socket(index), rail: None })
    }

    pub fn socket(&self, index: usize) -> io::Result<Arc<Socket>> {
        self.sockets[index].clone().ok_or_else(device_removed)
    }
}

impl Shared {
    /// Starts to answer dials on that socket.
    pub(super) fn serve_socket(self: &Arc<Self>, index: usize) {
        let Ok(socket) = self.inventory().socket(index) else { return };
        socket.lock().listen(self.processes.secret);
        socket.lock().heed_load();
        let (shared, driven, epoch) = (Arc::clone(self), Arc::clone(&socket), self.epoch);
        self.executor.spawn(async move { _ = driven.drive(epoch).await });
        self.executor.spawn(async move {
            while let Some(dials) = socket.accept().await {
                for (conversation, address) in dials {
                    let (own, socket) = (Arc::clone(&shared), Arc::clone(&socket));
                    shared.executor.spawn(async move {
                        if let Ok(to) = own.resolve(&socket, &address).await {
                            _ = own.answer_stream(conversation, index, to).await;
                        }
                    });
                }
            }
        });
    }

    pub(super) async fn resolve(&self, socket: &Socket, address: &[u8]) -> io::Result<Destination> {
        let mut prepared = None;
        loop {
            let (key, call) = match socket.resolve(address, prepared.take())? {
                Resolution::Done(destination) => return Ok(destination),
                Resolution::Needs(key, call) => (key, call),
            };
            let workers = self.resolvers.get_or_init(|| Workers::start("hawser-resolve", RESOLVERS));
            let workers = workers.as_ref().map_err(|error| io::Error::other(error.to_string()))?;
            prepared = Some(
                timeout(super::client::CONNECT_TIMEOUT, workers.run(key, call))
                    .await
                    .ok_or_else(no_answer)??,
            );
        }
    }

    /// Returns the number of the socket's rail, which its first path makes.
    pub(super) fn rail_for(&self, index: usize) -> io::Result<usize> {
        let socket = self.inventory().socket(index)?;
        if !socket.has_rail() {
            let rail = Box::new(DatagramRail::new(socket, Some(self.event_fd.clone())));
            self.report(ConnectorEvent::Rail { index: rail_of_socket(index), rail: Some(rail) });
        }
        Ok(rail_of_socket(index))
    }
}
