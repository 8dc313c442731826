//! A queue of entries with a source and a tag, searched in constant time at any depth.
//!
//! In-order traffic matches near the head and never hashes. The first search that runs long builds an
//! index for its kind of pattern, which is kept up until the queue is next empty or outgrows it.
//! An index is a hash table whose buckets are chains through the entries themselves, oldest first.

const NONE: u32 = u32::MAX;
/// Entries that a search looks at before it turns to an index.
const SCAN_LIMIT: usize = 8;
/// An emptied queue that had grown beyond this gives its memory back.
const KEPT_ENTRIES: usize = 1 << 16;

/// A source and a tag in one word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Key(u64);

/// The halves of a key that a search compares: a chain links the entries that agree on them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum By {
    Arrival,
    Source,
    Tag,
    Both,
}

impl Key {
    #[inline(always)]
    pub fn new(source: i32, tag: i32) -> Self {
        Self(u64::from(source as u32) << 32 | u64::from(tag as u32))
    }

    #[inline(always)]
    pub fn source_and_tag(self) -> (i32, i32) {
        ((self.0 >> 32) as i32, self.0 as i32)
    }

    #[inline(always)]
    pub fn only(self, by: By) -> Self {
        Self(self.0 & [0, !0 << 32, !0 >> 32, !0][by as usize])
    }

    /// Neighbouring tags get neighbouring buckets, which keeps them in cache, and all else is scattered.
    #[inline(always)]
    fn bucket(self, by: By, buckets: usize) -> usize {
        let Self(key) = self.only(by);
        let mixed = u128::from(key >> 3) * 0x9e37_79b9_7f4a_7c15;
        ((mixed >> 64) as u64 ^ mixed as u64 ^ key & 7) as usize & buckets.wrapping_sub(1)
    }
}

/// An entry's neighbours; or, for a chain, its last and first entries.
#[derive(Clone, Copy)]
struct Link {
    previous: u32,
    next: u32,
}

const UNLINKED: Link = Link { previous: NONE, next: NONE };

struct Node<T> {
    key: Key,
    links: [Link; 4],
    value: Option<T>,
}

/// Where an entry is, until it is removed.
#[derive(Clone, Copy, Debug, Default)]
pub struct Place(u32);

pub(super) struct Queue<T> {
    nodes: Vec<Node<T>>,
    /// Free nodes, chained by their arrival links.
    free: u32,
    arrivals: Link,
    /// A bit per [`By`] whose index is kept up.
    indexed: u8,
    /// Each is empty, or a power of two long.
    indexes: [Vec<Link>; 3],
}

impl<T> Default for Queue<T> {
    fn default() -> Self {
        Self { nodes: Vec::new(), free: NONE, arrivals: UNLINKED, indexed: 0, indexes: Default::default() }
    }
}

#[inline(always)]
fn append<T>(nodes: &mut [Node<T>], chain: &mut Link, by: By, at: u32) {
    nodes[at as usize].links[by as usize] = Link { previous: chain.previous, next: NONE };
    match nodes.get_mut(chain.previous as usize) {
        Some(last) => last.links[by as usize].next = at,
        None => chain.next = at,
    }
    chain.previous = at;
}

#[inline(always)]
fn unlink<T>(nodes: &mut [Node<T>], chain: &mut Link, by: By, at: u32) {
    let Link { previous, next } = nodes[at as usize].links[by as usize];
    nodes.get_mut(previous as usize).map_or(&mut *chain, |node| &mut node.links[by as usize]).next = next;
    nodes.get_mut(next as usize).map_or(chain, |node| &mut node.links[by as usize]).previous = previous;
}

impl<T> Queue<T> {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.arrivals.next == NONE
    }

    #[inline(always)]
    pub fn push(&mut self, key: Key, value: T) -> Place {
        let mut at = self.free;
        match self.nodes.get_mut(at as usize) {
            Some(node) => (self.free, node.key, node.value) = (node.links[0].next, key, Some(value)),
            None => at = self.grow(key, value),
        }
        append(&mut self.nodes, &mut self.arrivals, By::Arrival, at);
        if self.indexed != 0 {
            self.for_each_index(at, append);
        }
        Place(at)
    }

    #[inline(never)]
    fn grow(&mut self, key: Key, value: T) -> u32 {
        if self.nodes.len().is_power_of_two() {
            (self.indexed, self.indexes) = Default::default();
        }
        self.nodes.push(Node { key, links: [UNLINKED; 4], value: Some(value) });
        u32::try_from(self.nodes.len() - 1).expect("fewer than 2^32 entries")
    }

    #[inline(always)]
    pub fn get(&self, place: Place) -> (Key, &T) {
        let node = &self.nodes[place.0 as usize];
        (node.key, node.value.as_ref().expect("a place holds an entry"))
    }

    /// For a place whose entry may have been removed since.
    pub fn occupant(&self, place: Place) -> Option<&T> {
        self.nodes.get(place.0 as usize)?.value.as_ref()
    }

    #[inline(always)]
    pub fn remove(&mut self, Place(at): Place) -> (Key, T) {
        unlink(&mut self.nodes, &mut self.arrivals, By::Arrival, at);
        let node = &mut self.nodes[at as usize];
        let entry = (node.key, node.value.take().expect("a place holds an entry"));
        (node.links[0].next, self.free) = (self.free, at);
        if self.indexed != 0 {
            self.for_each_index(at, unlink);
        }
        if self.is_empty() {
            self.indexed = 0;
            if self.nodes.len() > KEPT_ENTRIES {
                self.shrink();
            }
        }
        entry
    }

    #[cold]
    #[inline(never)]
    fn shrink(&mut self) {
        *self = Self::default();
    }

    /// The oldest entry that `wanted` accepts, if a short scan settles it.
    #[inline(always)]
    pub fn scan(&self, wanted: impl Fn(Key) -> bool) -> Option<Option<Place>> {
        let mut at = self.arrivals.next;
        // Once scans have run long, only the head is worth a look.
        for _ in 0..if self.indexed == 0 { SCAN_LIMIT } else { 1 } {
            let Some(node) = self.nodes.get(at as usize) else { return Some(None) };
            if wanted(node.key) {
                return Some(Some(Place(at)));
            }
            at = node.links[0].next;
        }
        None
    }

    /// The entries that agree with `key`, oldest first.
    #[inline(always)]
    pub fn chain(&mut self, by: By, key: Key) -> impl Iterator<Item = (Place, &T)> {
        if by != By::Arrival && self.indexed & 1 << by as u8 == 0 {
            self.build_index(by);
        }
        let mut at = match by {
            By::Arrival => self.arrivals.next,
            _ => {
                let index = &self.indexes[by as usize - 1];
                index.get(key.bucket(by, index.len())).map_or(NONE, |chain| chain.next)
            }
        };
        let nodes = &self.nodes;
        std::iter::from_fn(move || {
            loop {
                let (place, node) = (Place(at), nodes.get(at as usize)?);
                at = node.links[by as usize].next;
                if node.key.only(by) == key.only(by) {
                    return Some((place, node.value.as_ref()?));
                }
            }
        })
    }

    #[inline(never)]
    fn build_index(&mut self, by: By) {
        let (mut at, index) = (self.arrivals.next, &mut self.indexes[by as usize - 1]);
        while let Some(&Node { key, links, .. }) = self.nodes.get(at as usize) {
            let buckets = 2 * self.nodes.len().next_power_of_two();
            index.resize(buckets, UNLINKED);
            append(&mut self.nodes, &mut index[key.bucket(by, buckets)], by, at);
            self.indexed |= 1 << by as u8;
            at = links[0].next;
        }
    }

    #[inline(always)]
    fn for_each_index(&mut self, at: u32, change: impl Fn(&mut [Node<T>], &mut Link, By, u32)) {
        let key = self.nodes[at as usize].key;
        for (by, index) in [By::Source, By::Tag, By::Both].into_iter().zip(&mut self.indexes) {
            if self.indexed & 1 << by as u8 != 0 {
                let bucket = key.bucket(by, index.len());
                change(&mut self.nodes, &mut index[bucket], by, at);
            }
        }
    }
}
