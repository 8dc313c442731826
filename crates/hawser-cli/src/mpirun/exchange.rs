//! What ranks have published, and the fence at which they meet.

use std::collections::{HashMap, HashSet};

#[derive(Default)]
pub struct Exchange {
    values: HashMap<(u32, String), Vec<u8>>,
    at_fence: HashSet<u32>,
    /// A rank at the fence that runs on Hawser, and one that runs on another MPI.
    kinds_at_fence: [Option<u32>; 2],
    ended: Vec<u32>,
}

impl Exchange {
    pub fn put(&mut self, rank: u32, key: String, value: Vec<u8>) {
        self.values.insert((rank, key), value);
    }

    pub fn get(&self, rank: u32, key: &str) -> Option<Vec<u8>> {
        self.values.get(&(rank, key.into())).cloned()
    }

    /// Returns whether `rank` was the last of `size` to arrive, which opens the fence.
    pub fn arrive(&mut self, rank: u32, size: usize) -> bool {
        self.at_fence.insert(rank);
        let complete = self.at_fence.len() == size;
        if complete {
            self.at_fence.clear();
        }
        complete
    }

    /// Call it before [`Exchange::arrive`]. Returns a rank on Hawser and one that is not, if they wait together.
    pub fn mismatch(&mut self, rank: u32, is_unswapped: bool) -> Option<(u32, u32)> {
        if self.at_fence.is_empty() {
            self.kinds_at_fence = [None; 2];
        }
        self.kinds_at_fence[usize::from(is_unswapped)].get_or_insert(rank);
        self.kinds_at_fence[0].zip(self.kinds_at_fence[1])
    }

    pub fn end(&mut self, rank: u32) {
        self.ended.push(rank);
    }

    pub fn ended(&self) -> usize {
        self.ended.len()
    }

    /// A rank that has ended, and for which others would wait for ever.
    pub fn missing(&self) -> Option<u32> {
        self.ended.first().copied().filter(|_| !self.at_fence.is_empty())
    }
}
