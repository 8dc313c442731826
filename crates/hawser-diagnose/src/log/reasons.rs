//! Errors that no sign knows. They cannot be named, but they can be pointed at: the one nearest to a vague finding,
//! the one that a log ends with, and any message of Hawser's that no finding quotes.

use std::sync::LazyLock;

use regex::bytes::Regex;

use super::draft::Drafts;
use super::facts::{Observations, Quote};
use super::window::TextWindow;
use super::{Locations, pattern};
use crate::Severity;

/// How many lines before a sign are searched, after it, and at the end of a log.
const BEFORE: usize = 30;
const AFTER: usize = 120;
const END: usize = 12;

static ERROR: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r"(?ix) (?:error|exception)\b | \b(?: fatal | fail(?:ed|ure|s)? | abort(?:ed|ing)? | cannot | can't | could\ ?n[o']t
        | unable\ to | not\ (?:found|available|supported) | no\ such | denied | invalid | killed | terminated | panic(?:ked)? | timed\ out | refused )\b",
    )
});
/// Counts of nothing, and the numerical errors that solvers print.
static NO_ERROR: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r"(?ix) \b(?:0|no|without)\ (?:tests?\ )?(?:error|fail) | (?:error|fail)\w*\W{1,6}0(?:\s|$|,)
        | error[\w\ ()]{0,24}[\ :=]+-?\d+\.\d | \bignor",
    )
});
/// What launchers print after any failure.
static BOILERPLATE: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r"(?ix) mpi_abort | srun: | slurmstepd | \bHYD\w*_ | \[(?:proxy|mpiexec)[:@] | job\ has\ been\ aborted | primary\ job
        | to\ be\ terminated | aborting\ job | mpi_errors_are_fatal | will\ now\ abort | local\ abort | for\ some\ reason
        | likely\ to\ abort | fail\ during | internal\ failure | help\ /\ error | error\ occurred\ in | error\ stack",
    )
});
/// The line of a Python traceback, or of C++'s last words, that has the exception's text.
static EXCEPTION: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"^(?:[\w.]*(?:Error|Exception|Interrupt)\b|what\(\):)"));
/// A line of MPICH's error stack that says something.
static STACK_LINE: LazyLock<Regex> = LazyLock::new(|| pattern(r"^[\w()]+\(\d*\)\.*: +\S"));

fn is_error(line: &[u8]) -> bool {
    ERROR.is_match(line) && !NO_ERROR.is_match(line)
}

/// The line that most likely gives the reason for the failure that `line` reports.
pub fn near(window: &TextWindow, line: usize) -> Option<Quote> {
    let (text, after) = (window.words(line), || window.following(line).take(AFTER));
    let found = if text.contains("Traceback") || text.contains("terminate called") {
        after().find(|&next| EXCEPTION.is_match(window.body(next)))
    } else if text.contains("error stack") {
        let stack = after().take_while(|&next| window.body(next).contains(&b'('));
        stack.filter(|&next| STACK_LINE.is_match(window.body(next))).last()
    } else if let Some(result) = after().take(12).position(|next| window.words(next).contains("> Returned")) {
        // Open MPI's banner names the step that failed, above what that returned.
        after().take(result).last()
    } else {
        let is_reason =
            |&before: &usize| is_error(window.body(before)) && !BOILERPLATE.is_match(window.body(before));
        let found = (line.saturating_sub(BEFORE)..line).rfind(is_reason);
        // A heading such as `ERROR:` has its text below it.
        found.map(|found| found + usize::from(window.body(found).trim_ascii().len() < 10 && found + 1 < line))
    };
    found.map(|line| Quote::of(window, line))
}

/// The first error among the last lines of an input.
pub fn at_end(window: &TextWindow) -> Option<Quote> {
    let mut last = window.lines.len().saturating_sub(END)..window.lines.len();
    last.find(|&line| is_error(window.body(line))).map(|line| Quote::of(window, line))
}

pub fn add(places: &Locations, facts: &Observations, last_error: Option<&Quote>, drafts: &mut Drafts) {
    let cite = |quote: &Quote| format!("{}: {}", places.name(quote.at), quote.text);
    for draft in drafts.all.iter_mut().filter(|draft| draft.is_vague) {
        let is_quoted = |at: u64| draft.quotes.iter().any(|quote| quote.at == at);
        let signs = facts.of(draft.id).filter(|sign| is_quoted(sign.at()));
        let reason =
            signs.take(3).find_map(|sign| sign.reason.as_ref().filter(|reason| !is_quoted(reason.at)));
        if let Some(reason) = reason {
            draft.remarks.insert(0, format!("The reason may be at {}", cite(reason)));
        }
    }
    if drafts.all.iter().any(|draft| draft.severity == Severity::Fatal) {
        return;
    }
    // A message takes several lines, of which a finding may quote any.
    let is_explained = |quote: &&Quote| {
        drafts
            .all
            .iter()
            .flat_map(|draft| &draft.quotes)
            .any(|known| known.at.abs_diff(quote.at) <= END as u64)
    };
    let clues = ["abort", "abort-signal", "other-error", "hawser-message"];
    let errors = clues.into_iter().flat_map(|clue| facts.of(clue)).map(|error| &error.quote);
    let last_error = last_error.filter(|_| !facts.has("absent-key"));
    if let Some(error) = errors.chain(last_error).filter(|quote| !is_explained(quote)).min() {
        drafts.note(format!(
            "The log holds what may be an error of no known kind, so it may not be healthy. The first is at {}",
            cite(error)
        ));
    }
}
