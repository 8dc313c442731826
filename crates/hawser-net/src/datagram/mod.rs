//! Rails that need no connection from their device: one *socket* on a port reaches every peer.
//!
//! A socket carries *streams* of bytes, much as TCP would, over any [`Device`] that moves packets: a queue pair for
//! unreliable datagrams, or an endpoint of libfabric. A stream costs a few hundred bytes, and nothing of the device's.
//! It begins with a handshake, and then either becomes a path or ends, having served that of another kind of rail.
//!
//! | module | job |
//! |---|---|
//! | `packet` | What travels, and the seal that opens a stream |
//! | `stream`, `sender`, `receiver`, `congestion` | One stream: segmentation, selective retransmission, order. No I/O or clock. |
//! | `socket` | The streams of one device, and their timers |
//! | `conversation` | A stream as the connecting thread sees it |
//! | `rail`, `reads` | The streams that are paths, and their RDMA reads |

mod congestion;
mod conversation;
#[cfg(feature = "sim")]
pub(crate) mod fuzz;
mod packet;
mod rail;
mod reads;
mod receiver;
mod sender;
mod socket;
mod stream;

use std::any::Any;
use std::io;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use hawser_sys::verbs::Rights;

pub(crate) use self::conversation::{Conversation, StreamRef};
pub(crate) use self::rail::DatagramRail;
pub(crate) use self::reads::MOST_READS;
pub(crate) use self::socket::Socket;
use crate::rail::{IoVec, Registration, RemoteMemory};

/// How a device knows a peer's socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Destination {
    pub index: u32,
    /// Whatever else the device needs for each packet.
    pub detail: u64,
    /// The longest that both ends take.
    pub packet_bytes: u32,
}

pub(crate) type Prepared = Box<dyn Any + Send>;

pub(crate) enum Resolution {
    Done(Destination),
    /// First make this call, which may block. Calls with one key wait for the same thing.
    Needs(u128, Box<dyn FnOnce() -> io::Result<Prepared> + Send>),
}

pub(crate) enum Report<'a> {
    Packet(&'a [u8]),
    /// A reliable device has lost a packet to the destination of that index.
    Undeliverable(u32, io::Error),
}

/// When a device must next be polled.
pub(crate) enum Sleep {
    No,
    /// When its descriptor is readable.
    UntilEvent,
    AtMost(Duration),
}

/// Moves packets, in any order. One that is not reliable may also lose and double them.
pub(crate) trait Device: Send {
    fn is_reliable(&self) -> bool;

    /// `address` is in the device's own form. `prepared` is the result of the call that it last asked for.
    fn resolve(&mut self, address: &[u8], prepared: Option<Prepared>) -> io::Result<Resolution>;

    /// The stream to it has ended.
    fn forget(&mut self, _destination: Destination) {}

    /// Nothing of that stream ever arrived, so what was resolved for it may be out of date.
    fn doubt(&mut self, _destination: Destination) {}

    /// Copies the packet. False if there is no room for it now.
    fn send(&mut self, to: Destination, packet: &[u8]) -> bool;

    /// Returns whether anything has happened.
    fn poll(&mut self, report: &mut dyn FnMut(Report<'_>)) -> bool;

    /// Fails if the device knows that its port is out of action.
    fn check_port(&self) -> io::Result<()> {
        Ok(())
    }

    fn arm(&mut self) -> Sleep;

    fn wait_fd(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn reader(&mut self) -> Option<&mut dyn Reader> {
        None
    }
}

/// What a device adds that can read a peer's memory. Its reads finish in any order.
pub(crate) trait Reader {
    /// # Safety
    /// As for [`Rdma::register`](crate::rail::Rdma::register).
    unsafe fn register(&mut self, memory: IoVec, rights: Rights) -> Option<Box<dyn Registration>>;

    fn longest_read(&self) -> usize;

    fn registers_slowly(&self) -> bool {
        false
    }

    /// False if there is no room for it now.
    ///
    /// # Safety
    /// `local` lies in the registration with that `key`, and stays valid until the read has ended or is aborted.
    unsafe fn read(
        &mut self,
        id: u64,
        from: Destination,
        remote: RemoteMemory,
        local: IoVec,
        key: u64,
    ) -> io::Result<bool>;

    /// Returns whether any has ended.
    fn poll_reads(&mut self, ended: &mut dyn FnMut(u64, io::Result<()>)) -> bool;

    /// Stops all reads, from whichever peer. None of them is reported.
    fn abort_reads(&mut self);
}
