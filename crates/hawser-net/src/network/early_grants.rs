//! Keys that go ahead of an offer, so that a pull needs nothing of the sender's CPU and saves a round trip.
//!
//! The receiver keeps them until it pulls. To move or withdraw the data before that, the sender *recalls* them.

use hawser_data::UserBuf;
use hawser_proto::Peer;
use hawser_proto::checksum::DataSum;
use hawser_proto::frame::{Grant, Kind};
use hawser_sys::verbs::Rights;

use super::rdma::is_worth_registering;
use super::stripe::may_use_lanes;
use super::transfer::GrantState;
use super::{Network, Offer, State};
use crate::lane::{LANES, Lane};
use crate::rail::{IoVec, LEAST_READ_BYTES, Registration, RemoteMemory};

impl Network {
    /// Whether `to` would read an offer of `data` for less than it costs to copy it through a frame.
    #[inline]
    pub fn prefers_reading(&mut self, to: Peer, data: &UserBuf) -> bool {
        (data.len() >= LEAST_READ_BYTES || data.gpu().is_some()) && self.could_be_read(to, data)
    }

    fn could_be_read(&mut self, to: Peer, data: &UserBuf) -> bool {
        // Many adapters refuse GPU memory, which only trying shows. The cache keeps the outcome.
        if data.gpu().is_some() {
            return !data.is_empty() && self.register_for_reads(to, data).is_some();
        }
        let rail = self.state.links.get(to).and_then(|link| Some(link.path.as_ref()?.rail));
        let rdma = rail.and_then(|rail| self.rails[rail].rdma());
        data.contiguous().is_some() && rdma.is_some_and(|rdma| is_worth_registering(rdma, data))
    }

    /// The result must be dropped before the data goes back to its owner.
    fn register_for_reads(&mut self, lane: Peer, data: &UserBuf) -> Option<Box<dyn Registration>> {
        let rail = self.state.links.get(lane)?.path.as_ref().filter(|path| !path.is_stalled)?.rail;
        let rdma = self.rails[rail].rdma().filter(|rdma| is_worth_registering(*rdma, data))?;
        // SAFETY: the callers keep to the above.
        unsafe { rdma.register(IoVec { start: data.registrable()?, length: data.len() }, Rights::PeerReads) }
    }

    /// Queues a key for each path that the peer may read the offer on. They leave with the caller's next frame.
    pub fn grant_early(&mut self, &Offer(offer): &Offer) {
        let Some(offered) = self.state.transfers.offers.get(&offer) else { return };
        let (to, data) = (offered.to, offered.data.clone());
        for lane in 0..if may_use_lanes(&data, data.len()) { LANES } else { 1 } {
            // A grant's sum is of the range that is pulled, which only a request tells.
            if self.state.links.get(to.on_lane(lane)).is_some_and(|link| link.channel.is_sealing()) {
                continue;
            }
            let Some(registration) = self.register_for_reads(to.on_lane(lane), &data) else { continue };
            let path =
                self.state.links.entry(to.on_lane(lane)).path.as_ref().expect("it is registered for one");
            let RemoteMemory { address, key } =
                registration.remote(data.registrable().expect("it is registered"));
            let grant = Grant {
                offer,
                address,
                key,
                incarnation: path.incarnation,
                lane: lane as u32,
                sum: DataSum::NONE,
            };
            let offered = self.state.transfers.offered(offer);
            (offered.grants[lane], offered.may_recall) = (GrantState::new(registration, path, false), true);
            self.state.push_control(to, Kind::EarlyGrant, &grant);
            self.state.links.enqueue(to);
        }
    }

    /// Whether the peer holds no key to the offer. If it has early ones, it is asked to give them back.
    pub fn recall(&mut self, &Offer(offer): &Offer) -> bool {
        let Some(offered) = self.state.transfers.offers.get_mut(&offer) else { return false };
        let (to, is_free) = (offered.to, offered.grants.iter().all(|grant| grant.registration.is_none()));
        if std::mem::take(&mut offered.may_recall) {
            self.state.push_control(to, Kind::Recall, &offer);
            self.flush_and_wake(to);
        }
        is_free
    }
}

impl State {
    pub(super) fn granted_early(&mut self, peer: Peer, grant: Grant) -> Option<()> {
        let lane = peer.on_lane(Some(grant.lane as usize).filter(|&lane| lane < LANES)?);
        self.transfers.early_grants.insert((lane, grant.offer), grant);
        Some(())
    }

    /// Returns whether there were any.
    pub(super) fn drop_early_grants(&mut self, from: Peer, offer: u64) -> bool {
        let grants = &mut self.transfers.early_grants;
        !grants.is_empty()
            && (0..LANES).filter(|&lane| grants.remove(&(from.on_lane(lane), offer)).is_some()).count() > 0
    }

    /// A poll after they came, so that a receive which was waiting has pulled by now.
    #[cold]
    pub(super) fn answer_recalls(&mut self) {
        while let Some((peer, offer)) = self.transfers.recalls.pop() {
            if self.drop_early_grants(peer, offer) {
                self.push_control(peer, Kind::Recalled, &offer);
                self.links.enqueue(peer);
            }
        }
    }

    /// A request on another lane may have overtaken this, so only the early grants go.
    pub(super) fn recalled(&mut self, peer: Peer, offer: u64) -> Option<()> {
        let offered = self.transfers.offers.get_mut(&offer).filter(|offered| offered.to == peer);
        for grant in
            offered.into_iter().flat_map(|offered| &mut offered.grants).filter(|grant| !grant.is_requested)
        {
            grant.registration = None;
        }
        Some(())
    }
}
