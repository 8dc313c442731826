//! The observations so far: each sign that matched, with its line. The number kept of each sign is bounded.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use super::reasons;
use super::table::{Sign, TABLE};
use super::window::TextWindow;

/// How many observations are kept of one sign of a kind, and of a clue.
const FAILURES: usize = 100;
pub const CLUES: usize = 2000;

/// A line that a finding quotes.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Quote {
    pub at: u64,
    pub text: String,
}

impl Quote {
    pub fn of(window: &TextWindow, line: usize) -> Self {
        Self { at: window.lines[line].at, text: window.quote(line) }
    }
}

pub struct Observation {
    pub sign: &'static Sign,
    pub quote: Quote,
    pub value: String,
    pub writer: u32,
    pub host: String,
    /// The line without its prefix.
    pub words: String,
    /// For a vague sign, the line near it that most likely gives the reason.
    pub reason: Option<Quote>,
}

impl Observation {
    pub fn at(&self) -> u64 {
        self.quote.at
    }
}

pub struct Observations {
    /// In the order of the log.
    observations: Vec<Observation>,
    /// The places of each topic's observations among them.
    topics: HashMap<&'static str, Vec<usize>>,
    room: Vec<usize>,
}

impl Default for Observations {
    fn default() -> Self {
        let room = TABLE.signs.iter().map(|sign| if sign.severity.is_some() { FAILURES } else { CLUES });
        let topics = TABLE.signs.iter().map(|sign| (sign.topic, Vec::new())).collect();
        Self { observations: Vec::new(), topics, room: room.collect() }
    }
}

/// Where stack traces, commands and tables start in a window. They are parsed from its lines, and not from its flat
/// text.
#[derive(Default)]
pub struct BlockStarts {
    pub has_frames: bool,
    pub commands: Vec<usize>,
    /// Each perftest table's heading, and the value of its clue.
    pub tables: Vec<(usize, String)>,
}

impl Observations {
    pub fn gather(&mut self, window: &TextWindow) -> BlockStarts {
        let mut block_starts = BlockStarts::default();
        let mut found: Vec<(usize, Range<usize>, &'static Sign)> = Vec::new();
        let mut last_lines = vec![usize::MAX; TABLE.signs.len()];
        for hit in TABLE.phrases.find_overlapping_iter(&window.flat) {
            let owner = TABLE.owners[hit.pattern()];
            let sign = &TABLE.signs[owner];
            if self.room[owner] == 0 {
                continue;
            }
            if sign.topic == "frame" {
                block_starts.has_frames = true;
                continue;
            }
            if !sign.holds(&window.flat, &hit.range()) {
                continue;
            }
            let line = window.line_of(hit.start());
            if window.fresh.contains(&line) && last_lines[owner] != line {
                last_lines[owner] = line;
                self.room[owner] -= 1;
                found.push((line, hit.range(), sign));
            }
        }
        found.sort_by_key(|(line, phrase, _)| (*line, phrase.start));
        for (line, phrase, sign) in found {
            let (value, end) = sign.value(&window.flat, &phrase);
            match sign.topic {
                "launcher" => block_starts.commands.push(line),
                "test-table" => block_starts.tables.push((line, value.clone())),
                _ => {}
            }
            let mut quote = Quote::of(window, line);
            let last = window.line_of(end - 1);
            if sign.severity.is_some() {
                for next in window.following(line).take(3).take_while(|&next| next <= last) {
                    quote.text = format!("{} {}", quote.text, window.words(next).trim_end());
                }
            }
            let (writer, host, words) = (window.lines[line].writer, window.host(line), window.words(line));
            self.topics.entry(sign.topic).or_default().push(self.observations.len());
            let reason = sign.is_vague.then(|| reasons::near(window, line)).flatten();
            self.observations.push(Observation { sign, quote, value, writer, host, words, reason });
        }
        block_starts
    }

    pub fn all(&self) -> &[Observation] {
        &self.observations
    }

    pub fn of(&self, topic: &'static str) -> impl DoubleEndedIterator<Item = &Observation> + Clone {
        self.topics[topic].iter().map(|&place| &self.observations[place])
    }

    pub fn first(&self, topic: &'static str) -> Option<&Observation> {
        self.of(topic).next()
    }

    pub fn has(&self, topic: &'static str) -> bool {
        self.first(topic).is_some()
    }

    /// The different values of a clue, in the order of their first lines.
    pub fn values(&self, topic: &'static str) -> Vec<&str> {
        let mut seen = HashSet::new();
        self.of(topic)
            .map(|observation| observation.value.as_str())
            .filter(|value| seen.insert(*value))
            .collect()
    }

    /// Whether the log holds more of this topic than was kept.
    pub fn overflowed(&self, topic: &str) -> bool {
        TABLE.signs.iter().zip(&self.room).any(|(sign, &room)| sign.topic == topic && room == 0)
    }
}
