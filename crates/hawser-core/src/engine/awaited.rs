//! The edges of the wait-for graph: which transfers a wait covers, and which ranks could end it.

use std::collections::BTreeSet;

use hawser_proto::Peer;
use hawser_proto::envelope::ANY;
use hawser_proto::knot::MAX_AWAITED;

use super::request::{Held, Owner, Phase, Request, Work};
use crate::{Engine, Group, Pattern, RequestId, Source, Subject};

impl Engine {
    pub(super) fn is_awaited(&self, id: RequestId, subject: Subject) -> bool {
        let request = &self.inbox.requests[id.0];
        request.phase == Phase::Active
            && match (subject, request.owner) {
                (Subject::Request(wanted), Owner::Collective(whole) | Owner::Whole(whole)) => whole == wanted,
                (Subject::Request(wanted), _) => id == wanted,
                (Subject::Unknown, owner) => owner != Owner::Nobody,
                _ => false,
            }
    }

    pub(super) fn awaited_requests(&self, subject: Subject) -> impl Iterator<Item = &Request> {
        let all = self.inbox.requests.entries();
        all.filter(move |&(id, _)| self.is_awaited(RequestId(id), subject)).map(|(_, request)| request)
    }

    /// `None` if it might be any rank of the job.
    pub(super) fn awaited_peers(&mut self, subject: Subject) -> Option<Vec<Peer>> {
        fn senders(group: &Group, source: i32) -> Option<&[Peer]> {
            if source == ANY {
                Some(group.peers())
            } else {
                group.peers().get(source as usize..=source as usize)
            }
        }
        let probe = match subject {
            Subject::Probe(pattern) => Some(pattern),
            Subject::Unknown => self.last_probe.take(),
            Subject::Request(_) => None,
            _ => return None,
        };
        let (mut peers, mut wild) = (BTreeSet::new(), BTreeSet::new());
        if let Some(Pattern { comm, source, .. }) = probe {
            let source = if let Source::Rank(rank) = source { rank } else { ANY };
            peers.extend(senders(&self.comms.get(comm.0)?.members.remote, source)?);
        }
        for &Request { work, owner, comm, peer, envelope, .. } in self.awaited_requests(subject) {
            match (work, owner) {
                (Work::Receive, Owner::Collective(whole)) => {
                    let Some(Held::Schedule(schedule)) = &self.inbox.requests[whole.0].held else { continue };
                    peers.extend(senders(schedule.group(), envelope.source)?);
                }
                (Work::Receive, _) if envelope.source != ANY || wild.insert(comm) => {
                    peers.extend(senders(&self.comms.get(comm.0)?.members.remote, envelope.source)?)
                }
                (Work::Send(_) | Work::Partitioned, _) => _ = peers.insert(peer),
                _ => {}
            }
        }
        (1..=MAX_AWAITED).contains(&peers.len()).then(|| Vec::from_iter(peers))
    }
}
