//! Starting an access: checking it, and then doing it on the spot or sending it. Also taking in replies.

use hawser_data::{BuiltinOp, Datatype, Primitive, SLICE_BYTES, UserBuf};
use hawser_net::transport::OfferKind;
use hawser_proto::envelope::parse;
use hawser_proto::{Error, Result, error};
use hawser_sys::float_mode::FloatMode;
use zerocopy::IntoBytes;

use super::memory::{Extent, MappedPart, Update};
use super::traffic::{Followup, Pending, Transfer};
use super::wire::{Header, Opcode, SMALL_BYTES, Slice};
use super::{Rma, Shape, Windows};
use crate::comm::no_such_rank;
use crate::objects::{RequestId, TypeId, WinId};
use crate::p2p::{Op, Owner, Payload, Request};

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

pub(crate) enum Started {
    /// With a request, if it wants one, that is done once its buffers are free.
    Request(RequestId),
    /// It is a long one to mapped memory, for the caller to do without the engine's lock.
    Long(Box<LongAccess>),
    /// It is a long fetch, which the target copies under its own lock, and so gets in slices. This many bytes are out.
    Partly(usize),
}

pub(crate) struct LongAccess {
    part: MappedPart,
    data: UserBuf,
    update: Option<Update>,
}

impl LongAccess {
    /// The window cannot be freed meanwhile, as the access's epoch is open.
    pub fn perform(&self, access: &Access) {
        access.action.perform(self.part, &self.data, self.update);
    }
}

/// A reply that has not come in full.
pub(super) struct Expected {
    into: UserBuf,
    filled: usize,
    pub pending: Pending,
}

impl Action {
    /// What it sends, and where its reply goes.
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
    fn perform(&self, part: MappedPart, data: &UserBuf, update: Option<Update>) {
        match (self, update) {
            (Self::Put(from), _) => data.copy_from(from),
            (Self::Get(into), _) => into.copy_from(data),
            (Self::Accumulate { operand, result, .. }, Some(update)) => {
                if operand.len() == data.len() {
                    return part.locks().accumulate(update, data, operand, result.as_ref());
                }
                let (head, rest) = (operand.len(), data.len() - operand.len());
                if head > 0 {
                    part.locks().accumulate(update, &data.part(0, head), operand, result.as_ref());
                }
                if let Some(result) = result {
                    let (data, result) = (data.part(head, rest), result.part(head, rest));
                    part.locks().accumulate(update.only_reading(), &data, &UserBuf::EMPTY, Some(&result));
                }
            }
            (Self::Accumulate { .. }, None) => unreachable!("an accumulate with data has an update"),
            (Self::CompareAndSwap { new, expected, result }, _) => {
                let values = &mut [0; 32][..2 * data.len()];
                new.read_at(0, &mut values[..data.len()]);
                expected.read_at(0, &mut values[data.len()..]);
                part.locks().swap(data, values);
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

impl Rma<'_> {
    /// Starts an access, unless it must first wait for a lock or for earlier ones. `offset` is 0, or comes from
    /// [`Started::Partly`].
    #[inline(always)]
    pub(crate) fn try_access(&mut self, access: &Access, offset: usize) -> Result<Option<Started>> {
        let &Access { window: id, rank, displacement, count, ref action, .. } = access;
        let window = self.windows.get(id)?;
        if rank as usize >= window.group.size() {
            return Err(no_such_rank(rank, window.group.size()));
        }
        let datatype = self.types.committed(access.datatype)?;
        // SAFETY: it serves only to measure.
        let measured = unsafe { UserBuf::new(std::ptr::null_mut(), count, datatype) }?;
        let update = action.check(measured.len(), datatype)?;
        let (shape, dynamic, epoch) = (window.shape(rank), window.memory.is_dynamic(), window.epoch);
        let target = window.target(rank);
        if !target.admits(epoch, rank)? || target.outstanding.open >= MAX_OPEN {
            return Ok(None);
        }
        if displacement < 0 && !dynamic {
            return Err(error!(Disp, "target_disp is {displacement}, which is negative"));
        }
        let (mapped, is_passive) = (target.mapped, target.is_passive(epoch));
        if measured.is_empty() {
            let is_on_host = |part: &MappedPart| {
                // SAFETY: it is never read.
                unsafe { UserBuf::from_raw(part.base(), shape.bytes) }.located().gpu().is_none()
            };
            if let Some(part) = mapped.filter(|part| !dynamic && is_on_host(part)) {
                window.accessible.insert(rank, part, shape, is_passive);
            }
            return Ok(Some(Started::Request(RequestId::COMPLETED)));
        }
        let start = measured.contiguous().map(|start| start.addr() as isize);
        let extent = Extent {
            place: displacement.saturating_mul(shape.unit as isize).saturating_add(start.unwrap_or(0)),
            bytes: measured.len(),
            datatype: start.is_none().then_some(datatype),
        };
        // Only its owner knows what a dynamic window holds.
        let inside = if dynamic {
            mapped.is_none() || window.memory.holds(extent, 0)
        } else {
            extent.fits_in(shape.bytes)
        };
        if !inside {
            return Err(out_of_range(rank, extent.bounds(), (!dynamic).then_some(shape)));
        }
        let Some(part) = mapped else {
            if let Some(request) = self.try_direct(access, extent)? {
                return Ok(Some(Started::Request(request)));
            }
            return self.send_access(access, extent, update, offset).map(Some);
        };
        // SAFETY: just checked.
        let data = unsafe { extent.within(part) };
        if !dynamic && data.gpu().is_none() {
            window.accessible.insert(rank, part, shape, is_passive);
        }
        if data.len() > SLICE_BYTES {
            return Ok(Some(Started::Long(Box::new(LongAccess { part, data, update }))));
        }
        action.perform(part, &data, update);
        Ok(Some(Started::Request(RequestId::COMPLETED)))
    }

    #[inline(never)]
    fn send_access(
        &mut self,
        access: &Access,
        extent: Extent,
        update: Option<Update>,
        offset: usize,
    ) -> Result<Started> {
        let &Access { window: id, rank, ref action, .. } = access;
        self.check_alive(id, rank)?;
        let (comm, op) = (self.comms.get(self.windows.table[id.0].comm)?, Op::External { is_kept: false });
        let is_sliced =
            matches!(action, Action::Accumulate { result: Some(_), .. }) && extent.bytes > SLICE_BYTES;
        let step = update
            .filter(|_| is_sliced)
            .map_or(extent.bytes, |update| SLICE_BYTES / update.unit * update.unit);
        let end = extent.bytes.min(offset + step);
        let request = (access.wants_request && end == extent.bytes)
            .then(|| self.p2p.state.add(Request::new(comm, Owner::User, op)));
        if let Some(datatype) = extent.datatype {
            self.describe(id, rank, datatype);
        }
        let (data, into) = action.buffers();
        let data = data.cloned().unwrap_or(UserBuf::EMPTY);
        let skipped = offset.min(data.len());
        let data = data.part(skipped, end.min(data.len()) - skipped);
        let head = Header {
            place: extent.place as i64,
            reach: extent.bytes as u64,
            carried: data.len() as u64,
            scattered: extent.datatype.is_some().into(),
            op: update.map_or(0, |update| update.op as u16),
            primitive: update.map_or(0, |update| update.primitive as u16),
            mode: FloatMode::current().0,
        };
        let opcode = match action {
            Action::Put(_) if data.len() > self.frame_bytes(id, rank) => Opcode::PutOffered,
            Action::Put(_) => Opcode::Put,
            Action::Get(_) => Opcode::Get,
            Action::Accumulate { result: None, .. } => Opcode::Accumulate,
            Action::Accumulate { .. } if is_sliced => Opcode::FetchSlice,
            Action::Accumulate { .. } => Opcode::FetchAccumulate,
            Action::CompareAndSwap { .. } => Opcode::Swap,
        };
        let window = &mut self.windows.table[id.0];
        window.target(rank).has_rendezvous |=
            opcode == Opcode::PutOffered || opcode == Opcode::Get && extent.bytes > SMALL_BYTES;
        let pending = match into {
            Some(into) => {
                self.expect(id, rank, into.part(offset, end - offset), request);
                None
            }
            None => {
                if !std::mem::replace(&mut window.target(rank).unconfirmed, true) {
                    window.unconfirmed.push(rank);
                }
                Some(self.open(id, rank, request))
            }
        };
        let is_inline = opcode != Opcode::PutOffered && data.len() <= SMALL_BYTES;
        let carried = if is_inline { &data } else { &UserBuf::EMPTY };
        let mut frame = match is_sliced {
            true => carried
                .to_vec_after(&[head.as_bytes(), Slice { offset, len: end - offset }.as_bytes()].concat()),
            false => carried.to_vec_after(head.as_bytes()),
        };
        match pending {
            Some(pending) if opcode == Opcode::PutOffered => {
                frame.extend(
                    self.offer(id, rank, data, OfferKind::Confirmed, Transfer::Own(pending)).as_bytes(),
                );
                self.post(id, rank, opcode, Payload::Bytes(frame), None);
            }
            _ if !is_inline => {
                self.post(id, rank, opcode, Payload::Bytes(frame), None);
                self.post_in_pieces(id, rank, &data, update.map_or(1, |update| update.unit), pending);
            }
            _ => {
                if let Action::CompareAndSwap { expected, .. } = action {
                    frame = expected.to_vec_after(&frame);
                }
                self.post(id, rank, opcode, Payload::Bytes(frame), pending);
            }
        }
        Ok(if end < extent.bytes {
            Started::Partly(end)
        } else {
            Started::Request(request.unwrap_or(RequestId::COMPLETED))
        })
    }

    /// Sends a target the datatype, unless it still has it from the last access.
    fn describe(&mut self, id: WinId, rank: i32, datatype: &Datatype) {
        let described = &mut self.windows.table[id.0].target(rank).described;
        if described.replace(datatype.clone()).is_some_and(|last| last.is(datatype)) {
            return;
        }
        let text = postcard::to_allocvec(datatype).expect("a datatype can be written down");
        for piece in text.chunks(self.frame_bytes(id, rank)) {
            self.post(id, rank, Opcode::Describe, Payload::Bytes(piece.into()), None);
        }
    }

    /// Prepares for the reply to the frame that is sent next.
    pub(super) fn expect(&mut self, id: WinId, rank: i32, into: UserBuf, request: Option<RequestId>) {
        let pending = self.open(id, rank, request);
        self.expect_for(pending, into);
    }

    pub(super) fn expect_for(&mut self, pending: Pending, into: UserBuf) {
        let (window, rank) = (&mut self.windows.table[pending.window.0], pending.rank);
        let target = window.target(rank);
        target.expected.push_back(Expected { into, filled: 0, pending });
        if std::mem::take(&mut target.unconfirmed) {
            let index = window.unconfirmed.iter().rposition(|&other| other == rank);
            window.unconfirmed.swap_remove(index.expect("the list follows the flags"));
        }
    }
}

impl Windows {
    pub(super) fn accept_reply(&mut self, id: WinId, rank: i32, opcode: Opcode, payload: &[u8]) {
        let window = &mut self.table[id.0];
        if matches!(opcode, Opcode::Refused | Opcode::ReplyRefused) {
            let place = parse::<Header>(payload).0.place.into();
            window.refusal.get_or_insert_with(|| out_of_range(rank, (place, place), None));
            if opcode == Opcode::Refused {
                return;
            }
        }
        let expected = &mut window.target(rank).expected;
        if opcode == Opcode::Reply {
            let oldest = expected.front_mut().expect("a reply is expected");
            oldest.into.write_at(oldest.filled, payload);
            oldest.filled += payload.len();
            if oldest.filled < oldest.into.len() {
                return;
            }
        }
        let Expected { into, pending, .. } = expected.pop_front().expect("a reply is expected");
        match opcode {
            Opcode::ReplyOffered => {
                self.defer(id, rank, Followup::Pull(parse(payload).0, into, Transfer::Own(pending)))
            }
            _ => self.defer_close(pending),
        }
    }
}
