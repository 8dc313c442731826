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
//! An early grant takes the place of the Request and the Grant. Each lane's share of a striped pull is
//! one such exchange, and the buffers go back to their owners when the last has ended.

use std::collections::VecDeque;
use std::ops::Range;

use hawser_data::{Pipeline, UserBuf};
use hawser_proto::Peer;
use hawser_proto::channel::Frame;
use hawser_proto::frame::{Done, Grant, Kind, Request};
use rustc_hash::FxHashMap;
use zerocopy::{Immutable, IntoBytes};

use super::State;
use super::link::Path;
use super::repair::Repair;
use crate::lane::{LANES, Lane};
use crate::rail::{LEAST_READ_BYTES, Registration};

pub(super) struct Offered {
    pub to: Peer,
    pub data: UserBuf,
    token: u64,
    /// How many unacknowledged chunks refer to `data`.
    pub chunks: u32,
    /// How many shares the peer has yet to finish. That is known once it has finished one.
    pub shares_left: Option<u64>,
    pub grants: [GrantState; LANES],
    /// It has early grants, which have not been recalled.
    pub may_recall: bool,
    pub pipelines: [Pipeline; LANES],
}

/// The registration behind one lane's latest grant.
#[derive(Default)]
pub(super) struct GrantState {
    pub registration: Option<Box<dyn Registration>>,
    /// The rail and the usage counter of the path that it was for.
    pub path: Option<(u16, u16)>,
    /// The peer is known to be reading. An early grant may lie unused for long, and keeps no path from eviction.
    pub is_requested: bool,
}

impl GrantState {
    pub fn new(registration: Box<dyn Registration>, path: &Path, is_requested: bool) -> Self {
        Self {
            registration: Some(registration),
            path: Some((path.rail as u16, path.usage as u16)),
            is_requested,
        }
    }
}

/// One lane's share of a pull.
pub(super) struct Pull {
    pub into: UserBuf,
    /// Where the share ends.
    pub bytes: usize,
    shares: usize,
    token: u64,
    /// All of the share before this is in place, in the pipeline, or in `repairs`.
    pub received: usize,
    pub repairs: VecDeque<Repair>,
    pub pipeline: Pipeline,
    pub bytes_read: usize,
    /// The latest request has been answered with a grant, so nothing else may answer it.
    pub granted: bool,
}

pub(super) enum Finished {
    Offer(u64),
    Pull(u64),
    Interrupted(u64),
}

#[derive(Default)]
pub(super) struct Transfers {
    pub offers: FxHashMap<u64, Offered>,
    pub pulls: FxHashMap<(Peer, u64), Pull>,
    /// Those that peers have sent, by lane and offer.
    pub early_grants: FxHashMap<(Peer, u64), Grant>,
    /// Recalls of them that have yet to be answered.
    pub recalls: Vec<(Peer, u64)>,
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
            may_recall: false,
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
        let grant =
            self.transfers.early_grants.remove(&(from, offer)).filter(|_| into.registrable().is_some());
        let pull = Pull {
            into,
            bytes: range.end,
            shares,
            token,
            received: range.start,
            repairs: VecDeque::new(),
            pipeline: Pipeline::default(),
            bytes_read: 0,
            granted: grant.is_some(),
        };
        let earlier = self.transfers.pulls.insert((from, offer), pull);
        assert!(earlier.is_none(), "an offer is pulled once");
        self.links.touch(from).pulls += 1;
        match grant {
            _ if range.is_empty() => self.finish_pull(from, offer),
            Some(grant) => self.links.entry(from).granted.push_back(grant),
            None => self.request_rest(from, offer, true),
        }
    }

    /// Asks the sender for what is missing. No read of the pull may be under way.
    pub(super) fn request_rest(&mut self, from: Peer, offer: u64, may_read: bool) {
        let pull = self.transfers.pull(from, offer);
        let suits_reads = pull.bytes - pull.received >= LEAST_READ_BYTES && pull.into.registrable().is_some();
        let may_read = u64::from(may_read && suits_reads);
        let request = Request { offer, start: pull.received as u64, end: pull.bytes as u64, may_read };
        pull.granted = false;
        self.push_control(from, Kind::Request, &request);
    }

    pub(super) fn finish_pull_if_whole(&mut self, from: Peer, offer: u64) {
        let pull = self.transfers.pull(from, offer);
        if pull.received == pull.bytes && pull.repairs.is_empty() {
            self.finish_pull(from, offer);
        }
    }

    fn finish_pull(&mut self, from: Peer, offer: u64) {
        let pull = self.transfers.pulls.remove(&(from, offer)).expect("a pull finishes once");
        pull.pipeline.finish_writing(&pull.into);
        self.links.entry(from).pulls -= 1;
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
        let bytes = self.pool.take(fields.as_bytes(), None);
        self.links.entry(to).channel.push(kind, Frame { bytes, bulk: None });
    }

    /// Recycles the frames that `peer`'s channel no longer needs.
    #[inline]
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
