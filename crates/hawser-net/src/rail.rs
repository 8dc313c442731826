//! The seam between [`Network`](crate::Network) and whatever moves bytes: TCP, verbs or the simulator.
//!
//! A rail is a local port. It holds at most one path to each peer: a byte stream each way, in order
//! and without holes until it fails, which it may do at any byte. Nothing that a rail says proves
//! delivery or loss; only the channel's acknowledgements do. No call blocks.

use std::any::Any;
use std::io;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use hawser_proto::Peer;
use hawser_sys::verbs::Rights;

use crate::route::{Dial, Failure, Purpose, Route};

/// Memory that may be the user's, and so is never a Rust slice. It has the layout of an `iovec`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Span {
    pub start: *mut u8,
    pub length: usize,
}

impl Span {
    pub const EMPTY: Self = Self { start: std::ptr::null_mut(), length: 0 };

    /// A span that may only be read.
    pub fn of(bytes: &[u8]) -> Self {
        Self { start: bytes.as_ptr().cast_mut(), length: bytes.len() }
    }
}

/// Memory on the far side of a path.
#[derive(Clone, Copy)]
pub(crate) struct Remote {
    pub address: u64,
    pub key: u32,
}

/// Memory that a device may touch until it is released.
pub(crate) trait Registration: Send {
    /// The remote key for [`Rights::PeerReads`], the local one for [`Rights::DeviceWrites`].
    fn key(&self) -> u32;

    /// The fence: once this succeeds, the device never touches the memory again.
    fn release(self: Box<Self>) -> io::Result<()>;

    /// For when every read under it has finished, so that it needs no fence and may be kept for reuse.
    fn retire(self: Box<Self>) -> io::Result<()> {
        self.release()
    }
}

/// What has become of a path's bytes since it was last asked, by the word of the far kernel or adapter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pulse {
    /// Nothing is on its way, so only writing something will tell.
    Idle,
    Moving,
    Stuck,
}

pub(crate) trait Rail: Send {
    /// Starts to use a connection that the [`Connector`] made for this rail.
    fn adopt(&mut self, peer: Peer, connection: Box<dyn Any + Send>) -> io::Result<()>;

    /// Ends the path. Nothing more is reported about it.
    fn close(&mut self, peer: Peer);

    /// Copies as much of `spans` as there is room for, and returns how much that was.
    ///
    /// # Safety
    /// The spans must be readable during the call.
    unsafe fn write(&mut self, peer: Peer, spans: &[Span]) -> io::Result<usize>;

    /// Reports what has happened, and returns whether anything has.
    fn poll(&mut self, now: Duration, events: &mut dyn Events) -> bool;

    /// An error means that the path is useless.
    fn pulse(&mut self, peer: Peer) -> io::Result<Pulse>;

    /// How long a healthy path may be stuck.
    fn longest_silence(&self) -> Duration;

    /// Makes [`Self::wait_fd`] readable on the next event. False if there is work already.
    fn arm(&mut self) -> bool;

    fn wait_fd(&self) -> Option<BorrowedFd<'_>>;

    fn rdma(&mut self) -> Option<&mut dyn Rdma> {
        None
    }
}

pub(crate) fn device_removed() -> io::Error {
    io::Error::other("the device was removed")
}

/// What a rail that can read a peer's memory adds.
pub(crate) trait Rdma {
    /// `None` if the memory cannot be registered now, for whatever reason.
    ///
    /// # Safety
    /// The memory must stay valid until the registration is released or dropped.
    unsafe fn register(&mut self, memory: Span, rights: Rights) -> Option<Box<dyn Registration>>;

    /// Starts a read, or returns false for want of room. A path's reads finish in order.
    ///
    /// # Safety
    /// `into` must lie within a live registration whose key is `key`.
    unsafe fn read(&mut self, peer: Peer, from: Remote, into: Span, key: u32) -> io::Result<bool>;
}

pub(crate) trait Events {
    fn received(&mut self, peer: Peer, bytes: &[u8]);

    /// Where the path's next bytes belong, if they can go straight there. Valid until the next event.
    fn landing(&mut self, peer: Peer) -> Option<Span>;

    /// The first `bytes` of the landing have been filled.
    fn landed(&mut self, peer: Peer, bytes: usize);

    fn read_finished(&mut self, peer: Peer, bytes: usize);

    /// The path is useless. [`Rail::close`] follows.
    fn failed(&mut self, peer: Peer, cause: io::Error);
}

/// A connection that either side dialled.
pub(crate) struct NewPath {
    pub peer: Peer,
    /// Of two paths to one peer, both ends keep the one with the higher incarnation.
    pub incarnation: u32,
    pub rail: usize,
    pub connection: Box<dyn Any + Send>,
    pub route: Route,
    pub device: String,
}

/// What a dial has learnt about the peer, apart from its routes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Presence {
    Answers,
    /// Nothing at all has come back from its host.
    Silent,
    /// Connections are refused, but that may be a firewall's doing.
    Refuses,
    /// Its host says that it is no longer there, and nobody says otherwise.
    Gone,
}

pub(crate) struct Dialled {
    pub peer: Peer,
    pub purpose: Purpose,
    pub host: Option<String>,
    /// All that there are, the best first.
    pub routes: Vec<Route>,
    /// Those that are as fast as the best, and so worth sharing a transfer among.
    pub equals: Vec<Route>,
    /// Those that ought to work, unlike the guesses among the rest.
    pub expected: Vec<Route>,
    /// The routes that would have been taken before the path's, had they worked.
    pub failures: Vec<Failure>,
    /// What kept the dial from trying any route.
    pub obstacle: Option<String>,
    pub presence: Presence,
    pub path: Option<NewPath>,
}

impl Dialled {
    pub fn hindered(peer: Peer, purpose: Purpose, obstacle: String) -> Self {
        let (routes, failures, obstacle) = (Vec::new(), Vec::new(), Some(obstacle));
        Self {
            peer,
            purpose,
            host: None,
            routes,
            equals: Vec::new(),
            expected: Vec::new(),
            failures,
            obstacle,
            presence: Presence::Answers,
            path: None,
        }
    }
}

pub(crate) enum Outcome {
    Accepted(NewPath),
    Dialled(Box<Dialled>),
    /// A port has been opened, or with `None`, its device has been removed.
    Rail {
        index: usize,
        rail: Option<Box<dyn Rail>>,
    },
    /// That peer's address has changed, or with `None`, our own.
    NewRoutes(Option<Peer>),
    /// Trying again cannot help.
    Impossible {
        peer: Peer,
        host: String,
        reason: String,
    },
}

/// Makes connections, away from the caller's thread.
pub(crate) trait Connector: Send {
    /// Only real connections have one.
    fn out_of_band(&self) -> Option<crate::OutOfBand> {
        None
    }

    fn is_of_other_job(&self, _peer: Peer) -> bool {
        false
    }

    /// One outcome follows, though not while the peer is stopped.
    fn dial(&mut self, dial: Dial);

    /// Cheap enough to ask on every poll.
    fn has_outcome(&self) -> bool;

    fn take_outcomes(&mut self) -> Vec<Outcome>;
}
