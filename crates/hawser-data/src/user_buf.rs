//! The one way in to user memory.
//!
//! User memory is never a Rust slice: it may alias, be unset, or hang off `MPI_BOTTOM`. Whoever makes a
//! [`UserBuf`] vouches for it once, and from then on every access is checked against its length.

use std::alloc;
use std::mem::MaybeUninit;
use std::ptr::{NonNull, copy_nonoverlapping};

use hawser_proto::{Result, error};
use hawser_sys::gpu::Gpu;

use crate::cache_line::copy_lines;
use crate::datatype::Datatype;
use crate::on_gpu;

/// A range of a message's packed bytes, and where they lie in memory.
#[derive(Clone, Debug)]
pub struct UserBuf {
    pub(crate) base: *mut u8,
    pub(crate) len: usize,
    /// `None` for one piece of host memory.
    pub(crate) scattered: Option<Scattered>,
}

#[derive(Clone, Debug)]
pub(crate) struct Scattered {
    pub datatype: Datatype,
    /// How many packed bytes lie before the range.
    pub skip: usize,
    pub gpu: Option<&'static Gpu>,
}

// SAFETY: the constructors' contract holds for whichever thread drives the transfer.
unsafe impl Send for UserBuf {}

/// The most that one step copies or reduces while the engine is locked. It takes about 0.1 ms.
pub const SLICE_BYTES: usize = 1 << 20;

impl UserBuf {
    pub const EMPTY: Self = Self { base: std::ptr::dangling_mut(), len: 0, scattered: None };

    /// # Safety
    /// The result is only read, and only while `bytes` is borrowed.
    #[inline(always)]
    pub unsafe fn from_slice(bytes: &[u8]) -> Self {
        Self { base: bytes.as_ptr().cast_mut(), len: bytes.len(), scattered: None }
    }

    /// `count` instances of `datatype` at `address`, which is in host memory until [`Self::located`] says otherwise.
    ///
    /// # Safety
    /// While any transfer uses the result or a part of it, that memory stays valid, and writable if it
    /// is received into, and no Rust reference points into it.
    #[inline]
    pub unsafe fn new(address: *mut u8, count: usize, datatype: &Datatype) -> Result<Self> {
        let Some(len) = count.checked_mul(datatype.size()).filter(|&len| len <= isize::MAX as usize) else {
            return Err(too_long(count, datatype));
        };
        let start = datatype.dense_at().or_else(|| datatype.layout().single_run().filter(|_| count <= 1));
        Ok(match start {
            Some(offset) => Self { base: address.wrapping_offset(offset), len, scattered: None },
            None => Self {
                base: address,
                len,
                scattered: Some(Scattered { datatype: datatype.clone(), skip: 0, gpu: None }),
            },
        })
    }

    /// # Safety
    /// As for [`Self::new`], with `len` bytes at `address`.
    #[inline(always)]
    pub unsafe fn from_raw(address: *mut u8, len: usize) -> Self {
        Self { base: address, len, scattered: None }
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The address of the bytes, if they are in one piece of host memory.
    #[inline(always)]
    pub fn contiguous(&self) -> Option<*mut u8> {
        self.scattered.is_none().then_some(self.base)
    }

    /// Whether a message of `bytes` would fill only part of an element of a scattered datatype.
    pub fn is_cut_at(&self, bytes: usize) -> bool {
        let is_cut = |whole: &Scattered| whole.skip == 0 && whole.datatype.elements_in(bytes).is_none();
        bytes < self.len && self.scattered.as_ref().is_some_and(is_cut)
    }

    /// Packed bytes `offset..offset + len`.
    #[inline]
    pub fn part(&self, offset: usize, len: usize) -> Self {
        self.check(offset, len);
        match &self.scattered {
            None => Self { base: self.base.wrapping_add(offset), len, scattered: None },
            Some(whole) => Self {
                base: self.base,
                len,
                scattered: Some(Scattered { skip: whole.skip + offset, ..whole.clone() }),
            },
        }
    }

    #[inline(always)]
    pub fn read_at(&self, offset: usize, into: &mut [u8]) {
        // SAFETY: a slice is valid for its length, and no reference points into user memory.
        unsafe { self.read_raw(offset, into.as_mut_ptr(), into.len()) }
    }

    #[inline(always)]
    pub fn write_at(&self, offset: usize, from: &[u8]) {
        // SAFETY: as in `read_at`; unpacking only reads the packed side.
        unsafe { self.copy::<false>(offset, from.as_ptr().cast_mut(), from.len()) }
    }

    /// # Safety
    /// `into` is writable for `len` bytes, none of them in this buffer.
    #[inline(always)]
    pub unsafe fn read_raw(&self, offset: usize, into: *mut u8, len: usize) {
        // SAFETY: the caller's promise.
        unsafe { self.copy::<true>(offset, into, len) }
    }

    pub fn to_vec(&self) -> Vec<u8> {
        self.to_vec_after(&[])
    }

    /// `head`, and then the data.
    #[inline]
    pub fn to_vec_after(&self, head: &[u8]) -> Vec<u8> {
        // Glibc's `calloc` and `realloc` pass its thread's cache by, and the `free` then takes a locked instruction.
        let mut bytes = Vec::with_capacity(head.len() + self.len);
        bytes.extend_from_slice(head);
        // SAFETY: there is room for the data, which sets all the rest.
        unsafe {
            self.read_raw(0, bytes.spare_capacity_mut().as_mut_ptr().cast(), self.len);
            bytes.set_len(head.len() + self.len);
        }
        bytes
    }

    /// Copies all of `source` to the start of this buffer.
    pub fn copy_from(&self, source: &UserBuf) {
        const STAGE_BYTES: usize = 8192;
        self.check(0, source.len);
        // SAFETY: both buffers were vouched for, and each range is checked. Programs do pass one
        // contiguous buffer as both sides, which `ptr::copy` allows.
        unsafe {
            match (source.contiguous(), self.contiguous()) {
                _ if source.is_empty() => {}
                (Some(from), Some(to)) => std::ptr::copy(from, to, source.len),
                (Some(from), None) => self.copy::<false>(0, from, source.len),
                (None, Some(to)) => source.copy::<true>(0, to, source.len),
                (None, None) if source.gpu().or(self.gpu()).is_some() => self.copy_with_gpu(source),
                (None, None) => {
                    let mut stage = MaybeUninit::<[u8; STAGE_BYTES]>::uninit();
                    for offset in (0..source.len).step_by(STAGE_BYTES) {
                        let len = STAGE_BYTES.min(source.len - offset);
                        source.copy::<true>(offset, stage.as_mut_ptr().cast(), len);
                        self.copy::<false>(offset, stage.as_mut_ptr().cast(), len);
                    }
                }
            }
        }
    }

    /// # Safety
    /// `packed` is valid for `len` bytes, none of them in this buffer.
    #[inline(always)]
    unsafe fn copy<const PACK: bool>(&self, offset: usize, packed: *mut u8, len: usize) {
        self.check(offset, len);
        // SAFETY: the range was just checked, and the constructor's caller vouched for all of it.
        unsafe {
            match &self.scattered {
                None if PACK => copy_bytes(self.base.wrapping_add(offset), packed, len),
                None => copy_bytes(packed, self.base.wrapping_add(offset), len),
                Some(_) if len == 0 => {}
                Some(Scattered { datatype, skip, gpu: None }) => {
                    datatype.layout().copy_repeated::<PACK>(
                        self.base,
                        datatype.extent(),
                        skip + offset,
                        len,
                        packed,
                    );
                }
                Some(Scattered { datatype, skip, gpu: Some(gpu) }) => {
                    on_gpu::copy::<PACK>(gpu, self.base, datatype.clone(), skip + offset, len, packed)
                }
            }
        }
    }

    #[inline(always)]
    pub(crate) fn check(&self, offset: usize, len: usize) {
        assert!(len <= self.len && offset <= self.len - len, "access beyond a user buffer");
    }
}

#[cold]
fn too_long(count: usize, datatype: &Datatype) -> hawser_proto::Error {
    error!(Count, "{count} items of {} bytes do not fit in 63 bits", datatype.size())
}

/// `memcpy` that skips the call for a few bytes, by two moves that may overlap.
///
/// # Safety
/// Unless `len` is zero, both pointers are valid for `len` bytes, which do not overlap.
#[inline(always)]
pub unsafe fn copy_bytes(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: each arm moves the first and last `size` bytes, with `size <= len <= 2 * size`.
    unsafe {
        let both_ends = |size: usize| {
            copy_nonoverlapping(from, to, size);
            copy_nonoverlapping(from.add(len - size), to.add(len - size), size);
        };
        if (8..=16).contains(&len) {
            both_ends(8);
        } else if len > 16 {
            if len <= 32 {
                both_ends(16)
            } else if len <= 64 {
                both_ends(32)
            } else {
                copy_lines(from, to, len)
            }
        } else if len >= 4 {
            both_ends(4);
        } else if len >= 2 {
            both_ends(2);
        } else if len == 1 {
            copy_nonoverlapping(from, to, 1);
        }
    }
}

/// Working memory of our own that transfers can use like the user's: aligned for any type.
#[derive(Debug)]
pub struct Scratch {
    base: NonNull<u8>,
    shape: alloc::Layout,
}

// SAFETY: it owns its allocation.
unsafe impl Send for Scratch {}

impl Scratch {
    pub fn new(len: usize) -> Result<Self> {
        Self::allocate(len, false)
    }

    /// For memory that reaches the program unwritten if ranks disagree on a length. Rust must not read unset bytes.
    pub fn zeroed(len: usize) -> Result<Self> {
        Self::allocate(len, true)
    }

    fn allocate(len: usize, zeroes: bool) -> Result<Self> {
        let no_memory = || error!(NoMem, "cannot allocate {len} bytes of working memory");
        let shape = alloc::Layout::from_size_align(len.max(1), 16).map_err(|_| no_memory())?;
        // SAFETY: the size is not zero.
        let base = unsafe { if zeroes { alloc::alloc_zeroed(shape) } else { alloc::alloc(shape) } };
        Ok(Self { base: NonNull::new(base).ok_or_else(no_memory)?, shape })
    }

    pub fn capacity(&self) -> usize {
        self.shape.size()
    }

    pub fn as_ptr(&self) -> *mut u8 {
        self.base.as_ptr()
    }

    /// # Safety
    /// The result is not used after this is dropped.
    #[inline]
    pub unsafe fn lend(&self, len: usize) -> UserBuf {
        assert!(len <= self.capacity());
        UserBuf { base: self.as_ptr(), len, scattered: None }
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // SAFETY: allocated in `new` with this layout.
        unsafe { alloc::dealloc(self.as_ptr(), self.shape) }
    }
}
