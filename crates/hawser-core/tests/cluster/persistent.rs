//! Requests that are started again and again: partitioned ones, and collectives between groups and among neighbours.

use hawser_core::{Group, Members};
use hawser_net::sim::for_each_seed;

use super::*;

/// A persistent request, with what it sends and the ranks whose data it must receive.
struct Persistent {
    rank: usize,
    request: RequestId,
    send: UserBuf,
    receive: UserBuf,
    sources: Vec<usize>,
    partitions: usize,
}

/// Rank 0 faces all the others.
fn intercommunicators(cluster: &mut Cluster) -> Vec<CommId> {
    let ranks = cluster.engines.len();
    let [low, high] = [0..1, 1..ranks as u32].map(|ranks| Group::from_iter(ranks.map(Peer)));
    let start = |rank: usize| {
        let (own, other) = if rank == 0 { (&low, &high) } else { (&high, &low) };
        let members = Members::of_intercomm(own.clone(), other.clone(), rank == 0);
        let (comm, request) = cluster.engines[rank].coll().start_comm(WORLD, members).unwrap();
        (comm.unwrap(), Pending { rank, request, buffers: Vec::new() })
    };
    let (comms, pending): (Vec<_>, Vec<_>) = (0..ranks).map(start).unzip();
    cluster.wait_all(&pending);
    comms
}

fn requests_of(cluster: &mut Cluster, rank: usize, inter: CommId, bytes: usize) -> [Persistent; 4] {
    let ranks = cluster.engines.len();
    let (left, right) = ((rank + ranks - 1) % ranks, (rank + 1) % ranks);
    let mut persistent =
        |sends: bool,
         sources: Vec<usize>,
         partitions,
         init: &dyn Fn(&mut Engine, UserBuf, UserBuf) -> hawser_proto::Result<RequestId>| {
            let [send, receive] =
                [usize::from(sends), sources.len()].map(|blocks| cluster.buffer(vec![0; blocks * bytes]));
            let request = init(&mut cluster.engines[rank], send.clone(), receive.clone()).unwrap();
            Persistent { rank, request, send, receive, sources, partitions }
        };
    [
        persistent(
            true,
            if rank == 0 { (1..ranks).collect() } else { vec![0] },
            0,
            &|engine, send, receive| {
                engine.coll().init(inter, Collective::Allgather { send: Some(send), receive })
            },
        ),
        persistent(true, vec![left], 0, &|engine, send, receive| {
            engine.coll().init(
                WORLD,
                Collective::Neighbours { send: vec![(right, send)], receive: vec![(left, receive)] },
            )
        }),
        persistent(true, Vec::new(), 3, &|engine, send, _| {
            engine.p2p().init_partitioned(true, WORLD, Some(left as i32), 0, send, 3)
        }),
        persistent(false, vec![right], 0, &|engine, _, receive| {
            engine.p2p().init_partitioned(false, WORLD, Some(right as i32), 0, receive, 2)
        }),
    ]
}

#[test]
fn every_start_delivers_that_rounds_data() {
    for_each_seed(100, |seed| {
        let (mut cluster, mut rng) = (Cluster::new(seed, true), fastrand::Rng::with_seed(seed));
        let (ranks, bytes) = (cluster.engines.len(), random_length(&mut rng) / 6 * 6);
        let comms = intercommunicators(&mut cluster);
        let all =
            Vec::from_iter((0..ranks).flat_map(|rank| requests_of(&mut cluster, rank, comms[rank], bytes)));
        for _ in 0..2 {
            let data = Vec::from_iter((0..ranks).map(|_| random_bytes(&mut rng, bytes)));
            let start = |Persistent { rank, request, send, receive, partitions, .. }: &Persistent| {
                send.write_at(0, &data[*rank][..send.len()]);
                cluster.engines[*rank].start(*request).unwrap();
                for partition in (0..*partitions as i32).rev() {
                    cluster.step();
                    cluster.engines[*rank].p2p().mark_ready(*request, partition..=partition).unwrap();
                }
                Pending { rank: *rank, request: *request, buffers: vec![send.clone(), receive.clone()] }
            };
            let pending = Vec::from_iter(all.iter().map(start));
            for ((_, received), persistent) in cluster.wait_all(&pending).iter().zip(&all) {
                assert!(received.iter().eq(persistent.sources.iter().flat_map(|&source| &data[source])));
            }
        }
        cluster.finish()
    });
}
