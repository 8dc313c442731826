//! Collectives, flat and by node.

use hawser_core::{OpId, Reduction, TypeId};
use hawser_data::{BuiltinOp, Primitive};
use hawser_net::sim::for_each_seed;
use hawser_proto::ErrorClass;

use super::*;

/// Checks the collectives that only move data, and returns the sums, whose rounding depends on order.
fn run_collectives(seed: u64, faults: bool) -> (Vec<Vec<u8>>, Simulator) {
    let (mut cluster, mut rng) = (Cluster::new(seed, faults), fastrand::Rng::with_seed(seed));
    let (ranks, mut sums) = (cluster.engines.len(), Vec::new());
    let nodes = Vec::from_iter((0..ranks).map(|_| rng.u32(..4)));
    cluster.engines.iter_mut().for_each(|engine| engine.comms.set_nodes(nodes.clone()));
    for _ in 0..3 {
        let block = random_length(&mut rng) / 2;
        let inputs = Vec::from_iter((0..ranks).map(|_| random_bytes(&mut rng, block * ranks)));
        let results = cluster.collective(&inputs, block * ranks, |_, send, receive| Collective::Alltoall {
            send: Some(send),
            receive,
        });
        for (rank, result) in results.iter().enumerate() {
            assert!(
                *result
                    == Vec::from_iter(inputs.iter().map(|input| &input[rank * block..][..block])).concat()
            );
        }

        let root = rng.usize(..ranks);
        let results = cluster.collective(&inputs, block * ranks, |rank, send, data| {
            if rank == root {
                data.copy_from(&send);
            }
            Collective::Broadcast { data, root: root as i32 }
        });
        assert!(results.iter().all(|result| *result == inputs[root]));

        let count = 1 + random_length(&mut rng) / 8;
        let terms = Vec::from_iter((0..ranks).map(|_| Vec::from_iter((0..count).map(|_| rng.f64() * 3.7))));
        let inputs = Vec::from_iter(
            terms.iter().map(|terms| terms.iter().flat_map(|term| term.to_ne_bytes()).collect()),
        );
        let (datatype, op) = (TypeId::of(Primitive::Double), OpId::of(BuiltinOp::Sum));
        let mut results = cluster.collective(&inputs, count * 8, |_, send, receive| {
            Collective::Allreduce(Reduction { send: Some(send), receive, datatype, op })
        });
        assert!(results.iter().all(|result| *result == results[0]));
        for (index, sum) in results[0].as_chunks().0.iter().enumerate() {
            assert!(
                (f64::from_ne_bytes(*sum) - terms.iter().map(|terms| terms[index]).sum::<f64>()).abs()
                    < 1e-12
            );
        }
        sums.push(results.remove(0));
        cluster.collective(&vec![Vec::new(); ranks], 0, |_, _, _| Collective::Barrier);
    }
    (sums, cluster.finish())
}

#[test]
fn collectives_give_the_same_bits_as_on_a_healthy_network() {
    for_each_seed(100, |seed| {
        let (sums, sim) = run_collectives(seed, true);
        assert!(sums == run_collectives(seed, false).0, "a fault changed a sum");
        sim
    });
}

#[test]
fn short_collectives_run_among_two_thousand_ranks_on_uneven_nodes() {
    const RANKS: usize = 2003;
    let mut cluster = Cluster::of(&[1; RANKS], 1, false);
    cluster.engines.iter_mut().for_each(|engine| {
        engine.comms.set_nodes((0..RANKS as u32).map(|rank| rank * rank / 90_000).collect())
    });
    let inputs = Vec::from_iter((0..RANKS as u64).map(|rank| rank.to_ne_bytes().to_vec()));
    let (datatype, op) = (TypeId::of(Primitive::Uint64), OpId::of(BuiltinOp::Sum));
    let sum = |send, receive| Reduction { send: Some(send), receive, datatype, op };
    let total_below = |end: usize| (end * (end - 1) / 2).to_ne_bytes();

    let totals = cluster.collective(&inputs, 8, |_, send, receive| Collective::Allreduce(sum(send, receive)));
    assert!(totals.iter().all(|total| *total == total_below(RANKS)));
    let gathered = cluster.collective(&inputs, 8 * RANKS, |_, send, receive| Collective::Gather {
        send: Some(send),
        receive,
        root: 1001,
    });
    assert!(gathered[1001] == inputs.concat());
    let copies = cluster.collective(&inputs, 8, |_, send, data| {
        data.copy_from(&send);
        Collective::Broadcast { data, root: 77 }
    });
    assert!(copies.iter().all(|copy| *copy == inputs[77]));
    cluster.collective(&inputs, 0, |_, _, _| Collective::Barrier);
    let dials = cluster.finish().dials();
    assert!(dials < 6 * RANKS, "{dials} connections");
}

/// Whether rank 2 of two hosts of two fails. `call` gets a rank, and buffers for blocks of the lengths that it lists.
fn fails_at_rank_2(call: impl Fn(usize, &mut dyn FnMut(&[usize]) -> Vec<UserBuf>) -> Collective) -> bool {
    let mut cluster = Cluster::of(&[2, 2], 1, false);
    let requests = Vec::from_iter((0..4).map(|rank| {
        let call =
            call(rank, &mut |lengths| lengths.iter().map(|&len| cluster.buffer(vec![0; len])).collect());
        cluster.engines[rank].comms.set_nodes(vec![0, 0, 1, 1]);
        cluster.engines[rank].coll().start(WORLD, call).unwrap()
    }));
    loop {
        cluster.step();
        if let Some(completion) = cluster.engines[2].p2p().finish(requests[2]).unwrap() {
            return completion.error.is_some_and(|error| error.class() == ErrorClass::Truncate);
        }
    }
}

#[test]
fn counts_that_disagree_between_hosts_are_errors_although_totals_or_pieces_agree() {
    const MIB: usize = 1 << 20;
    let (datatype, op) = (TypeId::of(Primitive::Uint64), OpId::of(BuiltinOp::Sum));
    for (first, second) in [(MIB, MIB), (2 * MIB, MIB), (MIB, MIB / 2), (MIB / 2, MIB)] {
        let (differs, len) = (first != second, |rank: usize| if rank < 2 { first } else { second });
        let broadcast = fails_at_rank_2(|rank, make| Collective::Broadcast {
            data: make(&[len(rank)]).remove(0),
            root: 0,
        });
        let allreduce = fails_at_rank_2(|rank, make| {
            Collective::Allreduce(Reduction {
                send: None,
                receive: make(&[len(rank)]).remove(0),
                datatype,
                op,
            })
        });
        let gather = fails_at_rank_2(|rank, make| {
            let [send, receive] = make(&[len(rank), 4 * len(rank)]).try_into().ok().unwrap();
            Collective::Gather { send: Some(send), receive, root: 2 }
        });
        let allgather = fails_at_rank_2(|rank, make| Collective::Allgather {
            send: None,
            receive: make(&[len(rank)]).remove(0),
        });
        let alltoall = fails_at_rank_2(|rank, make| Collective::Alltoall {
            send: None,
            receive: make(&[len(rank) / 8]).remove(0),
        });
        assert_eq!([broadcast, allreduce, gather, allgather, alltoall], [differs; 5], "{first} and {second}");
    }
    assert!(fails_at_rank_2(|rank, make| {
        Collective::Allgatherv {
            send: None,
            receive: make(if rank < 2 { &[1, 3, 2, 2] } else { &[3, 1, 2, 2] }),
        }
    }));
    assert!(fails_at_rank_2(|rank, make| Collective::Alltoallv {
        send: Some(make(if rank == 0 { &[1, 1, 2, 1] } else { &[1; 4] })),
        receive: make(if rank == 2 { &[1, 2, 1, 1] } else { &[1; 4] }),
    }));
}
