//! What ranks have published, and the fence at which they meet.

use std::collections::{HashMap, HashSet};

#[derive(Default)]
pub struct Exchange {
    values: HashMap<(u32, String), Vec<u8>>,
    at_fence: HashSet<u32>,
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
