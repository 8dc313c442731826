//! MPI-IO. So far: files under the default view, where an offset counts bytes.
//!
//! Each rank has its own descriptor. A collective call has one outcome, which every rank learns.
//! The engine is never locked while the file system works.

mod local;

use std::path::Path;

use hawser_data::{BuiltinOp, Primitive, UserBuf};
use hawser_proto::{Error, ErrorClass, Result};
pub use local::{Access, LocalFile, delete};

use crate::runtime::lock;
use crate::{Collective, CommId, OpId, Reduction, TypeId};

/// A file that the ranks of a communicator opened together.
pub struct File {
    pub local: LocalFile,
    /// A private duplicate.
    pub comm: CommId,
    /// Measured before any rank could write.
    pub size_when_opened: u64,
}

impl File {
    /// The first rank creates the file, so that the others neither race for it nor trip over `exclusive`.
    pub fn open(parent: CommId, path: &Path, access: Access) -> Result<Self> {
        let first = on_first_rank(parent, || LocalFile::open(path, access))?;
        let existing = Access { create: false, ..access };
        let local = first.map_or_else(|| LocalFile::open(path, existing), Ok);
        let (size_when_opened, local) = agree(parent, local.and_then(|local| Ok((local.size()?, local))))?;
        Ok(Self { local, size_when_opened, comm: lock()?.duplicate_comm(parent)? })
    }

    pub fn set_size(&self, size: u64) -> Result<()> {
        // Every rank's earlier reads and writes come first.
        agree(self.comm, Ok(()))?;
        on_first_rank(self.comm, || self.local.set_size(size)).map(drop)
    }

    /// Once this returns anywhere, every rank's writes are in the file.
    pub fn close(&self, and_delete: bool) -> Result<()> {
        agree(self.comm, if and_delete { Ok(()) } else { self.local.sync() })?;
        if and_delete {
            on_first_rank(self.comm, || delete(self.local.path()))?;
        }
        lock()?.free_comm(self.comm)
    }
}

fn on_first_rank<T>(comm: CommId, action: impl FnOnce() -> Result<T>) -> Result<Option<T>> {
    let first = lock()?.comm_rank(comm)? == 0;
    agree(comm, first.then(action).transpose())
}

/// Fails on every rank if `outcome` is a failure on any.
fn agree<T>(comm: CommId, outcome: Result<T>) -> Result<T> {
    use ErrorClass::*;
    const CLASSES: [ErrorClass; 9] =
        [Io, NoSuchFile, FileExists, Access, ReadOnly, NoSpace, Quota, FileInUse, BadFile];
    let index_of = |error: &Error| CLASSES.iter().position(|&class| class == error.class()).unwrap_or(0);
    let mut worst = outcome.as_ref().err().map_or(0, |error| 1 + index_of(error) as u8);
    // SAFETY: the collective ends before `worst` is looked at again.
    let receive = unsafe { UserBuf::from_raw(&raw mut worst, 1) };
    let reduction = Reduction {
        send: None,
        receive,
        datatype: TypeId::of(Primitive::Uint8),
        op: OpId::of(BuiltinOp::Max),
    };
    lock()?.collective(comm, Collective::Allreduce(reduction))?;
    match worst.checked_sub(1) {
        Some(index) if outcome.is_ok() => {
            Err(Error::new(CLASSES[usize::from(index)], "another rank could not use the file"))
        }
        _ => outcome,
    }
}
