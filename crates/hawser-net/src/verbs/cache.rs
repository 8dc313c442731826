//! The registration cache: keeps user memory registered for the next transfer, until its pages are unmapped.
//!
//! An entry serves one transfer at a time, so that deregistering after a link fault never takes away the key of
//! another transfer.

use std::ops::Range;

use hawser_sys::unmap_monitor::UnmapMonitor;
use hawser_sys::verbs::Rights;

const MAX_ENTRIES: usize = 256;

/// A registration's device, its rights, and for GPU memory the id of its allocation. That id is never reused, so a
/// GPU entry need not be monitored for unmapping.
pub(super) type Key = (usize, Rights, Option<u64>);

/// Names an entry while its region is lent.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Ticket(u64);

struct Entry<R> {
    ticket: Ticket,
    key: Key,
    pages: Range<usize>,
    /// `None` while it is lent.
    region: Option<R>,
}

pub(super) struct Cache<R> {
    monitor: UnmapMonitor,
    /// The least recently used comes first.
    entries: Vec<Entry<R>>,
    max_bytes: usize,
    tickets: u64,
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start < b.end && b.start < a.end
}

impl<R> Cache<R> {
    pub fn new(monitor: UnmapMonitor, max_bytes: usize) -> Self {
        Self { monitor, entries: Vec::new(), max_bytes, tickets: 0 }
    }

    /// A region that covers `bytes`: a kept one, or one that `register` makes for the pages given to it.
    /// The ticket goes to [`Self::give_back`] when the transfer is over.
    pub fn lend(
        &mut self,
        key: Key,
        bytes: Range<usize>,
        register: impl Fn(&Range<usize>) -> Option<R>,
    ) -> Option<(R, Ticket)> {
        self.drop_changed();
        let serves = |entry: &Entry<R>| {
            entry.region.is_some()
                && entry.key == key
                && entry.pages.start <= bytes.start
                && bytes.end <= entry.pages.end
        };
        if let Some(entry) = self.entries.iter_mut().rfind(|entry| serves(entry)) {
            return Some((entry.region.take()?, entry.ticket));
        }
        let page = rustix::param::page_size();
        let pages = bytes.start / page * page..bytes.end.next_multiple_of(page);
        // Kept regions count against the limit on locked memory, so they make way for one that is needed.
        let region = register(&pages).or_else(|| {
            self.drop_where(|entry| entry.region.is_some());
            register(&pages)
        })?;
        self.tickets += 1;
        let ticket = Ticket(self.tickets);
        if pages.len() <= self.max_bytes && (key.2.is_some() || self.monitor.watch(&pages)) {
            self.entries.push(Entry { ticket, key, pages, region: None });
        }
        Some((region, ticket))
    }

    /// Ends the loan. `region` is `None` if it has been deregistered.
    pub fn give_back(&mut self, ticket: Ticket, region: Option<R>) {
        let Some(index) = self.entries.iter().position(|entry| entry.ticket == ticket) else { return };
        if region.is_none() {
            return self.drop_entry(index);
        }
        self.entries[index].region = region;
        self.entries[index..].rotate_left(1);
        while self.entries.len() > MAX_ENTRIES
            || self.entries.iter().map(|entry| entry.pages.len()).sum::<usize>() > self.max_bytes
        {
            self.drop_entry(0);
        }
    }

    /// Unpins memory that the application has given up.
    pub fn drop_unmapped(&mut self) {
        if self.monitor.has_changes() {
            self.drop_changed();
        }
    }

    /// A device cannot go away while it has regions.
    pub fn forget_device(&mut self, device: usize) {
        self.drop_where(|entry| entry.key.0 == device);
    }

    fn drop_changed(&mut self) {
        let mut changes = Vec::new();
        self.monitor.take_changes(|range| changes.push(range));
        if !changes.is_empty() {
            self.drop_where(|entry| changes.iter().any(|range| overlap(range, &entry.pages)));
        }
    }

    fn drop_where(&mut self, unwanted: impl Fn(&Entry<R>) -> bool) {
        while let Some(index) = self.entries.iter().position(&unwanted) {
            self.drop_entry(index);
        }
    }

    fn drop_entry(&mut self, index: usize) {
        let Entry { pages, key: (.., gpu_allocation), .. } = self.entries.remove(index);
        if gpu_allocation.is_none() && !self.entries.iter().any(|other| overlap(&other.pages, &pages)) {
            self.monitor.unwatch(&pages);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::ptr::null_mut;

    use rustix::mm::{self, Advice, MapFlags, MremapFlags, ProtFlags};

    use super::*;

    const MIB: usize = 1 << 20;
    const READS: Key = (1, Rights::PeerReads, None);

    /// Regions are numbered as they are made.
    struct Fixture {
        cache: Cache<u32>,
        made: Cell<u32>,
    }

    impl Fixture {
        fn new(max_bytes: usize) -> Option<Self> {
            let monitor = UnmapMonitor::start();
            if monitor.is_none() {
                hawser_tests::cannot_run("the registration cache", "it needs userfaultfd, from Linux 5.11");
            }
            Some(Self { cache: Cache::new(monitor?, max_bytes), made: Cell::new(0) })
        }

        fn lend(&mut self, key: Key, start: usize, len: usize) -> (u32, Ticket) {
            self.cache
                .lend(key, start..start + len, |_| Some(self.made.replace(self.made.get() + 1)))
                .unwrap()
        }

        fn transfer(&mut self, start: usize, len: usize) -> u32 {
            let (region, ticket) = self.lend(READS, start, len);
            self.cache.give_back(ticket, Some(region));
            region
        }
    }

    fn map(at: usize, len: usize) -> usize {
        let flags = if at == 0 { MapFlags::PRIVATE } else { MapFlags::PRIVATE | MapFlags::FIXED };
        // SAFETY: a fixed address lies in a mapping that the test has made, and that no reference points into.
        unsafe { mm::mmap_anonymous(at as *mut _, len, ProtFlags::READ | ProtFlags::WRITE, flags) }.unwrap()
            as usize
    }

    #[test]
    fn a_registration_is_reused_only_within_its_pages_and_by_one_transfer_at_a_time() {
        let Some(mut fixture) = Fixture::new(64 * MIB) else { return };
        let start = map(0, 4 * MIB);
        assert_eq!(
            [(start + 8, MIB), (start + 100, 70_000), (start, 2 * MIB)]
                .map(|(at, len)| fixture.transfer(at, len)),
            [0, 0, 1]
        );
        assert_eq!(fixture.lend((1, Rights::DeviceWrites, None), start, MIB).0, 2);
        assert_eq!(fixture.lend((2, Rights::PeerReads, None), start, MIB).0, 3);
        let (_, ticket) = fixture.lend(READS, start, 2 * MIB);
        assert_eq!(fixture.lend(READS, start, 2 * MIB).0, 4);
        fixture.cache.give_back(ticket, None);
        assert_eq!(fixture.transfer(start, 2 * MIB), 5);
    }

    #[test]
    fn every_way_of_replacing_pages_ends_their_registration() {
        // SAFETY: each acts on a mapping of the test's own, which no reference points into.
        let ways: [fn(usize); 4] = unsafe {
            [
                |at| _ = map(at, MIB),
                |at| mm::madvise(at as *mut _, 1, Advice::LinuxDontNeed).unwrap(),
                |at| {
                    _ = mm::mremap_fixed(
                        at as *mut _,
                        MIB,
                        MIB,
                        MremapFlags::MAYMOVE | MremapFlags::DONTUNMAP,
                        map(0, MIB) as *mut _,
                    )
                    .unwrap()
                },
                |at| (0..300).for_each(|_| mm::madvise(at as *mut _, 1, Advice::LinuxDontNeed).unwrap()),
            ]
        };
        let Some(mut fixture) = Fixture::new(64 * MIB) else { return };
        for replace in ways.into_iter().cycle().take(100) {
            let start = map(0, 2 * MIB);
            let before = fixture.transfer(start, 2 * MIB);
            assert_eq!(fixture.transfer(start, 2 * MIB), before);
            // Also while the region is lent for its other half.
            let (region, ticket) = fixture.lend(READS, start, MIB);
            replace(start + MIB);
            fixture.cache.give_back(ticket, Some(region));
            assert_eq!(fixture.transfer(start + MIB, MIB), before + 1);
            // SAFETY: as above.
            unsafe { mm::munmap(start as *mut _, 2 * MIB) }.unwrap();
            fixture.cache.drop_changed();
            assert!(fixture.cache.entries.is_empty());
        }
    }

    #[test]
    fn memory_that_another_process_can_discard_is_never_kept_unlike_that_of_several_private_mappings() {
        let Some(mut fixture) = Fixture::new(64 * MIB) else { return };
        let file =
            std::fs::File::from(rustix::fs::memfd_create("shared", rustix::fs::MemfdFlags::CLOEXEC).unwrap());
        file.set_len(MIB as u64).unwrap();
        let (rights, fixed) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::FIXED);
        // SAFETY: each acts on a mapping of the test's own, which no reference points into.
        let kinds: [(&dyn Fn(*mut _), bool); 4] = unsafe {
            [
                (&|at| _ = mm::mmap(at, MIB, rights, fixed | MapFlags::SHARED, &file, 0).unwrap(), false),
                (&|at| _ = mm::mmap(at, MIB, rights, fixed | MapFlags::PRIVATE, &file, 0).unwrap(), false),
                (&|at| _ = mm::mmap_anonymous(at, MIB, rights, fixed | MapFlags::SHARED).unwrap(), false),
                (&|at| mm::madvise(at, MIB, Advice::LinuxDontDump).unwrap(), true),
            ]
        };
        for (make, is_kept) in kinds {
            for (offset, length) in [(MIB, MIB), (0, 3 * MIB)] {
                let start = map(0, 3 * MIB);
                make((start + MIB) as *mut _);
                let [first, second] = [(); 2].map(|()| fixture.transfer(start + offset, length));
                assert_eq!(first == second, is_kept);
            }
        }
    }

    #[test]
    fn gpu_memory_is_kept_by_its_allocation_and_not_by_its_address() {
        let Some(mut fixture) = Fixture::new(64 * MIB) else { return };
        // Nothing is mapped here, so it could not be watched.
        let regions = [7, 7, 8, 7].map(|allocation| {
            let (region, ticket) = fixture.lend((1, Rights::PeerReads, Some(allocation)), 4096, 4096);
            fixture.cache.give_back(ticket, Some(region));
            region
        });
        assert_eq!(regions, [0, 0, 1, 0]);
    }

    #[test]
    fn the_oldest_entries_make_way_and_a_file_is_never_kept() {
        let Some(mut fixture) = Fixture::new(2 * MIB) else { return };
        let start = map(0, 3 * MIB);
        assert_eq!(
            [0, 1, 0, 2, 0, 1].map(|index| fixture.transfer(start + index * MIB, MIB)),
            [0, 1, 0, 2, 0, 3]
        );
        let file = std::fs::File::open("/bin/sh").unwrap();
        // SAFETY: a new mapping at an address of the kernel's choice.
        let mapped = unsafe { mm::mmap(null_mut(), 4096, ProtFlags::READ, MapFlags::SHARED, &file, 0) }
            .unwrap() as usize;
        assert_ne!(fixture.transfer(mapped, 4096), fixture.transfer(mapped, 4096));
    }
}
