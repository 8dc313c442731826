//! Opening this rank's ports, and making connections to its peers.
//!
//! All of it runs as async tasks on one *connecting thread*, however many peers there are. [`Network`] asks for a
//! dial, and later finds the result in a queue of events.
//!
//! | module | job |
//! |---|---|
//! | `inventory`, `address` | The local devices, and what a rank publishes about them |
//! | `capacity` | How many connections the host can hold |
//! | `dial`, `happy_eyeballs` | List the routes to a peer, and try them in parallel |
//! | `handshake`, `stream` | The authenticated messages that open every connection |
//! | `client`; `listen`, `server` | The two ends of that handshake |
//! | `witness` | Tells a dead peer from a firewall |
//! | `out_of_band` | Short connections for heartbeats and hang reports |
//! | `process_table`, `mpi_port` | The processes of other jobs, and `MPI_Open_port` |
//! | `host_info` | What `hawser doctor` needs to know about a host |
//!
//! Rail 0 is TCP. The RDMA ports follow, in their published order.

mod address;
mod capacity;
mod client;
mod dial;
#[cfg(feature = "sim")]
mod fuzz;
mod handshake;
mod happy_eyeballs;
mod host_info;
mod inventory;
mod listen;
mod mpi_port;
mod out_of_band;
mod process_table;
mod server;
mod stream;
mod witness;

use std::io;
use std::net::{IpAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::{Duration, Instant};

use hawser_boot::{DeviceChoice, Fabric, PortRange};
use hawser_proto::Peer;
use hawser_sys::locality::Locality;
use hawser_sys::sanitizer::note_lock;
use rustc_hash::{FxHashMap, FxHashSet};

use self::address::Address;
pub(crate) use self::address::share_prefix;
pub(crate) use self::capacity::PortCapacity;
#[cfg(feature = "sim")]
pub use self::fuzz::parse_handshake;
pub use self::host_info::{HostInfo, RailEnd, Reachability};
use self::inventory::{DeviceSnapshot, Inventory, NewRails};
pub use self::mpi_port::MpiPort;
pub use self::out_of_band::OutOfBand;
pub use self::process_table::{BusinessCard, ProcessName, ProcessTable};
use crate::executor::{Executor, ExecutorThread, Workers, sleep};
use crate::lane::Lane;
use crate::places::Places;
use crate::rail::{Connector, ConnectorEvent, NewPath, Rail, device_removed};
use crate::route::Dial;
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
    1 + port
}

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
    pub host: String,
    /// Whether TCP may carry data. It carries handshakes regardless.
    pub tcp: bool,
    pub rdma: bool,
    pub devices: DeviceChoice,
    pub fabric: Fabric,
    pub ports: PortRange,
    /// Listen on the loopback interface only.
    pub single_node: bool,
    /// How long to keep trying when no path to a peer works.
    pub patience: Duration,
}

/// A rank's open ports, before it knows its peers. Dials that come early wait for [`Self::start`].
pub struct Endpoint {
    config: EndpointConfig,
    locality: Locality,
    snapshot: DeviceSnapshot,
    inventory: Inventory,
    found: NewRails,
    listener: TcpListener,
    /// Whether a TCP handshake is padded to a full-sized packet, which finds an MTU black hole.
    pads_handshakes: bool,
}

impl Endpoint {
    pub fn open(config: EndpointConfig) -> io::Result<Self> {
        let cannot =
            |what| move |error: io::Error| io::Error::new(error.kind(), format!("cannot {what}: {error}"));
        let snapshot = DeviceSnapshot::read(&config).map_err(cannot("list the network interfaces"))?;
        let listener =
            listen::bind(config.single_node, &config.ports).map_err(cannot("listen for other ranks"))?;
        let (bound, locality) = (listener.local_addr()?, Locality::here());
        let mut inventory = Inventory::empty(&config, bound.port(), bound.is_ipv6());
        let found = inventory.add_live(&config, &locality, &snapshot.interfaces);
        if !config.single_node {
            inventory.add_spare_addresses();
        }
        Ok(Self { config, locality, snapshot, inventory, found, listener, pads_handshakes: true })
    }

    /// Why this rank lacks ports that the user asked for, or that it could have had.
    pub fn notices(&self) -> Vec<Notice> {
        self.found.notices.iter().cloned().map(Notice::Limit).collect()
    }

    pub fn address(&self) -> Vec<u8> {
        self.inventory.address.encode()
    }

    /// The TCP port that peers dial.
    pub fn port(&self) -> u16 {
        self.inventory.address.port
    }

    /// Starts to answer dials from those who hold the job's secret.
    pub fn start(self, processes: Arc<ProcessTable>, directory: Arc<dyn Directory>) -> io::Result<Network> {
        let Self { config, locality, snapshot, inventory, found, listener, pads_handshakes } = self;
        let (me, patience) = (config.me, config.patience);
        let mut rails = vec![Box::new(TcpRail::new()?) as Box<dyn Rail>];
        for (port, rail) in found.rails {
            assert_eq!(rails.len(), rail_of(port), "paths name their rails by `rail_of`");
            rails.push(Box::new(rail));
        }
        let (event_fd, (executor, thread)) = (EventFd::new()?, Executor::start("hawser-connect")?);
        let wait_set = WaitSet::new(event_fd.clone(), rails.iter().filter_map(|rail| rail.wait_fd()))?;
        let shared = Arc::new(Shared {
            me,
            processes,
            fabric: config.fabric,
            inventory: Mutex::new(Arc::new(inventory)),
            locality,
            directory,
            pads_handshakes,
            executor,
            lookups: Workers::start("hawser-lookup", 1)?,
            out_of_band_worker: Workers::start("hawser-oob", 1)?,
            addresses: Mutex::default(),
            verified_ips: Mutex::default(),
            places: Places::default(),
            handler: OnceLock::new(),
            events: Mutex::default(),
            has_events: AtomicBool::new(false),
            event_fd,
        });
        shared.executor.spawn(listen::serve(listener, Arc::clone(&shared)));
        if !config.single_node {
            shared.executor.spawn(inventory::follow_hotplug(Arc::clone(&shared), config, snapshot));
        }
        let connector = Box::new(ThreadConnector { _thread: thread, shared });
        let epoch = Instant::now();
        Ok(Network::new(me, rails, connector, patience, Box::new(move || epoch.elapsed()), Some(wait_set)))
    }
}

/// What the connecting tasks share.
struct Shared {
    me: Peer,
    processes: Arc<ProcessTable>,
    fabric: Fabric,
    inventory: Mutex<Arc<Inventory>>,
    locality: Locality,
    directory: Arc<dyn Directory>,
    pads_handshakes: bool,
    executor: Executor,
    /// Asks the launcher for addresses, which can block.
    lookups: Workers,
    /// Serves out-of-band queries. One can take as long as asking every other rank.
    out_of_band_worker: Workers,
    /// What peers have published, kept because the launcher may be out of reach when a link fails.
    addresses: Mutex<FxHashMap<Peer, Vec<u8>>>,
    /// IP addresses at which a handshake has succeeded.
    verified_ips: Mutex<FxHashSet<IpAddr>>,
    places: Places,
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
        let mut events = self.events();
        events.push(event);
        note_lock(&self.events, false);
        self.has_events.store(true, Ordering::Relaxed);
        drop(events);
        self.event_fd.signal();
    }

    fn begin_connection(&self, port: usize) -> io::Result<Connection> {
        let inventory = self.inventory();
        let open = inventory.ports.get(port).and_then(Option::as_ref);
        open.ok_or_else(device_removed)?.begin_connection()
    }

    fn rdma_path(&self, peer: Peer, incarnation: u32, port: usize, connection: Connection) -> NewPath {
        let route = self.inventory().rdma_route(port);
        let device = route.to_string();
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
}

impl Connector for ThreadConnector {
    fn out_of_band(&self) -> Option<OutOfBand> {
        Some(OutOfBand(Arc::clone(&self.shared)))
    }

    fn is_of_other_job(&self, peer: Peer) -> bool {
        self.shared.processes.own_rank(peer.0).is_none()
    }

    fn places(&self) -> Places {
        self.shared.places.clone()
    }

    fn dial(&mut self, dial: Dial) {
        let shared = Arc::clone(&self.shared);
        self.shared.executor.spawn(async move { shared.report(shared.dial(dial).await) });
    }

    fn dispose(&mut self, resources: Vec<Box<dyn Send>>) {
        self.shared.executor.spawn(async {
            for resource in resources {
                drop(resource);
                // Each can take milliseconds, and handshakes must not wait for hundreds.
                sleep(Duration::ZERO).await;
            }
        });
    }

    fn has_events(&self) -> bool {
        self.shared.has_events.load(Ordering::Relaxed)
    }

    fn take_events(&mut self) -> Vec<ConnectorEvent> {
        let mut events = self.shared.events();
        note_lock(&self.shared.events, true);
        self.shared.has_events.store(false, Ordering::Relaxed);
        std::mem::take(&mut events)
    }
}
