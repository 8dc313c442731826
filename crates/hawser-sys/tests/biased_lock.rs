//! The lock under real threads and the real `membarrier`.

use std::hint::black_box;
use std::sync::Barrier;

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
    assert_eq!(*lock(), 1_004_000);
}

#[test]
fn the_bias_ends_with_a_second_user_and_returns_unless_that_one_is_still_waiting() {
    static LOCK: BiasedLock<()> = BiasedLock::new(());
    let is_biased_after = |entries| (0..entries).fold(false, |_, _| LOCK.lock().unwrap().is_biased());
    LOCK.lock().unwrap().bias_to_this_thread();
    let (has_locked, may_leave) = (Barrier::new(2), Barrier::new(2));
    let biases = std::thread::scope(|scope| {
        scope.spawn(|| LOCK.lock().unwrap().unlocked(|| [&has_locked, &may_leave].map(Barrier::wait)));
        has_locked.wait();
        let biases = [is_biased_after(1), is_biased_after(5000)];
        may_leave.wait();
        biases
    });
    assert_eq!((biases, is_biased_after(10), is_biased_after(2000)), ([false; 2], false, true));
}

#[test]
fn no_second_thread_gets_the_bias() {
    static LOCK: BiasedLock<()> = BiasedLock::new(());
    LOCK.lock().unwrap().bias_to_this_thread();
    let other = std::thread::spawn(|| {
        LOCK.lock().unwrap().bias_to_this_thread();
        (0..5000).any(|_| LOCK.lock().unwrap().is_biased())
    });
    assert!(!other.join().unwrap());
}

#[test]
fn no_update_is_lost_while_the_bias_comes_and_goes() {
    static COUNTER: BiasedLock<u64> = BiasedLock::new(0);
    COUNTER.lock().unwrap().bias_to_this_thread();
    let add_in_bursts = || {
        for _ in 0..100 {
            (0..3000).for_each(|_| add_slowly(COUNTER.lock().unwrap()));
            std::thread::yield_now();
        }
    };
    std::thread::scope(|scope| {
        (0..2).for_each(|_| _ = scope.spawn(add_in_bursts));
        add_in_bursts();
    });
    assert_eq!(*COUNTER.lock().unwrap(), 900_000);
}

#[test]
fn a_holder_cannot_lock_again_however_it_has_entered() {
    static LOCK: BiasedLock<()> = BiasedLock::new(());
    let is_refused = || LOCK.lock().is_none() && LOCK.lock_if_owner().is_none();
    for is_biased in [false, true] {
        let mut held = LOCK.lock().unwrap();
        assert!(held.is_biased() == is_biased && is_refused());
        assert!(held.unlocked(|| LOCK.lock().is_some()));
        held.bias_to_this_thread();
    }
    let _visit = LOCK.visit();
    assert!(is_refused());
}
