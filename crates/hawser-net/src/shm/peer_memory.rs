//! Reaching into the memory of another rank on this host: by mapping its arena, or else through the kernel.
//!
//! A process number means something only within one PID namespace, and the kernel may refuse. So each rank
//! shows where it keeps a random word, and the kernel is asked for a neighbour's memory only after that word has been
//! found there.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use hawser_data::UserBuf;
use hawser_sys::cross_memory;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::Segment;

/// Written before the rank sends its first frame, which publishes it.
#[repr(C)]
pub(super) struct Proof {
    pid: AtomicU32,
    address: AtomicU64,
    word: AtomicU64,
}

/// Where a buffer lies, as another rank names it: at an address, at an offset in its owner's arena, or out of reach.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(transparent)]
pub struct Whereabouts(u64);

impl Whereabouts {
    pub const HIDDEN: Self = Self(0);
    /// No address of a program has this bit, but for tagged ones, which the kernel is given without their tags.
    const IN_ARENA: u64 = 1 << 63;
    const ADDRESS_BITS: u64 = (1 << 56) - 1;

    pub fn arena_offset(self) -> Option<u64> {
        self.0.checked_sub(Self::IN_ARENA)
    }

    pub fn plus(self, bytes: usize) -> Self {
        Self(self.0 + bytes as u64)
    }
}

pub(super) struct PeerMemory {
    /// By rank: unknown, or the process if the kernel lets us in.
    processes: Box<[Option<Option<u32>>]>,
    segment: Arc<Segment>,
    _word: Box<u64>,
}

impl PeerMemory {
    pub fn new(segment: Arc<Segment>) -> Self {
        cross_memory::admit_siblings();
        let (word, proof) = (Box::new(RandomState::new().hash_one(0)), &segment.presence(segment.me()).proof);
        proof.pid.store(std::process::id(), Relaxed);
        proof.address.store(std::ptr::from_ref(&*word).expose_provenance() as u64, Relaxed);
        proof.word.store(*word, Relaxed);
        Self { processes: vec![None; segment.ranks()].into(), segment, _word: word }
    }

    /// For a buffer of this rank's.
    pub fn whereabouts(&self, buffer: &UserBuf) -> Whereabouts {
        let Some(start) = buffer.contiguous() else { return Whereabouts::HIDDEN };
        Whereabouts(match self.segment.arena().and_then(|arena| arena.offset_of(start, buffer.len())) {
            Some(offset) => Whereabouts::IN_ARENA | offset,
            None => start.expose_provenance() as u64 & Whereabouts::ADDRESS_BITS,
        })
    }

    /// A neighbour's buffer as memory of this process, if it lies in an arena. It is mapped for as long as `self` lives.
    pub fn mapped(&self, owner: usize, place: Whereabouts, len: usize) -> Option<*mut u8> {
        self.segment.in_arena(owner, place.arena_offset()?, len)
    }

    /// `None` if the kernel refuses, now or ever.
    fn process(&mut self, rank: usize) -> Option<u32> {
        *self.processes[rank].get_or_insert_with(|| {
            let (Proof { pid, address, word }, mut found) = (&self.segment.presence(rank).proof, [0; 8]);
            let pid = pid.load(Relaxed);
            // SAFETY: `found` is that long.
            unsafe { cross_memory::read(pid, address.load(Relaxed), found.as_mut_ptr(), found.len()) }
                .ok()?;
            (u64::from_ne_bytes(found) == word.load(Relaxed)).then_some(pid)
        })
    }

    /// Fills `into` through the kernel. After `None` it may have any part of the data.
    pub fn read(&mut self, from: usize, place: Whereabouts, into: &UserBuf) -> Option<()> {
        let (start, pid) =
            (into.contiguous().filter(|_| place.arena_offset().is_none())?, self.process(from)?);
        // SAFETY: the buffer was vouched for.
        unsafe { cross_memory::read(pid, place.0, start, into.len()) }.ok()
    }

    /// After `None` any part of the data may have been written.
    ///
    /// # Safety
    /// Rank `to` has asked for that many bytes there, and waits for them.
    pub unsafe fn write(&mut self, to: usize, place: Whereabouts, data: &UserBuf) -> Option<()> {
        if place.arena_offset().is_none() {
            // SAFETY: the caller's promise.
            return unsafe {
                cross_memory::write(self.process(to)?, place.0, data.contiguous()?, data.len())
            }
            .ok();
        }
        // SAFETY: as above. Another process's buffer is no part of `data`.
        self.mapped(to, place, data.len()).map(|start| unsafe { data.read_raw(0, start, data.len()) })
    }
}
