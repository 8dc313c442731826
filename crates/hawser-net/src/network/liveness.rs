//! Checks a path for stalls, for as long as its link waits for something.
//!
//! Only the peer's kernel or adapter has to answer, so a stopped or slow process raises no alarm. An alarm is only
//! a suspicion: the path stays open while a dial finds out which routes work. A stall is counted in checks, not in
//! time, so that it does not grow while this process is stopped.

use std::cmp::Reverse;
use std::time::Duration;

use hawser_proto::Peer;

use super::{Network, State};
use crate::rail::PathStatus;
use crate::route::{Purpose, Route, RouteFailure};

const CHECK_EVERY: Duration = Duration::from_millis(50);
/// How many times longer a path may stall while others between the same ports move. It may still be dead alone.
const CONGESTED_PATIENCE: u32 = 4;
/// A path counts as slow once the checks that found it stuck outnumber the others by this many.
const SLOW_SCORE: u32 = 24;
/// What an error adds to that score, so that a route which keeps failing and reconnecting is left too.
pub(super) const ERROR_SCORE: u32 = 10;

impl Network {
    /// Dials or sets a timer, for a link that waits for something or could have a better path.
    #[inline]
    pub(super) fn schedule_check(&mut self, peer: Peer) {
        let link = self.state.links.entry(peer);
        if link.timer.is_some() {
            return;
        }
        if link.path.is_none() {
            self.dial_if_due(peer, (self.clock)());
        } else if link.is_waiting() || link.recovery.seeks_better() {
            self.state.set_timer(peer, (self.clock)() + CHECK_EVERY);
        }
    }

    pub(super) fn run_timers(&mut self, now: Duration) {
        while let Some(&Reverse((due, peer))) = self.state.timers.peek()
            && due <= now
        {
            self.state.timers.pop();
            self.state.links.forget_if_not_waiting(peer);
            let link = self.state.links.entry(peer);
            if link.timer.take_if(|timer| *timer == due).is_none() {
                continue;
            }
            if link.is_waiting() {
                self.check_liveness(peer, due, now);
                self.state.links.enqueue(peer);
            } else if let Some(path) = &mut link.path {
                path.stuck_checks = 0;
                link.recovery.note_moving();
                if std::mem::take(&mut path.is_stalled) {
                    self.resolve_alarm(peer, now);
                }
            }
            self.fail_back_if_due(peer, now);
        }
    }

    /// A route that was stalling at this end too counts as left here as well. Otherwise the two ends could hand a link
    /// back and forth between two such routes, each knowing only of one.
    pub(super) fn note_route_left_by_peer(&mut self, peer: Peer, new: &Route, now: Duration) {
        let link = self.state.links.entry(peer);
        let Some(old) = link.path.as_ref().filter(|old| old.route != *new) else { return };
        if std::mem::take(&mut link.recovery.stall_score) >= SLOW_SCORE / 4 {
            link.host.iter().for_each(|host| self.health.mark_down(host, &old.route, now));
        }
    }

    fn check_liveness(&mut self, peer: Peer, due: Duration, now: Duration) {
        let link = self.state.links.entry(peer);
        let (Some(path), recovery) = (&mut link.path, &mut link.recovery) else { return };
        let rail = &mut self.rails[path.rail];
        // While the peer's own acknowledgements come, there is no need to ask it or its adapter for more.
        let is_answered = std::mem::replace(&mut path.acknowledged_at_check, link.channel.acknowledged())
            != link.channel.acknowledged();
        let status = if is_answered
            && path.rdma.is_empty()
            && link.channel.all_frames_written()
            && recovery.stall_score == 0
        {
            Ok(PathStatus::Moving)
        } else {
            link.channel.request_ack();
            rail.check_path(peer)
        };
        let status = match status {
            Ok(status) => status,
            Err(cause) => return self.path_failed(peer, &cause, now),
        };
        if status == PathStatus::Idle {
            link.channel.nudge();
        }
        if matches!(status, PathStatus::Idle | PathStatus::Moving) {
            path.stuck_checks = 0;
            recovery.note_moving();
            if std::mem::take(&mut path.is_stalled) {
                self.resolve_alarm(peer, now);
            }
            return;
        }
        recovery.note_stuck(due.saturating_sub(CHECK_EVERY));
        if path.is_stalled {
            return self.dial_if_due(peer, now);
        }
        let is_congested = status == PathStatus::Congested;
        path.stuck_checks += if is_congested { 1 } else { CONGESTED_PATIENCE };
        recovery.stall_score =
            if is_congested { recovery.stall_score.saturating_sub(1) } else { recovery.stall_score + 1 };
        // A new path retransmits a frame from its start. So that a lossy link which is the only one can finish a
        // long frame, each alarm doubles the timeout.
        let limit = rail.stall_timeout() * (1 << recovery.alarms_without_progress().min(4));
        if CHECK_EVERY * path.stuck_checks >= limit * CONGESTED_PATIENCE {
            path.is_stalled = true;
            let cause = format!("no answer for {} s", limit.as_secs_f64());
            recovery.raise_alarm(RouteFailure { route: path.route.clone(), cause }, now);
            self.dial_if_due(peer, now);
        } else if recovery.stall_score >= SLOW_SCORE && !recovery.is_busy() {
            recovery.stall_score = 0;
            let from = path.route.clone();
            let due = link.host.as_ref().map_or(Vec::new(), |host| self.health.claim_due(host, now));
            self.dial(peer, Purpose::LeaveSlow { from, due });
        }
    }
}

impl State {
    pub(super) fn set_timer(&mut self, peer: Peer, due: Duration) {
        self.links.entry(peer).timer = Some(due);
        self.timers.push(Reverse((due, peer)));
    }

    /// No link's timer is due before this.
    #[inline]
    pub(super) fn next_timer(&self) -> Option<Duration> {
        self.timers.peek().map(|Reverse((due, _))| *due)
    }
}
