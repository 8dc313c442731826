//! The rank and size of each communicator, where any thread can read them without the engine's lock.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::objects::CommId;

/// Block `n` has `2^n` entries, and never moves. An entry is a size above a rank, or zero.
///
/// Relaxed ordering is enough: whatever gave a thread the communicator's id orders its entry too.
pub struct RankDirectory([OnceLock<Box<[AtomicU64]>>; 32]);

impl Default for RankDirectory {
    fn default() -> Self {
        Self::new()
    }
}

impl RankDirectory {
    pub const fn new() -> Self {
        Self([const { OnceLock::new() }; 32])
    }

    #[inline(always)]
    fn locate(id: CommId) -> (usize, usize) {
        let block = (id.0 as usize + 1).ilog2() as usize;
        (block, id.0 as usize + 1 - (1 << block))
    }

    /// This process's rank, and the size of its group. A signal handler may ask.
    #[inline(always)]
    pub fn get(&self, id: CommId) -> Option<(usize, usize)> {
        let (block, index) = Self::locate(id);
        let entry = self.0.get(block)?.get()?[index].load(Ordering::Relaxed);
        (entry != 0).then_some((entry as u32 as usize, (entry >> 32) as usize))
    }

    pub(super) fn set(&self, id: CommId, entry: Option<(usize, usize)>) {
        let (block, index) = Self::locate(id);
        let entries = self.0[block].get_or_init(|| (0..1usize << block).map(|_| AtomicU64::new(0)).collect());
        entries[index]
            .store(entry.map_or(0, |(rank, size)| (size as u64) << 32 | rank as u64), Ordering::Relaxed);
    }
}
