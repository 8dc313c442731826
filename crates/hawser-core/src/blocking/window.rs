//! The one-sided calls that wait: accesses, flushes, fences, locks, and post and start.

use std::cell::Cell;
use std::sync::atomic::{Ordering, fence};
use std::time::Duration;

use hawser_proto::Result;

use super::{Blocking, Waiter};
use crate::rma::{FIRST_INSISTENCE, Started};
use crate::{Access, Collective, Group, LockKind, RequestId, Subject, WinId};

/// Tries at a lock in shared memory before joining its owner's queue, which is fair but needs the owner.
const LOCK_TRIES: u32 = 64;
const PERMIT_KEPT_WHILE_QUEUED: Duration = Duration::from_millis(100);

thread_local! {
    /// The exclusive locks that this thread has taken and not given up. With one, its permit cannot return anyway.
    static EXCLUSIVE_LOCKS: Cell<usize> = const { Cell::new(0) };
}

impl<W: Waiter> Blocking<W> {
    #[inline(always)]
    pub fn access(&mut self, access: &Access) -> Result<RequestId> {
        let mut offset = 0;
        loop {
            match self.wait_for(|mpi| mpi.rma().try_access(access, offset))? {
                Started::Request(request) => return Ok(request),
                Started::Long(long) => {
                    self.unlocked(|| long.perform(access));
                    return Ok(RequestId::COMPLETED);
                }
                Started::Partly(sent) => {
                    offset = sent;
                    self.await_slice(access)?;
                }
            }
        }
    }

    #[cold]
    fn await_slice(&mut self, access: &Access) -> Result<()> {
        self.settle(access.window, Some(access.rank), false).map(drop)
    }

    /// Waits for the accesses so far, and returns whether there were any to wait for.
    #[inline(always)]
    fn settle(&mut self, window: WinId, rank: Option<i32>, remotely: bool) -> Result<bool> {
        let Some(ticket) = self.rma().start_flush(window, rank, remotely)? else { return Ok(false) };
        self.wait_for(|mpi| Ok(mpi.rma().is_flushed(ticket)?.then_some(true)))
    }

    /// Returns once no access of this rank's uses its buffer any more, in whatever state the epoch is.
    pub fn await_buffers(&mut self, window: WinId) -> Result<()> {
        self.settle(window, None, false).map(drop)
    }

    #[inline(always)]
    fn synchronise(&mut self, window: WinId, rank: Option<i32>, remotely: bool) -> Result<()> {
        let waited = self.settle(window, rank, remotely)?;
        if self.rma().conclude_synchronisation(window)? && !waited {
            self.progress();
        }
        Ok(())
    }

    /// `None` is every rank.
    #[inline(always)]
    pub fn flush_window(&mut self, window: WinId, rank: Option<i32>, remotely: bool) -> Result<()> {
        self.rma().check_passive(window, rank)?;
        self.synchronise(window, rank, remotely)
    }

    /// `MPI_Win_sync`.
    pub fn order_memory(&mut self, window: WinId) -> Result<()> {
        if self.rma().conclude_synchronisation(window)? {
            self.progress();
        }
        // Pairs with the same fence in the other ranks' syncs and flushes.
        fence(Ordering::SeqCst);
        Ok(())
    }

    /// `opens` is false under `MPI_MODE_NOSUCCEED`.
    pub fn fence(&mut self, window: WinId, opens: bool) -> Result<()> {
        self.complete_everywhere(window, opens)?;
        self.rma().conclude_synchronisation(window).map(drop)
    }

    /// Returns once every rank's accesses are complete.
    fn complete_everywhere(&mut self, window: WinId, opens: bool) -> Result<()> {
        self.rma().mark_fence(window, opens)?;
        self.settle(window, None, true)?;
        let comm = self.rma().window_comm(window)?;
        self.collective(comm, Collective::Barrier)
    }

    /// Returns once no rank and no device will touch this rank's memory again. The window can then be removed.
    pub fn quiesce_window(&mut self, window: WinId) -> Result<()> {
        if self.tolerates_faults() {
            self.complete_among_survivors(window)?;
        } else {
            self.complete_everywhere(window, false)?;
        }
        self.await_return(window)
    }

    /// A barrier would end early after a death, while other survivors still need this rank's replies.
    fn complete_among_survivors(&mut self, window: WinId) -> Result<()> {
        // A call that has failed may have left its epoch open.
        if self.rma().check_intact(window).is_ok() {
            self.rma().mark_fence(window, false)?;
        }
        self.settle(window, None, true)?;
        let comm = self.rma().window_comm(window)?;
        self.agree_on_flag(comm, &mut 0).or_else(|error| if error.is_fault() { Ok(()) } else { Err(error) })
    }

    pub fn detach_memory(&mut self, window: WinId, base: *mut u8) -> Result<()> {
        self.rma().detach(window, base)?;
        self.await_return(window)
    }

    fn await_return(&mut self, window: WinId) -> Result<()> {
        let Some(ticket) = self.rma().start_reclaim(window)? else { return Ok(()) };
        self.transports().request_acks();
        self.wait_for(|mpi| Ok(mpi.rma().is_flushed(ticket)?.then_some(())))
    }

    /// `checked` is false under `MPI_MODE_NOCHECK`, here and below.
    pub fn lock_window(&mut self, window: WinId, rank: i32, kind: LockKind, checked: bool) -> Result<()> {
        self.rma().open_lock(window, rank, kind, checked)?;
        match kind {
            _ if !checked => Ok(()),
            LockKind::Shared => self.acquire(window, rank, kind, |_| Ok(())),
            LockKind::Exclusive => self
                .acquire_with_permit(window, rank)
                .map(|()| EXCLUSIVE_LOCKS.set(EXCLUSIVE_LOCKS.get() + 1)),
        }
        .inspect_err(|_| self.rma().abandon_lock(window, Some(rank)))
    }

    /// It keeps neither the permit nor the lock from others while it waits for the other one.
    fn acquire_with_permit(&mut self, window: WinId, rank: i32) -> Result<()> {
        let kind = LockKind::Exclusive;
        loop {
            self.await_permit(window, kind)?;
            let (mut has_permit, mut waits_since) = (true, None);
            self.acquire(window, rank, kind, |mpi| {
                // A lock that is free comes within a round trip, and the permit must outlast that.
                if has_permit
                    && mpi.rma().is_permit_recalled(window)?
                    && mpi.time_since(&mut waits_since) > PERMIT_KEPT_WHILE_QUEUED
                {
                    has_permit = false;
                    mpi.rma().leave_permit(window)?;
                }
                Ok(())
            })?;
            if has_permit || self.rma().try_claim_permit(window, kind)? {
                return Ok(());
            }
            self.rma().give_lock_back(window, rank)?;
        }
    }

    /// The first call sets `since`.
    fn time_since(&self, since: &mut Option<Duration>) -> Duration {
        let now = self.0.now();
        now - *since.get_or_insert(now)
    }

    /// `meanwhile` is called between polls while the rank is queued.
    fn acquire(
        &mut self,
        window: WinId,
        rank: i32,
        kind: LockKind,
        mut meanwhile: impl FnMut(&mut Self) -> Result<()>,
    ) -> Result<()> {
        for _ in 0..LOCK_TRIES {
            let taken = self.rma().try_lock(window, rank, kind)?;
            match taken {
                Some(true) => return Ok(()),
                Some(false) => self.progress(),
                None => break,
            }
        }
        self.rma().ask_for_lock(window, rank, kind)?;
        self.queue_for(Subject::Lock(window, rank), window, Some(rank), |mpi| {
            Ok(mpi.rma().holds_lock(window, rank)? || meanwhile(mpi).and(Ok(false))?)
        })
    }

    fn await_permit(&mut self, window: WinId, kind: LockKind) -> Result<()> {
        let mut since = None;
        let mut claim = |mpi: &mut Self, is_first_try: bool| {
            let waited = match EXCLUSIVE_LOCKS.get() {
                0 if is_first_try => Duration::ZERO,
                0 => mpi.time_since(&mut since),
                _ => Duration::MAX,
            };
            mpi.rma().claim_permit(window, kind, waited)
        };
        if !claim(self, true)? {
            self.wait_for(|mpi| {
                mpi.rma().check_intact(window)?;
                Ok(claim(mpi, false)?.then_some(()))
            })?;
        }
        if self.rma().has_permit(window)? {
            return Ok(());
        }
        self.queue_for(
            Subject::LockPermit { is_exclusive: kind == LockKind::Exclusive },
            window,
            None,
            |mpi| mpi.rma().has_permit(window),
        )
    }

    /// Waits for a rank's lock, or for `None` a permit, and insists ever more seldom.
    fn queue_for(
        &mut self,
        subject: Subject,
        window: WinId,
        rank: Option<i32>,
        mut is_served: impl FnMut(&mut Self) -> Result<bool>,
    ) -> Result<()> {
        let (since, mut patience) = (self.0.now(), FIRST_INSISTENCE);
        self.wait_on(subject, |mpi| {
            if let waited = mpi.0.now() - since
                && waited >= patience
                && !is_served(mpi)?
            {
                mpi.rma().insist(window, rank, waited);
                patience = 2 * waited;
            }
            Ok(is_served(mpi)?.then_some(()))
        })
    }

    pub fn lock_whole_window(&mut self, window: WinId, checked: bool) -> Result<()> {
        self.rma().open_lock_all(window, checked)?;
        if checked { self.await_permit(window, LockKind::Shared) } else { Ok(()) }
            .inspect_err(|_| self.rma().abandon_lock(window, None))
    }

    /// `None` ends the epoch of [`Self::lock_whole_window`].
    pub fn unlock_window(&mut self, window: WinId, rank: Option<i32>) -> Result<()> {
        let uses_permit = self.rma().close_lock(window, rank)?;
        if let Some(rank) = rank {
            EXCLUSIVE_LOCKS.set(EXCLUSIVE_LOCKS.get().saturating_sub(uses_permit.into()));
            self.wait_for(|mpi| Ok(mpi.rma().try_release(window, rank)?.then_some(())))?;
        }
        let outcome = self.synchronise(window, rank, true);
        if uses_permit { self.rma().leave_permit(window).and(outcome) } else { outcome }
    }

    pub fn start_epoch(&mut self, window: WinId, targets: &Group, checked: bool) -> Result<()> {
        let ranks = self.rma().open_start(window, targets)?;
        for rank in ranks.into_iter().filter(|_| checked) {
            self.wait_on(Subject::Post(window, rank), |mpi| {
                Ok(mpi.rma().take_post(window, rank)?.then_some(()))
            })?;
        }
        Ok(())
    }

    pub fn complete_epoch(&mut self, window: WinId) -> Result<()> {
        let (ranks, may_refuse) = self.rma().close_start(window)?;
        self.settle(window, None, may_refuse)?;
        ranks.into_iter().for_each(|rank| self.rma().signal_completion(window, rank));
        self.synchronise(window, None, false)
    }

    pub fn await_exposure(&mut self, window: WinId) -> Result<()> {
        self.wait_for(|mpi| Ok(mpi.rma().try_end_exposure(window)?.then_some(())))
    }

    pub fn test_exposure(&mut self, window: WinId) -> Result<bool> {
        Ok(self.test_for(|mpi| Ok(mpi.rma().try_end_exposure(window)?.then_some(())))?.is_some())
    }
}
