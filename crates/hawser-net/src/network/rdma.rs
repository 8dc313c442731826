//! The RDMA reads and writes of a path, for pulls and for one-sided accesses. They start and finish in order.
//!
//! A path that is closed under them is *fenced* first, so that no late data can land. A pull then requests the rest
//! anew, and an access is reported as interrupted.

use std::collections::VecDeque;
use std::io;

use hawser_data::UserBuf;
use hawser_proto::Peer;
use hawser_proto::checksum::DataSum;
use hawser_sys::verbs::Rights;

use super::link::Path;
use super::repair::sum_of;
use super::transfer::Finished;
use super::{Network, State};
use crate::lane::Lane;
use crate::rail::{Direction, Fence, IoVec, LEAST_READ_BYTES, Rdma, Registration, RemoteMemory};

#[derive(Clone, Copy)]
pub(super) enum Reason {
    /// Of that offer.
    Pull(u64),
    /// The same, with a sum to check at the end. Until then none of it counts as received.
    SummedPull(u64, DataSum),
    /// With its token.
    Access(u64),
}

pub(super) struct RdmaTransfer {
    reason: Reason,
    direction: Direction,
    remote: RemoteMemory,
    local: usize,
    length: usize,
    /// Without one, the rail copies.
    registration: Option<Box<dyn Registration>>,
    started: usize,
    finished: usize,
}

impl RdmaTransfer {
    /// `None` if the adapter cannot reach `local`, not even through a copy.
    ///
    /// # Safety
    /// The memory stays valid for as long as the result is kept.
    pub unsafe fn new(
        rdma: &mut dyn Rdma,
        reason: Reason,
        direction: Direction,
        remote: RemoteMemory,
        local: &UserBuf,
    ) -> Option<Self> {
        let memory = IoVec { start: local.registrable()?, length: local.len() };
        let rights = if direction == Direction::Read { Rights::DeviceWrites } else { Rights::PeerReads };
        let is_wanted = is_worth_registering(rdma, local) || !rdma.can_copy();
        // SAFETY: as the caller promises.
        let registration = is_wanted.then(|| unsafe { rdma.register(memory, rights) }).flatten();
        let (address, length) = (memory.start.expose_provenance(), memory.length);
        (registration.is_some() || local.contiguous().is_some() && rdma.can_copy()).then_some(Self {
            reason,
            direction,
            remote,
            local: address,
            length,
            registration,
            started: 0,
            finished: 0,
        })
    }
}

/// GPU memory always is: even a short copy by its driver takes longer than a round trip.
pub(super) fn is_worth_registering(rdma: &dyn Rdma, data: &UserBuf) -> bool {
    data.gpu().is_some() || data.len() >= LEAST_READ_BYTES && data.len() >= rdma.zero_copy_bytes()
}

#[derive(Default)]
pub(super) struct RdmaQueue {
    transfers: VecDeque<RdmaTransfer>,
    /// The rail has taken all of this many.
    started: usize,
}

impl RdmaQueue {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.transfers.is_empty()
    }

    pub fn push(&mut self, transfer: RdmaTransfer) {
        self.transfers.push_back(transfer);
    }

    #[inline]
    pub fn has_started_all(&self) -> bool {
        self.started == self.transfers.len()
    }

    /// Starts transfers for as long as the rail has room. Returns whether all have been started.
    #[inline(always)]
    pub fn start(&mut self, peer: Peer, rdma: &mut dyn Rdma) -> io::Result<bool> {
        while let Some(next) = self.transfers.get_mut(self.started) {
            let start = std::ptr::with_exposed_provenance_mut(next.local + next.started);
            let (rest, remote) =
                (IoVec { start, length: next.length - next.started }, next.remote.plus(next.started));
            let key = next.registration.as_ref().map(|registration| registration.local_key());
            // SAFETY: the transfer is kept until it has finished or its path has been fenced.
            next.started += unsafe { rdma.start(peer, next.direction, remote, rest, key) }?;
            if next.started < next.length {
                return Ok(false);
            }
            self.started += 1;
        }
        Ok(true)
    }
}

impl State {
    /// Turns the link's grants into reads, and starts what the rail has room for. Returns whether that was all.
    pub(super) fn start_rdma(&mut self, peer: Peer, mut rdma: Option<&mut dyn Rdma>) -> io::Result<bool> {
        while let Some(grant) = self.links.entry(peer).granted.pop_front() {
            let path = self.links.entry(peer).path.as_mut().expect("only a path is fed");
            let Some(rdma) = rdma.as_deref_mut().filter(|_| grant.incarnation == path.incarnation) else {
                // The key was for an earlier path.
                self.request_rest(peer, grant.offer, true);
                continue;
            };
            let pull = self.transfers.pull(peer, grant.offer);
            let rest = pull.into.part(pull.received, pull.bytes - pull.received);
            let from = RemoteMemory { address: grant.address, key: grant.key }.plus(pull.received);
            let reason = match grant.sum {
                DataSum::NONE => Reason::Pull(grant.offer),
                sum => Reason::SummedPull(grant.offer, sum),
            };
            // SAFETY: the pull ends only after its transfer.
            match unsafe { RdmaTransfer::new(rdma, reason, Direction::Read, from, &rest) } {
                Some(transfer) => path.rdma.push(transfer),
                None => self.request_rest(peer, grant.offer, false),
            }
        }
        let path = self.links.entry(peer).path.as_mut().expect("only a path is fed");
        rdma.map_or(Ok(true), |rdma| path.rdma.start(peer, rdma))
    }

    /// The rail has finished that much more of the oldest transfer.
    pub(super) fn advance_rdma(&mut self, peer: Peer, bytes: usize) {
        let link = self.links.entry(peer);
        link.recovery.outage = None;
        let Path { rdma: queue, usage, .. } = &mut **link.path.as_mut().expect("a transfer has a path");
        let oldest = queue.transfers.front_mut().expect("only what was started finishes");
        oldest.finished += bytes;
        let (reason, is_over) = (oldest.reason, oldest.finished == oldest.length);
        if is_over {
            queue.transfers.pop_front();
            queue.started -= 1;
        }
        match reason {
            Reason::Pull(offer) => {
                let pull = self.transfers.pull(peer, offer);
                pull.received += bytes;
                pull.bytes_read += bytes;
                if is_over {
                    self.finish_pull_if_whole(peer, offer);
                }
            }
            Reason::SummedPull(..) if !is_over => {}
            Reason::SummedPull(offer, claimed) => {
                let pull = self.transfers.pull(peer, offer);
                let range = std::mem::replace(&mut pull.received, pull.bytes)..pull.bytes;
                pull.bytes_read += range.len();
                if sum_of(&pull.into.part(range.start, range.len())) != claimed {
                    self.begin_repair(peer, offer, range, claimed);
                }
                self.finish_pull_if_whole(peer, offer);
            }
            // The target never hears of a get, so the origin counts that too.
            Reason::Access(token) => {
                self.usage[*usage].bytes += bytes as u64;
                self.transfers.finished.extend(is_over.then_some((peer.rank(), Finished::Pull(token))));
            }
        }
    }
}

/// The transfers of a path that has been closed, until its device can touch their memory no more.
pub(super) struct Fencing {
    pub peer: Peer,
    pub rail: usize,
    queue: RdmaQueue,
}

impl Network {
    /// Closes a path that has been taken from its link, with a fence if its device may be using the program's memory.
    pub(super) fn close_on_rail(&mut self, peer: Peer, path: Path) {
        let rail = &mut self.rails[path.rail];
        match rail
            .rdma()
            .filter(|_| path.is_exposed || !path.rdma.is_empty())
            .map(|rdma| rdma.close_and_fence(peer))
        {
            Some(Fence::Finished) => self.state.interrupt_rdma(peer, path.rdma),
            Some(Fence::Pending) => {
                self.state.fencing.push(Fencing { peer, rail: path.rail, queue: path.rdma })
            }
            None => rail.close(peer),
        }
    }

    /// For a caller that cannot wait for those fences.
    pub(super) fn finish_fences(&mut self, is_urgent: impl Fn(&Fencing) -> bool) {
        for fencing in self.state.fencing.iter().filter(|fencing| is_urgent(fencing)) {
            self.rails[fencing.rail].rdma().expect("it had transfers").finish_fences();
        }
        self.state.end_fences(is_urgent);
    }
}

impl State {
    #[cold]
    pub(super) fn end_fences(&mut self, has_finished: impl Fn(&Fencing) -> bool) {
        for Fencing { peer, queue, .. } in
            Vec::from_iter(self.fencing.extract_if(.., |fencing| has_finished(fencing)))
        {
            self.interrupt_rdma(peer, queue);
            self.links.enqueue(peer);
        }
    }

    /// Follows up the transfers of a path that has been fenced.
    fn interrupt_rdma(&mut self, peer: Peer, queue: RdmaQueue) {
        if self.links.get(peer.rank()).is_some_and(|link| link.has_failed) {
            return;
        }
        for RdmaTransfer { reason, started, finished, .. } in queue.transfers {
            match reason {
                // Reads that got nowhere may be what broke the path, so the rest comes as chunks.
                Reason::Pull(offer) => self.request_rest(peer, offer, started == 0 || finished > 0),
                // A second read would start from the beginning, and might never end on a link that keeps failing.
                Reason::SummedPull(offer, _) => self.request_rest(peer, offer, started == 0),
                Reason::Access(token) => {
                    self.transfers.finished.push((peer.rank(), Finished::Interrupted(token)))
                }
            }
        }
    }
}
