//! Turns a collective call on an intracommunicator into a recipe for its plan.

use std::rc::Rc;

use hawser_data::{BuiltinOp, Primitive, UserBuf};
use hawser_proto::plan::{Blocks, Layout, Operands, Plan, Span};
use hawser_proto::{Result, error};

use super::schedule::Recipe;
use super::{Coll, Collective, ROOT_ELSEWHERE, ROOT_HERE, Reduction, Schedule};
use crate::objects::{OpId, TypeId};

impl Coll<'_> {
    /// Gives `schedule` the call's buffers.
    pub(super) fn recipe(
        &self,
        schedule: &mut Schedule,
        layout: Rc<Layout>,
        call: Collective,
    ) -> Result<Recipe> {
        let (rank, size) = (schedule.plan.rank(), schedule.plan.size());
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
        let even = |schedule: &mut Schedule, all| Blocks::even(schedule.span(all), size);
        let own = |schedule: &mut Schedule, own: Option<UserBuf>, all: &Blocks| {
            own.map_or_else(|| all.get(rank), |own| schedule.span(own))
        };
        let gather = |all: Blocks, schedule: &mut Schedule, send: Option<UserBuf>, root| -> Result<Recipe> {
            let (root, mine, layout) =
                (root_of(root, send.is_none())?, own(schedule, send, &all), layout.clone());
            Ok(Box::new(move |plan| plan.gather(&layout, mine, all.clone(), root)))
        };
        let scatter =
            |all: Blocks, schedule: &mut Schedule, receive: Option<UserBuf>, root| -> Result<Recipe> {
                let (root, mine, layout) =
                    (root_of(root, receive.is_none())?, own(schedule, receive, &all), layout.clone());
                Ok(Box::new(move |plan| plan.scatter(&layout, all.clone(), mine, root)))
            };
        let allgather = |all: Blocks, schedule: &mut Schedule, send| -> Recipe {
            let (mine, layout) = (own(schedule, send, &all), layout.clone());
            Box::new(move |plan| plan.allgather(&layout, mine, all.clone()))
        };
        let alltoall = |incoming: Blocks, outgoing: Option<Blocks>| -> Recipe {
            let layout = layout.clone();
            Box::new(move |plan| plan.alltoall(&layout, outgoing.clone(), incoming.clone()))
        };
        let is_inclusive = matches!(call, Collective::Scan(_));
        Ok(match call {
            Collective::Barrier | Collective::Finalize => Box::new(move |plan| plan.barrier(&layout)),
            Collective::Broadcast { data, root } => {
                let (data, root) = (schedule.span(data), root_of(root, false)?);
                Box::new(move |plan| plan.broadcast(&layout, data, root))
            }
            Collective::Gather { send, receive, root } => {
                gather(even(schedule, receive), schedule, send, root)?
            }
            Collective::Gatherv { send, receive, root } => {
                gather(schedule.blocks(receive), schedule, send, root)?
            }
            Collective::Scatter { send, receive, root } => {
                scatter(even(schedule, send), schedule, receive, root)?
            }
            Collective::Scatterv { send, receive, root } => {
                scatter(schedule.blocks(send), schedule, receive, root)?
            }
            Collective::Allgather { send, receive } => allgather(even(schedule, receive), schedule, send),
            Collective::Allgatherv { send, receive } => allgather(schedule.blocks(receive), schedule, send),
            Collective::Alltoall { send, receive } => {
                alltoall(even(schedule, receive), send.map(|send| even(schedule, send)))
            }
            Collective::Alltoallv { send, receive } => {
                let (op, datatype) = (OpId::of(BuiltinOp::Max), TypeId::of(Primitive::Uint64));
                schedule.reducer = Some(self.ops.reducer(op, self.types, datatype)?);
                alltoall(schedule.blocks(receive), send.map(|send| schedule.blocks(send)))
            }
            Collective::Reduce { reduction, root } => {
                let root = root_of(root, reduction.send.is_none())?;
                self.reduction_recipe(schedule, reduction, move |plan, operands, output| {
                    plan.reduce(&layout, operands, output, root);
                    if rank == root { output.len } else { 0 }
                })?
            }
            Collective::Allreduce(reduction) => {
                self.reduction_recipe(schedule, reduction, move |plan, operands, output| {
                    plan.allreduce(&layout, operands, output);
                    output.len
                })?
            }
            Collective::ReduceScatter { reduction, counts } => {
                self.reduction_recipe(schedule, reduction, move |plan, operands, output| {
                    let shares =
                        Blocks::cut(operands.input, counts.iter().map(|count| count * operands.unit));
                    let mine = shares.get(rank).len;
                    plan.reduce_scatter(&layout, operands, shares, output.part(0, mine));
                    mine
                })?
            }
            Collective::Scan(reduction) | Collective::Exscan(reduction) => {
                self.reduction_recipe(schedule, reduction, move |plan, operands, output| {
                    plan.scan(&layout, operands, output, is_inclusive);
                    if rank == 0 && !is_inclusive { 0 } else { output.len }
                })?
            }
            Collective::Neighbours { send, receive } => {
                let [send, receive] = [send, receive].map(|blocks| {
                    Vec::from_iter(blocks.into_iter().map(|(rank, block)| (rank, schedule.span(block))))
                });
                Box::new(move |plan| {
                    send.iter().for_each(|&(to, data)| plan.send(to, data));
                    receive.iter().for_each(|&(from, into)| plan.receive(from, into));
                })
            }
        })
    }

    /// Kernels need contiguous operands, so scattered ones are packed before `algorithm` and unpacked after
    /// it. It returns how many bytes of the output it writes.
    pub(super) fn reduction_recipe(
        &self,
        schedule: &mut Schedule,
        reduction: Reduction,
        algorithm: impl Fn(&mut Plan, Operands, Span) -> usize + 'static,
    ) -> Result<Recipe> {
        let is_in_place = reduction.input().is_none();
        let Reduction { send, receive, datatype, op } = reduction;
        let (unit, commutes) = (self.types.get(datatype)?.size(), self.ops.commutes(op)?);
        if unit == 0 {
            return Ok(Box::new(|_| ()));
        }
        schedule.reducer = Some(self.ops.reducer(op, self.types, datatype)?);
        let mut bind = |buffer: UserBuf| (buffer.contiguous().is_none(), schedule.span(buffer));
        let (receive, send) = (bind(receive), send.filter(|_| !is_in_place).map(bind));
        Ok(Box::new(move |plan| {
            let mut packed = |(is_scattered, span): (bool, Span)| {
                (span, if is_scattered { plan.scratch(span.len) } else { span })
            };
            let (receive, output) = packed(receive);
            let (send, input) = send.map_or((receive, output), packed);
            plan.copy(send, input);
            let written = algorithm(plan, Operands { input, unit, commutes }, output);
            if output != receive {
                plan.then(move |plan| plan.copy(output.part(0, written), receive.part(0, written)));
            }
        }))
    }
}
