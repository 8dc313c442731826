//! Runs a schedule's steps. Blocking and nonblocking collectives differ only in who waits.

use std::slice::Iter;
use std::sync::Arc;

use hawser_data::{Kernel, SLICE_BYTES, UserBuf};
use hawser_net::transport::{FusedReduce, Linger, Miss, More};
use hawser_proto::envelope::Envelope;
use hawser_proto::plan::{Merge, SCRATCH, Span, Step};
use hawser_proto::{Peer, Result, error};
use hawser_sys::float_mode::FloatMode;

use super::{Coll, Schedule, Stalled};
use crate::comm::{Comm, Context};
use crate::objects::{Reducer, RequestId, UserReducer};
use crate::p2p::{Op, Owner, PointToPoint, Request, Target, Wakeup};

/// Of one shared slot. It covers all the children that a rank has on a host of 4,096.
const MAX_READERS: usize = 32;

/// A step that calls the user's function, and so has to run outside the lock.
pub struct UserReduction {
    collective: RequestId,
    reducer: Arc<UserReducer>,
    operands: [UserBuf; 3],
    mode: FloatMode,
}

impl UserReduction {
    pub fn run(&self) -> Result<()> {
        let [left, right, into] = &self.operands;
        self.mode.during(|| self.reducer.apply(left, right, into))
    }
}

#[inline(always)]
fn sends_before_next_wait(mut steps: Iter<Step>) -> bool {
    matches!(steps.find(|step| !matches!(step, Step::Receive { .. })), Some(Step::Send { .. }))
}

impl Schedule {
    pub(super) fn pattern(&self, from: usize) -> Envelope {
        Envelope { source: from as i32, ..self.envelope }
    }

    /// Does `step` if that needs no request and little time. `buffer` finds its data.
    #[inline(always)]
    fn try_step(
        &self,
        p2p: &mut PointToPoint,
        envelope: Envelope,
        step: &Step,
        following: Iter<Step>,
        linger: Linger,
        buffer: impl Fn(Span) -> UserBuf,
    ) -> std::result::Result<(), Miss> {
        let is_done = match *step {
            Step::Send { to, data } => p2p.try_send_to(self.group.at(to), envelope, &buffer(data), More::No),
            Step::Receive { from, into } => {
                // Waiting here must not delay a send that the plan starts before its next wait.
                let may_wait = !sends_before_next_wait(following);
                let (peer, linger) = (self.group.at(from), if may_wait { linger } else { Linger::NO });
                let outcome = p2p.try_receive_from(
                    peer,
                    &Envelope { source: from as i32, ..envelope },
                    &buffer(into),
                    into.len,
                    linger,
                );
                return outcome.map(drop).map_err(|miss| if may_wait { miss } else { Miss::NeedsPoll });
            }
            Step::Copy { from, into } if from.len == into.len && into.len <= SLICE_BYTES => {
                buffer(into).copy_from(&buffer(from));
                true
            }
            Step::Reduce { left, right, into } => match self.reducer {
                _ if into.len == 0 => true,
                Some(Reducer::Builtin(kernel)) if into.len <= SLICE_BYTES => {
                    kernel.apply(&buffer(left), &buffer(right), &buffer(into));
                    true
                }
                _ => false,
            },
            Step::Wait => true,
            _ => false,
        };
        if is_done { Ok(()) } else { Err(Miss::NeedsPoll) }
    }

    /// Runs steps until one needs a request.
    #[inline(always)]
    pub(super) fn run_without_request(
        &mut self,
        p2p: &mut PointToPoint,
        envelope: Envelope,
        linger: Linger,
        buffer: impl Fn(&Self, Span) -> UserBuf,
    ) -> std::result::Result<(), Miss> {
        let mut steps = self.plan.steps()[self.next..].iter();
        // With no request under way, there is nothing to wait for.
        while let Some(step) = steps.find(|step| !matches!(step, Step::Wait)) {
            if let Err(miss) = self.try_step(
                p2p,
                envelope,
                step,
                steps.clone(),
                linger,
                #[inline(always)]
                |span| buffer(self, span),
            ) {
                if let Step::Share(count) = *step {
                    let sent =
                        self.share(p2p, envelope, &steps.as_slice()[..count], |span| buffer(self, span));
                    steps = steps.as_slice()[sent..].iter();
                    continue;
                }
                (self.next, self.envelope) = (self.plan.steps().len() - steps.len() - 1, envelope);
                return Err(miss);
            }
        }
        Ok(())
    }

    /// Does the first of `sends`, which have the same data, with one copy. Returns how many.
    #[cold]
    fn share(
        &self,
        p2p: &mut PointToPoint,
        envelope: Envelope,
        sends: &[Step],
        buffer: impl Fn(Span) -> UserBuf,
    ) -> usize {
        let (mut peers, mut shared) = ([Peer(0); MAX_READERS], Span::EMPTY);
        for (peer, send) in peers.iter_mut().zip(sends) {
            let Step::Send { to, data } = *send else { unreachable!("the plan has promised sends") };
            (*peer, shared) = (self.group.at(to), data);
        }
        p2p.try_send_to_many(&peers[..sends.len().min(MAX_READERS)], envelope, &buffer(shared))
    }

    fn following(&self) -> &[Step] {
        &self.plan.steps()[self.next + 1..]
    }

    /// `Some` if a merge's operand comes by a pull that can reduce it.
    fn fused_kernel(&self, p2p: &mut PointToPoint, merge: Merge) -> Option<Kernel> {
        let Some(Reducer::Builtin(kernel)) = self.reducer else { return None };
        let limits = p2p.transports.limits(self.group.at(merge.from));
        (limits.reduces_in_pull && merge.into.len > limits.eager_bytes && kernel.unit().is_power_of_two())
            .then_some(kernel)
    }

    /// Does a slice of a [`Step::Copies`], and returns whether that was the last.
    fn do_copies(&mut self, index: usize) -> bool {
        let (mut copies, mut bytes) = (self.copies.take().unwrap_or_else(|| self.plan.copies(index)), 0);
        while bytes < SLICE_BYTES {
            let Some((from, into)) = copies.next() else { return true };
            self.buffer(into).copy_from(&self.buffer(from));
            bytes += into.len;
        }
        self.copies = Some(copies);
        false
    }

    /// Does part of a long copy or reduction, and returns whether that was the last.
    fn do_slice(&mut self, step: Step) -> bool {
        let (into, unit) = match (step, &self.reducer) {
            (Step::Copy { into, .. }, _) => (into, 1),
            (Step::Reduce { into, .. }, Some(Reducer::Builtin(kernel))) => (into, kernel.unit()),
            (Step::Copies(index), _) => return self.do_copies(index),
            _ => unreachable!("only these are done in slices"),
        };
        let len = (SLICE_BYTES - SLICE_BYTES % unit).min(into.len - self.sliced_bytes);
        let slice = |span: Span| self.buffer(span.part(self.sliced_bytes, len));
        match (step, &self.reducer) {
            (Step::Reduce { left, right, .. }, Some(Reducer::Builtin(kernel))) => {
                kernel.apply(&slice(left), &slice(right), &slice(into))
            }
            (Step::Copy { from, .. }, _) => slice(into).copy_from(&slice(from)),
            _ => {}
        }
        self.sliced_bytes = (self.sliced_bytes + len) % into.len;
        self.sliced_bytes == 0
    }
}

impl Coll<'_> {
    /// Goes on with a blocking call's schedule, as far as that needs no request.
    #[inline(never)]
    pub(crate) fn resume(&mut self, mut schedule: Box<Schedule>, linger: Linger) -> Option<Stalled> {
        match schedule.run_without_request(self.p2p, schedule.envelope, linger, Schedule::buffer) {
            Ok(()) if schedule.plan.is_whole() => self.recycle(schedule),
            Ok(()) => {
                schedule.next = schedule.plan.steps().len();
                return Some(Stalled { schedule, miss: Miss::NeedsPoll });
            }
            Err(miss) => return Some(Stalled { schedule, miss }),
        }
        None
    }

    fn recycle(&mut self, schedule: Box<Schedule>) {
        self.own.cache.put(schedule);
    }

    /// Gives a schedule a request, and runs it as far as it goes.
    #[inline(never)]
    pub(crate) fn launch(&mut self, schedule: Box<Schedule>) -> RequestId {
        let id = self.add_request(schedule, false);
        self.restart(id);
        id
    }

    pub(super) fn add_request(&mut self, schedule: Box<Schedule>, is_persistent: bool) -> RequestId {
        if let Some(Reducer::User(reducer)) = &schedule.reducer {
            self.types.hold(reducer.id);
        }
        let comm =
            self.comms.find(schedule.comm).expect("no thread frees a communicator within its collective");
        let op = Op::Collective { schedule: self.own.running.insert(Some(schedule)), open: 0 };
        self.p2p.state.add(if is_persistent {
            Request::persistent(comm, op)
        } else {
            Request::new(comm, Owner::User, op)
        })
    }

    fn slot_of(&self, id: RequestId) -> u32 {
        let Op::Collective { schedule, .. } = self.p2p.state.requests[id.0].op else {
            unreachable!("the request is a collective")
        };
        schedule
    }

    pub(super) fn schedule_of(&self, id: RequestId) -> &Schedule {
        self.own.running[self.slot_of(id)].as_ref().expect("its steps are not running")
    }

    /// Starts an active request's schedule in the calling thread's floating-point mode.
    pub(crate) fn restart(&mut self, id: RequestId) {
        let slot = self.slot_of(id);
        self.own.running[slot].iter_mut().for_each(|schedule| schedule.mode = FloatMode::current());
        if self.p2p.state.has_faults
            && let Some(error) = self.obstacle(self.schedule_of(id))
        {
            self.p2p.state.set_error(id, error);
        }
        self.advance(id);
        self.settle();
    }

    /// Does a slice of a long copy, and goes on with the schedules whose transfers have ended.
    #[inline(never)]
    pub(crate) fn poll(&mut self) {
        if let Some(id) = self.own.copying.pop_front() {
            // The copy goes on although transfers may be open.
            *self.open_transfers(id) -= 1;
            self.advance(id);
        }
        self.settle();
    }

    pub(super) fn settle(&mut self) {
        loop {
            self.p2p.run_deferred();
            match self.p2p.state.wakeups.pop_front() {
                Some(Wakeup::Idle(id)) => self.advance(id),
                Some(Wakeup::Failed(id)) => self.abandon(id),
                None => return,
            }
        }
    }

    /// Runs steps until one has to wait.
    fn advance(&mut self, id: RequestId) {
        let slot = self.slot_of(id);
        let mut schedule = self.own.running[slot].take().expect("a schedule runs once at a time");
        let comm = self.p2p.state.requests[id.0].comm.clone();
        // Counts as an open transfer, so that one which ends at once does not wake the schedule again.
        *self.open_transfers(id) += 1;
        let mode = schedule.mode;
        mode.during(|| while self.run_step(id, &comm, &mut schedule) {});
        *self.open_transfers(id) -= 1;
        if *self.open_transfers(id) > 0 {
            return self.own.running[slot] = Some(schedule);
        }
        self.conclude(id, &comm, &mut schedule);
        if self.p2p.state.requests[id.0].is_persistent {
            schedule.rewind();
            self.own.running[slot] = Some(schedule);
        } else {
            self.own.running.remove(slot);
            self.retire(schedule);
        }
        self.p2p.state.complete(id);
    }

    pub(super) fn open_transfers(&mut self, id: RequestId) -> &mut u32 {
        self.p2p.state.requests[id.0].open_transfers()
    }

    /// Returns whether to go on with the next.
    fn run_step(&mut self, id: RequestId, comm: &Comm, schedule: &mut Schedule) -> bool {
        let Some(&step) = schedule.plan.steps().get(schedule.next) else {
            return *self.open_transfers(id) == 1 && self.begin_next_piece(id, schedule);
        };
        let step = match step {
            Step::BeginMerge(merge) if schedule.fused_kernel(self.p2p, merge).is_none() => merge.as_receive(),
            Step::EndMerge(merge) if schedule.fused_kernel(self.p2p, merge).is_none() => merge.as_reduce(),
            step => step,
        };
        let goes_on = match step {
            Step::Wait => *self.open_transfers(id) == 1,
            _ if self.p2p.state.requests[id.0].error.is_some() => {
                if self.fault_of(id).is_none() {
                    self.give_up_step(comm, schedule, step);
                }
                true
            }
            _ if schedule
                .try_step(
                    self.p2p,
                    schedule.envelope,
                    &step,
                    schedule.following().iter(),
                    Linger::NO,
                    |span| schedule.buffer(span),
                )
                .is_ok() =>
            {
                true
            }
            Step::Send { to, data } => {
                *self.open_transfers(id) += 1;
                let (peer, data) = (schedule.group.at(to), schedule.buffer(data));
                self.p2p.send_for(Owner::Collective(id), comm, peer, schedule.envelope, data);
                true
            }
            Step::Receive { from, into } => {
                self.receive(id, comm, schedule, from, schedule.buffer(into).into());
                true
            }
            Step::BeginMerge(merge @ Merge { from, own, into, own_is_left, .. }) => {
                let (own, mode) = (schedule.buffer(own), schedule.mode);
                let fused = |kernel| Box::new(FusedReduce { kernel, mode, own, own_is_left });
                let reduce = schedule.fused_kernel(self.p2p, merge).map(fused);
                self.receive(id, comm, schedule, from, Target { buffer: schedule.buffer(into), reduce });
                true
            }
            Step::EndMerge(_) => true,
            Step::Share(count) => {
                let sends = &schedule.following()[..count];
                schedule.next +=
                    schedule.share(self.p2p, schedule.envelope, sends, |span| schedule.buffer(span));
                true
            }
            Step::Expect { fingerprint, found } => {
                if schedule.buffer(found).to_vec() != fingerprint.to_ne_bytes() {
                    let error = error!(
                        Truncate,
                        "message truncated or too short: the ranks of a collective disagree on its counts"
                    );
                    *self.open_transfers(id) += 1;
                    self.p2p.state.close_transfer(id, Some(error));
                }
                true
            }
            Step::Store { first, into } => {
                schedule.buffer(into).write_at(0, schedule.plan.constants(first, into.len));
                true
            }
            Step::Copy { from, into } if from.len != into.len => {
                let error = error!(
                    Truncate,
                    "message {}: this rank sends itself {} bytes in a collective, but the receive buffer holds {} bytes",
                    if from.len > into.len { "truncated" } else { "too short" },
                    from.len,
                    into.len
                );
                *self.open_transfers(id) += 1;
                self.p2p.state.close_transfer(id, Some(error));
                true
            }
            Step::Reduce { left, right, into } if let Some(Reducer::User(reducer)) = &schedule.reducer => {
                let (reducer, operands) =
                    (reducer.clone(), [left, right, into].map(|span| schedule.buffer(span)));
                self.own.user_reductions.push_back(UserReduction {
                    collective: id,
                    reducer,
                    operands,
                    mode: schedule.mode,
                });
                *self.open_transfers(id) += 1;
                false
            }
            Step::Copy { .. } | Step::Reduce { .. } | Step::Copies(_) if schedule.do_slice(step) => true,
            Step::Copy { .. } | Step::Reduce { .. } | Step::Copies(_) => {
                *self.open_transfers(id) += 1;
                self.own.copying.push_back(id);
                return false;
            }
        };
        (schedule.next, schedule.sliced_bytes) = (schedule.next + 1, 0);
        goes_on
    }

    fn receive(&mut self, id: RequestId, comm: &Comm, schedule: &Schedule, from: usize, into: Target) {
        *self.open_transfers(id) += 1;
        let (peer, pattern) = (schedule.group.at(from), schedule.pattern(from));
        self.p2p.state.receive_for(Owner::Collective(id), comm, Some(peer), pattern, into);
    }

    /// Returns whether there is one. A collective that has failed cannot trust the numbers that it has received.
    fn begin_next_piece(&mut self, id: RequestId, schedule: &mut Schedule) -> bool {
        let has_failed = self.p2p.state.requests[id.0].error.is_some();
        let Some(reads) = schedule.plan.next_reads().filter(|reads| reads.len == 0 || !has_failed) else {
            return false;
        };
        let read = schedule.buffer(reads).to_vec();
        schedule.plan.next_piece(&read);
        schedule.next = 0;
        self.own.cache.provide_scratch(schedule).map_err(|error| self.p2p.state.set_error(id, error)).is_ok()
    }

    /// For an inactive persistent collective whose request is about to go.
    pub(crate) fn free(&mut self, id: RequestId) {
        let schedule = self.own.running.take(self.slot_of(id)).flatten();
        schedule.into_iter().for_each(|schedule| self.retire(schedule));
    }

    fn retire(&mut self, mut schedule: Box<Schedule>) {
        if let Some(comm) = schedule.new_comm.take().and_then(|comm| self.comms.find(comm)) {
            let mut context = [0; 8];
            schedule.buffers[SCRATCH].read_at(0, &mut context);
            comm.context.set(Context(u64::from_ne_bytes(context)));
        }
        if let Some(Reducer::User(reducer)) = &schedule.reducer {
            self.types.release(reducer.id);
        }
        self.recycle(schedule);
    }

    /// A reduction for an application thread to run, outside the lock, and then to hand back.
    #[inline(always)]
    pub fn take_user_reduction(&mut self) -> Option<UserReduction> {
        self.own.user_reductions.pop_front()
    }

    pub fn finish_user_reduction(&mut self, reduction: UserReduction, outcome: Result<()>) {
        self.p2p.state.close_transfer(reduction.collective, outcome.err());
        self.settle();
    }
}
