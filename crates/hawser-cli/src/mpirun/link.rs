//! `mpirun`'s connection to one daemon: the standard streams of the command that started it.
//!
//! Only the daemon's path passes through a remote shell. All else travels here, as data.

use std::ffi::{OsStr, OsString};
use std::io::Read;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::{Child, ChildStderr, Command, ExitStatus, Stdio};

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;

use crate::control::{self, Down, Up};
use crate::framed::Framed;
use crate::poller::Poller;

/// How much of the agent's error output is kept, from its end.
const COMPLAINT_BYTES: usize = 2048;

/// The agent stays in our process group, where it can ask for a password. Signals to that group are ours to
/// pass on through it, so it must outlast them.
const SIGNALS_FOR_THE_JOB: &[Signal] =
    &[Signal::HUP, Signal::INT, Signal::QUIT, Signal::TERM, Signal::TSTP, Signal::USR1, Signal::USR2];

enum Stage {
    LoggingIn,
    Greeted,
    Talking,
}

pub struct Link {
    /// The agent, or on this host the daemon's keeper.
    process: Child,
    program: OsString,
    messages: Framed,
    stage: Stage,
    stderr: Option<ChildStderr>,
    complaint: Vec<u8>,
}

impl Link {
    pub fn local(daemon: &Path) -> Result<Link> {
        Link::start(Command::new(daemon))
    }

    pub fn remote(agent: &[String], host: &str, daemon: &Path) -> Result<Link> {
        let mut command = Command::new(&agent[0]);
        let quoted = shlex::bytes::try_quote(daemon.as_os_str().as_bytes())?;
        command.args(&agent[1..]).arg(host).arg(OsStr::from_bytes(&quoted));
        Link::start(command)
    }

    fn start(mut command: Command) -> Result<Link> {
        let program = command.get_program().to_owned();
        hawser_sys::spawn::reset_signals(&mut command, SIGNALS_FOR_THE_JOB);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut process = command.spawn().with_context(|| format!("cannot run {program:?}"))?;
        let (input, output) = (process.stdout.take().expect("piped"), process.stdin.take().expect("piped"));
        let stderr = process.stderr.take().expect("piped");
        rustix::io::ioctl_fionbio(&stderr, true)?;
        let messages = Framed::new(input.into(), Some(output.into()), control::MAX_MESSAGE_BYTES)?;
        Ok(Link {
            process,
            program,
            messages,
            stage: Stage::LoggingIn,
            stderr: Some(stderr),
            complaint: Vec::new(),
        })
    }

    pub fn watch<'fd, Label: Copy>(&'fd self, poller: &mut Poller<'fd, Label>, label: Label) {
        self.messages.watch(poller, label);
        if let Some(stderr) = &self.stderr {
            poller.readable(stderr.as_fd(), label);
        }
    }

    pub fn send(&mut self, message: &Down) {
        self.messages.send(message);
    }

    pub fn flush(&mut self) {
        self.messages.flush();
    }

    /// The messages that have come since the last call.
    pub fn receive(&mut self) -> Result<Vec<Up>> {
        self.read_complaint();
        self.messages.fill();
        if matches!(self.stage, Stage::LoggingIn) && self.messages.skip_past(control::GREETING) {
            self.stage = Stage::Greeted;
            // What came so far was the login's chatter, and explains no later failure.
            self.complaint.clear();
        }
        if matches!(self.stage, Stage::Greeted)
            && let Some(theirs) = self.messages.take::<String>()?
        {
            let ours = control::protocol_version();
            ensure!(
                theirs == ours,
                "it has Hawser {theirs} and this host has {ours}; install the same on both"
            );
            self.stage = Stage::Talking;
        }
        match self.stage {
            Stage::Talking => {
                Ok(std::iter::from_fn(|| self.messages.take().transpose()).collect::<Result<_, _>>()?)
            }
            _ => Ok(Vec::new()),
        }
    }

    fn read_complaint(&mut self) {
        let Some(stderr) = &mut self.stderr else { return };
        const LIMIT: usize = 1 << 16;
        if let Ok(..LIMIT) = stderr.take(LIMIT as u64).read_to_end(&mut self.complaint) {
            self.stderr = None;
        }
        self.complaint.drain(..self.complaint.len().saturating_sub(COMPLAINT_BYTES));
    }

    pub fn is_open(&self) -> bool {
        self.messages.is_open()
    }

    pub fn kill_agent(&mut self) {
        _ = self.process.kill();
    }

    pub fn has_exited(&mut self) -> bool {
        self.exit_status().is_some()
    }

    fn exit_status(&mut self) -> Option<ExitStatus> {
        self.process.try_wait().ok().flatten()
    }

    /// Why the link has closed, as far as the agent tells.
    pub fn explain(&mut self) -> String {
        self.read_complaint();
        let name = Path::new(&self.program).file_name().unwrap_or_default().display().to_string();
        let mut text = match self.exit_status() {
            Some(status) => format!("{name} ended with {status}"),
            None => format!("{name} closed its connection"),
        };
        for line in
            String::from_utf8_lossy(&self.complaint).lines().map(str::trim).filter(|line| !line.is_empty())
        {
            text += "\n        ";
            text.extend(
                line.trim_start_matches("hawser: ").chars().filter(|character| !character.is_control()),
            );
        }
        text
    }
}

impl Drop for Link {
    /// A daemon that is still there sees its input end, and kills its ranks.
    fn drop(&mut self) {
        self.kill_agent();
        _ = self.process.wait();
    }
}
