//! Requests that end with their parts, or when told to.

use hawser_data::{Scratch, UserBuf};
use hawser_proto::{Error, Result, error};

use super::calls::address;
use super::send::Packed;
use super::{Op, Owner, P2p, Pattern, Phase, PointToPoint, Request, State, Status};
use crate::objects::{CommId, RequestId};

#[derive(Default)]
pub(crate) struct SendReceive {
    open: u32,
    /// A part that has ended has given its id to others.
    send: Option<RequestId>,
    receive: Option<RequestId>,
    /// What is sent, if the message received replaces it.
    _copy: Option<Box<Scratch>>,
}

impl State {
    /// One part less for `id` to wait for.
    pub(super) fn close_part(
        &mut self,
        id: RequestId,
        is_receive: bool,
        status: Status,
        error: Option<Error>,
    ) {
        error.into_iter().for_each(|error| self.set_error(id, error));
        let parent = &mut self.requests[id.0];
        let Op::SendReceive(parts) = &mut parent.op else {
            return self.close_run(id, is_receive.then_some(status));
        };
        let cancelled = parent.status.cancelled || status.cancelled;
        parent.status = Status { cancelled, ..if is_receive { status } else { parent.status } };
        parts.open -= 1;
        if parts.open == 0 {
            self.complete(id);
        }
    }
}

impl PointToPoint {
    /// Once the receive has matched, the send goes on too: the status could not tell that it was lost.
    pub(super) fn cancel_parts(&mut self, id: RequestId) {
        let Op::SendReceive(parts) = &self.state.requests[id.0].op else { return };
        let is_open = |part: &RequestId| {
            self.state.requests.get(part.0).is_some_and(|part| part.owner == Owner::Parent(id))
        };
        let (send, receive) = (parts.send.filter(is_open), parts.receive.map(|id| Some(id).filter(is_open)));
        // A send that started after its sibling had ended may have that one's id.
        let may_cancel =
            receive.is_none_or(|open| open.is_some_and(|id| send != Some(id) && self.cancel_receive(id)));
        if let Some(send) = send.filter(|_| may_cancel) {
            self.cancel_send(send);
        }
    }

    pub fn complete_external(&mut self, id: RequestId, outcome: Result<Status>) -> Result<()> {
        let is_pending = |request: &&mut Request| {
            matches!(request.op, Op::External { .. }) && request.phase == Phase::Active
        };
        let Some(request) = self.state.requests.get_mut(id.0).filter(is_pending) else {
            return Err(error!(Request, "request {} is not a pending generalized request", id.0));
        };
        match outcome {
            Ok(status) => request.status = status,
            Err(error) => self.state.set_error(id, error),
        }
        self.state.complete(id);
        Ok(())
    }
}

impl P2p<'_> {
    pub fn start_send_receive(
        &mut self,
        to: Option<i32>,
        tag: i32,
        data: UserBuf,
        pattern: Pattern,
        into: UserBuf,
    ) -> Result<RequestId> {
        self.start_both(to, tag, (data, None), pattern, into)
    }

    /// The same, where the message received replaces the one that `copy` was made of.
    pub(crate) fn start_send_receive_from(
        &mut self,
        to: Option<i32>,
        tag: i32,
        copy: Packed,
        pattern: Pattern,
        into: UserBuf,
    ) -> Result<RequestId> {
        self.start_both(to, tag, (copy.data, Some(copy.memory)), pattern, into)
    }

    fn start_both(
        &mut self,
        to: Option<i32>,
        tag: i32,
        (data, _copy): (UserBuf, Option<Box<Scratch>>),
        pattern: Pattern,
        into: UserBuf,
    ) -> Result<RequestId> {
        let comm = self.comms.get(pattern.comm)?;
        let (address, wanted) = (address(comm, to, tag)?, pattern.resolve(self.comms)?);
        // One more than the parts, so that the first of them cannot end the whole.
        let open = 1 + u32::from(address.is_some()) + u32::from(wanted.is_some());
        let op = Op::SendReceive(Box::new(SendReceive { open, _copy, ..SendReceive::default() }));
        let id = self.state.add(Request { status: Status::NO_PROC, ..Request::new(comm, Owner::User, op) });
        let owner = Owner::Parent(id);
        let receive =
            wanted.map(|(from, envelope)| self.state.receive_for(owner, comm, from, envelope, into.into()));
        let send = address.map(|(peer, envelope)| self.send_for(owner, comm, peer, envelope, data));
        if let Op::SendReceive(parts) = &mut self.state.requests[id.0].op {
            (parts.send, parts.receive) = (send, receive);
        }
        self.state.close_part(id, false, Status::EMPTY, None);
        Ok(id)
    }

    /// A request for work outside the engine, which [`PointToPoint::complete_external`] ends. A kept one stays even
    /// once it has been finished, until it is freed, so that its id can name callbacks that are yet to run.
    pub fn start_external(&mut self, comm: CommId, is_kept: bool) -> Result<RequestId> {
        let comm = self.comms.get(comm)?;
        Ok(self.state.add(Request::new(comm, Owner::User, Op::External { is_kept })))
    }
}
