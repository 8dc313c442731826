//! Partitioned sends and receives.

use std::ffi::c_int;

use hawser_core::runtime::lock;
use hawser_core::{CommId, RequestId, TypeId};
use hawser_proto::{Result, error};

use crate::arg::Buffer;
use crate::body::info::InfoId;

macro_rules! inits {
    ($($name:ident $sends:literal,)+) => {$(
        pub fn $name(
            buffer: Buffer, partitions: usize, count: usize, datatype: TypeId, partner: Option<c_int>, tag: c_int,
            comm: CommId, _info: Option<InfoId>,
        ) -> Result<RequestId> {
            let mut mpi = lock()?;
            // A count that overflows is still too large when it is capped.
            let data = buffer.data(partitions.saturating_mul(count), mpi.types.committed(datatype)?)?;
            mpi.p2p().init_partitioned($sends, comm, partner, tag, data, partitions)
        }
    )+};
}

inits! {
    psend_init true,
    precv_init false,
}

pub fn pready(partition: c_int, request: RequestId) -> Result<()> {
    pready_range(partition, partition, request)
}

pub fn pready_range(low: c_int, high: c_int, request: RequestId) -> Result<()> {
    if low > high {
        return Err(error!(Arg, "partition_low is {low}, which is above partition_high, {high}"));
    }
    lock()?.p2p().mark_ready(request, low..=high)
}

pub fn pready_list(_length: usize, partitions: Vec<c_int>, request: RequestId) -> Result<()> {
    let mut runs = partitions.chunk_by(|&earlier, &later| earlier.checked_add(1) == Some(later));
    runs.try_for_each(|run| pready_range(run[0], run[run.len() - 1], request))
}

pub fn parrived(request: Option<RequestId>, partition: c_int) -> Result<bool> {
    let Some(request) = request else { return Ok(true) };
    Ok(lock()?.test_for(|mpi| Ok(mpi.p2p().has_arrived(request, partition)?.then_some(())))?.is_some())
}
