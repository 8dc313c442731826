//! The streams of many commands, carried over one connection between `mpirun` and a relay.
//!
//! Each end holds a socket for each stream, and copies between those and the connection. Nothing here blocks.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::OsString;
use std::io::{self, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};

use anyhow::{Context, Result};
use rustix::process::{Rlimit, Signal};
use serde::{Deserialize, Serialize};

use crate::framed::Framed;
use crate::poller::Poller;

const PIECE_BYTES: usize = 32 << 10;
/// Reading pauses while this much waits for the connection.
const BACKLOG_BYTES: usize = 1 << 20;

/// The agent stays in our process group, where it can ask for a password. Signals to that group are ours to
/// pass on through it, so it must outlast them.
const SIGNALS_FOR_THE_JOB: &[Signal] = &[
    Signal::HUP,
    Signal::INT,
    Signal::QUIT,
    Signal::TERM,
    Signal::TSTP,
    Signal::USR1,
    Signal::USR2,
    Signal::ALARM,
];

/// A command line that starts a daemon or a relay, usually through ssh.
#[derive(Serialize, Deserialize)]
pub struct AgentCommand {
    pub words: Vec<OsString>,
    /// An agent dies with whoever starts it: on a cut network it would never learn of their end.
    pub is_agent: bool,
}

/// A command's standard input and output, and its standard error.
pub type Streams = [UnixStream; 2];

impl AgentCommand {
    pub fn command(&self, open_files: Rlimit) -> Command {
        let mut command = Command::new(&self.words[0]);
        command.args(&self.words[1..]);
        hawser_sys::spawn::reset_signals(&mut command, SIGNALS_FOR_THE_JOB);
        hawser_sys::spawn::confine(&mut command, None, open_files);
        if self.is_agent {
            hawser_sys::spawn::bind_life(&mut command);
        }
        command
    }
}

pub fn start(mut command: Command) -> Result<(Child, Streams)> {
    let ((talk, their_talk), (errors, their_errors)) = (UnixStream::pair()?, UnixStream::pair()?);
    command.stdin(OwnedFd::from(their_talk.try_clone()?)).stdout(OwnedFd::from(their_talk));
    let child = command.stderr(OwnedFd::from(their_errors)).spawn();
    Ok((child.with_context(|| format!("cannot run {:?}", command.get_program()))?, [talk, errors]))
}

/// The index of a command, and of one of its [`Streams`].
pub type Pipe = (usize, usize);
pub const ERRORS: usize = 1;

#[derive(Serialize, Deserialize)]
pub enum Message {
    Start(Vec<AgentCommand>),
    /// Empty at the stream's end. Towards the relay, the end of a command's errors means that it is to be killed.
    Data(Pipe, #[serde(with = "serde_bytes")] Vec<u8>),
    /// With the status as `wait` gives it. It comes after all of the command's errors.
    Exited(usize, i32),
}

struct StreamEnd {
    socket: UnixStream,
    unwritten: VecDeque<u8>,
    is_reading: bool,
    far_end_closed: bool,
}

pub struct Tunnel {
    pub wire: Framed,
    ends: BTreeMap<Pipe, StreamEnd>,
}

impl Tunnel {
    pub fn new(wire: Framed) -> Tunnel {
        Tunnel { wire, ends: BTreeMap::new() }
    }

    pub fn add(&mut self, command: usize, streams: Streams) -> io::Result<()> {
        for (stream, socket) in streams.into_iter().enumerate() {
            socket.set_nonblocking(true)?;
            let end =
                StreamEnd { socket, unwritten: VecDeque::new(), is_reading: true, far_end_closed: false };
            self.ends.insert((command, stream), end);
        }
        Ok(())
    }

    /// Whether any stream at this end is still open.
    pub fn is_in_use(&self) -> bool {
        self.ends.values().any(|end| end.is_reading)
    }

    /// Waits until there is something to copy or `other` is readable, and copies it. Messages are left in `wire`.
    pub fn turn(&mut self, other: Option<BorrowedFd<'_>>) -> io::Result<()> {
        self.wire.flush();
        let mut poller = Poller::new();
        self.wire.watch(&mut poller, None);
        other.into_iter().for_each(|fd| poller.readable(fd, None));
        for (&pipe, end) in &self.ends {
            if end.is_reading && self.wire.unsent_bytes() < BACKLOG_BYTES {
                poller.readable(end.socket.as_fd(), Some(pipe));
            }
            if !end.unwritten.is_empty() {
                poller.writable(end.socket.as_fd(), Some(pipe));
            }
        }
        for pipe in poller.wait()?.into_iter().flatten() {
            self.read(pipe);
            self.write(pipe);
        }
        self.wire.fill();
        Ok(())
    }

    /// Sends on what the stream has just now.
    pub fn read(&mut self, pipe: Pipe) {
        let Some(end) = self.ends.get_mut(&pipe).filter(|end| end.is_reading) else { return };
        let mut bytes = vec![0; PIECE_BYTES];
        match end.socket.read(&mut bytes) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return,
            read => bytes.truncate(read.unwrap_or(0)),
        }
        end.is_reading = !bytes.is_empty();
        self.wire.send(&Message::Data(pipe, bytes));
    }

    pub fn deliver(&mut self, pipe: Pipe, bytes: &[u8]) {
        if let Some(end) = self.ends.get_mut(&pipe) {
            end.far_end_closed |= bytes.is_empty();
            end.unwritten.extend(bytes);
            self.write(pipe);
        }
    }

    fn write(&mut self, pipe: Pipe) {
        let Some(end) = self.ends.get_mut(&pipe) else { return };
        match end.socket.write(end.unwritten.make_contiguous()) {
            Ok(written) => drop(end.unwritten.drain(..written)),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(_) => end.unwritten.clear(),
        }
        if end.far_end_closed && end.unwritten.is_empty() {
            _ = end.socket.shutdown(Shutdown::Write);
        }
    }
}
