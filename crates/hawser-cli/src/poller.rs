//! One call of `poll`, over descriptors that each carry a label.
//!
//! The set is built anew for each call, so a descriptor can be closed or paused with nothing to deregister. Unlike
//! epoll, `poll` also takes regular files, which standard input may be.

use std::os::fd::BorrowedFd;
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Resource, Rlimit};

pub struct Poller<'fd, Label> {
    fds: Vec<PollFd<'fd>>,
    labels: Vec<Label>,
    deadline: Option<Instant>,
}

impl<'fd, Label> Poller<'fd, Label> {
    pub fn new() -> Self {
        Poller { fds: Vec::new(), labels: Vec::new(), deadline: None }
    }

    pub fn readable(&mut self, fd: BorrowedFd<'fd>, label: Label) {
        self.fds.push(PollFd::from_borrowed_fd(fd, PollFlags::IN));
        self.labels.push(label);
    }

    pub fn writable(&mut self, fd: BorrowedFd<'fd>, label: Label) {
        self.fds.push(PollFd::from_borrowed_fd(fd, PollFlags::OUT));
        self.labels.push(label);
    }

    /// Ends the wait at `deadline` at the latest.
    pub fn until(&mut self, deadline: Option<Instant>) {
        self.deadline = self.deadline.into_iter().chain(deadline).min();
    }

    /// The labels of the descriptors that are ready or closed, in the order in which they were added.
    /// Neighbours that share a label yield it once.
    pub fn wait(mut self) -> std::io::Result<Vec<Label>>
    where
        Label: PartialEq,
    {
        let left = self.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let timeout = left.and_then(|left| Timespec::try_from(left).ok());
        rustix::io::retry_on_intr(|| poll(&mut self.fds, timeout.as_ref()))?;
        let labelled = self.fds.iter().zip(self.labels);
        let mut ready =
            Vec::from_iter(labelled.filter(|(fd, _)| !fd.revents().is_empty()).map(|(_, label)| label));
        ready.dedup();
        Ok(ready)
    }
}

/// Lets this process open as many descriptors as it may. Returns the limit as it was.
pub fn raise_descriptor_limit() -> Rlimit {
    hawser_sys::limits::raise(Resource::Nofile, u64::MAX)
}

pub fn is_due(deadline: Option<Instant>) -> bool {
    deadline.is_some_and(|deadline| deadline <= Instant::now())
}
