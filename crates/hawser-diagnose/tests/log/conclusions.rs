//! What the findings say, beyond their ids.

use hawser_diagnose::Severity;

use crate::{explain, ids, log};

fn assert_says(log: &str, phrases: &[&str]) {
    let mut text = Vec::new();
    explain(log).write_text(&mut text).unwrap();
    let text = String::from_utf8(text).unwrap();
    for phrase in phrases {
        assert!(text.contains(phrase), "{phrase:?} is not in:\n{text}");
    }
}

#[test]
fn a_timeout_without_a_peer_says_so_and_clears_the_spare_port() {
    let phrases = ["at node01 mlx5_0:1", "does not name the peer", "mlx5_1:1 is down beside a live port"];
    assert_says(&log("retry-exceeded-spare-port-down"), &phrases);
}

#[test]
fn a_link_error_after_a_timeout_is_a_separate_problem() {
    let log = log("retry-exceeded-spare-port-down") + &log("linker-cannot-find-numa");
    assert_says(&log, &["numactl-devel", "does not help"]);
    assert!(explain(&log).findings[1].advice.iter().all(|line| !line.contains("transport-retry-exceeded")));
}

#[test]
fn a_test_of_another_path_is_no_comfort() {
    let phrases = [
        "Every failure names LID 37",
        "abort on purpose",
        "this tested RC",
        "has no DC",
        "t_min is 0",
        "neither blamed nor cleared",
    ];
    assert_says(&log("dc-failure-checked-with-rc"), &phrases);
    assert_says(&log("dc-refuses-rdma-cm"), &["the nodes are not at fault", "--comm_rdma_cm"]);
}

#[test]
fn a_healthy_table_gets_its_verdict_even_when_wrapped() {
    let phrases =
        ["No findings", "195.0 Gb/s is 97.5% of 200 Gb/s", "71.69 us is one sample among 1000000", "t_stdev"];
    let log = log("healthy-dc-latency");
    assert_says(&log, &phrases);
    assert_says(&crate::forms::cut(&log, 80), &phrases);
}

#[test]
fn warnings_of_openib_are_harmless_and_their_false_leads_are_named() {
    assert_says(
        &log("no-cpcs-on-roce"),
        &["harmless: openib-no-cpcs at node01 mlx5_0", "LID 0 and SM LID 0 are normal", "on two nodes"],
    );
    assert_says(&log("mca-option-after-program"), &["fragile", "applies `--mca` even there", "false lead"]);
    assert_says(&log("openib-warning-then-app-crash"), &["UCX is connecting the ranks", "librelion_lib.so"]);
    let suggestion = "$ mpirun --mca btl_openib_warn_default_gid_prefix 3 ./hello\n";
    assert_says(&(suggestion.to_owned() + &log("no-cpcs-on-roce")), &["btl_openib_gid_index"]);
    assert_says(log("show-gids-shifted").split_once("@node02").unwrap().1, &["is at GID index 5"]);
}

#[test]
fn a_crash_without_frames_is_not_blamed_on_the_warnings_above_it() {
    let report = explain(log("create-qp-on-iwarp-then-segfault"));
    let fatal: Vec<_> =
        report.findings.iter().filter(|finding| finding.severity != Severity::Harmless).collect();
    assert!(
        matches!(fatal[..], [crash] if crash.id == "crash-no-frames" && crash.summary.contains("cannot tell"))
    );
    assert_says(&log("help-files-of-another-install"), &["loads 3.1 or older"]);
}

#[test]
fn an_echo_is_named_under_its_cause_but_not_across_runs() {
    let timeout = log("retry-exceeded-spare-port-down");
    assert_says(
        &(log("gfortran-crash") + &timeout),
        &["transport-retry-exceeded at line 10 is most likely an echo"],
    );
    let two_runs = log("gfortran-crash") + "$ mpirun -np 2 ./app\n" + &timeout;
    assert_eq!(ids(&explain(two_runs)), ["app-crash", "transport-retry-exceeded"].into());
}

#[test]
fn an_error_of_no_known_kind_is_not_passed_over_in_silence() {
    assert_says(
        "step 1\nsolver: cannot read the mesh\n",
        &["of no known kind", "line 2: solver: cannot read"],
    );
    assert_says("hawser: a message of a later release\n", &["of no known kind", "line 1: hawser: a message"]);
    assert_says("\n", &["The input is empty"]);
    for healthy in ["healthy-solver-prints-its-errors", "hawser-report"] {
        assert_eq!(explain(log(healthy)), Default::default());
    }
}

#[test]
fn a_failure_of_unknown_cause_points_at_the_line_that_may_give_it() {
    for (name, reason) in [
        ("exit-status-alone", "line 2: solver: the matrix cannot be factored"),
        ("program-aborts", "line 1: ERROR: the mesh has no cells"),
        ("python-raises", "line 3: KeyError: spacing"),
        ("call-fails-inside-mpich", "line 3: MPIR_Scan_impl(34).: the queue is wedged"),
        ("init-fails-with-no-launcher-named", "line 3: orte_odls_base_select failed"),
    ] {
        assert_says(&log(name), &[&format!("The reason may be at {reason}")]);
    }
}

#[test]
fn a_cause_in_one_run_does_not_explain_the_failure_of_the_next() {
    let report = explain(log("gfortran-crash") + "$ mpirun -np 2 ./app\n" + &log("exit-status-alone"));
    assert_eq!(ids(&report), ["app-crash", "unknown-failure"].into());
}

#[test]
fn the_signal_and_a_key_that_is_missing_on_purpose_are_explained() {
    assert_says(&log("fp-trap-in-mpi-init"), &["turn them on after MPI_Init"]);
    assert_says(&log("pmi2-nonexistent-key"), &["No findings", "missing on purpose"]);
}
