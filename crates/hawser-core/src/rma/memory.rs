//! A window's memory, and the two locks that everyone who touches it obeys.
//!
//! Both locks lie beside the memory, so a rank that has mapped it takes the same ones as the owner's
//! engine does for other ranks. Every accumulate, of any size, type and origin, runs under the first.

use std::collections::BTreeMap;
use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU32, Ordering};

use hawser_data::{BuiltinOp, Datatype, Kernel, Primitive, UserBuf};
use hawser_proto::{Result, error};

use super::LockKind;
use super::spin_lock::SpinLock;

/// An accumulate gives up the lock after this much, which is also the room that it needs on the stack.
const STAGE_BYTES: usize = 8192;
const EXCLUSIVE: u32 = 1 << 31;
/// Ranks wait in the owner's queue, so the lock must change hands through the owner.
const QUEUED: u32 = 1 << 30;

/// The locks of one rank's part. All zeroes at first.
#[derive(Default)]
#[repr(C, align(128))]
pub struct PartLocks {
    accumulating: SpinLock,
    /// `MPI_Win_lock`: the flags above, and the number of shared holders.
    epoch: AtomicU32,
}

impl PartLocks {
    #[inline(always)]
    pub(super) fn atomically<T>(&self, work: impl FnOnce() -> T) -> T {
        self.accumulating.during(work)
    }

    /// Only the owner, for a rank that its queue serves, may pass `heads_queue`.
    pub(super) fn try_acquire(&self, kind: LockKind, heads_queue: bool) -> bool {
        let take = |word: u32| match kind {
            _ if word & QUEUED != 0 && !heads_queue => None,
            LockKind::Shared => (word & EXCLUSIVE == 0).then_some(word + 1),
            LockKind::Exclusive => (word & !QUEUED == 0).then_some(word | EXCLUSIVE),
        };
        // Acquire pairs with the release in `try_release`.
        self.epoch.fetch_update(Ordering::Acquire, Ordering::Relaxed, take).is_ok()
    }

    /// While ranks queue, only the owner may release, because it must then serve them.
    pub(super) fn try_release(&self, by_owner: bool) -> bool {
        let give = |word: u32| {
            (by_owner || word & QUEUED == 0)
                .then(|| if word & EXCLUSIVE != 0 { word & !EXCLUSIVE } else { word - 1 })
        };
        self.epoch.fetch_update(Ordering::Release, Ordering::Relaxed, give).is_ok()
    }

    /// The flag shares its word with the lock, so it needs no ordering of its own.
    pub(super) fn show_queue(&self, queued: bool) {
        if queued {
            self.epoch.fetch_or(QUEUED, Ordering::Relaxed)
        } else {
            self.epoch.fetch_and(!QUEUED, Ordering::Relaxed)
        };
    }

    /// Updates `data` with an `operand` of the same length, and leaves what was there in `old`.
    #[inline(always)]
    pub(super) fn accumulate(
        &self,
        update: Update,
        data: &UserBuf,
        operand: &UserBuf,
        old: Option<&UserBuf>,
    ) {
        if data.len() <= 32 && data.contiguous().is_some() {
            self.accumulate_staged::<32>(update, data, operand, old);
        } else {
            self.accumulate_in_pieces(update, data, operand, old);
        }
    }

    #[inline(never)]
    fn accumulate_in_pieces(&self, update: Update, data: &UserBuf, operand: &UserBuf, old: Option<&UserBuf>) {
        let step = STAGE_BYTES - STAGE_BYTES % update.unit;
        for offset in (0..data.len()).step_by(step) {
            let piece = |whole: &UserBuf| whole.part(offset, step.min(data.len() - offset));
            let operand = if update.op == BuiltinOp::NoOp { UserBuf::EMPTY } else { piece(operand) };
            self.accumulate_staged::<STAGE_BYTES>(update, &piece(data), &operand, old.map(piece).as_ref());
        }
    }

    /// The old data goes out last, because programs pass one buffer as both operand and result.
    #[inline(always)]
    fn accumulate_staged<const ROOM: usize>(
        &self,
        update: Update,
        data: &UserBuf,
        operand: &UserBuf,
        old: Option<&UserBuf>,
    ) {
        assert!(data.len() <= ROOM);
        let mut room = MaybeUninit::<[[u8; ROOM]; 2]>::uninit();
        let start = room.as_mut_ptr().cast::<u8>();
        // SAFETY: two separate stages, which outlive their uses below.
        let [before, spare] = unsafe { [0, ROOM].map(|at| UserBuf::from_raw(start.add(at), data.len())) };
        let scattered = data.contiguous().is_none();
        let operand = if operand.contiguous().is_some() {
            operand
        } else {
            spare.copy_from(operand);
            &spare
        };
        self.atomically(|| {
            if old.is_some() || scattered && update.kernel.is_some() {
                // SAFETY: the first stage has room for the data.
                unsafe { data.read_raw(0, start, data.len()) };
            }
            match update.kernel {
                Some(kernel) if scattered => {
                    kernel.apply(operand, &before, &spare);
                    data.copy_from(&spare);
                }
                Some(kernel) => kernel.apply(operand, data, data),
                None if update.op == BuiltinOp::Replace => data.copy_from(operand),
                None => {}
            }
        });
        if let Some(old) = old {
            // SAFETY: the first stage was filled under the lock.
            old.write_at(0, unsafe { std::slice::from_raw_parts(start, data.len()) });
        }
    }

    /// `values` holds the new value and then the one to compare with; the old one replaces the first.
    pub(super) fn swap(&self, data: &UserBuf, values: &mut [u8]) {
        let (new, expected) = values.split_at_mut(data.len());
        let old = &mut [0; 16][..data.len()];
        self.atomically(|| {
            data.read_at(0, old);
            if old == expected {
                data.write_at(0, new);
            }
        });
        new.copy_from_slice(old);
    }
}

/// What an accumulate does to its target.
#[derive(Clone, Copy)]
pub(super) struct Update {
    pub op: BuiltinOp,
    pub primitive: Primitive,
    /// The data may be cut at multiples of this.
    pub unit: usize,
    kernel: Option<Kernel>,
}

impl Update {
    #[inline(always)]
    pub fn new(op: BuiltinOp, primitive: Primitive) -> Result<Self> {
        let copies = matches!(op, BuiltinOp::Replace | BuiltinOp::NoOp);
        let kernel = if copies { None } else { Some(Kernel::of(op, primitive)?) };
        Ok(Self { op, primitive, unit: primitive.size().max(1), kernel })
    }

    pub fn only_reading(self) -> Self {
        Self { op: BuiltinOp::NoOp, kernel: None, ..self }
    }
}

/// A rank's part that this process can load from and store to.
#[derive(Clone, Copy)]
pub struct MappedPart {
    base: *mut u8,
    locks: NonNull<PartLocks>,
}

// SAFETY: the constructor's contract holds for any thread.
unsafe impl Send for MappedPart {}

impl MappedPart {
    /// # Safety
    /// The part and its locks stay valid for as long as the window does.
    pub unsafe fn new(base: *mut u8, locks: NonNull<PartLocks>) -> Self {
        Self { base, locks }
    }

    #[inline(always)]
    pub(super) fn base(self) -> *mut u8 {
        self.base
    }

    #[inline(always)]
    pub(super) fn locks(&self) -> &PartLocks {
        // SAFETY: the promise made to `new`; locks are all atomics.
        unsafe { self.locks.as_ref() }
    }
}

/// The memory of a window, as one rank sees it.
pub struct WindowMemory {
    /// With `None` for this rank, when it is the only one.
    parts: Vec<(Option<i32>, MappedPart)>,
    /// For a dynamic window.
    attached: Option<Attached>,
    _owned: Box<dyn Send>,
}

impl WindowMemory {
    /// Memory that no other process has mapped, which `owner` may keep alive.
    ///
    /// # Safety
    /// As many bytes as this rank's shape says stay valid at `base` for as long as the window does.
    pub unsafe fn private(base: *mut u8, owner: impl Send + 'static) -> Self {
        let locks = std::sync::Arc::new(PartLocks::default());
        let mapped = MappedPart { base, locks: NonNull::from(&*locks) };
        Self { parts: vec![(None, mapped)], attached: None, _owned: Box::new((locks, owner)) }
    }

    pub fn dynamic() -> Self {
        // SAFETY: each access is checked against what has been attached instead.
        Self { attached: Some(Attached::default()), ..unsafe { Self::private(std::ptr::null_mut(), ()) } }
    }

    /// The parts of several ranks, this one among them, in memory that `owner` keeps alive.
    pub fn shared(parts: impl Iterator<Item = (i32, MappedPart)>, owner: impl Send + 'static) -> Self {
        let parts = parts.map(|(rank, mapped)| (Some(rank), mapped)).collect();
        Self { parts, attached: None, _owned: Box::new(owner) }
    }

    /// Keeps the locks of shared parts, but moves each part to its base, or leaves it out.
    ///
    /// # Safety
    /// As for [`Self::private`], for each part.
    pub unsafe fn with_bases(self, bases: Vec<Option<*mut u8>>, owner: impl Send + 'static) -> Self {
        let moved = |((rank, part), base): ((_, MappedPart), Option<_>)| {
            Some((rank, MappedPart { base: base?, ..part }))
        };
        let parts = self.parts.into_iter().zip(bases).filter_map(moved).collect();
        Self { parts, attached: None, _owned: Box::new((self._owned, owner)) }
    }

    /// For memory that no other process has mapped.
    pub fn own_base(&self) -> *mut u8 {
        self.parts[0].1.base
    }

    pub(super) fn mapped(&self, me: i32) -> impl Iterator<Item = (i32, MappedPart)> {
        self.parts.iter().map(move |&(rank, mapped)| (rank.unwrap_or(me), mapped))
    }

    #[inline(always)]
    pub(super) fn is_dynamic(&self) -> bool {
        self.attached.is_some()
    }

    pub(super) fn attached(&mut self) -> Result<&mut Attached> {
        self.attached
            .as_mut()
            .ok_or_else(|| error!(RmaFlavor, "the window is not from MPI_Win_create_dynamic"))
    }

    /// Whether `extent` lies in this rank's own part, which has `bytes` unless the window is dynamic.
    pub(super) fn holds(&self, extent: Extent, bytes: usize) -> bool {
        let Some(attached) = &self.attached else { return extent.fits_in(bytes) };
        let (low, high) = extent.bounds();
        attached.covers(low, high)
            || extent.datatype.is_some_and(|datatype| {
                // One datatype may reach into several regions.
                let mut covered = true;
                datatype.for_each_run(0, extent.bytes, &mut |offset, bytes| {
                    let start = extent.place as i128 + offset as i128;
                    covered &= attached.covers(start, start + bytes as i128);
                });
                covered
            })
    }
}

/// Where an access lies, from the base of its target.
#[derive(Clone, Copy)]
pub(super) struct Extent<'a> {
    pub place: isize,
    /// Packed bytes; never zero.
    pub bytes: usize,
    /// `None` for data in one piece.
    pub datatype: Option<&'a Datatype>,
}

impl Extent<'_> {
    /// The first byte, and the one after the last.
    #[inline(always)]
    pub fn bounds(self) -> (i128, i128) {
        let place = self.place as i128;
        let Some(datatype) = self.datatype else { return (place, place + self.bytes as i128) };
        let last = (self.bytes / datatype.size() - 1) as i128 * datatype.extent() as i128;
        let low = place + datatype.true_lower_bound() as i128;
        (low + last.min(0), low + last.max(0) + datatype.true_extent() as i128)
    }

    #[inline(always)]
    pub fn fits_in(self, bytes: usize) -> bool {
        let (low, high) = self.bounds();
        low >= 0 && high <= bytes as i128
    }

    /// # Safety
    /// The extent lies in the part.
    #[inline(always)]
    pub unsafe fn within(self, part: MappedPart) -> UserBuf {
        let address = std::ptr::with_exposed_provenance_mut(
            part.base.expose_provenance().wrapping_add_signed(self.place),
        );
        // SAFETY: the caller's promise, and the one made for the part.
        let data = unsafe {
            match self.datatype {
                None => UserBuf::from_raw(address, self.bytes),
                Some(datatype) => UserBuf::new(address, self.bytes / datatype.size(), datatype)
                    .expect("the length has been checked"),
            }
        };
        data.located()
    }
}

/// The regions of a dynamic window.
#[derive(Default)]
pub(super) struct Attached {
    /// The end of each, by its start.
    ends: BTreeMap<usize, usize>,
    /// These overlap nothing, and may share their address with anything.
    empty: Vec<usize>,
}

impl Attached {
    pub fn insert(&mut self, start: usize, bytes: usize) -> Result<()> {
        let end = start.saturating_add(bytes);
        match self.ends.range(..end).next_back() {
            _ if bytes == 0 => self.empty.push(start),
            Some((&other, &other_end)) if other_end > start => {
                return Err(error!(
                    RmaAttach,
                    "the {bytes} bytes at {start:#x} overlap the {} attached at {other:#x}",
                    other_end - other
                ));
            }
            _ => _ = self.ends.insert(start, end),
        }
        Ok(())
    }

    pub fn remove(&mut self, start: usize) -> Result<()> {
        match self.empty.iter().position(|&other| other == start) {
            Some(index) => _ = self.empty.swap_remove(index),
            None => {
                _ = self
                    .ends
                    .remove(&start)
                    .ok_or_else(|| error!(Base, "nothing is attached at {start:#x}"))?
            }
        }
        Ok(())
    }

    fn covers(&self, low: i128, high: i128) -> bool {
        let Ok(mut reached) = usize::try_from(low) else { return false };
        while (reached as i128) < high {
            match self.ends.range(..=reached).next_back() {
                Some((_, &end)) if end > reached => reached = end,
                _ => return false,
            }
        }
        true
    }
}
