//! Shared memory between the ranks of one host, which are numbered from 0 here.
//!
//! The host has one sparse [`Segment`], with a [`Presence`] for each rank and a ring for each ordered pair. `rings`
//! carries frames, `bulk` builds offers and pulls on them, `policy` chooses how to copy, and `wakeup` rings the
//! [`Doorbell`] of a rank that is needed while it computes.

mod bulk;
mod cma;
mod doorbell;
mod handout;
mod policy;
mod presence;
mod ring;
mod rings;
mod segment;
mod wakeup;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32};

use hawser_data::UserBuf;
use hawser_proto::Peer;
use hawser_proto::envelope::{Envelope, FrameKind};

use self::bulk::Bulk;
pub use self::doorbell::Doorbell;
pub use self::handout::{SegmentKey, SegmentServer};
use self::policy::CopyPolicy;
use self::presence::CachePadded;
pub use self::presence::Presence;
pub use self::ring::{Frame, INLINE_BYTES};
use self::rings::Rings;
pub use self::segment::{MAX_LOCAL_RANKS, Segment};
use self::wakeup::Wakeups;
use crate::Usage;
use crate::transport::{Clock, Handler, Linger, Miss, Post, Urgency};

/// Above this, a rendezvous wins, since it lets both ends copy at once.
const EAGER_BYTES: usize = 16 << 10;
/// Small enough for both ends of a ring to copy at once.
const FRAME_BYTES: usize = 32 << 10;

pub struct SharedMemoryConfig {
    pub segment: Arc<Segment>,
    /// The peer that each rank of the host is.
    pub peers: Vec<Peer>,
    /// Whether the kernel may be asked to read a peer's memory.
    pub single_copy: bool,
    /// The host has more ranks than CPUs.
    pub is_oversubscribed: bool,
    pub clock: Clock,
}

/// One rank's side of its host's shared memory.
pub struct SharedMemory {
    rings: Rings,
    peers: Box<[Peer]>,
    bulk: Bulk,
    policy: CopyPolicy,
    pub(crate) wakeups: Wakeups,
    /// For each rank, how many queues have frames that wait for room in its ring.
    backlogs: Box<[u8]>,
    clock: Clock,
}

impl SharedMemory {
    /// Panics if called twice for one segment: a ring has one reader and one writer.
    pub fn new(config: SharedMemoryConfig) -> Self {
        let SharedMemoryConfig { segment, peers, single_copy, is_oversubscribed, clock } = config;
        let ranks = segment.ranks();
        assert_eq!(peers.len(), ranks);
        Self {
            bulk: Bulk::new(&segment, single_copy),
            rings: Rings::new(segment),
            peers: peers.into(),
            policy: CopyPolicy::new(ranks, is_oversubscribed),
            wakeups: Wakeups::new(ranks),
            backlogs: vec![0; ranks].into(),
            clock,
        }
    }

    pub(crate) fn peers(&self) -> &[Peer] {
        &self.peers
    }

    pub(crate) fn domain_of(&self, rank: usize) -> [u32; 2] {
        self.rings.segment().presence(rank).domain()
    }

    #[inline]
    pub(crate) fn eager_bytes(&self) -> usize {
        self.rings.max_payload().min(EAGER_BYTES)
    }

    pub(crate) fn frame_bytes(&self) -> usize {
        self.rings.max_payload().min(FRAME_BYTES)
    }

    #[inline(always)]
    pub(crate) fn is_congested(&self, rank: usize) -> bool {
        self.rings.is_congested(rank)
    }

    pub(crate) fn set_congested(&self, is_congested: bool) {
        self.rings.segment().own_presence().set_congested(is_congested);
    }

    #[inline(always)]
    pub(crate) fn try_send(
        &mut self,
        to: usize,
        kind: FrameKind,
        envelope: Envelope,
        data: &UserBuf,
    ) -> Post {
        let is_sent = self.rings.try_send(
            to,
            kind,
            envelope,
            data.len(),
            #[inline(always)]
            |into| {
                if into.len() < policy::MIN_TIMED_BYTES {
                    data.read_at(0, into)
                } else {
                    self.policy.fill_ring(to, data.clone(), into, &self.clock)
                }
            },
        );
        if is_sent { Post::Done } else { Post::Retry }
    }

    #[inline(always)]
    pub(crate) fn try_receive<R>(
        &mut self,
        from: usize,
        Linger(checks): Linger,
        take: impl FnOnce(Frame<'_>) -> Option<R>,
    ) -> Result<R, Miss> {
        if self.has_unsent() {
            return Err(Miss::NeedsPoll);
        }
        self.rings.take_next(from, checks, take).ok_or(Miss::Empty)?.ok_or(Miss::NeedsPoll)
    }

    #[inline(always)]
    pub(crate) fn poll(&mut self, handler: &mut impl Handler) -> bool {
        let Self { rings, peers, bulk, .. } = self;
        if bulk.has_offers() {
            rings.beat();
        }
        let mut any = rings.poll(
            #[inline(always)]
            |from, frame| {
                if FrameKind::is_bulk(frame.kind) {
                    bulk.accept(from, frame)
                } else {
                    handler.frame(peers[from], frame)
                }
            },
        );
        if self.bulk.has_work() {
            any |= self.advance_bulk(handler);
        }
        if self.wakeups.is_check_due() {
            self.wake_silent_peers();
        }
        any
    }

    #[inline(always)]
    pub(crate) fn has_unsent(&self) -> bool {
        self.bulk.has_work()
    }

    pub(crate) fn set_backlogged(&mut self, to: usize, is_backlogged: bool) {
        if is_backlogged {
            self.backlogs[to] += 1;
            self.wakeups.begin(to, Urgency::Low);
        } else {
            self.backlogs[to] -= 1;
            self.wakeups.end(to, Urgency::Low);
        }
        self.rings.set_backlogged(to, self.backlogs[to] > 0);
    }

    pub(crate) fn wake(&self, rank: usize) {
        self.rings.segment().ring_doorbell(rank);
    }

    #[inline(never)]
    pub(crate) fn wake_silent_peers(&mut self) {
        self.wakeups.check(&self.rings, (self.clock)());
    }

    pub(crate) fn fail_peer(&mut self, rank: usize) {
        self.bulk.fail_peer(rank);
        self.wakeups.forget(rank);
    }

    pub(crate) fn frames_received(&self) -> u32 {
        (0..self.peers.len()).map(|from| self.rings.frames_received(from)).fold(0, u32::wrapping_add)
    }

    pub(crate) fn usage(&self) -> impl Iterator<Item = Usage> {
        let usage = |transport, bytes| Usage { transport, device: String::new(), bytes };
        let (read, on_gpu) = self.bulk.bytes_past_rings();
        std::iter::once(usage("shm", self.rings.bytes_sent() + read))
            .chain((on_gpu > 0).then(|| usage("gpu-ipc", on_gpu)))
    }
}
