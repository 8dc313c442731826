//! Events for the user. Every rank raises its own, and the runtime aggregates them.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// A failover, its end, or damage. Routes are named as this host knows them: `mlx5_0:1`, or `eth0 (TCP)`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PathEvent {
    /// Traffic has left a failed device for another path.
    FailedOver { from: String, cause: String, to: String },
    /// Traffic is back on a device that it had left.
    FailedBack { to: String },
    /// No path works, and all are being tried.
    Unreachable { from: String, cause: String, host_is_silent: bool },
    /// The route has changed bytes for the first time, and they are sent again.
    Damaged { over: String },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Notice {
    /// Something happened between this host and another. A fault began `age` before it was noticed.
    Link { far_host: String, change: PathEvent, age: Duration },
    /// Both hosts have live RDMA ports, but no two can talk, so TCP is used.
    Unpaired { far_host: String, reason: String },
    /// A limit or a setting of this host slows the job. The text does not name the host, so that the notices of
    /// hosts which are set up alike can be merged.
    Limit(String),
}
