//! Taking leave of the processes of other jobs, which end when they please.

use hawser_proto::envelope::{Envelope, FrameKind};
use hawser_proto::{Peer, Result};

use super::links::Control;
use super::request::{Owner, Request, Work};
use crate::{CommId, Engine};

impl Engine {
    /// Tells them that our end is no error, and takes theirs as none.
    pub(crate) fn say_goodbye(&mut self) {
        for peer in self.network().map(|network| network.peers()).unwrap_or_default() {
            if self.links.is_of_other_job(peer) && !self.links.parted.contains(&peer) {
                self.links.network().set_disconnected(peer, true);
                self.send_control(peer, Control::new(FrameKind::Goodbye, Envelope::default(), &[]));
            }
        }
    }

    pub(super) fn hear_goodbye(&mut self, from: Peer) {
        self.links.parted.insert(from);
        self.links.network().set_disconnected(from, true);
    }

    /// Whether one of them may yet want a message that only this process holds.
    pub(crate) fn owes_other_jobs(&self) -> bool {
        let stays = |peer: Peer| self.links.is_of_other_job(peer) && !self.links.parted.contains(&peer);
        let is_owed = |request: &Request| {
            matches!(request.work, Work::Send(_)) && request.owner == Owner::Nobody && stays(request.peer)
        };
        self.inbox.requests.iter().any(is_owed) || self.outbox.backlogged().any(stays)
    }

    /// Takes the end of those whom only `comm` connects us to as no error.
    pub(crate) fn part_with(&mut self, comm: CommId) -> Result<()> {
        for &peer in self.comm(comm)?.members.everyone.clone().peers() {
            if self.links.is_of_other_job(peer) && self.comms_with(peer) == 1 {
                self.links.network().set_disconnected(peer, true);
            }
        }
        Ok(())
    }

    fn comms_with(&self, peer: Peer) -> usize {
        let live = self.comms.entries().filter(|&(id, _)| !self.released.contains(CommId(id)));
        live.filter(|(_, comm)| comm.members.everyone.rank_of(peer).is_some()).count()
    }

    /// Whether a communicator has any of `peers` in it.
    pub(crate) fn is_connected_to(&self, peers: &[Peer]) -> bool {
        peers.iter().any(|&peer| self.comms_with(peer) > 0)
    }
}
