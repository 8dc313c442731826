//! The job's key-value store and its fence, which ranks use to exchange addresses.

use std::collections::{BTreeSet, HashMap, HashSet};

use serde_bytes::ByteBuf;

use crate::report::{Answer, Arrivals, Question, Values};

#[derive(Default)]
pub struct KeyValueStore {
    /// By host and key. Values that belong to no rank have no host.
    values: HashMap<(Option<usize>, String), Values>,
    fences: u32,
    /// Since the last fence.
    agreed: HashMap<String, Vec<u8>>,
    at_fence: Arrivals,
    /// How many of those ranks each host has.
    arrived: HashMap<usize, usize>,
    ended: BTreeSet<u32>,
    /// The ranks that others count on to start MPI before the next fence, and the first of them to have ended.
    expected: HashSet<u32>,
    first_missed: Option<u32>,
    /// PMI's name service: ports by service.
    pub names: HashMap<String, String>,
}

impl KeyValueStore {
    pub fn put(&mut self, host: Option<usize>, rank: u32, key: String, value: ByteBuf) {
        self.values.entry((host, key)).or_default().insert(rank, value);
    }

    pub fn has(&self, host: usize, Question { topic, rank, .. }: &Question) -> bool {
        self.values.get(&(Some(host), topic.key.clone())).is_some_and(|values| values.contains_key(rank))
    }

    /// `host` is that of the rank which is asked about.
    pub fn answer(&mut self, host: Option<usize>, Question { topic, rank, proposal }: Question) -> Answer {
        let key = topic.key.clone();
        let values = match proposal {
            // A late copy of a proposal that was settled before the fence.
            Some(_) if topic.fences != self.fences => Values::new(),
            Some(value) => [(rank, self.agreed.entry(key).or_insert(value).clone().into())].into(),
            None => self.values.get(&(host, key)).cloned().unwrap_or_default(),
        };
        Answer { topic, values }
    }

    pub fn expect(&mut self, rank: u32) {
        self.expected.insert(rank);
        self.first_missed = self.first_missed.or(self.ended.get(&rank).copied());
    }

    /// Returns a rank on Hawser and one that is not, if they wait together.
    pub fn arrive(&mut self, host: usize, arrivals: Arrivals) -> Option<(u32, u32)> {
        *self.arrived.entry(host).or_default() += arrivals.ranks;
        self.at_fence = self.at_fence.and(arrivals);
        self.mismatch()
    }

    /// For a rank that has died at the fence, after so many `fences`. It will count as one that has ended.
    pub fn withdraw(&mut self, host: usize, fences: u32) {
        if let Some(arrived) = self.arrived.get_mut(&host).filter(|_| fences == self.fences) {
            *arrived -= 1;
            self.at_fence.ranks -= 1;
        }
    }

    /// The same for all the ranks of a host.
    pub fn withdraw_host(&mut self, host: usize) {
        self.at_fence.ranks -= self.arrived.remove(&host).unwrap_or(0);
    }

    /// Whether ranks wait at a fence that excuses nobody.
    pub fn is_fence_for_all(&self) -> bool {
        self.at_fence.needs_all
    }

    pub fn has_ended(&self, rank: u32) -> bool {
        self.ended.contains(&rank)
    }

    fn mismatch(&self) -> Option<(u32, u32)> {
        self.at_fence.on_hawser.zip(self.at_fence.unswapped)
    }

    /// Opens the fence if all of `size` ranks have arrived or are excused, and says so.
    pub fn open_fence(&mut self, size: usize) -> bool {
        let Arrivals { ranks, needs_all, .. } = self.at_fence;
        let excused = if needs_all { 0 } else { self.ended.len() };
        let complete = ranks > 0 && ranks + excused == size && self.mismatch().is_none();
        if complete {
            (self.fences, self.at_fence) = (self.fences + 1, Arrivals::default());
            self.arrived.clear();
            self.agreed.clear();
            self.expected.clear();
        }
        complete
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
        self.first_missed.or(self.ended.first().copied().filter(|_| self.at_fence.needs_all))
    }
}
