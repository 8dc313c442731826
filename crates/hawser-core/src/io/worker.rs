//! A thread that does a file's nonblocking accesses, in the order in which they were started.

use std::sync::Mutex;
use std::sync::mpsc::{Sender, channel};

use hawser_sys::thread::{JoinHandle, spawn_without_signals};

use crate::runtime::abort;

type Job = Box<dyn FnOnce() + Send>;

/// The thread starts with the first job.
#[derive(Default)]
pub(super) struct Worker(Mutex<Option<(Sender<Job>, JoinHandle<()>)>>);

impl Worker {
    pub fn give(&self, job: impl FnOnce() + Send + 'static) {
        let mut running = self.0.lock().expect("a panic ends the job");
        let (jobs, _) = running.get_or_insert_with(|| {
            let (jobs, queue) = channel::<Job>();
            let thread = spawn_without_signals("hawser-io", || queue.into_iter().for_each(|job| job()));
            // The other ranks may count on this one's part, and cannot be told.
            (
                jobs,
                thread.unwrap_or_else(|failure| {
                    abort(1, &format!("cannot start a thread for file access: {failure}"))
                }),
            )
        });
        jobs.send(Box::new(job)).expect("the thread lives as long as its queue");
    }

    /// Returns once every job is done.
    pub fn finish(&self) {
        let running = self.0.lock().expect("a panic ends the job").take();
        if let Some((jobs, thread)) = running {
            drop(jobs);
            thread.join().expect("a panic ends the job");
        }
    }
}
