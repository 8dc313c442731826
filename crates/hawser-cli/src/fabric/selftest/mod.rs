//! `hawser selftest`: whether MPI jobs work on these hosts, and how fast.
//!
//! Each check is a job of its own, so one that crashes or hangs does not hide the others. The checks of MPI run the
//! program in `selftest/` at the top of the repository; the rest are those of `doctor` and `perf`.

pub mod adapters;
mod output;

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use hawser_diagnose::{Finding, Report, Severity};
use serde::{Deserialize, Serialize};

use self::adapters::Adapter;
use super::host::HostReport;
use super::job::{self, LONGEST_SILENCE, RankTask, TimeLimit};
use super::{Options, doctor, perf};
use crate::tree::Tree;

/// With the time to end a job that has overrun, this stays under two minutes.
const DEFAULT_TIME_LIMIT: Duration = Duration::from_secs(110);
/// One job may take this part of the limit.
const JOBS_PER_LIMIT: u32 = 3;
const DEFAULT_RANKS_PER_HOST: u32 = 2;
const PERF_SECONDS: f64 = 2.0;
const MOST_EVIDENCE_LINES: usize = 20;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Outcome {
    Passed,
    /// There was nothing to check.
    Skipped,
    Warned,
    Failed,
}

#[derive(Serialize, Deserialize)]
struct Figure {
    name: String,
    value: f64,
    unit: String,
}

/// What a check found, if it came to its end.
#[derive(Default, Deserialize)]
struct Conclusion {
    is_skipped: bool,
    remark: String,
    figures: Vec<Figure>,
    #[serde(skip)]
    report: Report,
}

impl Conclusion {
    fn skipped(reason: &str) -> Self {
        Self { is_skipped: true, remark: reason.into(), ..Self::default() }
    }
}

#[derive(Serialize)]
struct Check {
    name: &'static str,
    outcome: Outcome,
    seconds: f64,
    remark: String,
    figures: Vec<Figure>,
}

struct SelfTest {
    options: Options,
    deadline: Instant,
    /// Those that can start a job.
    hosts: Vec<String>,
    host_reports: Vec<HostReport>,
    adapters: Vec<Adapter>,
    checks: Vec<Check>,
    report: Report,
}

type Run = fn(&mut SelfTest) -> Result<Conclusion>;

/// Each with what to do if it fails.
const CHECKS: [(&str, Run, &str); 10] = [
    ("links", SelfTest::links, "Run hawser doctor on the same hosts, which has no time limit."),
    ("adapters", SelfTest::adapters, "Run hawser devices on that host, and look in its dmesg."),
    ("speed", SelfTest::speed, "Run hawser perf on the first two hosts."),
    ("messages", |test| test.run_everywhere(&["messages".into()]), REPORT_IT),
    ("collectives", |test| test.run_everywhere(&["collectives".into()]), REPORT_IT),
    ("one-sided", |test| test.run_everywhere(&["one-sided".into()]), REPORT_IT),
    ("datagrams", SelfTest::datagrams, "Large jobs start on datagrams, so report a bug with this output."),
    ("files", SelfTest::files, "Check that all hosts share the folder, and that you may write to it."),
    (
        "gpu",
        |test| test.run_everywhere(&["gpu".into()]),
        "Try HAWSER_GPU_RDMA=0 and HAWSER_GPU_IPC=0, which copy through host memory, and report a bug with this output.",
    ),
    ("failover", SelfTest::failover, REPORT_IT),
];
const REPORT_IT: &str = "Unless another finding explains it, report a bug with this output.";

pub fn main(mut options: Options) -> Result<ExitCode> {
    let hosts = crate::mpirun::host_names(&options.hosts, &options.host_files)?;
    let program = Tree::locate()?.selftest();
    ensure!(program.exists(), "{program:?} is missing: install Hawser again");
    let limit = options.time_limit.unwrap_or(DEFAULT_TIME_LIMIT);
    let deadline = Instant::now() + limit;
    options.limit = Some(TimeLimit { deadline, each: limit / JOBS_PER_LIMIT });
    let (host_reports, adapters, checks, report) = Default::default();
    let mut test = SelfTest { options, deadline, hosts, host_reports, adapters, checks, report };
    for (name, run, advice) in CHECKS {
        test.check(name, run, advice);
    }
    test.report.findings.sort_by_key(|finding| finding.severity);
    crate::show(if test.options.json { test.json()? } else { test.text()? })?;
    Ok(test.report.status().into())
}

fn finding(id: &'static str, severity: Severity, summary: String, evidence: &str, advice: &str) -> Finding {
    let mut evidence = Vec::from_iter(evidence.lines().map(|line| line.trim_end().to_string()));
    if let left_out @ 1.. = evidence.len().saturating_sub(MOST_EVIDENCE_LINES) {
        evidence.splice(MOST_EVIDENCE_LINES.., [format!("and {left_out} more lines")]);
    }
    Finding { id, severity, summary, evidence, advice: vec![advice.into()], r#where: String::new() }
}

impl SelfTest {
    fn check(&mut self, name: &'static str, run: Run, advice: &str) {
        let began = Instant::now();
        let ending = match self.hosts.is_empty() {
            true => Ok(Conclusion::skipped("no job starts")),
            false => run(self),
        };
        let Conclusion { is_skipped, remark, figures, report } = ending.unwrap_or_else(|error| {
            let (id, remark, advice) = match error.is::<job::Overdue>() {
                true => {
                    ("check-timed-out", "did not end in time", "On slow or busy hosts, raise --time-limit.")
                }
                false => ("check-failed", "failed", advice),
            };
            let summary = format!("The check \"{name}\" {remark}.");
            let findings = vec![finding(id, Severity::Fatal, summary, &format!("{error:#}"), advice)];
            Conclusion { report: Report { findings, notes: Vec::new() }, ..Conclusion::default() }
        });
        let outcome = match report.findings.iter().map(|finding| finding.severity).min() {
            Some(Severity::Fatal) => Outcome::Failed,
            Some(Severity::Warning) => Outcome::Warned,
            _ if is_skipped => Outcome::Skipped,
            _ => Outcome::Passed,
        };
        let seconds = (began.elapsed().as_secs_f64() * 10.0).round() / 10.0;
        self.checks.push(Check { name, outcome, seconds, remark, figures });
        self.report.findings.extend(report.findings);
        self.report.notes.extend(report.notes);
    }

    fn links(&mut self) -> Result<Conclusion> {
        let (examination, report) = doctor::examine(&self.options, &mut self.hosts).inspect_err(|error| {
            if !error.is::<job::Overdue>() {
                self.hosts.clear();
            }
        })?;
        let remark = match (examination.passed(), examination.tests.len()) {
            (_, 0) => "there is no link to test".into(),
            (passed, tests) => format!("{passed} of {tests} tests of single rails passed"),
        };
        self.host_reports = examination.hosts;
        Ok(Conclusion { remark, report, ..Conclusion::default() })
    }

    fn adapters(&mut self) -> Result<Conclusion> {
        let readings = job::run(&self.options, &self.hosts, &RankTask::Adapters, LONGEST_SILENCE)?;
        self.adapters = adapters::summarize(readings)?;
        Ok(match self.adapters.is_empty() {
            true => Conclusion::skipped("no RDMA port is in use"),
            false => Conclusion::default(),
        })
    }

    fn speed(&mut self) -> Result<Conclusion> {
        let Some(pair @ [near, far]) = self.hosts.first_chunk() else {
            return Ok(Conclusion::skipped("it takes two hosts"));
        };
        let task = RankTask::Perf { seconds: PERF_SECONDS };
        let all: perf::Measurement = job::run(&self.options, pair, &task, LONGEST_SILENCE)?;
        let figure = |name: &str, value: Option<f64>, unit: &str| {
            value.map(|value| Figure { name: name.into(), value, unit: unit.into() })
        };
        let figures = [
            figure("8 B without MPI, one way", all.rows.first().map(|row| row.median_us), "us"),
            figure("best rate without MPI", all.rows.iter().map(|row| row.gigabits).reduce(f64::max), "Gb/s"),
            figure("rate of the links", all.link_gigabits, "Gb/s"),
        ];
        let findings = perf::judge(&all, &format!("hawser doctor {near} {far}")).findings;
        Ok(Conclusion {
            is_skipped: false,
            remark: all.title(near, far),
            figures: figures.into_iter().flatten().collect(),
            report: Report { findings, notes: Vec::new() },
        })
    }

    /// This job is too small to start on them by itself.
    fn datagrams(&mut self) -> Result<Conclusion> {
        let has_them = |host: &HostReport| {
            host.used_ports()
                .any(|port| host.survey.as_ref().is_some_and(|survey| survey.has_datagrams(&port.name)))
        };
        if self.host_reports.is_empty() || !self.host_reports.iter().all(has_them) {
            return Ok(Conclusion::skipped("not every host has a port for them"));
        }
        let ranks = if self.hosts.len() == 1 { "2" } else { "1" };
        Ok(self.run(&self.hosts, &["-N", ranks, "-x", "HAWSER_TRANSPORTS=ud"], &["messages".into()])?.0)
    }

    fn files(&mut self) -> Result<Conclusion> {
        let Some(folder) = self.options.folder.clone() else {
            return Ok(Conclusion::skipped("name a folder with --dir"));
        };
        let name = data_encoding::HEXLOWER.encode(&hawser_sys::random::random_bytes::<8>()?);
        let file = folder.join(format!("hawser-selftest-{name}"));
        let conclusion = self.run_everywhere(&["files".into(), file.clone().into()]);
        // A job that fails leaves it behind.
        _ = std::fs::remove_file(file);
        Ok(Conclusion { remark: format!("in {}", folder.display()), ..conclusion? })
    }

    /// The ranks' notices of the failures are expected.
    fn failover(&mut self) -> Result<Conclusion> {
        if let Some(pair) = self.hosts.first_chunk::<2>() {
            return Ok(self.run(pair, &["-N", "1"], &["failover".into()])?.0);
        }
        let config = super::host::endpoint_config(&self.hosts[0], 0)?;
        let hawser_boot::Transports { rdma, ud, ofi, tcp, .. } = config.transports;
        let network =
            [("rdma", rdma), ("ud", ud), ("ofi", ofi), ("tcp", tcp)].into_iter().filter(|(_, is_on)| *is_on);
        let network = Vec::from_iter(network.map(|(name, _)| name)).join(",");
        if network.is_empty() {
            return Ok(Conclusion::skipped("HAWSER_TRANSPORTS allows no network"));
        }
        let layout = ["-N", "2", "-x", &format!("HAWSER_TRANSPORTS={network}")];
        Ok(self.run(&self.hosts, &layout, &["failover".into()])?.0)
    }

    /// A healthy job prints nothing, so whatever this one prints is a finding.
    fn run_everywhere(&mut self, arguments: &[OsString]) -> Result<Conclusion> {
        let ranks = self.options.ranks_per_host.unwrap_or(DEFAULT_RANKS_PER_HOST);
        let ranks = if self.hosts.len() == 1 { ranks.max(2) } else { ranks };
        let (mut conclusion, printed) = self.run(&self.hosts, &["-N", &ranks.to_string()], arguments)?;
        // The rest comes from login scripts.
        let notices = printed.lines().filter(|line| line.starts_with("hawser: "));
        let is_new =
            |line: &&str| self.report.findings.iter().flat_map(|old| &old.evidence).all(|old| old != line);
        let notices = Vec::from_iter(notices.filter(is_new)).join("\n");
        if !notices.is_empty() {
            let summary = format!("The check {:?} passed, but its job printed a notice.", arguments[0]);
            let advice = "Every job on these hosts may meet the same; the notice says what it costs.";
            conclusion.report.findings.push(finding(
                "job-notice",
                Severity::Warning,
                summary,
                &notices,
                advice,
            ));
        }
        Ok(conclusion)
    }

    fn run(&self, hosts: &[String], layout: &[&str], arguments: &[OsString]) -> Result<(Conclusion, String)> {
        let program = Tree::locate().context("cannot find the self-test's program")?.selftest();
        let layout = [layout, &["--oversubscribe", "-x", "HAWSER_REPORT=0"]].concat();
        let patience = self.deadline.saturating_duration_since(Instant::now());
        job::run_program(&self.options, hosts, &layout, Path::new(&program), arguments, patience)
    }
}
