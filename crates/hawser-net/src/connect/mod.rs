//! Opening this rank's ports, and making connections to its peers.
//!
//! All of it runs as async tasks on one *connecting thread*, however many peers there are. [`Network`] asks for a
//! dial, and later finds the result in a queue of events.
//!
//! | module | job |
//! |---|---|
//! | `adapters`, `inventory`, `address` | The local devices, and what a rank publishes about them |
//! | `hotplug` | Follows the devices as they come and go |
//! | `capacity` | How many connections the host can hold |
//! | `dial`, `happy_eyeballs` | List the routes to a peer, and try them in parallel |
//! | `kinds` | How each kind of rail lists its routes and makes a path: all that the others need to know of it |
//! | `sockets`, `over_datagrams` | The sockets for datagrams, and handshakes that travel over them |
//! | `crossing` | Drops one of two dials that cross |
//! | `handshake`, `stream` | The authenticated messages that open every connection |
//! | `client`; `listen`, `server` | The two ends of that handshake |
//! | `set_up` | Paces the verbs calls of both ends |
//! | `witness` | Tells a dead peer from a firewall |
//! | `out_of_band` | Short connections for heartbeats and hang reports |
//! | `process_table`, `mpi_port` | The processes of other jobs, and `MPI_Open_port` |
//! | `host_info` | What `hawser doctor` needs to know about a host |
//!
//! Rail 0 is TCP. The RDMA ports have the odd numbers and the sockets the even ones, in their published order.

mod adapters;
mod address;
mod capacity;
mod client;
mod crossing;
mod dial;
#[cfg(feature = "sim")]
mod fuzz;
mod handshake;
mod happy_eyeballs;
mod host_info;
mod hotplug;
mod inventory;
mod kinds;
mod listen;
mod mpi_port;
mod out_of_band;
mod over_datagrams;
mod process_table;
mod server;
mod set_up;
mod sockets;
mod stream;
mod witness;

use std::io;
use std::net::{IpAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::{Duration, Instant};

use hawser_boot::{Checksums, DeviceChoice, Fabric, PortRange, Transports};
use hawser_proto::Peer;
use hawser_sys::gpu::Gpu;
use hawser_sys::locality::Locality;
use hawser_sys::ofi::HARDWARE_PROVIDERS;
use hawser_sys::sanitizer::note_lock;
use rustc_hash::{FxHashMap, FxHashSet};

use self::address::Address;
pub(crate) use self::address::{leads_to_other_hosts, share_prefix};
pub(crate) use self::capacity::PortCapacity;
use self::crossing::Crossings;
#[cfg(feature = "sim")]
pub use self::fuzz::parse_handshake;
pub use self::host_info::{FabricEndpoint, HostInfo, RailEnd, Reachability, UsablePort};
use self::hotplug::DeviceWatch;
use self::inventory::{Found, Inventory};
pub use self::mpi_port::MpiPort;
pub use self::out_of_band::OutOfBand;
pub use self::process_table::{BusinessCard, ProcessName, ProcessTable};
use self::set_up::SetUps;
use crate::executor::{Executor, ExecutorThread, Sender, Workers, oneshot};
use crate::lane::Lane;
use crate::places::Places;
use crate::rail::{Connector, ConnectorEvent, NewPath, Rail};
use crate::route::{Datagrams, Dial, Purpose, Route};
use crate::shm::Segment;
use crate::tcp::TcpRail;
use crate::verbs::Connection;
use crate::wait_set::{EventFd, WaitSet};
use crate::{Network, Notice};

/// Listening, choosing addresses and authenticating. The launcher makes its control connections with these too.
pub mod wire_up {
    pub use super::address::{to_dial, to_publish};
    pub use super::handshake::{BLOCK_BYTES, Secret, Transcript, nonce};
    pub use super::listen::bind;
}

const TCP_RAIL: usize = 0;

fn rail_of(port: usize) -> usize {
    1 + 2 * port
}

fn rail_of_socket(socket: usize) -> usize {
    2 + 2 * socket
}

/// With more peers on other hosts than this, connections to all would overflow the adapter's cache of them.
const MOST_PEERS_ON_CONNECTIONS: usize = 256;
/// How many of its peers a rank of a larger job then has connections to.
const MOST_PROMOTED: usize = 64;

/// Where the addresses of this job's ranks come from, and what else the launcher knows of them.
pub trait Directory: Send + Sync {
    /// What that peer's [`Endpoint::address`] returned, or `WouldBlock` if it has not started yet. Only this may block.
    fn address(&self, peer: Peer) -> io::Result<Vec<u8>>;
    /// If so, TCP goes over the loopback interface.
    fn same_node(&self, peer: Peer) -> bool;

    /// Whether a daemon ends the job when a rank dies. While the job goes on, every rank then lives.
    fn is_supervised(&self) -> bool {
        false
    }

    /// A few ranks that might reach `peer` when this one cannot.
    fn witnesses(&self, _peer: Peer) -> Vec<Peer> {
        Vec::new()
    }
}

#[derive(Clone)]
pub struct EndpointConfig {
    pub me: Peer,
    /// Its place among the host's ranks, which take turns at equal ports.
    pub local_rank: usize,
    pub host: String,
    /// What may carry data. TCP carries handshakes regardless.
    pub transports: Transports,
    /// How many of the job's ranks are on other hosts.
    pub remote_peers: usize,
    pub devices: DeviceChoice,
    pub fabric: Fabric,
    pub ports: PortRange,
    /// Listen on the loopback interface only.
    pub single_node: bool,
    pub checksums: Checksums,
    /// How long to keep trying when no path to a peer works.
    pub patience: Duration,
}

impl EndpointConfig {
    /// Whether it uses verbs, in either way.
    pub fn uses_ports(&self) -> bool {
        self.transports.rdma || self.transports.ud
    }

    fn starts_on_datagrams(&self) -> bool {
        self.transports.ud || self.transports.rdma && self.remote_peers > MOST_PEERS_ON_CONNECTIONS
    }
}

/// A rank's open ports, before it knows its peers. Dials that come early wait for [`Self::start`].
pub struct Endpoint {
    config: EndpointConfig,
    locality: Locality,
    watch: DeviceWatch,
    inventory: Inventory,
    found: Found,
    segment: Option<Arc<Segment>>,
    listener: TcpListener,
    /// Whether a TCP handshake is padded to a full-sized packet, which finds an MTU black hole.
    pads_handshakes: bool,
}

impl Endpoint {
    pub fn open(config: EndpointConfig) -> io::Result<Self> {
        let cannot =
            |what| move |error: io::Error| io::Error::new(error.kind(), format!("cannot {what}: {error}"));
        let watch = DeviceWatch::start(&config).map_err(cannot("list the network interfaces"))?;
        let listener =
            listen::bind(config.single_node, &config.ports).map_err(cannot("listen for other ranks"))?;
        let (bound, locality) = (listener.local_addr()?, Locality::here());
        let mut inventory = Inventory::empty(&config, bound.port(), bound.is_ipv6());
        let found = inventory.add_first(&config, &locality, &watch.interfaces);
        if !config.single_node {
            inventory.add_spare_addresses();
        }
        Ok(Self { config, locality, watch, inventory, found, segment: None, listener, pads_handshakes: true })
    }

    /// Why this rank lacks ports that the user asked for, or that it could have had.
    pub fn notices(&self) -> Vec<Notice> {
        self.found.notices.iter().cloned().chain(self.unusable_port()).map(Notice::Limit).collect()
    }

    /// For a rank that is left with TCP, and nothing else to say why: EFA, or a container that lacks the provider.
    fn unusable_port(&self) -> Option<String> {
        let Self { config, inventory, found, watch, .. } = self;
        let is_on_tcp = config.uses_ports()
            && config.transports.tcp
            && !config.single_node
            && inventory.ports.is_empty()
            && inventory.sockets.is_empty();
        (is_on_tcp && found.notices.is_empty()).then_some(())?;
        let allowed = adapters::allowed_ports(&config.devices, &watch.interfaces).into_iter();
        let port = allowed.filter(|port| hawser_sys::verbs::is_meant_for_rdma(port)).min()?;
        Some(format!("{port} is up but cannot be used, so TCP is. To see why, run hawser devices there."))
    }

    /// The host's ranks then take turns at setting up connections.
    pub fn share_adapters(&mut self, segment: Arc<Segment>) {
        self.segment = Some(segment);
    }

    pub fn address(&self) -> Vec<u8> {
        self.inventory.address.encode()
    }

    /// The TCP port that peers dial.
    pub fn port(&self) -> u16 {
        self.inventory.address.port
    }

    /// How many busy peers may get connections in place of datagrams, in a rank that keeps up to `limit` in all.
    /// `None` if it does not start on datagrams.
    pub fn most_promoted(&self, limit: usize) -> Option<usize> {
        let has_them =
            self.inventory.address.sockets.iter().any(|it| it.kind == Datagrams::Ud && it.carries_data);
        has_them.then_some(if self.config.transports.rdma { limit.div_ceil(2).min(MOST_PROMOTED) } else { 0 })
    }

    /// Starts to answer dials from those who hold the job's secret.
    pub fn start(self, processes: Arc<ProcessTable>, directory: Arc<dyn Directory>) -> io::Result<Network> {
        let Self { config, locality, watch, inventory, found, segment, listener, pads_handshakes } = self;
        let (me, patience) = (config.me, config.patience);
        let rails = vec![Box::new(TcpRail::new()?) as Box<dyn Rail>];
        let (event_fd, (executor, thread)) = (EventFd::new()?, Executor::start("hawser-connect")?);
        let wait_set = WaitSet::new(event_fd.clone(), rails.iter().filter_map(|rail| rail.wait_fd()))?;
        let (epoch, sockets) = (Instant::now(), inventory.sockets.len());
        let shared = Arc::new(Shared {
            me,
            epoch,
            processes,
            fabric: config.fabric,
            checksums: config.checksums,
            inventory: Mutex::new(Arc::new(inventory)),
            locality,
            directory,
            pads_handshakes,
            executor,
            lookups: Workers::start("hawser-lookup", 1)?,
            out_of_band_worker: Workers::start("hawser-oob", 1)?,
            disposal: OnceLock::new(),
            resolvers: OnceLock::new(),
            addresses: Mutex::default(),
            verified_ips: Mutex::default(),
            places: Places::default(),
            set_ups: SetUps::new(segment),
            crossings: Crossings::default(),
            awaiting_poll: Mutex::default(),
            handler: OnceLock::new(),
            events: Mutex::default(),
            has_events: AtomicBool::new(false),
            event_fd,
        });
        found.rail.into_iter().for_each(|rail| shared.report(rail));
        shared.executor.spawn(listen::serve(listener, Arc::clone(&shared)));
        (0..sockets).for_each(|index| shared.serve_socket(index));
        if !config.single_node {
            shared.executor.spawn(watch.follow(Arc::clone(&shared), config));
        }
        let connector = Box::new(ThreadConnector { _thread: thread, shared, gpu_distances: Vec::new() });
        Ok(Network::new(me, rails, connector, patience, Box::new(move || epoch.elapsed()), Some(wait_set)))
    }
}

/// What the connecting tasks share.
struct Shared {
    me: Peer,
    /// Of the network's clock.
    epoch: Instant,
    processes: Arc<ProcessTable>,
    fabric: Fabric,
    checksums: Checksums,
    inventory: Mutex<Arc<Inventory>>,
    locality: Locality,
    directory: Arc<dyn Directory>,
    pads_handshakes: bool,
    executor: Executor,
    /// Asks the launcher for addresses, which can block.
    lookups: Workers,
    /// Serves out-of-band queries. One can take as long as asking every other rank.
    out_of_band_worker: Workers,
    /// Destroys queue pairs. It starts when it is first needed.
    disposal: OnceLock<io::Result<Workers>>,
    /// Makes address handles where that can block. It too starts when it is first needed.
    resolvers: OnceLock<io::Result<Workers>>,
    /// What peers have published, kept because the launcher may be out of reach when a link fails.
    addresses: Mutex<FxHashMap<Peer, Vec<u8>>>,
    /// IP addresses at which a handshake has succeeded.
    verified_ips: Mutex<FxHashSet<IpAddr>>,
    places: Places,
    set_ups: SetUps,
    crossings: Crossings,
    /// Dropped when the network next takes its events.
    awaiting_poll: Mutex<Vec<Sender<()>>>,
    handler: OnceLock<out_of_band::Handler>,
    events: Mutex<Vec<ConnectorEvent>>,
    /// Changed only with `events` locked. That lock orders the events themselves, so every access is relaxed.
    has_events: AtomicBool,
    event_fd: EventFd,
}

impl Shared {
    fn inventory(&self) -> Arc<Inventory> {
        Arc::clone(&self.inventory.lock().expect("no thread panics with the lock"))
    }

    fn addresses(&self) -> MutexGuard<'_, FxHashMap<Peer, Vec<u8>>> {
        self.addresses.lock().expect("no thread panics with the lock")
    }

    async fn address_of(&self, peer: Peer) -> io::Result<Address> {
        let peer = peer.rank();
        // An address that came with a handshake brings no secret.
        if self.processes.secret_of(peer).is_some()
            && let Some(bytes) = self.addresses().get(&peer)
        {
            return Address::decode(bytes);
        }
        let directory = Arc::clone(&self.directory);
        let bytes = match self.processes.card_of(peer) {
            Some(card) => card?.address,
            None => self.lookups.run(0, move || directory.address(peer)).await?,
        };
        Address::decode(self.addresses().entry(peer).or_insert(bytes))
    }

    /// Stores the address that a peer has sent with a handshake, if it is newer than the known one.
    fn learn(&self, peer: Peer, update: Vec<u8>) {
        let version = |bytes: &[u8]| Address::decode(bytes).map_or(0, |address| address.version);
        let (peer, mut addresses) = (peer.rank(), self.addresses());
        if version(&update) > addresses.get(&peer).map_or(0, |known| version(known))
            && addresses.insert(peer, update).is_some()
        {
            self.report(ConnectorEvent::NewRoutes(Some(peer)));
        }
    }

    fn verified_ips(&self) -> MutexGuard<'_, FxHashSet<IpAddr>> {
        self.verified_ips.lock().expect("no thread panics with the lock")
    }

    fn events(&self) -> MutexGuard<'_, Vec<ConnectorEvent>> {
        self.events.lock().expect("no thread panics with the lock")
    }

    fn report(&self, event: ConnectorEvent) {
        self.report_all([event]);
    }

    fn report_all(&self, new: impl IntoIterator<Item = ConnectorEvent>) {
        let mut events = self.events();
        events.extend(new);
        note_lock(&self.events, false);
        self.has_events.store(true, Ordering::Relaxed);
        drop(events);
        self.event_fd.signal();
    }

    fn awaiting_poll(&self) -> MutexGuard<'_, Vec<Sender<()>>> {
        self.awaiting_poll.lock().expect("no thread panics with the lock")
    }

    /// Waits until the network has polled its rails. It does that after taking its events, so between two takings.
    async fn await_poll(&self) {
        for _ in 0..2 {
            let (sender, taken) = oneshot();
            self.awaiting_poll().push(sender);
            self.report_all([]);
            taken.await;
        }
    }

    /// Destroying a queue pair can block for seconds on a dead link, just when handshakes are needed to replace it.
    fn dispose(self: &Arc<Self>, resources: Vec<Box<dyn Send>>) {
        let shared = Arc::clone(self);
        self.executor.spawn(async move {
            if let Ok(worker) = shared.disposal.get_or_init(|| Workers::start("hawser-dispose", 1)) {
                let destroy = move || {
                    drop(resources);
                    Ok(())
                };
                _ = worker.run(0, destroy).await;
            }
        });
    }

    fn rdma_path(
        &self,
        peer: Peer,
        incarnation: u32,
        port: usize,
        far_port: &str,
        connection: Connection,
    ) -> NewPath {
        let device = self.inventory().address.rdma[port].name.clone();
        let route = Route::rdma(&device, far_port);
        NewPath { peer, incarnation, rail: rail_of(port), connection: Box::new(connection), route, device }
    }

    fn tcp_path(
        &self,
        peer: Peer,
        incarnation: u32,
        stream: TcpStream,
        small_packets: bool,
    ) -> io::Result<NewPath> {
        let (near, inventory) = (stream.local_addr()?.ip().to_canonical(), self.inventory());
        let route = inventory.tcp_route(stream.peer_addr()?.ip().to_canonical(), small_packets);
        let interface = inventory.interfaces.iter().find(|interface| interface.address == near);
        let device = interface.map_or_else(|| near.to_string(), |interface| interface.name.clone());
        Ok(NewPath { peer, incarnation, rail: TCP_RAIL, connection: Box::new(stream), route, device })
    }
}

struct ThreadConnector {
    _thread: ExecutorThread,
    shared: Arc<Shared>,
    /// By GPU and port.
    gpu_distances: Vec<(&'static Gpu, String, u8)>,
}

impl Connector for ThreadConnector {
    fn out_of_band(&self) -> Option<OutOfBand> {
        Some(OutOfBand(Arc::clone(&self.shared)))
    }

    fn is_of_other_job(&self, peer: Peer) -> bool {
        self.shared.processes.own_rank(peer.0).is_none()
    }

    fn wants_checksums(&self, route: &Route) -> bool {
        match (self.shared.checksums, route) {
            (Checksums::Off, _) | (Checksums::Auto, Route::Rdma { .. }) => false,
            (Checksums::Auto, Route::Datagrams { kind: Datagrams::Ofi, port, .. }) => {
                let address = &self.shared.inventory().address;
                let provider = address.socket(Datagrams::Ofi, port).map(|it| &*address.sockets[it].provider);
                !provider.is_some_and(|provider| HARDWARE_PROVIDERS.contains(&provider))
            }
            (Checksums::Auto | Checksums::All, _) => true,
        }
    }

    fn host_of(&self, peer: Peer) -> Option<String> {
        Some(Address::decode(self.shared.addresses().get(&peer.rank())?).ok()?.host)
    }

    fn distance_from(&mut self, gpu: &'static Gpu, route: &Route) -> u8 {
        let Route::Rdma { port, .. } = route else { return u8::MAX };
        let known = self.gpu_distances.iter().find(|known| std::ptr::eq(known.0, gpu) && known.1 == *port);
        known.map(|known| known.2).unwrap_or_else(|| {
            let device = port.rsplit_once(':').map_or(port.as_str(), |(device, _)| device);
            let distance = gpu.pci_address().and_then(|at| self.shared.locality.pci_distance(&at, device));
            self.gpu_distances.push((gpu, port.clone(), distance.unwrap_or(u8::MAX)));
            distance.unwrap_or(u8::MAX)
        })
    }

    fn places(&self) -> Places {
        self.shared.places.clone()
    }

    fn dial(&mut self, dial: Dial) {
        let (shared, peer) = (Arc::clone(&self.shared), dial.peer);
        let is_first = matches!(dial.purpose, Purpose::Connect { suspect: None, .. });
        if is_first {
            let is_path = |event: &_| matches!(event, ConnectorEvent::Accepted(path, _) if path.peer == peer);
            shared.crossings.expect_dial(peer, || shared.events().iter().any(is_path));
        }
        self.shared.executor.spawn(async move {
            let outcome = shared.dial(dial).await;
            if is_first {
                shared.crossings.forget_dial(peer);
            }
            shared.report(outcome)
        });
    }

    fn forget(&mut self, peer: Peer) {
        // The launcher has only the first version.
        let mut addresses = self.shared.addresses();
        if addresses
            .get(&peer)
            .is_some_and(|bytes| Address::decode(bytes).is_ok_and(|address| address.version == 0))
        {
            addresses.remove(&peer);
        }
    }

    fn dispose(&mut self, resources: Vec<Box<dyn Send>>) {
        self.shared.dispose(resources);
    }

    fn has_events(&self) -> bool {
        self.shared.has_events.load(Ordering::Relaxed)
    }

    fn take_events(&mut self) -> Vec<ConnectorEvent> {
        let mut events = self.shared.events();
        note_lock(&self.shared.events, true);
        self.shared.has_events.store(false, Ordering::Relaxed);
        self.shared.awaiting_poll().clear();
        std::mem::take(&mut events)
    }
}
