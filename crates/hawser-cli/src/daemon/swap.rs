//! Puts binaries that were linked to another MPI on Hawser.
//!
//! The library path handles most binaries and the preloaded guard (`guard/`) the rest.

use std::ffi::OsString;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use hawser_boot::REFUSED_PML;

use super::start::find_program;
use crate::binary::Binary;
use crate::script::{Variables, WORDS_SEARCHED, started_by};
use crate::tree::Tree;

pub const GUARD: &str = "libhawser-guard.so";
/// The setting that leaves a program alone.
pub const SWITCH: &str = "HAWSER_SWAP";
/// In the tree's `lib/hawser`.
pub const LIBRARY_FOLDERS: [&str; 3] = ["openmpi", "mpich", "standard"];

/// The loader splits or expands its variables at these characters, and has no way to escape them.
pub fn suits_loader(folder: &Path) -> bool {
    !folder.as_os_str().as_bytes().iter().any(|byte| b" :;$".contains(byte))
}

/// The value for `OMPI_MCA_pml` that stops Open MPI, and still tells Hawser what the user has asked for.
pub fn refused_pml(users: Option<OsString>) -> String {
    let users = users.unwrap_or_default().to_string_lossy().trim().trim_start_matches(REFUSED_PML).to_owned();
    // Open MPI would find its own components in a list. An empty choice would let a file's count.
    format!("{REFUSED_PML}{}", if users.contains([',', '^']) { "several" } else { &users })
}

pub struct Swap {
    /// The tree's `lib/hawser`, in a spelling that the loader takes.
    folder: PathBuf,
    _held_open: File,
}

impl Swap {
    pub fn new(tree: &Tree) -> Result<Swap> {
        let mut folder = tree.lib().join("hawser");
        let held_open = File::open(&folder).with_context(|| format!("cannot open {}", folder.display()))?;
        if !suits_loader(&folder) {
            folder = format!("/proc/{}/fd/{}", std::process::id(), held_open.as_raw_fd()).into();
        }
        Ok(Swap { folder, _held_open: held_open })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Call this last: it builds on the variables that `command` has.
    pub fn apply(&self, command: &mut Command) {
        if variable(command, SWITCH).is_some_and(|value| hawser_boot::is_off(&value.to_string_lossy())) {
            return;
        }
        let ours = |name| Some(self.folder.join(name).into_os_string());
        let libraries =
            join(LIBRARY_FOLDERS.map(ours).into_iter().chain([variable(command, "LD_LIBRARY_PATH")]));
        let preloads = join([variable(command, "LD_PRELOAD"), Some(self.early_stubs(command)), ours(GUARD)]);
        command.env("LD_LIBRARY_PATH", libraries).env("LD_PRELOAD", preloads);
        let pml = refused_pml(variable(command, "OMPI_MCA_pml"));
        command.env("OMPI_MCA_pml", pml);
    }

    /// Our Fortran and C++ libraries, for each program that the command or its script names, and whose `RPATH` would
    /// find a peer's.
    /// Those need the insides of the peer's C library, so the loader would give up before the guard could run.
    fn early_stubs(&self, command: &Command) -> OsString {
        let search_path = variable(command, "PATH").unwrap_or_default();
        let directory = command.get_current_dir().unwrap_or(Path::new("."));
        let given = command.get_envs().filter_map(|(name, value)| Some((name.into(), value?.into())));
        let variables = Variables::from_iter(std::env::vars_os().chain(given));
        let find = |word: &OsString| find_program(word, &search_path, directory);
        let words =
            Vec::from_iter([command.get_program()].into_iter().chain(command.get_args()).map(OsString::from));
        let in_scripts =
            words.iter().take(WORDS_SEARCHED).flat_map(|word| started_by(word, find, &variables));
        let needs = words.iter().map(find).chain(in_scripts).filter_map(|file| needs_through_rpath(&file));
        let bindings = needs
            .flatten()
            .filter(|name| ["mpif", "usempi", "fort", "cxx", "ilp64"].iter().any(|part| name.contains(part)));
        let stubs =
            bindings.flat_map(|name| ["openmpi", "mpich"].map(|abi| self.folder.join(abi).join(&name)));
        stubs.filter(|stub| stub.exists()).map(PathBuf::into_os_string).collect::<Vec<_>>().join(":".as_ref())
    }
}

/// The names of the libraries that `file` finds through an `RPATH`, or by their whole paths.
fn needs_through_rpath(file: &Path) -> Option<Vec<String>> {
    let Binary { needs, has_rpath, .. } = Binary::open(file)?;
    let fixed = needs.iter().filter(|name| has_rpath || name.contains('/'));
    Some(fixed.filter_map(|name| Some(name.rsplit('/').next()?.to_owned())).collect())
}

/// The value that `command` would see.
pub(super) fn variable(command: &Command, name: &str) -> Option<OsString> {
    match command.get_envs().find(|(other, _)| *other == name) {
        Some((_, value)) => value.map(Into::into),
        None => std::env::var_os(name),
    }
}

fn join(parts: impl IntoIterator<Item = Option<OsString>>) -> OsString {
    parts.into_iter().flatten().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(":".as_ref())
}
