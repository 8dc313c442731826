//! Processes that have loaded another MPI in spite of the swap. One that would run as a job of its own ends the job.
//!
//! The guard reports most. Where it has been lost, all that is left is to see the other library in a memory map.

use std::fs;
use std::time::{Duration, Instant};

use hawser_boot::wire::{Reply, TICKET_VARIABLE};
use hawser_sys::process::{descendants, lineage};
use rustix::process::Signal;

use super::door::Caller;
use super::swap::{GUARD, SWITCH};
use super::tripwire::Tripwire;
use super::{Daemon, keeper};
use crate::control::{Phase, Up};

/// Until all ranks have joined, we look for another MPI in them: often at first, and then rarely.
pub const SHORTEST_INSPECTION_GAP: Duration = Duration::from_millis(20);
const LONGEST_INSPECTION_GAP: Duration = Duration::from_secs(1);
/// For this long after the tripwire has gone off, we look as often as we can.
const ALERT: Duration = Duration::from_millis(200);
const ALERT_INSPECTION_GAP: Duration = Duration::from_millis(1);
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
    pub(super) fn answer_guard(&mut self, mut caller: Caller) {
        if self.may_stray(caller.pid) {
            caller.socket.send(&Reply::Taken);
            caller.socket.flush();
        }
    }

    pub(super) fn inspect(&mut self) {
        self.next_inspection = None;
        if !self.ending.has_begun() && self.ranks.iter().any(|rank| rank.phase == Phase::BeforeInit) {
            for pid in Vec::from_iter(
                descendants().into_iter().filter(|pid| has_escaped(*pid) || self.is_cut_off(*pid)),
            ) {
                self.may_stray(pid);
            }
            let gap = (self.started.elapsed() / 20).clamp(SHORTEST_INSPECTION_GAP, LONGEST_INSPECTION_GAP);
            let is_alert = self.tripped_at.is_some_and(|at| at.elapsed() < ALERT);
            self.next_inspection = Some(Instant::now() + if is_alert { ALERT_INSPECTION_GAP } else { gap });
        }
    }

    pub(super) fn read_tripwire(&mut self) {
        if self.tripwire.as_mut().is_some_and(Tripwire::read) {
            self.tripped_at = Some(Instant::now());
            self.next_inspection = self.tripped_at;
        }
    }

    /// For a rank that has exited with status 0. Its program may have come and gone between two inspections.
    pub(super) fn check_for_missed_stray(&mut self, index: usize) {
        self.read_tripwire();
        let library = self.tripwire.as_ref().and_then(Tripwire::loaded_library);
        if let Some(library) =
            library.filter(|_| self.ranks.iter().all(|rank| rank.phase == Phase::BeforeInit))
        {
            let cause = ran_alone(&[library.to_string_lossy().into()], "has run");
            self.link.send(&Up::Abort { rank: self.ranks[index].number, status: 1, cause });
        }
    }

    /// Whether `pid` runs a program with an MPI of its own, and has nothing left that leads to the job.
    fn is_cut_off(&self, pid: u32) -> bool {
        self.tripwire.as_ref().is_some_and(|tripwire| tripwire.watches_program_of(pid)) && {
            // The kernel shows no variables while a process is being loaded or is exiting. Then it shows no heap.
            has_heap(pid)
                && !mapped_files(pid).iter().any(|file| file.contains("/libhawser-"))
                && [TICKET_VARIABLE, "PMI_FD"].iter().all(|name| variable_of(pid, name).is_none())
                && has_heap(pid)
        }
    }

    /// Ends the job unless `pid` may run on the other MPI.
    fn may_stray(&mut self, pid: u32) -> bool {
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
            self.link.send(&Up::Unswapped);
            return true;
        }
        self.link.send(&Up::Abort {
            rank,
            status: 1,
            cause: ran_alone(&mapped_files(pid), "would have run"),
        });
        // It must not run on, and its script must not report on it, before the job is ended.
        keeper::signal(pid, Signal::STOP);
        false
    }
}

/// Goes by the executable, since a script may have any name.
fn is_launcher(pid: u32) -> bool {
    let file = fs::read_link(format!("/proc/{pid}/exe")).unwrap_or_default();
    let name = file.file_name().unwrap_or_default().to_string_lossy();
    LAUNCHERS.iter().any(|launcher| name.starts_with(launcher))
}

/// As the process was started with it.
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
