//! The side of an RDMA port that the connecting thread uses, and the queue pairs that it makes.
//!
//! A queue pair can receive before its rail has *adopted* it as a path. So it is listed here from its creation, and
//! the rail keeps its early data here. One that is never adopted is left here for the rail to dispose of.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::pin::pin;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use hawser_boot::Fabric;
use hawser_sys::verbs::{
    CmId, Completion, ConnectParams, Destination, Ece, Opcode, PortAttributes, QueuePair, Queues, Work,
};
use rustc_hash::{FxHashMap, FxHashSet};
use rustix::event::PollFlags;
use serde::{Deserialize, Serialize};

use super::credits::Credits;
use super::pairing::Pairing;
use super::receive::{MAX_OWN_QUEUES, OWN_RECEIVES, OwnReceives};
use super::registration::with_room_for_connection;
use super::slots::{ProbeMemory, SLOT_BYTES};
use super::{HEADER_BYTES, Header, INLINE_BYTES, QUEUE_DEPTH, RECEIVE, work_id};
use crate::connect::PortCapacity;
use crate::executor::{Sender, Workers, no_answer, oneshot, ready, timeout};

/// Longer than Soft-RoCE takes to give up by itself, which says more.
const PROBE_TIMEOUT: Duration = Duration::from_secs(2);
/// A port counts as congested for a while after a probe has succeeded this late. Its probes then get longer.
const LATE_PROBE: Duration = Duration::from_millis(300);
const CONGESTED_FOR: Duration = Duration::from_secs(10);
pub(crate) const CONGESTED_PROBE_TIMEOUT: Duration = Duration::from_secs(5);
/// Where ranks wait seconds for a CPU, a late answer says nothing of the route. The adapter still gives a dead one up.
const OVERLOADED_PROBE_TIMEOUT: Duration = Duration::from_secs(60);
/// So many rounds tell a route that loses packets from one that is only congested.
pub(crate) const PROBES_TO_FIND_LOSS: usize = 32;
/// Allows for one lost SYN.
const IWARP_DIAL_TIMEOUT: Duration = Duration::from_millis(1500);
/// A dialler that gives up hangs up, which ends the wait sooner.
const IWARP_ACCEPT_TIMEOUT: Duration = Duration::from_secs(10);
/// Two, because a dead remote port can block one of them.
const WORKERS_ON_ETHERNET: usize = 2;
/// What mlx5 locks for a send queue of our depth and inline size: 64 requests of 384 bytes, rounded up.
const QUEUE_PAIR_BYTES: usize = 32 << 10;

pub(crate) struct Port {
    pub(super) number: u8,
    /// For RoCE v2, unless the user has chosen one.
    traffic_class: u8,
    pub(super) queues: Arc<Queues>,
    /// On Ethernet, connecting blocks on neighbour discovery or on the connection manager.
    workers: Option<Workers>,
    unadopted: Mutex<Unadopted>,
    last_late_probe: Mutex<Option<Instant>>,
    // Declared last, so that it is dropped after the queue pairs that may still be reading into it.
    pub(super) probe_memory: ProbeMemory,
}

/// What a connection has received before its adoption.
pub(super) struct EarlyData {
    pub bytes: Vec<u8>,
    pub credits: Credits,
    /// Messages in the connection's own receive slots stay there, and only their completions are noted.
    pub completions: Vec<Completion>,
}

impl Default for EarlyData {
    fn default() -> Self {
        Self { bytes: Vec::new(), credits: Credits::OPEN, completions: Vec::new() }
    }
}

/// The LID and the GID of a connection's other end.
pub(super) type FarPort = (u16, u128);

#[derive(Default)]
pub(super) struct Unadopted {
    pub early: FxHashMap<u32, EarlyData>,
    pub abandoned: Vec<QueuePair>,
    /// Connections that wait for the end of a probe.
    probes: FxHashMap<u32, Sender<io::Result<()>>>,
    pub serials: Serials,
}

/// Hands out serials. A rank that keeps reconnecting wraps around within hours, and may still have its first path.
#[derive(Default)]
pub(super) struct Serials {
    last: u32,
    taken: FxHashSet<u32>,
}

impl Serials {
    fn take(&mut self) -> u32 {
        loop {
            self.last = (self.last + 1) & Header::LAST_SERIAL;
            if self.last != RECEIVE && self.taken.insert(self.last) {
                return self.last;
            }
        }
    }

    pub fn give_back(&mut self, serial: u32) {
        self.taken.remove(&serial);
    }
}

/// What the two ends of a connection tell each other.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct QueuePairInfo {
    queue_pair: u32,
    /// Starts every message to this end. Unlike a queue pair's number, it is not soon reused.
    pub(super) serial: u32,
    /// The address and key of memory that probes may read.
    probe_memory: (u64, u32),
    /// Where the answering end listens, on iWARP.
    iwarp_port: u16,
    ece: Option<Ece>,
}

impl QueuePairInfo {
    pub(super) fn probe(&self) -> Opcode {
        Opcode::Read { address: self.probe_memory.0, key: self.probe_memory.1 }
    }
}

pub(crate) struct Connection {
    port: Arc<Port>,
    pair: Option<QueuePair>,
    own_receives: Option<Box<OwnReceives>>,
    /// Only at the answering end, on iWARP.
    listener: Option<(CmId, ConnectParams)>,
    pub identity: QueuePairInfo,
    far: Option<(QueuePairInfo, FarPort)>,
}

/// A connection that has passed to its rail.
pub(super) struct Adopted {
    pub pair: QueuePair,
    pub own_receives: Option<Box<OwnReceives>>,
    pub serial: u32,
    pub far: QueuePairInfo,
    pub far_port: FarPort,
    pub early: EarlyData,
}

impl Port {
    pub(super) fn new(
        attributes: &PortAttributes,
        queues: Arc<Queues>,
        probe_memory: ProbeMemory,
    ) -> io::Result<Self> {
        let workers =
            attributes.ethernet.then(|| Workers::start("hawser-port", WORKERS_ON_ETHERNET)).transpose()?;
        Ok(Self {
            number: attributes.number,
            traffic_class: attributes.traffic_class,
            queues,
            workers,
            unadopted: Mutex::default(),
            last_late_probe: Mutex::default(),
            probe_memory,
        })
    }

    pub fn capacity(&self) -> PortCapacity {
        let device = self.queues.device();
        let (most, slots) =
            if self.queues.shares_receives() { (usize::MAX, 0) } else { (MAX_OWN_QUEUES, OWN_RECEIVES) };
        PortCapacity {
            queue_pairs_of_device: device.max_queue_pairs().into(),
            queue_pairs_of_rank: most as u64,
            locked_bytes_each: (QUEUE_PAIR_BYTES + slots * SLOT_BYTES) as u64,
        }
    }

    pub fn begin_connection(self: &Arc<Self>) -> io::Result<Connection> {
        self.queues.device().check_port(self.number)?;
        let device = self.queues.device();
        let own_slots = if self.queues.shares_receives() { 0 } else { OWN_RECEIVES };
        if own_slots > 0 && self.unadopted().serials.taken.len() >= MAX_OWN_QUEUES {
            let limit = format!("a port with no shared receive queue takes {MAX_OWN_QUEUES} connections");
            return Err(io::Error::other(limit));
        }
        let pair = with_room_for_connection(|| {
            QueuePair::new(Arc::clone(&self.queues), QUEUE_DEPTH + 1, INLINE_BYTES, own_slots)
        })?;
        let serial = self.unadopted().serials.take();
        self.unadopted().early.insert(serial, EarlyData::default());
        let probe_memory = self.probe_memory.address_and_key();
        let identity =
            QueuePairInfo { queue_pair: pair.number(), serial, probe_memory, iwarp_port: 0, ece: pair.ece() };
        let open = || OwnReceives::open(device, self.number, &pair, serial);
        let own_receives = (own_slots > 0).then(|| with_room_for_connection(open)).transpose();
        let mut connection = Connection {
            port: Arc::clone(self),
            pair: Some(pair),
            own_receives: None,
            listener: None,
            identity,
            far: None,
        };
        // Only now, so that a failure gives the serial back.
        connection.own_receives = own_receives?;
        Ok(connection)
    }

    /// Handles a completion that belongs to none of the rail's paths: that of a dial's probe, if anyone still
    /// waits.
    #[cold]
    pub(super) fn probed(&self, serial: u32, completion: &Completion) {
        let prober = self.unadopted().probes.remove(&serial);
        if let Some(prober) = prober {
            prober.send(if completion.succeeded() { Ok(()) } else { Err(self.queues.explain(completion)) });
        }
    }

    pub fn is_congested(&self) -> bool {
        self.last_late_probe().is_some_and(|time| time.elapsed() < CONGESTED_FOR)
    }

    fn last_late_probe(&self) -> MutexGuard<'_, Option<Instant>> {
        self.last_late_probe.lock().expect("no thread panics with the lock")
    }

    async fn await_answer(&self, outcome: impl Future<Output = Option<io::Result<()>>>) -> io::Result<()> {
        let (mut outcome, start) = (pin!(outcome), Instant::now());
        let mut answer = timeout(PROBE_TIMEOUT, &mut outcome).await;
        if answer.is_none() && self.is_congested() {
            answer = timeout(CONGESTED_PROBE_TIMEOUT - PROBE_TIMEOUT, &mut outcome).await;
        }
        if answer.is_none() && hawser_sys::limits::is_overloaded() {
            answer = timeout(OVERLOADED_PROBE_TIMEOUT, outcome).await;
        }
        answer.flatten().ok_or_else(no_answer)??;
        if start.elapsed() >= LATE_PROBE {
            *self.last_late_probe() = Some(Instant::now());
        }
        Ok(())
    }

    pub(super) fn unadopted(&self) -> MutexGuard<'_, Unadopted> {
        self.unadopted.lock().expect("no thread panics with the lock")
    }
}

impl Connection {
    /// Connects the queue pair. Both ends give the same random `nonce`, so that stray packets and clients are
    /// refused.
    pub async fn dial(
        mut self,
        pairing: Pairing,
        fabric: &Fabric,
        far: QueuePairInfo,
        nonce: u128,
    ) -> io::Result<Self> {
        self.far = Some((far, (pairing.far.lid, pairing.far.gid.to_bits())));
        if !self.port.queues.device().is_iwarp() {
            return self.connect_pair(pairing, fabric, far, nonce as u32).await;
        }
        let (from, to) = (
            pairing.near.gid.to_canonical(),
            SocketAddr::new(pairing.far.gid.to_canonical(), far.iwarp_port),
        );
        let params = connect_params(&pairing, nonce, IWARP_DIAL_TIMEOUT);
        // The worker keeps the pair for as long as the kernel holds on to it, which can be well past the deadline.
        let call =
            self.run_blocking(pairing.far.gid.to_bits(), move |pair| CmId::dial(from, to, pair, params));
        timeout(IWARP_DIAL_TIMEOUT, call).await.unwrap_or_else(|| Err(no_answer()))
    }

    /// The other end of [`Self::dial`]. Once the dialler has been sent our identity, [`Self::accept`] follows.
    pub async fn answer(
        mut self,
        pairing: Pairing,
        fabric: &Fabric,
        far: QueuePairInfo,
        nonce: u128,
    ) -> io::Result<Self> {
        self.far = Some((far, (pairing.far.lid, pairing.far.gid.to_bits())));
        if !self.port.queues.device().is_iwarp() {
            return self.connect_pair(pairing, fabric, far, nonce as u32).await;
        }
        let (listener, port) = CmId::listen(pairing.near.gid.to_canonical())?;
        self.identity.iwarp_port = port;
        self.listener = Some((listener, connect_params(&pairing, nonce, IWARP_ACCEPT_TIMEOUT)));
        Ok(self)
    }

    /// On iWARP, waits for the dialler's connection request, or until the `handshake` socket is closed.
    pub async fn accept(mut self, handshake: Option<BorrowedFd<'_>>) -> io::Result<Self> {
        let Some((listener, params)) = self.listener.take() else { return Ok(self) };
        let handshake = handshake.ok_or_else(|| io::Error::other("iWARP needs a handshake over TCP"))?;
        if timeout(IWARP_ACCEPT_TIMEOUT, ready(&[listener.as_fd(), handshake], PollFlags::IN)).await
            != Some(0)
        {
            return Err(no_answer());
        }
        let alarm = handshake.try_clone_to_owned()?;
        self.run_blocking(0, move |pair| listener.accept(pair, params, alarm.as_fd())).await
    }

    async fn connect_pair(
        self,
        pairing: Pairing,
        fabric: &Fabric,
        far: QueuePairInfo,
        packet_number: u32,
    ) -> io::Result<Self> {
        let destination = Destination {
            vector: pairing.vector(self.port.number, self.port.traffic_class, fabric),
            partition_index: pairing.near.partition_index,
            mtu_bytes: pairing.mtu_bytes,
            max_reads: pairing.max_reads,
            queue_pair: far.queue_pair,
            packet_number: packet_number & 0xff_ffff,
            retry_timeout: fabric.retry_timeout,
            retry_count: fabric.retry_count,
            ece: far.ece,
        };
        self.run_blocking(pairing.far.gid.to_bits(), move |pair| pair.connect(&destination)).await
    }

    /// Makes a call that may block, on one of the port's workers if it has any.
    async fn run_blocking(
        mut self,
        key: u128,
        call: impl FnOnce(&mut QueuePair) -> io::Result<()> + Send + 'static,
    ) -> io::Result<Self> {
        let port = Arc::clone(&self.port);
        let call = move || call(self.pair.as_mut().expect("only adoption takes the pair")).and(Ok(self));
        match &port.workers {
            Some(workers) => workers.run(key, call).await,
            None => call(),
        }
    }

    /// Sends a short message, and then writes a packet of full size to the far end and reads one, so many times. Each
    /// success is told to `answered`. The rail must be polled meanwhile.
    pub async fn probe(self, times: usize, answered: impl Fn()) -> io::Result<Self> {
        let (serial, (far, _)) = (self.identity.serial, self.far.expect("only connected pairs probe"));
        let send =
            if self.port.queues.device().is_iwarp() { Opcode::Send } else { Opcode::SendWithImmediate(0) };
        let write = Opcode::Write { address: far.probe_memory.0, key: far.probe_memory.1 };
        let packets =
            [write, far.probe()].repeat(times).into_iter().map(|opcode| (opcode, ProbeMemory::BYTES));
        let mut retries = 0;
        for (opcode, length) in [(send, HEADER_BYTES as u32)].into_iter().chain(packets) {
            let ((sender, outcome), start) = (oneshot(), Instant::now());
            self.port.unadopted().probes.insert(serial, sender);
            let pair = self.pair.as_ref().expect("only adoption takes the pair");
            let (id, is_inline) = (work_id(serial, 0), length as usize <= pair.max_inline());
            // SAFETY: the probe memory outlives every queue pair of its port.
            unsafe {
                let segment = self.port.probe_memory.local(length);
                pair.post(&[Work { id, opcode, segment, is_inline, is_signalled: true }])
            }?;
            self.port.await_answer(outcome).await?;
            answered();
            let pair = self.pair.as_ref().expect("only adoption takes the pair");
            retries += usize::from(times == PROBES_TO_FIND_LOSS && start.elapsed() >= pair.retry_timeout());
            if retries > 1 {
                return Err(io::Error::other("it loses packets"));
            }
        }
        Ok(self)
    }

    pub fn port(&self) -> Arc<Port> {
        Arc::clone(&self.port)
    }

    /// A card that is plugged in again has a new port under the old name.
    pub(super) fn is_on(&self, port: &Arc<Port>) -> bool {
        Arc::ptr_eq(&self.port, port)
    }

    pub(super) fn adopt(mut self) -> Adopted {
        let serial = self.identity.serial;
        let mut early = self.port.unadopted().early.remove(&serial).unwrap_or_default();
        let (pair, mut own_receives) =
            (self.pair.take().expect("only adoption takes the pair"), self.own_receives.take());
        if let Some(own) = &mut own_receives {
            for completion in std::mem::take(&mut early.completions) {
                let from = (&**self.port.queues.device(), &pair);
                own.take(from, &completion, &mut early.credits, |part| early.bytes.extend(part));
            }
        }
        let (far, far_port) = self.far.expect("only connected pairs are adopted");
        Adopted { pair, own_receives, serial, far, far_port, early }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let pair = self.pair.take().inspect(QueuePair::stop);
        let mut unadopted = self.port.unadopted();
        // Otherwise it has been adopted.
        if unadopted.early.remove(&self.identity.serial).is_some() {
            unadopted.probes.remove(&self.identity.serial);
            unadopted.serials.give_back(self.identity.serial);
            unadopted.abandoned.extend(pair);
        }
    }
}

fn connect_params(pairing: &Pairing, nonce: u128, limit: Duration) -> ConnectParams {
    ConnectParams {
        max_reads: pairing.max_reads,
        password: nonce.to_le_bytes(),
        deadline: Instant::now() + limit,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn serials_that_wrap_around_pass_over_those_in_use_and_that_of_receives() {
        let mut serials = Serials::default();
        assert_eq!([(); 3].map(|()| serials.take()), [1, 2, 3]);
        serials.give_back(2);
        serials.last = Header::LAST_SERIAL - 1;
        assert_eq!([(); 3].map(|()| serials.take()), [Header::LAST_SERIAL, 2, 4]);
    }
}
