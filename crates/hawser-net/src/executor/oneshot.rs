//! A channel for one value, from any thread to a task or to another thread.

use std::pin::Pin;
use std::sync::{Arc, Condvar, Mutex};
use std::task::{Context, Poll, Waker};

use super::locked;

struct Slot<T> {
    value: Option<T>,
    is_closed: bool,
    waker: Option<Waker>,
}

type Shared<T> = Arc<(Mutex<Slot<T>>, Condvar)>;

/// Dropping it without sending wakes the receiver too.
pub(crate) struct Sender<T>(Shared<T>);

/// Gives `None` if the sender was dropped without sending.
pub(crate) struct Receiver<T>(Shared<T>);

pub(crate) fn oneshot<T>() -> (Sender<T>, Receiver<T>) {
    let shared = Arc::new((Mutex::new(Slot { value: None, is_closed: false, waker: None }), Condvar::new()));
    (Sender(Arc::clone(&shared)), Receiver(shared))
}

impl<T> Sender<T> {
    pub fn send(self, value: T) {
        locked(&self.0.0).value = Some(value);
    }

    pub fn has_receiver(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }
}

impl<T> Drop for Sender<T> {
    fn drop(&mut self) {
        let mut slot = locked(&self.0.0);
        slot.is_closed = true;
        slot.waker.take().into_iter().for_each(Waker::wake);
        self.0.1.notify_one();
    }
}

impl<T> Receiver<T> {
    /// Blocks, so it is not for tasks.
    pub fn wait(self) -> Option<T> {
        let settled = self.0.1.wait_while(locked(&self.0.0), |slot| !slot.is_closed);
        settled.expect("no thread panics with the lock").value.take()
    }
}

impl<T> Future for Receiver<T> {
    type Output = Option<T>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<T>> {
        let mut slot = locked(&self.0.0);
        if slot.is_closed {
            return Poll::Ready(slot.value.take());
        }
        slot.waker = Some(context.waker().clone());
        Poll::Pending
    }
}
