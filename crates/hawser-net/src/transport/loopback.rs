//! A rank's transport to itself: a queue of frames, and pulls that are plain copies.

use std::collections::VecDeque;

use hawser_data::{SLICE_BYTES, UserBuf};
use hawser_proto::Peer;
use hawser_proto::envelope::{Envelope, FrameKind};
use slotmap::{DefaultKey, Key, KeyData, SlotMap};

use super::{Handler, Post, UNEXPECTED_OVERHEAD_BYTES};
use crate::shm::Frame;

/// There is no second core to gain from, so longer messages go eagerly than through a ring.
pub(super) const EAGER_BYTES: usize = 64 << 10;
/// Beyond this the sender must poll, which lets flow control see the frames.
const MAX_QUEUED_BYTES: usize = 1 << 20;

struct Pull {
    from: UserBuf,
    into: UserBuf,
    copied: usize,
    offer_token: u64,
    token: u64,
}

#[derive(Default)]
pub(super) struct Loopback {
    frames: VecDeque<(FrameKind, Envelope, Vec<u8>)>,
    queued_bytes: usize,
    offers: SlotMap<DefaultKey, (UserBuf, u64)>,
    pulls: VecDeque<Pull>,
    /// Either queue may have something in it.
    has_work: bool,
}

impl Loopback {
    #[inline(always)]
    pub fn has_work(&self) -> bool {
        self.has_work
    }

    pub fn try_send(&mut self, kind: FrameKind, envelope: Envelope, payload: &UserBuf) -> Post {
        if self.queued_bytes > MAX_QUEUED_BYTES {
            return Post::Retry;
        }
        self.queued_bytes += payload.len() + UNEXPECTED_OVERHEAD_BYTES;
        self.frames.push_back((kind, envelope, payload.to_vec()));
        self.has_work = true;
        Post::Done
    }

    pub fn offer(&mut self, data: UserBuf, token: u64) -> u64 {
        self.offers.insert((data, token)).data().as_ffi()
    }

    pub fn replace_offered_data(&mut self, offer: u64, copy: UserBuf) -> bool {
        self.offers.get_mut(KeyData::from_ffi(offer).into()).map(|(data, _)| *data = copy).is_some()
    }

    pub fn withdraw(&mut self, offer: u64) {
        self.offers.remove(KeyData::from_ffi(offer).into());
    }

    pub fn pull(&mut self, offer: u64, into: UserBuf, token: u64) {
        let (from, offer_token) =
            self.offers.remove(KeyData::from_ffi(offer).into()).expect("an offer is pulled once");
        self.pulls.push_back(Pull { from, into, copied: 0, offer_token, token });
        self.has_work = true;
    }

    /// Returns how many frames and transfers it has delivered.
    #[inline(never)]
    pub fn poll(&mut self, me: Peer, handler: &mut impl Handler) -> u32 {
        let mut delivered = self.frames.len() as u32;
        for (kind, envelope, payload) in self.frames.drain(..) {
            handler.frame(me, Frame { kind: kind as u8, envelope, payload: &payload });
        }
        let mut budget = SLICE_BYTES;
        while let Some(Pull { from, into, copied, offer_token, token }) = self.pulls.front_mut() {
            let len = budget.min(into.len() - *copied);
            into.part(*copied, len).copy_from(&from.part(*copied, len));
            (*copied, budget) = (*copied + len, budget - len);
            if *copied < into.len() {
                break;
            }
            handler.offer_done(*offer_token);
            handler.pull_done(*token);
            self.pulls.pop_front();
            delivered += 1;
        }
        (self.queued_bytes, self.has_work) = (0, !self.pulls.is_empty());
        delivered
    }
}
