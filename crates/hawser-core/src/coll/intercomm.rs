//! Turns a collective call on an intercommunicator into a plan (MPI 5.0, section 6.2.2).

use hawser_data::UserBuf;
use hawser_proto::plan::{Sides, Span};
use hawser_proto::{Result, error};

use super::planning::starts_of;
use super::{Coll, Collective, ROOT_ELSEWHERE, ROOT_HERE, Schedule};

impl Coll<'_> {
    #[inline(never)]
    pub(super) fn plan_intercomm(
        &self,
        schedule: &mut Schedule,
        sides: &Sides,
        call: Collective,
    ) -> Result<()> {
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
        match call {
            Collective::Broadcast { root: ROOT_ELSEWHERE, .. }
            | Collective::Gatherv { root: ROOT_ELSEWHERE, .. }
            | Collective::Scatterv { root: ROOT_ELSEWHERE, .. }
            | Collective::Reduce { root: ROOT_ELSEWHERE, .. } => {}
            Collective::Barrier | Collective::Finalize => schedule.plan.barrier(),
            Collective::Broadcast { data, root } => {
                let data = schedule.span(data);
                schedule.plan.broadcast_between(sides, data, root_of(root)?);
            }
            Collective::Gatherv { send, receive, root } => match root_of(root)? {
                Some(root) => {
                    let mine = schedule.span(given(send)?);
                    schedule.plan.send(sides.remote.start + root, mine);
                }
                None => {
                    let blocks = schedule.spans(receive);
                    schedule.plan.exchange_between(sides, |_| None, |from| Some(blocks[from]));
                }
            },
            Collective::Scatterv { send, receive, root } => match root_of(root)? {
                Some(root) => {
                    let mine = schedule.span(given(receive)?);
                    schedule.plan.receive(sides.remote.start + root, mine);
                }
                None => {
                    let blocks = schedule.spans(send);
                    schedule.plan.exchange_between(sides, |to| Some(blocks[to]), |_| None);
                }
            },
            Collective::Allgatherv { send, receive } => {
                let (mine, blocks) = (schedule.span(given(send)?), schedule.spans(receive));
                schedule.plan.allgather_between(sides, mine, &blocks);
            }
            Collective::Alltoallv { send, receive } => {
                let (outgoing, incoming) = (schedule.spans(given(send)?), schedule.spans(receive));
                let filled = |block: Span| (block.len > 0).then_some(block);
                schedule.plan.exchange_between(
                    sides,
                    |to| filled(outgoing[to]),
                    |from| filled(incoming[from]),
                );
            }
            Collective::Reduce { reduction, root } => {
                let root = root_of(root)?;
                given(reduction.send.as_ref())?;
                self.plan_reduction(schedule, reduction, |schedule, operands, output| {
                    schedule.plan.reduce_between(sides, operands, output, root);
                    output.len
                })?;
            }
            Collective::Allreduce(reduction) => {
                given(reduction.send.as_ref())?;
                self.plan_reduction(schedule, reduction, |schedule, operands, output| {
                    schedule.plan.allreduce_between(sides, operands, output);
                    output.len
                })?;
            }
            Collective::ReduceScatter { reduction, counts } => {
                given(reduction.send.as_ref())?;
                self.plan_reduction(schedule, reduction, |schedule, operands, output| {
                    schedule.plan.reduce_scatter_between(
                        sides,
                        operands,
                        &starts_of(&counts, operands.unit),
                        output,
                    );
                    output.len
                })?;
            }
            _ => return Err(error!(Comm, "this collective is not defined on an intercommunicator")),
        }
        Ok(())
    }
}

fn given<T>(buffer: Option<T>) -> Result<T> {
    buffer.ok_or_else(|| error!(Buffer, "MPI_IN_PLACE is not allowed on an intercommunicator"))
}
