//! Jobs on several hosts, all of them this machine behind a script that stands in for ssh.

use hawser_tests::{Abi, Job, Scratch, compile, tool};

fn across(scratch: &Scratch) -> Job {
    tool("mpirun").args(["--oversubscribe", "--agent"]).arg(scratch.agent())
}

const WHERE: [&str; 3] = ["sh", "-c", "echo $OMPI_COMM_WORLD_RANK $HOST $OMPI_COMM_WORLD_LOCAL_RANK"];

#[test]
fn ranks_fill_the_slots_of_a_list_or_a_file() {
    let scratch = Scratch::default();
    let file = scratch.file("hosts", "\u{feff}# rack 1\r\na slots=2\r\n\r\nb\r\nb\r\n");
    let expected = ["0 a 0", "1 a 1", "2 b 0", "3 b 1"];
    assert_eq!(across(&scratch).arg("--hostfile").arg(file).args(WHERE).run().sorted_lines(), expected);
    assert_eq!(across(&scratch).args(["-H", "a,b:2,a"]).args(WHERE).run().sorted_lines(), expected);
    assert_eq!(across(&scratch).args(["-H", "a,b", "-n", "4"]).args(WHERE).run().sorted_lines(), expected);
}

#[test]
fn ssh_is_taken_from_the_path_unless_an_mca_parameter_names_another_agent() {
    let scratch = Scratch::default();
    scratch.script("ssh", &format!("exec {:?} \"ssh-$1\" \"$2\"", scratch.agent()));
    let path = format!("{}:/usr/bin:/bin", scratch.path().display());
    let job = || tool("mpirun").env("PATH", &path).args(["-H", "a,localhost"]);
    assert_eq!(job().args(WHERE).run().sorted_lines(), ["0 ssh-a 0", "1 0"]);
    assert_eq!(
        job().args(["--mca", "plm_rsh_agent", "agent"]).args(WHERE).run().sorted_lines(),
        ["0 a 0", "1 0"]
    );
}

#[test]
fn settings_directory_arguments_and_input_reach_a_remote_rank_as_they_are() {
    let scratch = Scratch::default();
    let text = "a  'b' \"c\" $(echo d) `e` ; *\nf";
    let script = r#"printf '%s|' "$1" "$GIVEN" "$NAMED" "$HAWSER_REPORT" "$PRIVATE" "$(pwd -P)" "$(cat)""#;
    let job = across(&scratch).args([
        "-H",
        "a",
        "-x",
        &format!("GIVEN={text}"),
        "-x",
        "NAMED",
        "sh",
        "-c",
        script,
        "sh",
        text,
    ]);
    let job = job.env("NAMED", text).env("HAWSER_REPORT", "0").env("PRIVATE", "1").directory(scratch.path());
    let directory = scratch.path().canonicalize().unwrap();
    assert_eq!(
        job.input(text).run().healthy(),
        format!("{text}|{text}|{text}|0||{}|{text}|", directory.display())
    );
}

#[test]
fn a_failed_start_names_the_host_and_the_remote_error() {
    let scratch = Scratch::default();
    let body = format!(
        "[ $1 = b ] || exec {:?} \"$@\"\necho 'b: Connection refused' >&2; exit 255",
        scratch.agent()
    );
    let job = || tool("mpirun").arg("--agent").arg(scratch.script("flaky", &body)).args(["-H", "a,b"]);
    let outcome = job().args(["echo", "started"]).run();
    outcome.failed(1, &["daemon on b", "255", "Connection refused"]);
    assert_eq!(outcome.stdout, "");
    assert_eq!(job().args(["-n", "1", "echo", "started"]).run().healthy(), "started\n", "b is not needed");
    tool("mpirun")
        .args(["--agent", "no-such-agent", "-H", "a", "true"])
        .run()
        .failed(1, &["on a", "no-such-agent"]);
}

#[test]
fn mpirun_waits_for_an_agent_that_is_slow_to_log_out() {
    let scratch = Scratch::default();
    let slow = scratch.script("slow", &format!("{:?} \"$@\"; sleep 1.3; exit", scratch.agent()));
    tool("mpirun").arg("--agent").arg(slow).args(["-H", "a", "sleep", "0.2"]).run().healthy();
}

#[test]
fn an_mpi_job_spans_hosts() {
    let scratch = Scratch::default();
    for abi in Abi::available() {
        let outcome =
            across(&scratch).args(["-H", "a:2,localhost,b"]).arg(compile("launch/hello", abi)).run();
        assert_eq!(outcome.sorted_lines(), [0, 1, 2, 3].map(|rank| format!("{rank} of 4, sum 6, on Hawser")));
    }
}

#[test]
fn a_remote_crash_names_its_host() {
    let scratch = Scratch::default();
    let job = across(&scratch).args(["-H", "a,b,c"]).arg(compile("launch/mishap", Abi::Standard));
    job.arg("crash").run().failed(139, &["rank 1 on b:", "SIGSEGV"]);
}
