//! The progress thread, which keeps transfers moving while the application is outside MPI.
//!
//! It never runs user code, and takes no signals. On one node it sleeps until a neighbour rings. With a
//! network it also checks now and then whether the application still polls, and watches the network only
//! once that has stopped: watching always would double the latency of TCP.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use hawser_net::Network;
use hawser_net::shm::{Segment, SegmentServer};
use hawser_sys::thread::JoinHandle;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Signal, getpid, kill_process};

use super::{STATE, abort, launcher};
use crate::health::calls;

const SHORTEST_CHECK: Duration = Duration::from_millis(1);
/// Checks grow this far apart while the application keeps polling, so that they add little noise.
const LONGEST_CHECK: Duration = Duration::from_millis(16);
/// The application may start a timer of the network's without our knowing.
const LONGEST_WATCH: Duration = Duration::from_millis(100);
/// How long the application may have to wait for the lock.
const LONGEST_VISIT: Duration = Duration::from_micros(300);
/// After a ring, the neighbour's next frame is about to come.
const LINGER: Duration = Duration::from_micros(50);

static ACTIVITY: AtomicU32 = AtomicU32::new(0);
static STOPPING: AtomicBool = AtomicBool::new(false);
/// Set once peers may close their connections.
static FINISHING: AtomicBool = AtomicBool::new(false);

/// Called with the lock held, so this needs no atomic increment.
#[inline(always)]
pub(super) fn note_activity() {
    ACTIVITY.store(ACTIVITY.load(Ordering::Relaxed).wrapping_add(1), Ordering::Relaxed);
}

/// Counts the polls of the program's threads.
pub(super) fn activity() -> u32 {
    ACTIVITY.load(Ordering::Relaxed)
}

pub(super) struct ProgressThread {
    thread: JoinHandle<()>,
    segment: Arc<Segment>,
    network: Arc<OnceLock<Arc<OwnedFd>>>,
}

impl ProgressThread {
    pub fn start(segment: Arc<Segment>, server: Option<SegmentServer>) -> io::Result<Self> {
        // A session may start MPI again. Starting the thread orders these stores before its loads.
        STOPPING.store(false, Ordering::Relaxed);
        FINISHING.store(false, Ordering::Relaxed);
        let network = Arc::new(OnceLock::new());
        let (own, watched) = (segment.clone(), Arc::clone(&network));
        let thread = hawser_sys::thread::spawn_without_signals("hawser-service", move || {
            serve(&own, server.as_ref(), &watched)
        })?;
        Ok(Self { thread, segment, network })
    }

    /// A job on one node has no network until it meets another job.
    pub fn watch(&self, network: &Network) {
        if let Some(fd) = network.wait_fd() {
            self.network.get_or_init(|| fd);
            self.segment.ring_doorbell(self.segment.me());
        }
    }

    /// From now on the thread only answers; a path that fails is no longer an error.
    pub fn finish(&self) {
        FINISHING.store(true, Ordering::Relaxed);
        self.segment.ring_doorbell(self.segment.me());
    }

    pub fn stop(self) {
        // The doorbell's system calls order this store before the thread's load.
        STOPPING.store(true, Ordering::Relaxed);
        self.segment.ring_doorbell(self.segment.me());
        self.thread.join().expect("a panic ends the job");
    }
}

fn serve(segment: &Segment, server: Option<&SegmentServer>, network: &OnceLock<Arc<OwnedFd>>) {
    let mut seen = activity();
    let (mut watching, mut check) = (false, SHORTEST_CHECK);
    let mut pause = None;
    loop {
        let network = network.get().map(|fd| &**fd);
        let rung = sleep(segment, server, network.filter(|_| watching), pause);
        if STOPPING.load(Ordering::Relaxed) {
            return;
        }
        let before = std::mem::replace(&mut seen, activity());
        // Within a call, a short silence means only that the application's thread has lost its CPU, perhaps to us.
        let may_be_away = watching || check == LONGEST_CHECK || !calls::is_inside();
        watching = rung || before == seen && may_be_away;
        if watching {
            check = SHORTEST_CHECK;
            pause = visit(if rung && segment.ranks() > 1 { LINGER } else { Duration::ZERO });
            if STATE.is_wanted() {
                // Under traffic this thread would have the lock again before the one that waits for it has woken.
                (watching, pause) = (false, Some(SHORTEST_CHECK));
            }
        } else {
            pause = network.map(|_| check);
            check = LONGEST_CHECK.min(2 * check);
        }
    }
}

/// Returns whether the doorbell rang. A rank must not outlive its launcher, so this ends one that has.
fn sleep(
    segment: &Segment,
    server: Option<&SegmentServer>,
    network: Option<&OwnedFd>,
    limit: Option<Duration>,
) -> bool {
    let doorbell = segment.doorbell().as_fd();
    let watch = |fd: Option<_>, events| {
        PollFd::from_borrowed_fd(
            fd.unwrap_or(doorbell),
            if fd.is_some() { events } else { PollFlags::empty() },
        )
    };
    let mut watched = [
        watch(Some(doorbell), PollFlags::IN),
        watch(launcher().hangup_fd(), PollFlags::RDHUP),
        watch(network.map(AsFd::as_fd), PollFlags::IN),
        watch(server.map(AsFd::as_fd), PollFlags::IN),
    ];
    // An interruption just makes the caller look again.
    let _ = poll(&mut watched, limit.and_then(|limit| limit.try_into().ok()).as_ref());
    if !watched[1].revents().is_empty() {
        let _ = kill_process(getpid(), Signal::KILL);
    }
    if let Some(Err(failure)) = server.filter(|_| !watched[3].revents().is_empty()).map(SegmentServer::serve)
    {
        // A rank that has died is the launcher's to report.
        if failure.kind() != io::ErrorKind::ConnectionRefused {
            abort(1, &format!("cannot hand the shared memory to another rank: {failure}"));
        }
    }
    let rung = !watched[0].revents().is_empty();
    if rung {
        segment.doorbell().clear();
    }
    rung
}

/// Polls until nothing has happened for `linger`, and returns how long to sleep then.
fn visit(linger: Duration) -> Option<Duration> {
    let mut state = STATE.visit();
    let state = state.as_mut()?;
    let start = Instant::now();
    let mut last_event = start;
    loop {
        let any = match state.poll_in_background() {
            Ok(any) => any,
            Err(_) if FINISHING.load(Ordering::Relaxed) => return Some(LONGEST_WATCH),
            Err(failure) => abort(1, &failure.to_string()),
        };
        let now = Instant::now();
        if any {
            state.check_while_busy();
            state.presence().wake();
            last_event = now;
        } else if now - last_event >= linger {
            return state
                .engine
                .transports()
                .network()
                .map(|network| network.arm().map_or(LONGEST_WATCH, |limit| limit.min(LONGEST_WATCH)));
        }
        if now - start >= LONGEST_VISIT {
            return Some(Duration::ZERO);
        }
    }
}
