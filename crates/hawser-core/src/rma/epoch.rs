//! Synchronisation: which accesses are allowed when, locks, and knowing that accesses are complete.
//!
//! Each call here is one step that does not wait. The blocking calls string them together.

use std::time::Duration;

use hawser_data::UserBuf;
use hawser_proto::{Error, Peer, Result, error};

use super::outstanding::{Batch, Outstanding};
use super::permit::COORDINATOR;
use super::traffic::Pending;
use super::wire::Opcode;
use super::{Rma, Target, Window, Windows};
use crate::comm::Group;
use crate::objects::WinId;
use crate::p2p::{Client, Payload};

/// When all of a window is mapped here, one synchronisation in this many lets other work move.
pub(super) const SYNCHRONISATIONS_PER_POLL: u32 = 64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LockKind {
    Shared,
    Exclusive,
}

/// The access epoch that covers many ranks, if there is one.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Epoch {
    Closed,
    /// A fence has been called, and may turn out to have opened an epoch.
    Fence,
    Started,
    /// It rests on a permit, unless `MPI_MODE_NOCHECK` spares that.
    LockAll {
        checked: bool,
    },
}

/// This rank's claim on another's lock.
#[derive(Default)]
pub(super) enum LockState {
    #[default]
    Free,
    /// Under `MPI_MODE_NOCHECK`.
    Assumed,
    /// Wanted, while this rank still tries to take it from shared memory.
    Wanted,
    Asked(Pending),
    Granted,
}

/// Stands for the work on a window that was unfinished at some moment.
#[derive(Clone, Copy)]
pub struct Ticket {
    window: WinId,
    scope: Scope,
    batch: Batch,
}

#[derive(Clone, Copy)]
enum Scope {
    /// This rank's accesses to one rank, or to all.
    Accesses(Option<i32>),
    /// The transfers in this rank's memory for others.
    Served,
}

impl Target {
    pub(super) fn is_passive(&self, epoch: Epoch) -> bool {
        matches!(epoch, Epoch::LockAll { .. }) || !matches!(self.lock, LockState::Free)
    }

    /// False while its lock is awaited.
    #[inline(always)]
    pub(super) fn admits(&self, epoch: Epoch, rank: i32) -> Result<bool> {
        match (&self.lock, epoch) {
            (LockState::Granted | LockState::Assumed, _) | (_, Epoch::Fence | Epoch::LockAll { .. }) => {
                Ok(true)
            }
            (LockState::Asked(_) | LockState::Wanted, _) => Ok(false),
            (LockState::Free, _) if self.started => Ok(true),
            (LockState::Free, _) => Err(no_epoch(rank)),
        }
    }
}

#[cold]
#[inline(never)]
fn no_epoch(rank: i32) -> Error {
    error!(RmaSync, "no fence, MPI_Win_start or lock has opened an access epoch to rank {rank}")
}

impl Window {
    fn begin(&mut self, epoch: Epoch) {
        self.epoch = epoch;
        self.accessible.clear();
    }

    /// Fails if an epoch is open that only its own call can close.
    fn check_no_access(&self) -> Result<()> {
        match self.epoch {
            Epoch::Started => Err(error!(RmaSync, "MPI_Win_start has not been followed by MPI_Win_complete")),
            Epoch::LockAll { .. } => {
                Err(error!(RmaSync, "MPI_Win_lock_all has not been followed by MPI_Win_unlock_all"))
            }
            _ => Ok(()),
        }
    }

    fn check_unlocked(&self) -> Result<()> {
        if self.locked_ranks > 0 {
            return Err(error!(RmaSync, "MPI_Win_lock has not been followed by MPI_Win_unlock"));
        }
        self.check_no_access()
    }

    fn check_unexposed(&self) -> Result<()> {
        match self.posted {
            Some(_) => Err(error!(RmaSync, "MPI_Win_post has not been followed by MPI_Win_wait")),
            None => Ok(()),
        }
    }

    fn ranks_of(&self, group: &Group) -> Result<Vec<i32>> {
        let rank = |(index, peer)| {
            let rank = self.group.rank_of(peer).map(|rank| rank as i32);
            rank.ok_or_else(|| error!(Group, "rank {index} of the group is not in the window's group"))
        };
        group.peers().enumerate().map(rank).collect()
    }

    fn ranks_where(&self, chosen: impl Fn(&Target) -> bool) -> Vec<i32> {
        self.targets.iter().filter(|(_, target)| chosen(target)).map(|(&rank, _)| rank).collect()
    }

    #[inline(always)]
    fn outstanding_in(&mut self, scope: Scope) -> &mut Outstanding {
        match scope {
            Scope::Accesses(Some(rank)) => &mut self.target(rank).outstanding,
            Scope::Accesses(None) => &mut self.outstanding,
            Scope::Served => &mut self.served,
        }
    }
}

impl Windows {
    pub(crate) fn member(&self, id: WinId, rank: i32) -> Option<Peer> {
        self.table.get(id.0)?.group.peer(rank).ok()
    }

    /// The peers whose locks this rank holds.
    pub(crate) fn locked_peers(&self) -> impl Iterator<Item = Peer> {
        self.table.iter().filter(|window| window.locked_ranks > 0).flat_map(|window| {
            let ranks = window.ranks_where(|target| matches!(target.lock, LockState::Granted));
            ranks.into_iter().filter_map(|rank| window.group.peer(rank).ok())
        })
    }

    pub(crate) fn has_locked_all(&self) -> bool {
        self.table.iter().any(|window| window.epoch == Epoch::LockAll { checked: true })
    }

    pub(super) fn accept_grant(&mut self, id: WinId, rank: i32) {
        if self.table[id.0].death().is_some() {
            return;
        }
        let lock = &mut self.table[id.0].target(rank).lock;
        let LockState::Asked(open) = std::mem::replace(lock, LockState::Granted) else {
            unreachable!("a lock is granted on request")
        };
        self.defer_close(open);
    }
}

impl Window {
    /// Stops waiting for the grant of a rank's lock, and returns the work that this ends.
    pub(super) fn stop_asking(&mut self, rank: i32) -> Option<Pending> {
        let lock = &mut self.target(rank).lock;
        match std::mem::replace(lock, LockState::Wanted) {
            LockState::Asked(pending) => return Some(pending),
            other => *lock = other,
        }
        None
    }

    #[cold]
    fn report(&mut self, refusal: Error) -> Error {
        // The dead rank's accesses may be half done, so no later synchronisation vouches for the window either.
        self.refusal = self.death();
        refusal
    }
}

impl Rma<'_> {
    /// Fails if a member has died, in a job with fault tolerance.
    pub fn check_intact(&mut self, id: WinId) -> Result<()> {
        self.windows.get(id)?.death().map_or(Ok(()), Err)
    }

    /// Closes the epoch of a lock, or for `None` of all locks, that a death has kept from being granted.
    #[cold]
    pub fn abandon_lock(&mut self, id: WinId, rank: Option<i32>) {
        let Some(window) = self.windows.get(id).ok().filter(|window| window.death().is_some()) else {
            return;
        };
        let Some(rank) = rank else { return window.begin(Epoch::Closed) };
        let pending = window.stop_asking(rank);
        window.target(rank).lock = LockState::Free;
        window.locked_ranks -= 1;
        pending.into_iter().for_each(|pending| self.windows.defer_close(pending));
    }

    /// Sends a frame with no payload.
    fn signal(&mut self, id: WinId, rank: i32, opcode: Opcode) {
        if let Err(failure) = self.check_alive(id, rank) {
            self.windows.table[id.0].refusal.get_or_insert(failure);
            return;
        }
        let open = if opcode.wants_reply() {
            self.expect(id, rank, UserBuf::EMPTY, None);
            None
        } else {
            Some(self.open(id, rank, None))
        };
        self.post(id, rank, opcode, Payload::Bytes(Vec::new()), open);
    }

    /// Fails unless a lock covers `rank`, or for `None` any rank.
    #[inline(always)]
    pub fn check_passive(&mut self, id: WinId, rank: Option<i32>) -> Result<()> {
        let window = self.windows.get(id)?;
        rank.map(|rank| window.group.peer(rank)).transpose()?;
        match rank {
            _ if matches!(window.epoch, Epoch::LockAll { .. }) => Ok(()),
            Some(rank) if matches!(window.target(rank).lock, LockState::Free) => {
                Err(error!(RmaSync, "rank {rank} has not been locked"))
            }
            None if window.locked_ranks == 0 => Err(error!(RmaSync, "no rank has been locked")),
            _ => Ok(()),
        }
    }

    /// Covers the accesses so far to `rank`, or to all: until their buffers are free, or if `remotely`
    /// until they have also taken effect. `None` if that is so already.
    #[inline(always)]
    pub fn start_flush(&mut self, id: WinId, rank: Option<i32>, remotely: bool) -> Result<Option<Ticket>> {
        if remotely {
            super::mapped::order_stores_before_loads();
            if !self.windows.get(id)?.unconfirmed.is_empty() {
                self.ask_for_confirmation(id, rank);
            }
        }
        if self.windows.has_deferred() {
            self.settle();
        }
        if self.windows.get(id)?.outstanding.open == 0 {
            Ok(None)
        } else {
            self.ticket(id, Scope::Accesses(rank))
        }
    }

    /// Covers the transfers that may still be under way in this rank's memory, for accesses that their
    /// origins see as complete.
    pub fn start_reclaim(&mut self, id: WinId) -> Result<Option<Ticket>> {
        self.ticket(id, Scope::Served)
    }

    #[inline]
    fn ticket(&mut self, window: WinId, scope: Scope) -> Result<Option<Ticket>> {
        let batch = self.windows.get(window)?.outstanding_in(scope).seal();
        Ok(batch.map(|batch| Ticket { window, scope, batch }))
    }

    #[inline(never)]
    fn ask_for_confirmation(&mut self, id: WinId, rank: Option<i32>) {
        if let Some(rank) = rank {
            if self.windows.table[id.0].target(rank).unconfirmed {
                self.signal(id, rank, Opcode::Flush);
            }
            return;
        }
        while let Some(&rank) = self.windows.table[id.0].unconfirmed.last() {
            self.signal(id, rank, Opcode::Flush);
        }
    }

    #[inline(always)]
    pub fn is_flushed(&mut self, Ticket { window, scope, batch }: Ticket) -> Result<bool> {
        Ok(self.windows.get(window)?.outstanding_in(scope).has_ended(batch))
    }

    /// Ends a synchronisation: fails if a target has refused an access. Otherwise says whether to poll
    /// now, since programs spin on flushes while they wait for another rank.
    #[inline(always)]
    pub fn conclude_synchronisation(&mut self, id: WinId) -> Result<bool> {
        self.p2p.note_polling();
        let window = self.windows.get(id)?;
        window.synchronisations = window.synchronisations.wrapping_add(1);
        match window.refusal.take() {
            Some(refusal) => Err(window.report(refusal)),
            None => {
                Ok(!window.is_all_mapped || window.synchronisations.is_multiple_of(SYNCHRONISATIONS_PER_POLL))
            }
        }
    }

    /// For a fence, or for freeing the window. `opens` says whether accesses may follow.
    pub fn mark_fence(&mut self, id: WinId, opens: bool) -> Result<()> {
        let window = self.windows.get(id)?;
        window.check_unlocked().and(window.check_unexposed())?;
        window.begin(if opens { Epoch::Fence } else { Epoch::Closed });
        Ok(())
    }

    /// Opens an epoch to one rank. Unless `checked` is false, its lock must then be taken or asked for, and
    /// before an exclusive one a permit.
    pub fn open_lock(&mut self, id: WinId, rank: i32, kind: LockKind, checked: bool) -> Result<()> {
        let window = self.windows.get(id)?;
        window.group.peer(rank)?;
        window.check_no_access()?;
        let lock = &mut window.target(rank).lock;
        if !matches!(lock, LockState::Free) {
            return Err(error!(RmaSync, "rank {rank} has been locked already"));
        }
        *lock = if checked { LockState::Wanted } else { LockState::Assumed };
        window.target(rank).uses_permit = checked && kind == LockKind::Exclusive;
        window.begin(Epoch::Closed);
        window.locked_ranks += 1;
        Ok(())
    }

    /// Opens an epoch to all ranks. Unless `checked` is false, a shared permit must then be claimed.
    pub fn open_lock_all(&mut self, id: WinId, checked: bool) -> Result<()> {
        let window = self.windows.get(id)?;
        window.check_unlocked().map(|()| window.begin(Epoch::LockAll { checked }))
    }

    /// Takes a lock without the help of its owner. `None` if that can never work.
    pub fn try_lock(&mut self, id: WinId, rank: i32, kind: LockKind) -> Result<Option<bool>> {
        let target = self.windows.get(id)?.target(rank);
        let taken = target.mapped.map(|mapped| mapped.locks().try_acquire(kind, false));
        if taken == Some(true) {
            target.lock = LockState::Granted;
        }
        Ok(taken)
    }

    pub fn ask_for_lock(&mut self, id: WinId, rank: i32, kind: LockKind) -> Result<()> {
        self.windows.get(id)?;
        self.check_alive(id, rank)?;
        let open = self.open(id, rank, None);
        self.windows.table[id.0].target(rank).lock = LockState::Asked(open);
        let opcode = if kind == LockKind::Shared { Opcode::LockShared } else { Opcode::LockExclusive };
        self.post(id, rank, opcode, Payload::Bytes(Vec::new()), None);
        Ok(())
    }

    /// Asks to overtake the queue for a rank's lock, or for `None` that for a permit.
    pub fn insist(&mut self, id: WinId, rank: Option<i32>, waited: Duration) {
        let (rank, opcode) =
            rank.map_or((COORDINATOR, Opcode::InsistOnPermit), |rank| (rank, Opcode::Insist));
        self.post(id, rank, opcode, Payload::Bytes((waited.as_micros() as u64).to_ne_bytes().into()), None);
    }

    pub fn holds_lock(&mut self, id: WinId, rank: i32) -> Result<bool> {
        let is_granted = matches!(self.windows.get(id)?.target(rank).lock, LockState::Granted);
        self.windows.table[id.0].unless_hopeless(is_granted)
    }

    /// Gives up a lock, unless an access might still touch the rank's memory after that. Flush afterwards.
    pub fn try_release(&mut self, id: WinId, rank: i32) -> Result<bool> {
        let target = self.windows.get(id)?.target(rank);
        if target.has_rendezvous || matches!(target.lock, LockState::Asked(_)) {
            return Ok(false);
        }
        if matches!(std::mem::take(&mut target.lock), LockState::Granted)
            && !target.mapped.is_some_and(|mapped| mapped.locks().try_release(false))
        {
            self.signal(id, rank, Opcode::Unlock);
        }
        Ok(true)
    }

    /// Gives up a lock that has just been granted, within an epoch that stays open.
    pub fn give_lock_back(&mut self, id: WinId, rank: i32) -> Result<()> {
        self.try_release(id, rank)?;
        self.windows.get(id)?.target(rank).lock = LockState::Wanted;
        Ok(())
    }

    /// Closes the epoch to one rank, or for `None` that to all. Returns whether it rests on the permit.
    pub fn close_lock(&mut self, id: WinId, rank: Option<i32>) -> Result<bool> {
        self.check_passive(id, rank)?;
        let window = &mut self.windows.table[id.0];
        match rank {
            Some(rank) => {
                window.check_no_access()?;
                window.accessible.clear();
                window.locked_ranks -= 1;
                Ok(window.target(rank).uses_permit)
            }
            None if window.locked_ranks > 0 => Err(error!(RmaSync, "MPI_Win_lock_all has not been called")),
            None => {
                let uses_permit = window.epoch == Epoch::LockAll { checked: true };
                window.begin(Epoch::Closed);
                Ok(uses_permit)
            }
        }
    }

    /// `MPI_Win_post`. Unless `checked` is false, the origins wait to be told.
    pub fn expose(&mut self, id: WinId, origins: &Group, checked: bool) -> Result<()> {
        let window = self.windows.get(id)?;
        window.check_unexposed()?;
        let ranks = window.ranks_of(origins)?;
        window.posted = Some(ranks.len());
        ranks.into_iter().filter(|_| checked).for_each(|rank| self.signal(id, rank, Opcode::Post));
        Ok(())
    }

    /// Ends the exposure if all its origins have completed.
    pub fn try_end_exposure(&mut self, id: WinId) -> Result<bool> {
        let window = self.windows.get(id)?;
        let origins = window.posted.ok_or_else(|| error!(RmaSync, "MPI_Win_post has not been called"))?;
        let done = window.completed >= origins;
        if done || window.failure.is_some() {
            (window.posted, window.completed) = (None, window.completed.saturating_sub(origins));
        }
        window.unless_hopeless(done)
    }

    /// `MPI_Win_start`. Returns the targets' ranks.
    pub fn open_start(&mut self, id: WinId, targets: &Group) -> Result<Vec<i32>> {
        let window = self.windows.get(id)?;
        window.check_unlocked()?;
        let ranks = window.ranks_of(targets)?;
        ranks.iter().for_each(|&rank| window.target(rank).started = true);
        window.begin(Epoch::Started);
        Ok(ranks)
    }

    /// Uses up one post of a target's, if it has come.
    pub fn take_post(&mut self, id: WinId, rank: i32) -> Result<bool> {
        let posts = &mut self.windows.get(id)?.target(rank).posts;
        let is_taken = posts.checked_sub(1).inspect(|&rest| *posts = rest).is_some();
        // A target that has heard of a death may never post.
        let may_come = if is_taken { Ok(()) } else { self.check_intact(id) };
        self.check_alive(id, rank).and(may_come).and(Ok(is_taken))
    }

    /// Closes the epoch that [`Self::open_start`] opened. Returns its targets, and whether they may refuse.
    pub fn close_start(&mut self, id: WinId) -> Result<(Vec<i32>, bool)> {
        let window = self.windows.get(id)?;
        if window.epoch != Epoch::Started {
            return Err(error!(RmaSync, "MPI_Win_start has not been called"));
        }
        window.begin(Epoch::Closed);
        let ranks = window.ranks_where(|target| target.started);
        ranks.iter().for_each(|&rank| window.target(rank).started = false);
        Ok((ranks, window.memory.is_dynamic()))
    }

    /// Tells a target that no more accesses follow. Call it once their buffers are free.
    pub fn signal_completion(&mut self, id: WinId, rank: i32) {
        self.signal(id, rank, Opcode::Complete);
    }
}
