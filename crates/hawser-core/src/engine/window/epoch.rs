//! Synchronisation: which accesses are allowed when, locks, and knowing that accesses are complete.
//!
//! Each call here is one step that does not wait. The runtime strings them together.

use std::time::Duration;

use hawser_data::UserBuf;
use hawser_proto::{Error, Result, error};

use super::gate::KEEPER;
use super::tally::{Generation, Tally};
use super::traffic::{Open, Payload};
use super::wire::Verb;
use super::{Target, Window};
use crate::engine::inbox::Inbox;
use crate::{Engine, Group, WinId};

/// With only neighbours in a window, one synchronisation in this many lets other work move.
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
    /// It rests on a pass, unless `MPI_MODE_NOCHECK` spares that.
    LockAll {
        checked: bool,
    },
}

/// This rank's claim on another's lock.
#[derive(Default)]
pub(super) enum Hold {
    #[default]
    Free,
    /// Under `MPI_MODE_NOCHECK`.
    Assumed,
    /// Wanted, while this rank still tries to take it from shared memory.
    Wanted,
    Asked(Open),
    Granted,
}

/// Stands for the work on a window that was unfinished at some moment.
#[derive(Clone, Copy)]
pub struct Ticket {
    window: WinId,
    scope: Scope,
    generation: Generation,
}

#[derive(Clone, Copy)]
enum Scope {
    /// This rank's accesses to one rank, or to all.
    Accesses(Option<i32>),
    Loans,
}

impl Target {
    pub(super) fn is_passive(&self, epoch: Epoch) -> bool {
        matches!(epoch, Epoch::LockAll { .. }) || !matches!(self.hold, Hold::Free)
    }

    /// False while its lock is awaited.
    #[inline(always)]
    pub(super) fn admits(&self, epoch: Epoch, rank: i32) -> Result<bool> {
        match (&self.hold, epoch) {
            (Hold::Granted | Hold::Assumed, _) | (_, Epoch::Fence | Epoch::LockAll { .. }) => Ok(true),
            (Hold::Asked(_) | Hold::Wanted, _) => Ok(false),
            (Hold::Free, _) if self.started => Ok(true),
            (Hold::Free, _) => Err(no_epoch(rank)),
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
        self.admitted.clear();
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
        if self.locks > 0 {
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
        let rank = |(index, &peer)| {
            let rank = self.group.rank_of(peer).map(|rank| rank as i32);
            rank.ok_or_else(|| error!(Group, "rank {index} of the group is not in the window's group"))
        };
        group.peers().iter().enumerate().map(rank).collect()
    }

    fn ranks_where(&self, chosen: impl Fn(&Target) -> bool) -> Vec<i32> {
        self.targets.iter().filter(|(_, target)| chosen(target)).map(|(&rank, _)| rank).collect()
    }

    #[inline(always)]
    fn tally_of(&mut self, scope: Scope) -> &mut Tally {
        match scope {
            Scope::Accesses(Some(rank)) => &mut self.target(rank).tally,
            Scope::Accesses(None) => &mut self.tally,
            Scope::Loans => &mut self.lent,
        }
    }
}

impl Inbox {
    pub(super) fn accept_grant(&mut self, id: WinId, rank: i32) {
        let hold = &mut self.windows.table[id.0].target(rank).hold;
        let Hold::Asked(open) = std::mem::replace(hold, Hold::Granted) else {
            unreachable!("a lock is granted on request")
        };
        self.close(open);
    }
}

impl Engine {
    pub(crate) fn name_in_window(&self, id: WinId, rank: i32) -> Option<String> {
        Some(self.name_peer(self.inbox.windows.table.get(id.0)?.group.peer(rank).ok()?))
    }

    /// The first few, in words.
    pub(crate) fn locks_held(&self) -> Vec<String> {
        let holds = self.inbox.windows.table.iter().filter(|window| window.locks > 0).flat_map(|window| {
            let ranks = window.ranks_where(|target| matches!(target.hold, Hold::Granted));
            ranks.into_iter().filter_map(|rank| window.group.peer(rank).ok())
        });
        let holds = holds.map(|peer| format!("holds a lock on the window of {}", self.name_peer(peer)));
        let has_all = |window: &&Window| window.epoch == Epoch::LockAll { checked: true };
        let all = self.inbox.windows.table.iter().find(has_all);
        holds.chain(all.map(|_| "has called MPI_Win_lock_all".into())).take(4).collect()
    }

    /// Sends a frame with no payload.
    fn signal(&mut self, id: WinId, rank: i32, verb: Verb) {
        let open = if verb.is_question() {
            self.expect(id, rank, UserBuf::EMPTY, None);
            None
        } else {
            Some(self.open(id, rank, None))
        };
        self.post(id, rank, verb, Payload::Bytes(Vec::new()), open);
        self.do_chores();
    }

    /// Fails unless a lock covers `rank`, or for `None` any rank.
    #[inline(always)]
    pub fn check_passive(&mut self, id: WinId, rank: Option<i32>) -> Result<()> {
        let window = self.inbox.windows.get(id)?;
        rank.map(|rank| window.group.peer(rank)).transpose()?;
        match rank {
            _ if matches!(window.epoch, Epoch::LockAll { .. }) => Ok(()),
            Some(rank) if matches!(window.target(rank).hold, Hold::Free) => {
                Err(error!(RmaSync, "rank {rank} has not been locked"))
            }
            None if window.locks == 0 => Err(error!(RmaSync, "no rank has been locked")),
            _ => Ok(()),
        }
    }

    /// Covers the accesses so far to `rank`, or to all: until their buffers are free, or if `remotely`
    /// until they have also taken effect. `None` if that is so already.
    #[inline(always)]
    pub fn start_flush(&mut self, id: WinId, rank: Option<i32>, remotely: bool) -> Result<Option<Ticket>> {
        if remotely {
            self.inbox.windows.fencing.flush();
            if !self.inbox.windows.get(id)?.unconfirmed.is_empty() {
                self.ask_for_confirmation(id, rank);
            }
        }
        if self.inbox.windows.get(id)?.tally.open == 0 {
            Ok(None)
        } else {
            self.ticket(id, Scope::Accesses(rank))
        }
    }

    /// Covers the transfers that a network may still be making in this rank's memory, for accesses that their
    /// origins see as complete.
    pub fn start_reclaim(&mut self, id: WinId) -> Result<Option<Ticket>> {
        self.ticket(id, Scope::Loans)
    }

    fn ticket(&mut self, window: WinId, scope: Scope) -> Result<Option<Ticket>> {
        let generation = self.inbox.windows.get(window)?.tally_of(scope).seal();
        Ok(generation.map(|generation| Ticket { window, scope, generation }))
    }

    #[inline(never)]
    fn ask_for_confirmation(&mut self, id: WinId, rank: Option<i32>) {
        if let Some(rank) = rank {
            if self.inbox.windows.table[id.0].target(rank).unconfirmed {
                self.signal(id, rank, Verb::Flush);
            }
            return;
        }
        while let Some(&rank) = self.inbox.windows.table[id.0].unconfirmed.last() {
            self.signal(id, rank, Verb::Flush);
        }
    }

    pub fn is_flushed(&mut self, Ticket { window, scope, generation }: Ticket) -> Result<bool> {
        Ok(self.inbox.windows.get(window)?.tally_of(scope).has_ended(generation))
    }

    /// Ends a synchronisation: fails if a target has refused an access. Otherwise says whether to poll
    /// now, since programs spin on flushes while they wait for another rank.
    #[inline(always)]
    pub fn conclude_synchronisation(&mut self, id: WinId) -> Result<bool> {
        let window = self.inbox.windows.get(id)?;
        window.synchronisations = window.synchronisations.wrapping_add(1);
        match window.refusal.take() {
            Some(refusal) => Err(refusal),
            None => Ok(!window.all_near || window.synchronisations.is_multiple_of(SYNCHRONISATIONS_PER_POLL)),
        }
    }

    /// For a fence, or for freeing the window. `opens` says whether accesses may follow.
    pub fn mark_fence(&mut self, id: WinId, opens: bool) -> Result<()> {
        let window = self.inbox.windows.get(id)?;
        window.check_unlocked().and(window.check_unexposed())?;
        window.begin(if opens { Epoch::Fence } else { Epoch::Closed });
        Ok(())
    }

    /// Opens an epoch to one rank. Unless `checked` is false, its lock must then be taken or asked for, and
    /// before an exclusive one a pass.
    pub fn open_lock(&mut self, id: WinId, rank: i32, kind: LockKind, checked: bool) -> Result<()> {
        let window = self.inbox.windows.get(id)?;
        window.group.peer(rank)?;
        window.check_no_access()?;
        let hold = &mut window.target(rank).hold;
        if !matches!(hold, Hold::Free) {
            return Err(error!(RmaSync, "rank {rank} has been locked already"));
        }
        *hold = if checked { Hold::Wanted } else { Hold::Assumed };
        window.target(rank).uses_pass = checked && kind == LockKind::Exclusive;
        window.begin(Epoch::Closed);
        window.locks += 1;
        Ok(())
    }

    /// Opens an epoch to all ranks. Unless `checked` is false, a shared pass must then be claimed.
    pub fn open_lock_all(&mut self, id: WinId, checked: bool) -> Result<()> {
        let window = self.inbox.windows.get(id)?;
        window.check_unlocked().map(|()| window.begin(Epoch::LockAll { checked }))
    }

    /// Takes a lock without the help of its owner. `None` if that can never work.
    pub fn try_lock(&mut self, id: WinId, rank: i32, kind: LockKind) -> Result<Option<bool>> {
        let target = self.inbox.windows.get(id)?.target(rank);
        let taken = target.near.map(|near| near.guards().try_acquire(kind, false));
        if taken == Some(true) {
            target.hold = Hold::Granted;
        }
        Ok(taken)
    }

    pub fn ask_for_lock(&mut self, id: WinId, rank: i32, kind: LockKind) -> Result<()> {
        self.inbox.windows.get(id)?;
        let open = self.open(id, rank, None);
        self.inbox.windows.table[id.0].target(rank).hold = Hold::Asked(open);
        let verb = if kind == LockKind::Shared { Verb::LockShared } else { Verb::LockExclusive };
        self.post(id, rank, verb, Payload::Bytes(Vec::new()), None);
        self.do_chores();
        Ok(())
    }

    /// Asks to pass the queue for a rank's lock, or for `None` that at the gate.
    pub fn insist(&mut self, id: WinId, rank: Option<i32>, waited: Duration) {
        let (rank, verb) = rank.map_or((KEEPER, Verb::InsistAtGate), |rank| (rank, Verb::Insist));
        self.post(id, rank, verb, Payload::Bytes((waited.as_micros() as u64).to_ne_bytes().into()), None);
        self.do_chores();
    }

    pub fn holds_lock(&mut self, id: WinId, rank: i32) -> Result<bool> {
        Ok(matches!(self.inbox.windows.get(id)?.target(rank).hold, Hold::Granted))
    }

    /// Gives up a lock, unless an access might still touch the rank's memory after that. Flush afterwards.
    pub fn try_release(&mut self, id: WinId, rank: i32) -> Result<bool> {
        let target = self.inbox.windows.get(id)?.target(rank);
        if target.has_bulk || matches!(target.hold, Hold::Asked(_)) {
            return Ok(false);
        }
        if matches!(std::mem::take(&mut target.hold), Hold::Granted)
            && !target.near.is_some_and(|near| near.guards().try_release(false))
        {
            self.signal(id, rank, Verb::Unlock);
        }
        Ok(true)
    }

    /// Gives up a lock that has just been granted, within an epoch that stays open.
    pub fn give_lock_back(&mut self, id: WinId, rank: i32) -> Result<()> {
        self.try_release(id, rank)?;
        self.inbox.windows.get(id)?.target(rank).hold = Hold::Wanted;
        Ok(())
    }

    /// Closes the epoch to one rank, or for `None` that to all. Returns whether it rests on the pass.
    pub fn close_lock(&mut self, id: WinId, rank: Option<i32>) -> Result<bool> {
        self.check_passive(id, rank)?;
        let window = &mut self.inbox.windows.table[id.0];
        match rank {
            Some(rank) => {
                window.check_no_access()?;
                window.admitted.clear();
                window.locks -= 1;
                Ok(window.target(rank).uses_pass)
            }
            None if window.locks > 0 => Err(error!(RmaSync, "MPI_Win_lock_all has not been called")),
            None => {
                let uses_pass = window.epoch == Epoch::LockAll { checked: true };
                window.begin(Epoch::Closed);
                Ok(uses_pass)
            }
        }
    }

    /// `MPI_Win_post`. Unless `checked` is false, the origins wait to be told.
    pub fn expose(&mut self, id: WinId, origins: &Group, checked: bool) -> Result<()> {
        let window = self.inbox.windows.get(id)?;
        window.check_unexposed()?;
        let ranks = window.ranks_of(origins)?;
        window.posted = Some(ranks.len());
        ranks.into_iter().filter(|_| checked).for_each(|rank| self.signal(id, rank, Verb::Post));
        Ok(())
    }

    /// Ends the exposure if all its origins have completed.
    pub fn try_end_exposure(&mut self, id: WinId) -> Result<bool> {
        let window = self.inbox.windows.get(id)?;
        let origins = window.posted.ok_or_else(|| error!(RmaSync, "MPI_Win_post has not been called"))?;
        let done = window.completed >= origins;
        if done {
            (window.posted, window.completed) = (None, window.completed - origins);
        }
        Ok(done)
    }

    /// `MPI_Win_start`. Returns the targets' ranks.
    pub fn open_start(&mut self, id: WinId, targets: &Group) -> Result<Vec<i32>> {
        let window = self.inbox.windows.get(id)?;
        window.check_unlocked()?;
        let ranks = window.ranks_of(targets)?;
        ranks.iter().for_each(|&rank| window.target(rank).started = true);
        window.begin(Epoch::Started);
        Ok(ranks)
    }

    /// Uses up one post of a target's, if it has come.
    pub fn take_post(&mut self, id: WinId, rank: i32) -> Result<bool> {
        let posts = &mut self.inbox.windows.get(id)?.target(rank).posts;
        Ok(posts.checked_sub(1).inspect(|&rest| *posts = rest).is_some())
    }

    /// Closes the epoch that [`Self::open_start`] opened. Returns its targets, and whether they may refuse.
    pub fn close_start(&mut self, id: WinId) -> Result<(Vec<i32>, bool)> {
        let window = self.inbox.windows.get(id)?;
        if window.epoch != Epoch::Started {
            return Err(error!(RmaSync, "MPI_Win_start has not been called"));
        }
        window.begin(Epoch::Closed);
        let ranks = window.ranks_where(|target| target.started);
        ranks.iter().for_each(|&rank| window.target(rank).started = false);
        Ok((ranks, window.exposure.is_dynamic()))
    }

    /// Tells a target that no more accesses follow. Call it once their buffers are free.
    pub fn signal_completion(&mut self, id: WinId, rank: i32) {
        self.signal(id, rank, Verb::Complete);
    }
}
