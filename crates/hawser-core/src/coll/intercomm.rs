//! Turns a collective call on an intercommunicator into a recipe for its plan (MPI 5.0, section 6.2.2).

use std::rc::Rc;

use hawser_data::UserBuf;
use hawser_proto::plan::{Layout, Sides, Span};
use hawser_proto::{Result, error};

use super::schedule::Recipe;
use super::{Coll, Collective, ROOT_ELSEWHERE, ROOT_HERE, Schedule};

impl Coll<'_> {
    /// `layout` is that of this rank's group.
    #[inline(never)]
    pub(super) fn intercomm_recipe(
        &self,
        schedule: &mut Schedule,
        sides: Sides,
        layout: Rc<Layout>,
        call: Collective,
    ) -> Result<Recipe> {
        let size = sides.remote.len();
        let root_of = |root: i32| match usize::try_from(root) {
            Ok(root) if root < size => Ok(Some(root)),
            _ if root == ROOT_HERE => Ok(None),
            _ => Err(error!(Root, "invalid root {root}: the remote group has {size} processes")),
        };
        let split = |all: UserBuf| {
            Vec::from_iter((0..size).map(|rank| all.part(rank * (all.len() / size), all.len() / size)))
        };
        let call = match call {
            Collective::Gather { send, receive, root } => {
                Collective::Gatherv { send, receive: split(receive), root }
            }
            Collective::Scatter { send, receive, root } => {
                Collective::Scatterv { send: split(send), receive, root }
            }
            Collective::Allgather { send, receive } => {
                Collective::Allgatherv { send, receive: split(receive) }
            }
            Collective::Alltoall { send, receive } => {
                Collective::Alltoallv { send: send.map(split), receive: split(receive) }
            }
            other => other,
        };
        let filled = |block: Span| (block.len > 0).then_some(block);
        Ok(match call {
            Collective::Broadcast { root: ROOT_ELSEWHERE, .. }
            | Collective::Gatherv { root: ROOT_ELSEWHERE, .. }
            | Collective::Scatterv { root: ROOT_ELSEWHERE, .. }
            | Collective::Reduce { root: ROOT_ELSEWHERE, .. } => Box::new(|_| ()),
            Collective::Barrier | Collective::Finalize => {
                Box::new(move |plan| plan.barrier_between(&sides, &layout))
            }
            Collective::Broadcast { data, root } => {
                let (data, root) = (schedule.span(data), root_of(root)?);
                Box::new(move |plan| plan.broadcast_between(&sides, &layout, data, root))
            }
            Collective::Gatherv { send, root: root @ 0.., .. } if root_of(root).is_ok() => {
                let mine = schedule.span(given(send)?);
                Box::new(move |plan| plan.send(sides.remote.start + root as usize, mine))
            }
            Collective::Gatherv { receive, root, .. } => {
                let blocks = root_of(root).map(|_| schedule.blocks(receive))?;
                Box::new(move |plan| {
                    let blocks = blocks.clone();
                    plan.exchange_between(&sides, |_| None, move |from| Some(blocks.get(from)))
                })
            }
            Collective::Scatterv { receive, root: root @ 0.., .. } if root_of(root).is_ok() => {
                let mine = schedule.span(given(receive)?);
                Box::new(move |plan| plan.receive(sides.remote.start + root as usize, mine))
            }
            Collective::Scatterv { send, root, .. } => {
                let blocks = root_of(root).map(|_| schedule.blocks(send))?;
                Box::new(move |plan| {
                    let blocks = blocks.clone();
                    plan.exchange_between(&sides, move |to| Some(blocks.get(to)), |_| None)
                })
            }
            Collective::Allgatherv { send, receive } => {
                let (mine, blocks) = (schedule.span(given(send)?), schedule.blocks(receive));
                Box::new(move |plan| plan.allgather_between(&sides, &layout, mine, blocks.clone()))
            }
            Collective::Alltoallv { send, receive } => {
                let blocks = (schedule.blocks(given(send)?), schedule.blocks(receive));
                Box::new(move |plan| {
                    let (outgoing, incoming) = blocks.clone();
                    plan.exchange_between(
                        &sides,
                        move |to| filled(outgoing.get(to)),
                        move |from| filled(incoming.get(from)),
                    )
                })
            }
            Collective::Reduce { reduction, root } => {
                let root = root_of(root)?;
                given(reduction.send.as_ref())?;
                self.reduction_recipe(schedule, reduction, move |plan, operands, output| {
                    plan.reduce_between(&sides, &layout, operands, output, root);
                    output.len
                })?
            }
            Collective::Allreduce(reduction) => {
                given(reduction.send.as_ref())?;
                self.reduction_recipe(schedule, reduction, move |plan, operands, output| {
                    plan.allreduce_between(&sides, &layout, operands, output);
                    output.len
                })?
            }
            Collective::ReduceScatter { reduction, counts } => {
                given(reduction.send.as_ref())?;
                self.reduction_recipe(schedule, reduction, move |plan, operands, output| {
                    let lengths = counts.iter().map(|count| count * operands.unit);
                    plan.reduce_scatter_between(&sides, &layout, operands, lengths, output);
                    output.len
                })?
            }
            _ => return Err(error!(Comm, "this collective is not defined on an intercommunicator")),
        })
    }
}

fn given<T>(buffer: Option<T>) -> Result<T> {
    buffer.ok_or_else(|| error!(Buffer, "MPI_IN_PLACE is not allowed on an intercommunicator"))
}
