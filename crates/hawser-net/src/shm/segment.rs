//! The node's segment: its layout, and making or joining it.
//!
//! Beyond the part that all ranks map, its file has an [`Arena`] for each, where the system allows.

use std::io;
use std::os::fd::OwnedFd;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use hawser_sys::hardware;
use hawser_sys::shared_heap::{ARENA_BYTES, Arena};
use hawser_sys::shared_memory::{self, Mapping};
use rustix::process::{Resource, getrlimit};

use super::doorbell::{Doorbell, NAME_BYTES};
use super::handout::{SegmentKey, SegmentServer};
use super::inbox;
use super::presence::Presence;
use super::ring::RingHead;
use super::slots::{SLOTS_PER_RANK, SharedSlot};
use crate::turnstile::Turnstile;

pub const MAX_LOCAL_RANKS: usize = 4096;
/// A host of up to this many ranks has a ring for each pair, and no inboxes.
const MAX_RINGS_PER_RANK: usize = 16;
/// This over the number of ranks is the size of a byte ring, within the bounds below.
const RING_SCALE_BYTES: usize = 4 << 20;
const MIN_RING_BYTES: usize = 4 * super::EAGER_BYTES;
const MAX_RING_BYTES: usize = 256 << 10;
const PAGE_BYTES: usize = 4096;
/// Adapters whose names hash alike share one.
const TURNSTILES: usize = 64;

pub struct Segment {
    mapping: Mapping,
    arena: Option<Arc<Arena>>,
    /// Each rank's, once it has been asked for.
    mapped_arenas: Box<[OnceLock<Option<Mapping>>]>,
    doorbell: Doorbell,
    me: usize,
    ranks: usize,
    layout: Layout,
    is_claimed: AtomicBool,
}

/// The presences come first, and then the shared slots, the inboxes' blocks and the rings. Each rank has a fixed number
/// of each. All ranks' blocks or rings of one number lie together, so that the few in use need few page tables.
struct Layout {
    ring_bytes: usize,
    block_bytes: usize,
    slots: usize,
    blocks: usize,
    rings: usize,
    /// These come last, and belong to the host.
    turnstiles: usize,
    end: usize,
}

impl Layout {
    fn of(ranks: usize) -> Self {
        let ring_bytes = 1 << (RING_SCALE_BYTES / ranks).clamp(MIN_RING_BYTES, MAX_RING_BYTES).ilog2();
        let block_bytes = if ranks > MAX_RINGS_PER_RANK { inbox::block_bytes(ring_bytes / 4) } else { 0 };
        let slots = ranks * size_of::<Presence>();
        let blocks = (slots + ranks * SLOTS_PER_RANK * size_of::<SharedSlot>()).next_multiple_of(PAGE_BYTES);
        let rings = blocks + ranks * inbox::BLOCKS * block_bytes;
        let turnstiles = rings + ranks * ranks.min(MAX_RINGS_PER_RANK) * (size_of::<RingHead>() + ring_bytes);
        let end = turnstiles + TURNSTILES * size_of::<Turnstile>();
        Self { ring_bytes, block_bytes, slots, blocks, rings, turnstiles, end }
    }
}

fn arena_start(rank: usize, ranks: usize) -> u64 {
    (Layout::of(ranks).end as u64).next_multiple_of(ARENA_BYTES) + rank as u64 * ARENA_BYTES
}

fn length_with_arenas(ranks: usize) -> u64 {
    // The layout's own length still tells another version's file from ours.
    arena_start(ranks, ranks) + Layout::of(ranks).end as u64
}

fn create_file(ranks: usize) -> io::Result<OwnedFd> {
    let with_arenas =
        (ranks > 1).then(|| shared_memory::create_like_private(length_with_arenas(ranks) as usize));
    with_arenas.flatten().map_or_else(|| shared_memory::create(Layout::of(ranks).end), Ok)
}

impl Segment {
    /// Makes the segment, and leaves it with `server` for the others.
    pub fn create(
        doorbell: Doorbell,
        me: usize,
        ranks: usize,
        server: Option<&mut SegmentServer>,
    ) -> io::Result<Self> {
        if ranks > MAX_LOCAL_RANKS {
            return Err(io::Error::other(format!(
                "{ranks} ranks on one host are more than the limit of {MAX_LOCAL_RANKS}"
            )));
        }
        let file = create_file(ranks)?;
        let segment = Self::map(&file, doorbell, me, ranks, hardware::domain())?;
        if let Some(server) = server.filter(|_| ranks > 1) {
            server.file = Some(file);
        }
        Ok(segment)
    }

    /// Gets the segment from the rank that serves it.
    pub fn join(doorbell: Doorbell, me: usize, ranks: usize, key: SegmentKey) -> io::Result<Self> {
        Self::map(&key.ask(&doorbell)?, doorbell, me, ranks, hardware::domain())
    }

    /// One for each rank of a simulated host, all in this process. [`Presence::set_domain`] says where each runs.
    #[cfg(feature = "sim")]
    pub fn simulated(ranks: usize) -> io::Result<Vec<Self>> {
        let file = create_file(ranks)?;
        (0..ranks).map(|me| Self::map(&file, Doorbell::open(fastrand::u64(..))?, me, ranks, [0; 2])).collect()
    }

    fn map(
        file: &OwnedFd,
        doorbell: Doorbell,
        me: usize,
        ranks: usize,
        domain: [u32; 2],
    ) -> io::Result<Self> {
        let layout = Layout::of(ranks);
        let (mapping, arena) = if shared_memory::length(file)? == length_with_arenas(ranks) {
            let arena = Arena { file: file.try_clone()?.into(), start: arena_start(me, ranks) };
            // Under `ulimit -v` the program may need the addresses.
            (
                Mapping::part(file, 0, layout.end)?,
                getrlimit(Resource::As).current.is_none().then(|| Arc::new(arena)),
            )
        } else {
            (Mapping::new(file, layout.end)?, None)
        };
        let mapped_arenas = (0..ranks).map(|_| OnceLock::new()).collect();
        let segment =
            Self { mapping, arena, mapped_arenas, doorbell, me, ranks, layout, is_claimed: false.into() };
        segment.own_presence().set_domain(domain);
        for (shown, byte) in segment.presence(me).doorbell.iter().zip(segment.doorbell.name()) {
            shown.store(*byte, Ordering::Relaxed);
        }
        Ok(segment)
    }

    #[inline]
    pub fn me(&self) -> usize {
        self.me
    }

    pub fn ranks(&self) -> usize {
        self.ranks
    }

    pub(crate) fn arena(&self) -> Option<&Arc<Arena>> {
        self.arena.as_ref()
    }

    /// Where part of a rank's arena lies in this process, for as long as the segment lives.
    pub(super) fn in_arena(&self, owner: usize, offset: u64, len: usize) -> Option<*mut u8> {
        assert!(offset + len as u64 <= ARENA_BYTES);
        let map =
            || Mapping::part(&self.arena()?.file, arena_start(owner, self.ranks), ARENA_BYTES as usize).ok();
        Some(
            self.mapped_arenas[owner]
                .get_or_init(map)
                .as_ref()?
                .base()
                .as_ptr()
                .wrapping_add(offset as usize),
        )
    }

    pub fn doorbell(&self) -> &Doorbell {
        &self.doorbell
    }

    #[inline]
    pub fn presence(&self, rank: usize) -> &Presence {
        assert!(rank < self.ranks);
        // SAFETY: the mapping starts with `ranks` presences, which are all atomics and valid as zeroes.
        unsafe { self.mapping.base().cast::<Presence>().add(rank).as_ref() }
    }

    #[inline]
    pub fn own_presence(&self) -> &Presence {
        self.presence(self.me)
    }

    /// Wakes a rank's progress thread. A rank that has not joined yet has none, and is passed over.
    pub fn ring_doorbell(&self, rank: usize) {
        let name: [u8; NAME_BYTES] =
            std::array::from_fn(|i| self.presence(rank).doorbell[i].load(Ordering::Relaxed));
        if !name.contains(&0) {
            self.doorbell.ring(&name);
        }
    }

    #[inline]
    pub(super) fn ring_bytes(&self) -> usize {
        self.layout.ring_bytes
    }

    /// Of one frame, in a ring or an inbox.
    #[inline]
    pub(super) fn max_payload(&self) -> usize {
        self.ring_bytes() / 4
    }

    pub(super) fn rings_per_rank(&self) -> usize {
        self.ranks.min(MAX_RINGS_PER_RANK)
    }

    /// If so, a ring's number is the rank that it leads to.
    pub(super) fn has_ring_for_each_pair(&self) -> bool {
        self.ranks <= MAX_RINGS_PER_RANK
    }

    pub(super) fn ring(&self, owner: usize, ring: usize) -> NonNull<RingHead> {
        assert!(owner < self.ranks && ring < self.rings_per_rank());
        let offset = (ring * self.ranks + owner) * (size_of::<RingHead>() + self.ring_bytes());
        // SAFETY: the layout has room for that many rings.
        unsafe { self.mapping.base().add(self.layout.rings + offset).cast() }
    }

    #[inline]
    pub(super) fn inbox_block(&self, owner: usize, block: usize) -> NonNull<u8> {
        assert!(owner < self.ranks && block < inbox::BLOCKS && !self.has_ring_for_each_pair());
        let offset = (block * self.ranks + owner) * self.layout.block_bytes;
        // SAFETY: the layout has room for that many blocks.
        unsafe { self.mapping.base().add(self.layout.blocks + offset) }
    }

    pub(super) fn shared_slot(&self, owner: usize, slot: usize) -> &SharedSlot {
        assert!(owner < self.ranks && slot < SLOTS_PER_RANK);
        let index = owner * SLOTS_PER_RANK + slot;
        // SAFETY: the layout has room for that many slots, which are an atomic and a cell, and valid as zeroes.
        unsafe { self.mapping.base().add(self.layout.slots).cast::<SharedSlot>().add(index).as_ref() }
    }

    pub(crate) fn turnstile(&self, adapter: &str) -> &Turnstile {
        let hash = adapter.bytes().fold(0, |hash, byte| (31 * hash + usize::from(byte)) % TURNSTILES);
        // SAFETY: the layout has room for that many, which are atomics, and valid as zeroes.
        unsafe { self.mapping.base().add(self.layout.turnstiles).cast::<Turnstile>().add(hash).as_ref() }
    }

    pub(super) fn claim(&self) {
        assert!(!self.is_claimed.swap(true, Ordering::Relaxed), "a rank has one end of each queue");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rank_of_a_large_host_adds_under_2_mib_to_the_segment() {
        for ranks in [33, 56, 128, 256, 512, MAX_LOCAL_RANKS] {
            assert!(Layout::of(ranks).end < ranks * (2 << 20), "{ranks} ranks");
        }
    }
}
