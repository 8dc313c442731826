//! Making communicators out of another one's members.

use hawser_proto::{Peer, Result, error};
use zerocopy::{FromBytes, IntoBytes};

use super::{Blocking, Waiter};
use crate::{CommId, Group, Members};

/// As a color, `MPI_UNDEFINED`.
const NO_COLOR: i32 = -1;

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

    /// A duplicate for messages of our own. The program cannot revoke it, so a death does.
    pub(crate) fn duplicate_for_library(&mut self, comm: CommId) -> Result<CommId> {
        let copy = self.duplicate_comm(comm)?;
        self.comms.get(copy)?.is_fragile.set(true);
        Ok(copy)
    }

    /// `color` is `None` for `MPI_UNDEFINED`.
    pub fn split_comm(&mut self, comm: CommId, color: Option<i32>, key: i32) -> Result<Option<CommId>> {
        if let Some(color @ ..0) = color {
            return Err(error!(Arg, "invalid color {color}: it must not be negative"));
        }
        self.split_by(comm, color, key)
    }

    /// A split whose colors mostly stand for parts of a host, and then go no further than the host.
    ///
    /// `is_near` tells the peers of this host. A rank whose color ranks of other hosts may have says that it
    /// `spans_hosts`. One with no color cannot know what the others ask for, so all first agree on that.
    pub fn split_comm_by_place(
        &mut self,
        comm: CommId,
        (color, spans_hosts): (Option<u64>, bool),
        key: i32,
        is_near: impl Fn(Peer) -> bool,
    ) -> Result<Option<CommId>> {
        let (color, members) = (color.map(|color| (color >> 1) as i64), &self.comms.get(comm)?.members);
        let near = members.subset(|ranks| {
            ranks.map(|rank| members.everyone.at(rank)).filter(|&peer| is_near(peer)).collect()
        });
        if near.everyone.size() == members.everyone.size() || self.holds_anywhere(comm, spans_hosts)? {
            return self.split_by(comm, color, key);
        }
        let Some(host) = self.make_comm(comm, near)? else { return Ok(None) };
        let child = self.split_by(host, color, key);
        self.free_comm(host).and(child)
    }

    /// Each rank sends two values of the color's type. No color is negative.
    fn split_by<C>(&mut self, comm: CommId, color: Option<C>, key: i32) -> Result<Option<CommId>>
    where
        C: Copy + Ord + From<i32> + FromBytes + IntoBytes,
    {
        let choices = self.gather_from_everyone(comm, [color.unwrap_or(NO_COLOR.into()), key.into()])?;
        let members = &self.comms.get(comm)?.members;
        let alike = members.subset(|ranks| {
            let mut ranks = Vec::from_iter(ranks.filter(|&rank| Some(choices[rank][0]) == color));
            ranks.sort_by_key(|&rank| choices[rank][1]);
            ranks.into_iter().map(|rank| members.everyone.at(rank)).collect()
        });
        self.make_comm(comm, alike)
    }

    /// Joins an intercommunicator's groups. One that is `high` goes after one that is not.
    pub fn merge_comm(&mut self, comm: CommId, high: bool) -> Result<CommId> {
        let groups = self.comms.get(comm)?.members.intercomm_ranges();
        let groups = groups.ok_or_else(|| error!(Comm, "the communicator is not an intercommunicator"))?;
        let highs = self.gather_from_everyone(comm, u8::from(high))?;
        let order = |side: &std::ops::Range<usize>| (highs[side.start], side.start);
        let Members { group, remote, .. } = self.comms.get(comm)?.members.clone();
        let merged =
            Members::of_intercomm(group, remote, order(&groups.local) < order(&groups.remote)).everyone;
        Ok(self.make_comm(comm, merged.into())?.expect("this process is a member"))
    }
}
