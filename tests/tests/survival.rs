//! Fault tolerance: the ranks that live go on when others die, or whole hosts.

use std::time::{Duration, Instant};

use hawser_tests::{
    Abi, Cluster, Cut, Job, NETWORKS, Outcome, Running, Scratch, Slurm, build_folder, compile, have, mpirun,
    prefix, repository, tool, wait_until,
};
use rustix::process::{Pid, Signal, kill_process};

const TRANSPORTS: [&str; 2] = ["shm", "tcp"];
const ULFM: [&str; 2] = ["--with-ft", "ulfm"];

/// Asserts that the job has succeeded, and that so many ranks have got through `MPI_Finalize`.
#[track_caller]
fn finished(outcome: &Outcome, ranks: usize) {
    assert_eq!(outcome.succeeded().matches("finished").count(), ranks, "{}", outcome.transcript);
}

fn scene(name: &str) -> Job {
    mpirun(4).args(ULFM).arg(compile("faults/calls", Abi::Standard)).arg(name)
}

fn play(name: &str, survivors: usize) {
    for transport in TRANSPORTS {
        let outcome = scene(name).env("HAWSER_TRANSPORTS", transport).run();
        finished(&outcome, survivors);
        assert_eq!(
            outcome.stderr.matches("; the job goes on").count(),
            4 - survivors,
            "{}",
            outcome.transcript
        );
    }
}

#[test]
fn a_revocation_ends_every_call_with_or_without_fault_tolerance() {
    play("revoke", 4);
    let outcome = mpirun(4).arg(compile("faults/calls", Abi::Standard)).arg("revoke").run();
    assert_eq!(outcome.healthy(), "finished\n".repeat(4));
}

#[test]
fn a_wildcard_receive_stays_pending_until_the_deaths_are_acknowledged() {
    play("wildcards", 2);
}

#[test]
fn the_survivors_of_rank_0_agree_and_shrink() {
    play("agreements", 3);
}

#[test]
fn an_intercommunicator_agrees_and_shrinks() {
    play("intercommunicator", 3);
}

#[test]
fn a_death_in_mid_rendezvous_fails_either_end() {
    play("rendezvous", 3);
}

#[test]
fn a_lock_that_a_dead_rank_holds_keeps_nobody_waiting() {
    play("lock", 3);
}

#[test]
fn a_death_inside_finalize_keeps_nobody_there() {
    play("finalize", 3);
}

#[test]
fn a_replacement_is_spawned_and_hears_of_deaths_and_is_outlived_in_turn() {
    finished(&scene("replace").run(), 2);
}

#[test]
fn a_crash_is_reported_once_and_outlived() {
    let outcome = scene("crash").run();
    outcome.failed(0, &["rank 1 on ", "SIGSEGV", "; the job goes on\n", "It crashed in the application"]);
    finished(&outcome, 3);
}

#[test]
fn the_job_fails_by_an_abort_by_the_death_of_all_and_without_the_option() {
    scene("abort").run().failed(5, &["rank 1 on ", "MPI_Abort"]);
    let outcome = scene("all").run();
    assert!(
        outcome.status == 137 && outcome.stderr.ends_with("every rank has died\n"),
        "{}",
        outcome.transcript
    );
    let program = compile("faults/calls", Abi::Standard);
    mpirun(4).arg(&program).arg("agreements").run().failed(137, &["rank 0 on ", "SIGKILL"]);
    mpirun(1).args(["--with-ft", "maybe", "true"]).run().failed(1, &["it takes ulfm or no"]);
}

#[test]
fn under_hydras_option_the_survivors_finish_and_the_status_tells_of_the_death() {
    let job = mpirun(4).arg("-disable-auto-cleanup").arg(compile("faults/calls", Abi::Standard));
    let outcome = job.arg("agreements").run();
    outcome.failed(137, &["rank 0 on ", "the job goes on"]);
    assert_eq!(outcome.stdout, "finished\n".repeat(3));
}

#[test]
fn c_and_fortran_programs_survive_on_every_abi() {
    let programs = repository().join("tests/programs");
    for (abi, binding) in [("standard", 2008), ("openmpi", 90), ("mpich", 77)] {
        let scratch = Scratch::default();
        let wrapper = |name| {
            let job = tool(name).env("HAWSER_ABI", abi).env("XDG_CACHE_HOME", build_folder());
            job.directory(scratch.path()).deadline(180)
        };
        let run = |ranks| mpirun(ranks).args(ULFM).arg(scratch.path().join("a.out"));
        let flags = ["-Wall", "-Werror", "-Wno-stringop-overflow"];
        wrapper("mpicc").args(flags).arg(programs.join("faults/calls.c")).run().healthy();
        finished(&run(4).arg("wildcards").run(), 2);
        finished(&run(4).arg("revoke").run(), 4);
        if have("Fortran", &["gfortran"]) {
            let source = programs.join("fortran/survivors.F90");
            wrapper("mpifort").arg(source).arg(format!("-DBINDING={binding}")).run().healthy();
            finished(&run(3).run(), 2);
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Loss {
    Rank,
    KilledHost,
    SilentHost,
    /// Its interfaces go down, so its own connections fail at once.
    UnpluggedHost,
}

impl Loss {
    fn is_certain(self) -> bool {
        matches!(self, Self::Rank | Self::KilledHost)
    }
}

/// The program `survive` on hosts that are all alike.
struct Trial<'a> {
    cluster: &'a Cluster,
    hosts: usize,
    ranks_per_host: usize,
}

impl Trial<'_> {
    fn under_mpirun(&self) -> Job {
        self.cluster.mpirun(self.ranks_per_host as u32).args(ULFM)
    }

    /// `srun` itself runs on the last host.
    fn under_srun(&self, slurm: &Slurm) -> Job {
        let shape = [format!("-N{}", self.hosts), format!("--ntasks-per-node={}", self.ranks_per_host)];
        let job = slurm.on(self.hosts - 1, "srun").args(["--mpi=pmi2", "--no-kill"]).args(shape);
        job.env("HAWSER_FAULT_TOLERANCE", "1").env("LD_LIBRARY_PATH", prefix().join("lib"))
    }

    /// Loses `host`, or a rank of it, at a moment that `seed` picks. Returns the job once its survivors have
    /// finished, and how long they took to shrink.
    fn lose(&self, launcher: Job, loss: Loss, host: usize, seed: u64) -> (Running, Duration) {
        let (mut rng, ranks) = (fastrand::Rng::with_seed(seed), self.hosts * self.ranks_per_host);
        let left = ranks - if loss == Loss::Rank { 1 } else { self.ranks_per_host };
        // Long enough that a side which counted it at half speed would outlast the other's margin.
        let patience = if loss == Loss::UnpluggedHost { "25" } else { "1" };
        let job = launcher.arg(compile("faults/survive", Abi::Standard)).arg(left.to_string());
        let job = job.env("HAWSER_PATIENCE", patience).deadline(120).start();
        job.expect(" is process ", ranks);
        std::thread::sleep(Duration::from_micros(rng.u64(..300_000)));
        match loss {
            Loss::Rank => {
                let start = format!(
                    "rank {} is process ",
                    host * self.ranks_per_host + rng.usize(..self.ranks_per_host)
                );
                let pid = job.stdout().lines().find_map(|line| line.strip_prefix(&start)?.parse().ok());
                kill_process(pid.and_then(Pid::from_raw).unwrap(), Signal::KILL).unwrap();
            }
            Loss::KilledHost => self.cluster.crash(host, &job),
            Loss::SilentHost => self.cluster.isolate(host),
            Loss::UnpluggedHost => {
                NETWORKS.iter().for_each(|network| self.cluster.cut(host, network, Cut::Down))
            }
        }
        let lost_at = Instant::now();
        job.expect("shrunk to ", 1);
        let is_rank = |pid: &Pid| job.stdout().contains(&format!(" is process {}\n", pid.as_raw_pid()));
        let still_running = self.cluster.processes_on(host, &job).into_iter().filter(is_rank).count();
        assert!(loss == Loss::Rank || still_running == 0, "ranks were declared dead while they ran");
        job.expect(&format!("shrunk to {left}\n"), 1);
        let recovery = lost_at.elapsed();
        job.expect("finished", left);
        (job, recovery)
    }

    fn heal(&self, host: usize) {
        NETWORKS.iter().for_each(|network| self.cluster.heal(host, network));
    }

    fn outlive_under_mpirun(&self, loss: Loss, host: usize, seed: u64) -> Duration {
        let (mut job, recovery) = self.lose(self.under_mpirun(), loss, host, seed);
        let outcome = job.wait();
        assert_eq!(outcome.status, 0, "{}", outcome.transcript);
        let what =
            if loss == Loss::Rank { "killed by signal 9".into() } else { format!("lost node{host} (") };
        let lines = Vec::from_iter(outcome.stderr.lines().filter(|line| line.contains("the job goes on")));
        assert!(matches!(lines[..], [line] if line.contains(&what)), "{}", outcome.transcript);
        self.heal(host);
        recovery
    }

    fn outlive_under_srun(&self, slurm: &Slurm, loss: Loss, host: usize, seed: u64) -> Duration {
        let (mut job, recovery) = self.lose(self.under_srun(slurm), loss, host, seed);
        assert!(job.stderr().contains("hawser: the job goes on without rank"), "{}", job.stderr());
        self.heal(host);
        if !loss.is_certain() {
            // srun has missed the exits on that host, and would wait for them. The ranks must end without its help.
            let is_rank = |pid: &Pid| job.stdout().contains(&format!(" is process {}\n", pid.as_raw_pid()));
            assert!(wait_until(Duration::from_secs(30), || !job.processes().iter().any(is_rank)));
            return recovery;
        }
        job.wait();
        assert!(wait_until(Duration::from_secs(30), || job.processes().is_empty()));
        recovery
    }
}

#[test]
fn the_survivors_of_a_killed_rank_or_host_shrink_and_go_on() {
    let Some(cluster) = Cluster::new("fault tolerance", 3) else { return };
    let trial = Trial { cluster: &cluster, hosts: 3, ranks_per_host: 2 };
    for (seed, (loss, host)) in (0..).zip([(Loss::Rank, 0), (Loss::Rank, 2), (Loss::KilledHost, 1)]) {
        trial.outlive_under_mpirun(loss, host, seed);
    }
}

#[test]
fn a_host_that_is_cut_off_ends_its_ranks_before_the_others_go_on() {
    let Some(cluster) = Cluster::new("fault tolerance", 3) else { return };
    Trial { cluster: &cluster, hosts: 3, ranks_per_host: 2 }.outlive_under_mpirun(Loss::SilentHost, 2, 0);
}

#[test]
fn under_srun_the_ranks_find_the_dead_themselves() {
    let Some(slurm) = Slurm::start("fault tolerance under Slurm", 3) else { return };
    let trial = Trial { cluster: &slurm.cluster, hosts: 3, ranks_per_host: 2 };
    trial.outlive_under_srun(&slurm, Loss::Rank, 1, 0);
    trial.outlive_under_srun(&slurm, Loss::KilledHost, 0, 1);
}

/// Runs `trial` for each of `TEST_RUNS` seeds, or of 50, and prints how long the survivors took.
fn campaign(loss: Loss, launcher: &str, mut trial: impl FnMut(u64) -> Duration) {
    let runs = std::env::var("TEST_RUNS").map_or(50, |runs| runs.parse().expect("TEST_RUNS is a number"));
    let mut times = Vec::from_iter((0..runs).map(&mut trial));
    times.sort();
    println!(
        "{loss:?} under {launcher}: {runs} runs shrank in {:.2?} at the median, and {:.2?} at most",
        times[times.len() / 2],
        times[times.len() - 1]
    );
    assert!(!loss.is_certain() || times[times.len() - 1] <= Duration::from_secs(2));
}

fn campaign_under_mpirun(loss: Loss) {
    let Some(cluster) = Cluster::new("fault tolerance", 6) else { return };
    let trial = Trial { cluster: &cluster, hosts: 6, ranks_per_host: 4 };
    // Host 0 has mpirun.
    let host = |seed| if loss == Loss::Rank { seed % 6 } else { 1 + seed % 5 } as usize;
    campaign(loss, "mpirun", |seed| trial.outlive_under_mpirun(loss, host(seed), seed));
}

fn campaign_under_srun(loss: Loss, host: usize) {
    let start = || Slurm::start("fault tolerance under Slurm", 6);
    let Some(first) = start() else { return };
    let mut kept = Some(first);
    campaign(loss, "srun", |seed| {
        let slurm = kept.take().or_else(start).expect("it has started before");
        let trial = Trial { cluster: &slurm.cluster, hosts: 6, ranks_per_host: 4 };
        let recovery = trial.outlive_under_srun(&slurm, loss, host, seed);
        // A step that has lost a silent host keeps its nodes.
        kept = loss.is_certain().then_some(slurm);
        recovery
    });
}

#[test]
#[ignore = "make deaths runs it"]
fn six_hosts_lose_a_rank() {
    campaign_under_mpirun(Loss::Rank);
}

#[test]
#[ignore = "make deaths runs it"]
fn six_hosts_lose_a_killed_host() {
    campaign_under_mpirun(Loss::KilledHost);
}

#[test]
#[ignore = "make deaths runs it"]
fn six_hosts_lose_a_silent_host() {
    campaign_under_mpirun(Loss::SilentHost);
}

#[test]
#[ignore = "make deaths runs it"]
fn six_hosts_under_srun_lose_the_host_of_rank_0() {
    campaign_under_srun(Loss::KilledHost, 0);
}

#[test]
#[ignore = "make deaths runs it"]
fn six_hosts_under_srun_lose_a_silent_host() {
    campaign_under_srun(Loss::SilentHost, 2);
}

#[test]
#[ignore = "make deaths runs it"]
fn under_srun_an_unplugged_host_ends_its_ranks_before_the_others_go_on() {
    let Some(slurm) = Slurm::start("fault tolerance under Slurm", 3) else { return };
    let trial = Trial { cluster: &slurm.cluster, hosts: 3, ranks_per_host: 2 };
    trial.outlive_under_srun(&slurm, Loss::UnpluggedHost, 1, 0);
}

#[test]
#[ignore = "make deaths runs it"]
fn under_srun_a_host_whose_ranks_are_stopped_is_not_dead() {
    let Some(slurm) = Slurm::start("fault tolerance under Slurm", 3) else { return };
    let job = Trial { cluster: &slurm.cluster, hosts: 3, ranks_per_host: 1 }.under_srun(&slurm);
    let job = job.arg(compile("faults/survive", Abi::Standard)).arg("2");
    let job = job.env("HAWSER_PATIENCE", "1").deadline(120).start();
    job.expect(" is process ", 3);
    let pid = job.stdout().lines().find_map(|line| line.strip_prefix("rank 1 is process ")?.parse().ok());
    let signal = |signal| kill_process(pid.and_then(Pid::from_raw).unwrap(), signal).unwrap();
    signal(Signal::STOP);
    let was_given_up = wait_until(Duration::from_secs(35), || job.stderr().contains("goes on without"));
    signal(Signal::KILL);
    assert!(!was_given_up, "{}", job.stderr());
    job.expect("finished", 2);
}
