//! What a rank asks of its launcher. Some tests start themselves again as the ranks of a job.

use std::io::{Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::time::Duration;

use hawser_boot::wire::{self, Reply, Request, TICKET_VARIABLE, Ticket};
use hawser_boot::{BootError, Launcher, MAX_VALUE_BYTES};
use hawser_tests::{Abi, Job, Scratch, compile, mpirun, tool, wait_until};

const TWO_RANKS: [&str; 2] = ["0 of 2, sum 1, on Hawser", "1 of 2, sum 1, on Hawser"];
const ALONE: &str = "0 of 1, sum 0, on Hawser";

fn hello() -> std::path::PathBuf {
    compile("launch/hello", Abi::Standard)
}

#[test]
fn values_cross_hosts_even_while_another_thread_sits_in_a_fence() {
    if std::env::var_os(TICKET_VARIABLE).is_none() {
        let (scratch, thread) = (Scratch::default(), std::thread::current());
        let job = tool("mpirun")
            .args(["--oversubscribe", "-H", "a:2,b", "--agent"])
            .arg(scratch.agent())
            .directory(scratch.path());
        let outcome =
            job.arg(std::env::current_exe().unwrap()).args(["--exact", thread.name().unwrap()]).run();
        return assert_eq!(outcome.healthy().matches("1 passed").count(), 3);
    }
    let launcher = Launcher::connect().unwrap();
    let me = launcher.rank();
    assert_eq!([0, 1, 2].map(|rank| launcher.node_of(rank)), [0, 0, 1]);
    let expected: (&str, &[u32]) = if me < 2 { ("a", &[0, 1]) } else { ("b", &[2]) };
    assert_eq!((launcher.host_name(), launcher.local_ranks()), expected);
    launcher.put("big", &vec![me as u8; MAX_VALUE_BYTES]).unwrap();
    launcher.fence().unwrap();
    let read_all = || {
        (0..3).for_each(|rank| {
            assert_eq!(launcher.get(rank, "big").unwrap(), vec![rank as u8; MAX_VALUE_BYTES])
        })
    };
    let has_read = std::path::Path::new("rank 0 has read");
    std::thread::scope(|threads| {
        if me > 0 {
            // This keeps the second fence shut.
            assert!(wait_until(Duration::from_secs(30), || has_read.exists()));
        }
        threads.spawn(|| launcher.fence().unwrap());
        std::thread::sleep(Duration::from_millis(100));
        read_all();
        std::fs::write(has_read, "").unwrap();
    });
    assert!(matches!(launcher.get(1, "absent"), Err(BootError::NoSuchKey { .. })));
    launcher.finalize().unwrap();
}

#[test]
fn strangers_at_the_daemons_socket_harm_nothing() {
    let scratch = Scratch::default();
    let script =
        format!("echo ticket $HAWSER_TICKET; until [ -e go ]; do sleep 0.02; done; exec {:?}", hello());
    let mut job = mpirun(1).args(["sh", "-c", &script]).directory(scratch.path()).start();
    job.expect("\n", 1);
    let ticket = Ticket::parse(job.stdout().trim().strip_prefix("ticket ").unwrap()).unwrap();
    let say = |bytes: &[u8]| {
        let mut socket =
            UnixStream::connect_addr(&SocketAddr::from_abstract_name(&ticket.socket).unwrap()).unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
        socket.write_all(bytes).unwrap();
        socket
    };
    let _silent: Vec<UnixStream> = (0..100).map(|_| say(b"")).collect();
    let abort = wire::frame(&Request::Abort { status: 3, cause: "not a rank".into() });
    let _noisy =
        [&b"GET / HTTP/1.0\r\n\r\n"[..], &[2, 0, 0, 0, 255, 255], &abort, &wire::frame(&Request::ForeignMpi)]
            .map(say);
    for ticket in [None, Some(Ticket { secret: ticket.secret ^ 1, ..ticket.clone() })] {
        let mut reply = Vec::new();
        say(&wire::frame(&Request::Hello { version: wire::VERSION, ticket }))
            .read_to_end(&mut reply)
            .unwrap();
        assert!(matches!(wire::decode(&reply[wire::HEADER_BYTES..]), Ok(Reply::Refused(_))));
    }
    scratch.file("go", "");
    assert_eq!(job.wait().healthy().lines().last(), Some(ALONE));
}

#[test]
fn a_program_without_a_launcher_is_a_job_of_one_rank() {
    assert_eq!(Job::new(hello()).run().sorted_lines(), [ALONE]);
}

#[test]
fn a_task_of_a_foreign_launcher_never_runs_alone() {
    let sizes =
        ["PMI_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE", "FLUX_JOB_SIZE"];
    for variable in sizes {
        assert_eq!(Job::new(hello()).env(variable, "1").run().sorted_lines(), [ALONE]);
    }
    for variable in sizes.into_iter().chain(["PALS_RANKID", "PALS_LOCAL_SIZE", "ALPS_APP_PE", "PMI_ID"]) {
        let outcome = Job::new(hello()).env(variable, "2").run();
        assert!(outcome.status != 0 && outcome.stdout.is_empty(), "{}", outcome.transcript);
        assert!(outcome.stderr.contains("no way to find each other; "), "{}", outcome.transcript);
    }
}

#[test]
fn a_rank_joins_from_behind_a_script_that_closes_descriptors_or_clears_the_environment() {
    let close_all =
        r#"for fd in /proc/$$/fd/*; do fd=${fd##*/}; [ $fd -gt 2 ] && eval "exec $fd>&-"; done; "$0"; true"#;
    assert_eq!(mpirun(2).args(["bash", "-c", close_all]).arg(hello()).run().sorted_lines(), TWO_RANKS);
    // The last lets only PMI's own variables through, as some containers do.
    for clear in
        [&["env", "-i"][..], &["env", "-i", "HAWSER_SWAP=0"], &["env", "-uHAWSER_TICKET", "-uPMI_HAWSER"]]
    {
        assert_eq!(mpirun(2).args(clear).arg(hello()).run().sorted_lines(), TWO_RANKS);
    }
}

#[test]
fn a_script_can_run_two_mpi_programs_in_turn() {
    let outcome = mpirun(2).args(["sh", "-c", r#""$0" && "$0""#]).arg(hello()).run();
    assert_eq!(outcome.sorted_lines(), [TWO_RANKS[0], TWO_RANKS[0], TWO_RANKS[1], TWO_RANKS[1]]);
}

#[test]
fn a_program_that_a_rank_starts_is_a_job_of_its_own() {
    let outcome = mpirun(2).arg(hello()).arg(format!("{:?}", hello())).run();
    assert_eq!(outcome.sorted_lines(), [ALONE, TWO_RANKS[0], TWO_RANKS[1]]);
}
