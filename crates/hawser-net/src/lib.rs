//! Transports: shared memory within a host, and TCP, RDMA verbs and libfabric between hosts.
//!
//! [`shm`] has the rings of one host. The rest of the crate is [`Network`], which gives each remote peer reliable,
//! ordered delivery that survives the failure of a link. It moves data in three ways:
//!
//! - Eager: [`Network::send`] copies a short message into a frame, and the peer's [`Sink`] gets it exactly once.
//! - Rendezvous: [`Network::offer`] names a long buffer, the caller sends that name in a frame of its own, and the
//!   peer calls [`Network::pull`]. The data then travels in chunks, or by RDMA READ.
//! - One-sided: [`Network::access`] reads or writes a region that the peer has exposed, if the path is RDMA.
//!
//! Nothing moves except in those calls and in [`Network::poll`]. From the top down:
//!
//! - `network` keeps the state of each peer: retransmission, rendezvous, failover and the connection cache.
//! - `rail` is the interface to whatever moves bytes. `tcp`, `verbs`, `datagram` and the seeded simulator `sim`
//!   implement it. `datagram` needs no connections, and runs over a device of `verbs` or of `ofi`.
//! - `connect` opens the local devices ([`Endpoint`]) and makes connections, on a thread of its own that runs the
//!   small async executor in `executor`. It shares `places` with the connection cache, to keep within the limit.
//! - `route` remembers which ways to a host are down, and `link_test` times one for `hawser doctor` and `hawser
//!   perf`.
//!
//! Each of these words has one meaning here:
//!
//! | word | meaning |
//! |---|---|
//! | rail | The connections of a local RDMA port, a socket for datagrams, or all of TCP |
//! | route | One way to reach a host: a pair of RDMA ports, or one of that host's IP addresses |
//! | path | An open connection over a route: of TCP, a queue pair, or a stream of datagrams |
//! | channel | The numbered frames to and from a peer, which outlast any path |
//! | link | All that is kept for a peer: its channel, at most one path, and its timers |
//! | lane | A further link to the same peer, over which long transfers are striped |
//! | dial | One attempt to get a path, which tries several routes in parallel |
//! | incarnation | A path's number. Of two paths for one link, both ends keep the higher. |

mod connect;
mod datagram;
mod executor;
mod lane;
mod link_test;
mod network;
mod notice;
mod ofi;
mod pages;
mod places;
mod rail;
mod route;
pub mod shm;
#[cfg(feature = "sim")]
pub mod sim;
mod tcp;
pub mod transport;
mod turnstile;
mod verbs;
mod wait_set;

pub use connect::{
    BusinessCard, Directory, Endpoint, EndpointConfig, FabricEndpoint, HostInfo, MpiPort, OutOfBand,
    ProcessName, ProcessTable, RailEnd, Reachability, UsablePort, wire_up,
};
pub use link_test::LinkTest;
pub use network::{Full, Network, Offer, Sink, Usage};
pub use notice::{Notice, PathEvent};
pub use rail::Direction;
pub use verbs::{AMPLE_MEMLOCK, Mismatch, caches_host_memory};
