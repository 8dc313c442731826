//! A lock that one thread takes with plain stores, while every other thread pays a `membarrier`.
//!
//! The owner raises `inside` and then looks at `open_to`; anyone else clears `open_to` and then looks at
//! `inside`. The barrier that this needs on both sides is forced on the owner by the other thread.
//!
//! Another user ends the bias, and the owner gets it back once it has had the lock to itself for long enough. No other
//! thread ever gets it: an owner that has just seen `open_to` may still write `inside`, however late.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::PoisonError;
use std::sync::atomic::Ordering;

use crate::lock_parts::{
    AtomicUsize, Backoff, Mutex, MutexGuard, allow_heavy_fences, heavy_fence, light_fence, this_thread,
    yield_now,
};
use crate::sanitizer;

const NOBODY: usize = 0;
/// Taking the bias away costs about as much as a hundred entries, so giving it after this many never loses much.
const ENTRIES_TO_EARN_BIAS: u32 = 1024;

/// Who has used the lock lately.
struct Usage {
    /// The one thread that may have the bias. It is nobody until one asks, and where the kernel lacks the fence.
    owner: usize,
    /// The last to take the mutex, visitors aside, and how often in a row.
    last_user: usize,
    streak: u32,
    /// The threads inside [`Locked::unlocked`]. One of them may be asleep, and count on being woken.
    away: usize,
}

pub struct BiasedLock<T> {
    /// The thread that may enter without the mutex. Written only with the mutex held.
    open_to: AtomicUsize,
    /// The thread that asked for the bias, until another locks. Written only with the mutex held.
    only_user: AtomicUsize,
    /// The owner, while it holds the lock without the mutex. Written only by it.
    inside: AtomicUsize,
    /// The thread that holds the mutex. Others learn from it only that they do not, so it needs no ordering.
    holder: AtomicUsize,
    /// How many threads other than visitors are about to have the mutex. It is only a hint.
    waiters: AtomicUsize,
    mutex: Mutex<()>,
    backoff: Backoff,
    /// The mutex's guard and the bias to restore, kept here so that a [`Locked`] fits in registers.
    slow_entry: UnsafeCell<Option<(MutexGuard<'static, ()>, usize)>>,
    usage: UnsafeCell<Usage>,
    value: UnsafeCell<T>,
}

// SAFETY: the cells are reached only by the thread that holds the lock.
unsafe impl<T: Send> Sync for BiasedLock<T> {}

pub struct Locked<T: 'static> {
    lock: &'static BiasedLock<T>,
    biased: bool,
    stays_on_thread: PhantomData<*const ()>,
}

impl<T> BiasedLock<T> {
    /// An ordinary lock, until a holder calls [`Locked::bias_to_this_thread`].
    pub const fn new(value: T) -> Self {
        Self {
            open_to: AtomicUsize::new(NOBODY),
            only_user: AtomicUsize::new(NOBODY),
            inside: AtomicUsize::new(NOBODY),
            holder: AtomicUsize::new(NOBODY),
            waiters: AtomicUsize::new(0),
            mutex: Mutex::new(()),
            backoff: Backoff::new(),
            slow_entry: UnsafeCell::new(None),
            usage: UnsafeCell::new(Usage { owner: NOBODY, last_user: NOBODY, streak: 0, away: 0 }),
            value: UnsafeCell::new(value),
        }
    }

    /// Locks, unless this thread holds the lock already.
    #[inline(always)]
    pub fn lock(&'static self) -> Option<Locked<T>> {
        self.lock_if_owner().or_else(|| self.enter_slowly(false))
    }

    /// Locks, if that takes only plain stores.
    #[inline(always)]
    pub fn lock_if_owner(&'static self) -> Option<Locked<T>> {
        let me = this_thread();
        if self.open_to.load(Ordering::Relaxed) != me || self.inside.load(Ordering::Relaxed) != NOBODY {
            return None;
        }
        self.inside.store(me, Ordering::Relaxed);
        let entered = Locked { lock: self, biased: true, stays_on_thread: PhantomData };
        light_fence();
        // Acquire pairs with the release in `leave_slowly`.
        (self.open_to.load(Ordering::Acquire) == me).then_some(entered)
    }

    /// Locks, and gives the owner its bias back afterwards. Panics if this thread holds the lock already.
    pub fn visit(&'static self) -> Locked<T> {
        self.enter_slowly(true).expect("a visitor locks once")
    }

    /// Whether a visitor is keeping another thread waiting.
    pub fn is_wanted(&self) -> bool {
        self.waiters.load(Ordering::Relaxed) > 0
    }

    /// Makes it an ordinary lock that nobody holds, in the child of a `fork`.
    ///
    /// # Safety
    /// The process has no other thread.
    pub unsafe fn reset(&self) {
        self.open_to.store(NOBODY, Ordering::Relaxed);
        [&self.inside, &self.holder, &self.waiters]
            .iter()
            .for_each(|word| word.store(NOBODY, Ordering::Relaxed));
        // SAFETY: nobody else can reach these, and all of the mutex's state is in cells. The old guard is not dropped.
        unsafe {
            (&raw const self.mutex).cast_mut().write(Mutex::new(()));
            self.slow_entry.get().write(None);
            (*self.usage.get()).owner = NOBODY;
        }
    }

    #[cold]
    fn enter_slowly(&'static self, visiting: bool) -> Option<Locked<T>> {
        let me = this_thread();
        if self.inside.load(Ordering::Relaxed) == me || self.holder.load(Ordering::Relaxed) == me {
            return None;
        }
        let held = self.mutex.try_lock().unwrap_or_else(|_| {
            self.waiters.fetch_add(usize::from(!visiting), Ordering::Relaxed);
            if !visiting {
                self.backoff.await_end_of_burst();
            }
            let held = self.mutex.lock().unwrap_or_else(PoisonError::into_inner);
            self.waiters.fetch_sub(usize::from(!visiting), Ordering::Relaxed);
            held
        });
        self.holder.store(me, Ordering::Relaxed);
        self.backoff.note_entry();
        sanitizer::note_lock(self, true);
        let owner = self.open_to.load(Ordering::Relaxed);
        // The owner too, so that it cannot enter a second time without the mutex.
        self.open_to.store(NOBODY, Ordering::Relaxed);
        let foreign = owner != NOBODY && owner != me;
        if foreign {
            heavy_fence();
            // Acquire pairs with the release in `drop`.
            while self.inside.load(Ordering::Acquire) != NOBODY {
                yield_now();
            }
        }
        if !visiting && self.only_user.load(Ordering::Relaxed) != me {
            self.only_user.store(NOBODY, Ordering::Relaxed);
        }
        // SAFETY: the lock is held.
        let usage = unsafe { &mut *self.usage.get() };
        if !visiting {
            usage.streak = if foreign || usage.last_user != me { 0 } else { usage.streak.saturating_add(1) };
            usage.last_user = me;
        }
        let restore = match visiting {
            false if foreign => NOBODY,
            false if usage.owner == me && usage.streak >= ENTRIES_TO_EARN_BIAS && usage.away == 0 => me,
            _ => owner,
        };
        // SAFETY: the mutex is held.
        unsafe { *self.slow_entry.get() = Some((held, restore)) };
        Some(Locked { lock: self, biased: false, stays_on_thread: PhantomData })
    }

    #[cold]
    fn leave_slowly(&self) {
        // SAFETY: called once by the thread that filled the cell, which still holds the mutex.
        if let Some((_held, owner)) = unsafe { (*self.slow_entry.get()).take() } {
            sanitizer::note_lock(self, false);
            self.holder.store(NOBODY, Ordering::Relaxed);
            self.open_to.store(owner, Ordering::Release);
        }
    }
}

impl<T> Locked<T> {
    /// False when other threads may be using the lock too.
    #[inline(always)]
    pub fn is_biased(&self) -> bool {
        self.biased
    }

    /// Whether only the thread that asked for the bias has locked since, visitors aside. Unlike
    /// [`Self::is_biased`], it is also true after a wait for a visitor, and where the bias was refused.
    pub fn has_one_user(&self) -> bool {
        self.lock.only_user.load(Ordering::Relaxed) != NOBODY
    }

    /// Takes effect on release, for the first thread that asks. Where `membarrier` is refused (before Linux 4.14, say), the lock stays ordinary.
    ///
    /// Registration takes milliseconds once the process has a second thread, so call this early.
    pub fn bias_to_this_thread(&mut self) {
        self.lock.only_user.store(this_thread(), Ordering::Relaxed);
        if self.usage().owner == NOBODY && !sanitizer::is_present() && allow_heavy_fences() {
            // SAFETY: with no owner yet, this guard holds the mutex.
            if let Some((_, owner)) = unsafe { &mut *self.lock.slow_entry.get() } {
                *owner = this_thread();
            }
            self.usage().owner = this_thread();
        }
    }

    #[inline(always)]
    fn is_wanted(&self) -> bool {
        if self.biased { self.lock.open_to.load(Ordering::Relaxed) == NOBODY } else { self.lock.is_wanted() }
    }

    /// Releases the lock for a moment, if another thread wants it.
    #[inline(always)]
    pub fn let_others_in(&mut self) {
        if self.is_wanted() {
            self.unlocked(yield_now);
        }
    }

    /// Runs `work` with the lock released.
    #[inline(always)]
    pub fn unlocked<R>(&mut self, work: impl FnOnce() -> R) -> R {
        /// Locks again even if `work` unwinds, so that the guard is never dropped while released.
        struct Relock<'a, T: 'static>(&'a mut Locked<T>);
        impl<T> Drop for Relock<'_, T> {
            #[inline(always)]
            fn drop(&mut self) {
                let again = self.0.lock.lock().expect("the lock was released below");
                self.0.biased = again.biased;
                std::mem::forget(again);
                self.0.usage().away -= 1;
            }
        }
        self.usage().away += 1;
        if !self.biased && self.lock.is_wanted() {
            self.lock.backoff.invite();
        }
        self.release();
        let _relock = Relock(self);
        work()
    }

    #[inline(always)]
    fn usage(&mut self) -> &mut Usage {
        // SAFETY: this guard is the only holder.
        unsafe { &mut *self.lock.usage.get() }
    }

    #[inline(always)]
    fn release(&mut self) {
        if self.biased {
            self.lock.inside.store(NOBODY, Ordering::Release);
        } else {
            self.lock.leave_slowly();
        }
    }
}

impl<T> Drop for Locked<T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.release();
    }
}

impl<T> Deref for Locked<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: this guard is the only holder.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for Locked<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this guard is the only holder.
        unsafe { &mut *self.lock.value.get() }
    }
}
