//! Making an intercommunicator out of two groups whose leaders can talk.
//!
//! The leaders trade their groups' names. If more than one job is involved they then trade cards, with which
//! every member can dial every other, over the same rails and with the same failover as within a job.

use std::net::TcpStream;

use hawser_net::{BusinessCard, ProcessName};
use hawser_proto::{Error, ErrorClass, Result, error};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Mpi;
use super::trade::trade_over;
use crate::comm::{Context, Members};
use crate::{CommId, Group};

/// How a leader gives its bytes to the other and gets the other's.
pub(super) type Trade<'a> = &'a mut dyn FnMut(&mut Mpi, Vec<u8>) -> Result<Vec<u8>>;

fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_allocvec(value).expect("names and cards can be encoded")
}

fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    postcard::from_bytes(bytes).map_err(|_| error!(Other, "the other side is not the same version of Hawser"))
}

impl Mpi {
    /// `trade` is called only at the leader. If it fails, the other members fail with `class`.
    pub(super) fn bridge(
        &mut self,
        local: CommId,
        leader: i32,
        class: ErrorClass,
        trade: Trade,
    ) -> Result<CommId> {
        let group = self.comms.only_group(local)?.clone();
        group.peer(leader)?;
        let names = self.names(&group);
        let (drawn, theirs) = self.as_leader(local, leader, class, |mpi| {
            let drawn = mpi.comms.draw_context().0;
            let (their_draw, theirs): (u64, Vec<ProcessName>) =
                decode(&trade(mpi, encode(&(drawn, &names)))?)?;
            Ok((drawn.max(their_draw), theirs))
        })?;
        let remote = self.group_named(&theirs);
        if group.intersection(&remote).size() > 0 {
            return Err(error!(Comm, "the two groups have members in common"));
        }
        if names.iter().chain(&theirs).any(|name| name.job != names[0].job) {
            // A member that cannot be dialled must not leave the rest waiting.
            let card = encode(&self.own_card().map_err(|failure| failure.to_string()));
            let lists = self.gather_bytes(local, leader, card)?;
            let cards: Vec<BusinessCard> = self.as_leader(local, leader, class, |mpi| {
                type Offered = std::result::Result<BusinessCard, String>;
                let ours = lists.iter().map(|bytes| decode(bytes)).collect::<Result<Vec<Offered>>>()?;
                let theirs: Vec<Offered> = decode(&trade(mpi, encode(&ours))?)?;
                let all = |cards: Vec<Offered>| {
                    cards.into_iter().map(|card| card.map_err(|cause| Error::new(class, cause)))
                };
                all(ours).try_for_each(|card| card.map(drop))?;
                all(theirs).collect()
            })?;
            theirs.iter().zip(cards).for_each(|(&name, card)| self.state().processes.add_card(name, card));
            crate::health::note_other_job();
            let network = self.transports().network().expect("a process that has a card has a network");
            remote.peers().for_each(|peer| network.set_disconnected(peer, false));
        }
        let members = Members::of_intercomm(group, remote, names[0] < theirs[0]);
        Ok(self.comms.add(members, Context(drawn)).expect("this process is a member"))
    }

    /// Runs `work` at the leader, and gives every member its outcome.
    fn as_leader<T: Serialize + DeserializeOwned>(
        &mut self,
        local: CommId,
        leader: i32,
        class: ErrorClass,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let outcome = (self.comms.rank(local)? == leader as usize).then(|| work(self));
        let told = outcome.as_ref().map(|outcome| encode(&outcome.as_ref().map_err(Error::to_string)));
        let heard = self.broadcast_bytes(local, leader, told.unwrap_or_default())?;
        outcome.unwrap_or_else(|| {
            decode::<std::result::Result<T, String>>(&heard)?.map_err(|cause| Error::new(class, cause))
        })
    }

    fn names(&mut self, group: &Group) -> Vec<ProcessName> {
        group.peers().map(|peer| self.state().processes.name_of(peer)).collect()
    }

    fn group_named(&mut self, names: &[ProcessName]) -> Group {
        names.iter().map(|&name| self.state().processes.peer_named(name)).collect()
    }

    /// `MPI_Intercomm_create`. `link` is called only at the leader, and gives a communicator that has the other one.
    pub fn create_intercomm(
        &mut self,
        local: CommId,
        leader: i32,
        link: &dyn Fn() -> Result<CommId>,
        remote_leader: i32,
        tag: i32,
    ) -> Result<CommId> {
        self.bridge(local, leader, ErrorClass::Comm, &mut |mpi, bytes| {
            mpi.swap_bytes(link()?, (remote_leader, tag), bytes)
        })
    }

    pub fn create_comm_from_group(&mut self, group: Group, tag: &[u8]) -> Result<CommId> {
        // If any member never starts MPI, then some member that has is followed by one that has not.
        let next = group.rank_of(self.me()).map(|rank| group.at((rank + 1) % group.size()));
        if let Some(next) = next.filter(|next| next.0 < super::launcher().size() && !super::has_world()) {
            super::launcher().expect(next.0).map_err(|failure| error!(Other, "{failure}"))?;
        }
        let label = encode(&(self.names(&group), tag));
        let (comm, request) = self.coll().start_comm_by_label(group, &label)?;
        self.wait_for_success(request).and(Ok(comm))
    }

    /// `remote` is called only at the leader, and gives the other group and its leader.
    pub fn create_intercomm_from_groups(
        &mut self,
        group: Group,
        leader: i32,
        remote: &dyn Fn(&Self) -> Result<(Group, i32)>,
        tag: &[u8],
    ) -> Result<CommId> {
        let local = self.create_comm_from_group(group, tag)?;
        let outcome = self.bridge(local, leader, ErrorClass::Group, &mut |mpi, bytes| {
            let (remote, remote_leader) = remote(mpi)?;
            let mut pair = mpi.names(&Group::from_iter([mpi.me(), remote.peer(remote_leader)?]));
            if pair[0] == pair[1] {
                return Err(error!(Group, "the two groups have the same leader"));
            }
            pair.sort();
            let pair = mpi.group_named(&pair);
            let link = mpi.create_comm_from_group(pair, tag)?;
            let other = 1 - mpi.comms.rank(link)? as i32;
            let theirs = mpi.swap_bytes(link, (other, 0), bytes);
            mpi.free_comm(link).and(theirs)
        });
        self.free_comm(local).and(outcome)
    }

    /// Bridges over a connection that `open` makes at the leader, where it runs unlocked.
    pub(super) fn bridge_by_stream(
        &mut self,
        local: CommId,
        leader: i32,
        class: ErrorClass,
        mut open: impl FnMut() -> Result<TcpStream>,
    ) -> Result<CommId> {
        let mut opened = None;
        self.bridge(local, leader, class, &mut |mpi, bytes| {
            mpi.unlocked(|| {
                let stream = match &opened {
                    Some(stream) => stream,
                    None => opened.insert(open()?),
                };
                trade_over(stream, &bytes).map_err(|failure| {
                    Error::new(class, format_args!("the connection to the other side failed: {failure}"))
                })
            })
        })
    }
}
