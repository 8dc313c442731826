//! Transports: shared memory, TCP and RDMA verbs.

mod bell;
mod connect;
mod lane;
mod link_test;
mod network;
mod notice;
mod rail;
mod route;
pub mod shm;
#[cfg(feature = "sim")]
pub mod sim;
mod tasks;
mod tcp;
mod verbs;

pub use connect::{
    BusinessCard, Directory, Endpoint, EndpointConfig, HostInfo, MpiPort, OutOfBand, ProcessName,
    ProcessTable, RailEnd, Reachability, wire_up,
};
pub use link_test::LinkTest;
pub use network::{Full, Network, Offer, Sink, Usage};
pub use notice::{Notice, PathEvent};
pub use verbs::{AMPLE_MEMLOCK, Mismatch};
