//! Real engines over the simulated network: whatever befalls the links, no result changes by a bit.
//!
//! Each seed runs with faults for a while, and must then finish on a healthy network.

mod collectives;
mod lasting;
mod messages;
mod one_sided;

use std::time::Duration;

use hawser_core::{Collective, CommId, Completion, Engine, EngineConfig, RequestId};
use hawser_data::UserBuf;
use hawser_net::sim::Simulator;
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
}

/// A request, and the buffers that are the application's again once it is complete.
struct Pending {
    rank: usize,
    request: RequestId,
    buffers: Vec<UserBuf>,
}

impl Cluster {
    fn new(seed: u64, faults: bool) -> Self {
        Self::of(2 + seed as u32 % 4, seed, faults)
    }

    fn of(ranks: u32, seed: u64, faults: bool) -> Self {
        let sim = Simulator::new(seed, ranks as usize, seed as usize % 3);
        sim.set_faults(faults);
        let engine = |me| {
            let mut network = sim.network(Peer(me));
            if seed.is_multiple_of(5) {
                network.limit_connections(std::num::NonZeroUsize::MIN);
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
            self.engines.iter_mut().for_each(|engine| engine.network().unwrap().request_acks());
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
