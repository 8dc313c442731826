//! `mpicc` and `mpicxx`: the user's compiler, with the flags for the MPI standard ABI added.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, bail};

use crate::tree::Tree;

pub struct Language {
    compiler: &'static str,
    /// Names another compiler.
    variable: &'static str,
}

pub const C: Language = Language { compiler: "cc", variable: "HAWSER_CC" };
pub const CXX: Language = Language { compiler: "c++", variable: "HAWSER_CXX" };

const SHOW: [&str; 3] = ["-show", "-showme", "--showme"];
const STOP_BEFORE_LINKING: [&str; 6] = ["-c", "-S", "-E", "-M", "-MM", "-fsyntax-only"];

pub fn main(language: &Language, mut arguments: Vec<OsString>) -> Result<ExitCode> {
    let show = arguments.extract_if(.., |word| SHOW.iter().any(|flag| word == flag)).count() > 0;
    let mut words = compiler(language)?;
    let program = words[0].clone();
    words.extend(with_mpi_flags(&Tree::locate()?, arguments, show));
    if show {
        let mut line = shlex::bytes::try_join(words.iter().map(|word| word.as_bytes()))?;
        line.push(b'\n');
        return crate::show(line);
    }
    let error = Command::new(&program).args(&words[1..]).exec();
    bail!(
        "cannot run the compiler {program:?}: {error}; install it, or name another in {}",
        language.variable
    )
}

fn compiler(language: &Language) -> Result<Vec<OsString>> {
    let chosen = std::env::var(language.variable).unwrap_or_default();
    let words =
        shlex::split(&chosen).with_context(|| format!("{} has an unclosed quote", language.variable))?;
    Ok(if words.is_empty() {
        vec![language.compiler.into()]
    } else {
        words.into_iter().map(Into::into).collect()
    })
}

fn with_mpi_flags(tree: &Tree, arguments: Vec<OsString>, show: bool) -> Vec<OsString> {
    let is_input = |word: &OsString| word == "-" || !word.as_bytes().starts_with(b"-");
    // A library would count as an input, and turn `mpicc -v` into a link.
    if !show && !arguments.iter().any(is_input) {
        return arguments;
    }
    let links = !arguments.iter().any(|word| STOP_BEFORE_LINKING.iter().any(|flag| word == flag));
    let joined =
        |flag: &str, path: &Path| [OsStr::new(flag), path.as_os_str()].into_iter().collect::<OsString>();
    // Our folders come first, so that another MPI's header or library among the user's is not taken.
    let mut words = vec![joined("-I", &tree.include())];
    let lib = tree.lib();
    words.extend(links.then(|| joined("-L", &lib)));
    words.extend(arguments);
    if links {
        // `-Wl,` would split a path at its commas.
        words.extend(["-Xlinker", "-rpath", "-Xlinker"].map(Into::into));
        words.extend([lib.into(), "-Xlinker".into(), "--enable-new-dtags".into(), "-lmpi_abi".into()]);
    }
    words
}
