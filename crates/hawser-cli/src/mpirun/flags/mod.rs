//! The tables of `mpirun`'s options: all that Open MPI 4, Open MPI 5 and hydra list, and the standard's.
//!
//! An option is acted on, or the user is told that it is ignored. Only one that would run the job elsewhere is refused.

/// Rows of names, values, a line of help and an action. A value in brackets is optional, and follows an `=`.
macro_rules! flags {
    ($($($name:literal)+ ($($value:literal)*) $help:literal |$reader:pat_param, $values:pat_param| $action:expr;)*) => {
        pub const FLAGS: &[super::Flag] = &[$(super::Flag {
            names: &[$($name),+],
            values: &[$($value),*],
            help: $help,
            act: |$reader, $values| {
                let () = $action;
                Ok(())
            },
        },)*];
    };
}

mod hydra;
mod lists;
mod open_mpi;

use anyhow::{Result, bail};

use super::options::{Reader, Values};

pub struct Flag {
    pub names: &'static [&'static str],
    pub values: &'static [&'static str],
    /// Empty for an older or rarer option.
    help: &'static str,
    pub act: fn(&mut Reader, &Values) -> Result<()>,
}

impl Flag {
    /// Whether Open MPI lacks it.
    pub fn is_hydras(&self) -> bool {
        hydra::FLAGS.iter().any(|flag| flag.names == self.names)
    }
}

fn all() -> impl Iterator<Item = &'static Flag> + Clone {
    open_mpi::FLAGS.iter().chain(hydra::FLAGS)
}

/// The option that `word` names. As in Open MPI 5, the start of a name will do.
pub fn find(word: &str) -> Result<&'static Flag> {
    let name = word.trim_start_matches('-');
    // Hydra's -profile is not our --profile, so its row has the dash.
    if let Some(flag) = [word, name].iter().find_map(|name| all().find(|flag| flag.names.contains(name))) {
        return Ok(flag);
    }
    let started =
        |flag: &'static Flag| Some((flag, *flag.names.iter().find(|known| known.starts_with(name))?));
    let mut found = Vec::from_iter(open_mpi::FLAGS.iter().filter_map(started));
    if found.is_empty() {
        found.extend(hydra::FLAGS.iter().filter_map(started));
    }
    match found[..] {
        [(flag, _)] if name.len() > 1 => Ok(flag),
        [_, _, ..] if name.len() > 1 => {
            let names = Vec::from_iter(found.iter().map(|(_, name)| format!("--{name}")));
            bail!("{word:?} could be any of {}", names.join(", "))
        }
        _ => bail!("mpirun has no option {word:?}; see mpirun --help"),
    }
}

/// Programs have options of their own, so only these are taken for ours when they come after one.
pub const UNMISTAKABLE: [&str; 11] = [
    "mca",
    "gmca",
    "np",
    "hostfile",
    "machinefile",
    "map-by",
    "rank-by",
    "bind-to",
    "oversubscribe",
    "report-bindings",
    "allow-run-as-root",
];

pub fn help() -> String {
    let dashed = |name: &&str| format!("{}{name}", if name.len() <= 2 { "-" } else { "--" });
    let mut text = String::from(
        "Start an MPI job on Hawser. Every option takes one dash or two.\n\n\
         Usage: mpirun [OPTIONS] PROGRAM [ARGUMENTS] [: [OPTIONS] PROGRAM [ARGUMENTS]]...\n\n",
    );
    for Flag { names, values, help, .. } in all().filter(|flag| !flag.help.is_empty()) {
        let names = Vec::from_iter(names.iter().take(2).map(dashed));
        text += &format!("  {:32}  {help}\n", format!("{} {}", names.join(", "), values.join(" ")));
    }
    text + "\nThe other options of Open MPI and hydra are taken too; one line names any that is ignored.\n\
            See hawser info for the HAWSER_ settings.\n"
}

#[test]
fn no_name_is_in_two_rows() {
    let mut seen = std::collections::HashSet::new();
    all().flat_map(|flag| flag.names).for_each(|name| assert!(seen.insert(name), "{name}"));
}
