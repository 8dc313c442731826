//! The collectives by which the members of a new communicator agree on its context.

use hawser_data::UserBuf;
use hawser_proto::envelope::Envelope;
use hawser_proto::plan::{Plan, Span};
use hawser_proto::{Result, error};

use super::tag::{Kind, next_envelope};
use super::{Coll, Schedule};
use crate::comm::{Context, Group, Members};
use crate::objects::{CommId, RequestId};
use crate::p2p::checked_tag;

impl Coll<'_> {
    /// The duplicate is usable once the request is done.
    pub fn start_duplicate(&mut self, comm: CommId) -> Result<(CommId, RequestId)> {
        let members = self.comms.get(comm)?.members.clone();
        let (copy, request) = self.start_subset(comm, members)?;
        let copy = copy.expect("a rank is in its communicator's group");
        self.comms.share_layouts(comm, copy)?;
        Ok((copy, request))
    }

    /// Starts making a communicator, which is usable once the request is done. Every member of `parent` calls
    /// this, and members that differ are disjoint.
    pub fn start_comm(&mut self, parent: CommId, members: Members) -> Result<(Option<CommId>, RequestId)> {
        self.comms.check_subset(parent, &members.everyone)?;
        self.start_subset(parent, members)
    }

    fn start_subset(&mut self, parent: CommId, members: Members) -> Result<(Option<CommId>, RequestId)> {
        let schedule = self.empty_schedule(parent)?;
        let envelope = next_envelope(self.comms.get(parent)?, false, Kind::Comm_dup);
        let layout =
            self.comms.union_layout(self.comms.get(parent)?, |peer| self.p2p.transports.domain_of(peer));
        self.agree_on_context(schedule, envelope, members, |plan, drawn| plan.broadcast(&layout, drawn, 0))
    }

    /// Like [`Self::start_comm`], but only the members of `group` call it.
    pub fn start_comm_within(
        &mut self,
        parent: CommId,
        group: Group,
        tag: i32,
    ) -> Result<(Option<CommId>, RequestId)> {
        let all = self.comms.only_group(parent)?.clone();
        let tag = self.comms.check_subset(parent, &group).and(checked_tag(tag))?;
        let in_parent = |member| all.rank_of(group.at(member)).expect("it is a subset");
        let Some(member) = group.rank_of(self.p2p.transports.me()) else {
            return Ok((None, RequestId::COMPLETED));
        };
        let (schedule, context) =
            (self.empty_schedule(parent)?, self.comms.get(parent)?.context.get().subgroup());
        self.agree_on_context(
            schedule,
            Envelope { context, source: in_parent(member) as i32, tag },
            group.clone().into(),
            |plan, drawn| {
                plan.among(member, group.size(), in_parent, |plan| plan.broadcast_by_tree(drawn, 0));
            },
        )
    }

    /// Like [`Self::start_comm_within`] with no parent: the members find each other by `label`, which is the
    /// same at each of them and differs from that of any other such call under way.
    pub(crate) fn start_comm_by_label(&mut self, group: Group, label: &[u8]) -> Result<(CommId, RequestId)> {
        let rank = group.rank_of(self.p2p.transports.me());
        let rank = rank.ok_or_else(|| error!(Group, "this process is not in the group"))?;
        let mut schedule = self.own.cache.take_unused();
        schedule.begin(CommId::SELF, rank, &group);
        let envelope = Envelope { context: Context::derived(label).subgroup(), source: rank as i32, tag: 0 };
        let (comm, request) = self.agree_on_context(schedule, envelope, group.into(), |plan, drawn| {
            // Once all have started, each can read its neighbours' domains, on which later plans depend.
            plan.disseminate();
            plan.broadcast_by_tree(drawn, 0)
        })?;
        self.p2p.state.matcher.close(envelope.context);
        Ok((comm.expect("this process is a member"), request))
    }

    /// Every member draws a context, and `spread` replaces the others' with the first one's.
    fn agree_on_context(
        &mut self,
        mut schedule: Box<Schedule>,
        envelope: Envelope,
        members: Members,
        spread: impl FnOnce(&mut Plan, Span),
    ) -> Result<(Option<CommId>, RequestId)> {
        let drawn = schedule.plan.scratch(size_of::<u64>());
        spread(&mut schedule.plan, drawn);
        self.own.cache.provide_scratch(&mut schedule)?;
        let context = self.comms.draw_context();
        schedule.buffer(drawn).write_at(0, &context.0.to_ne_bytes());
        (schedule.envelope, schedule.new_comm) = (envelope, self.comms.add(members, context));
        Ok((schedule.new_comm, self.launch(schedule)))
    }

    /// Swaps bytes with one rank of `id`, apart from all of the program's messages.
    pub(crate) fn start_leader_exchange(
        &mut self,
        id: CommId,
        (rank, tag): (i32, i32),
        data: UserBuf,
        into: UserBuf,
    ) -> Result<RequestId> {
        let (mut schedule, comm) = (self.empty_schedule(id)?, self.comms.get(id)?);
        comm.members.remote.peer(rank)?;
        let other = comm.members.intercomm_ranges().map_or(0, |groups| groups.remote.start) + rank as usize;
        let (context, source) = (comm.context.get().leaders(), comm.rank_in_union() as i32);
        schedule.envelope = Envelope { context, source, tag: checked_tag(tag)? };
        let (data, into) = (schedule.span(data), schedule.span(into));
        schedule.plan.send(other, data);
        schedule.plan.receive(other, into);
        Ok(self.launch(schedule))
    }
}
