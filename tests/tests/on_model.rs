//! Hawser's jobs on the model fabric.

use hawser_tests::{Abi, Model, compile};

const GROUP: &str = "jobs on the model fabric";

#[test]
fn a_job_goes_over_rdma_and_reads_its_long_messages() {
    let Some(model) = Model::new(GROUP, 2, "mlx5-ib", &[]) else { return };
    let outcome =
        model.mpirun(1).env("HAWSER_REPORT", "1").arg(compile("soak", Abi::Standard)).arg("0").run();
    assert!(outcome.succeeded().contains("checked 2 rounds"), "{}", outcome.transcript);
    assert!(
        outcome.stderr.contains("rdma mlx5_") && !outcome.stderr.contains("tcp"),
        "{}",
        outcome.transcript
    );
    let counts = model.counts();
    assert!(counts.total("bytes_sent") > 4 << 20 && counts.total("reads") >= 4, "{counts:?}");
}

#[test]
fn a_low_memlock_is_told_of_unless_the_kernel_exempts_the_process() {
    let Some(model) = Model::new(GROUP, 2, "mlx5-ib", &[]) else { return };
    let job = |limit: &str| {
        let line = format!("ulimit -l 1024; exec {limit} \"$0\" 0");
        model.mpirun(1).args(["sh", "-c", &line]).arg(compile("soak", Abi::Standard)).run()
    };
    job("").healthy();
    let limited = job("setpriv --bounding-set -ipc_lock");
    limited.succeeded();
    assert!(limited.stderr.contains("memlock limit of 1024 KiB"), "{}", limited.transcript);
}
