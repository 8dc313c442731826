//! Connects to one of the peer's addresses, and retries with back-off. Nothing here blocks.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpStream};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType};

use super::handshake::{Connection, Credentials, Handshake};
use crate::poller::Poller;

/// Allows for one lost SYN.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(1500);
const SHORTEST_GAP: Duration = Duration::from_millis(50);
const LONGEST_URGENT_GAP: Duration = Duration::from_millis(500);
const LONGEST_GAP: Duration = Duration::from_secs(5);
/// An address that has never worked is then left alone, until a path is needed.
const FIRST_TRIES: u32 = 3;

enum DialState {
    Idle {
        since: Instant,
    },
    Connecting {
        socket: TcpStream,
        deadline: Instant,
    },
    /// This has no deadline, since the other end may be stopped. The kernel tells if its host goes silent.
    Connected(Box<Handshake>),
    /// The control link holds the connection.
    Open,
}

pub struct Dialer {
    address: SocketAddr,
    /// Known once the route has led to the other end. Until then a firewall or a stranger may be answering.
    name: Option<String>,
    state: DialState,
    failures: u32,
    last_failure: String,
    was_refused: bool,
    is_lifeline: bool,
}

impl Dialer {
    pub fn new(address: SocketAddr) -> Dialer {
        let state = DialState::Idle { since: Instant::now() };
        Dialer {
            address,
            name: None,
            state,
            failures: 0,
            last_failure: "no answer".into(),
            was_refused: false,
            is_lifeline: false,
        }
    }

    /// A second connection over a route that works.
    pub(super) fn lifeline(beside: &Dialer) -> Dialer {
        Dialer { name: beside.name.clone(), is_lifeline: true, ..Dialer::new(beside.address) }
    }

    /// Has the next dial go where `other` leads, unless one is under way. Returns whether it will.
    pub(super) fn follow(&mut self, other: &Dialer) -> bool {
        let is_idle = matches!(self.state, DialState::Idle { .. });
        if is_idle {
            self.address = other.address;
        }
        is_idle
    }

    pub(super) fn is_open(&self) -> bool {
        matches!(self.state, DialState::Open)
    }

    /// When to call [`Dialer::advance`], if its descriptor has not become ready before.
    pub fn deadline(&self, urgent: bool) -> Option<Instant> {
        match self.state {
            DialState::Idle { since } if urgent || self.name.is_some() || self.failures < FIRST_TRIES => {
                let gap = SHORTEST_GAP * ((1 << self.failures.min(10)) - 1);
                Some(since + gap.min(if urgent { LONGEST_URGENT_GAP } else { LONGEST_GAP }))
            }
            DialState::Connecting { deadline, .. } => Some(deadline),
            _ => None,
        }
    }

    pub fn watch<'fd, Label: Copy>(&'fd self, poller: &mut Poller<'fd, Label>, label: Label) {
        match &self.state {
            DialState::Connecting { socket, .. } => poller.writable(socket.as_fd(), label),
            DialState::Connected(handshake) => handshake.watch(poller, label),
            DialState::Idle { .. } | DialState::Open => {}
        }
    }

    pub fn advance(&mut self, credentials: &Credentials) -> Option<Connection> {
        self.try_to_advance(credentials).unwrap_or_else(|error| {
            self.failures += 1;
            self.close(describe(&error));
            self.was_refused = error.kind() == ErrorKind::ConnectionRefused;
            None
        })
    }

    fn try_to_advance(&mut self, credentials: &Credentials) -> io::Result<Option<Connection>> {
        self.state = match std::mem::replace(&mut self.state, DialState::Open) {
            DialState::Idle { .. } => DialState::Connecting {
                socket: connect(self.address)?,
                deadline: Instant::now() + CONNECT_TIMEOUT,
            },
            DialState::Connecting { socket, .. } => {
                socket.take_error()?.map_or(Ok(()), Err)?;
                // The socket is ready or the deadline has passed, so it is now or never.
                socket.peer_addr().map_err(|_| Errno::TIMEDOUT)?;
                DialState::Connected(Box::new(Handshake::dial(socket, credentials, self.is_lifeline)?))
            }
            DialState::Connected(mut handshake) => {
                if handshake.advance()? {
                    let connection = handshake.finish();
                    (self.name, self.failures) = (Some(connection.name.clone()), 0);
                    return Ok(Some(connection));
                }
                DialState::Connected(handshake)
            }
            DialState::Open => DialState::Open,
        };
        Ok(None)
    }

    pub fn close(&mut self, cause: String) {
        (self.state, self.last_failure) = (DialState::Idle { since: Instant::now() }, cause);
        self.was_refused = false;
    }

    /// Whether the last try was refused, at an address that used to lead to the other end.
    pub fn is_refused(&self) -> bool {
        self.name.is_some() && self.was_refused
    }

    /// Whether the other end's kernel holds a connection for a process that has yet to take it.
    pub fn reaches_listener(&self) -> bool {
        self.name.is_some() && matches!(self.state, DialState::Connected(_))
    }

    /// The route and what became of it.
    pub fn describe_failure(&self) -> String {
        let name = self.name.clone().unwrap_or_else(|| self.address.ip().to_string());
        format!("{name}: {}", self.last_failure)
    }
}

fn connect(address: SocketAddr) -> io::Result<TcpStream> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = rustix::net::socket_with(family, SocketType::STREAM, flags, None)?;
    match rustix::net::connect(&socket, &address) {
        Ok(()) | Err(Errno::INPROGRESS) => Ok(socket.into()),
        Err(error) => Err(error.into()),
    }
}

pub fn describe(error: &io::Error) -> String {
    if error.raw_os_error().is_some() { error.kind().to_string() } else { error.to_string() }
}
