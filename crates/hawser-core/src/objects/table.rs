//! A table with the small indexes that handles have room for.
//!
//! It builds and drops entries in place. The `slab` crate moves them, which adds a quarter to the cost of a receive.

use std::ops::{Index, IndexMut};

pub(crate) struct Table<T> {
    entries: Vec<Option<T>>,
    free: Vec<u32>,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self::from_iter([])
    }
}

impl<T> FromIterator<T> for Table<T> {
    fn from_iter<I: IntoIterator<Item = T>>(first: I) -> Self {
        Self { entries: first.into_iter().map(Some).collect(), free: Vec::new() }
    }
}

impl<T> Table<T> {
    /// Takes a closure so that a large value is built in place.
    #[inline(always)]
    pub fn insert_with(&mut self, make: impl FnOnce() -> T) -> u32 {
        let index = self.free.pop().unwrap_or_else(|| self.grow());
        // The entry is `None`: forgetting it spares the check for something to drop.
        std::mem::forget(self.entries[index as usize].replace(make()));
        index
    }

    /// The index that the next insertion gives.
    pub fn next_index(&self) -> u32 {
        self.free.last().copied().unwrap_or(self.entries.len() as u32)
    }

    pub fn insert(&mut self, value: T) -> u32 {
        self.insert_with(|| value)
    }

    #[cold]
    fn grow(&mut self) -> u32 {
        // Doubling would waste megabytes in a table of many requests.
        if self.entries.len() == self.entries.capacity() {
            self.entries.reserve_exact(self.entries.len() / 4 + 16);
        }
        self.entries.push(None);
        // Fortran holds a handle in a signed integer.
        i32::try_from(self.entries.len() - 1).expect("fewer than 2^31 objects of one kind") as u32
    }

    #[inline(always)]
    pub fn get(&self, index: u32) -> Option<&T> {
        self.entries.get(index as usize)?.as_ref()
    }

    #[inline(always)]
    pub fn get_mut(&mut self, index: u32) -> Option<&mut T> {
        self.entries.get_mut(index as usize)?.as_mut()
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.entries.iter().flatten()
    }

    pub fn entries(&self) -> impl Iterator<Item = (u32, &T)> {
        (0..).zip(&self.entries).filter_map(|(index, entry)| Some((index, entry.as_ref()?)))
    }

    /// How many places an iteration looks at.
    pub fn capacity(&self) -> usize {
        self.entries.len()
    }

    #[inline(always)]
    pub fn take(&mut self, index: u32) -> Option<T> {
        self.entries.get_mut(index as usize)?.take().inspect(|_| self.free.push(index))
    }

    /// Takes an entry out, but keeps its place until [`Self::forget`].
    pub fn set_aside(&mut self, index: u32) -> Option<T> {
        self.entries.get_mut(index as usize)?.take()
    }

    /// Frees the place of an entry that has nothing to drop, or has been set aside.
    #[inline(always)]
    pub fn forget(&mut self, index: u32) {
        std::mem::forget(self.entries[index as usize].take());
        self.free.push(index);
    }

    /// Drops an entry that is there.
    #[inline(always)]
    pub fn remove(&mut self, index: u32) {
        debug_assert!(self.get(index).is_some());
        self.entries[index as usize] = None;
        self.free.push(index);
    }
}

impl<T> Index<u32> for Table<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, index: u32) -> &T {
        self.get(index).expect("the object is alive")
    }
}

impl<T> IndexMut<u32> for Table<T> {
    #[inline(always)]
    fn index_mut(&mut self, index: u32) -> &mut T {
        self.get_mut(index).expect("the object is alive")
    }
}
