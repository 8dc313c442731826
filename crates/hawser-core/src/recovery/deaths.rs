//! Deaths: taking one in, passing it on, and what the program may ask about them.

use std::time::Duration;

use hawser_proto::{Peer, Result, error};

use super::tree::neighbours;
use super::{Message, Tidings};
use crate::comm::{Comm, Context};
use crate::{CommId, Engine, Event, Group};

/// How long a collective may go on without a dead member that it does not wait for itself. A rank may well die as
/// soon as its own part is done. After this time, a rank that the collective does wait for may have given it up.
const GRACE: Duration = Duration::from_millis(500);
/// Far more than it takes to read all that a ring can hold.
const MAX_LAST_POLLS: usize = 100_000;

impl Engine {
    /// Gives up peers that are certain to be dead, once the messages that they have left are in.
    pub fn declare_dead(&mut self, peers: impl IntoIterator<Item = Peer>) {
        self.poll();
        self.recovery.reported.extend(peers);
        self.note(Vec::new());
    }

    pub(super) fn accept_deaths(&mut self, context: u64, ranks: &[usize]) {
        if let Some(comm) = self.comms.with_context(Context(context)) {
            self.recovery.reported.extend(ranks.iter().map(|rank| comm.members.everyone.at(*rank)));
        }
    }

    /// Does all that follows from the deaths that are new. Returns whether there were any.
    pub(crate) fn act_on_deaths(&mut self) -> bool {
        let reported = std::mem::take(&mut self.recovery.reported);
        reported.iter().for_each(|peer| self.give_up(*peer));
        let deaths = &self.p2p.state.deaths;
        let new = deaths[std::mem::replace(&mut self.recovery.handled, deaths.len())..].to_vec();
        if !new.is_empty() {
            self.coll().poll();
            self.spread_deaths(&new);
            self.spread_revocations_past(&new);
            self.advance_agreements();
        }
        !new.is_empty()
    }

    fn give_up(&mut self, peer: Peer) {
        if peer == self.me() {
            return self.events.push(Event::Expelled);
        }
        // A message that came after a receive had failed would go to the next one.
        for _ in 0..MAX_LAST_POLLS {
            if !self.p2p.transports.has_frame_from(peer) {
                break;
            }
            self.p2p.poll(&mut self.windows);
        }
        self.rma().settle();
        let error = match self.p2p.transports.is_of_other_job(peer) {
            true => error!(ProcFailed, "a process of a connected job has died"),
            false => error!(ProcFailed, "rank {} has died", peer.0),
        };
        self.p2p.fail_peer(peer, error);
    }

    /// A neighbour may be new, so each gets all the deaths among the members.
    fn spread_deaths(&mut self, new: &[Peer]) {
        let needs_telling = |comm: &&Comm| {
            let everyone = &comm.members.everyone;
            new.iter().any(|peer| everyone.rank_of(*peer).is_some())
                && match comm.id {
                    CommId::WORLD => self.recovery.tidings == Some(Tidings::FromRanks),
                    _ => everyone.peers().any(|peer| self.p2p.transports.is_of_other_job(peer)),
                }
        };
        for comm in Vec::from_iter(self.comms.all().filter(needs_telling).cloned()) {
            let everyone = &comm.members.everyone;
            let ranks = self.p2p.state.deaths.iter().filter_map(|peer| everyone.rank_of(*peer)).collect();
            let news = Message::Died { context: comm.context.get().0, ranks };
            for rank in
                neighbours(comm.rank_in_union(), everyone.size(), |rank| !self.is_gone(everyone.at(rank)))
            {
                self.tell(everyone.at(rank), &news);
            }
        }
    }

    /// Ends what still waits long after a death among its ranks. Returns whether there was any.
    pub(super) fn interrupt_overdue(&mut self, now: Duration) -> bool {
        let (deaths, noticed_at) = (&self.p2p.state.deaths, &mut self.recovery.noticed_at);
        noticed_at.resize(deaths.len(), now);
        let overdue = deaths[..noticed_at.partition_point(|at| *at + GRACE <= now)].to_vec();
        if overdue.is_empty() {
            return false;
        }
        let breaks = |comm: &&Comm| {
            comm.is_fragile.get()
                && !comm.is_revoked.get()
                && overdue.iter().any(|peer| comm.members.everyone.rank_of(*peer).is_some())
        };
        let fragile = Vec::from_iter(self.comms.all().filter(breaks).cloned());
        fragile.iter().for_each(|comm| self.revoke_here(comm));
        self.coll().interrupt_those_with(&overdue) || !fragile.is_empty()
    }

    /// Fails if a member is known to have died.
    pub(crate) fn check_for_deaths(&self, comm: CommId) -> Result<()> {
        let first = self.p2p.state.deaths_in(self.comms.get(comm)?).next();
        first.and_then(|peer| self.p2p.state.failure_of(peer)).map_or(Ok(()), Err)
    }

    /// The members that are known to have died. A later answer starts with an earlier one.
    pub fn dead_members(&self, comm: CommId) -> Result<Group> {
        Ok(self.p2p.state.deaths_in(self.comms.get(comm)?).collect())
    }

    /// Acknowledges the first `most` of those, and returns how many are acknowledged in all.
    pub fn acknowledge_deaths(&mut self, comm: CommId, most: usize) -> Result<usize> {
        let comm = self.comms.get(comm)?;
        let known = self.p2p.state.deaths_in(comm).count();
        comm.acknowledged.update(|before| before.max(known.min(most)));
        self.p2p.state.resume_wildcards(comm);
        Ok(comm.acknowledged.get())
    }

    pub fn acknowledged_members(&self, comm: CommId) -> Result<Group> {
        let comm = self.comms.get(comm)?;
        Ok(self.p2p.state.deaths_in(comm).take(comm.acknowledged.get()).collect())
    }
}
