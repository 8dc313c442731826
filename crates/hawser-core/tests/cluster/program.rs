//! Runs a blocking program on each rank of a cluster.
//!
//! Each rank has a thread, but only one thread runs at a time: the cluster lends a rank its engine, and gets it back
//! when the rank has to wait. So the seed still decides everything.

use std::ops::{Deref, DerefMut};
use std::os::fd::BorrowedFd;
use std::sync::mpsc::{Receiver, Sender, channel};

use hawser_core::Subject;
use hawser_core::blocking::{Blocking, Waiter};
use hawser_net::transport::Linger;
use rustix::event::{PollFd, PollFlags, Timespec};
use zerocopy::{FromBytes, IntoBytes};

use super::*;

/// A rank whose polls find nothing still gets a turn this often, for the waits that time ends.
const STEPS_PER_TURN: usize = 16;
/// No turn takes nearly this long.
const TURN_DEADLINE: Duration = Duration::from_secs(120);

pub type Mpi = Blocking<Rank>;

pub struct Rank {
    /// `None` while it waits.
    engine: Option<Engine>,
    turns: Receiver<Engine>,
    /// With whether the program goes on.
    returns: Sender<(Engine, bool)>,
    sim: Simulator,
    host: u32,
}

impl Deref for Rank {
    type Target = Engine;

    fn deref(&self) -> &Engine {
        self.engine.as_ref().unwrap()
    }
}

impl DerefMut for Rank {
    fn deref_mut(&mut self) -> &mut Engine {
        self.engine.as_mut().unwrap()
    }
}

impl Waiter for Rank {
    type Idleness = ();

    fn wait_a_little(&mut self, (): &mut (), _: Subject) {
        self.progress();
    }

    fn progress(&mut self) -> bool {
        self.returns.send((self.engine.take().unwrap(), true)).unwrap();
        // The cluster has failed, and says why itself.
        self.engine = Some(self.turns.recv().unwrap_or_else(|_| std::panic::resume_unwind(Box::new(()))));
        true
    }

    fn linger(&self) -> Linger {
        Linger::NO
    }

    fn yield_if_oversubscribed(&mut self) -> bool {
        false
    }

    fn unlocked<T>(&mut self, work: impl FnOnce() -> T) -> T {
        work()
    }

    fn await_readable(&mut self, socket: BorrowedFd<'_>) {
        let watched = || [PollFd::from_borrowed_fd(socket, PollFlags::IN)];
        while rustix::event::poll(&mut watched(), Some(&Timespec::default())) != Ok(1) {
            self.progress();
        }
    }

    fn now(&self) -> Duration {
        self.sim.now()
    }

    fn host(&self) -> u64 {
        self.host.into()
    }
}

/// For a call that ends before `values` is used again.
pub fn lend<T: FromBytes + IntoBytes>(values: &mut [T]) -> UserBuf {
    let bytes = values.as_mut_bytes();
    // SAFETY: the tests wait for each transfer before they touch or drop its values.
    unsafe { UserBuf::from_raw(bytes.as_mut_ptr(), bytes.len()) }
}

impl Cluster {
    /// Returns what `program` gives on each rank.
    pub fn run<T: Send>(
        &mut self,
        program: impl Fn(&mut Mpi, usize) -> hawser_proto::Result<T> + Sync,
    ) -> Vec<T> {
        self.engines.iter_mut().for_each(|engine| engine.comms.set_nodes(self.host_of.clone()));
        std::thread::scope(|scope| {
            let (mut running, mut threads) = (Vec::new(), Vec::new());
            for (rank, &host) in self.host_of.iter().enumerate() {
                let ((give_turn, turns), (returns, returned)) = (channel(), channel());
                let (sim, program) = (self.sim.clone(), &program);
                running.push((rank, give_turn, returned));
                threads.push(scope.spawn(move || {
                    let mut mpi =
                        Blocking(Rank { engine: Some(turns.recv().ok()?), turns, returns, sim, host });
                    let result =
                        program(&mut mpi, rank).unwrap_or_else(|error| panic!("rank {rank}: {error}"));
                    mpi.0.returns.send((mpi.0.engine.take()?, false)).ok().and(Some(result))
                }));
            }
            let mut step = 0;
            while !running.is_empty() {
                let busy = self.step();
                running.retain(|&(rank, ref give_turn, ref returned)| {
                    if !busy.contains(&rank) && step % STEPS_PER_TURN != 0
                        || !self.sim.is_running(Peer(rank as u32))
                    {
                        return true;
                    }
                    give_turn.send(self.engines.remove(rank)).unwrap();
                    let (engine, goes_on) =
                        returned.recv_timeout(TURN_DEADLINE).expect("the rank has failed");
                    self.engines.insert(rank, engine);
                    goes_on
                });
                step += 1;
            }
            threads.into_iter().map(|thread| thread.join().unwrap().unwrap()).collect()
        })
    }
}
