//! `mpirun --check`: each kind of mistake is found with its source lines, and valid programs are left alone.

use std::path::PathBuf;

use hawser_tests::workloads::{check_lammps_figures, with_lammps};
use hawser_tests::{
    Abi, Job, Outcome, Scratch, build_folder, compile, compile_with, have, mpirun, repository, tool,
};

fn source(name: &str) -> PathBuf {
    repository().join("tests/programs/check").join(name)
}

/// How a message names the line that has `@mark`.
fn line_in(file: &str, mark: &str) -> String {
    let text = std::fs::read_to_string(source(file)).unwrap();
    let index =
        text.lines().position(|line| line.split(' ').any(|word| word.strip_prefix('@') == Some(mark)));
    format!("{file}:{} ", index.unwrap() + 1)
}

fn mistake(job: Job, abi: Abi, case: &str) -> Outcome {
    job.arg(compile_with("check/mistakes", abi, &["-O0"])).arg(case).run()
}

fn checked() -> Job {
    mpirun(3).arg("--check")
}

/// The job has ended with one message, which has `words`. One that starts with `@` stands for that line.
#[track_caller]
fn expect(outcome: &Outcome, words: &[&str]) {
    let spelt =
        |word: &&str| word.strip_prefix('@').map_or(word.to_string(), |mark| line_in("mistakes.c", mark));
    let words = Vec::from_iter(words.iter().map(spelt));
    assert_ne!(outcome.status, 0, "{}", outcome.transcript);
    outcome.failed(outcome.status, &Vec::from_iter(words.iter().map(String::as_str)));
}

/// Also asks `hawser explain` about the message.
#[track_caller]
fn finds(case: &str, kind: &str, words: &[&str]) {
    let outcome = mistake(checked(), Abi::Standard, case);
    expect(&outcome, &[&[&*format!("check found {kind}:")], words].concat());
    let explained = tool("hawser").args(["explain", "-"]).input(&outcome.stderr).run();
    assert!(explained.stdout.contains(kind), "{}", explained.transcript);
}

#[test]
fn a_message_is_compared_with_its_receive() {
    let ends = ["rank 0: MPI_Send", "@send_ints", "sends 4 MPI_INT", "rank 1: MPI_Recv", "@receive_floats"];
    finds("types", "type-mismatch", &ends);
    finds("longer", "type-mismatch", &["@send_long", "@receive_short", "receives 4 MPI_INT"]);
    finds("members", "type-mismatch", &["@send_pairs", "rank 2: MPI_Recv_init", "@receive_pairs"]);
    finds("probed", "type-mismatch", &["@send_probed", "@receive_probed"]);
}

#[test]
fn the_ranks_of_a_collective_are_compared() {
    finds(
        "calls",
        "collective-mismatch",
        &["different collectives", "rank 2: MPI_Barrier", "@barrier", "@broadcast"],
    );
    finds("manners", "collective-mismatch", &["@blocking", "@nonblocking"]);
    finds("roots", "collective-mismatch", &["@roots", "has root 0", "has root 1"]);
    finds("operations", "collective-mismatch", &["@operations", "MPI_MAX", "MPI_SUM"]);
    finds("counts", "collective-mismatch", &["@counts", "has 3 MPI_INT", "has 2 MPI_INT"]);
    finds("blocks", "collective-mismatch", &["@blocks", "rank 2: MPI_Gatherv", "has 1 MPI_FLOAT"]);
}

#[test]
fn a_buffer_is_compared_with_its_variable() {
    if cfg!(target_arch = "x86_64") {
        finds("too_small", "buffer-mismatch", &["@too_small", "6 MPI_INT in `few`", "room for 16 bytes"]);
    }
    finds("declared", "buffer-mismatch", &["@declared", "`floats`", "floating-point"]);
}

#[test]
fn buffers_in_flight_may_not_overlap_or_change() {
    finds("overlap", "buffer-overlap", &["@first_receive", "@second_receive"]);
    finds("changed_send", "buffer-changed", &["rank 0: MPI_Isend", "@lend", "@take_back"]);
    finds("changed_receive", "buffer-changed", &["rank 0: MPI_Irecv", "@filled"]);
    finds("same_buffer", "buffer-changed", &["rank 0: MPI_Irecv", "@same_buffer"]);
    finds("changed_get", "buffer-changed", &["@get", "@unlock"]);
}

#[test]
fn an_access_needs_an_epoch_that_is_opened_and_closed() {
    expect(
        &mistake(checked(), Abi::Standard, "no_epoch"),
        &["rank 0", "MPI_Put", "MPI_ERR_RMA_SYNC", "@no_epoch"],
    );
    finds("open_epoch", "one-sided-epoch", &["rank 0: MPI_Put", "@unfenced", "@free_window"]);
}

#[test]
fn accesses_in_conflict_are_found_in_each_kind_of_epoch() {
    for case in ["fence_conflict", "lock_conflict", "post_conflict"] {
        finds(
            case,
            "one-sided-conflict",
            &["rank 0: MPI_Put", "@clashing_put", "rank 2: MPI_Get", "@clashing_get"],
        );
    }
    finds(
        "own_conflict",
        "one-sided-conflict",
        &["@own_put", "@own_get", "bytes 4 to 11 of the window of rank 1"],
    );
}

#[test]
fn what_is_left_at_the_end_is_reported() {
    finds("leaked_request", "leaked-request", &["rank 1: MPI_Isend", "@leak"]);
    finds("leaked_file", "leaked-handle", &["rank 1: MPI_File_open", "@open"]);
    finds(
        "unreceived",
        "unreceived-message",
        &["rank 2 on", "rank 0: MPI_Send", "@unreceived", "with tag 9"],
    );
}

#[test]
fn objects_that_may_be_left_are_reported_only_on_request() {
    assert_eq!(mistake(checked(), Abi::Standard, "leaked_communicator").healthy(), "passed\n");
    let outcome = mistake(checked().env("HAWSER_CHECK_HANDLES", "1"), Abi::Standard, "leaked_communicator");
    expect(&outcome, &["leaked-handle", "rank 1: MPI_Comm_dup", "@duplicate"]);
}

#[test]
fn a_send_that_needs_buffering_is_found() {
    finds("buffered", "buffered-send", &["@send_first"]);
    finds("buffered_past_barrier", "buffered-send", &["rank 0: MPI_Isend", "@send_early"]);
}

#[test]
fn the_report_of_a_deadlock_has_source_lines() {
    expect(&mistake(checked(), Abi::Standard, "deadlock"), &["deadlock", "in MPI_Recv from", "@deadlock"]);
}

#[test]
fn the_setting_works_on_every_abi_and_over_tcp() {
    for abi in Abi::available() {
        let job = || mpirun(3).env("HAWSER_CHECK", "1").env("HAWSER_TRANSPORTS", "tcp");
        expect(&mistake(job(), abi, "types"), &["type-mismatch", "@send_ints", "@receive_floats"]);
        expect(&mistake(job(), abi, "members"), &["type-mismatch", "@send_pairs", "@receive_pairs"]);
        expect(&mistake(job(), abi, "blocks"), &["collective-mismatch", "@blocks"]);
    }
}

#[test]
fn with_warn_a_mistake_is_told_once_and_the_job_goes_on() {
    let outcome = mistake(mpirun(3).env("HAWSER_CHECK", "warn"), Abi::Standard, "repeated");
    assert_eq!(outcome.succeeded(), "passed\n");
    outcome.failed(0, &["type-mismatch"]);
}

#[test]
fn without_the_option_nothing_is_looked_at() {
    for case in ["types", "buffered", "leaked_request"] {
        assert_eq!(mistake(mpirun(3), Abi::Standard, case).healthy(), "passed\n");
    }
}

#[test]
fn fortran_gets_its_own_source_lines() {
    if have("checking Fortran", &["gfortran"]) {
        for binding in ["-DF90", "-DF08"] {
            let scratch = Scratch::default();
            let compiler = tool("mpifort").env("XDG_CACHE_HOME", build_folder()).directory(scratch.path());
            compiler.args(["-g", binding]).arg(source("mistake.F90")).deadline(180).run().healthy();
            let [send, receive] = ["send", "receive"].map(|mark| line_in("mistake.F90", mark));
            let outcome = checked().arg(scratch.path().join("a.out")).run();
            outcome.failed(1, &["type-mismatch", &send, "4 MPI_INTEGER", &receive, "4 MPI_REAL"]);
        }
    }
}

#[test]
fn valid_programs_raise_no_alarm() {
    for transports in ["shm", "tcp"] {
        let passes = |program: PathBuf| {
            let outcome = mpirun(4).arg("--check").env("HAWSER_TRANSPORTS", transports).arg(program).run();
            assert_eq!(outcome.healthy(), "passed\n", "{}", outcome.transcript);
        };
        Abi::available().into_iter().for_each(|abi| passes(compile("check/lookalikes", abi)));
        for name in ["p2p", "requests", "one_sided", "neighbours", "intercomm"] {
            passes(compile_with(
                &format!("mpi/{name}"),
                Abi::Standard,
                &["-Wno-deprecated-declarations", "-ldl"],
            ));
        }
    }
}

#[test]
fn a_send_may_wait_for_a_thread_that_has_made_no_call_yet() {
    let outcome =
        mpirun(4).arg("--check").arg(compile("check/lookalikes", Abi::Standard)).arg("threads").run();
    assert_eq!(outcome.healthy(), "passed\n");
}

#[test]
fn lammps_raises_no_alarm() {
    if let Some(job) = with_lammps("checking LAMMPS", mpirun(2).arg("--check")) {
        check_lammps_figures(job.run().healthy());
    }
}
