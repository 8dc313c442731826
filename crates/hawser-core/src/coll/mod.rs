//! Collectives, as schedules of point-to-point steps.
//!
//! A call is turned into a *plan* (by a recipe from `planning` or `intercomm`) with the pure algorithms of [`hawser_proto::plan`], unless the
//! `cache` has one. A [`Schedule`] is a plan bound to buffers. One executor (`execute`) runs it for the blocking,
//! nonblocking and persistent forms. A blocking call first runs as many steps as need no request, which for short
//! data is mostly all.

mod cache;
mod call;
mod context;
mod execute;
mod intercomm;
mod interruption;
mod irregular;
mod mismatch;
mod planning;
mod regular;
mod schedule;
mod tag;

use std::collections::VecDeque;

use hawser_data::UserBuf;
use hawser_net::transport::{Linger, Miss};
use hawser_proto::Result;
use hawser_proto::envelope::Envelope;
use hawser_proto::plan::Domain;

use self::cache::{PlanCache, PlanKey};
pub use self::call::{Collective, ROOT_ELSEWHERE, ROOT_HERE, Reduction};
pub use self::execute::UserReduction;
pub use self::regular::Regular;
pub(crate) use self::schedule::Schedule;
pub(crate) use self::tag::name_of_tag;
use self::tag::next_envelope;
use crate::comm::Communicators;
use crate::objects::{CommId, Datatypes, Operations, RequestId, Table};
use crate::p2p::{MAX_TAG, PointToPoint};

#[derive(Default)]
pub(crate) struct Collectives {
    cache: PlanCache,
    /// The schedules that have requests. One is taken out while its steps run.
    running: Table<Option<Box<Schedule>>>,
    /// Those that are part of the way through a long copy or reduction.
    copying: VecDeque<RequestId>,
    user_reductions: VecDeque<UserReduction>,
}

impl Collectives {
    /// Whether a schedule needs this rank's polls to get on with its own data.
    #[inline(always)]
    pub fn is_copying(&self) -> bool {
        !self.copying.is_empty()
    }
}

/// A blocking call that cannot go on just now. After [`Miss::Empty`] it may be resumed; otherwise it must be launched.
pub(crate) struct Stalled {
    pub schedule: Box<Schedule>,
    pub miss: Miss,
}

/// The collective calls.
pub struct Coll<'a> {
    pub(crate) own: &'a mut Collectives,
    pub(crate) p2p: &'a mut PointToPoint,
    pub(crate) comms: &'a mut Communicators,
    pub(crate) types: &'a mut Datatypes,
    pub(crate) ops: &'a Operations,
}

impl Coll<'_> {
    pub fn start(&mut self, comm: CommId, call: Collective) -> Result<RequestId> {
        let schedule = self.prepare(comm, call, false)?;
        Ok(self.launch(schedule))
    }

    /// The same, but one with nothing to do gives [`RequestId::COMPLETED`].
    pub(crate) fn start_unless_empty(&mut self, comm: CommId, call: Collective) -> Result<RequestId> {
        let schedule = self.prepare(comm, call, false)?;
        if schedule.plan.steps().is_empty() && schedule.plan.is_whole() && !self.p2p.state.has_faults {
            self.own.cache.put(schedule);
            return Ok(RequestId::COMPLETED);
        }
        Ok(self.launch(schedule))
    }

    /// The fast path of a blocking call: runs its cached plan where it lies, and binds it to the buffers only if it
    /// stalls. `None` if nothing has been done; `Some(None)` if the call is complete.
    #[inline(always)]
    pub(crate) fn try_run(&mut self, id: CommId, call: Regular, linger: Linger) -> Option<Option<Stalled>> {
        let (comm, [main, own]) = (self.comms.find_unrevoked(id)?, call.plain_starts()?);
        let key = self.key_of(comm, call, true)?;
        let schedule = self.own.cache.find(&key)?;
        let starts = [schedule.scratch.as_ref()?.as_ptr(), main, own, own];
        let envelope = next_envelope(comm, true, call.kind);
        let outcome = schedule.run_without_request(
            self.p2p,
            envelope,
            linger,
            #[inline(always)]
            |_, span| {
                // SAFETY: the plan was made for buffers of the lengths in its key, and its spans lie within them.
                unsafe { UserBuf::from_raw(starts[span.buffer % 4].wrapping_add(span.offset), span.len) }
            },
        );
        let Err(miss) = outcome else { return Some(None) };
        // SAFETY: these are the buffers of the call, whose key has just been found.
        Some(Some(Stalled { schedule: unsafe { self.own.cache.take_found(main, own) }, miss }))
    }

    /// As [`Self::try_run`], for a call with lists of blocks.
    #[inline(always)]
    fn try_run_irregular(
        &mut self,
        id: CommId,
        call: &Collective,
        linger: Linger,
    ) -> Option<Option<Stalled>> {
        let (irregular, kind) = (call.irregular().filter(|_| !self.p2p.state.has_faults)?, call.kind());
        let comm = self.comms.find_unrevoked(id)?;
        let key = PlanKey::of_irregular(comm, kind, &irregular)?;
        let schedule =
            self.own.cache.find_irregular(&key, &irregular).filter(|schedule| schedule.scratch.is_some())?;
        let envelope = next_envelope(comm, true, kind);
        let outcome = schedule.run_without_request(
            self.p2p,
            envelope,
            linger,
            #[inline(always)]
            |schedule, span| match span.buffer.checked_sub(1) {
                Some(index) => irregular.block(index).part(span.offset, span.len),
                None => schedule.buffer(span),
            },
        );
        let Err(miss) = outcome else { return Some(None) };
        let mut schedule = self.own.cache.take();
        schedule.buffers.extend(irregular.blocks().cloned());
        Some(Some(Stalled { schedule, miss }))
    }

    /// Runs any blocking call as far as that needs no request. `None` if it is complete.
    pub(crate) fn run(&mut self, id: CommId, call: Collective, linger: Linger) -> Result<Option<Stalled>> {
        if let Some(stalled) = self.try_run_irregular(id, &call, linger) {
            return Ok(stalled);
        }
        let schedule = self.prepare(id, call, true)?;
        if self.p2p.state.has_faults && self.obstacle(&schedule).is_some() {
            return Ok(Some(Stalled { schedule, miss: Miss::NeedsPoll }));
        }
        Ok(self.resume(schedule, linger))
    }

    /// Takes the call's turn, and gives its schedule.
    #[inline(never)]
    fn prepare(&mut self, id: CommId, call: Collective, blocks: bool) -> Result<Box<Schedule>> {
        let (comm, kind) = (self.comms.get(id)?, call.kind());
        let irregular = call.irregular();
        let key = match &irregular {
            _ if comm.members.intercomm_ranges().is_some() => None,
            Some(irregular) => PlanKey::of_irregular(comm, kind, irregular),
            None => call.regular().and_then(|regular| self.key_of(comm, regular, blocks)),
        };
        let cache = &mut self.own.cache;
        let mut schedule = match (key, irregular) {
            (Some(key), None) if cache.find(&key).is_some() => self.rebind(&call)?,
            (Some(key), Some(irregular)) if cache.find_irregular(&key, &irregular).is_some() => {
                self.rebind(&call)?
            }
            (Some(_), Some(irregular)) => {
                irregular.write_shape(&mut cache.shape);
                let mut schedule = self.plan_afresh(id, call)?;
                std::mem::swap(&mut schedule.shape, &mut self.own.cache.shape);
                schedule
            }
            _ => self.plan_afresh(id, call)?,
        };
        (schedule.key, schedule.envelope) = (key, next_envelope(self.comms.get(id)?, blocks, kind));
        Ok(schedule)
    }

    /// Runs among both groups of an intercommunicator as if they were one.
    pub(crate) fn start_in_union(&mut self, id: CommId, call: Collective) -> Result<RequestId> {
        let (kind, mut schedule) = (call.kind(), self.empty_schedule(id)?);
        let layout = self.comms.union_layout(self.comms.get(id)?, |peer| self.p2p.transports.domain_of(peer));
        self.recipe(&mut schedule, layout, call)?(&mut schedule.plan);
        self.own.cache.provide_scratch(&mut schedule)?;
        schedule.envelope = next_envelope(self.comms.get(id)?, true, kind);
        Ok(self.launch(schedule))
    }

    /// Makes an inactive persistent collective. Every start runs the same plan.
    pub fn init(&mut self, id: CommId, call: Collective) -> Result<RequestId> {
        let (mut schedule, comm) = (self.plan_afresh(id, call)?, self.comms.get(id)?);
        comm.persistent_collectives.update(|count| count.wrapping_add(1) & MAX_TAG);
        let (context, tag) = (comm.context.get().persistent(), comm.persistent_collectives.get());
        schedule.envelope = Envelope { context, source: comm.rank_in_union() as i32, tag };
        Ok(self.add_request(schedule, true))
    }

    /// One with no steps yet, among all the members of `id`.
    fn empty_schedule(&mut self, id: CommId) -> Result<Box<Schedule>> {
        let (comm, mut schedule) = (self.comms.get(id)?, self.own.cache.take_unused());
        schedule.begin(id, comm.rank_in_union(), &comm.members.everyone);
        Ok(schedule)
    }

    #[inline(never)]
    fn plan_afresh(&mut self, id: CommId, call: Collective) -> Result<Box<Schedule>> {
        let (mut schedule, comm) = (self.empty_schedule(id)?, self.comms.get(id)?);
        let layout = match call {
            // In a job of sessions, a neighbour may not have started yet, and so not have shown its domain.
            Collective::Finalize => self.comms.layout_of(comm, comm.members.local(), |_| Domain::default()),
            _ => self.comms.layout(comm, |peer| self.p2p.transports.domain_of(peer)),
        };
        // Programs built on other MPIs expect a call with no data to wait for nobody.
        let is_skipped = comm.members.intercomm_ranges().is_none() && call.is_empty();
        let recipe = match comm.members.intercomm_ranges() {
            Some(groups) => self.intercomm_recipe(&mut schedule, groups, layout, call)?,
            None => self.recipe(&mut schedule, layout, call)?,
        };
        if !is_skipped {
            recipe(&mut schedule.plan);
        }
        schedule.recipe = (!schedule.plan.is_whole()).then_some(recipe);
        self.own.cache.provide_scratch(&mut schedule)?;
        Ok(schedule)
    }
}
