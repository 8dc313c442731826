//! Turns a collective call on an intracommunicator into a plan over its buffers.

use hawser_data::UserBuf;
use hawser_proto::plan::{DIRECT_BYTES, Nodes, Operands, Span};
use hawser_proto::{Result, error};

use super::{Coll, Collective, ROOT_ELSEWHERE, ROOT_HERE, Reduction, Schedule};

impl Coll<'_> {
    /// `is_flat` is for a few ranks that share memory, where each does best to send to each.
    pub(super) fn plan(
        &self,
        schedule: &mut Schedule,
        nodes: Option<&Nodes>,
        is_flat: bool,
        call: Collective,
    ) -> Result<()> {
        let (rank, size) = (schedule.plan.rank(), schedule.plan.size());
        let block = |all: Span, rank: usize| all.part(rank * (all.len / size), all.len / size);
        let root_of = |root: i32, in_place: bool| match usize::try_from(root) {
            Ok(root) if root < size && (root == rank || !in_place) => Ok(root),
            Ok(root) if root < size => {
                Err(error!(Buffer, "only the root, rank {root}, may pass MPI_IN_PLACE"))
            }
            _ if matches!(root, ROOT_HERE | ROOT_ELSEWHERE) => {
                Err(error!(Root, "only on an intercommunicator may the root be MPI_ROOT or MPI_PROC_NULL"))
            }
            _ => Err(error!(Root, "invalid root {root}: the communicator has {size} processes")),
        };
        match call {
            Collective::Barrier | Collective::Finalize => match nodes {
                Some(nodes) => schedule.plan.barrier_by_node(nodes),
                None if is_flat => {
                    let nothing = schedule.plan.scratch(0);
                    schedule.plan.allreduce_directly(nothing, nothing)
                }
                None => schedule.plan.barrier(),
            },
            Collective::Broadcast { data, root } => {
                let (data, root) = (schedule.span(data), root_of(root, false)?);
                match nodes {
                    Some(nodes) => schedule.plan.broadcast_by_node(nodes, data, root),
                    None => schedule.plan.broadcast(data, root),
                }
            }
            Collective::Gather { send, receive, root } => {
                let (root, all) = (root_of(root, send.is_none())?, schedule.span(receive));
                let mine = send.map_or_else(|| block(all, rank), |send| schedule.span(send));
                schedule.plan.gather(mine, all, root);
            }
            Collective::Gatherv { send, receive, root } => {
                let (root, blocks) = (root_of(root, send.is_none())?, schedule.spans(receive));
                let mine = send.map_or_else(|| blocks[rank], |send| schedule.span(send));
                schedule.plan.gather_blocks(mine, |rank| blocks[rank], root);
            }
            Collective::Scatter { send, receive, root } => {
                let (root, all) = (root_of(root, receive.is_none())?, schedule.span(send));
                let mine = receive.map_or_else(|| block(all, rank), |receive| schedule.span(receive));
                schedule.plan.scatter(all, mine, root);
            }
            Collective::Scatterv { send, receive, root } => {
                let (root, blocks) = (root_of(root, receive.is_none())?, schedule.spans(send));
                let mine = receive.map_or_else(|| blocks[rank], |receive| schedule.span(receive));
                schedule.plan.scatter_blocks(|rank| blocks[rank], mine, root);
            }
            Collective::Allgather { send, receive } => {
                let all = schedule.span(receive);
                let mine = send.map_or_else(|| block(all, rank), |send| schedule.span(send));
                schedule.plan.allgather(mine, all);
            }
            Collective::Allgatherv { send, receive } => {
                let blocks = schedule.spans(receive);
                let mine = send.map_or_else(|| blocks[rank], |send| schedule.span(send));
                schedule.plan.allgather_blocks(mine, |rank| blocks[rank]);
            }
            Collective::Alltoall { send, receive } => {
                let (incoming, outgoing) = (schedule.span(receive), send.map(|send| schedule.span(send)));
                schedule.plan.alltoall_evenly(outgoing, incoming);
            }
            Collective::Alltoallv { send, receive } => {
                let incoming = schedule.spans(receive);
                match send.map(|send| schedule.spans(send)) {
                    Some(outgoing) => schedule.plan.alltoall(|rank| outgoing[rank], |rank| incoming[rank]),
                    None => schedule.plan.alltoall_in_place(|rank| incoming[rank]),
                }
            }
            Collective::Reduce { reduction, root } => {
                let root = root_of(root, reduction.send.is_none())?;
                self.plan_reduction(schedule, reduction, |schedule, operands, output| {
                    match nodes {
                        Some(nodes) => schedule.plan.reduce_by_node(nodes, operands, output, root),
                        None => schedule.plan.reduce(operands, output, root),
                    }
                    if rank == root { output.len } else { 0 }
                })?;
            }
            Collective::Allreduce(reduction) => {
                self.plan_reduction(schedule, reduction, |schedule, operands, output| {
                    match nodes {
                        Some(nodes) => schedule.plan.allreduce_by_node(nodes, operands, output),
                        None if is_flat && output.len <= DIRECT_BYTES => {
                            schedule.plan.allreduce_directly(operands.input, output)
                        }
                        None => schedule.plan.allreduce(operands, output),
                    }
                    output.len
                })?
            }
            Collective::ReduceScatter { reduction, counts } => {
                self.plan_reduction(schedule, reduction, |schedule, operands, output| {
                    let starts = starts_of(&counts, operands.unit);
                    let mine = counts[rank] * operands.unit;
                    schedule.plan.reduce_scatter(operands, &starts, output.part(0, mine));
                    mine
                })?;
            }
            Collective::Scan(reduction) => {
                self.plan_reduction(schedule, reduction, |schedule, operands, output| {
                    schedule.plan.scan(operands.input, output, true);
                    output.len
                })?
            }
            Collective::Exscan(reduction) => {
                self.plan_reduction(schedule, reduction, |schedule, operands, output| {
                    schedule.plan.scan(operands.input, output, false);
                    if rank == 0 { 0 } else { output.len }
                })?
            }
            Collective::Neighbours { send, receive } => {
                for (to, data) in send {
                    let data = schedule.span(data);
                    schedule.plan.send(to, data);
                }
                for (from, into) in receive {
                    let into = schedule.span(into);
                    schedule.plan.receive(from, into);
                }
            }
        }
        Ok(())
    }

    /// Kernels need contiguous operands, so scattered ones are packed before `algorithm` and unpacked after
    /// it. It returns how many bytes of the output it has written.
    pub(super) fn plan_reduction(
        &self,
        schedule: &mut Schedule,
        reduction: Reduction,
        algorithm: impl FnOnce(&mut Schedule, Operands, Span) -> usize,
    ) -> Result<()> {
        let is_in_place = reduction.input().is_none();
        let Reduction { send, receive, datatype, op } = reduction;
        let (unit, commutes) = (self.types.get(datatype)?.size(), self.ops.commutes(op)?);
        if unit == 0 {
            return Ok(());
        }
        schedule.reducer = Some(self.ops.reducer(op, self.types, datatype)?);
        let send = send.filter(|_| !is_in_place);
        let mut packed = |buffer: UserBuf| {
            let (scattered, span) = (buffer.contiguous().is_none(), schedule.span(buffer));
            (span, if scattered { schedule.plan.scratch(span.len) } else { span })
        };
        let (receive, output) = packed(receive);
        let (send, input) = send.map_or((receive, output), packed);
        schedule.plan.copy(send, input);
        let written = algorithm(schedule, Operands { input, unit, commutes }, output);
        if output != receive {
            schedule.plan.wait();
            schedule.plan.copy(output.part(0, written), receive.part(0, written));
        }
        Ok(())
    }
}

/// Where each rank's share starts, in bytes, and then where the last one ends.
pub(super) fn starts_of(counts: &[usize], unit: usize) -> Vec<usize> {
    let mut end = 0;
    let ends = counts.iter().map(|count| {
        end += count * unit;
        end
    });
    std::iter::once(0).chain(ends).collect()
}
