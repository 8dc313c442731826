//! Drives the program `engine/stopped`, on whatever cluster runs it.

use std::time::Duration;

use crate::{Running, wait_until};

/// `on_second_host` runs a shell line where rank 1 does, and `make_file` makes the file that rank 0 waits for.
pub fn check_stopped_rank_is_not_needed(
    mut job: Running,
    on_second_host: impl Fn(&str) -> String,
    make_file: impl FnOnce(),
) {
    job.expect("\n", 1);
    let pid: u32 = job.stdout().trim().strip_prefix("stops ").unwrap().parse().unwrap();
    let is_stopped = || on_second_host(&format!("cat /proc/{pid}/stat")).contains(") T ");
    assert!(wait_until(Duration::from_secs(60), is_stopped));
    make_file();
    job.expect("received, put and got", 1);
    assert!(is_stopped());
    on_second_host(&format!("kill -CONT {pid}"));
    let outcome = job.wait();
    assert!(outcome.succeeded().ends_with("passed\n"), "{}", outcome.transcript);
}
