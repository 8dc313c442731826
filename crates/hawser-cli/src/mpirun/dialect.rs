//! Tells whether a command line is meant for hydra or for Open MPI's `mpirun`, whose defaults differ.
//!
//! It is hydra's if it has an option that only hydra knows, or starts a program that was built for MPICH.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::path::Path;

use super::options::{Options, Variables};
use crate::binary::Binary;
use crate::daemon::find_program;
use crate::script::{WORDS_SEARCHED, started_by};

/// Which launcher a command line was written for.
#[derive(Clone, Copy, PartialEq)]
pub enum Dialect {
    Hydra,
    OpenMpi,
    Unknown,
}

pub fn dialect_of(options: &Options, variables: &Variables) -> Dialect {
    if options.has_hydra_option {
        return Dialect::Hydra;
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
                        return Dialect::Hydra;
                    }
                    (is_linked, is_open_mpis) = (true, true);
                }
            }
        }
        if is_linked {
            break;
        }
    }
    if is_open_mpis { Dialect::OpenMpi } else { Dialect::Unknown }
}

/// Whether `file` was built for MPICH. `None` if it is not known to use any MPI.
fn is_for_mpich(file: &Path, variables: &Variables) -> Option<bool> {
    // Python loads its MPI later. In a conda environment, that is the environment's.
    let has = |name| file.parent().is_some_and(|folder| folder.join(name).exists());
    let program = Binary::open(file)?;
    if let Some(answer) = program.needs_mpich() {
        return Some(answer);
    } else if has("hydra_pmi_proxy") && has("../conda-meta") || program.holds_mpich() {
        return Some(true);
    }
    // A program may need MPI only through a library such as PETSc.
    let given = Vec::from_iter(
        variables.get(OsStr::new("LD_LIBRARY_PATH")).into_iter().flat_map(std::env::split_paths),
    );
    program.needs.iter().find_map(|name| Binary::open(&program.find_library(name, &given)?)?.needs_mpich())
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
