//! The tag of a collective's messages: its turn on the communicator, whether it blocks, and which call it is.

use hawser_proto::envelope::Envelope;
use zerocopy::TryFromBytes;

use crate::comm::Communicator;
use crate::p2p::MAX_TAG;

/// It is in the tag so that different calls never take each other's messages, and can be named.
#[derive(Clone, Copy, Debug, PartialEq, TryFromBytes)]
#[repr(u8)]
#[allow(non_camel_case_types, reason = "these are the standard's names")]
pub(super) enum Kind {
    Barrier,
    Finalize,
    Bcast,
    Gather,
    Gatherv,
    Scatter,
    Scatterv,
    Allgather,
    Allgatherv,
    Alltoall,
    Alltoallv,
    Reduce,
    Allreduce,
    Reduce_scatter,
    Scan,
    Exscan,
    Neighbor_alltoall,
    Comm_dup,
}

const KIND_BITS: u32 = 5;
/// Turns wrap at this.
const TURNS: i32 = 1 << (30 - KIND_BITS);

/// Takes the next turn on `comm`. `MPI_Finalize` takes none, so that it matches whatever went before.
#[inline(always)]
pub(super) fn next_envelope(comm: &Communicator, blocks: bool, kind: Kind) -> Envelope {
    let turns = &comm.collectives[usize::from(blocks)];
    turns.update(|turns| turns.wrapping_add(1));
    let turn = if kind == Kind::Finalize { 0 } else { turns.get() << 1 | i32::from(blocks) };
    let tag = (turn << KIND_BITS | kind as i32) & MAX_TAG;
    Envelope { context: comm.context.get().collective(), source: comm.rank_in_union() as i32, tag }
}

/// How many turns `other` comes after `own`, if both are the tags of blocking collectives.
pub(super) fn turns_ahead(own: i32, other: i32) -> Option<i32> {
    let turn = |tag: i32| (tag >> KIND_BITS & 1 == 1).then_some(tag >> (KIND_BITS + 1));
    Some((turn(other)? - turn(own)? + TURNS / 2).rem_euclid(TURNS) - TURNS / 2)
}

/// A collective's turn on its communicator, and the call that it is or is made like.
pub(crate) fn name_of_tag(tag: i32) -> Option<(i32, String)> {
    let kind = Kind::try_read_from_bytes(&[(tag % (1 << KIND_BITS)) as u8]).ok()?;
    Some((tag >> KIND_BITS, format!("MPI_{kind:?}")))
}
