//! The thread that writes `mpirun`'s output, so that a reader who stalls never delays the handling of a
//! failure or a signal. It reports what it has written, which lets the daemons read more.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::{Duration, Instant};

use rustix::io::Errno;

use super::lines::Lines;
use super::output_format::OutputFormatter;
use crate::control::{OutputSource, OutputStream};
use crate::poller::Poller;

/// How long other output waits, in all, for an unfinished line.
const LINE_PATIENCE: Duration = Duration::from_secs(1);

enum PrintCommand {
    Print(OutputSource, Vec<u8>),
    Say(String),
    Decorate(Box<OutputFormatter>),
    /// Print all that is waiting, then this last message, and stop.
    Finish(Option<String>),
}

pub enum Progress {
    Printed(OutputSource, usize),
    ReaderGone,
    /// A write has failed, and the user has been told.
    OutputLost,
    Finished,
}

pub struct Printer {
    tasks: Sender<PrintCommand>,
    progress: Receiver<Progress>,
    bell: UnixStream,
}

impl Printer {
    pub fn start() -> io::Result<Printer> {
        let (tasks, inbox) = channel();
        let (reports, progress) = channel();
        let (bell, bell_push) = UnixStream::pair()?;
        bell.set_nonblocking(true)?;
        bell_push.set_nonblocking(true)?;
        let writer = Writer {
            reports,
            bell_push,
            formatter: OutputFormatter::default(),
            has_failed: false,
            stderr_mid_line: false,
        };
        std::thread::Builder::new().spawn(move || writer.run(&inbox))?;
        Ok(Printer { tasks, progress, bell })
    }

    pub fn print(&self, source: OutputSource, bytes: Vec<u8>) {
        _ = self.tasks.send(PrintCommand::Print(source, bytes));
    }

    pub fn decorate(&self, formatter: OutputFormatter) {
        _ = self.tasks.send(PrintCommand::Decorate(formatter.into()));
    }

    /// Prints a message of our own.
    pub fn say(&self, message: String) {
        _ = self.tasks.send(PrintCommand::Say(message));
    }

    pub fn finish(&self, message: Option<String>) {
        _ = self.tasks.send(PrintCommand::Finish(message));
    }

    /// A descriptor that becomes readable when there is progress to collect.
    pub fn bell(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }

    pub fn progress(&self) -> Vec<Progress> {
        _ = (&self.bell).read(&mut [0; 1024]);
        self.progress.try_iter().collect()
    }
}

struct Writer {
    reports: Sender<Progress>,
    bell_push: UnixStream,
    formatter: OutputFormatter,
    has_failed: bool,
    stderr_mid_line: bool,
}

impl Writer {
    fn run(mut self, tasks: &Receiver<PrintCommand>) {
        let mut lines = Lines::default();
        // Time spent writing is not counted: a slow reader is no reason to break a line.
        let mut patience = LINE_PATIENCE;
        let last_message = loop {
            let waiting_since = Instant::now();
            let task = tasks.recv_timeout(if lines.is_held_up() { patience } else { Duration::MAX });
            patience = patience.saturating_sub(waiting_since.elapsed());
            let was_held_up = lines.is_held_up();
            match task {
                Ok(PrintCommand::Print(source, bytes)) => {
                    self.formatter.store(source, &bytes).unwrap_or_else(|error| self.lose_output(&error));
                    lines.add(source, &bytes);
                }
                Ok(PrintCommand::Decorate(formatter)) => self.formatter = *formatter,
                Ok(PrintCommand::Say(message)) => self.say(&message),
                Ok(PrintCommand::Finish(message)) => break message,
                Err(RecvTimeoutError::Timeout) => lines.give_way(),
                Err(RecvTimeoutError::Disconnected) => return,
            }
            if self.print(&mut lines) || !was_held_up {
                patience = LINE_PATIENCE;
            }
        };
        while lines.is_held_up() {
            lines.give_way();
            self.print(&mut lines);
        }
        if let Some(message) = last_message {
            self.say(&message);
        }
        self.report(Progress::Finished);
    }

    /// Returns whether a line was completed.
    fn print(&mut self, lines: &mut Lines) -> bool {
        let mut completed = false;
        while let Some((source, bytes)) = lines.take() {
            if !bytes.is_empty() {
                completed |= bytes.ends_with(b"\n");
                let (length, text) = (bytes.len(), self.formatter.decorate(source, bytes));
                match text {
                    Ok(text) if text.is_empty() => {}
                    Ok(text) => self.write(source.stream, &text),
                    Err(error) => self.lose_output(&error),
                }
                self.report(Progress::Printed(source, length));
            }
        }
        completed
    }

    fn say(&mut self, message: &str) {
        let fresh_line = if self.stderr_mid_line { "\n" } else { "" };
        self.write(OutputStream::Stderr, format!("{fresh_line}hawser: {message}\n").as_bytes());
    }

    fn write(&mut self, stream: OutputStream, bytes: &[u8]) {
        let fd = match stream {
            OutputStream::Stdout => rustix::stdio::stdout(),
            OutputStream::Stderr => {
                self.stderr_mid_line = !bytes.ends_with(b"\n");
                rustix::stdio::stderr()
            }
        };
        match write_all(fd, bytes) {
            Ok(()) => {}
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => self.report(Progress::ReaderGone),
            Err(error) => self.lose_output(&error),
        }
    }

    fn lose_output(&mut self, error: &io::Error) {
        if !std::mem::replace(&mut self.has_failed, true) {
            self.report(Progress::OutputLost);
            self.say(&format!("some of the job's output is lost: {error}"));
        }
    }

    fn report(&mut self, progress: Progress) {
        _ = self.reports.send(progress);
        // If the socket is full, the main loop will wake anyway.
        _ = self.bell_push.write(&[0]);
    }
}

fn write_all(fd: BorrowedFd<'_>, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match rustix::io::write(fd, bytes) {
            Ok(written) => bytes = &bytes[written..],
            // Another program that shares the descriptor has made it non-blocking.
            Err(Errno::AGAIN) => {
                let mut poller = Poller::new();
                poller.writable(fd, ());
                poller.wait()?;
            }
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}
