//! Both ends of a new control connection prove that they hold the job's secret, by the sealed hello, reply
//! and confirmation that ranks use. Nothing here blocks, and a stranger is told nothing.

use std::io;
use std::net::{IpAddr, TcpStream};
use std::time::Duration;

use hawser_net::wire_up::{BLOCK_BYTES, Secret, Transcript, nonce};
use hawser_sys::interfaces::live_interfaces;
use rustix::net::sockopt;
use serde::{Deserialize, Serialize};

use crate::control::MAX_MESSAGE_BYTES;
use crate::framed::Framed;
use crate::poller::Poller;

/// The kernel probes an idle connection this often, and the other kernel answers even for a stopped process.
const KEEPALIVE: Duration = Duration::from_secs(2);
/// It ends a connection whose other host has been silent for this long.
const SILENCE_MILLISECONDS: u32 = 5000;
/// A block and the bytes that give its length.
const MAX_PACKET_BYTES: usize = BLOCK_BYTES + 2;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Role {
    Mpirun,
    Daemon,
    /// A daemon that dials its parent in the tree.
    Child,
}

/// What one end of a control link proves in the handshake.
#[derive(Clone, Copy)]
pub struct Credentials {
    pub secret: Secret,
    pub role: Role,
    /// The daemon's host. A child gives its parent's.
    pub host: usize,
}

/// Whom a listener expects. An address that is meant for one process of the job can lead to another.
#[derive(Clone, Copy)]
pub enum ExpectedPeer {
    AnyDaemon,
    MpirunOrChildOf { host: usize },
}

#[derive(Serialize, Deserialize)]
struct Hello {
    from: Role,
    host: usize,
    is_lifeline: bool,
    nonce: u128,
}

enum Awaiting {
    Hello(ExpectedPeer),
    Reply,
    Confirmation,
}

pub struct Handshake {
    wire: Framed,
    ends: [IpAddr; 2],
    transcript: Transcript,
    awaiting: Awaiting,
    dialler: Role,
    host: usize,
    is_lifeline: bool,
}

/// A connection whose other end belongs to the job.
pub struct Connection {
    pub wire: Framed,
    pub dialler: Role,
    pub host: usize,
    /// It is to carry nothing.
    pub is_lifeline: bool,
    /// Our interface and their address.
    pub name: String,
}

impl Handshake {
    pub fn dial(socket: TcpStream, credentials: &Credentials, is_lifeline: bool) -> io::Result<Handshake> {
        let mut handshake = Handshake::new(socket, credentials.secret, Awaiting::Reply)?;
        (handshake.dialler, handshake.host, handshake.is_lifeline) =
            (credentials.role, credentials.host, is_lifeline);
        handshake.say(&Hello {
            from: credentials.role,
            host: credentials.host,
            is_lifeline,
            nonce: nonce()?,
        });
        Ok(handshake)
    }

    pub fn answer(socket: TcpStream, secret: Secret, expected: ExpectedPeer) -> io::Result<Handshake> {
        Handshake::new(socket, secret, Awaiting::Hello(expected))
    }

    fn new(socket: TcpStream, secret: Secret, awaiting: Awaiting) -> io::Result<Handshake> {
        socket.set_nodelay(true)?;
        sockopt::set_socket_keepalive(&socket, true)?;
        sockopt::set_tcp_keepidle(&socket, KEEPALIVE)?;
        sockopt::set_tcp_keepintvl(&socket, KEEPALIVE / 2)?;
        sockopt::set_tcp_user_timeout(&socket, SILENCE_MILLISECONDS)?;
        let ends = [socket.local_addr()?, socket.peer_addr()?].map(|end| end.ip().to_canonical());
        let wire = Framed::new(socket.into(), None, MAX_PACKET_BYTES)?;
        Ok(Handshake {
            wire,
            ends,
            transcript: Transcript::new(secret),
            awaiting,
            dialler: Role::Daemon,
            host: 0,
            is_lifeline: false,
        })
    }

    pub fn watch<'fd, Label: Copy>(&'fd self, poller: &mut Poller<'fd, Label>, label: Label) {
        self.wire.watch(poller, label);
    }

    /// Reads what has come, and returns whether it is time to [`Handshake::finish`].
    pub fn advance(&mut self) -> io::Result<bool> {
        self.wire.fill();
        let Some(block) = self.wire.take::<Vec<u8>>()? else {
            return if self.wire.is_open() { Ok(false) } else { Err(self.wire.why_closed()) };
        };
        let stranger = || io::Error::other("the other end is not part of this job");
        let block = block.as_array().ok_or_else(stranger)?;
        match self.awaiting {
            Awaiting::Hello(expected) => {
                let hello = self.transcript.open::<Hello>(block).filter(|hello| match expected {
                    ExpectedPeer::AnyDaemon => hello.from == Role::Daemon,
                    ExpectedPeer::MpirunOrChildOf { host } => {
                        hello.from != Role::Daemon && hello.host == host
                    }
                });
                Hello { from: self.dialler, host: self.host, is_lifeline: self.is_lifeline, .. } =
                    hello.ok_or_else(stranger)?;
                self.awaiting = Awaiting::Confirmation;
                self.say(&nonce()?);
                return Ok(false);
            }
            Awaiting::Reply => {
                self.transcript.open::<u128>(block).ok_or_else(stranger)?;
                self.say(&());
            }
            Awaiting::Confirmation => self.transcript.open::<()>(block).ok_or_else(stranger)?,
        }
        Ok(true)
    }

    pub fn finish(mut self) -> Connection {
        self.wire.set_limit(MAX_MESSAGE_BYTES);
        self.wire.start_checksums();
        let [near, far] = self.ends;
        let interface = live_interfaces().into_iter().flatten().find(|interface| interface.address == near);
        let name = format!("{} ({far})", interface.map_or(near.to_string(), |interface| interface.name));
        Connection {
            wire: self.wire,
            dialler: self.dialler,
            host: self.host,
            is_lifeline: self.is_lifeline,
            name,
        }
    }

    fn say(&mut self, message: &impl Serialize) {
        self.wire.send(&self.transcript.seal(message).as_slice());
        self.wire.flush();
    }
}
