//! Keeps the number of paths near a limit: idle ones are closed, and first dials wait their turn.
//!
//! Closing a path is one more way of leaving it. The channel stays, so whichever side next has work dials
//! and carries on. An RDMA peer would not see the close, so it is told first. If that word is lost, it finds
//! the path silent and dials the same route again, which is no event.

use std::time::Duration;

use hawser_boot::Settings;
use hawser_proto::Peer;

use super::Network;
use super::link::Link;
use crate::rail::Pulse;

/// A path is idle once it has gone unused from one sweep to the next.
const SWEEP_EVERY: Duration = Duration::from_millis(50);
/// How many sweeps a farewell gets to arrive.
const FAREWELL_SWEEPS: u32 = 10;

pub(super) struct Crowd {
    pub limit: usize,
    /// Paths and dials: counted at each sweep, and never too low in between.
    load: usize,
    /// Dials that may start beyond the limit, so that busy or stopped peers cannot shut the others out.
    passes: usize,
    /// Links take turns from here.
    next_turn: usize,
    pub next_sweep: Option<Duration>,
}

impl Default for Crowd {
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

impl Crowd {
    /// Counts a path or a dial that needs no leave.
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
    #[cold]
    pub(super) fn sweep(&mut self, now: Duration) {
        for peer in self
            .state
            .links
            .peers_where(|link| link.path.as_ref().is_some_and(|path| path.farewell.is_some()))
        {
            self.finish_farewell(peer);
        }
        let links = &self.state.links;
        let (mut turns, open) = (links.peers_where(Link::awaits_turn), links.peers_where(Link::adds_load));
        let mut excess = (open.len() + turns.len()).saturating_sub(self.crowd.limit);
        let mut crowded = excess > 0;
        for &peer in &open {
            let link = self.state.links.touch(peer);
            let needed = link.is_waiting() || link.recovery.is_busy();
            let Some(path) = &mut link.path else { continue };
            let idle = !std::mem::take(&mut path.used) && !needed;
            if path.farewell.is_none() && idle && excess > 0 {
                path.farewell = Some(0);
                link.channel.announce_close();
                self.state.links.enqueue(peer);
            }
            if self.state.links.touch(peer).path.as_ref().is_some_and(|path| path.farewell.is_some()) {
                (excess, crowded) = (excess.saturating_sub(1), true);
            }
        }
        let crowd = &mut self.crowd;
        (crowd.load, crowd.passes) = (open.len(), crowd.limit.div_ceil(64));
        crowd.next_sweep = crowded.then_some(now + SWEEP_EVERY);
        let first = turns.partition_point(|&peer| self.state.links.position(peer) < crowd.next_turn);
        turns.rotate_left(first);
        for &peer in turns.iter().take(crowd.limit.saturating_sub(crowd.load) + crowd.passes) {
            crowd.next_turn = self.state.links.position(peer) + 1;
            self.state.links.enqueue(peer);
        }
    }

    /// Closes a path once its farewell has arrived, or has had its chance.
    fn finish_farewell(&mut self, peer: Peer) {
        let link = self.state.links.touch(peer);
        let Some((rail, Some(sweeps))) = link.path.as_mut().map(|path| (path.rail, &mut path.farewell))
        else {
            return;
        };
        *sweeps += 1;
        let under_way = link.channel.has_unwritten()
            || self.rails[rail].pulse(peer).is_ok_and(|pulse| pulse == Pulse::Stuck);
        if !under_way || *sweeps >= FAREWELL_SWEEPS {
            self.leave_path(peer);
        }
    }

    /// Notes that a path is in use. If its farewell has been said, it is too late for that.
    #[inline]
    pub(super) fn note_use(&mut self, peer: Peer) {
        let link = self.state.links.touch(peer);
        let Some(path) = &mut link.path else { return };
        path.used = true;
        if path.farewell.is_some() && link.is_waiting() {
            self.leave_path(peer);
        }
    }
}
