//! `mpirun`'s standard input, on its way to rank 0. The next piece is read only once the last was taken.

use std::time::{Duration, Instant};

use rustix::buffer::spare_capacity;
use rustix::io::Errno;
use rustix::stdio::stdin;

use crate::poller::Poller;

const PIECE_BYTES: usize = 64 << 10;
/// Nothing tells a running job that its shell has brought it to the foreground.
const FOREGROUND_CHECK: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Input {
    wanted: bool,
}

impl Input {
    pub fn want_more(&mut self) {
        self.wanted = true;
    }

    pub fn watch<Label>(&self, poller: &mut Poller<'_, Label>, label: Label) {
        match self.wanted {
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
        self.wanted = false;
        Some(piece)
    }
}

fn in_background() -> bool {
    rustix::termios::tcgetpgrp(stdin()).is_ok_and(|foreground| foreground != rustix::process::getpgrp())
}
