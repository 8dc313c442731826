//! The rank's end of [`crate::wire`].

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};

use hawser_sys::process;

use super::shared_socket::SharedSocket;
use super::{Backend, Secret};
use crate::wire::{self, RankInfo, Reply, Request, Ticket};
use crate::{BootError, MAX_VALUE_BYTES};

pub(super) enum Joined {
    Rank(RankInfo, DaemonClient),
    ChildOfRank,
    NoDaemon,
}

/// The connection to the node's daemon, and the daemon's socket name.
pub(super) struct DaemonClient(SharedSocket<Reply>, String);

impl DaemonClient {
    pub fn join() -> Result<Joined, BootError> {
        let ticket = std::env::var(wire::TICKET_VARIABLE).ok().and_then(|text| Ticket::parse(&text));
        let Some(name) = ticket.as_ref().map(|ticket| ticket.socket.clone()).or_else(daemon_among_ancestors)
        else {
            return Ok(Joined::NoDaemon);
        };
        let socket = UnixStream::connect_addr(&SocketAddr::from_abstract_name(&name)?)?;
        let daemon_client = DaemonClient(SharedSocket::new(socket, |socket| wire::read(socket)), name);
        daemon_client.send(&Request::Hello { version: wire::VERSION, ticket })?;
        match daemon_client.0.wait_for(|_| true)? {
            Reply::Welcome(info) => {
                process::tell_guard_of_joining();
                Ok(Joined::Rank(info, daemon_client))
            }
            Reply::Taken => Ok(Joined::ChildOfRank),
            Reply::Refused(reason) => Err(BootError::Refused(reason)),
            other => Err(io::Error::other(format!("unexpected reply {other:?}")).into()),
        }
    }

    fn send(&self, request: &Request) -> io::Result<()> {
        self.0.send(&wire::frame(request))
    }

    fn wait_at_fence(&self, fence: &Request) -> io::Result<()> {
        self.send(fence)?;
        self.0.wait_for(|reply| matches!(reply, Reply::Fenced)).map(drop)
    }

    fn await_value(&self, rank: u32, key: &str) -> io::Result<Option<Vec<u8>>> {
        let is_ours = |reply: &Reply| matches!(reply, Reply::Value { rank: owner, key: name, .. } if *owner == rank && name == key);
        Ok(if let Reply::Value { value, .. } = self.0.wait_for(is_ours)? { value } else { None })
    }
}

impl Backend for DaemonClient {
    fn put(&self, key: &str, value: &[u8]) -> io::Result<()> {
        self.send(&Request::Put { key: key.into(), value: value.into() })
    }

    fn fence(&self) -> io::Result<()> {
        self.wait_at_fence(&Request::Fence)
    }

    fn last_fence(&self) -> io::Result<()> {
        self.wait_at_fence(&Request::LastFence)
    }

    fn get(&self, rank: u32, key: &str) -> io::Result<Option<Vec<u8>>> {
        self.send(&Request::Get { rank, key: key.into() })?;
        self.await_value(rank, key)
    }

    fn secret(&self) -> io::Result<Secret> {
        self.send(&Request::Secret)?;
        match self.0.wait_for(|reply| matches!(reply, Reply::Secret(_)))? {
            Reply::Secret(secret) => Ok(secret),
            _ => unreachable!("no other reply was waited for"),
        }
    }

    fn propose(&self, key: &str, value: &[u8]) -> io::Result<Option<Vec<u8>>> {
        self.send(&Request::Propose { key: key.into(), value: value.into() })?;
        self.await_value(wire::ALL_RANKS, key)
    }

    fn expect(&self, rank: u32) -> io::Result<()> {
        self.send(&Request::Expect(rank))
    }

    fn await_deaths(&self) -> Option<Vec<u32>> {
        match self.0.wait_for(|reply| matches!(reply, Reply::Died(_))) {
            Ok(Reply::Died(ranks)) => Some(ranks),
            _ => None,
        }
    }

    fn abort(&self, status: i32, cause: &str, tell_user: &dyn Fn()) -> bool {
        let cause = cause[..cause.floor_char_boundary(MAX_VALUE_BYTES)].into();
        self.send(&Request::Abort { status, cause }).inspect_err(|_| tell_user()).is_ok()
    }

    fn job(&self) -> Option<&str> {
        Some(&self.1)
    }

    fn hand_over_crash(&self, signal: i32, report: &str) -> bool {
        let (report, mut room) = (&report[..report.floor_char_boundary(MAX_VALUE_BYTES)], [0; _]);
        self.0.send_parts(&[wire::head_of_crash(signal, report, &mut room), report.as_bytes()]).is_ok()
    }

    fn hand_over_failure_note(&self, text: &str) -> bool {
        self.send(&Request::FailureNote(text[..text.floor_char_boundary(MAX_VALUE_BYTES)].into())).is_ok()
    }

    fn finalize(&self) -> io::Result<()> {
        // No reply is needed: the daemon reads a rank's socket dry before it judges the rank's exit.
        self.send(&Request::Finalize)
    }

    fn hangup_fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.0.socket.as_fd())
    }
}

fn daemon_among_ancestors() -> Option<String> {
    process::lineage(process::id_in_proc())
        .map(|process| process.name)
        .find(|name| name.starts_with(wire::DAEMON_PREFIX))
}
