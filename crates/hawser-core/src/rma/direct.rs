//! Contiguous puts and gets as RDMA writes and reads, of which the target knows nothing.
//!
//! Such an access is open until its data has arrived, so a flush only has to wait. One that a link fault interrupts is
//! repeated in frames, and stays open meanwhile.

use hawser_data::UserBuf;
use hawser_net::Direction;
use hawser_net::transport::OfferKind;
use hawser_proto::Result;
use zerocopy::IntoBytes;

use super::memory::Extent;
use super::traffic::{Pending, Transfer};
use super::wire::{Header, Opcode};
use super::{Access, Action, Rma};
use crate::objects::{RequestId, WinId};
use crate::p2p::{Op, Owner, Payload, Request};

pub(super) struct DirectAccess {
    pub direction: Direction,
    /// Bytes from the target's base.
    pub place: usize,
    pub local: UserBuf,
}

impl Rma<'_> {
    /// Returns the access's request, or `None` if it must go in frames.
    #[inline(never)]
    pub(super) fn try_direct(&mut self, access: &Access, extent: Extent) -> Result<Option<RequestId>> {
        let (direction, local) = match &access.action {
            _ if extent.datatype.is_some() => return Ok(None),
            Action::Put(data) if !data.is_empty() => (Direction::Write, data.clone()),
            Action::Get(into) => (Direction::Read, into.part(0, extent.bytes)),
            _ => return Ok(None),
        };
        let (&Access { window: id, rank, .. }, place) = (access, extent.place as usize);
        let (peer, token) = (self.windows.peer_of(id, rank), self.windows.transfers.next_index());
        let window = &mut self.windows.table[id.0];
        let comm = access.wants_request.then(|| self.comms.get(window.comm)).transpose()?;
        if !self.p2p.transports.try_access(peer, (window.context, place), direction, &local, token.into()) {
            return Ok(None);
        }
        let op = || Op::External { is_kept: false };
        let request = comm.map(|comm| self.p2p.state.add(Request::new(comm, Owner::User, op())));
        let (pending, target) = window.open(id, rank, request);
        target.has_rendezvous = true;
        self.windows.transfers.insert(Transfer::Direct(pending, DirectAccess { direction, place, local }));
        Ok(Some(request.unwrap_or(RequestId::COMPLETED)))
    }

    pub(super) fn repeat_in_frames(&mut self, id: WinId, rank: i32, pending: Pending, access: DirectAccess) {
        if self.check_alive(id, rank).is_err() {
            return self.windows.defer_close(pending);
        }
        let DirectAccess { direction, place, local } = access;
        let mut head = Header { place: place as i64, reach: local.len() as u64, ..Header::default() };
        match direction {
            Direction::Read => {
                self.expect_for(pending, local);
                self.post(id, rank, Opcode::Get, Payload::Bytes(head.as_bytes().into()), None);
            }
            Direction::Write => {
                head.carried = head.reach;
                let offer = self.offer(id, rank, local, OfferKind::Confirmed, Transfer::Own(pending));
                let frame = [head.as_bytes(), offer.as_bytes()].concat();
                self.post(id, rank, Opcode::PutOffered, Payload::Bytes(frame), None);
            }
        }
    }
}
