//! What waits for room in a transport. Frames to one peer leave in the order in which they were made, so once one
//! waits, all later ones do.

use std::collections::VecDeque;

use hawser_data::UserBuf;
use hawser_net::transport::Post;
use hawser_proto::Peer;
use hawser_proto::envelope::{Envelope, FrameKind};
use rustc_hash::FxHashMap;

use super::send::Stage;
use super::{Client, PointToPoint};
use crate::objects::RequestId;

pub(crate) enum Payload {
    Bytes(Vec<u8>),
    /// Read only when the frame leaves.
    Memory(UserBuf),
}

pub(crate) struct Frame {
    pub kind: FrameKind,
    pub envelope: Envelope,
    pub payload: Payload,
    /// For [`Client::done`], if the frame has had to wait.
    pub token: Option<u32>,
}

pub(super) enum Queued {
    /// Its protocol is chosen when its turn comes.
    Send(RequestId),
    Cancelled,
    Frame(Box<Frame>),
}

#[derive(Default)]
struct Backlog {
    items: VecDeque<Queued>,
    /// The number of the first. It wraps.
    first: u32,
}

/// Only peers with something queued have an entry.
#[derive(Default)]
pub(super) struct Backlogs(FxHashMap<Peer, Backlog>);

impl Backlogs {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline(always)]
    pub fn has(&self, peer: Peer) -> bool {
        self.0.contains_key(&peer)
    }

    pub fn peers(&self) -> impl Iterator<Item = Peer> {
        self.0.keys().copied()
    }

    /// `number` is from the send's [`Stage::Queued`].
    pub fn cancel(&mut self, peer: Peer, number: u32) {
        let Backlog { items, first } = self.0.get_mut(&peer).expect("the send is queued");
        items[number.wrapping_sub(*first) as usize] = Queued::Cancelled;
    }

    pub fn forget(&mut self, peer: Peer) {
        self.0.remove(&peer);
    }
}

impl PointToPoint {
    pub(super) fn send_control(&mut self, to: Peer, kind: FrameKind, envelope: Envelope, payload: &[u8]) {
        if self.backlogs.has(to) || self.transports.try_send_bytes(to, kind, envelope, payload) == Post::Retry
        {
            let frame = Frame { kind, envelope, payload: Payload::Bytes(payload.into()), token: None };
            self.enqueue(to, Queued::Frame(Box::new(frame)));
        }
    }

    /// Returns whether it has left at once.
    pub(crate) fn send_frame(&mut self, to: Peer, frame: Frame) -> bool {
        let has_left = !self.backlogs.has(to) && self.try_frame(to, &frame);
        if !has_left {
            self.enqueue(to, Queued::Frame(Box::new(frame)));
        }
        has_left
    }

    pub(super) fn try_frame(&mut self, to: Peer, &Frame { kind, envelope, ref payload, .. }: &Frame) -> bool {
        Post::Done
            == match payload {
                Payload::Bytes(bytes) => self.transports.try_send_bytes(to, kind, envelope, bytes),
                Payload::Memory(data) => self.transports.try_send(to, kind, envelope, data),
            }
    }

    pub(super) fn enqueue(&mut self, to: Peer, item: Queued) {
        if !self.backlogs.has(to) {
            self.transports.set_backlogged(to, true);
        }
        let Backlog { items, first } = self.backlogs.0.entry(to).or_default();
        if let Queued::Send(id) = item {
            self.state.requests[id.0].as_send().stage = Stage::Queued(first.wrapping_add(items.len() as u32));
        }
        items.push_back(item);
    }

    /// Returns whether anything has left.
    #[inline(never)]
    pub(super) fn drain_backlogs(&mut self, client: &mut impl Client) -> bool {
        let (mut backlogs, mut any) = (std::mem::take(&mut self.backlogs), false);
        backlogs.0.retain(|&to, backlog| {
            while let Some(item) = backlog.items.pop_front() {
                let left = match item {
                    Queued::Send(id) => self.transmit(id),
                    Queued::Cancelled => None,
                    Queued::Frame(frame) if self.try_frame(to, &frame) => {
                        frame.token.into_iter().for_each(|token| client.done(token));
                        None
                    }
                    frame => Some(frame),
                };
                if let Some(left) = left {
                    backlog.items.push_front(left);
                    return true;
                }
                (backlog.first, any) = (backlog.first.wrapping_add(1), true);
            }
            self.transports.set_backlogged(to, false);
            false
        });
        debug_assert!(self.backlogs.is_empty(), "sending from a backlog queues nothing more");
        self.backlogs = backlogs;
        any
    }
}
