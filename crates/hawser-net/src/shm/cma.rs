//! Cross-memory attach: reading straight out of the memory of another rank on this host.
//!
//! A process number means something only within one PID namespace, and the kernel may refuse. So each rank
//! shows where it keeps a random word, and a neighbour is read only after that word has been found there.

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use hawser_data::UserBuf;
use hawser_sys::cross_memory;

use super::Segment;

/// Written before the rank sends its first frame, which publishes it.
#[repr(C)]
pub(super) struct Proof {
    pid: AtomicU32,
    address: AtomicU64,
    word: AtomicU64,
}

pub(super) struct Reader {
    /// By rank: unknown, or the process if it can be read.
    processes: Box<[Option<Option<u32>>]>,
    _word: Box<u64>,
}

impl Reader {
    pub fn new(segment: &Segment) -> Self {
        cross_memory::admit_siblings();
        let (word, proof) = (Box::new(RandomState::new().hash_one(0)), &segment.presence(segment.me()).proof);
        proof.pid.store(std::process::id(), Relaxed);
        proof.address.store(std::ptr::from_ref(&*word).expose_provenance() as u64, Relaxed);
        proof.word.store(*word, Relaxed);
        Self { processes: vec![None; segment.ranks()].into(), _word: word }
    }

    /// Fills `into` from `address` in a rank's memory. False if that cannot be done, now or ever.
    pub fn read(&mut self, segment: &Segment, from: usize, address: u64, into: &UserBuf) -> bool {
        let (Some(start), len) = (into.contiguous(), into.len()) else { return false };
        let process = self.processes[from].get_or_insert_with(|| {
            let (Proof { pid, address, word }, mut found) = (&segment.presence(from).proof, [0; 8]);
            let pid = pid.load(Relaxed);
            // SAFETY: `found` is that long.
            unsafe { cross_memory::read(pid, address.load(Relaxed), found.as_mut_ptr(), found.len()) }
                .ok()?;
            (u64::from_ne_bytes(found) == word.load(Relaxed)).then_some(pid)
        });
        // SAFETY: the buffer was vouched for.
        *process = process.filter(|&pid| unsafe { cross_memory::read(pid, address, start, len) }.is_ok());
        process.is_some()
    }
}
