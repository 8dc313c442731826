//! A bounded set of threads for work that blocks. They exist only while there is some.

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard};

type Job = Box<dyn FnOnce() + Send>;

#[derive(Default)]
struct Queue {
    jobs: VecDeque<Job>,
    threads: usize,
}

pub(super) struct Workers {
    queue: Arc<Mutex<Queue>>,
    max_threads: usize,
}

fn lock(queue: &Mutex<Queue>) -> MutexGuard<'_, Queue> {
    queue.lock().expect("no thread panics with the lock")
}

impl Workers {
    pub fn new(max_threads: usize) -> Self {
        Self { queue: Arc::default(), max_threads }
    }

    /// Fails, dropping the job, only if there is no thread and none can be started.
    pub fn run(&self, job: impl FnOnce() + Send + 'static) -> io::Result<()> {
        let mut queue = lock(&self.queue);
        if queue.threads < self.max_threads {
            let shared = Arc::clone(&self.queue);
            match hawser_sys::thread::spawn_without_signals("hawser-connect", move || work(&shared)) {
                Ok(_) => queue.threads += 1,
                Err(error) if queue.threads == 0 => return Err(error),
                Err(_) => {}
            }
        }
        queue.jobs.push_back(Box::new(job));
        Ok(())
    }
}

fn work(shared: &Mutex<Queue>) {
    loop {
        let mut queue = lock(shared);
        let Some(job) = queue.jobs.pop_front() else {
            queue.threads -= 1;
            return;
        };
        drop(queue);
        job();
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        lock(&self.queue).jobs.clear();
    }
}
