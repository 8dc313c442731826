//! The table of datatypes.

use hawser_data::{Constructor, Datatype, Primitive, UserBuf};
use hawser_proto::{Result, error};
use rustc_hash::FxHashMap;

use super::{Table, TypeId};

pub struct Datatypes {
    types: Table<TypeEntry>,
    /// The types of `MPI_Type_create_f90_`, by their arguments. They last like predefined ones.
    selected_types: FxHashMap<(bool, Option<i32>, i32), TypeId>,
}

impl Default for Datatypes {
    fn default() -> Self {
        let types = Primitive::ALL.iter().map(|&primitive| TypeEntry::new(primitive.into(), true)).collect();
        Self { types, selected_types: FxHashMap::default() }
    }
}

struct TypeEntry {
    datatype: Datatype,
    committed: bool,
    /// The user's handle, and each pending reduction that will show this handle to a user function.
    holders: u32,
}

impl TypeEntry {
    fn new(datatype: Datatype, committed: bool) -> Self {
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

impl Datatypes {
    #[inline(always)]
    pub fn get(&self, id: TypeId) -> Result<&Datatype> {
        Ok(&self.types.get(id.0).ok_or_else(|| unusable(id, false))?.datatype)
    }

    #[inline(always)]
    pub fn committed(&self, id: TypeId) -> Result<&Datatype> {
        match self.types.get(id.0) {
            Some(entry) if entry.committed => Ok(&entry.datatype),
            entry => Err(unusable(id, entry.is_some())),
        }
    }

    /// # Safety
    /// As for [`UserBuf::new`].
    #[inline(always)]
    pub unsafe fn buffer(&self, address: *mut u8, count: usize, datatype: TypeId) -> Result<UserBuf> {
        // SAFETY: the caller's promise.
        unsafe { UserBuf::new(address, count, self.committed(datatype)?) }
    }

    /// A new, uncommitted handle; or the constant one, for a predefined type.
    pub fn add(&mut self, datatype: Datatype) -> TypeId {
        match datatype.constructor() {
            Constructor::Named(primitive) => TypeId::of(*primitive),
            &Constructor::Selected { is_complex, precision, range, .. } => *self
                .selected_types
                .entry((is_complex, precision, range))
                .or_insert_with(|| TypeId(self.types.insert(TypeEntry::new(datatype, true)))),
            _ => TypeId(self.types.insert(TypeEntry::new(datatype, false))),
        }
    }

    pub fn commit(&mut self, id: TypeId) -> Result<()> {
        self.get(id)?;
        self.types[id.0].committed = true;
        Ok(())
    }

    pub fn free(&mut self, id: TypeId) -> Result<()> {
        if let Some(primitive) = id.primitive() {
            return Err(error!(Type, "{} is predefined and cannot be freed", primitive.name()));
        }
        if let Constructor::Selected { .. } = self.get(id)?.constructor() {
            return Err(error!(Type, "a datatype of MPI_Type_create_f90_ is predefined and cannot be freed"));
        }
        self.release(id);
        Ok(())
    }

    pub(crate) fn hold(&mut self, id: TypeId) {
        self.types[id.0].holders += 1;
    }

    pub(crate) fn release(&mut self, id: TypeId) {
        self.types[id.0].holders -= 1;
        if self.types[id.0].holders == 0 {
            self.types.remove(id.0);
        }
    }
}
