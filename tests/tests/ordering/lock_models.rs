use loom::cell::UnsafeCell;

use crate::biased_lock::{BiasedLock, Locked};
use crate::explore;

type Counter = UnsafeCell<u32>;

/// Loom fails the model if two of these are not ordered.
fn add(counter: Locked<Counter>) -> u32 {
    // SAFETY: the lock is held.
    counter.with_mut(|count| unsafe { count.replace(*count + 1) })
}

fn beside_the_owner(enter: fn(&'static BiasedLock<Counter>) -> Locked<Counter>) -> bool {
    let counter = &*Box::leak(Box::new(BiasedLock::new(Counter::new(0))));
    let lock = move || counter.lock().unwrap();
    lock().bias_to_this_thread();
    assert!(lock().is_biased() && !counter.is_wanted());
    let other = loom::thread::spawn(move || add(enter(counter)));
    add(lock());
    add(lock());
    other.join().unwrap();
    assert_eq!(add(lock()), 3);
    lock().is_biased()
}

#[test]
fn a_visitor_excludes_the_owner_and_gives_the_bias_back() {
    explore(|| assert!(beside_the_owner(BiasedLock::visit)));
}

#[test]
fn a_second_caller_excludes_the_owner_and_ends_the_bias() {
    explore(|| assert!(!beside_the_owner(|counter| counter.lock().unwrap())));
}
