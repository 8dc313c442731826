//! Turns a collective call into a plan over its buffers.

use hawser_data::UserBuf;
use hawser_proto::envelope::Envelope;
use hawser_proto::plan::{Operands, Span};
use hawser_proto::{Result, error};

use super::schedule::Schedule;
use crate::objects::Context;
use crate::{CommId, Engine, Group, MAX_TAG, OpId, RequestId, TypeId};

/// `None` for a buffer is `MPI_IN_PLACE`. A buffer that counts only at the root is empty elsewhere.
/// A buffer with a block per rank covers them all; the `v` forms list the blocks instead.
pub enum Collective {
    Barrier,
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
}

pub struct Reduction {
    pub send: Option<UserBuf>,
    pub receive: UserBuf,
    pub datatype: TypeId,
    pub op: OpId,
}

impl Engine {
    pub fn start_collective(&mut self, comm: CommId, call: Collective) -> Result<RequestId> {
        self.start_collective_and_look(comm, call, 1)
    }

    /// For a caller that will wait anyway, and so can spare `looks` at a ring for each message.
    #[inline]
    pub(crate) fn start_collective_and_look(
        &mut self,
        comm: CommId,
        call: Collective,
        looks: u32,
    ) -> Result<RequestId> {
        let mut schedule = self.new_schedule(self.comm_rank(comm)?, self.comm_size(comm)?);
        schedule.looks = looks;
        self.plan(&mut schedule, call)?;
        schedule.allocate()?;
        let envelope = self.next_collective(comm);
        Ok(self.launch(comm, envelope, schedule))
    }

    #[inline]
    fn next_collective(&mut self, comm: CommId) -> Envelope {
        let comm = &mut self.comms[comm.0];
        comm.collectives = comm.collectives.wrapping_add(1) & MAX_TAG;
        Envelope { context: comm.context.collective(), source: comm.rank as i32, tag: comm.collectives }
    }

    #[inline]
    fn plan(&self, schedule: &mut Schedule, call: Collective) -> Result<()> {
        let (rank, size) = (schedule.plan.rank(), schedule.plan.size());
        let block = |all: Span, rank: usize| all.part(rank * (all.len / size), all.len / size);
        let root_of = |root: i32, in_place: bool| match usize::try_from(root) {
            Ok(root) if root < size && (root == rank || !in_place) => Ok(root),
            Ok(root) if root < size => {
                Err(error!(Buffer, "only the root, rank {root}, may pass MPI_IN_PLACE"))
            }
            _ => Err(error!(Root, "invalid root {root}: the communicator has {size} processes")),
        };
        match call {
            Collective::Barrier => schedule.plan.barrier(),
            Collective::Broadcast { data, root } => {
                let data = schedule.span(data);
                schedule.plan.broadcast(data, root_of(root, false)?);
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
                let incoming = schedule.span(receive);
                match send.map(|send| schedule.span(send)) {
                    Some(outgoing) => {
                        schedule.plan.alltoall(|rank| block(outgoing, rank), |rank| block(incoming, rank))
                    }
                    None => schedule.plan.alltoall_in_place(|rank| block(incoming, rank)),
                }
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
                    schedule.plan.reduce(operands, output, root);
                    if rank == root { output.len } else { 0 }
                })?;
            }
            Collective::Allreduce(reduction) => {
                self.plan_reduction(schedule, reduction, |schedule, operands, output| {
                    schedule.plan.allreduce(operands, output);
                    output.len
                })?
            }
            Collective::ReduceScatter { reduction, counts } => {
                self.plan_reduction(schedule, reduction, |schedule, operands, output| {
                    let mut starts = vec![0];
                    counts
                        .iter()
                        .for_each(|count| starts.push(starts[starts.len() - 1] + count * operands.unit));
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
        }
        Ok(())
    }

    /// Kernels need contiguous operands, so scattered ones are packed before `algorithm` and unpacked after
    /// it. It returns how many bytes of the output it has written.
    #[inline(always)]
    fn plan_reduction(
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

    /// The duplicate is usable once the request is done.
    pub fn start_duplicate(&mut self, comm: CommId) -> Result<(CommId, RequestId)> {
        let (copy, request) = self.start_comm(comm, self.comm_group(comm)?.clone(), None)?;
        Ok((copy.expect("a rank is in its communicator's group"), request))
    }

    /// Starts making a communicator of `group`, which is usable once the request is done.
    ///
    /// With no tag, every member of `parent` calls this, and groups that differ are disjoint.
    /// With a tag, only the members of `group` do.
    pub fn start_comm(
        &mut self,
        parent: CommId,
        group: Group,
        tag: Option<i32>,
    ) -> Result<(Option<CommId>, RequestId)> {
        let &crate::objects::Comm { group: ref all, rank, context, .. } = self.comm(parent)?;
        let in_parent = |&peer| {
            all.rank_of(peer).ok_or_else(|| {
                error!(Group, "the group has rank {} of MPI_COMM_WORLD, which the communicator lacks", peer.0)
            })
        };
        let members = group.peers().iter().map(in_parent).collect::<Result<Vec<usize>>>()?;
        let (mut schedule, envelope) = match tag {
            Some(tag @ ..0) => return Err(error!(Tag, "invalid tag {tag}: tags run from 0 to {MAX_TAG}")),
            Some(tag) => {
                let Some(member) = group.rank_of(self.me()) else { return Ok((None, RequestId::SENT)) };
                (
                    self.new_schedule(member, members.len()),
                    Envelope { context: context.subgroup(), source: rank as i32, tag },
                )
            }
            None => (self.new_schedule(rank, all.size()), self.next_collective(parent)),
        };
        let drawn = schedule.plan.scratch(size_of::<u64>());
        schedule.plan.broadcast(drawn, 0);
        if tag.is_some() {
            schedule.plan.rename_ranks(|member| members[member]);
        }
        schedule.allocate()?;
        // Everyone draws one, and the first rank's replaces the rest.
        let context = Context::random(&mut self.rng);
        schedule.buffer(drawn).write_at(0, &context.0.to_ne_bytes());
        let comm = self.add_comm(group, context);
        schedule.names = comm;
        Ok((comm, self.launch(parent, envelope, schedule)))
    }
}
