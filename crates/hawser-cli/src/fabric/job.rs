//! Runs a diagnostic job through `mpirun`, and hears what its first rank says.
//!
//! A job that falls silent is ended, so no host can hang the command.

use std::ffi::OsString;
use std::io::{BufRead, BufReader, IsTerminal, Read, Write, stderr, stdout};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use hawser_diagnose::printable;
use rustix::process::{Pid, Signal, kill_process};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::lockstep::Lockstep;
use super::{Options, perf, rail_tests, selftest};

/// Not for users: what each rank runs.
pub const RANK_COMMAND: &str = "fabric-rank";
/// Sets our lines apart from whatever a login script prints.
const MARK: &str = "hawser-fabric ";
/// Far longer than any one step takes.
pub const LONGEST_SILENCE: Duration = Duration::from_secs(90);
const TIME_TO_END: Duration = Duration::from_secs(5);
/// That of `mpirun`, after its `--timeout`.
const TIMEOUT_STATUS: i32 = 110;

#[derive(Serialize, Deserialize)]
pub enum RankTask {
    /// Only shows that the host can run a rank.
    Answer,
    Doctor {
        root: Option<String>,
        all_pairs: bool,
    },
    Perf {
        seconds: f64,
    },
    Adapters,
}

/// Bounds all the jobs of one command.
#[derive(Clone, Copy)]
pub struct TimeLimit {
    pub deadline: Instant,
    /// For any one job.
    pub each: Duration,
}

/// The error of a job that was ended for taking too long.
#[derive(Debug)]
pub struct Overdue(String);

impl std::fmt::Display for Overdue {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str(&self.0)
    }
}

impl std::error::Error for Overdue {}

#[derive(Serialize, Deserialize)]
enum OutputLine<T> {
    Progress(String),
    Done(T),
}

fn say(line: &OutputLine<impl Serialize>) -> Result<()> {
    Ok(writeln!(stdout(), "{MARK}{}", serde_json::to_string(line)?)?)
}

/// Reports progress. Only rank 0 calls it.
pub fn say_progress(text: String) -> Result<()> {
    say(&OutputLine::<()>::Progress(text))
}

pub fn be_rank(arguments: &[OsString]) -> Result<ExitCode> {
    let task = arguments.first().and_then(|task| serde_json::from_slice(task.as_encoded_bytes()).ok());
    let task = task.context("this command is only for hawser doctor, perf and selftest to run")?;
    let mut lockstep = Lockstep::join()?;
    fn conclude(result: Option<impl Serialize>) -> Result<()> {
        result.map_or(Ok(()), |result| say(&OutputLine::Done(result)))
    }
    let outcome = match task {
        RankTask::Answer => conclude(Some(())),
        RankTask::Doctor { root, all_pairs } => {
            rail_tests::run(&mut lockstep, root.as_deref(), all_pairs).and_then(conclude)
        }
        RankTask::Perf { seconds } => perf::measure(&mut lockstep, seconds).and_then(conclude),
        RankTask::Adapters => selftest::adapters::measure(&mut lockstep).and_then(conclude),
    };
    lockstep.leave(outcome)
}

/// What the first rank concluded, of a job of this program with one rank a host.
pub fn run<T: DeserializeOwned + Send>(
    options: &Options,
    hosts: &[String],
    task: &RankTask,
    patience: Duration,
) -> Result<T> {
    let arguments = [RANK_COMMAND.into(), serde_json::to_string(task)?.into()];
    let (result, complaint) =
        run_program(options, hosts, &["-N", "1"], &std::env::current_exe()?, &arguments, patience)?;
    // Such as a misspelt setting.
    complaint.lines().try_for_each(|line| writeln!(stderr(), "{}", printable(line)))?;
    Ok(result)
}

/// What the first rank concluded, and the job's standard error. `layout` has options for `mpirun`, and an error has
/// `mpirun`'s own words.
pub fn run_program<T: DeserializeOwned + Send>(
    options: &Options,
    hosts: &[String],
    layout: &[&str],
    program: &Path,
    arguments: &[OsString],
    patience: Duration,
) -> Result<(T, String)> {
    let mut command = Command::new(std::env::current_exe()?);
    command.arg0("mpirun").args(layout);
    let (began, mut deadline) = (Instant::now(), None);
    if let Some(limit) = options.limit {
        let seconds = limit.deadline.saturating_duration_since(began).min(limit.each).as_secs();
        ensure!(seconds > 0, Overdue("no time was left to start it".into()));
        // mpirun can say what the ranks wait for, so it gets the first chance to end the job.
        command
            .args(["--timeout", &seconds.to_string(), "--report-state-on-timeout"])
            .env("HAWSER_GRACE", "1");
        deadline = Some(began + Duration::from_secs(seconds) + TIME_TO_END);
    }
    hosts.iter().for_each(|host| _ = command.args(["-H", host]));
    if let Some(agent) = &options.agent {
        command.arg("--agent").arg(agent);
    }
    // The folder that the user is in may not exist elsewhere.
    command.args(["--wdir", "/"]).arg(program).args(arguments);
    let mut mpirun = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    let (output, mut errors) = mpirun.stdout.take().zip(mpirun.stderr.take()).expect("both are piped");
    let (sender, lines) = channel();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            let lines = BufReader::new(output).split(b'\n').map_while(Result::ok);
            let mut ours =
                lines.filter_map(|line| serde_json::from_slice(line.strip_prefix(MARK.as_bytes())?).ok());
            ours.try_for_each(|line: OutputLine<T>| sender.send(line).ok())
        });
        let complaint = scope.spawn(move || {
            let mut bytes = Vec::new();
            errors.read_to_end(&mut bytes).map(|_| bytes)
        });
        let (mut result, mut progress, mut last_step) = (None, ProgressLine::default(), None);
        let fell_silent = loop {
            let left = deadline.map_or(patience, |end| end.saturating_duration_since(Instant::now()));
            match lines.recv_timeout(left.min(patience)) {
                Ok(OutputLine::Progress(text)) => progress.show(last_step.insert(text)),
                Ok(OutputLine::Done(done)) => result = Some(done),
                Err(end) => break end == RecvTimeoutError::Timeout,
            }
        };
        drop(progress);
        if fell_silent {
            kill_process(Pid::from_child(&mpirun), Signal::TERM)?;
        }
        let (status, complaint) = (mpirun.wait()?, complaint.join().expect("reading does not panic")?);
        let complaint = String::from_utf8_lossy(&complaint);
        match (result, complaint.trim().trim_start_matches("hawser: ")) {
            (Some(result), _) if status.success() => Ok((result, complaint.to_string())),
            (_, words) if fell_silent || deadline.is_some() && status.code() == Some(TIMEOUT_STATUS) => {
                let step = last_step.map_or(String::new(), |step| format!("; the last step was: {step}"));
                let seconds = began.elapsed().as_secs();
                bail!(Overdue(format!("no result after {seconds} s{step}\n{words}").trim_end().into()))
            }
            (_, "") => bail!("mpirun ended with {status}, and no result"),
            (_, words) => bail!("{words}"),
        }
    })
}

/// One line on a terminal, wiped at the end. A log or a pipe gets nothing.
#[derive(Default)]
struct ProgressLine {
    is_shown: bool,
}

impl ProgressLine {
    fn show(&mut self, text: &str) {
        if stderr().is_terminal() {
            self.is_shown = true;
            _ = write!(stderr(), "\r\x1b[Khawser: {}", printable(text));
        }
    }
}

impl Drop for ProgressLine {
    fn drop(&mut self) {
        if self.is_shown {
            _ = write!(stderr(), "\r\x1b[K");
        }
    }
}
