//! Work requests and their completions. Several requests are posted as one chain, which rings one doorbell.

use std::mem::{self, MaybeUninit};
use std::ptr::null_mut;

use super::ffi::*;

/// The most requests that one call posts.
pub const MAX_CHAIN: usize = 16;

/// Registered memory, or for inline data any memory.
#[derive(Clone, Copy)]
pub struct Sge {
    pub start: *mut u8,
    pub length: u32,
    pub key: u32,
}

impl Sge {
    fn raw(self) -> ibv_sge {
        ibv_sge { addr: self.start.expose_provenance() as u64, length: self.length, lkey: self.key }
    }
}

#[derive(Clone, Copy)]
pub enum Opcode {
    Send,
    /// The number comes in the receiver's completion. iWARP lacks this.
    SendWithImmediate(u32),
    Read {
        address: u64,
        key: u32,
    },
    Write {
        address: u64,
        key: u32,
    },
}

#[derive(Clone, Copy)]
pub struct Work {
    pub id: u64,
    pub opcode: Opcode,
    pub segment: Sge,
    /// The bytes are copied while it is posted.
    pub is_inline: bool,
    /// It completes even if it succeeds.
    pub is_signalled: bool,
}

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Completion(pub(super) ibv_wc);

impl Completion {
    pub fn id(&self) -> u64 {
        self.0.wr_id
    }

    pub fn succeeded(&self) -> bool {
        self.0.status == IBV_WC_SUCCESS
    }

    pub fn received_bytes(&self) -> usize {
        self.0.byte_len as usize
    }

    pub fn immediate(&self) -> u32 {
        self.0.imm_data
    }
}

/// Gives `post` the first of the linked requests, which last as long as that call.
#[inline(always)]
pub(super) fn with_send_chain(works: &[Work], post: impl FnOnce(*mut ibv_send_wr) -> i32) -> i32 {
    let mut room = [const { MaybeUninit::<(ibv_send_wr, ibv_sge)>::uninit() }; MAX_CHAIN];
    let mut next = null_mut();
    for (work, place) in works.iter().zip(&mut room[..works.len()]).rev() {
        // SAFETY: a request of zeroes has null pointers and no flags.
        let (request, segment) = place.write((unsafe { mem::zeroed() }, work.segment.raw()));
        // To some adapters a segment of no bytes means 2 GiB.
        request.num_sge = (segment.length > 0).into();
        (request.wr_id, request.next, request.sg_list) = (work.id, next, segment);
        request.send_flags = (u32::from(work.is_inline) * IBV_SEND_INLINE)
            | (u32::from(work.is_signalled) * IBV_SEND_SIGNALED);
        (request.opcode, request.imm_data, request.remote_addr, request.rkey) = match work.opcode {
            Opcode::Send => (IBV_WR_SEND, 0, 0, 0),
            Opcode::SendWithImmediate(number) => (IBV_WR_SEND_WITH_IMM, number, 0, 0),
            Opcode::Read { address, key } => (IBV_WR_RDMA_READ, 0, address, key),
            Opcode::Write { address, key } => (IBV_WR_RDMA_WRITE, 0, address, key),
        };
        next = request;
    }
    post(next)
}

/// The same for receives, each with its id.
pub(super) fn with_receive_chain(receives: &[(u64, Sge)], post: impl FnOnce(*mut ibv_recv_wr) -> i32) -> i32 {
    let mut room = [const { MaybeUninit::<(ibv_recv_wr, ibv_sge)>::uninit() }; MAX_CHAIN];
    let mut next = null_mut();
    for (&(wr_id, into), place) in receives.iter().zip(&mut room[..receives.len()]).rev() {
        let (request, segment) =
            place.write((ibv_recv_wr { wr_id, next, sg_list: null_mut(), num_sge: 1 }, into.raw()));
        request.sg_list = segment;
        next = request;
    }
    post(next)
}
