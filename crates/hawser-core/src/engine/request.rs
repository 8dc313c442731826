//! Requests: their life from start to finish, and what the user learns at the end.

use std::collections::hash_map::Entry;

use hawser_data::{Kernel, Pipeline, Scratch, UserBuf};
use hawser_net::Offer;
use hawser_proto::envelope::Envelope;
use hawser_proto::matching::Place;
use hawser_proto::{Error, Peer, Result, error};
use hawser_sys::float_mode::FloatMode;

use super::buffered::Charge;
use super::inbox::{Chore, Inbox};
use super::joint::Parts;
use super::partitioned::Partitions;
use super::point_to_point::{Mode, Source};
use super::schedule::Schedule;
use crate::{CommId, Engine, RequestId};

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
    pub fate: Fate,
}

/// What has become of a request that was finished.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Gone,
    /// It is persistent.
    Inactive,
    /// See [`Engine::start_external`].
    Kept,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Phase {
    Inactive,
    Active,
    Done,
}

/// Who learns that a request is done.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Owner {
    User,
    Nobody,
    Collective(RequestId),
    /// The request that this is a part of.
    Whole(RequestId),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Work {
    Send(Mode),
    Receive,
    Collective,
    Partitioned,
    /// Ends with other requests.
    Joint,
    External {
        kept: bool,
    },
    /// To or from `MPI_PROC_NULL`.
    Nothing,
}

/// Memory that a request keeps alive.
pub(super) enum Held {
    /// The data of a send that has returned.
    Copy {
        _memory: Box<Scratch>,
        charge: Option<Charge>,
    },
    /// Marks a send that flow control holds back.
    Back(Offer),
    /// Marks a receive that only takes the message of a collective which has failed.
    Sink,
    Parts(Box<Parts>),
    Partitions(Box<Partitions>),
    Schedule(Box<Schedule>),
    Fold(Box<Fold>),
    Pipeline(Pipeline),
}

/// Makes a receive reduce each chunk straight out of the ring, which saves a pass over memory.
pub(super) struct Fold {
    pub kernel: Kernel,
    pub mode: FloatMode,
    pub mine: UserBuf,
    pub mine_is_left: bool,
}

impl Fold {
    pub fn apply(&self, offset: usize, chunk: &[u8], result: &UserBuf) {
        // SAFETY: the kernel only reads this operand, and only during this call.
        let theirs = unsafe { UserBuf::from_raw(chunk.as_ptr().cast_mut(), chunk.len()) };
        let mine = self.mine.part(offset, chunk.len());
        let (left, right) = if self.mine_is_left { (&mine, &theirs) } else { (&theirs, &mine) };
        self.mode.during(|| self.kernel.apply(left, right, &result.part(offset, chunk.len())));
    }
}

pub(super) struct Request {
    pub work: Work,
    pub phase: Phase,
    pub owner: Owner,
    pub persistent: bool,
    pub comm: CommId,
    /// The destination; or the source, once a receive has matched an announcement.
    pub peer: Peer,
    /// The rank of this node that has to act before the request can finish.
    pub awaits: Option<u16>,
    /// Where a receive was posted.
    pub place: Place,
    /// A send's envelope, or a receive's pattern.
    pub envelope: Envelope,
    pub buffer: UserBuf,
    /// Bytes still to arrive; transfers or parts still open; or a send's number in its backlog.
    pub remaining: usize,
    pub status: Status,
    pub error: Option<Error>,
    pub held: Option<Held>,
}

impl Request {
    #[inline(always)]
    pub fn new(
        work: Work,
        owner: Owner,
        comm: CommId,
        peer: Peer,
        envelope: Envelope,
        buffer: UserBuf,
    ) -> Self {
        let (phase, status) = (Phase::Active, Status::EMPTY);
        Self {
            work,
            phase,
            owner,
            persistent: false,
            comm,
            peer,
            awaits: None,
            place: Place::default(),
            envelope,
            buffer,
            remaining: 0,
            status,
            error: None,
            held: None,
        }
    }

    pub fn without_data(work: Work, comm: CommId) -> Self {
        Self::new(work, Owner::User, comm, Peer(0), Envelope::default(), UserBuf::EMPTY)
    }
}

impl Inbox {
    #[inline(always)]
    pub(super) fn add(&mut self, make: impl FnOnce() -> Request) -> RequestId {
        RequestId(self.requests.insert_with(make))
    }

    #[inline(always)]
    pub(super) fn complete(&mut self, id: RequestId) {
        let request = &mut self.requests[id.0];
        request.phase = Phase::Done;
        if request.owner != Owner::User || request.awaits.is_some() {
            self.hand_over(id);
        }
    }

    fn hand_over(&mut self, id: RequestId) {
        let request = &mut self.requests[id.0];
        if let Some(local) = request.awaits.take() {
            self.awaited[usize::from(local)] -= 1;
            self.awaiting_sends -= u32::from(request.work != Work::Receive);
        }
        if let Some(Held::Back(_)) = request.held {
            self.flow.note_held_send_ended();
        }
        if request.owner == Owner::Nobody
            && !matches!(request.held, Some(Held::Sink))
            && let Entry::Occupied(mut count) = self.let_go.entry(request.comm)
        {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
        match request.owner {
            Owner::User => return,
            Owner::Nobody => match (&request.held, request.buffer.len()) {
                (&Some(Held::Copy { charge: Some(charge), .. }), len) => {
                    self.discharge_buffer(id, charge, len)
                }
                (Some(Held::Copy { .. }), len) => self.flow.discharge_copy(len),
                (Some(Held::Sink), _) => {}
                _ => self.unheard = self.unheard.take().or(request.error.take()),
            },
            Owner::Collective(parent) => {
                let is_short = request.work == Work::Receive && request.status.bytes < request.buffer.len();
                let error = if is_short { Some(too_short(request)) } else { request.error.take() };
                self.close_transfer(parent, error);
            }
            Owner::Whole(whole) => {
                let is_cancelled = request.status.cancelled;
                let (received, error) =
                    ((request.work == Work::Receive).then_some(request.status), request.error.take());
                self.requests[whole.0].status.cancelled |= is_cancelled;
                self.close_part(whole, received, error);
            }
        }
        self.requests.remove(id.0);
    }

    /// One thing less for a collective to wait for. It keeps its first error.
    pub(super) fn close_transfer(&mut self, id: RequestId, error: Option<Error>) {
        let collective = &mut self.requests[id.0];
        if error.is_some() && collective.error.is_none() {
            collective.error = error;
            // The chore takes this transfer's place, so the collective lasts until then.
            return self.chores.push_back(Chore::Abandon(id));
        }
        collective.remaining -= 1;
        if collective.remaining == 0 {
            self.chores.push_back(Chore::Advance(id));
        }
    }

    /// Leaves a request to end by itself, and returns who had waited for it.
    pub(super) fn let_go(&mut self, id: RequestId) -> Owner {
        let request = &mut self.requests[id.0];
        *self.let_go.entry(request.comm).or_default() += 1;
        std::mem::replace(&mut request.owner, Owner::Nobody)
    }

    pub(super) fn complete_cancelled(&mut self, id: RequestId) {
        self.requests[id.0].status.cancelled = true;
        self.complete(id);
    }

    pub(super) fn await_neighbour(&mut self, id: RequestId, local: u16) {
        self.requests[id.0].awaits = Some(local);
        self.awaited[usize::from(local)] += 1;
        self.awaiting_sends += u32::from(self.requests[id.0].work != Work::Receive);
    }
}

#[cold]
#[inline(never)]
fn too_short(receive: &Request) -> Error {
    let (sender, expected) = (receive.envelope.source, receive.buffer.len());
    let sent = match receive.status.bytes {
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

impl Engine {
    #[inline(always)]
    pub(super) fn request(&self, id: RequestId) -> Result<&Request> {
        self.inbox
            .requests
            .get(id.0)
            .filter(|request| request.owner == Owner::User)
            .ok_or_else(|| no_such_request(id))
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

    /// Whether one of `requests` has ended with a truncation. It costs nothing in a job that has had none.
    #[inline(always)]
    pub fn any_failed(&self, mut requests: impl Iterator<Item = RequestId>) -> bool {
        let failed = |request: &Request| request.phase == Phase::Done && request.error.is_some();
        self.inbox.has_truncated && requests.any(|id| self.request(id).is_ok_and(failed))
    }

    pub fn pending_requests(&self) -> usize {
        let is_pending = |request: &&Request| request.phase == Phase::Active && request.owner == Owner::User;
        self.inbox.requests.iter().filter(is_pending).count()
    }

    /// Whether a transfer on `comm` that the program has let go of is still under way.
    pub(crate) fn has_pending(&self, comm: CommId) -> bool {
        self.inbox.let_go.contains_key(&comm)
    }

    /// The communicator of each request and claimed message, and how many places finding them looks at.
    pub(crate) fn comms_in_use(&self) -> (impl Iterator<Item = CommId>, usize) {
        let claimed = self.probed.iter().flatten().map(|(comm, ..)| *comm);
        let places = self.inbox.requests.places() + self.probed.places();
        (self.inbox.requests.iter().map(|request| request.comm).chain(claimed), places)
    }

    /// What a request that is done has come to, leaving it as it is.
    pub fn peek(&self, id: RequestId) -> Result<Completion> {
        let &Request { status, ref error, comm, .. } = self.request(id)?;
        Ok(Completion { status, error: error.clone(), comm, fate: Fate::Kept })
    }

    /// Ends a request if it is done. An inactive one gives an empty status.
    #[inline(always)]
    pub fn finish(&mut self, id: RequestId) -> Result<Option<Completion>> {
        self.links.flush_coalesced();
        if id == RequestId::SENT {
            return Ok(Some(Completion {
                status: Status::EMPTY,
                error: None,
                comm: CommId::SELF,
                fate: Fate::Gone,
            }));
        }
        if !self.is_done(id)? {
            return Ok(None);
        }
        let request = &mut self.inbox.requests[id.0];
        let (status, error, comm) = (request.status, request.error.take(), request.comm);
        let fate = if request.persistent {
            (request.phase, request.status) = (Phase::Inactive, Status::EMPTY);
            Fate::Inactive
        } else if request.work == (Work::External { kept: true }) {
            Fate::Kept
        } else {
            self.inbox.requests.remove(id.0);
            Fate::Gone
        };
        Ok(Some(Completion { status, error, comm, fate }))
    }

    /// An active request carries on, and goes away when it is done.
    pub fn free_request(&mut self, id: RequestId) -> Result<()> {
        let request = self.request(id)?;
        match (request.phase, request.work) {
            _ if id == RequestId::SENT => self.links.flush_coalesced(),
            (Phase::Active, Work::Collective) => {
                return Err(error!(Request, "a pending collective's request cannot be freed"));
            }
            (Phase::Active, Work::Partitioned) => {
                return Err(error!(Request, "an active partitioned request cannot be freed"));
            }
            (phase, work) => {
                self.inbox.let_go(id);
                let request = &mut self.inbox.requests[id.0];
                if work == Work::Partitioned {
                    self.inbox.matcher.close(request.envelope.context);
                } else if let Some(Held::Schedule(schedule)) =
                    request.held.take_if(|_| work == Work::Collective)
                {
                    self.retire(schedule);
                }
                if phase != Phase::Active {
                    self.inbox.hand_over(id);
                }
            }
        }
        Ok(())
    }
}
