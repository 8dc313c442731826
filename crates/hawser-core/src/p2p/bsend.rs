//! The attached buffers of buffered sends. They only set a limit: copies live on the heap, where they cannot fragment one.

use std::collections::{BTreeMap, VecDeque};

use hawser_data::UserBuf;
use hawser_proto::envelope::{Envelope, FrameKind};
use hawser_proto::{Peer, Result, error};
use rustc_hash::FxHashSet;
use slotmap::Key;
use zerocopy::IntoBytes;

use super::calls::address;
use super::send::{Packed, SendKey, Stage};
use super::{Mode, Op, Owner, P2p, Phase, PointToPoint, Request, State};
use crate::objects::{CommId, RequestId};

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
    queried: FxHashSet<RequestId>,
    queries: u64,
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
}

impl State {
    pub(super) fn note_unmatched(&mut self, send: SendKey, query: u64) {
        if let Some(send) = self.rendezvous.get(send).filter(|_| query == self.buffers.queries) {
            self.buffers.queried.remove(&send.request);
        }
    }

    pub(super) fn release_buffer(&mut self, send: RequestId, Charge { buffer, number }: Charge, len: usize) {
        self.buffers.queried.remove(&send);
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

impl PointToPoint {
    pub fn attach_buffer(&mut self, to: Attachment, address: usize, bytes: usize) -> Result<()> {
        if let Some(Attached { bytes, .. }) = self.state.buffers.attached.get(&to) {
            return Err(error!(Buffer, "a buffer of {bytes} bytes is attached already"));
        }
        let buffer =
            Attached { address, bytes, used_bytes: 0, sends: BTreeMap::new(), flushes: VecDeque::new() };
        self.state.buffers.attached.insert(to, buffer);
        Ok(())
    }

    /// Returns the address and size that were attached. Pending sends carry on from their own copies.
    pub fn detach_buffer(&mut self, from: Attachment) -> Option<(usize, usize)> {
        let Attached { address, bytes, flushes, .. } = self.state.buffers.attached.remove(&from)?;
        flushes.into_iter().for_each(|(_, flush)| self.state.complete(flush));
        Some((address, bytes))
    }

    /// Asks whether the buffered sends really still wait. The program may know better, by way of a third rank.
    pub(crate) fn query_buffered_sends(&mut self) {
        let buffers = &mut self.state.buffers;
        buffers.queries += 1;
        let envelope = Envelope { context: buffers.queries, ..Envelope::default() };
        for id in Vec::from_iter(buffers.attached.values().flat_map(|buffer| buffer.sends.values().copied()))
        {
            let send = self.state.requests[id.0].as_send();
            if let (peer, Stage::Rendezvous(key)) = (send.peer, send.stage)
                && !self.has_finalized(peer)
            {
                self.state.buffers.queried.insert(id);
                self.send_control(peer, FrameKind::MatchQuery, envelope, key.data().as_ffi().as_bytes());
            }
        }
    }

    /// Whether polling may yet free room in a buffer: by an answer, or by a send that has not had its turn.
    pub(crate) fn may_free_buffer_room(&self) -> bool {
        let is_queued = |id: &RequestId| matches!(&self.state.requests[id.0].op, Op::Send(send) if matches!(send.stage, Stage::Queued(_)));
        let Buffers { queried, attached, .. } = &self.state.buffers;
        !queried.is_empty()
            || attached.values().flat_map(|buffer| buffer.sends.values().next_back()).any(is_queued)
    }
}

/// A buffered send whose arguments have been checked.
pub(crate) struct BufferedSend {
    comm: CommId,
    peer: Peer,
    envelope: Envelope,
    pub data: UserBuf,
}

impl P2p<'_> {
    /// `None` for a send to `MPI_PROC_NULL`.
    pub(crate) fn check_buffered(
        &self,
        comm: CommId,
        to: Option<i32>,
        tag: i32,
        data: UserBuf,
    ) -> Result<Option<BufferedSend>> {
        Ok(address(self.comms.get(comm)?, to, tag)?.map(|(peer, envelope)| BufferedSend {
            comm,
            peer,
            envelope,
            data,
        }))
    }

    /// `Some` if `id` is an inactive buffered send.
    pub(crate) fn inactive_buffered(&self, id: RequestId) -> Option<BufferedSend> {
        let Ok(Request { phase: Phase::Inactive, op: Op::Send(send), comm, .. }) = self.request(id) else {
            return None;
        };
        (send.mode == Mode::Buffered).then(|| BufferedSend {
            comm: comm.id,
            peer: send.peer,
            envelope: send.envelope,
            data: send.data.clone(),
        })
    }

    /// The buffer that has room for it.
    pub(crate) fn buffer_for(&self, send: &BufferedSend) -> Result<Attachment> {
        self.state.failure_of(send.peer).map_or(Ok(()), Err)?;
        self.state.buffers.choose(send.comm, send.data.len())
    }

    /// Sends `copy` of its data. `buffer` has just been chosen, and `persistent` is its request if it has one.
    pub(crate) fn send_buffered(
        &mut self,
        send: &BufferedSend,
        copy: Packed,
        buffer: Attachment,
        persistent: Option<RequestId>,
    ) -> Result<()> {
        let comm = self.comms.get(send.comm)?;
        let id = self.state.add_copied_send(comm, (send.peer, send.envelope), copy, Some(buffer));
        self.send_in_order(id);
        persistent.into_iter().for_each(|request| self.state.complete(request));
        Ok(())
    }

    /// The request is done once every send that has been charged to the buffer so far has left.
    pub fn start_buffer_flush(&mut self, of: Attachment) -> RequestId {
        let id = self.own.state.add(Request::new(self.comms.own(), Owner::User, Op::BufferFlush));
        let Buffers { attached, charges, .. } = &mut self.state.buffers;
        match attached.get_mut(&of).filter(|buffer| !buffer.sends.is_empty()) {
            Some(buffer) => buffer.flushes.push_back((*charges, id)),
            None => self.state.requests[id.0].phase = Phase::Done,
        }
        id
    }
}
