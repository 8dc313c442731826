//! Which processes of other jobs this one is waiting for.

use hawser_proto::Peer;
use hawser_proto::envelope::ANY;
use rustc_hash::FxHashSet;

use super::request::{Owner, Request, Work};
use crate::{CommId, Engine, Source, Subject};

impl Engine {
    fn senders(&self, comm: CommId, source: i32, is_collective: bool) -> &[Peer] {
        let Some(comm) = self.comms.get(comm.0) else { return &[] };
        let peers = if is_collective { comm.members.everyone.peers() } else { comm.members.remote.peers() };
        if source == ANY { peers } else { peers.get(source as usize).map_or(&[], std::slice::from_ref) }
    }

    /// Those of whom any one could complete `request`.
    fn partners<'a>(&'a self, request: &'a Request) -> &'a [Peer] {
        match request.work {
            Work::Send(_) => std::slice::from_ref(&request.peer),
            _ => self.senders(
                request.comm,
                request.envelope.source,
                matches!(request.owner, Owner::Collective(_)),
            ),
        }
    }

    /// The partners of each transfer that `subject` waits for.
    fn partners_in(&self, subject: Subject) -> Vec<&[Peer]> {
        if let Subject::Probe(pattern) = subject {
            return match pattern.source {
                Source::Rank(rank) => vec![self.senders(pattern.comm, rank, false)],
                Source::Any => vec![self.senders(pattern.comm, ANY, false)],
                Source::Null => Vec::new(),
            };
        }
        let is_transfer = |request: &&Request| matches!(request.work, Work::Send(_) | Work::Receive);
        self.awaited_requests(subject).filter(is_transfer).map(|request| self.partners(request)).collect()
    }

    /// Whether only processes that have said goodbye could end this wait.
    pub(crate) fn waits_for_finished_job(&self, subject: Subject) -> bool {
        let is_hopeless = |peers: &&[Peer]| {
            let mut others = peers.iter().filter(|peer| **peer != self.me()).peekable();
            others.peek().is_some() && others.all(|peer| self.links.parted.contains(peer))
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
        let has_parted = |peer: &Peer| self.links.parted.contains(peer);
        let is_local = |peer: &Peer| !self.links.is_of_other_job(*peer) && *peer != self.me();
        let blocking = blocked_on.iter().flat_map(|subject| self.partners_in(*subject));
        let blocking = blocking.filter(|peers| !peers.iter().any(is_local));
        // A receive that no call is stuck on may outlast a job that has finished, and be cancelled later.
        let pending =
            self.partners_in(Subject::Unknown).into_iter().filter(|peers| !peers.iter().any(has_parted));
        let first = |peers: &[Peer]| {
            peers.iter().copied().find(|peer| self.links.is_of_other_job(*peer) && !has_parted(peer))
        };
        blocking.chain(pending).filter_map(first).filter(|peer| !self.outbox.has_backlog(*peer)).collect()
    }
}
