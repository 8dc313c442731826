//! Collective file access over the simulator's faulty network.
//!
//! Each rank is a thread, since the calls block. Only one runs at a time, so a seed replays exactly.

use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::Duration;

use hawser_data::{Constructor, Datatype, Primitive};
use hawser_net::sim::{Simulator, for_each_seed};
use hawser_net::transport::Transports;
use hawser_proto::{Peer, Result};

use super::collective::Team;
use super::transfer::Transfer;
use super::{Data, Hints, LocalFile, OpenFlags, Representation, View};
use crate::runtime::{Driver, lend};
use crate::{CommId, Engine, RequestId, TypeId};

const FAULTS_END: Duration = Duration::from_secs(10);
const DEADLINE: Duration = Duration::from_secs(60);
const PIECE_BYTES: usize = 1000;
const PIECES: usize = 100;

struct Job {
    sim: Simulator,
    engines: Vec<Engine>,
    /// What each rank waits for, until it has finished.
    awaited: Vec<Option<Vec<RequestId>>>,
    running: usize,
}

impl Job {
    /// Lets time pass until some rank can go on.
    fn pass_turn(&mut self) {
        while self.awaited.iter().any(Option::is_some) {
            for (rank, (engine, awaited)) in self.engines.iter_mut().zip(&mut self.awaited).enumerate() {
                if self.sim.is_running(Peer(rank as u32)) {
                    engine.poll();
                }
                let Some(requests) = awaited else { continue };
                requests.retain(|&request| engine.p2p().finish(request).unwrap().is_none());
                if requests.is_empty() {
                    self.running = rank;
                    return;
                }
            }
            self.sim.step();
            self.sim.set_faults(self.sim.now() < FAULTS_END);
            assert!(self.sim.now() < DEADLINE, "the job hangs on a healthy network");
        }
    }
}

#[derive(Clone, Copy)]
struct Rank<'a>(usize, &'a Mutex<Job>, &'a Condvar);

impl Rank<'_> {
    fn await_turn(&self) -> MutexGuard<'_, Job> {
        let (job, wait) =
            self.2.wait_timeout_while(self.1.lock().unwrap(), DEADLINE, |job| job.running != self.0).unwrap();
        assert!(!wait.timed_out());
        job
    }

    fn yield_for(&self, requests: Option<Vec<RequestId>>) {
        let mut job = self.await_turn();
        job.awaited[self.0] = requests;
        job.pass_turn();
        self.2.notify_all();
    }
}

impl Driver for Rank<'_> {
    fn drive(&mut self, start: impl FnOnce(&mut Engine) -> Result<Vec<RequestId>>) -> Result<()> {
        let requests = start(&mut self.await_turn().engines[self.0])?;
        self.yield_for(Some(requests));
        drop(self.await_turn());
        Ok(())
    }
}

/// Moves the rank's pieces, which take turns in the file with those of the others.
fn access(rank: Rank, size: usize, file: &LocalFile, place: usize, writes: bool, bytes: &mut [u8]) {
    let byte = Datatype::from(Primitive::Byte);
    let displacements = (0..PIECES).map(|piece| ((piece * size + place) * PIECE_BYTES) as isize).collect();
    let pieces =
        Constructor::Hindexed { lengths: vec![PIECE_BYTES; PIECES], displacements, inner: byte.clone() };
    let view =
        View::new(0, byte.clone(), Datatype::new(pieces).unwrap(), Representation::Native, true).unwrap();
    let (address, count, id) = (bytes.as_ptr().addr(), bytes.len(), TypeId::of(Primitive::Byte));
    // SAFETY: the access blocks.
    let data = Data { address, count, id, buffer: unsafe { lend(bytes) }, datatype: byte };
    let transfer = Transfer::new(Arc::new(view), writes, false, data).unwrap();
    let hints = Hints { block_bytes: 64 << 10, aggregators: None, aggregates: [Some(true); 2] };
    let mut team = Team {
        thread: rank,
        comm: CommId::WORLD,
        rank: rank.0,
        size,
        file,
        leaders: &[0],
        hints,
        aggregators: 2,
        alignment: 1,
    };
    assert_eq!(team.run(Ok(&transfer)), Ok(PIECES * PIECE_BYTES));
}

#[test]
fn aggregated_writes_and_reads_move_the_same_bytes_whatever_befalls_the_links() {
    for_each_seed(30, |seed| {
        let size = 2 + seed as usize % 3;
        let sim = Simulator::new(seed, size, seed as usize / 3 % 3);
        let engine = |me| {
            let network = Some(sim.network(Peer(me)));
            Engine::new(Transports::new(Peer(me), size as u32, None, network), seed)
        };
        let (engines, awaited) = ((0..size as u32).map(engine).collect(), vec![Some(Vec::new()); size]);
        let (job, turn) =
            (Mutex::new(Job { sim: sim.clone(), engines, awaited, running: 0 }), Condvar::new());
        let mut whole = vec![0; size * PIECES * PIECE_BYTES];
        fastrand::Rng::with_seed(seed).fill(&mut whole);
        let share = |place| whole.chunks(PIECE_BYTES).skip(place).step_by(size).collect::<Vec<_>>().concat();
        let saved = tempfile::NamedTempFile::new().unwrap();
        let rights = OpenFlags { read: true, write: true, ..OpenFlags::default() };
        let file = LocalFile::open(saved.path(), rights, true).unwrap();
        std::thread::scope(|scope| {
            for me in 0..size {
                let (rank, file, share, next) = (Rank(me, &job, &turn), &file, &share, (me + 1) % size);
                scope.spawn(move || {
                    let mut bytes = share(me);
                    access(rank, size, file, me, true, &mut bytes);
                    access(rank, size, file, next, false, &mut bytes);
                    rank.yield_for(None);
                    assert!(bytes == share(next), "rank {me} read other bytes");
                });
            }
        });
        assert!(std::fs::read(saved).unwrap() == whole, "the file has other bytes");
        sim
    });
}
