//! Peers that are free to end. Ranks of one job leave together, but two jobs do not.

use hawser_proto::Peer;

use super::Network;
use crate::lane::Lane;

impl Network {
    /// The peers that this process has talked to.
    pub fn peers(&self) -> Vec<Peer> {
        self.state.links.peers_where(|link| link.peer.lane() == 0)
    }

    /// Says whether it is no error if `peer` ends without acknowledging what it was sent.
    pub fn set_disconnected(&mut self, peer: Peer, is_excused: bool) {
        if is_excused {
            self.state.excused.insert(peer)
        } else {
            self.state.excused.remove(&peer)
        };
    }

    /// For a peer that cannot be reached: forgets what it owes if it is excused, and says whether it was.
    pub(super) fn write_off(&mut self, peer: Peer) -> bool {
        if !self.state.excused.contains(&peer.rank()) || self.state.links.touch(peer).pulls > 0 {
            return false;
        }
        self.leave_path(peer);
        let link = self.state.links.touch(peer);
        link.channel.discard_unacknowledged();
        link.wanted.clear();
        link.granted.clear();
        self.state.release_frames(peer);
        true
    }
}
