//! How many connections a rank can keep, going by what its host and its adapters can hold.

use std::num::NonZeroUsize;

use rustix::process::{Resource, getrlimit};

use super::Endpoint;

/// A queue pair with its driver's memory, or a socket with a little in its buffers.
const BYTES_PER_CONNECTION: u64 = 32 << 10;
/// This many take no more memory than a rank needs in any case.
const ALWAYS_AFFORDABLE: u64 = 384;
/// With fewer a rank would do little but dial, so it tries for this many whatever the limits say.
const FEWEST: u64 = 64;

/// What one RDMA port can hold.
#[derive(Clone, Copy)]
pub(crate) struct PortCapacity {
    /// For all of the host's processes.
    pub queue_pairs_of_device: u64,
    pub queue_pairs_of_rank: u64,
    pub locked_bytes_each: u64,
}

struct Resources {
    /// This and the next are each rank's own. The rest are shared.
    descriptors: u64,
    lockable_bytes: u64,
    memory_bytes: u64,
    ports: Vec<PortCapacity>,
}

impl Resources {
    /// Connections get a part of each. The rest is for the program, for dials, and for closed queue pairs, which linger.
    fn limit(&self, ranks: u64) -> u64 {
        let of_port = |port: &PortCapacity| {
            let queue_pairs = (port.queue_pairs_of_device / ranks).min(port.queue_pairs_of_rank);
            (queue_pairs / 4 * 3).min(self.lockable_bytes / 2 / port.locked_bytes_each)
        };
        let by_memory = (self.memory_bytes / 8 / ranks / BYTES_PER_CONNECTION).max(ALWAYS_AFFORDABLE);
        self.ports.iter().map(of_port).fold(by_memory.min(self.descriptors / 8 * 3), u64::min).max(FEWEST)
    }
}

impl Endpoint {
    /// The connections that this rank can keep, if the host has so many `ranks` like it.
    pub fn connection_limit(&self, ranks: usize) -> NonZeroUsize {
        let resources = Resources {
            descriptors: getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX),
            lockable_bytes: hawser_sys::limits::memlock_bytes().unwrap_or(u64::MAX),
            memory_bytes: hawser_sys::limits::memory_bytes(),
            ports: self.inventory.open_ports().map(|port| port.capacity()).collect(),
        };
        NonZeroUsize::new(resources.limit(ranks as u64) as usize).expect("there is a least limit")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_scarcest_resource_sets_the_limit_and_shared_ones_are_divided_among_the_ranks() {
        let port = |queue_pairs_of_device| {
            vec![PortCapacity {
                queue_pairs_of_device,
                queue_pairs_of_rank: u64::MAX,
                locked_bytes_each: 32 << 10,
            }]
        };
        let host = || Resources {
            descriptors: 1 << 19,
            lockable_bytes: u64::MAX,
            memory_bytes: 512 << 30,
            ports: Vec::new(),
        };
        assert_eq!([128, 256].map(|ranks| host().limit(ranks)), [16_384, 8192]);
        assert_eq!(
            [128, 256].map(|ranks| Resources { ports: port(1 << 18), ..host() }.limit(ranks)),
            [1536, 768]
        );
        assert_eq!(Resources { ports: port(1 << 18), lockable_bytes: 8 << 20, ..host() }.limit(1), 128);
        assert_eq!(
            [1024, 4096].map(|descriptors| Resources { descriptors, ..host() }.limit(128)),
            [384, 1536]
        );
        assert_eq!(Resources { memory_bytes: 1 << 30, ..host() }.limit(128), ALWAYS_AFFORDABLE);
        assert_eq!(Resources { ports: port(100), ..host() }.limit(128), FEWEST);
    }
}
