//! Sharing a large pull among lanes, one on each of the equally good routes to its peer.
//!
//! A pull never waits for a lane. It uses those that are ready, and has the next one dialled for later pulls.
//! A lane that has failed over finishes its share where it is, and is then moved to a free route again.

use hawser_data::UserBuf;
use hawser_proto::Peer;

use super::Network;
use crate::lane::{LANES, Lane};
use crate::route::Purpose;

/// A smaller share saves less time than its own request costs.
const MIN_SHARE_BYTES: usize = 128 << 10;
/// Shares end on a page of the transfer, which keeps the devices' reads aligned as the buffer is.
const SHARE_UNIT: usize = 4096;

impl Network {
    pub(super) fn start_shares(&mut self, from: Peer, offer: u64, into: &UserBuf, bytes: usize, token: u64) {
        let mut lanes = [from; LANES];
        let most = bytes / MIN_SHARE_BYTES;
        let shares = if most > 1 { self.ready_lanes(from, &mut lanes).min(most) } else { 1 };
        let length = bytes.div_ceil(shares).next_multiple_of(SHARE_UNIT);
        for (index, &lane) in lanes[..shares].iter().enumerate() {
            let range = index * length..bytes.min((index + 1) * length);
            self.state.start_pull(lane, offer, into.clone(), range, shares, token);
            self.attend(lane);
        }
    }

    /// Fills `lanes` with those whose routes are good and distinct, the rank's own first, and counts them.
    fn ready_lanes(&mut self, rank: Peer, lanes: &mut [Peer; LANES]) -> usize {
        let links = &self.state.links;
        let Some((main, route)) = links.get(rank).and_then(|link| Some((link, link.working_route()?))) else {
            return 1;
        };
        let (Some(equals), Some(host)) = (&main.recovery.equals, &main.host) else {
            // The peer dialled, so its routes are unknown here. A dial that tries none of them lists them.
            if !main.recovery.is_busy() {
                self.dial(rank, Purpose::Return { to: Vec::new() });
            }
            return 1;
        };
        if equals.len() < 2 || !equals.contains(route) {
            return 1;
        }
        let (mut taken, mut count, mut spare, mut busy) = ([route; LANES], 1, None, main.recovery.is_busy());
        for lane in (1..equals.len().min(LANES)).map(|lane| rank.on_lane(lane)) {
            let link = links.get(lane);
            busy |= link.is_some_and(|link| link.recovery.is_busy());
            match link.and_then(|link| link.working_route()) {
                Some(route)
                    if equals.contains(route)
                        && !taken.contains(&route)
                        && !self.health.is_down(host, route) =>
                {
                    (taken[count], lanes[count]) = (route, lane);
                    count += 1;
                }
                _ => spare = spare.or(Some(lane)),
            }
        }
        // One dial at a time, or two lanes might take the same route.
        if let Some(lane) = spare.filter(|_| !busy) {
            let now = (self.clock)();
            let free = equals.iter().filter(|route| !taken.contains(route));
            let to = Vec::from_iter(free.filter(|route| self.health.claim(host, route, now)).cloned());
            if !to.is_empty() {
                self.dial(lane, Purpose::Return { to });
            }
        }
        count
    }
}
