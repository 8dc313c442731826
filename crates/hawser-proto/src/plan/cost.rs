//! The cost model. Each choice takes the candidate with the least modelled time, so where a choice changes the two
//! times are equal, and there is no cliff.
//!
//! Times are whole picoseconds, since ranks may differ in their floating-point modes. The constants are fixed, and not
//! measured, since the algorithm decides a sum's rounding.

use super::fan::{FAN_OUT, height};
use super::log;

pub(super) type Time = usize;

pub(super) struct Link {
    /// Of a round.
    latency: Time,
    /// Of each further message in a round.
    overhead: Time,
    per_byte: Time,
}

pub(super) const HOST: Link = Link { latency: 400_000, overhead: 60_000, per_byte: 125 };
/// A host's link, which all its ranks share, when the whole fabric is busy.
pub(super) const NETWORK: Link = Link { latency: 1_500_000, overhead: 200_000, per_byte: 250 };
/// For a reduction that is a pass of its own.
const REDUCING_PER_BYTE: Time = 25;

/// A pipeline's segment is this long for each round between hosts, which makes its latency negligible.
const SEGMENT_BYTES_PER_ROUND: usize = 512 << 10;

/// How many segments `len` bytes are pipelined in.
pub(super) fn segments(hosts: usize, len: usize) -> usize {
    if hosts == 1 { 1 } else { (len / (SEGMENT_BYTES_PER_ROUND * log(hosts))).max(1) }
}

/// The first of those with the least time.
pub(super) fn cheapest<T, const N: usize>(candidates: [(T, Option<Time>); N]) -> T {
    let possible = candidates.into_iter().filter_map(|(candidate, time)| Some((candidate, time?)));
    possible.min_by_key(|&(_, time)| time).expect("one candidate is always possible").0
}

impl Link {
    /// `rounds` in which a rank has `messages` more than one each, and `bytes` in all.
    pub fn time(&self, rounds: usize, messages: usize, bytes: usize) -> Time {
        (rounds * self.latency + messages * self.overhead).saturating_add(bytes.saturating_mul(self.per_byte))
    }

    /// A binary tree. A parent's sends overlap, so only full levels add latency.
    pub fn tree(&self, ranks: usize, len: usize) -> Time {
        self.time(ranks.ilog2() as usize, 0, log(ranks) * len)
    }

    /// Recursive halving into `blocks`, or its reverse.
    pub fn halving(&self, ranks: usize, blocks: usize, len: usize) -> Time {
        self.time(log(ranks), 0, len - len / blocks + (log(ranks) - log(blocks)) * (len / blocks))
    }

    /// An allreduce that swaps whole vectors. Unless the ranks are a power of two, some send twice in a round.
    pub fn doubling(&self, ranks: usize, len: usize) -> Time {
        let sends = log(ranks) + usize::from(!ranks.is_power_of_two());
        self.time(log(ranks), 0, sends * len) + log(ranks) * len * REDUCING_PER_BYTE
    }

    /// Each rank sends `len` to each other, and reduces all.
    pub fn direct_allreduce(&self, ranks: usize, len: usize) -> Time {
        self.time(1, ranks - 1, (ranks - 1) * len) + (ranks - 1) * len * REDUCING_PER_BYTE
    }

    /// A scatter or gather of `len` bytes in all.
    pub fn fan(&self, ranks: usize, len: usize) -> Time {
        self.time(height(ranks), height(ranks) * FAN_OUT.min(ranks - 1), len)
    }

    /// Each round moves nearly all of a rank's `len` bytes, and packs and unpacks them.
    pub fn bruck_alltoall(&self, ranks: usize, radix: usize, len: usize) -> Time {
        let (rounds, moved) = ((ranks - 1).ilog(radix) as usize + 1, len - len / radix);
        rounds * (self.time(1, radix - 1, moved) + HOST.time(0, 0, 2 * moved))
    }

    /// How many segments make a chain of `ranks` quickest.
    pub fn chain_segments(&self, ranks: usize, len: usize) -> usize {
        (ranks.saturating_sub(2) * (len * self.per_byte / self.latency)).isqrt().max(1)
    }
}
