//! The harness for end-to-end tests. They run against the tree that `make` stages in `build/prefix`, so
//! run `make` (or `make PROFILE=dev`) before `cargo test -p hawser-tests`.
//!
//! A group of tests is a file in `tests/tests/`, and its C programs are in `tests/programs/`:
//!
//! ```no_run
//! use hawser_tests::{Abi, compile, mpirun};
//!
//! for abi in Abi::available() {
//!     let outcome = mpirun(2).arg(compile("launch/hello", abi)).env("HAWSER_TRANSPORTS", "tcp").run();
//!     assert_eq!(outcome.healthy().lines().count(), 2);
//! }
//! ```

mod compile;
mod gpu;
mod job;
mod libraries;
mod machine;
mod model;
mod namespaces;
mod scratch;
mod slurm;
mod stopped;
pub mod workloads;

use std::path::{Path, PathBuf};

pub use compile::{Abi, compile, compile_with};
pub use gpu::TestDriver;
pub use job::{Job, Outcome, Running, mpirun, tool, wait_until};
pub use libraries::{exports, reference};
pub use machine::{cannot_run, have};
pub use model::{Counts, Model, PROFILES, verbs_program};
pub use namespaces::{Cluster, Cut, NETWORKS};
pub use scratch::Scratch;
pub use slurm::Slurm;
pub use stopped::check_stopped_rank_is_not_needed;

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// The tree under test. `TEST_PREFIX` names another.
pub fn prefix() -> PathBuf {
    let prefix = repository().join(std::env::var_os("TEST_PREFIX").unwrap_or("build/prefix".into()));
    assert!(prefix.join("bin/mpirun").exists(), "there is no tree in {prefix:?}: run make first");
    prefix
}

/// Where tests keep what they build.
pub fn build_folder() -> PathBuf {
    let folder = repository().join("build/tests");
    std::fs::create_dir_all(&folder).unwrap();
    folder
}
