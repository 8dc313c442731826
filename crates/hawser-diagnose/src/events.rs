//! Ranks ports and hosts by their faults in event logs.
//!
//! Both ends of a failed link report it, each under its own port, and neither knows whose fault it was. The counts
//! tell: a bad port fails with every host that it talks to, in job after job, while each of those sees it seldom.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write as _;
use std::io::{self, BufRead, Read};
use std::time::SystemTime;

use hawser_records::Unreadable;
use hawser_records::event::{self, LinkEvent};
use serde::Serialize;

use crate::printable;
use crate::table::aligned;

/// Longer lines are read in pieces, so that a file with no line ends does not fill memory.
const LONGEST_LINE: u64 = 1 << 16;
/// Of each table in the text.
const ROWS: usize = 20;

#[derive(Default)]
struct Faults {
    count: u64,
    jobs: BTreeSet<String>,
    far_hosts: BTreeSet<String>,
    /// The latest, and its cause.
    last: Option<(SystemTime, String)>,
}

impl Faults {
    fn add(&mut self, event: &LinkEvent, at: SystemTime, far_host: &str) {
        self.count += 1;
        self.jobs.insert(event.job.clone());
        self.far_hosts.insert(far_host.into());
        self.last = self.last.take().max(Some((at, event.cause.clone())));
    }
}

#[derive(Serialize)]
struct Row {
    host: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    port: Option<String>,
    faults: u64,
    jobs: usize,
    far_hosts: usize,
    last: String,
    last_cause: String,
    #[serde(skip)]
    last_seconds: u64,
}

/// The faults in any number of logs.
#[derive(Default)]
pub struct Tally {
    /// Earlier events are left out.
    pub since: Option<SystemTime>,
    /// By host and port. A host's own row has no port.
    faults: BTreeMap<(String, Option<String>), Faults>,
    /// How many records could not be read, and where and why the first could not.
    unread: u64,
    first_unread: String,
}

impl Tally {
    /// Reads an event log, or syslog's file. Lines with no record in them are passed over.
    pub fn read(&mut self, name: &str, mut input: impl BufRead) -> io::Result<()> {
        let (mut line, mut number) = (Vec::new(), 1);
        while input.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut line)? > 0 {
            if let Some(start) = memchr::memmem::find(&line, event::START.as_bytes())
                && let Err(cause) = LinkEvent::parse(&line[start..]).and_then(|event| self.add(&event))
            {
                self.unread += 1;
                if self.unread == 1 {
                    self.first_unread = format!("{name}:{number}: {cause}");
                }
            }
            number += usize::from(line.ends_with(b"\n"));
            line.clear();
        }
        Ok(())
    }

    fn add(&mut self, event: &LinkEvent) -> Result<(), Unreadable> {
        let at = event.at().ok_or_else(|| Unreadable::Malformed(format!("{:?} is no time", event.time)))?;
        if event.is_fault() && Some(at) >= self.since {
            let (near, far) = (&event.host, &event.far_host);
            // A host that is down logs nothing, and shows only in what the others say of it.
            let places = [(near, Some(&event.port), far), (near, None, far), (far, None, near)];
            for (host, port, far_host) in places.into_iter().take(if near == far { 2 } else { 3 }) {
                self.faults.entry((host.clone(), port.cloned())).or_default().add(event, at, far_host);
            }
        }
        Ok(())
    }

    /// What to tell the user if records were left out.
    pub fn warning(&self) -> Option<String> {
        let text =
            format!("{} of the records cannot be read. The first is at {}", self.unread, self.first_unread);
        (self.unread > 0).then(|| printable(&text).into())
    }

    /// The ports, and then the hosts, each with the worst first.
    fn rows(&self) -> (Vec<Row>, Vec<Row>) {
        let row = |((host, port), faults): (&(String, Option<String>), &Faults)| {
            let (at, cause) = faults.last.as_ref().expect("a row is made by a fault");
            Row {
                host: printable(host).into(),
                port: port.as_ref().map(|port| printable(port).into()),
                faults: faults.count,
                jobs: faults.jobs.len(),
                far_hosts: faults.far_hosts.len(),
                last: event::stamp(*at),
                last_cause: printable(cause).into(),
                last_seconds: at.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs(),
            }
        };
        let mut rows = Vec::from_iter(self.faults.iter().map(row));
        // One job's flapping link makes many faults at both of its ends, so those count last.
        rows.sort_by_key(|row| std::cmp::Reverse((row.jobs, row.far_hosts, row.faults)));
        rows.into_iter().partition(|row| row.port.is_some())
    }

    pub fn text(&self) -> String {
        let (ports, hosts) = self.rows();
        if ports.is_empty() {
            return "No link faults.\n".into();
        }
        let table = |heading: &str, rows: &[Row]| {
            let cells = rows.iter().take(ROWS).map(|row| {
                let name =
                    Vec::from_iter([&row.host].into_iter().chain(&row.port).map(String::as_str)).join(" ");
                let counts =
                    [row.jobs as u64, row.far_hosts as u64, row.faults].map(|count| count.to_string());
                [vec![name], counts.into(), vec![row.last.clone(), row.last_cause.clone()]].concat()
            });
            let more = rows.len().saturating_sub(ROWS);
            aligned(&[heading, ">jobs", ">far hosts", ">faults", "last", "last cause"], cells)
                + &if more > 0 { format!("and {more} more, which --json lists\n") } else { String::new() }
        };
        table("port", &ports) + "\n" + &table("host", &hosts)
    }

    pub fn json(&self) -> String {
        let (ports, hosts) = self.rows();
        format!("{:#}\n", serde_json::json!({"ports": ports, "hosts": hosts}))
    }

    /// The metrics are gauges, since they fall when old logs are removed.
    pub fn prometheus(&self) -> String {
        type Metric = (&'static str, &'static str, fn(&Row) -> u64);
        let metrics: [Metric; 4] = [
            ("faults", "Link faults in the logs", |row| row.faults),
            ("fault_jobs", "Jobs that met a link fault", |row| row.jobs as u64),
            ("fault_far_hosts", "Hosts at the other end of a link fault", |row| row.far_hosts as u64),
            ("last_fault_timestamp_seconds", "When the latest link fault was", |row| row.last_seconds),
        ];
        let quoted = |text: &str| text.replace('\\', "\\\\").replace('"', "\\\"");
        let ((ports, hosts), mut text) = (self.rows(), String::new());
        for (subject, rows) in [("port", ports), ("host", hosts)] {
            for (name, help, value) in metrics {
                let name = format!("hawser_{subject}_{name}");
                _ = writeln!(text, "# HELP {name} {help}, by {subject}.\n# TYPE {name} gauge");
                for row in &rows {
                    let port =
                        row.port.as_ref().map_or(String::new(), |port| format!(",port=\"{}\"", quoted(port)));
                    _ = writeln!(text, "{name}{{host=\"{}\"{port}}} {}", quoted(&row.host), value(row));
                }
            }
        }
        text
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use hawser_records::event::Change;

    use super::*;

    fn day(number: u64) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_secs(86_400 * number)
    }

    fn line(job: u64, event: Change, host: &str, far_host: &str) -> String {
        let (host, far_host, port) = (host.into(), far_host.into(), "ib0".into());
        let (time, job) = (event::stamp(day(job)), job.to_string());
        LinkEvent { version: 1, time, job, event, host, port, far_host, ..LinkEvent::default() }.to_json()
            + "\n"
    }

    fn tally(since: Option<SystemTime>, log: &str) -> Tally {
        let mut tally = Tally { since, ..Tally::default() };
        tally.read("log", log.as_bytes()).unwrap();
        tally
    }

    #[test]
    fn the_port_that_fails_job_after_job_comes_before_one_that_flapped_in_one() {
        let mut log =
            line(1, Change::FailedOver, "a", "b").repeat(50) + &line(1, Change::FailedBack, "z", "b");
        for (job, other) in [(2, "c"), (3, "d"), (4, "e")] {
            log += &(line(job, Change::FailedOver, "z", other) + &line(job, Change::FailedOver, other, "z"));
        }
        let (ports, hosts) = tally(None, &log).rows();
        assert_eq!((&*ports[0].host, ports[0].faults, &*ports[1].host, &*hosts[0].host), ("z", 3, "a", "z"));
        assert_eq!(tally(Some(day(4)), &log).rows().0.len(), 2);
    }

    #[test]
    fn a_host_that_is_down_is_first_although_it_logs_nothing() {
        let log = ["a", "b", "c"].map(|host| line(1, Change::Unreachable, host, "z")).concat();
        assert_eq!(tally(None, &log).rows().1[0].host, "z");
    }

    #[test]
    fn records_are_found_in_syslog_and_damaged_ones_are_counted() {
        let record = line(1, Change::FailedOver, "a", "b");
        let tally = tally(None, &format!("Jan 2 a cron: hi\nJan 2 a hawser[7]: {record}{}\n", &record[..60]));
        assert_eq!(tally.rows().0.len(), 1);
        assert!(
            tally.warning().unwrap().starts_with("1 of the records cannot be read. The first is at log:3: ")
        );
    }

    #[test]
    fn names_stay_text_in_every_form() {
        let tally = tally(None, &line(1, Change::FailedOver, "a\"} 9\n\x1b[2J", "b"));
        assert!(
            tally.prometheus().contains(r#"hawser_port_faults{host="a\"} 9\\u{a}\\u{1b}[2J",port="ib0"} 1"#)
        );
        assert!(!(tally.text() + &tally.json()).contains('\x1b'));
    }
}
