//! Unreliable datagrams (UD): one queue pair that reaches any other, through an address handle for each remote port.

use std::ptr::null_mut;
use std::sync::Arc;
use std::{io, mem};

use super::ffi::*;
use super::work::with_send_chain;
use super::{AddressVector, Device, Opcode, QueuePair, Queues, Sge, Work, check, created};

/// Each receive begins with room for a global route header, whether or not the packet had one.
pub const GRH_BYTES: usize = 40;

pub struct AddressHandle {
    device: Arc<Device>,
    handle: Opaque,
}

// SAFETY: libibverbs objects may be used from any thread.
unsafe impl Send for AddressHandle {}

impl AddressHandle {
    /// On RoCE this resolves a neighbour, and may block for a second.
    pub fn new(device: &Arc<Device>, vector: &AddressVector) -> io::Result<Self> {
        // SAFETY: the attributes are plain integers, and the domain is live.
        let handle = unsafe {
            let mut attributes = mem::zeroed();
            vector.fill(&mut attributes);
            created((device.library.ibv_create_ah)(device.domain, &mut attributes))?
        };
        Ok(Self { device: Arc::clone(device), handle })
    }
}

impl Drop for AddressHandle {
    fn drop(&mut self) {
        // SAFETY: whoever sends with it keeps it until that has completed.
        unsafe { (self.device.library.ibv_destroy_ah)(self.handle) };
    }
}

pub struct Recipient<'a> {
    pub handle: &'a AddressHandle,
    pub queue_pair: u32,
    /// The adapter there drops what lacks its queue pair's key.
    pub key: u32,
}

pub struct DatagramPair {
    pair: QueuePair,
    port: u8,
    partition_index: u16,
    key: u32,
}

impl DatagramPair {
    /// It is of no use before [`Self::start`]. The `key` must have its top bit clear.
    pub fn new(
        queues: Arc<Queues>,
        (port, partition_index, key): (u8, u16, u32),
        (sends, receives): (usize, usize),
        inline_bytes: usize,
    ) -> io::Result<Self> {
        let pair = QueuePair::of_type(IBV_QPT_UD, queues, sends, inline_bytes, receives)?;
        Ok(Self { pair, port, partition_index, key })
    }

    pub fn number(&self) -> u32 {
        self.pair.number()
    }

    pub fn max_inline(&self) -> usize {
        self.pair.max_inline()
    }

    pub fn start(&self) -> io::Result<()> {
        self.pair.modify(IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY, |set| {
            (set.pkey_index, set.port_num, set.qkey) = (self.partition_index, self.port, self.key);
        })?;
        self.pair.modify(IBV_QPS_RTR, 0, |_| {})?;
        self.pair.modify(IBV_QPS_RTS, IBV_QP_SQ_PSN, |_| {})
    }

    /// Discards all its work. It keeps its number, and can be started again.
    pub fn reset(&self) -> io::Result<()> {
        self.pair.modify(IBV_QPS_RESET, 0, |_| {})
    }

    /// # Safety
    /// As for [`Queues::post_receives`].
    pub unsafe fn post_receives(&self, receives: &[(u64, Sge)]) -> io::Result<()> {
        // SAFETY: as the caller promises.
        unsafe { self.pair.post_receives(receives) }
    }

    /// A send with an `id` completes even if it succeeds.
    ///
    /// # Safety
    /// The segment must be valid during the call. The handle, and a segment that is not inline, must stay so until
    /// this send or a later one completes.
    #[inline]
    pub unsafe fn send(
        &self,
        to: Recipient<'_>,
        segment: Sge,
        is_inline: bool,
        id: Option<u64>,
    ) -> io::Result<()> {
        let work = Work {
            id: id.unwrap_or(0),
            opcode: Opcode::Send,
            segment,
            is_inline,
            is_signalled: id.is_some(),
        };
        // SAFETY: the request lasts for the call, and the caller vouches for the rest.
        check(with_send_chain(&[work], |request| unsafe {
            // A datagram's recipient shares its place with the address and the key of a read or write.
            (*request).remote_addr = to.handle.handle.expose_provenance() as u64;
            ((*request).rkey, (*request).remote_qkey) = (to.queue_pair, to.key);
            ((*self.pair.queues.device().context).post_send)(self.pair.pair, request, &mut null_mut())
        }))
    }
}
