//! Making communicators out of another one's members.

use hawser_proto::{Result, error};

use super::{Blocking, Waiter};
use crate::{CommId, Group, Members};

/// As a color, `MPI_UNDEFINED`.
pub(crate) const NO_COLOR: i64 = -1;

impl<W: Waiter> Blocking<W> {
    fn make_comm(&mut self, parent: CommId, members: Members) -> Result<Option<CommId>> {
        let (comm, request) = self.coll().start_comm(parent, members)?;
        self.wait_for_success(request).and(Ok(comm))
    }

    /// With no tag every member of `parent` calls this, and with one only those in `group`, which get a communicator.
    pub fn create_comm(&mut self, parent: CommId, group: Group, tag: Option<i32>) -> Result<Option<CommId>> {
        if let Some(tag) = tag {
            let (comm, request) = self.coll().start_comm_within(parent, group, tag)?;
            return self.wait_for_success(request).and(Ok(comm));
        }
        if self.comms.remote_group(parent)?.is_none() {
            return self.make_comm(parent, group.into());
        }
        self.comms.check_subset(parent, &group)?;
        let rank = group.rank_of(self.me());
        self.split_comm(parent, rank.map(|_| 0), rank.unwrap_or(0) as i32)
    }

    pub fn duplicate_comm(&mut self, comm: CommId) -> Result<CommId> {
        let (copy, request) = self.coll().start_duplicate(comm)?;
        self.wait_for_success(request).and(Ok(copy))
    }

    /// `color` is `None` for `MPI_UNDEFINED`.
    pub fn split_comm(&mut self, comm: CommId, color: Option<i32>, key: i32) -> Result<Option<CommId>> {
        if let Some(color @ ..0) = color {
            return Err(error!(Arg, "invalid color {color}: it must not be negative"));
        }
        self.split_by(comm, color.map_or(NO_COLOR, i64::from), key)
    }

    /// A rank whose color is [`NO_COLOR`] gets `None`.
    pub(crate) fn split_by(&mut self, comm: CommId, color: i64, key: i32) -> Result<Option<CommId>> {
        let choices = self.gather_from_everyone(comm, [color, key.into()])?;
        let members = &self.comms.get(comm)?.members;
        let alike = |ranks: std::ops::Range<usize>| {
            let mut ranks =
                Vec::from_iter(ranks.filter(|&rank| color != NO_COLOR && choices[rank][0] == color));
            ranks.sort_by_key(|&rank| choices[rank][1]);
            Group::from_iter(ranks.into_iter().map(|rank| members.everyone.at(rank)))
        };
        let chosen = match members.sides() {
            None => alike(0..choices.len()).into(),
            Some(sides) => match alike(sides.remote) {
                remote if remote.size() == 0 => remote.into(),
                remote => Members::between(alike(sides.local.clone()), remote, sides.local.start == 0),
            },
        };
        self.make_comm(comm, chosen)
    }

    /// Joins an intercommunicator's groups. One that is `high` goes after one that is not.
    pub fn merge_comm(&mut self, comm: CommId, high: bool) -> Result<CommId> {
        let sides = self.comms.get(comm)?.members.sides();
        let sides = sides.ok_or_else(|| error!(Comm, "the communicator is not an intercommunicator"))?;
        let highs = self.gather_from_everyone(comm, u8::from(high))?;
        let order = |side: &std::ops::Range<usize>| (highs[side.start], side.start);
        let Members { group, remote, .. } = self.comms.get(comm)?.members.clone();
        let merged = Members::between(group, remote, order(&sides.local) < order(&sides.remote)).everyone;
        Ok(self.make_comm(comm, merged.into())?.expect("this process is a member"))
    }
}
