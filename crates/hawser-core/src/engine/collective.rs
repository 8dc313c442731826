//! Turns a collective call into a plan over its buffers.

use hawser_data::UserBuf;
use hawser_proto::envelope::Envelope;
use hawser_proto::plan::{DIRECT_BYTES, Nodes, Operands, Span};
use hawser_proto::{Result, error};
use zerocopy::TryFromBytes;

use super::schedule::Schedule;
use crate::{CommId, Engine, MAX_TAG, OpId, RequestId, TypeId};

/// As a root on an intercommunicator, `MPI_ROOT`.
pub const ROOT_HERE: i32 = i32::MIN;
/// The same for `MPI_PROC_NULL`: the root is another member of this group.
pub const ROOT_ELSEWHERE: i32 = i32::MIN + 1;

/// `None` for a buffer is `MPI_IN_PLACE`. A buffer that counts only at the root is empty elsewhere.
/// A buffer with a block per rank covers them all; the `v` forms list the blocks instead.
pub enum Collective {
    Barrier,
    /// `MPI_Finalize`'s barrier, which takes no turn among the others.
    Parting,
    Broadcast {
        data: UserBuf,
        root: i32,
    },
    Gather {
        send: Option<UserBuf>,
        receive: UserBuf,
        root: i32,
    },
    Gatherv {
        send: Option<UserBuf>,
        receive: Vec<UserBuf>,
        root: i32,
    },
    Scatter {
        send: UserBuf,
        receive: Option<UserBuf>,
        root: i32,
    },
    Scatterv {
        send: Vec<UserBuf>,
        receive: Option<UserBuf>,
        root: i32,
    },
    Allgather {
        send: Option<UserBuf>,
        receive: UserBuf,
    },
    Allgatherv {
        send: Option<UserBuf>,
        receive: Vec<UserBuf>,
    },
    Alltoall {
        send: Option<UserBuf>,
        receive: UserBuf,
    },
    /// Also `MPI_Alltoallw`.
    Alltoallv {
        send: Option<Vec<UserBuf>>,
        receive: Vec<UserBuf>,
    },
    Reduce {
        reduction: Reduction,
        root: i32,
    },
    Allreduce(Reduction),
    /// `counts` has the items that each rank gets. In place, `receive` covers the whole input.
    ReduceScatter {
        reduction: Reduction,
        counts: Vec<usize>,
    },
    Scan(Reduction),
    Exscan(Reduction),
    /// Blocks to and from a topology's neighbours. Those between two ranks match in order.
    Neighbours {
        send: Vec<(usize, UserBuf)>,
        receive: Vec<(usize, UserBuf)>,
    },
}

/// Part of each collective's tag, so that different calls never take each other's messages, and can be named.
#[derive(Clone, Copy, Debug, PartialEq, TryFromBytes)]
#[repr(u8)]
#[allow(non_camel_case_types, reason = "these are the standard's names")]
pub(super) enum Kind {
    Barrier,
    Finalize,
    Bcast,
    Gather,
    Gatherv,
    Scatter,
    Scatterv,
    Allgather,
    Allgatherv,
    Alltoall,
    Alltoallv,
    Reduce,
    Allreduce,
    Reduce_scatter,
    Scan,
    Exscan,
    Neighbor_alltoall,
    Comm_dup,
}

const KIND_BITS: u32 = 5;

#[inline(always)]
pub(super) fn tag_of(turns: i32, blocks: bool, kind: Kind) -> i32 {
    let turn = if kind == Kind::Finalize { 0 } else { turns << 1 | i32::from(blocks) };
    (turn << KIND_BITS | kind as i32) & MAX_TAG
}

/// A collective's turn on its communicator, and the call that it is or is made like.
pub(super) fn name_of_tag(tag: i32) -> Option<(i32, String)> {
    let kind = Kind::try_read_from_bytes(&[(tag % (1 << KIND_BITS)) as u8]).ok()?;
    Some((tag >> KIND_BITS, format!("MPI_{kind:?}")))
}

impl Collective {
    #[inline(always)]
    fn kind(&self) -> Kind {
        match self {
            Self::Barrier => Kind::Barrier,
            Self::Parting => Kind::Finalize,
            Self::Broadcast { .. } => Kind::Bcast,
            Self::Gather { .. } => Kind::Gather,
            Self::Gatherv { .. } => Kind::Gatherv,
            Self::Scatter { .. } => Kind::Scatter,
            Self::Scatterv { .. } => Kind::Scatterv,
            Self::Allgather { .. } => Kind::Allgather,
            Self::Allgatherv { .. } => Kind::Allgatherv,
            Self::Alltoall { .. } => Kind::Alltoall,
            Self::Alltoallv { .. } => Kind::Alltoallv,
            Self::Reduce { .. } => Kind::Reduce,
            Self::Allreduce(_) => Kind::Allreduce,
            Self::ReduceScatter { .. } => Kind::Reduce_scatter,
            Self::Scan(_) => Kind::Scan,
            Self::Exscan(_) => Kind::Exscan,
            Self::Neighbours { .. } => Kind::Neighbor_alltoall,
        }
    }
}

pub struct Reduction {
    pub send: Option<UserBuf>,
    pub receive: UserBuf,
    pub datatype: TypeId,
    pub op: OpId,
}

impl Engine {
    pub fn start_collective(&mut self, comm: CommId, call: Collective) -> Result<RequestId> {
        self.start_collective_and_look(comm, call, None)
    }

    /// A blocking call waits anyway, and so can spare `looks` at a ring for each message.
    #[inline]
    pub(crate) fn start_collective_and_look(
        &mut self,
        comm: CommId,
        call: Collective,
        looks: Option<u32>,
    ) -> Result<RequestId> {
        let kind = call.kind();
        let mut schedule = self.planned(comm, call)?;
        schedule.looks = looks.unwrap_or(1);
        if let Some(circle) = self.comms[comm.0].circle.as_mut().filter(|_| looks.is_some())
            && std::mem::take(&mut circle.has_sent)
        {
            schedule.next = schedule.plan.size() - 1;
        }
        let envelope = self.next_collective(comm, looks.is_some(), kind);
        Ok(if looks.is_some() {
            self.run_or_launch(comm, envelope, schedule)
        } else {
            self.launch(comm, envelope, schedule)
        })
    }

    /// Runs among both groups of an intercommunicator as if they were one.
    pub(crate) fn start_united_collective(&mut self, comm: CommId, call: Collective) -> Result<RequestId> {
        let (kind, mut schedule) = (call.kind(), self.schedule_for(comm)?);
        self.plan(&mut schedule, None, false, call)?;
        schedule.allocate()?;
        let envelope = self.next_collective(comm, true, kind);
        Ok(self.launch(comm, envelope, schedule))
    }

    /// Makes an inactive persistent collective. It is planned once, and every start runs that plan.
    pub fn init_collective(&mut self, id: CommId, call: Collective) -> Result<RequestId> {
        let schedule = self.planned(id, call)?;
        let comm = &mut self.comms[id.0];
        comm.persistent_collectives = comm.persistent_collectives.wrapping_add(1) & MAX_TAG;
        let (context, tag) = (comm.context.persistent(), comm.persistent_collectives);
        let envelope = Envelope { context, source: comm.place() as i32, tag };
        Ok(self.add_collective(id, envelope, schedule, true))
    }

    #[inline]
    fn planned(&mut self, comm: CommId, call: Collective) -> Result<Box<Schedule>> {
        let mut schedule = self.schedule_for(comm)?;
        let comm = &self.comms[comm.0];
        match comm.members.sides() {
            None => self.plan(&mut schedule, self.nodes(comm), comm.circle.is_some(), call)?,
            Some(sides) => self.plan_between(&mut schedule, &sides, call)?,
        }
        schedule.allocate()?;
        Ok(schedule)
    }

    #[inline]
    pub(super) fn next_collective(&mut self, comm: CommId, blocks: bool, kind: Kind) -> Envelope {
        let comm = &mut self.comms[comm.0];
        let turns = &mut comm.collectives[usize::from(blocks)];
        *turns = turns.wrapping_add(1);
        let tag = tag_of(*turns, blocks, kind);
        Envelope { context: comm.context.collective(), source: comm.place() as i32, tag }
    }

    #[inline]
    fn plan(
        &self,
        schedule: &mut Schedule,
        nodes: Option<&Nodes>,
        is_circle: bool,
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
            Collective::Barrier | Collective::Parting => match nodes {
                Some(nodes) => schedule.plan.barrier_by_node(nodes),
                None if is_circle => {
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
                let (outgoing, incoming) = (send.map(|send| schedule.span(send)), schedule.span(receive));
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
                        None if is_circle && output.len <= DIRECT_BYTES => {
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
    #[inline(always)]
    pub(super) fn plan_reduction(
        &self,
        schedule: &mut Schedule,
        Reduction { send, receive, datatype, op }: Reduction,
        algorithm: impl FnOnce(&mut Schedule, Operands, Span) -> usize,
    ) -> Result<()> {
        let (unit, commutes) = (self.datatype(datatype)?.size(), self.op_commutes(op)?);
        if unit == 0 {
            return Ok(());
        }
        schedule.reducer = Some(self.reducer(op, datatype)?);
        // Programs pass one buffer as both, against the standard; that is the in-place form.
        let send = send.filter(|send| {
            send.contiguous().is_none()
                || send.contiguous() != receive.contiguous()
                || send.len() != receive.len()
        });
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
