//! A completion queue with a shared receive queue, and the reliable queue pairs that feed them.
//!
//! On a device without such queues each pair has a receive queue of its own instead.

use std::ffi::CStr;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::Duration;
use std::{io, mem};

use zerocopy::transmute;

use super::ffi::*;
use super::work::{with_receive_chain, with_send_chain};
use super::{CmId, Completion, Device, Sge, Work, check, created};

pub struct Queues {
    device: Arc<Device>,
    channel: *mut ibv_comp_channel,
    completions: Opaque,
    receives: Opaque,
}

// SAFETY: libibverbs objects may be used from any thread, and from several at once.
unsafe impl Send for Queues {}
// SAFETY: as above.
unsafe impl Sync for Queues {}

impl Queues {
    /// Fails if the device cannot hold that many completions or receives. With no receives, none are shared.
    pub fn new(device: Arc<Device>, completions: usize, receives: usize) -> io::Result<Self> {
        let (library, context, domain) = (device.library, device.context, device.domain);
        // SAFETY: each object is made from live ones, and `drop` copes with those not made.
        unsafe {
            let channel = created((library.ibv_create_comp_channel)(context))?;
            let mut queues = Self { device, channel, completions: null_mut(), receives: null_mut() };
            rustix::io::ioctl_fionbio(&queues, true)?;
            // Each vector interrupts one CPU, which must not have to wake all of a host's ranks.
            let vector = libc::sched_getcpu().max(0) % (*context).num_comp_vectors.max(1);
            queues.completions =
                created((library.ibv_create_cq)(context, completions as i32, null_mut(), channel, vector))?;
            if receives > 0 {
                let mut wanted = ibv_srq_init_attr { max_wr: receives as u32, max_sge: 1, ..mem::zeroed() };
                queues.receives = created((library.ibv_create_srq)(domain, &mut wanted))?;
            }
            Ok(queues)
        }
    }

    pub fn device(&self) -> &Arc<Device> {
        &self.device
    }

    pub fn shares_receives(&self) -> bool {
        !self.receives.is_null()
    }

    /// Takes from one to [`MAX_CHAIN`](super::MAX_CHAIN) segments, each with its id.
    ///
    /// # Safety
    /// The device may write to a segment until the completion with its id has been polled.
    pub unsafe fn post_receives(&self, receives: &[(u64, Sge)]) -> io::Result<()> {
        // SAFETY: the requests are read during the call, and the caller vouches for the segments.
        check(with_receive_chain(receives, |first| unsafe {
            ((*self.device.context).post_srq_recv)(self.receives, first, &mut null_mut())
        }))
    }

    /// Appends completions until `into` is at its capacity.
    #[inline]
    pub fn poll(&self, into: &mut Vec<Completion>) -> io::Result<()> {
        let room = into.spare_capacity_mut();
        // SAFETY: the call fills as many entries as it returns, within the room that it is given.
        unsafe {
            let found = ((*self.device.context).poll_cq)(
                self.completions,
                room.len() as i32,
                room.as_mut_ptr().cast(),
            );
            let found =
                usize::try_from(found).map_err(|_| io::Error::other("the completion queue has failed"))?;
            into.set_len(into.len() + found);
        }
        Ok(())
    }

    /// Makes the descriptor unreadable until the next completion. Those already queued raise no event.
    pub fn arm(&self) -> io::Result<()> {
        let library = self.device.library;
        // SAFETY: the channel does not block, and its only events are this queue's.
        unsafe {
            while (library.ibv_get_cq_event)(self.channel, &mut null_mut(), &mut null_mut()) == 0 {
                (library.ibv_ack_cq_events)(self.completions, 1);
            }
            check(((*self.device.context).req_notify_cq)(self.completions, 0))
        }
    }

    /// Why a completion failed, in the library's words.
    pub fn explain(&self, completion: &Completion) -> io::Error {
        // SAFETY: the call returns a static string for any status.
        let text = unsafe { CStr::from_ptr((self.device.library.ibv_wc_status_str)(completion.0.status)) };
        io::Error::other(text.to_string_lossy())
    }
}

impl AsFd for Queues {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel and its descriptor live as long as `self`.
        unsafe { BorrowedFd::borrow_raw((*self.channel).fd) }
    }
}

impl Drop for Queues {
    fn drop(&mut self) {
        let library = self.device.library;
        // SAFETY: every queue pair holds these queues, and so is gone. All events were acknowledged.
        unsafe {
            if !self.receives.is_null() {
                (library.ibv_destroy_srq)(self.receives);
            }
            if !self.completions.is_null() {
                (library.ibv_destroy_cq)(self.completions);
            }
            (library.ibv_destroy_comp_channel)(self.channel);
        }
    }
}

/// The way from a local port to a remote one.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct AddressVector {
    pub port: u8,
    pub lid: u16,
    /// The local GID's index and the remote GID, if packets need a global route header.
    pub global: Option<(u8, [u8; 16])>,
    pub service_level: u8,
    pub traffic_class: u8,
}

impl AddressVector {
    pub(super) fn fill(&self, set: &mut ibv_ah_attr) {
        (set.dlid, set.sl, set.port_num) = (self.lid, self.service_level, self.port);
        if let Some((index, gid)) = self.global {
            let header = &mut set.grh;
            (header.sgid_index, header.dgid, header.hop_limit) = (index, transmute!(gid), 64);
            header.traffic_class = self.traffic_class;
            set.is_global = 1;
        }
    }
}

/// All that a queue pair must know to reach its other end.
pub struct Destination {
    pub vector: AddressVector,
    pub partition_index: u16,
    pub mtu_bytes: u16,
    pub max_reads: u8,
    pub queue_pair: u32,
    /// The first packet number, in both directions.
    pub packet_number: u32,
    /// A try lasts 4.096 µs times 2 to this power. `None` leaves it to what suits the device, as for the next.
    pub retry_timeout: Option<u8>,
    pub retry_count: Option<u8>,
    /// The other end's [`QueuePair::ece`].
    pub ece: Option<Ece>,
}

/// Enhanced connection establishment: a vendor's number, and its bits for options such as selective retransmission.
pub type Ece = (u32, u32);

pub struct QueuePair {
    pub(super) queues: Arc<Queues>,
    pub(super) pair: *mut ibv_qp,
    max_inline: usize,
    /// As a power of two, once it is connected.
    retry_timeout: AtomicU8,
    /// On iWARP, once it is connected.
    pub(super) cm_id: Option<CmId>,
}

// SAFETY: libibverbs objects may be used from any thread.
unsafe impl Send for QueuePair {}

impl QueuePair {
    /// The timeout, and the most retries. A try of 1.07 s outlasts the queues of a large, congested fabric.
    const RETRIES: (u8, u8) = (18, 7);
    /// Soft-RoCE drops packets whenever a host is busy, so a loss costs only 67 ms. It takes 7 to mean for ever.
    const RETRIES_IN_SOFTWARE: (u8, u8) = (14, 6);
    /// For ever: a receiver that is slow to post buffers is not at fault.
    const RETRIES_WHEN_NOT_READY: u8 = 7;
    /// 0.16 ms.
    const PAUSE_WHEN_NOT_READY: u8 = 8;

    pub fn new(
        queues: Arc<Queues>,
        depth: usize,
        inline_bytes: usize,
        own_receives: usize,
    ) -> io::Result<Self> {
        Self::of_type(IBV_QPT_RC, queues, depth, inline_bytes, own_receives)
    }

    pub(super) fn of_type(
        kind: u32,
        queues: Arc<Queues>,
        depth: usize,
        inline_bytes: usize,
        own_receives: usize,
    ) -> io::Result<Self> {
        let device = &queues.device;
        // The limit on inline data cannot be queried, so it is found by trying.
        let mut max_inline = inline_bytes;
        loop {
            // SAFETY: the attributes are plain data, and the queues outlive the pair.
            let (pair, granted) = unsafe {
                let mut wanted: ibv_qp_init_attr = mem::zeroed();
                (wanted.send_cq, wanted.recv_cq, wanted.srq) =
                    (queues.completions, queues.completions, queues.receives);
                (wanted.cap.max_send_wr, wanted.cap.max_send_sge) = (depth as u32, 1);
                (wanted.cap.max_recv_wr, wanted.cap.max_recv_sge) =
                    (own_receives as u32, own_receives.min(1) as u32);
                (wanted.cap.max_inline_data, wanted.qp_type) = (max_inline as u32, kind);
                // `sq_sig_all` stays zero. With it, mlx5 would have the CPU copy short reads, into GPU memory too.
                let pair = created((device.library.ibv_create_qp)(device.domain, &mut wanted));
                (pair, wanted.cap.max_inline_data as usize)
            };
            match pair {
                // Omni-Path accepts any size, and grants none.
                Ok(pair) => {
                    return Ok(Self {
                        queues,
                        pair,
                        max_inline: max_inline.min(granted),
                        retry_timeout: Self::RETRIES_IN_SOFTWARE.0.into(),
                        cm_id: None,
                    });
                }
                Err(error) if max_inline == 0 => return Err(error),
                Err(_) => max_inline /= 2,
            }
        }
    }

    pub fn number(&self) -> u32 {
        // SAFETY: the pair is live.
        unsafe { (*self.pair).qp_num }
    }

    pub fn max_inline(&self) -> usize {
        self.max_inline
    }

    /// The options that it could have, until it is connected.
    pub fn ece(&self) -> Option<Ece> {
        let mut ece = ibv_ece { vendor_id: 0, options: 0, comp_mask: 0 };
        // SAFETY: the pair is live, and the call only fills in the structure.
        let status = unsafe { self.queues.device.library.ibv_query_ece?(self.pair, &mut ece) };
        (status == 0 && ece.options != 0).then_some((ece.vendor_id, ece.options))
    }

    /// Only the vendor knows what the bits mean, so they are used only between ends that have the same.
    fn use_ece(&self, (vendor_id, options): Ece) {
        if let Some(set) = self.queues.device.library.ibv_set_ece {
            // SAFETY: the pair is live. A refusal leaves it without the options.
            unsafe { set(self.pair, &mut ibv_ece { vendor_id, options, comp_mask: 0 }) };
        }
    }

    /// The least that a lost packet costs, if no later one shows the loss.
    pub fn retry_timeout(&self) -> Duration {
        Duration::from_nanos(4096 << self.retry_timeout.load(Ordering::Relaxed))
    }

    /// Makes the pair ready to send. On RoCE this resolves a neighbour, and may block for a second.
    pub fn connect(&self, to: &Destination) -> io::Result<()> {
        let ece = self.ece().filter(|&own| Some(own) == to.ece);
        self.modify(IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS, |set| {
            (set.pkey_index, set.port_num) = (to.partition_index, to.vector.port);
            set.qp_access_flags = (IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE) as u32;
        })?;
        ece.into_iter().for_each(|ece| self.use_ece(ece));
        let route = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN;
        self.modify(
            IBV_QPS_RTR,
            route | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
            |set| {
                set.path_mtu = (to.mtu_bytes / 128).trailing_zeros();
                (set.dest_qp_num, set.rq_psn) = (to.queue_pair, to.packet_number);
                (set.max_dest_rd_atomic, set.min_rnr_timer) = (to.max_reads, Self::PAUSE_WHEN_NOT_READY);
                to.vector.fill(&mut set.ah_attr);
            },
        )?;
        let retries = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
        let (timeout, most) =
            if self.queues.device.is_software { Self::RETRIES_IN_SOFTWARE } else { Self::RETRIES };
        self.modify(IBV_QPS_RTS, retries | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC, |set| {
            set.timeout = to.retry_timeout.unwrap_or(timeout);
            self.retry_timeout.store(set.timeout, Ordering::Relaxed);
            set.retry_cnt = to.retry_count.unwrap_or(most).min(most);
            set.rnr_retry = Self::RETRIES_WHEN_NOT_READY;
            (set.sq_psn, set.max_rd_atomic) = (to.packet_number, to.max_reads);
        })
    }

    /// Readies a pair for receives of its own, and on iWARP for the connection manager.
    pub fn prepare_for_receives(&self, port: u8) -> io::Result<()> {
        self.modify(IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS, |set| {
            set.port_num = port;
            set.qp_access_flags = (IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE) as u32;
        })
    }

    /// For a pair with a receive queue of its own. Its receives complete in order.
    ///
    /// # Safety
    /// As for [`Queues::post_receives`].
    pub unsafe fn post_receives(&self, receives: &[(u64, Sge)]) -> io::Result<()> {
        // SAFETY: the requests are read during the call, and the caller vouches for the segments.
        check(with_receive_chain(receives, |first| unsafe {
            ((*self.queues.device.context).post_recv)(self.pair, first, &mut null_mut())
        }))
    }

    /// Stops the pair, and has its outstanding work complete with errors.
    pub fn stop(&self) {
        // This fails only on a device that is gone, which has stopped already.
        let _ = self.modify(IBV_QPS_ERR, 0, |_| {});
    }

    pub(super) fn modify(
        &self,
        state: u32,
        mask: i32,
        fill: impl FnOnce(&mut ibv_qp_attr),
    ) -> io::Result<()> {
        // SAFETY: the attributes are plain integers.
        let mut attributes = ibv_qp_attr { qp_state: state, ..unsafe { mem::zeroed() } };
        fill(&mut attributes);
        // SAFETY: the pair is live.
        check(unsafe {
            (self.queues.device.library.ibv_modify_qp)(self.pair, &mut attributes, mask | IBV_QP_STATE)
        })
    }

    /// Takes from one to [`MAX_CHAIN`](super::MAX_CHAIN) requests. After an error some of them may have been posted.
    ///
    /// # Safety
    /// Each segment must be valid during the call and, unless it is inline, until its work completes.
    #[inline(always)]
    pub unsafe fn post(&self, works: &[Work]) -> io::Result<()> {
        // SAFETY: the requests are read during the call, and the caller vouches for the segments.
        check(with_send_chain(works, |first| unsafe {
            ((*self.queues.device.context).post_send)(self.pair, first, &mut null_mut())
        }))
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        // The kernel would wait for the connection to let go of the pair.
        self.cm_id = None;
        // SAFETY: the pair is live, and is not used again.
        unsafe { (self.queues.device.library.ibv_destroy_qp)(self.pair) };
    }
}
