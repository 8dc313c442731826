//! Buffers for unacknowledged frames, in a few sizes, reused so that sending allocates nothing.
//!
//! The first of each size lie in one *arena*, which an RDMA rail registers. So the copy that is kept for a replay is
//! also the one that the adapter sends. Beyond those, buffers come from the heap.

use std::mem::MaybeUninit;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use hawser_data::UserBuf;
use hawser_proto::channel::Storage;
use hawser_proto::frame::{HEADER_BYTES, MAX_HEAD, MAX_INLINE};

use crate::pages::Pages;

/// Each size, and how many of it the arena has.
const CLASSES: [(usize, usize); 6] = [
    (128, 512),
    (512, 128),
    (2048, 128),
    ((4 << 10) + 128, 128),
    ((16 << 10) + 128, 64),
    ((HEADER_BYTES + MAX_INLINE).next_multiple_of(64), 8),
];
const _: () = assert!(HEADER_BYTES + MAX_HEAD <= CLASSES[0].0, "`admits` always takes a bare head");
/// What all peers' unacknowledged messages may hold together.
const LENT_BYTES: usize = 4 << 20;
/// What is kept of each size for reuse, from the heap.
const SPARE_BYTES: usize = 512 << 10;

/// It must not be used once its pool is gone.
pub(super) struct FrameBuf {
    start: *mut u8,
    length: u32,
    class: u8,
    is_in_arena: bool,
}

// SAFETY: its bytes belong to it alone.
unsafe impl Send for FrameBuf {}

impl Deref for FrameBuf {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: `take` has set that many bytes.
        unsafe { std::slice::from_raw_parts(self.start, self.length as usize) }
    }
}

impl DerefMut for FrameBuf {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.length as usize) }
    }
}

impl Storage for FrameBuf {
    #[inline]
    fn capacity(&self) -> usize {
        CLASSES[usize::from(self.class)].0
    }
}

impl Drop for FrameBuf {
    fn drop(&mut self) {
        if !self.is_in_arena {
            let room =
                std::ptr::slice_from_raw_parts_mut(self.start.cast::<MaybeUninit<u8>>(), self.capacity());
            // SAFETY: it was made from such a box.
            drop(unsafe { Box::from_raw(room) });
        }
    }
}

pub(super) struct FramePool {
    pub arena: Arc<Pages>,
    free_in_arena: [Vec<FrameBuf>; CLASSES.len()],
    free_on_heap: [Vec<FrameBuf>; CLASSES.len()],
    lent_bytes: usize,
    /// Taken since acknowledgements were last requested from all peers.
    unasked_bytes: usize,
}

impl FramePool {
    pub fn new() -> Self {
        let arena = Pages::new(CLASSES.iter().map(|(size, count)| size * count).sum());
        let arena = Arc::new(arena.expect("a few MiB can be mapped"));
        let mut end = arena.start.wrapping_add(arena.length);
        let free_in_arena = std::array::from_fn(|class| {
            let carve = |_| {
                end = end.wrapping_sub(CLASSES[class].0);
                FrameBuf { start: end, length: 0, class: class as u8, is_in_arena: true }
            };
            (0..CLASSES[class].1).map(carve).collect()
        });
        Self { arena, free_in_arena, free_on_heap: Default::default(), lent_bytes: 0, unasked_bytes: 0 }
    }

    /// A buffer with room for a header, then `head`, then `body`.
    #[inline]
    pub fn take(&mut self, head: &[u8], body: Option<&UserBuf>) -> FrameBuf {
        let length = HEADER_BYTES + head.len() + body.map_or(0, UserBuf::len);
        let class = class_of(length);
        let spare = self.free_in_arena[class].pop().or_else(|| self.free_on_heap[class].pop());
        let mut buffer = spare.unwrap_or_else(|| {
            let start = Box::into_raw(Box::<[u8]>::new_uninit_slice(CLASSES[class].0)).cast();
            FrameBuf { start, length: 0, class: class as u8, is_in_arena: false }
        });
        self.lent_bytes += buffer.capacity();
        self.unasked_bytes += buffer.capacity();
        // SAFETY: the class has room for the three parts, which these copies set.
        unsafe {
            buffer.start.write_bytes(0, HEADER_BYTES);
            buffer.start.add(HEADER_BYTES).copy_from_nonoverlapping(head.as_ptr(), head.len());
            if let Some(body) = body {
                body.read_raw(0, buffer.start.add(HEADER_BYTES + head.len()), body.len());
            }
        }
        buffer.length = length as u32;
        buffer
    }

    #[inline]
    pub fn give_back(&mut self, buffer: FrameBuf) {
        let class = usize::from(buffer.class);
        self.lent_bytes -= buffer.capacity();
        if buffer.is_in_arena {
            self.free_in_arena[class].push(buffer);
        } else if self.free_on_heap[class].len() * buffer.capacity() < SPARE_BYTES {
            self.free_on_heap[class].push(buffer);
        }
    }

    /// Whether there is memory for another message. A peer with nothing unacknowledged may go over the limit by a
    /// quarter, and always for a short message, so that stopped peers which fill the pool cannot starve it.
    pub fn admits(&self, length: usize, is_drained: bool) -> bool {
        self.lent_bytes < LENT_BYTES
            || is_drained && (self.lent_bytes < LENT_BYTES / 4 * 5 || class_of(HEADER_BYTES + length) == 0)
    }

    /// Whether enough has been taken since this last returned true to ask every peer for an acknowledgement.
    pub fn should_request_acks(&mut self) -> bool {
        let worth = self.unasked_bytes >= LENT_BYTES / 4;
        if worth {
            self.unasked_bytes = 0;
        }
        worth
    }
}

fn class_of(length: usize) -> usize {
    CLASSES.iter().filter(|&&(size, _)| size < length).count()
}
