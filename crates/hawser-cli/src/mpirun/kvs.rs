//! The job's key-value store and its fence, which ranks use to exchange addresses.

use std::collections::{BTreeSet, HashMap, HashSet};

#[derive(Default)]
pub struct KeyValueStore {
    values: HashMap<(u32, String), Vec<u8>>,
    /// Since the last fence.
    agreed: HashMap<String, Vec<u8>>,
    at_fence: HashSet<u32>,
    /// Some rank at the fence requires every rank, so ranks that have exited are not excused.
    needs_all: bool,
    /// A rank at the fence that runs on Hawser, and one that runs on another MPI.
    kinds_at_fence: [Option<u32>; 2],
    ended: BTreeSet<u32>,
    /// The ranks that others count on to start MPI before the next fence, and the first of them to have ended.
    expected: HashSet<u32>,
    first_missed: Option<u32>,
}

impl KeyValueStore {
    pub fn put(&mut self, rank: u32, key: String, value: Vec<u8>) {
        self.values.insert((rank, key), value);
    }

    pub fn get(&self, rank: u32, key: &str) -> Option<Vec<u8>> {
        self.values.get(&(rank, key.into())).cloned()
    }

    pub fn propose(&mut self, key: String, value: Vec<u8>) -> Vec<u8> {
        self.agreed.entry(key).or_insert(value).clone()
    }

    pub fn expect(&mut self, rank: u32) {
        self.expected.insert(rank);
        self.first_missed = self.first_missed.or(self.ended.get(&rank).copied());
    }

    pub fn arrive(&mut self, rank: u32, needs_all: bool) {
        self.at_fence.insert(rank);
        self.needs_all |= needs_all;
    }

    /// Opens the fence if all of `size` ranks have arrived or are excused, and says so.
    pub fn open_fence(&mut self, size: usize) -> bool {
        let excused = if self.needs_all { 0 } else { self.ended.len() };
        let complete = !self.at_fence.is_empty() && self.at_fence.len() + excused == size;
        if complete {
            self.at_fence.clear();
            self.agreed.clear();
            self.expected.clear();
            self.needs_all = false;
        }
        complete
    }

    /// Call it before [`KeyValueStore::arrive`]. Returns a rank on Hawser and one that is not, if they wait together.
    pub fn mismatch(&mut self, rank: u32, is_unswapped: bool) -> Option<(u32, u32)> {
        if self.at_fence.is_empty() {
            self.kinds_at_fence = [None; 2];
        }
        self.kinds_at_fence[usize::from(is_unswapped)].get_or_insert(rank);
        self.kinds_at_fence[0].zip(self.kinds_at_fence[1])
    }

    pub fn end(&mut self, rank: u32) {
        self.ended.insert(rank);
        self.first_missed = self.first_missed.or(self.expected.get(&rank).copied());
    }

    pub fn ended(&self) -> usize {
        self.ended.len()
    }

    /// A rank that has ended, and for which others would wait for ever.
    pub fn missing(&self) -> Option<u32> {
        self.first_missed.or(self.ended.first().copied().filter(|_| self.needs_all))
    }
}
