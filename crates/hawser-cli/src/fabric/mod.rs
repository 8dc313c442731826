//! `hawser devices`, `doctor`, `perf` and `selftest`: what is wrong with the hosts and the links between them.
//!
//! The last three run a job of this same program, one rank a host, so they see what a job sees. Its ranks only
//! measure (`host`, `rail_tests`, `perf`); the command that started them judges (`checks`, `localize`).

mod checks;
mod devices;
mod doctor;
mod host;
mod job;
mod localize;
mod lockstep;
mod perf;
mod plot;
mod rail_tests;
mod selftest;
mod sysfs;

use std::ffi::OsString;
use std::io::{Write, stderr};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use hawser_diagnose::{Status, printable};
use lexopt::prelude::*;

pub const COMMANDS: [&str; 5] = ["devices", "doctor", "perf", "selftest", job::RANK_COMMAND];

const HELP: &str = "\
Usage: hawser devices [--root DIR]
       hawser doctor [HOST...] [--hostfile FILE] [--agent CMD] [--all-pairs] [--root DIR]
       hawser perf A B [--agent CMD] [--seconds N] [--svg FILE]

devices lists this host's RDMA ports, and says which of them Hawser would use.
doctor checks the hosts (or the allocation's, or this one), and tests every rail between them.
perf measures latency and bandwidth between two hosts, on the path that a job would take.

  --json            Print JSON
  --hostfile FILE   Check the hosts in FILE
  --agent CMD       Reach hosts by CMD HOST COMMAND, not ssh or srun
  --all-pairs       Test each host with every other, not with four
  --root DIR        Judge the copy of /sys and /dev in DIR, and open no device; {host} stands for the host's name
  --seconds N       Measure for about this long (8)
  --svg FILE        Also write a plot

The exit status is 0 when healthy, 1 with findings, and 2 if the command itself failed.
";

pub const SELFTEST_HELP: &str = "\
Usage: hawser selftest [HOST...] [OPTION...]

Checks that MPI jobs work on the hosts (or the allocation's, or this one), in under two minutes. It needs no compiler and no root.
It tests every rail, messages, collectives, one-sided calls, files, GPU buffers, and a failover within its own job.
It prints what the adapters grant, the speeds and a verdict, fit to paste into a bug report.

  --dir DIR             Also check MPI-IO, on a file that it makes and removes in DIR, which the hosts must share
  --json                Print JSON
  --ranks-per-host N    Run so many ranks on each host (2)
  --time-limit SECONDS  Give up after this long (110), and on any one job after a third of it
  --hostfile FILE       Check the hosts in FILE
  --agent CMD           Reach hosts by CMD HOST COMMAND, not ssh or srun

The exit status is 0 if all passed, 1 if a check failed or warned, and 2 if the command itself failed.
";

const MOST_SECONDS: f64 = 600.0;

#[derive(Default)]
struct Options {
    json: bool,
    hosts: Vec<String>,
    host_files: Vec<PathBuf>,
    agent: Option<OsString>,
    all_pairs: bool,
    root: Option<String>,
    seconds: Option<f64>,
    svg: Option<PathBuf>,
    folder: Option<PathBuf>,
    ranks_per_host: Option<u32>,
    time_limit: Option<Duration>,
    /// Set by the command, once its clock runs.
    limit: Option<job::TimeLimit>,
}

/// `command` is one of [`COMMANDS`].
pub fn main(command: &str, arguments: &[OsString]) -> ExitCode {
    let run = || match command {
        job::RANK_COMMAND => job::be_rank(arguments),
        _ => match (
            command,
            parse(command, arguments).map_err(|error| anyhow!("{error}; see hawser {command} --help"))?,
        ) {
            ("selftest", None) => crate::show(SELFTEST_HELP),
            ("selftest", Some(options)) => selftest::main(options),
            (_, None) => crate::show(HELP),
            ("devices", Some(options)) => devices::main(&options),
            ("doctor", Some(options)) => doctor::main(&options),
            (_, Some(options)) => perf::main(&options),
        },
    };
    run().unwrap_or_else(|error| {
        let text = Vec::from_iter(format!("{error:#}").lines().map(|line| printable(line).into_owned()));
        _ = writeln!(stderr(), "hawser: {}", text.join("\n"));
        Status::Failed.into()
    })
}

/// `None` if help is wanted.
fn parse(command: &str, arguments: &[OsString]) -> Result<Option<Options>> {
    let (mut parser, mut options) = (lexopt::Parser::from_args(arguments), Options::default());
    while let Some(argument) = parser.next()? {
        match (command, &argument) {
            (_, Short('h') | Long("help")) => return Ok(None),
            (_, Long("json")) => options.json = true,
            ("devices" | "doctor", Long("root")) => {
                options.root = Some(std::path::absolute(parser.value()?)?.into_os_string().string()?);
            }
            ("doctor" | "perf" | "selftest", Value(host)) => options.hosts.push(host.clone().string()?),
            ("doctor" | "perf" | "selftest", Long("agent")) => options.agent = Some(parser.value()?),
            ("doctor" | "selftest", Long("hostfile")) => options.host_files.push(parser.value()?.into()),
            ("doctor", Long("all-pairs")) => options.all_pairs = true,
            ("perf", Long("svg")) => options.svg = Some(parser.value()?.into()),
            ("perf", Long("seconds")) => {
                let seconds = parser.value()?.parse()?;
                ensure!(
                    seconds > 0.0 && seconds <= MOST_SECONDS,
                    "--seconds takes more than 0 and at most {MOST_SECONDS}"
                );
                options.seconds = Some(seconds);
            }
            ("selftest", Long("dir")) => options.folder = Some(std::path::absolute(parser.value()?)?),
            ("selftest", Long("ranks-per-host")) => {
                options.ranks_per_host = Some(parser.value()?.parse()?);
                ensure!(options.ranks_per_host > Some(0), "--ranks-per-host takes at least 1");
            }
            ("selftest", Long("time-limit")) => {
                let seconds: u32 = parser.value()?.parse()?;
                ensure!(seconds > 0, "--time-limit takes at least 1");
                options.time_limit = Some(Duration::from_secs(seconds.into()));
            }
            _ => return Err(argument.unexpected().into()),
        }
    }
    Ok(Some(options))
}

/// Lines up the cells of `rows`.
fn table(rows: impl IntoIterator<Item = Vec<String>>) -> Result<Vec<u8>> {
    let mut table = tabwriter::TabWriter::new(Vec::new());
    rows.into_iter().try_for_each(|row| writeln!(table, "{}", row.join("\t")))?;
    let padded = String::from_utf8(table.into_inner()?)?;
    Ok(padded.lines().flat_map(|line| line.trim_end().bytes().chain(*b"\n")).collect())
}

fn strings<const N: usize>(texts: [&str; N]) -> Vec<String> {
    texts.map(String::from).into()
}
