//! A single-threaded async executor over `poll(2)`, for tasks that mostly wait, such as handshakes.
//!
//! Each time that a task is polled, it lists the descriptors and the deadline that it waits for. Nothing stays
//! registered between polls, so dropping a future cancels it. Calls that must block go to [`Workers`].
//!
//! A general runtime would not do, because our threads must keep out of `malloc`: see `hawser_sys::heap`.

mod oneshot;
mod workers;

use std::future::poll_fn;
use std::io;
use std::mem::take;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::pin::{Pin, pin};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use hawser_sys::thread::{JoinHandle, spawn_small};
use rustix::event::PollFlags;

pub(crate) use self::oneshot::{Receiver, Sender, oneshot};
pub(crate) use self::workers::Workers;
use crate::wait_set::EventFd;

type BoxedTask = Pin<Box<dyn Future<Output = ()> + Send>>;

/// What a task waits for, besides its waker.
#[derive(Default)]
struct Interests {
    descriptors: Vec<libc::pollfd>,
    deadline: Option<Instant>,
}

/// The interests of the task being polled. A thread-local variable could make the thread call `malloc`. So this is
/// global, and where a process has several executors they poll their tasks under `TURN`.
static INTERESTS: Mutex<Interests> = Mutex::new(Interests { descriptors: Vec::new(), deadline: None });
static TURN: Mutex<()> = Mutex::new(());

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("no thread panics with the lock")
}

struct TaskWaker {
    is_woken: AtomicBool,
    event_fd: EventFd,
}

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        self.is_woken.store(true, Ordering::Release);
        self.event_fd.signal();
    }
}

struct Task {
    work: BoxedTask,
    interests: Interests,
    waker: Arc<TaskWaker>,
}

impl Task {
    /// Returns whether there is more to do.
    fn run(&mut self) -> bool {
        let (waker, _turn) = (Waker::from(Arc::clone(&self.waker)), locked(&TURN));
        let is_pending = self.work.as_mut().poll(&mut Context::from_waker(&waker)).is_pending();
        self.interests = take(&mut locked(&INTERESTS));
        is_pending
    }
}

#[derive(Clone)]
pub(crate) struct Executor {
    /// `None` once the thread is to end.
    new: Arc<Mutex<Option<Vec<BoxedTask>>>>,
    event_fd: EventFd,
}

/// Dropping it cancels all tasks, and waits for the thread to end.
pub(crate) struct ExecutorThread(Executor, Option<JoinHandle<()>>);

impl Executor {
    pub fn start(name: &str) -> io::Result<(Self, ExecutorThread)> {
        let executor = Self { new: Arc::new(Mutex::new(Some(Vec::new()))), event_fd: EventFd::new()? };
        let own = executor.clone();
        let thread = spawn_small(name, move || own.serve())?;
        Ok((executor.clone(), ExecutorThread(executor, Some(thread))))
    }

    /// After the thread's end, the task is dropped.
    pub fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        if let Some(new) = &mut *locked(&self.new) {
            new.push(Box::pin(work));
            self.event_fd.signal();
        }
    }

    fn serve(&self) {
        let (mut tasks, mut watched) = (Vec::<Task>::new(), Vec::new());
        loop {
            watched.clear();
            watched.push(interest(self.event_fd.as_fd(), PollFlags::IN));
            watched.extend(tasks.iter().flat_map(|task| &task.interests.descriptors));
            let deadline = tasks.iter().filter_map(|task| task.interests.deadline).min();
            wait(&mut watched, deadline.map(|deadline| deadline.saturating_duration_since(Instant::now())));
            if watched[0].revents != 0 {
                self.event_fd.clear();
            }
            let Some(new) = locked(&self.new).as_mut().map(take) else { return };
            let (now, mut rest) = (Instant::now(), &watched[1..]);
            tasks.retain_mut(|task| {
                let own = rest.split_off(..task.interests.descriptors.len()).expect("all were watched");
                let is_due = task.waker.is_woken.swap(false, Ordering::Acquire)
                    || own.iter().any(|descriptor| descriptor.revents != 0)
                    || task.interests.deadline.is_some_and(|deadline| deadline <= now);
                !is_due || task.run()
            });
            for work in new {
                let waker = Arc::new(TaskWaker { is_woken: false.into(), event_fd: self.event_fd.clone() });
                let mut task = Task { work, interests: Interests::default(), waker };
                tasks.extend(task.run().then_some(task));
            }
        }
    }
}

impl Drop for ExecutorThread {
    fn drop(&mut self) {
        let never_started = locked(&self.0.new).take();
        drop(never_started);
        self.0.event_fd.signal();
        self.1.take().into_iter().for_each(|thread| thread.join().expect("a panic ends the job"));
    }
}

fn interest(descriptor: BorrowedFd<'_>, events: PollFlags) -> libc::pollfd {
    libc::pollfd { fd: descriptor.as_raw_fd(), events: events.bits() as i16, revents: 0 }
}

/// A descriptor that has been closed meanwhile counts as ready, which costs its task one needless run.
fn wait(watched: &mut [libc::pollfd], limit: Option<Duration>) {
    let milliseconds =
        limit.map_or(-1, |limit| limit.as_micros().div_ceil(1000).min(i32::MAX as u128) as i32);
    // SAFETY: the call writes only within the slice. After a failure nothing is ready, and the caller comes again.
    unsafe { libc::poll(watched.as_mut_ptr(), watched.len() as libc::nfds_t, milliseconds) };
}

/// Whether `deadline` has passed. If not, the task runs again when it has.
pub(crate) fn has_passed(deadline: Instant) -> bool {
    let has_passed = deadline <= Instant::now();
    if !has_passed {
        let earliest = &mut locked(&INTERESTS).deadline;
        *earliest = Some(earliest.unwrap_or(deadline).min(deadline));
    }
    has_passed
}

/// Lets the other tasks run, even if `time` is zero.
pub(crate) async fn sleep(time: Duration) {
    let (deadline, mut has_slept) = (Instant::now() + time, false);
    poll_fn(|context| match (has_passed(deadline), std::mem::replace(&mut has_slept, true)) {
        (true, true) => Poll::Ready(()),
        (true, false) => {
            context.waker().wake_by_ref();
            Poll::Pending
        }
        (false, _) => Poll::Pending,
    })
    .await
}

/// The usual error for a [`timeout`] that has expired.
pub(crate) fn no_answer() -> io::Error {
    io::Error::other("no answer")
}

/// `None` if `work` takes longer. It is polled once more at the deadline, since this process may have been stopped.
pub(crate) async fn timeout<T>(limit: Duration, work: impl Future<Output = T>) -> Option<T> {
    let deadline = Instant::now() + limit;
    unless(poll_fn(|_| if has_passed(deadline) { Poll::Ready(()) } else { Poll::Pending }), work).await
}

/// `None` if `cancel` comes before the end of `work`.
pub(crate) async fn unless<T>(cancel: impl Future, work: impl Future<Output = T>) -> Option<T> {
    let (mut cancel, mut work) = (pin!(cancel), pin!(work));
    poll_fn(|context| match work.as_mut().poll(context) {
        Poll::Ready(outcome) => Poll::Ready(Some(outcome)),
        Poll::Pending => cancel.as_mut().poll(context).map(|_| None),
    })
    .await
}

/// Waits until one of `descriptors` is ready for `events`, or has failed, and returns its index.
pub(crate) async fn ready(descriptors: &[BorrowedFd<'_>], events: PollFlags) -> usize {
    let mut watched = Vec::from_iter(descriptors.iter().map(|descriptor| interest(*descriptor, events)));
    poll_fn(|_| {
        wait(&mut watched, Some(Duration::ZERO));
        watched.iter().position(|descriptor| descriptor.revents != 0).map_or_else(
            || {
                locked(&INTERESTS).descriptors.extend(&watched);
                Poll::Pending
            },
            Poll::Ready,
        )
    })
    .await
}

/// Runs all of `futures` at once. True as soon as one of them is.
pub(crate) async fn any(futures: impl IntoIterator<Item: Future<Output = bool>>) -> bool {
    let mut open = Vec::from_iter(futures.into_iter().map(Box::pin));
    poll_fn(move |context| {
        let mut is_true = false;
        open.retain_mut(|future| future.as_mut().poll(context).map(|answer| is_true |= answer).is_pending());
        if is_true || open.is_empty() { Poll::Ready(is_true) } else { Poll::Pending }
    })
    .await
}

pub(crate) type BoxedAttempt<'a, T> = Pin<Box<dyn Future<Output = io::Result<T>> + Send + 'a>>;

/// Runs all at once, until one succeeds. If none does, the error is that of the first in the list.
pub(crate) async fn first_success<T>(attempts: Vec<BoxedAttempt<'_, T>>) -> io::Result<T> {
    let (mut open, mut error) = (Vec::from_iter(attempts.into_iter().enumerate()), None);
    poll_fn(move |context| {
        let mut success = None;
        open.retain_mut(|(index, attempt)| {
            let Poll::Ready(outcome) = attempt.as_mut().poll(context) else { return true };
            match outcome {
                Ok(value) => _ = success.get_or_insert(value),
                Err(cause) if *index == 0 => error = Some(cause),
                Err(_) => {}
            }
            false
        });
        match success {
            Some(value) => Poll::Ready(Ok(value)),
            None if open.is_empty() => Poll::Ready(Err(error.take().unwrap_or_else(no_answer))),
            None => Poll::Pending,
        }
    })
    .await
}

#[cfg(test)]
pub(crate) fn block_on<T: Send + 'static>(work: impl Future<Output = T> + Send + 'static) -> T {
    let ((executor, _thread), (sender, outcome)) = (Executor::start("hawser-test").unwrap(), oneshot());
    executor.spawn(async { sender.send(timeout(Duration::from_secs(60), work).await) });
    outcome.wait().flatten().expect("the task hangs")
}
