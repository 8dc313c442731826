//! The names of communicators and datatypes.

use std::collections::BTreeMap;

use hawser_core::runtime::lock;
use hawser_core::{CommId, TypeId};
use hawser_proto::Result;

use crate::abi::Abi;
use crate::arg::Text;
use crate::handle::Kind;
use crate::registry::Global;

/// An engine object that can have a name and attributes.
pub trait Object: Kind {
    /// Fails if it has been freed.
    fn check(self) -> Result<()>;

    fn key(self) -> (u8, u32) {
        (Self::NUMBER, self.raw())
    }
}

impl Object for CommId {
    fn check(self) -> Result<()> {
        lock()?.comm_size(self).map(drop)
    }
}

impl Object for TypeId {
    fn check(self) -> Result<()> {
        lock()?.datatype(self).map(drop)
    }
}

static NAMES: Global<BTreeMap<(u8, u32), Vec<u8>>> = Global::new(BTreeMap::new());

pub fn forget(object: impl Object) {
    NAMES.lock().remove(&object.key());
}

/// A long name is cut, and trailing spaces are not significant (MPI 5.0, section 7.8).
pub fn set_name<A: Abi>(object: impl Object, name: &[u8]) -> Result<()> {
    object.check()?;
    let name = &name[..name.len().min(A::MAX_OBJECT_NAME as usize - 1)];
    NAMES.lock().insert(object.key(), name.trim_ascii_end().to_vec());
    Ok(())
}

/// A null handle has its own name (MPI 5.0, section 7.8).
pub fn get_name<A: Abi>(object: Option<impl Object>, out: Text) -> Result<usize> {
    fn null_name<A: Abi, K: Object>(_: &Option<K>) -> &'static [u8] {
        K::predefined::<A>()[0].name.as_bytes()
    }
    let Some(object) = object else {
        return out.write(null_name::<A, _>(&object), A::MAX_OBJECT_NAME as usize);
    };
    object.check()?;
    let predefined = object.predefined_row::<A>().map_or("", |row| row.name).as_bytes();
    out.write(NAMES.lock().get(&object.key()).map_or(predefined, Vec::as_slice), A::MAX_OBJECT_NAME as usize)
}
