//! A set of a host's ranks, in shared memory. It is only ever a hint, so nothing is ordered by it.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::MAX_LOCAL_RANKS;

/// Empty as zeroes.
#[repr(C)]
pub(super) struct RankSet([AtomicU64; MAX_LOCAL_RANKS / 64]);

impl RankSet {
    pub fn contains(&self, rank: usize) -> bool {
        self.0[rank / 64].load(Relaxed) >> (rank % 64) & 1 == 1
    }

    pub fn set(&self, rank: usize, is_member: bool) {
        // A load leaves the line shared.
        match (self.contains(rank), is_member) {
            (false, true) => _ = self.0[rank / 64].fetch_or(1 << (rank % 64), Relaxed),
            (true, false) => _ = self.0[rank / 64].fetch_and(!(1 << (rank % 64)), Relaxed),
            _ => {}
        }
    }

    /// The members in ascending order, on a host of so many `ranks`.
    pub fn iter(&self, ranks: usize) -> impl Iterator<Item = usize> {
        self.0[..ranks.div_ceil(64)].iter().enumerate().flat_map(|(index, word)| {
            let mut bits = word.load(Relaxed);
            std::iter::from_fn(move || {
                let bit = (bits != 0).then(|| bits.trailing_zeros())?;
                bits &= bits - 1;
                Some(index * 64 + bit as usize)
            })
        })
    }
}
