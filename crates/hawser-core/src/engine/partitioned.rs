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
use hawser_proto::{Peer, Result, error};
use zerocopy::IntoBytes;

use super::request::{Held, Owner, Phase, Request, Work};
use crate::objects::Context;
use crate::{CommId, Engine, RequestId, Source, Status};

/// Of an offset, the bits that go in the tag. The rest go in the source.
const TAG_BITS: u32 = 31;

/// With this many pieces under way, further runs wait and grow together.
const MAX_OPEN_PIECES: usize = 1024;

pub(super) struct Partitions {
    sends: bool,
    bytes_each: usize,
    /// The other end's rank and the tag; `None` for `MPI_PROC_NULL`.
    pub partner: Option<(i32, i32)>,
    /// For each partition, the bytes that have yet to arrive; at the sender, 1 until it is ready.
    missing: Vec<usize>,
    /// The partitions that are not ready; at the receiver, once the round is open, the bytes with no receive yet.
    left: Option<usize>,
    /// The end of each run that is ready and has not left, by its start.
    deferred: BTreeMap<usize, usize>,
    /// A chore to send them is pending.
    is_resuming: bool,
}

fn envelope_at(context: u64, offset: usize) -> Envelope {
    Envelope { context, source: (offset >> TAG_BITS) as i32, tag: (offset % (1 << TAG_BITS)) as i32 }
}

fn offset_of(source: i32, tag: i32) -> usize {
    (source as usize) << TAG_BITS | tag as usize
}

impl Partitions {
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

    /// Whether it is time for a chore that sends the deferred runs. That then counts as a part.
    pub fn resumes(&mut self, open: usize) -> bool {
        !self.deferred.is_empty()
            && open < MAX_OPEN_PIECES / 2
            && !std::mem::replace(&mut self.is_resuming, true)
    }

    pub fn note_arrival(&mut self, piece: Status) {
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
    fn partitions(&mut self) -> &mut Partitions {
        let Some(Held::Partitions(partitions)) = &mut self.held else {
            unreachable!("it was made with them")
        };
        partitions
    }
}

impl Engine {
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
        let (peer, mut envelope) =
            self.address(comm, partner, tag)?.unwrap_or((Peer(0), Envelope::default()));
        if let Some(rank) = partner {
            let number = self.comms[comm.0].partitioned.entry((sends, rank, tag)).or_default();
            *number += 1;
            let sender = if sends { envelope.source } else { rank };
            let facts = [envelope.context, sender as u64, tag as u64, *number];
            envelope.context = Context::derived(facts.as_bytes()).partitioned();
        }
        let held = Some(Held::Partitions(Box::new(Partitions {
            sends,
            bytes_each: data.len().checked_div(partitions).unwrap_or(0),
            partner: partner.map(|rank| (rank, tag)),
            missing: vec![0; partitions],
            left: None,
            deferred: BTreeMap::new(),
            is_resuming: false,
        })));
        let request = Request::new(Work::Partitioned, Owner::User, comm, peer, envelope, data);
        Ok(self.inbox.add(|| Request { phase: Phase::Inactive, persistent: true, held, ..request }))
    }

    fn partitions(&mut self, id: RequestId, sends: bool) -> Result<&mut Partitions> {
        self.request(id)?;
        match &mut self.inbox.requests[id.0].held {
            Some(Held::Partitions(partitions)) if partitions.sends == sends => Ok(partitions),
            _ => Err(error!(
                Request,
                "request {} is not a partitioned {}",
                id.0,
                if sends { "send" } else { "receive" }
            )),
        }
    }

    pub(super) fn start_partitioned(&mut self, id: RequestId) {
        let request = &mut self.inbox.requests[id.0];
        // Counts as a part until all the others have started.
        request.remaining = 1;
        let (context, total, partitions) =
            (request.envelope.context, request.buffer.len(), request.partitions());
        partitions.missing.fill((partitions.sends || partitions.partner.is_some()).into());
        partitions.left = partitions.sends.then_some(partitions.missing.len());
        match (partitions.sends, partitions.partner) {
            (true, _) => {
                if total > 0 {
                    self.send_piece(id, total..total);
                }
                self.note_ready(id, 0);
            }
            (false, Some((source, tag))) => {
                request.status = Status::of(&Envelope { context, source, tag }, 0);
                self.inbox.partitioned.insert(context, id);
                self.receive_pieces(context);
            }
            (false, None) => self.inbox.close_part(id, Some(Status::NO_PROC), None),
        }
    }

    fn send_piece(&mut self, id: RequestId, bytes: Range<usize>) {
        let request = &mut self.inbox.requests[id.0];
        if request.partitions().partner.is_some() {
            request.remaining += 1;
            let (peer, envelope) = (request.peer, envelope_at(request.envelope.context, bytes.start));
            let data = request.buffer.part(bytes.start, bytes.len());
            self.send_part(id, peer, envelope, data);
        }
    }

    pub(super) fn send_deferred(&mut self, id: RequestId) {
        while let request = &mut self.inbox.requests[id.0]
            && request.remaining < MAX_OPEN_PIECES
            && let Some((start, end)) = request.partitions().deferred.pop_first()
        {
            self.send_piece(id, start..end);
        }
        self.inbox.requests[id.0].partitions().is_resuming = false;
        self.inbox.close_part(id, None, None);
    }

    fn note_ready(&mut self, id: RequestId, partitions: usize) {
        let left = &mut self.inbox.requests[id.0].partitions().left;
        *left = left.map(|left| left - partitions);
        if *left == Some(0) {
            // With no data, the opening message is all that arrives, and must not before the partitions are ready.
            if self.inbox.requests[id.0].buffer.is_empty() {
                self.send_piece(id, 0..0);
            }
            self.inbox.close_part(id, None, None);
        }
    }

    /// Receives what has come for the round that is active in `context`, if one is.
    pub(super) fn receive_pieces(&mut self, context: u64) {
        while let Some(&id) = self.inbox.partitioned.get(&context)
            && let Some((envelope, message)) =
                self.inbox.matcher.take_message(&Envelope { context, source: ANY, tag: ANY })
        {
            let whole = &mut self.inbox.requests[id.0];
            let (offset, room) = (offset_of(envelope.source, envelope.tag), whole.buffer.len());
            match &mut whole.partitions().left {
                Some(left) => *left -= message.bytes,
                None => whole.partitions().expect(offset),
            }
            if offset > room || message.bytes > room - offset {
                let Peer(sender) = whole.peer;
                self.inbox.has_truncated = true;
                whole.error.get_or_insert_with(|| error!(
                    Truncate,
                    "message truncated: rank {sender} sends {offset} bytes in partitions, but the receive buffer holds {room} bytes"
                ));
            }
            let into = whole.buffer.part(offset.min(room), message.bytes.min(room.saturating_sub(offset)));
            let part = Request::new(Work::Receive, Owner::Whole(id), whole.comm, whole.peer, envelope, into);
            if whole.partitions().left == Some(0) {
                self.inbox.partitioned.remove(&context);
            } else {
                whole.remaining += 1;
            }
            let part = self.inbox.add(|| part);
            self.inbox.deliver_parked(part, &envelope, message);
        }
    }

    pub fn mark_ready(&mut self, id: RequestId, run: RangeInclusive<i32>) -> Result<()> {
        let (active, partitions) = (self.is_active(id)?, self.partitions(id, true)?);
        let run = partitions.index(*run.start())?..partitions.index(*run.end())? + 1;
        if !active {
            return Err(error!(Request, "request {} has not been started", id.0));
        }
        if let Some(partition) = run.clone().find(|&partition| partitions.missing[partition] == 0) {
            return Err(error!(Arg, "partition {partition} is ready already"));
        }
        partitions.missing[run.clone()].fill(0);
        if let each @ 1.. = partitions.bytes_each {
            let (request, bytes) = (&mut self.inbox.requests[id.0], run.start * each..run.end * each);
            if request.remaining < MAX_OPEN_PIECES {
                self.send_piece(id, bytes)
            } else {
                request.partitions().defer(bytes)
            }
        }
        self.note_ready(id, run.len());
        self.do_chores();
        Ok(())
    }

    pub fn has_arrived(&mut self, id: RequestId, partition: i32) -> Result<bool> {
        let partitions = self.partitions(id, false)?;
        Ok(partitions.missing[partitions.index(partition)?] == 0)
    }
}
