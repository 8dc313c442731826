//! Collectives among the neighbours that a topology gives each rank.

use hawser_core::{Collective, CommId, TypeId};
use hawser_data::UserBuf;
use hawser_proto::{Result, error};

use crate::arg::{Array, Buffer};
use crate::body::collective::{Call, Called, Manner, run};
use crate::body::comm::comm_rank;
use crate::body::topology;

/// Describes the blocks that go one way. The call's size is the number of neighbours on that side.
type Side<'a> = &'a dyn Fn(&Call) -> Result<Vec<UserBuf>>;

fn exchange<M: Manner>(comm: CommId, manner: Called<M>, send: Side, receive: Side) -> Result<M::Output> {
    let topology = topology::of(comm)?.ok_or_else(|| error!(Topology, "the communicator has no topology"))?;
    let neighbours = topology.neighbours(comm_rank(comm)? as i32)?;
    run(comm, manner, |call| {
        let send = neighbours.outgoing(send(&call.among(neighbours.destinations.len()))?);
        let receive = neighbours.incoming(receive(&call.among(neighbours.sources.len()))?);
        Ok(Collective::Neighbours { send, receive })
    })
}

pub fn neighbor_allgather<M: Manner>(
    send: Buffer,
    send_count: usize,
    send_type: TypeId,
    receive: Buffer,
    count: usize,
    datatype: TypeId,
    comm: CommId,
    manner: Called<M>,
) -> Result<M::Output> {
    exchange(comm, manner, &|call| call.copies(send, send_count, send_type), &|call| {
        call.even_blocks(receive, count, datatype)
    })
}

pub fn neighbor_allgatherv<M: Manner>(
    send: Buffer,
    send_count: usize,
    send_type: TypeId,
    receive: Buffer,
    counts: Array<usize>,
    places: Array<isize>,
    datatype: TypeId,
    comm: CommId,
    manner: Called<M>,
) -> Result<M::Output> {
    exchange(comm, manner, &|call| call.copies(send, send_count, send_type), &|call| {
        call.blocks(receive, &counts, &places, datatype)
    })
}

pub fn neighbor_alltoall<M: Manner>(
    send: Buffer,
    send_count: usize,
    send_type: TypeId,
    receive: Buffer,
    count: usize,
    datatype: TypeId,
    comm: CommId,
    manner: Called<M>,
) -> Result<M::Output> {
    exchange(comm, manner, &|call| call.even_blocks(send, send_count, send_type), &|call| {
        call.even_blocks(receive, count, datatype)
    })
}

pub fn neighbor_alltoallv<M: Manner>(
    send: Buffer,
    send_counts: Array<usize>,
    send_places: Array<isize>,
    send_type: TypeId,
    receive: Buffer,
    counts: Array<usize>,
    places: Array<isize>,
    datatype: TypeId,
    comm: CommId,
    manner: Called<M>,
) -> Result<M::Output> {
    exchange(comm, manner, &|call| call.blocks(send, &send_counts, &send_places, send_type), &|call| {
        call.blocks(receive, &counts, &places, datatype)
    })
}

pub fn neighbor_alltoallw<M: Manner>(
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
    exchange(
        comm,
        manner,
        &|call| call.typed_blocks(send, &send_counts, &send_places, &send_types),
        &|call| call.typed_blocks(receive, &counts, &places, &types),
    )
}
