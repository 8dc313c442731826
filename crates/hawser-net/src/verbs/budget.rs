//! Keeps a rail from posting more work than its completion queue can hold, since an overrun breaks that for good.
//!
//! Every posted operation counts, signalled or not: when a queue pair fails, all that is outstanding on it completes
//! with an error. An unsignalled send is retired only by a later completion on its queue pair, which an idle path
//! never has. So the two kinds have separate budgets, and with that of unsignalled sends used up, sends are signalled.

use super::in_flight::Operation;

/// Signalling every send would cost a completion each, and signalling none would fill the send queue.
const SIGNAL_EVERY: u32 = 8;

pub(super) struct CompletionBudget {
    signalled: usize,
    unsignalled: usize,
}

impl CompletionBudget {
    /// Returns the budget for a rail with that many receive slots, and the completions that it needs room for
    /// beside those of receives. With them that is just under a power of two, to which devices round up.
    pub fn new(receives: usize) -> (Self, usize) {
        let budget = Self { signalled: 8 * receives, unsignalled: 18 * receives };
        // The connecting thread posts these, one at a time for each dial.
        let dial_probes = 4 * receives;
        let entries = budget.signalled + budget.unsignalled + dial_probes;
        (budget, entries)
    }

    /// Whether one more operation of any kind may be posted.
    #[inline]
    pub fn has_room(&self) -> bool {
        self.signalled > 0
    }

    /// The form in which to post a send that needs no slot, and has this number on its queue pair.
    #[inline]
    pub fn unslotted_send(&self, number: u32) -> Operation {
        Operation::Unslotted { signalled: number.is_multiple_of(SIGNAL_EVERY) || self.unsignalled == 0 }
    }

    #[inline]
    pub fn take(&mut self, operation: Operation) {
        *self.of(operation) -= 1;
    }

    #[inline]
    pub fn give_back(&mut self, operation: Operation) {
        *self.of(operation) += 1;
    }

    #[inline]
    fn of(&mut self, operation: Operation) -> &mut usize {
        if operation.is_signalled() { &mut self.signalled } else { &mut self.unsignalled }
    }
}

#[cfg(test)]
mod tests {
    use super::super::QUEUE_DEPTH;
    use super::*;

    /// Posts up to `depth` such sends on each of `pairs` queue pairs, none of which completes.
    fn fill(budget: &mut CompletionBudget, pairs: usize, depth: usize) -> Vec<Operation> {
        let numbers = (0..pairs).flat_map(|_| 1..=depth as u32);
        let post = |number| {
            let operation = budget.has_room().then(|| budget.unslotted_send(number))?;
            budget.take(operation);
            Some(operation)
        };
        numbers.map_while(post).collect()
    }

    #[test]
    fn all_that_a_link_cut_flushes_from_many_queue_pairs_fits_the_completion_queue() {
        for receives in [8, 64, 256] {
            let (mut budget, entries) = CompletionBudget::new(receives);
            let flushed = fill(&mut budget, 384, QUEUE_DEPTH).len();
            assert!(!budget.has_room() && flushed <= entries, "{flushed} completions for {entries} entries");
        }
    }

    #[test]
    fn idle_paths_that_hold_every_unsignalled_send_stop_no_other_path() {
        let (mut budget, _) = CompletionBudget::new(8);
        let idle = fill(&mut budget, 24, SIGNAL_EVERY as usize - 1);
        idle.into_iter().filter(|sent| sent.is_signalled()).for_each(|sent| budget.give_back(sent));
        let busy = fill(&mut budget, 1, QUEUE_DEPTH);
        assert!(busy.len() == QUEUE_DEPTH && busy.iter().all(|sent| sent.is_signalled()));
    }
}
