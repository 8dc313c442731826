//! The rendezvous protocol: the tables of offers made here, and of pulls of offers made elsewhere.
//!
//! ```text
//! sender                             receiver
//! offer()  --- the caller's RTS -->  pull()
//!          <------ Request --------            the CTS, for a range
//!          --- Chunk, Chunk, ... ->            either the data,
//!          ------- Grant --------->            or a key, with which the receiver posts RDMA READs
//!          <------- Done ----------            the FIN
//! ```
//!
//! If a failover interrupts the reads, the receiver *fences* its buffer: it deregisters it, so that no late data
//! can land. It then requests the rest as chunks, which work on any rail. Each lane's share of a striped pull is
//! one such exchange, and the buffers go back to their owners when the last has ended.

use std::ops::Range;

use hawser_data::{Pipeline, UserBuf};
use hawser_proto::Peer;
use hawser_proto::channel::Frame;
use hawser_proto::frame::{Done, Kind, Request};
use rustc_hash::FxHashMap;
use zerocopy::{Immutable, IntoBytes};

use super::State;
use crate::lane::{LANES, Lane};
use crate::rail::{Registration, RemoteMemory};

/// Below this, two registrations cost more than two copies.
const MIN_READ_BYTES: usize = 64 << 10;

pub(super) struct Offered {
    pub to: Peer,
    pub data: UserBuf,
    token: u64,
    /// How many unacknowledged chunks refer to `data`.
    pub chunks: u32,
    /// How many shares the peer has yet to finish. That is known once it has finished one.
    pub shares_left: Option<u64>,
    pub grants: [GrantState; LANES],
    pub pipelines: [Pipeline; LANES],
}

/// The registration behind one lane's latest grant.
#[derive(Default)]
pub(super) struct GrantState {
    pub registration: Option<Box<dyn Registration>>,
    /// The usage counter of the path that it was for.
    pub usage: Option<u32>,
}

/// One lane's share of a pull.
pub(super) struct Pull {
    pub into: UserBuf,
    /// Where the share ends.
    pub bytes: usize,
    shares: usize,
    token: u64,
    /// All of the share before this is in place, or in the pipeline.
    pub received: usize,
    pub pipeline: Pipeline,
    pub bytes_read: usize,
    /// The latest request has been answered with a grant, so nothing else may answer it.
    pub granted: bool,
    pub reads: Option<Reads>,
}

/// The RDMA reads of one share.
pub(super) struct Reads {
    pub target: Box<dyn Registration>,
    /// The address of byte 0 of the pull's buffer.
    pub base: usize,
    /// Byte 0 of the offer.
    pub from: RemoteMemory,
    /// Reads have been started for everything before this.
    pub started: usize,
}

pub(super) enum Finished {
    Offer(u64),
    Pull(u64),
}

#[derive(Default)]
pub(super) struct Transfers {
    pub offers: FxHashMap<u64, Offered>,
    pub pulls: FxHashMap<(Peer, u64), Pull>,
    /// Completions for the next poll to report, each with its peer.
    pub finished: Vec<(Peer, Finished)>,
    /// Ids are never reused.
    last_offer: u64,
}

impl Transfers {
    pub fn add_offer(&mut self, to: Peer, data: UserBuf, token: u64) -> u64 {
        self.last_offer += 1;
        let offered = Offered {
            to,
            data,
            token,
            chunks: 0,
            shares_left: None,
            grants: Default::default(),
            pipelines: Default::default(),
        };
        self.offers.insert(self.last_offer, offered);
        self.last_offer
    }

    pub fn offered(&mut self, offer: u64) -> &mut Offered {
        self.offers.get_mut(&offer).expect("an offer outlives its transfer")
    }

    pub fn pull(&mut self, from: Peer, offer: u64) -> &mut Pull {
        self.pulls.get_mut(&(from, offer)).expect("a pull outlives its transfer")
    }

    /// Completes the offer once the peer is done, and no chunk of it can be retransmitted.
    pub fn finish_offer_if_idle(&mut self, offer: u64) {
        let &mut Offered { to, shares_left, chunks, token, .. } = self.offered(offer);
        if shares_left == Some(0) && chunks == 0 {
            self.offers.remove(&offer);
            self.finished.push((to, Finished::Offer(token)));
        }
    }
}

impl State {
    pub(super) fn start_pull(
        &mut self,
        from: Peer,
        offer: u64,
        into: UserBuf,
        range: Range<usize>,
        shares: usize,
        token: u64,
    ) {
        let pull = Pull {
            into,
            bytes: range.end,
            shares,
            token,
            received: range.start,
            pipeline: Pipeline::default(),
            bytes_read: 0,
            granted: false,
            reads: None,
        };
        let earlier = self.transfers.pulls.insert((from, offer), pull);
        assert!(earlier.is_none(), "an offer is pulled once");
        self.links.touch(from).pulls += 1;
        if range.is_empty() { self.finish_pull(from, offer) } else { self.request_rest(from, offer, true) }
    }

    /// Stops any reads for the pull, and asks the sender for what is missing.
    pub(super) fn request_rest(&mut self, from: Peer, offer: u64, may_read: bool) {
        let pull = self.transfers.pull(from, offer);
        let suits_reads = pull.bytes - pull.received >= MIN_READ_BYTES && pull.into.registrable().is_some();
        let may_read = u64::from(may_read && suits_reads);
        let request = Request { offer, start: pull.received as u64, end: pull.bytes as u64, may_read };
        pull.granted = false;
        let target = pull.reads.take().map(|reads| reads.target);
        fence(target);
        self.push_control(from, Kind::Request, &request);
    }

    pub(super) fn finish_pull(&mut self, from: Peer, offer: u64) {
        let pull = self.transfers.pulls.remove(&(from, offer)).expect("a pull finishes once");
        pull.pipeline.finish_writing(&pull.into);
        self.links.entry(from).pulls -= 1;
        retire(pull.reads.map(|reads| reads.target));
        self.push_control(
            from,
            Kind::Done,
            &Done { offer, bytes_read: pull.bytes_read as u64, shares: pull.shares as u64 },
        );
        let goes_on = |lane| self.transfers.pulls.contains_key(&(from.on_lane(lane), offer));
        if pull.shares == 1 || !(0..LANES).any(goes_on) {
            self.transfers.finished.push((from.rank(), Finished::Pull(pull.token)));
        }
    }

    /// Queues a rendezvous frame. These are exempt from flow control, or two peers with full windows would
    /// deadlock.
    pub(super) fn push_control(&mut self, to: Peer, kind: Kind, fields: &(impl IntoBytes + Immutable)) {
        let bytes = self.pool.take(fields.as_bytes(), 0);
        self.links.entry(to).channel.push(kind, Frame { bytes, bulk: None });
    }

    /// Recycles the frames that `peer`'s channel no longer needs.
    pub(super) fn release_frames(&mut self, peer: Peer) {
        let link = self.links.entry(peer);
        while let Some(frame) = link.channel.release() {
            link.recovery.outage = None;
            self.pool.give_back(frame.bytes);
            if let Some((source, _)) = frame.bulk {
                self.transfers.offered(source.offer).chunks -= 1;
                self.transfers.finish_offer_if_idle(source.offer);
            }
        }
    }
}

/// Takes memory back from a device that may still be using it.
pub(super) fn fence(registration: Option<Box<dyn Registration>>) {
    check_release(registration.map(Registration::release));
}

/// Takes memory back from a device that has finished with it.
pub(super) fn retire(registration: Option<Box<dyn Registration>>) {
    check_release(registration.map(Registration::retire));
}

/// A buffer that a device can still reach must never go back to the program, not even with an error.
fn check_release(outcome: Option<std::io::Result<()>>) {
    if let Some(Err(error)) = outcome {
        panic!("the RDMA device did not give a buffer back ({error})");
    }
}
