//! Point-to-point calls in their common case: a predefined datatype, valid arguments, and nothing in the way.
//!
//! `None` means that nothing has been done, and that the general call must do it or explain why not. With no
//! errors to build and nothing to drop, these keep their values in registers.

use hawser_data::{Primitive, UserBuf};
use hawser_proto::Peer;
use hawser_proto::envelope::{ANY, Envelope};

use super::request::{Owner, Phase, Request, Work};
use crate::{CommId, Engine, RequestId, Source, Status, TypeId};

/// Items of a predefined type, side by side.
#[derive(Clone, Copy)]
pub struct Items {
    pub(super) start: *mut u8,
    pub(super) bytes: usize,
    pub(super) datatype: Primitive,
}

impl Items {
    /// # Safety
    /// As for [`UserBuf::new`].
    #[inline(always)]
    pub unsafe fn new(start: *mut u8, count: u32, datatype: TypeId) -> Option<Self> {
        let datatype = datatype.primitive()?;
        Some(Self { start, bytes: datatype.unpadded_size()? * count as usize, datatype })
    }

    #[inline(always)]
    pub fn primitive(self) -> Primitive {
        self.datatype
    }

    #[inline(always)]
    pub(super) fn buffer(self) -> UserBuf {
        // SAFETY: the promise made to `new`.
        unsafe { UserBuf::from_raw(self.start, self.bytes) }
    }
}

#[inline(always)]
fn wanted(tag: Option<i32>) -> Option<i32> {
    tag.map_or(Some(ANY), |tag| (tag >= 0).then_some(tag))
}

impl Engine {
    /// See [`Self::start_any_send`].
    #[inline(always)]
    pub fn send_express(
        &mut self,
        comm: CommId,
        to: i32,
        tag: i32,
        data: Items,
        may_wait: bool,
    ) -> Option<()> {
        let comm = self.comms.get(comm.0).filter(|_| tag >= 0 && self.outbox.is_without_backlogs())?;
        let peer = *comm.members.remote.peers().get(to as usize)?;
        let envelope = Envelope { context: comm.context.point_to_point(), source: comm.rank as i32, tag };
        self.links.try_eager(peer, envelope, &data.buffer(), may_wait).then_some(())
    }

    /// It waits for a few microseconds at most.
    #[inline(always)]
    pub fn receive_express(
        &mut self,
        comm: CommId,
        from: i32,
        tag: Option<i32>,
        into: Items,
    ) -> Option<Status> {
        let comm = self.comms.get(comm.0)?;
        let peer = *comm.members.remote.peers().get(from as usize)?;
        let pattern = Envelope { context: comm.context.point_to_point(), source: from, tag: wanted(tag)? };
        self.receive_directly(peer, &pattern, &into.buffer(), 0, self.looks)
    }

    #[inline(always)]
    pub fn post_express(
        &mut self,
        id: CommId,
        from: Source,
        tag: Option<i32>,
        into: Items,
    ) -> Option<RequestId> {
        let comm = self.comms.get(id.0)?;
        let source = match from {
            Source::Rank(rank) if (rank as usize) < comm.members.remote.size() => rank,
            Source::Any => ANY,
            _ => return None,
        };
        let pattern = Envelope { context: comm.context.point_to_point(), source, tag: wanted(tag)? };
        if !self.inbox.matcher.has_no_messages(pattern.context) {
            return None;
        }
        let receive = self.inbox.add(
            #[inline(always)]
            || Request::new(Work::Receive, Owner::User, id, Peer(0), pattern, into.buffer()),
        );
        self.inbox.requests[receive.0].place = self.inbox.matcher.post(&pattern, receive);
        Some(receive)
    }

    /// Ends a request that has succeeded, and whose handle then becomes null.
    #[inline(always)]
    pub fn finish_express(&mut self, id: RequestId) -> Option<Status> {
        self.links.flush_coalesced();
        if id == RequestId::SENT {
            return Some(Status::EMPTY);
        }
        let request = self.inbox.requests.get(id.0)?;
        let is_plain = request.phase == Phase::Done
            && request.owner == Owner::User
            && matches!(request.work, Work::Receive | Work::Send(_))
            && !request.persistent
            && request.error.is_none()
            && request.held.is_none()
            && request.buffer.contiguous().is_some();
        if !is_plain {
            return None;
        }
        let status = request.status;
        self.inbox.requests.forget(id.0);
        Some(status)
    }
}
