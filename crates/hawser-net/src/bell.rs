//! The one descriptor that threads sleep on while they wait for the network.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::event::{EventfdFlags, epoll, eventfd};

/// Readable from the moment it is rung until it is cleared.
#[derive(Clone)]
pub(crate) struct Bell(Arc<OwnedFd>);

impl Bell {
    pub fn new() -> io::Result<Self> {
        Ok(Self(Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?)))
    }

    pub fn ring(&self) {
        // The only failure is a counter too full to count, and then the bell is ringing already.
        let _ = rustix::io::write(self, &1u64.to_ne_bytes());
    }

    pub fn clear(&self) {
        // The only failure is a bell that was not ringing.
        let _ = rustix::io::read(self, &mut [0; 8]);
    }
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Joins the rails' descriptors and a bell.
pub(crate) struct Waker {
    epoll: Arc<OwnedFd>,
    bell: Bell,
    armed: bool,
}

impl Waker {
    pub fn new<'a>(bell: Bell, rails: impl Iterator<Item = BorrowedFd<'a>>) -> io::Result<Self> {
        let waker = Self { epoll: Arc::new(epoll::create(epoll::CreateFlags::CLOEXEC)?), bell, armed: false };
        waker.watch(waker.bell.as_fd())?;
        for fd in rails {
            waker.watch(fd)?;
        }
        Ok(waker)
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
        self.bell.clear();
        self.armed = true;
    }

    /// Wakes whoever slept on the strength of the last `arm`: timers and watched sockets may have changed.
    #[inline]
    pub fn disturb(&mut self) {
        if std::mem::take(&mut self.armed) {
            self.bell.ring();
        }
    }
}
