//! Explains the output of MPI libraries, launchers and fabric tools.
//!
//! The input streams through a `window`, in which the signs of the `table` are gathered as `facts`; stack
//! traces, commands and perftest's tables are read from its lines. At the end each reader turns facts into
//! `draft` findings, and `echoes` are folded into their causes. All that is kept has a fixed bound.

mod commands;
mod context;
mod counters;
mod crashes;
mod draft;
mod echoes;
mod facts;
mod frames;
mod gids;
mod lines;
mod perftest;
mod ports;
mod prefix;
mod reasons;
mod table;
mod window;

use std::io::{self, Read};
use std::sync::LazyLock;

use regex::bytes::{Regex, RegexBuilder};

use self::commands::LaunchCommand;
use self::draft::{DraftFinding, Drafts};
use self::facts::{Observations, Quote};
use self::table::TABLE;
use self::window::TextWindow;
use crate::{Finding, Report};

/// How many lines a finding quotes, how many remarks it makes, and how many notes a report has.
const QUOTES: usize = 6;
const REMARKS: usize = 8;
const NOTES: usize = 20;

static HOST: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r"\[([A-Za-z][\w.-]*):(?:\d+|mpi_rank)|(?:^|\s)([A-Za-z][\w.-]*):\d+:\d+ \[|(?: on node |RUNNING AT |srun: error: )([\w.-]+)",
    )
});
static DEVICE: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"\b(?:mlx\d_(?:bond_)?|hfi1_|irdma|bnxt_re|rxe|qedr)\d+(?::\d)?\b"));

/// Compiles one of this crate's own patterns, to match bytes.
fn pattern(source: &str) -> Regex {
    let built = RegexBuilder::new(source).unicode(false).dot_matches_new_line(true).build();
    built.unwrap_or_else(|error| panic!("{error}"))
}

/// The id of every kind of failure that a log can show.
pub fn kinds() -> impl Iterator<Item = &'static str> {
    TABLE.kinds.iter().map(|kind| kind.id)
}

/// Lines are counted through all inputs. This finds a line's input, and the run of a job that it is part of.
#[derive(Default)]
struct Locations {
    /// Each input's name, and the number of lines before it.
    inputs: Vec<(String, u64)>,
    /// The lines of the launchers' commands.
    runs: Vec<u64>,
}

impl Locations {
    fn name(&self, at: u64) -> String {
        match &self.inputs[..self.inputs.partition_point(|(_, before)| *before < at)] {
            [.., (name, before)] if self.inputs.len() > 1 => format!("{name}:{}", at - before),
            _ => format!("line {at}"),
        }
    }

    fn run(&self, at: u64) -> usize {
        self.runs.partition_point(|&start| start <= at)
    }
}

/// Reads any number of logs as parts of one story, such as the output of two hosts.
#[derive(Default)]
pub struct LogReader {
    places: Locations,
    lines: u64,
    has_text: bool,
    facts: Observations,
    traces: Vec<frames::StackTrace>,
    commands: Vec<LaunchCommand>,
    tables: Vec<perftest::Table>,
    /// An error among the last lines of an input.
    last_error: Option<Quote>,
}

impl LogReader {
    /// Reads `input` to its end. Findings give `name` if there are several inputs.
    pub fn read(&mut self, name: &str, input: impl Read) -> io::Result<()> {
        let before = self.lines;
        self.places.inputs.push((name.to_owned(), before));
        let mut window = TextWindow::default();
        let lines = lines::split(input, |piece, number, continues| {
            window.push(piece, before + number, continues);
            if window.is_full() {
                window.seal(false);
                self.take(&window);
                window.advance();
            }
        })?;
        window.seal(true);
        self.take(&window);
        self.last_error = self.last_error.take().or_else(|| reasons::at_end(&window));
        self.lines += lines;
        Ok(())
    }

    fn take(&mut self, window: &TextWindow) {
        self.has_text |= !window.flat.is_empty();
        let block_starts = self.facts.gather(window);
        if block_starts.has_frames {
            frames::read(window, &mut self.traces);
        }
        self.commands
            .extend(block_starts.commands.iter().filter_map(|&line| LaunchCommand::read(window, line)));
        let tables = block_starts.tables.iter().take(perftest::TABLES - self.tables.len());
        self.tables.extend(tables.map(|(line, clue)| perftest::Table::read(window, *line, clue)));
    }

    /// The findings, worst first and then in the order of the log.
    pub fn finish(mut self) -> Report {
        self.places.runs = self.commands.iter().map(|command| command.quote.at).collect();
        let facts = &self.facts;
        let mut drafts = Drafts::from_signs(facts);
        let ports = ports::read(facts);
        crashes::judge(&self.traces, facts, &mut drafts);
        commands::judge(&self.commands, |at| self.places.run(at), facts, &mut drafts);
        ports::judge(&ports, facts, &mut drafts);
        gids::judge(facts, &mut drafts);
        counters::judge(facts, &mut drafts);
        perftest::judge(&self.tables, &ports, facts, &mut drafts);
        context::judge(&ports, facts, &mut drafts);
        echoes::fold(&self.places, facts, &mut drafts);
        drafts.all.sort_by_key(|draft| (draft.severity, draft.first_line()));
        drafts.notes.truncate(NOTES);
        reasons::add(&self.places, facts, self.last_error.as_ref(), &mut drafts);
        if !self.has_text {
            drafts.note("The input is empty. Errors go to standard error, so a pipe needs `2>&1`.");
        }
        let is_cut_short = self.traces.len() > frames::TRACES
            || self.tables.len() == perftest::TABLES
            || ["state", "gid", "gid-row", "link-downs", "symbol-errors"]
                .iter()
                .any(|clue| facts.overflowed(clue));
        if is_cut_short {
            drafts.note(format!(
                "Only the first {} stack traces, {} perftest tables and {} readings of each kind were judged. Give the rest separately.",
                frames::TRACES,
                perftest::TABLES,
                facts::CLUES
            ));
        }
        Report {
            findings: drafts.all.into_iter().map(|draft| self.finding(draft)).collect(),
            notes: drafts.notes,
        }
    }

    fn finding(&self, mut draft: DraftFinding) -> Finding {
        let kind = TABLE.kind(draft.id);
        draft.quotes.sort();
        draft.quotes.dedup_by_key(|quote| quote.at);
        let quoted = draft.quotes.iter().take(QUOTES);
        let mut evidence: Vec<_> =
            quoted.map(|quote| format!("{}: {}", self.places.name(quote.at), quote.text)).collect();
        if let Some(more) = draft.quotes.len().checked_sub(QUOTES).filter(|&more| more > 0) {
            let at_least = if self.facts.overflowed(draft.id) { "at least " } else { "" };
            evidence.push(format!("and {at_least}{more} more"));
        }
        let r#where = if draft.place.is_empty() { self.reporter(&draft) } else { draft.place };
        let mut advice = draft.remarks;
        advice.truncate(REMARKS);
        advice.extend(kind.causes.iter().zip(1..).map(|(cause, rank)| format!("Cause {rank}: {cause}")));
        advice.push(format!("Next: {}", kind.next));
        Finding {
            id: kind.id,
            severity: draft.severity,
            summary: kind.says.to_owned(),
            evidence,
            advice,
            r#where,
        }
    }

    /// The host and device that the finding's lines name, or else the fields of Open MPI's banner under them.
    fn reporter(&self, draft: &DraftFinding) -> String {
        let first = draft.first_line();
        let field = |clue| {
            let field = self.facts.of(clue).find(|field| (first..first + 10).contains(&field.at()))?;
            Some(field.words.rsplit_once(':')?.1.trim().as_bytes())
        };
        let mut lines =
            draft.quotes.iter().filter(|quote| quote.at < first + 10).map(|quote| quote.text.as_bytes());
        let host = lines.clone().find_map(|line| HOST.captures(line)?.iter().skip(1).flatten().next());
        let host = field("banner-host").or(host.map(|host| host.as_bytes()));
        let device = lines
            .find_map(|line| DEVICE.find(line))
            .map(|device| device.as_bytes())
            .or(field("banner-device"));
        host.into_iter().chain(device).map(String::from_utf8_lossy).collect::<Vec<_>>().join(" ")
    }
}
