//! The one-sided calls that wait: accesses, flushes, fences, locks, and post and start.

use std::cell::Cell;
use std::sync::atomic::{Ordering, fence};
use std::time::{Duration, Instant};

use hawser_proto::Result;

use super::Mpi;
use crate::engine::FIRST_INSISTENCE;
use crate::{Access, Collective, Engine, Group, LockKind, RequestId, Subject, WinId};

/// Tries at a lock in shared memory before joining its owner's queue, which is fair but needs the owner.
const LOCK_TRIES: u32 = 64;
const PASS_KEPT_WHILE_QUEUED: Duration = Duration::from_millis(100);

thread_local! {
    /// The exclusive locks that this thread has taken and not given up. With one, its pass cannot return anyway.
    static EXCLUSIVE_LOCKS: Cell<usize> = const { Cell::new(0) };
}

impl Mpi {
    #[inline(always)]
    pub fn access(&mut self, access: &Access) -> Result<RequestId> {
        self.wait_for(|engine| engine.try_access(access))
    }

    /// See [`crate::Engine::start_flush`].
    #[inline(always)]
    fn settle(&mut self, window: WinId, rank: Option<i32>, remotely: bool) -> Result<bool> {
        let Some(ticket) = self.start_flush(window, rank, remotely)? else { return Ok(false) };
        self.wait_for(|engine| Ok(engine.is_flushed(ticket)?.then_some(true)))
    }

    #[inline(always)]
    fn synchronise(&mut self, window: WinId, rank: Option<i32>, remotely: bool) -> Result<()> {
        let waited = self.settle(window, rank, remotely)?;
        if self.conclude_synchronisation(window)? && !waited {
            self.progress();
        }
        Ok(())
    }

    /// `None` is every rank.
    #[inline(always)]
    pub fn flush_window(&mut self, window: WinId, rank: Option<i32>, remotely: bool) -> Result<()> {
        self.check_passive(window, rank)?;
        self.synchronise(window, rank, remotely)
    }

    /// `MPI_Win_sync`.
    pub fn order_memory(&mut self, window: WinId) -> Result<()> {
        if self.conclude_synchronisation(window)? {
            self.progress();
        }
        // Pairs with the same fence in the other ranks' syncs and flushes.
        fence(Ordering::SeqCst);
        Ok(())
    }

    /// `opens` is false under `MPI_MODE_NOSUCCEED`.
    pub fn fence(&mut self, window: WinId, opens: bool) -> Result<()> {
        self.meet(window, opens)?;
        self.conclude_synchronisation(window).map(drop)
    }

    /// Returns once every rank's accesses are complete.
    fn meet(&mut self, window: WinId, opens: bool) -> Result<()> {
        self.mark_fence(window, opens)?;
        self.settle(window, None, true)?;
        let comm = self.window_comm(window)?;
        self.collective(comm, Collective::Barrier)
    }

    /// Returns once no rank and no device will touch this rank's memory again. The window can then be removed.
    pub fn quiesce_window(&mut self, window: WinId) -> Result<()> {
        self.meet(window, false)?;
        self.await_return(window)
    }

    pub fn detach_memory(&mut self, window: WinId, base: *mut u8) -> Result<()> {
        self.detach(window, base)?;
        self.await_return(window)
    }

    fn await_return(&mut self, window: WinId) -> Result<()> {
        let Some(ticket) = self.start_reclaim(window)? else { return Ok(()) };
        if let Some(network) = self.network() {
            network.request_acks();
        }
        self.wait_for(|engine| Ok(engine.is_flushed(ticket)?.then_some(())))
    }

    /// `checked` is false under `MPI_MODE_NOCHECK`, here and below.
    pub fn lock_window(&mut self, window: WinId, rank: i32, kind: LockKind, checked: bool) -> Result<()> {
        self.open_lock(window, rank, kind, checked)?;
        match kind {
            _ if !checked => Ok(()),
            LockKind::Shared => self.acquire(window, rank, kind, |_| Ok(())),
            LockKind::Exclusive => {
                self.acquire_with_pass(window, rank).map(|()| EXCLUSIVE_LOCKS.set(EXCLUSIVE_LOCKS.get() + 1))
            }
        }
    }

    /// It keeps neither the pass nor the lock from others while it waits for the other one.
    fn acquire_with_pass(&mut self, window: WinId, rank: i32) -> Result<()> {
        let kind = LockKind::Exclusive;
        loop {
            self.pass_gate(window, kind)?;
            let (mut has_pass, mut waits_since) = (true, None);
            self.acquire(window, rank, kind, |engine| {
                // A lock that is free comes within a round trip, and the pass must outlast that.
                if has_pass
                    && engine.is_pass_recalled(window)?
                    && waits_since.get_or_insert_with(Instant::now).elapsed() > PASS_KEPT_WHILE_QUEUED
                {
                    has_pass = false;
                    engine.leave_pass(window)?;
                }
                Ok(())
            })?;
            if has_pass || self.try_claim_pass(window, kind)? {
                return Ok(());
            }
            self.give_lock_back(window, rank)?;
        }
    }

    /// `meanwhile` is called between polls while the rank is queued.
    fn acquire(
        &mut self,
        window: WinId,
        rank: i32,
        kind: LockKind,
        mut meanwhile: impl FnMut(&mut Engine) -> Result<()>,
    ) -> Result<()> {
        for _ in 0..LOCK_TRIES {
            match self.try_lock(window, rank, kind)? {
                Some(true) => return Ok(()),
                Some(false) => self.progress(),
                None => break,
            }
        }
        self.ask_for_lock(window, rank, kind)?;
        self.queue_for(Subject::Lock(window, rank), window, Some(rank), |engine| {
            Ok(engine.holds_lock(window, rank)? || meanwhile(engine).and(Ok(false))?)
        })
    }

    fn pass_gate(&mut self, window: WinId, kind: LockKind) -> Result<()> {
        let mut since = None;
        let mut waited = || match EXCLUSIVE_LOCKS.get() {
            0 => since.get_or_insert_with(Instant::now).elapsed(),
            _ => Duration::MAX,
        };
        self.wait_for(|engine| Ok(engine.claim_pass(window, kind, &mut waited)?.then_some(())))?;
        if self.has_pass(window)? {
            return Ok(());
        }
        self.queue_for(Subject::Pass(kind), window, None, |engine| engine.has_pass(window))
    }

    /// Waits for a rank's lock, or for `None` at the gate, and insists ever more seldom.
    fn queue_for(
        &mut self,
        subject: Subject,
        window: WinId,
        rank: Option<i32>,
        mut is_served: impl FnMut(&mut Engine) -> Result<bool>,
    ) -> Result<()> {
        let (since, mut patience) = (Instant::now(), FIRST_INSISTENCE);
        self.wait_on(subject, |engine| {
            if let waited = since.elapsed()
                && waited >= patience
                && !is_served(engine)?
            {
                engine.insist(window, rank, waited);
                patience = 2 * waited;
            }
            Ok(is_served(engine)?.then_some(()))
        })
    }

    pub fn lock_whole_window(&mut self, window: WinId, checked: bool) -> Result<()> {
        self.open_lock_all(window, checked)?;
        if checked { self.pass_gate(window, LockKind::Shared) } else { Ok(()) }
    }

    /// `None` ends the epoch of [`Self::lock_whole_window`].
    pub fn unlock_window(&mut self, window: WinId, rank: Option<i32>) -> Result<()> {
        let uses_pass = self.close_lock(window, rank)?;
        if let Some(rank) = rank {
            EXCLUSIVE_LOCKS.set(EXCLUSIVE_LOCKS.get().saturating_sub(uses_pass.into()));
            self.wait_for(|engine| Ok(engine.try_release(window, rank)?.then_some(())))?;
        }
        let outcome = self.synchronise(window, rank, true);
        if uses_pass { self.leave_pass(window).and(outcome) } else { outcome }
    }

    pub fn start_epoch(&mut self, window: WinId, targets: &Group, checked: bool) -> Result<()> {
        for rank in self.open_start(window, targets)?.into_iter().filter(|_| checked) {
            self.wait_on(Subject::Post(window, rank), |engine| {
                Ok(engine.take_post(window, rank)?.then_some(()))
            })?;
        }
        Ok(())
    }

    pub fn complete_epoch(&mut self, window: WinId) -> Result<()> {
        let (ranks, may_refuse) = self.close_start(window)?;
        self.settle(window, None, may_refuse)?;
        ranks.into_iter().for_each(|rank| self.signal_completion(window, rank));
        self.synchronise(window, None, false)
    }

    pub fn await_exposure(&mut self, window: WinId) -> Result<()> {
        self.wait_for(|engine| Ok(engine.try_end_exposure(window)?.then_some(())))
    }

    pub fn test_exposure(&mut self, window: WinId) -> Result<bool> {
        Ok(self.test_for(|engine| Ok(engine.try_end_exposure(window)?.then_some(())))?.is_some())
    }
}
