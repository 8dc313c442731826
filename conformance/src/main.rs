//! Runs the lines of MPICH's test suite, and compares the outcome with the exceptions that the docs list.

mod build;
mod exceptions;
mod run;
mod testlist;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Mutex;

use anyhow::{Result, ensure};
use clap::Parser;

use build::Builder;
use exceptions::{Exception, Exceptions};
use testlist::Line;

#[derive(Parser)]
#[command(about)]
pub struct Options {
    /// The suite's `test/mpi` folder.
    #[arg(long, default_value = "build/suites/mpich")]
    suite: PathBuf,
    /// Where programs are built, and kept for the next run.
    #[arg(long, default_value = "build/conformance")]
    work: PathBuf,
    /// The folder of Hawser's commands.
    #[arg(long, default_value = "build/prefix/bin")]
    bin: PathBuf,
    /// The ABI to build for. Some programs keep handles in ints, or expect MPICH's way with mistakes.
    #[arg(long, default_value = "mpich")]
    abi: String,
    /// Run Debian's MPICH in place of Hawser, with no exceptions.
    #[arg(long)]
    peer: bool,
    /// Run them under `mpirun --check`, which must raise only the alarms that its docs list.
    #[arg(long, conflicts_with = "peer")]
    check: bool,
    /// Run only every Nth program, leaving out those that ask for more time or memory than usual.
    #[arg(long)]
    every: Option<NonZeroUsize>,
    /// How many programs to build and run at once.
    #[arg(long, default_value = "2")]
    jobs: NonZeroUsize,
    /// Run only the programs whose paths start so, such as `coll/` or `f08/rma/winnamef08`.
    only: Vec<String>,
}

#[derive(Default)]
struct Tally {
    passed: usize,
    failed: usize,
    left_out: usize,
    /// Outcomes that the docs do not list.
    surprises: usize,
}

fn try_program(lines: &[Line], builder: &Builder, exception: Option<Exception>, tally: &Mutex<Tally>) {
    let tally = || tally.lock().expect("no worker panics");
    if exception == Some(Exception::LeftOut) {
        tally().left_out += lines.len();
        return;
    }
    let built = builder.program(&lines[0]).map_err(|failure| format!("{failure:#}"));
    for line in lines {
        let outcome = built.clone().and_then(|folder| run::line(line, &folder, builder.launcher()));
        let mut tally = tally();
        *(if outcome.is_ok() { &mut tally.passed } else { &mut tally.failed }) += 1;
        match (outcome, exception) {
            (Err(cause), None) => println!("FAILED {line}\n{cause}"),
            (Ok(()), Some(Exception::Fails)) => println!("PASSED {line}, which the docs list as failing"),
            _ => continue,
        }
        tally.surprises += 1;
    }
}

fn main() -> Result<ExitCode> {
    let options = Options::parse();
    let exceptions =
        if options.peer { Exceptions::default() } else { Exceptions::of_the_docs(options.check) };
    let mut lines = testlist::read(&options.suite)?;
    lines.retain(|line| {
        options.only.is_empty() || options.only.iter().any(|start| line.path().starts_with(start))
    });
    lines.retain(|line| options.every.is_none() || !line.is_heavy());
    let xfail = lines.extract_if(.., |line| line.is_excused()).count();
    ensure!(!lines.is_empty(), "no line of the suite is chosen");
    lines.sort_by_key(Line::path);
    let programs = lines.chunk_by(|a, b| a.path() == b.path()).step_by(options.every.map_or(1, usize::from));
    let (programs, builder, tally) = (Mutex::new(programs), Builder::new(&options)?, Mutex::default());
    let next = || programs.lock().expect("no worker panics").next();
    std::thread::scope(|scope| {
        for _ in 0..options.jobs.get() {
            scope.spawn(|| {
                while let Some(lines) = next() {
                    try_program(lines, &builder, exceptions.of(&lines[0].path()), &tally);
                }
            });
        }
    });
    let Tally { passed, failed, left_out, surprises } = tally.into_inner().expect("no worker panics");
    println!(
        "MPICH's suite: {passed} of {} lines passed ({:.1} %); {left_out} left out, and {xfail} marked xfail",
        passed + failed,
        100.0 * passed as f64 / (passed + failed) as f64
    );
    Ok(if surprises == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
