//! A thread that does a file's nonblocking accesses, in the order in which they were started.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex};

use hawser_sys::thread::{JoinHandle, spawn_without_signals};

use super::locked;
use crate::runtime::abort;

type Work = Box<dyn FnOnce() + Send>;

/// `None` ends the thread. This is not a channel, whose receiver would call `malloc` on our thread.
#[derive(Default)]
struct Queue(Mutex<VecDeque<Option<Work>>>, Condvar);

impl Queue {
    fn push(&self, job: Option<Work>) {
        locked(&self.0).push_back(job);
        self.1.notify_one();
    }

    fn next(&self) -> Option<Work> {
        self.1
            .wait_while(locked(&self.0), |jobs| jobs.is_empty())
            .expect("a panic ends the job")
            .pop_front()?
    }
}

/// The thread starts with the first access.
#[derive(Default)]
pub(super) struct Worker(Mutex<Option<(Arc<Queue>, JoinHandle<()>)>>);

impl Worker {
    pub fn give(&self, job: impl FnOnce() + Send + 'static) {
        let mut running = locked(&self.0);
        let (jobs, _) = running.get_or_insert_with(|| {
            let jobs = Arc::new(Queue::default());
            let queue = Arc::clone(&jobs);
            let work = move || std::iter::from_fn(|| queue.next()).for_each(|job| job());
            // Other ranks may be waiting for this access, and there is no way to pass them an error.
            let fail = |failure| abort(1, &format!("cannot start a thread for file access: {failure}"));
            (jobs, spawn_without_signals("hawser-io", work).unwrap_or_else(fail))
        });
        jobs.push(Some(Box::new(job)));
    }

    /// Returns once every access is done.
    pub fn finish(&self) {
        let running = locked(&self.0).take();
        if let Some((jobs, thread)) = running {
            jobs.push(None);
            thread.join().expect("a panic ends the job");
        }
    }
}
