//! One-sided accesses: RDMA reads and writes of a *region* that a peer has exposed, with no work at that peer.
//!
//! All who share a region know it by one number, and each exposes its own part. A key serves one incarnation of one
//! path. Those who have a link when the region is exposed get it unasked; others ask, and meanwhile use frames. From
//! then on both get one for each new path.
//!
//! After a path has failed, nobody knows what its writes have done or may yet do. The origin repeats them in frames.
//! Those travel on a later path, which the target has adopted only after it has fenced the old one.

use hawser_data::UserBuf;
use hawser_proto::Peer;
use hawser_proto::frame::{Key, Kind};
use hawser_sys::verbs::Rights;
use rustc_hash::{FxHashMap, FxHashSet};

use super::rdma::{RdmaTransfer, Reason};
use super::{Network, State};
use crate::lane::Lane;
use crate::rail::{Direction, IoVec, Registration, RemoteMemory};

#[derive(Default)]
struct Region {
    own_part: Option<UserBuf>,
    key_holders: FxHashSet<Peer>,
    /// By rail. `None` if that has refused.
    registrations: FxHashMap<usize, Option<Box<dyn Registration>>>,
    /// Each with the incarnation that it is for. `None` if it has been asked for, and has not come.
    keys: FxHashMap<Peer, (u32, Option<RemoteMemory>)>,
}

#[derive(Default)]
pub(super) struct Regions {
    table: FxHashMap<u64, Region>,
    /// Requests that have come during this poll.
    pub asked: Vec<(Peer, u64)>,
}

impl Regions {
    pub fn forget_rail(&mut self, rail: usize) {
        self.table.values_mut().for_each(|region| _ = region.registrations.remove(&rail));
    }
}

impl Network {
    /// Lets the peers that share a region access this process's part of it, until [`Self::conceal`].
    pub fn expose(&mut self, region: u64, own_part: UserBuf, is_member: impl Fn(Peer) -> bool) {
        self.state.regions.table.entry(region).or_default().own_part =
            Some(own_part).filter(|part| !part.is_empty());
        let is_near = |peer: Peer| peer.lane() == 0 && is_member(peer);
        for peer in self
            .state
            .links
            .peers_where(|link| (link.place.is_some() || link.path.is_some()) && is_near(link.peer))
        {
            if self.send_key(peer, region, false).is_some() {
                self.flush_and_wake(peer);
            }
        }
    }

    /// Call it once no peer has an access open.
    pub fn conceal(&mut self, region: u64) {
        self.state.regions.table.remove(&region);
    }

    /// For a link that has just got a new path.
    pub(super) fn renew_keys(&mut self, peer: Peer) {
        let held = self.state.regions.table.iter().filter(|(_, region)| region.key_holders.contains(&peer));
        for number in Vec::from_iter(held.map(|(&number, _)| number)) {
            self.send_key(peer, number, false);
        }
    }

    /// Queues the key for the next flush.
    pub(super) fn send_key(&mut self, to: Peer, region: u64, is_answer: bool) -> Option<()> {
        let Region { own_part, registrations, key_holders, .. } =
            self.state.regions.table.get_mut(&region)?;
        key_holders.insert(to);
        let (part, path) = (own_part.as_ref()?, self.state.links.entry(to).path.as_mut()?);
        let (rdma, start) = (self.rails[path.rail].rdma()?, part.registrable()?);
        // SAFETY: the part is valid until it is concealed, which drops this.
        let register =
            || unsafe { rdma.register(IoVec { start, length: part.len() }, Rights::PeerReadsAndWrites) };
        let RemoteMemory { address, key } =
            registrations.entry(path.rail).or_insert_with(register).as_ref()?.remote(start);
        path.is_exposed = true;
        let incarnation = path.incarnation;
        self.state.push_control(
            to,
            Kind::Key,
            &Key { region, address, key, incarnation, is_answer: is_answer.into() },
        );
        self.state.links.enqueue(to);
        Some(())
    }

    /// Starts to read or write `local` at `offset` in the peer's part of a region, which the caller has checked. False if
    /// RDMA cannot do that now. Otherwise the [`Sink`](super::Sink) gets `token` back, from `pull_done` once the data
    /// has arrived or from `access_interrupted`.
    pub fn access(
        &mut self,
        peer: Peer,
        (region, offset): (u64, usize),
        direction: Direction,
        local: &UserBuf,
        token: u64,
    ) -> bool {
        let link = self.state.links.touch(peer);
        // Only the peer's software can take a sum.
        if link.channel.is_sealing() {
            return false;
        }
        let is_closing = link.is_closing();
        let Some(path) = link.path.as_mut().filter(|path| !path.is_stalled && !is_closing) else {
            return false;
        };
        let rdma = self.rails[path.rail]
            .rdma()
            .filter(|rdma| direction == Direction::Read || rdma.confirms_writes());
        let (Some(rdma), Some(Region { keys, .. })) = (rdma, self.state.regions.table.get_mut(&region))
        else {
            return false;
        };
        let Some(&(_, remote)) = keys.get(&peer).filter(|(incarnation, _)| *incarnation == path.incarnation)
        else {
            keys.insert(peer, (path.incarnation, None));
            self.state.push_control(peer, Kind::AskKey, &region);
            self.state.links.enqueue(peer);
            return false;
        };
        // SAFETY: the buffer is ours until its token is given back.
        let transfer = remote.and_then(|remote| unsafe {
            RdmaTransfer::new(rdma, Reason::Access(token), direction, remote.plus(offset), local)
        });
        let is_started = transfer.map(|transfer| path.rdma.push(transfer)).is_some();
        if is_started {
            self.flush_newest(peer);
        }
        is_started
    }
}

impl State {
    pub(super) fn accept_key(
        &mut self,
        peer: Peer,
        Key { region, address, key, incarnation, is_answer }: Key,
    ) -> Option<()> {
        let table = &mut self.regions.table;
        let region =
            if is_answer == 0 { Some(table.entry(region).or_default()) } else { table.get_mut(&region) };
        region.map(|region| region.keys.insert(peer, (incarnation, Some(RemoteMemory { address, key }))));
        Some(())
    }
}
