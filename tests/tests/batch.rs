//! Jobs under make-believe PBS, LSF and Grid Engine, through agents that carry no streams, and spawned into free slots.
//! Every host is this machine, and knows its name as `$HOST`.

use std::fs;

use hawser_tests::{Abi, Job, Scratch, compile, compile_with, tool};

const WHERE: [&str; 3] = ["sh", "-c", "echo $OMPI_COMM_WORLD_RANK ${HOST-here} $CASE $CUDA_VISIBLE_DEVICES"];
/// The bare environment of a task that a batch system starts on host `$host`, where the job has GPU 7.
const TASK: &str =
    r#"env -i HOST="$host" CUDA_VISIBLE_DEVICES=7 PATH=/usr/bin:/bin TEST_JOB_MARK="$TEST_JOB_MARK""#;

/// A site that forbids ssh, and has the commands in `scratch`.
fn at_site(scratch: &Scratch) -> Job {
    scratch.script("ssh", "echo 'ssh is forbidden' >&2; exit 255");
    let job = tool("mpirun").env("PATH", format!("{}:/usr/bin:/bin", scratch.path().display()));
    job.env("HOME", scratch.path()).directory(scratch.path()).arg("--oversubscribe")
}

fn leftovers(scratch: &Scratch) -> usize {
    let is_ours = |entry: &fs::DirEntry| entry.file_name().to_string_lossy().starts_with(".hawser");
    fs::read_dir(scratch.path()).unwrap().flatten().filter(is_ours).count()
}

#[test]
fn each_batch_system_starts_the_daemons_itself_and_ranks_get_the_jobs_environment() {
    let scratch = Scratch::default();
    // As the real ones: no shell and no streams; a shell and both; and a refusal to start a new job.
    scratch.script("pbs_tmrsh", &format!("host=$1; shift; exec {TASK} \"$@\" </dev/null &>/dev/null"));
    scratch.script("blaunch", &format!("host=$1; shift; exec {TASK} sh -c \"$*\""));
    fs::create_dir_all(scratch.path().join("bin/lx")).unwrap();
    scratch.script(
        "bin/lx/qrsh",
        &format!("[ $1 = -inherit ] && host=$2 && shift 2 && exec {TASK} sh -c \"$*\""),
    );
    let nodes = scratch.file("nodes", "a\na\nlocalhost\nb\n");
    let queues =
        scratch.file("queues", "a 2 all.q@a UNDEFINED\nlocalhost 1 all.q@here 0,0:0,1\nb 1 all.q@b <NULL>\n");
    let grid_engine =
        || at_site(&scratch).env("SGE_ROOT", scratch.path()).env("ARC", "lx").env("PE_HOSTFILE", &queues);
    for job in [
        at_site(&scratch).env("PBS_NODEFILE", &nodes),
        at_site(&scratch).env("LSB_DJOB_HOSTFILE", &nodes),
        at_site(&scratch).env("LSB_MCPU_HOSTS", "a 2 localhost 1 b 1"),
        grid_engine(),
    ] {
        let outcome = job.env("CASE", "wing").env("CUDA_VISIBLE_DEVICES", "0").args(WHERE).run();
        assert_eq!(outcome.sorted_lines(), ["0 here wing 0", "1 a wing 7", "2 a wing 7", "3 b wing 7"]);
        assert_eq!(leftovers(&scratch), 0);
    }
    let hello =
        grid_engine().arg("-machinefile").arg(&queues).arg(compile("launch/hello", Abi::Standard)).run();
    assert_eq!(hello.healthy().matches(" of 4, sum 6, on Hawser").count(), 4);
    grid_engine().args(["--mca", "plm_rsh_disable_qrsh", "1", "true"]).run().failed(1, &["ssh is forbidden"]);
    at_site(&scratch)
        .env("PBS_NODEFILE", &nodes)
        .args(["-launcher", "ssh", "true"])
        .run()
        .failed(1, &["ssh is forbidden"]);
    scratch.script("pbs_tmrsh", "echo 'not a node in job' >&2; exit 255");
    at_site(&scratch)
        .env("PBS_NODEFILE", &nodes)
        .arg("true")
        .run()
        .failed(1, &["pbs_tmrsh", "not a node in job"]);
}

#[test]
fn an_agent_need_carry_no_stream_and_never_sees_the_secret() {
    let scratch = Scratch::default();
    // It keeps its arguments, and the invitation's mode and bytes.
    let spy = r#"echo "$*" >>arguments; host=$1; shift
        for file in .hawser-*; do [ -e "$file" ] && stat -c %a "$file" >>modes && cp "$file" invitation; done"#;
    for streams in
        ["</dev/null >>job.out", "</dev/null", "</dev/null &>/dev/null &", ">>job.out", "&>/dev/null"]
    {
        let agent = scratch.script("mute", &format!("{spy}\n{TASK} sh -c \"$*\" {streams}"));
        let job = at_site(&scratch).env("HAWSER_FAN_OUT", "2").arg("--agent").arg(agent);
        let outcome = job
            .args(["-H", "a,b,c", "sh", "-c", "echo $HOST $(cat)"])
            .input("typed")
            .deadline(18)
            .start()
            .wait_for_all();
        assert_eq!(outcome.sorted_lines(), ["a typed", "b", "c"], "{streams}");
        assert_eq!(leftovers(&scratch), 0);
    }
    let read = |name| fs::read(scratch.path().join(name)).unwrap();
    assert!(read("modes").chunks(4).all(|mode| mode == b"600\n"));
    // After the version's frame comes the invitation's, which starts with the secret.
    let (invitation, arguments) =
        (read("invitation"), String::from_utf8_lossy(&read("arguments")).into_owned());
    let secret = &invitation[8 + invitation[0] as usize..][..8];
    assert!(
        !arguments.contains(&String::from_iter(secret.iter().map(|byte| format!("{byte:02x}")))),
        "{arguments}"
    );
}

#[test]
fn a_tree_of_agents_that_swallow_their_output_does_not_hang() {
    let scratch = Scratch::default();
    // The daemon sees a pipe, as under `ssh HOST COMMAND >/dev/null`.
    let body = format!("set -o pipefail; host=$1; shift; {TASK} sh -c \"$*\" | cat >/dev/null");
    let job = at_site(&scratch).env("HAWSER_FAN_OUT", "2").arg("--agent").arg(scratch.script("mute", &body));
    let outcome = job.args(["-H", "a,b,c"]).args(WHERE).deadline(60).start().wait_for_all();
    assert_eq!(outcome.sorted_lines(), ["0 a 7", "1 b 7", "2 c 7"]);
}

#[test]
fn a_daemon_takes_no_invitation_but_its_own_mpiruns() {
    let scratch = Scratch::default();
    let job = |first: &str, streams: &str| {
        let each = format!("for file in .hawser-*; do {first}; done");
        scratch.script("blaunch", &format!("{each}\nhost=$1; shift; exec {TASK} sh -c \"$*\" {streams}"));
        at_site(&scratch).env("LSB_MCPU_HOSTS", "a 1").args(WHERE).run()
    };
    // On a host that does not share the folder, the name may be another file's.
    assert_eq!(job("cp $file earlier", "</dev/null").sorted_lines(), ["0 a 7"]);
    for other in ["cp earlier $file", "rm $file; mkfifo $file", "ln -sf /dev/zero $file"] {
        assert_eq!(job(other, "").sorted_lines(), ["0 a 7"], "{other}");
    }
}

#[test]
fn lsfs_affinity_file_gives_the_slots_and_the_cpus() {
    let scratch = Scratch::default();
    scratch.script("blaunch", &format!("host=$1; shift; exec {TASK} sh -c \"$*\""));
    let mask = rustix::thread::sched_getaffinity(None).unwrap();
    let cpus = Vec::from_iter((0..rustix::thread::CpuSet::MAX_CPU).filter(|cpu| mask.is_set(*cpu)));
    let (first, last) = (cpus[0], cpus[cpus.len() - 1]);
    let run = |text: String| {
        let job = at_site(&scratch).env("LSB_MCPU_HOSTS", "a 2 b 2");
        let job = job.env("LSB_AFFINITY_HOSTFILE", scratch.file("affinity", text));
        let script = "echo $HOST $(sed -n 's/^Cpus_allowed_list:.//p' /proc/self/status)";
        job.args(["sh", "-c", script]).run().sorted_lines().join(",")
    };
    assert_eq!(run(format!("a {last} 0 1\nb {first}\n")), format!("a {last},b {first}"));
    for unbound in ["", "a\na\nb\nb\n"] {
        assert_eq!(run(unbound.into()).matches("b ").count(), 2);
    }
}

#[test]
fn flux_gives_the_hosts_and_starts_the_daemons() {
    let scratch = Scratch::default();
    let resources = r#"{"version": 1, "execution": {"nodelist": ["n[0-1]", "localhost"], "R_lite": [
        {"rank": "1", "children": {"core": "0,4", "gpu": "0"}}, {"rank": "0,2", "children": {"core": "3"}}]}}"#;
    let body = format!(
        "[ \"$*\" = 'kvs get resource.R' ] && exec cat resources
        [ \"$1 $2\" = 'exec -r' ] && host=broker$3 && shift 3 && exec {TASK} \"$@\""
    );
    scratch.script("flux", &body);
    let job = || at_site(&scratch).env("FLUX_URI", "local:///nowhere").env("CASE", "wing");
    job().args(["-n", "1", "true"]).run().failed(0, &["Flux does not tell its hosts"]);
    scratch.file("resources", resources);
    // As when Flux runs within another system's job.
    let outcome = job().env("LSB_MCPU_HOSTS", "a 1").args(WHERE).run();
    assert_eq!(
        outcome.sorted_lines(),
        ["0 here wing", "1 broker0 wing 7", "2 broker1 wing 7", "3 broker1 wing 7"]
    );
    let in_task = job().env("FLUX_JOB_ID", "f1").args(["-n", "2"]).args(WHERE).run();
    assert_eq!(in_task.sorted_lines(), ["0 here wing", "1 here wing"]);
}

#[test]
fn a_script_gets_the_environment_unless_it_was_written_for_open_mpi() {
    let scratch = Scratch::default();
    let file = scratch.file("nodes", "a\nb\n");
    let run = |options: &[&str], last_line: &str| {
        let wrapper = scratch.script("wrapper", &format!("echo $HOST $CASE\n{last_line} >/dev/null"));
        let job = tool("mpiexec").env("CASE", "wing").env("BIN", scratch.path());
        let job = job.args(["-q", "-n", "2", "--agent"]).arg(scratch.agent()).arg("-machinefile").arg(&file);
        job.args(options).arg(wrapper).run().sorted_lines().join(",")
    };
    let link =
        |abi, name| std::os::unix::fs::symlink(compile("launch/hello", abi), scratch.path().join(name));
    assert_eq!(run(&[], "true").matches("wing").count(), 2);
    assert_eq!(run(&["-x", "A=b"], "true").matches("wing").count(), 0);
    link(Abi::Standard, "ours").unwrap();
    assert_eq!(run(&[], "$(dirname $0)/ours").matches("wing").count(), 0);
    if Abi::Mpich.is_available() {
        link(Abi::Mpich, "theirs").unwrap();
        for line in ["exec \"${BIN}/theirs\"", "cd $(dirname $0); ./theirs", "app=$BIN/theirs; $app"] {
            assert_eq!(run(&[], line), "a wing,b wing", "{line}");
        }
        assert_eq!(run(&["sh", "-c", "$0; exec $BIN/theirs >/dev/null"], "true"), "a wing,b wing");
    }
}

#[test]
fn without_a_shared_folder_the_invitation_goes_by_the_agents_input_or_the_start_fails_with_the_cure() {
    let scratch = Scratch::default();
    let job = |streams| {
        scratch.script(
            "blaunch",
            &format!("rm -f .hawser-*; host=$1; shift; exec {TASK} sh -c \"$*\" {streams}"),
        );
        at_site(&scratch).env("LSB_MCPU_HOSTS", "a 1").args(WHERE).run()
    };
    assert_eq!(job(">/dev/null").sorted_lines(), ["0 a 7"]);
    job("</dev/null").failed(1, &["daemon on a", "a directory that all hosts share"]);
}

#[test]
fn a_program_for_mpich_gets_hydras_defaults() {
    let scratch = Scratch::default();
    let file = scratch.file("nodes", "a\nb\na\n");
    let report = scratch.script("report", "echo $OMPI_COMM_WORLD_RANK $HOST $CASE; exec \"$@\" >/dev/null");
    let job = || tool("mpiexec").env("CASE", "wing").args(["-q", "--agent"]).arg(scratch.agent());
    let run = |job: Job, abi| {
        job.args(["-n", "4"]).arg(&report).arg(compile("launch/hello", abi)).run().sorted_lines().join(",")
    };
    assert_eq!(run(job().arg("-machinefile").arg(&file), Abi::Standard).matches("wing").count(), 0);
    if Abi::Mpich.is_available() {
        let dealt = "0 a wing,1 b wing,2 a wing,3 a wing";
        assert_eq!(run(job().arg("-machinefile").arg(&file), Abi::Mpich), dealt);
        assert_eq!(run(job().env("HYDRA_HOST_FILE", &file), Abi::Mpich), dealt);
        assert_eq!(run(job().args(["-genvnone", "-host", "a,b"]), Abi::Mpich), "0 a,1 b,2 a,3 b");
        assert_eq!(run(job().args(["-H", "a,b"]), Abi::Mpich), "0 a wing,1 a wing,2 b wing,3 b wing");
        // One that needs MPICH only through a library of its own.
        let library = compile_with("launch/hello", Abi::Mpich, &["-shared", "-fPIC"]);
        let (folder, indirect) = (library.parent().unwrap(), scratch.path().join("indirect"));
        let linker = Job::new("cc").arg("-o").arg(&indirect).arg("-L").arg(folder).arg("-l:hello");
        linker.args(["-Xlinker", "-rpath", "-Xlinker"]).arg(folder).run().healthy();
        let outcome = job().args(["-n", "2", "-host", "a,b"]).arg(&report).arg(indirect).run();
        assert_eq!(outcome.sorted_lines(), ["0 a wing", "1 b wing"]);
    }
    let job = job().args(["-hosts", "a", "-envnone"]).args(WHERE).args([":", "-n", "1"]).args(WHERE);
    assert_eq!(job.run().sorted_lines(), ["0 a", "1 a wing"]);
}

#[test]
fn a_host_files_user_and_port_go_to_the_login() {
    let scratch = Scratch::default();
    let agent = scratch
        .script("login", &format!("[ \"$1 $2\" = '-p 2222' ] && exec {:?} \"$3\" \"$4\"", scratch.agent()));
    let file = scratch.file("nodes", "a slots=1 username=me port=2222 ifhn=a-ib\n");
    let outcome = tool("mpirun").arg("--agent").arg(agent).arg("--hostfile").arg(file).args(WHERE).run();
    outcome.failed(0, &["ignored: ifhn="]);
    assert_eq!(outcome.stdout, "0 me@a\n");
}

#[test]
fn spawned_jobs_fill_the_free_slots() {
    let (scratch, workers) = (Scratch::default(), compile("launch/workers", Abi::Standard));
    let placed = |ranks, steps: &str| {
        let job =
            tool("mpirun").args(["-q", "-n", ranks, "-H", "a:2,b:2,c:1", "--agent"]).arg(scratch.agent());
        job.arg(&workers).args(steps.split(' ')).run().healthy().trim_end().replace('\n', ", ")
    };
    assert_eq!(placed("1", "1 2 1"), "a, b b, c");
    assert_eq!(placed("1", "4 - 4"), "a b b c, a b b c");
    assert_eq!(placed("1", "+2 1"), "a b b, c");
    assert_eq!(placed("1", "1@b 3"), "b, a b c");
    assert_eq!(placed("2", "2 1"), "b b, c");

    let job = tool("mpirun").args(["-n", "1", "-H", "localhost:2,b", "--agent"]).arg(scratch.agent());
    let job = job.env("SHOWN", hawser_boot::wire::SLOTS_VARIABLE).arg(&workers).arg("1");
    assert!(!job.run().healthy().contains("secret"));

    // A program that no launcher has started has the allocation's.
    let alone = Job::new(&workers).env("HOST", "here").env("HAWSER_AGENT", scratch.agent());
    let alone = alone.env("PBS_NODEFILE", scratch.file("nodes", "a\nlocalhost\nlocalhost\nb\n"));
    assert_eq!(alone.args(["2", "1"]).run().healthy(), "here a\nb\n");
}

#[test]
fn the_initial_error_handler_is_checked_and_given_to_the_ranks() {
    const SETTING: &str = "HAWSER_INITIAL_ERRHANDLER";
    for (line, handler) in [
        ("--initial-errhandler MPI_ERRORS_RETURN", "mpi_errors_return\n"),
        ("-initial-errhandler abort", "mpi_errors_abort\n"),
        ("-mpi_initial_errhandler mpi_errors_are_fatal", "mpi_errors_are_fatal\n"),
    ] {
        assert_eq!(
            tool("mpirun").args(line.split(' ')).args(["-n", "1", "printenv", SETTING]).run().healthy(),
            handler
        );
    }
    let spawning = |handler| {
        let job = tool("mpirun").args(["-n", "1"]).env("HANDLER", handler).env("SHOWN", SETTING);
        job.arg(compile("launch/workers", Abi::Standard)).arg("1").run()
    };
    assert_eq!(spawning("mpi_errors_return").healthy(), "mpi_errors_return\n");
    let refused = spawning("ignore");
    assert!(refused.status != 0 && refused.stderr.contains("not \"ignore\""), "{}", refused.transcript);
}
