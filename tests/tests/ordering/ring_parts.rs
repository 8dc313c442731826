//! A segment of one ring, whose reader never sleeps.

use std::alloc::{Layout, alloc_zeroed};
use std::ptr::NonNull;

use crate::ring::RingHead;

pub const RING_BYTES: usize = 16384;

pub type CachePadded<T> = T;

pub struct Presence;

impl Presence {
    pub fn wake(&self) {}

    pub fn mark(&self, _: usize) {}
}

pub struct Segment(NonNull<RingHead>);

impl Segment {
    pub fn leak() -> Self {
        let (layout, _) = Layout::new::<RingHead>().extend(Layout::new::<[u8; RING_BYTES]>()).unwrap();
        // SAFETY: the size is not zero.
        Self(NonNull::new(unsafe { alloc_zeroed(layout) }).unwrap().cast())
    }

    pub fn ring(&self, _: usize, _: usize) -> NonNull<RingHead> {
        self.0
    }

    pub fn ring_bytes(&self) -> usize {
        RING_BYTES
    }

    pub fn presence(&self, _: usize) -> &Presence {
        &Presence
    }

    pub fn me(&self) -> usize {
        0
    }
}
