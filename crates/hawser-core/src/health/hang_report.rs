//! The hang report: asks every rank what it is doing, down a tree of node leaders.

use std::hash::BuildHasher;
use std::sync::atomic::Ordering;

use hawser_boot::status::{self, Activity, OtherThreads, Question, Quiescence, Scope, Status};
use hawser_boot::wire;
use hawser_sys::tasks::{self, Occupation, Task};
use rustc_hash::FxBuildHasher;

use super::calls;
use super::monitor::{QUERY_TIMEOUT, Shared, TICK};
use super::waits::Describer;
use crate::runtime::{STATE, State, launcher};

const BRANCHES: u32 = 16;
const RECENT_EVENTS: usize = 10;

impl Shared {
    /// The status of each rank in `scope`. Ranks that do not answer are left out.
    pub(crate) fn hang_report(&self, scope: Scope, is_thorough: bool) -> Vec<Status> {
        let (launcher, me) = (launcher(), launcher().rank());
        let root = match scope {
            Scope::Rank => return vec![self.own_status(is_thorough)],
            Scope::Branch { root } => root,
            Scope::Job => launcher.node_of(me),
        };
        // Nodes are numbered in the order of their lowest ranks.
        let mut leaders = Vec::new();
        for rank in 0..launcher.size() {
            leaders.extend((launcher.node_of(rank) as usize == leaders.len()).then_some(rank));
        }
        let nodes = leaders.len() as u32;
        let place = (launcher.node_of(me) + nodes - root) % nodes;
        let levels_below =
            nodes.ilog(BRANCHES).saturating_sub((place * (BRANCHES - 1) + 1).ilog(BRANCHES)) + 1;
        // All children are asked at once, on the connecting thread. A thread for each would cost a `malloc` arena.
        let (question, now) =
            (Question::Status { scope: Scope::Branch { root }, is_thorough }, std::time::Instant::now());
        let begin = |below: u32| {
            let leader = hawser_proto::Peer(leaders[((below + root) % nodes) as usize]);
            Some(self.out_of_band.as_ref()?.begin_connect(
                leader,
                wire::summed_frame(&question),
                now + QUERY_TIMEOUT,
            ))
        };
        let calls = Vec::from_iter((place * BRANCHES + 1..nodes).take(BRANCHES as usize).filter_map(begin));
        let (mut statuses, limit) = (self.node_report(is_thorough), 2 * QUERY_TIMEOUT * levels_below);
        for line in calls.into_iter().filter_map(|call| call().ok()) {
            _ = line.set_read_timeout(Some(limit.saturating_sub(now.elapsed()).max(TICK / 10)));
            statuses.extend(wire::read_summed::<Vec<Status>>(line).unwrap_or_default());
        }
        statuses.sort_by_key(|status| status.rank);
        statuses
    }

    /// Queries a batch of ranks before it reads any answer, so that all the stopped ones together cost one timeout.
    fn node_report(&self, is_thorough: bool) -> Vec<Status> {
        const AT_ONCE: usize = 64;
        let (question, mut statuses) =
            (Question::Status { scope: Scope::Rank, is_thorough }, vec![self.own_status(is_thorough)]);
        let deadline = std::time::Instant::now() + QUERY_TIMEOUT;
        for batch in launcher().local_ranks().chunks(AT_ONCE) {
            let others = batch.iter().filter(|rank| **rank != launcher().rank());
            let lines = others.filter_map(|&rank| status::call(self.job, rank, QUERY_TIMEOUT).ok());
            for line in Vec::from_iter(lines.filter(|line| status::send(line, &question).is_ok())) {
                _ = line.set_read_timeout(Some(
                    deadline.saturating_duration_since(std::time::Instant::now()).max(TICK / 100),
                ));
                statuses.extend(wire::read_summed::<Vec<Status>>(line).unwrap_or_default());
            }
        }
        statuses
    }

    fn own_status(&self, is_thorough: bool) -> Status {
        let (launcher, unchanged) = (launcher(), self.unchanged_for());
        let activity = match unchanged {
            _ if self.is_finished.load(Ordering::Relaxed) => Activity::Finished,
            Some(time) if time >= TICK && calls::is_inside() => Activity::InCall,
            Some(time) if time >= TICK => Activity::Computing,
            _ => Activity::Communicating,
        };
        let mut status = Status {
            rank: launcher.rank(),
            ranks: launcher.size(),
            host: launcher.host_name().into(),
            pid: std::process::id(),
            activity,
            call: calls::latest().into(),
            seconds: unchanged.unwrap_or_default().as_secs(),
            ..Status::default()
        };
        if is_thorough || matches!(activity, Activity::InCall | Activity::Finished) {
            for state in STATE.visit().iter_mut() {
                state.describe(&mut status);
                status.sample = is_thorough.then(|| super::sampler::take(state)).flatten();
            }
        }
        status
    }
}

impl State {
    fn describe(&mut self, status: &mut Status) {
        for sleeper in &self.sleepers {
            Describer(&mut self.engine).describe_wait(sleeper.subject, status);
        }
        status.notes.extend(Describer(&mut self.engine).locks_held());
        let used = self.engine.transports().usage().into_iter().filter(|usage| usage.bytes > 0);
        status.paths =
            used.map(|usage| format!("{} {}", usage.transport, usage.device).trim_end().into()).collect();
        status.events = self.events.recent(RECENT_EVENTS).to_vec();

        let waits = !self.sleepers.is_empty() || status.activity == Activity::Finished;
        if waits && self.engine.p2p.is_at_rest() && !self.processes.has_other_jobs() {
            let starts = self.sleepers.iter().map(|sleeper| FxBuildHasher.hash_one(sleeper.idle_since));
            let mark = starts.fold(self.background_work, u64::wrapping_add);
            let looks = self.sleepers.iter().map(|sleeper| sleeper.looks).min();
            status.rest = self.other_threads().map(|other_threads| Quiescence { mark, looks, other_threads });
        }
    }

    /// The state of the program's threads that are not waiting in MPI. `None` if one that may call MPI is running,
    /// and `Some(None)` if there are no such threads.
    fn other_threads(&self) -> Option<Option<OtherThreads>> {
        let mut others = tasks::of_program();
        if self.sleepers.is_empty() || others.len() == self.sleepers.len() {
            return Some(None);
        }
        // Below MPI_THREAD_MULTIPLE no other thread may call MPI meanwhile, unless one has shown that it does.
        if !self.allows_threads
            && self.sessions == 0
            && self.sleepers.iter().all(|sleeper| sleeper.is_only_caller)
        {
            return Some(Some(OtherThreads::Barred));
        }
        others.retain(|task| {
            !self.sleepers.iter().any(|sleeper| sleeper.thread.as_raw_pid() as u32 == task.id)
        });
        let busiest =
            others.iter().map(Task::occupation).max().filter(|busiest| *busiest != Occupation::Busy)?;
        let ticks = others.iter().map(|task| task.ticks).sum();
        Some(Some(OtherThreads::Idle { are_parked: busiest == Occupation::Parked, ticks }))
    }
}
