//! The node's segment: its layout, and making or joining it.

use std::io;
use std::os::fd::OwnedFd;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering};

use hawser_sys::hardware;
use hawser_sys::shared_memory::{self, Mapping};

use super::doorbell::{Doorbell, NAME_BYTES};
use super::handout::{SegmentKey, SegmentServer};
use super::presence::Presence;
use super::ring::RingHead;

pub const MAX_LOCAL_RANKS: usize = 4096;
/// The byte rings that lead to one rank add up to about this.
const BYTES_PER_RANK: usize = 4 << 20;
const MIN_RING_BYTES: usize = 32 << 10;
const MAX_RING_BYTES: usize = 256 << 10;

pub struct Segment {
    mapping: Mapping,
    doorbell: Doorbell,
    me: usize,
    ranks: usize,
    ring_bytes: usize,
    rings_claimed: AtomicBool,
}

fn ring_bytes(ranks: usize) -> usize {
    1 << (BYTES_PER_RANK / ranks).clamp(MIN_RING_BYTES, MAX_RING_BYTES).ilog2()
}

/// The presences come first, then the rings.
fn ring_offset(ranks: usize, index: usize) -> usize {
    ranks * size_of::<Presence>() + index * (size_of::<RingHead>() + ring_bytes(ranks))
}

fn total_bytes(ranks: usize) -> usize {
    ring_offset(ranks, ranks * ranks)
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
        let file = shared_memory::create(total_bytes(ranks))?;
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
        let file = shared_memory::create(total_bytes(ranks))?;
        (0..ranks).map(|me| Self::map(&file, Doorbell::open(fastrand::u64(..))?, me, ranks, [0; 2])).collect()
    }

    fn map(
        file: &OwnedFd,
        doorbell: Doorbell,
        me: usize,
        ranks: usize,
        domain: [u32; 2],
    ) -> io::Result<Self> {
        let mapping = Mapping::new(file, total_bytes(ranks))?;
        let segment =
            Self { mapping, doorbell, me, ranks, ring_bytes: ring_bytes(ranks), rings_claimed: false.into() };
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
        self.ring_bytes
    }

    pub(super) fn ring(&self, from: usize, to: usize) -> NonNull<RingHead> {
        assert!(from < self.ranks && to < self.ranks);
        // SAFETY: the index is below `ranks * ranks`, so the offset lies within the mapping.
        unsafe { self.mapping.base().add(ring_offset(self.ranks, to * self.ranks + from)).cast() }
    }

    pub(super) fn claim_rings(&self) {
        assert!(!self.rings_claimed.swap(true, Ordering::Relaxed), "a rank has one end of each ring");
    }
}
