//! Runs a command under a deadline. Every process that it starts carries a mark in its environment, so a
//! test can ask what is left, and nothing outlives a test that fails.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{Seek, Write};
use std::os::unix::fs::FileExt;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

const DEFAULT_DEADLINE: Duration = Duration::from_secs(60);
const MARK_VARIABLE: &str = "TEST_JOB_MARK";

/// Our `mpirun`, for `ranks` ranks however few CPUs there are. Add the program with [`Job::arg`].
pub fn mpirun(ranks: u32) -> Job {
    tool("mpirun").args(["--oversubscribe", "-n", &ranks.to_string()])
}

/// A command in the tree's `bin`.
pub fn tool(name: &str) -> Job {
    Job::new(crate::prefix().join("bin").join(name))
}

#[must_use]
pub struct Job {
    command: Command,
    deadline: Duration,
}

impl Job {
    /// Starts from our own environment, less what cargo or the developer may have set that steers Hawser.
    pub fn new(program: impl AsRef<OsStr>) -> Job {
        let mut command = Command::new(program);
        command.stdin(Stdio::null()).env_remove("LD_LIBRARY_PATH");
        for (name, _) in
            std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"HAWSER_"))
        {
            command.env_remove(name);
        }
        Job { command, deadline: DEFAULT_DEADLINE }
    }

    pub fn arg(self, argument: impl AsRef<OsStr>) -> Job {
        self.args([argument])
    }

    pub fn args(mut self, arguments: impl IntoIterator<Item: AsRef<OsStr>>) -> Job {
        self.command.args(arguments);
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Job {
        self.command.env(name, value);
        self
    }

    pub fn directory(mut self, directory: impl AsRef<Path>) -> Job {
        self.command.current_dir(directory);
        self
    }

    pub fn input(self, bytes: impl AsRef<[u8]>) -> Job {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(bytes.as_ref()).unwrap();
        file.rewind().unwrap();
        self.stdin(file)
    }

    pub fn stdin(mut self, stdin: impl Into<Stdio>) -> Job {
        self.command.stdin(stdin);
        self
    }

    /// In place of a minute.
    pub fn deadline(self, seconds: u64) -> Job {
        Job { deadline: Duration::from_secs(seconds), ..self }
    }

    #[track_caller]
    pub fn run(self) -> Outcome {
        self.start().wait()
    }

    #[track_caller]
    pub fn start(mut self) -> Running {
        static JOBS: AtomicU32 = AtomicU32::new(0);
        // Relaxed: the number only has to be unique.
        let mark = format!("{}.{}", std::process::id(), JOBS.fetch_add(1, Ordering::Relaxed));
        let (stdout, stderr) = (tempfile::tempfile().unwrap(), tempfile::tempfile().unwrap());
        self.command
            .env(MARK_VARIABLE, &mark)
            .stdout(stdout.try_clone().unwrap())
            .stderr(stderr.try_clone().unwrap());
        let description = format!("{:?}", self.command);
        let child = self.command.spawn().unwrap_or_else(|error| panic!("cannot run {description}: {error}"));
        Running { child, description, mark, stdout, stderr, started: Instant::now(), deadline: self.deadline }
    }
}

/// Dropping it kills whatever is left of the job.
pub struct Running {
    child: Child,
    description: String,
    mark: String,
    stdout: File,
    stderr: File,
    started: Instant,
    deadline: Duration,
}

impl Running {
    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(self.pid(), signal).unwrap();
    }

    /// What has been printed so far.
    pub fn stdout(&self) -> String {
        contents(&self.stdout)
    }

    pub fn stderr(&self) -> String {
        contents(&self.stderr)
    }

    /// Waits until `text` has been printed `times` times.
    #[track_caller]
    pub fn expect(&self, text: &str, times: usize) {
        let seen = wait_until(self.deadline, || self.stdout().matches(text).count() >= times);
        assert!(seen, "{text:?} was not printed {times} times by {}", self.transcript());
    }

    /// Waits until `text` has been printed, but fails at once if the command ends first.
    #[track_caller]
    pub fn expect_while_running(&mut self, text: &str) {
        wait_until(self.deadline, || {
            self.child.try_wait().unwrap().is_some() || self.stdout().contains(text)
        });
        assert!(self.stdout().contains(text), "{text:?} was not printed by {}", self.transcript());
    }

    /// The job's live processes.
    pub fn processes(&self) -> Vec<Pid> {
        let mark = format!("{MARK_VARIABLE}={}", self.mark);
        let marked = |entry: fs::DirEntry| {
            let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
            let environment = fs::read(entry.path().join("environ")).ok()?;
            environment.split(|byte| *byte == 0).any(|variable| variable == mark.as_bytes()).then_some(pid)
        };
        fs::read_dir("/proc").unwrap().flatten().filter_map(marked).collect()
    }

    #[track_caller]
    pub fn wait(&mut self) -> Outcome {
        let left = self.deadline.saturating_sub(self.started.elapsed());
        let ended = wait_until(left, || self.child.try_wait().unwrap().is_some());
        assert!(ended, "the deadline of {:?} passed for {}", self.deadline, self.transcript());
        let status = self.child.wait().unwrap();
        Outcome {
            status: status.code().or(status.signal().map(|signal| 128 + signal)).unwrap(),
            elapsed: self.started.elapsed(),
            stdout: self.stdout(),
            stderr: contents(&self.stderr),
            survivors: self.processes().len(),
            transcript: self.transcript(),
        }
    }

    /// For a launcher that does not wait for the last of its processes: they get a while to end too.
    #[track_caller]
    pub fn wait_for_all(&mut self) -> Outcome {
        self.wait();
        wait_until(Duration::from_secs(20), || self.processes().is_empty());
        self.wait()
    }

    fn transcript(&self) -> String {
        let tail = |file| {
            let text = contents(file);
            text[text.floor_char_boundary(text.len().saturating_sub(4000))..].to_owned()
        };
        format!("{}\n--- stdout\n{}--- stderr\n{}", self.description, tail(&self.stdout), tail(&self.stderr))
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        for pid in self.processes() {
            _ = kill_process(pid, Signal::KILL);
        }
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

pub struct Outcome {
    /// As a shell gives it: 128 plus the number of a fatal signal.
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
    pub elapsed: Duration,
    /// How many of the job's processes outlived the command.
    pub survivors: usize,
    /// The command and the end of its output, for the message of an assertion.
    pub transcript: String,
}

impl Outcome {
    /// Asserts status 0 with no process left, and returns the standard output.
    #[track_caller]
    pub fn succeeded(&self) -> &str {
        assert_eq!((self.status, self.survivors), (0, 0), "status and survivors of {}", self.transcript);
        &self.stdout
    }

    /// The same, and also asserts that standard error is empty.
    #[track_caller]
    pub fn healthy(&self) -> &str {
        let stdout = self.succeeded();
        assert!(self.stderr.is_empty(), "a healthy job is silent, unlike {}", self.transcript);
        stdout
    }

    /// The output of a [`Outcome::healthy`] job, in an order that does not depend on timing.
    #[track_caller]
    pub fn sorted_lines(&self) -> Vec<&str> {
        let mut lines: Vec<&str> = self.healthy().lines().collect();
        lines.sort_unstable();
        lines
    }

    /// Asserts `status`, no process left, and exactly one message of ours, which holds all of `words`.
    #[track_caller]
    pub fn failed(&self, status: i32, words: &[&str]) {
        assert_eq!((self.status, self.survivors), (status, 0), "status and survivors of {}", self.transcript);
        let messages: Vec<&str> = self.stderr.split("hawser: ").skip(1).collect();
        assert_eq!(messages.len(), 1, "messages from {}", self.transcript);
        for word in words {
            assert!(messages[0].contains(word), "{word:?} is not in the message from {}", self.transcript);
        }
    }
}

/// Whether `condition` came true within `limit`.
pub fn wait_until(limit: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let started = Instant::now();
    while !condition() {
        if started.elapsed() > limit {
            return false;
        }
        std::thread::sleep(
            (started.elapsed() / 10).clamp(Duration::from_millis(1), Duration::from_millis(50)),
        );
    }
    true
}

/// Leaves the file's offset alone, since the job shares it.
fn contents(file: &File) -> String {
    let mut bytes = vec![0; file.metadata().unwrap().len() as usize];
    file.read_exact_at(&mut bytes, 0).unwrap();
    String::from_utf8_lossy(&bytes).into_owned()
}
