//! What a rank and the daemon on its node say to each other, over an abstract Unix socket.
//!
//! A frame is a little-endian `u32` length and that many bytes of one `postcard` message. The rank
//! finds the socket by name rather than inheriting it, because wrapper scripts close descriptors.

use std::fmt;
use std::io::Read;

use hawser_proto::checksum::{crc, damaged};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::NodeMap;

/// Raised with every change to the messages below. [`Request::Hello`] and [`Reply::Refused`] stay as they are.
pub const VERSION: u32 = 8;
pub const HEADER_BYTES: usize = size_of::<u32>();

/// The variable that holds a rank's [`Ticket`].
pub const TICKET_VARIABLE: &str = "HAWSER_TICKET";
/// A copy of the `PMI_FD`, `PMI_RANK` and `PMI_SIZE` that our daemon set. If they differ, a nested launcher has set
/// them.
pub const OWN_PMI_VARIABLE: &str = "PMI_HAWSER";
/// How often `mpirun --restarts` has started the job again.
pub const RESTART_VARIABLE: &str = "HAWSER_RESTART";
/// Starts each key that our library puts through PMI.
pub const PMI_KEY_PREFIX: &str = "hawser.";
/// Gives `mpirun --spawned` the port that its job connects to.
pub const PARENT_VARIABLE: &str = "SPAWNED_BY_HAWSER_PORT";
/// Tells `mpirun --spawned` where the free slots are: the root's host, a space and the value of [`SLOTS_KEY`]; or,
/// under another
/// launcher, how many slots are taken.
pub const SLOTS_VARIABLE: &str = "SPAWNED_BY_HAWSER_SLOTS";
/// What `mpirun` publishes for rank 0, if the job has slots on several hosts.
pub const SLOTS_KEY: &str = "mpirun.slots";
/// A daemon's socket and its process share a name that starts with this, so that a rank whose
/// environment was cleared still finds the socket among its ancestors.
pub const DAEMON_PREFIX: &str = "hawserd-";

/// The owner of a value that the ranks have agreed on by [`Request::Propose`].
pub const ALL_RANKS: u32 = u32::MAX - 1;

/// Where a rank's daemon listens, and the proof that it is that rank.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ticket {
    pub socket: String,
    pub rank: u32,
    pub secret: u128,
}

impl Ticket {
    pub fn parse(text: &str) -> Option<Ticket> {
        let (socket, rest) = text.split_once(':')?;
        let (rank, secret) = rest.split_once(':')?;
        let secret = u128::from_str_radix(secret, 16).ok()?;
        Some(Ticket { socket: socket.into(), rank: rank.parse().ok()?, secret })
    }
}

impl fmt::Display for Ticket {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}:{}:{:x}", self.socket, self.rank, self.secret)
    }
}

/// What a rank learns from its launcher on joining.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RankInfo {
    pub rank: u32,
    pub nodes: NodeMap,
    pub universe_size: u32,
    pub app_number: u32,
    pub host_name: String,
    pub is_oversubscribed: bool,
    /// The port of the job that spawned this one.
    pub parent: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Without a ticket, the daemon goes by the ancestry of the process.
    Hello {
        version: u32,
        ticket: Option<Ticket>,
    },
    /// Sent by the guard in place of `Hello`, as the single byte 1: another MPI is about to start here.
    /// Any reply allows it to start.
    ForeignMpi,
    Put {
        key: String,
        value: Vec<u8>,
    },
    Fence,
    Get {
        rank: u32,
        key: String,
    },
    Abort {
        status: i32,
        cause: String,
    },
    Finalize,
    /// The rank is about to die of this signal.
    Crash {
        signal: i32,
        report: String,
    },
    /// Text that `mpirun` adds to its message, but only if the job fails.
    FailureNote(String),
    /// Is answered with the first value that any rank has proposed since the last fence, as that of [`ALL_RANKS`].
    Propose {
        key: String,
        value: Vec<u8>,
    },
    /// This rank cannot finish unless that one starts MPI.
    Expect(u32),
    /// A fence that does not wait for ranks which have ended.
    LastFence,
    /// Asks for the secret that all ranks get until the next fence.
    Secret,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    Refused(String),
    Welcome(RankInfo),
    /// Another process has joined as this rank. The caller is its child, and runs as a singleton.
    Taken,
    Fenced,
    Secret(crate::Secret),
    Value {
        rank: u32,
        key: String,
        value: Option<Vec<u8>>,
    },
    /// Comes unasked, in a job with fault tolerance: these ranks are gone.
    Died(Vec<u32>),
}

pub fn frame(message: &impl Serialize) -> Vec<u8> {
    let mut frame = postcard::to_extend(message, vec![0; HEADER_BYTES]).expect("messages have known lengths");
    let length = (frame.len() - HEADER_BYTES) as u32;
    frame[..HEADER_BYTES].copy_from_slice(&length.to_le_bytes());
    frame
}

/// A frame that may cross a network: it follows the checksums of its header and of its body. The header has its own, so
/// that a damaged length is never waited for.
pub fn summed_frame(message: &impl Serialize) -> Vec<u8> {
    let frame = frame(message);
    let (header, body) = frame.split_at(HEADER_BYTES);
    [[header, body].map(|part| crc(part).to_le_bytes()).as_flattened(), &frame].concat()
}

/// Waits for one message of [`summed_frame`].
pub fn read_summed<T: DeserializeOwned>(mut stream: impl Read) -> std::io::Result<T> {
    let (mut words, mut body) = ([[0; HEADER_BYTES]; 3], Vec::new());
    stream.read_exact(words.as_flattened_mut())?;
    let [header_sum, body_sum, header] = words;
    let check = |bytes: &[u8], sum| if crc(bytes).to_le_bytes() == sum { Ok(()) } else { Err(damaged()) };
    check(&header, header_sum)?;
    stream.take(body_length(header) as u64).read_to_end(&mut body)?;
    check(&body, body_sum).and_then(|()| decode(&body))
}

/// All of a [`Request::Crash`]'s frame but the bytes of its report, made without allocating.
pub(crate) fn head_of_crash<'a>(signal: i32, report: &str, room: &'a mut [u8; 32]) -> &'a [u8] {
    const VARIANT: u32 = 7;
    let (header, rest) = room.split_at_mut(HEADER_BYTES);
    let length = postcard::to_slice(&(VARIANT, signal, report.len()), rest).expect("three numbers fit").len();
    header.copy_from_slice(&((length + report.len()) as u32).to_le_bytes());
    &room[..HEADER_BYTES + length]
}

pub fn body_length(header: [u8; HEADER_BYTES]) -> usize {
    u32::from_le_bytes(header) as usize
}

/// Waits for one message.
pub fn read<T: DeserializeOwned>(mut stream: impl Read) -> std::io::Result<T> {
    let (mut header, mut body) = ([0; HEADER_BYTES], Vec::new());
    stream.read_exact(&mut header)?;
    stream.take(body_length(header) as u64).read_to_end(&mut body)?;
    decode(&body)
}

pub fn decode<T: DeserializeOwned>(body: &[u8]) -> std::io::Result<T> {
    postcard::from_bytes(body).map_err(|error| std::io::Error::other(format!("malformed message: {error}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_guards_fixed_bytes_are_a_foreign_mpi_request() {
        assert_eq!(frame(&Request::ForeignMpi), [1, 0, 0, 0, 1]);
    }

    #[test]
    fn a_crash_is_framed_alike_with_and_without_the_heap() {
        let report = "#0 main".repeat(100);
        let pieces = [head_of_crash(11, &report, &mut [0; _]), report.as_bytes()].concat();
        assert_eq!(pieces, frame(&Request::Crash { signal: 11, report }));
    }

    #[test]
    fn a_summed_frame_with_any_bit_changed_is_refused() {
        let frame = summed_frame(&(7u8, "seven"));
        assert_eq!(read_summed::<(u8, String)>(&frame[..]).unwrap(), (7, "seven".into()));
        for bit in 0..8 * frame.len() {
            let mut changed = frame.clone();
            changed[bit / 8] ^= 1 << (bit % 8);
            assert!(hawser_proto::checksum::is_damage(
                &read_summed::<(u8, String)>(&changed[..]).unwrap_err()
            ));
        }
    }

    #[test]
    fn a_ticket_survives_the_environment() {
        let ticket = Ticket { socket: "hawserd-00c0ffe".into(), rank: 12, secret: u128::MAX - 5 };
        assert_eq!(Ticket::parse(&ticket.to_string()), Some(ticket));
        assert_eq!(Ticket::parse("hawserd-00c0ffe:12"), None);
    }
}
