//! The watch: a thread in each rank that answers questions about the rank, and looks for deadlock.
//!
//! It needs no launcher. Its questions bypass the engine and its channels, so they disturb no message, and one that
//! goes unanswered ends no job. The thread itself never takes the engine's lock, which a crashed thread may hold.

use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::{Duration, Instant};

use hawser_boot::OnDeadlock;
use hawser_boot::status::{self, Question};
use hawser_net::OutOfBand;
use hawser_proto::Peer;
use hawser_sys::crash::Trap;
use hawser_sys::thread::{JoinHandle, spawn_without_signals};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::de::DeserializeOwned;

use super::{calls, connected_jobs, crash, deadlock};
use crate::runtime::launcher;

pub(super) const TICK: Duration = Duration::from_secs(1);
/// How long one rank has to answer.
pub(super) const PATIENCE: Duration = Duration::from_secs(2);
const MAX_ANSWERS_AT_ONCE: usize = 16;

static CURRENT: Mutex<Weak<Shared>> = Mutex::new(Weak::new());

/// What the watch's threads share. Its flags carry no data, so they are relaxed.
pub(super) struct Shared {
    pub job: u64,
    pub out_of_band: Option<OutOfBand>,
    /// That of the next rank, if it is on this node.
    pub next_doorbell: OnceLock<Option<Vec<u8>>>,
    pub on_deadlock: OnDeadlock,
    /// When the program was last seen to have begun or ended a call.
    changed_at: Mutex<Instant>,
    /// The rank only waits for the others to finish too.
    pub is_finished: AtomicBool,
    pub is_stopping: AtomicBool,
    floor_is_taken: AtomicBool,
}

pub(crate) struct Monitor {
    shared: Arc<Shared>,
    thread: JoinHandle<()>,
    /// Closing it ends the thread.
    leash: UnixStream,
}

trait Line: Read + Write + Send {}
impl<T: Read + Write + Send> Line for T {}

impl Monitor {
    pub fn start(job: u64, out_of_band: Option<OutOfBand>, on_deadlock: OnDeadlock) -> io::Result<Self> {
        let [is_finished, is_stopping, floor_is_taken] = Default::default();
        let changed_at = Mutex::new(Instant::now());
        let shared = Arc::new(Shared {
            job,
            out_of_band,
            next_doorbell: OnceLock::new(),
            on_deadlock,
            changed_at,
            is_finished,
            is_stopping,
            floor_is_taken,
        });
        *CURRENT.lock().expect("a panic ends the job") = Arc::downgrade(&shared);
        if let Some(out_of_band) = &shared.out_of_band {
            let shared = Arc::downgrade(&shared);
            out_of_band
                .serve_with(move |line| shared.upgrade().into_iter().for_each(|shared| shared.answer(&line)));
        }
        let (listener, trap, (leash, collar)) =
            (status::listen(job, launcher().rank())?, crash::set_trap()?, UnixStream::pair()?);
        let own = shared.clone();
        let thread = spawn_without_signals("hawser-watch", move || own.keep_watch(listener, trap, &collar))?;
        Ok(Self { shared, thread, leash })
    }

    pub fn finish(&self) {
        self.shared.is_finished.store(true, Ordering::Relaxed);
    }

    pub fn stop(self) {
        self.shared.is_stopping.store(true, Ordering::Relaxed);
        // A forked child may have a copy, which closing ours would leave open.
        _ = self.leash.shutdown(std::net::Shutdown::Both);
        self.thread.join().expect("a panic ends the job");
    }
}

/// Whether this rank is the one to tell the user why a job with no daemon ends. In doubt, it is.
pub(crate) fn claim_error_report() -> bool {
    let shared = CURRENT.try_lock().ok().and_then(|current| current.upgrade());
    let Some(shared) = shared.filter(|_| !launcher().has_daemon()) else { return true };
    // This thread may hold any lock, so another asks.
    let (answer, answered) = std::sync::mpsc::channel();
    _ = spawn_without_signals("hawser-floor", move || _ = answer.send(shared.take_floor()));
    answered.recv_timeout(PATIENCE).unwrap_or(true)
}

impl Shared {
    fn keep_watch(self: Arc<Self>, listener: UnixListener, trap: Trap, collar: &UnixStream) {
        let (mut answers, mut errands): (Vec<JoinHandle<()>>, [Option<JoinHandle<()>>; 3]) =
            Default::default();
        let (mut next_tick, mut next_survey, mut checks) = (Instant::now(), Instant::now(), 0);
        loop {
            let mut watched = [trap.as_fd(), collar.as_fd(), listener.as_fd()]
                .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
            // An interruption is one more turn of the loop.
            _ = poll(
                &mut watched,
                Timespec::try_from(next_tick.saturating_duration_since(Instant::now())).ok().as_ref(),
            );
            let [has_crashed, is_over, is_asked] = watched.map(|watched| !watched.revents().is_empty());
            if has_crashed {
                trap.silence();
                self.take_floor_for_crash();
            } else if is_over {
                break;
            }
            answers.retain(|thread| !thread.is_finished());
            let caller = is_asked.then(|| listener.accept().inspect_err(|_| std::thread::sleep(TICK / 10)));
            if let Some(Ok(line)) = caller.map(|caller| status::admit(caller?.0, PATIENCE))
                && answers.len() < MAX_ANSWERS_AT_ONCE
            {
                answers.extend(self.in_background(move |shared| shared.answer(line)));
            }
            if Instant::now() < next_tick {
                continue;
            }
            next_tick = Instant::now() + TICK;
            if !calls::is_unchanged() {
                *self.changed_at.lock().expect("a panic ends the job") = Instant::now();
                calls::mark();
            }
            let [check, survey, visit] = errands
                .each_mut()
                .map(|errand| errand.as_ref().is_none_or(JoinHandle::is_finished).then_some(errand));
            if let Some(check) = check
                .filter(|_| !launcher().has_daemon() && !launcher().is_starting() && launcher().size() > 1)
            {
                *check = self.in_background(move |shared| shared.check_on_next_rank(checks));
                checks += 1;
            }
            if let Some(visit) = visit.filter(|_| connected_jobs::has_other_jobs()) {
                *visit = self.in_background(|_| connected_jobs::check_on_other_jobs());
            }
            if let Some(survey) = survey.filter(|_| next_survey <= Instant::now() && self.suspects_deadlock())
            {
                next_survey = Instant::now() + deadlock::SURVEY_EVERY;
                *survey = self.in_background(Self::look_for_deadlock);
            }
        }
        drop((listener, trap));
        answers
            .into_iter()
            .chain(errands.into_iter().flatten())
            .for_each(|thread| thread.join().expect("a panic ends the job"));
    }

    fn in_background(self: &Arc<Self>, work: impl FnOnce(&Self) + Send + 'static) -> Option<JoinHandle<()>> {
        let shared = self.clone();
        spawn_without_signals("hawser-errand", move || work(&shared)).ok()
    }

    /// How long the program has been in its call, or outside MPI.
    pub fn unchanged_for(&self) -> Option<Duration> {
        calls::is_unchanged().then(|| self.changed_at.lock().expect("a panic ends the job").elapsed())
    }

    fn call(&self, rank: u32, limit: Duration) -> io::Result<Box<dyn Line>> {
        let is_near = launcher().node_of(rank) == launcher().node_of(launcher().rank());
        match self.out_of_band.as_ref().filter(|_| !is_near) {
            Some(out_of_band) => {
                let line = out_of_band.connect(Peer(rank), Instant::now() + PATIENCE)?;
                line.set_read_timeout(Some(limit)).and(Ok(Box::new(line)))
            }
            None => Ok(Box::new(status::call(self.job, rank, limit)?)),
        }
    }

    pub fn ask<T: DeserializeOwned>(&self, rank: u32, question: Question, limit: Duration) -> io::Result<T> {
        status::ask(self.call(rank, limit)?, question)
    }

    fn answer(&self, mut line: impl Read + Write) {
        _ = hawser_boot::wire::read(&mut line).and_then(|question| match question {
            Question::Alive => status::send(line, &()),
            Question::Floor => status::send(line, &!self.floor_is_taken.swap(true, Ordering::Relaxed)),
            Question::Status { scope, is_thorough } => status::send(line, &self.survey(scope, is_thorough)),
        });
    }

    pub fn take_floor(&self) -> bool {
        !self.floor_is_taken.swap(true, Ordering::Relaxed)
            && (launcher().rank() == 0 || self.ask(0, Question::Floor, PATIENCE).unwrap_or(true))
    }
}
