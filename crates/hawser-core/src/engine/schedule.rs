//! Runs a collective's plan. Blocking and nonblocking collectives differ only in who waits.

use std::sync::Arc;

use hawser_data::{Kernel, Scratch, UserBuf};
use hawser_proto::envelope::Envelope;
use hawser_proto::plan::{Plan, SCRATCH, Span, Step};
use hawser_proto::{Peer, Result, error};
use hawser_sys::float_mode::FloatMode;

use super::links::Route;
use super::request::{Fold, Held, Owner, Phase, Request, Work};
use crate::objects::{Context, Reducer, UserReducer};
use crate::{CommId, Engine, Group, Mode, RequestId};

const SPARE_SCHEDULES: usize = 4;
/// Up to this size, a rank whose collective fails tells every member. Beyond it that would take too many connections.
const MAX_TOLD_OF_FAILURE: usize = 64;
/// Working memory up to this size is kept for the next collective, which spares it the page faults.
const KEPT_SCRATCH_BYTES: usize = 16 << 20;

#[derive(Default)]
pub(super) struct Schedule {
    pub plan: Plan,
    pub reducer: Option<Reducer>,
    /// A communicator that gets the context which this collective leaves at the start of its scratch.
    pub names: Option<CommId>,
    /// The communicator's group, which outlives its handle here.
    group: Group,
    buffers: Vec<UserBuf>,
    scratch: Option<Scratch>,
    /// The step to run next.
    pub next: usize,
    /// See [`Engine::receive_directly`].
    pub looks: u32,
    /// That of the thread which started it, for whichever thread reduces.
    mode: FloatMode,
}

impl Schedule {
    /// Starts a plan for rank `rank` of `group`.
    #[inline]
    pub fn begin(&mut self, rank: usize, group: &Group) {
        self.plan.reset(rank, group.size());
        self.looks = 1;
        self.buffers.push(UserBuf::EMPTY);
        // Mostly it is the last collective's group, and then no locked instruction is needed.
        if !std::ptr::eq(group.peers(), self.group.peers()) {
            self.group = group.clone();
        }
    }

    pub fn group(&self) -> &Group {
        &self.group
    }

    #[inline]
    pub fn span(&mut self, buffer: UserBuf) -> Span {
        let span = Span { buffer: self.buffers.len(), offset: 0, len: buffer.len() };
        self.buffers.push(buffer);
        span
    }

    pub fn spans(&mut self, buffers: Vec<UserBuf>) -> Vec<Span> {
        buffers.into_iter().map(|buffer| self.span(buffer)).collect()
    }

    #[inline(always)]
    pub fn buffer(&self, span: Span) -> UserBuf {
        self.buffers[span.buffer].part(span.offset, span.len)
    }

    /// Provides the working memory that the plan has set aside.
    #[inline]
    pub fn allocate(&mut self) -> Result<()> {
        let bytes = self.plan.scratch_bytes();
        let scratch = match &mut self.scratch {
            Some(scratch) if scratch.capacity() >= bytes => scratch,
            other => other.insert(Scratch::zeroed(bytes)?),
        };
        // SAFETY: the schedule keeps the memory until every transfer of its plan has ended.
        self.buffers[SCRATCH] = unsafe { scratch.lend(bytes) };
        Ok(())
    }
}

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

impl Engine {
    #[inline]
    pub(super) fn spare_schedule(&mut self) -> Box<Schedule> {
        self.spare_schedules.pop().unwrap_or_default()
    }

    /// An empty plan among all the members of `comm`.
    #[inline]
    pub(super) fn schedule_for(&mut self, comm: CommId) -> Result<Box<Schedule>> {
        let mut schedule = self.spare_schedule();
        let comm = self.comm(comm)?;
        schedule.begin(comm.place(), &comm.members.everyone);
        Ok(schedule)
    }

    /// Starts a schedule whose memory has been allocated. Its messages carry `envelope`.
    #[inline]
    pub(super) fn launch(&mut self, comm: CommId, envelope: Envelope, schedule: Box<Schedule>) -> RequestId {
        let id = self.add_collective(comm, envelope, schedule, false);
        self.advance(id);
        self.do_chores();
        id
    }

    /// The same for a blocking call, which needs no request if no step has to wait.
    #[inline]
    pub(super) fn run_or_launch(
        &mut self,
        comm: CommId,
        envelope: Envelope,
        mut schedule: Box<Schedule>,
    ) -> RequestId {
        while let Some(&step) = schedule.plan.steps().get(schedule.next) {
            if step != Step::Wait && !self.try_step(&schedule, envelope, step, schedule.next + 1) {
                return self.launch(comm, envelope, schedule);
            }
            schedule.next += 1;
        }
        schedule.next = 0;
        // Only a request holds a user function's datatype.
        schedule.reducer = None;
        self.retire(schedule);
        RequestId::SENT
    }

    /// Does a step that needs nothing more, or else nothing. `following` is the number of the next.
    #[inline(always)]
    fn try_step(&mut self, schedule: &Schedule, envelope: Envelope, step: Step, following: usize) -> bool {
        match step {
            Step::Send { to, data } => {
                self.send_at_once(schedule.group.peers()[to], envelope, &schedule.buffer(data), false)
            }
            Step::Receive { from, into } => {
                let pattern = Envelope { source: from as i32, ..envelope };
                let waits = matches!(schedule.plan.steps().get(following), None | Some(Step::Wait));
                let looks = if waits { schedule.looks } else { 1 };
                self.receive_directly(
                    schedule.group.peers()[from],
                    &pattern,
                    &schedule.buffer(into),
                    into.len,
                    looks,
                )
                .is_some()
            }
            Step::Copy { from, into } if from.len == into.len => {
                schedule.buffer(into).copy_from(&schedule.buffer(from));
                true
            }
            Step::Reduce { into: Span { len: 0, .. }, .. } => true,
            Step::Reduce { left, right, into } => {
                let Some(Reducer::Builtin(kernel)) = schedule.reducer else { return false };
                kernel.apply(&schedule.buffer(left), &schedule.buffer(right), &schedule.buffer(into));
                true
            }
            Step::MayFold => self.folding_kernel(schedule, following).is_none(),
            Step::Wait | Step::Copy { .. } => false,
        }
    }

    #[inline]
    pub(super) fn add_collective(
        &mut self,
        comm: CommId,
        envelope: Envelope,
        mut schedule: Box<Schedule>,
        persistent: bool,
    ) -> RequestId {
        schedule.plan.wait();
        schedule.mode = FloatMode::current();
        if let Some(Reducer::User(reducer)) = &schedule.reducer {
            self.hold_type(reducer.id);
        }
        let (held, phase) =
            (Some(Held::Schedule(schedule)), if persistent { Phase::Inactive } else { Phase::Active });
        self.inbox.add(|| Request {
            envelope,
            held,
            phase,
            persistent,
            ..Request::without_data(Work::Collective, comm)
        })
    }

    pub(super) fn restart_collective(&mut self, id: RequestId) {
        if let Some(Held::Schedule(schedule)) = &mut self.inbox.requests[id.0].held {
            schedule.mode = FloatMode::current();
        }
        self.advance(id);
    }

    /// Runs steps until one has to wait.
    pub(super) fn advance(&mut self, id: RequestId) {
        let Some(Held::Schedule(schedule)) = self.inbox.requests[id.0].held.take() else {
            unreachable!("a collective has a schedule")
        };
        schedule.mode.during(|| self.run_steps(id, schedule));
    }

    #[inline(always)]
    fn run_steps(&mut self, id: RequestId, mut schedule: Box<Schedule>) {
        let request = &mut self.inbox.requests[id.0];
        let (comm, envelope, owner) = (request.comm, request.envelope, Owner::Collective(id));
        // Counts as an open transfer, so that one which ends at once does not queue a second advance.
        request.remaining = 1;
        let mut stopped = false;
        while !stopped && let Some(&step) = schedule.plan.steps().get(schedule.next) {
            schedule.next += 1;
            if self.inbox.requests[id.0].error.is_some() && step != Step::Wait {
                self.give_up_step(&schedule, comm, envelope, step);
                continue;
            }
            if self.try_step(&schedule, envelope, step, schedule.next) {
                continue;
            }
            match step {
                Step::Send { to, data } => {
                    let (peer, data) = (schedule.group.peers()[to], schedule.buffer(data));
                    self.inbox.requests[id.0].remaining += 1;
                    let send = self
                        .inbox
                        .add(|| Request::new(Work::Send(Mode::Standard), owner, comm, peer, envelope, data));
                    self.begin_send(send).expect("only a buffered send can be refused");
                }
                Step::Receive { from, into } => self.receive_for(
                    id,
                    Envelope { source: from as i32, ..envelope },
                    schedule.buffer(into),
                    None,
                ),
                Step::MayFold => {
                    self.fold(id, envelope, &mut schedule);
                    stopped = self.inbox.requests[id.0].remaining > 1
                }
                Step::Wait => stopped = self.inbox.requests[id.0].remaining > 1,
                Step::Copy { from, into } => {
                    let error = error!(
                        Truncate,
                        "message {}: this rank sends itself {} bytes in a collective, but the receive buffer holds {} bytes",
                        if from.len > into.len { "truncated" } else { "too short" },
                        from.len,
                        into.len
                    );
                    self.inbox.requests[id.0].remaining += 1;
                    self.inbox.close_transfer(id, Some(error));
                }
                Step::Reduce { left, right, into } => {
                    let Some(Reducer::User(reducer)) = schedule.reducer.as_ref() else {
                        unreachable!("a plan that reduces has an operation")
                    };
                    let operands = [schedule.buffer(left), schedule.buffer(right), schedule.buffer(into)];
                    self.user_reductions.push_back(UserReduction {
                        collective: id,
                        reducer: reducer.clone(),
                        operands,
                        mode: schedule.mode,
                    });
                    self.inbox.requests[id.0].remaining += 1;
                    stopped = true;
                }
            }
        }
        let request = &mut self.inbox.requests[id.0];
        if stopped {
            (request.remaining, request.held) = (request.remaining - 1, Some(Held::Schedule(schedule)));
            return;
        }
        schedule.next = 0;
        if request.error.is_some() && !request.persistent && schedule.group.size() <= MAX_TOLD_OF_FAILURE {
            // A rank that has chosen another plan may wait for a message that ours lacks.
            for to in (0..schedule.group.size()).filter(|&to| to != schedule.plan.rank()) {
                self.give_up_step(
                    &schedule,
                    comm,
                    envelope,
                    Step::Send { to, data: Span { buffer: SCRATCH, offset: 0, len: 0 } },
                );
            }
        }
        let request = &mut self.inbox.requests[id.0];
        if request.persistent {
            request.held = Some(Held::Schedule(schedule));
        } else {
            self.retire(schedule);
        }
        self.inbox.complete(id);
    }

    /// The ranks of a collective that has failed may not agree on its plan, so it waits for no more messages.
    #[cold]
    pub(super) fn abandon(&mut self, id: RequestId) {
        let parts = self.inbox.requests.entries().filter(|(_, part)| part.owner == Owner::Collective(id));
        for part in Vec::from_iter(parts.filter(|(_, part)| part.work == Work::Receive).map(|(part, _)| part))
        {
            let receive = &mut self.inbox.requests[part];
            if self
                .inbox
                .matcher
                .is_posted(receive.envelope.context, receive.place, |posted| posted.0 == part)
            {
                (receive.owner, receive.buffer, receive.held) =
                    (Owner::Nobody, UserBuf::EMPTY, Some(Held::Sink));
                self.inbox.close_transfer(id, None);
            }
        }
        self.inbox.close_transfer(id, None);
    }

    /// Keeps the others from waiting for a collective that has failed. Its empty messages make them fail too.
    #[cold]
    fn give_up_step(&mut self, schedule: &Schedule, comm: CommId, envelope: Envelope, step: Step) {
        let empty =
            |work, peer, envelope| Request::new(work, Owner::Nobody, comm, peer, envelope, UserBuf::EMPTY);
        match step {
            Step::Send { to, .. } => {
                let send = self
                    .inbox
                    .add(|| empty(Work::Send(Mode::Standard), schedule.group.peers()[to], envelope));
                self.inbox.let_go(send);
                self.begin_send(send).expect("only a buffered send can be refused");
            }
            Step::Receive { from, .. } => {
                let pattern = Envelope { source: from as i32, ..envelope };
                let sink = self
                    .inbox
                    .add(|| Request { held: Some(Held::Sink), ..empty(Work::Receive, Peer(0), pattern) });
                self.begin_receive(sink, &pattern);
            }
            _ => {}
        }
    }

    fn receive_for(&mut self, id: RequestId, pattern: Envelope, into: UserBuf, held: Option<Held>) {
        let collective = &mut self.inbox.requests[id.0];
        collective.remaining += 1;
        let request =
            Request::new(Work::Receive, Owner::Collective(id), collective.comm, Peer(0), pattern, into);
        let receive = self.inbox.add(|| Request { held, ..request });
        self.begin_receive(receive, &pattern);
    }

    /// `Some` if the data of the receive at step `at` will come in chunks that hold whole operands.
    fn folding_kernel(&mut self, schedule: &Schedule, at: usize) -> Option<Kernel> {
        let (Step::Receive { from, into }, Some(Reducer::Builtin(kernel))) =
            (schedule.plan.steps()[at], &schedule.reducer)
        else {
            return None;
        };
        let route = self.links.route(schedule.group.peers()[from]);
        let chunked = matches!(route, Route::Ring(_)) && into.len > self.links.eager_limit(route);
        Some(*kernel).filter(|kernel| chunked && kernel.unit().is_power_of_two())
    }

    /// Starts the next three steps as one.
    fn fold(&mut self, id: RequestId, envelope: Envelope, schedule: &mut Schedule) {
        let (
            Some(kernel),
            &[Step::Receive { from, into: theirs }, Step::Wait, Step::Reduce { left, right, into }, ..],
        ) = (self.folding_kernel(schedule, schedule.next), &schedule.plan.steps()[schedule.next..])
        else {
            unreachable!("the plan has promised these steps")
        };
        let mine_is_left = right == theirs;
        let fold = Fold {
            kernel,
            mode: schedule.mode,
            mine: schedule.buffer(if mine_is_left { left } else { right }),
            mine_is_left,
        };
        let pattern = Envelope { source: from as i32, ..envelope };
        self.receive_for(id, pattern, schedule.buffer(into), Some(Held::Fold(Box::new(fold))));
        schedule.next += 3;
    }

    pub(super) fn retire(&mut self, mut schedule: Box<Schedule>) {
        if let Some(comm) = schedule.names.take().and_then(|comm| self.comms.get_mut(comm.0)) {
            let mut context = [0; 8];
            schedule.buffers[SCRATCH].read_at(0, &mut context);
            comm.context = Context(u64::from_ne_bytes(context));
        }
        if let Some(Reducer::User(reducer)) = schedule.reducer.take() {
            self.release_type(reducer.id);
        }
        if self.spare_schedules.len() < SPARE_SCHEDULES {
            schedule.buffers.clear();
            schedule.scratch.take_if(|scratch| scratch.capacity() > KEPT_SCRATCH_BYTES);
            self.spare_schedules.push(schedule);
        }
    }

    /// A reduction for an application thread to run, outside the lock, and then to hand back.
    #[inline(always)]
    pub fn take_user_reduction(&mut self) -> Option<UserReduction> {
        self.user_reductions.pop_front()
    }

    pub fn finish_user_reduction(&mut self, reduction: UserReduction, outcome: Result<()>) {
        self.inbox.close_transfer(reduction.collective, outcome.err());
        self.do_chores();
    }
}
