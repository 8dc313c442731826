//! Partitioned communication (MPI 5.0, chapter 4).
//!
//! The two ends may cut the buffer differently, so the data travels in pieces of a fixed size, each a message
//! that leaves once all of its bytes are ready. A pair of requests has a context of its own, which both ends
//! work out from the order of their calls, so they need no handshake.

use std::ops::Range;

use hawser_data::UserBuf;
use hawser_proto::envelope::Envelope;
use hawser_proto::{Peer, Result, error};
use zerocopy::IntoBytes;

use super::request::{Held, Owner, Phase, Request, Work};
use crate::objects::Context;
use crate::{CommId, Engine, RequestId, Status};

const PIECE_BYTES: usize = 128 << 10;

pub(super) struct Partitions {
    sends: bool,
    bytes_each: usize,
    /// The other end's rank and the tag; `None` for `MPI_PROC_NULL`.
    partner: Option<(i32, i32)>,
    ready: Vec<bool>,
    /// For each piece, the partitions that it still waits for; at the receiver, 1 until it has arrived.
    missing: Vec<usize>,
}

impl Partitions {
    /// The pieces that a partition has bytes in. An empty message is one piece.
    fn pieces(&self, partition: usize) -> Range<usize> {
        let start = partition * self.bytes_each;
        start / PIECE_BYTES..(start + self.bytes_each).div_ceil(PIECE_BYTES).max(1)
    }

    fn reset(&mut self) {
        self.ready.fill(false);
        self.missing.fill((!self.sends && self.partner.is_some()).into());
        for partition in 0..if self.sends { self.ready.len() } else { 0 } {
            self.pieces(partition).for_each(|piece| self.missing[piece] += 1);
        }
    }

    pub fn note_arrival(&mut self, piece: Status) {
        self.missing[piece.tag.expect("a message has a tag") as usize] = 0;
    }

    fn index(&self, partition: i32) -> Result<usize> {
        let count = self.ready.len();
        let index = usize::try_from(partition).ok().filter(|&index| index < count);
        index.ok_or_else(|| error!(Arg, "invalid partition {partition}: the request has {count}"))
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
            envelope.context =
                Context::derived([envelope.context, tag as u64, *number].as_bytes()).point_to_point();
            envelope.source = if sends { envelope.source } else { rank };
        }
        let held = Some(Held::Partitions(Box::new(Partitions {
            sends,
            bytes_each: data.len().checked_div(partitions).unwrap_or(0),
            partner: partner.map(|rank| (rank, tag)),
            ready: vec![false; partitions],
            missing: vec![0; data.len().div_ceil(PIECE_BYTES).max(1)],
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
        let Some(Held::Partitions(partitions)) = &mut request.held else {
            unreachable!("it was made with them")
        };
        partitions.reset();
        let (pieces, waits) = (partitions.missing.len(), partitions.sends && !partitions.ready.is_empty());
        request.remaining = pieces;
        request.status = match partitions.partner {
            _ if partitions.sends => Status::EMPTY,
            Some((source, tag)) => Status::of(&Envelope { context: 0, source, tag }, 0),
            None => Status::NO_PROC,
        };
        if !waits {
            (0..pieces).for_each(|piece| self.move_piece(id, piece));
        }
    }

    fn move_piece(&mut self, id: RequestId, piece: usize) {
        let Request { peer, envelope, buffer, held: Some(Held::Partitions(partitions)), .. } =
            &self.inbox.requests[id.0]
        else {
            unreachable!("it was made with them")
        };
        let (envelope, start) = (Envelope { tag: piece as i32, ..*envelope }, piece * PIECE_BYTES);
        let data = buffer.part(start, PIECE_BYTES.min(buffer.len() - start));
        match (partitions.partner, partitions.sends) {
            (None, _) => self.inbox.close_part(id, None, None),
            (_, true) => self.send_part(id, *peer, envelope, data),
            (_, false) => self.receive_part(id, envelope, data),
        }
    }

    pub fn mark_ready(&mut self, id: RequestId, partition: i32) -> Result<()> {
        let (active, partitions) = (self.is_active(id)?, self.partitions(id, true)?);
        let index = partitions.index(partition)?;
        if !active {
            return Err(error!(Request, "request {} has not been started", id.0));
        }
        if std::mem::replace(&mut partitions.ready[index], true) {
            return Err(error!(Arg, "partition {partition} is ready already"));
        }
        for piece in partitions.pieces(index) {
            let missing = &mut self.partitions(id, true)?.missing[piece];
            *missing -= 1;
            if *missing == 0 {
                self.move_piece(id, piece);
            }
        }
        self.do_chores();
        Ok(())
    }

    pub fn has_arrived(&mut self, id: RequestId, partition: i32) -> Result<bool> {
        let partitions = self.partitions(id, false)?;
        let pieces = partitions.pieces(partitions.index(partition)?);
        Ok(partitions.missing[pieces].iter().all(|&missing| missing == 0))
    }
}
