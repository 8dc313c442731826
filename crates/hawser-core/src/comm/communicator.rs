//! One communicator: its members, its context, and the counters that keep its operations in step.

use std::any::Any;
use std::cell::{Cell, OnceCell, RefCell};
use std::ops::Range;
use std::rc::Rc;

use hawser_proto::plan::{GroupRanges, Layout};
use hawser_proto::{Error, error};
use rustc_hash::FxHashMap;

use super::{Context, Group};
use crate::objects::CommId;

/// Who is in a communicator.
#[derive(Clone)]
pub struct Members {
    pub(crate) group: Group,
    /// Whom ranks name in point-to-point calls: the other group of an intercommunicator, or else `group`.
    pub(crate) remote: Group,
    /// Both groups, in the same order at every member. Collectives run on these ranks.
    pub(crate) everyone: Group,
    /// Where `group` starts among them.
    first: usize,
}

impl From<Group> for Members {
    fn from(group: Group) -> Self {
        Self { remote: group.clone(), everyone: group.clone(), group, first: 0 }
    }
}

impl Members {
    /// Those of an intercommunicator. Exactly one of its two groups says that it `comes_first`.
    pub fn of_intercomm(group: Group, remote: Group, comes_first: bool) -> Self {
        let (low, high) = if comes_first { (&group, &remote) } else { (&remote, &group) };
        let everyone = low.followed_by(high);
        Self { first: if comes_first { 0 } else { remote.size() }, group, remote, everyone }
    }

    /// Where this process's group lies among both.
    pub(crate) fn local(&self) -> Range<usize> {
        self.first..self.first + self.group.size()
    }

    /// What `choose` takes of each group, which it is given as ranks of `everyone`. Nobody, if it leaves one empty.
    pub(crate) fn subset(&self, choose: impl Fn(Range<usize>) -> Group) -> Self {
        let Some(groups) = self.intercomm_ranges() else { return choose(0..self.group.size()).into() };
        match [choose(groups.local), choose(groups.remote)] {
            [group, remote] if group.size() == 0 || remote.size() == 0 => Group::default().into(),
            [group, remote] => Self::of_intercomm(group, remote, self.first == 0),
        }
    }

    /// `None` unless they are an intercommunicator's.
    #[inline(always)]
    pub(crate) fn intercomm_ranges(&self) -> Option<GroupRanges> {
        let (own, all) = (self.group.size(), self.everyone.size());
        (own < all).then_some(match self.first {
            0 => GroupRanges { local: 0..own, remote: own..all },
            first => GroupRanges { local: first..all, remote: 0..first },
        })
    }
}

/// The table and each request hold one, so a communicator that is freed lasts as long as its requests. None may leave
/// the engine, whose lock guards the count.
pub(crate) type Comm = Rc<Communicator>;

pub(crate) struct Communicator {
    pub id: CommId,
    pub members: Members,
    pub rank: usize,
    /// Final once the request that makes the communicator is done.
    pub context: Cell<Context>,
    /// Count the nonblocking collectives and the blocking ones, which gives each a tag of its own. As in other MPIs,
    /// ranks need not agree on the order between the two kinds.
    pub collectives: [Cell<i32>; 2],
    pub persistent_collectives: Cell<i32>,
    /// A collective on it has failed here, and may have left messages behind.
    pub has_failed_collective: Cell<bool>,
    pub is_revoked: Cell<bool>,
    /// A death has failed one of its collectives here. The others are out of step then, so all later ones fail.
    pub is_broken: Cell<bool>,
    /// The death of a member revokes it.
    pub is_fragile: Cell<bool>,
    /// How many deaths of its members the program has acknowledged.
    pub acknowledged: Cell<usize>,
    /// Counts its agreements, which take no turn among the collectives.
    pub agreements: Cell<u64>,
    /// Counts the collectives that `HAWSER_CHECK` has compared.
    pub checked_turns: Cell<u64>,
    /// Counts partitioned requests by whether they send, rank and tag. Those with equal numbers match.
    pub partitioned: RefCell<FxHashMap<(bool, i32, i32), u64>>,
    /// How many of its requests go on with nobody waiting for them.
    pub detached: Cell<usize>,
    /// What a language interface keeps with it: its name, topology and so on.
    pub(super) interface_data: RefCell<Option<Box<dyn Any + Send>>>,
    /// The program has freed it.
    pub(super) is_released: Cell<bool>,
    /// Of its own group, and of both if there are two.
    pub(super) layouts: [OnceCell<Rc<Layout>>; 2],
}

impl Communicator {
    pub(super) fn new(id: CommId, members: Members, rank: usize, context: Context) -> Self {
        Self {
            id,
            members,
            rank,
            context: Cell::new(context),
            collectives: Default::default(),
            persistent_collectives: Cell::new(0),
            has_failed_collective: Cell::new(false),
            is_revoked: Cell::new(false),
            is_broken: Cell::new(false),
            is_fragile: Cell::new(false),
            acknowledged: Cell::new(0),
            agreements: Cell::new(0),
            checked_turns: Cell::new(0),
            partitioned: RefCell::default(),
            detached: Cell::new(0),
            interface_data: RefCell::default(),
            is_released: Cell::new(false),
            layouts: Default::default(),
        }
    }

    /// The error of all communication on it, if it has been revoked.
    #[inline]
    pub fn revocation(&self) -> Option<Error> {
        self.is_revoked.get().then(|| match self.is_fragile.get() {
            true => error!(ProcFailed, "a process that takes part in the call has died"),
            false => error!(Revoked, "the communicator has been revoked"),
        })
    }

    /// This process's rank among both groups.
    #[inline(always)]
    pub fn rank_in_union(&self) -> usize {
        self.members.first + self.rank
    }
}
