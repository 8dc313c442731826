//! Fault tolerance: a job that goes on when ranks die. We alone say who has died, and only of a process that is gone.

use std::collections::BTreeSet;

use hawser_boot::abort_message;
use hawser_boot::status::name_ranks;

use super::Job;
use crate::control::ToDaemon;

#[derive(Default)]
pub struct Deaths {
    /// Those that the user has heard of.
    told: BTreeSet<u32>,
    /// The exit status that the first would have given the job.
    first_status: Option<i32>,
}

impl Job {
    /// Whether a death would leave the job running. `MPI_Init` needs every rank.
    pub(super) fn may_survive(&self) -> bool {
        self.plan.settings.tolerates_faults && !self.is_aborting && !self.kvs.is_fence_for_all()
    }

    /// Tells the user of a rank's death once, although a crash is reported ahead of the exit.
    pub(super) fn tell_of_death(&mut self, rank: u32, status: i32, cause: &str) {
        self.deaths.first_status.get_or_insert(status);
        if self.deaths.told.insert(rank) {
            let host = &self.plan.map_request.names[self.placements[rank as usize].host];
            let (headline, rest) = cause.split_at(cause.find('\n').unwrap_or(cause.len()));
            self.printer.say(format!("{}; the job goes on{rest}", abort_message(rank, host, headline)));
        }
    }

    pub(super) fn announce_deaths(&mut self, ranks: Vec<u32>) {
        ranks.iter().for_each(|rank| self.free_slot(self.placements[*rank as usize].host));
        self.broadcast(&ToDaemon::Died(ranks));
    }

    /// For a lost host whose ranks are sure to have ended.
    pub(super) fn survive_host(&mut self, host: usize, cause: &str) {
        let seated = (0..).zip(&self.placements).filter(|(_, seat)| seat.host == host);
        let ranks = Vec::from_iter(seated.map(|(rank, _)| rank).filter(|rank| !self.kvs.has_ended(*rank)));
        self.withdraw_slots(host);
        self.kvs.withdraw_host(host);
        if !ranks.is_empty() {
            self.printer.say(format!("{cause}; the job goes on without {}", name_ranks(&ranks)));
            self.deaths.first_status.get_or_insert(1);
            self.deaths.told.extend(&ranks);
            self.announce_deaths(ranks.clone());
            self.note_ended(ranks);
        }
    }

    /// For a job that has run its course. It has failed if no rank is left, and for hydra if any has died.
    pub(super) fn judge_deaths(&mut self) {
        let Some(status) = self.deaths.first_status else { return };
        if self.deaths.told.len() == self.placements.len() {
            self.fail(status, Some("every rank has died".into()));
        } else if self.plan.options.fails_by_deaths {
            self.fail(status, None);
        }
    }
}
