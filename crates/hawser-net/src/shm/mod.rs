//! Shared memory between the ranks of one host, which are numbered from 0 here.
//!
//! The host has one sparse [`Segment`], of a size in proportion to its ranks. Each rank has a [`Presence`] there, a few
//! rings to send through, an inbox for senders that have no ring to it, and shared slots.
//!
//! | module | job |
//! |---|---|
//! | `ring`, `inbox` | Queues of frames, with one writer and with many |
//! | `senders`, `receivers` | Which of the two a pair uses, and order when that changes |
//! | `slots` | One payload for several receivers |
//! | `bulk`, `policy` | Offers and pulls, and how to copy |
//! | `direct`, `peer_memory` | Copies straight between two ranks' buffers |
//! | `wakeup` | Rings the [`Doorbell`] of a rank that is needed while it computes |

mod bulk;
mod direct;
mod doorbell;
mod handout;
mod inbox;
mod peer_memory;
mod policy;
mod presence;
mod rank_set;
mod receivers;
mod ring;
mod segment;
mod senders;
mod slots;
#[cfg(test)]
mod tests;
mod wakeup;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use hawser_data::UserBuf;
use hawser_proto::Peer;
use hawser_proto::envelope::{Envelope, FrameKind};
use hawser_sys::shared_heap::Arena;
use zerocopy::IntoBytes;

use self::bulk::Bulk;
pub use self::doorbell::Doorbell;
pub use self::handout::{SegmentKey, SegmentServer};
pub(crate) use self::peer_memory::Whereabouts;
use self::policy::CopyPolicy;
use self::presence::CachePadded;
pub use self::presence::Presence;
use self::receivers::Receivers;
pub use self::ring::{Frame, INLINE_BYTES};
pub use self::segment::{MAX_LOCAL_RANKS, Segment};
use self::senders::Senders;
use self::slots::{Slots, Ticket};
use self::wakeup::Wakeups;
use crate::Usage;
use crate::transport::{Clock, Handler, Linger, Miss, Post, Urgency};

/// What the rings of any host take in one frame.
pub(crate) const EAGER_BYTES: usize = 16 << 10;
/// Small enough for both ends of a ring to copy at once.
const FRAME_BYTES: usize = 32 << 10;

pub struct SharedMemoryConfig {
    pub segment: Arc<Segment>,
    /// The peer that each rank of the host is.
    pub peers: Vec<Peer>,
    /// Whether ranks may reach into each other's buffers.
    pub single_copy: bool,
    /// Whether senders may write into this rank's.
    pub invites_writes: bool,
    /// The host has more ranks than CPUs.
    pub is_oversubscribed: bool,
    pub clock: Clock,
}

/// One rank's side of its host's shared memory.
pub struct SharedMemory {
    senders: Senders,
    receivers: Receivers,
    slots: Slots,
    /// What shared slots have carried beyond their tickets, counted for each reader.
    bytes_shared: u64,
    peers: Box<[Peer]>,
    bulk: Bulk,
    policy: CopyPolicy,
    pub(crate) wakeups: Wakeups,
    /// For each rank, how many queues have frames that wait for room.
    backlogs: Box<[u8]>,
    clock: Clock,
    segment: Arc<Segment>,
}

impl SharedMemory {
    /// Panics if called twice for one segment: a ring has one reader and one writer.
    pub fn new(config: SharedMemoryConfig) -> Self {
        let SharedMemoryConfig { segment, peers, single_copy, invites_writes, is_oversubscribed, clock } =
            config;
        let ranks = segment.ranks();
        assert_eq!(peers.len(), ranks);
        segment.claim();
        // SAFETY: the claim makes these the only ones.
        let (senders, receivers, slots) = unsafe {
            (Senders::new(segment.clone()), Receivers::new(segment.clone()), Slots::new(segment.clone()))
        };
        Self {
            senders,
            receivers,
            slots,
            bytes_shared: 0,
            bulk: Bulk::new(&segment, single_copy, invites_writes),
            peers: peers.into(),
            policy: CopyPolicy::new(ranks, is_oversubscribed),
            wakeups: Wakeups::new(ranks),
            backlogs: vec![0; ranks].into(),
            clock,
            segment,
        }
    }

    pub(crate) fn peers(&self) -> &[Peer] {
        &self.peers
    }

    pub(crate) fn domain_of(&self, rank: usize) -> [u32; 2] {
        self.segment.presence(rank).domain()
    }

    /// That from which this rank takes memory that the others can map.
    pub(crate) fn arena(&self) -> Option<&Arc<Arena>> {
        self.segment.arena().filter(|_| self.bulk.memory.is_some())
    }

    pub(crate) fn in_arena(&self, owner: usize, offset: u64, len: usize) -> Option<(*mut u8, Arc<Segment>)> {
        Some((self.segment.in_arena(owner, offset, len)?, self.segment.clone()))
    }

    pub(crate) fn frame_bytes(&self) -> usize {
        self.segment.max_payload().min(FRAME_BYTES)
    }

    pub(crate) fn prefers_eager(&self, data: &UserBuf) -> bool {
        data.len() <= self.segment.max_payload()
            && data.contiguous().is_some()
            && self.whereabouts(data).arena_offset().is_none()
    }

    pub(crate) fn is_congested(&self, rank: usize) -> bool {
        self.segment.presence(rank).is_congested()
    }

    pub(crate) fn set_congested(&self, is_congested: bool) {
        self.segment.own_presence().set_congested(is_congested);
    }

    /// `None` if no ring leads to that rank.
    #[inline(always)]
    pub(crate) fn try_eager_by_ring(
        &mut self,
        to: usize,
        envelope: Envelope,
        data: &UserBuf,
    ) -> Option<Post> {
        let Self { senders, policy, clock, .. } = self;
        let ring = senders.ring(to)?;
        if data.len() > EAGER_BYTES || ring.receiver().is_congested() {
            return Some(Post::Refused);
        }
        let is_sent = ring.try_send(
            FrameKind::Eager,
            envelope,
            data.len(),
            #[inline(always)]
            |into| policy.fill(to, data, into, clock),
        );
        Some(if is_sent { Post::Done } else { Post::Retry })
    }

    #[inline(always)]
    pub(crate) fn try_send(
        &mut self,
        to: usize,
        kind: FrameKind,
        envelope: Envelope,
        data: &UserBuf,
    ) -> Post {
        let is_sent = self.senders.try_send(
            to,
            kind,
            envelope,
            data.len(),
            #[inline(always)]
            |into| self.policy.fill(to, data, into, &self.clock),
        );
        if is_sent { Post::Done } else { Post::Retry }
    }

    /// Sends one eager message to these ranks in turn, and returns how many it went to before one had no room.
    pub(crate) fn try_eager_to_many(
        &mut self,
        to: impl Iterator<Item = usize> + Clone,
        envelope: Envelope,
        data: &UserBuf,
    ) -> usize {
        let readers = to.clone().take_while(|&rank| !self.is_congested(rank)).count();
        let to = to.take(readers);
        // A slot would only add a cache line to a lone or an inline frame.
        let is_worth_a_slot = readers > 1 && data.len() > INLINE_BYTES;
        let ticket =
            is_worth_a_slot.then(|| self.slots.write(readers, data.len(), |into| data.read_at(0, into)));
        let Some(ticket) = ticket.flatten() else {
            let mut send = |rank| self.try_send(rank, FrameKind::Eager, envelope, data);
            return to.take_while(|&rank| send(rank) == Post::Done).count();
        };
        let (bytes, len) = (ticket.as_bytes(), size_of::<Ticket>());
        let mut send = |rank| {
            self.senders.try_send(rank, FrameKind::Shared, envelope, len, |into| into.copy_from_slice(bytes))
        };
        let sent = to.take_while(|&rank| send(rank)).count();
        if sent < readers {
            self.slots.release(self.segment.me(), ticket, readers - sent);
        }
        self.bytes_shared += (sent * (data.len() - len)) as u64;
        sent
    }

    #[inline(always)]
    pub(crate) fn try_receive<R>(
        &mut self,
        from: usize,
        Linger(checks): Linger,
        take: impl Fn(Frame<'_>) -> Option<R>,
    ) -> Result<R, Miss> {
        if self.has_unsent() {
            return Err(Miss::NeedsPoll);
        }
        if let Some(ring) = self.receivers.ring(from) {
            ring.await_frame(checks);
            let taken = ring.peek(
                #[inline(always)]
                |frame| if frame.kind == FrameKind::Eager as u8 { take(frame) } else { None },
            );
            if let Some(taken) = taken.ok_or(Miss::Empty)? {
                return Ok(taken);
            }
        }
        // `take` is not handed on, so that what it refers to can stay in registers.
        let (frame, ticket) = self.await_message(from, checks)?;
        let taken = take(frame).ok_or(Miss::NeedsPoll)?;
        self.pop_message(from, ticket);
        Ok(taken)
    }

    /// The next frame if it is a message, wherever that lies, and the ticket if it is in a shared slot.
    #[inline(never)]
    fn await_message(&mut self, from: usize, checks: u32) -> Result<(Frame<'_>, Option<Ticket>), Miss> {
        let frame = self.receivers.await_next(from, checks).ok_or(Miss::Empty)?;
        if frame.kind == FrameKind::Shared as u8 {
            // SAFETY: `pop_message` releases the ticket, and cannot be called while the result is in use.
            let (frame, ticket) = unsafe { self.slots.read(from, &frame) };
            return Ok((frame, Some(ticket)));
        }
        if FrameKind::from_byte(frame.kind).is_message() { Ok((frame, None)) } else { Err(Miss::NeedsPoll) }
    }

    #[inline(never)]
    fn pop_message(&mut self, from: usize, ticket: Option<Ticket>) {
        ticket.into_iter().for_each(|ticket| self.slots.release(from, ticket, 1));
        self.receivers.pop(from);
    }

    #[inline(always)]
    pub(crate) fn poll(&mut self, handler: &mut impl Handler) -> bool {
        let Self { receivers, slots, peers, bulk, segment, .. } = self;
        if bulk.has_offers() {
            segment.own_presence().beat();
        }
        let mut any = receivers.poll(
            #[inline(always)]
            |from, frame| {
                if !FrameKind::is_of_shared_memory(frame.kind) {
                    handler.frame(peers[from], frame)
                } else if frame.kind == FrameKind::Shared as u8 {
                    deliver_shared(slots, from, peers[from], frame, handler)
                } else {
                    bulk.accept(from, frame)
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
        self.segment.presence(to).backlogged.set(self.segment.me(), self.backlogs[to] > 0);
    }

    pub(crate) fn wake(&self, rank: usize) {
        self.segment.ring_doorbell(rank);
    }

    #[inline(never)]
    pub(crate) fn wake_silent_peers(&mut self) {
        let frames = |rank| self.senders.frames_sent(rank).wrapping_add(self.receivers.frames_received(rank));
        self.wakeups.check(&self.segment, frames, (self.clock)());
    }

    #[inline(always)]
    pub(crate) fn has_any_frame(&mut self) -> bool {
        self.receivers.has_any_frame()
    }

    #[inline]
    pub(crate) fn first_frame(&mut self) -> Option<Frame<'_>> {
        self.receivers.first_frame()
    }

    pub(crate) fn has_frame_from(&mut self, rank: usize) -> bool {
        self.receivers.await_next(rank, 1).is_some()
    }

    pub(crate) fn fail_peer(&mut self, rank: usize) {
        self.bulk.fail_peer(rank);
        self.wakeups.forget(rank);
    }

    pub(crate) fn frames_received(&self) -> u32 {
        (0..self.peers.len()).map(|from| self.receivers.frames_received(from)).fold(0, u32::wrapping_add)
    }

    pub(crate) fn usage(&self) -> impl Iterator<Item = Usage> {
        let usage = |transport, bytes| Usage { transport, device: String::new(), bytes, damaged: 0 };
        let (read, on_gpu) = self.bulk.bytes_past_rings();
        std::iter::once(usage("shm", self.senders.bytes_sent() + self.bytes_shared + read))
            .chain((on_gpu > 0).then(|| usage("gpu-ipc", on_gpu)))
    }
}

/// Returns whether to read on from this rank.
#[inline(never)]
fn deliver_shared(
    slots: &Slots,
    from: usize,
    peer: Peer,
    frame: Frame<'_>,
    handler: &mut impl Handler,
) -> bool {
    // SAFETY: the handler has the message only during its call.
    let (message, ticket) = unsafe { slots.read(from, &frame) };
    let reads_on = handler.frame(peer, message);
    slots.release(from, ticket, 1);
    reads_on
}
