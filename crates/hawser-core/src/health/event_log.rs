//! The site's log of link events (`HAWSER_EVENT_LOG`). A host's first rank writes what that host has seen, so a
//! record does not have to cross the network that has just failed.
//!
//! A thread of its own does the writing, since a shared file system may hang with the same fault.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::net::UnixDatagram;
use std::sync::mpsc::{Sender, channel};
use std::time::{Duration, Instant, SystemTime};

use hawser_boot::EventSink;
use hawser_net::PathEvent;
use hawser_records::event::{self, Change, LinkEvent};
use hawser_sys::process::tell_user;
use hawser_sys::thread::{JoinHandle, spawn_small};

/// A link that flaps for a week must not fill the site's disk.
const MAX_WRITTEN: usize = 10_000;
const MAX_KEPT: usize = 200;
/// How long the end of the job waits for records that have yet to be written.
const LONGEST_FLUSH: Duration = Duration::from_secs(2);
/// Facility `user`, severity `warning`.
const SYSLOG_PRIORITY: u8 = 12;

#[derive(Default)]
pub(crate) struct EventLog {
    sink: EventSink,
    job: u64,
    count: usize,
    /// The first few, for a profile.
    pub kept: Vec<LinkEvent>,
    /// Started by the first event.
    writer: Option<(Sender<LinkEvent>, JoinHandle<()>)>,
}

impl EventLog {
    pub fn new(sink: EventSink, job: u64) -> Self {
        Self { sink, job, count: 0, kept: Vec::new(), writer: None }
    }

    pub fn add(&mut self, host: &str, far_host: &str, change: &PathEvent) {
        let (event, port, moved_to, cause) = match change {
            PathEvent::FailedOver { from, cause, to } => (Change::FailedOver, from, &to[..], &cause[..]),
            PathEvent::FailedBack { to } => (Change::FailedBack, to, "", ""),
            PathEvent::Unreachable { from, cause, .. } => (Change::Unreachable, from, "", &cause[..]),
            PathEvent::Damaged { over } => (Change::Damaged, over, "", hawser_proto::checksum::DAMAGED),
        };
        let batch_job =
            hawser_boot::status::BATCH_JOB_VARIABLES.iter().find_map(|name| std::env::var(name).ok());
        let record = LinkEvent {
            hawser: Default::default(),
            version: event::VERSION,
            time: event::stamp(SystemTime::now()),
            job: format!("{:016x}", self.job),
            batch_job: batch_job.unwrap_or_default(),
            event,
            host: host.into(),
            port: port.clone(),
            far_host: far_host.into(),
            moved_to: moved_to.into(),
            cause: cause.into(),
        };
        self.count += 1;
        self.kept.extend((self.count <= MAX_KEPT).then(|| record.clone()));
        if self.count == 1 && self.sink != EventSink::None {
            let ((sender, records), sink) = (channel(), self.sink.clone());
            let thread = spawn_small("hawser-events", move || {
                if let Err(error) = records.iter().try_for_each(|record| write(&sink, &record)) {
                    tell_user(&format!(
                        "hawser: cannot log link events to {sink} (HAWSER_EVENT_LOG): {error}\n"
                    ));
                }
            });
            self.writer = thread.ok().map(|thread| (sender, thread));
        }
        if let Some((sender, _)) = self.writer.as_ref().filter(|_| self.count <= MAX_WRITTEN) {
            // A writer that has failed has said so.
            _ = sender.send(record);
        }
    }
}

fn write(sink: &EventSink, record: &LinkEvent) -> io::Result<()> {
    match sink {
        EventSink::None => Ok(()),
        // A file for each job and host needs no lock, and no right to another user's file.
        EventSink::Folder(folder) => {
            let name = format!("{}-{}.jsonl", record.job, record.host.replace('/', "_"));
            let mut file = File::options().append(true).create(true).open(folder.join(name))?;
            file.write_all((record.to_json() + "\n").as_bytes())
        }
        // The C library's syslog() has one name and facility for the whole process, which are the program's.
        EventSink::Syslog(socket) => {
            let line = format!("<{SYSLOG_PRIORITY}>hawser[{}]: {}", std::process::id(), record.to_json());
            UnixDatagram::unbound()?.send_to(line.as_bytes(), socket).map(drop)
        }
    }
}

impl Drop for EventLog {
    fn drop(&mut self) {
        let Some((sender, thread)) = self.writer.take() else { return };
        drop(sender);
        let deadline = Instant::now() + LONGEST_FLUSH;
        while !thread.is_finished() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}
