//! Correct programs whose threads, children or descriptors are unusual.

use hawser_tests::{Abi, compile_with, mpirun};

/// Runs `quirk` behind a shell that gives it these redirections.
fn run(quirk: &str, local_bytes: u32, redirections: &str) {
    let program = compile_with("launch/quirks", Abi::Standard, &[&format!("-DLOCAL_BYTES={local_bytes}")]);
    for transport in ["shm", "tcp"] {
        let job = mpirun(2).args(["sh", "-c", &format!("exec \"$0\" {quirk} {redirections}")]);
        job.arg(&program).env("HAWSER_TRANSPORTS", transport).run().healthy();
    }
}

#[test]
fn large_thread_local_data_leaves_our_threads_their_stacks() {
    [2_080_000, 16 << 20].into_iter().for_each(|bytes| run("local-data", bytes, ""));
}

#[test]
fn a_forked_child_can_ask_for_its_rank_while_its_parent_is_served() {
    run("forks", 1, "");
}

#[test]
fn a_forked_child_that_communicates_ends_alone() {
    let program = compile_with("launch/quirks", Abi::Standard, &["-DLOCAL_BYTES=1"]);
    mpirun(2).arg(program).arg("talking-child").run().failed(0, &["forked child", "MPI_Barrier"]);
}

#[test]
fn no_descriptor_of_ours_takes_the_place_of_a_closed_standard_stream() {
    run("closed-streams", 1, "<&- >&- 2>&-");
    run("closing-streams", 1, "");
}

#[test]
fn another_thread_may_finish_what_the_main_thread_began() {
    run("main-leaves-early", 1, "");
}
