//! The lock under real threads and the real `membarrier`.

use std::hint::black_box;

use hawser_sys::biased_lock::{BiasedLock, Locked};

fn add_slowly(mut counter: Locked<u64>) {
    let seen = black_box(*counter);
    (0..20).for_each(|step| _ = black_box(step));
    *counter = seen + 1;
}

#[test]
fn no_update_is_lost_to_a_visitor_or_when_the_bias_ends() {
    static COUNTER: BiasedLock<u64> = BiasedLock::new(0);
    let lock = || COUNTER.lock().unwrap();
    lock().bias_to_this_thread();
    let other = std::thread::spawn(move || {
        (0..2000).for_each(|_| add_slowly(COUNTER.visit()));
        (0..2000).for_each(|_| add_slowly(lock()));
    });
    (0..1_000_000).for_each(|_| add_slowly(lock()));
    other.join().unwrap();
    let counter = lock();
    assert_eq!((*counter, counter.is_biased()), (1_004_000, false));
}

#[test]
fn a_holder_cannot_lock_again_however_it_has_entered() {
    static LOCK: BiasedLock<()> = BiasedLock::new(());
    let is_refused = || LOCK.lock().is_none() && LOCK.enter_if_owner().is_none();
    for is_biased in [false, true] {
        let mut held = LOCK.lock().unwrap();
        assert!(held.is_biased() == is_biased && is_refused());
        assert!(held.unlocked(|| LOCK.lock().is_some()));
        held.bias_to_this_thread();
    }
    let _visit = LOCK.visit();
    assert!(is_refused());
}
