//! Jobs that Slurm, hydra and Open MPI's `mpirun` start, and our `mpirun` inside a Slurm allocation.

use std::path::PathBuf;

use hawser_tests::{Abi, Cluster, Cut, Job, Running, Scratch, Slurm, compile, have, prefix};
use rustix::process::{Pid, Signal, kill_process};

const GROUP: &str = "jobs under Slurm";
const PROTOCOLS: [&str; 2] = ["pmi2", "pmix"];
const IN_ALLOCATION: &str = "exec salloc -Q -N2 -n2";

fn hello() -> PathBuf {
    compile("launch/hello", Abi::Standard)
}

/// `job` runs `hello` on `ranks` ranks, and rank 0 runs it once more by itself.
#[track_caller]
fn is_one_job(job: Job, ranks: u32) {
    let line = |rank| format!("{rank} of {ranks}, sum {}, on Hawser", ranks * (ranks - 1) / 2);
    let expected = ["0 of 1, sum 0, on Hawser".into()].into_iter().chain((0..ranks).map(line));
    let mut job = job.arg(hello()).arg(format!("{:?}", hello())).start();
    assert_eq!(job.wait_for_all().sorted_lines(), Vec::from_iter(expected));
}

#[test]
fn one_binary_is_one_job_under_hydra_and_under_open_mpis_mpirun() {
    let Some(cluster) = Cluster::new("other launchers", 1) else { return };
    if have("other launchers", &["mpirun.mpich", "mpirun.openmpi"]) {
        let open_mpi = || {
            cluster.on(0, "mpirun.openmpi").args(["--allow-run-as-root", "--oversubscribe", "-q", "-n", "3"])
        };
        let hydra = || cluster.on(0, "mpirun.mpich").args(["-n", "3"]);
        for launcher in [&open_mpi as &dyn Fn() -> Job, &hydra] {
            is_one_job(launcher(), 3);
            let outcome = launcher()
                .arg(compile("launch/mishap", Abi::Standard))
                .arg("all-abort")
                .start()
                .wait_for_all();
            outcome.failed(9, &["MPI_Abort"]);
            // Each rank is process 1, and the launcher is out of its sight.
            for own_proc in [&["--mount-proc"][..], &[]] {
                is_one_job(launcher().args(["unshare", "--pid", "--fork"]).args(own_proc), 3);
            }
        }
        // As in a shell that `srun --mpi=pmi2` has started.
        is_one_job(open_mpi().env("PMI_FD", "900").env("PMI_RANK", "0").env("PMI_SIZE", "1"), 3);
    }
}

#[test]
fn one_binary_is_one_job_under_srun_and_inside_salloc() {
    let Some(slurm) = Slurm::start(GROUP, 2) else { return };
    for protocol in PROTOCOLS {
        is_one_job(slurm.on(0, "srun").args(["-Q", "-N2", "-n3", "--mpi", protocol]), 3);
        let listed = ["-Q", "-n3", "-m", "arbitrary", "-w", "node0,node1,node1", "--mpi", protocol];
        is_one_job(slurm.on(0, "srun").args(listed), 3);
        let dealt = slurm
            .on(0, "srun")
            .args(["-Q", "-N2", "-n4", "-m", "cyclic", "--mpi", protocol])
            .env("HAWSER_REPORT", "1");
        let outcome = dealt.arg(hello()).run();
        assert!(
            outcome.stderr.contains("4 ranks on 2 hosts") && outcome.stderr.contains("shm: "),
            "{}",
            outcome.transcript
        );
    }
    is_one_job(slurm.shell("exec salloc -Q -N2 -n3 mpirun \"$@\""), 3);

    let alone = slurm.on(0, "srun").args(["-Q", "-n2", "--mpi=none"]).arg(hello()).run();
    assert!(
        alone.status != 0 && alone.stdout.is_empty() && alone.stderr.contains("srun --mpi=pmix"),
        "{}",
        alone.transcript
    );

    let whereabouts = "sh -c 'echo $OMPI_COMM_WORLD_RANK $SLURMD_NODENAME $SLURM_CPUS_PER_TASK $(nproc)'";
    let cpus = Job::new("nproc").env("OMP_NUM_THREADS", "").run().stdout.trim().to_owned();
    let outcome = slurm
        .shell(&format!("{IN_ALLOCATION} -c1 mpirun {whereabouts}"))
        .env("OMP_NUM_THREADS", "")
        .start()
        .wait_for_all();
    assert_eq!(outcome.sorted_lines(), [format!("0 node0 1 {cpus}"), format!("1 node1 1 {cpus}")]);
    slurm.shell(&format!("{IN_ALLOCATION} mpirun -H node7 true")).run().failed(1, &["node7", "allocation"]);
    let refused = slurm.shell(&format!("{IN_ALLOCATION} env SLURM_GRES=absent:1 mpirun true")).run();
    refused.failed(1, &["cannot start the daemon on node0, node1", "srun ended", "resource"]);
}

#[test]
fn ranks_in_an_allocation_see_its_shape_and_not_that_of_the_daemons_step() {
    let Some(slurm) = Slurm::start(GROUP, 2) else { return };
    let shape = "env | grep -E '^SLURM_(.*TASKS|NNODES|.*NUM_NODES|.*NODELIST|CPU_BIND|OVERLAP|DIST)' | sort";
    let script = r#"sh -c "$0"; echo; mpirun -n 1 -H node1 sh -c "$0""#;
    let job = slurm.shell(r#"exec salloc -Q -N2 -n4 sh -c "$1" "$2""#).args([script, shape]);
    let outcome = job.start().wait_for_all();
    let (mpiruns, ranks) = outcome.healthy().split_once("\n\n").unwrap();
    assert!(ranks.contains("SLURM_NNODES=2\n"), "{ranks}");
    assert_eq!(mpiruns, ranks.trim_end());
}

#[test]
fn in_a_batch_job_mpiruns_own_host_comes_first_and_needs_no_step() {
    let Some(slurm) = Slurm::start(GROUP, 2) else { return };
    let script = format!(
        r#"where='echo $0 $OMPI_COMM_WORLD_RANK $(hostname) step ${{SLURM_STEP_ID-none}}'
        mpirun -q -n 2 sh -c "$where" alone
        mpirun -q -n 3 sh -c "$where" across
        srun --overlap -N1 -n1 -w node1 --mpi=none mpirun -q -n 2 sh -c "$where" farm
        mpirun -n 1 {0:?} 3
        mpirun -n 2 -N 1 {0:?} - 2
        {0:?} 2
        srun -N2 -n2 --ntasks-per-node=1 --mpi=pmi2 {0:?} 2
        mpirun -q -n 1 sh -c "$where" free : -n 1 -H node1 sh -c 'echo named $(hostname)'"#,
        compile("launch/workers", Abi::Standard)
    );
    let expected = [
        "across 0 node0 step none",
        "across 1 node0 step none",
        "across 2 node1 step 0",
        "alone 0 node0 step none",
        "alone 1 node0 step none",
        "farm 0 node1 step 1",
        "farm 1 node1 step 1",
        "free 0 node0 step none",
        "named node1",
        "node0 node1",
        "node0 node1",
        "node0 node1",
        "node0 node1 node1",
    ];
    assert_eq!(slurm.batch("-N2 --ntasks-per-node=2", &script), expected);

    // Slurm sends this only to steps.
    let script = r#"rank='$SIG{USR1} = sub { print "saved"; exit }; open my $up, ">", $ENV{OMPI_COMM_WORLD_RANK}; sleep 30'
        mpirun perl -le "$rank" &
        timeout 30 sh -c 'until [ -e 0 ] && [ -e 1 ]; do sleep 0.05; done'
        scancel -s USR1 $SLURM_JOB_ID; wait $!"#;
    assert_eq!(slurm.batch("-N2 -n2", script), ["saved"; 2]);
}

#[test]
fn slurms_warning_reaches_a_job_on_one_host() {
    let Some(slurm) = Slurm::start(GROUP, 1) else { return };
    // scancel sends the signal as the controller would near the time limit.
    let script = |head: &str, signal: &str, seconds: u32, launch: &str| {
        format!(
            r#"{head}
            rank='$SIG{{{signal}}} = sub {{ sleep 1; print "saved"; exit }}; open my $up, ">", $ENV{{PMI_RANK}}; sleep 50'
            listens() {{ scontrol listpids $SLURM_JOB_ID.0 | awk 'NR > 1 {{ print "/proc/" $1 "/status" }}' |
                xargs -r grep -l '^SigBlk:.*[1-9a-f]' | xargs -r grep '^Name' | grep -q hawserd; }}
            (until [ -e 0 ] && [ -e 1 ] && listens 2>/dev/null || ((SECONDS > {seconds})); do sleep 0.2; done
                ((SECONDS > {seconds})) || scancel -s {signal} $SLURM_JOB_ID) &
            {launch} -q -n 2 perl -le "$rank" 2>/dev/null || echo status $?"#
        )
    };
    std::thread::scope(|scope| {
        let expect = |options: &'static str, script: String, lines: &'static [&'static str]| {
            let slurm = &slurm;
            scope.spawn(move || assert_eq!(slurm.batch(options, &script), lines, "{options} {script}"));
        };
        let (usr1, term) = ("#SBATCH --signal=USR1@60", "#SBATCH -J x --signal TERM@120");
        expect("-n2 -t 30 --gpus-per-task=1", script(usr1, "USR1", 16, "mpirun"), &["saved"; 2]);
        expect(
            "-n2 -t 30",
            script(term, "TERM", 16, "SRUN_OUTPUT=/dev/null mpirun"),
            &["saved", "saved", "status 143"],
        );
        let exec = script(
            usr1,
            "USR1",
            16,
            "(until [ $(grep -c saved log) = 2 ]; do sleep 0.1; done; echo 0 >status) & exec mpirun",
        );
        expect("-n2 -t 30", exec, &["saved"; 2]);
        // Nothing in the job shows this request.
        expect("-n2 -t 30 --signal=USR2@60", script("", "USR2", 16, "mpirun"), &["saved"; 2]);
        // With no time limit, only scancel can send one.
        expect("-n2", script("", "USR2", 40, "mpirun"), &["saved"; 2]);
        let runs = "for run in 1 2 3; do mpirun -n 1 sleep 2 & mpirun -n 1 sleep 1; wait; done; srun -n1 --mpi=none printenv SLURM_STEP_ID";
        expect("-n2 -t 30", runs.into(), &["1"]);
    });
}

#[test]
fn ranks_see_all_the_gpus_that_the_job_has_on_their_host() {
    let Some(slurm) = Slurm::start(GROUP, 3) else { return };
    let script = r#"scontrol -d show job $SLURM_JOB_ID | sed -n 's/^ *Nodes=\([^ ]*\).*GRES=gpu:\([0-9]\).*/\1 \2/p' |
            while read -r nodes gpus; do scontrol show hostnames "$nodes" | sed "s/$/ $gpus/"; done
        mpirun -N 1 sh -c 'echo $(hostname) $(echo $CUDA_VISIBLE_DEVICES | tr , " " | wc -w)'"#;
    for (options, gpus) in [
        ("-n7 --gpus-per-task=1", 7),
        ("-n9 --gpus-per-task=1", 9),
        ("-n3 --gpus=12", 12),
        ("-n3 --gres=gpu:2", 6),
    ] {
        // Each host is listed once by Slurm and once by its rank.
        let lines = slurm.batch(&format!("-N3 {options}"), script);
        assert!(lines.len() == 6 && lines.chunks(2).all(|pair| pair[0] == pair[1]), "{options}: {lines:?}");
        assert_eq!(lines.iter().map(|line| line[6..].parse::<u32>().unwrap()).sum::<u32>(), 2 * gpus);
    }
}

#[test]
fn signals_that_scancel_sends_to_every_process_are_the_ranks_to_act_on() {
    let Some(slurm) = Slurm::start(GROUP, 2) else { return };
    let script = r#"$| = 1; $SIG{$_} = sub { print "got $_[0]" } for qw(INT ALRM QUIT USR1);
        print "$ENV{SLURM_JOB_ID} ready"; select undef, undef, undef, 0.02 until -e 'stop'"#;
    let scratch = Scratch::default();
    let job = slurm.shell(&format!("{IN_ALLOCATION} mpirun perl -le \"$1\"")).arg(script);
    let mut job = job.directory(scratch.path()).start();
    job.expect("ready", 2);
    for signal in ["INT", "ALRM", "QUIT", "USR1"] {
        let number = job.stdout().split(' ').next().unwrap().to_owned();
        slurm.on(0, "scancel").args(["-s", signal, &number]).run().healthy();
        job.expect(&format!("got {signal}"), 2);
    }
    scratch.file("stop", "");
    job.wait_for_all().healthy();
}

#[test]
fn debians_lammps_runs_under_srun_after_hawser_env() {
    const INPUT: &str = "/usr/share/lammps/examples/melt/in.melt";
    let Some(slurm) = Slurm::start(GROUP, 1).filter(|_| have(GROUP, &["lmp", INPUT])) else { return };
    let job = slurm.shell(&format!("srun -Q --mpi=pmi2 -n2 lmp -in {INPUT} -log none"));
    let outcome = job.env("HAWSER_REPORT", "1").env("OMP_NUM_THREADS", "1").deadline(200).run();
    let words = outcome.succeeded().split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(words.contains(" 250 1.6645597 -4.7774327 0 -2.2812174 5.7526089 "), "{}", outcome.transcript);
    assert!(outcome.stderr.starts_with("hawser: 2 ranks on 1 host"), "{}", outcome.transcript);
}

#[test]
fn a_job_across_two_slurm_nodes_outlives_a_link_cut() {
    let Some(slurm) = Slurm::start(GROUP, 2) else { return };
    let sruns = PROTOCOLS.map(|protocol| format!("exec srun -Q -N2 -n2 --mpi={protocol}"));
    for launcher in sruns.into_iter().chain([format!("{IN_ALLOCATION} mpirun")]) {
        let scratch = Scratch::default();
        let job =
            slurm.shell(&format!("{launcher} \"$1\" 100 stop 2>&1")).arg(compile("soak", Abi::Standard));
        let mut job = job.env("UCX_NET_DEVICES", "data0,data1").directory(scratch.path()).start();
        job.expect("connected", 1);
        slurm.cluster.cut(1, "data0", Cut::Silent);
        job.expect("traffic moved to data1 (TCP). Nothing was lost", 1);
        scratch.file("stop", "");
        let outcome = job.wait_for_all();
        assert!(outcome.succeeded().contains("the job outlived 1 link event"), "{}", outcome.transcript);
        slurm.cluster.heal(1, "data0");
    }
}

#[test]
fn each_way_of_ending_a_job_in_an_allocation_gives_its_cause_and_leaves_nothing() {
    let Some(slurm) = Slurm::start(GROUP, 2) else { return };
    // The shell outlasts the allocation's own signals, and gives the job's number and mpirun's process.
    let start = |options: &str| {
        let script = format!("trap '' HUP TERM; echo $SLURM_JOB_ID $$; exec mpirun {options} \"$0\" hang");
        let job = slurm.shell(&format!("{IN_ALLOCATION} bash -c \"$1\" \"$2\"")).arg(script);
        let job = job.arg(compile("launch/mishap", Abi::Standard)).env("HAWSER_PATIENCE", "2").start();
        job.expect("ready", 2);
        job
    };
    let numbers = |job: &Running| Vec::from_iter(job.stdout().split_whitespace().take(2).map(String::from));

    let mut job = start("");
    kill_process(Pid::from_raw(numbers(&job)[1].parse().unwrap()).unwrap(), Signal::INT).unwrap();
    job.wait_for_all().failed(130, &["SIGINT"]);

    start("--timeout 5").wait_for_all().failed(110, &["time limit of 5 s"]);

    let mut job = start("");
    slurm.on(0, "scancel").arg(&numbers(&job)[0]).run().healthy();
    let outcome = job.wait_for_all();
    assert!(outcome.status != 0 && outcome.survivors == 0, "{}", outcome.transcript);
    assert!(
        outcome.stderr.contains("hawser: ") && outcome.stderr.contains("scancel"),
        "{}",
        outcome.transcript
    );

    // What scancel amounts to when it reaches a rank first.
    let first = slurm.shell(&format!("{IN_ALLOCATION} mpirun -n 1 sh -c 'kill $$'"));
    first.start().wait_for_all().failed(143, &["rank 0", "SIGTERM", "scancel"]);

    let mut job = start("");
    hawser_tests::NETWORKS.iter().for_each(|network| slurm.cluster.cut(1, network, Cut::Silent));
    job.wait_for_all().failed(1, &["node1", "HAWSER_PATIENCE"]);
}

#[test]
fn under_srun_the_ranks_themselves_end_the_job_when_one_is_gone() {
    let Some(slurm) = Slurm::start(GROUP, 2) else { return };
    for (nodes, mishap, cause) in
        [("-N1", "kill", "rank 1"), ("-N2", "exit-0", "rank 1"), ("-N2", "abort", "MPI_Abort")]
    {
        let job = slurm
            .on(0, "srun")
            .args([nodes, "-n2", "--mpi=pmi2"])
            .arg(compile("launch/mishap", Abi::Standard));
        let outcome = job.arg(mishap).start().wait_for_all();
        assert!(outcome.status != 0 && outcome.survivors == 0, "{}", outcome.transcript);
        let ours = Vec::from_iter(outcome.stderr.lines().filter(|line| line.starts_with("hawser: ")));
        assert!(ours.len() == 1 && ours[0].contains(cause), "{}", outcome.transcript);
    }
}

#[test]
fn under_srun_a_task_that_exits_before_init_ends_the_job_and_a_late_one_does_not() {
    let Some(slurm) = Slurm::start(GROUP, 2) else { return };
    let start = |nodes, protocol, instead: &str| {
        let script = format!("[ $SLURM_PROCID = 1 ] && {instead}; exec \"$0\"");
        slurm
            .on(0, "srun")
            .args(["-Q", nodes, "-n2", "--mpi", protocol, "sh", "-c", &script])
            .arg(hello())
            .start()
    };
    let mut late = start("-N2", "pmi2", "sleep 10");
    for mut job in
        [start("-N1", "pmi2", "exit 0"), start("-N2", "pmi2", "exit 3"), start("-N2", "pmix", "exit 0")]
    {
        let outcome = job.wait_for_all();
        assert_ne!(outcome.status, 0, "{}", outcome.transcript);
        outcome.failed(outcome.status, &["rank 1 exited without calling MPI_Init"]);
    }
    late.wait_for_all().healthy();
}

#[test]
fn a_task_that_exits_before_init_ends_the_job_under_hydra_and_without_slurms_commands_too() {
    let Some(slurm) = Slurm::start(GROUP, 1) else { return };
    let mut launchers = vec![slurm.on(0, "srun").args(["-Q", "-n3", "--mpi=pmi2"])];
    launchers.extend(
        have("other launchers", &["mpirun.mpich"])
            .then(|| slurm.cluster.on(0, "mpirun.mpich").args(["-n", "3"])),
    );
    let script = r#"[ $PMI_RANK = 1 ] && exit; PATH=/nowhere exec "$0""#;
    for mut job in
        Vec::from_iter(launchers.into_iter().map(|job| job.args(["sh", "-c", script]).arg(hello()).start()))
    {
        let outcome = job.wait_for_all();
        assert_ne!(outcome.status, 0, "{}", outcome.transcript);
        outcome.failed(outcome.status, &["a rank on node0 exited without calling MPI_Init"]);
    }
}

#[test]
fn under_hydra_the_wait_for_a_host_whose_tasks_have_all_exited_has_a_limit() {
    let Some(cluster) = Cluster::new("other launchers", 1) else { return };
    if have("other launchers", &["mpirun.mpich"]) {
        let job = cluster.on(0, "mpirun.mpich").args(["-launcher", "fork", "-hosts", "node0:2,127.0.0.1:2"]);
        let job = job.args([
            "-localhost",
            "127.0.0.1",
            "-n",
            "4",
            "sh",
            "-c",
            r#"[ $PMI_RANK -lt 2 ] || exit 0; exec "$0""#,
        ]);
        let outcome = job.arg(hello()).env("HAWSER_PATIENCE", "3").start().wait_for_all();
        assert_ne!(outcome.status, 0, "{}", outcome.transcript);
        outcome.failed(outcome.status, &["not started in 3 s", "exited without calling MPI_Init"]);
    }
}

#[test]
fn under_pmi_and_pmix_a_session_waits_for_no_rank_that_it_does_not_use() {
    let Some(slurm) = Slurm::start(GROUP, 2) else { return };
    let srun = |options: &str| slurm.on(0, "srun").args(["-Q", "-n3"]).args(options.split(' '));
    // Ranks 1 and 2 talk before rank 0 starts. Across hosts that takes PMIx.
    let mut jobs = vec![
        ("late", srun("--mpi=pmix -N2 -m cyclic")),
        ("world", srun("--mpi=pmix -N2 -m cyclic")),
        ("world", srun("--mpi=pmix -N1").env("HAWSER_TRANSPORTS", "tcp")),
        ("late", srun("--mpi=pmi2 -N1")),
        ("world", srun("--mpi=pmi2 -N1")),
    ];
    if have("other launchers", &["mpirun.mpich", "mpirun.openmpi"]) {
        let open_mpi =
            slurm.cluster.on(0, "mpirun.openmpi").args(["--allow-run-as-root", "--oversubscribe", "-q"]);
        jobs.push(("world", open_mpi.args(["-n", "3"]).env("HAWSER_TRANSPORTS", "tcp")));
        jobs.push(("world", slurm.cluster.on(0, "mpirun.mpich").args(["-n", "3"])));
    }
    for (how, job) in jobs {
        let scratch = Scratch::default();
        let job = job.arg(compile("engine/latecomer", Abi::Standard)).arg(scratch.path().join("result"));
        assert_eq!(job.arg(how).start().wait_for_all().healthy(), "passed\n");
    }
}

#[test]
fn hawser_env_changes_nothing_twice_and_leaves_other_programs_alone() {
    let line = r#"eval "$("$0" env)"; once=$(env); eval "$(hawser env)"; [ "$once" = "$(env)" ] && command -v mpirun &&
        python3 -c 'import ssl, sqlite3; print("fine")' && echo $OMPI_MCA_pml"#;
    let shell =
        Job::new("bash").args(["-c", line]).arg(prefix().join("bin/hawser")).env("OMPI_MCA_pml", "ucx");
    assert_eq!(
        shell.run().healthy(),
        format!("{}/bin/mpirun\nfine\nreplaced_by_hawser.ucx\n", prefix().display())
    );
    if have("module files", &["modulecmd"]) {
        let scratch = Scratch::default();
        let line = r#""$0" env --module >hawser; eval "$(modulecmd bash load ./hawser)"; "$1""#;
        let shell =
            Job::new("bash").args(["-c", line]).arg(prefix().join("bin/hawser")).directory(scratch.path());
        assert_eq!(
            shell.arg(compile("launch/hello", Abi::OpenMpi)).run().healthy(),
            "0 of 1, sum 0, on Hawser\n"
        );
    }
}

#[test]
fn a_job_starts_on_64_hosts_as_a_tree() {
    let Some(cluster) = Cluster::new("a job on 64 hosts", 64) else { return };
    let job = cluster.mpirun(1).args(["-x", "HAWSER_DEVICES=data0"]).arg(hello()).deadline(120).run();
    assert_eq!(job.healthy().matches(" of 64, sum 2016, on Hawser").count(), 64);
}
