//! Shared memory between the ranks of one node.
//!
//! The node has one sparse segment, with a [`Presence`] per rank and a ring per ordered pair of ranks.
//! Rings shrink as the node fills, so a rank that talks to everyone touches about 4 MiB. A rank polls only
//! its busiest senders; the others mark a bit in its presence after each frame.

mod desk;
mod doorbell;
mod exchange;
mod filler;
mod presence;
mod ring;
mod segment;
mod single_copy;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::time::Instant;

use hawser_data::UserBuf;
use hawser_proto::envelope::{Envelope, FrameKind};

pub use desk::{Desk, Venue};
pub use doorbell::Doorbell;
use exchange::Exchange;
use filler::Filler;
use presence::Apart;
pub use presence::Presence;
pub use ring::{Frame, INLINE_BYTES};
use ring::{Receiver, Sender};
pub use segment::{MAX_LOCAL_RANKS, Segment};
use single_copy::Reader;

/// Senders that a rank polls directly. Each costs a load in every poll.
const MAX_POLLED: usize = 32;
/// Frames after which a sender counts as busy.
const BUSY_AFTER: u32 = 64;
/// Frames taken from one ring in one poll, so that a fast sender cannot hold the receiver.
const BURST: u32 = 64;
const BEAT_LOOKS: u32 = 128;

/// One rank's ends of its rings. Ranks are numbered within the node.
pub struct Rings {
    senders: Box<[Sender]>,
    receivers: Box<[Receiver]>,
    fillers: Box<[Filler]>,
    /// The rank that got the latest long payload, whose filler knows what a copy costs just now.
    last_filled: usize,
    exchanges: Box<[Exchange]>,
    reader: Option<Reader>,
    read_from_here: u64,
    polled: Vec<u32>,
    /// Words of the presence's bitmap that unpolled senders use.
    marked_words: usize,
    segment: Arc<Segment>,
}

impl Rings {
    /// Panics if called twice for one segment: a ring has one reader and one writer.
    pub fn new(segment: Arc<Segment>, single_copy: bool) -> Self {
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
            fillers: (0..ranks).map(|_| Filler::default()).collect(),
            last_filled: 0,
            exchanges: (0..ranks).map(|_| Exchange::default()).collect(),
            reader: single_copy.then(|| Reader::new(&segment)),
            read_from_here: 0,
            polled: (0..ranks).filter(|&other| poll_all && other != me).map(|other| other as u32).collect(),
            marked_words: if poll_all { 0 } else { ranks.div_ceil(64) },
            segment,
        }
    }

    pub fn segment(&self) -> &Segment {
        &self.segment
    }

    /// The longest payload of a frame.
    #[inline]
    pub fn max_payload(&self) -> usize {
        self.segment.ring_bytes() / 4
    }

    /// Whether rank `to` wants no more messages that it has not asked for.
    #[inline]
    pub fn is_congested(&self, to: usize) -> bool {
        self.senders[to].receiver().is_congested()
    }

    /// Whether the next frame for rank `to` will fit.
    #[inline(always)]
    pub fn has_room(&mut self, to: usize, len: usize) -> bool {
        self.senders[to].reserve(len).is_some()
    }

    /// Sends a frame with a range of `data` as its payload, or returns false if the ring is full.
    #[inline(always)]
    pub fn try_send(
        &mut self,
        to: usize,
        kind: FrameKind,
        envelope: Envelope,
        data: &UserBuf,
        range: Range<usize>,
    ) -> bool {
        self.senders[to].try_send(
            kind,
            envelope,
            range.len(),
            #[inline(always)]
            |into| {
                if into.len() < filler::MIN_BYTES {
                    data.read_at(range.start, into)
                } else {
                    self.last_filled = to;
                    self.fillers[to].fill(data.clone(), range.start, into)
                }
            },
        )
    }

    /// Says whether frames for rank `to` are waiting for room, so that it can wake us if we stay away.
    pub fn set_backlogged(&mut self, to: usize, backlogged: bool) {
        self.senders[to].set_backlogged(backlogged);
    }

    /// The ranks that have frames for us waiting for room.
    pub fn backlogged_senders(&self) -> impl Iterator<Item = usize> {
        (0..self.receivers.len()).filter(|&from| self.receivers[from].sender_is_backlogged())
    }

    /// Shows `take` the next frame from one rank, if it comes within `looks`. It is consumed if `take` gives `Some`.
    #[inline(always)]
    pub fn peek<R>(
        &mut self,
        from: usize,
        looks: u32,
        take: impl FnOnce(Frame<'_>) -> Option<R>,
    ) -> Option<R> {
        let receiver = &mut self.receivers[from];
        receiver.await_frame(looks);
        receiver.peek(take).flatten()
    }

    /// The same, but the frame stays in the ring.
    #[inline(always)]
    pub fn await_frame(&self, from: usize, looks: u32) -> Option<Frame<'_>> {
        let receiver = &self.receivers[from];
        receiver.await_frame(looks);
        Some(receiver.next()?.0)
    }

    /// Shows that this rank is there to copy what it has announced.
    #[inline]
    pub fn beat(&self) {
        let beats = &self.segment.presence(self.segment.me()).beats;
        beats.store(beats.load(Ordering::Relaxed).wrapping_add(1), Ordering::Relaxed);
    }

    /// Whether a rank beats within a few microseconds.
    pub fn is_beating(&self, rank: usize) -> bool {
        let beats = &self.segment.presence(rank).beats;
        let before = beats.load(Ordering::Relaxed);
        (0..BEAT_LOOKS).any(|_| {
            std::hint::spin_loop();
            beats.load(Ordering::Relaxed) != before
        })
    }

    /// Whether to read the next long message of rank `from`, when this rank has one to send too.
    pub fn prefers_single_copy(&mut self, from: usize) -> bool {
        self.exchanges[from].prefers_single_copy(&mut self.fillers[self.last_filled])
    }

    /// Fills `into` from `address` in a rank's own memory. False if that cannot be done.
    pub fn read_from(&mut self, from: usize, address: u64, into: &UserBuf) -> bool {
        let (Some(reader), Some(start)) = (&mut self.reader, into.contiguous()) else { return false };
        let began = Instant::now();
        // SAFETY: the buffer was vouched for.
        let is_read = unsafe { reader.read(&self.segment, from, address, start, into.len()) };
        self.exchanges[from].read_cost.learn(began.elapsed().as_nanos() as f32 / into.len() as f32);
        is_read
    }

    /// Counts bytes that a rank has read from this one as sent.
    pub fn note_read(&mut self, bytes: u64) {
        self.read_from_here += bytes;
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
            let marks = &self.segment.presence(self.segment.me()).marks[word];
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

    /// How many have come from each rank. The counts wrap.
    pub fn frames_taken(&self) -> impl Iterator<Item = u32> {
        self.receivers.iter().map(Receiver::frames_taken)
    }

    /// Payload bytes sent so far.
    pub fn bytes_sent(&self) -> u64 {
        self.read_from_here + self.senders.iter().map(Sender::bytes_sent).sum::<u64>()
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
