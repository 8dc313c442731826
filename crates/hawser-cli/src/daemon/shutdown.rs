//! The end of a node's part of a job: what is waited for, and what is killed.

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::time::{Duration, Instant};

use hawser_sys::proc_stat::Stat;
use hawser_sys::process::descendants;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags};
use rustix::process::Signal;

use super::streams::OutputPipe;
use super::{Daemon, watchdog};
use crate::poller::is_due;
use crate::report::Update;

/// A process that forks while we kill can be missed, so killing is repeated.
const KILL_GAP: Duration = Duration::from_millis(50);
/// How long a background process that holds no rank's output may outlive the ranks.
const LEEWAY: Duration = Duration::from_secs(1);
/// A filter whose input has ended is waited for until nothing has been read or written for this long.
const IDLE_FILTER: Duration = Duration::from_secs(30);
/// A process that has drained its input may be a monitor and no filter. It gets less time, and must show more I/O.
const IDLE_AFTER_READING: Duration = Duration::from_secs(5);
const LEAST_WORK_BYTES: u64 = 256 << 10;
/// After this long, the user is told what the job is waiting for.
const LONG_WAIT: Duration = Duration::from_secs(30);
const MOST_NAMES: usize = 8;

#[derive(Default)]
pub struct Shutdown {
    next_kill: Option<Instant>,
    has_killed: bool,
    drain: Option<Drain>,
}

/// The wait for output, once every rank has ended.
struct Drain {
    next_look: Instant,
    tell_at: Option<Instant>,
    /// How many bytes the processes had read and written, and since when.
    traffic: (u64, Instant),
}

impl Shutdown {
    pub fn has_begun(&self) -> bool {
        self.next_kill.is_some() || self.drain.is_some()
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.next_kill.into_iter().chain(self.drain.as_ref().map(|drain| drain.next_look)).min()
    }

    pub fn kill_within(&mut self, grace: Duration) {
        self.next_kill = self.next_kill.into_iter().chain([Instant::now() + grace]).min();
    }

    pub fn drain(&mut self) {
        let now = Instant::now();
        self.drain.get_or_insert(Drain {
            next_look: now + LEEWAY,
            tell_at: Some(now + LONG_WAIT),
            traffic: (0, now),
        });
    }
}

impl Daemon {
    /// Whether the job is over, with every process gone and all output sent.
    pub(super) fn try_to_finish(&mut self) -> bool {
        if !self.shutdown.has_begun() || self.has_children {
            return false;
        }
        for output in self.ranks.iter_mut().flat_map(|rank| &mut rank.outputs) {
            output.forward(&self.link, &mut self.outbox, true);
        }
        self.ranks.iter().flat_map(|rank| &rank.outputs).all(OutputPipe::is_closed)
    }

    /// Decides whether to go on waiting or to kill. Called only while the daemon has children.
    pub(super) fn advance_shutdown(&mut self) {
        if let Some(drain) = self.shutdown.drain.as_mut().filter(|drain| is_due(Some(drain.next_look))) {
            drain.next_look = Instant::now() + LEEWAY;
            let is_awaited = self.ranks.iter().any(|rank| rank.may_write())
                || drain.has_working_filter(self.input.pipe_numbers());
            if !is_awaited {
                self.shutdown.kill_within(KILL_GAP);
            } else if drain.tell_at.take_if(|at| is_due(Some(*at))).is_some() {
                name_descendants().into_iter().for_each(|names| self.outbox.send(Update::Lingering(names)));
            }
        }
        if is_due(self.shutdown.next_kill) {
            if !std::mem::replace(&mut self.shutdown.has_killed, true) {
                name_descendants().into_iter().for_each(|names| self.outbox.send(Update::Killed(names)));
            }
            watchdog::signal_all(Signal::KILL);
            self.shutdown.next_kill = Some(Instant::now() + KILL_GAP);
        }
    }
}

impl Drain {
    /// As in `app > >(gzip >log.gz 2>&1)`, which holds none of the rank's streams.
    fn has_working_filter(&mut self, own_pipes: &[u64]) -> bool {
        let left = descendants();
        let traffic = left.iter().map(|pid| bytes_moved(*pid)).sum::<u64>();
        let Some(unread) = left.iter().filter_map(|pid| left_in_ended_pipe(*pid, own_pipes)).max() else {
            return false;
        };
        let (least, patience) =
            if unread > 0 { (1, IDLE_FILTER) } else { (LEAST_WORK_BYTES, IDLE_AFTER_READING) };
        let has_worked = self.traffic.0.abs_diff(traffic) >= least || left.iter().any(|pid| is_at_work(*pid));
        self.traffic = (traffic, if has_worked { Instant::now() } else { self.traffic.1 });
        self.traffic.1.elapsed() < patience
    }
}

fn bytes_moved(pid: u32) -> u64 {
    let counters = fs::read_to_string(format!("/proc/{pid}/io")).unwrap_or_default();
    counters.lines().filter_map(|line| line.split_once("char: ")?.1.parse::<u64>().ok()).sum()
}

/// Whether it is computing, or waiting for a disk.
fn is_at_work(pid: u32) -> bool {
    Stat::read(pid).is_some_and(|process| matches!(process.state, 'R' | 'D'))
}

/// The unread bytes of the process's standard input, if that is a pipe that has no writer left.
fn left_in_ended_pipe(pid: u32, own_pipes: &[u64]) -> Option<u64> {
    let input = format!("/proc/{pid}/fd/0");
    fs::metadata(&input)
        .ok()
        .filter(|file| file.file_type().is_fifo() && !own_pipes.contains(&file.ino()))?;
    let pipe = rustix::fs::open(input, OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty()).ok()?;
    let hung_up = poll(&mut [PollFd::new(&pipe, PollFlags::empty())], Some(&Timespec::default())).ok()?;
    rustix::io::ioctl_fionread(&pipe).ok().filter(|_| hung_up > 0)
}

fn name_descendants() -> Option<String> {
    let living = descendants().into_iter().filter_map(Stat::read).filter(|one| !one.has_ended());
    let mut names =
        Vec::from_iter(living.map(|one| format!("{} (process {})", one.name.escape_debug(), one.id)));
    if names.len() > MOST_NAMES {
        names.splice(MOST_NAMES.., [format!("and {} more", names.len() - MOST_NAMES)]);
    }
    (!names.is_empty()).then(|| names.join(", "))
}
