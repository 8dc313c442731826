//! Judging a path by its pulse, for as long as its link waits for something.
//!
//! Only the far kernel or adapter has to answer, so a stopped or slow peer raises no alarm. An alarm is
//! only a suspicion: the path stays open, and a dial finds out what works. Silence is counted in checks,
//! not in time, so that it does not grow while this process is stopped.

use std::time::Duration;

use hawser_proto::Peer;

use super::{Network, State};
use crate::rail::Pulse;
use crate::route::{Failure, Purpose};

const CHECK_EVERY: Duration = Duration::from_millis(50);
/// A path crawls once its stuck checks outnumber the others by this many.
const CRAWL_SCORE: u32 = 24;
/// What an error adds to that score, so that a route which keeps failing and reconnecting is left too.
pub(super) const ERROR_SCORE: u32 = 10;

impl Network {
    /// Sees to it that a link which waits, or which could have a better path, will be looked at again.
    #[inline]
    pub(super) fn keep_watch(&mut self, peer: Peer) {
        let link = self.state.links.touch(peer);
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
        for peer in self.state.links.peers_where(|link| link.timer.is_some_and(|due| due <= now)) {
            let link = self.state.links.touch(peer);
            link.timer = None;
            if link.is_waiting() {
                self.take_pulse(peer, now);
                self.state.links.enqueue(peer);
            } else if let Some(path) = &mut link.path {
                path.stuck_checks = 0;
                link.recovery.stall_score = link.recovery.stall_score.saturating_sub(1);
                if std::mem::take(&mut path.silent) {
                    self.settle(peer, now);
                }
            }
            self.return_if_due(peer, now);
        }
        self.state.next_timer = self.state.links.iter().filter_map(|link| link.timer).min();
    }

    fn take_pulse(&mut self, peer: Peer, now: Duration) {
        let link = self.state.links.touch(peer);
        let (Some(path), recovery) = (&mut link.path, &mut link.recovery) else { return };
        link.channel.request_ack();
        let rail = &mut self.rails[path.rail];
        let pulse = match rail.pulse(peer) {
            Ok(pulse) => pulse,
            Err(cause) => return self.path_failed(peer, &cause),
        };
        if pulse == Pulse::Idle {
            link.channel.nudge();
        }
        if pulse != Pulse::Stuck {
            path.stuck_checks = 0;
            recovery.stall_score = recovery.stall_score.saturating_sub(1);
            if std::mem::take(&mut path.silent) {
                self.settle(peer, now);
            }
            return;
        }
        if path.silent {
            return self.dial_if_due(peer, now);
        }
        path.stuck_checks += 1;
        recovery.stall_score += 1;
        // Each new path starts its frame again, so a bad link that is the only one needs longer each time.
        let limit = rail.longest_silence() * (1 << recovery.fruitless_alarms().min(4));
        if CHECK_EVERY * path.stuck_checks >= limit {
            path.silent = true;
            let cause = format!("no answer for {} s", limit.as_secs_f64());
            recovery.raise_alarm(Failure { route: path.route.clone(), cause }, now);
            self.dial_if_due(peer, now);
        } else if recovery.stall_score >= CRAWL_SCORE && !recovery.is_busy() {
            recovery.stall_score = 0;
            let from = path.route.clone();
            let due = link.host.as_ref().map_or(Vec::new(), |host| self.health.claim_lost(host, now));
            self.dial(peer, Purpose::Escape { from, due });
        }
    }
}

impl State {
    pub(super) fn set_timer(&mut self, peer: Peer, due: Duration) {
        self.links.touch(peer).timer = Some(due);
        self.next_timer = Some(self.next_timer.map_or(due, |next| next.min(due)));
    }
}
