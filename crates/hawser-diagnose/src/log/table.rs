//! The kinds, clues and signs of `table/`, whose syntax is in `table/syntax.txt`, and the one automaton
//! that finds all their phrases. A pattern is compiled only when its phrase is first met.

use std::ops::Range;
use std::sync::{LazyLock, OnceLock};

use aho_corasick::{AhoCorasick, AhoCorasickKind};
use regex::bytes::Regex;

use super::window::flatten;
use crate::Severity;

const FILES: [&str; 9] = [
    include_str!("../../table/fabric.txt"),
    include_str!("../../table/host.txt"),
    include_str!("../../table/launcher.txt"),
    include_str!("../../table/library.txt"),
    include_str!("../../table/application.txt"),
    include_str!("../../table/hawser.txt"),
    include_str!("../../table/check.txt"),
    include_str!("../../table/symptoms.txt"),
    include_str!("../../table/clues.txt"),
];

/// How far a pattern sees on each side of its phrase.
const REACH: usize = 400;

pub static TABLE: LazyLock<Table> = LazyLock::new(Table::parse);

#[derive(Default)]
pub struct Kind {
    pub id: &'static str,
    pub says: &'static str,
    pub causes: Vec<&'static str>,
    pub next: &'static str,
}

pub struct Sign {
    /// The id of a kind, or the name of a clue.
    pub topic: &'static str,
    /// A clue has none.
    pub severity: Option<Severity>,
    /// Whether an earlier failure would explain it.
    pub follows: bool,
    /// Whether anything more telling in the same run would, before it or after.
    pub is_vague: bool,
    /// Clues that the log must have, or lack.
    pub context: Vec<(&'static str, bool)>,
    pub means: Option<&'static str>,
    conditions: Vec<Condition>,
}

struct Condition {
    is_after: bool,
    is_wanted: bool,
    source: &'static str,
    compiled: OnceLock<Regex>,
}

pub struct Table {
    pub kinds: Vec<Kind>,
    pub signs: Vec<Sign>,
    pub phrases: AhoCorasick,
    /// The sign of each phrase.
    pub owners: Vec<usize>,
}

impl Table {
    fn parse() -> Self {
        let (mut kinds, mut signs) = (Vec::<Kind>::new(), Vec::<Sign>::new());
        let (mut phrases, mut owners) = (Vec::new(), Vec::new());
        let mut topic = "";
        let rows = FILES.iter().flat_map(|file| file.lines()).map(str::trim);
        for row in rows.filter(|row| !row.is_empty() && !row.starts_with('#')) {
            let (keyword, text) = row.split_once(' ').unwrap_or((row, ""));
            match (keyword, kinds.last_mut(), signs.last_mut()) {
                ("clue", ..) => topic = text,
                ("kind", ..) => {
                    topic = text;
                    kinds.push(Kind { id: text, ..Kind::default() });
                }
                ("says", Some(kind), _) => kind.says = text,
                ("cause", Some(kind), _) => kind.causes.push(text),
                ("next", Some(kind), _) => kind.next = text,
                ("means", _, Some(sign)) => sign.means = Some(text),
                ("with" | "without", _, Some(sign)) => sign.context.push((text, keyword == "with")),
                ("after" | "before" | "not-after" | "not-before", _, Some(sign)) => {
                    let (is_after, is_wanted) = (keyword.ends_with("after"), !keyword.starts_with("not-"));
                    sign.conditions.push(Condition {
                        is_after,
                        is_wanted,
                        source: text,
                        compiled: OnceLock::new(),
                    });
                }
                _ => {
                    let severity = match keyword {
                        "fatal" | "follows" | "vague" => Some(Severity::Fatal),
                        "warning" => Some(Severity::Warning),
                        "harmless" => Some(Severity::Harmless),
                        "seen" => None,
                        _ => panic!("a row of the table is out of place: {row}"),
                    };
                    for phrase in text.split(" | ") {
                        let mut flat = vec![0; phrase.len()];
                        let length = flatten(phrase.as_bytes(), &mut flat);
                        flat.truncate(length);
                        phrases.push(flat);
                        owners.push(signs.len());
                    }
                    let (follows, is_vague) = (keyword == "follows", keyword == "vague");
                    let (context, means, conditions) = Default::default();
                    signs.push(Sign { topic, severity, follows, is_vague, context, means, conditions });
                }
            }
        }
        let phrases = AhoCorasick::builder().kind(Some(AhoCorasickKind::DFA)).prefilter(false).build(phrases);
        Self { kinds, signs, phrases: phrases.expect("the phrases are few and short"), owners }
    }

    /// Where the kind stands in the tables.
    pub fn place(&self, id: &str) -> Option<usize> {
        self.kinds.iter().position(|kind| kind.id == id)
    }

    pub fn kind(&self, id: &str) -> &Kind {
        self.kinds.iter().find(|kind| kind.id == id).expect("the code names only kinds of the table")
    }
}

impl Condition {
    fn pattern(&self) -> &Regex {
        self.compiled.get_or_init(|| {
            let source = self.source.replace(' ', "");
            super::pattern(&if self.is_after { format!("^(?:{source})") } else { format!("(?:{source})$") })
        })
    }

    fn side<'a>(&self, flat: &'a [u8], phrase: &Range<usize>) -> &'a [u8] {
        if self.is_after {
            &flat[phrase.end..flat.len().min(phrase.end + REACH)]
        } else {
            &flat[phrase.start.saturating_sub(REACH)..phrase.start]
        }
    }
}

impl Sign {
    /// Whether the text around one of its phrases meets its conditions.
    pub fn holds(&self, flat: &[u8], phrase: &Range<usize>) -> bool {
        self.conditions.iter().all(|each| each.pattern().is_match(each.side(flat, phrase)) == each.is_wanted)
    }

    /// The value of a sign that holds, and where its text ends.
    pub fn value(&self, flat: &[u8], phrase: &Range<usize>) -> (String, usize) {
        let (mut value, mut end) = (String::new(), phrase.end);
        for condition in self.conditions.iter().filter(|condition| condition.is_wanted) {
            let Some(groups) = condition.pattern().captures(condition.side(flat, phrase)) else { continue };
            if let Some(group) = groups.get(1).filter(|_| condition.is_after || value.is_empty()) {
                value = String::from_utf8_lossy(group.as_bytes()).into_owned();
            }
            if condition.is_after {
                end = phrase.end + groups[0].len();
            }
        }
        (value, end)
    }
}

#[cfg(test)]
mod tests {
    use super::TABLE;

    #[test]
    fn every_pattern_compiles_and_could_match_flat_text() {
        for condition in TABLE.signs.iter().flat_map(|sign| &sign.conditions) {
            let source = condition.pattern().as_str().replace(r"\D", "");
            assert!(!source.contains(|c: char| c.is_uppercase() || "'\"`".contains(c)), "{source}");
        }
    }

    #[test]
    fn every_kind_says_what_happened_why_and_what_to_do() {
        for kind in &TABLE.kinds {
            assert!(!kind.says.is_empty() && !kind.causes.is_empty() && !kind.next.is_empty(), "{}", kind.id);
        }
    }
}
