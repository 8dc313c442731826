//! Requests: their life from start to finish, and what the user learns at the end.

use hawser_data::UserBuf;
use hawser_net::transport::FusedReduce;
use hawser_proto::envelope::Envelope;
use hawser_proto::matching::Place;
use hawser_proto::{Error, Peer, Result, error};

use super::compound::SendReceive;
use super::partitioned::Partitioned;
use super::send::Send;
use super::{Event, PointToPoint, Source, State, Wakeup};
use crate::comm::Comm;
use crate::objects::{CommId, RequestId};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status {
    pub source: Source,
    /// `None` is `MPI_ANY_TAG`.
    pub tag: Option<i32>,
    pub bytes: usize,
    pub cancelled: bool,
}

impl Status {
    pub const EMPTY: Self = Self { source: Source::Any, tag: None, bytes: 0, cancelled: false };
    pub const NO_PROC: Self = Self { source: Source::Null, ..Self::EMPTY };

    #[inline(always)]
    pub(crate) fn of(envelope: &Envelope, bytes: usize) -> Self {
        Self { source: Source::Rank(envelope.source), tag: Some(envelope.tag), bytes, cancelled: false }
    }
}

#[derive(Debug)]
pub struct Completion {
    pub status: Status,
    pub error: Option<Error>,
    /// Whose error handler applies.
    pub comm: CommId,
    pub disposal: Disposal,
}

/// What has become of a request that was finished.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Disposal {
    Freed,
    /// It is persistent, or a wildcard receive that is still pending.
    Inactive,
    /// See [`super::P2p::start_external`].
    Kept,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Phase {
    Inactive,
    Active,
    /// Only for a wildcard receive, which is still posted: see [`super::interruption`].
    Stalled,
    Done,
}

/// Who learns that a request is done.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Owner {
    User,
    /// Nobody: it has been freed, or carries on from a copy. Disconnecting its communicator waits for it.
    Detached,
    /// Nobody, and it may never end: it takes a message of a collective that has failed.
    Abandoned,
    Collective(RequestId),
    /// The send-receive or partitioned request that it is a part of.
    Parent(RequestId),
}

pub(crate) enum Op {
    Send(Send),
    Receive(Receive),
    SendReceive(Box<SendReceive>),
    Partitioned(Box<Partitioned>),
    /// `schedule` is its place in the collectives' table, and `open` counts what it waits for.
    Collective {
        schedule: u32,
        open: u32,
    },
    /// Waits for buffered sends to leave.
    BufferFlush,
    External {
        is_kept: bool,
    },
    /// To or from `MPI_PROC_NULL`.
    Null,
}

pub(crate) struct Receive {
    /// `None` for `MPI_ANY_SOURCE`, until it has matched.
    pub source: Option<Peer>,
    pub pattern: Envelope,
    /// Where it was posted.
    pub place: Place,
    pub target: Target,
}

/// Where a receive puts its data.
pub(crate) struct Target {
    pub buffer: UserBuf,
    /// Only for a message that is sure to go by rendezvous.
    pub reduce: Option<Box<FusedReduce>>,
}

impl From<UserBuf> for Target {
    #[inline(always)]
    fn from(buffer: UserBuf) -> Self {
        Self { buffer, reduce: None }
    }
}

impl Op {
    #[inline(always)]
    pub fn receive(source: Option<Peer>, pattern: Envelope, target: impl Into<Target>) -> Self {
        Self::Receive(Receive { source, pattern, place: Place::default(), target: target.into() })
    }
}

pub(crate) struct Request {
    pub op: Op,
    pub phase: Phase,
    pub owner: Owner,
    pub is_persistent: bool,
    /// This keeps the communicator, and so its error handler, alive.
    pub comm: Comm,
    pub status: Status,
    pub error: Option<Error>,
}

impl Request {
    #[inline(always)]
    pub fn new(comm: &Comm, owner: Owner, op: Op) -> Self {
        let (phase, status) = (Phase::Active, Status::EMPTY);
        Self { op, phase, owner, is_persistent: false, comm: comm.clone(), status, error: None }
    }

    pub fn persistent(comm: &Comm, op: Op) -> Self {
        Self { phase: Phase::Inactive, is_persistent: true, ..Self::new(comm, Owner::User, op) }
    }

    #[inline(always)]
    pub fn as_receive(&mut self) -> &mut Receive {
        let Op::Receive(receive) = &mut self.op else { unreachable!("the request is a receive") };
        receive
    }

    #[inline(always)]
    pub(super) fn as_send(&mut self) -> &mut Send {
        let Op::Send(send) = &mut self.op else { unreachable!("the request is a send") };
        send
    }

    /// For a collective: how many transfers and other things it waits for.
    #[inline]
    pub fn open_transfers(&mut self) -> &mut u32 {
        let Op::Collective { open, .. } = &mut self.op else { unreachable!("the request is a collective") };
        open
    }
}

impl State {
    #[inline(always)]
    pub fn add(&mut self, request: Request) -> RequestId {
        RequestId(self.requests.insert(request))
    }

    #[inline(always)]
    pub fn complete(&mut self, id: RequestId) {
        let request = &mut self.requests[id.0];
        request.phase = Phase::Done;
        if request.owner != Owner::User {
            self.hand_to_owner(id);
        }
    }

    pub(super) fn complete_cancelled(&mut self, id: RequestId) {
        self.requests[id.0].status.cancelled = true;
        self.complete(id);
    }

    /// A request keeps its first error.
    pub fn set_error(&mut self, id: RequestId, error: Error) {
        self.has_errors = true;
        self.requests[id.0].error.get_or_insert(error);
    }

    pub fn complete_with_error(&mut self, id: RequestId, error: Error) {
        self.set_error(id, error);
        self.complete(id);
    }

    fn hand_to_owner(&mut self, id: RequestId) {
        let Request { op, owner, comm, status, error, .. } = self.requests.take(id.0).expect("it is alive");
        match owner {
            Owner::User | Owner::Abandoned => {}
            Owner::Detached => {
                comm.detached.update(|count| count - 1);
                match op {
                    Op::Send(Send { copy: Some(copy), data, .. }) => self.release_copy(id, &copy, data.len()),
                    _ => self.events.extend(error.filter(|error| !error.is_fault()).map(Event::Unheard)),
                }
            }
            Owner::Collective(collective) => {
                let error = match &op {
                    Op::Receive(receive) if error.is_none() && status.bytes < receive.target.buffer.len() => {
                        Some(too_short(receive, status.bytes))
                    }
                    _ => error,
                };
                self.close_transfer(collective, error);
            }
            Owner::Parent(parent) => self.close_part(parent, matches!(op, Op::Receive(_)), status, error),
        }
    }

    /// One thing less for a collective to wait for.
    pub fn close_transfer(&mut self, id: RequestId, error: Option<Error>) {
        if let Some(error) = error.filter(|_| self.requests[id.0].error.is_none()) {
            self.set_error(id, error);
            return self.wakeups.push_back(Wakeup::Failed(id));
        }
        let open = self.requests[id.0].open_transfers();
        *open -= 1;
        if *open == 0 {
            self.wakeups.push_back(Wakeup::Idle(id));
        }
    }

    /// Adds a request that nobody waits for.
    pub fn add_detached(&mut self, comm: &Comm, op: Op) -> RequestId {
        comm.detached.update(|count| count + 1);
        self.add(Request::new(comm, Owner::Detached, op))
    }
}

#[cold]
#[inline(never)]
fn too_short(receive: &Receive, bytes: usize) -> Error {
    let (sender, expected) = (receive.pattern.source, receive.target.buffer.len());
    let sent = match bytes {
        0 => "has failed, or has no data,".into(),
        bytes => format!("sent {bytes} bytes"),
    };
    error!(
        Truncate,
        "message too short: rank {sender} of the communicator {sent} in a collective, where this rank expects {expected} bytes"
    )
}

#[cold]
#[inline(never)]
fn no_such_request(id: RequestId) -> Error {
    error!(Request, "request {} was completed, freed or never made", id.0)
}

impl PointToPoint {
    #[inline(always)]
    pub(crate) fn request(&self, id: RequestId) -> Result<&Request> {
        let request = self.state.requests.get(id.0);
        request.filter(|request| request.owner == Owner::User).ok_or_else(|| no_such_request(id))
    }

    /// False for a persistent request that has not been started, which waits and tests pass over.
    #[inline(always)]
    pub fn is_active(&self, id: RequestId) -> Result<bool> {
        Ok(self.request(id)?.phase != Phase::Inactive)
    }

    /// Whether [`Self::finish`] would give a completion.
    #[inline(always)]
    pub fn is_done(&self, id: RequestId) -> Result<bool> {
        Ok(self.request(id)?.phase != Phase::Active)
    }

    /// Whether one of `requests` has ended with an error. It costs nothing in a job that has had none.
    #[inline(always)]
    pub fn any_failed(&self, mut requests: impl Iterator<Item = RequestId>) -> bool {
        let failed = |request: &Request| {
            request.phase == Phase::Done && request.error.is_some() || request.phase == Phase::Stalled
        };
        self.state.has_errors && requests.any(|id| self.request(id).is_ok_and(failed))
    }

    pub fn pending_requests(&self) -> usize {
        let is_pending = |request: &&Request| request.phase == Phase::Active && request.owner == Owner::User;
        self.state.requests.iter().filter(is_pending).count()
    }

    /// What a request that is done has come to, leaving it as it is.
    pub fn peek(&self, id: RequestId) -> Result<Completion> {
        let Request { status, error, comm, phase, .. } = self.request(id)?;
        if *phase == Phase::Stalled {
            return Ok(self.state.report_stall(id));
        }
        Ok(Completion { status: *status, error: error.clone(), comm: comm.id, disposal: Disposal::Kept })
    }

    /// Frees a request on contiguous data that has succeeded and is not persistent. After `None`, [`Self::finish`] knows more.
    #[inline(always)]
    pub fn try_finish(&mut self, id: RequestId) -> Option<Status> {
        self.transports.flush();
        if id == RequestId::COMPLETED {
            return Some(Status::EMPTY);
        }
        let request = self.state.requests.get(id.0)?;
        let is_plain = request.phase == Phase::Done
            && request.owner == Owner::User
            && !request.is_persistent
            && request.error.is_none()
            && match &request.op {
                Op::Receive(Receive { target, .. }) => {
                    target.buffer.contiguous().is_some() && target.reduce.is_none()
                }
                Op::Send(send) => send.data.contiguous().is_some() && send.copy.is_none(),
                _ => false,
            };
        let status = is_plain.then_some(request.status)?;
        // SAFETY: the request is forgotten, so this is dropped once. The checks above show that it owns nothing else.
        let comm = unsafe { std::ptr::read(&request.comm) };
        self.state.requests.forget(id.0);
        drop(comm);
        Some(status)
    }

    /// Makes a persistent send or receive inactive, if it has succeeded.
    #[inline(always)]
    pub fn try_finish_persistent(&mut self, id: RequestId) -> Option<Status> {
        let request = self.state.requests.get(id.0)?;
        let is_plain = request.phase == Phase::Done
            && request.owner == Owner::User
            && request.is_persistent
            && request.error.is_none()
            && matches!(request.op, Op::Send(_) | Op::Receive(_));
        let request = is_plain.then(|| &mut self.state.requests[id.0])?;
        request.phase = Phase::Inactive;
        Some(std::mem::replace(&mut request.status, Status::EMPTY))
    }

    /// Ends a request if it is done. An inactive one gives an empty status.
    #[inline(always)]
    pub fn finish(&mut self, id: RequestId) -> Result<Option<Completion>> {
        self.finish_as::<false>(id)
    }

    /// The same, but a wildcard receive that a death has stalled reports that and stays pending, as C's calls have it.
    #[inline(always)]
    pub fn finish_unless_stalled(&mut self, id: RequestId) -> Result<Option<Completion>> {
        self.finish_as::<true>(id)
    }

    #[inline(always)]
    fn finish_as<const KEEPS_STALLED: bool>(&mut self, id: RequestId) -> Result<Option<Completion>> {
        if let Some(status) = self.try_finish(id) {
            return Ok(Some(Completion {
                status,
                error: None,
                comm: CommId::SELF,
                disposal: Disposal::Freed,
            }));
        }
        Ok(self.is_done(id)?.then(|| self.conclude::<KEEPS_STALLED>(id)))
    }

    #[inline(never)]
    fn conclude<const KEEPS_STALLED: bool>(&mut self, id: RequestId) -> Completion {
        if self.state.has_faults && self.state.requests[id.0].phase == Phase::Stalled {
            if KEEPS_STALLED {
                return self.state.report_stall(id);
            }
            self.state.fail_stalled(id);
        }
        let request = &mut self.state.requests[id.0];
        let (status, error, comm) = (request.status, request.error.take(), request.comm.id);
        let disposal = if request.is_persistent {
            (request.phase, request.status) = (Phase::Inactive, Status::EMPTY);
            Disposal::Inactive
        } else if matches!(request.op, Op::External { is_kept: true }) {
            Disposal::Kept
        } else {
            self.state.requests.remove(id.0);
            Disposal::Freed
        };
        Completion { status, error, comm, disposal }
    }

    /// An active request carries on, and goes away when it is done.
    pub(crate) fn free(&mut self, id: RequestId) -> Result<()> {
        let Request { phase, op, comm, .. } = self.request(id)?;
        let is_active = matches!(phase, Phase::Active | Phase::Stalled);
        match op {
            _ if id == RequestId::COMPLETED => self.transports.flush(),
            Op::Collective { .. } if is_active => {
                return Err(error!(Request, "a pending collective's request cannot be freed"));
            }
            Op::Partitioned(_) if is_active => {
                return Err(error!(Request, "an active partitioned request cannot be freed"));
            }
            _ => {
                comm.detached.update(|count| count + 1);
                if let Op::Partitioned(partitioned) = op {
                    self.state.matcher.close(partitioned.context);
                }
                self.state.requests[id.0].owner = Owner::Detached;
                if !is_active {
                    self.state.hand_to_owner(id);
                }
            }
        }
        Ok(())
    }
}
