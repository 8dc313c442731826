//! The segment of a large host, of which only three ranks and one ring each exist. No rank ever sleeps.

use std::alloc::{Layout, alloc_zeroed};
use std::cell::RefCell;
use std::collections::HashMap;
use std::ptr::NonNull;
use std::rc::Rc;

use loom::cell::UnsafeCell;

use crate::AtomicU32;
use crate::inbox::{self, InboxHead};
use crate::ring::RingHead;
use crate::slots::{SLOTS_PER_RANK, SharedSlot};

pub const MAX_LOCAL_RANKS: usize = 64;
pub const RING_BYTES: usize = 16384;
pub const EAGER_BYTES: usize = RING_BYTES / 4;
const RANKS: usize = 3;

pub type CachePadded<T> = T;

pub struct Presence {
    pub inbox: InboxHead,
    pub polled_rings: AtomicU32,
}

impl Presence {
    pub fn wake(&self) {}
}

#[repr(C)]
struct Rank {
    ring: RingHead,
    ring_bytes: [u8; RING_BYTES],
    blocks: [[u8; inbox::block_bytes(EAGER_BYTES)]; inbox::BLOCKS],
    presence: Presence,
    slots: [SharedSlot; SLOTS_PER_RANK],
}

pub struct Segment {
    ranks: NonNull<Rank>,
    me: usize,
}

impl Segment {
    /// Each rank's view of one that is never freed.
    pub fn leak() -> [Self; RANKS] {
        // SAFETY: the size is not zero.
        let ranks = NonNull::new(unsafe { alloc_zeroed(Layout::new::<[Rank; RANKS]>()) }).unwrap().cast();
        std::array::from_fn(|me| Self { ranks, me })
    }

    fn rank(&self, rank: usize) -> *mut Rank {
        assert!(rank < RANKS);
        self.ranks.as_ptr().wrapping_add(rank)
    }

    pub fn ring(&self, owner: usize, _: usize) -> NonNull<RingHead> {
        NonNull::new(self.rank(owner)).unwrap().cast()
    }

    pub fn inbox_block(&self, owner: usize, block: usize) -> NonNull<u8> {
        // SAFETY: it lies within the allocation.
        NonNull::new(unsafe { &raw mut (*self.rank(owner)).blocks[block] }).unwrap().cast()
    }

    pub fn shared_slot(&self, owner: usize, slot: usize) -> &SharedSlot {
        // SAFETY: it lies within the allocation, and is valid as zeroes.
        unsafe { &(*self.rank(owner)).slots[slot] }
    }

    pub fn presence(&self, rank: usize) -> &Presence {
        // SAFETY: as for a slot.
        unsafe { &(*self.rank(rank)).presence }
    }

    pub fn own_presence(&self) -> &Presence {
        self.presence(self.me)
    }

    pub fn ring_bytes(&self) -> usize {
        RING_BYTES
    }

    pub fn max_payload(&self) -> usize {
        EAGER_BYTES
    }

    pub fn rings_per_rank(&self) -> usize {
        1
    }

    pub fn has_ring_for_each_pair(&self) -> bool {
        false
    }

    pub fn ranks(&self) -> usize {
        RANKS
    }

    pub fn me(&self) -> usize {
        self.me
    }
}

/// Loom cannot see plain memory, so each place of a payload has a cell that is touched along with it.
#[derive(Clone, Default)]
pub struct Shadows(Rc<RefCell<HashMap<usize, Rc<UnsafeCell<()>>>>>);

impl Shadows {
    fn cell(&self, payload: &[u8]) -> Rc<UnsafeCell<()>> {
        self.0.borrow_mut().entry(payload.as_ptr().addr()).or_default().clone()
    }

    pub fn write(&self, payload: &mut [u8], number: i32) {
        self.cell(payload).with_mut(|_| payload.fill(number as u8));
    }

    pub fn check(&self, payload: &[u8], number: i32, len: usize) {
        self.cell(payload).with(|_| assert_eq!(payload, vec![number as u8; len]));
    }
}
