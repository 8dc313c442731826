//! What the program labels communicators, datatypes and windows with: a name, and attributes.

use std::collections::BTreeMap;

use hawser_core::runtime::lock;
use hawser_core::{CommId, TypeId};
use hawser_proto::Result;

use crate::abi::Abi;
use crate::arg::Text;
use crate::body::attribute::Attributes;
use crate::body::comm::with_data;
use crate::handle::Kind;
use crate::registry::Global;

#[derive(Default)]
pub struct Labels {
    name: Option<Vec<u8>>,
    pub attributes: Attributes,
}

/// Those of datatypes and windows. A communicator holds its own.
static LABELS: Global<BTreeMap<(u8, u32), Labels>> = Global::new(BTreeMap::new());

/// An engine object that can have a name and attributes.
pub trait Object: Kind {
    /// Fails if it has been freed.
    fn check(self) -> Result<()>;

    /// `work` runs under a lock, and must call no user code.
    fn with_labels<R>(self, work: impl FnOnce(&mut Labels) -> R) -> Result<R> {
        let (mut all, key) = (LABELS.lock(), (Self::NUMBER, self.raw()));
        let labels = all.entry(key).or_default();
        let outcome = work(labels);
        if labels.name.is_none() && labels.attributes.len() == 0 {
            all.remove(&key);
        }
        Ok(outcome)
    }
}

impl Object for CommId {
    fn check(self) -> Result<()> {
        lock()?.comms.size(self).map(drop)
    }

    fn with_labels<R>(self, work: impl FnOnce(&mut Labels) -> R) -> Result<R> {
        with_data(self, |data| work(&mut data.labels))
    }
}

impl Object for TypeId {
    fn check(self) -> Result<()> {
        lock()?.types.get(self).map(drop)
    }
}

/// For a datatype or a window that has been freed.
pub fn forget<K: Object>(object: K) {
    LABELS.lock().remove(&(K::NUMBER, object.raw()));
}

/// A long name is cut, and trailing spaces are not significant (MPI 5.0, section 7.8).
pub fn set_name<A: Abi>(object: impl Object, name: &[u8]) -> Result<()> {
    object.check()?;
    let name = &name[..name.len().min(A::MAX_OBJECT_NAME as usize - 1)];
    object.with_labels(|labels| labels.name = Some(name.trim_ascii_end().to_vec()))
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
    let name = object.with_labels(|labels| labels.name.clone())?;
    out.write(name.as_deref().unwrap_or(predefined), A::MAX_OBJECT_NAME as usize)
}
