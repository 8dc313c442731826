//! A ring with one writer and one reader: 64-byte slots, and a byte ring for longer payloads.
//!
//! A slot's stamp shares its cache line with the envelope and a short payload, so a small message costs
//! one line transfer and no locked instruction. Long payloads never lie where a stamp could be looked for.

use std::cell::UnsafeCell;
use std::ptr::NonNull;
use std::sync::atomic::Ordering;

use hawser_data::{LINE, claim_line, fetch_line};
use hawser_proto::envelope::{Envelope, FrameKind};

// The test `ordering` supplies its own.
use super::{AtomicBool, AtomicU32, CachePadded, Presence, Segment};

pub const INLINE_BYTES: usize = 40;
const SLOTS: u32 = 256;
/// Slots are handed back in batches, which keeps the reader's line out of a busy writer's way.
const CREDIT_BATCH: u32 = 32;
/// The same for bytes. The smallest ring holds the longest payload twice beside this many.
const CREDIT_BYTES: u32 = 4096;
/// How many slots ahead a writer takes lines back from the reader, so that a burst does not wait for each.
const CLAIMED_SLOTS: u32 = 6;
/// After a payload up to this long, the writer takes as many lines for the next, while this one travels.
/// `memcpy` writes a longer one with a string instruction, which is slower to lines that have been claimed.
const CLAIMED_BYTES: usize = 2048;
/// After a payload up to this long, the reader watches as many lines for the next, which then come with their stamp.
const WATCHED_BYTES: usize = 512;
/// Within a stream that would only take the lines from the writer too soon.
const CHECKS_BEFORE_WATCHING: u32 = 5;

#[repr(C, align(64))]
struct Slot {
    /// The frame's number, from 1.
    stamp: AtomicU32,
    kind_and_len: UnsafeCell<u32>,
    envelope: UnsafeCell<Envelope>,
    inline: UnsafeCell<[u8; INLINE_BYTES]>,
}

#[repr(C)]
struct Credit {
    frames: AtomicU32,
    bytes: AtomicU32,
    /// The reader has gone, and the ring may get another.
    is_given_back: AtomicBool,
}

/// All zeroes at first. The byte ring follows it.
#[repr(C)]
pub(super) struct RingHead {
    credit: CachePadded<Credit>,
    slots: [Slot; SLOTS as usize],
}

pub struct Frame<'a> {
    /// A [`FrameKind`].
    pub kind: u8,
    pub envelope: Envelope,
    pub payload: &'a [u8],
}

/// What both ends know, each counting for itself. The counters wrap.
struct End {
    head: NonNull<RingHead>,
    other: NonNull<Presence>,
    frames: u32,
    bytes: u32,
    capacity: u32,
}

// SAFETY: the pointers lead into the shared segment, which belongs to no thread.
unsafe impl Send for End {}

impl End {
    fn new(segment: &Segment, owner: usize, ring: usize, other: usize) -> Self {
        let (head, capacity) = (segment.ring(owner, ring), segment.ring_bytes() as u32);
        Self { head, other: segment.presence(other).into(), frames: 0, bytes: 0, capacity }
    }

    #[inline(always)]
    fn head(&self) -> &RingHead {
        // SAFETY: mapped for as long as this end lives; all of it is atomics and cells.
        unsafe { self.head.as_ref() }
    }

    #[inline(always)]
    fn other(&self) -> &Presence {
        // SAFETY: as in `head`.
        unsafe { self.other.as_ref() }
    }

    #[inline(always)]
    fn slot(&self) -> &Slot {
        &self.head().slots[(self.frames % SLOTS) as usize]
    }

    /// Where the next long payload lies, and the byte counter after it. A payload never wraps around.
    #[inline(always)]
    fn place(&self, len: usize) -> (*mut u8, u32) {
        assert!(len <= self.capacity as usize / 4);
        let size = len.next_multiple_of(LINE) as u32;
        let at = self.bytes & (self.capacity - 1);
        let (at, skipped) = if at + size > self.capacity { (0, self.capacity - at) } else { (at, 0) };
        (
            self.head.as_ptr().wrapping_add(1).cast::<u8>().wrapping_add(at as usize),
            self.bytes.wrapping_add(skipped + size),
        )
    }
}

pub(super) struct Sender {
    end: End,
    /// The counters may reach these before the reader's credit has to be read again.
    frame_limit: u32,
    byte_limit: u32,
    bytes_sent: u64,
}

impl Sender {
    /// # Safety
    /// The segment outlives the result. This rank's ring of that number is new or reclaimed, and has no other sender.
    pub unsafe fn new(segment: &Segment, ring: usize, to: usize) -> Self {
        let end = End::new(segment, segment.me(), ring, to);
        Self { frame_limit: SLOTS, byte_limit: end.capacity, end, bytes_sent: 0 }
    }

    /// Makes one of this rank's rings as new, if its reader has given it back.
    pub fn reclaim(segment: &Segment, ring: usize) -> bool {
        // SAFETY: as in `End::head`.
        let RingHead { credit, slots } = unsafe { segment.ring(segment.me(), ring).as_ref() };
        // Acquire pairs with the release in `Receiver::give_back`.
        if !credit.is_given_back.load(Ordering::Acquire) {
            return false;
        }
        // The frame that opens the ring again publishes these.
        credit.is_given_back.store(false, Ordering::Relaxed);
        let counters = slots.iter().map(|slot| &slot.stamp).chain([&credit.frames, &credit.bytes]);
        counters.for_each(|counter| counter.store(0, Ordering::Relaxed));
        true
    }

    #[inline(always)]
    pub fn receiver(&self) -> &Presence {
        self.end.other()
    }

    pub fn bytes_sent(&self) -> u64 {
        self.bytes_sent
    }

    pub fn frames_sent(&self) -> u32 {
        self.end.frames
    }

    /// Where the next frame's payload would lie, and the byte counter after it. `None` if the ring is full.
    #[inline(always)]
    fn reserve(&mut self, len: usize) -> Option<(*mut u8, u32)> {
        // Both acquires pair with the releases in `Receiver::peek`.
        if self.end.frames == self.frame_limit {
            self.frame_limit = self.end.head().credit.frames.load(Ordering::Acquire).wrapping_add(SLOTS);
            if self.end.frames == self.frame_limit {
                return None;
            }
        }
        if len <= INLINE_BYTES {
            return Some((self.end.slot().inline.get().cast(), self.end.bytes));
        }
        let (at, after) = self.end.place(len);
        let fits = |limit: u32| limit.wrapping_sub(after) as i32 >= 0;
        if !fits(self.byte_limit) {
            self.byte_limit =
                self.end.head().credit.bytes.load(Ordering::Acquire).wrapping_add(self.end.capacity);
        }
        fits(self.byte_limit).then_some((at, after))
    }

    #[inline(always)]
    pub fn try_send(
        &mut self,
        kind: FrameKind,
        envelope: Envelope,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> bool {
        let Some((payload, after)) = self.reserve(len) else { return false };
        let (slot, number) = (self.end.slot(), self.end.frames.wrapping_add(1));
        // SAFETY: the credit shows that the reader is done with this slot and these bytes, and it
        // will not look at them again until the stamp changes.
        unsafe {
            fill(std::slice::from_raw_parts_mut(payload, len));
            slot.envelope.get().write(envelope);
            slot.kind_and_len.get().write((len as u32) << 8 | kind as u32);
        }
        // Release pairs with the acquire in `Receiver::has_frame`.
        slot.stamp.store(number, Ordering::Release);
        self.end.frames = number;
        self.bytes_sent += len as u64;
        claim_line(
            std::ptr::from_ref(&self.end.head().slots[(number.wrapping_add(CLAIMED_SLOTS) % SLOTS) as usize])
                .cast(),
        );
        if len > INLINE_BYTES {
            self.end.bytes = after;
            self.claim_next_payload(len);
        }
        self.end.other().wake();
        true
    }

    #[inline(never)]
    fn claim_next_payload(&self, len: usize) {
        let (at, after) = self.end.place(len);
        if len <= CLAIMED_BYTES && self.byte_limit.wrapping_sub(after) as i32 >= 0 {
            (0..len).step_by(LINE).for_each(|offset| claim_line(at.wrapping_add(offset)));
        }
    }
}

pub(super) struct Receiver {
    end: End,
    /// The length of the latest payload, if it was worth watching for, or else 0.
    watched: u32,
    checks_in_vain: u32,
}

impl Receiver {
    /// # Safety
    /// The segment outlives the result. The ring of that number, of rank `from`, is unread and has no other receiver.
    pub unsafe fn new(segment: &Segment, from: usize, ring: usize) -> Self {
        Self { end: End::new(segment, from, ring, from), watched: 0, checks_in_vain: 0 }
    }

    pub fn frames_taken(&self) -> u32 {
        self.end.frames
    }

    pub fn give_back(self) {
        self.end.head().credit.is_given_back.store(true, Ordering::Release);
    }

    #[inline(always)]
    pub fn has_frame(&self) -> bool {
        self.end.slot().stamp.load(Ordering::Acquire) == self.end.frames.wrapping_add(1)
    }

    #[inline(always)]
    pub fn await_frame(&mut self, checks: u32) {
        for _ in 1..checks {
            if self.watch() {
                break;
            }
            std::hint::spin_loop();
        }
    }

    /// [`Self::has_frame`], for a reader that waits.
    #[inline(always)]
    pub fn watch(&mut self) -> bool {
        if self.watched != 0 {
            self.watch_payload();
        }
        self.has_frame()
    }

    #[inline(never)]
    fn watch_payload(&mut self) {
        if self.checks_in_vain < CHECKS_BEFORE_WATCHING {
            return self.checks_in_vain += 1;
        }
        let (at, _) = self.end.place(self.watched as usize);
        (0..self.watched as usize).step_by(LINE).for_each(|offset| fetch_line(at.wrapping_add(offset)));
    }

    pub fn front(&self) -> Option<Frame<'_>> {
        self.next().map(|(frame, _)| frame)
    }

    /// The oldest frame, and the byte counter after it.
    #[inline(always)]
    fn next(&self) -> Option<(Frame<'_>, u32)> {
        if !self.has_frame() {
            return None;
        }
        let slot = self.end.slot();
        // SAFETY: the stamp shows that the writer is done with the slot until we return its credit.
        let (kind_and_len, envelope) =
            unsafe { (slot.kind_and_len.get().read(), slot.envelope.get().read()) };
        let len = (kind_and_len >> 8) as usize;
        let (at, after) =
            if len > INLINE_BYTES { self.end.place(len) } else { (slot.inline.get().cast(), self.end.bytes) };
        // SAFETY: the same holds for the payload, which `place` keeps inside the ring.
        let payload = unsafe { std::slice::from_raw_parts(at, len) };
        Some((Frame { kind: kind_and_len as u8, envelope, payload }, after))
    }

    /// `None` if there is no frame. Otherwise what `take` gave, which consumed the frame if that is `Some`.
    #[inline(always)]
    pub fn peek<R>(&mut self, take: impl FnOnce(Frame<'_>) -> Option<R>) -> Option<Option<R>> {
        let (frame, after) = self.next()?;
        let (len, taken) = (frame.payload.len(), take(frame));
        if taken.is_some() {
            (self.watched, self.checks_in_vain) =
                (if (INLINE_BYTES + 1..=WATCHED_BYTES).contains(&len) { len as u32 } else { 0 }, 0);
            let (number, before) = (self.end.frames.wrapping_add(1), self.end.bytes);
            (self.end.frames, self.end.bytes) = (number, after);
            if number.is_multiple_of(CREDIT_BATCH) || (before ^ after) >= CREDIT_BYTES {
                let credit = &self.end.head().credit;
                credit.frames.store(number, Ordering::Release);
                credit.bytes.store(after, Ordering::Release);
                self.end.other().wake();
            }
        }
        Some(taken)
    }
}
