//! A lock for a few instructions' work in memory that processes share, which outlives a holder that dies.

use std::sync::atomic::{AtomicU64, Ordering};

use hawser_net::shm::Doorbell;

/// Spins after which the holder is taken to have lost its CPU.
const PATIENT_SPINS: u32 = 200;
/// Spins between two looks at whether it still lives.
const SPINS_PER_CHECK: u32 = 1024;
/// A holder that is never checked on, since its death ends the job.
const ANONYMOUS: u64 = 1;

/// What this process leaves in a lock that it holds. Relaxed: it is set before the process has a window.
static OWN_MARK: AtomicU64 = AtomicU64::new(ANONYMOUS);

/// Lets other processes take a lock from this one, once the doorbell of that number is gone.
pub(crate) fn hold_locks_as(doorbell: u64) {
    OWN_MARK.store(doorbell, Ordering::Relaxed);
}

/// It is free when zeroed.
#[derive(Default)]
#[repr(transparent)]
pub(super) struct SpinLock(AtomicU64);

impl SpinLock {
    #[inline(always)]
    pub fn during<T>(&self, work: impl FnOnce() -> T) -> T {
        if !self.take_from(0) {
            self.await_turn();
        }
        let outcome = work();
        self.0.store(0, Ordering::Release);
        outcome
    }

    #[inline(always)]
    fn take_from(&self, holder: u64) -> bool {
        // Acquire pairs with the release in `during`, in any process.
        let mark = OWN_MARK.load(Ordering::Relaxed);
        self.0.compare_exchange(holder, mark, Ordering::Acquire, Ordering::Relaxed).is_ok()
    }

    #[cold]
    fn await_turn(&self) {
        let mut spins = 0u32;
        loop {
            spins = spins.wrapping_add(1);
            let holder = self.0.load(Ordering::Relaxed);
            let is_dead = holder > ANONYMOUS
                && spins.is_multiple_of(SPINS_PER_CHECK)
                && !Doorbell::exists(Doorbell::name_of(holder).as_bytes());
            if (holder == 0 || is_dead) && self.take_from(holder) {
                return;
            }
            if spins < PATIENT_SPINS { std::hint::spin_loop() } else { std::thread::yield_now() }
        }
    }
}

#[test]
fn a_lock_passes_on_once_its_holder_is_gone_and_not_before() {
    use std::sync::mpsc::channel;
    use std::time::Duration;

    let number = u64::from_ne_bytes(hawser_sys::random::random_bytes().unwrap());
    let (holder, lock, (taken, is_taken)) =
        (Doorbell::open(number).unwrap(), SpinLock(number.into()), channel());
    std::thread::spawn(move || lock.during(|| taken.send(())));
    assert!(is_taken.recv_timeout(Duration::from_millis(100)).is_err());
    drop(holder);
    is_taken.recv_timeout(Duration::from_secs(60)).unwrap();
}
