//! What a collective call is given.

use hawser_data::UserBuf;

use super::tag::Kind;
use crate::objects::{OpId, TypeId};

/// As a root on an intercommunicator, `MPI_ROOT`.
pub const ROOT_HERE: i32 = i32::MIN;
/// The same for `MPI_PROC_NULL`: the root is another member of this group.
pub const ROOT_ELSEWHERE: i32 = i32::MIN + 1;

/// `None` for a buffer is `MPI_IN_PLACE`. A buffer that counts only at the root is empty elsewhere.
/// A buffer with a block per rank covers them all; the `v` forms list the blocks instead.
pub enum Collective {
    Barrier,
    /// `MPI_Finalize`'s barrier, which takes no turn among the others.
    Finalize,
    Broadcast {
        data: UserBuf,
        root: i32,
    },
    Gather {
        send: Option<UserBuf>,
        receive: UserBuf,
        root: i32,
    },
    Gatherv {
        send: Option<UserBuf>,
        receive: Vec<UserBuf>,
        root: i32,
    },
    Scatter {
        send: UserBuf,
        receive: Option<UserBuf>,
        root: i32,
    },
    Scatterv {
        send: Vec<UserBuf>,
        receive: Option<UserBuf>,
        root: i32,
    },
    Allgather {
        send: Option<UserBuf>,
        receive: UserBuf,
    },
    Allgatherv {
        send: Option<UserBuf>,
        receive: Vec<UserBuf>,
    },
    Alltoall {
        send: Option<UserBuf>,
        receive: UserBuf,
    },
    /// Also `MPI_Alltoallw`.
    Alltoallv {
        send: Option<Vec<UserBuf>>,
        receive: Vec<UserBuf>,
    },
    Reduce {
        reduction: Reduction,
        root: i32,
    },
    Allreduce(Reduction),
    /// `counts` has the items that each rank gets. In place, `receive` covers the whole input.
    ReduceScatter {
        reduction: Reduction,
        counts: Vec<usize>,
    },
    Scan(Reduction),
    Exscan(Reduction),
    /// Blocks to and from a topology's neighbours. Those between two ranks match in order.
    Neighbours {
        send: Vec<(usize, UserBuf)>,
        receive: Vec<(usize, UserBuf)>,
    },
}

pub struct Reduction {
    pub send: Option<UserBuf>,
    pub receive: UserBuf,
    pub datatype: TypeId,
    pub op: OpId,
}

impl Collective {
    #[inline(always)]
    pub(super) fn kind(&self) -> Kind {
        match self {
            Self::Barrier => Kind::Barrier,
            Self::Finalize => Kind::Finalize,
            Self::Broadcast { .. } => Kind::Bcast,
            Self::Gather { .. } => Kind::Gather,
            Self::Gatherv { .. } => Kind::Gatherv,
            Self::Scatter { .. } => Kind::Scatter,
            Self::Scatterv { .. } => Kind::Scatterv,
            Self::Allgather { .. } => Kind::Allgather,
            Self::Allgatherv { .. } => Kind::Allgatherv,
            Self::Alltoall { .. } => Kind::Alltoall,
            Self::Alltoallv { .. } => Kind::Alltoallv,
            Self::Reduce { .. } => Kind::Reduce,
            Self::Allreduce(_) => Kind::Allreduce,
            Self::ReduceScatter { .. } => Kind::Reduce_scatter,
            Self::Scan(_) => Kind::Scan,
            Self::Exscan(_) => Kind::Exscan,
            Self::Neighbours { .. } => Kind::Neighbor_alltoall,
        }
    }
}
