//! This rank's own failovers, for the `MPI_T` event `link_change` and the variable `link_changes`.

use std::sync::Mutex;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Instant;

use hawser_net::{Notice, PathEvent};

use crate::News;
use crate::runtime::Mpi;

#[derive(Clone, Copy)]
pub struct LinkChange {
    pub at: Instant,
    /// 0 when traffic leaves a path, 1 when it returns to one, and 2 when it finds none.
    pub kind: i32,
}

static SUBSCRIBERS: Mutex<Vec<Sender<LinkChange>>> = Mutex::new(Vec::new());

pub fn subscribe_to_link_changes() -> Receiver<LinkChange> {
    let (sender, receiver) = channel();
    SUBSCRIBERS.lock().expect("a panic ends the job").push(sender);
    receiver
}

/// Sends the link changes among `news` to every subscriber, and returns their number.
#[cold]
pub(crate) fn publish(news: &[News]) -> u64 {
    let mut count = 0;
    for item in news {
        let News::Own(Notice::Link { change, .. }) = item else { continue };
        let kind = match change {
            PathEvent::FailedBack { .. } => 1,
            PathEvent::Unreachable { .. } => 2,
            PathEvent::FailedOver { .. } => 0,
            PathEvent::Damaged { .. } => continue,
        };
        let change = LinkChange { at: Instant::now(), kind };
        SUBSCRIBERS
            .lock()
            .expect("a panic ends the job")
            .retain(|subscriber| subscriber.send(change).is_ok());
        count += 1;
    }
    count
}

impl Mpi {
    pub fn link_changes(&mut self) -> u64 {
        self.state().events.link_changes
    }
}
