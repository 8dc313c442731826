//! The connection cache: keeps the number of paths near a limit by closing idle ones and queueing first dials.
//!
//! Closing a path keeps its channel, so whichever side next has work dials again and carries on. An RDMA peer would
//! not notice the close, so it is sent a `Close` frame first. If that is lost, the peer finds the path stalled and
//! dials the same route again, which the user does not hear of.

use std::time::Duration;

use hawser_boot::Settings;
use hawser_proto::Peer;

use super::Network;
use super::link::Link;
use crate::rail::PathStatus;

/// A path is idle once it has gone unused from one sweep to the next.
const SWEEP_EVERY: Duration = Duration::from_millis(50);
/// How many sweeps a `Close` frame gets to arrive.
const CLOSE_SWEEPS: u32 = 10;

pub(super) struct ConnectionCache {
    pub limit: usize,
    /// The number of paths and dials. It is exact after a sweep, and may be too high in between.
    load: usize,
    /// Dials that may start beyond the limit, so that busy or stopped peers cannot shut the others out.
    passes: usize,
    /// The position of the link that is admitted first at the next sweep, for round-robin fairness.
    next_turn: usize,
    pub next_sweep: Option<Duration>,
}

impl Default for ConnectionCache {
    fn default() -> Self {
        Self {
            limit: Settings::default().connections.get(),
            load: 0,
            passes: 0,
            next_turn: 0,
            next_sweep: None,
        }
    }
}

impl ConnectionCache {
    /// Counts a path or a dial that the limit does not hold back, such as an incoming connection.
    pub fn count(&mut self, now: Duration) {
        self.load += 1;
        if self.load >= self.limit {
            self.next_sweep.get_or_insert(now + SWEEP_EVERY);
        }
    }

    /// Whether a link that has no path and no outage may dial. If not, a sweep will flush it again.
    pub fn admits(&mut self, now: Duration) -> bool {
        if self.load >= self.limit {
            self.next_sweep.get_or_insert(now + SWEEP_EVERY);
            let Some(left) = self.passes.checked_sub(1) else { return false };
            self.passes = left;
        }
        self.count(now);
        true
    }
}

impl Link {
    fn awaits_turn(&self) -> bool {
        self.path.is_none() && self.is_waiting() && !self.recovery.dialling && self.recovery.outage.is_none()
    }

    fn adds_load(&self) -> bool {
        self.path.is_some() || self.recovery.is_busy()
    }
}

impl Network {
    /// Starts to close as many idle paths as are over the limit, and lets waiting links dial in their place.
    #[cold]
    pub(super) fn sweep(&mut self, now: Duration) {
        for peer in
            self.state.links.peers_where(|link| link.path.as_ref().is_some_and(|path| path.closing.is_some()))
        {
            self.finish_closing(peer);
        }
        let links = &self.state.links;
        let (mut turns, open) = (links.peers_where(Link::awaits_turn), links.peers_where(Link::adds_load));
        let mut excess = (open.len() + turns.len()).saturating_sub(self.connections.limit);
        let mut is_over_limit = excess > 0;
        for &peer in &open {
            let link = self.state.links.entry(peer);
            let needed = link.is_waiting() || link.recovery.is_busy();
            let Some(path) = &mut link.path else { continue };
            let idle = !std::mem::take(&mut path.used) && !needed;
            if path.closing.is_none() && idle && excess > 0 {
                path.closing = Some(0);
                link.channel.announce_close();
                self.state.links.enqueue(peer);
            }
            if self.state.links.entry(peer).path.as_ref().is_some_and(|path| path.closing.is_some()) {
                (excess, is_over_limit) = (excess.saturating_sub(1), true);
            }
        }
        let connections = &mut self.connections;
        (connections.load, connections.passes) = (open.len(), connections.limit.div_ceil(64));
        connections.next_sweep = is_over_limit.then_some(now + SWEEP_EVERY);
        let first = turns.partition_point(|&peer| self.state.links.position(peer) < connections.next_turn);
        turns.rotate_left(first);
        for &peer in
            turns.iter().take(connections.limit.saturating_sub(connections.load) + connections.passes)
        {
            connections.next_turn = self.state.links.position(peer) + 1;
            self.state.links.enqueue(peer);
        }
    }

    /// Closes a path once its `Close` frame has arrived, or has had enough time to.
    fn finish_closing(&mut self, peer: Peer) {
        let link = self.state.links.entry(peer);
        let Some((rail, Some(sweeps))) = link.path.as_mut().map(|path| (path.rail, &mut path.closing)) else {
            return;
        };
        *sweeps += 1;
        let under_way = link.channel.has_unwritten()
            || self.rails[rail].check_path(peer).is_ok_and(|status| status == PathStatus::Stuck);
        if !under_way || *sweeps >= CLOSE_SWEEPS {
            self.close_path(peer);
        }
    }

    /// Notes that a path is in use. One whose `Close` frame is queued cannot take new work, so it is closed now.
    #[inline]
    pub(super) fn note_use(&mut self, peer: Peer) {
        let link = self.state.links.entry(peer);
        let Some(path) = &mut link.path else { return };
        path.used = true;
        if path.closing.is_some() && link.is_waiting() {
            self.close_path(peer);
        }
    }
}
