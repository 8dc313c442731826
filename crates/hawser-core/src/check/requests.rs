//! Operations from their start to their end: the buffers that they hold, and the requests that the program forgets.

use std::collections::BTreeMap;
use std::ops::Range;

use rustc_hash::FxHashSet;

use super::Check;
use super::arguments::{Arguments, Data, Manner, Results, Role};
use super::ledger::{Entry, Ledger, Use, digest, ranges};
use super::messages::{Announcement, Incoming, Outgoing, Posting};
use super::report::{Kind, Mistake, Site};
use crate::p2p::Op;
use crate::{RequestId, Status};

/// What an operation does each time that it is started.
#[derive(Clone, Default)]
pub(super) struct Transfer {
    pub reads: Vec<Data>,
    pub writes: Vec<Data>,
    pub outgoing: Option<Outgoing>,
    pub incoming: Option<Incoming>,
}

/// An operation that has been started.
#[derive(Default)]
pub(super) struct Flight {
    entries: Vec<Entry>,
    /// Of each buffer that it reads.
    digests: Vec<Option<u64>>,
    /// Of the start of a receive's buffer.
    head: Option<u64>,
    announcement: Option<Announcement>,
    posting: Option<Posting>,
}

pub(super) struct Operation {
    site: Site,
    transfer: Transfer,
    flight: Option<Flight>,
    is_persistent: bool,
}

#[derive(Default)]
pub(super) struct Requests {
    all: BTreeMap<RequestId, Operation>,
    /// The buffers of these, and those of one-sided calls.
    pub buffers: Ledger<Site>,
    /// The sites that have given one buffer to several operations.
    repeating: FxHashSet<u32>,
}

/// A receive's count is often larger than any message, so this keeps within the first page.
fn digest_of_head(data: &Data) -> Option<u64> {
    const PAGE_BYTES: usize = 4096;
    let start = data.buffer.contiguous()?.addr();
    digest(&data.buffer.part(0, data.buffer.len().min(PAGE_BYTES - start % PAGE_BYTES)))
}

pub(super) fn changed(site: &Site, ender: &Site) -> Mistake {
    let mistake = Mistake::new(Kind::BufferChanged, "a buffer was changed while MPI was still using it");
    mistake.with(site, "gave MPI the buffer").with(ender, "would have given it back")
}

impl Check<'_> {
    pub fn describe_message(&self, arguments: &Arguments) -> Transfer {
        let (outgoing, incoming) = (self.outgoing(arguments), self.incoming(arguments));
        let writes = Vec::from_iter(incoming.as_ref().and_then(|_| arguments.receive.data(self.engine)));
        let is_read = outgoing.is_some() && !(arguments.replaces && incoming.is_some());
        let reads = Vec::from_iter(arguments.send.data(self.engine).filter(|_| is_read));
        Transfer { reads, writes, outgoing, incoming }
    }

    /// Reports a buffer that something else has in use.
    ///
    /// Benchmarks and tests let a loop receive into one buffer what nobody will read. So where `may_repeat`, a site may
    /// write again exactly where it writes already. If the data differs, the digests show that later.
    pub fn look_for_overlap(&mut self, site: &Site, usage: Use, range: Range<usize>, may_repeat: bool) {
        let buffers = &self.own.requests.buffers;
        if may_repeat && usage == Use::Write && buffers.user_of(usage, &range) == Some(site) {
            self.own.requests.repeating.insert(site.number);
            return;
        }
        let Some((other_use, other)) = buffers.clashes(usage, range).next() else { return };
        let what = "a buffer overlaps one that MPI is still using";
        let mistake =
            Mistake::new(Kind::BufferOverlap, what).with(other, format_args!("{} it", other_use.verb()));
        self.report(mistake.with(site, format_args!("{} it too", usage.verb())));
    }

    /// `may_read` is false if the buffers do not hold their data yet.
    fn start(&mut self, site: &Site, transfer: &Transfer, is_blocking: bool, may_read: bool) -> Flight {
        let mut flight = Flight::default();
        let may_repeat = !is_blocking && transfer.writes.len() == 1;
        for (usage, all) in [(Use::Read, &transfer.reads), (Use::Write, &transfer.writes)] {
            for range in all.iter().flat_map(ranges) {
                self.look_for_overlap(site, usage, range.clone(), may_repeat);
                flight.entries.push(self.own.requests.buffers.enter(usage, range, site.clone()));
            }
        }
        if may_read && (!is_blocking || transfer.outgoing.is_some()) {
            flight.digests = transfer.reads.iter().map(|data| digest(&data.buffer)).collect();
        }
        if let Some(send) = &transfer.outgoing {
            flight.announcement = self.announce(site, send, flight.digests.first().copied().flatten());
        }
        if let Some(receive) = &transfer.incoming {
            flight.posting = self.post(site, receive);
            flight.head =
                transfer.writes.first().filter(|_| may_read && !is_blocking).and_then(digest_of_head);
        }
        flight
    }

    /// Call it just before the call that begins the operation.
    pub fn begin(&mut self, site: &Site, transfer: Transfer, manner: Manner) -> Operation {
        self.compare_with_variables(site, transfer.reads.iter().chain(&transfer.writes));
        let is_persistent = manner == Manner::Persistent;
        let flight = (!is_persistent).then(|| self.start(site, &transfer, manner == Manner::Blocking, true));
        Operation { site: site.clone(), transfer, flight, is_persistent }
    }

    /// For when that call has returned. `results` is `None` if it has failed.
    pub fn follow(&mut self, mut operation: Operation, results: Option<&Results>) {
        match results.and_then(|results| results.request) {
            // Many operations share that id, so nothing can be told of their ends.
            None | Some(RequestId::COMPLETED) => {
                let was_buffered = !self.engine.p2p.take_deadlocked_sends().is_empty();
                let status = results.and_then(|results| results.statuses.first()).map(|(_, status)| status);
                self.land(&mut operation, status, was_buffered, None);
            }
            Some(request) => {
                let posting = operation.flight.as_ref().and_then(|flight| flight.posting);
                posting.into_iter().for_each(|posting| self.name_request(posting, request));
                self.own.requests.all.insert(request, operation);
            }
        }
    }

    /// With an `ender`, the buffers are looked at.
    fn land(
        &mut self,
        operation: &mut Operation,
        status: Option<&Status>,
        was_buffered: bool,
        ender: Option<&Site>,
    ) {
        let Operation { site, transfer, flight, .. } = operation;
        let Some(flight) = flight.take() else { return };
        self.own.requests.buffers.remove(&flight.entries);
        let mut reads = transfer.reads.iter().zip(&flight.digests);
        if let Some(ender) = ender
            && reads.any(|(data, before)| digest(&data.buffer) != *before)
        {
            self.report(changed(site, ender));
        }
        if let (true, Some(send), Some(announcement)) =
            (was_buffered, &transfer.outgoing, flight.announcement)
        {
            self.tell_of_buffering(site, send, announcement);
        }
        match (flight.posting, status) {
            (Some(posting), Some(status)) => self.receive(posting, status, ender.is_some()),
            (Some(_), None) => self.stop_comparing_messages(),
            (None, _) => {}
        }
    }

    /// For a call that is given requests.
    pub fn before_requests(&mut self, site: &Site, arguments: &Arguments) {
        for &id in
            arguments.requests.iter().flatten().filter(|_| !matches!(arguments.role, Role::Test | Role::Peek))
        {
            let Some(mut operation) = self.own.requests.all.remove(&id) else { continue };
            match (arguments.role, &operation.flight, &operation.transfer) {
                (Role::Start, None, transfer) => {
                    let flight = self.start(&operation.site, transfer, false, !arguments.is_staged);
                    flight.posting.into_iter().for_each(|posting| self.name_request(posting, id));
                    operation.flight = Some(flight);
                }
                (Role::Wait, Some(Flight { head: Some(head), .. }), Transfer { writes, .. })
                    if !self.own.requests.repeating.contains(&operation.site.number)
                        && self.is_unmatched(id)
                        && digest_of_head(&writes[0]) != Some(*head) =>
                {
                    self.report(changed(&operation.site, site));
                }
                (Role::Cancel, Some(_), Transfer { outgoing: Some(send), .. }) => self.retract_from(send.to),
                (Role::Free, ..) => {
                    self.land(&mut operation, None, false, None);
                    continue;
                }
                _ => {}
            }
            self.own.requests.all.insert(id, operation);
        }
    }

    fn is_unmatched(&mut self, id: RequestId) -> bool {
        self.engine.p2p.request(id).is_ok_and(|request| matches!(request.op, Op::Receive(_)))
            && self.engine.p2p.state.is_posted(id)
    }

    /// For a wait or a test that has succeeded.
    pub fn after_requests(&mut self, site: &Site, arguments: &Arguments, results: &Results) {
        let buffered = self.engine.p2p.take_deadlocked_sends();
        let ended = results.statuses.iter().filter_map(|(index, status)| {
            let id = (*arguments.requests.get(*index)?)?;
            Some((id, self.own.requests.all.remove(&id)?, status))
        });
        let mut ended = Vec::from_iter(ended);
        ended.sort_by_key(|(_, operation, _)| Some(operation.flight.as_ref()?.posting?.1));
        for (id, mut operation, status) in ended {
            let ender = Some(site).filter(|_| !arguments.is_staged);
            self.land(&mut operation, Some(status), buffered.contains(&id), ender);
            if operation.is_persistent || arguments.role == Role::Peek {
                self.own.requests.all.insert(id, operation);
            }
        }
    }

    pub fn report_leaked_requests(&mut self) {
        for operation in std::mem::take(&mut self.own.requests.all).into_values() {
            let deed = match operation.flight {
                Some(_) => "made it, and no wait or test has ended it",
                None => "made it, and it has not been freed",
            };
            let mistake = Mistake::new(Kind::LeakedRequest, "a request is left at MPI_Finalize");
            self.report(mistake.with(&operation.site, deed));
        }
    }
}
