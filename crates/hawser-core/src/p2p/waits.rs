//! The edges of the wait-for graph: which transfers a wait covers, and which peers could end it.

use std::collections::BTreeSet;

use hawser_proto::Peer;
use hawser_proto::knot::MAX_AWAITED;
use rustc_hash::FxHashSet;

use super::{Op, Owner, P2p, Pattern, Phase, PointToPoint, Request, Source};
use crate::objects::{RequestId, WinId};

/// What a thread waits for.
#[derive(Clone, Copy)]
pub enum Subject {
    Request(RequestId),
    Probe(Pattern),
    /// With a rank in the window's group.
    Lock(WinId, i32),
    Post(WinId, i32),
    /// For the window's coordinator to allow exclusive locks, or else `MPI_Win_lock_all`.
    LockPermit {
        is_exclusive: bool,
    },
    /// Any of the pending requests.
    Unknown,
}

impl PointToPoint {
    pub(super) fn is_awaited(&self, id: RequestId, subject: Subject) -> bool {
        let request = &self.state.requests[id.0];
        request.phase == Phase::Active
            && match (subject, request.owner) {
                (Subject::Request(wanted), Owner::Collective(parent) | Owner::Parent(parent)) => {
                    parent == wanted
                }
                (Subject::Request(wanted), _) => id == wanted,
                (Subject::Unknown, owner) => !matches!(owner, Owner::Detached | Owner::Abandoned),
                _ => false,
            }
    }

    pub(crate) fn awaited_requests(&self, subject: Subject) -> impl Iterator<Item = &Request> {
        let all = self.state.requests.entries();
        all.filter(move |&(id, _)| self.is_awaited(RequestId(id), subject)).map(|(_, request)| request)
    }
}

/// Those of whom any one could complete `request`.
fn partners(request: &Request) -> &[Peer] {
    match &request.op {
        Op::Send(send) => std::slice::from_ref(&send.peer),
        Op::Receive(receive) if receive.source.is_none() => request.comm.members.remote.peers(),
        Op::Receive(receive) => receive.source.as_slice(),
        Op::Partitioned(partitioned) => {
            partitioned.partner.as_ref().map_or(&[], |partner| std::slice::from_ref(&partner.peer))
        }
        _ => &[],
    }
}

impl P2p<'_> {
    /// The partners of each transfer or probe that `subject` waits for.
    fn partners_in(&self, subject: Subject) -> Vec<&[Peer]> {
        let Subject::Probe(Pattern { comm, source, .. }) = subject else {
            return self.awaited_requests(subject).map(partners).filter(|peers| !peers.is_empty()).collect();
        };
        let peers = self.comms.find(comm).map_or(&[][..], |comm| comm.members.remote.peers());
        Vec::from_iter(match source {
            Source::Rank(rank) => peers.get(rank as usize).map(std::slice::from_ref),
            Source::Any => Some(peers),
            Source::Null => None,
        })
    }

    /// `None` if it might be any rank of the job.
    pub(super) fn awaited_peers(&mut self, subject: Subject) -> Option<Vec<Peer>> {
        let probe =
            self.last_probe.take().filter(|_| matches!(subject, Subject::Unknown)).map(Subject::Probe);
        let mut lists =
            Vec::from_iter([subject].into_iter().chain(probe).flat_map(|subject| self.partners_in(subject)));
        // Many wildcard receives share one group.
        lists.sort_unstable_by_key(|peers| (peers.as_ptr(), peers.len()));
        lists.dedup_by(|one, other| std::ptr::eq(*one, *other));
        let peers = BTreeSet::from_iter(lists.into_iter().flatten().copied());
        (1..=MAX_AWAITED).contains(&peers.len()).then(|| Vec::from_iter(peers))
    }

    /// Whether only processes that have finalized could end this wait.
    pub(crate) fn waits_for_finished_job(&self, subject: Subject) -> bool {
        let is_hopeless = |peers: &&[Peer]| {
            let mut others = peers.iter().filter(|peer| **peer != self.transports.me()).peekable();
            others.peek().is_some() && others.all(|&peer| self.has_finalized(peer))
        };
        let transfers = self.partners_in(subject);
        match subject {
            // Any one of them may be enough.
            Subject::Unknown => !transfers.is_empty() && transfers.iter().all(is_hopeless),
            _ => transfers.iter().any(is_hopeless),
        }
    }

    /// One for each pending transfer, which is enough: the processes of a job end together.
    pub(crate) fn awaited_in_other_jobs(&self, blocked_on: &[Subject]) -> FxHashSet<Peer> {
        let is_in_own_job =
            |peer: &Peer| !self.transports.is_of_other_job(*peer) && *peer != self.transports.me();
        let blocking = blocked_on.iter().flat_map(|subject| self.partners_in(*subject));
        let blocking = blocking.filter(|peers| !peers.iter().any(is_in_own_job));
        // A receive that no call is stuck on may outlast a job that has finished, and be cancelled later.
        let pending = self.partners_in(Subject::Unknown).into_iter();
        let pending = pending.filter(|peers| !peers.iter().any(|&peer| self.has_finalized(peer)));
        let first = |peers: &[Peer]| peers.iter().copied().find(|&peer| self.is_live_in_other_job(peer));
        blocking.chain(pending).filter_map(first).filter(|&peer| !self.has_backlog(peer)).collect()
    }
}
