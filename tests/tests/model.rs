//! The model fabric itself: verbs programs that have nothing to do with Hawser.

use std::fs;
use std::time::Duration;

use hawser_tests::{Abi, Job, Model, PROFILES, compile, have, repository, verbs_program, wait_until};

const GROUP: &str = "the model fabric";

/// Runs one of the checks of `verbs/fabric.c`.
#[track_caller]
fn holds(check: &str, profile: &str, options: &[&str]) -> Option<Model> {
    let model = Model::new(GROUP, 1, profile, options)?;
    model.on(0, verbs_program("fabric")).arg(check).run().healthy();
    Some(model)
}

#[test]
fn every_profile_answers_the_probes_as_soft_roce_does() {
    let expected = fs::read_to_string(repository().join("tests/programs/verbs/probes.txt")).unwrap();
    for profile in PROFILES {
        let Some(model) = Model::new(GROUP, 1, profile, &[]) else { return };
        assert_eq!(model.on(0, verbs_program("probes")).run().healthy(), expected, "{profile}");
    }
}

#[test]
fn transfers_complete_while_the_other_process_is_stopped_and_fail_once_it_has_ended() {
    holds("stopped", "mlx5-ib", &[]);
    holds("stopped", "mlx5-ib", &["--gigabits", "1"]);
}

#[test]
fn a_cut_takes_the_pairs_own_timeout_and_a_lost_answer_repeats_nothing() {
    holds("cuts", "mlx5-ib", &[]);
}

#[test]
fn a_port_that_goes_down_and_a_device_that_is_removed_raise_events() {
    holds("events", "mlx5-ib", &[]);
}

#[test]
fn isolated_rails_reuse_their_addresses() {
    holds("isolated", "eight-rails", &[]);
}

#[test]
fn a_queue_has_room_again_only_once_a_completion_is_polled() {
    holds("room", "mlx5-ib", &[]);
}

#[test]
fn a_shared_receive_queue_outlives_its_pairs() {
    holds("shared", "mlx5-ib", &[]);
}

#[test]
fn atomics_return_the_old_value() {
    holds("atomics", "mlx5-ib", &[]);
}

#[test]
fn queues_count_against_memlock() {
    holds("memlock", "mlx5-ib", &["--memlock", "1024"]);
}

#[test]
fn pairs_share_a_slow_port_and_wait_for_slow_firmware() {
    holds("slow", "mlx5-ib", &["--gigabits", "0.01", "--firmware-us", "2000"]);
}

#[test]
fn adapters_lack_what_their_drivers_lack() {
    holds("no_inline", "hfi1", &[]);
    holds("no_srq", "irdma-roce", &[]);
}

#[test]
fn gpu_memory_is_registered_either_way_unless_its_allocation_is_refused() {
    holds("gpu", "mlx5-ib", &["--refuse-gpu", "8192"]);
}

#[test]
fn counters_are_exact() {
    let Some(model) = holds("counted", "mlx5-ib", &[]) else { return };
    let counts = model.counts();
    let names = ["doorbells", "sends", "writes", "reads", "completions", "bytes_sent", "bytes_received"];
    assert_eq!(names.map(|name| counts.of_port(0, "mlx5_0:1", name)), [2, 1, 1, 1, 2, 107, 100]);
    assert_eq!(["registrations", "pairs_created", "hops"].map(|name| counts.total(name)), [2, 2, 3]);
    assert!(counts.total("rnr_naks") > 0);
}

/// Runs a program as a server on `node1` and as its client on `node0`, and returns what the client prints.
#[track_caller]
fn client_of_server(model: &Model, line: &str) -> String {
    let on = |host| -> Job { model.on(host, "env").args(line.split_whitespace()) };
    let mut server = on(1).start();
    let listens = || !model.on(1, "ss").arg("-Hltn").run().healthy().is_empty();
    assert!(wait_until(Duration::from_secs(20), listens), "{line}: {}", server.stderr());
    let client = on(0).arg("node1").run();
    client.succeeded();
    server.wait().succeeded();
    client.stdout
}

#[test]
fn debians_verbs_programs_run_unmodified() {
    if !have(GROUP, &["ibv_rc_pingpong", "ib_send_lat"]) {
        return;
    }
    for (profile, gid, perftest_gid) in
        [("mlx5-ib", "", ""), ("mlx4-ib", "", ""), ("mlx5-roce", "-g 3", "-x 3")]
    {
        let Some(model) = Model::new(GROUP, 2, profile, &[]) else { return };
        // All but the first sleep between messages, and so suit a busy machine.
        for line in
            ["rc_pingpong -c -n 20", "rc_pingpong -e -n 20", "srq_pingpong -e -n 20", "ud_pingpong -e -n 20"]
        {
            let printed = client_of_server(&model, &format!("ibv_{line} {gid}"));
            assert!(printed.contains("20 iters in") && !printed.contains("invalid"), "{printed}");
        }
        let before = model.counts();
        client_of_server(&model, &format!("ib_send_lat -F -n 20 {perftest_gid}"));
        client_of_server(&model, &format!("ib_read_bw -F -n 200 {perftest_gid}"));
        let counts = model.counts() - &before;
        assert_eq!((counts.total("sends"), counts.total("reads")), (40, 200), "{profile}");
        assert!(counts.of_host(0, "bytes_received") >= 200 << 16);
    }
}

#[test]
fn open_mpi_runs_over_the_rc_verbs_of_ucx() {
    let Some(model) = Model::new(GROUP, 2, "mlx5-ib", &[]).filter(|_| Abi::OpenMpi.is_available()) else {
        return;
    };
    let options = "--allow-run-as-root --bind-to none -H node0,node1 --mca plm_rsh_agent model-agent --mca pml ucx \
                   --mca pml_ucx_tls any --mca btl self -x UCX_TLS=rc_verbs,ud_verbs,self";
    let job = model.on(0, "mpirun.openmpi").args(options.split_whitespace());
    let outcome = job.arg(compile("soak", Abi::OpenMpi)).arg("0").start().wait_for_all();
    assert!(outcome.succeeded().contains("checked 2 rounds"), "{}", outcome.transcript);
    assert!(model.counts().total("bytes_sent") > 4 << 20);
}
