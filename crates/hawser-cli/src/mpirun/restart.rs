//! `--restarts`: starting a job again without the hosts that it has lost.

use std::collections::BTreeSet;
use std::io::{Seek, SeekFrom};
use std::os::fd::AsFd;

use anyhow::{Result, ensure};
use hawser_boot::wire::RESTART_VARIABLE;
use rustix::process::{Resource, getrlimit, setrlimit};

use super::job::{self, Ending};
use super::placement::{Machine, Placement};
use super::plan::LaunchPlan;

/// Runs the job until it ends for good, and returns its exit status.
pub fn run_to_end(mut plan: LaunchPlan) -> Result<i32> {
    let open_files = getrlimit(Resource::Nofile);
    // Input from a file is read again from where it began. That of a pipe or a terminal is gone.
    let input = std::io::stdin().as_fd().try_clone_to_owned().ok().map(std::fs::File::from);
    let mut input = input.and_then(|mut file| Some((file.stream_position().ok()?, file)));
    loop {
        plan = match job::run(plan)? {
            Ending::Status(status) => return Ok(status),
            Ending::Restart(plan) => *plan,
        };
        // A job raises our limit, and gives its ranks the one that it has found.
        setrlimit(Resource::Nofile, open_files)?;
        if let Some((start, file)) = &mut input {
            file.seek(SeekFrom::Start(*start))?;
        }
    }
}

impl LaunchPlan {
    pub(super) fn check_restarts(&self) -> Result<()> {
        let options = &self.options;
        ensure!(
            options.restarts == 0 || !self.map_request.lists_ranks(),
            "--restarts cannot move ranks whose hosts are listed one by one, as in a rank file"
        );
        let Some(least) = options.least_ranks else { return Ok(()) };
        ensure!(options.restarts > 0, "--min-ranks needs --restarts");
        ensure!(options.parts.len() == 1, "--min-ranks cannot choose among the ranks of several programs");
        let ranks = options.parts[0].ranks.unwrap_or(least);
        ensure!(least <= ranks, "--min-ranks {least} is more than the job's {ranks} ranks");
        Ok(())
    }

    pub fn has_restart_left(&self) -> bool {
        self.restarts_done < self.options.restarts
    }

    /// Plans the next start, and says what it will be. `placements` and `machines` are those of the last.
    pub fn restart_without(
        &mut self,
        lost: &BTreeSet<usize>,
        placements: &[Placement],
        machines: &[Option<Machine>],
    ) -> Result<String> {
        self.usual_machine = self.usual_machine.take().or(machines.iter().flatten().next().cloned());
        // A spare has not been asked for its CPUs yet.
        let machines = machines.iter().map(|machine| machine.as_ref().or(self.usual_machine.as_ref()));
        let request = &mut self.map_request;
        let ranks = request.refit(lost, placements, &Vec::from_iter(machines), self.options.least_ranks)?;
        self.restarts_done += 1;
        self.options.output_format.appends = true;
        self.options.environment.push((RESTART_VARIABLE.into(), self.restarts_done.to_string().into()));
        Ok(format!(
            "starting the job again with {ranks} rank{} on the hosts that remain (restart {} of {})",
            if ranks == 1 { "" } else { "s" },
            self.restarts_done,
            self.options.restarts
        ))
    }
}
