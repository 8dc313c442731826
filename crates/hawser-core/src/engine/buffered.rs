//! Attached buffers. They only set a limit: copies live on the heap, where they cannot fragment one.

use hawser_proto::{Result, error};

use super::inbox::Inbox;
use super::request::{Phase, Request, Work};
use crate::{CommId, Engine, RequestId};

/// What a buffer is attached to. A send is charged to the first that has room for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Attachment {
    Comm(CommId),
    Process,
    /// It serves every communicator, as the process's does.
    Session(u32),
}

pub(super) struct Attached {
    /// Only to be given back.
    address: usize,
    bytes: usize,
    /// How many of the sends that were charged to it have not left.
    sends: usize,
    flushes: Vec<RequestId>,
}

impl Inbox {
    /// `slack` is how far the copies together may exceed a buffer.
    pub(super) fn choose_buffer(&self, comm: CommId, len: usize, slack: usize) -> Result<Attachment> {
        let usable = || {
            let own = self.buffers.get_key_value(&Attachment::Comm(comm));
            own.into_iter().chain(self.buffers.range(Attachment::Process..))
        };
        let has_room = |bytes: usize| len <= bytes && self.copied_bytes + len <= bytes.saturating_add(slack);
        usable().find(|(_, buffer)| has_room(buffer.bytes)).map(|(&to, _)| to).ok_or_else(|| {
            match usable().next() {
                Some((_, Attached { bytes, .. })) => {
                    error!(Buffer, "{len} more bytes do not fit in the attached buffer of {bytes} bytes")
                }
                None => error!(Buffer, "no buffer is attached for this send of {len} bytes"),
            }
        })
    }

    pub(super) fn charge_buffer(&mut self, to: Attachment) {
        self.buffers.get_mut(&to).expect("it has just been chosen").sends += 1;
    }

    pub(super) fn discharge_buffer(&mut self, from: Attachment) {
        // A communicator may be freed with its buffer in use.
        let Some(buffer) = self.buffers.get_mut(&from) else { return };
        buffer.sends = buffer.sends.saturating_sub(1);
        if buffer.sends == 0 {
            std::mem::take(&mut buffer.flushes).into_iter().for_each(|flush| self.complete(flush));
        }
    }
}

impl Engine {
    pub fn attach_buffer(&mut self, to: Attachment, address: usize, bytes: usize) -> Result<()> {
        if let Some(Attached { bytes, .. }) = self.inbox.buffers.get(&to) {
            return Err(error!(Buffer, "a buffer of {bytes} bytes is attached already"));
        }
        self.inbox.buffers.insert(to, Attached { address, bytes, sends: 0, flushes: Vec::new() });
        Ok(())
    }

    /// The request is done once every send that was charged to the buffer has left.
    pub fn start_buffer_flush(&mut self, of: Attachment) -> RequestId {
        let id = self.inbox.add(|| Request::without_data(Work::Joint, CommId::SELF));
        match self.inbox.buffers.get_mut(&of).filter(|buffer| buffer.sends > 0) {
            Some(buffer) => buffer.flushes.push(id),
            None => self.inbox.requests[id.0].phase = Phase::Done,
        }
        id
    }

    /// Returns the address and size that were attached. Pending sends carry on from their own copies.
    pub fn detach_buffer(&mut self, from: Attachment) -> Option<(usize, usize)> {
        let Attached { address, bytes, flushes, .. } = self.inbox.buffers.remove(&from)?;
        flushes.into_iter().for_each(|flush| self.inbox.complete(flush));
        Some((address, bytes))
    }
}
