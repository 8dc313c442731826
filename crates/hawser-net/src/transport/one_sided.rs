//! Accesses to a peer's memory that need no work of that peer. Only RDMA has them, so each may be refused.

use hawser_data::UserBuf;
use hawser_proto::Peer;

use super::{Route, Transports};
use crate::Direction;

impl Transports {
    /// Lets the peers that share a region access this rank's part of it. All of them give it the same number.
    pub fn expose(&mut self, region: u64, own_part: UserBuf, is_member: impl Fn(Peer) -> bool) {
        if let Some(network) = &mut self.network {
            network.expose(region, own_part, is_member);
        }
    }

    /// Call it once no peer has an access open.
    pub fn conceal(&mut self, region: u64) {
        self.network.iter_mut().for_each(|network| network.conceal(region));
    }

    /// Starts to read or write at an offset in the peer's part of a region, or returns false. `token` comes back from
    /// [`super::Handler::pull_done`] once the data has arrived, or from [`super::Handler::access_interrupted`].
    pub fn try_access(
        &mut self,
        peer: Peer,
        at: (u64, usize),
        direction: Direction,
        local: &UserBuf,
        token: u64,
    ) -> bool {
        self.route(peer) == Route::Network && self.routed_network().access(peer, at, direction, local, token)
    }
}
