//! `HAWSER_CHECK`: finding the program's mistakes.
//!
//! | file | holds |
//! |---|---|
//! | `arguments` | What an entry point shows the checker, before and after a call. |
//! | `notes` | What the checkers of two ranks tell each other. |
//! | `messages`, `collectives` | Comparing a call with its partners. |
//! | `requests`, `ledger` | The operations under way, and the memory that they hold. |
//! | `one_sided`, `conflicts` | Accesses to windows, at the origin and at the target. |
//! | `variables` | Comparing a buffer with the variable that it is in. |
//! | `waits` | What a rank does and says while it waits. |
//! | `report` | Mistakes, with their source lines. |
//!
//! It reports only what is sure to be a mistake. Where it cannot follow the program, it stops looking. All of it is kept
//! under the engine's lock. Calls come here by the profiler's detour, so the fast paths have no instruction for it.

mod arguments;
mod collectives;
mod conflicts;
mod ledger;
mod messages;
mod notes;
mod one_sided;
mod report;
mod requests;
mod variables;
mod waits;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::CStr;
use std::sync::Arc;
use std::time::Instant;

use hawser_boot::{OnMistake, Settings};
use hawser_proto::ErrorClass;
use hawser_sys::process::{is_part_of_program, tell_user};
use rustc_hash::FxHashMap;

pub use self::arguments::{Arguments, Flow, List, Manner, Object, Results, Role, Side, Synchronisation};
use self::collectives::Description;
use self::report::{Caller, Kind, Mistake, NEW_LINE, Reporter, Site, name_place};
use self::requests::{Operation, Transfer};
use crate::health::calls;
use crate::profile::{self, Call, Observer, Sites};
use crate::runtime::{self, Mpi, State, launcher};
use crate::{CommId, Engine};

const MAX_SITES: usize = 1 << 16;
/// The polls in which `MPI_Finalize` takes in the last notes. Other jobs could keep it busy for ever.
const LAST_POLLS: usize = 100_000;

thread_local! {
    /// How many calls this thread is in. A callback may call MPI.
    static DEPTH: Cell<usize> = const { Cell::new(0) };
}

/// The call that has begun last and not ended.
#[derive(Clone)]
struct Current {
    site: Site,
    role: Role,
    /// It is a blocking collective.
    waits_for_all: bool,
    is_named: bool,
    /// When it was last asked whether other threads of the program could act, and the answer.
    threads_awake: Option<(Instant, bool)>,
}

pub(crate) struct Checker {
    finder: Sites,
    sites: Vec<Site>,
    /// The calls with their source lines, for reports of hangs.
    names: FxHashMap<u32, &'static CStr>,
    current: Option<Current>,
    /// How many calls all threads are in.
    depth: usize,
    /// Two threads have been in MPI at once, or a call has failed. Only collectives are compared from then on.
    has_lost_track: bool,
    reporter: Reporter,
    post: notes::Post,
    messages: messages::Messages,
    meetings: collectives::Meetings,
    requests: requests::Requests,
    windows: one_sided::Windows,
    conflicts: conflicts::Conflicts,
    variables: variables::Variables,
    objects: BTreeMap<Object, Site>,
    minds_all_objects: bool,
}

/// The checker, with the engine that it looks at.
struct Check<'a> {
    own: &'a mut Checker,
    engine: &'a mut Engine,
}

fn with<T>(mpi: &mut Mpi, work: impl FnOnce(&mut Check) -> T) -> Option<T> {
    mpi.state().check().as_mut().map(work)
}

#[inline(always)]
pub fn is_on() -> bool {
    Observer::Checker.is_present()
}

/// Makes a checker, if one is wanted. Call it before the engine's state is made.
pub(crate) fn start(settings: &Settings, engine: &mut Engine) -> Option<Box<Checker>> {
    let obstacle = match () {
        () if settings.check == OnMistake::Off => return None,
        () if is_part_of_program() => Some("the Rust API's calls are not checked"),
        () if settings.tolerates_faults => Some("a job that tolerates faults is not checked"),
        () => None,
    };
    if let Some(reason) = obstacle {
        if launcher().rank() == 0 {
            tell_user(&format!("hawser: ignored: HAWSER_CHECK ({reason})\n"));
        }
        return None;
    }
    Observer::Checker.install();
    engine.p2p.watch_for_deadlocked_sends();
    let (sites, names, current, depth, has_lost_track, variables) = Default::default();
    let (post, messages, meetings, requests, windows, conflicts, objects) = Default::default();
    Some(Box::new(Checker {
        finder: Sites::new(MAX_SITES),
        reporter: Reporter::new(settings.check),
        minds_all_objects: settings.check_handles,
        variables,
        sites,
        names,
        current,
        depth,
        has_lost_track,
        post,
        messages,
        meetings,
        requests,
        windows,
        conflicts,
        objects,
    }))
}

/// What [`before`] leaves for [`after`].
pub struct Ticket {
    site: Site,
    outer: Option<Current>,
    operation: Option<Operation>,
}

/// Checks a call that is about to be made, which for a collective means waiting for the other ranks.
///
/// # Safety
/// As for [`Call::end`], and `arguments` are as their type says.
#[inline(never)]
pub unsafe fn before(call: &Call, arguments: &Arguments) -> Option<Ticket> {
    // A forked child comes here through exit handlers, and must not take the lock.
    if arguments.role == Role::Finalize && runtime::is_forked_child() {
        return None;
    }
    let mpi = &mut runtime::lock().ok()?;
    // SAFETY: the caller's promise.
    let (site, outer) = with(mpi, |check| unsafe { check.enter(call, arguments) })?;
    let mut transfer = (arguments.manner != Manner::Blocking).then(Transfer::default);
    match arguments.role {
        Role::Message => transfer = with(mpi, |check| check.describe_message(arguments)),
        Role::Collective(flow) => {
            if let Some((comm, description)) = arguments.comm.zip(collectives::describe(mpi, arguments, flow))
            {
                collectives::compare(mpi, &site, comm, &description, arguments.manner);
                transfer = Some(description.transfer);
            }
        }
        Role::Synchronise(kind) => {
            with(mpi, |check| check.tracking()?.before_synchronisation(&site, arguments, kind));
            let comm = arguments.window.and_then(|window| mpi.rma().window_comm(window).ok());
            if let (Synchronisation::Fence | Synchronisation::Free, Some(comm)) = (kind, comm) {
                collectives::compare(mpi, &site, comm, &Description::default(), Manner::Blocking);
            }
        }
        _ => {}
    }
    let operation = with(mpi, |check| {
        let check = check.tracking()?;
        arguments.freed.iter().for_each(|object| _ = check.own.objects.remove(object));
        if matches!(arguments.role, Role::Put | Role::Get | Role::Accumulate) {
            check.before_access(&site, arguments);
        }
        check.before_requests(&site, arguments);
        Some(check.begin(&site, transfer?, arguments.manner))
    });
    Some(Ticket { site, outer, operation: operation.flatten() })
}

/// Checks a call that has returned. `results` is `None` if it has failed.
#[inline(never)]
pub fn after(ticket: Ticket, arguments: &Arguments, results: Option<&Results>) {
    DEPTH.set(DEPTH.get() - 1);
    let Ok(mpi) = &mut runtime::lock() else { return };
    // Once its data has come, a change to a buffer can only be the program's.
    if let (Some(window), Some(_), Some(_)) = (arguments.window, arguments.receive.address, results)
        && arguments.manner == Manner::Blocking
        && with(mpi, |check| !check.own.has_lost_track && check.own.windows.has_room(arguments)) == Some(true)
    {
        // The program's own synchronisation will meet the same failure.
        _ = mpi.await_buffers(window);
    }
    with(mpi, |check| {
        (check.own.depth, check.own.current) = (check.own.depth.saturating_sub(1), ticket.outer);
        check.read_notes();
        // Such a call leaves nothing half done, and some are meant to fail, as `MPI_File_open` is.
        if results.is_none() && !matches!(arguments.role, Role::Collective(_) | Role::Other) {
            check.lose_track();
        }
        let check = check.tracking()?;
        ticket.operation.into_iter().for_each(|operation| check.follow(operation, results));
        check.take_results(&ticket.site, arguments, results?);
        Some(())
    });
}

/// For `MPI_Finalize`, once the program's callbacks have run.
pub(crate) fn finalize(mpi: &mut Mpi) {
    let Some(Current { site, .. }) = with(mpi, |check| check.own.current.clone()).flatten() else { return };
    // What is left may belong to a session.
    let is_end = mpi.state().sessions == 0;
    calls::enter(c"MPI_Finalize");
    collectives::compare(mpi, &site, CommId::WORLD, &Description::default(), Manner::Blocking);
    (0..LAST_POLLS).take_while(|_| mpi.poll()).for_each(drop);
    with(mpi, |check| {
        check.read_notes();
        if is_end {
            check.report_leaked_requests();
            check.report_open_epochs(&site);
            check.report_unreceived();
            check.report_leaked_objects();
        }
    });
}

/// What to add to the message of an error that ends the job: where the call was made.
pub fn explain_error(class: ErrorClass) -> String {
    let is_about_length = matches!(class, ErrorClass::Truncate | ErrorClass::InStatus);
    let misfit = runtime::lock().ok().filter(|_| is_about_length).and_then(|mut mpi| {
        with(&mut mpi, |check| {
            check.read_notes();
            check.find_misfit()
        })?
    });
    let place = profile::calling_frame()
        .map(|frame| format!("{NEW_LINE}It was called from {}.", name_place(&frame.place)));
    place.unwrap_or_default()
        + &misfit.map(|misfit| format!("{NEW_LINE}{}", misfit.text())).unwrap_or_default()
}

impl State {
    fn check(&mut self) -> Option<Check<'_>> {
        Some(Check { own: self.checker.as_mut()?, engine: &mut self.engine })
    }
}

impl Check<'_> {
    fn report(&mut self, mistake: Mistake) {
        self.own.reporter.tell(mistake);
    }

    fn tracking(&mut self) -> Option<&mut Self> {
        (!self.own.has_lost_track).then_some(self)
    }

    fn lose_track(&mut self) {
        if !std::mem::replace(&mut self.own.has_lost_track, true) {
            self.retract_from_all();
            self.stop_comparing_messages();
            (self.own.requests, self.own.windows, self.own.conflicts, self.own.objects) = Default::default();
        }
    }

    /// # Safety
    /// As for [`Call::end`].
    unsafe fn enter(&mut self, call: &Call, arguments: &Arguments) -> (Site, Option<Current>) {
        // SAFETY: the caller's promise.
        let number = unsafe { self.own.finder.find(call) };
        if number as usize == self.own.sites.len() {
            let (call, place) = self.own.finder.describe(number);
            self.own.sites.push(Arc::new(Caller { rank: self.engine.me().0, number, call, place }));
        }
        if self.own.depth != DEPTH.replace(DEPTH.get() + 1) {
            self.lose_track();
        }
        self.own.depth += 1;
        self.own.conflicts.is_quiet &= match arguments.role {
            Role::Put | Role::Get | Role::Accumulate => true,
            Role::Synchronise(Synchronisation::Lock) => !arguments.is_exclusive,
            _ => false,
        };
        let site = self.own.sites[number as usize].clone();
        let waits_for_all =
            matches!((arguments.role, arguments.manner), (Role::Collective(_), Manner::Blocking));
        let current = Current {
            site: site.clone(),
            role: arguments.role,
            waits_for_all,
            is_named: false,
            threads_awake: None,
        };
        (site, self.own.current.replace(current))
    }

    fn take_results(&mut self, site: &Site, arguments: &Arguments, results: &Results) {
        match (arguments.role, results.message, results.statuses.first()) {
            (Role::Claim, Some(message), Some((_, status))) => self.claim(site, arguments, message, status),
            (Role::Wait | Role::Test | Role::Peek, ..) => self.after_requests(site, arguments, results),
            (Role::Put | Role::Get | Role::Accumulate, ..) => _ = self.after_access(site, arguments),
            (Role::Synchronise(Synchronisation::EndExposure), ..) if results.flag => {
                self.end_exposure(arguments.window)
            }
            _ => {}
        }
        // The standard requires that files be closed. It lets other objects outlast `MPI_Finalize`.
        if let Some(object) = results.made.filter(|(kind, _)| *kind == "file" || self.own.minds_all_objects) {
            self.own.objects.insert(object, site.clone());
        }
    }

    fn report_leaked_objects(&mut self) {
        for ((kind, _), site) in std::mem::take(&mut self.own.objects) {
            let mistake = Mistake::new(Kind::LeakedHandle, "an object is left at MPI_Finalize");
            let end = if kind == "file" { "closed" } else { "freed" };
            self.report(mistake.with(&site, format_args!("made this {kind}, which has not been {end}")));
        }
    }
}
