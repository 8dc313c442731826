//! Making a window: learning every rank's shape, and mapping the memory of a node's ranks in each of them.
//!
//! One allreduce shows whether the shapes are all alike, and only if not are they gathered. What the mapping
//! needs stays within each node.
//!
//! The node's first rank makes one nameless file, with everyone's locks ahead of everyone's parts, and
//! sends the others its descriptor. Parts that the program has from `MPI_Alloc_mem` stay where they are, in their
//! owners' arenas, and only the locks need the file. A window is made on all ranks or on none.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use hawser_data::Scratch;
use hawser_net::shm::Doorbell;
use hawser_proto::{Error, Result, error};
use hawser_sys::random::random_bytes;
use hawser_sys::shared_memory::{self, Mapping};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::param::page_size;
use zerocopy::{FromBytes, IntoBytes};

use super::{Blocking, Driver, Waiter};
use crate::comm::Context;
use crate::rma::{MappedPart, PartLocks};
use crate::runtime::abort;
use crate::{CommId, Group, Shape, WinId, WindowMemory};

/// Where a window's memory comes from.
pub enum Origin {
    /// From the program, or attached later.
    Given(WindowMemory),
    /// From us. Ranks that talk through shared memory map each other's.
    Allocated,
    /// From us, and mapped by all ranks. Unless `apart`, each part starts where the last one ends.
    Shared { apart: bool },
}

/// What each rank tells those that will map its memory.
#[derive(Clone, Copy, FromBytes, IntoBytes)]
#[repr(C)]
struct Introduction {
    bytes: usize,
    /// Names the socket at which it takes the descriptor. The node's first rank has no need of one.
    socket_name: u64,
    /// The first rank's proves that the descriptor is from it.
    secret: [u8; 15],
    apart: u8,
}

fn no_memory(failure: io::Error) -> Error {
    error!(NoMem, "cannot allocate the window's shared memory: {failure}")
}

impl<W: Waiter> Blocking<W> {
    /// A rank whose arguments are wrong passes the failure as its `shape`, and all ranks then fail.
    pub fn create_window(&mut self, parent: CommId, shape: Result<Shape>, origin: Origin) -> Result<WinId> {
        self.comms.only_group(parent)?;
        let window = self.make_window(parent, shape, origin);
        if !self.tolerates_faults() {
            return window;
        }
        // A death can fail the collectives of some ranks only, and freeing a window takes all that live.
        let mut is_made = window.is_ok().into();
        match (self.agree_on_flag(parent, &mut is_made), window) {
            (Ok(()), Ok(window)) if is_made != 0 => Ok(window),
            (agreed, Ok(window)) => {
                self.free_window(window).and(agreed)?;
                Err(error!(ProcFailed, "a death has kept another rank from making the window"))
            }
            (_, failed) => failed,
        }
    }

    fn make_window(&mut self, parent: CommId, shape: Result<Shape>, origin: Origin) -> Result<WinId> {
        let comm = self.duplicate_comm(parent)?;
        let is_shared = matches!(origin, Origin::Shared { .. });
        let offset = match (&origin, &shape, self.p2p.transports.arena()) {
            (Origin::Given(memory), Ok(shape), Some(arena)) => {
                arena.offset_of(memory.own_base(), shape.bytes)
            }
            _ => None,
        };
        let shapes = self.learn_shapes(comm, shape, is_shared, offset.is_some());
        let (shape, shapes, any_in_arena) =
            shapes.or_else(|failure| self.free_comm(comm).and(Err(failure)))?;
        let memory = match origin {
            Origin::Given(memory) if any_in_arena => self.map_arenas(comm, memory, offset, &shapes),
            Origin::Given(memory) => Ok(Some(memory)),
            Origin::Allocated => self.allocate(comm, shape.bytes, None),
            Origin::Shared { apart } => self.allocate(comm, shape.bytes, Some(apart)),
        };
        let window = memory
            .and_then(|memory| memory.map(|memory| self.rma().add_window(comm, shapes, memory)).transpose());
        match self.agree(comm, window.clone()) {
            Ok(window) => Ok(window.expect("a rank lacks memory only if another has failed")),
            Err(failure) => match window {
                Ok(Some(window)) => self.free_window(window),
                _ => self.free_comm(comm),
            }
            .and(Err(failure)),
        }
    }

    /// This rank's shape, each rank's or one for all, and whether any part lies in an arena. It fails on all ranks or on none.
    fn learn_shapes(
        &mut self,
        comm: CommId,
        own: Result<Shape>,
        needs_one_host: bool,
        is_in_arena: bool,
    ) -> Result<(Shape, Vec<Shape>, bool)> {
        let Shape { bytes, unit } = *own.as_ref().unwrap_or(&Shape { bytes: 0, unit: 0 });
        let [bytes, unit, host] = [bytes as i64, unit as i64, self.0.host() as i64];
        // The greatest complement is that of the least value.
        let [failed, any_in_arena, extremes @ ..] = self.greatest(
            comm,
            [own.is_err().into(), is_in_arena.into(), bytes, !bytes, unit, !unit, host, !host],
        )?;
        let [bytes_differ, units_differ, hosts_differ] =
            [0, 2, 4].map(|at| extremes[at] != !extremes[at + 1]);
        if failed != 0 {
            return Err(self.share_failure(comm, own.err()));
        }
        if needs_one_host && hosts_differ {
            let hosts = self.gather_from_everyone(comm, host)?;
            let far = hosts.iter().position(|&host| host != hosts[0]).expect("they differ");
            return Err(error!(
                RmaShared,
                "ranks 0 and {far} are on different hosts, and cannot share memory"
            ));
        }
        let own = own?;
        Ok((
            own,
            if bytes_differ || units_differ { self.gather_from_everyone(comm, own)? } else { vec![own] },
            any_in_arena != 0,
        ))
    }

    /// A failure is this rank's alone. `None` if a rank that it would share memory with has one.
    fn allocate(&mut self, comm: CommId, bytes: usize, shared: Option<bool>) -> Result<Option<WindowMemory>> {
        self.on_node(comm, shared.is_some(), |mpi, node, ranks| match ranks {
            [_] => private_memory(bytes).map(Some),
            _ => mpi.map_together(node, ranks, bytes, shared),
        })
    }

    /// The same for the program's own `memory`, which may lie at `offset` in this rank's arena.
    fn map_arenas(
        &mut self,
        comm: CommId,
        memory: WindowMemory,
        offset: Option<u64>,
        shapes: &[Shape],
    ) -> Result<Option<WindowMemory>> {
        const ELSEWHERE: u64 = u64::MAX;
        self.on_node(comm, false, |mpi, node, ranks| {
            let offsets = mpi.gather_from_everyone(node, offset.unwrap_or(ELSEWHERE))?;
            if ranks.len() == 1 || offsets.iter().all(|&offset| offset == ELSEWHERE) {
                return Ok(Some(memory));
            }
            let Some(locks) = mpi.map_together(node, ranks, 0, None)? else { return Ok(None) };
            let (group, own, mut segment) = (mpi.comms.group(node)?, mpi.comms.rank(node)?, None);
            let base = |index: usize| {
                if index == own {
                    return Some(memory.own_base());
                }
                let (offset, bytes) = (offsets[index], shapes.get(ranks[index]).unwrap_or(&shapes[0]).bytes);
                (offset != ELSEWHERE).then_some(())?;
                let (base, keeper) = mpi.p2p.transports.in_arena(group.at(index), offset, bytes)?;
                segment = Some(keeper);
                Some(base)
            };
            let bases = Vec::from_iter((0..ranks.len()).map(base));
            // SAFETY: each base is that of its rank's part, which the segment or the program keeps.
            Ok(Some(unsafe { locks.with_bases(bases, (memory, segment)) }))
        })
    }

    /// Calls `work` with a communicator of the ranks that share memory with this one, and with their ranks in `comm`.
    fn on_node<T>(
        &mut self,
        comm: CommId,
        takes_all: bool,
        work: impl FnOnce(&mut Self, CommId, &[usize]) -> Result<T>,
    ) -> Result<T> {
        let (group, context) = (self.comms.group(comm)?, self.comms.get(comm)?.context.get());
        let is_near = |&rank: &usize| takes_all || self.p2p.transports.shares_memory(group.at(rank));
        let ranks = Vec::from_iter((0..group.size()).filter(is_near));
        if ranks.len() == group.size() {
            return work(self, comm, &ranks);
        }
        // Nothing else derives a context from the window's, so this one needs no agreement.
        let members = Group::from_iter(ranks.iter().map(|&rank| group.at(rank))).into();
        let node = self.comms.add(members, Context::derived(&context.0.to_le_bytes()));
        let node = node.expect("a process shares memory with itself");
        let outcome = work(self, node, &ranks);
        self.free_comm(node).and(outcome)
    }

    /// `ranks` are those that the members of `node` have in the window.
    fn map_together(
        &mut self,
        node: CommId,
        ranks: &[usize],
        bytes: usize,
        shared: Option<bool>,
    ) -> Result<Option<WindowMemory>> {
        let drawn = || io::Result::Ok((u64::from_ne_bytes(random_bytes()?), random_bytes()?));
        let (socket_name, secret) = drawn().unwrap_or_else(|failure| abort(1, &failure.to_string()));
        let apart = shared.unwrap_or(true).into();
        let all = self.gather_from_everyone(node, Introduction { bytes, socket_name, secret, apart })?;
        let alignment = if all.iter().all(|each| each.apart != 0) { page_size() } else { 1 };
        let mut starts = vec![(ranks.len() * size_of::<PartLocks>()).next_multiple_of(page_size())];
        for each in &all {
            starts.push(starts[starts.len() - 1].saturating_add(each.bytes.next_multiple_of(alignment)));
        }
        let (total, secret, is_first) = (starts[ranks.len()], &all[0].secret, self.comms.rank(node)? == 0);

        let prepare = || -> io::Result<(Doorbell, Option<OwnedFd>)> {
            let file = is_first.then(|| shared_memory::create(total)).transpose()?;
            Ok((Doorbell::open(socket_name)?, file))
        };
        let prepared = prepare().map_err(no_memory);
        if self.holds_anywhere(node, prepared.is_err())? {
            return prepared.and(Ok(None));
        }
        let (socket, file) = prepared?;
        let tolerates_faults = self.tolerates_faults();
        if file.is_none() && tolerates_faults {
            self.wait_for(|mpi| mpi.check_for_deaths(node).and(Ok(is_readable(&socket).then_some(()))))?;
        } else if file.is_none() {
            self.0.await_readable(socket.as_fd());
        }
        let file = self.0.unlocked(|| {
            let Some(file) = file else { return socket.await_delivery(secret) };
            for (rank, each) in ranks.iter().zip(&all).skip(1) {
                let name = Doorbell::name_of(each.socket_name);
                // The receiver waits for nothing else, so there is no way to tell it.
                if let Err(failure) = socket.deliver(name.as_bytes(), file.as_fd(), secret)
                    && !(tolerates_faults && failure.kind() == io::ErrorKind::ConnectionRefused)
                {
                    abort(1, &format!("cannot share a window's memory with its rank {rank}: {failure}"));
                }
            }
            Ok(file)
        });
        let memory = file.and_then(|file| Mapping::new(file, total)).map_err(no_memory).map(|mapping| {
            let base = mapping.base();
            // As in other MPIs, an empty part that stands apart has no address.
            let start = |index: usize| match shared.is_some()
                && alignment > 1
                && starts[index] == starts[index + 1]
            {
                true => std::ptr::null_mut(),
                false => base.as_ptr().wrapping_add(starts[index]),
            };
            // SAFETY: the offsets lie in the mapping, which starts with zeroed locks and goes with the parts.
            let part = |index| unsafe { MappedPart::new(start(index), base.cast().add(index)) };
            WindowMemory::shared(
                ranks.iter().enumerate().map(|(index, &rank)| (rank as i32, part(index))),
                mapping,
            )
        });
        memory.map(Some)
    }
}

fn is_readable(socket: &Doorbell) -> bool {
    poll(&mut [PollFd::new(socket, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
}

fn private_memory(bytes: usize) -> Result<WindowMemory> {
    let memory = Scratch::zeroed(bytes.saturating_add(page_size()))?;
    // SAFETY: there is room for the bytes after rounding up, and the window keeps the allocation.
    Ok(unsafe {
        WindowMemory::private(memory.as_ptr().map_addr(|at| at.next_multiple_of(page_size())), memory)
    })
}
