//! Slurm's signals for a job that runs only on `mpirun`'s host.
//!
//! Slurm sends `sbatch --signal` and `scancel --signal` to steps alone, and does not show whether a job has asked for
//! one. So a step is started whose one task, the *forwarder*, tells its signals to every `mpirun` of the job on this
//! host.
//! Steps are limited, so the forwarder lingers for the next `mpirun`. The job does not depend on it.

use std::io::{BufReader, ErrorKind, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram, UnixListener, UnixStream};
use std::process::{Command, ExitCode, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;
use hawser_sys::process::{host_name, peer_of};
use hawser_sys::signals::Signals;
use rustix::process::{Signal, getpid, kill_process};

use super::query::output_of;
use crate::poller::{Poller, is_due};

/// The argument that makes `hawserd` the forwarder.
pub const ROLE: &str = "signals";
/// A job with no time limit gets no warning. For `scancel`'s sake, a run this long is worth a step all the same.
const LONG_RUN: Duration = Duration::from_secs(20);
/// How long the forwarder waits for the next `mpirun`.
const LINGER: Duration = Duration::from_secs(10);
/// A run that is over within this time, which a step would take to start anyway, asks nothing of Slurm.
const SHORT_RUN: Duration = Duration::from_millis(300);
const CONNECT_PAUSE: Duration = Duration::from_millis(50);
/// A forwarder may be leaving just as we connect, so one step may not be enough. Slurm may also refuse them all.
const MOST_STEPS: u32 = 2;
/// From here on, a step's number stands for the batch script or an interactive shell.
const FIRST_SPECIAL_STEP: u32 = 0xffff_fff0;

pub struct SignalListener {
    pub heard: Receiver<Signal>,
}

/// Whether Slurm's signals for steps pass this process by.
pub fn is_in_no_step() -> bool {
    let step = std::env::var("SLURM_STEP_ID").ok().and_then(|text| text.parse::<u32>().ok());
    step.is_none_or(|step| step >= FIRST_SPECIAL_STEP)
}

fn job_id() -> String {
    std::env::var("SLURM_JOB_ID").unwrap_or_default()
}

fn address(purpose: &str) -> std::io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("hawser-{purpose}-{}-{}", job_id(), host_name()))
}

fn connect() -> Option<UnixStream> {
    let forwarder = UnixStream::connect_addr(&address(ROLE).ok()?).ok()?;
    peer_of(&forwarder).ok()?.is_our_users.then_some(forwarder)
}

/// True also if Slurm does not answer.
fn has_time_limit() -> bool {
    output_of("squeue", &["-h", "-j", &job_id(), "-o", "%l"])
        .is_none_or(|limit| limit.trim_ascii() != b"UNLIMITED")
}

impl SignalListener {
    /// Its thread is not joined, so that `mpirun`'s exit never waits for Slurm.
    pub fn start(srun: Command) -> Result<SignalListener> {
        let (tell, heard) = channel();
        let pass_on = move |signal| {
            _ = tell.send(signal);
            // This wakes the job's loop, and has no other effect.
            _ = kill_process(getpid(), Signal::CHILD);
        };
        std::thread::Builder::new().spawn(move || _ = listen(srun, pass_on))?;
        Ok(SignalListener { heard })
    }
}

fn listen(mut srun: Command, pass_on: impl Fn(Signal)) -> Result<()> {
    let (started, mut steps) = (Instant::now(), 0);
    loop {
        if let Some(forwarder) = connect() {
            let numbers = BufReader::new(forwarder).bytes().map_while(Result::ok);
            numbers.filter_map(|number| Signal::from_named_raw(number.into())).for_each(&pass_on);
        } else if started.elapsed() > SHORT_RUN
            && let Ok(claim) = UnixDatagram::bind_addr(&address("signals-srun")?)
        {
            if steps == MOST_STEPS {
                return Ok(());
            } else if !has_time_limit() {
                sleep(LONG_RUN.saturating_sub(started.elapsed()));
            }
            // srun holds the claim for as long as it lives, so no other `mpirun` starts a second step. It outlives
            // this process, and so must not hold our streams.
            let step = srun.stdin(OwnedFd::from(claim)).stdout(Stdio::null()).stderr(Stdio::null()).spawn();
            srun.stdin(Stdio::null());
            let mut step = step?;
            std::thread::Builder::new().spawn(move || step.wait())?;
            steps += 1;
        }
        sleep(CONNECT_PAUSE);
    }
}

/// The step's task. It sends each signal's number, as one byte, to every `mpirun` that is connected.
pub fn forwarder() -> Result<ExitCode> {
    use Signal as S;
    let caught = [S::HUP, S::INT, S::QUIT, S::ABORT, S::USR1, S::USR2, S::ALARM, S::TERM, S::URG, S::XCPU];
    let signals = Signals::catch(&caught)?;
    let listener = match UnixListener::bind_addr(&address(ROLE)?) {
        Err(error) if error.kind() == ErrorKind::AddrInUse => return Ok(ExitCode::SUCCESS),
        listener => listener?,
    };
    listener.set_nonblocking(true)?;
    let (mut clients, mut linger, mut needed_at) = (Vec::<UnixStream>::new(), LINGER, Instant::now());
    // The signals that come before the `mpirun` that started us has connected are kept for it.
    let (mut unsent, mut has_had_client) = (Vec::new(), false);
    while !clients.is_empty() || !is_due(Some(needed_at + linger)) {
        let mut poller = Poller::new();
        [listener.as_fd(), signals.as_fd()].into_iter().for_each(|fd| poller.readable(fd, None));
        clients.iter().enumerate().for_each(|(index, client)| poller.readable(client.as_fd(), Some(index)));
        poller.until(clients.is_empty().then_some(needed_at + linger));
        // A client never writes, so one that is readable has gone.
        for index in poller.wait()?.into_iter().rev().flatten() {
            clients.remove(index);
            needed_at = Instant::now();
        }
        let callers = listener.incoming().map_while(Result::ok);
        clients.extend(callers.filter(|caller| peer_of(caller).is_ok_and(|peer| peer.is_our_users)));
        while let Some(signal) = signals.take() {
            unsent.push(signal.as_raw() as u8);
            // The job's end must not wait for us.
            if signal == S::TERM {
                (linger, needed_at) = (2 * CONNECT_PAUSE, Instant::now());
            }
        }
        has_had_client |= !clients.is_empty();
        if has_had_client {
            clients.iter_mut().for_each(|client| _ = client.write_all(&unsent));
            unsent.clear();
        }
    }
    Ok(ExitCode::SUCCESS)
}
