//! Tables for the objects that live in this crate and not in the engine.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard};

/// A global table. Its guard is dropped before any user code runs.
pub struct Global<T>(Mutex<T>);

impl<T> Global<T> {
    pub const fn new(value: T) -> Self {
        Self(Mutex::new(value))
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().expect("a panic ends the process")
    }
}

/// Objects by id. An id is not used again for 67 million insertions, so a stale handle is caught.
pub struct Registry<T> {
    objects: BTreeMap<u32, T>,
    next: u32,
}

/// Above the ids of predefined objects, and above the predefined attribute keys of every ABI.
const FIRST_ID: u32 = 1024;
/// The highest that MPICH's handles have room for.
const LAST_ID: u32 = (1 << 26) - 1;

impl<T> Registry<T> {
    pub const fn new() -> Self {
        Self { objects: BTreeMap::new(), next: FIRST_ID }
    }

    pub fn insert(&mut self, object: T) -> u32 {
        let mut ids = (self.next..=LAST_ID).chain(FIRST_ID..self.next);
        let id = ids.find(|id| !self.objects.contains_key(id)).expect("memory runs out before ids do");
        self.next = id + 1;
        self.objects.insert(id, object);
        id
    }

    pub fn get(&mut self, id: u32) -> Option<&mut T> {
        self.objects.get_mut(&id)
    }

    pub fn remove(&mut self, id: u32) -> Option<T> {
        self.objects.remove(&id)
    }
}
