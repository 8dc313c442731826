//! The point-to-point calls: checking their arguments, and starting, probing and cancelling.

use hawser_data::UserBuf;
use hawser_proto::envelope::{ANY, Envelope, FrameKind};
use hawser_proto::{Error, Peer, Result, error};

use super::links::Route;
use super::request::{Owner, Phase, Request, Status, Work};
use crate::{CommId, Engine, MessageId, RequestId};

pub const MAX_TAG: i32 = i32::MAX;

/// A ready send is a standard one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Standard,
    Synchronous,
    Buffered,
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
pub(super) fn checked_tag(tag: i32) -> Result<i32> {
    #[cold]
    #[inline(never)]
    fn invalid(tag: i32) -> Error {
        error!(Tag, "invalid tag {tag}: tags run from 0 to {MAX_TAG}")
    }
    if tag < 0 { Err(invalid(tag)) } else { Ok(tag) }
}

impl Engine {
    /// `None` for a send to `MPI_PROC_NULL`.
    #[inline(always)]
    pub(super) fn address(
        &self,
        comm: CommId,
        to: Option<i32>,
        tag: i32,
    ) -> Result<Option<(Peer, Envelope)>> {
        let comm = self.comm(comm)?;
        let envelope = Envelope {
            context: comm.context.point_to_point(),
            source: comm.rank as i32,
            tag: checked_tag(tag)?,
        };
        to.map(|rank| Ok((comm.members.remote.peer(rank)?, envelope))).transpose()
    }

    /// The pattern as an envelope, with its peer if it names one; `None` for `MPI_PROC_NULL`.
    #[inline(always)]
    pub(crate) fn resolve(
        &self,
        Pattern { comm, source, tag }: Pattern,
    ) -> Result<Option<(Option<Peer>, Envelope)>> {
        let comm = self.comm(comm)?;
        let (context, tag) = (comm.context.point_to_point(), tag.map_or(Ok(ANY), checked_tag)?);
        Ok(match source {
            Source::Rank(source) => {
                Some((Some(comm.members.remote.peer(source)?), Envelope { context, source, tag }))
            }
            Source::Any => Some((None, Envelope { context, source: ANY, tag })),
            Source::Null => None,
        })
    }

    /// Starts a send; `to` is `None` for `MPI_PROC_NULL`. One that finishes at once gives [`RequestId::SENT`].
    #[inline(always)]
    pub fn start_send(
        &mut self,
        comm: CommId,
        to: Option<i32>,
        tag: i32,
        data: UserBuf,
        mode: Mode,
    ) -> Result<RequestId> {
        self.start_any_send(comm, to, tag, data, mode, true)
    }

    /// A send that `may_wait` for company leaves at the latest when any request is finished.
    #[inline(always)]
    pub(crate) fn start_any_send(
        &mut self,
        comm: CommId,
        to: Option<i32>,
        tag: i32,
        data: UserBuf,
        mode: Mode,
        may_wait: bool,
    ) -> Result<RequestId> {
        match self.address(comm, to, tag)? {
            Some((peer, envelope))
                if mode != Mode::Standard || !self.send_at_once(peer, envelope, &data, may_wait) =>
            {
                self.start_send_request(comm, peer, envelope, data, mode)
            }
            _ => Ok(RequestId::SENT),
        }
    }

    /// The short path: no request, no allocation.
    #[inline(always)]
    pub(super) fn send_at_once(
        &mut self,
        to: Peer,
        envelope: Envelope,
        data: &UserBuf,
        may_wait: bool,
    ) -> bool {
        !self.outbox.has_backlog(to) && self.links.try_eager(to, envelope, data, may_wait)
    }

    #[inline(never)]
    fn start_send_request(
        &mut self,
        comm: CommId,
        to: Peer,
        envelope: Envelope,
        data: UserBuf,
        mode: Mode,
    ) -> Result<RequestId> {
        let id = self.inbox.add(|| Request::new(Work::Send(mode), Owner::User, comm, to, envelope, data));
        self.begin_send(id).inspect_err(|_| self.inbox.requests.remove(id.0))?;
        self.do_chores();
        Ok(id)
    }

    #[inline(always)]
    pub fn start_receive(&mut self, pattern: Pattern, into: UserBuf) -> Result<RequestId> {
        let Some((_, envelope)) = self.resolve(pattern)? else {
            return Ok(self.no_proc_request(pattern.comm));
        };
        let id = self
            .inbox
            .add(|| Request::new(Work::Receive, Owner::User, pattern.comm, Peer(0), envelope, into));
        self.begin_receive(id, &envelope);
        self.do_chores();
        Ok(id)
    }

    #[cold]
    fn no_proc_request(&mut self, comm: CommId) -> RequestId {
        self.inbox.add(|| Request {
            phase: Phase::Done,
            status: Status::NO_PROC,
            ..Request::without_data(Work::Nothing, comm)
        })
    }

    #[inline(always)]
    pub(super) fn begin_receive(&mut self, id: RequestId, pattern: &Envelope) {
        match self.inbox.matcher.take_message(pattern) {
            Some((envelope, message)) => self.inbox.deliver_parked(id, &envelope, message),
            None => self.inbox.requests[id.0].place = self.inbox.matcher.post(pattern, id),
        }
    }

    /// Takes a message straight out of a neighbour's ring, with no request, looking up to `looks` times.
    /// `None` if it is not there by then, has under `least` bytes, or if anything else has to come first.
    #[inline(always)]
    pub(crate) fn receive_directly(
        &mut self,
        from: Peer,
        pattern: &Envelope,
        into: &UserBuf,
        least: usize,
        looks: u32,
    ) -> Option<Status> {
        let Route::Ring(local) = self.links.route(from) else { return None };
        if !self.outbox.is_empty() || !self.inbox.matcher.is_clear(pattern.context) {
            return None;
        }
        self.links.rings().peek(
            local.into(),
            looks,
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

    /// Makes an inactive persistent send.
    pub fn init_send(
        &mut self,
        comm: CommId,
        to: Option<i32>,
        tag: i32,
        data: UserBuf,
        mode: Mode,
    ) -> Result<RequestId> {
        let address = self.address(comm, to, tag)?;
        Ok(self.add_persistent(Work::Send(mode), comm, address, data))
    }

    /// Makes an inactive persistent receive.
    pub fn init_receive(&mut self, pattern: Pattern, into: UserBuf) -> Result<RequestId> {
        let address = self.resolve(pattern)?.map(|(_, envelope)| (Peer(0), envelope));
        Ok(self.add_persistent(Work::Receive, pattern.comm, address, into))
    }

    fn add_persistent(
        &mut self,
        work: Work,
        comm: CommId,
        address: Option<(Peer, Envelope)>,
        buffer: UserBuf,
    ) -> RequestId {
        let request = match address {
            Some((peer, envelope)) => Request::new(work, Owner::User, comm, peer, envelope, buffer),
            None => Request::without_data(Work::Nothing, comm),
        };
        self.inbox.add(|| Request { phase: Phase::Inactive, persistent: true, ..request })
    }

    /// Starts a persistent request.
    pub fn start(&mut self, id: RequestId) -> Result<()> {
        let &Request { phase, work, envelope, .. } = self.request(id)?;
        if phase != Phase::Inactive {
            return Err(error!(Request, "request {} is active already, or is not persistent", id.0));
        }
        self.inbox.requests[id.0].phase = Phase::Active;
        match work {
            Work::Send(_) => {
                self.begin_send(id).inspect_err(|_| self.inbox.requests[id.0].phase = Phase::Inactive)?
            }
            Work::Receive => self.begin_receive(id, &envelope),
            Work::Collective => self.restart_collective(id),
            Work::Partitioned => self.start_partitioned(id),
            _ => {
                self.inbox.requests[id.0].status = Status::NO_PROC;
                self.inbox.complete(id);
            }
        }
        self.do_chores();
        Ok(())
    }

    /// The request must still be finished; its status tells whether this came in time.
    pub fn cancel(&mut self, id: RequestId) -> Result<()> {
        let &Request { phase, work, .. } = self.request(id)?;
        match (phase, work) {
            (_, Work::Collective) => return Err(error!(Request, "a collective cannot be cancelled")),
            (Phase::Active, Work::Send(_)) => self.cancel_send(id),
            (Phase::Active, Work::Receive) => _ = self.cancel_receive(id),
            (Phase::Active, Work::Joint) => self.cancel_parts(id),
            _ => {}
        }
        self.do_chores();
        Ok(())
    }

    /// False if it has matched.
    pub(super) fn cancel_receive(&mut self, id: RequestId) -> bool {
        let Request { envelope, place, .. } = self.inbox.requests[id.0];
        let removed = self.inbox.matcher.cancel_receive(envelope.context, place, |&posted| posted == id);
        removed.map(|id| self.inbox.complete_cancelled(id)).is_some()
    }

    /// Looks among the messages that have arrived; it does not poll.
    pub fn peek_message(&mut self, pattern: Pattern) -> Result<Option<Status>> {
        self.last_probe = Some(pattern);
        let Some((_, pattern)) = self.resolve(pattern)? else { return Ok(Some(Status::NO_PROC)) };
        Ok(self
            .inbox
            .matcher
            .peek_message(&pattern)
            .map(|(envelope, message)| Status::of(&envelope, message.bytes)))
    }

    /// Like [`Self::peek_message`], but sets the message aside for [`Self::start_matched_receive`].
    pub fn claim_message(&mut self, pattern: Pattern) -> Result<Option<(MessageId, Status)>> {
        self.last_probe = Some(pattern);
        let Some((_, wanted)) = self.resolve(pattern)? else {
            return Ok(Some((MessageId::NO_PROC, Status::NO_PROC)));
        };
        Ok(self.inbox.matcher.take_message(&wanted).map(|(envelope, message)| {
            let status = Status::of(&envelope, message.bytes);
            (MessageId(self.probed.insert(Some((pattern.comm, envelope, message)))), status)
        }))
    }

    pub fn start_matched_receive(&mut self, id: MessageId, into: UserBuf) -> Result<RequestId> {
        if id == MessageId::NO_PROC {
            return Ok(self.no_proc_request(CommId::SELF));
        }
        let claimed = self.probed.take(id.0).flatten();
        let (comm, envelope, message) =
            claimed.ok_or_else(|| error!(Request, "message {} was received or never probed", id.0))?;
        let receive =
            self.inbox.add(|| Request::new(Work::Receive, Owner::User, comm, Peer(0), envelope, into));
        self.inbox.deliver_parked(receive, &envelope, message);
        self.do_chores();
        Ok(receive)
    }
}
