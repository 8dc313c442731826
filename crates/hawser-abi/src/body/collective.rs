//! Collectives. Each body describes its buffers to the engine, and serves every [`Manner`] of calling it.
//!
//! An argument that the standard calls insignificant at this rank is never looked at.

use std::ffi::c_int;
use std::marker::PhantomData;

use hawser_core::runtime::{Mpi, lock};
use hawser_core::{
    Collective, CommId, Engine, OpId, ROOT_ELSEWHERE, ROOT_HERE, Reduction, RequestId, TypeId,
};
use hawser_data::UserBuf;
use hawser_proto::{Result, error};

use crate::arg::{Array, Buffer, Lazy};

pub trait Manner {
    type Output;

    fn run(mpi: &mut Mpi, comm: CommId, call: Collective) -> Result<Self::Output>;
}

pub struct Called<M> {
    pub manner: PhantomData<M>,
    /// See [`super::strict`].
    pub is_strict: bool,
}

pub struct Blocking;
pub struct Nonblocking;
pub struct Persistent;

impl Manner for Blocking {
    type Output = ();

    #[inline(always)]
    fn run(mpi: &mut Mpi, comm: CommId, call: Collective) -> Result<()> {
        mpi.collective(comm, call)
    }
}

impl Manner for Nonblocking {
    type Output = RequestId;

    #[inline(always)]
    fn run(mpi: &mut Mpi, comm: CommId, call: Collective) -> Result<RequestId> {
        mpi.start_collective(comm, call)
    }
}

impl Manner for Persistent {
    type Output = RequestId;

    fn run(mpi: &mut Mpi, comm: CommId, call: Collective) -> Result<RequestId> {
        mpi.coll().init(comm, call)
    }
}

/// A call being described, under the engine's lock.
#[derive(Clone, Copy)]
pub struct Call<'a> {
    engine: &'a Engine,
    rank: usize,
    local_size: usize,
    /// How many blocks a buffer has: on an intercommunicator, one for each rank of the other group.
    size: usize,
    is_between: bool,
}

#[inline(always)]
pub fn run<M: Manner>(
    comm: CommId,
    Called { is_strict, .. }: Called<M>,
    describe: impl FnOnce(Call) -> Result<Collective>,
) -> Result<M::Output> {
    let mut mpi = lock()?;
    let (rank, local_size) = (mpi.comms.rank(comm)?, mpi.comms.size(comm)?);
    let remote_size = mpi.comms.remote_group(comm)?.map(|remote| remote.size());
    let (size, is_between) = (remote_size.unwrap_or(local_size), remote_size.is_some());
    let call = describe(Call { engine: &mpi, rank, local_size, size, is_between })?;
    if is_strict && !is_between {
        super::strict::check(&call, rank, size)?;
    }
    M::run(&mut mpi, comm, call)
}

#[inline(always)]
fn unless_in_place<T>(buffer: Buffer, describe: impl FnOnce() -> Result<T>) -> Result<Option<T>> {
    if buffer.is_in_place() { Ok(None) } else { describe().map(Some) }
}

fn total(mut counts: impl Iterator<Item = usize>) -> Result<usize> {
    counts
        .try_fold(0, usize::checked_add)
        .ok_or_else(|| error!(Count, "the counts add up to more than 64 bits"))
}

impl Call<'_> {
    #[inline(always)]
    fn is(&self, root: c_int) -> bool {
        if self.is_between { root == ROOT_HERE } else { self.rank == root as usize }
    }

    /// False in the root's group of an intercommunicator, whose ranks have no block of their own.
    #[inline(always)]
    fn takes_part(&self, root: c_int) -> bool {
        !self.is_between || root >= 0
    }

    pub fn among(self, size: usize) -> Self {
        Self { size, ..self }
    }

    /// The same block for each rank.
    pub fn copies(&self, buffer: Buffer, count: usize, datatype: TypeId) -> Result<Vec<UserBuf>> {
        (0..self.size).map(|_| self.data(buffer, count, datatype)).collect()
    }

    /// Like [`Self::all`], but each block apart.
    pub fn even_blocks(&self, buffer: Buffer, count: usize, datatype: TypeId) -> Result<Vec<UserBuf>> {
        let all = self.all(buffer, count, datatype)?;
        Ok((0..self.size)
            .map(|rank| all.part(rank * (all.len() / self.size), all.len() / self.size))
            .collect())
    }

    /// This rank's own block in a collective that has a root.
    #[inline(always)]
    fn share(
        &self,
        root: c_int,
        buffer: Buffer,
        count: Lazy<usize>,
        datatype: Lazy<TypeId>,
    ) -> Result<Option<UserBuf>> {
        if self.takes_part(root) { self.own(buffer, count, datatype) } else { Ok(Some(UserBuf::EMPTY)) }
    }

    #[inline(always)]
    fn data(&self, buffer: Buffer, count: usize, datatype: TypeId) -> Result<UserBuf> {
        buffer.data(count, self.engine.types.committed(datatype)?)
    }

    /// This rank's own block.
    #[inline(always)]
    fn own(&self, buffer: Buffer, count: Lazy<usize>, datatype: Lazy<TypeId>) -> Result<Option<UserBuf>> {
        unless_in_place(
            buffer,
            #[inline(always)]
            || self.data(buffer, count()?, datatype()?),
        )
    }

    /// An equal block for each rank. A count that overflows is still too large when it is capped.
    #[inline(always)]
    fn all(&self, buffer: Buffer, count: usize, datatype: TypeId) -> Result<UserBuf> {
        self.data(buffer, count.saturating_mul(self.size), datatype)
    }

    /// A block for each rank, placed in extents of `datatype`.
    #[inline(always)]
    pub fn blocks(
        &self,
        buffer: Buffer,
        counts: &Array<usize>,
        places: &Array<isize>,
        datatype: TypeId,
    ) -> Result<Vec<UserBuf>> {
        let datatype = self.engine.types.committed(datatype)?;
        let (mut blocks, dense) = (Vec::with_capacity(self.size), buffer.dense_data_at(datatype));
        for rank in 0..self.size {
            let (count, offset) = (counts.get(rank)?, places.get(rank)?.wrapping_mul(datatype.extent()));
            match dense.as_ref().and_then(|dense| dense(offset, count)) {
                Some(block) => blocks.push(block),
                None => blocks.push(buffer.data_at(offset, count, datatype)?),
            }
        }
        Ok(blocks)
    }

    /// A block for each rank, of its own type and placed in bytes. An empty block need not have a type.
    pub fn typed_blocks(
        &self,
        buffer: Buffer,
        counts: &Array<usize>,
        places: &Array<isize>,
        types: &Array<TypeId>,
    ) -> Result<Vec<UserBuf>> {
        let block = |(rank, (count, place))| match count {
            0 => Ok(UserBuf::EMPTY),
            _ => buffer.data_at(place, count, self.engine.types.committed(types.get(rank)?)?),
        };
        counts.read(self.size)?.into_iter().zip(places.read(self.size)?).enumerate().map(block).collect()
    }

    /// In place, the receive buffer holds the whole input.
    #[inline(always)]
    fn reduction(
        &self,
        send: Buffer,
        inputs: usize,
        receive: Buffer,
        outputs: usize,
        datatype: TypeId,
        op: OpId,
    ) -> Result<Reduction> {
        let layout = self.engine.types.committed(datatype)?;
        let send = unless_in_place(send, || send.data(inputs, layout))?;
        let receive = receive.data(if send.is_some() { outputs } else { inputs }, layout)?;
        Ok(Reduction { send, receive, datatype, op })
    }

    fn reduce_scatter(
        &self,
        send: Buffer,
        receive: Buffer,
        counts: Vec<usize>,
        datatype: TypeId,
        op: OpId,
    ) -> Result<Collective> {
        let reduction =
            self.reduction(send, total(counts.iter().copied())?, receive, counts[self.rank], datatype, op)?;
        Ok(Collective::ReduceScatter { reduction, counts })
    }
}

#[inline(always)]
pub fn barrier<M: Manner>(comm: CommId, manner: Called<M>) -> Result<M::Output> {
    run(comm, manner, |_| Ok(Collective::Barrier))
}

#[inline(always)]
pub fn bcast<M: Manner>(
    buffer: Buffer,
    count: usize,
    datatype: TypeId,
    root: c_int,
    comm: CommId,
    manner: Called<M>,
) -> Result<M::Output> {
    run(comm, manner, |call| {
        let count = if root == ROOT_ELSEWHERE { 0 } else { count };
        Ok(Collective::Broadcast { data: call.data(buffer, count, datatype)?, root })
    })
}

#[inline(always)]
pub fn gather<M: Manner>(
    send: Buffer,
    send_count: Lazy<usize>,
    send_type: Lazy<TypeId>,
    receive: Buffer,
    count: Lazy<usize>,
    datatype: Lazy<TypeId>,
    root: c_int,
    comm: CommId,
    manner: Called<M>,
) -> Result<M::Output> {
    run(
        comm,
        manner,
        #[inline(always)]
        |call| {
            let receive =
                if call.is(root) { call.all(receive, count()?, datatype()?)? } else { UserBuf::EMPTY };
            Ok(Collective::Gather { send: call.share(root, send, send_count, send_type)?, receive, root })
        },
    )
}

#[inline(always)]
pub fn gatherv<M: Manner>(
    send: Buffer,
    send_count: Lazy<usize>,
    send_type: Lazy<TypeId>,
    receive: Buffer,
    counts: Array<usize>,
    places: Array<isize>,
    datatype: Lazy<TypeId>,
    root: c_int,
    comm: CommId,
    manner: Called<M>,
) -> Result<M::Output> {
    run(
        comm,
        manner,
        #[inline(always)]
        |call| {
            let receive =
                if call.is(root) { call.blocks(receive, &counts, &places, datatype()?)? } else { Vec::new() };
            Ok(Collective::Gatherv { send: call.share(root, send, send_count, send_type)?, receive, root })
        },
    )
}

#[inline(always)]
pub fn scatter<M: Manner>(
    send: Buffer,
    count: Lazy<usize>,
    datatype: Lazy<TypeId>,
    receive: Buffer,
    receive_count: Lazy<usize>,
    receive_type: Lazy<TypeId>,
    root: c_int,
    comm: CommId,
    manner: Called<M>,
) -> Result<M::Output> {
    run(
        comm,
        manner,
        #[inline(always)]
        |call| {
            let send = if call.is(root) { call.all(send, count()?, datatype()?)? } else { UserBuf::EMPTY };
            Ok(Collective::Scatter {
                send,
                receive: call.share(root, receive, receive_count, receive_type)?,
                root,
            })
        },
    )
}

#[inline(always)]
pub fn scatterv<M: Manner>(
    send: Buffer,
    counts: Array<usize>,
    places: Array<isize>,
    datatype: Lazy<TypeId>,
    receive: Buffer,
    receive_count: Lazy<usize>,
    receive_type: Lazy<TypeId>,
    root: c_int,
    comm: CommId,
    manner: Called<M>,
) -> Result<M::Output> {
    run(
        comm,
        manner,
        #[inline(always)]
        |call| {
            let send =
                if call.is(root) { call.blocks(send, &counts, &places, datatype()?)? } else { Vec::new() };
            Ok(Collective::Scatterv {
                send,
                receive: call.share(root, receive, receive_count, receive_type)?,
                root,
            })
        },
    )
}

#[inline(always)]
pub fn allgather<M: Manner>(
    send: Buffer,
    send_count: Lazy<usize>,
    send_type: Lazy<TypeId>,
    receive: Buffer,
    count: usize,
    datatype: TypeId,
    comm: CommId,
    manner: Called<M>,
) -> Result<M::Output> {
    run(
        comm,
        manner,
        #[inline(always)]
        |call| {
            Ok(Collective::Allgather {
                send: call.own(send, send_count, send_type)?,
                receive: call.all(receive, count, datatype)?,
            })
        },
    )
}

#[inline(always)]
pub fn allgatherv<M: Manner>(
    send: Buffer,
    send_count: Lazy<usize>,
    send_type: Lazy<TypeId>,
    receive: Buffer,
    counts: Array<usize>,
    places: Array<isize>,
    datatype: TypeId,
    comm: CommId,
    manner: Called<M>,
) -> Result<M::Output> {
    run(
        comm,
        manner,
        #[inline(always)]
        |call| {
            let receive = call.blocks(receive, &counts, &places, datatype)?;
            Ok(Collective::Allgatherv { send: call.own(send, send_count, send_type)?, receive })
        },
    )
}

#[inline(always)]
pub fn alltoall<M: Manner>(
    send: Buffer,
    send_count: Lazy<usize>,
    send_type: Lazy<TypeId>,
    receive: Buffer,
    count: usize,
    datatype: TypeId,
    comm: CommId,
    manner: Called<M>,
) -> Result<M::Output> {
    run(
        comm,
        manner,
        #[inline(always)]
        |call| {
            let send = unless_in_place(send, || call.all(send, send_count()?, send_type()?))?;
            Ok(Collective::Alltoall { send, receive: call.all(receive, count, datatype)? })
        },
    )
}

#[inline(always)]
pub fn alltoallv<M: Manner>(
    send: Buffer,
    send_counts: Array<usize>,
    send_places: Array<isize>,
    send_type: Lazy<TypeId>,
    receive: Buffer,
    counts: Array<usize>,
    places: Array<isize>,
    datatype: TypeId,
    comm: CommId,
    manner: Called<M>,
) -> Result<M::Output> {
    run(
        comm,
        manner,
        #[inline(always)]
        |call| {
            let send = unless_in_place(send, || call.blocks(send, &send_counts, &send_places, send_type()?))?;
            Ok(Collective::Alltoallv { send, receive: call.blocks(receive, &counts, &places, datatype)? })
        },
    )
}

pub fn alltoallw<M: Manner>(
    send: Buffer,
    send_counts: Array<usize>,
    send_places: Array<isize>,
    send_types: Array<TypeId>,
    receive: Buffer,
    counts: Array<usize>,
    places: Array<isize>,
    types: Array<TypeId>,
    comm: CommId,
    manner: Called<M>,
) -> Result<M::Output> {
    run(comm, manner, |call| {
        let send =
            unless_in_place(send, || call.typed_blocks(send, &send_counts, &send_places, &send_types))?;
        Ok(Collective::Alltoallv { send, receive: call.typed_blocks(receive, &counts, &places, &types)? })
    })
}

#[inline(always)]
pub fn reduce<M: Manner>(
    send: Buffer,
    receive: Buffer,
    count: usize,
    datatype: TypeId,
    op: OpId,
    root: c_int,
    comm: CommId,
    manner: Called<M>,
) -> Result<M::Output> {
    run(
        comm,
        manner,
        #[inline(always)]
        |call| {
            let [inputs, outputs] =
                [call.takes_part(root), call.is(root)].map(|has| if has { count } else { 0 });
            let reduction = call.reduction(send, inputs, receive, outputs, datatype, op)?;
            Ok(Collective::Reduce { reduction, root })
        },
    )
}

#[inline(always)]
pub fn allreduce<M: Manner>(
    send: Buffer,
    receive: Buffer,
    count: usize,
    datatype: TypeId,
    op: OpId,
    comm: CommId,
    manner: Called<M>,
) -> Result<M::Output> {
    run(comm, manner, |call| {
        call.reduction(send, count, receive, count, datatype, op).map(Collective::Allreduce)
    })
}

pub fn reduce_scatter<M: Manner>(
    send: Buffer,
    receive: Buffer,
    counts: Array<usize>,
    datatype: TypeId,
    op: OpId,
    comm: CommId,
    manner: Called<M>,
) -> Result<M::Output> {
    run(comm, manner, |call| call.reduce_scatter(send, receive, counts.read(call.local_size)?, datatype, op))
}

pub fn reduce_scatter_block<M: Manner>(
    send: Buffer,
    receive: Buffer,
    count: usize,
    datatype: TypeId,
    op: OpId,
    comm: CommId,
    manner: Called<M>,
) -> Result<M::Output> {
    run(comm, manner, |call| call.reduce_scatter(send, receive, vec![count; call.local_size], datatype, op))
}

pub fn scan<M: Manner>(
    send: Buffer,
    receive: Buffer,
    count: usize,
    datatype: TypeId,
    op: OpId,
    comm: CommId,
    manner: Called<M>,
) -> Result<M::Output> {
    run(comm, manner, |call| call.reduction(send, count, receive, count, datatype, op).map(Collective::Scan))
}

pub fn exscan<M: Manner>(
    send: Buffer,
    receive: Buffer,
    count: usize,
    datatype: TypeId,
    op: OpId,
    comm: CommId,
    manner: Called<M>,
) -> Result<M::Output> {
    run(comm, manner, |call| {
        let outputs = if call.rank == 0 && receive.address() != send.address() { 0 } else { count };
        call.reduction(send, count, receive, outputs, datatype, op).map(Collective::Exscan)
    })
}
