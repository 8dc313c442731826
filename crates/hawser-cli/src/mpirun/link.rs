//! `mpirun`'s hold on one daemon: the command that started it, and the session that begins on its streams.
//!
//! Only the daemon's path passes through a remote shell. All else travels here, as data.

use std::ffi::OsStr;
use std::io::Read;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::{Child, ChildStderr, Command, ExitStatus, Stdio};

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;

use crate::control::{self, Up};
use crate::framed::Framed;
use crate::poller::Poller;
use crate::session::{Loss, Part, Session};

/// How much of the agent's error output is kept, from its end.
const COMPLAINT_BYTES: usize = 2048;

/// The agent stays in our process group, where it can ask for a password. Signals to that group are ours to
/// pass on through it, so it must outlast them.
const SIGNALS_FOR_THE_JOB: &[Signal] =
    &[Signal::HUP, Signal::INT, Signal::QUIT, Signal::TERM, Signal::TSTP, Signal::USR1, Signal::USR2];

/// A daemon that has yet to show its version.
struct Login {
    wire: Framed,
    greeted: bool,
}

pub struct Link {
    /// The agent, or on this host the daemon's keeper.
    process: Child,
    /// The name of that program.
    name: String,
    /// One of these two is present.
    login: Option<Login>,
    session: Option<Session>,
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
        // On a cut network it would never learn that we were killed.
        hawser_sys::spawn::bind_life(&mut command);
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
        let wire = Framed::new(input.into(), Some(output.into()), control::MAX_MESSAGE_BYTES)?;
        Ok(Link {
            process,
            name: Path::new(&program).file_name().unwrap_or_default().display().to_string(),
            login: Some(Login { wire, greeted: false }),
            session: None,
            stderr: Some(stderr),
            complaint: Vec::new(),
        })
    }

    /// The label is given `None` for what the agent itself has to say.
    pub fn watch<'fd, Label: Copy>(
        &'fd self,
        poller: &mut Poller<'fd, Label>,
        label: impl Fn(Option<Part>) -> Label,
    ) {
        self.login.iter().for_each(|login| login.wire.watch(poller, label(None)));
        self.stderr.iter().for_each(|stderr| poller.readable(stderr.as_fd(), label(None)));
        self.session.iter().for_each(|session| session.watch(poller, |part| label(Some(part))));
    }

    /// Present once the daemon has spoken.
    pub fn session(&mut self) -> Option<&mut Session> {
        self.session.as_mut()
    }

    pub fn attend(&mut self, part: Option<Part>) -> Result<()> {
        if let (Some(session), Some(part)) = (&mut self.session, part) {
            session.attend(part);
            return Ok(());
        }
        self.read_complaint();
        let Some(login) = &mut self.login else { return Ok(()) };
        login.wire.fill();
        if !login.greeted && login.wire.skip_past(control::GREETING) {
            login.greeted = true;
            // What came so far was the login's chatter, and explains no later failure.
            self.complaint.clear();
        }
        if login.greeted
            && let Some(theirs) = login.wire.take::<String>()?
        {
            let ours = control::protocol_version();
            ensure!(
                theirs == ours,
                "it has Hawser {theirs} and this host has {ours}; install the same on both"
            );
            self.session = self.login.take().map(|login| Session::new(login.wire, self.name.clone()));
        }
        Ok(())
    }

    /// Meets the session's deadlines, and returns the messages that have come since the last call.
    pub fn receive(&mut self) -> Result<Vec<Up>> {
        let Some(session) = &mut self.session else { return Ok(Vec::new()) };
        session.meet_deadlines();
        Ok(std::iter::from_fn(|| session.take().transpose()).collect::<Result<_, _>>()?)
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
        self.login.as_ref().map_or(self.loss().is_none(), |login| login.wire.is_open())
    }

    pub fn loss(&self) -> Option<&Loss> {
        self.session.as_ref()?.loss()
    }

    /// Whether nothing more is to be learned from the daemon or from the agent. `done` is the daemon's word.
    pub fn is_over(&mut self, done: bool) -> bool {
        let exited = self.has_exited();
        match &self.session {
            // The login has carried the daemon's last word, so the agent is about to exit, however slowly.
            Some(session) if done && session.is_on_login() => exited,
            // An agent that has missed the daemon's end is on a dead network.
            Some(session) => session.loss().is_some() && (exited || session.has_login()),
            None => exited && !self.is_open(),
        }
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
        let (status, name) = (self.exit_status(), &self.name);
        let agent_knows_nothing =
            |session: &Session| !session.is_on_login() || session.has_login() && status.is_none();
        let mut text = match status {
            _ if self.session.as_ref().is_some_and(agent_knows_nothing) => {
                return "its process has ended".into();
            }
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
    /// A daemon that is still there sees its connections end, and kills its ranks.
    fn drop(&mut self) {
        self.kill_agent();
        _ = self.process.wait();
    }
}
