//! Making a window: learning every rank's shape, and mapping the memory of a node's ranks in each of them.
//!
//! The node's first rank makes one nameless file, with everyone's locks ahead of everyone's parts, and
//! sends the others its descriptor. A window is made on all ranks or on none.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use hawser_data::Scratch;
use hawser_net::shm::Doorbell;
use hawser_proto::{Error, Result, error};
use hawser_sys::random::random_bytes;
use hawser_sys::shared_memory::{self, Mapping};
use rustix::param::page_size;
use zerocopy::{FromBytes, IntoBytes};

use super::{Blocking, Driver, Waiter};
use crate::rma::{MappedPart, PartLocks};
use crate::runtime::abort;
use crate::{CommId, Shape, WinId, WindowMemory};

/// Where a window's memory comes from.
pub enum Origin {
    /// From the program, or attached later.
    Given(WindowMemory),
    /// From us. Ranks that talk through shared memory map each other's.
    Allocated,
    /// From us, and mapped by all ranks. Unless `apart`, each part starts where the last one ends.
    Shared { apart: bool },
}

/// What each rank tells the others.
#[derive(Clone, Copy, FromBytes, IntoBytes)]
#[repr(C)]
struct Introduction {
    shape: Shape,
    host: u64,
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
        let comm = self.duplicate_comm(parent)?;
        let made = self.agree(comm, shape).and_then(|shape| match origin {
            Origin::Given(memory) => Ok((self.gather_from_everyone(comm, shape)?, Ok(memory))),
            Origin::Allocated => self.allocate(comm, shape, None),
            Origin::Shared { apart } => self.allocate(comm, shape, Some(apart)),
        });
        let (shapes, memory) = made.or_else(|failure| self.free_comm(comm).and(Err(failure)))?;
        let window = memory.and_then(|memory| self.rma().add_window(comm, shapes, memory));
        self.agree(comm, window.clone()).or_else(|failure| {
            match window {
                Ok(window) => self.free_window(window)?,
                Err(_) => self.free_comm(comm)?,
            }
            Err(failure)
        })
    }

    /// The outer failure is common to all ranks, and the inner one is this rank's alone.
    fn allocate(
        &mut self,
        comm: CommId,
        shape: Shape,
        shared: Option<bool>,
    ) -> Result<(Vec<Shape>, Result<WindowMemory>)> {
        let drawn = || io::Result::Ok((u64::from_ne_bytes(random_bytes()?), random_bytes()?));
        let (socket_name, secret) = drawn().unwrap_or_else(|failure| abort(1, &failure.to_string()));
        let apart = shared.unwrap_or(true).into();
        let all = self.gather_from_everyone(
            comm,
            Introduction { shape, host: self.0.host(), socket_name, secret, apart },
        )?;
        if let Some(far) = all.iter().position(|each| each.host != all[0].host).filter(|_| shared.is_some()) {
            return Err(error!(
                RmaShared,
                "ranks 0 and {far} are on different hosts, and cannot share memory"
            ));
        }
        let (me, group) = (self.comms.rank(comm)?, self.comms.group(comm)?);
        let ranks = Vec::from_iter(
            (0..all.len())
                .filter(|&rank| shared.is_some() || self.p2p.transports.shares_memory(group.at(rank))),
        );
        let alignment = if ranks.iter().all(|&rank| all[rank].apart != 0) { page_size() } else { 1 };
        let mut starts = vec![(ranks.len() * size_of::<PartLocks>()).next_multiple_of(page_size())];
        for &rank in &ranks {
            let room = all[rank].shape.bytes.next_multiple_of(alignment);
            starts.push(starts[starts.len() - 1].saturating_add(room));
        }
        let (total, secret) = (starts[ranks.len()], &all[ranks[0]].secret);

        let prepare = || -> io::Result<(Doorbell, Option<OwnedFd>)> {
            let file = (ranks[0] == me).then(|| shared_memory::create(total)).transpose()?;
            Ok((Doorbell::open(socket_name)?, file))
        };
        let prepared = (ranks.len() > 1).then(prepare).transpose().map_err(no_memory);
        let shapes = all.iter().map(|each| each.shape).collect();
        let Some((socket, file)) = self.agree(comm, prepared)? else {
            return Ok((shapes, private_memory(shape.bytes)));
        };
        if file.is_none() {
            self.0.await_readable(socket.as_fd());
        }
        let file = self.0.unlocked(|| {
            let Some(file) = file else { return socket.await_delivery(secret) };
            for &rank in &ranks[1..] {
                let name = Doorbell::name_of(all[rank].socket_name);
                // The receiver waits for nothing else, so there is no way to tell it.
                if let Err(failure) = socket.deliver(name.as_bytes(), file.as_fd(), secret) {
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
        Ok((shapes, memory))
    }
}

fn private_memory(bytes: usize) -> Result<WindowMemory> {
    let memory = Scratch::zeroed(bytes.saturating_add(page_size()))?;
    // SAFETY: there is room for the bytes after rounding up, and the window keeps the allocation.
    Ok(unsafe {
        WindowMemory::private(memory.as_ptr().map_addr(|at| at.next_multiple_of(page_size())), memory)
    })
}
