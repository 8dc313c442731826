//! An agent's process, here or on a relay's host: its exit status and its standard error.

use std::io::Read;
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, ExitStatus};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::tunnel::{self, Streams};

/// How much of its error output is kept, from the end.
const STDERR_TAIL_BYTES: usize = 2048;

pub enum Process {
    Local(Child),
    /// It runs on a relay's host. Its exit status is set before its standard error closes.
    Relayed(Arc<OnceLock<ExitStatus>>),
}

pub struct Agent {
    pub name: String,
    process: Process,
    errors: UnixStream,
    has_more_errors: bool,
    pub stderr_tail: Vec<u8>,
}

/// An agent, and the socket that is its standard input and output.
pub type Started = (Agent, UnixStream);

impl Agent {
    pub fn start(command: Command, name: String) -> Result<Started> {
        let (child, streams) = tunnel::start(command)?;
        Agent::new(Process::Local(child), streams, name)
    }

    pub fn new(process: Process, [talk, errors]: Streams, name: String) -> Result<Started> {
        errors.set_nonblocking(true)?;
        Ok((Agent { name, process, errors, has_more_errors: true, stderr_tail: Vec::new() }, talk))
    }

    /// Readable when it is time for [`Agent::listen`].
    pub fn errors(&self) -> Option<BorrowedFd<'_>> {
        self.has_more_errors.then(|| self.errors.as_fd())
    }

    pub fn listen(&mut self) {
        const LIMIT: usize = 1 << 16;
        if let Ok(..LIMIT) = (&self.errors).take(LIMIT as u64).read_to_end(&mut self.stderr_tail) {
            self.has_more_errors = false;
        }
        self.stderr_tail.drain(..self.stderr_tail.len().saturating_sub(STDERR_TAIL_BYTES));
    }

    pub fn kill(&mut self) {
        match &mut self.process {
            Process::Local(child) => _ = child.kill(),
            Process::Relayed(_) => _ = self.errors.shutdown(Shutdown::Write),
        }
    }

    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        match &mut self.process {
            Process::Local(child) => child.try_wait().ok().flatten(),
            Process::Relayed(status) => status.get().copied(),
        }
    }

    pub fn await_exit(&mut self, limit: Duration) -> Option<ExitStatus> {
        let began = Instant::now();
        while self.exit_status().is_none() && began.elapsed() < limit {
            std::thread::sleep(Duration::from_millis(1) + began.elapsed() / 8);
        }
        self.exit_status()
    }

    /// Describes how it ended, with the end of its standard error.
    pub fn explain(&mut self) -> String {
        self.listen();
        let mut text = match self.exit_status() {
            Some(status) => format!("{} ended with {status}", self.name),
            None => format!("{} closed its connection", self.name),
        };
        for line in
            String::from_utf8_lossy(&self.stderr_tail).lines().map(str::trim).filter(|line| !line.is_empty())
        {
            text += "\n        ";
            text.extend(
                line.trim_start_matches("hawser: ").chars().filter(|character| !character.is_control()),
            );
        }
        text
    }
}

impl Drop for Agent {
    /// A daemon that is still there sees its connections end, and kills its ranks.
    fn drop(&mut self) {
        self.kill();
        if let Process::Local(child) = &mut self.process {
            _ = child.wait();
        }
    }
}
