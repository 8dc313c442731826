//! Slurm's signals for a job that runs only on `mpirun`'s host.
//!
//! Slurm sends `sbatch --signal` and `scancel --signal` to steps alone, and does not tell whether a job has asked for one.
//! So a step that only listens is started: at once if the request can be seen, and else once the run is long enough
//! to be worth one of the job's limited steps. The job does not depend on it.

use std::io::{Read, Write, stdin, stdout};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::process::{Command, ExitCode};
use std::sync::mpsc::{Receiver, channel};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::Result;
use hawser_sys::signals::Signals;
use rustix::process::{Signal, getpid, kill_process};

use super::agent::Agent;
use super::query::output_of;
use crate::poller::Poller;

/// The argument of `hawserd` in that step.
pub const LISTEN: &str = "signals";
const LONG_RUN: Duration = Duration::from_secs(20);
/// How long the step has to end by itself. Slurm logs one that is killed as a failure.
const PATIENCE: Duration = Duration::from_millis(1500);
/// From here on, a step's number stands for the batch script or an interactive shell.
const FIRST_SPECIAL_STEP: u32 = 0xffff_fff0;

pub struct Listener {
    stop: UnixStream,
    thread: Option<JoinHandle<()>>,
    pub heard: Receiver<Signal>,
}

/// Whether Slurm's signals for steps pass this process by.
pub fn is_in_no_step() -> bool {
    let step = std::env::var("SLURM_STEP_ID").ok().and_then(|text| text.parse::<u32>().ok());
    step.is_none_or(|step| step >= FIRST_SPECIAL_STEP)
}

fn batch_script() -> Option<String> {
    let shell = std::env::var("SLURM_TASK_PID").ok()?;
    // After `exec mpirun` no shell is left that knows the file.
    if shell == std::process::id().to_string() {
        let script =
            output_of("scontrol", &["write", "batch_script", &std::env::var("SLURM_JOB_ID").ok()?, "-"])?;
        return Some(String::from_utf8_lossy(&script).into());
    }
    let words = std::fs::read_to_string(format!("/proc/{shell}/cmdline")).ok()?;
    hawser_boot::read_text(words.split('\0').find(|word| word.ends_with("/slurm_script"))?.as_ref()).ok()
}

/// Whether the batch script, or the variable that stands for the option, asks for a signal to the steps.
fn is_asked_for() -> bool {
    let (script, variable) = (batch_script().unwrap_or_default(), std::env::var("SBATCH_SIGNAL").ok());
    let options =
        script.lines().filter_map(|line| Some(line.strip_prefix("#SBATCH")?.split_once("--signal")?.1));
    options.chain(variable.as_deref()).any(|value| !value.contains("B:") && !value.contains("BR:"))
}

impl Listener {
    pub fn start(srun: Command) -> Result<Listener> {
        let ((stop, stopped), (tell, heard)) = (UnixStream::pair()?, channel());
        let pass_on = move |signal| {
            _ = tell.send(signal);
            // This wakes the job's loop, and has no other effect.
            _ = kill_process(getpid(), Signal::CHILD);
        };
        let thread = std::thread::Builder::new().spawn(move || _ = attend(srun, &stopped, pass_on))?;
        Ok(Listener { stop, thread: Some(thread), heard })
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        _ = self.stop.shutdown(Shutdown::Both);
        self.thread.take().into_iter().for_each(|thread| _ = thread.join());
    }
}

fn attend(srun: Command, stopped: &UnixStream, pass_on: impl Fn(Signal)) -> Result<()> {
    let mut poller = Poller::new();
    poller.readable(stopped.as_fd(), ());
    poller.until(Some(Instant::now() + if is_asked_for() { Duration::ZERO } else { LONG_RUN }));
    if !poller.wait()?.is_empty() {
        return Ok(());
    }
    let (mut srun, mut talk) = Agent::start(srun, "srun".into())?;
    let mut line = Vec::new();
    loop {
        let (mut poller, mut byte) = (Poller::new(), [0]);
        poller.readable(stopped.as_fd(), true);
        poller.readable(talk.as_fd(), false);
        if poller.wait()?.contains(&true) || talk.read(&mut byte)? == 0 {
            break;
        } else if byte != *b"\n" {
            line.extend(byte);
            continue;
        }
        // A site's task prolog may print lines too.
        let text = String::from_utf8(std::mem::take(&mut line)).unwrap_or_default();
        let number = text.strip_prefix(LISTEN).and_then(|number| number.trim().parse().ok());
        number.and_then(Signal::from_named_raw).into_iter().for_each(&pass_on);
    }
    talk.shutdown(Shutdown::Write)?;
    srun.await_exit(PATIENCE);
    Ok(())
}

/// The step's task: it prints a line for each signal, until its input ends.
pub fn listen() -> Result<ExitCode> {
    use Signal as S;
    let caught = [S::HUP, S::INT, S::QUIT, S::ABORT, S::USR1, S::USR2, S::ALARM, S::TERM, S::URG, S::XCPU];
    let (signals, input) = (Signals::catch(&caught)?, stdin());
    loop {
        let mut poller = Poller::new();
        poller.readable(input.as_fd(), true);
        poller.readable(signals.as_fd(), false);
        if poller.wait()?.contains(&true) {
            return Ok(ExitCode::SUCCESS);
        }
        while let Some(signal) = signals.take() {
            writeln!(stdout(), "{LISTEN} {}", signal.as_raw())?;
        }
    }
}
