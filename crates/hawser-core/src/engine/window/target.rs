//! Executing the frames that other ranks send. This never waits, and runs no user code.

use std::time::Duration;

use hawser_data::{BuiltinOp, Datatype, Primitive, UserBuf};
use hawser_proto::Peer;
use hawser_proto::envelope::Envelope;
use hawser_sys::float_mode::FloatMode;
use zerocopy::{FromBytes, IntoBytes, TryFromBytes};

use super::memory::{Extent, Update};
use super::traffic::Job;
use super::wire::{Head, SMALL_BYTES, Verb, parse};
use super::{LockKind, Window};
use crate::WinId;
use crate::engine::inbox::Inbox;

/// What this rank knows of another as the origin of accesses.
#[derive(Default)]
pub(super) struct Visitor {
    /// The pieces of its next datatype.
    description: Vec<u8>,
    datatype: Option<Datatype>,
    unfinished: Option<Incoming>,
}

/// An access whose data is arriving.
struct Incoming {
    verb: Verb,
    head: Head,
    /// `None` if the access is refused.
    data: Option<UserBuf>,
    arrived: usize,
}

impl Window {
    fn locate(&mut self, origin: i32, head: &Head) -> Option<UserBuf> {
        let (own, bytes) = (self.own(), self.shape(self.rank).bytes);
        let datatype = (head.scattered != 0).then(|| {
            let Visitor { description, datatype, .. } = self.visitors.entry(origin).or_default();
            if !description.is_empty() {
                *datatype = postcard::from_bytes(&std::mem::take(description)).ok();
            }
            datatype.as_ref().expect("a datatype is described before its use")
        });
        let extent = Extent { place: head.place as isize, bytes: head.reach as usize, datatype };
        // SAFETY: only if it lies in this rank's part.
        self.exposure.holds(extent, bytes).then(|| unsafe { extent.within(own) })
    }
}

impl Inbox {
    #[inline(never)]
    pub(in crate::engine) fn accept_one_sided(&mut self, from: Peer, envelope: Envelope, payload: &[u8]) {
        // Only a program that frees a window in the middle of an epoch leaves frames behind.
        let Some(&id) = self.windows.by_context.get(&envelope.context) else { return };
        self.windows.traffic.heard_from(from);
        let (window, rank) = (&mut self.windows.table[id.0], envelope.source);
        let waited = || Duration::from_micros(u64::read_from_bytes(payload).unwrap_or(0));
        match Verb::try_read_from_bytes(envelope.tag.as_bytes()).expect("the verb is known") {
            Verb::Describe => window.visitors.entry(rank).or_default().description.extend(payload),
            verb @ (Verb::Put | Verb::Accumulate | Verb::FetchAccumulate | Verb::Swap | Verb::Get) => {
                let (head, rest) = parse(payload);
                let data = window.locate(rank, &head);
                self.execute(id, rank, Incoming { verb, head, data, arrived: 0 }, rest);
            }
            Verb::More => {
                let access = window.visitors.get_mut(&rank).and_then(|visitor| visitor.unfinished.take());
                self.execute(id, rank, access.expect("data follows its head"), payload);
            }
            Verb::PutOffered => {
                let (head, rest) = parse(payload);
                let into = window.locate(rank, &head).map(|data| data.part(0, head.carried as usize));
                if into.is_none() {
                    self.order(id, rank, Job::Send(Verb::Refused, head.as_bytes().into()));
                }
                let loan = self.windows.lend(id);
                self.order(id, rank, Job::Pull(parse(rest).0, into.unwrap_or(UserBuf::EMPTY), loan));
            }
            Verb::Flush => self.order(id, rank, Job::Send(Verb::Answer, Vec::new())),
            verb @ (Verb::LockShared | Verb::LockExclusive) => {
                let kind = if verb == Verb::LockShared { LockKind::Shared } else { LockKind::Exclusive };
                window.queue.join(rank, kind);
                self.grant_locks(id);
            }
            Verb::Unlock => {
                window.own().guards().try_release(true);
                self.order(id, rank, Job::Send(Verb::Answer, Vec::new()));
                self.grant_locks(id);
            }
            Verb::Insist if window.queue.may_pass(rank, LockKind::Shared, waited()) => {
                let own = window.own();
                for rank in window
                    .queue
                    .serve_all(LockKind::Shared, || own.guards().try_acquire(LockKind::Shared, true))
                {
                    self.order(id, rank, Job::Send(Verb::Granted, Vec::new()));
                }
                self.grant_locks(id);
            }
            Verb::Insist => {}
            verb @ (Verb::AskShared
            | Verb::AskExclusive
            | Verb::InsistAtGate
            | Verb::Admitted
            | Verb::Recall
            | Verb::Return) => self.accept_at_gate(id, rank, verb, waited()),
            Verb::Granted => self.accept_grant(id, rank),
            Verb::Post => window.target(rank).posts += 1,
            Verb::Complete => window.completed += 1,
            verb @ (Verb::Answer | Verb::AnswerOffered | Verb::Refused | Verb::AnswerRefused) => {
                self.accept_answer(id, rank, verb, payload);
            }
        }
    }

    /// Applies the next `piece` of an access, and ends it if that was the last.
    fn execute(&mut self, id: WinId, rank: i32, mut access: Incoming, piece: &[u8]) {
        let Incoming { verb, head, arrived, .. } = access;
        access.arrived += piece.len();
        let last = access.arrived >= head.carried as usize;
        let own = self.windows.table[id.0].own();
        let mut answer = |bytes| self.order(id, rank, Job::Send(Verb::Answer, bytes));
        match (&access.data, verb) {
            (None, _) if last => {
                let refusal = if verb.is_question() { Verb::AnswerRefused } else { Verb::Refused };
                self.order(id, rank, Job::Send(refusal, head.as_bytes().into()));
            }
            (None, _) => {}
            (Some(data), Verb::Put) => data.write_at(arrived, piece),
            (Some(data), Verb::Get) if data.len() <= SMALL_BYTES => answer(data.to_vec()),
            (Some(data), Verb::Get) => self.order(id, rank, Job::Answer(data.clone())),
            (Some(data), Verb::Swap) => {
                let mut values = piece.to_vec();
                own.guards().swap(data, &mut values);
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
                    mode.during(|| own.guards().accumulate(update, &data, operand, Some(&into)));
                    answer(old);
                };
                // SAFETY: an operand is only read, and only during this call.
                let operand = unsafe { UserBuf::from_raw(piece.as_ptr().cast_mut(), piece.len()) };
                if verb == Verb::Accumulate {
                    mode.during(|| {
                        own.guards().accumulate(update, &data.part(arrived, piece.len()), &operand, None)
                    });
                } else if !piece.is_empty() {
                    fetch(update, data.part(arrived, piece.len()), &operand);
                }
                if last && verb == Verb::FetchAccumulate {
                    let step = SMALL_BYTES - SMALL_BYTES % update.unit;
                    for offset in (access.arrived..data.len()).step_by(step) {
                        let rest = data.part(offset, step.min(data.len() - offset));
                        fetch(update.only_reading(), rest, &UserBuf::EMPTY);
                    }
                }
            }
        }
        if !last {
            self.windows.table[id.0].visitors.entry(rank).or_default().unfinished = Some(access);
        }
    }

    fn grant_locks(&mut self, id: WinId) {
        let own = self.windows.table[id.0].own();
        // First, so that a neighbour's release either comes before our try or comes through us.
        own.guards().show_queue(true);
        while let Some((rank, kind)) = self.windows.table[id.0].queue.first() {
            if !own.guards().try_acquire(kind, true) {
                return;
            }
            self.windows.table[id.0].queue.serve_first();
            self.order(id, rank, Job::Send(Verb::Granted, Vec::new()));
        }
        own.guards().show_queue(false);
    }
}
