//! Executing the frames that other ranks send. This never waits, and runs no user code.

use std::time::Duration;

use hawser_data::{BuiltinOp, Datatype, Primitive, UserBuf};
use hawser_proto::Peer;
use hawser_proto::envelope::{Envelope, parse};
use hawser_sys::float_mode::FloatMode;
use zerocopy::{FromBytes, IntoBytes, TryFromBytes};

use super::memory::{Extent, Update};
use super::traffic::{Followup, Transfer};
use super::wire::{Header, Opcode, SMALL_BYTES, Slice};
use super::{LockKind, Window, Windows};
use crate::objects::WinId;
use crate::p2p::Client;

/// What this rank knows of another as the origin of accesses.
#[derive(Default)]
pub(super) struct OriginState {
    /// The pieces of its next datatype.
    description: Vec<u8>,
    datatype: Option<Datatype>,
    unfinished: Option<Incoming>,
}

/// An access whose data is arriving.
struct Incoming {
    opcode: Opcode,
    head: Header,
    /// `None` if the access is refused.
    data: Option<UserBuf>,
    arrived: usize,
}

impl Window {
    fn locate(&mut self, origin: i32, head: &Header) -> Option<UserBuf> {
        let (own, bytes) = (self.own(), self.shape(self.rank).bytes);
        let datatype = (head.scattered != 0).then(|| {
            let OriginState { description, datatype, .. } = self.origins.entry(origin).or_default();
            if !description.is_empty() {
                *datatype = postcard::from_bytes(&std::mem::take(description)).ok();
            }
            datatype.as_ref().expect("a datatype is described before its use")
        });
        let extent = Extent { place: head.place as isize, bytes: head.reach as usize, datatype };
        // SAFETY: only if it lies in this rank's part.
        self.memory.holds(extent, bytes).then(|| unsafe { extent.within(own) })
    }
}

impl Client for Windows {
    #[inline(always)]
    fn has_deferred(&self) -> bool {
        !self.deferred.is_empty()
    }

    fn done(&mut self, token: u32) {
        match self.transfers.take(token).expect("a transfer ends once") {
            // Nothing is left to do for it that needs the transports.
            Transfer::Direct(pending, _) if pending.request.is_none() => self.count_as_closed(&pending),
            transfer => self.end(transfer),
        }
    }

    fn interrupted(&mut self, token: u32) {
        self.repeat_transfer(token);
    }

    #[inline(never)]
    fn frame(&mut self, _: Peer, envelope: Envelope, payload: &[u8]) {
        // Only a program that frees a window in the middle of an epoch leaves frames behind.
        let Some(&id) = self.by_context.get(&envelope.context) else { return };
        let (window, rank) = (&mut self.table[id.0], envelope.source);
        let waited = || Duration::from_micros(u64::read_from_bytes(payload).unwrap_or(0));
        match Opcode::try_read_from_bytes(envelope.tag.as_bytes()).expect("the opcode is known") {
            Opcode::Describe => window.origins.entry(rank).or_default().description.extend(payload),
            opcode @ (Opcode::Put
            | Opcode::Accumulate
            | Opcode::FetchAccumulate
            | Opcode::Swap
            | Opcode::Get) => {
                let (head, rest) = parse(payload);
                let data = window.locate(rank, &head);
                self.execute(id, rank, Incoming { opcode, head, data, arrived: 0 }, rest);
            }
            Opcode::FetchSlice => {
                let (head, rest) = parse(payload);
                let (Slice { offset, len }, rest) = parse(rest);
                let (opcode, data) = (Opcode::FetchAccumulate, window.locate(rank, &head));
                let data = data.map(|data| data.part(offset, len));
                self.execute(id, rank, Incoming { opcode, head, data, arrived: 0 }, rest);
            }
            Opcode::More => {
                let access = window.origins.get_mut(&rank).and_then(|origin| origin.unfinished.take());
                self.execute(id, rank, access.expect("data follows its head"), payload);
            }
            Opcode::PutOffered => {
                let (head, rest) = parse(payload);
                let into = window.locate(rank, &head).map(|data| data.part(0, head.carried as usize));
                if into.is_none() {
                    self.defer(id, rank, Followup::Send(Opcode::Refused, head.as_bytes().into()));
                }
                let served = self.serve(id, rank);
                self.defer(id, rank, Followup::Pull(parse(rest).0, into.unwrap_or(UserBuf::EMPTY), served));
            }
            Opcode::Flush => self.defer(id, rank, Followup::Send(Opcode::Reply, Vec::new())),
            opcode @ (Opcode::LockShared | Opcode::LockExclusive) => {
                let kind = if opcode == Opcode::LockShared { LockKind::Shared } else { LockKind::Exclusive };
                window.queue.join(rank, kind);
                self.grant_locks(id);
            }
            Opcode::Unlock => {
                window.own().locks().try_release(true);
                self.defer(id, rank, Followup::Send(Opcode::Reply, Vec::new()));
                self.grant_locks(id);
            }
            Opcode::Insist if window.queue.may_overtake(rank, LockKind::Shared, waited()) => {
                let own = window.own();
                for rank in window
                    .queue
                    .serve_all(LockKind::Shared, || own.locks().try_acquire(LockKind::Shared, true))
                {
                    self.defer(id, rank, Followup::Send(Opcode::Granted, Vec::new()));
                }
                self.grant_locks(id);
            }
            Opcode::Insist => {}
            opcode @ (Opcode::AskShared
            | Opcode::AskExclusive
            | Opcode::InsistOnPermit
            | Opcode::Admitted
            | Opcode::Recall
            | Opcode::Return) => self.accept_permit_frame(id, rank, opcode, waited()),
            Opcode::Granted => self.accept_grant(id, rank),
            Opcode::Post => window.target(rank).posts += 1,
            Opcode::Complete => window.completed += 1,
            opcode @ (Opcode::Reply | Opcode::ReplyOffered | Opcode::Refused | Opcode::ReplyRefused) => {
                self.accept_reply(id, rank, opcode, payload);
            }
        }
    }
}

impl Windows {
    /// Applies the next `piece` of an access, and ends it if that was the last.
    fn execute(&mut self, id: WinId, rank: i32, mut access: Incoming, piece: &[u8]) {
        let Incoming { opcode, head, arrived, .. } = access;
        access.arrived += piece.len();
        let last = access.arrived >= head.carried as usize;
        let own = self.table[id.0].own();
        let mut answer = |bytes| self.defer(id, rank, Followup::Send(Opcode::Reply, bytes));
        match (&access.data, opcode) {
            (None, _) if last => {
                let refusal = if opcode.wants_reply() { Opcode::ReplyRefused } else { Opcode::Refused };
                self.defer(id, rank, Followup::Send(refusal, head.as_bytes().into()));
            }
            (None, _) => {}
            (Some(data), Opcode::Put) => data.write_at(arrived, piece),
            (Some(data), Opcode::Get) if data.len() <= SMALL_BYTES => answer(data.to_vec()),
            (Some(data), Opcode::Get) => self.defer(id, rank, Followup::Reply(data.clone())),
            (Some(data), Opcode::Swap) => {
                let mut values = piece.to_vec();
                own.locks().swap(data, &mut values);
                values.truncate(data.len());
                answer(values);
            }
            (Some(data), _) => {
                let (op, primitive) =
                    (BuiltinOp::ALL[head.op as usize], Primitive::ALL[head.primitive as usize]);
                let update = Update::new(op, primitive).expect("the origin has checked the operation");
                let mode = FloatMode(head.mode);
                let mut fetch = |update, data: UserBuf, operand: &UserBuf| {
                    let mut old = vec![0; data.len()];
                    // SAFETY: the vector is not used until the accumulate is over.
                    let into = unsafe { UserBuf::from_raw(old.as_mut_ptr(), old.len()) };
                    mode.during(|| own.locks().accumulate(update, &data, operand, Some(&into)));
                    answer(old);
                };
                // SAFETY: an operand is only read, and only during this call.
                let operand = unsafe { UserBuf::from_slice(piece) };
                if opcode == Opcode::Accumulate {
                    mode.during(|| {
                        own.locks().accumulate(update, &data.part(arrived, piece.len()), &operand, None)
                    });
                } else if !piece.is_empty() {
                    fetch(update, data.part(arrived, piece.len()), &operand);
                }
                if last && opcode == Opcode::FetchAccumulate {
                    let step = SMALL_BYTES - SMALL_BYTES % update.unit;
                    for offset in (access.arrived..data.len()).step_by(step) {
                        let rest = data.part(offset, step.min(data.len() - offset));
                        fetch(update.only_reading(), rest, &UserBuf::EMPTY);
                    }
                }
            }
        }
        if !last {
            self.table[id.0].origins.entry(rank).or_default().unfinished = Some(access);
        }
    }

    fn grant_locks(&mut self, id: WinId) {
        let own = self.table[id.0].own();
        // First, so that the release of a rank that has mapped the lock either comes before our try, or comes to us as a frame.
        own.locks().show_queue(true);
        while let Some((rank, kind)) = self.table[id.0].queue.first() {
            if !own.locks().try_acquire(kind, true) {
                return;
            }
            self.table[id.0].queue.serve_first();
            self.defer(id, rank, Followup::Send(Opcode::Granted, Vec::new()));
        }
        own.locks().show_queue(false);
    }
}
