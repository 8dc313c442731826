//! The shared file pointer: a counter in a window at the file's first rank, which need not be inside MPI.
//!
//! Two more counters there make a ticket lock, for atomic mode where the file system's locks do not hold.

use std::time::Duration;

use hawser_data::{BuiltinOp, Primitive, Scratch, UserBuf};
use hawser_proto::Result;

use crate::runtime::{Origin, lend, lock};
use crate::{Access, Action, CommId, Shape, TypeId, WinId, WindowMemory};

const POSITION: usize = 0;
const NEXT_TICKET: usize = 1;
const NOW_SERVING: usize = 2;
const BYTES: usize = size_of::<[usize; 3]>();
const PAUSE_PER_TICKET: Duration = Duration::from_micros(50);

pub(super) struct SharedPointer(WinId);

impl SharedPointer {
    pub fn new(comm: CommId, position: usize) -> Result<Self> {
        let memory = Scratch::new(BYTES)?;
        // SAFETY: the memory has room for the counters, and the exposure keeps it.
        let exposure = unsafe {
            memory.as_ptr().cast::<[usize; 3]>().write([position, 0, 0]);
            WindowMemory::private(memory.as_ptr(), memory)
        };
        let (mut mpi, shape) = (lock()?, Shape { bytes: BYTES, unit: size_of::<usize>() as _ });
        let window = mpi.create_window(comm, Ok(shape), Origin::Given(exposure))?;
        mpi.lock_whole_window(window, false).and(Ok(Self(window)))
    }

    /// Adds `bytes` to the pointer, and returns its old value.
    pub fn advance(&self, bytes: usize) -> Result<usize> {
        self.update(POSITION, BuiltinOp::Sum, bytes)
    }

    pub fn set(&self, position: usize) -> Result<()> {
        self.update(POSITION, BuiltinOp::Replace, position).map(drop)
    }

    /// Runs `work` while no other rank or thread is in this function.
    pub fn in_turn<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let ticket = self.update(NEXT_TICKET, BuiltinOp::Sum, 1)?;
        while let ahead @ 1.. = ticket - self.update(NOW_SERVING, BuiltinOp::Sum, 0)? {
            std::thread::sleep(PAUSE_PER_TICKET * ahead as u32);
        }
        let outcome = work();
        self.update(NOW_SERVING, BuiltinOp::Sum, 1).and(outcome)
    }

    fn update(&self, counter: usize, op: BuiltinOp, value: usize) -> Result<usize> {
        let (mut values, mut mpi) = ([value, 0], lock()?);
        // SAFETY: the flush ends the access.
        let both: UserBuf = unsafe { lend(&mut values) };
        let action = Action::Accumulate { op, operand: both.part(0, 8), result: Some(both.part(8, 8)) };
        let (window, datatype) = (self.0, TypeId::of(Primitive::Uint64));
        mpi.access(&Access {
            window,
            rank: 0,
            displacement: counter as _,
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
        mpi.free_window(self.0)
    }
}
