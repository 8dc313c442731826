//! Collectives. One row of a table makes both the blocking and the nonblocking form.

use std::ptr::NonNull;
use std::slice;

use hawser_core::runtime::Mpi;
use hawser_core::{Collective, OpId, Reduction};
use hawser_data::UserBuf;
use hawser_proto::error;

use crate::comm::rank_number;
use crate::job::with_engine;
use crate::op::Op;
use crate::plain::{lend, packed_bytes, type_id};
use crate::request::Lent;
use crate::{Comm, Plain, Request, Result, Scope};

/// A call's buffers as the engine sees them.
struct Call {
    rank: usize,
    size: usize,
    item_bytes: usize,
    data: UserBuf,
    into: UserBuf,
}

impl Call {
    /// # Safety
    /// As for [`lend`].
    #[inline(always)]
    unsafe fn new<T: Plain>(mpi: &mut Mpi, comm: &Comm, data: &[T], into: NonNull<[T]>) -> Result<Self> {
        // SAFETY: the caller's promise.
        let (data, into) = unsafe { (lend(mpi, data)?, lend(mpi, into)?) };
        Ok(Self { rank: comm.rank(), size: comm.size(), item_bytes: packed_bytes::<T>(), data, into })
    }

    #[inline(always)]
    fn items(&self, buffer: &UserBuf) -> usize {
        buffer.len() / self.item_bytes
    }

    /// `buffer`, which must be `times` as long as `unit`.
    #[inline(always)]
    fn sized(&self, name: &str, buffer: &UserBuf, times: usize, unit: &UserBuf) -> Result<UserBuf> {
        let (found, needed) = (self.items(buffer), times.saturating_mul(self.items(unit)));
        if found != needed {
            return Err(error!(Count, "`{name}` has {found} items, but the call needs {needed}"));
        }
        Ok(buffer.clone())
    }

    /// `into`, with room for `data` that many times.
    #[inline(always)]
    fn output(&self, times: usize) -> Result<UserBuf> {
        self.sized("into", &self.into, times, &self.data)
    }

    /// `data`, with a block like `into` for each rank.
    fn shares(&self) -> Result<UserBuf> {
        self.sized("data", &self.data, self.size, &self.into)
    }

    /// `data`, which must fall into equal blocks.
    fn even_blocks(&self) -> Result<UserBuf> {
        let (items, size) = (self.items(&self.data), self.size);
        if !items.is_multiple_of(size) {
            return Err(error!(Count, "`data` has {items} items, which {size} ranks cannot share evenly"));
        }
        Ok(self.data.clone())
    }

    /// `buffer`, cut into a block for each rank.
    fn blocks(&self, name: &str, buffer: &UserBuf, counts: &[usize]) -> Result<Vec<UserBuf>> {
        if counts.len() != self.size {
            return Err(error!(Count, "`{name}` has {} counts for {} ranks", counts.len(), self.size));
        }
        let (found, needed) = (self.items(buffer), counts.iter().map(|&count| count as u128).sum::<u128>());
        if found as u128 != needed {
            return Err(error!(Count, "`{name}` has {found} items, but its counts add up to {needed}"));
        }
        let mut end = 0;
        let next = |count: &usize| {
            let bytes = count * self.item_bytes;
            end += bytes;
            buffer.part(end - bytes, bytes)
        };
        Ok(counts.iter().map(next).collect())
    }

    /// What only the root's arguments count for.
    #[inline(always)]
    fn at<T>(&self, root: usize, elsewhere: T, at_root: impl FnOnce() -> Result<T>) -> Result<T> {
        if self.rank == root { at_root() } else { Ok(elsewhere) }
    }
}

/// Runs `launch` on what a row describes. A reduction's row is given a function that makes its operands.
macro_rules! launch {
    ($mpi:ident.$launch:ident($comm:expr, $describe:expr)) => {
        $mpi.$launch($comm, $describe)
    };
    ($mpi:ident.$launch:ident($comm:expr, $describe:expr), $op:ident, $reduction:ident) => {
        $op.with_id($mpi, |mpi, op: OpId| {
            let datatype = type_id::<T>(mpi)?;
            let $reduction = |send, receive| Reduction { send, receive, datatype, op };
            mpi.$launch($comm, $describe)
        })
    };
}

/// A row has the two forms' names here and in MPI, the buffers that are read and written, the operation, and the
/// other parameters. `first` names a short way for the blocking form to try.
macro_rules! collectives {
    ($(
        $(#[$doc:meta])+
        $name:ident $blocking:literal, $start:ident $nonblocking:literal
        ($($data:ident)?; $into:ident; $($op:ident)?; $($parameter:ident: $type:ty),*)
        |$call:ident $(, $reduction:ident)?| $describe:expr;
    )+) => {$(
        $(#[$doc])+
        #[inline]
        pub fn $name<T: Plain>(
            &self, $($data: &[T],)? $into: &mut [T], $($op: impl Op<T>,)? $($parameter: $type),*
        ) -> Result<()> {
            with_engine($blocking, |mpi| {
                // SAFETY: the call blocks.
                let $call = unsafe { Call::new(mpi, self, [$($data,)? &[]][0], $into.into()) }?;
                launch!(mpi.collective(self.id, $describe) $(, $op)? $(, $reduction)?)
            })
        }

        #[doc = concat!("Starts [`Self::", stringify!($name), "`]. The request gives back `", stringify!($into), "`.")]
        pub fn $start<'scope, T: Plain>(
            &'scope self, scope: &'scope Scope<'scope, '_>,
            $($data: &'scope [T],)? $into: &'scope mut [T], $($op: impl Op<T>,)? $($parameter: $type),*
        ) -> Result<Request<'scope, &'scope mut [T]>> {
            let into = NonNull::from($into);
            with_engine($nonblocking, |mpi| {
                // SAFETY: both are borrowed for the scope, which waits for the request.
                let $call = unsafe { Call::new(mpi, self, [$($data,)? &[]][0], into) }?;
                let id = launch!(mpi.start_collective(self.id, $describe) $(, $op)? $(, $reduction)?)?;
                // SAFETY: this is `into`, and the collective is done.
                Ok(scope.adopt(id, Lent::of(into), |lent, _| Ok(unsafe { lent.take_back() })))
            })
        }
    )+};
}

/// # Collectives
///
/// Blocks lie in the order of the ranks, with no gaps, and lengths must fit exactly. What counts only at the root
/// may be empty elsewhere.
///
/// ```
/// # hawser_mpi::run(|world| {
/// let mut squares = vec![0; world.size()];
/// world.all_gather(&[world.rank().pow(2)], &mut squares)?;
/// assert!(squares.iter().enumerate().all(|(rank, square)| *square == rank * rank));
/// # hawser_mpi::Result::Ok(()) }).unwrap();
/// ```
impl Comm<'_> {
    /// Returns once every rank has called it.
    #[inline]
    pub fn barrier(&self) -> Result<()> {
        with_engine(c"MPI_Barrier", |mpi| mpi.collective(self.id, Collective::Barrier))
    }

    /// Starts [`Self::barrier`].
    pub fn start_barrier<'scope>(&'scope self, scope: &'scope Scope<'scope, '_>) -> Result<Request<'scope>> {
        with_engine(c"MPI_Ibarrier", |mpi| {
            Ok(scope.adopt(mpi.start_collective(self.id, Collective::Barrier)?, Lent::NOTHING, |_, _| Ok(())))
        })
    }

    /// [`Self::all_reduce`] for one value.
    #[inline]
    pub fn all_reduce_one<T: Plain>(&self, mut value: T, op: impl Op<T>) -> Result<T> {
        self.all_reduce_in_place(slice::from_mut(&mut value), op).map(|()| value)
    }

    collectives! {
        /// Copies the root's `buffer` to every rank's.
        broadcast c"MPI_Bcast", start_broadcast c"MPI_Ibcast" (; buffer; ; root: usize)
        |call| Collective::Broadcast { data: call.into, root: rank_number(root)? };

        /// Puts every rank's `data` in the root's `into`.
        gather c"MPI_Gather", start_gather c"MPI_Igather" (data; into; ; root: usize)
        |call| Collective::Gather {
            receive: call.at(root, UserBuf::EMPTY, || call.output(call.size))?,
            send: Some(call.data),
            root: rank_number(root)?,
        };

        /// The same, with `counts` items from each rank.
        gather_uneven c"MPI_Gatherv", start_gather_uneven c"MPI_Igatherv" (data; into; ; counts: &[usize], root: usize)
        |call| Collective::Gatherv {
            receive: call.at(root, Vec::new(), || call.blocks("into", &call.into, counts))?,
            send: Some(call.data),
            root: rank_number(root)?,
        };

        /// Deals the root's `data` out to every rank's `into`.
        scatter c"MPI_Scatter", start_scatter c"MPI_Iscatter" (data; into; ; root: usize)
        |call| Collective::Scatter {
            send: call.at(root, UserBuf::EMPTY, || call.shares())?,
            receive: Some(call.into),
            root: rank_number(root)?,
        };

        /// The same, with `counts` items for each rank.
        scatter_uneven c"MPI_Scatterv", start_scatter_uneven c"MPI_Iscatterv" (data; into; ; counts: &[usize], root: usize)
        |call| Collective::Scatterv {
            send: call.at(root, Vec::new(), || call.blocks("data", &call.data, counts))?,
            receive: Some(call.into),
            root: rank_number(root)?,
        };

        /// Puts every rank's `data` in every rank's `into`.
        all_gather c"MPI_Allgather", start_all_gather c"MPI_Iallgather" (data; into; ;)
        |call| Collective::Allgather { receive: call.output(call.size)?, send: Some(call.data) };

        /// The same, with `counts` items from each rank.
        all_gather_uneven c"MPI_Allgatherv", start_all_gather_uneven c"MPI_Iallgatherv" (data; into; ; counts: &[usize])
        |call| Collective::Allgatherv { receive: call.blocks("into", &call.into, counts)?, send: Some(call.data) };

        /// Sends each rank its block of `data`, and receives a block of `into` from each.
        all_to_all c"MPI_Alltoall", start_all_to_all c"MPI_Ialltoall" (data; into; ;)
        |call| Collective::Alltoall { send: Some(call.even_blocks()?), receive: call.output(1)? };

        /// The same, with blocks of these lengths.
        all_to_all_uneven c"MPI_Alltoallv", start_all_to_all_uneven c"MPI_Ialltoallv"
        (data; into; ; data_counts: &[usize], into_counts: &[usize])
        |call| Collective::Alltoallv {
            send: Some(call.blocks("data", &call.data, data_counts)?),
            receive: call.blocks("into", &call.into, into_counts)?,
        };

        /// Combines every rank's `data`, item by item, in the root's `into`.
        reduce c"MPI_Reduce", start_reduce c"MPI_Ireduce" (data; into; op; root: usize)
        |call, reduction| Collective::Reduce {
            reduction: reduction(Some(call.data.clone()), call.at(root, UserBuf::EMPTY, || call.output(1))?),
            root: rank_number(root)?,
        };

        /// Combines every rank's `data` in every rank's `into`. All ranks get the same bits.
        all_reduce c"MPI_Allreduce", start_all_reduce c"MPI_Iallreduce" (data; into; op;)
        |call, reduction| Collective::Allreduce(reduction(Some(call.data.clone()), call.output(1)?));

        /// The same, with the result in place of the input.
        all_reduce_in_place c"MPI_Allreduce", start_all_reduce_in_place c"MPI_Iallreduce" (; buffer; op;)
        |call, reduction| Collective::Allreduce(reduction(None, call.into));

        /// Combines every rank's `data`, and deals the result out to every rank's `into`.
        reduce_scatter c"MPI_Reduce_scatter_block", start_reduce_scatter c"MPI_Ireduce_scatter_block" (data; into; op;)
        |call, reduction| Collective::ReduceScatter {
            counts: vec![call.items(&call.into); call.size],
            reduction: reduction(Some(call.shares()?), call.into),
        };

        /// Combines the `data` of this rank and all before it.
        scan c"MPI_Scan", start_scan c"MPI_Iscan" (data; into; op;)
        |call, reduction| Collective::Scan(reduction(Some(call.data.clone()), call.output(1)?));

        /// Combines the `data` of all ranks before this one. The first rank's `into` stays as it is.
        exclusive_scan c"MPI_Exscan", start_exclusive_scan c"MPI_Iexscan" (data; into; op;)
        |call, reduction| Collective::Exscan(reduction(Some(call.data.clone()), call.output(1)?));
    }
}
