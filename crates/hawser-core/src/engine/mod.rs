//! The engine: everything that MPI does, short of waiting.
//!
//! Transports hand frames to the [`Inbox`], which matches and copies but cannot send. What it wants sent
//! it leaves as a [`Chore`], and the engine does those before any call returns.

mod account;
mod awaited;
mod between;
mod buffered;
mod circle;
mod collective;
mod creation;
mod empty;
mod express;
mod flow;
mod gpu;
mod inbox;
mod joint;
mod links;
mod other_jobs;
mod outbox;
mod parting;
mod partitioned;
mod point_to_point;
mod race;
mod request;
mod schedule;
mod strict;
mod window;

use std::collections::VecDeque;

pub use account::Subject;
pub use buffered::Attachment;
pub(crate) use circle::Circle;
pub use collective::{Collective, ROOT_ELSEWHERE, ROOT_HERE, Reduction};
pub use express::Items;
use hawser_data::{BuiltinOp, Primitive};
use hawser_net::shm::Rings;
use hawser_net::{Network, Usage};
use hawser_proto::envelope::Fetch;
use hawser_proto::{Peer, Result, error};
pub use inbox::News;
use inbox::{Chore, Inbox, Message};
use links::Links;
use outbox::Outbox;
pub use point_to_point::{MAX_TAG, Mode, Pattern, Source};
pub use request::{Completion, Fate, Status};
use rustc_hash::FxHashMap;
use schedule::Schedule;
pub use schedule::UserReduction;
pub use window::{Access, Action, Exposure, LockKind, Place, Shape, Ticket};
pub(crate) use window::{FIRST_INSISTENCE, Guards, Near};

use crate::objects::{Comm, CommId, Context, Group, Op, Released, RequestId, Slab, TypeEntry, TypeId};

pub struct EngineConfig {
    pub me: Peer,
    /// The ranks of `MPI_COMM_WORLD` are peers `0..world_size`.
    pub world_size: u32,
    /// Differs between all processes that may ever meet.
    pub seed: u64,
    /// The node's rings, and the peer that each of its ranks is.
    pub shared: Option<(Rings, Vec<Peer>)>,
    /// Reaches every other peer.
    pub network: Option<Network>,
}

pub struct Engine {
    links: Links,
    pub(crate) inbox: Inbox,
    outbox: Outbox,
    placements: gpu::Placements,
    pub(crate) comms: Slab<Comm>,
    pub(crate) groups: Slab<Group>,
    pub(crate) types: Slab<TypeEntry>,
    /// The types of `MPI_Type_create_f90_`, by their arguments. They last like predefined ones.
    pub(crate) selected_types: FxHashMap<(bool, Option<i32>, i32), TypeId>,
    pub(crate) ops: Slab<Op>,
    probed: Slab<Option<(CommId, hawser_proto::envelope::Envelope, Message)>>,
    /// What a program that polls may be waiting for.
    last_probe: Option<Pattern>,
    pub(crate) released: Released,
    /// By rank of this node. See [`Self::nudge_absent_neighbours`].
    frames_heard: Vec<u32>,
    /// Finished schedules, kept for their allocations.
    #[allow(clippy::vec_box, reason = "a request takes the box as it is")]
    spare_schedules: Vec<Box<Schedule>>,
    user_reductions: VecDeque<UserReduction>,
    /// By peer. Empty if it is not known.
    pub(crate) node_of: Vec<u32>,
    /// The node has more ranks than CPUs.
    pub(crate) crowded: bool,
    /// How often a blocking call looks at one ring before it takes the way on which everything else moves too.
    pub(crate) looks: u32,
    rng: fastrand::Rng,
}

impl Engine {
    pub fn new(EngineConfig { me, world_size, seed, shared, network }: EngineConfig) -> Self {
        let links = Links::new(me, world_size, shared, network);
        let mut engine = Self {
            inbox: Inbox::new(links.local_peers.len()),
            links,
            outbox: Outbox::default(),
            placements: Default::default(),
            comms: Slab::from_iter([]),
            groups: Slab::from_iter([Group::default()]),
            types: Primitive::ALL.iter().map(|&primitive| TypeEntry::new(primitive.into(), true)).collect(),
            selected_types: FxHashMap::default(),
            ops: BuiltinOp::ALL.iter().copied().map(Op::Builtin).collect(),
            probed: Slab::from_iter([None]),
            last_probe: None,
            released: Released::default(),
            frames_heard: Vec::new(),
            spare_schedules: Vec::new(),
            user_reductions: VecDeque::new(),
            node_of: Vec::new(),
            crowded: false,
            looks: 1,
            rng: fastrand::Rng::with_seed(seed),
        };
        engine.add_comm(Group::from_iter((0..world_size).map(Peer)).into(), Context::WORLD);
        engine.add_comm(Group::from_iter([me]).into(), Context::SELF);
        engine
    }

    /// Lets blocking calls spin, unless the node has more ranks than CPUs.
    pub(crate) fn set_crowded(&mut self, crowded: bool) {
        (self.crowded, self.looks) = (crowded, if crowded { 1 } else { 128 });
    }

    #[inline]
    pub fn me(&self) -> Peer {
        self.links.me
    }

    /// Moves everything along once, and says whether anything happened. An error ends the job.
    #[inline]
    pub fn poll(&mut self) -> Result<bool> {
        let Self { links: Links { rings, local_peers, network, .. }, inbox, .. } = self;
        let mut any = false;
        if let Some(rings) = rings {
            if inbox.awaiting_sends > 0 {
                rings.beat();
            }
            any = rings.poll(
                #[inline(always)]
                |from, frame| inbox.accept(local_peers[from], frame.kind, frame.envelope, frame.payload),
            );
        }
        if let Some(network) = network {
            any |= network.poll(inbox);
            if let Some(failure) = &inbox.peer_failure {
                return Err(failure.clone());
            }
        }
        self.do_chores();
        if !self.outbox.is_empty() {
            any |= self.flush();
            self.do_chores();
        }
        if self.inbox.windows.awaits_neighbours() {
            self.nudge_targets();
        }
        match &self.inbox.unheard {
            Some(failure) => Err(error!(Truncate, "a request that was freed has failed: {failure}")),
            None => Ok(any),
        }
    }

    #[inline(always)]
    fn do_chores(&mut self) {
        if !self.inbox.chores.is_empty() {
            self.do_each_chore();
        }
    }

    #[inline(never)]
    fn do_each_chore(&mut self) {
        while let Some(chore) = self.inbox.chores.pop_front() {
            match chore {
                Chore::Advance(collective) => self.advance(collective),
                Chore::Abandon(collective) => self.abandon(collective),
                Chore::SendDeferred(send) => self.send_deferred(send),
                Chore::Pieces(context) => self.receive_pieces(context),
                Chore::Fetch { receive, send, offer } => self.fetch(receive, send, &offer),
                Chore::Stream(fetch) => self.start_stream(fetch),
                Chore::Place(invitation) => self.place(invitation.0, &invitation.1),
                Chore::Taken(Fetch { send, bytes, .. }) => {
                    self.links.rings.iter_mut().for_each(|rings| rings.note_read(bytes));
                    self.inbox.complete(RequestId(send as u32));
                }
                Chore::Send(to, frame) => self.send_control(to, frame),
                Chore::Withdrawn { send, offer } => self.finish_cancelled_send(send, &offer),
                Chore::Paused { by, paused } => self.links.set_paused(by, paused),
                Chore::Goodbye(from) => self.hear_goodbye(from),
                Chore::OneSided(task) => self.do_one_sided(*task),
                Chore::ShowCongestion => self.links.show_congestion(self.inbox.flow.is_congested()),
            }
        }
    }

    /// Wakes the service threads of the node's ranks that we are stuck on, in case they are outside MPI.
    pub(crate) fn nudge_neighbours(&self) {
        self.nudge_where(|_| true);
    }

    /// The same, for those that have sent nothing since the last such call.
    pub(crate) fn nudge_absent_neighbours(&mut self) {
        let Some(rings) = &self.links.rings else { return };
        let before = std::mem::replace(&mut self.frames_heard, rings.frames_taken().collect());
        self.nudge_where(|local| before.get(local) == self.frames_heard.get(local));
    }

    fn nudge_where(&self, may_be_absent: impl Fn(usize) -> bool) {
        let Some(rings) = &self.links.rings else { return };
        let awaited = |&local: &usize| {
            self.inbox.awaited[local] > 0 || self.outbox.has_backlog(self.links.local_peers[local])
        };
        for local in (0..self.links.local_peers.len()).filter(awaited).chain(rings.backlogged_senders()) {
            if may_be_absent(local) {
                rings.segment().ring_doorbell(local);
            }
        }
    }

    /// What has come up for the user since the last call.
    #[inline(always)]
    pub fn take_news(&mut self) -> Option<Vec<News>> {
        (!self.inbox.news.is_empty()).then(|| std::mem::take(&mut self.inbox.news))
    }

    pub(crate) fn has_unsent(&self) -> bool {
        !self.outbox.is_empty()
    }

    /// For the calls that sleep on the network or drain it.
    pub fn network(&mut self) -> Option<&mut Network> {
        self.links.network.as_mut()
    }

    /// For an engine that has needed none so far.
    pub(crate) fn add_network(&mut self, network: Network) {
        self.links.network = Some(network);
    }

    /// The bytes that each transport and device has carried from this rank.
    pub fn usage(&self) -> Vec<Usage> {
        let shared = self.links.rings.iter().map(|rings| Usage {
            transport: "shm",
            device: String::new(),
            bytes: rings.bytes_sent(),
        });
        shared
            .chain(self.placements.usage())
            .chain(self.links.network.iter().flat_map(Network::usage))
            .collect()
    }
}
