//! Connecting over several routes in parallel, much as in Happy Eyeballs (RFC 8305), so that all dead routes
//! together cost one timeout.
//!
//! The winner is the first route in the list that works, not the fastest. Once any has succeeded the peer is known
//! to be running, and those before it get a grace period. Until then there is no overall timeout: an attempt that
//! has reached a stopped peer's kernel waits for as long as that kernel answers.
//!
//! Head starts and grace are measured on each attempt's own [`Stopwatch`], which runs only while it waits for its
//! route. So no lesser route starts, or wins, because an adapter or a process is slow, or a route is congested.

use std::future::poll_fn;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::Poll;
use std::time::{Duration, Instant};

use crate::executor::{has_passed, no_answer};

/// The grace for an attempt whose TCP connection has not even been accepted, which a kernel does at once.
const KERNEL_GRACE: Duration = Duration::from_millis(60);
/// The grace for an attempt that needs both processes to run, which a busy host may delay.
const GRACE: Duration = Duration::from_millis(1000);

/// How long an attempt has waited for its route. It and [`race`] run in one task.
#[derive(Clone, Default)]
pub(super) struct Stopwatch(Arc<Mutex<Reading>>);

#[derive(Default)]
struct Reading {
    before: Duration,
    running_since: Option<Instant>,
    /// Zero until it is extended.
    grace: Duration,
    is_stopped: bool,
}

impl Stopwatch {
    fn reading(&self) -> MutexGuard<'_, Reading> {
        self.0.lock().expect("no thread panics with the lock")
    }

    /// From now on the attempt depends on the processes' speed, and not only on the route.
    pub fn extend_grace(&self) {
        self.extend_grace_to(GRACE);
    }

    pub fn extend_grace_to(&self, grace: Duration) {
        let mut reading = self.reading();
        reading.grace = reading.grace.max(grace);
    }

    pub fn run(&self) {
        let mut reading = self.reading();
        if !reading.is_stopped {
            reading.running_since.get_or_insert_with(Instant::now);
        }
    }

    /// The route has answered, so it is at worst congested. Only the attempt's own timeouts can end it now.
    pub fn stop(&self) {
        self.pause();
        self.reading().is_stopped = true;
    }

    pub fn pause(&self) {
        let (before, mut reading) = (self.elapsed(), self.reading());
        (reading.before, reading.running_since) = (before, None);
    }

    /// For an attempt that counts its own time, in place of running it.
    pub fn add(&self, time: Duration) {
        self.reading().before += time;
    }

    fn elapsed(&self) -> Duration {
        let reading = self.reading();
        reading.before + reading.running_since.map_or(Duration::ZERO, |since| since.elapsed())
    }

    fn grace(&self) -> Duration {
        self.reading().grace.max(KERNEL_GRACE)
    }

    /// If not, and the watch runs, the task runs again when it has.
    fn has_reached(&self, time: Duration) -> bool {
        let reading = self.reading();
        let left = time.saturating_sub(reading.before);
        left.is_zero() || reading.running_since.is_some_and(|since| has_passed(since + left))
    }
}

/// Runs an attempt for each of `specs`. Each has a head start on the next, so that on a healthy network the others
/// never begin. Returns why each one before the winner failed, and the winner's result if there is one.
pub(super) async fn race<Spec: Copy, T, Attempt: Future<Output = io::Result<T>>>(
    specs: Vec<(Spec, Duration)>,
    attempt: impl Fn(Spec, Stopwatch) -> Attempt,
) -> (Vec<io::Error>, Option<T>) {
    let watches = Vec::from_iter(specs.iter().map(|_| Stopwatch::default()));
    let mut results = Vec::from_iter(specs.iter().map(|_| None::<io::Result<T>>));
    let (mut attempts, mut at_first_success) = (Vec::new(), None::<Vec<Duration>>);
    poll_fn(|context| {
        for index in 0..specs.len() {
            if index == attempts.len() {
                let is_ahead =
                    |last: usize| results[last].is_none() && !watches[last].has_reached(specs[last].1);
                if index.checked_sub(1).is_some_and(is_ahead) {
                    return Poll::Pending;
                }
                watches[index].run();
                attempts.push(Box::pin(attempt(specs[index].0, watches[index].clone())));
            }
            if results[index].is_none()
                && let Poll::Ready(result) = attempts[index].as_mut().poll(context)
            {
                results[index] = Some(result);
            }
            if matches!(results[index], Some(Ok(_))) {
                at_first_success.get_or_insert_with(|| watches.iter().map(Stopwatch::elapsed).collect());
                break;
            }
        }
        let is_over = |index: usize| {
            let watch = &watches[index];
            results[index].is_some()
                || at_first_success
                    .as_ref()
                    .is_some_and(|then| watch.has_reached(then[index] + watch.grace()))
        };
        let mut ahead = (0..specs.len()).take_while(|&index| !matches!(results[index], Some(Ok(_))));
        if ahead.all(is_over) { Poll::Ready(()) } else { Poll::Pending }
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

    #[derive(Clone, Copy)]
    enum Spec {
        Hangs,
        Fails,
        Ends(u8),
        IsAnsweredAndEndsLate(u8),
        /// It waits that long for its route, and then for longer than any grace for its adapter.
        IsSetUpSlowly(Duration),
        /// Its route answers at once, and then takes longer than any grace.
        IsCongested,
        MustNotStart,
    }
    use Spec::*;

    fn run(specs: Vec<Spec>, head_start: Duration) -> (Vec<String>, Option<u8>) {
        let (errors, winner) = block_on(race(
            specs.into_iter().map(|spec| (spec, head_start)).collect(),
            |spec, watch| async move {
                match spec {
                    Hangs => std::future::pending().await,
                    Fails => Err(io::Error::other("broken")),
                    Ends(result) => Ok(result),
                    IsAnsweredAndEndsLate(result) => {
                        watch.extend_grace();
                        sleep(2 * KERNEL_GRACE).await;
                        Ok(result)
                    }
                    IsSetUpSlowly(after) => {
                        if !after.is_zero() {
                            sleep(after).await;
                        }
                        watch.pause();
                        sleep(3 * KERNEL_GRACE).await;
                        Ok(1)
                    }
                    IsCongested => {
                        watch.stop();
                        watch.run();
                        sleep(3 * KERNEL_GRACE).await;
                        Ok(1)
                    }
                    MustNotStart => Ok(0).inspect(|_| panic!("a lesser route was started")),
                }
            },
        ));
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
    fn no_lesser_route_starts_or_wins_while_a_better_one_is_being_set_up() {
        assert_eq!(run(vec![IsSetUpSlowly(Duration::ZERO), MustNotStart], 2 * KERNEL_GRACE).1, Some(1));
        assert_eq!(run(vec![IsSetUpSlowly(Duration::from_millis(1)), Ends(2)], Duration::ZERO).1, Some(1));
    }

    #[test]
    fn a_route_that_has_answered_beats_a_faster_one_however_congested_it_is() {
        assert_eq!(run(vec![IsCongested, Ends(2)], Duration::ZERO).1, Some(1));
    }

    #[test]
    fn each_route_has_its_head_start_on_the_next() {
        assert_eq!(run(vec![Fails, IsAnsweredAndEndsLate(2), MustNotStart], NEVER).1, Some(2));
    }

    #[test]
    fn a_better_route_that_has_been_answered_beats_a_faster_one() {
        assert_eq!(run(vec![IsAnsweredAndEndsLate(1), Ends(2)], Duration::ZERO).1, Some(1));
    }
}
