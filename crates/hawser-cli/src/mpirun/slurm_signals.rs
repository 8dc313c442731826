//! Slurm's signals for a job that runs only on `mpirun`'s host.
//!
//! Slurm sends `sbatch --signal` and `scancel --signal` to steps alone, and does not show whether a job has asked for
//! one. So a step is started whose one task, the *forwarder*, tells its signals to every `mpirun` of the job on this
//! host.
//! Steps are limited, so the forwarder lingers for the next `mpirun`. The job does not depend on it.

use std::io::{ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::process::{Command, ExitCode, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::thread::JoinHandle;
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
const CONNECT_PAUSE: Duration = Duration::from_millis(20);
/// From here on, a step's number stands for the batch script or an interactive shell.
const FIRST_SPECIAL_STEP: u32 = 0xffff_fff0;

pub struct SignalListener {
    stop: UnixStream,
    thread: Option<JoinHandle<()>>,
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

fn forwarder_address() -> std::io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("hawser-signals-{}-{}", job_id(), host_name()))
}

fn connect() -> Option<UnixStream> {
    let forwarder = UnixStream::connect_addr(&forwarder_address().ok()?).ok()?;
    peer_of(&forwarder).ok()?.is_our_users.then_some(forwarder)
}

/// True also if Slurm does not answer.
fn has_time_limit() -> bool {
    output_of("squeue", &["-h", "-j", &job_id(), "-o", "%l"])
        .is_none_or(|limit| limit.trim_ascii() != b"UNLIMITED")
}

impl SignalListener {
    pub fn start(srun: Command) -> Result<SignalListener> {
        let ((stop, stopped), (tell, heard)) = (UnixStream::pair()?, channel());
        let pass_on = move |signal| {
            _ = tell.send(signal);
            // This wakes the job's loop, and has no other effect.
            _ = kill_process(getpid(), Signal::CHILD);
        };
        let thread = std::thread::Builder::new().spawn(move || _ = attend(srun, &stopped, pass_on))?;
        Ok(SignalListener { stop, thread: Some(thread), heard })
    }
}

impl Drop for SignalListener {
    fn drop(&mut self) {
        _ = self.stop.shutdown(Shutdown::Both);
        self.thread.take().into_iter().for_each(|thread| _ = thread.join());
    }
}

/// Whether `stopped` becomes readable within `time`.
fn is_stopped_within(stopped: &UnixStream, time: Duration) -> Result<bool> {
    let mut poller = Poller::new();
    poller.readable(stopped.as_fd(), ());
    poller.until(Some(Instant::now() + time));
    Ok(!poller.wait()?.is_empty())
}

/// `None` if the job ends first, or Slurm refuses the step.
fn start_forwarder(srun: &mut Command, stopped: &UnixStream) -> Result<Option<UnixStream>> {
    if !has_time_limit() && is_stopped_within(stopped, LONG_RUN)? {
        return Ok(None);
    }
    if let Some(forwarder) = connect() {
        return Ok(Some(forwarder));
    }
    // It outlives this process, and so must not hold its streams.
    let mut srun = srun.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
    while !is_stopped_within(stopped, CONNECT_PAUSE)? {
        // If another `mpirun` was quicker, our forwarder exits and leaves the name to that one's.
        let (has_ended, forwarder) = (srun.try_wait()?.is_some(), connect());
        if has_ended || forwarder.is_some() {
            return Ok(forwarder);
        }
    }
    Ok(None)
}

fn attend(mut srun: Command, stopped: &UnixStream, pass_on: impl Fn(Signal)) -> Result<()> {
    // The first forwarder may be just leaving, or be another step's that gets cancelled.
    for _ in 0..2 {
        let Some(mut forwarder) =
            connect().map_or_else(|| start_forwarder(&mut srun, stopped), |forwarder| Ok(Some(forwarder)))?
        else {
            break;
        };
        loop {
            let (mut poller, mut number) = (Poller::new(), [0]);
            poller.readable(stopped.as_fd(), true);
            poller.readable(forwarder.as_fd(), false);
            if poller.wait()?.contains(&true) {
                return Ok(());
            } else if forwarder.read_exact(&mut number).is_err() {
                break;
            }
            Signal::from_named_raw(number[0].into()).into_iter().for_each(&pass_on);
        }
    }
    Ok(())
}

/// The step's task. It sends each signal's number, as one byte, to every `mpirun` that is connected.
pub fn forwarder() -> Result<ExitCode> {
    use Signal as S;
    let caught = [S::HUP, S::INT, S::QUIT, S::ABORT, S::USR1, S::USR2, S::ALARM, S::TERM, S::URG, S::XCPU];
    let signals = Signals::catch(&caught)?;
    let listener = match UnixListener::bind_addr(&forwarder_address()?) {
        Err(error) if error.kind() == ErrorKind::AddrInUse => return Ok(ExitCode::SUCCESS),
        listener => listener?,
    };
    listener.set_nonblocking(true)?;
    let (mut clients, mut linger, mut needed_at) = (Vec::<UnixStream>::new(), LINGER, Instant::now());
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
            clients.iter_mut().for_each(|client| _ = client.write_all(&[signal.as_raw() as u8]));
            // The job's end must not wait for us.
            if signal == S::TERM {
                linger = Duration::ZERO;
            }
        }
    }
    Ok(ExitCode::SUCCESS)
}
