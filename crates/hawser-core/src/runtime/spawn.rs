//! `MPI_Comm_spawn`: the root starts our `mpirun`, and the new job connects back to a port.
//!
//! So spawning works under any launcher. The new job's output passes through the root, which outlives it.

use std::ffi::OsString;
use std::io::{self, Read};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus};
use std::sync::{Arc, Mutex, OnceLock};

use hawser_boot::wire::{PARENT_VARIABLE, SLOTS_KEY, SLOTS_VARIABLE};
use hawser_net::MpiPort;
use hawser_proto::{ErrorClass, Peer, Result, error};
use hawser_sys::spawn;
use hawser_sys::thread::JoinHandle;

use super::{Mpi, abort, launcher, lock};
use crate::CommId;

/// One program of a job to spawn.
#[derive(Default)]
pub struct Program {
    pub command: OsString,
    pub arguments: Vec<OsString>,
    pub ranks: usize,
    pub hosts: Option<OsString>,
    pub host_file: Option<OsString>,
    pub directory: Option<OsString>,
    pub initial_handler: Option<OsString>,
    /// `NAME=VALUE` each.
    pub environment: Vec<OsString>,
}

/// What is known of a spawned job. The spawning call shares it with the thread that waits for the job.
#[derive(Default)]
struct Child {
    ranks: OnceLock<usize>,
    ending: OnceLock<String>,
    peers: OnceLock<Vec<Peer>>,
    /// Whether a communicator still connected the two jobs at `MPI_Finalize`.
    stayed_connected: OnceLock<bool>,
}

impl Child {
    fn is_connected(&self, mpi: &Mpi) -> bool {
        self.peers.get().is_some_and(|peers| peers.iter().any(|&peer| mpi.comms.count_with(peer) > 0))
    }
}

static CHILDREN: Mutex<Vec<(Arc<Child>, JoinHandle<()>)>> = Mutex::new(Vec::new());

/// One of these is set in a batch job that may have slots on other hosts.
const BATCH_VARIABLES: [&str; 6] =
    ["SLURM_JOB_ID", "PBS_NODEFILE", "LSB_MCPU_HOSTS", "LSB_DJOB_HOSTFILE", "PE_HOSTFILE", "FLUX_URI"];

/// The value of [`SLOTS_VARIABLE`]. With none, the new job stays on this host.
fn free_slots() -> Option<String> {
    let launcher = launcher();
    // A job on one host that does without shared memory listens only on the loopback interface.
    let is_on_one_host = launcher.local_ranks().len() == launcher.size() as usize;
    if is_on_one_host && hawser_boot::Settings::from_env().is_ok_and(|settings| !settings.transports.shm) {
        return None;
    }
    if launcher.has_daemon() {
        let ledger = String::from_utf8(launcher.get(0, SLOTS_KEY).ok()?).ok()?;
        return Some(format!("{} {ledger}", launcher.host_name()));
    }
    BATCH_VARIABLES.into_iter().find_map(std::env::var_os)?;
    let children = CHILDREN.lock().expect("a panic ends the job");
    let running = children.iter().filter(|(child, _)| child.ending.get().is_none());
    Some(
        (launcher.size() as usize + running.filter_map(|(child, _)| child.ranks.get()).sum::<usize>())
            .to_string(),
    )
}

fn command_for(programs: &[Program], port: &str, slots: Option<String>) -> io::Result<Command> {
    let mut command = Command::new(hawser_boot::tree_of_library()?.join("bin/mpirun"));
    // The parents are on these CPUs too. The port's name is a secret, so it stays off the command line.
    command.args(["--oversubscribe", "--bind-to", "none", "--spawned"]);
    command.arg(launcher().universe_size().to_string()).env(PARENT_VARIABLE, port);
    command.env(SLOTS_VARIABLE, slots.unwrap_or_default()).env_remove("HAWSER_INITIAL_ERRHANDLER");
    for (index, program) in programs.iter().enumerate() {
        if program.arguments.iter().any(|argument| argument == ":") {
            return Err(io::Error::other("an argument may not be a lone colon"));
        }
        command.args((index > 0).then_some(":")).arg("-n").arg(program.ranks.to_string());
        let options = [
            ("--host", &program.hosts),
            ("--hostfile", &program.host_file),
            ("--wdir", &program.directory),
            ("--initial-errhandler", &program.initial_handler),
        ];
        let options = options.into_iter().filter_map(|(flag, value)| Some((flag, value.as_ref()?)));
        for (flag, value) in options.chain(program.environment.iter().map(|setting| ("-x", setting))) {
            command.arg(flag).arg(value);
        }
        command.arg("--").arg(&program.command).args(&program.arguments);
    }
    spawn::reset_signals(&mut command, &[]);
    spawn::bind_life(&mut command);
    spawn::unbind(&mut command);
    Ok(command)
}

/// The program may ignore `SIGCHLD`, or collect the status itself. So `mpirun` also writes it to its standard input.
fn run(mut command: Command) -> io::Result<ExitStatus> {
    let (mut ours, theirs) = UnixStream::pair()?;
    ours.shutdown(Shutdown::Write)?;
    ours.set_nonblocking(true)?;
    command.stdin(OwnedFd::from(theirs)).spawn()?.wait().or_else(|_| {
        let mut status = [1];
        _ = ours.read(&mut status);
        Ok(ExitStatus::from_raw(i32::from(status[0]) << 8))
    })
}

/// Runs the job's `mpirun`, and aborts this job if that fails while the two are connected. It has a thread of its
/// own, because the child's parent-death signal fires when the thread that started it ends.
fn supervise(command: Command, child: &Child) {
    let outcome = run(command);
    let ending =
        outcome.as_ref().map_or_else(ToString::to_string, |status| format!("it ended with {status}"));
    _ = child.ending.set(ending.clone());
    if let Ok(status) = outcome
        && !status.success()
        && !super::survival::tolerates_faults()
        && child
            .stayed_connected
            .get()
            .copied()
            .unwrap_or_else(|| lock().is_ok_and(|mpi| child.is_connected(&mpi)))
    {
        abort(status.code().unwrap_or(1), &format!("a job that it spawned has failed: {ending}"));
    }
}

/// Records which spawned jobs are still connected at `MPI_Finalize`. Their failure still fails this job.
pub(super) fn note_connected_children(mpi: &Mpi) {
    for (child, _) in CHILDREN.lock().expect("a panic ends the job").iter() {
        child.stayed_connected.get_or_init(|| child.is_connected(mpi));
    }
}

/// Returns once every job that this process has spawned has ended.
pub(super) fn outlive_children() {
    let children = std::mem::take(&mut *CHILDREN.lock().expect("a panic ends the job"));
    children.into_iter().for_each(|(_, thread)| thread.join().expect("a panic ends the job"));
}

impl Mpi {
    /// `programs` is called only at the root.
    pub fn spawn(
        &mut self,
        comm: CommId,
        root: i32,
        programs: impl Fn() -> Result<Vec<Program>>,
    ) -> Result<CommId> {
        let child = Arc::new(Child::default());
        let start = |programs: Vec<Program>| {
            let names_none = programs.iter().all(|each| each.hosts.is_none() && each.host_file.is_none());
            let slots = free_slots();
            let port = MpiPort::open(names_none && slots.is_none())?;
            let (command, shared) = (command_for(&programs, port.name(), slots)?, child.clone());
            _ = child.ranks.set(programs.iter().map(|each| each.ranks).sum());
            let thread = hawser_sys::thread::spawn_without_signals("hawser-spawned", move || {
                supervise(command, &shared)
            })?;
            let mut children = CHILDREN.lock().expect("a panic ends the job");
            children.retain(|(_, thread)| !thread.is_finished());
            children.push((child.clone(), thread));
            drop(children);
            port.accept(|| {
                child
                    .ending
                    .get()
                    .map_or(Ok(()), |ending| Err(io::Error::other(format!("{ending} before MPI_Init"))))
            })
        };
        let children = self.bridge_by_stream(comm, root, ErrorClass::Spawn, || {
            let programs = programs()?;
            let first =
                programs.first().ok_or_else(|| error!(Arg, "there is no process to spawn"))?.command.clone();
            start(programs).map_err(|failure| error!(Spawn, "cannot spawn {first:?}: {failure}"))
        })?;
        _ = child.peers.set(self.comms.get(children)?.members.remote.peers().collect());
        Ok(children)
    }
}
