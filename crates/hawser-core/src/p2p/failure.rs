//! Peers that are gone: those that have failed, and the processes of other jobs, which finalize when they please.

use hawser_proto::envelope::{Envelope, FrameKind};
use hawser_proto::{Error, ErrorClass, Peer, Result};

use super::{Event, Op, Owner, P2p, Phase, PointToPoint, Request, State};
use crate::comm::Comm;
use crate::objects::{CommId, RequestId};

impl State {
    #[inline]
    pub fn failure_of(&self, peer: Peer) -> Option<Error> {
        if self.failed.is_empty() { None } else { self.failed.get(&peer).cloned() }
    }

    /// Why nothing more can come from `source`, or for `None` from any rank of `comm`. The processes of another job
    /// end together, so a wildcard among only such processes is lost with the first of them.
    #[inline]
    pub fn failure_of_source(&self, comm: &Comm, source: Option<Peer>) -> Option<Error> {
        let senders = &comm.members.remote;
        match source {
            Some(peer) => self.failure_of(peer),
            None if self.failed.is_empty() => None,
            None if self.tolerates_faults => self.unacknowledged_death(comm),
            None => {
                let (_, error) = self.failed.iter().find(|(peer, _)| senders.rank_of(**peer).is_some())?;
                senders.peers().all(|sender| sender.0 >= self.world_size).then(|| error.clone())
            }
        }
    }
}

impl State {
    /// Why a transfer on `comm` with that peer, or with any, cannot begin.
    #[inline]
    pub fn obstacle(&self, comm: &Comm, peer: Option<Peer>) -> Option<Error> {
        if self.has_faults { comm.revocation().or_else(|| self.failure_of_source(comm, peer)) } else { None }
    }
}

impl Request {
    /// The one peer that a transfer depends on.
    pub fn peer(&self) -> Option<Peer> {
        match &self.op {
            Op::Send(send) => Some(send.peer),
            Op::Receive(receive) => receive.source,
            Op::Partitioned(partitioned) => partitioned.partner.map(|partner| partner.peer),
            _ => None,
        }
    }
}

impl PointToPoint {
    /// For a peer that the network cannot reach. One of this job that may still be running is not taken for dead. For
    /// another job nobody else can tell, and its hosts end their ranks sooner than the network gives up.
    pub(super) fn give_up_on(&mut self, peer: Peer, error: Error) {
        let is_dead = error.class() == ErrorClass::ProcFailed || self.transports.is_of_other_job(peer);
        let class =
            if is_dead && self.state.tolerates_faults { ErrorClass::ProcFailed } else { ErrorClass::Other };
        self.fail_peer(peer, Error::new(class, error));
    }

    /// Ends every transfer with `peer` in `error`, and later ones too. Their buffers are not touched again. Eager
    /// messages that have come from it can still be received, and a wildcard receive waits on for the rest of this job.
    pub(crate) fn fail_peer(&mut self, peer: Peer, error: Error) {
        if self.state.failure_of(peer).is_some() {
            return;
        }
        self.state.failed.insert(peer, error.clone());
        self.state.has_faults = true;
        self.state.deaths.extend(error.is_fault().then_some(peer));
        // A receive whose pull is still deferred must fail only once.
        self.run_deferred();
        self.transports.fail_peer(peer);
        self.backlogs.forget(peer);
        let State { requests, rendezvous, flow, .. } = &mut self.state;
        rendezvous.retain(|_, send| {
            let stays = requests[send.request.0].peer() != Some(peer);
            flow.note_send_ended(send.is_throttled && !stays);
            stays
        });
        let depends = |state: &State, request: &Request| {
            request.phase == Phase::Active
                && match &request.op {
                    Op::Receive(receive) if receive.source.is_none() => {
                        state.failure_of_source(&request.comm, None).is_some()
                    }
                    _ => request.peer() == Some(peer),
                }
        };
        let lost = self.state.requests.entries().filter(|(_, request)| depends(&self.state, request));
        let lost = Vec::from_iter(lost.map(|(id, _)| RequestId(id)));
        let is_heard = lost
            .iter()
            .any(|id| !matches!(self.state.requests[id.0].owner, Owner::Detached | Owner::Abandoned));
        for id in lost {
            let request = self.state.requests.get(id.0).filter(|request| depends(&self.state, request));
            match request.map(|request| &request.op) {
                Some(Op::Partitioned(_)) => self.state.fail_partitioned(id, error.clone()),
                Some(Op::Receive(_)) => {
                    let stays_posted = self.state.try_stall(id);
                    if !stays_posted {
                        self.state.unpost(id);
                        self.state.complete_with_error(id, error.clone());
                    }
                }
                Some(_) => self.state.complete_with_error(id, error.clone()),
                None => {}
            }
        }
        self.state.events.push(Event::PeerFailed { peer, error, is_heard });
    }

    /// Tells the processes of other jobs that our end is no error, and takes theirs as none.
    pub(crate) fn announce_finalize(&mut self) {
        for peer in self.transports.distant_peers() {
            if self.is_live_in_other_job(peer) {
                self.transports.allow_exit(peer);
                self.send_control(peer, FrameKind::Finalized, Envelope::default(), &[]);
            }
        }
    }

    pub(super) fn note_finalized(&mut self, peer: Peer) {
        self.finalized.insert(peer);
        self.transports.allow_exit(peer);
    }

    pub(crate) fn has_finalized(&self, peer: Peer) -> bool {
        self.finalized.contains(&peer)
    }

    pub(crate) fn is_live_in_other_job(&self, peer: Peer) -> bool {
        self.transports.is_of_other_job(peer)
            && !self.has_finalized(peer)
            && self.state.failure_of(peer).is_none()
    }

    pub(crate) fn has_backlog(&self, peer: Peer) -> bool {
        self.backlogs.has(peer)
    }

    /// Whether a process of another job may yet want a message that only this one holds.
    pub(crate) fn owes_other_jobs(&self) -> bool {
        let is_unwaited =
            |request: &&Request| matches!(request.op, Op::Send(_)) && request.owner == Owner::Detached;
        let unwaited = self.state.requests.iter().filter(is_unwaited).filter_map(Request::peer);
        unwaited.chain(self.backlogs.peers()).any(|peer| self.is_live_in_other_job(peer))
    }
}

impl P2p<'_> {
    /// Takes the end of those whom only `comm` connects us to as no error.
    pub(crate) fn disconnect(&mut self, comm: CommId) -> Result<()> {
        for peer in self.comms.get(comm)?.members.everyone.peers() {
            if self.transports.is_of_other_job(peer) && self.comms.count_with(peer) == 1 {
                self.transports.allow_exit(peer);
            }
        }
        Ok(())
    }

    /// Whether the program's latest probe is one that now fails.
    pub(crate) fn has_lost_probe(&self) -> bool {
        self.last_probe.is_some_and(|pattern| {
            pattern
                .resolve(self.comms)
                .ok()
                .flatten()
                .is_some_and(|(from, _)| self.nothing_from::<()>(pattern, from).is_err())
        })
    }
}
