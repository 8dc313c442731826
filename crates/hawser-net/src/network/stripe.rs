//! Striping: a long pull is split among lanes, one on each of the fastest routes to its peer.
//!
//! A pull never waits for a lane to connect. It uses those that are ready, and dials one more for later pulls. A
//! lane that has failed over finishes its share on its new route, and is then moved to an unused one again.

use hawser_data::UserBuf;
use hawser_proto::Peer;

use super::Network;
use crate::lane::{LANES, Lane};
use crate::route::Purpose;

/// A smaller share saves less time than its own request costs.
const MIN_SHARE_BYTES: usize = 128 << 10;
/// Shares are whole pages, so that each has the alignment of the buffer.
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
            self.flush_and_wake(lane);
        }
    }

    /// Fills `lanes` with those that work and are on distinct fast routes, lane 0 first. Returns their number.
    fn ready_lanes(&mut self, rank: Peer, lanes: &mut [Peer; LANES]) -> usize {
        let links = &self.state.links;
        let Some((main, route)) = links.get(rank).and_then(|link| Some((link, link.working_route()?))) else {
            return 1;
        };
        let (Some(stripe_routes), Some(host)) = (&main.recovery.stripe_routes, &main.host) else {
            // The peer made this path, so its routes are unknown here. A dial with no route to try lists them.
            if !main.recovery.is_busy() {
                self.dial(rank, Purpose::Failback { to: Vec::new() });
            }
            return 1;
        };
        if stripe_routes.len() < 2 || !stripe_routes.contains(route) {
            return 1;
        }
        let (mut taken, mut count, mut spare, mut busy) = ([route; LANES], 1, None, main.recovery.is_busy());
        for lane in (1..stripe_routes.len().min(LANES)).map(|lane| rank.on_lane(lane)) {
            let link = links.get(lane);
            busy |= link.is_some_and(|link| link.recovery.is_busy());
            match link.and_then(|link| link.working_route()) {
                Some(route)
                    if stripe_routes.contains(route)
                        && !taken.contains(&route)
                        && !self.health.is_down(host, route) =>
                {
                    (taken[count], lanes[count]) = (route, lane);
                    count += 1;
                }
                _ => spare = spare.or(Some(lane)),
            }
        }
        // One dial at a time, or two lanes might take the same route. A lane is not worth another peer's path.
        let has_place = |lane| links.get(lane).is_some_and(|link| link.place.is_some());
        if let Some(lane) = spare.filter(|&lane| !busy && (self.connections.has_room() || has_place(lane))) {
            let now = (self.clock)();
            let free = stripe_routes.iter().filter(|route| !taken.contains(route));
            let to = Vec::from_iter(free.filter(|route| self.health.claim(host, route, now)).cloned());
            if !to.is_empty() {
                self.dial(lane, Purpose::Failback { to });
            }
        }
        count
    }
}
