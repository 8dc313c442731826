//! A finding and the report that holds several. Both printed forms pass every string through
//! [`printable`], so a caller may put foreign text into any field.

use std::fmt;
use std::io::{self, Write};
use std::process::ExitCode;

use serde::Serialize;

use crate::printable;

/// How much a finding matters, worst first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    /// It ends or hangs a job, or makes its result wrong.
    Fatal,
    /// A job runs, but slowly or at risk.
    Warning,
    /// It looks alarming and costs nothing.
    Harmless,
}

impl fmt::Display for Severity {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Fatal => "fatal",
            Self::Warning => "warning",
            Self::Harmless => "harmless",
        })
    }
}

/// One thing that is wrong.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Finding {
    /// The kind of failure, such as `memlock-limit`. Ids are stable.
    pub id: &'static str,
    pub severity: Severity,
    /// What happened.
    pub summary: String,
    /// The lines or readings that show it.
    pub evidence: Vec<String>,
    /// The likely causes in order, then what to do next.
    pub advice: Vec<String>,
    /// The host and port at fault, such as `node1 rxe1:1`; empty when unknown.
    pub r#where: String,
}

impl Finding {
    fn printable(&self) -> Self {
        let safe = |text: &String| printable(text).into_owned();
        Self {
            summary: safe(&self.summary),
            evidence: self.evidence.iter().map(safe).collect(),
            advice: self.advice.iter().map(safe).collect(),
            r#where: safe(&self.r#where),
            ..*self
        }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { id, severity, summary, evidence, advice, r#where: place } = self.printable();
        let at = if place.is_empty() { "" } else { " at " };
        writeln!(out, "{severity}: {id}{at}{place}\n  {summary}")?;
        evidence.iter().try_for_each(|line| writeln!(out, "    | {line}"))?;
        advice.iter().try_for_each(|line| writeln!(out, "  - {line}"))
    }
}

/// The exit status of a diagnostic command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Healthy = 0,
    Findings = 1,
    /// The command itself failed.
    Failed = 2,
}

impl From<Status> for ExitCode {
    fn from(status: Status) -> Self {
        Self::from(status as u8)
    }
}

/// All that one command has to say.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Report {
    pub findings: Vec<Finding>,
    /// Verdicts on what is healthy, or only looks wrong. They do not change the exit status.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
}

impl Report {
    pub fn status(&self) -> Status {
        if self.findings.is_empty() { Status::Healthy } else { Status::Findings }
    }

    /// Writes the form for people: each finding, then the notes.
    pub fn write_text(&self, mut out: impl Write) -> io::Result<()> {
        if self.findings.is_empty() {
            writeln!(out, "No findings.")?;
        }
        for (index, finding) in self.findings.iter().enumerate() {
            write!(out, "{}{finding}", if index == 0 { "" } else { "\n" })?;
        }
        self.notes.iter().try_for_each(|note| writeln!(out, "\nnote: {}", printable(note)))
    }

    /// Writes `{"findings": [...]}`, with `"notes"` if there are any. The strings are made printable here
    /// too, since `jq -r` hands them to a terminal as they are.
    pub fn write_json(&self, mut out: impl Write) -> io::Result<()> {
        serde_json::to_writer_pretty(&mut out, &self.printable())?;
        writeln!(out)
    }

    pub(crate) fn printable(&self) -> Self {
        Self {
            findings: self.findings.iter().map(Finding::printable).collect(),
            notes: self.notes.iter().map(|note| printable(note).into_owned()).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn report() -> Report {
        let finding = Finding {
            id: "port-down",
            severity: Severity::Fatal,
            summary: "No port is up.".into(),
            evidence: vec!["State: \x1b[2JDown".into()],
            advice: vec!["Check the cable.".into()],
            r#where: "node1 rxe1:1".into(),
        };
        Report { findings: vec![finding], notes: Vec::new() }
    }

    fn json_of(report: &Report) -> Value {
        let mut out = Vec::new();
        report.write_json(&mut out).unwrap();
        serde_json::from_slice(&out).unwrap()
    }

    #[test]
    fn text_gives_every_field_and_no_escape_sequence() {
        let mut out = Vec::new();
        report().write_text(&mut out).unwrap();
        assert_eq!(
            String::from_utf8(out).unwrap(),
            "fatal: port-down at node1 rxe1:1\n  No port is up.\n    | State: \\u{1b}[2JDown\n  - Check the cable.\n"
        );
    }

    #[test]
    fn json_gives_every_field_and_no_escape_sequence() {
        let finding = json!({"id": "port-down", "severity": "fatal", "summary": "No port is up.",
            "evidence": ["State: \\u{1b}[2JDown"], "advice": ["Check the cable."], "where": "node1 rxe1:1"});
        assert_eq!(json_of(&report()), json!({"findings": [finding]}));
        assert_eq!(json_of(&Report::default()), json!({"findings": []}));
    }

    #[test]
    fn only_findings_change_the_exit_status() {
        assert_eq!(report().status() as u8, 1);
        assert_eq!(Report { findings: Vec::new(), notes: vec!["Healthy.".into()] }.status() as u8, 0);
    }
}
