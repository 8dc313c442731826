//! Requests that end with their parts, or when told to.

use hawser_data::{Scratch, UserBuf};
use hawser_proto::envelope::Envelope;
use hawser_proto::{Error, Peer, Result, error};

use super::inbox::{Chore, Inbox};
use super::outbox::copy_of;
use super::request::{Held, Owner, Phase, Request, Work};
use crate::{CommId, Engine, Mode, Pattern, RequestId, Status};

/// The parts of a request that can be cancelled. One that has ended has given its id to others.
pub(super) struct Parts {
    pub send: Option<RequestId>,
    pub receive: Option<RequestId>,
    pub _memory: Option<Box<Scratch>>,
}

impl Inbox {
    /// One part less for `id` to wait for. `received` is the status of a part that was a receive.
    pub(super) fn close_part(&mut self, id: RequestId, received: Option<Status>, error: Option<Error>) {
        let whole = &mut self.requests[id.0];
        whole.error = whole.error.take().or(error);
        match (received, &mut whole.held) {
            (Some(piece), Some(Held::Partitions(partitions))) if piece != Status::NO_PROC => {
                partitions.note_arrival(piece);
                whole.status.bytes += piece.bytes;
            }
            (Some(status), _) => whole.status = status,
            (None, _) => {}
        }
        if let Some(Held::Partitions(partitions)) = &mut whole.held
            && partitions.resumes(whole.remaining)
        {
            return self.chores.push_back(Chore::SendDeferred(id));
        }
        whole.remaining -= 1;
        if whole.remaining == 0 {
            whole.held.take_if(|held| matches!(held, Held::Parts(_)));
            self.complete(id);
        }
    }
}

impl Engine {
    pub(super) fn send_part(
        &mut self,
        whole: RequestId,
        to: Peer,
        envelope: Envelope,
        data: UserBuf,
    ) -> RequestId {
        let (comm, work) = (self.inbox.requests[whole.0].comm, Work::Send(Mode::Standard));
        let part = self.inbox.add(|| Request::new(work, Owner::Whole(whole), comm, to, envelope, data));
        self.begin_send(part).expect("only a buffered send can be refused");
        part
    }

    fn receive_part(&mut self, whole: RequestId, pattern: Envelope, into: UserBuf) -> RequestId {
        let comm = self.inbox.requests[whole.0].comm;
        let part =
            self.inbox.add(|| Request::new(Work::Receive, Owner::Whole(whole), comm, Peer(0), pattern, into));
        self.begin_receive(part, &pattern);
        part
    }

    /// Once the receive has matched, the send goes on too: the status could not tell that it was lost.
    pub(super) fn cancel_parts(&mut self, whole: RequestId) {
        let Some(Held::Parts(parts)) = &self.inbox.requests[whole.0].held else { return };
        let is_open = |part: &RequestId| {
            self.inbox.requests.get(part.0).is_some_and(|part| part.owner == Owner::Whole(whole))
        };
        let (send, receive) = (parts.send.filter(is_open), parts.receive.map(|id| Some(id).filter(is_open)));
        let may_cancel = receive.is_none_or(|open| open.is_some_and(|id| self.cancel_receive(id)));
        if let Some(send) = send.filter(|_| may_cancel) {
            self.cancel_send(send);
        }
    }

    /// With `into` as `None`, the message received replaces the one sent.
    pub fn start_send_receive(
        &mut self,
        to: Option<i32>,
        tag: i32,
        data: UserBuf,
        pattern: Pattern,
        into: Option<UserBuf>,
    ) -> Result<RequestId> {
        let (address, wanted) = (self.address(pattern.comm, to, tag)?, self.resolve(pattern)?);
        let (data, into, _memory) = match into {
            Some(into) => (data, into, None),
            None => copy_of(&data).map(|(memory, copy)| (copy, data, Some(memory)))?,
        };
        // One more than the parts, so that the first of them cannot end the whole.
        let remaining = 1 + usize::from(address.is_some()) + usize::from(wanted.is_some());
        let blank = Request::without_data(Work::Joint, pattern.comm);
        let id = self.inbox.add(|| Request { remaining, status: Status::NO_PROC, ..blank });
        let receive = wanted.map(|(_, envelope)| self.receive_part(id, envelope, into));
        let send = address.map(|(peer, envelope)| self.send_part(id, peer, envelope, data));
        self.inbox.requests[id.0].held = Some(Held::Parts(Box::new(Parts { send, receive, _memory })));
        self.inbox.close_part(id, None, None);
        self.do_chores();
        Ok(id)
    }

    /// A request for work outside the engine, which [`Self::complete_external`] ends. A `kept` one stays even
    /// once it has been finished, until it is freed, so that its id can name callbacks that are yet to run.
    pub fn start_external(&mut self, comm: CommId, kept: bool) -> RequestId {
        self.inbox.add(|| Request::without_data(Work::External { kept }, comm))
    }

    pub fn complete_external(&mut self, id: RequestId, outcome: Result<Status>) -> Result<()> {
        let pending = |request: &&mut Request| {
            matches!(request.work, Work::External { .. }) && request.phase == Phase::Active
        };
        let Some(request) = self.inbox.requests.get_mut(id.0).filter(pending) else {
            return Err(error!(Request, "request {} is not a pending generalized request", id.0));
        };
        match outcome {
            Ok(status) => request.status = status,
            Err(error) => request.error = Some(error),
        }
        self.inbox.complete(id);
        Ok(())
    }
}
