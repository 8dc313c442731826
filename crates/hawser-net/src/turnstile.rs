//! A limit on how many of a host's ranks set up queue pairs on one adapter at a time.
//!
//! An adapter's firmware serves one queue of commands. Filling that queue makes no connection come sooner, and delays
//! the registrations of ranks that have data to move. So ranks wait here instead, in the order of their coming.
//!
//! The limit is only advice, and no memory is handed over by it, so every access is relaxed.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crate::executor::sleep;

const AT_ONCE: u32 = 4;
/// If nobody has finished for this long, one who is ahead is taken to be stopped or dead.
const STUCK_AFTER: Duration = Duration::from_secs(1);
/// How long a waiter sleeps for each that is ahead of it: less than any set-up takes.
const PAUSE_FOR_EACH: Duration = Duration::from_micros(50);

/// It lies in the host's segment, and is all zeroes at first.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Turnstile {
    come: AtomicU32,
    gone: AtomicU32,
}

/// Dropping it lets the next rank in.
pub(crate) struct Pass<'a>(&'a Turnstile);

impl Turnstile {
    pub async fn enter(&self) -> Pass<'_> {
        let (ticket, pass) = (self.come.fetch_add(1, Relaxed), Pass(self));
        let (mut seen, mut since) = (self.gone.load(Relaxed), Instant::now());
        while let Ok(ahead @ AT_ONCE..) = u32::try_from(ticket.wrapping_sub(seen) as i32) {
            sleep(PAUSE_FOR_EACH * ahead).await;
            if since.elapsed() >= STUCK_AFTER {
                _ = self.gone.compare_exchange(seen, seen.wrapping_add(1), Relaxed, Relaxed);
            }
            if std::mem::replace(&mut seen, self.gone.load(Relaxed)) != seen {
                since = Instant::now();
            }
        }
        pass
    }
}

impl Drop for Pass<'_> {
    fn drop(&mut self) {
        // One who was taken for dead has been counted already, and must not widen the limit for good.
        let Turnstile { come, gone } = self.0;
        _ = gone.fetch_update(Relaxed, Relaxed, |gone| {
            (gone != come.load(Relaxed)).then(|| gone.wrapping_add(1))
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::executor::{any, block_on, timeout};

    #[test]
    fn no_more_than_the_limit_are_inside_at_once() {
        block_on(async {
            let (turnstile, inside, most) = (Turnstile::default(), AtomicU32::new(0), AtomicU32::new(0));
            let visits = Vec::from_iter((0..20).map(|_| async {
                let _pass = turnstile.enter().await;
                most.fetch_max(inside.fetch_add(1, Relaxed) + 1, Relaxed);
                sleep(Duration::from_millis(2)).await;
                inside.fetch_sub(1, Relaxed) == 0
            }));
            any(visits).await;
            assert_eq!(most.into_inner(), AT_ONCE);
        });
    }

    #[test]
    fn stopped_ranks_hold_up_the_others_once_and_leave_the_limit_as_it_was() {
        block_on(async {
            let (turnstile, mut stopped) = (Turnstile::default(), Vec::new());
            for _ in 0..AT_ONCE {
                stopped.push(turnstile.enter().await);
            }
            drop(turnstile.enter().await);
            assert!(timeout(Duration::ZERO, turnstile.enter()).await.is_some());
            drop(stopped);
            assert_eq!(turnstile.come.load(Relaxed), turnstile.gone.load(Relaxed));
        });
    }
}
