//! The rail over a socket: its paths are the streams that it has adopted.

use std::any::Any;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use hawser_proto::Peer;
use hawser_sys::verbs::Rights;
use rustc_hash::FxHashMap;

use super::Conversation;
use super::reads::Reads;
use super::socket::{Owner, Socket};
use crate::rail::{
    Direction, Events, Fence, IoVec, PathStatus, Rail, Rdma, Registration, RemoteMemory, device_removed,
};
use crate::verbs::UNCACHED_ZERO_COPY_BYTES;
use crate::wait_set::EventFd;

const STALL_TIMEOUT: Duration = Duration::from_millis(500);
/// A provider registers for each transfer, and reads only after a round trip.
const ZERO_COPY_BYTES: usize = 48 << 10;
/// A path is busy each time that it has carried this much: 4 MiB, or about a thousand short messages.
const BUSY_HEAT: usize = 4 << 20;
const LOOK_FOR_BUSY_EVERY: Duration = Duration::from_millis(10);
/// The longest sleep meanwhile: a provider may move their data only when it is polled.
const WHILE_READING: Duration = Duration::from_micros(100);

struct DatagramPath {
    stream: u64,
    /// The read that it waited for at the last check.
    oldest_read: Option<u64>,
    is_written: bool,
}

pub(crate) struct DatagramRail {
    socket: Arc<Socket>,
    paths: FxHashMap<Peer, DatagramPath>,
    /// `None` on a device that cannot read.
    reads: Option<Reads>,
    zero_copy_bytes: usize,
    /// The paths written to since they were last looked at. Only those can have become busy.
    written: Vec<Peer>,
    next_look: Duration,
}

impl DatagramRail {
    /// From now on the network drives the socket, and `wakes` is how the connecting thread gets it to.
    pub fn new(socket: Arc<Socket>, wakes: Option<EventFd>) -> Self {
        let mut table = socket.lock();
        table.wake_driver();
        (table.has_rail, table.driver) = (true, wakes);
        let reader = table.device.as_mut().and_then(|device| device.reader());
        let reads = reader.is_some().then(Reads::default);
        let is_slow = reader.is_some_and(|reader| reader.registers_slowly());
        let zero_copy_bytes = if is_slow { UNCACHED_ZERO_COPY_BYTES } else { ZERO_COPY_BYTES };
        drop(table);
        Self {
            socket,
            paths: FxHashMap::default(),
            reads,
            zero_copy_bytes,
            written: Vec::new(),
            next_look: Duration::ZERO,
        }
    }

    fn remove(&mut self, peer: Peer) -> bool {
        self.socket.lock().remove(self.paths.remove(&peer).expect("only open paths are closed").stream);
        self.reads.as_mut().is_none_or(|reads| reads.close(peer))
    }
}

impl Drop for DatagramRail {
    fn drop(&mut self) {
        self.socket.shut_down();
    }
}

impl Rail for DatagramRail {
    fn adopt(&mut self, peer: Peer, connection: Box<dyn Any + Send>) -> io::Result<()> {
        let conversation: Box<Conversation> =
            connection.downcast().expect("a datagram rail is given streams");
        // A card that is plugged in again has a new socket under the old name.
        if !Arc::ptr_eq(&conversation.socket, &self.socket) {
            return Err(device_removed());
        }
        self.socket
            .lock()
            .with(conversation.id, |entry, _| (entry.owner, entry.heat) = (Owner::Path(peer), 0))?;
        self.paths.insert(
            peer,
            DatagramPath { stream: conversation.adopt().id, oldest_read: None, is_written: false },
        );
        Ok(())
    }

    fn close(&mut self, peer: Peer) {
        self.remove(peer);
    }

    unsafe fn write(&mut self, peer: Peer, iovecs: &[IoVec]) -> io::Result<usize> {
        let path = self.paths.get_mut(&peer).expect("only open paths are written to");
        if !std::mem::replace(&mut path.is_written, true) {
            self.written.push(peer);
        }
        // SAFETY: as the caller promises.
        unsafe { self.socket.lock().write(path.stream, iovecs) }
    }

    fn poll(&mut self, events: &mut dyn Events) -> bool {
        let mut table = self.socket.lock();
        let mut happened = table.poll(Some(events));
        if let Some(reads) = self.reads.as_mut().filter(|reads| !reads.is_idle())
            && let Some(reader) = table.device.as_mut().and_then(|device| device.reader())
        {
            happened |= reads.poll(reader, events);
        }
        happened
    }

    fn tend(&mut self, now: Duration, events: &mut dyn Events) {
        let mut table = self.socket.lock();
        table.tick(now);
        if now < self.next_look {
            return;
        }
        self.next_look = now + LOOK_FOR_BUSY_EVERY;
        for peer in self.written.drain(..) {
            let Some(path) = self.paths.get_mut(&peer) else { continue };
            path.is_written = false;
            let cool = |heat: &mut usize| (*heat >= BUSY_HEAT).then(|| *heat = 0);
            if table
                .with(path.stream, |entry, _| cool(&mut entry.heat))
                .is_ok_and(|was_hot| was_hot.is_some())
            {
                events.is_busy(peer);
            }
        }
    }

    fn check_path(&mut self, peer: Peer) -> io::Result<PathStatus> {
        let path = self.paths.get_mut(&peer).expect("only open paths are checked");
        let status = self.socket.lock().check(path.stream)?;
        let oldest = self.reads.as_ref().and_then(|reads| reads.oldest(peer));
        Ok(match (std::mem::replace(&mut path.oldest_read, oldest), status) {
            (None, status) => status,
            // Packets may wait behind the data that is being read.
            (before, _) if before != oldest => PathStatus::Moving,
            (_, PathStatus::Stuck) => PathStatus::Stuck,
            _ => PathStatus::Congested,
        })
    }

    fn stall_timeout(&self) -> Duration {
        STALL_TIMEOUT
    }

    fn arm(&mut self, now: Duration) -> Option<Duration> {
        let is_reading = self.reads.as_ref().is_some_and(|reads| !reads.is_idle());
        self.socket.lock().arm(now).into_iter().chain(is_reading.then_some(WHILE_READING)).min()
    }

    fn wait_fd(&self) -> Option<BorrowedFd<'_>> {
        self.socket.wait_fd.as_ref().map(AsFd::as_fd)
    }

    fn is_connectionless(&self) -> bool {
        true
    }

    fn rdma(&mut self) -> Option<&mut dyn Rdma> {
        self.reads.is_some().then_some(self)
    }
}

impl Rdma for DatagramRail {
    fn zero_copy_bytes(&self) -> usize {
        self.zero_copy_bytes
    }

    /// Nothing could stop a peer's late write, short of closing the endpoint under all the others.
    fn confirms_writes(&self) -> bool {
        false
    }

    fn can_copy(&self) -> bool {
        false
    }

    unsafe fn register(&mut self, memory: IoVec, rights: Rights) -> Option<Box<dyn Registration>> {
        // SAFETY: as the caller promises.
        unsafe { self.socket.lock().device.as_mut()?.reader()?.register(memory, rights) }
    }

    unsafe fn start(
        &mut self,
        peer: Peer,
        direction: Direction,
        remote: RemoteMemory,
        local: IoVec,
        key: Option<u64>,
    ) -> io::Result<usize> {
        let key = key.filter(|_| direction == Direction::Read).expect("it neither writes nor copies");
        let reads = self.reads.as_mut().expect("it has said that it reads");
        self.socket.lock().with(self.paths[&peer].stream, |entry, device| {
            let from = entry.stream.to.expect("a path has a destination");
            let reader = device.reader().expect("it has said that it reads");
            // SAFETY: as the caller promises.
            unsafe { reads.start(reader, (peer, from), remote, local, key) }
        })
    }

    fn close_and_fence(&mut self, peer: Peer) -> Fence {
        if self.remove(peer) { Fence::Finished } else { Fence::Pending }
    }

    fn finish_fences(&mut self) {
        let mut table = self.socket.lock();
        if let Some((reads, reader)) =
            self.reads.as_mut().zip(table.device.as_mut().and_then(|device| device.reader()))
        {
            reads.abort(reader);
        }
    }
}
