//! One-sided calls as their origin sees them. The engine itself refuses an access that has no epoch.

use std::collections::BTreeMap;

use hawser_data::BuiltinOp;
use rustc_hash::{FxHashMap, FxHashSet};

use super::Check;
use super::arguments::{Arguments, Data, Manner, Role, Synchronisation};
use super::conflicts::{EXPOSURE, Log, MAX_RANGES, conflict};
use super::ledger::{Entry, Ledger, Use, digest, ranges};
use super::report::{Kind, Mistake, Site};
use super::requests::changed;
use crate::WinId;

/// A buffer of the origin's that an access holds.
struct Lent {
    site: Site,
    data: Data,
    digest: Option<u64>,
    entries: Vec<Entry>,
}

/// The accesses to one rank that are not complete.
#[derive(Default)]
struct Pending {
    lent: Vec<Lent>,
    in_window: Ledger<Site>,
    /// Those that fetch, and so are complete at the target once they are here.
    fetches: Vec<Entry>,
    /// The accumulates that do not. One that does comes after them, so its end may be what shows theirs.
    updates: Vec<Entry>,
    /// How many ranges have been entered, in both ledgers.
    ranges: usize,
}

#[derive(Default)]
struct Window {
    pending: FxHashMap<i32, Pending>,
    /// By rank, with `None` for all.
    locks: BTreeMap<Option<i32>, Site>,
    exclusive: FxHashSet<i32>,
    start: Option<Site>,
    /// The first access that waits for a fence.
    unfenced: Option<Site>,
    /// The accesses in this epoch of a fence, or of `MPI_Win_start`.
    log: Log,
}

#[derive(Default)]
pub(super) struct Windows(BTreeMap<WinId, Window>);

impl Windows {
    pub fn has_room(&self, arguments: &Arguments) -> bool {
        let pending = || self.0.get(&arguments.window?)?.pending.get(&arguments.rank?);
        pending().is_none_or(|pending| pending.ranges < MAX_RANGES)
    }
}

fn unfenced(access: &Site, site: &Site, deed: &str) -> Mistake {
    let mistake = Mistake::new(Kind::OneSidedEpoch, "an access is in no epoch that two fences enclose");
    mistake.with(access, "is under no lock, and follows no MPI_Win_start").with(site, deed)
}

/// The origin's buffers that an access reads and writes.
fn buffers(check: &Check, arguments: &Arguments) -> [(Use, Option<Data>); 2] {
    let is_read = arguments.op.is_none_or(|op| op.builtin() != Some(BuiltinOp::NoOp));
    let read = is_read.then(|| arguments.send.data(check.engine)).flatten();
    [(Use::Read, read), (Use::Write, arguments.receive.data(check.engine))]
}

impl Check<'_> {
    pub fn before_access(&mut self, site: &Site, arguments: &Arguments) {
        let Some(target) = arguments.target.at_offset(self.engine, 0).filter(|_| arguments.rank >= Some(0))
        else {
            return;
        };
        let buffers = buffers(self, arguments);
        self.compare_with_variables(site, buffers.iter().flat_map(|(_, data)| data));
        for (usage, data) in buffers {
            let Some(data) = data else { continue };
            ranges(&data).into_iter().for_each(|range| self.look_for_overlap(site, usage, range, true));
            let (from, into) = if usage == Use::Read { (&data, &target) } else { (&target, &data) };
            let sent = from.signature();
            if sent.bytes > into.buffer.len() || !into.datatype.signature(sent.bytes).fits(&sent) {
                let mistake = Mistake::new(
                    Kind::TypeMismatch,
                    "an access has other data at its target than at its origin",
                );
                let (here, there) = (data.signature(), target.signature());
                self.report(
                    mistake.with(site, format_args!("has {here} at the origin, and {there} at the target")),
                );
            }
        }
    }

    /// For an access that has been started. If it fetches and has no request, its data has come.
    pub fn after_access(&mut self, site: &Site, arguments: &Arguments) -> Option<()> {
        let (id, rank) = (arguments.window?, arguments.rank?);
        let (peer, context) = (self.engine.windows.member(id, rank)?, self.window_context(id)?);
        let unit = self.engine.rma().window_part(id, rank).ok()?.0.unit;
        let target =
            arguments.target.at_offset(self.engine, (arguments.displacement as usize).wrapping_mul(unit))?;
        let [read, written] = buffers(self, arguments);
        let usage = match (arguments.role, &read.1) {
            (Role::Put, _) => Use::Write,
            (Role::Get, _) => Use::Read,
            (_, None) => Use::AtomicRead,
            (_, Some(_)) => Use::AtomicWrite,
        };
        let (places, fetches, has_request) =
            (ranges(&target), written.1.is_some(), arguments.manner != Manner::Blocking);
        let is_stranger = self.engine.p2p.transports.is_of_other_job(peer);
        let window = self.own.windows.0.entry(id).or_default();
        let log = if window.locks.is_empty() {
            window.unfenced = window.unfenced.take().or(window.start.is_none().then(|| site.clone()));
            Some(&mut window.log)
        } else {
            // A rank may have seen a put arrive in its own window, without any call.
            self.own.conflicts.passive_log(!window.exclusive.contains(&rank) && peer != self.engine.me())
        };
        log.filter(|_| !is_stranger)
            .into_iter()
            .for_each(|log| log.add((peer, context), site, usage, &places));

        let pending = window.pending.entry(rank).or_default();
        let clash = places.iter().find_map(|range| {
            Some(conflict(
                pending.in_window.clashes(usage, range.clone()).next()?,
                (usage, site),
                range,
                peer,
            ))
        });
        if fetches && usage != Use::Read {
            pending.in_window.remove(&std::mem::take(&mut pending.updates));
        }
        // The end of a request frees its buffers, and is not seen if it ends at once.
        if pending.ranges < MAX_RANGES && !(has_request && fetches) {
            pending.ranges += places.len();
            let entries = Vec::from_iter(
                places.into_iter().map(|range| pending.in_window.enter(usage, range, site.clone())),
            );
            match usage {
                _ if fetches => pending.fetches.extend(entries),
                Use::AtomicWrite => pending.updates.extend(entries),
                _ => {}
            }
            for (usage, data) in [read, written].into_iter().filter(|_| !has_request) {
                let Some(data) = data else { continue };
                let ledger = &mut self.own.requests.buffers;
                let entries = Vec::from_iter(
                    ranges(&data).into_iter().map(|range| ledger.enter(usage, range, site.clone())),
                );
                pending.ranges += entries.len();
                pending.lent.push(Lent { site: site.clone(), digest: digest(&data.buffer), data, entries });
            }
        }
        clash.map(|mistake| self.report(mistake))
    }

    fn window_context(&mut self, id: WinId) -> Option<u64> {
        let comm = self.engine.rma().window_comm(id).ok()?;
        Some(self.engine.comms.find(comm)?.context.get().0)
    }

    /// Ends the accesses to `rank`, or to all.
    fn complete(&mut self, site: &Site, window: &mut Window, rank: Option<i32>, is_remote: bool) {
        let ranks = rank.map_or_else(|| window.pending.keys().copied().collect(), |rank| vec![rank]);
        for rank in ranks {
            let Some(mut pending) = window.pending.remove(&rank) else { continue };
            for lent in pending.lent.drain(..) {
                self.own.requests.buffers.remove(&lent.entries);
                if digest(&lent.data.buffer) != lent.digest {
                    self.report(changed(&lent.site, site));
                }
            }
            if !is_remote {
                pending.in_window.remove(&std::mem::take(&mut pending.fetches));
                window.pending.insert(rank, pending);
            }
        }
    }

    pub fn before_synchronisation(
        &mut self,
        site: &Site,
        arguments: &Arguments,
        kind: Synchronisation,
    ) -> Option<()> {
        use Synchronisation::*;
        let (id, rank) = (arguments.window?, arguments.rank);
        let (context, comm) = (self.window_context(id)?, self.engine.rma().window_comm(id).ok()?);
        rank.is_none_or(|rank| rank >= 0).then_some(())?;
        let mut window = self.own.windows.0.remove(&id).unwrap_or_default();
        let deed = match kind {
            Fence if arguments.denies_accesses => Some("says by MPI_MODE_NOPRECEDE that it ends none"),
            Lock | Start | Free => Some("comes before any fence has ended it"),
            _ => None,
        };
        if let (Some(access), Some(deed)) = (&window.unfenced, deed) {
            self.report(unfenced(access, site, deed));
        }
        match kind {
            Fence | Free => {
                window.unfenced = None;
                self.complete(site, &mut window, None, true);
                let comm = self.engine.comms.find(comm);
                let (first, turn) =
                    comm.map_or((0, 0), |comm| (comm.members.group.at(0).0, comm.checked_turns.get()));
                // The fences of a window that spans jobs take no turns.
                let (opening, log) = (turn.checked_sub(1), std::mem::take(&mut window.log));
                if let Some(opening) = opening {
                    self.publish((context, first, opening), log);
                }
            }
            Lock => {
                window.locks.insert(rank, site.clone());
                window.exclusive.extend(rank.filter(|_| arguments.is_exclusive));
            }
            Unlock => {
                window.locks.remove(&rank);
                rank.iter().for_each(|rank| _ = window.exclusive.remove(rank));
                self.complete(site, &mut window, rank, true);
            }
            Flush | FlushLocal => self.complete(site, &mut window, rank, kind == Flush),
            Start => window.start = Some(site.clone()),
            Complete => {
                window.start = None;
                self.complete(site, &mut window, None, true);
                self.publish(EXPOSURE, std::mem::take(&mut window.log));
            }
            EndExposure => {}
        }
        (kind != Free).then(|| _ = self.own.windows.0.insert(id, window))
    }

    pub fn end_exposure(&mut self, window: Option<WinId>) {
        if let Some(context) = window.and_then(|id| self.window_context(id)) {
            self.own.conflicts.end_exposure(context);
        }
    }

    pub fn report_open_epochs(&mut self, finalize: &Site) {
        for window in std::mem::take(&mut self.own.windows.0).into_values() {
            if let Some(access) = &window.unfenced {
                self.report(unfenced(access, finalize, "comes before any fence has ended it"));
            }
            for opener in window.locks.values().chain(&window.start) {
                let mistake = Mistake::new(Kind::OneSidedEpoch, "an epoch is still open at MPI_Finalize");
                self.report(mistake.with(opener, "opened it"));
            }
        }
    }
}
