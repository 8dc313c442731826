//! The one descriptor that threads sleep on while they wait for the network.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::event::{EventfdFlags, epoll, eventfd};

/// An `eventfd`: readable from [`Self::signal`] until [`Self::clear`].
#[derive(Clone)]
pub(crate) struct EventFd(Arc<OwnedFd>);

impl EventFd {
    pub fn new() -> io::Result<Self> {
        Ok(Self(Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?)))
    }

    pub fn signal(&self) {
        // The only failure is a full counter, and then it is readable already.
        let _ = rustix::io::write(self, &1u64.to_ne_bytes());
    }

    pub fn clear(&self) {
        // The only failure is that it was not signalled.
        let _ = rustix::io::read(self, &mut [0; 8]);
    }
}

impl AsFd for EventFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// An epoll set of every rail's descriptor, and of an `eventfd` for all other causes of waking.
pub(crate) struct WaitSet {
    epoll: Arc<OwnedFd>,
    event_fd: EventFd,
    armed: bool,
}

impl WaitSet {
    pub fn new<'a>(event_fd: EventFd, rails: impl Iterator<Item = BorrowedFd<'a>>) -> io::Result<Self> {
        let wait_set =
            Self { epoll: Arc::new(epoll::create(epoll::CreateFlags::CLOEXEC)?), event_fd, armed: false };
        wait_set.watch(wait_set.event_fd.as_fd())?;
        for fd in rails {
            wait_set.watch(fd)?;
        }
        Ok(wait_set)
    }

    pub fn watch(&self, fd: BorrowedFd<'_>) -> io::Result<()> {
        Ok(epoll::add(&self.epoll, fd, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?)
    }

    /// Closing is not enough while a forked child holds a copy of the descriptor.
    pub fn unwatch(&self, fd: BorrowedFd<'_>) {
        epoll::delete(&self.epoll, fd).expect("a rail is watched");
    }

    pub fn fd(&self) -> Arc<OwnedFd> {
        Arc::clone(&self.epoll)
    }

    pub fn arm(&mut self) {
        self.event_fd.clear();
        self.armed = true;
    }

    /// Wakes a thread that has slept since the last `arm`, because its timeout or its sockets may be out of date.
    #[inline]
    pub fn wake(&mut self) {
        if std::mem::take(&mut self.armed) {
            self.event_fd.signal();
        }
    }
}
