//! Contiguous puts and gets as RDMA writes and reads, of which the target knows nothing.
//!
//! Such an access is open until its data has arrived, so a flush only has to wait. One that a link fault interrupts is
//! repeated in frames, and stays open meanwhile.

use hawser_data::UserBuf;
use hawser_net::Direction;
use hawser_net::transport::OfferKind;
use zerocopy::IntoBytes;

use super::Rma;
use super::traffic::{Pending, Transfer};
use super::wire::{Header, Opcode};
use crate::objects::{RequestId, WinId};
use crate::p2p::Payload;

pub(super) struct DirectAccess {
    pub direction: Direction,
    /// Bytes from the target's base.
    pub place: usize,
    pub local: UserBuf,
}

impl Rma<'_> {
    /// Returns false if the access must go in frames.
    pub(super) fn try_direct(
        &mut self,
        id: WinId,
        rank: i32,
        access: DirectAccess,
        request: Option<RequestId>,
    ) -> bool {
        let (peer, window) = (self.windows.peer_of(id, rank), &mut self.windows.table[id.0]);
        let (at, token) = ((window.context, access.place), self.windows.transfers.next_index());
        if !self.p2p.transports.try_access(peer, at, access.direction, &access.local, token.into()) {
            return false;
        }
        window.target(rank).has_rendezvous = true;
        let pending = self.open(id, rank, request);
        self.windows.transfers.insert(Transfer::Direct(pending, access));
        true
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
