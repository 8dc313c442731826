//! `srun` lets the other ranks wait for ever when one is gone, so each rank looks after the next one.
//!
//! On another host, a refused call is only a suspicion, since a firewall refuses too. The rank is then asked over its
//! channel, whose path a firewall against new connections leaves alone.

use std::io::ErrorKind;
use std::sync::atomic::Ordering;

use hawser_boot::status::Question;
use hawser_net::shm::Doorbell;
use hawser_proto::Peer;

use super::monitor::{PATIENCE, Shared, TICK};
use crate::runtime::{DOORBELL_KEY, STATE, State, abort, launcher};

/// A job that lasts this many checks opens a path to the next rank while it can. Shorter ones are spared that.
const CHECKS_BEFORE_CONNECTING: u64 = 2;
/// Tenths of a tick, which together are longer than a failover. A rank that is stopped meanwhile uses none up.
const LOOKS_FOR_A_PONG: u32 = 40;

impl Shared {
    pub(crate) fn check_on_next_rank(&self, checks_so_far: u64) {
        let next = (launcher().rank() + 1) % launcher().size();
        let refuses = |answer: std::io::Result<()>| {
            answer.is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
        };
        let call = || self.ask::<()>(next, Question::Alive, PATIENCE);
        let is_near = launcher().node_of(next) == launcher().node_of(launcher().rank());
        let look_up = || is_near.then(|| launcher().get(next, DOORBELL_KEY).ok()).flatten();
        let is_gone = match self.next_doorbell.get_or_init(look_up) {
            Some(name) => !Doorbell::exists(name),
            None => {
                let answer = call();
                if answer.is_ok() && checks_so_far == CHECKS_BEFORE_CONNECTING {
                    ping(next);
                }
                refuses(answer) && ignores_a_ping(next) && refuses(call())
            }
        };
        // No rank leaves before all have finished.
        if is_gone && !self.is_finished.load(Ordering::Relaxed) {
            let fate = "was killed, or has exited without calling MPI_Finalize, which ends the job";
            abort(1, &format!("rank {next} {fate}"));
        }
    }
}

/// `None` once this rank has finished, when it must send nothing more.
pub(crate) fn while_running<T>(work: impl FnOnce(&mut State) -> T) -> Option<T> {
    STATE.visit().as_mut().filter(|state| state.monitor.is_some()).map(work)
}

/// Returns how many earlier ones have been answered.
fn ping(rank: u32) -> Option<u64> {
    while_running(|state| state.events.ping(Peer(rank), &mut state.engine))
}

fn ignores_a_ping(rank: u32) -> bool {
    let Some(before) = ping(rank) else { return false };
    (0..LOOKS_FOR_A_PONG).all(|_| {
        std::thread::sleep(TICK / 10);
        while_running(|state| state.events.pongs()) == Some(before)
    })
}
