//! Real engines in a simulated cluster: rings within each host, and between hosts a network with seeded faults.
//! Whatever befalls the links, no result changes by a bit, and one seed gives one trace.
//!
//! Each seed runs with faults for a while, and must then finish on a healthy network. A test either drives the
//! engines' steps itself, or gives each rank a blocking `program`.

mod collectives;
mod constructors;
mod deaths;
mod messages;
mod one_host;
mod one_sided;
mod peer_failure;
mod persistent;
mod program;
mod rdma;
mod whole_job;

use std::hash::{DefaultHasher, Hash};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use hawser_core::{Collective, CommId, Completion, Engine, Event, RequestId};
use hawser_data::UserBuf;
use hawser_net::shm::{Segment, SharedMemory, SharedMemoryConfig};
use hawser_net::sim::Simulator;
use hawser_net::transport::{Clock, Transports};
use hawser_proto::Peer;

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
    host_of: Vec<u32>,
    /// Of every poll that found something.
    trace: DefaultHasher,
}

/// The simulator's time, and a little more with each reading, so that timed choices go both ways.
fn jittery_clock(sim: &Simulator, seed: u64) -> Clock {
    let (sim, nanos) = (sim.clone(), AtomicU64::new(0));
    Box::new(move || {
        let step = fastrand::Rng::with_seed(seed ^ nanos.load(Ordering::Relaxed)).u64(1..2000);
        sim.now() + Duration::from_nanos(nanos.fetch_add(step, Ordering::Relaxed))
    })
}

/// Polls a rank in a job where no peer may fail.
fn poll(engine: &mut Engine) -> bool {
    let any = engine.poll();
    for event in engine.take_events().unwrap_or_default() {
        if let Event::PeerFailed { error, .. } | Event::Unheard(error) = event {
            panic!("{error}");
        }
    }
    any
}

/// A request, and the buffers that are the application's again once it is complete.
struct Pending {
    rank: usize,
    request: RequestId,
    buffers: Vec<UserBuf>,
}

impl Cluster {
    /// Two to five hosts, of one rank each or, for every third seed, of up to three.
    fn new(seed: u64, faults: bool) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let hosts = (0..2 + seed % 4).map(|_| if seed % 9 < 3 { rng.u32(1..4) } else { 1 });
        Self::of(&Vec::from_iter(hosts), seed, faults)
    }

    /// `hosts` has the number of ranks on each. For every fifth seed, faults also change bytes.
    fn of(hosts: &[u32], seed: u64, faults: bool) -> Self {
        let host_of = Vec::from_iter((0..).zip(hosts).flat_map(|(host, &ranks)| vec![host; ranks as usize]));
        let (sim, mut engines) = (Simulator::new(seed, host_of.len(), seed as usize % 3), Vec::new());
        let sim = if seed % 5 == 3 { sim.with_corruption() } else { sim };
        sim.set_faults(faults);
        for &ranks in hosts {
            let peers = Vec::from_iter((engines.len() as u32..).take(ranks as usize).map(Peer));
            let mut segments =
                if ranks > 1 { Segment::simulated(peers.len()).unwrap() } else { Vec::new() }.into_iter();
            for &me in &peers {
                let shm = segments.next().map(|segment| {
                    SharedMemory::new(SharedMemoryConfig {
                        segment: Arc::new(segment),
                        peers: peers.clone(),
                        single_copy: seed % 4 != 3,
                        invites_writes: seed % 3 != 2,
                        is_oversubscribed: seed % 7 == 6,
                        clock: jittery_clock(&sim, seed + u64::from(me.0)),
                    })
                });
                let mut network = sim.network(me);
                if seed.is_multiple_of(5) {
                    network.limit_connections(std::num::NonZeroUsize::MIN);
                }
                engines.push(Engine::new(
                    Transports::new(me, host_of.len() as u32, shm, Some(network)),
                    me.0.into(),
                ));
            }
        }
        let timing = fastrand::Rng::with_seed(seed);
        Self { engines, sim, memory: Vec::new(), timing, host_of, trace: DefaultHasher::new() }
    }

    fn buffer(&mut self, mut bytes: Vec<u8>) -> UserBuf {
        // SAFETY: the cluster keeps the allocation, and reads it directly only when all is over.
        let buffer = unsafe { UserBuf::from_raw(bytes.as_mut_ptr(), bytes.len()) };
        self.memory.push(bytes);
        buffer
    }

    /// Returns the ranks whose polls have found something.
    fn step(&mut self) -> Vec<usize> {
        self.sim.step();
        assert!(self.sim.now() < DEADLINE, "the job hangs on a healthy network");
        if self.sim.now() > FAULTS_END {
            self.sim.set_faults(false);
        }
        let is_busy = |(rank, engine): (usize, &mut Engine)| {
            (self.timing.bool() && self.sim.is_running(Peer(rank as u32)) && poll(engine)).then_some(rank)
        };
        let busy = Vec::from_iter(self.engines.iter_mut().enumerate().filter_map(is_busy));
        (self.sim.now(), &busy).hash(&mut self.trace);
        busy
    }

    /// Returns each request's outcome with what its last buffer held, and poisons its buffers at once.
    fn wait_all(&mut self, pending: &[Pending]) -> Vec<(Completion, Vec<u8>)> {
        let mut results = Vec::from_iter(pending.iter().map(|_| None));
        while results.iter().any(Option::is_none) {
            for (Pending { rank, request, buffers }, result) in pending.iter().zip(&mut results) {
                if result.is_none()
                    && let Some(completion) = self.engines[*rank].p2p().finish(*request).unwrap()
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
            let request = self.engines[rank].coll().start(WORLD, call(rank, send.clone(), receive.clone()));
            Pending { rank, request: request.unwrap(), buffers: vec![send, receive] }
        };
        let pending = Vec::from_iter(inputs.iter().enumerate().map(start));
        self.wait_all(&pending).into_iter().map(|(_, result)| result).collect()
    }

    /// Drains the network as `MPI_Finalize` does, and checks that no returned buffer was written to.
    fn finish(mut self) -> Simulator {
        while !self.engines.iter_mut().all(|engine| engine.transports().network().unwrap().is_drained()) {
            self.engines.iter_mut().for_each(|engine| engine.transports().network().unwrap().request_acks());
            self.step();
        }
        (0..50).for_each(|_| _ = self.step());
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
