//! `mpirun`'s standard input, on its way to the ranks that read it. The next piece is read only once the last was
//! taken.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use rustix::buffer::spare_capacity;
use rustix::io::Errno;
use rustix::stdio::stdin;

use crate::poller::Poller;

const PIECE_BYTES: usize = 64 << 10;
/// No signal says that the shell has brought us to the foreground, so we check this often.
const FOREGROUND_CHECK: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Input {
    /// Those that have a rank which still reads.
    pub hosts: BTreeSet<usize>,
    /// Those of them that have yet to take the last piece.
    behind: BTreeSet<usize>,
}

impl Input {
    pub fn taken(&mut self, host: usize, wants_more: bool) {
        self.behind.remove(&host);
        if !wants_more {
            self.hosts.remove(&host);
        }
    }

    pub fn watch<Label>(&self, poller: &mut Poller<'_, Label>, label: Label) {
        match self.behind.is_empty() && !self.hosts.is_empty() {
            true if in_background() => poller.until(Some(Instant::now() + FOREGROUND_CHECK)),
            true => poller.readable(stdin(), label),
            false => {}
        }
    }

    /// The next piece, which is empty at the end.
    pub fn read(&mut self) -> Option<Vec<u8>> {
        let mut piece = Vec::with_capacity(PIECE_BYTES);
        // Reading the terminal from the background would stop us.
        if in_background() || rustix::io::read(stdin(), spare_capacity(&mut piece)) == Err(Errno::AGAIN) {
            return None;
        }
        self.behind = self.hosts.clone();
        Some(piece)
    }
}

fn in_background() -> bool {
    rustix::termios::tcgetpgrp(stdin()).is_ok_and(|foreground| foreground != rustix::process::getpgrp())
}
