//! The shared file pointer: a counter in a window at the file's first rank, which need not be inside MPI.

use hawser_data::{BuiltinOp, Primitive, Scratch, UserBuf};
use hawser_proto::Result;

use crate::runtime::{Origin, lend, lock};
use crate::{Access, Action, CommId, Exposure, Shape, TypeId, WinId};

pub(super) struct SharedPointer(WinId);

impl SharedPointer {
    pub fn new(comm: CommId, position: usize) -> Result<Self> {
        let memory = Scratch::new(size_of::<usize>())?;
        // SAFETY: the memory has room for the counter, and the exposure keeps it.
        let exposure = unsafe {
            memory.as_ptr().cast::<usize>().write(position);
            Exposure::private(memory.as_ptr(), memory)
        };
        let (mut mpi, shape) = (lock()?, Shape { bytes: size_of::<usize>(), unit: 1 });
        let window = mpi.create_window(comm, Ok(shape), Origin::Given(exposure))?;
        mpi.lock_whole_window(window, false).and(Ok(Self(window)))
    }

    /// Returns where it was.
    pub fn advance(&self, bytes: usize) -> Result<usize> {
        self.update(BuiltinOp::Sum, bytes)
    }

    pub fn set(&self, position: usize) -> Result<()> {
        self.update(BuiltinOp::Replace, position).map(drop)
    }

    fn update(&self, op: BuiltinOp, value: usize) -> Result<usize> {
        let (mut values, mut mpi) = ([value, 0], lock()?);
        // SAFETY: the flush ends the access.
        let both: UserBuf = unsafe { lend(&mut values) };
        let action = Action::Accumulate { op, operand: both.part(0, 8), result: Some(both.part(8, 8)) };
        let (window, datatype) = (self.0, TypeId::of(Primitive::Uint64));
        mpi.access(&Access {
            window,
            rank: 0,
            displacement: 0,
            count: 1,
            datatype,
            action,
            wants_request: false,
        })?;
        mpi.flush_window(window, Some(0), true)?;
        Ok(values[1])
    }

    pub fn free(&self) -> Result<()> {
        let mut mpi = lock()?;
        mpi.unlock_window(self.0, None)?;
        mpi.quiesce_window(self.0)?;
        mpi.remove_window(self.0)
    }
}
