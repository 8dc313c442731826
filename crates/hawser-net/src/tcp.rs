//! The rail that all TCP connections share.
//!
//! A few busy sockets are *hot*: every poll reads them directly, and they are out of the epoll set. That saves the
//! reader a system call and the kernel a wake-up. All others are in the set, as is every socket before a sleep.

use std::any::Any;
use std::io;
use std::mem::MaybeUninit;
use std::net::{Shutdown, TcpStream};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use hawser_proto::Peer;
use hawser_proto::frame::{HEADER_BYTES, MAX_INLINE};
use rustc_hash::FxHashMap;
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::net::sockopt::{set_tcp_congestion, tcp_congestion};

use crate::rail::{Events, IoVec, PathStatus, Rail};

const HOT_SOCKETS: usize = 3;
const HOT_FOR: Duration = Duration::from_millis(5);
/// A thread that sleeps between polls gains nothing from hot sockets.
const POLLS_BEFORE_HEATING: u32 = 32;
/// A tight polling loop, which may be waiting for shared memory, asks epoll only this often.
const EPOLL_EVERY: Duration = Duration::from_micros(3);
/// Holds the longest message whole.
const STAGING_BYTES: usize = 68 << 10;
const _: () = assert!(HEADER_BYTES + MAX_INLINE <= STAGING_BYTES);
/// How much is read beyond bytes that go straight to a user buffer: enough for the next header, and cheap to copy.
const LOOKAHEAD_BYTES: usize = 256;
const READS_PER_POLL: usize = 8;
/// Lets the kernel repeat a lost packet once, which it does after 200 ms.
pub(crate) const STALL_TIMEOUT: Duration = Duration::from_millis(250);

struct Socket {
    stream: TcpStream,
    /// The last write was cut short, so room to write is an event.
    blocked: bool,
    /// What the epoll set watches it for; `None` while it is hot.
    watched: Option<EventFlags>,
    written: u64,
    /// How much of that the peer's kernel had acknowledged at the last liveness check.
    acknowledged: u64,
}

pub(crate) struct TcpRail {
    epoll: OwnedFd,
    sockets: FxHashMap<Peer, Socket>,
    /// Each with the last time that it had data.
    hot: Vec<(Peer, Duration)>,
    polls_since_arm: u32,
    next_epoll: Duration,
    staging: Box<[u8]>,
}

impl Socket {
    /// Brings the epoll set up to date with this socket.
    fn watch(&mut self, epoll: &OwnedFd, peer: Peer) -> io::Result<()> {
        let flags = if self.blocked { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN };
        let data = EventData::new_u64(peer.0.into());
        match self.watched {
            None => epoll::add(epoll, &self.stream, data, flags)?,
            Some(watched) if watched != flags => epoll::modify(epoll, &self.stream, data, flags)?,
            Some(_) => {}
        }
        self.watched = Some(flags);
        Ok(())
    }
}

impl TcpRail {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            epoll: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            sockets: FxHashMap::default(),
            hot: Vec::with_capacity(HOT_SOCKETS),
            polls_since_arm: 0,
            next_epoll: Duration::ZERO,
            staging: vec![0; STAGING_BYTES].into(),
        })
    }

    /// Reads what `peer` has sent. Returns whether there was data or an error.
    fn receive(&mut self, peer: Peer, events: &mut dyn Events) -> bool {
        let stream = &self.sockets[&peer].stream;
        for round in 0..READS_PER_POLL {
            let target = events.bulk_target(peer).unwrap_or(IoVec::EMPTY);
            let length = if target.length > 0 { LOOKAHEAD_BYTES } else { STAGING_BYTES };
            let iovecs = [target, IoVec { start: self.staging.as_mut_ptr(), length }];
            // SAFETY: the target is writable until the next event, and the staging buffer is ours.
            let bytes = match unsafe { receive(stream, &iovecs[usize::from(target.length == 0)..]) } {
                Ok(None) => return round > 0,
                Ok(Some(0)) => {
                    Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the peer closed the connection"))
                }
                Ok(Some(bytes)) => Ok(bytes),
                Err(error) => Err(error),
            };
            let Ok(bytes) = bytes.map_err(|error| events.failed(peer, error)) else { break };
            if target.length > 0 {
                events.placed(peer, bytes.min(target.length));
            }
            if bytes > target.length {
                events.received(peer, &self.staging[..bytes - target.length]);
            }
            if bytes < target.length + length {
                break;
            }
        }
        true
    }

    fn poll_cold(&mut self, now: Duration, events: &mut dyn Events) -> bool {
        let mut space = [MaybeUninit::uninit(); 64];
        let Ok((ready, _)) = epoll::wait(&self.epoll, &mut space, Some(&Timespec::default())) else {
            return false;
        };
        let mut happened = false;
        for event in ready.iter() {
            let (peer, flags) = (Peer(event.data.u64() as u32), event.flags);
            // Room is reported once. The flush after this poll asks for it again if it has more to write than fits.
            if flags.contains(EventFlags::OUT) {
                let socket = self.sockets.get_mut(&peer).expect("a watched socket is open");
                socket.blocked = false;
                _ = socket.watch(&self.epoll, peer).map_err(|cause| events.failed(peer, cause));
            }
            if flags == EventFlags::OUT {
                continue;
            }
            happened |= self.receive(peer, events);
            if self.hot.len() < HOT_SOCKETS && self.polls_since_arm >= POLLS_BEFORE_HEATING {
                let socket = self.sockets.get_mut(&peer).expect("a watched socket is open");
                if epoll::delete(&self.epoll, &socket.stream).is_ok() {
                    socket.watched = None;
                    self.hot.push((peer, now));
                }
            }
        }
        happened
    }

    /// Puts sockets that have been quiet since `before` back in the epoll set, if it will take them.
    fn cool(&mut self, before: Duration) {
        self.hot.retain(|&(peer, last_data)| {
            last_data >= before
                || self.sockets.get_mut(&peer).is_some_and(|socket| socket.watch(&self.epoll, peer).is_err())
        });
    }
}

impl Rail for TcpRail {
    fn adopt(&mut self, peer: Peer, connection: Box<dyn Any + Send>) -> io::Result<()> {
        let stream = *connection.downcast().expect("the TCP rail is given streams");
        avoid_pacing(&stream);
        let mut socket = Socket { stream, blocked: false, watched: None, written: 0, acknowledged: 0 };
        socket.watch(&self.epoll, peer)?;
        self.sockets.insert(peer, socket);
        Ok(())
    }

    fn close(&mut self, peer: Peer) {
        self.hot.retain(|hot| hot.0 != peer);
        let socket = self.sockets.remove(&peer).expect("only open paths are closed");
        // Closing is not enough while a forked child holds a copy of the descriptor.
        if socket.watched.is_some() {
            epoll::delete(&self.epoll, &socket.stream).expect("a watched socket is in the set");
        }
        _ = socket.stream.shutdown(Shutdown::Both);
    }

    unsafe fn write(&mut self, peer: Peer, iovecs: &[IoVec]) -> io::Result<usize> {
        let socket = self.sockets.get_mut(&peer).expect("only open paths are written to");
        // SAFETY: the caller vouches for the buffers.
        let taken = unsafe { send(&socket.stream, iovecs) }?.unwrap_or(0);
        socket.written += taken as u64;
        socket.blocked = taken < iovecs.iter().map(|iovec| iovec.length).sum();
        if socket.watched.is_some() {
            socket.watch(&self.epoll, peer)?;
        }
        Ok(taken)
    }

    fn poll(&mut self, events: &mut dyn Events) -> bool {
        if self.sockets.is_empty() {
            return false;
        }
        let (now, mut happened) = (events.now(), false);
        for index in 0..self.hot.len() {
            if self.receive(self.hot[index].0, events) {
                self.hot[index].1 = now;
                happened = true;
            }
        }
        if now >= self.next_epoll {
            self.cool(now.saturating_sub(HOT_FOR));
            if self.sockets.len() > self.hot.len() {
                happened |= self.poll_cold(now, events);
            }
            self.next_epoll = now + EPOLL_EVERY;
        }
        self.polls_since_arm = self.polls_since_arm.saturating_add(1);
        happened
    }

    fn check_path(&mut self, peer: Peer) -> io::Result<PathStatus> {
        let socket = self.sockets.get_mut(&peer).expect("only open paths have a pulse");
        let send_queue = hawser_sys::tcp::send_queue(&socket.stream)?;
        let acknowledged = socket.written.saturating_sub(send_queue.bytes as u64);
        let moved = std::mem::replace(&mut socket.acknowledged, acknowledged) != acknowledged;
        Ok(if send_queue.bytes == 0 {
            PathStatus::Idle
        } else if moved
            || send_queue.is_window_closed
            || send_queue.since_last_ack < 2 * send_queue.round_trip
        {
            PathStatus::Moving
        } else {
            PathStatus::Stuck
        })
    }

    fn stall_timeout(&self) -> Duration {
        STALL_TIMEOUT
    }

    fn arm(&mut self, _: Duration) -> Option<Duration> {
        (self.polls_since_arm, self.next_epoll) = (0, Duration::ZERO);
        self.cool(Duration::MAX);
        (!self.hot.is_empty()).then_some(Duration::ZERO)
    }

    fn wait_fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.epoll.as_fd())
    }
}

/// # Safety
/// The buffers must be readable.
unsafe fn send(stream: &TcpStream, iovecs: &[IoVec]) -> io::Result<Option<usize>> {
    let (fd, flags) = (stream.as_raw_fd(), libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL);
    // SAFETY: the kernel only reads the buffers, and only during the call.
    let sent = outcome(unsafe {
        match iovecs {
            [iovec] => libc::send(fd, iovec.start.cast(), iovec.length, flags),
            _ => libc::sendmsg(fd, &message(iovecs), flags),
        }
    });
    // SAFETY: the caller's promise.
    sent.inspect_err(|error| fault_at(error, iovecs, |byte| _ = unsafe { byte.read_volatile() }))
}

/// # Safety
/// The buffers must be writable.
unsafe fn receive(stream: &TcpStream, iovecs: &[IoVec]) -> io::Result<Option<usize>> {
    let (fd, flags) = (stream.as_raw_fd(), libc::MSG_DONTWAIT);
    // SAFETY: the kernel writes only within the buffers, and only during the call.
    let received = outcome(unsafe {
        match iovecs {
            [iovec] => libc::recv(fd, iovec.start.cast(), iovec.length, flags),
            _ => libc::recvmsg(fd, &mut message(iovecs), flags),
        }
    });
    received.inspect_err(|error| {
        // SAFETY: the caller's promise. Each byte keeps its value.
        fault_at(error, iovecs, |byte| unsafe { byte.write_volatile(byte.read_volatile()) })
    })
}

/// `EFAULT` means that the program passed a bad buffer, which no failover would mend. Touching each page crashes
/// the rank, as a copy through shared memory would have.
#[cold]
fn fault_at(error: &io::Error, iovecs: &[IoVec], touch: impl Fn(*mut u8)) {
    const SMALLEST_PAGE_BYTES: usize = 4096;
    for iovec in iovecs.iter().filter(|_| error.raw_os_error() == Some(libc::EFAULT)) {
        let offsets = (0..iovec.length).step_by(SMALLEST_PAGE_BYTES).chain(iovec.length.checked_sub(1));
        offsets.for_each(|offset| touch(iovec.start.wrapping_add(offset)));
    }
}

/// BBR paces a connection at the share of the link that it last had, and so leaves the link idle between bursts that
/// overlap differently. Any other choice of the site's stays. Reno needs no privilege.
fn avoid_pacing(stream: &TcpStream) {
    if tcp_congestion(stream).is_ok_and(|name| name.starts_with("bbr")) {
        _ = set_tcp_congestion(stream, "cubic").or_else(|_| set_tcp_congestion(stream, "reno"));
    }
}

fn message(iovecs: &[IoVec]) -> libc::msghdr {
    // SAFETY: a `msghdr` of zeroes is an empty message.
    let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
    message.msg_iov = iovecs.as_ptr().cast_mut().cast();
    message.msg_iovlen = iovecs.len() as _;
    message
}

/// `None` means "not now".
fn outcome(returned: isize) -> io::Result<Option<usize>> {
    if let Ok(bytes) = usize::try_from(returned) {
        return Ok(Some(bytes));
    }
    let error = io::Error::last_os_error();
    match error.kind() {
        io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted => Ok(None),
        _ => Err(error),
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::net::{Ipv4Addr, TcpListener};

    use rustix::event::{PollFd, PollFlags, poll};

    use super::*;

    #[test]
    fn the_peer_learns_of_a_close_even_while_a_child_holds_the_socket() {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let near = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (_inherited, mut far) = (near.try_clone().unwrap(), listener.accept().unwrap().0);
        let mut rail = TcpRail::new().unwrap();
        rail.adopt(Peer(1), Box::new(near)).unwrap();
        rail.close(Peer(1));
        far.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
        assert_eq!(far.read(&mut [0]).unwrap(), 0);
    }

    #[test]
    fn a_connection_keeps_its_congestion_control_unless_that_paces() {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        // Not every kernel has BBR.
        for wanted in ["reno", "bbr"] {
            let stream = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
            _ = set_tcp_congestion(&stream, wanted);
            let before = tcp_congestion(&stream).unwrap();
            TcpRail::new().unwrap().adopt(Peer(1), Box::new(stream.try_clone().unwrap())).unwrap();
            let after = tcp_congestion(&stream).unwrap();
            assert!(
                if before == "bbr" { ["cubic", "reno"].contains(&&*after) } else { after == before },
                "{after}"
            );
        }
    }

    struct NoEvents;

    impl Events for NoEvents {
        fn received(&mut self, _: Peer, _: &[u8]) {}
        fn placed(&mut self, _: Peer, _: usize) {}
        fn transferred(&mut self, _: Peer, _: usize) {}
        fn dispose(&mut self, _: Box<dyn Send>) {}

        fn now(&mut self) -> Duration {
            Duration::ZERO
        }

        fn bulk_target(&mut self, _: Peer) -> Option<IoVec> {
            None
        }

        fn failed(&mut self, _: Peer, cause: io::Error) {
            panic!("{cause}");
        }
    }

    /// There may be nothing left to write by then: an acknowledgement ends a retransmission.
    #[test]
    fn room_to_write_wakes_a_sleeper_once_even_if_nothing_more_is_written() {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let near = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (mut rail, mut far) = (TcpRail::new().unwrap(), listener.accept().unwrap().0);
        rail.adopt(Peer(1), Box::new(near)).unwrap();
        let (block, mut written) = (vec![0; 1 << 20], 0);
        while !rail.sockets[&Peer(1)].blocked {
            // SAFETY: the block outlives the call.
            written += unsafe { rail.write(Peer(1), &[IoVec::of(&block)]) }.unwrap();
        }
        far.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
        far.read_exact(&mut vec![0; written]).unwrap();
        let wakes_within = |rail: &TcpRail, tv_sec| {
            let limit = Timespec { tv_sec, tv_nsec: 0 };
            poll(&mut [PollFd::new(&rail.epoll, PollFlags::IN)], Some(&limit)).unwrap() > 0
        };
        assert!(rail.arm(Duration::ZERO).is_none() && wakes_within(&rail, 30));
        rail.poll(&mut NoEvents);
        assert!(rail.arm(Duration::ZERO).is_none() && !wakes_within(&rail, 0));
    }
}
