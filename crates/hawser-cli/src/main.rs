//! One binary, which acts by the name that it is called: `mpirun`, the node daemon `hawserd`, the compiler wrappers and
//! `hawser`.
//!
//! A job is one `mpirun` and a daemon on each host:
//!
//! ```text
//! mpirun ──control link──▶ hawserd ──Unix socket──▶ rank   (hawser_boot::wire)
//!          (ssh, or TCP)           ──PMI-1────────▶ rank on another MPI
//! ```
//!
//! 1. [`mpirun`] parses its options, picks the hosts, and starts the daemons through an *agent*: ssh, or the batch
//!    system's command.
//! 2. Each [`daemon`] reports its [`topology`]. `mpirun` maps, ranks and binds the processes, and sends each daemon a
//!    `Launch`.
//! 3. The daemons start the ranks, and forward their output, their key-value requests and their exits. `mpirun` keeps
//!    the
//!    key-value store, and decides when and how the job ends.
//!
//! [`control`] has the messages between the two, and [`control_link`] carries them through network faults. Both
//! processes are event loops on one thread, around a [`poller`].
//!
//! The other commands stand alone: [`compiler`] is the wrappers, [`fabric`] is `devices`, `doctor`, `perf` and
//! `selftest`, and [`explain`], [`inspect`], [`profile`], [`events`], [`info`] and [`shell`] are the rest of `hawser`.
//!
//! A *peer* here is another MPI, Open MPI or MPICH, and the *swap* is putting its binaries on Hawser.

#![forbid(unsafe_code)]

mod backtrace;
mod binary;
mod compiler;
mod contact_info;
mod control;
mod control_link;
mod daemon;
mod events;
mod explain;
mod fabric;
mod framed;
mod info;
mod inspect;
mod manual;
mod mpirun;
mod poller;
mod profile;
mod report;
mod script;
mod setup;
mod shell;
mod source_line;
mod step_variables;
mod symbols;
mod topology;
mod tree;
mod tunnel;
mod variables;

use std::ffi::OsString;
use std::io::{Write, stderr, stdout};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, bail};

const VERSION: &str = env!("CARGO_PKG_VERSION");

const HELP: &str = "\
Hawser is an MPI runtime for RDMA clusters.

Usage: hawser COMMAND

  selftest    Check that jobs work on these hosts, and how fast: hawser selftest [HOST...]
  devices     List this host's RDMA ports, and which of them Hawser would use
  doctor      Check hosts and test every rail between them: hawser doctor [HOST...]
  perf        Measure latency and bandwidth between two hosts: hawser perf A B
  env         Print what puts a shell on Hawser: eval \"$(hawser env)\"; or --csh, --module, --abi=NAME
  explain     Say what went wrong in a log of any MPI, UCX, NCCL, Slurm or fabric tool
  inspect     Show what the ranks of a running job are doing, and whom they wait for: inspect [--json] [JOB]
  report      Say why a job was slow, from the profile of mpirun --profile DIR: report DIR
  events      Rank ports and hosts by their link faults across jobs: events [PATH...]
  info        Show every setting, its value and where that is from
  setup       After cargo install, put mpirun and the libraries in a folder: setup DIR
  --version   Show the version
  --help      Show this text

Start jobs with mpirun (see mpirun --help), and build programs with mpicc, mpicxx or mpifort.
";

fn main() -> ExitCode {
    hawser_sys::signals::keep_exit_statuses();
    let mut words = std::env::args_os();
    let called = PathBuf::from(words.next().unwrap_or_default());
    let arguments: Vec<OsString> = words.collect();
    let outcome = match called.file_name().and_then(|name| name.to_str()) {
        Some("mpirun" | "mpiexec" | "orterun") => mpirun::main(arguments),
        Some("hawserd") if arguments == [mpirun::slurm_signals::ROLE] => mpirun::slurm_signals::forwarder(),
        Some("hawserd") => daemon::main(&arguments),
        Some("ompi_info") => info::like_open_mpi(&arguments),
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
    let words: Vec<_> = arguments.iter().map(|word| word.to_string_lossy().into_owned()).collect();
    match words.join(" ").as_str() {
        "" | "help" | "-h" | "--help" => show(HELP),
        "-V" | "--version" => show(format!("Hawser {VERSION}\n")),
        _ if matches!(&*words[0], "env" | "info" | "inspect" | "setup")
            && words[1..].iter().any(|word| word == "--help" || word == "-h") =>
        {
            let is_its_line = |line: &&str| line.split_whitespace().next() == Some(&words[0]);
            show(format!("hawser {}\n", HELP.lines().find(is_its_line).unwrap_or_default().trim()))
        }
        "info" => info::settings(),
        _ if words[0] == "explain" => Ok(explain::main(&arguments[1..])),
        _ if words[0] == "check-link" => compiler::mixed_link::check_for_linker(&arguments[1..]),
        _ if words[0] == "backtrace" => backtrace::main(&words[1..]),
        _ if words[0] == "source-line" => source_line::main(&words[1..]),
        _ if words[0] == "variables" => variables::main(&words[1..]),
        _ if words[0] == "inspect" => diagnosed(inspect::main(&words[1..])),
        _ if words[0] == "report" => diagnosed(profile::main(&arguments[1..])),
        _ if words[0] == "events" => diagnosed(events::main(&arguments[1..])),
        _ if fabric::COMMANDS.contains(&&*words[0]) => Ok(fabric::main(&words[0], &arguments[1..])),
        _ if words[0] == "setup" => setup::main(&arguments[1..]),
        _ if words[0] == "manual" => manual::main(&words[1..].join(" ")),
        _ if words[0] == "env" => shell::main(&words[1..]),
        other => bail!("there is no command {other:?}; see hawser --help"),
    }
}

/// A diagnostic command that fails has status 2, since 1 means findings.
fn diagnosed(outcome: Result<ExitCode>) -> Result<ExitCode> {
    outcome.or_else(|error| {
        let text = format!("{error:#}");
        let lines = Vec::from_iter(text.lines().map(hawser_diagnose::printable));
        _ = writeln!(stderr(), "hawser: {}", lines.join("\n"));
        Ok(hawser_diagnose::Status::Failed.into())
    })
}

/// Tools look here for a vendor's name, to learn which options to pass.
fn version_for_tools(command: &str) -> String {
    format!("{command} (Hawser) {VERSION}\nHawser takes the options of Open MPI, and runs its binaries.\n")
}

/// Prints a command's whole answer. A reader that has seen enough is no error.
fn show(text: impl AsRef<[u8]>) -> Result<ExitCode> {
    match stdout().write_all(text.as_ref()) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(ExitCode::SUCCESS),
    }
}
