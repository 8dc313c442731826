//! Communicators and groups. This part sends nothing: members agree on a new context by a collective.

mod communicator;
mod context;
mod directory;
mod group;

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::rc::Rc;

use hawser_proto::plan::{Domain, Layout};
use hawser_proto::{Error, Peer, Result, error};

pub use self::communicator::Members;
pub(crate) use self::communicator::{Comm, Communicator};
pub(crate) use self::context::Context;
pub use self::directory::RankDirectory;
pub(crate) use self::group::no_such_rank;
pub use self::group::{Comparison, Group, Groups};
use crate::objects::{CommId, Table};

/// Checking two for each release empties the list over time, at constant cost.
const CHECKED_PER_RELEASE: usize = 2;

pub struct Communicators {
    me: Peer,
    table: Table<Comm>,
    /// Those that are revoked. They keep their ids, but leave the table, so that no fast path need ask.
    revoked: BTreeMap<CommId, Comm>,
    /// Those that the program has freed, and that requests may still hold. Their ids are not free yet.
    released: VecDeque<CommId>,
    /// The node of each rank of this job. Empty if that is not known.
    node_of: Vec<u32>,
    directory: Option<&'static RankDirectory>,
    rng: fastrand::Rng,
}

#[cold]
#[inline(never)]
fn no_such_comm(id: CommId) -> Error {
    error!(Comm, "communicator {} was freed or never made", id.0)
}

impl Communicators {
    pub(crate) fn new(me: Peer, world_size: u32, seed: u64) -> Self {
        let mut comms = Self {
            me,
            table: Table::default(),
            revoked: BTreeMap::new(),
            released: VecDeque::new(),
            node_of: Vec::new(),
            directory: None,
            rng: fastrand::Rng::with_seed(seed),
        };
        comms.add(Group::world(world_size).into(), Context::WORLD);
        comms.add(Group::from_iter([me]).into(), Context::SELF);
        comms
    }

    /// Keeps `directory` up to date for as long as this lives.
    pub(crate) fn publish_in(&mut self, directory: &'static RankDirectory) {
        self.directory = Some(directory);
        self.table.iter().for_each(|comm| self.publish(comm, true));
    }

    fn publish(&self, comm: &Communicator, is_alive: bool) {
        let entry = is_alive.then_some((comm.rank, comm.members.group.size()));
        self.directory.iter().for_each(|directory| directory.set(comm.id, entry));
    }

    /// Gives the node of each rank of this job, so that collectives can keep off the network.
    pub fn set_nodes(&mut self, node_of: Vec<u32>) {
        self.node_of = node_of;
    }

    #[inline(always)]
    pub(crate) fn find_unrevoked(&self, id: CommId) -> Option<&Comm> {
        self.table.get(id.0)
    }

    #[inline(always)]
    pub(crate) fn find(&self, id: CommId) -> Option<&Comm> {
        self.find_unrevoked(id).or_else(|| self.find_revoked(id))
    }

    #[cold]
    #[inline(never)]
    fn find_revoked(&self, id: CommId) -> Option<&Comm> {
        self.revoked.get(&id)
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = &Comm> {
        self.table.iter().chain(self.revoked.values())
    }

    pub(crate) fn mark_revoked(&mut self, id: CommId) {
        if let Some(comm) = self.table.set_aside(id.0) {
            comm.is_revoked.set(true);
            self.revoked.insert(id, comm);
        }
    }

    /// Gives a communicator that has not been used yet its final members and context.
    pub(crate) fn redefine(&mut self, id: CommId, members: Members, context: Context) {
        let rank = members.group.rank_of(self.me).expect("this process is a member");
        let Some(old) = self.table.get(id.0) else { return };
        let new = Communicator::new(id, members, rank, context);
        new.interface_data.swap(&old.interface_data);
        new.is_released.set(old.is_released.get());
        self.publish(&new, true);
        self.table[id.0] = Rc::new(new);
    }

    #[inline(always)]
    pub(crate) fn get(&self, id: CommId) -> Result<&Comm> {
        self.find(id).ok_or_else(|| no_such_comm(id))
    }

    /// `MPI_COMM_SELF`.
    pub(crate) fn own(&self) -> &Comm {
        self.find(CommId::SELF).expect("it is never freed")
    }

    pub(crate) fn with_context(&self, context: Context) -> Option<&Comm> {
        self.all().find(|comm| comm.context.get() == context)
    }

    #[inline(always)]
    pub fn rank(&self, id: CommId) -> Result<usize> {
        Ok(self.get(id)?.rank)
    }

    #[inline(always)]
    pub fn size(&self, id: CommId) -> Result<usize> {
        Ok(self.group(id)?.size())
    }

    #[inline(always)]
    pub fn group(&self, id: CommId) -> Result<&Group> {
        Ok(&self.get(id)?.members.group)
    }

    /// `None` unless it is an intercommunicator.
    #[inline(always)]
    pub fn remote_group(&self, id: CommId) -> Result<Option<&Group>> {
        let members = &self.get(id)?.members;
        Ok(members.intercomm_ranges().map(|_| &members.remote))
    }

    /// The group of a communicator that must have only one.
    pub fn only_group(&self, id: CommId) -> Result<&Group> {
        match self.remote_group(id)? {
            None => self.group(id),
            Some(_) => Err(error!(Comm, "an intercommunicator is not allowed here")),
        }
    }

    /// Fails unless each member of `group` is one of `id`.
    pub(crate) fn check_subset(&self, id: CommId, group: &Group) -> Result<()> {
        match group.first_outside(&self.get(id)?.members.everyone) {
            Some(rank) => Err(error!(Group, "rank {rank} of the group is not in the communicator")),
            None => Ok(()),
        }
    }

    /// Where the ranks of this process's group are.
    pub(crate) fn layout(&self, comm: &Communicator, domain_of: impl Fn(Peer) -> Domain) -> Rc<Layout> {
        comm.layouts[0].get_or_init(|| self.layout_of(comm, comm.members.local(), domain_of)).clone()
    }

    /// The same for both groups as one.
    pub(crate) fn union_layout(&self, comm: &Communicator, domain_of: impl Fn(Peer) -> Domain) -> Rc<Layout> {
        let layout = &comm.layouts[usize::from(comm.members.intercomm_ranges().is_some())];
        layout.get_or_init(|| self.layout_of(comm, 0..comm.members.everyone.size(), domain_of)).clone()
    }

    /// Spares a duplicate going through all the ranks again.
    pub(crate) fn share_layouts(&self, original: CommId, copy: CommId) -> Result<()> {
        for (known, cell) in self.get(original)?.layouts.iter().zip(&self.get(copy)?.layouts) {
            known.get().into_iter().for_each(|layout| _ = cell.set(layout.clone()));
        }
        Ok(())
    }

    /// A process knows only the nodes of its own job, so ranks of several jobs count as a host each.
    pub(crate) fn layout_of(
        &self,
        comm: &Communicator,
        ranks: Range<usize>,
        domain_of: impl Fn(Peer) -> Domain,
    ) -> Rc<Layout> {
        let peer = |rank: usize| comm.members.everyone.at(rank);
        let is_known = ranks.clone().all(|rank| peer(rank).index() < self.node_of.len());
        let host_of = |rank| if is_known { self.node_of[peer(rank).index()] } else { rank as u32 };
        Layout::new(ranks, comm.rank_in_union(), host_of, |rank| domain_of(peer(rank)))
    }

    /// Shows `work` what the language interface keeps with a communicator. That is made on first use, and dropped with
    /// the communicator, before its id is used again.
    pub fn with_interface_data<T: Default + Send + 'static, R>(
        &self,
        id: CommId,
        work: impl FnOnce(&mut T) -> R,
    ) -> Result<R> {
        let mut data = self.get(id)?.interface_data.borrow_mut();
        let data = data.get_or_insert_with(|| Box::new(T::default()));
        Ok(work(data.downcast_mut().expect("a process uses one interface")))
    }

    pub fn compare(&self, a: CommId, b: CommId) -> Result<Comparison> {
        let (first, second) = (&self.get(a)?.members, &self.get(b)?.members);
        Ok(match first.group.compare(&second.group).max(first.remote.compare(&second.remote)) {
            Comparison::Identical if a != b => Comparison::Congruent,
            other => other,
        })
    }

    /// How many that the program has not freed have `peer` in them.
    pub(crate) fn count_with(&self, peer: Peer) -> usize {
        let live = self.all().filter(|comm| !comm.is_released.get());
        live.filter(|comm| comm.members.everyone.rank_of(peer).is_some()).count()
    }

    /// Whether a transfer on it that nobody waits for is still under way.
    pub(crate) fn has_detached(&self, id: CommId) -> bool {
        self.find(id).is_some_and(|comm| comm.detached.get() > 0)
    }

    pub(crate) fn draw_context(&mut self) -> Context {
        Context::random(&mut self.rng)
    }

    /// `None` if this process is not a member.
    pub(crate) fn add(&mut self, members: Members, context: Context) -> Option<CommId> {
        let (rank, id) = (members.group.rank_of(self.me)?, CommId(self.table.next_index()));
        let comm = Rc::new(Communicator::new(id, members, rank, context));
        self.publish(&comm, true);
        Some(CommId(self.table.insert(comm)))
    }

    /// Frees a communicator once nothing holds it. Returns the contexts of those that are gone now.
    pub(crate) fn release(&mut self, id: CommId) -> Result<Vec<Context>> {
        match id {
            CommId::WORLD => return Err(error!(Comm, "MPI_COMM_WORLD cannot be freed")),
            CommId::SELF => return Err(error!(Comm, "MPI_COMM_SELF cannot be freed")),
            _ if self.get(id)?.is_released.replace(true) => return Err(no_such_comm(id)),
            _ => self.released.push_front(id),
        }
        let mut gone = Vec::new();
        for _ in 0..CHECKED_PER_RELEASE {
            let Some(id) = self.released.pop_front() else { break };
            let comm = self.find(id).expect("its id is not free yet");
            if Rc::strong_count(comm) > 1 {
                self.released.push_back(id);
                continue;
            }
            gone.push(comm.context.get());
            self.publish(comm, false);
            match self.revoked.remove(&id) {
                Some(_) => self.table.forget(id.0),
                None => self.table.remove(id.0),
            }
        }
        Ok(gone)
    }
}

impl Drop for Communicators {
    fn drop(&mut self) {
        self.all().for_each(|comm| self.publish(comm, false));
    }
}
