//! Ending a job that has reached its `--timeout`.

use std::time::{Duration, Instant};

use rustix::process::Signal;

use super::Job;
use crate::poller::is_due;

/// `ETIMEDOUT`, which Open MPI exits with too.
const OUT_OF_TIME: i32 = 110;
const LOOK_GAP: Duration = Duration::from_millis(50);

impl Job {
    pub(super) fn check_time_limit(&mut self) {
        let is_reached = self.kill_at.is_none() && is_due(self.out_of_time_at);
        let Some(limit) = self.plan.options.timeout.filter(|_| is_reached) else { return };
        let mut message = format!("the job has reached its time limit of {} s", limit.as_secs());
        if self.plan.options.surveys_at_timeout {
            // Ranks that srun's daemons have started do not descend from us.
            let is_in_step_here = |host| self.plan.is_in_step(host) && !self.plan.is_remote(host);
            let batch_job =
                std::env::var("SLURM_JOB_ID").ok().filter(|_| (0..self.nodes.len()).any(is_in_step_here));
            let name = batch_job.unwrap_or_else(|| std::process::id().to_string());
            // On a thread, since the ranks may need us for each other's addresses.
            let start = || std::thread::spawn(move || crate::inspect::describe(&name));
            self.survey.get_or_insert_with(start);
            let Some(survey) = self.survey.take_if(|survey| survey.is_finished()) else {
                return self.out_of_time_at = Some(Instant::now() + LOOK_GAP);
            };
            let state = survey.join().expect("a survey does not panic");
            let state = state.unwrap_or_else(|error| format!("The ranks' state is not known: {error:#}"));
            state.lines().for_each(|line| message.extend(["\n        ", line]));
        }
        self.losses.is_final = true;
        self.fail(OUT_OF_TIME, Some(message));
        self.end(Some(Signal::TERM), self.grace());
    }
}
