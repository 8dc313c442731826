//! The fast path to mapped memory, for accesses in one piece that follow another in the same epoch.
//!
//! `None` means that nothing has been done, and that the general call must do it or explain why not.

use std::sync::atomic::{Ordering, fence};

use hawser_data::{BuiltinOp, Primitive, SLICE_BYTES, UserBuf, copy_bytes};
use hawser_sys::gpu::{self, Gpu};

use super::epoch::SYNCHRONISATIONS_PER_POLL;
use super::memory::MappedPart;
use super::{Shape, Windows};
use crate::objects::{OpId, TypeId, WinId};

/// Items of a predefined type, side by side in host memory.
#[derive(Clone, Copy)]
pub struct Items {
    start: *mut u8,
    bytes: usize,
    datatype: Primitive,
}

#[cold]
fn is_on_host(address: *mut u8) -> bool {
    Gpu::of(address).is_none()
}

impl Items {
    /// `None` if they are of another type, or on a GPU.
    ///
    /// # Safety
    /// As for [`UserBuf::new`].
    #[inline(always)]
    pub unsafe fn new(start: *mut u8, count: u32, datatype: TypeId) -> Option<Self> {
        // SAFETY: the caller's promise, and the driver's answer.
        unsafe { Self::on_host(start, count, datatype) }.filter(|_| !gpu::is_loaded() || is_on_host(start))
    }

    /// # Safety
    /// As for [`Self::new`], and they are in host memory.
    #[inline(always)]
    pub unsafe fn on_host(start: *mut u8, count: u32, datatype: TypeId) -> Option<Self> {
        let datatype = datatype.primitive()?;
        Some(Self { start, bytes: datatype.unpadded_size()? * count as usize, datatype })
    }

    #[inline(always)]
    pub fn buffer(self) -> UserBuf {
        // SAFETY: the promise made to `new`.
        unsafe { UserBuf::from_raw(self.start, self.bytes) }
    }
}

/// Where an access goes.
#[derive(Clone, Copy)]
pub struct Location {
    pub window: WinId,
    pub rank: i32,
    pub displacement: isize,
}

/// The targets that the general call has found to be mapped here and open to access. Ranks may share a place.
pub(super) struct AccessCache {
    places: Box<[Option<Accessible>]>,
    /// Counts the calls that may have ended an epoch.
    era: u64,
}

#[derive(Clone, Copy)]
struct Accessible {
    era: u64,
    rank: i32,
    mapped: MappedPart,
    shape: Shape,
    /// A lock covers it.
    is_passive: bool,
}

impl AccessCache {
    pub fn new(neighbours: usize) -> Self {
        Self { places: vec![None; neighbours.next_power_of_two()].into(), era: 0 }
    }

    #[inline(always)]
    fn place(&self, rank: i32) -> usize {
        rank as usize & (self.places.len() - 1)
    }

    pub fn insert(&mut self, rank: i32, mapped: MappedPart, shape: Shape, is_passive: bool) {
        self.places[self.place(rank)] = Some(Accessible { era: self.era, rank, mapped, shape, is_passive });
    }

    pub fn clear(&mut self) {
        self.era += 1;
    }

    #[inline(always)]
    fn get(&self, rank: i32) -> Option<&Accessible> {
        self.places
            .get(self.place(rank))?
            .as_ref()
            .filter(|known| known.rank == rank && known.era == self.era)
    }
}

/// Makes a flush's stores visible before this rank's later loads.
#[inline(always)]
pub(super) fn order_stores_before_loads() {
    fence(Ordering::SeqCst);
}

impl Windows {
    /// The address of `bytes` that may be accessed now.
    #[inline(always)]
    fn reach(
        &mut self,
        Location { window, rank, displacement }: Location,
        bytes: usize,
    ) -> Option<(MappedPart, *mut u8)> {
        let window = self.table.get_mut(window.0)?;
        let &Accessible { mapped, shape, .. } = window.accessible.get(rank)?;
        let offset = usize::try_from(displacement).ok()?.checked_mul(shape.unit)?;
        (bytes <= shape.bytes.checked_sub(offset)?.min(SLICE_BYTES))
            .then_some((mapped, mapped.base().wrapping_add(offset)))
    }

    #[inline(always)]
    pub fn try_put(&mut self, place: Location, data: Items) -> Option<()> {
        let (_, target) = self.reach(place, data.bytes)?;
        // SAFETY: the items were vouched for, and the target lies in its part.
        unsafe { move_bytes(data.start, target, data.bytes) };
        Some(())
    }

    #[inline(always)]
    pub fn try_get(&mut self, place: Location, into: Items) -> Option<()> {
        let (_, target) = self.reach(place, into.bytes)?;
        // SAFETY: as for a put.
        unsafe { move_bytes(target, into.start, into.bytes) };
        Some(())
    }

    /// For counters and flags, which are most of what programs update one at a time. Each of the items is
    /// one of the same type.
    #[inline(always)]
    pub fn try_fetch_and_op(
        &mut self,
        place: Location,
        op: OpId,
        operand: Option<Items>,
        result: Items,
    ) -> Option<()> {
        let (mapped, target) = self.reach(place, result.bytes)?;
        let operand = operand.filter(|operand| operand.bytes == result.bytes);
        macro_rules! update {
            ($word:ty) => {{
                // SAFETY: the operand, the target and the result are each one such word, which may be accessed.
                let load = |at: *mut u8| unsafe { at.cast::<$word>().read_unaligned() };
                // SAFETY: as above.
                let store = |at: *mut u8, word| unsafe { at.cast::<$word>().write_unaligned(word) };
                let (kept, added) = match op {
                    SUM if result.datatype.is_integer() => (!0, load(operand?.start)),
                    REPLACE => (0, load(operand?.start)),
                    NO_OP => (!0, 0),
                    _ => return None,
                };
                let old = mapped.locks().atomically(
                    #[inline(always)]
                    || {
                        let old = load(target);
                        if op != NO_OP {
                            store(target, (old & kept).wrapping_add(added));
                        }
                        old
                    },
                );
                store(result.start, old);
            }};
        }
        match result.bytes {
            8 => update!(u64),
            4 => update!(u32),
            _ => return None,
        }
        Some(())
    }

    #[inline(always)]
    pub fn try_flush(&mut self, window: WinId, rank: i32) -> Option<()> {
        let window = self.table.get_mut(window.0)?;
        let count = window.synchronisations.wrapping_add(1);
        let is_done =
            window.accessible.get(rank)?.is_passive && window.is_all_mapped && window.outstanding.open == 0;
        if !is_done || count.is_multiple_of(SYNCHRONISATIONS_PER_POLL) {
            return None;
        }
        window.synchronisations = count;
        order_stores_before_loads();
        Some(())
    }
}

const SUM: OpId = OpId::of(BuiltinOp::Sum);
const REPLACE: OpId = OpId::of(BuiltinOp::Replace);
const NO_OP: OpId = OpId::of(BuiltinOp::NoOp);

/// Programs do access their own part from a buffer within it.
///
/// # Safety
/// Both pointers are valid for `bytes`.
#[inline(always)]
unsafe fn move_bytes(from: *const u8, to: *mut u8, bytes: usize) {
    // SAFETY: the caller's promise, and only ranges that lie apart go to `copy_bytes`.
    unsafe {
        if from.addr().abs_diff(to.addr()) >= bytes {
            copy_bytes(from, to, bytes)
        } else {
            to.copy_from(from, bytes)
        }
    }
}
