//! What an entry point does around a call, while profiling is on.

use std::ptr::{from_ref, null_mut};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize};

use hawser_proto::Peer;
use hawser_records::profile::Class;
use hawser_sys::ticks;

use crate::p2p::Op;
use crate::runtime::{STATE, State};
use crate::{CommId, Engine, RequestId, TypeId, WinId};

// The call that has begun last and not ended. Relaxed: with several threads in MPI, it is only one of their calls.
static CURRENT: AtomicPtr<Procedure> = AtomicPtr::new(null_mut());
static CURRENT_START: AtomicU64 = AtomicU64::new(0);

/// Each entry point has one.
pub struct Procedure {
    pub(super) name: &'static str,
    pub(super) class: Class,
    /// How far above its [`Call`] the entry point's return address lies, or 0 until that is known. Relaxed: it
    /// is used under the engine's lock.
    pub(super) offset: AtomicUsize,
}

impl Procedure {
    pub const fn new(name: &'static str, class: Class) -> Self {
        Self { name, class, offset: AtomicUsize::new(0) }
    }
}

/// Where a call's data goes, if that is one rank.
#[derive(Clone, Copy)]
pub enum Target {
    Several,
    Rank(Option<CommId>, i32),
    InWindow(Option<WinId>, i32),
}

/// What a call's arguments say that it moves.
pub enum Traffic<'a> {
    Unknown,
    /// A count of a datatype.
    Items(i64, Option<TypeId>, Target),
    /// What these persistent requests send.
    Started(&'a mut dyn Iterator<Item = RequestId>),
}

impl Traffic<'_> {
    /// Gives each message's size, and its peer if it has one in this job.
    #[inline(always)]
    pub(super) fn for_each(self, engine: &Engine, mut note: impl FnMut(u64, Option<Peer>)) {
        let mut note = |bytes, peer: Option<Peer>| {
            note(bytes, peer.filter(|&peer| !engine.p2p.transports.is_of_other_job(peer)));
        };
        match self {
            Self::Unknown => {}
            Self::Items(count, datatype, target) => {
                let size =
                    datatype.and_then(|id| engine.types.get(id).ok()).map_or(0, |datatype| datatype.size());
                let peer = match target {
                    Target::Several => None,
                    // MPI_PROC_NULL.
                    Target::Rank(_, ..0) | Target::InWindow(_, ..0) => return,
                    Target::Rank(comm, rank) => {
                        comm.and_then(|id| engine.comms.find(id)?.members.remote.get(rank as usize))
                    }
                    Target::InWindow(window, rank) => window.and_then(|id| engine.windows.member(id, rank)),
                };
                note((count.max(0) as u64).saturating_mul(size as u64), peer);
            }
            Self::Started(requests) => {
                for request in requests.filter_map(|id| engine.p2p.request(id).ok()) {
                    if let Op::Send(send) = &request.op {
                        note(send.data.len() as u64, Some(send.peer));
                    }
                }
            }
        }
    }
}

/// A call that has begun. It is a variable of the entry point, and so marks that function's frame.
pub struct Call {
    pub(super) anchor: usize,
    pub(super) procedure: &'static Procedure,
    pub(super) start: u64,
}

impl Call {
    #[inline(always)]
    pub fn begin(procedure: &'static Procedure) -> Self {
        let start = ticks::now();
        CURRENT_START.store(start, Relaxed);
        CURRENT.store(from_ref(procedure).cast_mut(), Relaxed);
        Self { anchor: 0, procedure, start }
    }

    /// Counts the call.
    ///
    /// # Safety
    /// For one procedure, `self` is always the same variable of the same function, and the frames from there up to the
    /// first that is not Hawser's are always the same and of fixed size.
    #[inline(never)]
    pub unsafe fn end(&self, traffic: Traffic) {
        let end = ticks::now();
        let mut state = STATE.lock();
        CURRENT.store(null_mut(), Relaxed);
        if let Some(Some(State { profile: Some(recorder), engine, waits, .. })) = state.as_deref_mut() {
            // SAFETY: the caller's promise.
            let site = unsafe { recorder.sites.find(self) };
            let waited_ns = waits.as_ref().map_or(0, |waits| waits.late_ns);
            recorder.count(site, self.start..end, waited_ns, traffic, engine);
        }
    }
}

/// The call that the rank is in, and when that began.
pub(super) fn current() -> Option<(&'static Procedure, u64)> {
    // SAFETY: only static procedures are stored.
    unsafe { CURRENT.load(Relaxed).as_ref() }.map(|procedure| (procedure, CURRENT_START.load(Relaxed)))
}
