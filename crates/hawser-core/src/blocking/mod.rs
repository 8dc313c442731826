//! The MPI calls that wait, made of the engine's steps.
//!
//! How a thread waits is up to its [`Waiter`]. The runtime's polls, yields and sleeps under the process's lock; a
//! simulation's hands over to another rank. So tests run the very code that makes communicators and windows in a job.

mod agreement;
mod coll;
mod comm;
mod p2p;
mod recovery;
mod values;
mod window;
mod window_memory;

use std::ops::{Deref, DerefMut};
use std::os::fd::BorrowedFd;
use std::time::Duration;

use hawser_net::transport::Linger;
use hawser_proto::Result;

pub(crate) use self::agreement::Driver;
pub(crate) use self::values::lend;
pub use self::window_memory::Origin;
use crate::{Completion, Engine, RequestId, Subject};

/// A thread's hold on an engine, and its way of waiting.
pub trait Waiter: DerefMut<Target = Engine> {
    /// What it keeps between the rounds of one wait.
    type Idleness: Default;

    /// Makes progress once, and gives way if nothing has happened for a while.
    fn wait_a_little(&mut self, idleness: &mut Self::Idleness, subject: Subject);

    /// Makes progress once, and does not sleep.
    /// False only if it found nothing.
    fn progress(&mut self) -> bool;

    /// How long a blocking call may watch one peer and nothing else.
    fn linger(&self) -> Linger;

    /// Offers the CPU to other ranks if they share it, and returns whether they do.
    fn yield_if_oversubscribed(&mut self) -> bool;

    /// Runs user code, a long copy or a call that may block, while other threads may use the engine.
    fn unlocked<T>(&mut self, work: impl FnOnce() -> T) -> T;

    /// Waits for something that another rank is sure to send without our help.
    fn await_readable(&mut self, socket: BorrowedFd<'_>);

    /// The time since some fixed moment.
    fn now(&self) -> Duration;

    /// Equal for the processes of one host, whichever jobs they belong to.
    fn host(&self) -> u64;
}

/// An engine with the calls that wait. Never call user code while holding one.
pub struct Blocking<W>(pub W);

impl<W: Waiter> Deref for Blocking<W> {
    type Target = Engine;

    #[inline(always)]
    fn deref(&self) -> &Engine {
        &self.0
    }
}

impl<W: Waiter> DerefMut for Blocking<W> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Engine {
        &mut self.0
    }
}

impl<W: Waiter> Blocking<W> {
    /// See [`Waiter::unlocked`].
    pub fn unlocked<T>(&mut self, work: impl FnOnce() -> T) -> T {
        self.0.unlocked(work)
    }

    /// For tests and nonblocking probes.
    #[inline]
    pub fn progress(&mut self) {
        self.0.progress();
    }

    /// Gives `outcome` a second try if a poll finds something.
    #[inline(always)]
    pub fn test_for<T>(
        &mut self,
        mut outcome: impl FnMut(&mut Self) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        if let Some(value) = outcome(self)? {
            return Ok(Some(value));
        }
        if self.0.progress() { outcome(self) } else { Ok(None) }
    }

    /// Makes progress until `outcome` gives a value or an error.
    #[inline(always)]
    pub fn wait_for<T>(&mut self, outcome: impl FnMut(&mut Self) -> Result<Option<T>>) -> Result<T> {
        self.wait_on(Subject::Unknown, outcome)
    }

    /// The same, for a wait that can say what it is for.
    #[inline(always)]
    pub fn wait_on<T>(
        &mut self,
        subject: Subject,
        mut outcome: impl FnMut(&mut Self) -> Result<Option<T>>,
    ) -> Result<T> {
        let mut idleness = W::Idleness::default();
        loop {
            if let Some(value) = outcome(self)? {
                return Ok(value);
            }
            self.0.wait_a_little(&mut idleness, subject);
        }
    }

    /// Ends a request if it is done. An inactive one gives an empty status.
    #[inline(always)]
    pub fn finish(&mut self, request: RequestId) -> Result<Option<Completion>> {
        self.p2p.finish(request)
    }

    /// The same, but a wildcard receive that a death has stalled reports that and stays pending.
    #[inline(always)]
    pub fn finish_unless_stalled(&mut self, request: RequestId) -> Result<Option<Completion>> {
        self.p2p.finish_unless_stalled(request)
    }

    #[inline(always)]
    pub fn wait(&mut self, request: RequestId) -> Result<Completion> {
        self.wait_on(Subject::Request(request), |mpi| mpi.finish(request))
    }

    #[inline(never)]
    pub fn wait_for_success(&mut self, request: RequestId) -> Result<()> {
        self.wait(request)?.error.map_or(Ok(()), Err)
    }
}
