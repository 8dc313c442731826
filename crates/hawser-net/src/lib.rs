//! Transports: shared memory, TCP and RDMA verbs.

mod bell;
mod connect;
mod lane;
mod network;
mod notice;
mod rail;
mod route;
pub mod shm;
#[cfg(feature = "sim")]
pub mod sim;
mod tasks;
mod tcp;
mod trial;
mod verbs;

pub use connect::{
    Card, Directory, Door, Endpoint, EndpointConfig, Hotline, Name, Outlet, Prospect, Roster, Survey, meeting,
};
pub use network::{Full, NetError, Network, Offer, Sink, Usage};
pub use notice::{Change, Notice};
pub use trial::Trial;
pub use verbs::{AMPLE_MEMLOCK, Mismatch};
