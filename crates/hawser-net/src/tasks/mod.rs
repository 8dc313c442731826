//! One thread that runs any number of tasks which mostly wait, such as handshakes.
//!
//! A task says what it waits for each time that it runs, and runs again as a whole once any of that has happened.
//! Nothing stays registered, so dropping a future cancels it. What cannot help blocking goes to [`Workers`].

mod promise;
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

pub(crate) use self::promise::{Keeper, promise};
pub(crate) use self::workers::Workers;
use crate::bell::Bell;

type Work = Pin<Box<dyn Future<Output = ()> + Send>>;

/// What a task waits for, besides its waker.
#[derive(Default)]
struct Wishes {
    descriptors: Vec<libc::pollfd>,
    deadline: Option<Instant>,
}

/// Those of the running task. A thread-local variable could have the thread call `malloc`, so where a process has
/// several of these threads, they take turns.
static WISHES: Mutex<Wishes> = Mutex::new(Wishes { descriptors: Vec::new(), deadline: None });
static TURN: Mutex<()> = Mutex::new(());

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("no thread panics with the lock")
}

struct Alarm {
    has_rung: AtomicBool,
    bell: Bell,
}

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.has_rung.store(true, Ordering::Release);
        self.bell.ring();
    }
}

struct Task {
    work: Work,
    wishes: Wishes,
    alarm: Arc<Alarm>,
}

impl Task {
    /// Returns whether there is more to do.
    fn run(&mut self) -> bool {
        let (waker, _turn) = (Waker::from(Arc::clone(&self.alarm)), locked(&TURN));
        let is_pending = self.work.as_mut().poll(&mut Context::from_waker(&waker)).is_pending();
        self.wishes = take(&mut locked(&WISHES));
        is_pending
    }
}

#[derive(Clone)]
pub(crate) struct Tasks {
    /// `None` once the thread is to end.
    new: Arc<Mutex<Option<Vec<Work>>>>,
    bell: Bell,
}

/// Dropping it cancels all tasks, and waits for the thread to end.
pub(crate) struct Running(Tasks, Option<JoinHandle<()>>);

impl Tasks {
    pub fn start(name: &str) -> io::Result<(Self, Running)> {
        let tasks = Self { new: Arc::new(Mutex::new(Some(Vec::new()))), bell: Bell::new()? };
        let own = tasks.clone();
        let thread = spawn_small(name, move || own.serve())?;
        Ok((tasks.clone(), Running(tasks, Some(thread))))
    }

    /// After the thread's end, the task is dropped.
    pub fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        if let Some(new) = &mut *locked(&self.new) {
            new.push(Box::pin(work));
            self.bell.ring();
        }
    }

    fn serve(&self) {
        let (mut tasks, mut watched) = (Vec::<Task>::new(), Vec::new());
        loop {
            watched.clear();
            watched.push(interest(self.bell.as_fd(), PollFlags::IN));
            watched.extend(tasks.iter().flat_map(|task| &task.wishes.descriptors));
            let deadline = tasks.iter().filter_map(|task| task.wishes.deadline).min();
            wait(&mut watched, deadline.map(|deadline| deadline.saturating_duration_since(Instant::now())));
            if watched[0].revents != 0 {
                self.bell.clear();
            }
            let Some(new) = locked(&self.new).as_mut().map(take) else { return };
            let (now, mut rest) = (Instant::now(), &watched[1..]);
            tasks.retain_mut(|task| {
                let own = rest.split_off(..task.wishes.descriptors.len()).expect("all were watched");
                let is_due = task.alarm.has_rung.swap(false, Ordering::Acquire)
                    || own.iter().any(|descriptor| descriptor.revents != 0)
                    || task.wishes.deadline.is_some_and(|deadline| deadline <= now);
                !is_due || task.run()
            });
            for work in new {
                let alarm = Arc::new(Alarm { has_rung: false.into(), bell: self.bell.clone() });
                let mut task = Task { work, wishes: Wishes::default(), alarm };
                tasks.extend(task.run().then_some(task));
            }
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let never_started = locked(&self.0.new).take();
        drop(never_started);
        self.0.bell.ring();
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
        let earliest = &mut locked(&WISHES).deadline;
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

/// What [`within`] usually means by `None`.
pub(crate) fn no_answer() -> io::Error {
    io::Error::other("no answer")
}

/// `None` if `work` takes longer. It gets a last look first, since this process may have been stopped.
pub(crate) async fn within<T>(limit: Duration, work: impl Future<Output = T>) -> Option<T> {
    let deadline = Instant::now() + limit;
    unless(poll_fn(|_| if has_passed(deadline) { Poll::Ready(()) } else { Poll::Pending }), work).await
}

/// `None` if `alarm` comes before the end of `work`.
pub(crate) async fn unless<T>(alarm: impl Future, work: impl Future<Output = T>) -> Option<T> {
    let (mut alarm, mut work) = (pin!(alarm), pin!(work));
    poll_fn(|context| match work.as_mut().poll(context) {
        Poll::Ready(outcome) => Poll::Ready(Some(outcome)),
        Poll::Pending => alarm.as_mut().poll(context).map(|_| None),
    })
    .await
}

/// Waits until one of `descriptors` is ready for `events`, or has failed, and returns its place.
pub(crate) async fn ready(descriptors: &[BorrowedFd<'_>], events: PollFlags) -> usize {
    let mut watched = Vec::from_iter(descriptors.iter().map(|descriptor| interest(*descriptor, events)));
    poll_fn(|_| {
        wait(&mut watched, Some(Duration::ZERO));
        watched.iter().position(|descriptor| descriptor.revents != 0).map_or_else(
            || {
                locked(&WISHES).descriptors.extend(&watched);
                Poll::Pending
            },
            Poll::Ready,
        )
    })
    .await
}

/// Runs all of `questions` at once, until one says yes.
pub(crate) async fn any(questions: impl IntoIterator<Item: Future<Output = bool>>) -> bool {
    let mut open = Vec::from_iter(questions.into_iter().map(Box::pin));
    poll_fn(move |context| {
        let mut is_yes = false;
        open.retain_mut(|question| {
            question.as_mut().poll(context).map(|answer| is_yes |= answer).is_pending()
        });
        if is_yes || open.is_empty() { Poll::Ready(is_yes) } else { Poll::Pending }
    })
    .await
}

#[cfg(test)]
pub(crate) fn finish<T: Send + 'static>(work: impl Future<Output = T> + Send + 'static) -> T {
    let ((tasks, _running), (keeper, outcome)) = (Tasks::start("hawser-test").unwrap(), promise());
    tasks.spawn(async { keeper.keep(within(Duration::from_secs(60), work).await) });
    outcome.wait().flatten().expect("the task hangs")
}
