//! The side of an RDMA port that connecting threads use, and the queue pairs that they make.
//!
//! A queue pair can receive before its rail has adopted it, so it is announced here from birth, and
//! the rail parks its early bytes here. One that is never adopted is left here for the rail to destroy.

use std::io;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use hawser_sys::verbs::{Destination, QueuePair, Queues};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::pairing::{Pairing, PortInfo};
use super::{INLINE_BYTES, QUEUE_DEPTH};

pub(crate) struct Port {
    /// As in `mlx5_0:1`.
    pub name: String,
    pub info: PortInfo,
    number: u8,
    pub(super) queues: Arc<Queues>,
    last_serial: AtomicU32,
    unadopted: Mutex<Unadopted>,
}

#[derive(Default)]
pub(super) struct Unadopted {
    pub early_bytes: FxHashMap<u32, Vec<u8>>,
    pub abandoned: Vec<QueuePair>,
}

/// What the two ends of a connection tell each other.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Identity {
    queue_pair: u32,
    /// Starts every message to this end. Unlike a queue pair's number, it is never reused.
    serial: u32,
}

pub(crate) struct Connection {
    port: Arc<Port>,
    pair: Option<QueuePair>,
    pub identity: Identity,
    far_serial: u32,
}

/// A connection that has passed to its rail.
pub(super) struct Adopted {
    pub pair: QueuePair,
    pub serial: u32,
    pub far_serial: u32,
    pub early_bytes: Vec<u8>,
}

impl Port {
    pub(super) fn new(name: String, number: u8, info: PortInfo, queues: Arc<Queues>) -> Self {
        Self { name, info, number, queues, last_serial: AtomicU32::new(0), unadopted: Mutex::default() }
    }

    pub fn begin_connection(self: &Arc<Self>) -> io::Result<Connection> {
        let pair = QueuePair::new(Arc::clone(&self.queues), QUEUE_DEPTH, INLINE_BYTES)?;
        // Relaxed: the counter orders nothing else.
        let serial = self.last_serial.fetch_add(1, Ordering::Relaxed) + 1;
        self.unadopted().early_bytes.insert(serial, Vec::new());
        let identity = Identity { queue_pair: pair.number(), serial };
        Ok(Connection { port: Arc::clone(self), pair: Some(pair), identity, far_serial: 0 })
    }

    pub(super) fn unadopted(&self) -> MutexGuard<'_, Unadopted> {
        self.unadopted.lock().expect("no thread panics with the lock")
    }
}

impl Connection {
    /// Both ends give the same `packet_number`, which is random so that stray packets are refused.
    pub fn connect(&mut self, pairing: &Pairing, far: Identity, packet_number: u32) -> io::Result<()> {
        self.far_serial = far.serial;
        self.pair.as_ref().expect("only adoption takes the pair").connect(&Destination {
            port: self.port.number,
            partition_index: pairing.near.partition_index,
            mtu_bytes: pairing.mtu_bytes,
            max_reads: pairing.max_reads,
            lid: pairing.far.lid,
            global: pairing.global.then(|| (pairing.near.gid_index, pairing.far.gid.octets())),
            queue_pair: far.queue_pair,
            packet_number: packet_number & 0xff_ffff,
        })
    }

    pub(super) fn adopt(mut self) -> Adopted {
        let serial = self.identity.serial;
        let early_bytes = self.port.unadopted().early_bytes.remove(&serial).unwrap_or_default();
        let pair = self.pair.take().expect("only adoption takes the pair");
        Adopted { pair, serial, far_serial: self.far_serial, early_bytes }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        if let Some(pair) = self.pair.take() {
            pair.stop();
            let mut unadopted = self.port.unadopted();
            unadopted.early_bytes.remove(&self.identity.serial);
            unadopted.abandoned.push(pair);
        }
    }
}
