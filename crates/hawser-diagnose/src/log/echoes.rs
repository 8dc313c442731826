//! Tells causes from their echoes. An echo is no finding of its own: its cause names it, so that nothing
//! is hidden. Only failures of the same run can echo each other.

use super::Locations;
use super::draft::{DraftFinding, Drafts};
use super::facts::Observations;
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

pub fn fold(places: &Locations, facts: &Observations, drafts: &mut Drafts) {
    let drafts = &mut drafts.all;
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
        if draft.follows
            && draft.id == "rank-killed"
            && facts.first("abort").is_some_and(|abort| abort.at() < first)
        {
            draft.severity = Severity::Warning;
            draft.remark("A rank had already failed, so this is probably the launcher ending the rest. The cause is above.");
        }
    }
}
