//! The table of datatypes.

use hawser_data::{Constructor, Datatype, UserBuf};
use hawser_proto::{Result, error};

use super::{Slab, TypeId};
use crate::Engine;

pub(crate) struct TypeEntry {
    datatype: Datatype,
    committed: bool,
    /// The user's handle, and each pending reduction that will show this handle to a user function.
    holders: u32,
}

impl TypeEntry {
    pub fn new(datatype: Datatype, committed: bool) -> Self {
        Self { datatype, committed, holders: 1 }
    }
}

#[cold]
#[inline(never)]
fn unusable(id: TypeId, exists: bool) -> hawser_proto::Error {
    error!(
        Type,
        "datatype {} {}",
        id.0,
        if exists { "has not been committed" } else { "was freed or never made" }
    )
}

/// For callers that hold another part of the engine mutably.
#[inline(always)]
pub(crate) fn committed_in(types: &Slab<TypeEntry>, id: TypeId) -> Result<&Datatype> {
    match types.get(id.0) {
        Some(entry) if entry.committed => Ok(&entry.datatype),
        entry => Err(unusable(id, entry.is_some())),
    }
}

impl Engine {
    #[inline(always)]
    pub fn datatype(&self, id: TypeId) -> Result<&Datatype> {
        Ok(&self.types.get(id.0).ok_or_else(|| unusable(id, false))?.datatype)
    }

    #[inline(always)]
    pub fn committed_type(&self, id: TypeId) -> Result<&Datatype> {
        committed_in(&self.types, id)
    }

    /// # Safety
    /// As for [`UserBuf::new`].
    #[inline(always)]
    pub unsafe fn buffer(&self, address: *mut u8, count: usize, datatype: TypeId) -> Result<UserBuf> {
        // SAFETY: the caller's promise.
        unsafe { UserBuf::new(address, count, self.committed_type(datatype)?) }
    }

    /// A new, uncommitted handle; or the constant one, for a predefined type.
    pub fn add_type(&mut self, datatype: Datatype) -> TypeId {
        match datatype.constructor() {
            Constructor::Named(primitive) => TypeId::of(*primitive),
            &Constructor::Selected { is_complex, precision, range, .. } => *self
                .selected_types
                .entry((is_complex, precision, range))
                .or_insert_with(|| TypeId(self.types.insert(TypeEntry::new(datatype, true)))),
            _ => TypeId(self.types.insert(TypeEntry::new(datatype, false))),
        }
    }

    pub fn commit_type(&mut self, id: TypeId) -> Result<()> {
        self.datatype(id)?;
        self.types[id.0].committed = true;
        Ok(())
    }

    pub fn free_type(&mut self, id: TypeId) -> Result<()> {
        if let Some(primitive) = id.primitive() {
            return Err(error!(Type, "{} is predefined and cannot be freed", primitive.name()));
        }
        if let Constructor::Selected { .. } = self.datatype(id)?.constructor() {
            return Err(error!(Type, "a datatype of MPI_Type_create_f90_ is predefined and cannot be freed"));
        }
        self.release_type(id);
        Ok(())
    }

    pub(crate) fn hold_type(&mut self, id: TypeId) {
        self.types[id.0].holders += 1;
    }

    pub(crate) fn release_type(&mut self, id: TypeId) {
        self.types[id.0].holders -= 1;
        if self.types[id.0].holders == 0 {
            self.types.remove(id.0);
        }
    }
}
