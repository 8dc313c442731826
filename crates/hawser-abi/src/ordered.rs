//! A map that keeps the order of insertion, with no operation that takes linear time each time it is repeated.

use std::borrow::Borrow;
use std::collections::BTreeMap;

#[derive(Clone)]
pub struct Ordered<K, V> {
    numbers: BTreeMap<K, u64>,
    entries: BTreeMap<u64, (K, V)>,
    /// The position and number of the entry that was last asked for by position.
    cursor: Option<(usize, u64)>,
}

impl<K, V> Default for Ordered<K, V> {
    fn default() -> Self {
        Self { numbers: BTreeMap::new(), entries: BTreeMap::new(), cursor: None }
    }
}

impl<K: Ord + Clone, V> Ordered<K, V> {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn values(&self) -> impl DoubleEndedIterator<Item = &V> {
        self.entries.values().map(|(_, value)| value)
    }

    pub fn get<Q: Ord + ?Sized>(&self, key: &Q) -> Option<&V>
    where
        K: Borrow<Q>,
    {
        Some(&self.entries[self.numbers.get(key)?].1)
    }

    /// A key that is there keeps its place.
    pub fn insert(&mut self, key: K, value: V) -> Option<V> {
        let next = self.entries.last_key_value().map_or(0, |(last, _)| last + 1);
        let number = *self.numbers.entry(key.clone()).or_insert(next);
        self.entries.insert(number, (key, value)).map(|(_, old)| old)
    }

    pub fn remove<Q: Ord + ?Sized>(&mut self, key: &Q) -> Option<V>
    where
        K: Borrow<Q>,
    {
        let number = self.numbers.remove(key)?;
        let (_, value) = self.entries.remove(&number)?;
        self.cursor = self.cursor.and_then(|(position, at)| match at.cmp(&number) {
            std::cmp::Ordering::Less => Some((position, at)),
            std::cmp::Ordering::Equal => Some((position, *self.entries.range(at..).next()?.0)),
            std::cmp::Ordering::Greater => Some((position - 1, at)),
        });
        Some(value)
    }

    /// Walks from the nearest of both ends and the last answer.
    pub fn nth_key(&mut self, wanted: usize) -> Option<&K> {
        let last = self.len().checked_sub(1).filter(|&last| wanted <= last)?;
        let starts = [(0, 0), (last, u64::MAX)].into_iter().chain(self.cursor);
        let (position, at) = starts.min_by_key(|(position, _)| position.abs_diff(wanted))?;
        let (&number, (key, _)) = match wanted.checked_sub(position).filter(|_| at != u64::MAX) {
            Some(ahead) => self.entries.range(at..).nth(ahead)?,
            None => self.entries.range(..=at).nth_back(position - wanted)?,
        };
        self.cursor = Some((wanted, number));
        Some(key)
    }
}
