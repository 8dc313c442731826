//! Partitioned communication (MPI 5.0, chapter 4).
//!
//! The two ends may cut the buffer differently. So each run of partitions that is marked ready leaves at once, as a
//! message whose envelope holds its offset, and the receiver makes a receive for it when it comes. An empty message
//! opens each round, with the total in its envelope. A pair of requests has a context of its own, which both ends
//! work out from the order of their calls, so they need no handshake.

use std::collections::BTreeMap;
use std::ops::{Range, RangeInclusive};

use hawser_data::UserBuf;
use hawser_proto::envelope::{ANY, Envelope};
use hawser_proto::{Error, Peer, Result, error};
use zerocopy::IntoBytes;

use super::calls::address;
use super::{Deferred, Op, Owner, P2p, PointToPoint, Request, Source, State, Status};
use crate::comm::Context;
use crate::objects::{CommId, RequestId};

/// Of an offset, the bits that go in the tag. The rest go in the source.
const TAG_BITS: u32 = 31;

/// With this many runs under way, further ones wait and grow together.
const MAX_OPEN_RUNS: usize = 1024;

/// The other end.
#[derive(Clone, Copy)]
pub(crate) struct Partner {
    pub peer: Peer,
    rank: i32,
    pub tag: i32,
}

pub(crate) struct Partitioned {
    sends: bool,
    data: UserBuf,
    bytes_each: usize,
    /// `None` for `MPI_PROC_NULL`.
    pub partner: Option<Partner>,
    pub context: u64,
    /// The runs under way, and one while more are to come.
    open: usize,
    /// For each partition, the bytes that have yet to arrive; at the sender, 1 until it is ready.
    missing: Vec<usize>,
    /// The partitions that are not ready; at the receiver, once the round is open, the bytes with no receive yet.
    left: Option<usize>,
    /// The end of each run that is ready and has not left, by its start.
    deferred: BTreeMap<usize, usize>,
    /// They are about to be sent.
    is_resuming: bool,
}

fn envelope_at(context: u64, offset: usize) -> Envelope {
    Envelope { context, source: (offset >> TAG_BITS) as i32, tag: (offset % (1 << TAG_BITS)) as i32 }
}

fn offset_of(source: i32, tag: i32) -> usize {
    (source as usize) << TAG_BITS | tag as usize
}

impl Partitioned {
    /// What it waits for, with `partner` to follow.
    pub fn describe(&self) -> String {
        let (waiting, all) =
            (self.missing.iter().filter(|&&missing| missing > 0).count(), self.missing.len());
        match (self.sends, waiting) {
            (true, 0) => "for the receive of its partitions by".into(),
            (true, _) => format!("for MPI_Pready on {waiting} of {all} partitions for"),
            (false, _) => format!("for {waiting} of {all} partitions from"),
        }
    }

    fn defer(&mut self, run: Range<usize>) {
        let end = self.deferred.remove(&run.end).unwrap_or(run.end);
        match self.deferred.range_mut(..run.start).next_back() {
            Some((_, earlier_end)) if *earlier_end == run.start => *earlier_end = end,
            _ => _ = self.deferred.insert(run.start, end),
        }
    }

    /// Whether it is time to send the deferred runs. Doing that then counts as a run.
    fn resumes(&mut self) -> bool {
        !self.deferred.is_empty()
            && self.open < MAX_OPEN_RUNS / 2
            && !std::mem::replace(&mut self.is_resuming, true)
    }

    fn note_arrival(&mut self, piece: Status) {
        let (Source::Rank(source), Some(tag), 1..) = (piece.source, piece.tag, piece.bytes) else { return };
        let (start, end) = (offset_of(source, tag), offset_of(source, tag) + piece.bytes);
        for partition in start / self.bytes_each..end.div_ceil(self.bytes_each) {
            let first = partition * self.bytes_each;
            self.missing[partition] -= end.min(first + self.bytes_each) - start.max(first);
        }
    }

    /// Partitions beyond a short message have nothing to wait for.
    fn expect(&mut self, total: usize) {
        self.left = Some(total);
        for (partition, missing) in self.missing.iter_mut().enumerate() {
            *missing = total.saturating_sub(partition * self.bytes_each).min(self.bytes_each);
        }
    }

    fn index(&self, partition: i32) -> Result<usize> {
        let count = self.missing.len();
        let index = usize::try_from(partition).ok().filter(|&index| index < count);
        index.ok_or_else(|| error!(Arg, "invalid partition {partition}: the request has {count}"))
    }
}

impl Request {
    fn as_partitioned(&mut self) -> &mut Partitioned {
        let Op::Partitioned(partitioned) = &mut self.op else { unreachable!("the request is partitioned") };
        partitioned
    }
}

impl State {
    /// One thing less for a partitioned request to wait for. `received` is the status of a run that has come.
    pub(super) fn close_run(&mut self, id: RequestId, received: Option<Status>) {
        let request = &mut self.requests[id.0];
        request.status.bytes += received.map_or(0, |run| run.bytes);
        let partitioned = request.as_partitioned();
        received.into_iter().for_each(|run| partitioned.note_arrival(run));
        if partitioned.resumes() {
            return self.deferred.push_back(Deferred::SendRuns(id));
        }
        partitioned.open -= 1;
        if partitioned.open == 0 {
            self.complete(id);
        }
    }

    /// Receives what has come for the round that is active in `context`, if one is.
    pub(super) fn receive_runs(&mut self, context: u64) {
        while let Some(&id) = self.partitioned.get(&context)
            && let Some((envelope, message)) =
                self.matcher.take_message(&Envelope { context, source: ANY, tag: ANY })
        {
            let (comm, whole) = (self.requests[id.0].comm.clone(), self.requests[id.0].as_partitioned());
            let (offset, room) = (offset_of(envelope.source, envelope.tag), whole.data.len());
            match &mut whole.left {
                Some(left) => *left -= message.bytes,
                None => whole.expect(offset),
            }
            let into = whole.data.part(offset.min(room), message.bytes.min(room.saturating_sub(offset)));
            if whole.left == Some(0) {
                self.partitioned.remove(&context);
            } else {
                whole.open += 1;
            }
            if offset > room || message.bytes > room - offset {
                let Peer(sender) = message.from;
                self.set_error(id, error!(
                    Truncate,
                    "message truncated: rank {sender} sends {offset} bytes in partitions, but the receive buffer holds {room} bytes"
                ));
            }
            let run = self.add(Request::new(
                &comm,
                Owner::Parent(id),
                Op::receive(Some(message.from), envelope, into),
            ));
            self.deliver_unexpected(run, &envelope, message);
        }
    }

    /// A receive stops waiting for runs that have not come. A send's runs fail by themselves.
    pub(super) fn fail_partitioned(&mut self, id: RequestId, error: Error) {
        let context = self.requests[id.0].as_partitioned().context;
        if self.partitioned.get(&context) == Some(&id) {
            self.partitioned.remove(&context);
            self.set_error(id, error);
            self.close_run(id, None);
        }
    }
}

impl PointToPoint {
    fn partitioned(&mut self, id: RequestId, sends: bool) -> Result<&mut Partitioned> {
        self.request(id)?;
        match &mut self.state.requests[id.0].op {
            Op::Partitioned(partitioned) if partitioned.sends == sends => Ok(partitioned),
            _ => Err(error!(
                Request,
                "request {} is not a partitioned {}",
                id.0,
                if sends { "send" } else { "receive" }
            )),
        }
    }

    pub(super) fn start_partitioned(&mut self, id: RequestId) {
        let whole = self.state.requests[id.0].as_partitioned();
        // Counts as a run until all the others have started.
        whole.open = 1;
        whole.missing.fill((whole.sends || whole.partner.is_some()).into());
        whole.left = whole.sends.then_some(whole.missing.len());
        let (context, total) = (whole.context, whole.data.len());
        match (whole.sends, whole.partner) {
            (true, _) => {
                if total > 0 {
                    self.send_run(id, total..total);
                }
                self.note_ready(id, 0);
            }
            (false, Some(Partner { peer, rank, tag })) => {
                self.state.requests[id.0].status = Status::of(&Envelope { context, source: rank, tag }, 0);
                self.state.partitioned.insert(context, id);
                self.state.receive_runs(context);
                let obstacle = self.state.obstacle(&self.state.requests[id.0].comm, Some(peer));
                obstacle.into_iter().for_each(|error| self.state.fail_partitioned(id, error));
            }
            (false, None) => {
                self.state.requests[id.0].status = Status::NO_PROC;
                self.state.close_run(id, None);
            }
        }
    }

    fn send_run(&mut self, id: RequestId, bytes: Range<usize>) {
        let (comm, whole) =
            (self.state.requests[id.0].comm.clone(), self.state.requests[id.0].as_partitioned());
        if let Some(Partner { peer, .. }) = whole.partner {
            whole.open += 1;
            let (envelope, data) =
                (envelope_at(whole.context, bytes.start), whole.data.part(bytes.start, bytes.len()));
            self.send_for(Owner::Parent(id), &comm, peer, envelope, data);
        }
    }

    pub(super) fn send_deferred_runs(&mut self, id: RequestId) {
        while let whole = self.state.requests[id.0].as_partitioned()
            && whole.open < MAX_OPEN_RUNS
            && let Some((start, end)) = whole.deferred.pop_first()
        {
            self.send_run(id, start..end);
        }
        self.state.requests[id.0].as_partitioned().is_resuming = false;
        self.state.close_run(id, None);
    }

    fn note_ready(&mut self, id: RequestId, partitions: usize) {
        let whole = self.state.requests[id.0].as_partitioned();
        whole.left = whole.left.map(|left| left - partitions);
        if whole.left == Some(0) {
            // With no data, the opening message is all that arrives, and must not before the partitions are ready.
            if whole.data.is_empty() {
                self.send_run(id, 0..0);
            }
            self.state.close_run(id, None);
        }
    }

    pub fn mark_ready(&mut self, id: RequestId, run: RangeInclusive<i32>) -> Result<()> {
        let (active, whole) = (self.is_active(id)?, self.partitioned(id, true)?);
        let run = whole.index(*run.start())?..whole.index(*run.end())? + 1;
        if !active {
            return Err(error!(Request, "request {} has not been started", id.0));
        }
        if let Some(partition) = run.clone().find(|&partition| whole.missing[partition] == 0) {
            return Err(error!(Arg, "partition {partition} is ready already"));
        }
        whole.missing[run.clone()].fill(0);
        if let each @ 1.. = whole.bytes_each {
            let bytes = run.start * each..run.end * each;
            if whole.open < MAX_OPEN_RUNS { self.send_run(id, bytes) } else { whole.defer(bytes) }
        }
        self.note_ready(id, run.len());
        Ok(())
    }

    pub fn has_arrived(&mut self, id: RequestId, partition: i32) -> Result<bool> {
        let whole = self.partitioned(id, false)?;
        Ok(whole.missing[whole.index(partition)?] == 0)
    }
}

impl P2p<'_> {
    /// Makes an inactive request for `data` in equal partitions; `partner` is `None` for `MPI_PROC_NULL`.
    pub fn init_partitioned(
        &mut self,
        sends: bool,
        comm: CommId,
        partner: Option<i32>,
        tag: i32,
        data: UserBuf,
        partitions: usize,
    ) -> Result<RequestId> {
        let comm = self.comms.get(comm)?;
        let partner =
            partner.zip(address(comm, partner, tag)?).map(|(rank, (peer, _))| Partner { peer, rank, tag });
        let context = partner.map_or(0, |Partner { rank, .. }| {
            let mut numbers = comm.partitioned.borrow_mut();
            let number = numbers.entry((sends, rank, tag)).or_default();
            *number += 1;
            let sender = if sends { comm.rank as u64 } else { rank as u64 };
            Context::derived([comm.context.get().0, sender, tag as u64, *number].as_bytes()).partitioned()
        });
        let op = Op::Partitioned(Box::new(Partitioned {
            sends,
            bytes_each: data.len().checked_div(partitions).unwrap_or(0),
            data,
            partner,
            context,
            open: 0,
            missing: vec![0; partitions],
            left: None,
            deferred: BTreeMap::new(),
            is_resuming: false,
        }));
        Ok(self.state.add(Request::persistent(comm, op)))
    }
}
