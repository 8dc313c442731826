//! `hawser inspect` on a job that is slow, and not stuck.

use std::time::Duration;

use hawser_tests::{Abi, Job, Running, Slurm, compile, mpirun, prefix, tool, wait_until};
use serde_json::{Value, json};

/// The first output of `inspect` that `is_it`. A job takes a while to start, and a busy machine can spoil a sample.
#[track_caller]
fn shows(job: &Running, inspect: impl Fn() -> Job, is_it: impl Fn(&str) -> bool) -> String {
    let mut last = None;
    let has_shown = wait_until(Duration::from_secs(60), || is_it(&last.insert(inspect().run()).stdout));
    let last = last.unwrap();
    assert!(has_shown, "{}\n--- the job\n{}", last.transcript, job.stderr());
    last.healthy().into()
}

#[test]
fn the_rank_that_works_longest_is_named_with_each_groups_share_in_mpi() {
    let job = mpirun(4).arg(compile("profile/slow", Abi::Standard)).arg("endless").start();
    let inspect = || tool("hawser").args(["inspect", &job.pid().to_string()]);
    let text = shows(&job, inspect, |text| text.contains("through others: rank 3, by ranks 0-2\n"));
    assert!(text.contains("in MPI:\n  rank 3: ") && text.contains("%, waiting most for rank"), "{text}");
    shows(
        &job,
        || inspect().arg("--json"),
        |text| {
            let all: Value = serde_json::from_str(text).unwrap();
            let in_mpi = |rank: usize| all["ranks"][rank]["in_mpi"].as_f64();
            all["waited_for"] == json!([3])
                && in_mpi(0) > Some(0.7)
                && in_mpi(3).is_some_and(|share| share < 0.3)
        },
    );
}

#[test]
fn a_batch_jobs_number_is_enough_on_a_host_that_has_no_rank_of_it() {
    let Some(slurm) = Slurm::start("inspect from a login node", 3) else { return };
    // The job's first host has no rank either.
    let line = "salloc -Q -N 2 -w node[1-2] --ntasks-per-node 2 sh -c 'echo $SLURM_JOB_ID; exec srun --mpi=pmi2 -N 1 -n 2 -w node2 \"$0\" endless' \"$1\"";
    let job = slurm.shell(line).arg(compile("profile/slow", Abi::Standard)).start();
    job.expect("\n", 1);
    let (number, hawser) = (job.stdout().trim().to_owned(), prefix().join("bin/hawser"));
    let inspect = || slurm.on(0, hawser.to_str().unwrap()).arg("inspect");
    shows(&job, || inspect().arg(&number), |text| text.contains("through others: rank 1, by rank 0\n"));
    inspect().args(["--local", &number]).run().failed(2, &["no job of yours"]);
    inspect().arg("4000000").run().failed(2, &["no job of yours called \"4000000\""]);
}
