//! Hydra's habits: they hold for a command line that only hydra would take, and for a program that was built for MPICH.

use std::collections::{BTreeSet, HashSet};
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use super::options::{Options, Variables};
use super::script;
use crate::binary::Binary;
use crate::daemon::find_program;

/// A wrapper such as `env` or `valgrind` has its program among this many words.
const WORDS_SEARCHED: usize = 32;
/// How the libraries of MPICH, and of Intel MPI, MVAPICH and Cray's MPI, begin.
const LIBRARIES: [&str; 7] = [
    "libmpich",
    "libmpi.so.12",
    "libmpifort.so.12",
    "libmpicxx.so.12",
    "libmpi_gnu",
    "libmpi_intel",
    "libmpi_cray",
];

/// Whose `mpirun` a command was written for.
#[derive(Clone, Copy, PartialEq)]
pub enum Peer {
    Hydra,
    OpenMpi,
    Unknown,
}

pub fn peer_of(options: &Options, variables: &Variables) -> Peer {
    if options.speaks_hydra {
        return Peer::Hydra;
    }
    let search_path = variables.get(OsStr::new("PATH")).cloned().unwrap_or_default();
    let (mut seen, mut is_open_mpis) =
        (HashSet::new(), options.lists_like_open_mpi || options.exports_like_open_mpi);
    // What a script holds is only a hint, so it counts last.
    for looks_into_scripts in [false, true] {
        let mut is_linked = false;
        for app in options.parts.iter().map(|part| &part.app) {
            let directory = Path::new(app.directory.as_deref().unwrap_or(".".as_ref()));
            let folders =
                Vec::from_iter(app.search_path.iter().chain([&search_path]).cloned()).join(OsStr::new(":"));
            let find = |word: &OsString| find_program(word, &folders, directory);
            let words = [&app.program].into_iter().chain(&app.arguments).take(WORDS_SEARCHED);
            for word in words.filter(|word| seen.insert((*word, &app.directory, looks_into_scripts))) {
                let files =
                    if looks_into_scripts { started_by(word, find, variables) } else { vec![find(word)] };
                for answer in files.iter().filter_map(|file| is_for_mpich(file, variables)) {
                    if answer {
                        return Peer::Hydra;
                    }
                    (is_linked, is_open_mpis) = (true, true);
                }
            }
        }
        if is_linked {
            break;
        }
    }
    if is_open_mpis { Peer::OpenMpi } else { Peer::Unknown }
}

/// The files that `word` may start, if it names a script or is one, as after `sh -c`.
fn started_by(word: &OsString, find: impl Fn(&OsString) -> PathBuf, variables: &Variables) -> Vec<PathBuf> {
    let script = find(word);
    let words = match word.to_str().filter(|text| text.contains(char::is_whitespace) && !script.exists()) {
        Some(text) => script::words_in(text, variables),
        None => script::words_in_file(&script, variables),
    };
    // As in `$(dirname $0)/app`.
    let beside = |word: &OsString| Some(script.with_file_name(Path::new(word).file_name()?));
    let locate = |word| Some(find(word)).filter(|file| file.exists()).or_else(|| beside(word));
    BTreeSet::from_iter(&words).into_iter().filter_map(locate).collect()
}

/// With none, it is not known to use any MPI.
fn is_for_mpich(file: &Path, variables: &Variables) -> Option<bool> {
    // Python loads its MPI later. In a conda environment, that is the environment's.
    let has = |name| file.parent().is_some_and(|folder| folder.join(name).exists());
    let mut program = Binary::open(file)?;
    if let Some(answer) = program.needs_mpich() {
        return Some(answer);
    } else if has("hydra_pmi_proxy") && has("../conda-meta") || program.holds_mpich().unwrap_or(false) {
        return Some(true);
    }
    // A program that calls only PETSc, say, has no need of its own.
    let given = variables.get(OsStr::new("LD_LIBRARY_PATH")).into_iter().flat_map(std::env::split_paths);
    let system = [format!("/usr/lib/{}-linux-gnu", std::env::consts::ARCH), "/usr/lib64".into()];
    let folders = Vec::from_iter(program.folders.into_iter().chain(given).chain(system.map(Into::into)));
    let find = |name: &String| folders.iter().find_map(|folder| Binary::open(&folder.join(name)));
    program.needs.iter().find_map(|name| find(name)?.needs_mpich())
}

impl Binary {
    /// With none, it needs no MPI that we know.
    fn needs_mpich(&self) -> Option<bool> {
        let needs = |starts: &[&str]| {
            self.needs.iter().any(|name| starts.iter().any(|start| name.starts_with(start)))
        };
        if needs(&LIBRARIES) { Some(true) } else { needs(&["libmpi.so", "libmpi_"]).then_some(false) }
    }

    /// Linked statically, it has MPICH's own symbols.
    fn holds_mpich(&mut self) -> Option<bool> {
        Some(memchr::memmem::find(self.symbol_names()?, b"\0MPIR_Process\0").is_some())
    }
}

/// The options that hydra's variables stand for, to go before the user's own.
pub fn options_in(variables: &Variables, options: &Options) -> Vec<OsString> {
    let variable = |name: &str| variables.get(OsStr::new(name)).filter(|value| !value.is_empty());
    let mut flags = vec![
        ("HYDRA_IFACE", "-iface"),
        ("HYDRA_RMK", "-rmk"),
        ("HYDRA_BINDING", "-bind-to"),
        ("HYDRA_MAPPING", "-map-by"),
        ("MPIEXEC_UNIVERSE_SIZE", "-usize"),
    ];
    if !options.parts.iter().any(|part| part.names_hosts()) {
        flags.push(("HYDRA_HOST_FILE", "-f"));
    }
    if !options.environment.iter().any(|(name, _)| name == "OMPI_MCA_plm") {
        flags.extend([("HYDRA_BOOTSTRAP", "-launcher"), ("HYDRA_LAUNCHER", "-launcher")]);
        flags.extend([("HYDRA_BOOTSTRAP_EXEC", "-launcher-exec"), ("HYDRA_LAUNCHER_EXEC", "-launcher-exec")]);
    }
    let pairs = flags.into_iter().filter_map(|(name, flag)| Some([flag.into(), variable(name)?.clone()]));
    let none = variable("HYDRA_ENV").filter(|value| *value == "none").map(|_| "-genvnone".into());
    pairs.flatten().chain(none).collect()
}
