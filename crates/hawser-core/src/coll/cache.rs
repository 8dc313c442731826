//! The plans of recent calls. Programs repeat a few shapes, so most calls only bind a plan to their buffers.

use hawser_data::{Scratch, UserBuf};
use hawser_proto::Result;
use hawser_proto::plan::SCRATCH;

use super::irregular::Irregular;
use super::regular::predefined_operands;
use super::tag::Kind;
use super::{Coll, Collective, Reduction, Regular, Schedule};
use crate::comm::Communicator;
use crate::objects::Reducer;

const CACHED_PLANS: usize = 16;
/// Some programs' counts never repeat, and must not push out all the other plans.
const CACHED_IRREGULAR_PLANS: usize = CACHED_PLANS / 2;
/// In a key's `call`.
const IRREGULAR: u64 = 1 << 31;
/// A longer plan takes little time to make beside running it, and is not worth its memory.
const MAX_CACHED_STEPS: usize = 1024;
/// Working memory up to this size stays with its plan.
const OWN_SCRATCH_BYTES: usize = 64 << 10;
/// One larger piece, up to this size, is kept for any plan, which spares it the page faults.
const SPARE_SCRATCH_BYTES: usize = 16 << 20;

/// All that a plan depends on but an irregular call's shape, in words that compare quickly.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct PlanKey {
    /// No two of a process's communicators ever share one.
    context: u64,
    /// The root, the kind and flags.
    call: u64,
    /// Of the main buffer and of the rank's own, or `usize::MAX` for none. An irregular call has its numbers of blocks.
    bytes: (usize, usize),
    /// The ids of a predefined operation and datatype. For any other, whose id may be reused, the datatype's size.
    operands: u64,
}

impl PlanKey {
    /// `None` if its plan would be too long to keep.
    #[inline(always)]
    pub fn of_irregular(comm: &Communicator, kind: Kind, call: &Irregular) -> Option<Self> {
        let counts = call.counts();
        (counts.0 + counts.1 < MAX_CACHED_STEPS).then(|| Self {
            context: comm.context.get().0,
            call: (call.root as u64) << 32 | IRREGULAR | kind as u64,
            bytes: counts,
            operands: call.operands,
        })
    }

    fn is_irregular(&self) -> bool {
        self.call & IRREGULAR != 0
    }
}

#[derive(Default)]
pub(super) struct PlanCache {
    /// The first is the next to go.
    #[allow(clippy::vec_box, reason = "a call takes the box as it is")]
    schedules: Vec<Box<Schedule>>,
    /// Where the last one was found.
    hint: usize,
    /// One with no plan worth keeping, for its allocations.
    unused: Option<Box<Schedule>>,
    spare_scratch: Option<Scratch>,
    /// That of the irregular call which is being planned.
    pub shape: Vec<usize>,
}

impl PlanCache {
    #[inline(always)]
    pub fn find(&mut self, key: &PlanKey) -> Option<&mut Schedule> {
        if self.schedules.get(self.hint).is_none_or(|schedule| schedule.key.as_ref() != Some(key)) {
            self.hint = self.position(key.context, key.call, key.bytes, key.operands)?;
        }
        self.schedules.get_mut(self.hint).map(|schedule| &mut **schedule)
    }

    /// It takes the key in parts, so that a caller can keep them in registers.
    #[inline(never)]
    fn position(&self, context: u64, call: u64, bytes: (usize, usize), operands: u64) -> Option<usize> {
        let key = PlanKey { context, call, bytes, operands };
        self.schedules.iter().rposition(|schedule| schedule.key == Some(key))
    }

    #[inline(always)]
    pub fn find_irregular(&mut self, key: &PlanKey, call: &Irregular) -> Option<&mut Schedule> {
        let fits =
            |schedule: &Schedule| schedule.key.as_ref() == Some(key) && call.has_shape(&schedule.shape);
        if !self.schedules.get(self.hint).is_some_and(|schedule| fits(schedule)) {
            self.hint = self.schedules.iter().rposition(|schedule| fits(schedule))?;
        }
        Some(&mut self.schedules[self.hint])
    }

    /// Takes the schedule that was found last.
    pub fn take(&mut self) -> Box<Schedule> {
        self.schedules.remove(self.hint)
    }

    /// The same, and binds it to buffers in one piece.
    ///
    /// # Safety
    /// They are as long as its key says, and are vouched for as [`UserBuf::new`] asks.
    #[inline(never)]
    pub unsafe fn take_found(&mut self, main: *mut u8, own: *mut u8) -> Box<Schedule> {
        let mut schedule = self.take();
        let (main_bytes, own_bytes) = schedule.key.expect("a cached plan has a key").bytes;
        let buffers =
            [(main, main_bytes), (own, own_bytes)].into_iter().filter(|&(_, bytes)| bytes != usize::MAX);
        // SAFETY: the caller's promise.
        schedule.buffers.extend(buffers.map(|(start, bytes)| unsafe { UserBuf::from_raw(start, bytes) }));
        schedule
    }

    /// Drops the plans of a communicator, so that its calls miss the fast path.
    pub fn forget(&mut self, context: u64) {
        self.schedules.retain(|schedule| schedule.key.is_none_or(|key| key.context != context));
    }

    pub fn take_unused(&mut self) -> Box<Schedule> {
        self.unused.take().unwrap_or_default()
    }

    /// Provides the working memory that the plan has set aside. A later piece finds in it what the last has left.
    #[inline(never)]
    pub fn provide_scratch(&mut self, schedule: &mut Schedule) -> Result<()> {
        let bytes = schedule.plan.scratch_bytes();
        let fits = |scratch: &mut Scratch| scratch.capacity() >= bytes;
        if !schedule.scratch.as_mut().is_some_and(fits) {
            let spare = self.spare_scratch.take_if(|spare| bytes > OWN_SCRATCH_BYTES && fits(spare));
            let larger = spare.map_or_else(|| Scratch::zeroed(bytes), Ok)?;
            if !schedule.plan.is_first_piece() {
                let held = &schedule.buffers[SCRATCH];
                // SAFETY: the buffer is used only here.
                unsafe { larger.lend(held.len()) }.copy_from(held);
            }
            schedule.scratch = Some(larger);
        }
        let scratch = schedule.scratch.as_ref().expect("it has just been provided");
        // SAFETY: the schedule keeps the memory until every transfer of its plan has ended, and gets new before it runs again.
        schedule.buffers[SCRATCH] = unsafe { scratch.lend(bytes) };
        Ok(())
    }

    /// Takes a schedule that has ended.
    pub fn put(&mut self, mut schedule: Box<Schedule>) {
        (schedule.next, schedule.recipe, schedule.copies) = (0, None, None);
        schedule.buffers.truncate(1);
        schedule.buffers.shrink_to(MAX_CACHED_STEPS);
        schedule.reducer.take_if(|reducer| matches!(reducer, Reducer::User(_)));
        if let Some(scratch) = schedule.scratch.take_if(|scratch| scratch.capacity() > OWN_SCRATCH_BYTES) {
            let spare_bytes = self.spare_scratch.as_ref().map_or(0, Scratch::capacity);
            if (spare_bytes..=SPARE_SCRATCH_BYTES).contains(&scratch.capacity()) {
                self.spare_scratch = Some(scratch);
            }
        }
        if schedule.key.is_none()
            || !schedule.plan.is_whole()
            || schedule.plan.steps().len() > MAX_CACHED_STEPS
        {
            schedule.plan.reset(0, 0);
            return self.unused = Some(schedule);
        }
        let is_irregular = |schedule: &Schedule| schedule.key.is_some_and(|key| key.is_irregular());
        if is_irregular(&schedule) {
            let mut places = (0..self.schedules.len()).rev().filter(|&at| is_irregular(&self.schedules[at]));
            if let Some(oldest) = places.nth(CACHED_IRREGULAR_PLANS - 1) {
                self.unused = Some(self.schedules.remove(oldest));
            }
        }
        if self.schedules.len() == CACHED_PLANS {
            self.unused = Some(self.schedules.remove(0));
        }
        self.schedules.push(schedule);
    }
}

impl Coll<'_> {
    /// `None` if an argument is invalid, which planning will explain, or if a datatype has no size.
    #[inline(always)]
    pub(super) fn key_of(&self, comm: &Communicator, call: Regular, blocks: bool) -> Option<PlanKey> {
        let Regular { kind, main, own, root, reduction } = call;
        let (operands, commutes) = match reduction {
            None => (0, None),
            Some((op, datatype)) if let Some(operands) = predefined_operands(op, datatype) => {
                (operands, None)
            }
            Some((op, datatype)) => (
                self.types.get(datatype).ok().filter(|it| it.size() > 0)?.size() as u64,
                Some(self.ops.commutes(op).ok()?),
            ),
        };
        let is_own_scattered = own.is_some_and(|own| own.start.is_none());
        let flags =
            [blocks, commutes.is_some(), commutes == Some(true), main.start.is_none(), is_own_scattered];
        let flags = flags.into_iter().fold(kind as u64, |word, flag| word << 1 | u64::from(flag));
        Some(PlanKey {
            context: comm.context.get().0,
            call: (root as u64) << 32 | flags,
            bytes: (main.bytes, own.map_or(usize::MAX, |own| own.bytes)),
            operands,
        })
    }

    /// Takes the plan that has just been found for `call`, and gives it the call's buffers.
    pub(super) fn rebind(&mut self, call: &Collective) -> Result<Box<Schedule>> {
        let mut schedule = self.own.cache.take();
        if let Some((main, own, _, reduction)) = call.regular_parts() {
            schedule.buffers.extend([main].into_iter().chain(own).cloned());
            if let Some(&Reduction { op, datatype, .. }) = reduction {
                schedule.reducer = Some(self.ops.reducer(op, self.types, datatype)?);
            }
        } else {
            let blocks = call.irregular().expect("the call has a key").blocks();
            blocks.for_each(|block| schedule.buffers.push(block.clone()));
        }
        if schedule.scratch.is_none() {
            self.own.cache.provide_scratch(&mut schedule)?;
        }
        Ok(schedule)
    }
}
