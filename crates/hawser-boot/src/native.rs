//! The rank's end of [`crate::wire`].
//!
//! Threads share one socket. Whichever waiter finds nobody reading reads one reply for all of them, so
//! a thread that sits in a fence holds up no other.

use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::sync::{Condvar, Mutex};
use std::time::Duration;

use hawser_sys::process;
use rustix::net::{SendFlags, send};

use crate::launcher::Service;
use crate::wire::{self, Place, Reply, Request, Ticket};
use crate::{BootError, MAX_VALUE_BYTES};

/// An aborting rank waits this long to be killed. Were it to exit first, its peers might report that instead.
const ABORT_PATIENCE: Duration = Duration::from_secs(3);

pub(crate) enum Joined {
    Rank(Place, Native),
    ChildOfRank,
    NoDaemon,
}

pub(crate) struct Native {
    socket: UnixStream,
    sending: Mutex<()>,
    inbox: Mutex<Inbox>,
    inbox_changed: Condvar,
}

#[derive(Default)]
struct Inbox {
    replies: Vec<Reply>,
    being_filled: bool,
}

impl Native {
    pub(crate) fn join() -> Result<Joined, BootError> {
        let ticket = std::env::var(wire::TICKET_VARIABLE).ok().and_then(|text| Ticket::parse(&text));
        let Some(name) = ticket.as_ref().map(|ticket| ticket.socket.clone()).or_else(daemon_among_ancestors)
        else {
            return Ok(Joined::NoDaemon);
        };
        let native = Native {
            socket: UnixStream::connect_addr(&SocketAddr::from_abstract_name(name)?)?,
            sending: Mutex::default(),
            inbox: Mutex::default(),
            inbox_changed: Condvar::new(),
        };
        native.send(&Request::Hello { version: wire::VERSION, ticket })?;
        match native.read_reply()? {
            Reply::Welcome(place) => Ok(Joined::Rank(place, native)),
            Reply::Taken => Ok(Joined::ChildOfRank),
            Reply::Refused(reason) => Err(BootError::Refused(reason)),
            other => Err(io::Error::other(format!("unexpected reply {other:?}")).into()),
        }
    }

    fn send(&self, request: &Request) -> io::Result<()> {
        let frame = wire::frame(request);
        let _whole_frame = self.sending.lock().unwrap();
        let mut rest = &frame[..];
        while !rest.is_empty() {
            // SIGPIPE belongs to the application.
            rest = &rest[rustix::io::retry_on_intr(|| send(&self.socket, rest, SendFlags::NOSIGNAL))?..];
        }
        Ok(())
    }

    fn read_reply(&self) -> io::Result<Reply> {
        let mut header = [0; wire::HEADER_BYTES];
        (&self.socket).read_exact(&mut header)?;
        let mut body = Vec::new();
        (&self.socket).take(wire::body_length(header) as u64).read_to_end(&mut body)?;
        wire::decode(&body)
    }

    /// Waits for the first reply that `claim` turns into a result.
    fn wait_for<T>(&self, claim: impl Fn(&mut Reply) -> Option<T>) -> io::Result<T> {
        let mut inbox = self.inbox.lock().unwrap();
        loop {
            let claimed =
                inbox.replies.iter_mut().enumerate().find_map(|(at, reply)| Some((at, claim(reply)?)));
            if let Some((at, result)) = claimed {
                inbox.replies.remove(at);
                return Ok(result);
            }
            if inbox.being_filled {
                inbox = self.inbox_changed.wait(inbox).unwrap();
                continue;
            }
            inbox.being_filled = true;
            drop(inbox);
            let reply = self.read_reply();
            inbox = self.inbox.lock().unwrap();
            inbox.being_filled = false;
            self.inbox_changed.notify_all();
            inbox.replies.push(reply?);
        }
    }
}

impl Service for Native {
    fn put(&self, key: &str, value: &[u8]) -> Result<(), BootError> {
        Ok(self.send(&Request::Put { key: key.into(), value: value.into() })?)
    }

    fn fence(&self) -> Result<(), BootError> {
        self.send(&Request::Fence)?;
        Ok(self.wait_for(|reply| matches!(reply, Reply::Fenced).then_some(()))?)
    }

    fn get(&self, rank: u32, key: &str) -> Result<Option<Vec<u8>>, BootError> {
        self.send(&Request::Get { rank, key: key.into() })?;
        Ok(self.wait_for(|reply| match reply {
            Reply::Value { rank: owner, key: name, value } if *owner == rank && name == key => {
                Some(value.take())
            }
            _ => None,
        })?)
    }

    fn abort(&self, status: i32, cause: &str) -> bool {
        let cause = cause[..cause.floor_char_boundary(MAX_VALUE_BYTES)].into();
        let told = self.send(&Request::Abort { status, cause }).is_ok();
        if told {
            std::thread::sleep(ABORT_PATIENCE);
        }
        told
    }

    fn finalize(&self) -> Result<(), BootError> {
        // No reply is needed: the daemon reads a rank's socket dry before it judges the rank's exit.
        Ok(self.send(&Request::Finalize)?)
    }

    fn hangup_fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.socket.as_fd())
    }
}

fn daemon_among_ancestors() -> Option<String> {
    process::lineage(std::process::id())
        .map(|process| process.name)
        .find(|name| name.starts_with(wire::DAEMON_PREFIX))
}
