//! What RDMA changes: transfers that need nothing of the other rank, and short sends that are lent.

use hawser_core::blocking::Origin;
use hawser_core::{Access, Action, Mode, Pattern, Shape, Source, Subject, TypeId, WinId, WindowMemory};
use hawser_data::Primitive;
use hawser_net::sim::for_each_seed;
use hawser_proto::Result;

use super::program::{Mpi, lend};
use super::*;

const MIB: usize = 1 << 20;

/// Two hosts with an RDMA path between them. The seed chooses one rail or two, and never limits connections.
fn connected_pair(seed: u64) -> Cluster {
    let mut cluster = Cluster::of(&[1, 1], 15 * seed + 1 + seed % 2, false);
    let both = [send(&mut cluster, 0, vec![1]), receive(&mut cluster, 1, 1)];
    cluster.wait_all(&both);
    (0..100).for_each(|_| _ = cluster.step());
    cluster
}

fn send(cluster: &mut Cluster, rank: usize, bytes: Vec<u8>) -> Pending {
    let data = cluster.buffer(bytes);
    let request =
        cluster.engines[rank].p2p().start_send(WORLD, Some(1 - rank as i32), 0, data.clone(), Mode::Standard);
    Pending { rank, request: request.unwrap(), buffers: vec![data] }
}

fn receive(cluster: &mut Cluster, rank: usize, length: usize) -> Pending {
    let into = cluster.buffer(vec![0; length]);
    let pattern = Pattern { comm: WORLD, source: Source::Rank(1 - rank as i32), tag: None };
    let request = cluster.engines[rank].p2p().start_receive(pattern, into.clone()).unwrap();
    Pending { rank, request, buffers: vec![into] }
}

/// Each rank's part is `memory`, and all are locked.
fn open_window(mpi: &mut Mpi, memory: &mut [u8]) -> Result<WinId> {
    let shape = Shape { bytes: memory.len(), unit: 1 };
    // SAFETY: the tests free the window before they touch or drop the memory.
    let window = mpi.create_window(
        WORLD,
        Ok(shape),
        Origin::Given(unsafe { WindowMemory::private(memory.as_mut_ptr(), ()) }),
    )?;
    mpi.rma().open_lock_all(window, false).and(Ok(window))
}

fn close_window(mpi: &mut Mpi, window: WinId) -> Result<()> {
    mpi.unlock_window(window, None)?;
    mpi.quiesce_window(window)?;
    mpi.free_window(window)
}

fn access_and_flush(
    mpi: &mut Mpi,
    window: WinId,
    rank: i32,
    bytes: &mut [u8],
    action: fn(UserBuf) -> Action,
) -> Result<()> {
    let (count, datatype, action) = (bytes.len(), TypeId::of(Primitive::Byte), action(lend(bytes)));
    mpi.access(&Access { window, rank, displacement: 0, count, datatype, action, wants_request: false })?;
    mpi.flush_window(window, Some(rank), true)
}

#[test]
fn a_long_receive_finishes_while_its_sender_is_stopped() {
    let (mut cluster, data) = (connected_pair(0), random_bytes(&mut fastrand::Rng::with_seed(1), MIB));
    let sent = send(&mut cluster, 0, data.clone());
    cluster.sim.stop(Peer(0), Duration::from_secs(10));
    let received = receive(&mut cluster, 1, MIB);
    assert!(cluster.wait_all(&[received])[0].1 == data && !cluster.sim.is_running(Peer(0)));
    cluster.wait_all(&[sent]);
    cluster.finish();
}

#[test]
fn puts_and_gets_finish_while_their_target_is_stopped() {
    let mut cluster = connected_pair(0);
    let sim = cluster.sim.clone();
    cluster.run(|mpi, rank| {
        let mut memory = vec![0; MIB];
        let window = open_window(mpi, &mut memory)?;
        if rank == 0 {
            sim.stop(Peer(1), Duration::from_secs(10));
            for length in [8, 4096, MIB] {
                let (mut data, mut back) =
                    (random_bytes(&mut fastrand::Rng::with_seed(1), length), vec![0; length]);
                access_and_flush(mpi, window, 1, &mut data, Action::Put)?;
                access_and_flush(mpi, window, 1, &mut back, Action::Get)?;
                assert!(data == back && !sim.is_running(Peer(1)));
            }
        }
        close_window(mpi, window)
    });
    cluster.finish();
}

/// A put that was interrupted may land late, and must not undo the next one.
#[test]
fn after_a_flush_no_earlier_put_or_get_writes_again_whatever_befalls_the_links() {
    for_each_seed(100, |seed| {
        let mut cluster = connected_pair(seed);
        cluster.sim.set_faults(true);
        let sim = cluster.sim.clone();
        cluster.run(|mpi, rank| {
            let length = [8, 3000, 20_000, 150_000][seed as usize / 2 % 4];
            let (mut memory, mut seen) = (vec![0; length], vec![vec![0; length]; 20]);
            let (window, other) = (open_window(mpi, &mut memory)?, 1 - rank as i32);
            for (round, back) in (1..).zip(&mut seen) {
                access_and_flush(mpi, window, other, &mut vec![round; length], Action::Put)?;
                access_and_flush(mpi, window, other, back, Action::Get)?;
                assert!(*back == vec![round; length], "round {round}");
                back.fill(POISON);
            }
            close_window(mpi, window)?;
            let end = sim.now() + Duration::from_secs(2);
            while sim.now() < end {
                hawser_core::blocking::Waiter::progress(&mut mpi.0);
            }
            assert!(memory == vec![20; length] && seen.concat() == vec![POISON; 20 * length], "a late write");
            Ok(())
        });
        cluster.finish()
    });
}

#[test]
fn lent_sends_end_before_their_receives_are_posted_and_keep_their_data() {
    for_each_seed(100, |seed| {
        let (mut cluster, mut rng) = (connected_pair(seed), fastrand::Rng::with_seed(seed));
        let data = [(); 2].map(|()| random_bytes(&mut rng, 40_000));
        let sends = [0, 1].map(|rank| send(&mut cluster, rank, data[rank].clone()));
        assert!(
            sends.iter().all(|sent| cluster.engines[sent.rank].p2p().finish(sent.request).unwrap().is_none())
        );
        cluster.sim.set_faults(true);
        // For every other seed a receive comes while the recall is on its way.
        let (mut open, mut receives) = (Vec::from_iter(&sends), Vec::new());
        while !open.is_empty() {
            cluster.step();
            if seed % 2 == 0 && receives.is_empty() && rng.u8(..6) == 0 {
                receives.push(receive(&mut cluster, 1, 40_000));
            }
            open.retain(|&&Pending { rank, request, ref buffers }| {
                let mut p2p = cluster.engines[rank].p2p();
                p2p.search_for_deadlock(Subject::Request(request), true, cluster.sim.now());
                let is_over = p2p.finish(request).unwrap().is_some();
                if is_over {
                    buffers[0].write_at(0, &[POISON; 40_000]);
                }
                !is_over
            });
        }
        for rank in [1, 0].into_iter().skip(receives.len()) {
            receives.push(receive(&mut cluster, rank, 40_000));
        }
        assert!(cluster.wait_all(&receives).iter().map(|(_, received)| received).eq(&data));
        cluster.finish()
    });
}
