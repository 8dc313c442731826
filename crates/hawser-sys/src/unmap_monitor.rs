//! Learns from the kernel when memory is unmapped, moved or discarded, with no hook in `malloc` or `mmap`.
//!
//! Ranges are registered with `userfaultfd` for write protection, which is never turned on, so no access
//! ever faults. The thread that changes a watched range is held until the event has been read. It may hold
//! the allocator's lock meanwhile, so the reading thread never allocates and takes no lock.
//!
//! Registering for missing pages, which more kernels allow, would not do. Without privilege a system call that
//! touches such a page fails, and a watched mapping gains them with no event when `mremap` grows it in place.

use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};

use crate::shared_heap;

const USER_MODE_ONLY: i32 = 1;
const API_VERSION: u64 = 0xAA;
/// Events for `mremap`, `madvise` and `munmap`.
const FEATURES: u64 = 1 << 2 | 1 << 3 | 1 << 6;
const UFFDIO_API: u32 = 0xC018_AA3F;
const UFFDIO_REGISTER: u32 = 0xC020_AA00;
const UFFDIO_UNREGISTER: u32 = 0x8010_AA01;
const UFFDIO_WRITEPROTECT: u32 = 0xC018_AA06;
const UFFDIO_CONTINUE: u32 = 0xC020_AA07;
const MODE_WRITE_PROTECT: u64 = 2;
/// Absent for huge-page files, which `shmdt` can take away with no event.
const OFFERS_ZERO_PAGES: u64 = 1 << 4;
const EVENT_REMAP: u8 = 0x14;
const CHANGES: usize = 256;
/// How often to let the threads run that a change is waiting for.
const MOST_YIELDS: usize = 16;

struct Shared {
    fd: OwnedFd,
    /// Raised before a read, which lets the changing thread go on, and lowered once the change is recorded.
    reading: AtomicBool,
    changes: [[AtomicUsize; 2]; CHANGES],
    recorded: AtomicUsize,
}

/// Its thread lasts as long as the process, so make one.
pub struct UnmapMonitor {
    shared: Arc<Shared>,
    taken: usize,
    heap_releases: usize,
}

impl Shared {
    fn request<const N: usize>(&self, request: u32, mut words: [u64; N]) -> std::io::Result<[u64; N]> {
        // SAFETY: each request's structure is the `N` words that its caller passes.
        match unsafe { libc::ioctl(self.fd.as_raw_fd(), request as _, words.as_mut_ptr()) } {
            0 => Ok(words),
            _ => Err(std::io::Error::last_os_error()),
        }
    }

    /// Tries a page that is never unmapped, since no thread reads the events yet.
    fn can_watch(&self) -> bool {
        let (page, rights) = (rustix::param::page_size(), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: a new mapping, which nothing touches.
        let Ok(start) = (unsafe { mmap_anonymous(std::ptr::null_mut(), page, rights, MapFlags::PRIVATE) })
        else {
            return false;
        };
        self.request(UFFDIO_REGISTER, [start.addr() as u64, page as u64, MODE_WRITE_PROTECT, 0]).is_ok()
    }

    fn record_changes(&self) {
        loop {
            let _ = poll(&mut [PollFd::new(&self.fd, PollFlags::IN)], None);
            self.reading.store(true, SeqCst);
            let mut message = [0; 32];
            let outcome = rustix::io::read(&self.fd, &mut message);
            if outcome == Ok(message.len()) {
                let word = |index: usize| usize::from_ne_bytes(message.as_chunks().0[index]);
                let end = if message[0] == EVENT_REMAP { word(1) + word(3) } else { word(2) };
                let slot = &self.changes[self.recorded.load(SeqCst) % CHANGES];
                slot[0].store(word(1), SeqCst);
                slot[1].store(end, SeqCst);
                self.recorded.fetch_add(1, SeqCst);
            }
            self.reading.store(false, SeqCst);
            if outcome == Err(rustix::io::Errno::BADF) {
                return;
            }
        }
    }
}

impl UnmapMonitor {
    /// `None` before Linux 5.11, where the system call is refused, and where the kernel lacks write protection.
    pub fn start() -> Option<Self> {
        // SAFETY: the call takes only flags.
        let fd = unsafe {
            libc::syscall(libc::SYS_userfaultfd, libc::O_CLOEXEC | libc::O_NONBLOCK | USER_MODE_ONLY)
        };
        // SAFETY: a new descriptor, which nothing else owns.
        let fd = (fd >= 0).then(|| unsafe { OwnedFd::from_raw_fd(fd as i32) })?;
        let changes = std::array::from_fn(|_| Default::default());
        let shared = Arc::new(Shared { fd, reading: false.into(), changes, recorded: 0.into() });
        shared.request(UFFDIO_API, [API_VERSION, FEATURES, 0]).ok()?;
        shared.can_watch().then_some(())?;
        let (reader, (ready, started)) = (Arc::clone(&shared), std::sync::mpsc::channel::<()>());
        crate::thread::spawn_without_signals("hawser-unmaps", move || {
            drop(ready);
            reader.record_changes();
        })
        .ok()?;
        // A thread allocates while it starts, so nothing may be watched before that is over.
        let _ = started.recv();
        Some(Self { shared, taken: 0, heap_releases: 0 })
    }

    /// Whether changes to these whole pages will be reported. Those of a file, for one, will not, nor those of
    /// shared memory, which any process can discard by truncating it or punching a hole in it. Only we discard
    /// those of our shared heap.
    pub fn watch(&self, pages: &Range<usize>) -> bool {
        if shared_heap::holds(pages) {
            return true;
        }
        let registered = self
            .shared
            .request(UFFDIO_REGISTER, [pages.start as u64, pages.len() as u64, MODE_WRITE_PROTECT, 0]);
        registered.is_ok_and(|[.., offered]| offered & OFFERS_ZERO_PAGES != 0) && self.is_anonymous(pages)
    }

    /// For registered pages. Only anonymous memory refuses to map pages from the page cache, which does no harm to
    /// the other kind. Kernels that lack the request cannot register that kind.
    fn is_anonymous(&self, pages: &Range<usize>) -> bool {
        let outcome = self.shared.request(UFFDIO_CONTINUE, [pages.start as u64, pages.len() as u64, 0, 0]);
        let page = rustix::param::page_size();
        match outcome.err().and_then(|error| error.raw_os_error()) {
            Some(libc::EINVAL) => true,
            // They lie in several mappings.
            Some(libc::ENOENT) if pages.len() > page => {
                let middle = pages.start + pages.len() / page / 2 * page;
                self.is_anonymous(&(pages.start..middle)) && self.is_anonymous(&(middle..pages.end))
            }
            _ => false,
        }
    }

    /// Lets the kernel merge the mappings that watching has split.
    pub fn unwatch(&self, pages: &Range<usize>) {
        // It fails for memory that is gone already.
        let _ = self.shared.request(UFFDIO_UNREGISTER, [pages.start as u64, pages.len() as u64]);
    }

    /// Waits until [`Self::take_changes`] has every change that was begun before this call. False if other threads
    /// keep making more.
    ///
    /// This takes a system call, and nothing else can tell. The kernel frees an unmapped address before it queues the
    /// event, so a second thread may have mapped it again, and filled it, before any thread has been told. Meanwhile
    /// the kernel answers any request with "try again", even this empty one.
    pub fn settle(&self) -> bool {
        let is_settled = |_| {
            let outcome = self.shared.request(UFFDIO_WRITEPROTECT, [0; 3]);
            let is_changing = outcome.is_err_and(|error| error.raw_os_error() == Some(libc::EAGAIN));
            is_changing.then(std::thread::yield_now).is_none()
        };
        let is_settled = (0..MOST_YIELDS).any(is_settled);
        while is_settled && self.shared.reading.load(SeqCst) {
            std::thread::yield_now();
        }
        is_settled
    }

    /// Reports a range for every change recorded since the last call, or all of memory if it has lost track. It
    /// makes no system call.
    pub fn take_changes(&mut self, mut changed: impl FnMut(Range<usize>)) {
        shared_heap::take_releases(&mut self.heap_releases, &mut changed);
        let shared = &*self.shared;
        let first = std::mem::replace(&mut self.taken, shared.recorded.load(SeqCst));
        for [start, end] in (first..self.taken).take(CHANGES).map(|index| &shared.changes[index % CHANGES]) {
            changed(start.load(SeqCst)..end.load(SeqCst));
        }
        if shared.recorded.load(SeqCst) - first >= CHANGES {
            changed(0..usize::MAX);
        }
    }
}
