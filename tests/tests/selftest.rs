//! `hawser selftest` passes where jobs work, and where they do not it fails and says why.

use std::fs;

use hawser_tests::{
    Abi, Cluster, Cut, Job, Outcome, Scratch, Slurm, TestDriver, compile_with, prefix, repository, tool,
};
use serde_json::Value;

const GROUP: &str = "the self-test between namespaces";

fn selftest() -> Job {
    tool("hawser").arg("selftest").deadline(130)
}

fn selftest_in(cluster: &Cluster, hosts: &str) -> Job {
    let job = cluster.on(0, prefix().join("bin/hawser")).args(["selftest", hosts, "--json", "--agent"]);
    job.arg(cluster.agent()).deadline(130)
}

fn with_faults(faults: &str) -> Job {
    let library = compile_with("selftest/faulty", Abi::Standard, &["-shared", "-fPIC"]);
    selftest().arg("--json").env("LD_PRELOAD", library).env("TEST_FAULTS", faults)
}

struct Report(Value);

impl Report {
    #[track_caller]
    fn of(outcome: &Outcome, verdict: &str) -> Report {
        let report: Value = serde_json::from_str(&outcome.stdout).expect(&outcome.transcript);
        let status = i32::from(verdict != "passed");
        assert!(report["verdict"] == verdict && outcome.status == status, "{}", outcome.transcript);
        Report(report)
    }

    fn checks(&self) -> impl Iterator<Item = &Value> {
        self.0["checks"].as_array().unwrap().iter()
    }

    fn names(&self, outcome: &str) -> Vec<&str> {
        let checks = self.checks().filter(|check| check["outcome"] == outcome);
        checks.map(|check| check["name"].as_str().unwrap()).collect()
    }

    fn remark(&self, name: &str) -> &str {
        self.checks().find(|check| check["name"] == name).unwrap()["remark"].as_str().unwrap()
    }

    #[track_caller]
    fn has_finding(&self, words: &[&str]) {
        let mut findings = self.0["findings"].as_array().unwrap().iter().map(Value::to_string);
        assert!(findings.any(|text| words.iter().all(|word| text.contains(word))), "{words:?}: {:#}", self.0);
    }
}

#[test]
fn one_host_passes_with_no_other_program_at_hand_and_leaves_no_file() {
    let (scratch, folder) = (Scratch::default(), Scratch::default());
    TestDriver::Cuda.build(scratch.path());
    let job = selftest().arg("--dir").arg(folder.path()).env("PATH", "/nowhere");
    let outcome = job.env("LD_LIBRARY_PATH", scratch.path()).env("HAWSER_TRANSPORTS", "shm,tcp").run();
    let text = outcome.healthy();
    for words in ["HAWSER_TRANSPORTS=shm,tcp\n", "2 of 2 ranks used CUDA memory", "4 MiB within a host"] {
        assert!(text.contains(words), "{words}: {text}");
    }
    assert!(text.ends_with("Verdict: passed. Not checked: adapters, speed, datagrams.\n"), "{text}");
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
}

#[test]
fn three_hosts_pass_and_traffic_moves_to_another_interface_and_back() {
    let Some(cluster) = Cluster::new(GROUP, 3) else { return };
    let folder = Scratch::default();
    let job = selftest_in(&cluster, "node[0-2]").arg("--dir").arg(folder.path());
    let report = Report::of(&job.env("HAWSER_DEVICES", "data0,data1").env("HAWSER_GPU", "0").run(), "passed");
    assert_eq!(report.names("skipped"), ["adapters", "datagrams", "gpu"]);
    assert_eq!(report.remark("failover"), "data0 (TCP), then data1 (TCP), and back to data0 (TCP)");
    let figures = Vec::from_iter(report.checks().flat_map(|check| check["figures"].as_array().unwrap()));
    assert!(figures.iter().all(|figure| figure["value"].as_f64().unwrap() > 0.0), "{figures:?}");
    assert!(figures.iter().any(|figure| figure["name"] == "4 MiB between hosts"), "{figures:?}");
}

#[test]
fn on_rdma_hosts_it_reports_what_the_adapters_grant_and_fails_over_to_the_other_rail_and_to_tcp() {
    let fabric = Job::new(repository().join("lab/model-fabric")).args(["--firmware-us", "500", "--"]);
    let job = fabric.arg(prefix().join("bin/hawser")).args(["selftest", "node0", "node1", "--json"]);
    let outcome = job.deadline(200).run();
    // Whether it warns of the speed depends on this machine, which is slower than the model's links claim to be.
    let report = Report(serde_json::from_str(&outcome.stdout).expect(&outcome.transcript));
    assert!(report.names("failed").is_empty(), "{}", outcome.transcript);
    assert!(report.names("warned").iter().all(|name| *name == "speed"), "{}", outcome.transcript);
    let [adapter] = &report.0["adapters"].as_array().unwrap()[..] else { panic!("{}", outcome.transcript) };
    assert_eq!(["ports", "inline_bytes", "queue_pairs"].map(|key| &adapter[key]), [4, 828, 131_072]);
    // Each pair takes five firmware commands.
    assert!(adapter["queue_pairs_per_second"].as_f64().unwrap() <= 400.0, "{adapter}");
    let route = report.remark("failover");
    assert!(
        ["mlx5_0:1", "mlx5_1:1", "then mgmt (TCP), and back to mlx5_"]
            .iter()
            .all(|part| route.contains(part)),
        "{route}"
    );
}

#[test]
fn each_check_finds_wrong_data_and_names_the_rank_and_the_step() {
    let folder = Scratch::default();
    let job = with_faults("flipped-bit,lost-put,short-write,replay").arg("--dir").arg(folder.path());
    let report = Report::of(&job.env("HAWSER_GPU", "0").run(), "failed");
    assert_eq!(report.names("failed"), ["messages", "one-sided", "files", "failover"]);
    report.has_finding(&[
        "rank 1 on ",
        "sending 1048584 bytes",
        "from rank 0 is wrong in 1 of",
        "byte 70000",
    ]);
    report.has_finding(&["rank 0 on ", "putting and getting 8 bytes", "from rank 1 is wrong"]);
    report.has_finding(&["rank 0 on ", "independently", "byte 7992"]);
    report.has_finding(&["1 accumulates were made, and 2 took effect"]);
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
}

#[test]
fn a_hang_is_ended_and_placed_and_the_later_checks_still_run() {
    let job = with_faults("hang").args(["--time-limit", "30"]).env("HAWSER_GPU", "0");
    let report = Report::of(&job.run(), "failed");
    assert_eq!(report.names("failed"), ["collectives"]);
    assert!(report.names("passed").contains(&"failover"));
    report.has_finding(&["check-timed-out", "the last step was: in MPI_Alltoall of 8 bytes"]);
}

#[test]
fn a_missing_folder_and_a_gpu_that_cannot_copy_fail_their_own_checks() {
    let scratch = Scratch::default();
    TestDriver::Rocm6.build(scratch.path());
    let job = selftest().args(["--json", "--dir", "/no/such/folder"]).env("TEST_GPU_BROKEN", "1");
    let report = Report::of(&job.env("LD_LIBRARY_PATH", scratch.path()).run(), "failed");
    assert_eq!(report.names("failed"), ["files", "gpu"]);
    report.has_finding(&["making the file /no/such/folder/", "MPI_ERR_NO_SUCH_FILE"]);
    report.has_finding(&["on ROCm device", "INVALID_VALUE"]);
}

#[test]
fn a_host_that_starts_no_job_fails_the_test_and_the_others_are_checked() {
    let scratch = Scratch::default();
    let refusal = "if [ $1 = gone ]; then echo 'No route to host' >&2; exit 255; fi";
    let agent = scratch.script("picky", &format!("{refusal}\nexec {:?} \"$@\"", scratch.agent()));
    let run = |hosts| Report::of(&selftest().args([hosts, "--json", "--agent"]).arg(&agent).run(), "failed");
    let report = run("a,gone");
    report.has_finding(&["daemon-launch-failed", "\"where\":\"gone\"", "No route to host"]);
    assert_eq!(report.names("failed"), ["links"]);
    assert!(report.names("passed").contains(&"messages"));
    let report = run("gone");
    report.has_finding(&["No route to host"]);
    assert_eq!(report.names("passed"), [""; 0]);
}

#[test]
fn a_dead_spare_link_is_a_warning() {
    let Some(cluster) = Cluster::new(GROUP, 2) else { return };
    cluster.cut(1, "data1", Cut::Silent);
    let report = Report::of(&selftest_in(&cluster, "node0,node1").run(), "warned");
    report.has_finding(&["tcp-wrong-interface", "data1"]);
    assert!(report.names("passed").contains(&"failover"));
}

#[test]
fn with_no_host_named_it_checks_the_allocation_although_that_has_one_task_a_host() {
    let Some(slurm) = Slurm::start(GROUP, 2) else { return };
    let job = slurm.shell("exec salloc -Q -N2 -n2 hawser selftest --json").deadline(130);
    let report = Report::of(&job.env("HAWSER_DEVICES", "data0").run(), "passed");
    assert_eq!(report.0["hosts"], serde_json::json!(["node0", "node1"]));
    assert_eq!(report.remark("failover"), "data0 (TCP) was connected again, since there is no other route");
}

#[test]
fn a_wrong_command_line_ends_with_status_2_and_the_cause() {
    for line in ["--ranks-per-host 0", "--time-limit 0", "--svg x"] {
        selftest().args(line.split(' ')).run().failed(2, &[line.split(' ').next().unwrap()]);
    }
}
