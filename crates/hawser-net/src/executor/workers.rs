//! A fixed set of threads for calls that block.
//!
//! Calls with one key run one at a time, so that a host which makes them slow holds up only one thread.

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Condvar, Mutex};

use hawser_sys::thread::{JoinHandle, spawn_small};

use super::{locked, oneshot};

type BlockingCall = Box<dyn FnOnce() + Send>;

#[derive(Default)]
struct Queue {
    jobs: VecDeque<(u128, BlockingCall)>,
    keys_in_use: Vec<u128>,
    is_closed: bool,
}

/// Once it is dropped, each thread ends when its call returns.
pub(crate) struct Workers(Arc<(Mutex<Queue>, Condvar)>, Vec<JoinHandle<()>>);

impl Workers {
    pub fn start(name: &str, threads: usize) -> io::Result<Self> {
        let mut workers = Self(Arc::default(), Vec::new());
        for _ in 0..threads {
            let shared = Arc::clone(&workers.0);
            workers.1.push(spawn_small(name, move || work(&shared.0, &shared.1))?);
        }
        Ok(workers)
    }

    /// If this is cancelled before a thread is free, the call is never made.
    pub async fn run<T: Send + 'static>(
        &self,
        key: u128,
        call: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let (sender, outcome) = oneshot();
        let job = move || {
            if sender.has_receiver() {
                sender.send(call());
            }
        };
        locked(&self.0.0).jobs.push_back((key, Box::new(job)));
        self.0.1.notify_one();
        outcome.await.expect("a panic ends the job")
    }
}

fn work(shared: &Mutex<Queue>, changed: &Condvar) {
    let mut queue = locked(shared);
    while !queue.is_closed {
        let next = queue.jobs.iter().position(|(key, _)| !queue.keys_in_use.contains(key));
        let Some((key, job)) = next.and_then(|place| queue.jobs.remove(place)) else {
            queue = changed.wait(queue).expect("no thread panics with the lock");
            continue;
        };
        queue.keys_in_use.push(key);
        drop(queue);
        job();
        queue = locked(shared);
        queue.keys_in_use.retain(|other| *other != key);
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        let mut queue = locked(&self.0.0);
        queue.is_closed = true;
        let are_idle = queue.keys_in_use.is_empty();
        drop(queue);
        self.0.1.notify_all();
        // Leak checkers report a thread that outlives the program, but a call that hangs must not hold up its end.
        self.1.drain(..).filter(|_| are_idle).for_each(|thread| _ = thread.join());
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::executor::{block_on, timeout};

    #[test]
    fn calls_that_hang_under_one_key_hold_up_no_other_and_cancelled_ones_are_never_made() {
        block_on(async {
            let (workers, (release, released)) = (Workers::start("hawser-test", 2).unwrap(), oneshot::<()>());
            let (begin, begun) = oneshot::<()>();
            let mut hangs = std::pin::pin!(workers.run(1, move || Ok((drop(begin), released.wait()))));
            assert!(timeout(Duration::ZERO, &mut hangs).await.is_none());
            begun.await;
            let (mark, marked) = oneshot();
            let unwanted = move || {
                mark.send(());
                Ok(())
            };
            assert!(timeout(Duration::ZERO, workers.run(1, unwanted)).await.is_none());
            assert_eq!(workers.run(2, || Ok(5)).await.unwrap(), 5);
            drop(release);
            hangs.await.unwrap();
            assert_eq!(marked.await, None);
        });
    }
}
