//! A rank's ways to the others of its host: a ring to each of a few, and the inboxes of the rest.
//!
//! Rings belong to their senders. On a small host there is one for each peer. On a larger one a rank opens them to the
//! peers that it sends to most, and closes an idle one when another peer needs it. Each such move is announced through
//! the receiver's inbox, where it keeps its place among the pair's other frames.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use hawser_proto::envelope::{Envelope, FrameKind};

use super::ring::Sender;
use super::{Segment, inbox};

/// The most rings that may lead to one rank. Each costs it a load in every poll.
const MAX_POLLED: u32 = 32;
/// Traffic is judged in periods of this many frames to inboxes.
const PERIOD_FRAMES: u32 = 512;
/// A peer that gets this many of them is busy. In an all-to-all among many ranks, none is.
const BUSY_FRAMES: u32 = 16;

#[derive(Clone, Copy, Default)]
struct Traffic {
    /// All frames but those in a ring that is open. It wraps.
    frames: u32,
    /// The latest period in which the peer's inbox was sent to, and how often.
    period: u32,
    in_period: u32,
}

#[derive(Clone, Copy)]
enum RingState {
    Untouched,
    /// It had carried `frames` when this period began, and is idle if it carried none in the one before.
    Open {
        to: usize,
        frames: u32,
        is_idle: bool,
    },
    /// Its reader may still be at it.
    Closed,
}

pub(super) struct Senders {
    /// By peer, as is `traffic`.
    rings: Box<[Option<Sender>]>,
    traffic: Box<[Traffic]>,
    /// By the number of the ring. Empty on a small host.
    states: Box<[RingState]>,
    /// The frames to inboxes that count towards periods. It wraps.
    judged: u32,
    /// All payload but that of the rings that are open.
    bytes: u64,
    segment: Arc<Segment>,
}

impl Senders {
    /// # Safety
    /// The result is the only one that this rank makes.
    pub unsafe fn new(segment: Arc<Segment>) -> Self {
        let (ranks, is_small) = (segment.ranks(), segment.has_ring_for_each_pair());
        // SAFETY: `self.segment` keeps the memory mapped, and each ring gets one sender.
        let rings = (0..ranks).map(|to| is_small.then(|| unsafe { Sender::new(&segment, to, to) })).collect();
        Self {
            rings,
            traffic: vec![Traffic::default(); ranks].into(),
            states: vec![RingState::Untouched; if is_small { 0 } else { segment.rings_per_rank() }].into(),
            judged: 0,
            bytes: 0,
            segment,
        }
    }

    #[inline(always)]
    pub fn ring(&mut self, to: usize) -> Option<&mut Sender> {
        self.rings[to].as_mut()
    }

    /// Sends a frame whose `len` bytes `fill` writes, or returns false if there is no room.
    #[inline(always)]
    pub fn try_send(
        &mut self,
        to: usize,
        kind: FrameKind,
        envelope: Envelope,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> bool {
        match self.ring(to) {
            Some(ring) => ring.try_send(kind, envelope, len, fill),
            None => {
                let is_sent = inbox::try_send(&self.segment, to, kind, envelope, len, fill);
                if is_sent {
                    self.note_frame(to, kind, len);
                }
                is_sent
            }
        }
    }

    fn note_frame(&mut self, to: usize, kind: FrameKind, len: usize) {
        let (traffic, period) = (&mut self.traffic[to], self.judged / PERIOD_FRAMES);
        traffic.frames = traffic.frames.wrapping_add(1);
        self.bytes += len as u64;
        // Copying these takes so long that a ring would gain nothing.
        if kind == FrameKind::Data {
            return;
        }
        let earlier = if traffic.period == period { traffic.in_period } else { 0 };
        (traffic.period, traffic.in_period) = (period, earlier + 1);
        self.judged = self.judged.wrapping_add(1);
        if self.judged.is_multiple_of(PERIOD_FRAMES) {
            self.find_idle_rings();
        }
        if (earlier + 1).is_multiple_of(BUSY_FRAMES) {
            self.seek_ring(to);
        }
    }

    fn find_idle_rings(&mut self) {
        for state in &mut self.states {
            if let RingState::Open { to, frames, is_idle } = state {
                let now = self.rings[*to].as_ref().expect("an open ring has its sender").frames_sent();
                *is_idle = std::mem::replace(frames, now) == now;
            }
        }
    }

    /// Opens a ring to a busy peer, or else closes an idle one for the next try.
    #[cold]
    fn seek_ring(&mut self, to: usize) {
        if self.segment.presence(to).polled_rings.load(Ordering::Relaxed) >= MAX_POLLED || self.open_ring(to)
        {
            return;
        }
        let idle = self.states.iter().position(|state| match *state {
            RingState::Open { to, frames, is_idle } => {
                is_idle && self.rings[to].as_ref().is_some_and(|ring| ring.frames_sent() == frames)
            }
            _ => false,
        });
        idle.into_iter().for_each(|ring| _ = self.close_ring(ring));
    }

    /// For a peer that has none. False if no ring is free, or the peer has no room.
    pub fn open_ring(&mut self, to: usize) -> bool {
        let segment = &*self.segment;
        let free = (0..self.states.len()).find(|&ring| match self.states[ring] {
            RingState::Untouched => true,
            RingState::Open { .. } => false,
            RingState::Closed => Sender::reclaim(segment, ring),
        });
        let Some(ring) = free else { return false };
        self.states[ring] = RingState::Untouched;
        let polled = &segment.presence(to).polled_rings;
        if polled.fetch_add(1, Ordering::Relaxed) >= MAX_POLLED
            || !announce(segment, to, FrameKind::RingOpened, ring)
        {
            polled.fetch_sub(1, Ordering::Relaxed);
            return false;
        }
        // SAFETY: `self.segment` keeps the memory mapped. The ring is as new, and its last sender is gone.
        self.rings[to] = Some(unsafe { Sender::new(segment, ring, to) });
        self.states[ring] = RingState::Open { to, frames: 0, is_idle: false };
        true
    }

    /// False if it is not open, or the peer has no room.
    pub fn close_ring(&mut self, ring: usize) -> bool {
        let RingState::Open { to, .. } = self.states[ring] else { return false };
        let Some(sender) =
            self.rings[to].take_if(|_| announce(&self.segment, to, FrameKind::RingClosed, ring))
        else {
            return false;
        };
        self.traffic[to].frames = self.traffic[to].frames.wrapping_add(sender.frames_sent());
        self.bytes += sender.bytes_sent();
        self.states[ring] = RingState::Closed;
        true
    }

    /// The count wraps.
    pub fn frames_sent(&self, to: usize) -> u32 {
        self.traffic[to].frames.wrapping_add(self.rings[to].as_ref().map_or(0, Sender::frames_sent))
    }

    /// Payload bytes sent so far.
    pub fn bytes_sent(&self) -> u64 {
        self.bytes + self.rings.iter().flatten().map(Sender::bytes_sent).sum::<u64>()
    }
}

fn announce(segment: &Segment, to: usize, kind: FrameKind, ring: usize) -> bool {
    inbox::try_send(segment, to, kind, Envelope { tag: ring as i32, ..Envelope::default() }, 0, |_| {})
}
