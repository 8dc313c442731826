//! Everything at once, on four hosts of twenty ranks.

use std::hash::Hasher;

use hawser_core::{Mode, OpId, Pattern, Reduction, Source, TypeId};
use hawser_data::{BuiltinOp, Primitive};
use hawser_net::sim::for_each_seed;
use hawser_proto::Result;

use super::one_sided::{Counters, Tickets, check_tickets};
use super::program::{Mpi, lend};
use super::*;

const HOSTS: [u32; 4] = [20; 4];
const RANKS: usize = 80;

fn data_of(seed: u64, rank: usize, length: usize) -> Vec<u8> {
    random_bytes(&mut fastrand::Rng::with_seed(seed << 8 | rank as u64), length)
}

/// Passes data up a ring of ranks that lie `distance` apart.
fn shift(mpi: &mut Mpi, rank: usize, distance: usize, length: usize) -> Result<()> {
    let (to, from) = ((rank + distance) % RANKS, (rank + RANKS - distance) % RANKS);
    let (mut data, mut into) = (data_of(distance as u64, rank, length), vec![0u8; length]);
    let pattern = Pattern { comm: WORLD, source: Source::Any, tag: Some(distance as i32) };
    let receive = mpi.p2p().start_receive(pattern, lend(&mut into))?;
    let mode = if rank.is_multiple_of(7) { Mode::Synchronous } else { Mode::Standard };
    mpi.send(WORLD, Some(to as i32), distance as i32, lend(&mut data), mode)?;
    assert_eq!(mpi.wait(receive)?.status.source, Source::Rank(from as i32));
    assert!(into == data_of(distance as u64, from, length));
    Ok(())
}

/// Returns the sum's bits, whose rounding depends on the order of its terms.
fn sum(mpi: &mut Mpi, comm: CommId, members: &[usize], rank: usize, count: usize) -> Result<u64> {
    let term = |rank: usize, index: usize| 1.0 / (3 + rank + index) as f64;
    let mut sums = Vec::from_iter((0..count).map(|index| term(rank, index)));
    let (datatype, op) = (TypeId::of(Primitive::Double), OpId::of(BuiltinOp::Sum));
    mpi.collective(
        comm,
        Collective::Allreduce(Reduction { send: None, receive: lend(&mut sums), datatype, op }),
    )?;
    for (index, sum) in sums.iter().enumerate() {
        assert!((sum - members.iter().map(|&member| term(member, index)).sum::<f64>()).abs() < 1e-12);
    }
    Ok(sums.iter().fold(0, |bits, sum| bits ^ sum.to_bits()))
}

fn program(mpi: &mut Mpi, rank: usize, seed: u64) -> Result<(u64, Tickets)> {
    let (mut common, mut bits) = (fastrand::Rng::with_seed(seed), 0);
    let everyone = Vec::from_iter(0..RANKS);
    for (distance, length) in [(1, 8), (3, 5000), (19, 40_000), (27, 200_000)] {
        shift(mpi, rank, distance, length)?;
        bits ^= sum(mpi, WORLD, &everyone, rank, 1 + length / 50)?;
    }
    for colors in [3, 16] {
        let part = mpi.split_comm(WORLD, Some((rank % colors) as i32), -(rank as i32))?.unwrap();
        let members = Vec::from_iter((0..RANKS).rev().filter(|other| other % colors == rank % colors));
        assert_eq!(members[mpi.comms.rank(part)?], rank);
        bits ^= sum(mpi, part, &members, rank, 1 + common.usize(..3000))?;
        let mut data = data_of(seed, rank, 70_000);
        mpi.collective(part, Collective::Broadcast { data: lend(&mut data), root: 1 })?;
        assert!(data == data_of(seed, members[1], 70_000));
        mpi.free_comm(part)?;
    }
    let counters = Counters::create(mpi, WORLD, 9000, 1 + common.usize(..2), common.bool())?;
    let visit = |target: usize| Ok((target, counters.visit(mpi, target as i32)?));
    let tickets = [rank / 2, (rank + 31) % RANKS].into_iter().map(visit).collect::<Result<_>>()?;
    Ok((bits, (tickets, counters.free(mpi, rank as i32)?)))
}

/// The trace, each rank's sums, and the simulator.
fn run(seed: u64, faults: bool) -> (u64, Vec<u64>, Simulator) {
    let mut cluster = Cluster::of(&HOSTS, seed, faults);
    let (bits, tickets): (Vec<_>, Vec<_>) =
        cluster.run(|mpi, rank| program(mpi, rank, seed)).into_iter().unzip();
    check_tickets(&tickets);
    tickets.hash(&mut cluster.trace);
    for engine in &mut cluster.engines {
        let usage = engine.transports().usage();
        assert!(usage.iter().filter(|usage| usage.bytes > 0).count() >= 2, "it has not used both: {usage:?}");
        usage.iter().for_each(|usage| usage.bytes.hash(&mut cluster.trace));
    }
    (cluster.trace.finish(), bits, cluster.finish())
}

#[test]
fn messages_collectives_splits_and_windows_outlive_link_faults_and_replay_exactly() {
    for_each_seed(3, |seed| {
        let ((trace, bits, sim), (healthy_trace, healthy_bits, _)) = (run(seed, true), run(seed, false));
        assert!(bits == healthy_bits, "a fault changed a sum");
        assert_ne!(trace, healthy_trace, "the trace does not show the faults");
        assert_eq!(run(seed, true).0, trace, "one seed gave two traces");
        sim
    });
}
