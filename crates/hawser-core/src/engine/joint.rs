//! Requests that end with their parts, or when told to.

use hawser_data::{Scratch, UserBuf};
use hawser_proto::envelope::Envelope;
use hawser_proto::{Error, Peer, Result, error};

use super::inbox::Inbox;
use super::request::{Held, Owner, Phase, Request, Work};
use crate::{CommId, Engine, Mode, Pattern, RequestId, Status};

impl Inbox {
    /// One part less for `id` to wait for. `received` is the status of a part that was a receive.
    pub(super) fn close_part(&mut self, id: RequestId, received: Option<Status>, error: Option<Error>) {
        let whole = &mut self.requests[id.0];
        whole.error = whole.error.take().or(error);
        match (received, &mut whole.held) {
            (Some(piece), Some(Held::Partitions(partitions))) => {
                partitions.note_arrival(piece);
                whole.status.bytes += piece.bytes;
            }
            (Some(status), _) => whole.status = status,
            (None, _) => {}
        }
        whole.remaining -= 1;
        if whole.remaining == 0 {
            self.complete(id);
        }
    }
}

impl Engine {
    pub(super) fn send_part(&mut self, whole: RequestId, to: Peer, envelope: Envelope, data: UserBuf) {
        let (comm, work) = (self.inbox.requests[whole.0].comm, Work::Send(Mode::Standard));
        let part = self.inbox.add(|| Request::new(work, Owner::Whole(whole), comm, to, envelope, data));
        self.begin_send(part).expect("only a buffered send can be refused");
    }

    pub(super) fn receive_part(&mut self, whole: RequestId, pattern: Envelope, into: UserBuf) {
        let comm = self.inbox.requests[whole.0].comm;
        let part =
            self.inbox.add(|| Request::new(Work::Receive, Owner::Whole(whole), comm, Peer(0), pattern, into));
        self.begin_receive(part, &pattern);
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
        let (data, into, held) = match into {
            Some(into) => (data, into, None),
            None => {
                let memory = Box::new(Scratch::new(data.len())?);
                // SAFETY: the request holds the memory until its send has ended.
                let copy = unsafe { memory.lend(data.len()) };
                copy.copy_from(&data);
                (copy, data, Some(Held::Memory { _memory: memory }))
            }
        };
        // One more than the parts, so that the first of them cannot end the whole.
        let remaining = 1 + usize::from(address.is_some()) + usize::from(wanted.is_some());
        let blank = Request::without_data(Work::Joint, pattern.comm);
        let id = self.inbox.add(|| Request { remaining, held, status: Status::NO_PROC, ..blank });
        if let Some((_, envelope)) = wanted {
            self.receive_part(id, envelope, into);
        }
        if let Some((peer, envelope)) = address {
            self.send_part(id, peer, envelope, data);
        }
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
