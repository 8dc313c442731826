//! The point-to-point calls: checking their arguments, and starting, probing and cancelling.
//!
//! Each `try_` call is the fast path of its kind. It needs no request and builds no error; where it does nothing, the
//! general call does the work or explains why not.

use hawser_data::{SLICE_BYTES, UserBuf};
use hawser_net::transport::{Frame, Linger, Miss, More, Post};
use hawser_proto::envelope::{ANY, Envelope, FrameKind, Rts, parse};
use hawser_proto::{Error, Peer, Result, error};

use super::{Op, Owner, P2p, Phase, PointToPoint, Receive, Request, Status};
use crate::comm::{Comm, Communicators};
use crate::objects::{CommId, MessageId, RequestId};

pub const MAX_TAG: i32 = i32::MAX;

/// A ready send is a standard one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Standard,
    Synchronous,
    Buffered,
    /// A standard send for `HAWSER_CHECK`, which is throttled even while its receiver has room.
    Unbuffered,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Rank(i32),
    Any,
    Null,
}

/// What a receive or a probe asks for.
#[derive(Clone, Copy, Debug)]
pub struct Pattern {
    pub comm: CommId,
    pub source: Source,
    /// `None` is `MPI_ANY_TAG`.
    pub tag: Option<i32>,
}

#[inline(always)]
pub(crate) fn checked_tag(tag: i32) -> Result<i32> {
    #[cold]
    #[inline(never)]
    fn invalid(tag: i32) -> Error {
        error!(Tag, "invalid tag {tag}: tags run from 0 to {MAX_TAG}")
    }
    if tag < 0 { Err(invalid(tag)) } else { Ok(tag) }
}

/// The peer and the envelope of a valid send to a rank.
#[inline(always)]
fn address_rank(comm: &Comm, to: i32, tag: i32) -> Option<(Peer, Envelope)> {
    let peer = comm.members.remote.get(to as usize).filter(|_| tag >= 0)?;
    Some((peer, Envelope { context: comm.context.get().point_to_point(), source: comm.rank as i32, tag }))
}

/// The same for any send: `None` for one to `MPI_PROC_NULL`.
pub(super) fn address(comm: &Comm, to: Option<i32>, tag: i32) -> Result<Option<(Peer, Envelope)>> {
    checked_tag(tag)?;
    to.map(|rank| comm.members.remote.peer(rank)).transpose()?;
    Ok(to.and_then(|rank| address_rank(comm, rank, tag)))
}

impl Pattern {
    /// The communicator, the peer unless it is a wildcard, and the envelope, if it is valid and not `MPI_PROC_NULL`.
    #[inline(always)]
    fn address(self, comms: &Communicators) -> Option<(&Comm, Option<Peer>, Envelope)> {
        let (comm, tag) =
            (comms.find_unrevoked(self.comm)?, self.tag.map_or(Some(ANY), |tag| (tag >= 0).then_some(tag))?);
        let (peer, source) = match self.source {
            Source::Rank(rank) => (Some(comm.members.remote.get(rank as usize)?), rank),
            Source::Any => (None, ANY),
            Source::Null => return None,
        };
        Some((comm, peer, Envelope { context: comm.context.get().point_to_point(), source, tag }))
    }

    /// The same for any pattern: `None` for `MPI_PROC_NULL`.
    #[inline]
    pub(crate) fn resolve(self, comms: &Communicators) -> Result<Option<(Option<Peer>, Envelope)>> {
        match self.address(comms) {
            Some((_, peer, envelope)) => Ok(Some((peer, envelope))),
            None => self.check(comms).and_then(|()| comms.get(self.comm)?.revocation().map_or(Ok(None), Err)),
        }
    }

    #[cold]
    fn check(self, comms: &Communicators) -> Result<()> {
        let comm = comms.get(self.comm)?;
        self.tag.map(checked_tag).transpose()?;
        if let Source::Rank(rank) = self.source { comm.members.remote.peer(rank).map(drop) } else { Ok(()) }
    }
}

impl PointToPoint {
    /// Sends eagerly, unless anything is in the way.
    #[inline(always)]
    pub(crate) fn try_send_to(&mut self, to: Peer, envelope: Envelope, data: &UserBuf, more: More) -> bool {
        self.backlogs.is_empty() && self.transports.try_eager(to, envelope, data, more) == Post::Done
    }

    /// The same for the first few of `to`. Returns how many.
    pub(crate) fn try_send_to_many(&mut self, to: &[Peer], envelope: Envelope, data: &UserBuf) -> usize {
        if self.backlogs.is_empty() { self.transports.try_eager_to_many(to, envelope, data) } else { 0 }
    }

    /// Takes an eager message of at least `least` bytes straight out of the transport, unless anything comes first.
    #[inline(always)]
    pub(crate) fn try_receive_from(
        &mut self,
        from: Peer,
        pattern: &Envelope,
        into: &UserBuf,
        least: usize,
        linger: Linger,
    ) -> std::result::Result<Status, Miss> {
        if !self.backlogs.is_empty() || !self.state.matcher.is_clear(pattern.context) {
            return Err(Miss::NeedsPoll);
        }
        self.transports.try_receive(
            from,
            linger,
            #[inline(always)]
            |frame| {
                let fits = frame.kind == FrameKind::Eager as u8
                    && pattern.accepts(&frame.envelope)
                    && (least..=into.len()).contains(&frame.payload.len());
                if !fits {
                    return None;
                }
                into.write_at(0, frame.payload);
                Some(Status::of(&frame.envelope, frame.payload.len()))
            },
        )
    }

    /// Starts an inactive receive, or a standard send that can leave at once. After false nothing has been done.
    #[inline(always)]
    pub fn try_restart(&mut self, id: RequestId) -> bool {
        match self.state.requests.get(id.0).filter(|_| !self.state.has_faults) {
            Some(Request { phase: Phase::Inactive, owner: Owner::User, op: Op::Send(send), .. }) => {
                let is_sent = send.mode == Mode::Standard
                    && self.backlogs.is_empty()
                    && self.transports.try_eager(send.peer, send.envelope, &send.data, More::Yes)
                        == Post::Done;
                is_sent.then(|| self.state.requests[id.0].phase = Phase::Done).is_some()
            }
            Some(Request { phase: Phase::Inactive, owner: Owner::User, op: Op::Receive(_), .. }) => {
                self.restart(id);
                true
            }
            _ => false,
        }
    }

    /// Starts an inactive request of any kind but a collective or a buffered send.
    pub(crate) fn restart(&mut self, id: RequestId) {
        let request = &mut self.state.requests[id.0];
        request.phase = Phase::Active;
        match &mut request.op {
            Op::Send(_) => self.send_in_order(id),
            Op::Receive(Receive { source, pattern, .. }) => {
                *source = source.filter(|_| pattern.source != ANY);
                let (source, pattern) = (*source, *pattern);
                self.state.begin_receive(id, source, pattern);
            }
            Op::Partitioned(_) => self.start_partitioned(id),
            _ => {
                request.status = Status::NO_PROC;
                let revocation = request.comm.revocation();
                revocation.into_iter().for_each(|error| self.state.set_error(id, error));
                self.state.complete(id);
            }
        }
    }

    /// The request must still be finished; its status tells whether this came in time.
    pub fn cancel(&mut self, id: RequestId) -> Result<()> {
        let Request { phase, op, .. } = self.request(id)?;
        match (phase, op) {
            (_, Op::Collective { .. }) => return Err(error!(Request, "a collective cannot be cancelled")),
            (Phase::Active, Op::Send(_)) => self.cancel_send(id),
            (Phase::Active | Phase::Stalled, Op::Receive(_)) => _ = self.cancel_receive(id),
            (Phase::Active, Op::SendReceive(_)) => self.cancel_parts(id),
            _ => {}
        }
        Ok(())
    }

    /// False if it has matched.
    pub(super) fn cancel_receive(&mut self, id: RequestId) -> bool {
        self.state.unpost(id).then(|| self.state.complete_cancelled(id)).is_some()
    }
}

impl P2p<'_> {
    /// A standard send. True if it is complete.
    #[inline(always)]
    pub fn try_send(&mut self, comm: CommId, to: i32, tag: i32, data: &UserBuf, more: More) -> bool {
        let Some((peer, envelope)) =
            self.comms.find_unrevoked(comm).and_then(|comm| address_rank(comm, to, tag))
        else {
            return false;
        };
        self.own.try_send_to(peer, envelope, data, more)
    }

    /// Starts a send that is not buffered; `to` is `None` for `MPI_PROC_NULL`. One that finishes at once gives [`RequestId::COMPLETED`].
    #[inline(always)]
    pub fn start_send(
        &mut self,
        comm: CommId,
        to: Option<i32>,
        tag: i32,
        data: UserBuf,
        mode: Mode,
    ) -> Result<RequestId> {
        self.start_send_with(comm, to, tag, data, mode, More::Yes)
    }

    #[inline(always)]
    pub(crate) fn start_send_with(
        &mut self,
        comm: CommId,
        to: Option<i32>,
        tag: i32,
        data: UserBuf,
        mode: Mode,
        more: More,
    ) -> Result<RequestId> {
        match to {
            Some(to) if mode == Mode::Standard && self.try_send(comm, to, tag, &data, more) => {
                Ok(RequestId::COMPLETED)
            }
            _ => self.start_send_request(comm, to, tag, data, mode),
        }
    }

    #[inline(never)]
    fn start_send_request(
        &mut self,
        comm: CommId,
        to: Option<i32>,
        tag: i32,
        data: UserBuf,
        mode: Mode,
    ) -> Result<RequestId> {
        let comm = self.comms.get(comm)?;
        let Some((peer, envelope)) = address(comm, to, tag)? else {
            return if comm.is_revoked.get() {
                self.end_with_nobody(comm.id)
            } else {
                Ok(RequestId::COMPLETED)
            };
        };
        let id = self.state.add(Request::new(comm, Owner::User, Op::send(peer, envelope, data, mode)));
        self.send_in_order(id);
        Ok(id)
    }

    /// A blocking receive. Its status, if it is complete.
    #[inline(always)]
    pub fn try_receive(&mut self, pattern: Pattern, into: &UserBuf, linger: Linger) -> Option<Status> {
        let (_, from, envelope) = pattern.address(self.comms)?;
        // Only a request checks where a short message ends in a scattered datatype.
        let least = if into.contiguous().is_some() { 0 } else { into.len() };
        self.own.try_receive_from(from?, &envelope, into, least, linger).ok()
    }

    /// A blocking receive of a message that has come before it, as one that was probed has.
    #[inline]
    pub fn try_receive_queued(&mut self, pattern: Pattern, into: &UserBuf) -> Option<Status> {
        let (_, _, envelope) = into.contiguous().and(pattern.address(self.comms))?;
        self.own.state.take_queued_eager(&envelope, into).inspect(|_| self.own.transports.flush())
    }

    /// A blocking receive of a synchronous send whose data is next in the transport.
    #[inline]
    pub fn try_receive_synchronous(&mut self, pattern: Pattern, into: &UserBuf) -> Option<Status> {
        let (_, from, wanted) = into.contiguous().and(pattern.address(self.comms))?;
        let (own, from) = (&mut *self.own, from?);
        (own.backlogs.is_empty() && own.state.matcher.is_clear(wanted.context)).then_some(())?;
        let take = |frame: Frame<'_>| {
            (frame.kind == FrameKind::Rts as u8 && wanted.accepts(&frame.envelope)).then_some(())?;
            let (Rts { send, bytes }, data) = parse(frame.payload);
            // An offer's length has its highest bit set.
            (bytes <= into.len() as u64).then(|| into.write_at(0, data))?;
            Some((frame.envelope, send, data.len()))
        };
        let (envelope, send, bytes) = own.transports.try_receive(from, Linger::NO, take).ok()?;
        own.send_control(from, FrameKind::Matched, envelope, &send.to_ne_bytes());
        Some(Status::of(&envelope, bytes))
    }

    /// A send-receive whose halves match each other, as in a periodic dimension of one rank. It takes one copy.
    #[inline]
    pub fn try_send_receive_self(
        &mut self,
        to: i32,
        tag: i32,
        data: &UserBuf,
        pattern: Pattern,
        into: &UserBuf,
    ) -> Option<Status> {
        let (peer, envelope) = address_rank(self.comms.find_unrevoked(pattern.comm)?, to, tag)?;
        let (_, from, wanted) =
            self.own.transports.is_idle_self(peer).then(|| pattern.address(self.comms))??;
        let is_next = from == Some(peer)
            && wanted.accepts(&envelope)
            && self.own.backlogs.is_empty()
            && self.own.state.matcher.is_clear(wanted.context);
        // Programs pass buffers that overlap, which a copy allows only if each is in one piece.
        data.contiguous()
            .and(into.contiguous())
            .filter(|_| is_next && data.len() <= into.len().min(SLICE_BYTES))?;
        self.own.transports.flush();
        into.copy_from(data);
        Some(Status::of(&envelope, data.len()))
    }

    #[inline(always)]
    pub fn try_start_receive(&mut self, pattern: Pattern, into: UserBuf) -> Option<RequestId> {
        let (comm, from, envelope) = pattern.address(self.comms)?;
        let id = RequestId(self.own.state.requests.insert_with(
            #[inline(always)]
            || Request::new(comm, Owner::User, Op::receive(from, envelope, into)),
        ));
        self.own.state.begin_receive(id, from, envelope);
        Some(id)
    }

    #[inline(always)]
    pub fn start_receive(&mut self, pattern: Pattern, into: UserBuf) -> Result<RequestId> {
        match self.try_start_receive(pattern, into) {
            Some(id) => Ok(id),
            None => pattern.check(self.comms).and_then(|()| self.end_with_nobody(pattern.comm)),
        }
    }

    /// A request that is done: one with `MPI_PROC_NULL`, or any on a communicator that is revoked.
    #[cold]
    fn end_with_nobody(&mut self, comm: CommId) -> Result<RequestId> {
        let comm = self.comms.get(comm)?;
        let request = Request::new(comm, Owner::User, Op::Null);
        let id = self.state.add(Request { phase: Phase::Done, status: Status::NO_PROC, ..request });
        comm.revocation().into_iter().for_each(|error| self.state.set_error(id, error));
        Ok(id)
    }

    /// Makes an inactive persistent send.
    pub fn init_send(
        &mut self,
        comm: CommId,
        to: Option<i32>,
        tag: i32,
        data: UserBuf,
        mode: Mode,
    ) -> Result<RequestId> {
        let comm = self.comms.get(comm)?;
        let op =
            address(comm, to, tag)?.map_or(Op::Null, |(peer, envelope)| Op::send(peer, envelope, data, mode));
        Ok(self.state.add(Request::persistent(comm, op)))
    }

    /// Makes an inactive persistent receive.
    pub fn init_receive(&mut self, pattern: Pattern, into: UserBuf) -> Result<RequestId> {
        let op = pattern
            .resolve(self.comms)?
            .map_or(Op::Null, |(from, envelope)| Op::receive(from, envelope, into));
        let comm = self.comms.get(pattern.comm)?;
        Ok(self.state.add(Request::persistent(comm, op)))
    }

    /// Looks among the messages that have arrived; it does not poll.
    pub fn peek_message(&mut self, pattern: Pattern) -> Result<Option<Status>> {
        self.last_probe = Some(pattern);
        let Some((from, wanted)) = pattern.resolve(self.comms)? else { return Ok(Some(Status::NO_PROC)) };
        match self.state.matcher.peek_message(&wanted) {
            Some((envelope, message)) => Ok(Some(Status::of(&envelope, message.bytes))),
            None => self.probe_in_vain(pattern, from, wanted),
        }
    }

    /// Looks at an eager message that is about to arrive, and leaves it in the transport, from where its receive takes
    /// it with one copy.
    #[inline]
    pub fn try_peek_arriving(&mut self, pattern: Pattern, linger: Linger) -> Option<Status> {
        let (_, _, wanted) = pattern.address(self.comms)?;
        (self.own.backlogs.is_empty() && self.own.state.matcher.is_clear(wanted.context)).then_some(())?;
        let Frame { kind, envelope, payload } = self.own.transports.peek_any_frame(linger)?;
        (kind == FrameKind::Eager as u8 && wanted.accepts(&envelope))
            .then(|| Status::of(&envelope, payload.len()))
    }

    /// Like [`Self::peek_message`], but sets the message aside for [`Self::start_matched_receive`].
    pub fn claim_message(&mut self, pattern: Pattern) -> Result<Option<(MessageId, Status)>> {
        self.last_probe = Some(pattern);
        let Some((from, wanted)) = pattern.resolve(self.comms)? else {
            return Ok(Some((MessageId::NO_PROC, Status::NO_PROC)));
        };
        let Some((envelope, message)) = self.state.matcher.take_message(&wanted) else {
            return self.probe_in_vain(pattern, from, wanted);
        };
        let (status, comm) = (Status::of(&envelope, message.bytes), self.comms.get(pattern.comm)?.clone());
        Ok(Some((MessageId(self.claimed.insert(Some((comm, envelope, message)))), status)))
    }

    fn probe_in_vain<T>(
        &mut self,
        pattern: Pattern,
        from: Option<Peer>,
        wanted: Envelope,
    ) -> Result<Option<T>> {
        self.state.probed = Some(wanted);
        self.nothing_from(pattern, from)
    }

    pub(super) fn nothing_from<T>(&self, pattern: Pattern, from: Option<Peer>) -> Result<Option<T>> {
        self.state.failure_of_source(self.comms.get(pattern.comm)?, from).map_or(Ok(None), Err)
    }

    pub fn start_matched_receive(&mut self, id: MessageId, into: UserBuf) -> Result<RequestId> {
        if id == MessageId::NO_PROC {
            return self.end_with_nobody(CommId::SELF);
        }
        let claimed = self.claimed.take(id.0).flatten();
        let (comm, envelope, message) =
            claimed.ok_or_else(|| error!(Request, "message {} was received or never probed", id.0))?;
        let receive =
            self.state.add(Request::new(&comm, Owner::User, Op::receive(Some(message.from), envelope, into)));
        self.state.deliver_unexpected(receive, &envelope, message);
        Ok(receive)
    }
}
