//! The self-test's report, as text or JSON. Its length does not grow with the number of healthy hosts.

use std::collections::BTreeSet;
use std::io::Write;

use anyhow::Result;
use hawser_diagnose::printable;
use serde_json::{Value, json};

use super::adapters::{Adapter, Costs, Grants};
use super::{Check, Figure, Outcome, SelfTest};
use crate::fabric::checks::names;
use crate::fabric::{strings, table};

impl Outcome {
    fn word(self) -> &'static str {
        match self {
            Self::Passed => "passed",
            Self::Skipped => "skipped",
            Self::Warned => "warned",
            Self::Failed => "FAILED",
        }
    }
}

/// To three significant digits, or whole.
fn number(value: f64) -> String {
    format!("{value:.*}", (2.0 - value.log10().floor()).clamp(0.0, 6.0) as usize)
}

/// The variables that steer a job, which a reader of a bug report must know.
fn settings() -> Vec<String> {
    let is_setting = |name: &str| {
        hawser_boot::SETTINGS.iter().any(|setting| setting.name == name)
            || ["UCX_", "OMPI_MCA_"].iter().any(|start| name.starts_with(start))
    };
    let all = std::env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_setting));
    let sorted =
        BTreeSet::from_iter(all.map(|(name, value)| format!("{}={}", name.display(), value.display())));
    sorted.into_iter().collect()
}

fn describe(Adapter { example, ports, grants, costs }: &Adapter) -> String {
    let Grants { board, firmware, link_layer, mtu_bytes, inline_bytes, queue_pairs, queue_depth, .. } =
        grants;
    let Grants { completions, shared_receive_queues, regions, reads_in_flight, .. } = grants;
    let Costs { queue_pairs_per_second, register_64_kib_us, register_4_mib_us } = costs;
    let [short, long] = [register_64_kib_us, register_4_mib_us]
        .map(|time| time.map_or("is refused".into(), |time| format!("takes {} us", number(time))));
    let others = if *ports > 1 { format!(" and {} more like it", ports - 1) } else { String::new() };
    let known = [("board", board), ("firmware", firmware)].into_iter().filter(|(_, text)| !text.is_empty());
    let known = String::from_iter(known.map(|(name, text)| format!(", {name} {text}")));
    let cached = if grants.caches_registrations { "cached" } else { "not cached" };
    let gigabits = f64::from(grants.megabits) / 1e3;
    format!(
        "{}\n  \
         grants {inline_bytes} bytes inline, {reads_in_flight} reads in flight, {queue_pairs} queue pairs of {queue_depth} requests,\n  \
         {shared_receive_queues} shared receive queues, {completions} completions a queue and {regions} regions\n  \
         makes {queue_pairs_per_second} queue pairs a second; registering 64 KiB {short}, and 4 MiB {long}; that is {cached}\n",
        printable(&format!("{example}{others}: {link_layer} at {gigabits} Gb/s, MTU {mtu_bytes}{known}"))
    )
}

fn make_printable(value: &mut Value) {
    match value {
        Value::String(text) => *text = printable(text).into_owned(),
        Value::Array(items) => items.iter_mut().for_each(make_printable),
        Value::Object(fields) => fields.values_mut().for_each(make_printable),
        _ => {}
    }
}

impl SelfTest {
    fn named(&self, outcome: Outcome) -> Vec<&str> {
        self.checks.iter().filter(|check| check.outcome == outcome).map(|check| check.name).collect()
    }

    fn verdict(&self) -> Outcome {
        let mut bad = [Outcome::Failed, Outcome::Warned].into_iter();
        bad.find(|outcome| !self.named(*outcome).is_empty()).unwrap_or(Outcome::Passed)
    }

    fn kernels(&self) -> Vec<&str> {
        BTreeSet::from_iter(self.host_reports.iter().map(|host| host.kernel.as_str())).into_iter().collect()
    }

    /// The lowest of any host. `None` is no limit.
    fn memlock(&self) -> Option<u64> {
        self.host_reports.iter().filter_map(|host| host.memlock).min()
    }

    pub(super) fn json(&self) -> Result<Vec<u8>> {
        let mut all = json!({
            "verdict": self.verdict(), "version": crate::VERSION, "architecture": std::env::consts::ARCH,
            "hosts": self.hosts, "kernels": self.kernels(), "memlock": self.memlock(), "settings": settings(),
            "checks": self.checks, "adapters": self.adapters,
            "findings": self.report.findings, "notes": self.report.notes,
        });
        make_printable(&mut all);
        Ok(format!("{all:#}\n").into())
    }

    pub(super) fn text(&self) -> Result<Vec<u8>> {
        let mut text = Vec::new();
        let mut heading = format!("Hawser {} for {}", crate::VERSION, std::env::consts::ARCH);
        if !self.host_reports.is_empty() {
            let memlock = self.memlock().map_or("unlimited".into(), |bytes| format!("{} KiB", bytes >> 10));
            let hosts = names(self.hosts.iter().map(String::as_str));
            heading += &format!(" on {hosts}; Linux {}; memlock {memlock}", names(self.kernels()));
        }
        [heading].iter().chain(&settings()).try_for_each(|line| writeln!(text, "{}", printable(line)))?;

        let row = |Check { name, outcome, seconds, remark, .. }: &Check| {
            strings([name, outcome.word(), &format!("{seconds:.1}"), &printable(remark)])
        };
        let heading = strings(["CHECK", "RESULT", "SECONDS", ""]);
        text.push(b'\n');
        text.extend(table([heading].into_iter().chain(self.checks.iter().map(row)))?);

        let figures = Vec::from_iter(self.checks.iter().flat_map(|check| {
            check.figures.iter().map(|Figure { name, value, unit }| {
                strings([check.name, &printable(name), &format!("{} {}", number(*value), printable(unit))])
            })
        }));
        if !figures.is_empty() {
            text.push(b'\n');
            text.extend(table([strings(["CHECK", "MEASURED", ""])].into_iter().chain(figures))?);
        }
        self.adapters.iter().try_for_each(|adapter| write!(text, "\n{}", describe(adapter)))?;

        text.push(b'\n');
        self.report.write_text(&mut text)?;
        let verdict = match self.verdict() {
            Outcome::Failed => format!("FAILED: {}.", self.named(Outcome::Failed).join(", ")),
            Outcome::Warned => "jobs work, but read the warnings above.".into(),
            _ => "passed.".into(),
        };
        let skipped = match self.named(Outcome::Skipped).join(", ") {
            none if none.is_empty() => none,
            some => format!(" Not checked: {some}."),
        };
        writeln!(text, "\nVerdict: {verdict}{skipped}")?;
        Ok(text)
    }
}
