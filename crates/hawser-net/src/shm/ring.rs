//! A ring with one writer and one reader: 64-byte slots, and a byte ring for longer payloads.
//!
//! A slot's stamp shares its cache line with the envelope and a short payload, so a small message costs
//! one line transfer and no locked instruction. Long payloads never lie where a stamp could be looked for.

use std::cell::UnsafeCell;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use hawser_proto::envelope::{Envelope, FrameKind};

use super::presence::{Apart, Presence};
use super::segment::Segment;

pub const INLINE_BYTES: usize = 40;
const SLOTS: u32 = 256;
/// Slots are handed back in batches, which keeps the reader's line out of a busy writer's way.
const CREDIT_BATCH: u32 = 32;
const LINE: usize = 64;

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
    polled: AtomicBool,
}

/// All zeroes at first. The byte ring follows it.
#[repr(C)]
pub(super) struct RingHead {
    credit: Apart<Credit>,
    backlogged: Apart<AtomicBool>,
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
    fn new(segment: &Segment, from: usize, to: usize, other: usize) -> Self {
        let (head, capacity) = (segment.ring(from, to), segment.ring_bytes() as u32);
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
    polled: bool,
    me: u32,
    bytes_sent: u64,
}

impl Sender {
    /// # Safety
    /// The segment outlives the result, which is the only sender to `to` that this rank makes.
    pub unsafe fn new(segment: &Segment, to: usize, polled: bool) -> Self {
        let end = End::new(segment, segment.me(), to, to);
        Self {
            frame_limit: SLOTS,
            byte_limit: end.capacity,
            end,
            polled,
            me: segment.me() as u32,
            bytes_sent: 0,
        }
    }

    #[inline(always)]
    pub fn receiver(&self) -> &Presence {
        self.end.other()
    }

    pub fn bytes_sent(&self) -> u64 {
        self.bytes_sent
    }

    pub fn set_backlogged(&self, backlogged: bool) {
        self.end.head().backlogged.store(backlogged, Ordering::Relaxed);
    }

    #[inline(always)]
    pub fn try_send(
        &mut self,
        kind: FrameKind,
        envelope: Envelope,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> bool {
        // Both acquires pair with the releases in `Receiver::peek`.
        if self.end.frames == self.frame_limit {
            self.frame_limit = self.end.head().credit.frames.load(Ordering::Acquire).wrapping_add(SLOTS);
            if self.end.frames == self.frame_limit {
                return false;
            }
        }
        let payload = if len <= INLINE_BYTES {
            self.end.slot().inline.get().cast()
        } else {
            let (at, after) = self.end.place(len);
            let fits = |limit: u32| limit.wrapping_sub(after) as i32 >= 0;
            if !fits(self.byte_limit) {
                self.byte_limit =
                    self.end.head().credit.bytes.load(Ordering::Acquire).wrapping_add(self.end.capacity);
                if !fits(self.byte_limit) {
                    return false;
                }
            }
            self.end.bytes = after;
            at
        };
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
        if !self.polled {
            self.mark();
        }
        self.end.other().wake();
        true
    }

    #[cold]
    fn mark(&mut self) {
        self.end.other().mark(self.me as usize);
        self.polled = self.end.head().credit.polled.load(Ordering::Relaxed);
    }
}

pub(super) struct Receiver {
    end: End,
}

impl Receiver {
    /// # Safety
    /// The segment outlives the result, which is the only receiver from `from` that this rank makes.
    pub unsafe fn new(segment: &Segment, from: usize) -> Self {
        Self { end: End::new(segment, from, segment.me(), from) }
    }

    pub fn frames_taken(&self) -> u32 {
        self.end.frames
    }

    /// Tells the sender to stop marking. False if it had been told.
    pub fn start_polling(&self) -> bool {
        !self.end.head().credit.polled.swap(true, Ordering::Relaxed)
    }

    pub fn sender_is_backlogged(&self) -> bool {
        // A ring that never carried a frame is not full, and its pages stay untouched.
        self.end.frames != 0 && self.end.head().backlogged.load(Ordering::Relaxed)
    }

    #[inline(always)]
    pub fn has_frame(&self) -> bool {
        self.end.slot().stamp.load(Ordering::Acquire) == self.end.frames.wrapping_add(1)
    }

    /// `None` if there is no frame. Otherwise what `take` gave, which consumed the frame if that is `Some`.
    #[inline(always)]
    pub fn peek<R>(&mut self, take: impl FnOnce(Frame<'_>) -> Option<R>) -> Option<Option<R>> {
        if !self.has_frame() {
            return None;
        }
        let (slot, number) = (self.end.slot(), self.end.frames.wrapping_add(1));
        // SAFETY: the stamp shows that the writer is done with the slot until we return its credit.
        let (kind_and_len, envelope) =
            unsafe { (slot.kind_and_len.get().read(), slot.envelope.get().read()) };
        let len = (kind_and_len >> 8) as usize;
        let long = len > INLINE_BYTES;
        let (at, after) = if long { self.end.place(len) } else { (slot.inline.get().cast(), self.end.bytes) };
        // SAFETY: the same holds for the payload, which `place` keeps inside the ring.
        let payload = unsafe { std::slice::from_raw_parts(at, len) };
        let taken = take(Frame { kind: kind_and_len as u8, envelope, payload });
        if taken.is_some() {
            (self.end.frames, self.end.bytes) = (number, after);
            if long || number.is_multiple_of(CREDIT_BATCH) {
                let credit = &self.end.head().credit;
                credit.frames.store(number, Ordering::Release);
                credit.bytes.store(after, Ordering::Release);
                self.end.other().wake();
            }
        }
        Some(taken)
    }
}
