//! Connecting over several routes in parallel, much as in Happy Eyeballs (RFC 8305), so that all dead routes
//! together cost one timeout.
//!
//! The winner is the first route in the list that works, not the fastest. Once any has succeeded the peer is known
//! to be running, and those before it get a grace period. Until then there is no overall timeout: an attempt that
//! has reached a stopped peer's kernel waits for as long as that kernel answers.

use std::future::poll_fn;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Poll;
use std::time::{Duration, Instant};

use crate::executor::{has_passed, no_answer};

/// The grace for an attempt whose TCP connection has not even been accepted, which a kernel does at once.
const KERNEL_GRACE: Duration = Duration::from_millis(60);
/// The grace for an attempt that needs both processes to run, which a busy host may delay.
const GRACE: Duration = Duration::from_millis(1000);

/// Lets an attempt extend its own grace period. Relaxed: it and [`race`] run in one task.
#[derive(Clone, Default)]
pub(super) struct Grace {
    is_extended: Arc<AtomicBool>,
}

impl Grace {
    /// From now on the attempt depends on the processes' speed, and not only on the route.
    pub fn extend(&self) {
        self.is_extended.store(true, Ordering::Relaxed);
    }

    fn period(&self) -> Duration {
        if self.is_extended.load(Ordering::Relaxed) { GRACE } else { KERNEL_GRACE }
    }
}

/// Runs an attempt for each of `specs`. The first has a head start, so that on a healthy network the others never
/// begin. Returns why each one before the winner failed, and the winner's result if there is one.
pub(super) async fn race<Spec, T, Attempt: Future<Output = io::Result<T>>>(
    specs: Vec<Spec>,
    head_start: Duration,
    attempt: impl Fn(Spec, Grace) -> Attempt,
) -> (Vec<io::Error>, Option<T>) {
    let graces = Vec::from_iter(specs.iter().map(|_| Grace::default()));
    let mut results = Vec::from_iter(specs.iter().map(|_| None::<io::Result<T>>));
    let (mut waiting, mut attempts) = (specs.into_iter(), Vec::new());
    let (others_start, mut first_success) = (Instant::now() + head_start, None);
    poll_fn(|context| {
        for index in 0..results.len() {
            if index == attempts.len() && (index == 0 || results[0].is_some() || has_passed(others_start)) {
                attempts.extend(waiting.next().map(|spec| Box::pin(attempt(spec, graces[index].clone()))));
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
        let ahead = results.iter().zip(&graces).take_while(|(result, _)| !matches!(result, Some(Ok(_))));
        match ahead.filter(|(result, _)| result.is_none()).map(|(_, grace)| grace.period()).max() {
            Some(grace) if !first_success.is_some_and(|time| has_passed(time + grace)) => Poll::Pending,
            _ => Poll::Ready(()),
        }
    })
    .await;
    let mut errors = Vec::new();
    for result in results {
        match result.unwrap_or_else(|| Err(no_answer())) {
            Ok(winner) => return (errors, Some(winner)),
            Err(cause) => errors.push(cause),
        }
    }
    (errors, None)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::executor::{block_on, sleep};

    const NEVER: Duration = Duration::from_secs(1000);

    enum Spec {
        Hangs,
        Fails,
        Ends(u8),
        IsAnsweredAndEndsLate(u8),
    }
    use Spec::*;

    fn run(specs: Vec<Spec>, head_start: Duration) -> (Vec<String>, Option<u8>) {
        let (errors, winner) = block_on(race(specs, head_start, |spec, grace| async move {
            match spec {
                Hangs => std::future::pending().await,
                Fails => Err(io::Error::other("broken")),
                Ends(result) => Ok(result),
                IsAnsweredAndEndsLate(result) => {
                    grace.extend();
                    sleep(2 * KERNEL_GRACE).await;
                    Ok(result)
                }
            }
        }));
        (errors.iter().map(io::Error::to_string).collect(), winner)
    }

    #[test]
    fn silent_and_broken_routes_give_way_to_the_first_that_works() {
        let (errors, winner) = run(vec![Hangs, Hangs, Ends(3), Hangs], Duration::ZERO);
        assert_eq!((errors, winner), (vec!["no answer".into(); 2], Some(3)));
        assert_eq!(run(vec![Fails, Ends(2)], NEVER), (vec!["broken".into()], Some(2)));
        assert_eq!(run(vec![Fails, Fails], NEVER), (vec!["broken".into(); 2], None));
        assert_eq!(run(Vec::new(), NEVER), (Vec::new(), None));
    }

    #[test]
    fn a_better_route_that_has_been_answered_beats_a_faster_one() {
        assert_eq!(run(vec![IsAnsweredAndEndsLate(1), Ends(2)], Duration::ZERO).1, Some(1));
    }
}
