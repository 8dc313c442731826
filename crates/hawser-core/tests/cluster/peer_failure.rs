//! A peer fails, and the others go on.

use hawser_core::blocking::Origin;
use hawser_core::{Access, Action, LockKind, Mode, Pattern, Shape, Source, TypeId, WindowMemory};
use hawser_data::Primitive;
use hawser_proto::{Error, ErrorClass};

use super::program::lend;
use super::*;

/// Far more than a ring or a path takes at once.
const LONG: usize = 6 << 20;
/// One on rank 0's host, and one on another.
const VICTIMS: [usize; 2] = [1, 3];

fn failure() -> Error {
    Error::new(ErrorClass::ProcAborted, "the peer has failed")
}

impl Cluster {
    fn send(&mut self, from: usize, to: usize, data: &UserBuf) -> RequestId {
        self.engines[from].p2p().start_send(WORLD, Some(to as i32), 0, data.clone(), Mode::Standard).unwrap()
    }

    fn receive(&mut self, at: usize, from: usize, into: &UserBuf) -> RequestId {
        let pattern = Pattern { comm: WORLD, source: Source::Rank(from as i32), tag: None };
        self.engines[at].p2p().start_receive(pattern, into.clone()).unwrap()
    }

    fn fail_at_rank_0(&mut self, victim: usize) {
        self.engines[0].fail_peer(Peer(victim as u32), failure());
        assert!(matches!(
            self.engines[0].take_events().as_deref(),
            Some([Event::PeerFailed { is_heard: true, .. }])
        ));
    }

    fn error_at_rank_0(&mut self, request: RequestId) -> Option<Error> {
        self.engines[0].p2p().finish(request).unwrap().expect("the request has ended").error
    }

    /// The victim has not heard, and still sends. Its own view of rank 0 is of no interest.
    fn step_with_zombie(&mut self, victim: usize) {
        self.sim.step();
        assert!(self.sim.now() < DEADLINE, "the survivors hang");
        for (rank, engine) in self.engines.iter_mut().enumerate() {
            if rank == victim {
                engine.poll()
            } else {
                poll(engine)
            };
        }
    }
}

#[test]
fn a_peer_that_fails_in_mid_rendezvous_fails_only_its_own_requests_and_writes_nothing_more() {
    // The seeds choose single copies or the pipeline within a host, and reads or chunks between hosts.
    for (seed, victim) in [1, 2, 3].into_iter().flat_map(|seed| VICTIMS.map(|victim| (seed, victim))) {
        let mut cluster = Cluster::of(&[3, 2], seed, false);
        let data = cluster.buffer(vec![7; LONG]);
        let [from_victim, from_near, from_far, at_victim] = [(); 4].map(|()| cluster.buffer(vec![0; LONG]));
        let lost_receive = cluster.receive(0, victim, &from_victim);
        cluster.send(victim, 0, &data);
        while from_victim.to_vec().iter().all(|&byte| byte == 0) {
            cluster.step();
        }
        assert!(from_victim.to_vec().contains(&0), "the transfer is over already");
        cluster.receive(victim, 0, &at_victim);
        let lost =
            [lost_receive, cluster.send(0, victim, &data), cluster.receive(0, victim, &UserBuf::EMPTY)];
        let mut others = vec![cluster.receive(0, 2, &from_near)];
        cluster.send(2, 0, &data);

        cluster.fail_at_rank_0(victim);
        lost.into_iter().for_each(|request| assert_eq!(cluster.error_at_rank_0(request), Some(failure())));
        from_victim.write_at(0, &vec![POISON; LONG]);
        // This takes a request id and a pull that the lost receive had.
        others.push(cluster.receive(0, 4, &from_far));
        cluster.send(4, 0, &data);
        for later in [cluster.send(0, victim, &data.part(0, 8)), cluster.receive(0, victim, &from_victim)] {
            assert_eq!(cluster.error_at_rank_0(later), Some(failure()));
        }
        while !others.iter().all(|&request| cluster.engines[0].requests().is_done(request).unwrap()) {
            cluster.step_with_zombie(victim);
        }
        (0..200).for_each(|_| cluster.step_with_zombie(victim));
        others.into_iter().for_each(|request| assert_eq!(cluster.error_at_rank_0(request), None));
        assert!(from_near.to_vec() == data.to_vec() && from_far.to_vec() == data.to_vec());
        assert!(
            from_victim.to_vec() == vec![POISON; LONG],
            "seed {seed}: a late chunk of rank {victim} was written"
        );
    }
}

#[test]
fn a_send_whose_receiver_fails_in_mid_rendezvous_fails_alone() {
    let mut interrupted = 0;
    for (seed, victim) in [1, 2, 3].into_iter().flat_map(|seed| VICTIMS.map(|victim| (seed, victim))) {
        let mut cluster = Cluster::of(&[3, 2], seed, false);
        let data = cluster.buffer(vec![7; LONG]);
        let [at_victim, at_other] = [(); 2].map(|()| cluster.buffer(vec![0; LONG]));
        cluster.receive(victim, 0, &at_victim);
        let lost = cluster.send(0, victim, &data);
        while at_victim.to_vec().iter().all(|&byte| byte == 0) {
            cluster.step();
        }
        interrupted += usize::from(at_victim.to_vec().contains(&0));
        let received = cluster.receive(victim + 1, 0, &at_other);
        let sent = cluster.send(0, victim + 1, &data);

        cluster.fail_at_rank_0(victim);
        assert_eq!(cluster.error_at_rank_0(lost), Some(failure()));
        let open = [(0, sent), (victim + 1, received)];
        while !open.iter().all(|&(rank, request)| cluster.engines[rank].requests().is_done(request).unwrap())
        {
            cluster.step_with_zombie(victim);
        }
        assert_eq!(cluster.error_at_rank_0(sent), None);
        assert!(at_other.to_vec() == data.to_vec(), "seed {seed}, rank {victim}");
    }
    assert_eq!(interrupted, 6, "some transfers were over already");
}

#[test]
fn a_collective_and_a_partitioned_receive_fail_with_their_peer() {
    for victim in VICTIMS {
        let mut cluster = Cluster::of(&[3, 2], 1, false);
        let into = cluster.buffer(vec![0; 64]);
        let engine = &mut cluster.engines[0];
        let broadcast =
            engine.coll().start(WORLD, Collective::Broadcast { data: into.clone(), root: victim as i32 });
        let partitioned =
            engine.p2p().init_partitioned(false, WORLD, Some(victim as i32), 0, into, 4).unwrap();
        engine.start(partitioned).unwrap();
        let barrier = engine.coll().start(WORLD, Collective::Barrier);
        // Its place in both trees makes rank 0 wait for the last rank.
        cluster.fail_at_rank_0(4);
        cluster.fail_at_rank_0(victim);
        for request in [broadcast.unwrap(), partitioned, barrier.unwrap()] {
            assert_eq!(cluster.error_at_rank_0(request), Some(failure()));
        }
    }
}

#[test]
fn a_put_to_a_peer_that_fails_ends_its_flush_with_the_error_and_other_targets_still_work() {
    for victim in VICTIMS {
        let mut cluster = Cluster::of(&[3, 2], 1, false);
        let parts = Vec::from_iter(
            (0..5).map(|_| cluster.buffer(vec![0; LONG]).contiguous().unwrap().expose_provenance()),
        );
        let windows = cluster.run(|mpi, rank| {
            // SAFETY: the cluster keeps the memory.
            let memory =
                unsafe { WindowMemory::private(std::ptr::with_exposed_provenance_mut(parts[rank]), ()) };
            mpi.create_window(WORLD, Ok(Shape { bytes: LONG, unit: 1 }), Origin::Given(memory))
        });
        cluster.run(|mpi, rank| {
            let (window, mut data, datatype) = (windows[rank], vec![7u8; LONG], TypeId::of(Primitive::Byte));
            for target in [victim as i32, 4].into_iter().filter(|_| rank == 0) {
                mpi.lock_window(window, target, LockKind::Shared, false)?;
                let action = Action::Put(lend(&mut data));
                let put = Access {
                    window,
                    rank: target,
                    displacement: 0,
                    count: LONG,
                    datatype,
                    action,
                    wants_request: true,
                };
                let request = mpi.access(&put)?;
                let expected = if target == 4 { Ok(()) } else { Err(failure()) };
                if let Err(error) = &expected {
                    mpi.fail_peer(Peer(target as u32), error.clone());
                    mpi.take_events();
                    assert_eq!(mpi.access(&put), Err(failure()));
                }
                assert_eq!(
                    [mpi.wait_for_success(request), mpi.unlock_window(window, Some(target))],
                    [expected.clone(), expected]
                );
            }
            Ok(())
        });
        assert!(cluster.memory[4] == vec![7; LONG]);
    }
}
