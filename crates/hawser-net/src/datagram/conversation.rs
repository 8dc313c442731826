//! A socket as the connecting thread uses it: opening and accepting streams, with async reads and writes.

use std::future::poll_fn;
use std::io;
use std::ops::Deref;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use rustix::event::PollFlags;

use super::packet::{self, HEADER_BYTES};
use super::receiver::Owed;
use super::socket::{Entry, Owner, Socket, Table};
use super::{Destination, Prepared, Resolution};
use crate::connect::wire_up::Secret;
use crate::executor::{ready, sleep, timeout};
use crate::rail::{IoVec, PathStatus, device_removed};
use crate::wait_set::EventFd;

/// Between attempts to write, while the window is closed or the provider connects.
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

impl Socket {
    pub fn has_rail(&self) -> bool {
        self.lock().has_rail
    }

    pub fn resolve(&self, address: &[u8], prepared: Option<Prepared>) -> io::Result<Resolution> {
        self.lock().device.as_mut().ok_or_else(device_removed)?.resolve(address, prepared)
    }

    /// `id` must be random. `own_address` is what the peer is to resolve.
    pub fn open(
        self: &Arc<Self>,
        id: u64,
        to: Destination,
        secret: &Secret,
        own_address: &[u8],
    ) -> io::Result<Conversation> {
        let (opening, conversation) = (packet::opening(secret, id, own_address), self.begin(id, to));
        conversation
            .lock_and_wake(|table| table.with(id, |entry, device| entry.stream.open(device, &opening)))?;
        Ok(conversation)
    }

    /// A stream with no opening, which the peer must begin too.
    pub fn begin(self: &Arc<Self>, id: u64, to: Destination) -> Conversation {
        self.lock().insert(id, Some(to));
        Conversation(Some(StreamRef { socket: Arc::clone(self), id }))
    }

    /// Waits for dials, and returns each with the address to resolve. `None` once the device is gone.
    pub async fn accept(self: &Arc<Self>) -> Option<Vec<(Conversation, Vec<u8>)>> {
        let arrivals = poll_fn(|context| {
            let mut table = self.lock();
            table.acceptor = Some(context.waker().clone());
            match table.device {
                Some(_) if table.arrivals.is_empty() => Poll::Pending,
                Some(_) => Poll::Ready(Some(std::mem::take(&mut table.arrivals))),
                None => Poll::Ready(None),
            }
        });
        let own = |(id, address)| (Conversation(Some(StreamRef { socket: Arc::clone(self), id })), address);
        Some(arrivals.await?.into_iter().map(own).collect())
    }

    /// Polls the socket until it has a rail. Time is counted from `epoch`, as the rail will.
    pub async fn drive(&self, epoch: Instant) -> io::Result<()> {
        let news = EventFd::new()?;
        let watched =
            Vec::from_iter([news.as_fd()].into_iter().chain(self.wait_fd.as_ref().map(AsFd::as_fd)));
        loop {
            news.clear();
            let pause = {
                let mut table = self.lock();
                if table.has_rail || table.device.is_none() {
                    return Ok(());
                }
                table.driver = Some(news.clone());
                let happened = table.poll(None);
                table.tick(epoch.elapsed());
                if happened { Some(Duration::ZERO) } else { table.arm(epoch.elapsed()) }
            };
            // The tasks that the poll has woken get their turn.
            sleep(Duration::ZERO).await;
            match pause {
                Some(pause) => _ = timeout(pause, ready(&watched, PollFlags::IN)).await,
                None => _ = ready(&watched, PollFlags::IN).await,
            }
        }
    }
}

/// Names a stream. Once that has ended or become a path, waits end and checks fail.
#[derive(Clone)]
pub(crate) struct StreamRef {
    pub(super) socket: Arc<Socket>,
    pub(super) id: u64,
}

impl StreamRef {
    /// For what may start a timer.
    fn lock_and_wake<T>(&self, action: impl FnOnce(&mut Table) -> io::Result<T>) -> io::Result<T> {
        let mut table = self.socket.lock();
        let outcome =
            if table.has(self.id) { action(&mut table) } else { Err(io::ErrorKind::NotConnected.into()) };
        table.wake_driver();
        outcome
    }

    /// Waits until `attempt` gives something. After a failure of the stream it gets one more chance.
    async fn wait<T>(&self, mut attempt: impl FnMut(&mut Entry) -> Option<T>) -> io::Result<T> {
        poll_fn(|context| {
            let mut table = self.socket.lock();
            if !table.has(self.id) {
                return Poll::Ready(Err(io::ErrorKind::NotConnected.into()));
            }
            let outcome = table.with(self.id, |entry, _| {
                if let Owner::Task(waker) = &mut entry.owner {
                    *waker = Some(context.waker().clone());
                }
                attempt(entry).map(Ok).or_else(|| entry.error().map(Err))
            });
            outcome.unwrap_or_else(|error| Some(Err(error))).map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }

    /// Until the other end has spoken or hung up.
    pub async fn readable(&self) {
        _ = self.wait(|entry| entry.stream.receiver.is_readable().then_some(())).await;
    }

    /// Until all that was written has arrived.
    pub async fn delivered(&self) -> io::Result<()> {
        self.wait(|entry| entry.stream.sender.has_all_arrived().then_some(())).await
    }

    pub fn check(&self) -> io::Result<PathStatus> {
        let mut table = self.socket.lock();
        if table.has(self.id) { table.check(self.id) } else { Err(io::ErrorKind::NotConnected.into()) }
    }

    /// How often later packets have shown that some were lost.
    pub fn losses(&self) -> u32 {
        self.inspect(|entry| entry.stream.sender.losses)
    }

    /// How much fills a packet.
    pub fn payload_bytes(&self) -> usize {
        self.inspect(|entry| entry.stream.to.map_or(0, |to| to.packet_bytes - HEADER_BYTES as u32)) as usize
    }

    fn inspect(&self, read: impl FnOnce(&Entry) -> u32) -> u32 {
        let mut table = self.socket.lock();
        if table.has(self.id) { table.with(self.id, |entry, _| read(entry)).unwrap_or(0) } else { 0 }
    }
}

/// A stream that is not a path. Dropping it ends the stream, once what was written has arrived.
pub(crate) struct Conversation(Option<StreamRef>);

impl Deref for Conversation {
    type Target = StreamRef;

    fn deref(&self) -> &StreamRef {
        self.0.as_ref().expect("only adoption takes it")
    }
}

impl Conversation {
    /// For one that was accepted.
    pub fn answer_to(&self, to: Destination) -> io::Result<()> {
        self.lock_and_wake(|table| table.with(self.id, |entry, _| entry.stream.to = Some(to)))
    }

    /// `key` stands for the peer's host and port.
    pub fn set_far_port(&self, key: u64) {
        self.socket.lock().set_far_port(self.id, key);
    }

    pub async fn write(&self, mut bytes: &[u8]) -> io::Result<()> {
        // What overtakes the opening is dropped, and a reliable device would not send it again.
        self.wait(|entry| (entry.stream.is_accepted() || !entry.stream.is_reliable).then_some(())).await?;
        let mut pause = SHORTEST_PAUSE;
        while !bytes.is_empty() {
            // SAFETY: it is a slice.
            let taken = self.lock_and_wake(|table| unsafe { table.write(self.id, &[IoVec::of(bytes)]) })?;
            bytes = &bytes[taken..];
            if taken == 0 {
                sleep(pause).await;
                pause = LONGEST_PAUSE.min(pause + pause / 4);
            }
        }
        Ok(())
    }

    pub async fn read(&self, bytes: &mut [u8]) -> io::Result<()> {
        let mut filled = 0;
        self.wait(|entry| {
            let receiver = &mut entry.stream.receiver;
            while filled < bytes.len()
                && receiver.read(bytes.len() - filled, |part| {
                    bytes[filled..][..part.len()].copy_from_slice(part);
                    filled += part.len();
                })
            {}
            (filled == bytes.len()).then_some(())
        })
        .await?;
        self.lock_and_wake(|_| Ok(()))
    }

    pub(super) fn adopt(mut self) -> StreamRef {
        self.0.take().expect("only adoption takes it")
    }
}

impl Drop for Conversation {
    fn drop(&mut self) {
        let Some(StreamRef { socket, id }) = &self.0 else { return };
        let mut table = socket.lock();
        let lingers = table.with(*id, |entry, device| {
            // The peer may be waiting to hear that its last words have come.
            entry.stream.receiver.owe(Owed::Now);
            let lingers = entry.stream.heard > 0 && !entry.stream.sender.has_all_arrived();
            if entry.stream.heard > 0 {
                entry.stream.flush(device);
            }
            entry.owner = Owner::Nobody(None);
            lingers
        });
        if lingers.unwrap_or(false) { table.wake_driver() } else { table.remove(*id) }
    }
}
