//! One-sided communication.
//!
//! An access to memory that this process has mapped is done on the spot. Any other travels as frames,
//! which the target's engine executes as they arrive, on whichever thread polls it. Frames between two
//! ranks arrive in order and once, also across a failover. So an accumulate runs exactly once, answers need
//! no names, and any answer confirms all that was sent before its question.
//!
//! `origin` starts accesses, `direct` is its express way, `target` executes them, `epoch` and `gate` synchronise, `memory` holds the rules that
//! all who touch a window's memory obey, and `traffic` gets frames out and counts what is unfinished.

mod direct;
mod epoch;
mod gate;
mod memory;
mod origin;
mod queue;
mod tally;
mod target;
mod traffic;
mod wire;

use std::collections::VecDeque;

pub use direct::Place;
pub use epoch::{LockKind, Ticket};
use hawser_data::Datatype;
use hawser_proto::envelope::Envelope;
use hawser_proto::{Error, Peer, Result, error};
pub use memory::{Exposure, Guards, Near};
pub use origin::{Access, Action};
pub(crate) use queue::FIRST_INSISTENCE;
use rustc_hash::FxHashMap;
pub(super) use traffic::{Outgoing, Task};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use self::direct::{Admitted, Fencing};
use self::epoch::{Epoch, Hold};
use self::gate::{Gate, Pass};
use self::origin::Expected;
use self::queue::Queue;
use self::tally::Tally;
use self::target::Visitor;
use self::traffic::Traffic;
use self::wire::Verb;
use super::links::Route;
use crate::objects::Slab;
use crate::{CommId, Engine, Group, WinId};

/// One rank's part of a window.
#[derive(Clone, Copy, Debug, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Shape {
    pub bytes: usize,
    /// Bytes per unit of displacement.
    pub unit: usize,
}

/// What this rank knows of another as the target of its accesses.
#[derive(Default)]
struct Target {
    near: Option<Near>,
    hold: Hold,
    /// That hold rests on the pass.
    uses_pass: bool,
    /// It is in the group given to `MPI_Win_start`.
    started: bool,
    /// Its calls of `MPI_Win_post` that no start has used yet.
    posts: u32,
    /// Writes have gone to it since the last question.
    unconfirmed: bool,
    /// An unfinished access may touch its memory later than its frames arrive.
    has_bulk: bool,
    tally: Tally,
    expected: VecDeque<Expected>,
    /// The datatype that it has last been sent, and still has.
    described: Option<Datatype>,
}

struct Window {
    /// Private to the window. Its context names the window on the wire.
    comm: CommId,
    context: u64,
    group: Group,
    rank: i32,
    /// One for each rank, or just one if all are alike.
    shapes: Vec<Shape>,
    exposure: Exposure,
    /// Holds this rank, those whose memory it has mapped, and those that it has had dealings with.
    targets: FxHashMap<i32, Target>,
    all_near: bool,
    admitted: Admitted,
    /// Covers all targets.
    tally: Tally,
    /// The ranks whose flag of that name is set.
    unconfirmed: Vec<i32>,
    /// A target's refusal, for the next synchronisation to report.
    refusal: Option<Error>,
    epoch: Epoch,
    /// How many ranks are locked one by one.
    locks: usize,
    /// The size of the group given to `MPI_Win_post`, and how many of it have completed.
    posted: Option<usize>,
    completed: usize,
    visitors: FxHashMap<i32, Visitor>,
    /// For this rank's lock.
    queue: Queue,
    gate: Gate,
    pass: Pass,
    /// Transfers for other ranks that a network may still be making in this rank's memory.
    lent: Tally,
    synchronisations: u32,
}

impl Window {
    #[inline(always)]
    fn shape(&self, rank: i32) -> Shape {
        *self.shapes.get(rank as usize).unwrap_or(&self.shapes[0])
    }

    #[inline(always)]
    fn target(&mut self, rank: i32) -> &mut Target {
        self.targets.entry(rank).or_default()
    }

    fn own(&self) -> Near {
        self.targets[&self.rank].near.expect("a rank is near itself")
    }

    fn envelope(&self, verb: Verb) -> Envelope {
        Envelope { context: self.context, source: self.rank, tag: verb as i32 }
    }
}

pub(crate) struct Windows {
    table: Slab<Window>,
    by_context: FxHashMap<u64, WinId>,
    traffic: Traffic,
    fencing: Fencing,
}

impl Default for Windows {
    fn default() -> Self {
        Self {
            table: Slab::from_iter([]),
            by_context: FxHashMap::default(),
            traffic: Traffic::default(),
            fencing: Fencing::default(),
        }
    }
}

impl Windows {
    #[inline(always)]
    fn get(&mut self, id: WinId) -> Result<&mut Window> {
        self.table.get_mut(id.0).ok_or_else(|| no_such_window(id))
    }
}

#[cold]
#[inline(never)]
fn no_such_window(id: WinId) -> Error {
    error!(Win, "window {} was freed or never made", id.0)
}

impl Engine {
    /// Makes this rank's side of a window, which takes over `comm`. No rank may use the window until all have.
    pub fn add_window(&mut self, comm: CommId, mut shapes: Vec<Shape>, exposure: Exposure) -> Result<WinId> {
        let (context, rank) = (self.comm(comm)?.context.point_to_point(), self.comm_rank(comm)? as i32);
        let group = self.comm_group(comm)?.clone();
        if shapes.iter().all(|shape| *shape == shapes[0]) {
            shapes = vec![shapes[0]];
        }
        let target = |(rank, near)| (rank, Target { near: Some(near), ..Target::default() });
        let targets: FxHashMap<_, _> = exposure.near(rank).map(target).collect();
        let windows = &mut self.inbox.windows;
        let id = WinId(windows.table.insert(Window {
            comm,
            context,
            all_near: targets.len() == group.size(),
            admitted: Admitted::new(targets.len()),
            group,
            rank,
            shapes,
            exposure,
            targets,
            tally: Tally::default(),
            unconfirmed: Vec::new(),
            refusal: None,
            epoch: Epoch::Closed,
            locks: 0,
            posted: None,
            completed: 0,
            visitors: FxHashMap::default(),
            queue: Queue::default(),
            gate: Gate::default(),
            pass: Pass::default(),
            lent: Tally::default(),
            synchronisations: 0,
        }));
        windows.by_context.insert(context, id);
        Ok(id)
    }

    /// Call it once every rank has flushed, and what [`Self::start_reclaim`] covers has ended.
    pub fn remove_window(&mut self, id: WinId) -> Result<()> {
        let windows = &mut self.inbox.windows;
        let &mut Window { comm, context, .. } = windows.get(id)?;
        windows.by_context.remove(&context);
        windows.table.remove(id.0);
        self.free_comm(comm)
    }

    /// Whether `peer` is this process, or talks to it through shared memory.
    pub(crate) fn is_near(&self, peer: Peer) -> bool {
        self.links.route(peer) != Route::Network
    }

    /// A communicator of the window's group, for the window's own collectives.
    pub fn window_comm(&mut self, id: WinId) -> Result<CommId> {
        Ok(self.inbox.windows.get(id)?.comm)
    }

    /// A rank's part, with its address if this process can load and store there.
    pub fn window_part(&mut self, id: WinId, rank: i32) -> Result<(Shape, Option<*mut u8>)> {
        let window = self.inbox.windows.get(id)?;
        window.group.peer(rank)?;
        let near = window.targets.get(&rank).and_then(|target| target.near);
        Ok((window.shape(rank), near.map(Near::base)))
    }

    /// # Safety
    /// The memory stays valid until it is detached or the window is removed.
    pub unsafe fn attach(&mut self, id: WinId, base: *mut u8, bytes: usize) -> Result<()> {
        self.inbox.windows.get(id)?.exposure.attached()?.insert(base.expose_provenance(), bytes)
    }

    pub fn detach(&mut self, id: WinId, base: *mut u8) -> Result<()> {
        self.inbox.windows.get(id)?.exposure.attached()?.remove(base.addr())
    }
}
