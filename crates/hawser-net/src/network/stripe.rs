//! Striping: a long pull is split among lanes, one on each of the fastest routes to its peer. One into a GPU's
//! memory takes only the routes that are nearest to that GPU, since any other crosses a slow part of the PCI bus.
//!
//! A pull never waits for a lane to connect. It uses those that are ready, and dials one more for later pulls. A
//! lane that has failed over finishes its share on its new route, and is then moved to an unused one again.

use hawser_data::UserBuf;
use hawser_proto::Peer;
use hawser_sys::gpu::Gpu;

use super::Network;
use crate::lane::{LANES, Lane};
use crate::route::{Purpose, Route};

/// A smaller share saves less time than its own request costs.
const MIN_SHARE_BYTES: usize = 128 << 10;
/// GPU memory is worth its nearest adapter from here. Below, choosing costs about as much as the distance does.
const MIN_STEERED_BYTES: usize = 16 << 10;
/// Shares are whole pages, so that each has the alignment of the buffer.
const SHARE_UNIT: usize = 4096;
/// One core cannot keep more rails busy.
const MAX_SHARES: usize = 4;

/// A route to stripe over, and the lane that is on it.
struct Stripe<'a> {
    route: &'a Route,
    /// From the buffer.
    distance: u8,
    lane: Option<Peer>,
}

/// The start of `stripes`, which are sorted, that a pull would like to use: it ends with the last lane to take.
fn wanted<'a>(stripes: &'a [Stripe<'a>]) -> &'a [Stripe<'a>] {
    let nearest = stripes.iter().find(|stripe| stripe.lane.is_some()).map(|stripe| stripe.distance);
    let mut ready = 0;
    let is_wanted = |stripe: &&Stripe<'_>| {
        let has_room = ready < MAX_SHARES;
        ready += usize::from(stripe.lane.is_some());
        has_room && Some(stripe.distance) <= nearest
    };
    &stripes[..stripes.iter().take_while(is_wanted).count()]
}

/// Whether a pull of `data` may take other lanes than the first.
pub(super) fn may_use_lanes(data: &UserBuf, bytes: usize) -> bool {
    bytes >= 2 * MIN_SHARE_BYTES || bytes >= MIN_STEERED_BYTES && data.gpu().is_some()
}

impl Network {
    pub(super) fn start_shares(&mut self, from: Peer, offer: u64, into: &UserBuf, bytes: usize, token: u64) {
        let mut lanes = [from; MAX_SHARES];
        let (most, gpu) = (bytes / MIN_SHARE_BYTES, || into.gpu().filter(|_| into.registrable().is_some()));
        let ready = if may_use_lanes(into, bytes) { self.ready_lanes(from, gpu(), &mut lanes) } else { 1 };
        let shares = ready.min(most.max(1));
        // For a short pull, asking for a key would cost more than the distance does.
        if most <= 1
            && lanes[0] != from
            && !self.state.transfers.early_grants.contains_key(&(lanes[0], offer))
        {
            lanes[0] = from;
        }
        let length = bytes.div_ceil(shares).next_multiple_of(SHARE_UNIT);
        for (index, &lane) in lanes[..shares].iter().enumerate() {
            let range = index * length..bytes.min((index + 1) * length);
            self.state.start_pull(lane, offer, into.clone(), range, shares, token);
            self.flush_and_wake(lane);
        }
    }

    /// Fills `lanes` with those that work and are on the best routes, the best first. Returns their number.
    fn ready_lanes(
        &mut self,
        rank: Peer,
        gpu: Option<&'static Gpu>,
        lanes: &mut [Peer; MAX_SHARES],
    ) -> usize {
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
        let mut stripes = Vec::from_iter(stripe_routes.iter().map(|route| Stripe {
            route,
            distance: gpu.map_or(0, |gpu| self.connector.distance_from(gpu, route)),
            lane: None,
        }));
        stripes.sort_by_key(|stripe| stripe.distance);
        let (mut spare, mut busy) = (None, false);
        for lane in (0..stripes.len().min(LANES)).map(|lane| rank.on_lane(lane)) {
            let link = links.get(lane);
            busy |= link.is_some_and(|link| link.recovery.is_busy());
            let route = link.and_then(|link| link.working_route());
            let route = route.filter(|route| lane == rank || !self.health.is_down(host, route));
            match stripes.iter_mut().find(|stripe| stripe.lane.is_none() && Some(stripe.route) == route) {
                Some(stripe) => stripe.lane = Some(lane),
                None => spare = spare.or(Some(lane)),
            }
        }
        let wanted = wanted(&stripes);
        let ready = wanted.iter().filter_map(|stripe| stripe.lane);
        let count = lanes.iter_mut().zip(ready).map(|(place, lane)| *place = lane).count();
        // One dial at a time, or two lanes might take the same route. A lane is not worth another peer's path.
        let has_place = |lane| links.get(lane).is_some_and(|link| link.place.is_some());
        if let Some(lane) = spare.filter(|&lane| !busy && (self.connections.has_room() || has_place(lane))) {
            let mut free = wanted.iter().filter(|stripe| stripe.lane.is_none()).map(|stripe| stripe.route);
            if let Some(route) = free.find(|route| self.health.claim(host, route, (self.clock)())) {
                self.dial(lane, Purpose::Failback { to: vec![route.clone()] });
            }
        }
        count
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of the routes are wanted, each given by its distance and whether it has a lane.
    fn count_wanted(routes: &[(u8, bool)]) -> usize {
        let route = &Route::rdma("a", "a");
        let stripe = |&(distance, is_ready): &(u8, bool)| Stripe {
            route,
            distance,
            lane: is_ready.then_some(Peer(1)),
        };
        wanted(&Vec::from_iter(routes.iter().map(stripe))).len()
    }

    #[test]
    fn host_memory_takes_the_first_four_lanes_and_seeks_those_that_it_lacks() {
        assert_eq!(count_wanted(&[(0, true); 8]), 4);
        assert_eq!(count_wanted(&[(0, false), (0, true), (0, true), (0, true), (0, true), (0, false)]), 5);
    }

    #[test]
    fn gpu_memory_takes_no_lane_beyond_the_nearest_that_is_ready() {
        assert_eq!(count_wanted(&[(4, true), (101, true), (102, true)]), 1);
        assert_eq!(count_wanted(&[(4, false), (101, true), (101, false), (102, true)]), 3);
    }
}
