//! Opening this rank's ports, and making connections to its peers.
//!
//! Everything here may block, so it runs on threads of its own, and [`Network`] learns of the results
//! through a mailbox. The rails are the RDMA ports in their published order, and then TCP.

mod address;
mod choice;
mod dial;
#[cfg(feature = "sim")]
mod fuzz;
mod handshake;
mod listen;
mod race;
mod workers;

use std::io;
use std::net::{IpAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use hawser_boot::DeviceChoice;
use hawser_proto::Peer;
use hawser_sys::interfaces::{Interface, live_interfaces};
use hawser_sys::locality::Locality;
use rustc_hash::{FxHashMap, FxHashSet};

use self::address::Address;
pub(crate) use self::address::share_prefix;
#[cfg(feature = "sim")]
pub use self::fuzz::parse_handshake;
use self::handshake::Secret;
use self::workers::Workers;
use crate::bell::{Bell, Waker};
use crate::lane::Lane;
use crate::rail::{Connector, Dialled, NewPath, Outcome, Rail};
use crate::route::{Dial, Route};
use crate::tcp::TcpRail;
use crate::verbs::{Connection, Port, VerbsRail};
use crate::{Network, Notice};

/// How ends find and recognise each other. The launcher's control connections are made the same way.
pub mod meeting {
    pub use super::address::{to_dial, to_publish};
    pub use super::handshake::{BLOCK_BYTES, Secret, Transcript, nonce};
    pub use super::listen::bind;
}

/// A dial to a stopped peer keeps its thread until the peer resumes.
const DIALLING_THREADS: usize = 32;

/// Where peers' addresses come from. It may block: only connecting threads call it.
pub trait Directory: Send + Sync {
    /// What that peer's [`Endpoint::address`] returned.
    fn address(&self, peer: Peer) -> io::Result<Vec<u8>>;
    /// If so, TCP goes over the loopback interface.
    fn same_node(&self, peer: Peer) -> bool;
}

pub struct EndpointConfig {
    pub me: Peer,
    pub host: String,
    /// Whether TCP may carry data. It carries handshakes regardless.
    pub tcp: bool,
    pub rdma: bool,
    pub devices: DeviceChoice,
    /// Listen on the loopback interface only.
    pub single_node: bool,
    /// How long to keep trying when no path to a peer works.
    pub patience: Duration,
}

/// A rank's open ports, before it knows its peers. Dials that come early wait for [`Self::start`].
pub struct Endpoint {
    me: Peer,
    address: Address,
    interfaces: Vec<Interface>,
    listener: TcpListener,
    rdma: Vec<VerbsRail>,
    notices: Vec<String>,
    patience: Duration,
}

impl Endpoint {
    pub fn open(config: EndpointConfig) -> io::Result<Self> {
        let cannot =
            |what| move |error: io::Error| io::Error::new(error.kind(), format!("cannot {what}: {error}"));
        let interfaces = live_interfaces().map_err(cannot("list the network interfaces"))?;
        let listener = listen::bind(config.single_node).map_err(cannot("listen for other ranks"))?;
        let bound = listener.local_addr()?;
        let choice::Chosen { rdma, for_tcp, notices } = choice::open(&config, &interfaces);
        let address = Address {
            host: config.host,
            port: bound.port(),
            ips: if config.single_node { Vec::new() } else { address::to_publish(&for_tcp, bound.is_ipv6()) },
            tcp: config.tcp,
            rdma: rdma.iter().map(|rail| rail.port().info.clone()).collect(),
        };
        Ok(Self { me: config.me, address, interfaces, listener, rdma, notices, patience: config.patience })
    }

    /// What kept this rank from the ports that the user asked for or could have had.
    pub fn notices(&self) -> Vec<Notice> {
        self.notices.iter().cloned().map(Notice::Limit).collect()
    }

    pub fn address(&self) -> Vec<u8> {
        self.address.encode()
    }

    /// The TCP port that peers dial.
    pub fn port(&self) -> u16 {
        self.address.port
    }

    /// Starts to answer dials from those who hold `secret`.
    pub fn start(self, secret: [u8; 32], directory: Arc<dyn Directory>) -> io::Result<Network> {
        let Self { me, address, interfaces, listener, rdma, patience, .. } = self;
        let ports = rdma.iter().map(VerbsRail::port).collect();
        let mut rails = Vec::from_iter(rdma.into_iter().map(|rail| Box::new(rail) as Box<dyn Rail>));
        rails.push(Box::new(TcpRail::new()?));
        let (bell, stop) = (Bell::new()?, Bell::new()?);
        let waker = Waker::new(bell.clone(), rails.iter().filter_map(|rail| rail.wait_fd()))?;
        let local = Arc::new(Local {
            me,
            secret,
            address,
            interfaces,
            ports,
            locality: Locality::here(),
            directory,
            addresses: Mutex::default(),
            answering: Mutex::default(),
            outcomes: Mutex::default(),
            has_outcome: AtomicBool::new(false),
            bell,
        });
        let serve = {
            let (local, stop) = (Arc::clone(&local), stop.clone());
            move || listen::serve(&listener, &local, &stop)
        };
        let listening = Some(hawser_sys::thread::spawn_without_signals("hawser-listen", serve)?);
        let connector =
            Box::new(Threads { local, diallers: Workers::new(DIALLING_THREADS), listening, stop });
        let epoch = Instant::now();
        Ok(Network::new(me, rails, connector, patience, Box::new(move || epoch.elapsed()), Some(waker)))
    }
}

/// What the connecting threads share.
struct Local {
    me: Peer,
    secret: Secret,
    address: Address,
    interfaces: Vec<Interface>,
    ports: Vec<Arc<Port>>,
    locality: Locality,
    directory: Arc<dyn Directory>,
    /// What peers have published, kept because the launcher may be out of reach when a link fails.
    addresses: Mutex<FxHashMap<Peer, Vec<u8>>>,
    /// Addresses that have led to a rank of this job.
    answering: Mutex<FxHashSet<IpAddr>>,
    outcomes: Mutex<Vec<Outcome>>,
    /// Changed only with `outcomes` locked, which orders the mail itself, so every access is relaxed.
    has_outcome: AtomicBool,
    bell: Bell,
}

impl Local {
    fn address_of(&self, peer: Peer) -> io::Result<Address> {
        let peer = peer.rank();
        let addresses = || self.addresses.lock().expect("no thread panics with the lock");
        if let Some(bytes) = addresses().get(&peer) {
            return Address::decode(bytes);
        }
        let bytes = self.directory.address(peer)?;
        Address::decode(addresses().entry(peer).or_insert(bytes))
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
        self.has_outcome.store(true, Ordering::Relaxed);
        drop(outcomes);
        self.bell.ring();
    }

    fn rdma_route(&self, port: usize) -> Route {
        Route::Rdma { port: self.ports[port].name.clone() }
    }

    fn interface_towards(&self, to: IpAddr) -> Option<&Interface> {
        self.interfaces.iter().find(|own| share_prefix(own.address, to, own.prefix_bits))
    }

    fn tcp_route(&self, to: IpAddr) -> Route {
        Route::Tcp { to, interface: self.interface_towards(to).map(|own| own.name.clone()) }
    }

    fn rdma_path(&self, peer: Peer, incarnation: u32, port: usize, connection: Connection) -> NewPath {
        let (route, device) = (self.rdma_route(port), self.ports[port].name.clone());
        NewPath { peer, incarnation, rail: port, connection: Box::new(connection), route, device }
    }

    fn tcp_path(&self, peer: Peer, incarnation: u32, stream: TcpStream) -> io::Result<NewPath> {
        let near = stream.local_addr()?.ip().to_canonical();
        let route = self.tcp_route(stream.peer_addr()?.ip().to_canonical());
        let interface = self.interfaces.iter().find(|interface| interface.address == near);
        let device = interface.map_or_else(|| near.to_string(), |interface| interface.name.clone());
        let rail = self.ports.len();
        Ok(NewPath { peer, incarnation, rail, connection: Box::new(stream), route, device })
    }
}

/// Dials and answers have separate workers: two ranks whose threads were all dialling could not answer.
struct Threads {
    local: Arc<Local>,
    diallers: Workers,
    listening: Option<JoinHandle<()>>,
    stop: Bell,
}

impl Connector for Threads {
    fn dial(&mut self, dial: Dial) {
        let (local, peer, purpose) = (Arc::clone(&self.local), dial.peer, dial.purpose.clone());
        if let Err(error) = self.diallers.run(move || local.report(local.dial(dial))) {
            let obstacle = format!("starting a thread to connect: {error}");
            self.local.report(Outcome::Dialled(Dialled::hindered(peer, purpose, obstacle)));
        }
    }

    fn has_outcome(&self) -> bool {
        self.local.has_outcome.load(Ordering::Relaxed)
    }

    fn take_outcomes(&mut self) -> Vec<Outcome> {
        let mut outcomes = self.local.outcomes();
        self.local.has_outcome.store(false, Ordering::Relaxed);
        std::mem::take(&mut outcomes)
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.stop.ring();
        if let Some(listening) = self.listening.take() {
            listening.join().expect("the listening thread does not panic");
        }
    }
}
