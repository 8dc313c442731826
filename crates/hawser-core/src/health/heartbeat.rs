//! The heartbeat, for launchers that let a job wait for ever when one rank has died, as `srun` does. Each rank
//! checks on the next one.
//!
//! On another host, a refused out-of-band connection is only a suspicion, since a firewall refuses too. The rank is
//! then pinged over its channel: a firewall that blocks new connections leaves an open path alone.

use std::io::ErrorKind;
use std::sync::atomic::Ordering;

use hawser_boot::status::Question;
use hawser_net::shm::Doorbell;
use hawser_proto::Peer;

use super::monitor::{QUERY_TIMEOUT, Shared, TICK};
use crate::runtime::{DOORBELL_KEY, STATE, State, abort, launcher};

/// After this many checks a rank opens a path to the next one, before a firewall can block that. Shorter jobs are
/// spared the connection.
const CHECKS_BEFORE_CONNECTING: u64 = 2;
/// How often the pong is looked for, a tenth of a tick apart: in all, longer than a failover. This is a count and
/// not a deadline, so that it does not run out while this process is stopped.
const CHECKS_FOR_A_PONG: u32 = 40;

impl Shared {
    pub(crate) fn check_on_next_rank(&self, checks_so_far: u64) {
        let next = (launcher().rank() + 1) % launcher().size();
        let refuses = |answer: std::io::Result<()>| {
            answer.is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
        };
        let call = || self.ask::<()>(next, Question::Alive, QUERY_TIMEOUT);
        let is_near = launcher().node_of(next) == launcher().node_of(launcher().rank());
        let look_up = || is_near.then(|| launcher().get(next, DOORBELL_KEY).ok()).flatten();
        let is_gone = match self.next_doorbell.get_or_init(look_up) {
            Some(name) => !Doorbell::exists(name),
            None => {
                let answer = call();
                if answer.is_ok() && checks_so_far == CHECKS_BEFORE_CONNECTING {
                    ping(next);
                }
                refuses(answer) && ignore_a_ping(&[next], CHECKS_FOR_A_PONG) && refuses(call())
            }
        };
        // No rank leaves before all have finished.
        if is_gone && !self.is_finished.load(Ordering::Relaxed) {
            let fate = "was killed, or has exited without calling MPI_Finalize, which ends the job";
            abort(1, &format!("rank {next} {fate}"));
        }
    }
}

/// Runs `work` under the engine's lock. `None` once this rank is finalizing, when it must send nothing more.
pub(crate) fn while_running<T>(work: impl FnOnce(&mut State) -> T) -> Option<T> {
    STATE.visit().as_mut().filter(|state| state.monitor.is_some()).map(work)
}

/// Sends a ping, and returns how many pongs had arrived before it.
pub(super) fn ping(rank: u32) -> Option<u64> {
    while_running(|state| state.events.ping(Peer(rank), &mut state.engine))
}

/// Whether none of `ranks` answers within so many `checks`.
pub(super) fn ignore_a_ping(ranks: &[u32], checks: u32) -> bool {
    let Some(before) = ranks.iter().map(|rank| ping(*rank)).min().flatten() else { return false };
    (0..checks).all(|_| {
        std::thread::sleep(TICK / 10);
        while_running(|state| state.events.pongs()) == Some(before)
    })
}
