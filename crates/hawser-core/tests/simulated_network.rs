//! Real engines over the simulated network: whatever befalls the links, no result changes by a bit.
//!
//! Each seed runs with faults for a while, and must then finish on a healthy network.

use std::cell::RefCell;
use std::future::poll_fn;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use hawser_core::{
    Access, Action, Collective, CommId, Completion, Engine, EngineConfig, Exposure, LockKind, Mode, OpId,
    Pattern, Reduction, RequestId, Shape, Source, TypeId, WinId,
};
use hawser_data::{BuiltinOp, Constructor, Datatype, Primitive, UserBuf};
use hawser_net::sim::{Simulator, for_each_seed};
use hawser_proto::{Peer, Result};

const WORLD: CommId = CommId::WORLD;
const FAULTS_END: Duration = Duration::from_secs(10);
const DEADLINE: Duration = Duration::from_secs(60);
const POISON: u8 = 0xee;

struct Cluster {
    engines: Vec<Engine>,
    sim: Simulator,
    memory: Vec<Vec<u8>>,
    /// Decides who is polled when, and nothing about the data.
    timing: fastrand::Rng,
}

/// A request, and the buffers that are the application's again once it is complete.
struct Pending {
    rank: usize,
    request: RequestId,
    buffers: Vec<UserBuf>,
}

impl Cluster {
    fn new(seed: u64, faults: bool) -> Self {
        let ranks = 2 + seed as u32 % 4;
        let sim = Simulator::new(seed, ranks as usize, seed as usize % 3);
        sim.set_faults(faults);
        let engine = |me| {
            let mut network = sim.network(Peer(me));
            if seed.is_multiple_of(5) {
                network.limit_paths(std::num::NonZeroUsize::MIN);
            }
            let network = Some(network);
            Engine::new(EngineConfig {
                me: Peer(me),
                world_size: ranks,
                seed: me.into(),
                shared: None,
                network,
            })
        };
        let timing = fastrand::Rng::with_seed(seed + u64::from(faults));
        Self { engines: (0..ranks).map(engine).collect(), sim, memory: Vec::new(), timing }
    }

    fn buffer(&mut self, mut bytes: Vec<u8>) -> UserBuf {
        // SAFETY: the cluster keeps the allocation, and reads it directly only when all is over.
        let buffer = unsafe { UserBuf::from_raw(bytes.as_mut_ptr(), bytes.len()) };
        self.memory.push(bytes);
        buffer
    }

    fn step(&mut self) {
        self.sim.step();
        assert!(self.sim.now() < DEADLINE, "the job hangs on a healthy network");
        if self.sim.now() > FAULTS_END {
            self.sim.set_faults(false);
        }
        for (rank, engine) in (0..).zip(&mut self.engines) {
            if self.timing.bool() && self.sim.is_running(Peer(rank)) {
                engine.poll().unwrap();
            }
        }
    }

    /// Returns each request's outcome with what its last buffer held, and poisons its buffers at once.
    fn wait_all(&mut self, pending: &[Pending]) -> Vec<(Completion, Vec<u8>)> {
        let mut results = Vec::from_iter(pending.iter().map(|_| None));
        while results.iter().any(Option::is_none) {
            for (Pending { rank, request, buffers }, result) in pending.iter().zip(&mut results) {
                if result.is_none()
                    && let Some(completion) = self.engines[*rank].finish(*request).unwrap()
                {
                    assert_eq!(completion.error, None);
                    *result = Some((completion, buffers.last().map_or(Vec::new(), UserBuf::to_vec)));
                    buffers.iter().for_each(|buffer| buffer.write_at(0, &vec![POISON; buffer.len()]));
                }
            }
            self.step();
        }
        results.into_iter().flatten().collect()
    }

    /// Runs one collective. Each rank's last buffer is its result.
    fn collective(
        &mut self,
        inputs: &[Vec<u8>],
        result_bytes: usize,
        call: impl Fn(usize, UserBuf, UserBuf) -> Collective,
    ) -> Vec<Vec<u8>> {
        let start = |(rank, input): (usize, &Vec<u8>)| {
            let (send, receive) = (self.buffer(input.clone()), self.buffer(vec![0; result_bytes]));
            let request =
                self.engines[rank].start_collective(WORLD, call(rank, send.clone(), receive.clone()));
            Pending { rank, request: request.unwrap(), buffers: vec![send, receive] }
        };
        let pending = Vec::from_iter(inputs.iter().enumerate().map(start));
        self.wait_all(&pending).into_iter().map(|(_, result)| result).collect()
    }

    /// Drains the network as `MPI_Finalize` does, and checks that no returned buffer was written to.
    fn finish(mut self) -> Simulator {
        while !self.engines.iter_mut().all(|engine| engine.network().unwrap().is_drained()) {
            self.engines.iter_mut().for_each(|engine| engine.network().unwrap().ask_for_acks());
            self.step();
        }
        (0..50).for_each(|_| self.step());
        assert!(self.memory.iter().all(|bytes| *bytes == vec![POISON; bytes.len()]), "a late write");
        self.sim
    }
}

fn random_bytes(rng: &mut fastrand::Rng, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    rng.fill(&mut bytes);
    bytes
}

fn random_length(rng: &mut fastrand::Rng) -> usize {
    let longest = [1, 100, 3000, 20_000, 300_000][rng.usize(..5)];
    rng.usize(..longest)
}

#[test]
fn messages_match_in_order_and_arrive_whole() {
    for_each_seed(1000, |seed| {
        let (mut cluster, mut rng) = (Cluster::new(seed, true), fastrand::Rng::with_seed(seed));
        let (mut sends, mut receives, mut unposted, mut sent) =
            (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        // Most schedules are short, so that a hundred thousand of them take minutes.
        let (ranks, messages) = (cluster.engines.len(), if seed % 17 == 0 { 80 } else { 12 });
        for tag in 0..messages {
            let (from, to, length) = (rng.usize(..ranks), rng.usize(..ranks), random_length(&mut rng));
            sent.push(random_bytes(&mut rng, length));
            unposted.push((from, to, length));
            // Some receives are posted before their message is sent, and some long after.
            if rng.u8(..8) == 0 || tag == messages - 1 {
                for (from, rank, length) in unposted.drain(..) {
                    let into = cluster.buffer(vec![0; length]);
                    let pattern = Pattern { comm: WORLD, source: Source::Rank(from as i32), tag: None };
                    let request = cluster.engines[rank].start_receive(pattern, into.clone()).unwrap();
                    receives.push(Pending { rank, request, buffers: vec![into] });
                }
            }
            let data = cluster.buffer(sent[tag as usize].clone());
            let mode = if rng.u8(..5) == 0 { Mode::Synchronous } else { Mode::Standard };
            let request =
                cluster.engines[from].start_send(WORLD, Some(to as i32), tag, data.clone(), mode).unwrap();
            sends.push(Pending { rank: from, request, buffers: vec![data] });
            (0..rng.u8(..6)).for_each(|_| cluster.step());
        }
        receives.append(&mut sends);
        for (((completion, received), sent), tag) in cluster.wait_all(&receives).iter().zip(&sent).zip(0..) {
            assert_eq!((completion.status.tag, completion.status.bytes), (Some(tag), sent.len()));
            assert!(received == sent, "message {tag} was damaged");
        }
        cluster.finish()
    });
}

/// Checks the collectives that only move data, and returns the sums, whose rounding depends on order.
fn run_collectives(seed: u64, faults: bool) -> (Vec<Vec<u8>>, Simulator) {
    let (mut cluster, mut rng) = (Cluster::new(seed, faults), fastrand::Rng::with_seed(seed));
    let (ranks, mut sums) = (cluster.engines.len(), Vec::new());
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

/// One rank's one-sided calls, which wait as the runtime's do while the other ranks go on.
struct Origin<'a> {
    cluster: &'a RefCell<Cluster>,
    rank: usize,
    window: WinId,
}

impl Origin<'_> {
    async fn until(&self, mut done: impl FnMut(&mut Engine) -> Result<bool>) {
        let mut look = || done(&mut self.cluster.borrow_mut().engines[self.rank]).unwrap();
        poll_fn(|_| if look() { Poll::Ready(()) } else { Poll::Pending }).await;
    }

    async fn flush(&self, rank: i32, remotely: bool) {
        let ticket =
            self.cluster.borrow_mut().engines[self.rank].start_flush(self.window, Some(rank), remotely);
        let ticket = ticket.unwrap();
        self.until(|engine| ticket.map_or(Ok(true), |ticket| engine.is_flushed(ticket))).await;
    }

    /// Acts on as many words as `words` has, and returns them as they are once the buffer is free.
    async fn access(
        &self,
        (rank, displacement, datatype): (i32, isize, TypeId),
        words: &[u64],
        action: fn(UserBuf) -> Action,
    ) -> Vec<u64> {
        let buffer =
            self.cluster.borrow_mut().buffer(words.iter().flat_map(|word| word.to_ne_bytes()).collect());
        let (window, count, action) = (self.window, words.len(), action(buffer.clone()));
        let access = Access { window, rank, displacement, count, datatype, action, wants_request: false };
        self.until(|engine| Ok(engine.try_access(&access)?.is_some())).await;
        self.flush(rank, false).await;
        let after = words_of(&buffer);
        buffer.write_at(0, &vec![POISON; buffer.len()]);
        after
    }

    /// Takes a ticket from the target's first word. Then it adds one to each of the next `length` words twice: by
    /// an accumulate, and by a get and a put. Returns the ticket.
    async fn visit(&self, rank: i32, length: usize, datatype: TypeId) -> u64 {
        let (window, data) = (self.window, (rank, 1, datatype));
        let add = |operand| Action::Accumulate { op: BuiltinOp::Sum, operand, result: None };
        let fetch_add = |both: UserBuf| Action::Accumulate {
            op: BuiltinOp::Sum,
            operand: both.clone(),
            result: Some(both),
        };
        self.until(|engine| {
            engine
                .open_lock(window, rank, true)
                .and(engine.ask_for_lock(window, rank, LockKind::Exclusive))
                .and(Ok(true))
        })
        .await;
        let ticket = self.access((rank, 0, TypeId::of(Primitive::Uint64)), &[1], fetch_add).await[0];
        self.access(data, &vec![1; length], add).await;
        self.flush(rank, true).await;
        let seen = self.access(data, &vec![0; length], Action::Get).await;
        assert!(seen == vec![2 * ticket + 1; length], "an earlier update was lost, repeated or late");
        self.access(data, &vec![2 * ticket + 2; length], Action::Put).await;
        self.until(|engine| engine.close_lock(window, Some(rank)).and(Ok(true))).await;
        self.until(|engine| engine.try_release(window, rank)).await;
        self.flush(rank, true).await;
        ticket
    }
}

fn words_of(buffer: &UserBuf) -> Vec<u64> {
    buffer.to_vec().as_chunks().0.iter().map(|word| u64::from_ne_bytes(*word)).collect()
}

#[test]
fn one_sided_updates_run_exactly_once() {
    const VISITS: usize = 3;
    for_each_seed(200, |seed| {
        let (mut cluster, mut rng) = (Cluster::new(seed, true), fastrand::Rng::with_seed(seed));
        let (ranks, length, stride) =
            (cluster.engines.len(), 1 + random_length(&mut rng) / 16, rng.usize(1..3));
        let shape = Shape { bytes: 8 * (1 + length * stride), unit: 8 };
        let parts = Vec::from_iter((0..ranks).map(|_| cluster.buffer(vec![0; shape.bytes])));
        let duplicate = |(rank, engine): (usize, &mut Engine)| {
            let (comm, request) = engine.start_duplicate(WORLD).unwrap();
            (comm, Pending { rank, request, buffers: Vec::new() })
        };
        let (comms, pending): (Vec<_>, Vec<_>) =
            cluster.engines.iter_mut().enumerate().map(duplicate).unzip();
        cluster.wait_all(&pending);
        let spaced = Constructor::Resized {
            lower_bound: 0,
            extent: 8 * stride as isize,
            inner: Primitive::Uint64.into(),
        };
        let prepare = |(rank, engine): (usize, &mut Engine)| {
            let datatype = engine.add_type(Datatype::new(spaced.clone()).unwrap());
            engine.commit_type(datatype).unwrap();
            // SAFETY: the cluster keeps the memory.
            let exposure = unsafe { Exposure::private(parts[rank].contiguous().unwrap(), ()) };
            (engine.add_window(comms[rank], vec![shape], exposure).unwrap(), datatype)
        };
        let windows = Vec::from_iter(cluster.engines.iter_mut().enumerate().map(prepare));

        let (cluster, tickets) = (RefCell::new(cluster), RefCell::new(vec![Vec::new(); ranks]));
        let program = |rank: usize| {
            let (targets, (window, datatype)) = ([(); VISITS].map(|()| rng.usize(..ranks)), windows[rank]);
            let (origin, tickets) = (Origin { cluster: &cluster, rank, window }, &tickets);
            Box::pin(async move {
                for target in targets {
                    let ticket = origin.visit(target as i32, length, datatype).await;
                    tickets.borrow_mut()[target].push(ticket);
                }
            })
        };
        let mut programs = Vec::from_iter((0..ranks).map(program));
        while !programs.is_empty() {
            programs.retain_mut(|program| {
                program.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending()
            });
            cluster.borrow_mut().step();
        }
        drop(programs);

        let mut cluster = cluster.into_inner();
        for (rank, mut tickets) in tickets.into_inner().into_iter().enumerate() {
            while cluster.engines[rank].is_window_lent(windows[rank].0).unwrap() {
                cluster.engines[rank].network().unwrap().ask_for_acks();
                cluster.step();
            }
            let visits = tickets.len() as u64;
            tickets.sort_unstable();
            assert!(tickets.into_iter().eq(0..visits));
            let data = (0..length * stride).map(|index| if index % stride == 0 { 2 * visits } else { 0 });
            assert!(words_of(&parts[rank]).into_iter().eq([visits].into_iter().chain(data)));
            parts[rank].write_at(0, &vec![POISON; shape.bytes]);
        }
        cluster.finish()
    });
}
