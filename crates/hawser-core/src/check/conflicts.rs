//! Accesses of different ranks to one place in a window.
//!
//! Origins send lists of their accesses to the targets, which compare those of one *era*: a stretch in which nothing
//! can have put them in order. That is a fence epoch, or an exposure epoch. Under shared locks it is the time since a
//! collective, for a rank that has done nothing else since, and makes no access after it has waited for one.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use hawser_proto::Peer;

use super::Check;
use super::ledger::{Ledger, Use};
use super::notes::Note;
use super::report::{Kind, Mistake, Site};

/// A rank lists this many ranges in an era.
pub(super) const MAX_RANGES: usize = 4096;
/// Lists from different origins do not come in order, so a target keeps this many eras.
const KEPT_ERAS: usize = 8;

/// The collective that began it: the context and the first member of its communicator, since the colours of a split share
/// a context, and its turn.
pub(super) type Era = (u64, u32, u64);
/// Whichever exposure epoch is open. An origin's list comes before its completion does.
pub(super) const EXPOSURE: Era = (0, 0, u64::MAX);

/// With its bytes in the window.
type Access = (Site, Use, Range<usize>);

/// Accesses, by their targets and the contexts of their windows.
#[derive(Default)]
pub(super) struct Log {
    lists: BTreeMap<(Peer, u64), Vec<Access>>,
    ranges: usize,
}

impl Log {
    pub fn add(&mut self, target: (Peer, u64), site: &Site, usage: Use, ranges: &[Range<usize>]) {
        for range in ranges.iter().take(MAX_RANGES - self.ranges) {
            self.lists.entry(target).or_default().push((site.clone(), usage, range.clone()));
            self.ranges += 1;
        }
    }
}

#[derive(Default)]
pub(super) struct Conflicts {
    /// The last blocking collective, and the accesses under shared locks since. `None` if they may be in some order.
    passive: Option<(Era, Log)>,
    /// Since then the rank has only taken shared locks and started accesses.
    pub is_quiet: bool,
    /// As a target, by the window's context.
    eras: VecDeque<((u64, Era), Ledger<Site>)>,
}

impl Conflicts {
    /// For an access under a lock.
    pub fn passive_log(&mut self, is_comparable: bool) -> Option<&mut Log> {
        self.passive.take_if(|_| !self.is_quiet || !is_comparable);
        self.passive.as_mut().map(|(_, log)| log)
    }

    pub fn end_exposure(&mut self, window: u64) {
        self.eras.retain(|(key, _)| *key != (window, EXPOSURE));
    }
}

pub(super) fn conflict(
    earlier: (Use, &Site),
    later: (Use, &Site),
    range: &Range<usize>,
    target: Peer,
) -> Mistake {
    let what = "two accesses to one place in a window have no synchronisation between them";
    let place = format!("bytes {} to {} of the window of rank {}", range.start, range.end - 1, target.0);
    let mistake = Mistake::new(Kind::OneSidedConflict, what);
    let mistake = mistake.with(later.1, format_args!("{} {place}", later.0.verb()));
    mistake.with(earlier.1, format_args!("{} some of them", earlier.0.verb()))
}

impl Check<'_> {
    pub fn publish(&mut self, era: Era, log: Log) {
        for ((target, window), list) in log.lists {
            let accesses =
                list.into_iter().map(|(site, usage, range)| (self.introduce(target, &site), usage, range));
            let accesses = accesses.collect();
            self.send_note(target, &Note::Accesses { window, era, accesses });
        }
    }

    /// For a blocking collective.
    pub fn begin_era(&mut self, era: Era) {
        self.own.conflicts.is_quiet = true;
        if let Some((ended, log)) = self.own.conflicts.passive.replace((era, Log::default())) {
            self.publish(ended, log);
        }
    }

    /// The accesses are all one origin's, which has compared them with each other.
    pub fn compare_accesses(&mut self, window: u64, era: Era, accesses: Vec<Access>) {
        let eras = &mut self.own.conflicts.eras;
        let known =
            eras.iter().position(|(key, _)| *key == (window, era)).and_then(|index| eras.remove(index));
        let (key, mut ledger) = known.unwrap_or(((window, era), Ledger::default()));
        for (site, usage, range) in &accesses {
            if let Some(other) =
                ledger.clashes(*usage, range.clone()).find(|(_, other)| other.rank != site.rank)
            {
                self.report(conflict(other, (*usage, site), range, self.engine.me()));
            }
        }
        accesses.into_iter().for_each(|(site, usage, range)| _ = ledger.enter(usage, range, site));
        self.own.conflicts.eras.truncate(KEPT_ERAS - 1);
        self.own.conflicts.eras.push_front((key, ledger));
    }
}
