//! Racing attempts to connect, so that dead routes cost one wait between them and not one each.
//!
//! The winner is the first entrant in the list that succeeds, not the fastest. Once any has succeeded,
//! the peer is known to be awake, and those before it get a little longer. Until then the race has no
//! limit of its own: an attempt that has reached a stopped peer's kernel waits for as long as that answers.

use std::future::poll_fn;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Poll;
use std::time::{Duration, Instant};

use crate::tasks::{has_passed, no_answer};

/// A kernel answers a connection at once, so one that is this much slower than a whole handshake is out.
const KERNEL_GRACE: Duration = Duration::from_millis(60);
/// For what takes work at both ends, which a busy host may delay.
const GRACE: Duration = Duration::from_millis(1000);

/// What an attempt tells its race. Relaxed: both run in one task.
#[derive(Clone, Default)]
pub(super) struct Entrant {
    deserves_time: Arc<AtomicBool>,
}

impl Entrant {
    /// From now on, being slow says nothing against the route.
    pub fn ask_for_time(&self) {
        self.deserves_time.store(true, Ordering::Relaxed);
    }

    fn grace(&self) -> Duration {
        if self.deserves_time.load(Ordering::Relaxed) { GRACE } else { KERNEL_GRACE }
    }
}

/// Runs an attempt for each of `ways`, the first with a head start that spares a healthy network the others.
/// Returns why each entrant before the winner lost, and the winner's result if there is one.
pub(super) async fn race<Way, T, Attempt: Future<Output = io::Result<T>>>(
    ways: Vec<Way>,
    head_start: Duration,
    attempt: impl Fn(Way, Entrant) -> Attempt,
) -> (Vec<io::Error>, Option<T>) {
    let entrants = Vec::from_iter(ways.iter().map(|_| Entrant::default()));
    let mut results = Vec::from_iter(ways.iter().map(|_| None::<io::Result<T>>));
    let (mut waiting, mut attempts) = (ways.into_iter(), Vec::new());
    let (others_start, mut first_success) = (Instant::now() + head_start, None);
    poll_fn(|context| {
        for index in 0..results.len() {
            if index == attempts.len() && (index == 0 || results[0].is_some() || has_passed(others_start)) {
                attempts.extend(waiting.next().map(|way| Box::pin(attempt(way, entrants[index].clone()))));
            }
            if let (None, Some(attempt)) = (&results[index], attempts.get_mut(index))
                && let Poll::Ready(result) = attempt.as_mut().poll(context)
            {
                results[index] = Some(result);
            }
            if matches!(results[index], Some(Ok(_))) {
                first_success.get_or_insert_with(Instant::now);
                break;
            }
        }
        let ahead = results.iter().zip(&entrants).take_while(|(result, _)| !matches!(result, Some(Ok(_))));
        match ahead.filter(|(result, _)| result.is_none()).map(|(_, entrant)| entrant.grace()).max() {
            Some(grace) if !first_success.is_some_and(|time| has_passed(time + grace)) => Poll::Pending,
            _ => Poll::Ready(()),
        }
    })
    .await;
    let mut losses = Vec::new();
    for result in results {
        match result.unwrap_or_else(|| Err(no_answer())) {
            Ok(winner) => return (losses, Some(winner)),
            Err(cause) => losses.push(cause),
        }
    }
    (losses, None)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tasks::{finish, sleep};

    const NEVER: Duration = Duration::from_secs(1000);

    enum Way {
        Hangs,
        Fails,
        Ends(u8),
        IsAnsweredAndEndsLate(u8),
    }
    use Way::*;

    fn run(ways: Vec<Way>, head_start: Duration) -> (Vec<String>, Option<u8>) {
        let (losses, winner) = finish(race(ways, head_start, |way, entrant| async move {
            match way {
                Hangs => std::future::pending().await,
                Fails => Err(io::Error::other("broken")),
                Ends(result) => Ok(result),
                IsAnsweredAndEndsLate(result) => {
                    entrant.ask_for_time();
                    sleep(2 * KERNEL_GRACE).await;
                    Ok(result)
                }
            }
        }));
        (losses.iter().map(io::Error::to_string).collect(), winner)
    }

    #[test]
    fn silent_and_broken_entrants_give_way_to_the_first_that_works() {
        let (losses, winner) = run(vec![Hangs, Hangs, Ends(3), Hangs], Duration::ZERO);
        assert_eq!((losses, winner), (vec!["no answer".into(); 2], Some(3)));
        assert_eq!(run(vec![Fails, Ends(2)], NEVER), (vec!["broken".into()], Some(2)));
        assert_eq!(run(vec![Fails, Fails], NEVER), (vec!["broken".into(); 2], None));
        assert_eq!(run(Vec::new(), NEVER), (Vec::new(), None));
    }

    #[test]
    fn a_better_entrant_that_has_been_answered_beats_a_faster_one() {
        assert_eq!(run(vec![IsAnsweredAndEndsLate(1), Ends(2)], Duration::ZERO).1, Some(1));
    }
}
