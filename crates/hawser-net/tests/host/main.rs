//! The transports of one simulated host, whose ranks all live in this process.

mod traffic;
mod transfers;

use std::sync::Arc;
use std::time::Duration;

use hawser_net::shm::{Segment, SharedMemory, SharedMemoryConfig};
use hawser_net::transport::Transports;
use hawser_proto::Peer;

/// The job has one more rank, on another host.
fn host(segments: Vec<Segment>) -> Vec<Transports> {
    let ranks = segments.len() as u32;
    let join = |(me, segment)| {
        let shm = SharedMemory::new(SharedMemoryConfig {
            segment: Arc::new(segment),
            peers: (0..ranks).map(Peer).collect(),
            single_copy: true,
            invites_writes: true,
            is_oversubscribed: false,
            clock: Box::new(|| Duration::ZERO),
        });
        Transports::new(Peer(me), ranks + 1, Some(shm), None)
    };
    (0..).zip(segments).map(join).collect()
}

#[test]
fn all_ranks_of_a_host_read_the_same_domains() {
    let segments = Segment::simulated(3).unwrap();
    segments[0].own_presence().set_domain([1, 5]);
    segments[2].own_presence().set_domain([2, 0]);
    let mut ranks = host(segments);
    ranks[1].fail_peer(Peer(2));
    for rank in &ranks {
        assert_eq!([0, 1, 2, 3].map(|peer| rank.domain_of(Peer(peer))), [[1, 5], [0, 0], [2, 0], [0, 0]]);
    }
}
