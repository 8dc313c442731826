//! Notices a program for another MPI that a wrapper has started with neither the guard nor the job's variables.
//!
//! The guard cannot follow a wrapper that bypasses the C library, as Go's do. The program then runs as a job of one
//! rank, and may be gone before the next scan for [unswapped programs](super::unswapped). So inotify watches the MPI
//! programs that
//! the command names, and the libraries that they would load.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};

use super::start::find_program;
use super::swap::{LIBRARY_FOLDERS, SWITCH};
use super::unswapped::LAUNCHERS;
use crate::binary::Binary;
use crate::control::Launch;
use crate::script::{self, Variables, WORDS_SEARCHED};

#[derive(Clone, Copy)]
enum Watched {
    /// With whether its MPI is linked in, so that no library will be opened.
    Program { is_static: bool },
    /// By its place in `ExecMonitor::libraries`.
    PeersLibrary(usize),
    /// Our library of the same name, which a program opens if the guard is there.
    Replacement,
}

pub struct ExecMonitor {
    inotify: OwnedFd,
    watches: Vec<(i32, Watched)>,
    programs: BTreeSet<PathBuf>,
    libraries: Vec<PathBuf>,
    /// inotify does not say who opens a file. A library counts only while one of the programs is open.
    is_program_open: bool,
    loaded: Option<usize>,
}

impl ExecMonitor {
    /// `None` if the job needs none. `ours` is the tree's `lib/hawser`.
    pub fn set(launch: &Launch, ours: &Path) -> Option<ExecMonitor> {
        let programs = wrapped_programs(launch).filter(|programs| !programs.is_empty())?;
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok()?;
        let (mut watches, mut libraries) = (Vec::new(), Vec::new());
        let mut watch = |file: &Path, watched| {
            let added = inotify::add_watch(&inotify, file, WatchFlags::OPEN | WatchFlags::CLOSE_NOWRITE);
            watches.extend(added.map(|number| (number, watched)));
        };
        for (file, program) in programs.iter().filter_map(|file| Some((file, Binary::open(file)?))) {
            let mut is_static = true;
            for name in program.mpi_libraries() {
                let replacement = LIBRARY_FOLDERS
                    .map(|abi| ours.join(abi).join(name))
                    .into_iter()
                    .find(|file| file.exists());
                let Some((library, replacement)) = program.find_library(name, &[]).zip(replacement) else {
                    continue;
                };
                if library.canonicalize().ok() != replacement.canonicalize().ok() {
                    watch(&library, Watched::PeersLibrary(libraries.len()));
                    watch(&replacement, Watched::Replacement);
                    libraries.push(library);
                    is_static = false;
                }
            }
            watch(file, Watched::Program { is_static });
        }
        Some(ExecMonitor { inotify, watches, programs, libraries, is_program_open: false, loaded: None })
    }

    /// Takes the events so far. Returns whether a program may just have started on another MPI.
    pub fn read(&mut self) -> bool {
        let (mut buffer, mut has_fired) = ([MaybeUninit::uninit(); 4096], false);
        let mut events = inotify::Reader::new(&self.inotify, &mut buffer);
        while let Ok(event) = events.next() {
            let is_opened = event.events().contains(ReadFlags::OPEN);
            match self.watches.iter().find(|(number, _)| *number == event.wd()).map(|(_, watched)| *watched) {
                Some(Watched::Program { is_static }) => {
                    self.is_program_open = is_opened;
                    has_fired |= is_opened && is_static;
                }
                Some(Watched::PeersLibrary(index)) if is_opened && self.is_program_open => {
                    (self.loaded, has_fired) = (Some(index), true)
                }
                Some(Watched::Replacement) if is_opened => self.loaded = None,
                _ => {}
            }
        }
        has_fired
    }

    /// The library of another MPI that one of the programs has loaded and kept.
    pub fn loaded_library(&self) -> Option<&Path> {
        self.loaded.map(|index| &*self.libraries[index])
    }

    pub fn watches_program_of(&self, pid: u32) -> bool {
        std::fs::read_link(format!("/proc/{pid}/exe")).is_ok_and(|file| self.programs.contains(&file))
    }
}

impl AsFd for ExecMonitor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.inotify.as_fd()
    }
}

/// The programs for another MPI that the commands' arguments and scripts name. `None` if it is no mistake for them
/// to run on that MPI.
fn wrapped_programs(launch: &Launch) -> Option<BTreeSet<PathBuf>> {
    let mut programs = BTreeSet::new();
    for app in launch.apps.iter().filter(|_| launch.nodes.ranks() > 1) {
        let given = launch.environment.iter().chain(&app.environment).cloned();
        let variables = Variables::from_iter(std::env::vars_os().chain(given));
        let variable = |name: &str| variables.get(OsStr::new(name)).cloned().unwrap_or_default();
        let directory = Path::new(&launch.directory).join(app.directory.clone().unwrap_or_default());
        let find = |word: &OsString| find_program(word, &variable("PATH"), &directory);
        if Binary::open(&find(&app.program)).is_some_and(|program| program.needs_mpich().is_some()) {
            continue;
        }
        let mut words = Vec::from_iter(app.arguments.iter().take(WORDS_SEARCHED).cloned());
        let mut files = Vec::from_iter(words.iter().map(find));
        for word in [&app.program].into_iter().chain(&words.clone()) {
            files.extend(script::started_by(word, find, &variables));
            words.extend(script::words_of(word, &find(word), &variables));
        }
        let is_exempt = words.iter().chain([&app.program]).any(|word| {
            let name = Path::new(word).file_name().unwrap_or_default().to_string_lossy();
            // ldd opens a program's libraries without running it.
            name == "ldd"
                || name.starts_with(SWITCH)
                || LAUNCHERS.iter().any(|launcher| name.starts_with(launcher))
        });
        if is_exempt || hawser_boot::is_off(&variable(SWITCH).to_string_lossy()) {
            return None;
        }
        let is_foreign = |file: &PathBuf| {
            let needs_peer =
                |program: &Binary| program.mpi_libraries().any(|name| !name.starts_with("libmpi_abi"));
            Binary::open(file).is_some_and(|program| needs_peer(&program) || program.holds_mpich())
        };
        programs.extend(files.iter().filter_map(|file| file.canonicalize().ok()).filter(is_foreign));
    }
    Some(programs)
}
