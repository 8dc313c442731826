//! The monitor: a thread in each rank that answers queries about the rank, and starts the periodic checks.
//!
//! It needs no launcher. Queries travel out of band: over a Unix socket within a node, and over a short TCP
//! connection between nodes. So they disturb no message, and one that goes unanswered is no link fault. The thread
//! itself never takes the engine's lock, which a crashed thread may hold. Whatever needs that lock, or may wait for
//! another rank, runs on a short-lived helper thread.

use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::{Duration, Instant};

use hawser_boot::status::{self, Question};
use hawser_boot::{OnDeadlock, Settings};
use hawser_net::OutOfBand;
use hawser_proto::Peer;
use hawser_sys::crash::Trap;
use hawser_sys::thread::{JoinHandle, spawn_without_signals};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::de::DeserializeOwned;

use super::{calls, connected_jobs, crash, deadlock};
use crate::runtime::{launcher, survival};

pub(super) const TICK: Duration = Duration::from_secs(1);
/// How long one rank has to answer.
pub(super) const QUERY_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_ANSWERS_AT_ONCE: usize = 16;

static CURRENT: Mutex<Weak<Shared>> = Mutex::new(Weak::new());

/// What the monitor shares with its helpers. The flags carry no data, so they are relaxed.
pub(super) struct Shared {
    pub job: u64,
    pub out_of_band: Option<OutOfBand>,
    /// The name of the next rank's doorbell socket, if that rank is on this node. It exists while the rank lives.
    pub next_doorbell: OnceLock<Option<Vec<u8>>>,
    pub on_deadlock: OnDeadlock,
    pub patience: Duration,
    /// When the program was last seen to have begun or ended a call.
    changed_at: Mutex<Instant>,
    /// The rank is in `MPI_Finalize`, and only waits for the others to get there.
    pub is_finished: AtomicBool,
    pub is_stopping: AtomicBool,
    /// A rank has claimed the right to print why the job ends. Rank 0's flag decides for the whole job.
    report_is_claimed: AtomicBool,
}

pub(crate) struct Monitor {
    shared: Arc<Shared>,
    thread: JoinHandle<()>,
    /// Shutting it down ends the thread.
    stop_sender: UnixStream,
}

/// An out-of-band connection of either kind.
trait Connection: Read + Write + Send {}
impl<T: Read + Write + Send> Connection for T {}

impl Monitor {
    pub fn start(job: u64, out_of_band: Option<OutOfBand>, settings: &Settings) -> io::Result<Self> {
        let [is_finished, is_stopping, report_is_claimed] = Default::default();
        let changed_at = Mutex::new(Instant::now());
        let shared = Arc::new(Shared {
            job,
            out_of_band,
            next_doorbell: OnceLock::new(),
            on_deadlock: settings.on_deadlock,
            patience: settings.patience,
            changed_at,
            is_finished,
            is_stopping,
            report_is_claimed,
        });
        *CURRENT.lock().expect("a panic ends the job") = Arc::downgrade(&shared);
        if let Some(out_of_band) = &shared.out_of_band {
            let shared = Arc::downgrade(&shared);
            out_of_band.serve_with(move |connection| {
                shared.upgrade().into_iter().for_each(|shared| shared.answer(&connection))
            });
        }
        let (listener, trap, (stop_sender, stop_receiver)) =
            (status::listen(job, launcher().rank())?, crash::install_handler()?, UnixStream::pair()?);
        let own = shared.clone();
        let thread =
            spawn_without_signals("hawser-monitor", move || own.run(listener, trap, &stop_receiver))?;
        Ok(Self { shared, thread, stop_sender })
    }

    /// Notes that this rank has nothing left to do but wait for the others.
    pub fn finish(&self) {
        self.shared.is_finished.store(true, Ordering::Relaxed);
    }

    pub fn stop(self) {
        self.shared.is_stopping.store(true, Ordering::Relaxed);
        // A forked child may have a copy, which closing ours would leave open.
        _ = self.stop_sender.shutdown(std::net::Shutdown::Both);
        self.thread.join().expect("a panic ends the job");
    }
}

/// Whether this rank is the one to print why the job ends. Many may fail at once, and with no daemon of ours nobody
/// else drops the repeats. In doubt, it is.
pub(crate) fn claim_error_report() -> bool {
    let shared = CURRENT.try_lock().ok().and_then(|current| current.upgrade());
    let Some(shared) = shared.filter(|_| !launcher().has_daemon()) else { return true };
    // This thread may hold any lock, so a helper asks.
    let (answer, answered) = std::sync::mpsc::channel();
    _ = spawn_without_signals("hawser-claim", move || _ = answer.send(shared.claim_report()));
    answered.recv_timeout(QUERY_TIMEOUT).unwrap_or(true)
}

/// See [`Shared::get_to_know_next_hosts`].
pub(crate) fn get_to_know_next_hosts() {
    let shared = CURRENT.lock().expect("a panic ends the job").upgrade();
    shared.into_iter().for_each(|shared| shared.get_to_know_next_hosts());
}

impl Shared {
    fn run(self: Arc<Self>, listener: UnixListener, trap: Trap, stop_receiver: &UnixStream) {
        let (mut answers, mut helpers): (Vec<JoinHandle<()>>, [Option<JoinHandle<()>>; 3]) =
            Default::default();
        let (mut next_tick, mut next_deadlock_check, mut checks) = (Instant::now(), Instant::now(), 0);
        loop {
            let mut watched = [trap.as_fd(), stop_receiver.as_fd(), listener.as_fd()]
                .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
            // An interruption is one more turn of the loop.
            _ = poll(
                &mut watched,
                Timespec::try_from(next_tick.saturating_duration_since(Instant::now())).ok().as_ref(),
            );
            let [has_crashed, is_over, is_asked] = watched.map(|watched| !watched.revents().is_empty());
            if has_crashed {
                trap.silence();
                self.claim_crash_report();
            } else if is_over {
                break;
            }
            answers.retain(|thread| !thread.is_finished());
            let caller = is_asked.then(|| listener.accept().inspect_err(|_| std::thread::sleep(TICK / 10)));
            if let Some(Ok(connection)) = caller.map(|caller| status::admit(caller?.0, QUERY_TIMEOUT))
                && answers.len() < MAX_ANSWERS_AT_ONCE
            {
                answers.extend(self.start_helper(move |shared| shared.answer(connection)));
            }
            if Instant::now() < next_tick {
                continue;
            }
            next_tick = Instant::now() + TICK;
            if !calls::is_unchanged() {
                *self.changed_at.lock().expect("a panic ends the job") = Instant::now();
                calls::mark();
            }
            // Each check runs at most once at a time.
            let [heartbeat, deadlock_check, keepalives] = helpers
                .each_mut()
                .map(|helper| helper.as_ref().is_none_or(JoinHandle::is_finished).then_some(helper));
            match heartbeat.filter(|_| !launcher().has_daemon() && launcher().size() > 1) {
                Some(slot) if survival::tolerates_faults() => {
                    *slot = self.start_helper(Self::watch_for_deaths)
                }
                Some(slot) if !launcher().is_starting() => {
                    *slot = self.start_helper(move |shared| shared.check_on_next_rank(checks));
                    checks += 1;
                }
                _ => {}
            }
            if let Some(slot) = keepalives.filter(|_| connected_jobs::has_other_jobs()) {
                *slot = self.start_helper(|_| connected_jobs::check_on_other_jobs());
            }
            if let Some(slot) =
                deadlock_check.filter(|_| next_deadlock_check <= Instant::now() && self.suspects_deadlock())
            {
                next_deadlock_check = Instant::now() + deadlock::CHECK_EVERY;
                *slot = self.start_helper(Self::look_for_deadlock);
            }
        }
        drop((listener, trap));
        answers
            .into_iter()
            .chain(helpers.into_iter().flatten())
            .for_each(|thread| thread.join().expect("a panic ends the job"));
    }

    fn start_helper(self: &Arc<Self>, work: impl FnOnce(&Self) + Send + 'static) -> Option<JoinHandle<()>> {
        let shared = self.clone();
        spawn_without_signals("hawser-helper", move || work(&shared)).ok()
    }

    /// How long the program has been in its call, or outside MPI.
    pub fn unchanged_for(&self) -> Option<Duration> {
        calls::is_unchanged().then(|| self.changed_at.lock().expect("a panic ends the job").elapsed())
    }

    fn connect(&self, rank: u32, limit: Duration) -> io::Result<Box<dyn Connection>> {
        let is_near = launcher().node_of(rank) == launcher().node_of(launcher().rank());
        match self.out_of_band.as_ref().filter(|_| !is_near) {
            Some(out_of_band) => {
                let connection = out_of_band.connect(Peer(rank), Instant::now() + QUERY_TIMEOUT)?;
                connection.set_read_timeout(Some(limit)).and(Ok(Box::new(connection)))
            }
            None => Ok(Box::new(status::call(self.job, rank, limit)?)),
        }
    }

    pub fn ask<T: DeserializeOwned>(&self, rank: u32, question: Question, limit: Duration) -> io::Result<T> {
        status::ask(self.connect(rank, limit)?, question)
    }

    fn answer(&self, mut connection: impl Read + Write) {
        _ = hawser_boot::wire::read_summed(&mut connection).and_then(|question| match question {
            Question::Alive => status::send(connection, &()),
            Question::Reaches(rank) => status::send(connection, &self.reaches(rank)),
            Question::DropOut => survival::drop_out(),
            Question::MayReport => {
                status::send(connection, &!self.report_is_claimed.swap(true, Ordering::Relaxed))
            }
            Question::Status { scope, is_thorough } => {
                status::send(connection, &self.hang_report(scope, is_thorough))
            }
        });
    }

    /// True for the first rank of the job that asks, and if rank 0 cannot be reached.
    pub fn claim_report(&self) -> bool {
        !self.report_is_claimed.swap(true, Ordering::Relaxed)
            && (launcher().rank() == 0 || self.ask(0, Question::MayReport, QUERY_TIMEOUT).unwrap_or(true))
    }
}
