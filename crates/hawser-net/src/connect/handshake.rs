//! The three messages that open every connection: hello, reply and confirmation.
//!
//! Each is a block of fixed size. Its *seal* is an HMAC, keyed with the job's secret, of the block and of the seal
//! before it. So both ends prove that they hold the secret without sending it, a recorded handshake cannot be
//! replayed, and a listener sends nothing to an unauthenticated client. What follows is not encrypted.
//!
//! An end whose address has changed since it was published sends the new one after its first block. For a TCP path,
//! each end then adds a full-sized packet of padding. The confirmation of any other path names the dialler's port.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use hmac_sha256::HMAC;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::sockopt;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::verbs::{Pairing, QueuePairInfo};

const BODY_BYTES: usize = 160;
pub const BLOCK_BYTES: usize = BODY_BYTES + 32;
/// Seeds every chain of seals, so that ends with another protocol version or byte order fail to authenticate.
const PROTOCOL: u32 = 10;
pub(super) const UPDATE_BYTES_PER_BLOCK: usize = BODY_BYTES - 2;
/// How long either end waits for the other's next message.
pub(super) const TIMEOUT: Duration = Duration::from_secs(10);

pub type Secret = [u8; 32];

#[derive(Serialize, Deserialize)]
pub(super) struct Hello {
    /// The dialler's job. The secret is that of the listener's.
    pub job: u64,
    /// The dialler's rank, with the lane that the path is for.
    pub from: u32,
    pub to: u32,
    pub incarnation: u32,
    pub nonce: u128,
    pub service: Service,
    pub update_bytes: u16,
    /// The listener sends as much.
    pub padding_bytes: u16,
}

/// What the dialler wants of a connection.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum Service {
    /// The connection itself becomes the path.
    Tcp {
        small_packets: bool,
    },
    /// One that `is_promotion` would only replace datagrams.
    Rdma {
        pairing: Pairing,
        pair: QueuePairInfo,
        is_promotion: bool,
    },
    /// The stream of datagrams that carries the handshake becomes the path.
    Datagrams,
    /// The listener answers once its rails have been polled, and that it is full if this socket of its is swamped.
    Poll {
        socket: u8,
        /// For how long the dialler's stream to it has not moved.
        silent_ms: u16,
    },
    OutOfBand,
    /// The two ends only tell each other their addresses.
    AddressUpdate,
    /// Can the listener reach this rank of its job?
    Witness {
        rank: u32,
    },
}

#[derive(Serialize, Deserialize)]
pub(super) struct Reply {
    pub nonce: u128,
    /// The listener's queue pair if one was asked for, or why there will be no path.
    pub answer: Result<Option<QueuePairInfo>, Refusal>,
    pub update_bytes: u16,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Refusal {
    /// The listener is at its limit of connections, and is closing some. Or it has just made the path itself.
    Full,
    Failed(String),
    /// The listener cannot lock the memory for another connection.
    OutOfMemory,
    /// Another reply follows. Meanwhile the listener waits for its link, or with `false`, only for its adapter again.
    NotYet {
        is_in_doubt: bool,
    },
}

impl Reply {
    /// The longest reason that fits in a block.
    pub const REASON_BYTES: usize = 120;
}

/// One end's view of the chain of seals.
pub struct Transcript {
    secret: Secret,
    last_seal: [u8; 32],
}

impl Transcript {
    pub fn new(secret: Secret) -> Self {
        Self { secret, last_seal: HMAC::mac(PROTOCOL.to_ne_bytes(), secret) }
    }

    pub fn send(&mut self, mut stream: &TcpStream, message: &impl Serialize) -> io::Result<()> {
        stream.write_all(&self.seal(message))
    }

    pub fn receive<M: DeserializeOwned>(&mut self, mut stream: &TcpStream) -> io::Result<M> {
        let mut block = [0; BLOCK_BYTES];
        stream.read_exact(&mut block).map_err(explain)?;
        self.open(&block).ok_or_else(not_authenticated)
    }

    pub fn seal(&mut self, message: &impl Serialize) -> [u8; BLOCK_BYTES] {
        let mut block = [0; BLOCK_BYTES];
        let (body, seal) = block.split_at_mut(BODY_BYTES);
        postcard::to_slice(message, body).expect("every message fits in a block");
        self.last_seal = self.chain(body).finalize();
        seal.copy_from_slice(&self.last_seal);
        block
    }

    /// Nothing is parsed before its seal has been checked.
    pub fn open<M: DeserializeOwned>(&mut self, block: &[u8; BLOCK_BYTES]) -> Option<M> {
        let (body, seal) = block.split_last_chunk()?;
        self.chain(body).finalize_verify(seal).then_some(())?;
        self.last_seal = *seal;
        postcard::from_bytes(body).ok()
    }

    fn chain(&self, body: &[u8]) -> HMAC {
        let mut mac = HMAC::new(self.secret);
        mac.update(self.last_seal);
        mac.update(body);
        mac
    }
}

/// Rewords the error of a read or a write for the user.
pub(super) fn explain(error: io::Error) -> io::Error {
    match error.kind() {
        io::ErrorKind::WouldBlock => io::Error::other(format!("no answer in {} s", TIMEOUT.as_secs())),
        io::ErrorKind::UnexpectedEof => {
            io::Error::new(io::ErrorKind::ConnectionAborted, "the other end hung up during the handshake")
        }
        _ => error,
    }
}

pub(super) fn not_authenticated() -> io::Error {
    io::Error::other("the other end is not part of this job")
}

pub fn nonce() -> io::Result<u128> {
    hawser_sys::random::random_bytes().map(u128::from_ne_bytes)
}

/// Makes a connection blocking, with a timeout, for use outside the connecting thread.
pub(super) fn prepare(stream: &TcpStream) -> io::Result<()> {
    stream.set_nonblocking(false)?;
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(TIMEOUT))
}

/// Turns on keepalives that fail the connection after 3 s of silence from the peer's kernel. A path has them off,
/// because the timeout would also end it while a stopped peer's receive window is closed.
pub(super) fn set_keepalive(stream: &TcpStream, is_on: bool) -> io::Result<()> {
    const SECOND: Duration = Duration::from_secs(1);
    if is_on {
        sockopt::set_tcp_keepidle(stream, SECOND)?;
        sockopt::set_tcp_keepintvl(stream, SECOND)?;
    }
    sockopt::set_socket_keepalive(stream, is_on)?;
    Ok(sockopt::set_tcp_user_timeout(stream, if is_on { 3000 } else { 0 })?)
}

/// Waits for the other end to speak, for as long as its kernel answers: a stopped process is no fault.
pub(super) fn await_peer(stream: &TcpStream, is_pointless: impl Fn() -> bool) -> io::Result<()> {
    set_keepalive(stream, true)?;
    let pause = Timespec { tv_sec: 1, tv_nsec: 0 };
    while poll(&mut [PollFd::new(stream, PollFlags::IN)], Some(&pause)) != Ok(1) {
        if is_pointless() {
            return Err(io::Error::other("no answer"));
        }
    }
    set_keepalive(stream, false)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hello(nonce: u128) -> Hello {
        Hello {
            job: 0,
            from: 1,
            to: 0,
            incarnation: 2,
            nonce,
            service: Service::AddressUpdate,
            update_bytes: 0,
            padding_bytes: 0,
        }
    }

    #[test]
    fn a_block_opens_only_unchanged_and_with_the_same_secret() {
        let block = Transcript::new([1; 32]).seal(&hello(5));
        assert_eq!(Transcript::new([1; 32]).open::<Hello>(&block).map(|hello| hello.nonce), Some(5));
        assert!(Transcript::new([2; 32]).open::<Hello>(&block).is_none());
        for at in 0..BLOCK_BYTES {
            let mut changed = block;
            changed[at] ^= 1;
            assert!(Transcript::new([1; 32]).open::<Hello>(&changed).is_none(), "byte {at}");
        }
    }

    #[test]
    fn a_recorded_confirmation_does_not_answer_a_new_reply() {
        let confirms = |recorded_nonce, fresh_nonce| {
            let (mut dialler, mut listener) = (Transcript::new([1; 32]), Transcript::new([1; 32]));
            listener.open::<Hello>(&dialler.seal(&hello(5))).unwrap();
            dialler.seal(&Reply { nonce: recorded_nonce, answer: Ok(None), update_bytes: 0 });
            listener.seal(&Reply { nonce: fresh_nonce, answer: Ok(None), update_bytes: 0 });
            listener.open::<()>(&dialler.seal(&())).is_some()
        };
        assert!(confirms(7, 7) && !confirms(7, 8));
    }

    #[test]
    fn the_longest_messages_fit_in_a_block() {
        // Every field at its widest, by way of the encoding: 0xff bytes continue a varint.
        let (short, long) = (&[0xff, 0xff, 3][..], &[0xff, 0xff, 0xff, 0xff, 15][..]);
        let end = [&[255], short, short, &[255; 17]].concat();
        let (pairing, identity) = postcard::from_bytes(
            &[&end, &end, short, &[255, 1, 1], long, long, &[255; 9], &[1], long, short, &[1], long, long]
                .concat(),
        )
        .unwrap();
        let mut transcript = Transcript::new([1; 32]);
        let (from, to, incarnation) = (u32::MAX, u32::MAX, u32::MAX);
        transcript.seal(&Hello {
            job: u64::MAX,
            from,
            to,
            incarnation,
            nonce: u128::MAX,
            service: Service::Rdma { pairing, pair: identity, is_promotion: true },
            padding_bytes: u16::MAX,
            update_bytes: u16::MAX,
        });
        transcript.seal(&Reply {
            nonce: u128::MAX,
            answer: Err(Refusal::Failed("x".repeat(Reply::REASON_BYTES))),
            update_bytes: u16::MAX,
        });
    }
}
