//! The engine's state in the user's terms: what it waits for, and which messages nobody has received.

use hawser_boot::status::{CollectiveCall, Status};
use hawser_proto::Peer;
use hawser_proto::envelope::{ANY, Envelope};

use crate::coll::name_of_tag;
use crate::comm::{Communicator, Context};
use crate::p2p::{Op, Owner, Request};
use crate::{Engine, Source, Subject, WinId};

/// How many transfers, messages or locks of one rank are described.
const MOST: usize = 4;

pub(super) struct Describer<'a>(pub &'a mut Engine);

impl Describer<'_> {
    fn name_in_window(&self, window: WinId, rank: i32) -> Option<String> {
        self.0.windows.member(window, rank).map(|peer| self.name_peer(peer))
    }

    pub fn locks_held(&self) -> Vec<String> {
        let windows = &self.0.windows;
        let locks = windows
            .locked_peers()
            .map(|peer| format!("holds a lock on the window of {}", self.name_peer(peer)));
        locks
            .chain(windows.has_locked_all().then(|| "has called MPI_Win_lock_all".into()))
            .take(MOST)
            .collect()
    }

    fn name_peer(&self, peer: Peer) -> String {
        if self.0.p2p.transports.is_of_other_job(peer) {
            "a process of another job".into()
        } else {
            format!("rank {}", peer.0)
        }
    }

    fn name_comm(&self, context: u64) -> String {
        let base = Context::base_of(context);
        match self.0.comms.with_context(Context(base)) {
            _ if base == Context::WORLD.0 => "MPI_COMM_WORLD".into(),
            _ if base == Context::SELF.0 => "MPI_COMM_SELF".into(),
            Some(comm) => format!("a communicator of {}", comm.members.everyone.size()),
            None => "a freed communicator".into(),
        }
    }

    /// The sender, the tag and the communicator, as a receive names them.
    fn name_pattern(&self, comm: &Communicator, Envelope { context, source, tag }: Envelope) -> String {
        let sender = comm.members.remote.peer(source).ok();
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

    /// With the envelope that it sends or waits for.
    fn name_transfer(&self, request: &Request) -> Option<(Option<String>, Envelope)> {
        let envelope = match &request.op {
            Op::Send(send) => send.envelope,
            Op::Receive(receive) => receive.pattern,
            Op::Partitioned(partitioned) => Envelope { context: partitioned.context, source: 0, tag: 0 },
            _ => return None,
        };
        let (peer, comm) =
            (request.peer().map(|peer| self.name_peer(peer)), self.name_comm(envelope.context));
        let text = match (&request.op, request.owner) {
            (Op::Partitioned(partitioned), _) => peer.zip(partitioned.partner).map(|(peer, partner)| {
                let comm = self.name_comm(request.comm.context.get().0);
                format!("{} {peer} with tag {} on {comm}", partitioned.describe(), partner.tag)
            }),
            _ if Context::is_partitioned(envelope.context) => None,
            (_, Owner::Collective(_)) => peer.map(|peer| format!("for {peer} in a collective on {comm}")),
            (Op::Send(send), _) => peer.map(|peer| {
                format!("for {peer} to receive {} bytes with tag {} on {comm}", send.data.len(), envelope.tag)
            }),
            _ => Some(self.name_pattern(&request.comm, envelope)),
        };
        Some((text, envelope))
    }

    pub fn describe_wait(&mut self, subject: Subject, status: &mut Status) {
        let mut contexts = Vec::new();
        match subject {
            Subject::Lock(window, rank) => status.waits.extend(
                self.name_in_window(window, rank).map(|rank| format!("for the lock on the window of {rank}")),
            ),
            Subject::Post(window, rank) => status
                .waits
                .extend(self.name_in_window(window, rank).map(|rank| format!("for MPI_Win_post on {rank}"))),
            Subject::LockPermit { is_exclusive: false } => {
                status.waits.push("for the exclusive locks on the window to end".into())
            }
            Subject::LockPermit { is_exclusive: true } => {
                status.waits.push("for MPI_Win_unlock_all on other ranks".into())
            }
            Subject::Probe(pattern) if pattern.source != Source::Null => {
                if let (Ok(Some((_, envelope))), Some(comm)) =
                    (pattern.resolve(&self.0.comms), self.0.comms.find(pattern.comm))
                {
                    status.waits.push(self.name_pattern(comm, envelope));
                    contexts.push(envelope.context);
                }
            }
            _ => {
                let transfers =
                    self.0.p2p.awaited_requests(subject).filter_map(|request| self.name_transfer(request));
                for (text, envelope) in transfers.take(MOST + 1) {
                    status.waits.extend(text);
                    status.collectives.extend(self.collective_call(self.0.me(), envelope));
                    contexts.push(envelope.context);
                }
            }
        }
        status.waits.dedup();
        contexts.dedup();
        // A message that nearly fits is often the whole explanation.
        for context in contexts {
            let any = Envelope { context, source: ANY, tag: ANY };
            let Some((envelope, from, bytes)) = self
                .0
                .p2p
                .state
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
    pub fn take_unreceived(&mut self) -> (usize, Vec<String>) {
        let (mut count, mut first) = (0, Vec::new());
        for context in self.0.p2p.state.matcher.contexts() {
            while let Some((envelope, from, bytes)) = self.0.p2p.state.drop_unexpected(context) {
                count += 1;
                if first.len() < MOST {
                    first.push(self.name_message(from, envelope, bytes));
                }
            }
        }
        (count, first)
    }
}
