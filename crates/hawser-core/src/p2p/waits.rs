//! The edges of the wait-for graph: which transfers a wait covers, and which peers could end it.

use std::collections::BTreeSet;

use hawser_proto::Peer;
use hawser_proto::knot::MAX_AWAITED;
use rustc_hash::FxHashSet;

use super::{Op, Owner, P2p, Pattern, Phase, PointToPoint, Request, Source};
use crate::comm::Group;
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
    /// For a note of `HAWSER_CHECK`.
    Peer(Peer),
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

/// Those of whom any one could end a wait.
#[derive(Clone, Copy)]
enum Partners<'a> {
    One(Peer),
    AnyOf(&'a Group),
}

impl<'a> Partners<'a> {
    fn of(request: &'a Request) -> Option<Self> {
        match &request.op {
            Op::Send(send) => Some(Self::One(send.peer)),
            Op::Receive(receive) => {
                Some(receive.source.map_or(Self::AnyOf(&request.comm.members.remote), Self::One))
            }
            Op::Partitioned(partitioned) => {
                partitioned.partner.as_ref().map(|partner| Self::One(partner.peer))
            }
            _ => None,
        }
    }

    fn peers(self) -> impl Iterator<Item = Peer> {
        let (one, group) = match self {
            Self::One(peer) => (Some(peer), None),
            Self::AnyOf(group) => (None, Some(group)),
        };
        one.into_iter().chain(group.into_iter().flat_map(Group::peers))
    }
}

impl P2p<'_> {
    /// The partners of each transfer or probe that `subject` waits for.
    fn partners_in(&self, subject: Subject) -> Vec<Partners<'_>> {
        if let Subject::Peer(peer) = subject {
            return vec![Partners::One(peer)];
        }
        let Subject::Probe(Pattern { comm, source, .. }) = subject else {
            return self.awaited_requests(subject).filter_map(Partners::of).collect();
        };
        let group = self.comms.find(comm).map(|comm| &comm.members.remote);
        Vec::from_iter(match source {
            Source::Rank(rank) => group.and_then(|group| group.get(rank as usize)).map(Partners::One),
            Source::Any => group.map(Partners::AnyOf),
            Source::Null => None,
        })
    }

    /// `None` if it might be any rank of the job.
    pub(super) fn awaited_peers(&mut self, subject: Subject) -> Option<Vec<Peer>> {
        let probe =
            self.last_probe.take().filter(|_| matches!(subject, Subject::Unknown)).map(Subject::Probe);
        // Many wildcard receives share one group.
        let mut seen = FxHashSet::default();
        let is_new = |partners: &Partners| match partners {
            Partners::One(_) => true,
            Partners::AnyOf(group) => seen.insert(group.identity()),
        };
        let mut all =
            Vec::from_iter([subject].into_iter().chain(probe).flat_map(|subject| self.partners_in(subject)));
        // A collective goes on in the background, and may free others once any of its partners has acted.
        if crate::check::is_on() && !all.is_empty() {
            let parts = self.state.requests.iter().filter(|part| matches!(part.owner, Owner::Collective(_)));
            all.extend(parts.filter_map(Partners::of));
        }
        let all = all.into_iter();
        let peers =
            BTreeSet::from_iter(all.filter(is_new).flat_map(|each| each.peers().take(MAX_AWAITED + 1)));
        (1..=MAX_AWAITED).contains(&peers.len()).then(|| Vec::from_iter(peers))
    }

    /// Whether only processes that have finalized could end this wait.
    pub(crate) fn waits_for_finished_job(&self, subject: Subject) -> bool {
        let is_hopeless = |partners: &Partners| {
            let mut others = partners.peers().filter(|peer| *peer != self.transports.me()).peekable();
            others.peek().is_some() && others.all(|peer| self.has_finalized(peer))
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
            |peer: Peer| !self.transports.is_of_other_job(peer) && peer != self.transports.me();
        let blocking = blocked_on.iter().flat_map(|subject| self.partners_in(*subject));
        let blocking = blocking.filter(|partners| !partners.peers().any(is_in_own_job));
        // A receive that no call is stuck on may outlast a job that has finished, and be cancelled later.
        let pending = self.partners_in(Subject::Unknown).into_iter();
        let pending = pending.filter(|partners| !partners.peers().any(|peer| self.has_finalized(peer)));
        let first = |partners: Partners| partners.peers().find(|&peer| self.is_live_in_other_job(peer));
        blocking.chain(pending).filter_map(first).filter(|&peer| !self.has_backlog(peer)).collect()
    }
}
