//! The operations posted on one queue pair, and which of them a completion retires.
//!
//! A completion also retires the sends before it, but never a read: Soft-iWARP completes a send as soon as it has
//! left, ahead of earlier reads whose data is still to come.

use std::collections::VecDeque;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Operation {
    /// A send that is inline, or from a retained frame.
    Unslotted {
        signalled: bool,
    },
    Send {
        slot: u16,
    },
    /// With a slot, it is copied to the address `into` when it completes.
    Read {
        bytes: u32,
        slot: Option<u16>,
        into: usize,
    },
    Write {
        bytes: u32,
        slot: Option<u16>,
    },
    Probe,
}

impl Operation {
    /// Whether it completes even if it succeeds.
    #[inline]
    pub fn is_signalled(self) -> bool {
        self != Self::Unslotted { signalled: false }
    }
}

#[derive(Default)]
pub(super) struct InFlight {
    /// Oldest first; the first is operation number `retired`.
    operations: VecDeque<Operation>,
    retired: u32,
    /// How many of them lie at or before the newest one that has completed.
    passed: usize,
}

impl InFlight {
    pub fn len(&self) -> usize {
        self.operations.len()
    }

    pub fn retired(&self) -> u32 {
        self.retired
    }

    pub fn next_number(&self) -> u32 {
        self.retired.wrapping_add(self.len() as u32)
    }

    pub fn push(&mut self, operation: Operation) {
        self.operations.push_back(operation);
    }

    pub fn awaits_completion(&self) -> bool {
        self.operations.iter().any(|operation| operation.is_signalled())
    }

    /// The operation with that number, unless it is retired, and how many of the oldest are now over.
    pub fn complete(&mut self, number: u32) -> Option<(Operation, usize)> {
        let index = number.wrapping_sub(self.retired) as usize;
        let operation = *self.operations.get(index)?;
        self.passed = self.passed.max(index + 1);
        let is_open = |at: &usize| {
            *at != index && matches!(self.operations[*at], Operation::Read { .. } | Operation::Probe)
        };
        Some((operation, (0..self.passed).find(is_open).unwrap_or(self.passed)))
    }

    #[inline]
    pub fn retire_oldest(&mut self) -> Operation {
        self.retired = self.retired.wrapping_add(1);
        self.passed = self.passed.saturating_sub(1);
        self.operations.pop_front().expect("only what was posted is retired")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_send_that_overtakes_reads_ends_none_of_them() {
        let (quiet, send) = (Operation::Unslotted { signalled: false }, Operation::Send { slot: 0 });
        let (read, first) = (Operation::Read { bytes: 1, slot: None, into: 0 }, u32::MAX - 2);
        let operations = [quiet, read, quiet, Operation::Probe, send, quiet].into();
        let mut in_flight = InFlight { operations, retired: first, passed: 0 };
        let mut complete = |index| {
            let (operation, count) = in_flight.complete(first.wrapping_add(index))?;
            (0..count).for_each(|_| _ = in_flight.retire_oldest());
            Some((operation, count))
        };
        assert_eq!(complete(4), Some((send, 1)));
        assert_eq!(complete(1), Some((read, 2)));
        assert_eq!(complete(3), Some((Operation::Probe, 2)));
        assert_eq!(complete(0), None);
        assert!(in_flight.len() == 1 && !in_flight.awaits_completion());
    }
}
