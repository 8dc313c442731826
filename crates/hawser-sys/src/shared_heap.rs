//! Memory for the program that other processes can map, so that they reach it with a plain copy.
//!
//! Each process takes its *blocks* from an [`Arena`] of its own, in a file that all of them have open. A block is named
//! by its offset there. Whoever has mapped an offset sees whichever block has it now, so no mapping ever goes stale.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::ffi::c_void;
use std::fs::File;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::ptr::{NonNull, null_mut, with_exposed_provenance_mut};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, Once};

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, MremapFlags, ProtFlags};
use rustix::param::page_size;

/// It bounds what a `fork` must copy, and what goes without transparent huge pages.
pub const ARENA_BYTES: u64 = 256 << 20;
/// Each is a mapping, of which a process may have 65,530.
const MAX_BLOCKS: usize = 4096;
/// A short block gains only if it becomes a window, and takes a whole page. So it is given only while there are few.
const SHORT_BYTES: usize = 16 << 10;
const FEW_BLOCKS: usize = 256;
/// Freed blocks are kept up to these limits, which spares a program that allocates in a loop the page faults.
const SPARE_BLOCKS: usize = 16;
const SPARE_BYTES: usize = 32 << 20;
const REMEMBERED_RELEASES: usize = 64;
const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

static HEAP: Mutex<Heap> =
    Mutex::new(Heap { blocks: BTreeMap::new(), spare: VecDeque::new(), released: VecDeque::new() });
/// Spares the lock to programs that never allocate. Whatever hands a block to another thread publishes it.
static IS_USED: AtomicBool = AtomicBool::new(false);
/// How many blocks have been unmapped. It changes under the lock, before their addresses can be reused.
static RELEASES: AtomicUsize = AtomicUsize::new(0);

/// [`ARENA_BYTES`] of a file, which no other process allocates from.
pub struct Arena {
    pub file: File,
    pub start: u64,
}

struct Block {
    len: usize,
    /// With the offset in it. A forked child's blocks are private memory, and have none.
    home: Option<(Arc<Arena>, u64)>,
}

struct Heap {
    /// By address.
    blocks: BTreeMap<usize, Block>,
    /// The addresses of those that the program has freed, the oldest first.
    spare: VecDeque<usize>,
    /// The latest to have been unmapped.
    released: VecDeque<Range<usize>>,
}

fn heap() -> MutexGuard<'static, Heap> {
    HEAP.lock().expect("a panic ends the job")
}

fn heap_if_used() -> Option<MutexGuard<'static, Heap>> {
    IS_USED.load(Ordering::Relaxed).then(heap)
}

fn pointer(address: usize) -> *mut c_void {
    with_exposed_provenance_mut(address)
}

impl Block {
    fn offset_in(&self, arena: &Arc<Arena>) -> Option<u64> {
        self.home.as_ref().filter(|(home, _)| Arc::ptr_eq(home, arena)).map(|&(_, offset)| offset)
    }
}

impl Heap {
    /// The block that has all of `bytes`, and its address.
    fn find(&self, bytes: &Range<usize>) -> Option<(usize, &Block)> {
        let (&start, block) = self.blocks.range(..=bytes.start).next_back()?;
        (bytes.end <= start + block.len).then_some((start, block))
    }

    fn first_gap(&self, arena: &Arc<Arena>, len: u64) -> Option<u64> {
        let extent = |block: &Block| Some((block.offset_in(arena)?, block.len as u64));
        let mut taken = Vec::from_iter(self.blocks.values().filter_map(extent));
        taken.sort_unstable();
        let mut free = 0;
        for (start, taken_len) in taken {
            if start - free >= len {
                break;
            }
            free = start + taken_len;
        }
        (len <= ARENA_BYTES - free).then_some(free)
    }

    fn release(&mut self, address: usize) {
        let Block { len, home } = self.blocks.remove(&address).expect("a spare block is listed");
        self.released.truncate(REMEMBERED_RELEASES - 1);
        self.released.push_front(address..address + len);
        RELEASES.fetch_add(1, Ordering::SeqCst);
        // SAFETY: the mapping is ours, and the program has freed it. A failure only leaves memory in use.
        unsafe {
            if home.is_some() {
                _ = mm::madvise(pointer(address), len, Advice::LinuxRemove);
            }
            _ = mm::munmap(pointer(address), len);
        }
    }
}

impl Arena {
    /// Whole pages, with any contents. `None` if there is no room.
    pub fn allocate(self: &Arc<Self>, len: usize) -> Option<NonNull<u8>> {
        static HOOKS: Once = Once::new();
        HOOKS.call_once(|| {
            // SAFETY: the handlers are safe to call, and our libraries are never unloaded.
            unsafe { libc::pthread_atfork(Some(copy_blocks), Some(drop_copies), Some(use_copies)) };
        });
        IS_USED.store(true, Ordering::Relaxed);
        let (mut heap, len) = (heap(), len.checked_next_multiple_of(page_size())?);
        let fits = |address| {
            let block: &Block = &heap.blocks[address];
            block.offset_in(self).is_some() && (len..=len.saturating_mul(2)).contains(&block.len)
        };
        if let Some(index) = heap.spare.iter().rposition(fits) {
            return NonNull::new(pointer(heap.spare.remove(index)?).cast());
        }
        (heap.blocks.len() < if len <= SHORT_BYTES { FEW_BLOCKS } else { MAX_BLOCKS }).then_some(())?;
        let offset = heap.first_gap(self, len as u64)?;
        // SAFETY: the kernel picks a free address.
        let start = unsafe {
            mm::mmap(null_mut(), len, READ_WRITE, MapFlags::SHARED, &self.file, self.start + offset)
        }
        .ok()?;
        heap.blocks.insert(start.expose_provenance(), Block { len, home: Some((Arc::clone(self), offset)) });
        NonNull::new(start.cast())
    }

    /// Skips the pages that nobody has touched, which so cost nothing on either side.
    fn read_touched(&self, offset: u64, into: &mut [u8]) -> std::io::Result<()> {
        let (start, mut at) = (self.start + offset, self.start + offset);
        let end = start + into.len() as u64;
        loop {
            let first = match seek(&self.file, SeekFrom::Data(at)) {
                Ok(first) if first < end => first,
                Ok(_) | Err(Errno::NXIO) => return Ok(()),
                Err(failure) => return Err(failure.into()),
            };
            at = end.min(seek(&self.file, SeekFrom::Hole(first))?);
            self.file.read_exact_at(&mut into[(first - start) as usize..(at - start) as usize], first)?;
        }
    }

    /// Where `len` bytes at `start` lie in this arena, if they do.
    #[inline]
    pub fn offset_of(self: &Arc<Self>, start: *const u8, len: usize) -> Option<u64> {
        let heap = heap_if_used()?;
        let (address, block) = heap.find(&(start.addr()..start.addr().checked_add(len)?))?;
        Some(block.offset_in(self)? + (start.addr() - address) as u64)
    }
}

/// False if no block starts there.
///
/// # Safety
/// Nothing uses the block any more.
pub unsafe fn free(start: *const u8) -> bool {
    let Some(mut heap) = heap_if_used().filter(|heap| heap.blocks.contains_key(&start.addr())) else {
        return false;
    };
    if heap.blocks[&start.addr()].len > SPARE_BYTES {
        heap.release(start.addr());
    } else if !heap.spare.contains(&start.addr()) {
        heap.spare.push_back(start.addr());
    }
    while (heap.spare.len() > SPARE_BLOCKS
        || heap.spare.iter().map(|address| heap.blocks[address].len).sum::<usize>() > SPARE_BYTES)
        && let Some(oldest) = heap.spare.pop_front()
    {
        heap.release(oldest);
    }
    true
}

/// Whether these lie in one block, whose pages then stay until [`take_releases`] reports it.
pub(crate) fn holds(bytes: &Range<usize>) -> bool {
    heap_if_used().is_some_and(|heap| heap.find(bytes).is_some())
}

/// Reports the blocks that have been unmapped since there were `seen` such, or all of memory if they are too many.
#[inline]
pub(crate) fn take_releases(seen: &mut usize, mut released: impl FnMut(Range<usize>)) {
    if RELEASES.load(Ordering::SeqCst) == *seen {
        return;
    }
    let ranges = {
        let (heap, count) = (heap(), RELEASES.load(Ordering::SeqCst));
        let new = count - std::mem::replace(seen, count);
        let lost = (new > heap.released.len()).then_some(0..usize::MAX);
        Vec::from_iter(heap.released.iter().take(new).cloned().chain(lost))
    };
    ranges.into_iter().for_each(&mut released);
}

/// A child must have the memory as it was at the `fork`, and apart from its parent's. So it gets a copy.
struct Fork {
    heap: MutexGuard<'static, Heap>,
    /// In the order of the blocks. `None` for one that needs none, or if there was no memory.
    copies: Vec<Option<*mut c_void>>,
}

thread_local! {
    /// With a destructor, it would be gone before the exit handlers run, which may fork too.
    static FORK: RefCell<Option<ManuallyDrop<Fork>>> = const { RefCell::new(None) };
}

extern "C" fn copy_blocks() {
    let heap = heap();
    let copy = |(address, Block { len, home }): (&usize, &Block)| {
        let (arena, offset) = home.as_ref().filter(|_| !heap.spare.contains(address))?;
        // SAFETY: the kernel picks a free address, so nothing else refers to the copy.
        unsafe {
            let copy = mm::mmap_anonymous(null_mut(), *len, READ_WRITE, MapFlags::PRIVATE).ok()?;
            let read = arena.read_touched(*offset, std::slice::from_raw_parts_mut(copy.cast(), *len));
            read.inspect_err(|_| _ = mm::munmap(copy, *len)).ok().and(Some(copy))
        }
    };
    let copies = heap.blocks.iter().map(copy).collect();
    FORK.set(Some(ManuallyDrop::new(Fork { heap, copies })));
}

extern "C" fn drop_copies() {
    let Some(Fork { heap, copies }) = FORK.take().map(ManuallyDrop::into_inner) else { return };
    for (block, copy) in heap.blocks.values().zip(copies) {
        // SAFETY: the copy is ours alone.
        _ = copy.map(|copy| unsafe { mm::munmap(copy, block.len) });
    }
}

extern "C" fn use_copies() {
    let Some(Fork { mut heap, copies }) = FORK.take().map(ManuallyDrop::into_inner) else { return };
    for ((&address, Block { len, home }), copy) in heap.blocks.iter_mut().zip(copies) {
        // SAFETY: both mappings are ours, and of that length. Without a copy the child may only crash at the block.
        unsafe {
            let replace =
                |copy| mm::mremap_fixed(copy, *len, *len, MremapFlags::MAYMOVE, pointer(address)).ok();
            if home.take().is_some() && copy.and_then(replace).is_none() {
                _ = mm::mprotect(pointer(address), *len, mm::MprotectFlags::empty());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;
    use crate::shared_memory::{self, Mapping};

    #[test]
    fn a_block_is_seen_through_the_file_and_its_pages_go_back_when_it_is_freed() {
        let file = shared_memory::create(2 * ARENA_BYTES as usize).unwrap().into();
        let arena = Arc::new(Arena { file, start: ARENA_BYTES });
        let (len, mut seen) = (2 * SPARE_BYTES, 0);
        let [first, second] = [5000, len].map(|len| arena.allocate(len).unwrap().as_ptr());
        let offset = arena.offset_of(second.wrapping_add(7), len - 7).unwrap();
        assert_eq!(
            (offset, arena.offset_of(second, len + 1)),
            (5000u64.next_multiple_of(page_size() as u64) + 7, None)
        );
        let view = Mapping::part(&arena.file, arena.start, 2 * len).unwrap();
        // SAFETY: each access lies within its mapping, and no block is used once it is freed.
        unsafe {
            second.add(7).write(42);
            assert_eq!(view.base().add(offset as usize).read(), 42);
            second.add(len - 1).write(43);
            let mut copy = vec![9; len];
            arena.read_touched(offset - 7, &mut copy).unwrap();
            assert_eq!([copy[7], copy[len / 2], copy[len - 1]], [42, 9, 43]);
            assert!(!free(second.add(1)) && free(second) && free(first));
        }
        assert_eq!(arena.file.metadata().unwrap().blocks(), 0);
        let mut released = Vec::new();
        take_releases(&mut seen, |range| released.push((range.start, range.len())));
        assert_eq!(released, [(second.addr(), len)]);
        assert_eq!(arena.allocate(4097).unwrap().as_ptr(), first, "a short block is kept");
        assert!(arena.allocate(ARENA_BYTES as usize).is_none());
    }
}
