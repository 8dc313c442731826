//! Communicators: a group, and a context that keeps its messages apart from all others.

use std::cell::OnceCell;

use hawser_proto::plan::{Nodes, Sides};
use hawser_proto::{Result, error};
use rustc_hash::{FxHashMap, FxHashSet};

use super::{CommId, Comparison, Group};
use crate::engine::Circle;
use crate::{Attachment, Engine};

/// One rank draws a new communicator's context at random, so creation needs no agreement loop and
/// contexts stay distinct across jobs. The low bits tell the kinds of traffic apart.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Context(pub u64);

impl Context {
    const KINDS: u64 = 8;
    pub const WORLD: Self = Self(0);
    pub const SELF: Self = Self(Self::KINDS);

    pub fn random(rng: &mut fastrand::Rng) -> Self {
        Self(rng.u64(2 * Self::KINDS..) / Self::KINDS * Self::KINDS)
    }

    /// The context that every process which knows `facts` works out alone.
    pub fn derived(facts: &[u8]) -> Self {
        let digest = hmac_sha256::Hash::hash(facts);
        let seed = u64::from_le_bytes(*digest.first_chunk().expect("a digest has 32 bytes"));
        Self::random(&mut fastrand::Rng::with_seed(seed))
    }

    #[inline(always)]
    pub fn point_to_point(self) -> u64 {
        self.0
    }

    #[inline(always)]
    pub fn collective(self) -> u64 {
        self.0 + 1
    }

    pub fn base_of(context: u64) -> u64 {
        context / Self::KINDS * Self::KINDS
    }

    pub fn is_collective(context: u64) -> bool {
        Self(Self::base_of(context)).collective() == context
    }

    /// For collectives that only some of the members call.
    pub fn subgroup(self) -> u64 {
        self.0 + 2
    }

    /// Persistent collectives keep their tags for good, which the others' would wrap around to.
    pub fn persistent(self) -> u64 {
        self.0 + 3
    }

    /// For two members that speak for groups of their own.
    pub fn leaders(self) -> u64 {
        self.0 + 4
    }

    /// In a context that has been derived for one pair of partitioned requests.
    pub fn partitioned(self) -> u64 {
        self.0 + 5
    }

    #[inline(always)]
    pub fn is_partitioned(context: u64) -> bool {
        Self(Self::base_of(context)).partitioned() == context
    }
}

/// Who is in a communicator.
#[derive(Clone)]
pub struct Members {
    pub(crate) group: Group,
    /// Whom ranks name in point-to-point calls: the other group of an intercommunicator, or else `group`.
    pub(crate) remote: Group,
    /// Both groups, in the same order at every member. Collectives run on these ranks.
    pub(crate) everyone: Group,
    /// Where `group` starts among them.
    first: usize,
}

impl From<Group> for Members {
    fn from(group: Group) -> Self {
        Self { remote: group.clone(), everyone: group.clone(), group, first: 0 }
    }
}

impl Members {
    /// Those of an intercommunicator. Exactly one of its two groups says that it `comes_first`.
    pub fn between(group: Group, remote: Group, comes_first: bool) -> Self {
        let (low, high) = if comes_first { (&group, &remote) } else { (&remote, &group) };
        let everyone = low.peers().iter().chain(high.peers()).copied().collect();
        Self { first: if comes_first { 0 } else { remote.size() }, group, remote, everyone }
    }

    /// `None` unless they are an intercommunicator's.
    #[inline(always)]
    pub(crate) fn sides(&self) -> Option<Sides> {
        let (own, all) = (self.group.size(), self.everyone.size());
        (own < all).then_some(match self.first {
            0 => Sides { local: 0..own, remote: own..all },
            first => Sides { local: first..all, remote: 0..first },
        })
    }
}

pub(crate) struct Comm {
    pub members: Members,
    pub rank: usize,
    pub context: Context,
    /// Counts the other collectives and the blocking ones, which gives each a tag of its own. As in the peers,
    /// ranks need not agree on the order between the two kinds.
    pub collectives: [i32; 2],
    pub persistent_collectives: i32,
    /// Counts partitioned requests by whether they send, rank and tag. Those with equal numbers match.
    pub partitioned: FxHashMap<(bool, i32, i32), u64>,
    /// Never for an intercommunicator.
    pub circle: Option<Circle>,
    nodes: OnceCell<Option<Box<Nodes>>>,
}

/// The communicators that the program has freed, and that requests may still need.
///
/// Counting each one's requests would slow every short message. Instead all requests are looked through, seldom
/// enough that each freeing pays a constant share.
#[derive(Default)]
pub(crate) struct Released {
    comms: FxHashSet<CommId>,
    since_sweep: usize,
}

impl Released {
    const PLACES_PER_RELEASE: usize = 32;

    pub fn contains(&self, id: CommId) -> bool {
        self.comms.contains(&id)
    }
}

impl Comm {
    /// This process's rank among both groups.
    #[inline(always)]
    pub fn place(&self) -> usize {
        self.members.first + self.rank
    }
}

#[cold]
#[inline(never)]
fn no_such_comm(id: CommId) -> hawser_proto::Error {
    error!(Comm, "communicator {} was freed or never made", id.0)
}

impl Engine {
    #[inline(always)]
    pub(crate) fn comm(&self, id: CommId) -> Result<&Comm> {
        self.comms.get(id.0).ok_or_else(|| no_such_comm(id))
    }

    #[inline(always)]
    pub fn comm_rank(&self, id: CommId) -> Result<usize> {
        Ok(self.comm(id)?.rank)
    }

    #[inline(always)]
    pub fn comm_size(&self, id: CommId) -> Result<usize> {
        Ok(self.comm_group(id)?.size())
    }

    #[inline(always)]
    pub fn comm_group(&self, id: CommId) -> Result<&Group> {
        Ok(&self.comm(id)?.members.group)
    }

    /// `None` unless it is an intercommunicator.
    #[inline(always)]
    pub fn remote_group(&self, id: CommId) -> Result<Option<&Group>> {
        let members = &self.comm(id)?.members;
        Ok(members.sides().map(|_| &members.remote))
    }

    /// The group of a communicator that must have only one.
    pub fn only_group(&self, id: CommId) -> Result<&Group> {
        match self.remote_group(id)? {
            None => self.comm_group(id),
            Some(_) => Err(error!(Comm, "an intercommunicator is not allowed here")),
        }
    }

    /// Gives the node of each rank of this job, so that collectives can keep off the network.
    pub fn set_nodes(&mut self, node_of: Vec<u32>) {
        self.node_of = node_of;
    }

    /// `None` also for a communicator that spans jobs, whose members know only their own job's nodes.
    #[inline]
    pub(crate) fn nodes<'a>(&self, comm: &'a Comm) -> Option<&'a Nodes> {
        let find = || {
            let labels =
                comm.members.everyone.peers().iter().map(|peer| self.node_of.get(peer.index()).copied());
            Nodes::new(labels.collect::<Option<Vec<_>>>()?.into_iter(), comm.place()).map(Box::new)
        };
        comm.nodes.get_or_init(find).as_deref()
    }

    pub fn compare_comms(&self, a: CommId, b: CommId) -> Result<Comparison> {
        let (first, second) = (&self.comm(a)?.members, &self.comm(b)?.members);
        Ok(match first.group.compare(&second.group).max(first.remote.compare(&second.remote)) {
            Comparison::Identical if a != b => Comparison::Congruent,
            other => other,
        })
    }

    /// `None` if this process is not a member.
    pub(crate) fn add_comm(&mut self, members: Members, context: Context) -> Option<CommId> {
        let rank = members.group.rank_of(self.me())?;
        let circle = self.circle_of(members.group.peers()).filter(|_| members.sides().is_none());
        Some(CommId(self.comms.insert(Comm {
            circle,
            members,
            rank,
            context,
            collectives: [0, 0],
            persistent_collectives: 0,
            partitioned: FxHashMap::default(),
            nodes: OnceCell::new(),
        })))
    }

    /// Frees a communicator once its requests have ended. Returns those that are gone now, whose ids are free.
    pub fn release_comm(&mut self, id: CommId) -> Result<Vec<CommId>> {
        self.comm(id)?;
        if !self.released.comms.insert(id) {
            return Err(no_such_comm(id));
        }
        self.detach_buffer(Attachment::Comm(id));
        self.released.since_sweep += 1;
        let (in_use, places) = self.comms_in_use();
        if self.released.since_sweep * Released::PLACES_PER_RELEASE < places + self.released.comms.capacity()
        {
            return Ok(Vec::new());
        }
        let needed = FxHashSet::from_iter(in_use.filter(|&comm| self.released.contains(comm)));
        let gone = Vec::from_iter(self.released.comms.difference(&needed).copied());
        self.released = Released { comms: needed, since_sweep: 0 };
        gone.iter().try_for_each(|&comm| self.free_comm(comm)).and(Ok(gone))
    }

    /// Pending operations carry their own envelopes, and finish as usual.
    pub fn free_comm(&mut self, id: CommId) -> Result<()> {
        let context = self.comm(id)?.context;
        match id {
            CommId::WORLD => return Err(error!(Comm, "MPI_COMM_WORLD cannot be freed")),
            CommId::SELF => return Err(error!(Comm, "MPI_COMM_SELF cannot be freed")),
            _ => self.comms.remove(id.0),
        }
        self.detach_buffer(Attachment::Comm(id));
        (context.point_to_point()..=context.leaders()).for_each(|traffic| self.inbox.matcher.close(traffic));
        Ok(())
    }
}
