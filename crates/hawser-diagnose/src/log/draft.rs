//! Findings while they are being worked out: one for each kind, which gathers lines and remarks from every
//! reader, and becomes a `Finding` only after the echoes have been told from the causes.

use super::facts::{Observations, Quote};
use crate::Severity;

/// The kinds that show a failure, and nothing of its cause.
pub const SYMPTOMS: [&str; 4] = ["peer-lost", "startup-failed", "mpi-call-failed", "unknown-failure"];

pub struct DraftFinding {
    pub id: &'static str,
    pub severity: Severity,
    pub quotes: Vec<Quote>,
    /// What this log adds to the kind's general advice.
    pub remarks: Vec<String>,
    pub place: String,
    /// Whether it may be an echo: each of its signs could follow from an earlier failure.
    pub follows: bool,
    /// Whether each of its signs gives way to anything more telling.
    pub is_vague: bool,
}

impl DraftFinding {
    pub fn remark(&mut self, text: impl Into<String>) -> &mut Self {
        let text = text.into();
        if !self.remarks.contains(&text) {
            self.remarks.push(text);
        }
        self
    }

    pub fn quote(&mut self, quote: &Quote) -> &mut Self {
        self.quotes.push(quote.clone());
        self
    }

    pub fn first_line(&self) -> u64 {
        self.quotes.iter().map(|quote| quote.at).min().unwrap_or(0)
    }
}

#[derive(Default)]
pub struct Drafts {
    pub all: Vec<DraftFinding>,
    pub notes: Vec<String>,
}

impl Drafts {
    /// The kinds whose own signs were seen.
    pub fn from_signs(facts: &Observations) -> Self {
        let mut drafts = Self::default();
        for observation in facts.all() {
            let sign = observation.sign;
            let Some(severity) = sign.severity else { continue };
            if sign.context.iter().any(|&(clue, is_wanted)| facts.has(clue) != is_wanted) {
                continue;
            }
            let is_vague = sign.is_vague && drafts.get(sign.topic).is_none_or(|draft| draft.is_vague);
            // A vague sign adds nothing to a sure one, and must not keep that from being an echo.
            let draft = drafts.open(sign.topic, severity, sign.follows || sign.is_vague);
            draft.quote(&observation.quote).is_vague = is_vague;
            if let Some(means) = sign.means {
                draft.remark(means);
            }
        }
        drafts
    }

    /// Adds a line to the kind's draft, which is begun if need be.
    pub fn add(&mut self, id: &'static str, severity: Severity, quote: &Quote) -> &mut DraftFinding {
        self.open(id, severity, false).quote(quote)
    }

    pub fn open(&mut self, id: &'static str, severity: Severity, follows: bool) -> &mut DraftFinding {
        let index = self.all.iter().position(|draft| draft.id == id).unwrap_or_else(|| {
            let (quotes, remarks, place) = Default::default();
            self.all.push(DraftFinding { id, severity, quotes, remarks, place, follows, is_vague: false });
            self.all.len() - 1
        });
        let draft = &mut self.all[index];
        draft.severity = draft.severity.min(severity);
        draft.follows &= follows;
        draft.is_vague = false;
        draft
    }

    pub fn get(&mut self, id: &str) -> Option<&mut DraftFinding> {
        self.all.iter_mut().find(|draft| draft.id == id)
    }

    /// Whether a failure has been found that says more than that the job failed.
    pub fn has_cause(&self) -> bool {
        self.all.iter().any(|draft| draft.severity == Severity::Fatal && !SYMPTOMS.contains(&draft.id))
    }

    pub fn has_any(&self, ids: &[&str]) -> bool {
        self.all.iter().any(|draft| ids.contains(&draft.id))
    }

    pub fn note(&mut self, text: impl Into<String>) {
        let text = text.into();
        if !self.notes.contains(&text) {
            self.notes.push(text);
        }
    }
}
