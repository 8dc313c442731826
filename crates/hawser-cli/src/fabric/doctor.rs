//! `hawser doctor`: examines the hosts that can be reached, and names those that cannot.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use hawser_diagnose::{Finding, Report, Severity};

use super::job::{self, LONGEST_SILENCE, RankTask};
use super::rail_tests::{Examination, Outcome};
use super::{Options, checks, localize, strings};

const CALLS_AT_ONCE: usize = 32;
const CALL_PATIENCE: Duration = Duration::from_secs(30);

/// Leaves in `hosts` those that can start a job.
pub fn examine(options: &Options, hosts: &mut Vec<String>) -> Result<(Examination, Report)> {
    let task = RankTask::Doctor { root: options.root.clone(), all_pairs: options.all_pairs };
    let mut report = Report::default();
    let examination: Examination = match job::run(options, hosts, &task, LONGEST_SILENCE) {
        Ok(examination) => examination,
        Err(error) => {
            let absent = call_each(options, hosts);
            hosts.retain(|host| absent.iter().all(|finding| finding.r#where != *host));
            if absent.is_empty() || hosts.is_empty() {
                return Err(error);
            }
            report.findings = absent;
            job::run(options, hosts, &task, LONGEST_SILENCE)?
        }
    };
    localize::judge(&examination.hosts, &examination.tests, &mut report);
    checks::judge(&examination.hosts, &examination.tests, &mut report);
    report.findings.sort_by_key(|finding| finding.severity);
    Ok((examination, report))
}

impl Examination {
    /// How many of the tests did.
    pub fn passed(&self) -> usize {
        self.tests.iter().filter(|test| test.outcome == Outcome::Sound).count()
    }
}

pub fn main(options: &Options) -> Result<ExitCode> {
    let mut names = crate::mpirun::host_names(&options.hosts, &options.host_files)?;
    let (examination, mut report) = examine(options, &mut names)?;
    let (passed, Examination { hosts, tests }) = (examination.passed(), examination);
    let mut text = Vec::new();
    if options.json {
        report.write_json(&mut text)?;
    } else {
        report.notes.push(match (hosts.len(), tests.len()) {
            (1, _) => {
                format!("Checked {} alone. Name more hosts to test the links between them.", hosts[0].name)
            }
            (hosts, 0) => format!("Checked {hosts} hosts, and tested no link."),
            (hosts, tests) => {
                format!("Checked {hosts} hosts; {passed} of {tests} tests of their links passed.")
            }
        });
        report.write_text(&mut text)?;
    }
    crate::show(text)?;
    Ok(report.status().into())
}

/// A finding for each host that cannot run a rank by itself.
fn call_each(options: &Options, hosts: &[String]) -> Vec<Finding> {
    let call = |host: &String| {
        let error =
            job::run::<()>(options, std::slice::from_ref(host), &RankTask::Answer, CALL_PATIENCE).err()?;
        Some(Finding {
            id: "daemon-launch-failed",
            severity: Severity::Fatal,
            summary: "No job can start on this host, so it was left out of the other checks.".into(),
            evidence: error.to_string().lines().map(|line| line.trim().into()).collect(),
            advice: strings([
                "Check that the host is up, and that ssh (or --agent) reaches it without a prompt.",
                "Check that Hawser is installed there at the same path.",
            ]),
            r#where: host.clone(),
        })
    };
    let call_all = |hosts: &[String]| {
        std::thread::scope(|scope| {
            let calls = Vec::from_iter(hosts.iter().map(|host| scope.spawn(|| call(host))));
            Vec::from_iter(calls.into_iter().filter_map(|call| call.join().expect("a call does not panic")))
        })
    };
    hosts.chunks(CALLS_AT_ONCE).flat_map(call_all).collect()
}
