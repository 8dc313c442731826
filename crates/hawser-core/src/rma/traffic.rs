//! Getting one-sided frames and transfers out, and counting the work that is unfinished.

use hawser_data::UserBuf;
use hawser_net::transport::{Offer, OfferKind, Urgency};
use hawser_proto::envelope::FrameKind;
use hawser_proto::{Error, Peer, Result};
use zerocopy::IntoBytes;

use super::direct::DirectAccess;
use super::outstanding::Batch;
use super::wire::Opcode;
use super::{Rma, Target, Window, Windows};
use crate::objects::{RequestId, WinId};
use crate::p2p::{Frame, Payload};

/// One piece of unfinished work at an origin, from [`Rma::open`] to [`Rma::close`].
pub(super) struct Pending {
    pub window: WinId,
    pub rank: i32,
    pub request: Option<RequestId>,
    /// In the window's count, and in the target's.
    batches: [Batch; 2],
}

/// A queued frame, an offer or a pull. Its place in the table is its token.
pub(super) enum Transfer {
    Own(Pending),
    Direct(Pending, DirectAccess),
    /// In this rank's part of a window, for another rank.
    Served {
        window: WinId,
        rank: i32,
        batch: Batch,
    },
}

/// What an arriving frame needs done once the poll is over.
pub(super) enum Followup {
    Send(Opcode, Vec<u8>),
    /// Answers a get straight from the window.
    Reply(UserBuf),
    Pull(Offer, UserBuf, Transfer),
    Repeat(Pending, DirectAccess),
    Close(Pending),
}

impl Window {
    /// Only counts the work. [`Rma::open`] also has a silent target on this host woken.
    #[inline]
    pub(super) fn open(
        &mut self,
        id: WinId,
        rank: i32,
        request: Option<RequestId>,
    ) -> (Pending, &mut Target) {
        let (of_window, target) = (self.outstanding.begin(), self.target(rank));
        (Pending { window: id, rank, request, batches: [of_window, target.outstanding.begin()] }, target)
    }
}

impl Windows {
    pub(super) fn defer(&mut self, window: WinId, rank: i32, work: Followup) {
        self.deferred.push_back((window, rank, work));
    }

    pub(super) fn defer_close(&mut self, pending: Pending) {
        self.defer(pending.window, pending.rank, Followup::Close(pending));
    }

    /// Counts a transfer in this rank's memory that `rank` has asked for.
    pub(super) fn serve(&mut self, window: WinId, rank: i32) -> Transfer {
        Transfer::Served { window, rank, batch: self.table[window.0].served.begin() }
    }

    pub(super) fn end_transfer(&mut self, token: u32) {
        let transfer = self.transfers.take(token).expect("a transfer ends once");
        self.end(transfer);
    }

    pub(super) fn end(&mut self, transfer: Transfer) {
        match transfer {
            Transfer::Own(pending) | Transfer::Direct(pending, _) => self.defer_close(pending),
            Transfer::Served { window, batch, .. } => self.table[window.0].served.end(batch),
        }
    }

    #[inline]
    pub(super) fn count_as_closed(&mut self, &Pending { window, rank, batches, .. }: &Pending) {
        let window = &mut self.table[window.0];
        window.outstanding.end(batches[0]);
        let target = window.target(rank);
        target.outstanding.end(batches[1]);
        target.has_rendezvous &= target.outstanding.open > 0;
    }

    pub(super) fn repeat_transfer(&mut self, token: u32) {
        let Some(Transfer::Direct(pending, access)) = self.transfers.take(token) else {
            unreachable!("only direct accesses are interrupted")
        };
        self.defer(pending.window, pending.rank, Followup::Repeat(pending, access));
    }

    pub(super) fn peer_of(&self, window: WinId, rank: i32) -> Peer {
        self.table[window.0].group.at(rank as usize)
    }
}

impl Rma<'_> {
    /// Does all that has been deferred, and delivers what that sends to this rank itself.
    #[inline(never)]
    pub(crate) fn settle(&mut self) {
        loop {
            while let Some((id, rank, work)) = self.windows.deferred.pop_front() {
                self.run_deferred(id, rank, work);
            }
            if !std::mem::take(&mut self.windows.has_sent_to_self) {
                return;
            }
            self.p2p.poll_loopback(self.windows);
        }
    }

    fn run_deferred(&mut self, id: WinId, rank: i32, work: Followup) {
        match work {
            Followup::Close(pending) => self.close(pending),
            Followup::Repeat(pending, access) => self.repeat_in_frames(id, rank, pending, access),
            Followup::Send(opcode, bytes) => self.post(id, rank, opcode, Payload::Bytes(bytes), None),
            Followup::Reply(data) if data.len() > self.frame_bytes(id, rank) => {
                let served = self.windows.serve(id, rank);
                let offer = self.offer(id, rank, data, OfferKind::Plain, served);
                self.post(id, rank, Opcode::ReplyOffered, Payload::Bytes(offer.as_bytes().into()), None);
            }
            Followup::Reply(data) => self.post(id, rank, Opcode::Reply, Payload::Memory(data), None),
            Followup::Pull(offer, into, transfer) => {
                let (peer, token) = (self.windows.peer_of(id, rank), self.windows.transfers.insert(transfer));
                if self.p2p.pull_for_client(peer, offer, into, token) {
                    self.windows.end_transfer(token);
                }
            }
        }
    }

    pub(super) fn open(&mut self, id: WinId, rank: i32, request: Option<RequestId>) -> Pending {
        self.p2p.transports.begin_wait(self.windows.peer_of(id, rank), Urgency::High);
        self.windows.table[id.0].open(id, rank, request).0
    }

    fn close(&mut self, pending: Pending) {
        self.windows.count_as_closed(&pending);
        let Pending { window: id, rank, request, .. } = pending;
        let peer = self.windows.peer_of(id, rank);
        self.p2p.transports.end_wait(peer, Urgency::High);
        let (window, failure) = (&mut self.windows.table[id.0], self.p2p.state.failure_of(peer));
        window.refusal = window.refusal.take().or(failure.clone());
        match (request, failure) {
            (Some(request), Some(error)) => self.p2p.state.complete_with_error(request, error),
            (Some(request), None) => self.p2p.state.complete(request),
            (None, _) => {}
        }
    }

    /// Sends a frame. `pending` ends when it has left.
    pub(super) fn post(
        &mut self,
        id: WinId,
        rank: i32,
        opcode: Opcode,
        payload: Payload,
        pending: Option<Pending>,
    ) {
        let (peer, envelope) = (self.windows.peer_of(id, rank), self.windows.table[id.0].envelope(opcode));
        let token = pending.map(|pending| self.windows.transfers.insert(Transfer::Own(pending)));
        if self.p2p.send_frame(peer, Frame { kind: FrameKind::OneSided, envelope, payload, token }) {
            token.into_iter().for_each(|token| self.windows.end_transfer(token));
        }
        self.windows.has_sent_to_self |= peer == self.p2p.transports.me();
        if opcode.is_urgent() {
            self.p2p.transports.wake(peer);
        }
    }

    /// Longer data goes by rendezvous, or for an accumulate in several frames.
    pub(super) fn frame_bytes(&mut self, id: WinId, rank: i32) -> usize {
        self.p2p.transports.limits(self.windows.peer_of(id, rank)).frame_bytes
    }

    /// Sends `data`, which is not empty, in `More` frames that are cut at multiples of `unit`.
    pub(super) fn post_in_pieces(
        &mut self,
        id: WinId,
        rank: i32,
        data: &UserBuf,
        unit: usize,
        mut pending: Option<Pending>,
    ) {
        let step = self.frame_bytes(id, rank) / unit * unit;
        for offset in (0..data.len()).step_by(step) {
            let len = step.min(data.len() - offset);
            let pending = pending.take_if(|_| offset + len == data.len());
            self.post(id, rank, Opcode::More, Payload::Memory(data.part(offset, len)), pending);
        }
    }

    pub(super) fn offer(
        &mut self,
        id: WinId,
        rank: i32,
        data: UserBuf,
        kind: OfferKind,
        transfer: Transfer,
    ) -> Offer {
        let (peer, token) = (self.windows.peer_of(id, rank), self.windows.transfers.insert(transfer));
        self.p2p.offer_for_client(peer, data, kind, token)
    }

    /// Fails if `rank` has.
    pub(super) fn check_alive(&self, id: WinId, rank: i32) -> Result<()> {
        self.p2p.state.failure_of(self.windows.peer_of(id, rank)).map_or(Ok(()), Err)
    }

    /// Ends all work that depends on `peer`. The next synchronisation of each window concerned fails with `error`.
    /// Returns whether the program will hear of it.
    pub(crate) fn fail_peer(&mut self, peer: Peer, error: &Error) -> bool {
        self.settle();
        let windows = &mut *self.windows;
        let is_with_peer = |transfer: &Transfer| {
            let (Transfer::Own(Pending { window, rank, .. })
            | Transfer::Direct(Pending { window, rank, .. }, _)
            | Transfer::Served { window, rank, .. }) = *transfer;
            windows.peer_of(window, rank) == peer
        };
        let lost = Vec::from_iter(
            windows.transfers.entries().filter(|(_, it)| is_with_peer(it)).map(|(token, _)| token),
        );
        let mut is_heard =
            lost.iter().any(|&token| !matches!(windows.transfers[token], Transfer::Served { .. }));
        lost.into_iter().for_each(|token| windows.end_transfer(token));
        let ranks =
            windows.table.entries().filter_map(|(id, window)| Some((id, window.group.rank_of(peer)? as i32)));
        for (id, rank) in Vec::from_iter(ranks) {
            let window = &mut windows.table[id];
            window.failure.get_or_insert_with(|| error.clone());
            is_heard |= window.posted.is_some();
            window.unconfirmed.retain(|&other| other != rank);
            let target = window.target(rank);
            let mut lost = Vec::from_iter(target.expected.drain(..).map(|expected| expected.pending));
            if std::mem::take(&mut target.unconfirmed) {
                window.refusal.get_or_insert_with(|| error.clone());
                is_heard = true;
            }
            lost.extend(window.stop_asking(rank));
            if error.is_fault() {
                // It may have held any of the locks. The fast path of a flush would not report it.
                let targets = Vec::from_iter(window.targets.keys().copied());
                lost.extend(targets.into_iter().filter_map(|rank| window.stop_asking(rank)));
                (window.refusal, window.is_all_mapped) = (Some(error.clone()), false);
            }
            is_heard |= !lost.is_empty();
            lost.into_iter().for_each(|pending| windows.defer_close(pending));
        }
        is_heard
    }
}
