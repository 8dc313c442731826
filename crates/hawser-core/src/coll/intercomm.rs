//! Turns a collective call on an intercommunicator into a recipe for its plan (MPI 5.0, section 6.2.2).

use std::rc::Rc;

use hawser_data::UserBuf;
use hawser_proto::plan::{Blocks, GroupRanges, Layout};
use hawser_proto::{Result, error};

use super::schedule::Recipe;
use super::{Coll, Collective, ROOT_ELSEWHERE, ROOT_HERE, Schedule};

impl Coll<'_> {
    /// `layout` is that of this rank's group.
    #[inline(never)]
    pub(super) fn intercomm_recipe(
        &self,
        schedule: &mut Schedule,
        groups: GroupRanges,
        layout: Rc<Layout>,
        call: Collective,
    ) -> Result<Recipe> {
        let size = groups.remote.len();
        let root_of = |root: i32| match usize::try_from(root) {
            Ok(root) if root < size => Ok(Some(root)),
            _ if root == ROOT_HERE => Ok(None),
            _ => Err(error!(Root, "invalid root {root}: the remote group has {size} processes")),
        };
        let even = |schedule: &mut Schedule, all| Blocks::even(schedule.span(all), size);
        let is_regular = matches!(call, Collective::Gather { .. } | Collective::Scatter { .. });
        let is_gather = matches!(call, Collective::Gather { .. } | Collective::Gatherv { .. });
        let at_root = |all: Blocks| -> Recipe {
            let remote = groups.remote.clone();
            Box::new(move |plan| plan.intercomm_root(remote.clone(), all.clone(), is_gather))
        };
        let allgather = |all: Blocks, schedule: &mut Schedule, send| -> Result<Recipe> {
            let (mine, groups, layout) = (schedule.span(given(send)?), groups.clone(), layout.clone());
            Ok(Box::new(move |plan| plan.intercomm_allgather(&groups, &layout, mine, all.clone())))
        };
        Ok(match call {
            Collective::Broadcast { root: ROOT_ELSEWHERE, .. }
            | Collective::Gather { root: ROOT_ELSEWHERE, .. }
            | Collective::Gatherv { root: ROOT_ELSEWHERE, .. }
            | Collective::Scatter { root: ROOT_ELSEWHERE, .. }
            | Collective::Scatterv { root: ROOT_ELSEWHERE, .. }
            | Collective::Reduce { root: ROOT_ELSEWHERE, .. } => Box::new(|_| ()),
            Collective::Barrier | Collective::Finalize => {
                Box::new(move |plan| plan.intercomm_barrier(&groups, &layout))
            }
            Collective::Broadcast { data, root } => {
                let (data, root) = (schedule.span(data), root_of(root)?);
                Box::new(move |plan| plan.intercomm_broadcast(&groups, &layout, data, root))
            }
            Collective::Gather { receive: all, root: ROOT_HERE, .. }
            | Collective::Scatter { send: all, root: ROOT_HERE, .. } => at_root(even(schedule, all)),
            Collective::Gatherv { receive: all, root: ROOT_HERE, .. }
            | Collective::Scatterv { send: all, root: ROOT_HERE, .. } => at_root(schedule.blocks(all)),
            Collective::Gather { send: own, root, .. }
            | Collective::Gatherv { send: own, root, .. }
            | Collective::Scatter { receive: own, root, .. }
            | Collective::Scatterv { receive: own, root, .. } => {
                let (root, mine) =
                    (groups.remote.start + root_of(root)?.unwrap_or(0), schedule.span(given(own)?));
                Box::new(move |plan| plan.intercomm_leaves(&layout, mine, root, is_regular, is_gather))
            }
            Collective::Allgather { send, receive } => allgather(even(schedule, receive), schedule, send)?,
            Collective::Allgatherv { send, receive } => allgather(schedule.blocks(receive), schedule, send)?,
            Collective::Alltoall { send, receive } => {
                let split = |all: UserBuf| {
                    Vec::from_iter(
                        (0..size).map(|rank| all.part(rank * (all.len() / size), all.len() / size)),
                    )
                };
                self.alltoall_recipe(schedule, &groups, split(given(send)?), split(receive))?
            }
            Collective::Alltoallv { send, receive } => {
                self.alltoall_recipe(schedule, &groups, given(send)?, receive)?
            }
            Collective::Reduce { reduction, root } => {
                let root = root_of(root)?;
                given(reduction.send.as_ref())?;
                self.reduction_recipe(schedule, reduction, move |plan, operands, output| {
                    plan.intercomm_reduce(&groups, &layout, operands, output, root);
                    output.len
                })?
            }
            Collective::Allreduce(reduction) => {
                given(reduction.send.as_ref())?;
                self.reduction_recipe(schedule, reduction, move |plan, operands, output| {
                    plan.intercomm_allreduce(&groups, &layout, operands, output);
                    output.len
                })?
            }
            Collective::ReduceScatter { reduction, counts } => {
                given(reduction.send.as_ref())?;
                self.reduction_recipe(schedule, reduction, move |plan, operands, output| {
                    let lengths = counts.iter().map(|count| count * operands.unit);
                    plan.intercomm_reduce_scatter(&groups, &layout, operands, lengths, output);
                    output.len
                })?
            }
            _ => return Err(error!(Comm, "this collective is not defined on an intercommunicator")),
        })
    }

    /// One among both groups, with nothing for a rank's own.
    fn alltoall_recipe(
        &self,
        schedule: &mut Schedule,
        groups: &GroupRanges,
        send: Vec<UserBuf>,
        receive: Vec<UserBuf>,
    ) -> Result<Recipe> {
        let [send, receive] = [send, receive].map(|mut blocks| {
            let at = groups.local.start;
            blocks.splice(at..at, groups.local.clone().map(|_| UserBuf::EMPTY));
            blocks
        });
        let layout = self
            .comms
            .union_layout(self.comms.get(schedule.comm)?, |peer| self.p2p.transports.domain_of(peer));
        self.recipe(schedule, layout, Collective::Alltoallv { send: Some(send), receive })
    }
}

fn given<T>(buffer: Option<T>) -> Result<T> {
    buffer.ok_or_else(|| error!(Buffer, "MPI_IN_PLACE is not allowed on an intercommunicator"))
}
