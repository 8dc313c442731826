//! One rank's ends of all its rings, and which of them it polls.
//!
//! A rank polls up to 32 senders: all on a small host, or else the first to become busy. Any other marks a bit in the
//! rank's presence after each frame.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use hawser_proto::envelope::{Envelope, FrameKind};

use super::Segment;
use super::ring::{Frame, Receiver, Sender};

/// Senders that a rank polls directly. Each costs a load in every poll.
const MAX_POLLED: usize = 32;
/// Frames after which a sender counts as busy.
const BUSY_AFTER: u32 = 64;
/// Frames taken from one ring in one poll, so that a fast sender cannot hold the receiver.
const BURST: u32 = 64;
/// A few microseconds' worth.
const HEARTBEAT_CHECKS: u32 = 128;

pub(super) struct Rings {
    senders: Box<[Sender]>,
    receivers: Box<[Receiver]>,
    polled: Vec<u32>,
    /// Words of the presence's bitmap that unpolled senders use.
    marked_words: usize,
    segment: Arc<Segment>,
}

impl Rings {
    pub fn new(segment: Arc<Segment>) -> Self {
        segment.claim_rings();
        let (me, ranks) = (segment.me(), segment.ranks());
        let poll_all = ranks <= MAX_POLLED / 2;
        // SAFETY: `self.segment` keeps the memory mapped, and the claim makes these our only ends.
        let (senders, receivers) = (0..ranks)
            .map(|other| unsafe { (Sender::new(&segment, other, poll_all), Receiver::new(&segment, other)) })
            .unzip::<_, _, Vec<_>, Vec<_>>();
        Self {
            senders: senders.into(),
            receivers: receivers.into(),
            polled: (0..ranks).filter(|&other| poll_all && other != me).map(|other| other as u32).collect(),
            marked_words: if poll_all { 0 } else { ranks.div_ceil(64) },
            segment,
        }
    }

    pub fn segment(&self) -> &Segment {
        &self.segment
    }

    #[inline]
    pub fn max_payload(&self) -> usize {
        self.segment.ring_bytes() / 4
    }

    #[inline]
    pub fn is_congested(&self, to: usize) -> bool {
        self.senders[to].receiver().is_congested()
    }

    /// Sends a frame whose `len` bytes `fill` writes, or returns false if the ring is full.
    #[inline(always)]
    pub fn try_send(
        &mut self,
        to: usize,
        kind: FrameKind,
        envelope: Envelope,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> bool {
        self.senders[to].try_send(kind, envelope, len, fill)
    }

    /// Says whether frames for rank `to` are waiting for room, so that it can wake us if we stay away.
    pub fn set_backlogged(&mut self, to: usize, backlogged: bool) {
        self.senders[to].set_backlogged(backlogged);
    }

    pub fn is_sender_backlogged(&self, from: usize) -> bool {
        self.receivers[from].sender_is_backlogged()
    }

    /// `None` if no frame comes within `checks`. Otherwise what `take` gave, which consumed the frame if that is `Some`.
    #[inline(always)]
    pub fn take_next<R>(
        &mut self,
        from: usize,
        checks: u32,
        take: impl FnOnce(Frame<'_>) -> Option<R>,
    ) -> Option<Option<R>> {
        let receiver = &mut self.receivers[from];
        receiver.await_frame(checks);
        receiver.peek(take)
    }

    /// Shows that this rank is polling, and so is there to copy what it has offered.
    #[inline]
    pub fn beat(&self) {
        let beats = &self.segment.own_presence().beats;
        beats.store(beats.load(Ordering::Relaxed).wrapping_add(1), Ordering::Relaxed);
    }

    pub fn is_beating(&self, rank: usize) -> bool {
        let beats = &self.segment.presence(rank).beats;
        let before = beats.load(Ordering::Relaxed);
        (0..HEARTBEAT_CHECKS).any(|_| {
            std::hint::spin_loop();
            beats.load(Ordering::Relaxed) != before
        })
    }

    /// Delivers frames that have arrived, and says whether there were any. A ring is left for the next
    /// poll once `deliver` returns false.
    #[inline(always)]
    pub fn poll(&mut self, mut deliver: impl FnMut(usize, Frame<'_>) -> bool) -> bool {
        let mut any = false;
        for &from in &self.polled {
            any |= drain(
                &mut self.receivers[from as usize],
                #[inline(always)]
                |frame| deliver(from as usize, frame),
            )
            .is_some();
        }
        any | (self.marked_words > 0 && self.poll_marked(&mut deliver))
    }

    #[inline(never)]
    fn poll_marked(&mut self, deliver: &mut impl FnMut(usize, Frame<'_>) -> bool) -> bool {
        let mut any = false;
        for word in 0..self.marked_words {
            let marks = &self.segment.own_presence().marks[word];
            if marks.load(Ordering::Relaxed) == 0 {
                continue;
            }
            // Acquire pairs with the release in `Presence::mark`.
            let mut bits = marks.swap(0, Ordering::Acquire);
            while bits != 0 {
                let bit = bits.trailing_zeros();
                bits &= bits - 1;
                let from = word * 64 + bit as usize;
                let receiver = &mut self.receivers[from];
                let drained = drain(receiver, |frame| deliver(from, frame));
                any |= drained.is_some();
                if drained == Some(Drained::Partly) {
                    marks.fetch_or(1 << bit, Ordering::Relaxed);
                }
                if self.polled.len() < MAX_POLLED
                    && receiver.frames_taken() >= BUSY_AFTER
                    && receiver.start_polling()
                {
                    self.polled.push(from as u32);
                }
            }
        }
        any
    }

    /// The count wraps.
    pub fn frames_received(&self, from: usize) -> u32 {
        self.receivers[from].frames_taken()
    }

    /// Those in both directions.
    pub fn frames_exchanged(&self, rank: usize) -> u32 {
        self.frames_received(rank).wrapping_add(self.senders[rank].frames_sent())
    }

    /// Payload bytes sent so far.
    pub fn bytes_sent(&self) -> u64 {
        self.senders.iter().map(Sender::bytes_sent).sum()
    }
}

#[derive(PartialEq)]
enum Drained {
    Wholly,
    Partly,
}

/// `None` if the ring was empty.
#[inline(always)]
fn drain(receiver: &mut Receiver, mut deliver: impl FnMut(Frame<'_>) -> bool) -> Option<Drained> {
    for taken in 0..BURST {
        match receiver.peek(
            #[inline(always)]
            |frame| Some(deliver(frame)),
        ) {
            None => return (taken > 0).then_some(Drained::Wholly),
            Some(Some(true)) => {}
            Some(_) => break,
        }
    }
    Some(Drained::Partly)
}
