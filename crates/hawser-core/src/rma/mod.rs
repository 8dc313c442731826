//! One-sided communication.
//!
//! An access to memory that this process has mapped is done on the spot, and a contiguous put or get by RDMA if the
//! path allows. Any other travels as frames, which the target's engine executes as they arrive, on whichever thread polls it; the data of a long put or get goes by
//! rendezvous. Frames between two ranks arrive in order and once, also across a failover, so an accumulate runs exactly
//! once. Replies are in order for each target, so they carry no id, and a reply implies that the frames before its
//! request have taken effect.
//!
//! | file | holds |
//! |---|---|
//! | `origin`, `mapped` | Starting an access, and the fast path to mapped memory. |
//! | `direct` | Puts and gets by RDMA. |
//! | `target` | Executing what other ranks send. |
//! | `epoch`, `permit`, `lock_queue` | Synchronisation. |
//! | `memory`, `spin_lock` | A window's memory, and the locks that all who touch it obey. |
//! | `traffic`, `wire`, `outstanding` | Frames and transfers, and counting those that are unfinished. |

mod direct;
mod epoch;
mod lock_queue;
mod mapped;
mod memory;
mod origin;
mod outstanding;
mod permit;
mod spin_lock;
mod target;
mod traffic;
mod wire;

use std::collections::VecDeque;

use hawser_data::{Datatype, UserBuf};
use hawser_proto::envelope::Envelope;
use hawser_proto::{Error, Result, error};
use rustc_hash::FxHashMap;
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub use self::epoch::LockKind;
use self::epoch::{Epoch, LockState};
pub(crate) use self::lock_queue::FIRST_INSISTENCE;
use self::lock_queue::LockQueue;
use self::mapped::AccessCache;
pub use self::mapped::{Items, Location};
pub use self::memory::{MappedPart, PartLocks, WindowMemory};
use self::origin::Expected;
pub(crate) use self::origin::Started;
pub use self::origin::{Access, Action};
use self::outstanding::Outstanding;
use self::permit::{Coordinator, Permit};
pub(crate) use self::spin_lock::hold_locks_as;
use self::target::OriginState;
use self::traffic::{Followup, Transfer};
use self::wire::Opcode;
use crate::comm::{Communicators, Group};
use crate::objects::{CommId, Datatypes, Table, WinId};
use crate::p2p::{Client, PointToPoint};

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
    mapped: Option<MappedPart>,
    lock: LockState,
    /// That lock rests on the permit.
    uses_permit: bool,
    /// It is in the group given to `MPI_Win_start`.
    started: bool,
    /// Its calls of `MPI_Win_post` that no start has used yet.
    posts: u32,
    /// Writes have gone to it since the last frame that wants a reply.
    unconfirmed: bool,
    /// An unfinished access may touch its memory later than its frames arrive.
    has_rendezvous: bool,
    outstanding: Outstanding,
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
    memory: WindowMemory,
    /// Holds this rank, those whose memory it has mapped, and those that it has had dealings with.
    targets: FxHashMap<i32, Target>,
    is_all_mapped: bool,
    accessible: AccessCache,
    /// Covers all targets.
    outstanding: Outstanding,
    /// The ranks whose flag of that name is set.
    unconfirmed: Vec<i32>,
    /// A target's refusal, for the next synchronisation to report.
    refusal: Option<Error>,
    /// That of a member. It may have held a lock or a permit, or owed a completion, so no wait for those goes on.
    failure: Option<Error>,
    epoch: Epoch,
    /// How many ranks are locked one by one.
    locked_ranks: usize,
    /// The size of the group given to `MPI_Win_post`, and how many of it have completed.
    posted: Option<usize>,
    completed: usize,
    origins: FxHashMap<i32, OriginState>,
    /// For this rank's lock.
    queue: LockQueue,
    coordinator: Coordinator,
    permit: Permit,
    /// Transfers for other ranks that may still touch this rank's memory.
    served: Outstanding,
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

    /// Passes on whether a wait is over, unless it is not and may never be.
    fn unless_hopeless(&self, is_over: bool) -> Result<bool> {
        self.failure.clone().filter(|_| !is_over).map_or(Ok(is_over), Err)
    }

    /// With fault tolerance, the death of a member. The window is then good only for freeing.
    fn death(&self) -> Option<Error> {
        self.failure.clone().filter(Error::is_fault)
    }

    fn own(&self) -> MappedPart {
        self.targets[&self.rank].mapped.expect("a rank is mapped itself")
    }

    fn envelope(&self, opcode: Opcode) -> Envelope {
        Envelope { context: self.context, source: self.rank, tag: opcode as i32 }
    }
}

#[derive(Default)]
pub struct Windows {
    table: Table<Window>,
    by_context: FxHashMap<u64, WinId>,
    transfers: Table<Transfer>,
    deferred: VecDeque<(WinId, i32, Followup)>,
    has_sent_to_self: bool,
}

/// The one-sided calls. Whatever one of them defers is done when this is dropped.
pub struct Rma<'a> {
    pub(crate) windows: &'a mut Windows,
    pub(crate) p2p: &'a mut PointToPoint,
    pub(crate) comms: &'a Communicators,
    pub(crate) types: &'a Datatypes,
}

impl Drop for Rma<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.windows.has_deferred() || self.windows.has_sent_to_self {
            self.settle();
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

impl Rma<'_> {
    /// Makes this rank's side of a window, which takes over `comm`. No rank may use the window until all have.
    /// `shapes` has one for each rank, or one for all.
    pub fn add_window(&mut self, comm: CommId, shapes: Vec<Shape>, memory: WindowMemory) -> Result<WinId> {
        let (context, rank) =
            (self.comms.get(comm)?.context.get().point_to_point(), self.comms.rank(comm)? as i32);
        let group = self.comms.group(comm)?.clone();
        let target = |(rank, mapped)| (rank, Target { mapped: Some(mapped), ..Target::default() });
        let targets: FxHashMap<_, _> = memory.mapped(rank).map(target).collect();
        let windows = &mut *self.windows;
        let id = WinId(windows.table.insert(Window {
            comm,
            context,
            is_all_mapped: targets.len() == group.size(),
            accessible: AccessCache::new(targets.len()),
            group,
            rank,
            shapes,
            memory,
            targets,
            outstanding: Outstanding::default(),
            unconfirmed: Vec::new(),
            refusal: None,
            failure: None,
            epoch: Epoch::Closed,
            locked_ranks: 0,
            posted: None,
            completed: 0,
            origins: FxHashMap::default(),
            queue: LockQueue::default(),
            coordinator: Coordinator::default(),
            permit: Permit::default(),
            served: Outstanding::default(),
            synchronisations: 0,
        }));
        windows.by_context.insert(context, id);
        let window = &windows.table[id.0];
        if !window.is_all_mapped && !window.memory.is_dynamic() {
            // SAFETY: the part is valid until the window is removed, which conceals it.
            let part = unsafe { UserBuf::from_raw(window.own().base(), window.shape(rank).bytes) }.located();
            self.p2p.transports.expose(context, part, |peer| window.group.rank_of(peer).is_some());
        }
        Ok(id)
    }

    /// Returns the window's communicator.
    pub(crate) fn remove_window(&mut self, id: WinId) -> Result<CommId> {
        let &mut Window { comm, context, .. } = self.windows.get(id)?;
        self.p2p.transports.conceal(context);
        self.windows.by_context.remove(&context);
        self.windows.table.remove(id.0);
        Ok(comm)
    }

    /// A communicator of the window's group, for the window's own collectives.
    pub fn window_comm(&mut self, id: WinId) -> Result<CommId> {
        Ok(self.windows.get(id)?.comm)
    }

    /// A rank's part, with its address if this process can load and store there.
    pub fn window_part(&mut self, id: WinId, rank: i32) -> Result<(Shape, Option<*mut u8>)> {
        let window = self.windows.get(id)?;
        window.group.peer(rank)?;
        let mapped = window.targets.get(&rank).and_then(|target| target.mapped);
        Ok((window.shape(rank), mapped.map(MappedPart::base)))
    }

    /// # Safety
    /// The memory stays valid until it is detached or the window is removed.
    pub unsafe fn attach(&mut self, id: WinId, base: *mut u8, bytes: usize) -> Result<()> {
        self.windows.get(id)?.memory.attached()?.insert(base.expose_provenance(), bytes)
    }

    pub fn detach(&mut self, id: WinId, base: *mut u8) -> Result<()> {
        self.windows.get(id)?.memory.attached()?.remove(base.addr())
    }
}
