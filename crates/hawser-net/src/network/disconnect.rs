//! Peers that are free to exit. The ranks of one job finalize together, but two connected jobs do not.

use hawser_proto::Peer;

use super::Network;
use crate::lane::Lane;

impl Network {
    /// The peers that this process has talked to.
    pub fn peers(&self) -> Vec<Peer> {
        let all = self.state.links.peers_where(|_| true).into_iter().chain(self.state.links.dormant_peers());
        all.filter(|peer| peer.lane() == 0).collect()
    }

    /// A disconnected peer may exit without acknowledging what it was sent, and does not fail by doing so.
    pub fn set_disconnected(&mut self, peer: Peer, is_disconnected: bool) {
        if is_disconnected {
            self.state.disconnected.insert(peer)
        } else {
            self.state.disconnected.remove(&peer)
        };
    }

    /// For a peer that cannot be reached. If it is disconnected, drops what was queued for it and returns true.
    pub(super) fn drop_if_disconnected(&mut self, peer: Peer) -> bool {
        if !self.state.disconnected.contains(&peer.rank()) || self.state.links.entry(peer).pulls > 0 {
            return false;
        }
        self.close_path(peer);
        let link = self.state.links.entry(peer);
        link.channel.discard_unacknowledged();
        link.requests.clear();
        link.granted.clear();
        self.state.release_frames(peer);
        true
    }
}
