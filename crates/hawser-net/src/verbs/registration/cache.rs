//! The table behind both registration caches: ranges of pages in order, each with a region that transfers share.
//!
//! A transfer holds a count on its region, so an entry can be merged away or dropped at any time, and the region
//! lasts until its last user is done. Under one key no entry contains another, so their starts and ends both rise.

use std::collections::BTreeMap;
use std::io;
use std::ops::Bound::{Excluded, Unbounded};
use std::ops::Range;
use std::sync::Arc;

/// Each entry may split a mapping in three, and a process may have only 65,530 mappings.
const MAX_ENTRIES: usize = 8192;
/// Larger regions are few enough as they are, and registering them again would stall a transfer for milliseconds.
const MAX_MERGED_BYTES: usize = 64 << 20;
const MAX_MERGED_ENTRIES: usize = 32;

struct Entry<R> {
    end: usize,
    last_use: u64,
    region: Arc<R>,
}

pub(super) struct Cache<K, R> {
    /// By key and start.
    entries: BTreeMap<(K, usize), Entry<R>>,
    by_last_use: BTreeMap<u64, (K, usize)>,
    uses: u64,
    bytes: usize,
    max_bytes: usize,
    /// How many bytes were dropped, or never kept, because of `max_bytes`.
    overflow_bytes: usize,
    /// The ranges of the entries that have gone, for the owner to drain.
    pub dropped: Vec<Range<usize>>,
}

/// The whole pages that hold `bytes`.
pub(super) fn pages_of(bytes: &Range<usize>) -> Range<usize> {
    let page = rustix::param::page_size();
    bytes.start / page * page..bytes.end.next_multiple_of(page)
}

pub(super) fn is_out_of_memory(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::OutOfMemory
}

impl<K: Copy + Ord, R> Cache<K, R> {
    pub fn new(max_bytes: usize) -> Self {
        let (entries, by_last_use, dropped) = Default::default();
        Self { entries, by_last_use, uses: 0, bytes: 0, max_bytes, overflow_bytes: 0, dropped }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Whether so much has had to go that registrations must be repeating. One pass over a large buffer is not enough.
    pub fn is_thrashing(&self) -> bool {
        self.overflow_bytes / 16 > self.max_bytes
    }

    pub fn find(&mut self, key: K, bytes: &Range<usize>) -> Option<Arc<R>> {
        let (&place, entry) = self.entries.range_mut((key, 0)..=(key, bytes.start)).next_back()?;
        if entry.end < bytes.end {
            return None;
        }
        if entry.last_use != self.uses {
            self.uses += 1;
            self.by_last_use.remove(&std::mem::replace(&mut entry.last_use, self.uses));
            self.by_last_use.insert(self.uses, place);
        }
        Some(Arc::clone(&entry.region))
    }

    /// Whether so many bytes can be kept at all.
    pub fn admits(&mut self, bytes: usize) -> bool {
        if bytes > self.max_bytes {
            self.overflow_bytes = self.overflow_bytes.saturating_add(bytes);
        }
        bytes <= self.max_bytes
    }

    /// Registers `pages`, which [`Self::find`] has missed and [`Self::admits`], perhaps with those of some neighbours.
    pub fn insert(
        &mut self,
        key: K,
        pages: &Range<usize>,
        mut register: impl FnMut(&Range<usize>) -> io::Result<R>,
    ) -> io::Result<Arc<R>> {
        let merged = self.merged(key, pages);
        if merged != *pages {
            self.make_way(key, &merged);
            // A neighbour's pages may have become read-only, or may not fit.
            if let Ok(region) = register(&merged) {
                return Ok(self.add(key, &merged, region));
            }
        }
        self.make_way(key, pages);
        let region = self.evict_until(pages.len(), || register(pages))?;
        Ok(self.add(key, pages, region))
    }

    /// `pages`, and the entries that touch them and are worth merging. Merging registers their pages again, so
    /// that of every neighbour would cost time in the square of a buffer's blocks. An entry is taken only if it
    /// grows by two thirds, or is no larger than `pages`: so each page is registered a logarithmic number of times.
    fn merged(&self, key: K, pages: &Range<usize>) -> Range<usize> {
        let range = |(&(_, start), entry): (&(K, usize), &Entry<R>)| start..entry.end;
        let mut below = self.entries.range((key, 0)..(key, pages.start)).rev().map(range).peekable();
        let mut above = self.entries.range((key, pages.start)..=(key, usize::MAX)).map(range).peekable();
        let most_bytes =
            MAX_MERGED_BYTES.min(self.max_bytes / 8).max(pages.len() / 8 * 9).min(self.max_bytes);
        let (mut best, mut union, mut largest) = (pages.clone(), pages.clone(), 0);
        for _ in 0..MAX_MERGED_ENTRIES {
            let lower = below.peek().filter(|entry| entry.end >= union.start).map(Range::len);
            let upper = above.peek().filter(|entry| entry.start <= union.end).map(Range::len);
            let smaller = match (lower, upper) {
                (Some(lower), upper) if upper.is_none_or(|upper| lower <= upper) => below.next(),
                (_, upper) => upper.and_then(|_| above.next()),
            };
            let Some(entry) = smaller else { break };
            (union, largest) =
                (union.start.min(entry.start)..union.end.max(entry.end), largest.max(entry.len()));
            if union.len() > most_bytes {
                break;
            }
            if largest <= union.len() / 5 * 3 || union.len() <= 2 * pages.len() {
                best = union.clone();
            }
        }
        best
    }

    /// Drops the entries that `pages` contain, and the least recently used ones that leave them no room.
    fn make_way(&mut self, key: K, pages: &Range<usize>) {
        while let Some((&place, entry)) = self.entries.range((key, pages.start)..(key, pages.end)).next()
            && entry.end <= pages.end
        {
            self.remove(place);
        }
        while (self.entries.len() >= MAX_ENTRIES || self.bytes + pages.len() > self.max_bytes)
            && let Some((_, &place)) = self.by_last_use.first_key_value()
        {
            let is_for_bytes = self.entries.len() < MAX_ENTRIES;
            self.overflow_bytes += self.remove(place) * usize::from(is_for_bytes);
        }
    }

    fn add(&mut self, key: K, pages: &Range<usize>, region: R) -> Arc<R> {
        let region = Arc::new(region);
        self.uses += 1;
        self.bytes += pages.len();
        self.by_last_use.insert(self.uses, (key, pages.start));
        let entry = Entry { end: pages.end, last_use: self.uses, region: Arc::clone(&region) };
        self.entries.insert((key, pages.start), entry);
        region
    }

    /// Returns the entry's length.
    fn remove(&mut self, place: (K, usize)) -> usize {
        let entry = self.entries.remove(&place).expect("only listed entries are removed");
        self.by_last_use.remove(&entry.last_use);
        self.bytes -= entry.end - place.1;
        self.dropped.push(place.1..entry.end);
        entry.end - place.1
    }

    /// Repeats an `attempt` that needs about so many `bytes` for as long as it lacks memory and idle regions can go.
    pub fn evict_until<T>(
        &mut self,
        mut bytes: usize,
        mut attempt: impl FnMut() -> io::Result<T>,
    ) -> io::Result<T> {
        loop {
            match attempt() {
                Err(error) if is_out_of_memory(&error) && self.evict(bytes) => {
                    bytes = bytes.saturating_mul(2)
                }
                outcome => return outcome,
            }
        }
    }

    /// Deregisters at least so many bytes that no transfer uses, or all there are. False if there are none.
    pub fn evict(&mut self, bytes: usize) -> bool {
        let (mut freed, mut from) = (0, 0);
        let is_idle = |entry: &Entry<R>| Arc::strong_count(&entry.region) == 1;
        while freed < bytes.max(1)
            && let Some((&last_use, &place)) =
                self.by_last_use.range(from..).find(|(_, place)| is_idle(&self.entries[place]))
        {
            (freed, from) = (freed + self.remove(place), last_use);
        }
        freed > 0
    }

    fn keys(&self) -> impl Iterator<Item = K> {
        let after = |key: &K| self.entries.range((Excluded((*key, usize::MAX)), Unbounded)).next();
        let first = self.entries.first_key_value().map(|(place, _)| place.0);
        std::iter::successors(first, move |key| after(key).map(|(place, _)| place.0))
    }

    /// The entries under any key that share a byte with `range`.
    fn overlapping(&self, range: &Range<usize>) -> impl Iterator<Item = (K, Range<usize>)> {
        self.keys().flat_map(move |key| {
            let from_last = self.entries.range((key, 0)..(key, range.end)).rev();
            from_last
                .map(move |(place, entry)| (key, place.1..entry.end))
                .take_while(|(_, own)| own.end > range.start)
        })
    }

    pub fn remove_overlapping(&mut self, range: &Range<usize>) {
        for (key, entry) in Vec::from_iter(self.overlapping(range)) {
            self.remove((key, entry.start));
        }
    }

    pub fn remove_keys(&mut self, is_unwanted: impl Fn(&K) -> bool) {
        for key in Vec::from_iter(self.keys().filter(is_unwanted)) {
            while let Some((&place, _)) = self.entries.range((key, 0)..=(key, usize::MAX)).next() {
                self.remove(place);
            }
        }
    }

    /// The parts of `range` that no entry holds.
    pub fn gaps(&self, range: &Range<usize>) -> Vec<Range<usize>> {
        let mut held = Vec::from_iter(self.overlapping(range).map(|(_, entry)| entry));
        held.sort_unstable_by_key(|entry| entry.start);
        let (mut gaps, mut next) = (Vec::new(), range.start);
        for entry in held.into_iter().chain(std::iter::once(range.end..range.end)) {
            if next < entry.start {
                gaps.push(next..entry.start);
            }
            next = next.max(entry.end);
        }
        gaps
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::rc::Rc;

    use super::*;

    const KIB: usize = 1 << 10;
    const MIB: usize = 1 << 20;

    /// Counts as an adapter does: every region is charged in full, however they overlap.
    #[derive(Default)]
    struct Adapter {
        calls: Cell<usize>,
        ever_pinned: Cell<usize>,
        pinned: Cell<usize>,
        limit: Option<usize>,
    }

    struct Region(Range<usize>, Rc<Adapter>);

    impl Drop for Region {
        fn drop(&mut self) {
            self.1.pinned.update(|bytes| bytes - self.0.len());
        }
    }

    struct Fixture(Cache<u8, Region>, Rc<Adapter>);

    impl Fixture {
        fn new(max_bytes: usize, limit: Option<usize>) -> Self {
            Self(Cache::new(max_bytes), Rc::new(Adapter { limit, ..Adapter::default() }))
        }

        fn try_lend(&mut self, key: u8, start: usize, length: usize) -> io::Result<Arc<Region>> {
            let (Self(cache, adapter), bytes) = (self, start..start + length);
            let register = |pages: &Range<usize>| {
                adapter.calls.update(|calls| calls + 1);
                if adapter.limit.is_some_and(|limit| adapter.pinned.get() + pages.len() > limit) {
                    return Err(rustix::io::Errno::NOMEM.into());
                }
                adapter.pinned.update(|bytes| bytes + pages.len());
                adapter.ever_pinned.update(|bytes| bytes + pages.len());
                Ok(Region(pages.clone(), Rc::clone(adapter)))
            };
            let region =
                cache.find(key, &bytes).map_or_else(|| cache.insert(key, &pages_of(&bytes), register), Ok)?;
            assert!(region.0.start <= bytes.start && bytes.end <= region.0.end);
            Ok(region)
        }

        fn lend(&mut self, start: usize, length: usize) -> Arc<Region> {
            self.try_lend(0, start, length).unwrap()
        }
    }

    #[test]
    fn transfers_share_a_region_and_one_that_is_merged_away_lasts_until_its_last_user_is_done() {
        let mut fixture = Fixture::new(usize::MAX, None);
        let users = [(0, MIB), (8, 70_000), (0, MIB)].map(|(start, length)| fixture.lend(start, length));
        assert_eq!(fixture.1.calls.get(), 1);
        assert_eq!(fixture.lend(MIB, MIB).0, 0..2 * MIB);
        assert_eq!((fixture.lend(8, 8).0.clone(), fixture.1.pinned.get()), (0..2 * MIB, 3 * MIB));
        drop(users);
        assert_eq!(fixture.1.pinned.get(), 2 * MIB);
        assert_eq!(fixture.try_lend(1, 0, MIB).unwrap().0, 0..MIB);
    }

    #[test]
    fn thousands_of_blocks_in_any_order_end_as_few_regions_without_being_pinned_over_and_over() {
        const BLOCKS: usize = 4000;
        const BLOCK: usize = 64 * KIB + 24;
        let mut shuffled = Vec::from_iter(0..BLOCKS);
        fastrand::Rng::with_seed(1).shuffle(&mut shuffled);
        let orders: [&dyn Fn(usize) -> usize; 4] = [
            &|step| (step + 1234) % BLOCKS,
            &|step| BLOCKS - 1 - step,
            &|step| step * 2 % BLOCKS + step * 2 / BLOCKS,
            &|step| shuffled[step],
        ];
        for order in orders {
            let mut fixture = Fixture::new(usize::MAX, None);
            for _pass in 0..2 {
                let all = Vec::from_iter((0..BLOCKS).map(|step| fixture.lend(order(step) * BLOCK, BLOCK)));
                drop(all);
            }
            let (regions, times) = (fixture.0.entries.len(), fixture.1.ever_pinned.get() / (BLOCKS * BLOCK));
            assert!(
                fixture.1.calls.get() <= BLOCKS && regions <= 40 && times <= 8,
                "{regions} regions, {times} times"
            );
        }
    }

    #[test]
    fn a_buffer_that_grows_or_slides_does_not_pile_up_regions() {
        let mut fixture = Fixture::new(usize::MAX, None);
        (1..=100).for_each(|step| drop(fixture.lend(0, step * MIB)));
        assert_eq!(fixture.1.pinned.get(), 100 * MIB);
        let mut fixture = Fixture::new(usize::MAX, None);
        (0..500).for_each(|step| drop(fixture.lend(step * 64 * KIB, MIB)));
        assert!(fixture.1.pinned.get() < 40 * MIB, "{}", fixture.1.pinned.get());
    }

    #[test]
    fn the_least_recently_used_entry_makes_way_and_only_doing_so_again_and_again_is_thrashing() {
        let mut fixture = Fixture::new(2 * MIB, None);
        let calls = [0, 1, 0, 2, 0, 1].map(|index| (fixture.lend(index * 2 * MIB, MIB).1.calls).get());
        assert_eq!((calls, fixture.0.is_thrashing()), ([1, 2, 2, 3, 3, 4], false));
        (0..50).for_each(|step| drop(fixture.lend(step % 3 * 2 * MIB, MIB)));
        assert!(fixture.0.is_thrashing());
        let mut fixture = Fixture::new(usize::MAX, None);
        (0..2 * MAX_ENTRIES).for_each(|index| drop(fixture.lend(index * MIB, 1)));
        assert_eq!(fixture.0.entries.len(), MAX_ENTRIES);
    }

    #[test]
    fn want_of_memory_evicts_only_idle_regions_and_no_more_than_it_must() {
        let mut fixture = Fixture::new(usize::MAX, Some(4 * MIB));
        let busy = fixture.lend(0, MIB);
        (1..=4).for_each(|index| drop(fixture.lend(index * 2 * MIB, MIB)));
        let kept =
            [0, 1, 2, 3, 4].map(|index| fixture.0.find(0, &(index * 2 * MIB..index * 2 * MIB + 1)).is_some());
        assert_eq!(kept, [true, false, true, true, true]);
        assert!(fixture.try_lend(0, 100 * MIB, 4 * MIB).is_err());
        assert!(Arc::ptr_eq(&busy, &fixture.lend(0, MIB)));
    }

    #[test]
    fn random_use_agrees_with_a_plain_list() {
        let (mut random, page) = (fastrand::Rng::with_seed(2), rustix::param::page_size());
        let mut fixture = Fixture::new(400 * page, None);
        for _ in 0..5000 {
            let (key, start, length) =
                (random.u8(..3), random.usize(..300 * page), random.usize(1..12 * page));
            let list = |cache: &Cache<u8, Region>| {
                Vec::from_iter(cache.entries.iter().map(|(place, entry)| (place.0, entry.region.0.clone())))
            };
            let (bytes, before, calls) = (start..start + length, list(&fixture.0), fixture.1.calls.get());
            if random.u8(..8) == 0 {
                fixture.0.remove_overlapping(&bytes);
                let is_apart =
                    |(_, own): &(u8, Range<usize>)| own.end <= bytes.start || bytes.end <= own.start;
                assert_eq!(list(&fixture.0), Vec::from_iter(before.into_iter().filter(is_apart)));
            } else {
                let gaps = fixture.0.gaps(&pages_of(&bytes));
                for at in pages_of(&bytes).step_by(page) {
                    assert_ne!(
                        gaps.iter().any(|gap| gap.contains(&at)),
                        before.iter().any(|own| own.1.contains(&at))
                    );
                }
                let is_kept =
                    before.iter().any(|own| own.0 == key && own.1.start <= start && bytes.end <= own.1.end);
                fixture.try_lend(key, start, length).unwrap();
                assert_eq!(fixture.1.calls.get() == calls, is_kept);
            }
            assert!(fixture.0.bytes() == fixture.1.pinned.get() && fixture.0.bytes() <= 400 * page);
        }
    }
}
