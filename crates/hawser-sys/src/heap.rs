//! An allocator that keeps our threads out of `malloc`.
//!
//! glibc gives every thread that calls `malloc` or `free` an arena of 64 MiB of address space. And if a thread of
//! the program frees a block of that arena, glibc hands it the same block next, which changes where the program's
//! data lies. So our threads allocate from a heap of their own, and queue any block of `malloc` that they would
//! free for a thread of the program. The program's threads use `malloc` as ever. A byte after each block says which
//! heap it came from.

use std::alloc::{GlobalAlloc, Layout, System};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use dlmalloc::Dlmalloc;

/// Has a value on our threads. In a library that `dlopen` has loaded, a thread-local variable would call `malloc`.
static MARK: OnceLock<Option<libc::pthread_key_t>> = OnceLock::new();
static OWN_HEAP: Mutex<Dlmalloc> = Mutex::new(Dlmalloc::new());
/// Blocks of `malloc` that wait to be freed. Each starts with the address of the next.
static LEFT_OVER: AtomicPtr<u8> = AtomicPtr::new(null_mut());

/// Relaxed: it is set while the process has one thread.
static IS_ABANDONED: AtomicBool = AtomicBool::new(false);

/// The global allocator of our C libraries. A Rust program chooses its own.
pub struct Allocator;

/// From now on this thread uses our own heap.
pub(crate) fn keep_apart() {
    let mut key = 0;
    // SAFETY: the key is used only if it was made, and its value is never followed.
    unsafe {
        if let Some(key) = MARK.get_or_init(|| (libc::pthread_key_create(&mut key, None) == 0).then_some(key))
        {
            libc::pthread_setspecific(*key, std::ptr::dangling());
        }
    }
}

/// Runs `allocate` with our heap on any thread. What either kind of thread may pile up then reuses one heap's memory.
pub fn on_own_heap<T>(allocate: impl FnOnce() -> T) -> T {
    let Some(&Some(key)) = MARK.get().filter(|_| !is_our_thread()) else { return allocate() };
    // SAFETY: the key has been made, and its value is never followed.
    let mark = |value| unsafe { libc::pthread_setspecific(key, value) };
    mark(std::ptr::dangling());
    let allocated = allocate();
    mark(std::ptr::null());
    allocated
}

#[inline(always)]
fn is_our_thread() -> bool {
    // SAFETY: the key has been made, and is never deleted.
    matches!(MARK.get(), Some(Some(key)) if unsafe { !libc::pthread_getspecific(*key).is_null() })
}

/// Stops freeing to our heap. Call it in a forked child, where a thread that no longer exists may hold the heap's
/// lock.
pub fn abandon() {
    IS_ABANDONED.store(true, Ordering::Relaxed);
}

fn own_heap() -> MutexGuard<'static, Dlmalloc> {
    OWN_HEAP.lock().unwrap_or_else(PoisonError::into_inner)
}

/// With room for the mark, and for a link in [`LEFT_OVER`].
#[inline(always)]
fn padded(bytes: usize) -> usize {
    (bytes + 1).max(size_of::<usize>())
}

#[inline(always)]
fn padded_layout(layout: Layout) -> Option<Layout> {
    Layout::from_size_align(padded(layout.size()), layout.align()).ok()
}

/// # Safety
/// `block` must be null, or have room for `bytes` and the mark.
#[inline(always)]
unsafe fn marked(block: *mut u8, bytes: usize, is_ours: bool) -> *mut u8 {
    if !block.is_null() {
        // SAFETY: the caller's promise.
        unsafe { block.add(bytes).write(is_ours.into()) };
    }
    block
}

#[cold]
fn free_left_over() {
    let mut next = LEFT_OVER.swap(null_mut(), Ordering::Acquire);
    while !next.is_null() {
        let block = next;
        // SAFETY: the swap has made the list ours, and its blocks came from `malloc`.
        unsafe {
            next = block.cast::<*mut u8>().read_unaligned();
            libc::free(block.cast());
        }
    }
}

impl Allocator {
    #[inline(always)]
    fn allocate(layout: Layout, zeroed: bool) -> *mut u8 {
        let (Some(whole), is_ours) = (padded_layout(layout), is_our_thread()) else { return null_mut() };
        if !is_ours && !LEFT_OVER.load(Ordering::Relaxed).is_null() {
            free_left_over();
        }
        // SAFETY: the padded layout is valid and not empty, and has room for the mark.
        unsafe {
            let block = match (is_ours, zeroed) {
                (false, false) => System.alloc(whole),
                (false, true) => System.alloc_zeroed(whole),
                (true, false) => own_heap().malloc(whole.size(), whole.align()),
                (true, true) => own_heap().calloc(whole.size(), whole.align()),
            };
            marked(block, layout.size(), is_ours)
        }
    }
}

// SAFETY: every block comes from one of two sound allocators, and its mark sends it back to the same one.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        Self::allocate(layout, false)
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        Self::allocate(layout, true)
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the block was made here with this layout, so it has a mark, and room for a link.
        unsafe {
            if block.add(layout.size()).read() != 0 {
                if !IS_ABANDONED.load(Ordering::Relaxed) {
                    own_heap().free(block, padded(layout.size()), layout.align());
                }
            } else if is_our_thread() {
                _ = LEFT_OVER.fetch_update(Ordering::Release, Ordering::Relaxed, |next| {
                    block.cast::<*mut u8>().write_unaligned(next);
                    Some(block)
                });
            } else {
                libc::free(block.cast());
            }
        }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, bytes: usize) -> *mut u8 {
        // SAFETY: the block was made here with this layout, and the caller vouches for the new size.
        unsafe {
            let (was_ours, is_ours) = (block.add(layout.size()).read() != 0, is_our_thread());
            let wanted = Layout::from_size_align_unchecked(bytes, layout.align());
            let (Some(old), Some(new)) = (padded_layout(layout), padded_layout(wanted)) else {
                return null_mut();
            };
            match (was_ours, is_ours) {
                (false, false) => marked(System.realloc(block, old, new.size()), bytes, false),
                (true, true) => {
                    marked(own_heap().realloc(block, old.size(), old.align(), new.size()), bytes, true)
                }
                _ => {
                    let moved = self.alloc(wanted);
                    if !moved.is_null() {
                        moved.copy_from_nonoverlapping(block, bytes.min(layout.size()));
                        self.dealloc(block, layout);
                    }
                    moved
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::thread::spawn_without_signals;

    /// Each block is filled with its length.
    fn resize_all(blocks: Vec<(usize, Layout)>, size: impl Fn(usize) -> usize) -> Vec<(usize, Layout)> {
        let resize = |(address, layout): (usize, Layout)| {
            let bytes = size(layout.size());
            // SAFETY: each block is live, and has its layout.
            unsafe {
                let block = Allocator.realloc(address as *mut u8, layout, bytes);
                let kept = std::slice::from_raw_parts(block, bytes.min(layout.size()));
                assert!(kept.iter().all(|&byte| byte == layout.size() as u8));
                assert_eq!(block.addr() % layout.align(), 0);
                block.write_bytes(bytes as u8, bytes);
                (block as usize, Layout::from_size_align(bytes, layout.align()).unwrap())
            }
        };
        blocks.into_iter().map(resize).collect()
    }

    #[test]
    fn blocks_keep_their_bytes_and_alignment_as_they_pass_between_the_two_kinds_of_thread() {
        let fresh = |index: usize| {
            let layout = Layout::from_size_align(256 * index, 1 << (index % 13)).unwrap();
            // SAFETY: the layout is not empty.
            (unsafe { Allocator.alloc_zeroed(layout) } as usize, layout)
        };
        let mut blocks = Vec::from_iter((1..200).map(fresh));
        for _ in 0..3 {
            let (sender, receiver) = std::sync::mpsc::channel();
            let work =
                move || sender.send(resize_all(resize_all(blocks, |old| old / 300 + 1), |old| 70 * old));
            spawn_without_signals("hawser-test", || work().unwrap()).unwrap().join().unwrap();
            blocks = resize_all(resize_all(receiver.recv().unwrap(), |old| old + 3), |old| 5 * old);
        }
        // SAFETY: each block is live, and has its layout.
        blocks.into_iter().for_each(|(block, layout)| unsafe { Allocator.dealloc(block as *mut u8, layout) });
        assert!(LEFT_OVER.load(Ordering::Relaxed).is_null());
    }
}
