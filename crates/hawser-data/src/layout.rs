//! A datatype flattened for copying: runs, strided loops and offset lists.
//!
//! A copy starts at any packed byte and keeps no state, so one layout serves packing, replay and
//! transfers that arrive in pieces. Offsets wrap, because with `MPI_BOTTOM` they are addresses.

use std::mem::MaybeUninit;
use std::ptr::copy_nonoverlapping;
use std::sync::Arc;

use crate::cache_line::{AHEAD, LINE, claim_line, fetch_line};
use crate::user_buf::copy_bytes;

#[derive(Clone, Debug)]
pub(crate) struct Layout {
    size: usize,
    offset: isize,
    shape: Shape,
}

#[derive(Clone, Debug)]
enum Shape {
    Run,
    /// `size / inner.size` copies of `inner`.
    Strided {
        stride: isize,
        inner: Arc<Layout>,
    },
    List(Arc<[Part]>),
}

#[derive(Debug)]
struct Part {
    offset: isize,
    /// Packed bytes up to the end of this part, for seeking by bisection.
    end: usize,
    /// `None` is a plain run.
    inner: Option<Box<Layout>>,
}

impl Layout {
    pub(crate) fn run(offset: isize, size: usize) -> Self {
        Self { size, offset: if size == 0 { 0 } else { offset }, shape: Shape::Run }
    }

    /// Where the data starts, if it is in one piece.
    pub(crate) fn single_run(&self) -> Option<isize> {
        matches!(self.shape, Shape::Run).then_some(self.offset)
    }

    pub(crate) fn shifted(mut self, by: isize) -> Self {
        self.offset = self.offset.wrapping_add(by);
        self
    }

    /// The caller has checked that the total size fits.
    pub(crate) fn repeated(self, count: usize, stride: isize) -> Self {
        let size = self.size * count;
        if size == 0 {
            return Self::run(0, 0);
        }
        let period = match &self.shape {
            Shape::Run => Some(self.size as isize),
            Shape::Strided { stride, inner } => stride.checked_mul((self.size / inner.size) as isize),
            Shape::List(_) => None,
        };
        if count == 1 || period == Some(stride) {
            return Self { size, ..self };
        }
        Self { size, offset: 0, shape: Shape::Strided { stride, inner: Arc::new(self) } }
    }

    pub(crate) fn joined(pieces: Vec<Layout>) -> Self {
        let mut parts: Vec<Part> = Vec::new();
        let mut size = 0;
        let mut run_end = None;
        for piece in pieces.into_iter().filter(|piece| piece.size > 0) {
            size += piece.size;
            let start = piece.single_run();
            let continues = start.is_some() && start == run_end;
            run_end = start.map(|start| start.wrapping_add(piece.size as isize));
            match (parts.last_mut(), start) {
                (Some(last), _) if continues => last.end = size,
                (_, Some(offset)) => parts.push(Part { offset, end: size, inner: None }),
                (_, None) => parts.push(Part { offset: 0, end: size, inner: Some(Box::new(piece)) }),
            }
        }
        if parts.len() > 1 {
            return Self { size, offset: 0, shape: Shape::List(parts.into()) };
        }
        match parts.pop() {
            Some(Part { inner: Some(only), .. }) => *only,
            only => Self::run(only.map_or(0, |run| run.offset), size),
        }
    }

    /// Shows `visit` the runs of packed bytes `skip..skip + len`, over instances `stride` apart from `base`.
    pub(crate) fn visit_repeated(
        &self,
        base: isize,
        stride: isize,
        skip: usize,
        mut len: usize,
        visit: &mut impl FnMut(isize, usize),
    ) {
        let mut at = base.wrapping_add(stride.wrapping_mul((skip / self.size) as isize));
        let mut within = skip % self.size;
        while len > 0 {
            let take = len.min(self.size - within);
            self.visit(at, within, take, visit);
            (at, within, len) = (at.wrapping_add(stride), 0, len - take);
        }
    }

    fn visit(&self, base: isize, mut skip: usize, len: usize, visit: &mut impl FnMut(isize, usize)) {
        let (base, end) = (base.wrapping_add(self.offset), skip + len);
        match &self.shape {
            Shape::Run => visit(base.wrapping_add_unsigned(skip), len),
            Shape::Strided { stride, inner } => inner.visit_repeated(base, *stride, skip, len, visit),
            Shape::List(parts) => {
                let mut index = parts.partition_point(|part| part.end <= skip);
                while skip < end {
                    let start = index.checked_sub(1).map_or(0, |before| parts[before].end);
                    let (part, take) = (&parts[index], parts[index].end.min(end) - skip);
                    match &part.inner {
                        None => {
                            visit(base.wrapping_add(part.offset).wrapping_add_unsigned(skip - start), take)
                        }
                        Some(inner) => inner.visit(base, skip - start, take, visit),
                    }
                    (index, skip) = (index + 1, skip + take);
                }
            }
        }
    }

    /// Copies packed bytes `skip..skip + len` of one instance at `base`, to `packed` if `PACK` or else from it.
    ///
    /// # Safety
    /// The range lies within the layout, whose bytes at `base` and `len` other bytes at `packed` are valid.
    unsafe fn copy<const PACK: bool>(
        &self,
        base: *mut u8,
        mut skip: usize,
        mut len: usize,
        mut packed: *mut u8,
    ) {
        let base = base.wrapping_offset(self.offset);
        match &self.shape {
            // SAFETY: the caller's range, unchanged.
            Shape::Run => unsafe { copy_run::<PACK>(base.wrapping_add(skip), packed, len) },
            // SAFETY: as above.
            Shape::Strided { stride, inner } => unsafe {
                inner.copy_repeated::<PACK>(base, *stride, skip, len, packed)
            },
            Shape::List(parts) => {
                let first = if skip == 0 { 0 } else { parts.partition_point(|part| part.end <= skip) };
                let mut start = first.checked_sub(1).map_or(0, |before| parts[before].end);
                for part in &parts[first..] {
                    let take = len.min(part.end - skip);
                    // SAFETY: `take` bytes from `skip` lie within this part, and within the caller's range.
                    unsafe {
                        match &part.inner {
                            None => {
                                let at = base.wrapping_offset(part.offset).wrapping_add(skip - start);
                                copy_run::<PACK>(at, packed, take);
                            }
                            Some(inner) => inner.copy::<PACK>(base, skip - start, take, packed),
                        }
                    }
                    len -= take;
                    if len == 0 {
                        break;
                    }
                    packed = packed.wrapping_add(take);
                    (start, skip) = (part.end, part.end);
                }
            }
        }
    }

    /// Like [`Self::copy`], over instances `stride` bytes apart.
    ///
    /// # Safety
    /// `len` is not zero; every instance in the range, and `len` other bytes at `packed`, are valid.
    pub(crate) unsafe fn copy_repeated<const PACK: bool>(
        &self,
        base: *mut u8,
        stride: isize,
        skip: usize,
        mut len: usize,
        mut packed: *mut u8,
    ) {
        let advance =
            |at: *mut u8, instances: usize| at.wrapping_offset(stride.wrapping_mul(instances as isize));
        let mut at = advance(base, skip / self.size);
        let within = skip % self.size;
        // SAFETY: the range is cut into a partial instance, whole ones and another partial one.
        unsafe {
            if within > 0 {
                let take = len.min(self.size - within);
                self.copy::<PACK>(at, within, take, packed);
                (at, packed, len) = (advance(at, 1), packed.add(take), len - take);
            }
            let whole = len / self.size;
            let first = at.wrapping_offset(self.offset);
            match (&self.shape, self.size) {
                (Shape::Run, 1) => copy_blocks::<PACK, 1>(first, stride, whole, packed),
                (Shape::Run, 2) => copy_blocks::<PACK, 2>(first, stride, whole, packed),
                (Shape::Run, 4) => copy_blocks::<PACK, 4>(first, stride, whole, packed),
                (Shape::Run, 8) => copy_blocks::<PACK, 8>(first, stride, whole, packed),
                (Shape::Run, 12) => copy_blocks::<PACK, 12>(first, stride, whole, packed),
                (Shape::Run, 16) => copy_blocks::<PACK, 16>(first, stride, whole, packed),
                (Shape::Run, 24) => copy_blocks::<PACK, 24>(first, stride, whole, packed),
                (Shape::Run, 32) => copy_blocks::<PACK, 32>(first, stride, whole, packed),
                (Shape::Run, size) => {
                    (0..whole).for_each(|i| copy_run::<PACK>(advance(first, i), packed.add(i * size), size));
                }
                (_, size) => {
                    (0..whole).for_each(|i| self.copy::<PACK>(advance(at, i), 0, size, packed.add(i * size)))
                }
            }
            let done = whole * self.size;
            if len > done {
                self.copy::<PACK>(advance(at, whole), 0, len - done, packed.add(done));
            }
        }
    }
}

/// # Safety
/// Both pointers are valid for `len` bytes, which do not overlap.
#[inline(always)]
unsafe fn copy_run<const PACK: bool>(user: *mut u8, packed: *mut u8, len: usize) {
    let (from, to) = if PACK { (user, packed) } else { (packed, user) };
    // SAFETY: the caller's promise.
    unsafe { copy_bytes(from, to, len) }
}

/// A constant block size turns each copy into one or two moves.
///
/// # Safety
/// `count` blocks are valid at `user`, `stride` apart, and at `packed`, side by side.
unsafe fn copy_blocks<const PACK: bool, const SIZE: usize>(
    mut user: *mut u8,
    stride: isize,
    count: usize,
    packed: *mut u8,
) {
    let (per_line, mut done) = (LINE / SIZE, 0);
    // The packed side is mostly a ring, which another core has just used. Whole lines keep more of it under way.
    while LINE.is_multiple_of(SIZE) && done + per_line <= count {
        let (mut line, at) = (MaybeUninit::<[u8; LINE]>::uninit(), packed.wrapping_add(done * SIZE));
        let line = line.as_mut_ptr().cast::<u8>();
        if (count - done) * SIZE > AHEAD / 2 {
            if PACK { claim_line(at.wrapping_add(AHEAD / 2)) } else { fetch_line(at.wrapping_add(AHEAD / 2)) }
        }
        // SAFETY: these blocks are the caller's, and together fill the line.
        unsafe {
            for i in 0..per_line {
                if PACK {
                    copy_nonoverlapping(user, line.add(i * SIZE), SIZE);
                } else {
                    copy_nonoverlapping(at.add(i * SIZE), user, SIZE);
                }
                user = user.wrapping_offset(stride);
            }
            if PACK {
                copy_nonoverlapping(line, at, LINE);
            }
        }
        done += per_line;
    }
    for i in done..count {
        // SAFETY: block `i` is one of the caller's.
        unsafe {
            let packed = packed.add(i * SIZE);
            let (from, to) = if PACK { (user, packed) } else { (packed, user) };
            copy_nonoverlapping(from, to, SIZE);
        }
        user = user.wrapping_offset(stride);
    }
}
