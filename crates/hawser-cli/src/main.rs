//! `mpirun`, its node daemon, the compiler wrappers and `hawser`: one binary that goes by the name it is called.

#![forbid(unsafe_code)]

mod compiler;
mod control;
mod daemon;
mod framed;
mod mpirun;
mod poller;
mod session;
mod tree;

use std::ffi::OsString;
use std::io::{Write, stderr, stdout};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, bail};
use hawser_boot::{SETTINGS, Settings};

const VERSION: &str = env!("CARGO_PKG_VERSION");

const HELP: &str = "\
Hawser is an MPI runtime for RDMA clusters.

Usage: hawser COMMAND

  info        Show the installed tree and every setting
  --version   Show the version
  --help      Show this text

Start jobs with mpirun (see mpirun --help), and build programs with mpicc, mpicxx or mpifort.
";

fn main() -> ExitCode {
    let mut words = std::env::args_os();
    let called = PathBuf::from(words.next().unwrap_or_default());
    let arguments: Vec<OsString> = words.collect();
    let outcome = match called.file_name().and_then(|name| name.to_str()) {
        Some("mpirun" | "mpiexec") => mpirun::main(arguments),
        Some("hawserd") => daemon::main(),
        name => match name.and_then(wrapper) {
            Some(language) => compiler::main(language, arguments),
            None => hawser(&arguments),
        },
    };
    outcome.unwrap_or_else(|error| {
        // A daemon that has lost mpirun has no standard error either.
        _ = writeln!(stderr(), "hawser: {error:#}");
        ExitCode::FAILURE
    })
}

fn wrapper(name: &str) -> Option<&'static compiler::Language> {
    match name {
        "mpicc" => Some(&compiler::C),
        "mpicxx" | "mpic++" | "mpiCC" => Some(&compiler::CXX),
        "mpifort" | "mpif90" | "mpif77" => Some(&compiler::FORTRAN),
        _ => None,
    }
}

fn hawser(arguments: &[OsString]) -> Result<ExitCode> {
    let words: Vec<_> = arguments.iter().map(|word| word.to_string_lossy()).collect();
    match words.join(" ").as_str() {
        "" | "help" | "-h" | "--help" => show(HELP),
        "-V" | "--version" => show(format!("Hawser {VERSION}\n")),
        "info" => info(),
        other => bail!("there is no command {other:?}; see hawser --help"),
    }
}

fn info() -> Result<ExitCode> {
    let mut text = format!("Hawser {VERSION} in {}\n", tree::Tree::locate()?.root().display());
    for setting in SETTINGS {
        let value = match std::env::var_os(setting.name) {
            Some(value) => {
                format!("{} (from the environment; the default is {})", value.display(), setting.default)
            }
            None => format!("{} (the default)", setting.default),
        };
        text += &format!("\n{}={value}\n    {}\n", setting.name, setting.help);
    }
    let shown = show(text);
    Settings::from_env()?;
    shown
}

/// Prints a command's whole answer. A reader that has seen enough is no error.
fn show(text: impl AsRef<[u8]>) -> Result<ExitCode> {
    match stdout().write_all(text.as_ref()) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(ExitCode::SUCCESS),
    }
}
