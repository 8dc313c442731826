//! Perftest's tables: what they show, and whether they tested the path that failed.

use super::draft::Drafts;
use super::facts::{Observations, Quote};
use super::ports::Port;
use super::window::TextWindow;
use crate::Severity;
use crate::verdict::{self, Latency};

pub const TABLES: usize = 200;
/// From this size on, a stream of messages fills a link. Messages sent in turn must be larger.
const LARGE: f64 = 65536.0;
const LARGE_IN_TURN: f64 = 1_048_576.0;

struct Row {
    /// Bytes and iterations; then the peak and average bandwidth, or the minimum, maximum and typical time,
    /// and in newer versions the average, deviation and two percentiles.
    numbers: Vec<f64>,
    quote: Quote,
}

pub struct Table {
    at: u64,
    /// What turns the bandwidth's unit into Gb/s. A table of latency has none.
    unit: Option<f64>,
    rows: Vec<Row>,
}

impl Table {
    pub fn read(window: &TextWindow, heading: usize, clue: &str) -> Self {
        let unit =
            (clue != "t_min").then(|| if clue.ends_with("gb") { 1.0 } else { 8.0 * 1_048_576.0 / 1e9 });
        let mut table = Self { at: window.lines[heading].at, unit, rows: Vec::new() };
        let mut rows: Vec<(String, usize)> = Vec::new();
        let mut last = heading;
        for line in heading + 1..window.lines.len().min(heading + 200) {
            let text = window.words(line);
            if text.starts_with("#bytes") || text.starts_with("-----") && !rows.is_empty() {
                break;
            }
            let words: Vec<&str> = text.split_whitespace().collect();
            if words.is_empty()
                || !words.iter().all(|word| word.bytes().all(|b| b.is_ascii_digit() || b == b'.'))
            {
                continue;
            }
            // Only a row begins with two whole numbers, so any other line of numbers is the rest of one.
            let begins = words.len() > 2 && !words[0].contains('.') && !words[1].contains('.');
            if begins {
                rows.push((text, line));
            } else if let Some((row, _)) = rows.last_mut() {
                let halves = [row.rsplit(char::is_whitespace).next().unwrap_or(""), words[0]].concat();
                let was_cut =
                    window.is_cut(last) && !window.is_indented(line) && halves.parse::<f64>().is_ok();
                *row += if was_cut { "" } else { " " };
                *row += &text;
            }
            last = line;
        }
        for (text, line) in rows {
            let numbers: Vec<f64> = text.split_whitespace().map_while(|word| word.parse().ok()).collect();
            if numbers.len() >= 5 - usize::from(unit.is_some()) {
                table.rows.push(Row { numbers, quote: Quote::of(window, line) });
            }
        }
        table
    }

    /// The row's bandwidth in Gb/s, if its messages are large enough to fill a link.
    fn gigabits(&self, row: &Row) -> Option<f64> {
        let bytes = row.numbers[0];
        match self.unit {
            Some(unit) => (bytes >= LARGE).then(|| row.numbers[3] * unit),
            None => {
                (bytes >= LARGE_IN_TURN && row.numbers[4] > 0.0).then(|| bytes * 8.0 / row.numbers[4] / 1e3)
            }
        }
    }

    fn judge(&self, ports: &[Port], facts: &Observations, drafts: &mut Drafts) {
        let header = |clue| {
            facts
                .of(clue)
                .rfind(|observation| observation.at() < self.at)
                .map(|observation| observation.value.as_str())
        };
        let is_unsound = |row: &&Row| {
            row.numbers[2] == 0.0 || row.numbers.get(8).is_some_and(|&tail| tail > row.numbers[3])
        };
        if let Some(row) = self.rows.iter().find(is_unsound).filter(|_| self.unit.is_none()) {
            let draft = drafts.add("perftest-misleading", Severity::Harmless, &row.quote);
            draft.remark("These figures cannot be right: t_min is 0, or a percentile exceeds t_max.");
            return;
        }
        if let Some(&[bytes, samples, _, max, typical, _, _, _, tail]) =
            self.rows.first().map(|row| &row.numbers[..])
        {
            let words = verdict::latency(Latency { samples: samples as u64, typical, tail, max }).words;
            drafts.note(format!(
                "perftest, {bytes} bytes: {words} Do not judge by t_stdev, for which perftest cuts each deviation to whole microseconds."
            ));
        }
        let large = self.rows.iter().filter_map(|row| Some((self.gigabits(row)?, row)));
        let Some((best, row)) = large.clone().max_by(|one, two| one.0.total_cmp(&two.0)) else { return };
        let device = header("test-device");
        let tested =
            ports.iter().filter(|port| port.is_active() && device.is_none_or(|device| device == port.device));
        let verdict = verdict::bandwidth(best, tested.filter_map(Port::gigabits).min_by(f64::total_cmp));
        if verdict.is_healthy {
            drafts.note(format!("perftest, {} bytes: {}", row.numbers[0], verdict.words));
        } else {
            let draft = drafts.add("link-degraded", Severity::Warning, &row.quote).remark(verdict.words);
            draft.remark(
                "The test may be the limit: try more queue pairs (`-q 4`), and a core near the adapter.",
            );
        }
        let mut larger = large.filter(|(_, later)| later.quote.at > row.quote.at);
        if let Some((_, row)) =
            larger.find(|(rate, _)| *rate < best / 4.0).filter(|_| header("test-link") == Some("ethernet"))
        {
            let draft = drafts.add("roce-packet-loss", Severity::Warning, &row.quote);
            draft.remark(format!("Bandwidth collapses from {best:.1} Gb/s as the messages grow."));
        }
    }
}

pub fn judge(tables: &[Table], ports: &[Port], facts: &Observations, drafts: &mut Drafts) {
    for table in tables {
        table.judge(ports, facts, drafts);
    }
    let Some(failure) = facts.first("transport-retry-exceeded") else { return };
    for table in tables.iter().filter(|table| table.at < failure.at() && table.rows.len() > 3) {
        let last = &table.rows[table.rows.len() - 1];
        if [1024.0, 2048.0].contains(&last.numbers[0]) && failure.at().saturating_sub(last.quote.at) < 10 {
            let remark = format!("Sizes up to {} bytes pass, and the next one fails.", last.numbers[0]);
            drafts.add("mtu-mismatch", Severity::Fatal, &last.quote).remark(remark);
        }
    }
    let Some(connection) = facts.first("test-connection").filter(|_| facts.has("request-number")) else {
        return;
    };
    for other in facts.of("test-connection").filter(|test| facts.has("dc-queue") && test.value != "dc") {
        let remark = format!(
            "The job failed on DC, but this tested {}, so it says nothing of the failing path.",
            other.value.to_uppercase()
        );
        drafts.add("perftest-misleading", Severity::Harmless, &other.quote).remark(remark);
    }
    for device in
        facts.of("test-device").filter(|device| facts.has("dc-queue") && device.value.starts_with("mlx4"))
    {
        drafts
            .add("perftest-misleading", Severity::Harmless, &device.quote)
            .remark("It ran on an mlx4 device, which has no DC.");
    }
    let tested: Vec<u32> =
        facts.of("test-lid").filter_map(|lid| u32::from_str_radix(&lid.value, 16).ok()).collect();
    let named: Vec<u32> =
        facts.of("remote-lid").filter_map(|lid| lid.value.parse().ok()).filter(|&lid| lid != 0).collect();
    if !tested.is_empty() && !named.is_empty() && !named.iter().any(|lid| tested.contains(lid)) {
        let remark = format!(
            "LID {}, which the error names, took part in no test, so its cable is neither blamed nor cleared.",
            named[0]
        );
        drafts.add("perftest-misleading", Severity::Harmless, &connection.quote).remark(remark);
    }
}
