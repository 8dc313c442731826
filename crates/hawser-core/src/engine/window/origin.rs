//! Starting an access: checking it, and then doing it on the spot or sending it. Also taking in answers.

use hawser_data::{BuiltinOp, Datatype, Primitive, UserBuf};
use hawser_proto::{Error, Result, error};
use hawser_sys::float_mode::FloatMode;
use zerocopy::IntoBytes;

use super::Shape;
use super::memory::{Extent, Near, Update};
use super::traffic::{Bulk, Job, Open, Payload};
use super::wire::{Head, SMALL_BYTES, Verb, parse};
use crate::engine::inbox::Inbox;
use crate::objects::{committed_in, no_such_rank};
use crate::{Engine, RequestId, TypeId, WinId};

/// Unfinished accesses to one target, beyond which a new one waits.
const MAX_OPEN: u32 = 1024;

pub enum Action {
    Put(UserBuf),
    Get(UserBuf),
    /// The operand of `MPI_NO_OP` is empty.
    Accumulate {
        op: BuiltinOp,
        operand: UserBuf,
        result: Option<UserBuf>,
    },
    CompareAndSwap {
        new: UserBuf,
        expected: UserBuf,
        result: UserBuf,
    },
}

/// An action on `count` instances of `datatype` in a rank's part of a window.
pub struct Access {
    pub window: WinId,
    pub rank: i32,
    pub displacement: isize,
    pub count: usize,
    pub datatype: TypeId,
    pub action: Action,
    pub wants_request: bool,
}

/// A question that has not been answered in full.
pub(super) struct Expected {
    into: UserBuf,
    filled: usize,
    open: Open,
}

impl Action {
    /// What it sends, and where its answer goes.
    #[inline(always)]
    fn buffers(&self) -> (Option<&UserBuf>, Option<&UserBuf>) {
        match self {
            Self::Put(data) => (Some(data), None),
            Self::Get(into) => (None, Some(into)),
            Self::Accumulate { operand, result, .. } => (Some(operand), result.as_ref()),
            Self::CompareAndSwap { new, result, .. } => (Some(new), Some(result)),
        }
    }

    /// Checks that it suits `bytes` of `datatype` at the target.
    #[inline(always)]
    fn check(&self, bytes: usize, datatype: &Datatype) -> Result<Option<Update>> {
        let (data, into) = self.buffers();
        if let Some(carried) = data.map(UserBuf::len).filter(|&carried| carried > bytes) {
            return Err(error!(Truncate, "the origin has {carried} bytes, but the target takes {bytes}"));
        }
        if let Some(room) = into.map(UserBuf::len).filter(|&room| room < bytes) {
            return Err(error!(
                Truncate,
                "the target has {bytes} bytes, but the buffer for them holds {room}"
            ));
        }
        match *self {
            Self::Accumulate { op, .. } if bytes > 0 => match datatype.sole_primitive() {
                Some(primitive) => Update::new(op, primitive).map(Some),
                None => Update::new(op, Primitive::Packed).map(Some).map_err(|_| mixed(op)),
            },
            _ => Ok(None),
        }
    }

    #[inline(always)]
    fn perform(&self, part: Near, data: &UserBuf, update: Option<Update>) {
        match (self, update) {
            (Self::Put(from), _) => data.copy_from(from),
            (Self::Get(into), _) => into.copy_from(data),
            (Self::Accumulate { operand, result, .. }, Some(update)) => {
                if operand.len() == data.len() {
                    return part.guards().accumulate(update, data, operand, result.as_ref());
                }
                let (head, rest) = (operand.len(), data.len() - operand.len());
                if head > 0 {
                    part.guards().accumulate(update, &data.part(0, head), operand, result.as_ref());
                }
                if let Some(result) = result {
                    let (data, result) = (data.part(head, rest), result.part(head, rest));
                    part.guards().accumulate(update.only_reading(), &data, &UserBuf::EMPTY, Some(&result));
                }
            }
            (Self::Accumulate { .. }, None) => unreachable!("an accumulate with data has an update"),
            (Self::CompareAndSwap { new, expected, result }, _) => {
                let values = &mut [0; 32][..2 * data.len()];
                new.read_at(0, &mut values[..data.len()]);
                expected.read_at(0, &mut values[data.len()..]);
                part.guards().swap(data, values);
                result.write_at(0, &values[..data.len()]);
            }
        }
    }
}

#[cold]
fn mixed(op: BuiltinOp) -> Error {
    error!(Type, "{} needs a target datatype that is made of one predefined type", op.name())
}

#[cold]
#[inline(never)]
fn out_of_range(rank: i32, (low, high): (i128, i128), part: Option<Shape>) -> Error {
    match part {
        Some(Shape { bytes, .. }) => {
            error!(RmaRange, "bytes {low} to {high} lie outside rank {rank}'s window of {bytes} bytes")
        }
        None => error!(RmaRange, "rank {rank} has not attached all of the memory accessed at {low:#x}"),
    }
}

impl Engine {
    /// Starts an access, unless it must first wait for a lock or for earlier ones. Its request, if it wants
    /// one, is done once its buffers are free.
    #[inline(always)]
    pub fn try_access(&mut self, access: &Access) -> Result<Option<RequestId>> {
        let &Access { window: id, rank, displacement, count, ref action, .. } = access;
        let window = self.inbox.windows.get(id)?;
        if rank as usize >= window.group.size() {
            return Err(no_such_rank(rank, window.group.size()));
        }
        let datatype = committed_in(&self.types, access.datatype)?;
        // SAFETY: it serves only to measure.
        let measured = unsafe { UserBuf::new(std::ptr::null_mut(), count, datatype) }?;
        let update = action.check(measured.len(), datatype)?;
        let (shape, dynamic, epoch) = (window.shape(rank), window.exposure.is_dynamic(), window.epoch);
        let target = window.target(rank);
        if !target.admits(epoch, rank)? || target.tally.open >= MAX_OPEN {
            return Ok(None);
        }
        if displacement < 0 && !dynamic {
            return Err(error!(Disp, "target_disp is {displacement}, which is negative"));
        }
        if measured.is_empty() {
            return Ok(Some(RequestId::SENT));
        }
        let start = measured.contiguous().map(|start| start.addr() as isize);
        let extent = Extent {
            place: displacement.saturating_mul(shape.unit as isize).saturating_add(start.unwrap_or(0)),
            bytes: measured.len(),
            datatype: start.is_none().then_some(datatype),
        };
        let (near, is_passive) = (target.near, target.is_passive(epoch));
        // Only its owner knows what a dynamic window holds.
        let inside = if dynamic {
            near.is_none() || window.exposure.holds(extent, 0)
        } else {
            extent.fits_in(shape.bytes)
        };
        if !inside {
            return Err(out_of_range(rank, extent.bounds(), (!dynamic).then_some(shape)));
        }
        let Some(part) = near else {
            let (place, bytes, datatype) = (extent.place, extent.bytes, extent.datatype.cloned());
            return Ok(Some(self.send_access(
                access,
                Extent { place, bytes, datatype: datatype.as_ref() },
                update,
            )));
        };
        if !dynamic {
            window.admitted.insert(rank, part, shape, is_passive);
        }
        self.inbox.windows.fencing.before_access();
        // SAFETY: just checked.
        action.perform(part, &unsafe { extent.within(part) }, update);
        Ok(Some(RequestId::SENT))
    }

    #[inline(never)]
    fn send_access(&mut self, access: &Access, extent: Extent, update: Option<Update>) -> RequestId {
        let &Access { window: id, rank, ref action, .. } = access;
        let comm = self.inbox.windows.table[id.0].comm;
        let request = access.wants_request.then(|| self.start_external(comm, false));
        if let Some(datatype) = extent.datatype {
            self.describe(id, rank, datatype);
        }
        let (data, into) = action.buffers();
        let data = data.cloned().unwrap_or(UserBuf::EMPTY);
        let head = Head {
            place: extent.place as i64,
            reach: extent.bytes as u64,
            carried: data.len() as u64,
            scattered: extent.datatype.is_some().into(),
            op: update.map_or(0, |update| update.op as u16),
            primitive: update.map_or(0, |update| update.primitive as u16),
            mode: FloatMode::current().0,
        };
        let verb = match action {
            Action::Put(_) if self.is_bulk(id, rank, data.len()) => Verb::PutOffered,
            Action::Put(_) => Verb::Put,
            Action::Get(_) => Verb::Get,
            Action::Accumulate { result: None, .. } => Verb::Accumulate,
            Action::Accumulate { .. } => Verb::FetchAccumulate,
            Action::CompareAndSwap { .. } => Verb::Swap,
        };
        let window = &mut self.inbox.windows.table[id.0];
        window.target(rank).has_bulk |=
            verb == Verb::PutOffered || verb == Verb::Get && extent.bytes > SMALL_BYTES;
        let open = match into {
            Some(into) => {
                self.expect(id, rank, into.part(0, extent.bytes), request);
                None
            }
            None => {
                if !std::mem::replace(&mut window.target(rank).unconfirmed, true) {
                    window.unconfirmed.push(rank);
                }
                Some(self.open(id, rank, request))
            }
        };
        let mut frame = head.as_bytes().to_vec();
        match open {
            Some(open) if verb == Verb::PutOffered => {
                frame.extend(self.offer(id, rank, data, Bulk::Own(open)).as_bytes());
                self.post(id, rank, verb, Payload::Bytes(frame), None);
            }
            _ if data.len() > SMALL_BYTES => {
                self.post(id, rank, verb, Payload::Bytes(frame), None);
                self.stream((id, rank), Verb::More, &data, update.map_or(1, |update| update.unit), open);
            }
            _ => {
                frame.resize(size_of::<Head>() + data.len(), 0);
                data.read_at(0, &mut frame[size_of::<Head>()..]);
                if let Action::CompareAndSwap { expected, .. } = action {
                    frame.extend(expected.to_vec());
                }
                self.post(id, rank, verb, Payload::Bytes(frame), open);
            }
        }
        request.unwrap_or(RequestId::SENT)
    }

    /// Sends a target the datatype, unless it still has it from the last access.
    fn describe(&mut self, id: WinId, rank: i32, datatype: &Datatype) {
        let described = &mut self.inbox.windows.table[id.0].target(rank).described;
        if described.replace(datatype.clone()).is_some_and(|last| last.is(datatype)) {
            return;
        }
        let text = postcard::to_allocvec(datatype).expect("a datatype can be written down");
        for piece in text.chunks(self.piece_bytes(id, rank, 1)) {
            self.post(id, rank, Verb::Describe, Payload::Bytes(piece.into()), None);
        }
    }

    /// Prepares for the answer to the question that is sent next.
    pub(super) fn expect(&mut self, id: WinId, rank: i32, into: UserBuf, request: Option<RequestId>) {
        let open = self.open(id, rank, request);
        let window = &mut self.inbox.windows.table[id.0];
        let target = window.target(rank);
        target.expected.push_back(Expected { into, filled: 0, open });
        if std::mem::take(&mut target.unconfirmed) {
            let index = window.unconfirmed.iter().rposition(|&other| other == rank);
            window.unconfirmed.swap_remove(index.expect("the list follows the flags"));
        }
    }
}

impl Inbox {
    pub(super) fn accept_answer(&mut self, id: WinId, rank: i32, verb: Verb, payload: &[u8]) {
        let window = &mut self.windows.table[id.0];
        if matches!(verb, Verb::Refused | Verb::AnswerRefused) {
            let place = parse::<Head>(payload).0.place.into();
            window.refusal.get_or_insert_with(|| out_of_range(rank, (place, place), None));
            if verb == Verb::Refused {
                return;
            }
        }
        let questions = &mut window.target(rank).expected;
        if verb == Verb::Answer {
            let oldest = questions.front_mut().expect("an answer has a question");
            oldest.into.write_at(oldest.filled, payload);
            oldest.filled += payload.len();
            if oldest.filled < oldest.into.len() {
                return;
            }
        }
        let Expected { into, open, .. } = questions.pop_front().expect("an answer has a question");
        match verb {
            Verb::AnswerOffered => self.order(id, rank, Job::Pull(parse(payload).0, into, Bulk::Own(open))),
            _ => self.close(open),
        }
    }
}
