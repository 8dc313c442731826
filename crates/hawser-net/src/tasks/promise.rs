//! One value, on its way from any thread to a task or to another thread.

use std::pin::Pin;
use std::sync::{Arc, Condvar, Mutex};
use std::task::{Context, Poll, Waker};

use super::locked;

struct Slot<T> {
    value: Option<T>,
    is_settled: bool,
    waker: Option<Waker>,
}

type Shared<T> = Arc<(Mutex<Slot<T>>, Condvar)>;

/// Dropping it breaks the promise.
pub(crate) struct Keeper<T>(Shared<T>);

/// Gives `None` if it is broken.
pub(crate) struct Promise<T>(Shared<T>);

pub(crate) fn promise<T>() -> (Keeper<T>, Promise<T>) {
    let shared = Arc::new((Mutex::new(Slot { value: None, is_settled: false, waker: None }), Condvar::new()));
    (Keeper(Arc::clone(&shared)), Promise(shared))
}

impl<T> Keeper<T> {
    pub fn keep(self, value: T) {
        locked(&self.0.0).value = Some(value);
    }

    pub fn is_awaited(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }
}

impl<T> Drop for Keeper<T> {
    fn drop(&mut self) {
        let mut slot = locked(&self.0.0);
        slot.is_settled = true;
        slot.waker.take().into_iter().for_each(Waker::wake);
        self.0.1.notify_one();
    }
}

impl<T> Promise<T> {
    /// Blocks, so it is not for tasks.
    pub fn wait(self) -> Option<T> {
        let settled = self.0.1.wait_while(locked(&self.0.0), |slot| !slot.is_settled);
        settled.expect("no thread panics with the lock").value.take()
    }
}

impl<T> Future for Promise<T> {
    type Output = Option<T>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<T>> {
        let mut slot = locked(&self.0.0);
        if slot.is_settled {
            return Poll::Ready(slot.value.take());
        }
        slot.waker = Some(context.waker().clone());
        Poll::Pending
    }
}
