//! The engine's state in the user's terms: what it waits for, and which messages nobody has received.

use hawser_boot::status::{CollectiveCall, Status};
use hawser_proto::Peer;
use hawser_proto::envelope::{ANY, Envelope};

use super::collective::name_of_tag;
use super::request::{Held, Owner, Phase, Request, Work};
use crate::objects::Context;
use crate::{CommId, Engine, LockKind, Pattern, RequestId, Source, WinId};

/// How many transfers or messages of one rank are described.
const MOST: usize = 4;

/// What a thread waits for.
#[derive(Clone, Copy)]
pub enum Subject {
    Request(RequestId),
    Probe(Pattern),
    /// With a rank in the window's group.
    Lock(WinId, i32),
    Post(WinId, i32),
    Pass(LockKind),
    /// Any of the pending requests.
    Unknown,
}

impl Engine {
    /// Whether nothing is under way that could end a wait without another rank's next call.
    pub(crate) fn is_at_rest(&self) -> bool {
        let is_external = |request: &Request| {
            request.phase == Phase::Active && matches!(request.work, Work::External { .. })
        };
        self.outbox.is_empty()
            && !self.inbox.flow.expects_overdraft()
            && self.links.network.as_ref().is_none_or(|network| network.is_idle())
            && !self.inbox.requests.iter().any(is_external)
    }

    pub(super) fn name_peer(&self, peer: Peer) -> String {
        if self.links.is_of_other_job(peer) {
            "a process of another job".into()
        } else {
            format!("rank {}", peer.0)
        }
    }

    fn name_comm(&self, context: u64) -> String {
        let base = Context::base_of(context);
        match self.comms.iter().find(|comm| comm.context.0 == base) {
            _ if base == Context::WORLD.0 => "MPI_COMM_WORLD".into(),
            _ if base == Context::SELF.0 => "MPI_COMM_SELF".into(),
            Some(comm) => format!("a communicator of {}", comm.members.everyone.size()),
            None => "a freed communicator".into(),
        }
    }

    /// The sender, the tag and the communicator, as a receive names them.
    fn name_pattern(&self, comm: CommId, Envelope { context, source, tag }: Envelope) -> String {
        let sender = self.comms.get(comm.0).and_then(|comm| comm.members.remote.peer(source).ok());
        let sender = sender.map_or_else(
            || if source == ANY { "any rank".into() } else { format!("its rank {source}") },
            |peer| self.name_peer(peer),
        );
        let tag = if tag == ANY { "any tag".into() } else { format!("tag {tag}") };
        format!("for a message from {sender} with {tag} on {}", self.name_comm(context))
    }

    fn collective_call(&self, rank: Peer, envelope: Envelope) -> Option<CollectiveCall> {
        let (turn, name) = name_of_tag(envelope.tag).filter(|_| Context::is_collective(envelope.context))?;
        let communicator = self.name_comm(envelope.context);
        Some(CollectiveCall { turn: (envelope.context, turn), name, rank: rank.0, communicator })
    }

    fn name_transfer(&self, request: &Request) -> Option<String> {
        let Request { comm, envelope, peer, .. } = *request;
        let is_collective = matches!(request.owner, Owner::Collective(_));
        Some(match request.work {
            _ if Context::is_partitioned(envelope.context) => {
                let Some(Held::Partitions(partitions)) = &request.held else { return None };
                let (wait, (_, tag)) = (partitions.describe(), partitions.partner?);
                let comm = self.name_comm(self.comms.get(comm.0)?.context.0);
                format!("{wait} {} with tag {tag} on {comm}", self.name_peer(peer))
            }
            Work::Receive | Work::Send(_) if is_collective => {
                let sender = || self.comms.get(comm.0)?.members.everyone.peer(envelope.source).ok();
                let other = if request.work == Work::Receive { sender()? } else { peer };
                format!(
                    "for {} in a collective on {}",
                    self.name_peer(other),
                    self.name_comm(envelope.context)
                )
            }
            Work::Receive => self.name_pattern(comm, envelope),
            Work::Send(_) => format!(
                "for {} to receive {} bytes with tag {} on {}",
                self.name_peer(peer),
                request.buffer.len(),
                envelope.tag,
                self.name_comm(envelope.context)
            ),
            _ => return None,
        })
    }

    pub(crate) fn account_for(&mut self, subject: Subject, status: &mut Status) {
        let mut contexts = Vec::new();
        match subject {
            Subject::Lock(window, rank) => status.waits.extend(
                self.name_in_window(window, rank).map(|rank| format!("for the lock on the window of {rank}")),
            ),
            Subject::Post(window, rank) => status
                .waits
                .extend(self.name_in_window(window, rank).map(|rank| format!("for MPI_Win_post on {rank}"))),
            Subject::Pass(LockKind::Shared) => {
                status.waits.push("for the exclusive locks on the window to end".into())
            }
            Subject::Pass(LockKind::Exclusive) => {
                status.waits.push("for MPI_Win_unlock_all on other ranks".into())
            }
            Subject::Probe(pattern) if pattern.source != Source::Null => {
                let envelope = self.resolve(pattern).ok().flatten().map(|(_, envelope)| envelope);
                status.waits.extend(envelope.map(|envelope| self.name_pattern(pattern.comm, envelope)));
                contexts.extend(envelope.map(|envelope| envelope.context));
            }
            _ => {
                for request in self.awaited_requests(subject).take(MOST + 1) {
                    status.waits.extend(self.name_transfer(request));
                    status.collectives.extend(self.collective_call(self.me(), request.envelope));
                    contexts.push(request.envelope.context);
                }
            }
        }
        status.waits.dedup();
        contexts.dedup();
        // A message that nearly fits is often the whole explanation.
        for context in contexts {
            let any = Envelope { context, source: ANY, tag: ANY };
            let Some((envelope, from, bytes)) = self
                .inbox
                .matcher
                .peek_message(&any)
                .map(|(envelope, message)| (envelope, message.from, message.bytes))
            else {
                continue;
            };
            match self.collective_call(from, envelope) {
                Some(call) => status.collectives.push(call),
                None => status
                    .notes
                    .push(format!("has not received {}", self.name_message(from, envelope, bytes))),
            }
        }
    }

    fn name_message(&self, from: Peer, envelope: Envelope, bytes: usize) -> String {
        if Context::is_partitioned(envelope.context) {
            return format!("{bytes} bytes from {} in a partitioned send", self.name_peer(from));
        }
        let kind = self
            .collective_call(from, envelope)
            .map_or(format!("with tag {}", envelope.tag), |call| format!("in {}", call.name));
        format!("{bytes} bytes from {} {kind} on {}", self.name_peer(from), self.name_comm(envelope.context))
    }

    /// For `MPI_Finalize`: how many messages have come that nobody has received, and the first few, which are dropped.
    pub(crate) fn take_unreceived(&mut self) -> (usize, Vec<String>) {
        let (mut count, mut first) = (0, Vec::new());
        for context in self.inbox.matcher.contexts() {
            while let Some((envelope, message)) =
                self.inbox.matcher.take_message(&Envelope { context, source: ANY, tag: ANY })
            {
                self.inbox.unpark(&message);
                count += 1;
                if first.len() < MOST {
                    first.push(self.name_message(message.from, envelope, message.bytes));
                }
            }
        }
        (count, first)
    }
}
