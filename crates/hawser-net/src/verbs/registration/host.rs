//! The cache for host memory, which keeps a registration until its pages are unmapped, moved or discarded.
//!
//! Every page of every entry is watched, without a break, from before it is first registered. An entry takes in
//! only the pages of a transfer and those of other entries. Any others might be in the middle of being discarded,
//! which the kernel announces beforehand and not afterwards.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use hawser_sys::unmap_monitor::UnmapMonitor;
use hawser_sys::verbs::Rights;

use super::cache::{Cache, pages_of};
use super::{DeviceId, Loan};

/// Enough for a send and a receive at once, each of which may be registered for several rails.
const RECENT_BUFFERS: usize = 4;

pub(super) struct HostCache<R> {
    monitor: UnmapMonitor,
    cache: Cache<(DeviceId, Rights), R>,
    /// The latest buffers for which the monitor has settled, each with a count of its loans.
    recent: [(Range<usize>, Arc<()>); RECENT_BUFFERS],
}

impl<R> HostCache<R> {
    pub fn new(monitor: UnmapMonitor, max_bytes: usize) -> Self {
        Self { monitor, cache: Cache::new(max_bytes), recent: Default::default() }
    }

    /// A region that covers `bytes`. `None` if they cannot be kept, and so must be registered on their own.
    pub fn lend(
        &mut self,
        key: (DeviceId, Rights),
        bytes: &Range<usize>,
        register: impl FnMut(&Range<usize>) -> io::Result<R>,
    ) -> Option<io::Result<Loan<R>>> {
        let buffer = self.settle_for(bytes);
        self.drop_unmapped();
        let _buffer = Some(buffer?);
        if let Some(region) = self.cache.find(key, bytes) {
            return Some(Ok(Loan { region, _buffer }));
        }
        let pages = pages_of(bytes);
        if !self.cache.admits(pages.len()) || !self.monitor.watch(&pages) {
            return None;
        }
        let outcome = self.cache.insert(key, &pages, register);
        self.cache.dropped.extend(outcome.is_err().then_some(pages));
        self.unwatch_dropped();
        Some(outcome.map(|region| Loan { region, _buffer }))
    }

    /// Makes sure that the monitor has every change to `bytes`. That takes a system call, unless the same buffer is
    /// lent already: then it was settled for that loan, and cannot have been unmapped since.
    fn settle_for(&mut self, bytes: &Range<usize>) -> Option<Arc<()>> {
        let is_lent = |loans: &Arc<()>| Arc::strong_count(loans) > 1;
        if let Some((_, loans)) = self.recent.iter().find(|(buffer, loans)| buffer == bytes && is_lent(loans))
        {
            return Some(Arc::clone(loans));
        }
        self.monitor.settle().then_some(())?;
        self.recent.rotate_right(1);
        let (buffer, loans) = &mut self.recent[0];
        if is_lent(loans) {
            *loans = Arc::default();
        }
        *buffer = bytes.clone();
        Some(Arc::clone(loans))
    }

    pub fn bytes(&self) -> usize {
        self.cache.bytes()
    }

    pub fn is_thrashing(&self) -> bool {
        self.cache.is_thrashing()
    }

    /// As [`Cache::evict`].
    pub fn evict(&mut self, bytes: usize) -> bool {
        let any = self.cache.evict(bytes);
        self.unwatch_dropped();
        any
    }

    /// Unpins memory that the application has given up. With none it makes no system call.
    pub fn drop_unmapped(&mut self) {
        self.monitor.take_changes(|range| self.cache.remove_overlapping(&range));
        self.unwatch_dropped();
    }

    /// A device cannot go away while it has regions.
    pub fn forget_device(&mut self, device: DeviceId) {
        self.cache.remove_keys(|key| key.0 == device);
        self.unwatch_dropped();
    }

    fn unwatch_dropped(&mut self) {
        while let Some(pages) = self.cache.dropped.pop() {
            self.cache.gaps(&pages).iter().for_each(|gap| self.monitor.unwatch(gap));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::ptr::null_mut;
    use std::sync::atomic::{AtomicBool, Ordering};

    use rustix::mm::{self, Advice, MapFlags, MremapFlags, ProtFlags};

    use super::*;

    const MIB: usize = 1 << 20;

    /// Regions are numbered as they are made.
    struct Fixture {
        host: HostCache<u32>,
        made: u32,
    }

    impl Fixture {
        fn new() -> Option<Self> {
            let monitor = UnmapMonitor::start();
            if monitor.is_none() {
                hawser_tests::cannot_run(
                    "the registration cache",
                    "it needs userfaultfd with write protection",
                );
            }
            Some(Self { host: HostCache::new(monitor?, 1 << 30), made: 0 })
        }

        fn lend(&mut self, device: DeviceId, start: usize, length: usize) -> Option<Loan<u32>> {
            let register = |_: &Range<usize>| {
                self.made += 1;
                Ok(self.made)
            };
            self.host
                .lend((device, Rights::PeerReads), &(start..start + length), register)
                .map(Result::unwrap)
        }

        fn transfer(&mut self, start: usize, length: usize) -> u32 {
            *self.lend(1, start, length).unwrap().region
        }
    }

    fn map(at: usize, length: usize) -> usize {
        let flags = if at == 0 { MapFlags::PRIVATE } else { MapFlags::PRIVATE | MapFlags::FIXED };
        // SAFETY: a fixed address lies in a mapping that the test has made, and that no reference points into.
        unsafe { mm::mmap_anonymous(at as *mut _, length, ProtFlags::READ | ProtFlags::WRITE, flags) }
            .unwrap() as usize
    }

    fn discard(at: usize) {
        // SAFETY: it acts on a mapping of the test's own, which no reference points into.
        unsafe { mm::madvise(at as *mut _, 1, Advice::LinuxDontNeed) }.unwrap();
    }

    #[test]
    fn every_way_of_replacing_pages_ends_their_registration_also_after_a_merge_and_while_it_is_lent() {
        let flags = MremapFlags::MAYMOVE | MremapFlags::DONTUNMAP;
        // SAFETY: it acts on mappings of the test's own, which no reference points into.
        let remap = |at| unsafe { mm::mremap_fixed(at as *mut _, MIB, MIB, flags, map(0, MIB) as *mut _) };
        let ways: [&dyn Fn(usize); 4] = [
            &|at| _ = map(at, MIB),
            &discard,
            &|at| _ = remap(at).unwrap(),
            // More changes than the monitor can hold.
            &|at| [at].into_iter().chain([at - MIB; 300]).for_each(discard),
        ];
        let Some(mut fixture) = Fixture::new() else { return };
        for replace in ways.into_iter().cycle().take(100) {
            let start = map(0, 2 * MIB);
            fixture.transfer(start + MIB, MIB);
            let lent = fixture.lend(1, start, MIB).unwrap();
            assert_eq!(fixture.transfer(start, 2 * MIB), *lent.region);
            replace(start + MIB);
            assert_eq!(fixture.transfer(start + MIB, MIB), *lent.region + 1);
            // SAFETY: as above.
            unsafe { mm::munmap(start as *mut _, 2 * MIB) }.unwrap();
            assert!(fixture.host.monitor.settle());
            fixture.host.drop_unmapped();
            assert_eq!(fixture.host.bytes(), 0);
        }
    }

    #[test]
    fn only_a_buffer_that_is_still_lent_spares_the_system_call() {
        let Some(mut fixture) = Fixture::new() else { return };
        let start = map(0, 2 * MIB);
        let counted_with = |one: &Loan<u32>, other: &Loan<u32>| {
            Arc::ptr_eq(one._buffer.as_ref().unwrap(), other._buffer.as_ref().unwrap())
        };
        let whole = fixture.lend(1, start, 2 * MIB).unwrap();
        assert!(counted_with(&whole, &fixture.lend(2, start, 2 * MIB).unwrap()));
        // These outlive the loan of the whole, and must not vouch for the rest of it.
        let parts = Vec::from_iter((1..10).map(|length| fixture.lend(1, start, length).unwrap()));
        assert!(parts.iter().all(|part| !counted_with(&whole, part)));
    }

    #[test]
    fn pages_stay_watched_for_one_device_when_another_lets_them_go() {
        let Some(mut fixture) = Fixture::new() else { return };
        let start = map(0, 3 * MIB);
        let before = fixture.transfer(start + MIB, MIB);
        fixture.lend(2, start, 3 * MIB);
        fixture.host.forget_device(2);
        assert_eq!(fixture.transfer(start + MIB, MIB), before);
        discard(start + MIB);
        assert_ne!(fixture.transfer(start + MIB, MIB), before);
    }

    #[test]
    fn another_thread_that_keeps_discarding_its_own_memory_does_not_empty_the_cache() {
        let Some(mut fixture) = Fixture::new() else { return };
        let (start, is_over) = (map(0, 3 * MIB), AtomicBool::new(false));
        let kept = fixture.transfer(start, MIB);
        // Still watched, but no entry: all its changes are reported.
        assert!(fixture.host.monitor.watch(&(start + 2 * MIB..start + 3 * MIB)));
        std::thread::scope(|scope| {
            scope.spawn(|| {
                (0..200).for_each(|_| discard(start + 2 * MIB));
                // Relaxed: it carries no data.
                is_over.store(true, Ordering::Relaxed);
            });
            while !is_over.load(Ordering::Relaxed) {
                assert!(fixture.lend(1, start, MIB).is_none_or(|loan| *loan.region == kept));
            }
        });
        assert_eq!(fixture.transfer(start, MIB), kept);
    }

    #[test]
    fn memory_that_another_process_can_discard_is_never_kept_unlike_that_of_several_private_mappings() {
        let Some(mut fixture) = Fixture::new() else { return };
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
                assert_eq!(fixture.lend(1, start + offset, length).is_some(), is_kept);
            }
        }
        let file = std::fs::File::open("/bin/sh").unwrap();
        // SAFETY: a new mapping at an address of the kernel's choice.
        let mapped = unsafe { mm::mmap(null_mut(), 4096, ProtFlags::READ, MapFlags::SHARED, &file, 0) };
        assert!(fixture.lend(1, mapped.unwrap() as usize, 4096).is_none());
    }
}
