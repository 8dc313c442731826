//! Tells causes from their echoes. An echo is no finding of its own: its cause names it, so that nothing
//! is hidden. Only failures of the same run can echo each other.

use super::Locations;
use super::draft::{DraftFinding, Drafts, SYMPTOMS};
use super::facts::Observations;
use super::table::TABLE;
use crate::Severity;

/// The kinds in which a rank dies, and the errors that its peers then get.
const DEATHS: [&str; 5] =
    ["rank-killed", "app-crash", "mpi-library-crash", "crash-no-frames", "message-truncated"];
const PEER_ERRORS: [&str; 3] = ["transport-retry-exceeded", "rdma-access-error", "roce-packet-loss"];

fn explains(cause: &DraftFinding, echo: &DraftFinding, facts: &Observations) -> bool {
    let is_earlier = cause.first_line() <= echo.first_line();
    // The scheduler reports a lack of memory only when the step has ended.
    let is_out_of_memory = cause.id == "rank-killed" && facts.has("out-of-memory");
    // A launcher lists the ranks that it killed in any order with the one that crashed.
    let is_cleanup = echo.id == "rank-killed" && DEATHS.contains(&cause.id);
    // The library aborts after an error of its own, which other ranks' output may have pushed further down.
    let is_abort = |draft: &DraftFinding| draft.follows && draft.id == "mpi-library-crash";
    cause.severity == Severity::Fatal
        && if echo.follows {
            is_earlier || is_cleanup || is_out_of_memory || is_abort(echo) && !cause.follows
        } else {
            PEER_ERRORS.contains(&echo.id)
                && DEATHS.contains(&cause.id)
                && !is_abort(cause)
                && (is_earlier || is_out_of_memory)
        }
}

/// Whether `other` says more than `vague` does, and is not just what came of it.
fn is_more_telling(other: &DraftFinding, vague: &DraftFinding) -> bool {
    if other.is_vague {
        // A rank that loses its peer often raises an error, so neither of these explains the other.
        return TABLE.place(other.id) < TABLE.place(vague.id)
            && (other.id, vague.id) != ("app-error", "peer-lost");
    }
    let is_death = DEATHS.contains(&other.id) && other.id != "message-truncated";
    let comes_of_it = match vague.id {
        "unknown-failure" => false,
        "peer-lost" => other.follows && is_death && other.id != "rank-killed",
        id if SYMPTOMS.contains(&id) => other.follows && is_death,
        "rank-left-early" => other.follows || is_death || PEER_ERRORS.contains(&other.id),
        _ => other.follows || is_death,
    };
    other.severity == Severity::Fatal && !(comes_of_it && vague.first_line() <= other.first_line())
}

/// Leaves a vague finding only the runs of which nothing better is known.
fn drop_the_vague(places: &Locations, drafts: &mut Vec<DraftFinding>) {
    drafts.sort_by_key(|draft| TABLE.place(draft.id));
    for index in 0..drafts.len() {
        let vague = &drafts[index];
        if !vague.is_vague {
            continue;
        }
        let better = drafts.iter().filter(|other| other.id != vague.id && is_more_telling(other, vague));
        let runs = Vec::from_iter(better.flat_map(|other| &other.quotes).map(|quote| places.run(quote.at)));
        drafts[index].quotes.retain(|quote| !runs.contains(&places.run(quote.at)));
        drafts[index].follows = false;
    }
    drafts.retain(|draft| !draft.is_vague || !draft.quotes.is_empty());
}

pub fn fold(places: &Locations, facts: &Observations, drafts: &mut Drafts) {
    let drafts = &mut drafts.all;
    drop_the_vague(places, drafts);
    drafts.sort_by_key(DraftFinding::first_line);
    // Go from the last to the first, so that a chain of echoes ends up under its root cause.
    for index in (0..drafts.len()).rev() {
        let echo = &drafts[index];
        let shares_runs = |cause: &DraftFinding| {
            echo.quotes
                .iter()
                .all(|line| cause.quotes.iter().any(|other| places.run(other.at) == places.run(line.at)))
        };
        let cause = drafts
            .iter()
            .find(|cause| cause.id != echo.id && explains(cause, echo, facts) && shares_runs(cause));
        let Some(cause) = cause.map(|cause| cause.id) else { continue };
        let echo = drafts.remove(index);
        let place = places.name(echo.first_line());
        let remark = if echo.follows && echo.id.ends_with("crash") {
            format!("The backtrace at {place} is an abort on purpose after this error, not a crash.")
        } else {
            format!("What looks like {} at {place} is most likely an echo of this.", echo.id)
        };
        if let Some(cause) = drafts.iter_mut().find(|draft| draft.id == cause) {
            cause.remark(remark);
        }
    }
    // A failure to link belongs to no run.
    let ends_a_run =
        |draft: &DraftFinding| draft.severity == Severity::Fatal && draft.id != "dev-library-missing";
    let fatal: Vec<_> =
        drafts.iter().filter(|draft| ends_a_run(draft)).map(|draft| (draft.id, draft.first_line())).collect();
    for draft in drafts.iter_mut().filter(|draft| ends_a_run(draft)) {
        let first = draft.first_line();
        if let Some((id, _)) =
            fatal.iter().find(|(_, at)| *at < first && places.run(*at) == places.run(first))
        {
            draft.remark(format!(
                "The log cannot tell whether this follows from {id}, which came first. Treat that first."
            ));
        }
        if draft.follows && !DEATHS.contains(&draft.id) && draft.id != "rank-left-early" {
            draft.remark("These lines can also follow from a failure that the log does not show. Look for an earlier error of any rank.");
        }
        if draft.follows
            && draft.id == "rank-killed"
            && facts.first("abort").is_some_and(|abort| abort.at() < first)
        {
            draft.severity = Severity::Warning;
            draft.remark("A rank had already failed, so this is probably the launcher ending the rest. The cause is above.");
        }
    }
}
