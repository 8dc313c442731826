//! Attached buffers. They only set a limit: copies live on the heap, where they cannot fragment one.

use std::collections::{BTreeMap, VecDeque};

use hawser_proto::envelope::{Envelope, FrameKind};
use hawser_proto::{Result, error};
use rustc_hash::FxHashSet;
use zerocopy::IntoBytes;

use super::inbox::Inbox;
use super::links::Control;
use super::request::{Phase, Request, Work};
use crate::{CommId, Engine, RequestId};

/// What the shortest send takes up. It is less than any ABI's `MPI_BSEND_OVERHEAD`.
const LEAST_CHARGE_BYTES: usize = 64;

/// What a buffer is attached to. A communicator with none of its own uses the first of the others that has room.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Attachment {
    Comm(CommId),
    Process,
    /// It serves every communicator, as the process's does.
    Session(u32),
}

/// A send's claim on a buffer.
#[derive(Clone, Copy)]
pub(super) struct Charge {
    buffer: Attachment,
    number: u64,
}

struct Attached {
    /// Only to be given back.
    address: usize,
    bytes: usize,
    used_bytes: usize,
    /// Those that have not left, by the numbers of their charges.
    sends: BTreeMap<u64, RequestId>,
    /// Each with the number of the last send that it waits for.
    flushes: VecDeque<(u64, RequestId)>,
}

#[derive(Default)]
pub(super) struct Buffers {
    attached: BTreeMap<Attachment, Attached>,
    charges: u64,
    /// The sends that may have been received without our having heard, and how often receivers have been asked.
    doubted: FxHashSet<RequestId>,
    inquiries: u64,
}

impl Buffers {
    pub fn choose(&self, comm: CommId, len: usize) -> Result<Attachment> {
        let own = self.attached.get_key_value(&Attachment::Comm(comm));
        let mut usable =
            own.into_iter().chain(self.attached.range(Attachment::Process..).filter(|_| own.is_none()));
        let fitting =
            usable.clone().find(|(_, buffer)| buffer.used_bytes.saturating_add(len) <= buffer.bytes);
        fitting.map(|(&to, _)| to).ok_or_else(|| match usable.next() {
            Some((_, Attached { bytes, used_bytes, .. })) => error!(
                Buffer,
                "{len} more bytes do not fit in the attached buffer of {bytes} bytes, of which {used_bytes} are in use"
            ),
            None => error!(Buffer, "no buffer is attached for this send of {len} bytes"),
        })
    }

    pub fn charge(&mut self, to: Attachment, send: RequestId, len: usize) -> Charge {
        let buffer = self.attached.get_mut(&to).expect("it has just been chosen");
        self.charges += 1;
        buffer.used_bytes += len.max(LEAST_CHARGE_BYTES);
        buffer.sends.insert(self.charges, send);
        Charge { buffer: to, number: self.charges }
    }

    pub fn hear_of_unmatched(&mut self, send: RequestId, inquiry: u64) {
        if inquiry == self.inquiries {
            self.doubted.remove(&send);
        }
    }
}

impl Inbox {
    pub(super) fn discharge_buffer(
        &mut self,
        send: RequestId,
        Charge { buffer, number }: Charge,
        len: usize,
    ) {
        self.buffers.doubted.remove(&send);
        // A communicator may be freed with its buffer in use.
        let Some(buffer) = self.buffers.attached.get_mut(&buffer) else { return };
        if buffer.sends.remove(&number).is_some() {
            buffer.used_bytes -= len.max(LEAST_CHARGE_BYTES);
        }
        let oldest = buffer.sends.keys().next().copied().unwrap_or(u64::MAX);
        let done = buffer.flushes.partition_point(|&(last, _)| last < oldest);
        Vec::from_iter(buffer.flushes.drain(..done)).into_iter().for_each(|(_, flush)| self.complete(flush));
    }
}

impl Engine {
    pub fn attach_buffer(&mut self, to: Attachment, address: usize, bytes: usize) -> Result<()> {
        if let Some(Attached { bytes, .. }) = self.inbox.buffers.attached.get(&to) {
            return Err(error!(Buffer, "a buffer of {bytes} bytes is attached already"));
        }
        let buffer =
            Attached { address, bytes, used_bytes: 0, sends: BTreeMap::new(), flushes: VecDeque::new() };
        self.inbox.buffers.attached.insert(to, buffer);
        Ok(())
    }

    /// The request is done once every send that has been charged to the buffer so far has left.
    pub fn start_buffer_flush(&mut self, of: Attachment) -> RequestId {
        let id = self.inbox.add(|| Request::without_data(Work::Joint, CommId::SELF));
        let Buffers { attached, charges, .. } = &mut self.inbox.buffers;
        match attached.get_mut(&of).filter(|buffer| !buffer.sends.is_empty()) {
            Some(buffer) => buffer.flushes.push_back((*charges, id)),
            None => self.inbox.requests[id.0].phase = Phase::Done,
        }
        id
    }

    /// Returns the address and size that were attached. Pending sends carry on from their own copies.
    pub fn detach_buffer(&mut self, from: Attachment) -> Option<(usize, usize)> {
        let Attached { address, bytes, flushes, .. } = self.inbox.buffers.attached.remove(&from)?;
        flushes.into_iter().for_each(|(_, flush)| self.inbox.complete(flush));
        Some((address, bytes))
    }

    /// Asks whether the buffered sends really still wait. The program may know better, by way of a third rank.
    pub(crate) fn doubt_buffered_sends(&mut self) {
        let buffers = &mut self.inbox.buffers;
        buffers.inquiries += 1;
        let envelope = Envelope { context: buffers.inquiries, ..Envelope::default() };
        for send in
            Vec::from_iter(buffers.attached.values().flat_map(|buffer| buffer.sends.values().copied()))
        {
            let peer = self.inbox.requests[send.0].peer;
            if peer != self.me() && !self.links.parted.contains(&peer) {
                self.inbox.buffers.doubted.insert(send);
                self.send_control(
                    peer,
                    Control::new(FrameKind::Unmatched, envelope, &[u64::from(send.0).as_bytes()]),
                );
            }
        }
    }

    pub(crate) fn doubts_buffered_sends(&self) -> bool {
        !self.inbox.buffers.doubted.is_empty()
    }
}
