//! Runs the API under the `mpirun` that `make` has staged. Each test starts this program again, as its own ranks.

mod collectives;
mod examples;
mod files;
mod messages;
mod mishaps;
mod windows;

use std::fmt::Debug;
use std::path::PathBuf;

use hawser_mpi::{Comm, ErrorClass, Plain, Result};
use hawser_tests::{Outcome, Scratch, mpirun};

const RANK_MARK: &str = "TEST_IS_RANK";
const RANKS: usize = 3;
/// Items of a message that has to wait for its receiver.
const LONG: usize = 200_000;

/// It has padding, and Rust reorders its fields.
#[derive(Clone, Copy, Debug, Default, PartialEq, Plain)]
struct Padded {
    small: u8,
    large: f64,
    pair: [u16; 2],
}

impl Padded {
    fn new(seed: usize) -> Self {
        Self { small: seed as u8, large: seed as f64 + 0.5, pair: [seed as u16, !seed as u16] }
    }
}

/// In a rank, runs `body` and exits. Otherwise runs the calling test as a job, in an empty folder.
fn launch(transport: &str, body: impl FnOnce(&Comm) -> Result<()>) -> Outcome {
    launch_with(&[], transport, body)
}

/// The same, with more `options` for `mpirun`.
fn launch_with(options: &[&str], transport: &str, body: impl FnOnce(&Comm) -> Result<()>) -> Outcome {
    if std::env::var_os(RANK_MARK).is_some() {
        hawser_mpi::run(body).unwrap();
        println!("finished");
        std::process::exit(0);
    }
    let (test, folder) = (std::thread::current(), Scratch::default());
    let job =
        mpirun(RANKS as u32).env(RANK_MARK, "1").env("HAWSER_TRANSPORTS", transport).directory(folder.path());
    let job = job.args(options);
    job.arg(std::env::current_exe().unwrap()).args(["--exact", "--nocapture", test.name().unwrap()]).run()
}

/// Asserts that every rank gets through `body`, over shared memory and over TCP.
fn job(body: impl Fn(&Comm) -> Result<()>) {
    for transport in ["shm", "tcp"] {
        let outcome = launch(transport, &body);
        assert_eq!(outcome.healthy().matches("finished").count(), RANKS, "{}", outcome.transcript);
    }
}

/// `cargo test` builds these, unless it is told which test to build.
fn example(name: &str) -> PathBuf {
    std::env::current_exe().unwrap().ancestors().nth(2).unwrap().join("examples").join(name)
}

fn neighbours(comm: &Comm) -> (usize, usize) {
    ((comm.rank() + comm.size() - 1) % comm.size(), (comm.rank() + 1) % comm.size())
}

#[track_caller]
fn assert_fails<T: Debug>(outcome: Result<T>, class: ErrorClass, words: &str) {
    let error = outcome.unwrap_err();
    assert!(error.class() == class && error.to_string().contains(words), "{error:?}");
}

/// Unwinds without a message, so that the job stays silent.
fn unwind() -> ! {
    std::panic::resume_unwind(Box::new(()))
}

fn unwinds<T>(work: impl FnOnce() -> T) -> bool {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).is_err()
}
