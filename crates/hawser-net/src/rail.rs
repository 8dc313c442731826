//! The interface between [`Network`](crate::Network) and whatever moves bytes: TCP, verbs, a socket for datagrams or
//! the simulator.
//!
//! A rail holds at most one path to each peer. A path is a byte stream each way, in order and without holes until
//! it fails, which it may do at any byte. A rail's completions and errors prove neither delivery nor loss: only the
//! channel's acknowledgements do. No call waits for a peer.

use std::any::Any;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use hawser_proto::Peer;
use hawser_sys::verbs::Rights;

use crate::pages::Pages;
use crate::places::{Place, Places};
use crate::route::{Dial, Purpose, Route, RouteFailure};

/// Memory that may be the user's, and so is never a Rust slice. It has the layout of an `iovec`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct IoVec {
    pub start: *mut u8,
    pub length: usize,
}

impl IoVec {
    pub const EMPTY: Self = Self { start: std::ptr::null_mut(), length: 0 };

    /// The result may only be read.
    pub fn of(bytes: &[u8]) -> Self {
        Self { start: bytes.as_ptr().cast_mut(), length: bytes.len() }
    }
}

/// The peer's memory, as RDMA addresses it.
#[derive(Clone, Copy)]
pub(crate) struct RemoteMemory {
    pub address: u64,
    pub key: u64,
}

impl RemoteMemory {
    pub fn plus(self, bytes: usize) -> Self {
        Self { address: self.address.wrapping_add(bytes as u64), ..self }
    }
}

/// A memory registration. Dropping it gives it back, perhaps to a cache, so that stops no work of the device's:
/// [`Rdma::close_and_fence`] does.
pub(crate) trait Registration: Send {
    fn local_key(&self) -> u64;

    /// How a peer names that byte. It may lie outside the registered range.
    fn remote(&self, byte: *mut u8) -> RemoteMemory;
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Fence {
    Finished,
    /// [`Events::fenced`] follows. Only for a rail that does not write: a late write would have to be ordered before the
    /// frames of the next path.
    Pending,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Read,
    Write,
}

/// Whether the peer's kernel or adapter has acknowledged anything since the last check.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PathStatus {
    /// Nothing is in flight, so the path must be written to before it can be judged.
    Idle,
    Moving,
    /// It is stuck, but other paths between the same two ports are moving.
    Congested,
    Stuck,
}

pub(crate) trait Rail: Send {
    /// Starts to use a connection that the [`Connector`] made for this rail.
    fn adopt(&mut self, peer: Peer, connection: Box<dyn Any + Send>) -> io::Result<()>;

    /// Ends the path. Nothing more is reported about it.
    fn close(&mut self, peer: Peer);

    /// Copies as much of `iovecs` as there is room for, and returns how much that was.
    ///
    /// # Safety
    /// The buffers must be readable during the call.
    unsafe fn write(&mut self, peer: Peer, iovecs: &[IoVec]) -> io::Result<usize>;

    /// Like [`Self::write`], but what lies in `arena` may be sent from there later, with no copy.
    ///
    /// # Safety
    /// Those bytes must also stay as they are until the peer has got them by this path, or the path is closed.
    unsafe fn write_retained(
        &mut self,
        peer: Peer,
        iovecs: &[IoVec],
        _arena: &Arc<Pages>,
    ) -> io::Result<usize> {
        // SAFETY: the caller promises more than this needs.
        unsafe { self.write(peer, iovecs) }
    }

    /// Reports what has happened, and returns whether anything has.
    fn poll(&mut self, events: &mut dyn Events) -> bool;

    /// Does what goes by the clock. It follows most polls, but not one whose caller has news to act on.
    fn tend(&mut self, _now: Duration, _events: &mut dyn Events) {}

    /// The liveness check. An error means that the path has failed.
    fn check_path(&mut self, peer: Peer) -> io::Result<PathStatus>;

    /// How long a healthy path may be stuck.
    fn stall_timeout(&self) -> Duration;

    /// Makes [`Self::wait_fd`] readable on the next event, and returns the longest sleep allowed all the same.
    fn arm(&mut self, now: Duration) -> Option<Duration>;

    fn wait_fd(&self) -> Option<BorrowedFd<'_>>;

    /// Whether its paths take nothing of the device's, and so do not count as connections.
    fn is_connectionless(&self) -> bool {
        false
    }

    fn rdma(&mut self) -> Option<&mut dyn Rdma> {
        None
    }
}

pub(crate) fn device_removed() -> io::Error {
    io::Error::other("the device was removed")
}

/// No rail reads less than this of host memory in place of copying it through a frame.
pub(crate) const LEAST_READ_BYTES: usize = (16 << 10) + 1;

/// What a rail that can read and write a peer's memory adds.
pub(crate) trait Rdma {
    /// From this length on, registering host memory costs less than copying it. At least [`LEAST_READ_BYTES`].
    fn zero_copy_bytes(&self) -> usize;

    /// Whether a write finishes only once it has arrived.
    fn confirms_writes(&self) -> bool;

    /// Whether [`Self::start`] takes memory that is not registered.
    fn can_copy(&self) -> bool {
        true
    }

    /// `None` if the memory cannot be registered now, for whatever reason.
    ///
    /// # Safety
    /// The memory must stay valid until the registration is dropped.
    unsafe fn register(&mut self, memory: IoVec, rights: Rights) -> Option<Box<dyn Registration>>;

    /// Starts as much of a read or write as there is room for, and returns how much that was. Without the `key` of a
    /// registration, `local` is host memory that is copied through the rail's own. A path's transfers finish in order.
    ///
    /// # Safety
    /// `local` must stay valid, and registered if there is a key, until it has finished or the path is fenced.
    unsafe fn start(
        &mut self,
        peer: Peer,
        direction: Direction,
        remote: RemoteMemory,
        local: IoVec,
        key: Option<u64>,
    ) -> io::Result<usize>;

    /// Like [`Rail::close`], and sees to it that the device touches no memory for this path, on either end's behalf.
    fn close_and_fence(&mut self, peer: Peer) -> Fence;

    /// Makes the fences that are pending take effect now, whatever that costs. They are still reported.
    fn finish_fences(&mut self) {}
}

/// What [`Rail::poll`] reports to.
pub(crate) trait Events {
    /// The time of this poll. The clock is read only if somebody asks.
    fn now(&mut self) -> Duration;

    fn received(&mut self, peer: Peer, bytes: &[u8]);

    /// The user buffer that the path's next bytes belong in, if they can be received in place. Valid until the next
    /// event.
    fn bulk_target(&mut self, peer: Peer) -> Option<IoVec>;

    /// The first `bytes` of that buffer have been filled.
    fn placed(&mut self, peer: Peer, bytes: usize);

    /// That much more has finished of what [`Rdma::start`] has taken.
    fn transferred(&mut self, peer: Peer, bytes: usize);

    /// The path has failed. [`Rail::close`] follows.
    fn failed(&mut self, peer: Peer, cause: io::Error);

    /// The rail has dropped a packet of the path over a wrong checksum.
    fn damaged(&mut self, _peer: Peer) {}

    /// Every fence that was pending on this rail for `peer` has finished.
    fn fenced(&mut self, _peer: Peer) {}

    /// A path of datagrams has carried much since this was last said of it.
    fn is_busy(&mut self, _peer: Peer) {}

    /// Passes a resource on to [`Connector::dispose`].
    fn dispose(&mut self, resource: Box<dyn Send>);

    /// The text of a [`Notice::Limit`](crate::Notice::Limit).
    fn met_limit(&mut self, _notice: String) {}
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

/// What a dial has learnt about the peer's process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PeerStatus {
    Alive,
    /// It has no room for another connection just now.
    Full,
    /// Nothing at all has come back from its host.
    Silent,
    /// Connections are refused, but that may be a firewall's doing.
    Refuses,
    /// Its host refuses connections to it, and no witness says that it lives.
    Dead,
}

pub(crate) struct DialResult {
    pub peer: Peer,
    pub purpose: Purpose,
    pub host: Option<String>,
    /// Every route to the peer, the best first.
    pub routes: Vec<Route>,
    /// The routes that are as fast as the best, and so worth striping over.
    pub stripe_routes: Vec<Route>,
    /// The routes whose failure is worth reporting. The others are guesses, such as routed RoCE.
    pub expected: Vec<Route>,
    /// Why each route that was preferred to the path's has failed.
    pub failures: Vec<RouteFailure>,
    /// Why no route could be tried at all.
    pub obstacle: Option<String>,
    pub peer_status: PeerStatus,
    pub path: Option<NewPath>,
}

impl DialResult {
    pub fn not_attempted(peer: Peer, purpose: Purpose, obstacle: String) -> Self {
        let (routes, failures, obstacle) = (Vec::new(), Vec::new(), Some(obstacle));
        Self {
            peer,
            purpose,
            host: None,
            routes,
            stripe_routes: Vec::new(),
            expected: Vec::new(),
            failures,
            obstacle,
            peer_status: PeerStatus::Alive,
            path: None,
        }
    }
}

pub(crate) enum ConnectorEvent {
    /// With its place, unless the rail is connectionless.
    Accepted(NewPath, Option<Place>),
    Dialled(Box<DialResult>),
    /// A port has been opened, or with `None`, its device has been removed.
    Rail {
        index: usize,
        rail: Option<Box<dyn Rail>>,
    },
    /// That peer's address has changed, or with `None`, our own.
    NewRoutes(Option<Peer>),
    Notice(crate::Notice),
    /// The two ends have no transport in common.
    NoTransport {
        peer: Peer,
        host: String,
        reason: String,
    },
}

/// Makes connections, away from the caller's thread.
pub(crate) trait Connector: Send {
    /// `None` in the simulator.
    fn out_of_band(&self) -> Option<crate::OutOfBand> {
        None
    }

    fn is_of_other_job(&self, _peer: Peer) -> bool {
        false
    }

    /// Whether what this end sends over the route gets checksums.
    fn wants_checksums(&self, route: &Route) -> bool {
        !route.is_rdma()
    }

    /// Known soon after the peer's first path, even if the peer has made that.
    fn host_of(&self, _peer: Peer) -> Option<String> {
        None
    }

    /// How far the route's local port is from a GPU, for comparison with other routes.
    fn distance_from(&mut self, _gpu: &'static hawser_sys::gpu::Gpu, _route: &Route) -> u8 {
        0
    }

    /// The table in which incoming connections must find a place.
    fn places(&self) -> Places {
        Places::default()
    }

    /// Exactly one event answers it. If the peer's process is stopped, that waits until it runs again.
    fn dial(&mut self, dial: Dial);

    /// The peer's link is dormant, so what is kept for dialling it may go.
    fn forget(&mut self, _peer: Peer) {}

    /// Cheap enough to ask on every poll.
    fn has_events(&self) -> bool;

    fn take_events(&mut self) -> Vec<ConnectorEvent>;

    /// Drops what may block when it is dropped, such as queue pairs, away from the caller's thread.
    fn dispose(&mut self, _resources: Vec<Box<dyn Send>>) {}
}
