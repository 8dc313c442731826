//! Samples a rank for `hawser inspect`: how much of its time is in MPI, and whom it waits for.
//!
//! The first query starts it, and each later one gets what has been seen since the one before. It stops by itself,
//! so a job that nobody looks at pays nothing.

use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use hawser_boot::status::Sample;
use rustc_hash::FxHashMap;

use super::calls;
use crate::profile::waits::{Waited, Waits};
use crate::runtime::{STATE, State};

/// The gaps are random, so that they do not fall in step with the program's loop.
const GAPS_US: std::ops::Range<u64> = 1000..3000;
/// Long enough for the second query to come when some hosts do not answer.
const STOP_AFTER: Duration = Duration::from_secs(10);
/// How many of the ranks that it waits for a rank names.
const MOST_AWAITED: usize = 8;

struct Window {
    start: Instant,
    samples: u32,
    in_mpi: u32,
    /// The rank's waits at the start.
    waits: FxHashMap<Option<u32>, Waited>,
}

/// `Some` while the thread runs. Whoever needs the engine's lock too takes that first.
fn window() -> MutexGuard<'static, Option<Window>> {
    static WINDOW: Mutex<Option<Window>> = Mutex::new(None);
    WINDOW.lock().expect("a panic ends the job")
}

/// Begins a window, and returns what the last has seen.
pub(super) fn take(state: &mut State) -> Option<Sample> {
    let (waits, mut window) = (&state.waits.get_or_insert_with(Waits::new).by_peer, window());
    let Some(last) =
        window.replace(Window { start: Instant::now(), samples: 0, in_mpi: 0, waits: waits.clone() })
    else {
        if hawser_sys::thread::spawn_small("hawser-sampler", run).is_err() {
            *window = None;
        }
        return None;
    };
    let length_ns = last.start.elapsed().as_nanos() as f32;
    let share = |(rank, now): (&Option<u32>, &Waited)| {
        let before = last.waits.get(rank).map_or(0, |before| before.late_ns);
        Some(((*rank)?, now.late_ns.saturating_sub(before) as f32 / length_ns))
            .filter(|(_, share)| *share > 0.0)
    };
    let mut awaited = Vec::from_iter(waits.iter().filter_map(share));
    awaited.sort_by(|a, b| b.1.total_cmp(&a.1));
    awaited.truncate(MOST_AWAITED);
    (last.samples > 0).then(|| Sample { in_mpi: last.in_mpi as f32 / last.samples as f32, awaited })
}

fn run() {
    let is_over = |window: &mut Window| window.start.elapsed() > STOP_AFTER;
    // The generator of a thread's own would call `malloc`.
    let mut random = fastrand::Rng::with_seed(std::process::id().into());
    loop {
        std::thread::sleep(Duration::from_micros(random.u64(GAPS_US)));
        if let Some(window) = window().as_mut().filter(|window| window.start.elapsed() <= STOP_AFTER) {
            window.samples += 1;
            window.in_mpi += u32::from(calls::is_inside());
            continue;
        }
        let mut state = STATE.visit();
        if window().take_if(is_over).is_some() {
            state.iter_mut().filter(|state| state.profile.is_none()).for_each(|state| state.waits = None);
            return;
        }
    }
}
