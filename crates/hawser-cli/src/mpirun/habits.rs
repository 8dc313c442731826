//! Hydra's habits: they hold for a command line that only hydra would take, and for a program that was built for MPICH.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::path::Path;

use elf::ElfStream;
use elf::abi::DT_NEEDED;
use elf::endian::NativeEndian;

use super::options::{Options, Variables};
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

pub fn apply_to(options: &Options, variables: &Variables) -> bool {
    let search_path = variables.get(OsStr::new("PATH")).cloned().unwrap_or_default();
    let mut seen = std::collections::HashSet::new();
    options.speaks_hydra
        || options.parts.iter().any(|part| {
            let (app, here) = (&part.app, OsString::from("."));
            let directory = Path::new(app.directory.as_ref().unwrap_or(&here));
            let folders =
                Vec::from_iter(app.search_path.iter().chain([&search_path]).cloned()).join(OsStr::new(":"));
            let words = [&app.program].into_iter().chain(&app.arguments).take(WORDS_SEARCHED);
            let mut new = words.filter(|word| seen.insert((*word, &app.directory)));
            new.any(|word| is_for_mpich(&find_program(word, &folders, directory)))
        })
}

fn is_for_mpich(file: &Path) -> bool {
    // Python loads its MPI later. In a conda environment, that is the environment's.
    let has = |name| file.parent().is_some_and(|folder| folder.join(name).exists());
    file.is_file() && (has("hydra_pmi_proxy") && has("../conda-meta") || links_mpich(file).unwrap_or(false))
}

fn links_mpich(file: &Path) -> Option<bool> {
    let mut program = ElfStream::<NativeEndian, _>::open_stream(File::open(file).ok()?).ok()?;
    let entries = Vec::from_iter(program.dynamic().ok()?.iter().flat_map(|table| table.iter()));
    if let Some((_, names)) = program.dynamic_symbol_table().ok()? {
        let needed = entries.iter().filter(|entry| entry.d_tag == DT_NEEDED);
        let mut needed = needed.filter_map(|entry| names.get(entry.d_val() as usize).ok());
        if let Some(library) = needed.find(|name| name.starts_with("libmpi")) {
            return Some(LIBRARIES.iter().any(|start| library.starts_with(start)));
        }
    }
    // Linked statically, it has MPICH's own symbols.
    let names = *program.section_header_by_name(".strtab").ok()??;
    Some(memchr::memmem::find(program.section_data(&names).ok()?.0, b"\0MPIR_Process\0").is_some())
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
