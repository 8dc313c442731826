//! `mpirun --restarts`: a job that loses a host is started again on those that remain.

use std::fs;
use std::path::Path;
use std::time::Duration;

use hawser_tests::{
    Abi, Cluster, Job, Outcome, Running, Scratch, Slurm, compile, have, mpirun, prefix, repository,
    wait_until,
};

/// On the first `hosts` hosts, of two slots each.
fn launcher(cluster: &Cluster, hosts: usize, options: &str) -> Job {
    let hosts = Vec::from_iter((0..hosts).map(|host| format!("node{host}:2"))).join(",");
    let job = cluster.on(0, prefix().join("bin/mpirun")).args(["-H", &hosts, "--agent"]).arg(cluster.agent());
    job.args(options.split(' '))
}

/// In an allocation of three hosts, of two slots each.
fn launcher_in_allocation(slurm: &Slurm, options: &str) -> Job {
    let job = slurm.on(0, "salloc").args(["-Q", "--no-kill", "-N3", "--ntasks-per-node=2"]);
    job.arg(prefix().join("bin/mpirun")).args(options.split(' '))
}

/// It ends by itself at that restart.
fn start(launcher: Job, last: u32) -> Running {
    launcher.arg(compile("faults/restartable", Abi::Standard)).arg(last.to_string()).start()
}

/// The host of each rank at that start.
fn hosts_at(outcome: &Outcome, start: u32) -> Vec<&str> {
    let start = format!("start {start}: ");
    let mut lines = Vec::from_iter(outcome.stdout.lines().filter_map(|line| line.strip_prefix(&start)));
    lines.sort_unstable();
    lines.into_iter().filter_map(|line| line.rsplit(' ').next()).collect()
}

#[test]
fn a_job_moves_to_spares_as_often_as_allowed_and_keeps_its_input_and_output() {
    let Some(cluster) = Cluster::new("restarts", 4) else { return };
    let scratch = Scratch::default();
    let job = launcher(&cluster, 4, "-n 4 --restarts 2 --output-filename out").directory(scratch.path());
    let mut job = start(job.input("the deck\n"), 2);
    for host in [1, 2] {
        job.expect(&format!("start {}: ", host - 1), 4);
        cluster.crash(host, &job);
    }
    let outcome = job.wait();
    assert_eq!(outcome.succeeded().matches(" reads the deck\n").count(), 3);
    assert_eq!(hosts_at(&outcome, 1), ["node0", "node0", "node2", "node2"]);
    assert_eq!(hosts_at(&outcome, 2), ["node0", "node0", "node3", "node3"]);
    let lines = Vec::from_iter(outcome.stderr.lines());
    assert_eq!(lines.len(), 2, "{}", outcome.transcript);
    assert!(lines[0].starts_with("hawser: lost node1 (") && lines[1].starts_with("hawser: lost node2 ("));
    assert!(
        lines[1].ends_with("starting the job again with 4 ranks on the hosts that remain (restart 2 of 2)")
    );
    assert_eq!(fs::read_to_string(scratch.path().join("out/1/rank.3/stdout")).unwrap().lines().count(), 3);
}

#[test]
fn with_no_spare_a_job_shrinks_only_as_far_as_min_ranks_allows() {
    let Some(cluster) = Cluster::new("restarts", 3) else { return };
    let lose_a_host = |options| {
        let mut job = start(launcher(&cluster, 3, options), 1);
        job.expect("start 0: ", 6);
        cluster.crash(1, &job);
        job.wait()
    };
    let outcome = lose_a_host("--restarts 1 --min-ranks 3");
    outcome.failed(0, &["lost node1 (", "again with 4 ranks"]);
    assert_eq!(hosts_at(&outcome, 1), ["node0", "node0", "node2", "node2"]);
    lose_a_host("--restarts 1 --min-ranks 5")
        .failed(1, &["slots for 4 of its 6 ranks, and --min-ranks is 5"]);
    lose_a_host("--restarts 1").failed(1, &["lost node1 (", "cannot start the job again", "name a spare"]);
    lose_a_host("--restarts 0").failed(1, &["lost the daemon on node1, which ends the job"]);
}

#[test]
fn a_spare_that_is_down_is_passed_over() {
    let Some(cluster) = Cluster::new("restarts", 3) else { return };
    let job = cluster.on(0, prefix().join("bin/mpirun")).args(["-H", "node0:2,node1:2,node9:2,node2:2"]);
    let mut job = start(job.arg("--agent").arg(cluster.agent()).args(["-n", "4", "--restarts", "2"]), 1);
    job.expect("start 0: ", 4);
    cluster.crash(1, &job);
    let outcome = job.wait();
    assert!(outcome.status == 0 && outcome.stderr.contains("lost node9 ("), "{}", outcome.transcript);
    assert_eq!(hosts_at(&outcome, 2), ["node0", "node0", "node2", "node2"]);
}

#[test]
fn a_programs_own_failure_is_not_retried() {
    for (script, status) in [("exit 3", 3), ("kill -9 $$", 137)] {
        let outcome = mpirun(1)
            .args(["--restarts", "2", "sh", "-c"])
            .arg(format!("echo $HAWSER_RESTART; {script}"))
            .run();
        outcome.failed(status, &["rank 0 on "]);
        assert_eq!(outcome.stdout, "0\n");
    }
}

#[test]
fn each_mistake_in_the_options_is_named() {
    for (line, words) in [
        ("--restarts many true", "a whole number is needed"),
        ("--min-ranks 1 true", "--min-ranks needs --restarts"),
        ("--restarts 1 --min-ranks 3 true", "more than the job's 2 ranks"),
        ("--restarts 1 --min-ranks 1 true : -n 1 true", "several programs"),
        ("--restarts 1 -H localhost --map-by seq true", "listed one by one"),
    ] {
        mpirun(2).args(line.split(' ')).run().failed(1, &[words]);
    }
}

#[test]
fn a_job_in_a_slurm_allocation_moves_to_its_spare() {
    let Some(slurm) = Slurm::start("restarts under Slurm", 3) else { return };
    let mut job = start(launcher_in_allocation(&slurm, "-n 4 --restarts 1"), 1);
    job.expect("start 0: ", 4);
    slurm.cluster.crash(1, &job);
    let outcome = job.wait_for_all();
    outcome.failed(0, &["lost node1 (", "restart 1 of 1"]);
    assert_eq!(hosts_at(&outcome, 1), ["node0", "node0", "node2", "node2"]);
}

#[test]
#[ignore = "make deaths runs it"]
fn no_rank_of_a_host_that_is_cut_off_runs_when_the_job_starts_again() {
    let Some(slurm) = Slurm::start("restarts under Slurm", 3) else { return };
    let (cluster, options) = (&slurm.cluster, "-n 4 --restarts 1");
    for launcher in [launcher(cluster, 3, options), launcher_in_allocation(&slurm, options)] {
        let mut job = start(launcher.env("HAWSER_PATIENCE", "1").deadline(120), 1);
        job.expect("start 0: ", 4);
        cluster.isolate(1);
        assert!(wait_until(Duration::from_secs(60), || job.stderr().contains("starting the job again")));
        let is_rank = |pid: &rustix::process::Pid| {
            fs::read_link(format!("/proc/{}/exe", pid.as_raw_pid()))
                .is_ok_and(|it| it.ends_with("restartable"))
        };
        assert_eq!(cluster.processes_on(1, &job).into_iter().find(is_rank), None);
        job.expect("start 1: ", 4);
        hawser_tests::NETWORKS.iter().for_each(|network| cluster.heal(1, network));
        let outcome = job.wait();
        assert!(
            outcome.status == 0 && outcome.stderr.contains("lost node1 (out of reach"),
            "{}",
            outcome.transcript
        );
    }
}

/// Runs `command` on four ranks in a new folder that `prepare` fills: undisturbed, and then under ssh and under Slurm
/// with the loss of a host once there is a `checkpoint`. `figures` must be the same each time.
fn check_application(
    command: &[&str],
    checkpoint: &str,
    prepare: impl Fn(&Scratch),
    figures: impl Fn(&Outcome, &Path, bool) -> String,
) {
    let Some(slurm) = Slurm::start("restarts of applications", 3) else { return };
    let options = "-x OMP_NUM_THREADS=1 --oversubscribe -n 4 --restarts 1";
    let by_ssh = || launcher(&slurm.cluster, 3, options);
    let run = |launcher: Job, loses_host: bool| {
        let scratch = Scratch::default();
        prepare(&scratch);
        let mut job = launcher.args(command).directory(scratch.path()).deadline(600).start();
        if loses_host {
            let is_saved = || scratch.path().join(checkpoint).exists();
            assert!(wait_until(Duration::from_secs(300), is_saved), "{}", job.stderr());
            slurm.cluster.crash(1, &job);
        }
        let outcome = job.wait_for_all();
        outcome.succeeded();
        assert_eq!(outcome.stderr.contains("(restart 1 of 1)"), loses_host, "{}", outcome.transcript);
        figures(&outcome, scratch.path(), loses_host)
    };
    let usual = run(by_ssh(), false);
    println!("{}: {usual}", command[0]);
    assert_eq!(run(by_ssh(), true), usual);
    assert_eq!(run(launcher_in_allocation(&slurm, options), true), usual);
}

#[test]
#[ignore = "make deaths runs it"]
fn lammps_goes_on_from_its_restart_file() {
    // A restart file is renamed once it is whole, so that a loss cannot leave half of one.
    const INPUT: &str = r#"
        variable saved equal is_file(melt.restart)
        if "${saved}" then "read_restart melt.restart" else &
            "units lj" "lattice fcc 0.8442" "region box block 0 10 0 10 0 10" "create_box 1 box" &
            "create_atoms 1 box" "mass 1 1.0" "velocity all create 3.0 87287 loop geom" &
            "pair_style lj/cut 2.5" "pair_coeff 1 1 1.0 1.0 2.5"
        neighbor 0.3 bin
        neigh_modify every 10 delay 0 check no
        fix 1 all nve
        print "beginning at step $(step)"
        label more
        run 50 post no
        write_restart melt.new
        shell /bin/mv melt.new melt.restart
        if "$(step) < 400" then "jump SELF more"
        run 0
        print "figures $(step) $(temp:%.6f) $(pe:%.6f) $(press:%.6f)"
    "#;
    if have("LAMMPS", &["lmp"]) {
        let prepare = |scratch: &Scratch| drop(scratch.file("in.melt", INPUT));
        check_application(
            &["lmp", "-in", "in.melt"],
            "melt.restart",
            prepare,
            |outcome, _, has_restarted| {
                let beginning = outcome.stdout.lines().rfind(|line| line.starts_with("beginning at step "));
                assert_eq!(beginning != Some("beginning at step 0"), has_restarted, "{}", outcome.transcript);
                outcome
                    .stdout
                    .lines()
                    .find(|line| line.starts_with("figures 400 "))
                    .expect("the last step")
                    .into()
            },
        );
    }
}

#[test]
#[ignore = "make deaths runs it"]
fn gromacs_goes_on_from_its_checkpoint() {
    if !have("GROMACS", &["gmx_mpi_d"]) {
        return;
    }
    let prepare = |scratch: &Scratch| {
        let inputs = repository().join("conformance/inputs");
        let gromacs = |command| mpirun(1).args(["gmx_mpi_d", command]).directory(scratch.path());
        gromacs("genconf").args(["-f", "/usr/share/gromacs/top/spc216.gro", "-nbox", "2"]).run().succeeded();
        let job = gromacs("grompp").args(["-c", "out.gro", "-f"]).arg(inputs.join("water.mdp"));
        job.arg("-p").arg(inputs.join("water.top")).run().succeeded();
    };
    let command = ["gmx_mpi_d", "mdrun", "-reprod", "-cpi", "state.cpt", "-cpt", "0.01"];
    check_application(&command, "state.cpt", prepare, |_, folder, has_restarted| {
        let log = fs::read_to_string(folder.join("md.log")).unwrap();
        assert_eq!(log.contains("Restarting from checkpoint"), has_restarted);
        let (_, last_step) = log.split_once("400        0.40000").expect("the last step");
        let (_, energies) = last_step.split_once("Energies (kJ/mol)").expect("its energies");
        energies.split("\n\n").next().unwrap().split_whitespace().collect::<Vec<_>>().join(" ")
    });
}
