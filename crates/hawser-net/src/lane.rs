//! Lanes: further links to one rank, which carry nothing but their share of large transfers.
//!
//! To rails, dials and recovery a lane is simply another peer, with its own channel and path, so it fails
//! over like any link. Its name is the rank's with the lane's number in the top bits. Lane 0 is the rank.

use hawser_proto::Peer;

/// One for each rail of a host with eight GPUs, so that no lane has to move when another GPU needs its own.
pub(crate) const LANES: usize = 8;
const RANK_BITS: u32 = u32::BITS - LANES.ilog2();

pub(crate) trait Lane: Copy {
    fn lane(self) -> usize;

    /// The same rank's other lane.
    fn on_lane(self, lane: usize) -> Self;

    fn rank(self) -> Self {
        self.on_lane(0)
    }
}

impl Lane for Peer {
    #[inline]
    fn lane(self) -> usize {
        (self.0 >> RANK_BITS) as usize
    }

    #[inline]
    fn on_lane(self, lane: usize) -> Self {
        Self(self.0 & ((1 << RANK_BITS) - 1) | (lane as u32) << RANK_BITS)
    }
}
