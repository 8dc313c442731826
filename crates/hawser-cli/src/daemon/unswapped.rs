//! Finds processes that have loaded another MPI despite the swap. One that would run as a singleton ends the job.
//!
//! The guard reports most of them. Where the guard is missing, the daemon scans memory maps for the other library.

use std::fs;
use std::time::{Duration, Instant};

use hawser_boot::wire::{Reply, TICKET_VARIABLE};
use hawser_sys::process::{descendants, lineage};
use rustix::process::Signal;

use super::exec_monitor::ExecMonitor;
use super::rank_listener::Client;
use super::swap::{GUARD, SWITCH};
use super::{Daemon, watchdog};
use crate::control::Phase;
use crate::report::Update;

/// Until all ranks have joined, their processes are scanned for another MPI: often at first, and then rarely.
pub const SHORTEST_SCAN_GAP: Duration = Duration::from_millis(20);
const LONGEST_SCAN_GAP: Duration = Duration::from_secs(1);
/// For this long after the exec monitor has fired, scans are as frequent as they can be.
const ALERT: Duration = Duration::from_millis(200);
const ALERT_SCAN_GAP: Duration = Duration::from_millis(1);
/// How the names of other MPIs' launchers and their daemons begin.
pub const LAUNCHERS: [&str; 11] = [
    "mpirun",
    "mpiexec",
    "orterun",
    "orted",
    "prterun",
    "prted",
    "hydra_",
    "pmi_proxy",
    "mpispawn",
    "slurmstepd",
    "flux-",
];

impl Daemon {
    pub(super) fn answer_guard(&mut self, mut client: Client) {
        if self.allow_or_abort(client.pid) {
            client.socket.send(&Reply::Taken);
            client.socket.flush();
        }
    }

    pub(super) fn scan(&mut self) {
        self.next_scan = None;
        if !self.shutdown.has_begun() && self.ranks.iter().any(|rank| rank.phase == Phase::BeforeInit) {
            for pid in Vec::from_iter(
                descendants().into_iter().filter(|pid| has_escaped(*pid) || self.is_cut_off(*pid)),
            ) {
                self.allow_or_abort(pid);
            }
            let gap = (self.started.elapsed() / 20).clamp(SHORTEST_SCAN_GAP, LONGEST_SCAN_GAP);
            let is_alert = self.exec_seen_at.is_some_and(|at| at.elapsed() < ALERT);
            self.next_scan = Some(Instant::now() + if is_alert { ALERT_SCAN_GAP } else { gap });
        }
    }

    pub(super) fn read_exec_monitor(&mut self) {
        if self.exec_monitor.as_mut().is_some_and(ExecMonitor::read) {
            self.exec_seen_at = Some(Instant::now());
            self.next_scan = self.exec_seen_at;
        }
    }

    /// For a rank that has exited with status 0. Its program may have come and gone between two scans.
    pub(super) fn check_for_missed_program(&mut self, index: usize) {
        self.read_exec_monitor();
        let library = self.exec_monitor.as_ref().and_then(ExecMonitor::loaded_library);
        if let Some(library) =
            library.filter(|_| self.ranks.iter().all(|rank| rank.phase == Phase::BeforeInit))
        {
            let cause = ran_alone(&[library.to_string_lossy().into()], "has run");
            self.outbox.send(Update::Abort { rank: self.ranks[index].number, status: 1, cause });
        }
    }

    /// Whether `pid` runs a program with an MPI of its own, and has nothing left that leads to the job.
    fn is_cut_off(&self, pid: u32) -> bool {
        self.exec_monitor.as_ref().is_some_and(|exec_monitor| exec_monitor.watches_program_of(pid)) && {
            // The kernel shows no variables while a process is being loaded or is exiting. Then it shows no heap.
            has_heap(pid)
                && !mapped_files(pid).iter().any(|file| file.contains("/libhawser-"))
                && [TICKET_VARIABLE, "PMI_FD"].iter().all(|name| variable_of(pid, name).is_none())
                && has_heap(pid)
        }
    }

    /// Ends the job unless `pid` may run on the other MPI.
    fn allow_or_abort(&mut self, pid: u32) -> bool {
        let (Some(index), Some(launch)) = (self.index_by_ancestry(pid), &self.launch) else { return false };
        let (rank, me) = (self.ranks[index].number, std::process::id());
        let line = Vec::from_iter(lineage(pid).take_while(|process| process.id != me));
        let is_left_alone = |pid| variable_of(pid, SWITCH).is_some_and(|value| hawser_boot::is_off(&value));
        if self.ranks[index].has_program()
            || line.iter().skip(1).any(|process| is_launcher(process.id))
            || line.iter().any(|process| is_left_alone(process.id))
        {
            return true;
        }
        if launch.nodes.ranks() == 1 && launch.parent.is_none() {
            self.outbox.send(Update::Unswapped);
            return true;
        }
        self.outbox.send(Update::Abort {
            rank,
            status: 1,
            cause: ran_alone(&mapped_files(pid), "would have run"),
        });
        // It must not run on, and its script must not report on it, before the job is ended.
        watchdog::signal(pid, Signal::STOP);
        false
    }
}

/// Goes by the executable, since a script may have any name.
fn is_launcher(pid: u32) -> bool {
    let file = fs::read_link(format!("/proc/{pid}/exe")).unwrap_or_default();
    let name = file.file_name().unwrap_or_default().to_string_lossy();
    LAUNCHERS.iter().any(|launcher| name.starts_with(launcher))
}

/// A variable from the environment that the process was started with.
fn variable_of(pid: u32, name: &str) -> Option<String> {
    let environment = fs::read(format!("/proc/{pid}/environ")).ok()?;
    let value = |entry: &str| Some(entry.strip_prefix(name)?.strip_prefix('=')?.to_owned());
    String::from_utf8_lossy(&environment).split('\0').find_map(value)
}

fn mapped_files(pid: u32) -> Vec<String> {
    let maps = fs::read(format!("/proc/{pid}/maps")).unwrap_or_default();
    String::from_utf8_lossy(&maps).lines().filter_map(|line| Some(line[line.find('/')?..].into())).collect()
}

fn has_heap(pid: u32) -> bool {
    fs::read(format!("/proc/{pid}/maps")).is_ok_and(|maps| memchr::memmem::find(&maps, b"[heap]").is_some())
}

fn foreign_mpi(files: &[String]) -> Option<&String> {
    files.iter().find(|file| {
        file.rsplit_once('/').is_some_and(|(folder, name)| {
            (name.starts_with("libmpi.so") || name.starts_with("libmpich.so"))
                && !folder.ends_with("/hawser/openmpi")
                && !folder.ends_with("/hawser/mpich")
        })
    })
}

fn is_open_mpi(files: &[String]) -> bool {
    files
        .iter()
        .any(|file| ["/libopen-pal", "/libmpi.so.40", "/libmpi.so.20"].iter().any(|name| file.contains(name)))
}

/// Whether `pid` has loaded an MPI that will not find the job through PMI, with no guard to correct that.
fn has_escaped(pid: u32) -> bool {
    let look = || {
        let files = mapped_files(pid);
        foreign_mpi(&files).is_some()
            && !files.iter().any(|file| file.contains(GUARD))
            && (is_open_mpi(&files) || variable_of(pid, "PMI_FD").is_none())
    };
    // The guard's re-execution can cut one reading short, just before the guard's own line.
    look() && look()
}

/// What to tell the user about a process that has loaded `files`, and `fate` alone.
fn ran_alone(files: &[String], fate: &str) -> String {
    let library = foreign_mpi(files).map_or("linked in, or a library of another name", String::as_str);
    let vendor = match library.contains("/libmpich") {
        true => "MPICH",
        false if is_open_mpi(files) => "Open MPI",
        false => "another MPI",
    };
    format!(
        "it loaded {vendor} ({library}) in place of Hawser, and {fate} alone; let its wrapper pass on the \
         environment, rebuild it with Hawser's mpicc, or start it with that MPI's own launcher"
    )
}
