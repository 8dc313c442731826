//! Opening this rank's ports, and making connections to its peers.
//!
//! All of it runs as tasks of one thread, however many peers there are, and [`Network`] learns of the results
//! through a mailbox. The rails are TCP, and then the RDMA ports in their published order.

mod address;
mod answer;
mod call;
mod dial;
#[cfg(feature = "sim")]
mod fuzz;
mod handshake;
mod host_info;
mod inventory;
mod line;
mod listen;
mod mpi_port;
mod out_of_band;
mod process_table;
mod race;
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
#[cfg(feature = "sim")]
pub use self::fuzz::parse_handshake;
pub use self::host_info::{HostInfo, RailEnd, Reachability};
use self::inventory::{Found, Inventory, Signs};
pub use self::mpi_port::MpiPort;
pub use self::out_of_band::OutOfBand;
pub use self::process_table::{BusinessCard, ProcessName, ProcessTable};
use crate::bell::{Bell, Waker};
use crate::lane::Lane;
use crate::rail::{Connector, NewPath, Outcome, Rail, device_removed};
use crate::route::Dial;
use crate::tasks::{Running, Tasks, Workers};
use crate::tcp::TcpRail;
use crate::verbs::Connection;
use crate::{Network, Notice};

/// How ends find and recognise each other. The launcher's control connections are made the same way.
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
    signs: Signs,
    inventory: Inventory,
    found: Found,
    listener: TcpListener,
    /// Whether a TCP route must carry a full packet to count.
    pads: bool,
}

impl Endpoint {
    pub fn open(config: EndpointConfig) -> io::Result<Self> {
        let cannot =
            |what| move |error: io::Error| io::Error::new(error.kind(), format!("cannot {what}: {error}"));
        let signs = Signs::read(&config).map_err(cannot("list the network interfaces"))?;
        let listener =
            listen::bind(config.single_node, &config.ports).map_err(cannot("listen for other ranks"))?;
        let (bound, locality) = (listener.local_addr()?, Locality::here());
        let mut inventory = Inventory::empty(&config, bound.port(), bound.is_ipv6());
        let found = inventory.add_live(&config, &locality, &signs.interfaces);
        if !config.single_node {
            inventory.add_spare_addresses();
        }
        Ok(Self { config, locality, signs, inventory, found, listener, pads: true })
    }

    /// What kept this rank from the ports that the user asked for or could have had.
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
        let Self { config, locality, signs, inventory, found, listener, pads } = self;
        let (me, patience) = (config.me, config.patience);
        let mut rails = vec![Box::new(TcpRail::new()?) as Box<dyn Rail>];
        rails.extend(found.rails.into_iter().map(|(_, rail)| Box::new(rail) as Box<dyn Rail>));
        let (bell, (tasks, running)) = (Bell::new()?, Tasks::start("hawser-connect")?);
        let waker = Waker::new(bell.clone(), rails.iter().filter_map(|rail| rail.wait_fd()))?;
        let local = Arc::new(Local {
            me,
            processes,
            fabric: config.fabric,
            inventory: Mutex::new(Arc::new(inventory)),
            locality,
            directory,
            pads,
            tasks,
            lookups: Workers::start("hawser-lookup", 1)?,
            operator: Workers::start("hawser-oob", 1)?,
            addresses: Mutex::default(),
            answering: Mutex::default(),
            answerer: OnceLock::new(),
            outcomes: Mutex::default(),
            has_outcome: AtomicBool::new(false),
            bell,
        });
        local.tasks.spawn(listen::serve(listener, Arc::clone(&local)));
        if !config.single_node {
            local.tasks.spawn(inventory::watch(Arc::clone(&local), config, signs));
        }
        let connector = Box::new(Switchboard { _running: running, local });
        let epoch = Instant::now();
        Ok(Network::new(me, rails, connector, patience, Box::new(move || epoch.elapsed()), Some(waker)))
    }
}

/// What the connecting tasks share.
struct Local {
    me: Peer,
    processes: Arc<ProcessTable>,
    fabric: Fabric,
    inventory: Mutex<Arc<Inventory>>,
    locality: Locality,
    directory: Arc<dyn Directory>,
    pads: bool,
    tasks: Tasks,
    /// Waits for the launcher.
    lookups: Workers,
    /// Answers the out_of_band, which can take as long as asking every other rank.
    operator: Workers,
    /// What peers have published, kept because the launcher may be out of reach when a link fails.
    addresses: Mutex<FxHashMap<Peer, Vec<u8>>>,
    /// Addresses that have led to a rank of this job.
    answering: Mutex<FxHashSet<IpAddr>>,
    answerer: OnceLock<out_of_band::Answerer>,
    outcomes: Mutex<Vec<Outcome>>,
    /// Changed only with `outcomes` locked, which orders the mail itself, so every access is relaxed.
    has_outcome: AtomicBool,
    bell: Bell,
}

impl Local {
    fn inventory(&self) -> Arc<Inventory> {
        Arc::clone(&self.inventory.lock().expect("no thread panics with the lock"))
    }

    fn addresses(&self) -> MutexGuard<'_, FxHashMap<Peer, Vec<u8>>> {
        self.addresses.lock().expect("no thread panics with the lock")
    }

    async fn address_of(&self, peer: Peer) -> io::Result<Address> {
        let peer = peer.rank();
        if let Some(bytes) = self.addresses().get(&peer) {
            return Address::decode(bytes);
        }
        let directory = Arc::clone(&self.directory);
        let bytes = match self.processes.card_of(peer) {
            Some(card) => card?.address,
            None => self.lookups.run(0, move || directory.address(peer)).await?,
        };
        Address::decode(self.addresses().entry(peer).or_insert(bytes))
    }

    /// Takes in the address that a peer has sent with a handshake, if it has.
    fn learn(&self, peer: Peer, news: Vec<u8>) {
        let edition = |bytes: &[u8]| Address::decode(bytes).map_or(0, |address| address.edition);
        let (peer, mut addresses) = (peer.rank(), self.addresses());
        if edition(&news) > addresses.get(&peer).map_or(0, |known| edition(known))
            && addresses.insert(peer, news).is_some()
        {
            self.report(Outcome::NewRoutes(Some(peer)));
        }
    }

    fn answering(&self) -> MutexGuard<'_, FxHashSet<IpAddr>> {
        self.answering.lock().expect("no thread panics with the lock")
    }

    fn outcomes(&self) -> MutexGuard<'_, Vec<Outcome>> {
        self.outcomes.lock().expect("no thread panics with the lock")
    }

    fn report(&self, outcome: Outcome) {
        let mut outcomes = self.outcomes();
        outcomes.push(outcome);
        note_lock(&self.outcomes, false);
        self.has_outcome.store(true, Ordering::Relaxed);
        drop(outcomes);
        self.bell.ring();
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

struct Switchboard {
    _running: Running,
    local: Arc<Local>,
}

impl Connector for Switchboard {
    fn out_of_band(&self) -> Option<OutOfBand> {
        Some(OutOfBand(Arc::clone(&self.local)))
    }

    fn is_of_other_job(&self, peer: Peer) -> bool {
        self.local.processes.own_rank(peer.0).is_none()
    }

    fn dial(&mut self, dial: Dial) {
        let local = Arc::clone(&self.local);
        self.local.tasks.spawn(async move { local.report(local.dial(dial).await) });
    }

    fn has_outcome(&self) -> bool {
        self.local.has_outcome.load(Ordering::Relaxed)
    }

    fn take_outcomes(&mut self) -> Vec<Outcome> {
        let mut outcomes = self.local.outcomes();
        note_lock(&self.local.outcomes, true);
        self.local.has_outcome.store(false, Ordering::Relaxed);
        std::mem::take(&mut outcomes)
    }
}
