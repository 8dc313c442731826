//! Which peers a rank has connections with, or is making them. The network and whatever answers dials share this,
//! so that one limit holds for both directions.

use std::collections::hash_map::Entry;
use std::sync::{Arc, Mutex, MutexGuard};

use hawser_proto::Peer;
use rustc_hash::FxHashMap;

#[derive(Default)]
struct Table {
    /// How many [`Place`]s each peer has. They count as one, since one connection will remain.
    holders: FxHashMap<Peer, u32>,
    capacity: Option<usize>,
    /// How many more peers get in although the table is full.
    passes: usize,
    most_promoted: usize,
}

/// Clones share the table.
#[derive(Clone, Default)]
pub(crate) struct Places(Arc<Mutex<Table>>);

/// A peer counts until the last of these is dropped.
pub(crate) struct Place {
    places: Places,
    peer: Peer,
}

impl Places {
    pub fn set_capacity(&self, capacity: usize) {
        self.table().capacity = Some(capacity);
    }

    pub fn set_passes(&self, passes: usize) {
        self.table().passes = passes;
    }

    /// `None` if the table is full. A peer that is in it always gets another.
    pub fn try_take(&self, peer: Peer) -> Option<Place> {
        let mut table = self.table();
        if !table.holders.contains_key(&peer)
            && table.capacity.is_some_and(|most| table.holders.len() >= most)
        {
            table.passes = table.passes.checked_sub(1)?;
        }
        Some(self.add(&mut table, peer))
    }

    pub fn set_most_promoted(&self, most: usize) {
        self.table().most_promoted = most;
    }

    /// For a connection that would only replace datagrams. `None` if the rank has its share of those.
    pub fn try_take_for_promotion(&self, peer: Peer) -> Option<Place> {
        let mut table = self.table();
        (table.holders.len() < table.most_promoted || table.holders.contains_key(&peer))
            .then(|| self.add(&mut table, peer))
    }

    /// Even if the table is full.
    pub fn take(&self, peer: Peer) -> Place {
        self.add(&mut self.table(), peer)
    }

    fn add(&self, table: &mut Table, peer: Peer) -> Place {
        *table.holders.entry(peer).or_default() += 1;
        Place { places: self.clone(), peer }
    }

    fn table(&self) -> MutexGuard<'_, Table> {
        self.0.lock().expect("no thread panics with the lock")
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        if let Entry::Occupied(mut count) = self.places.table().holders.entry(self.peer) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
    }
}
