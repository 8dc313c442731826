//! Comparing each message with its receive.
//!
//! A sender announces each message in a note. Messages with one envelope match in the order of their sends, and go to
//! receives in the order in which those were posted. So a receive that ends can tell which announcement is its own.

use std::collections::{BTreeMap, VecDeque};

use hawser_data::Signature;
use hawser_proto::Peer;
use hawser_proto::envelope::ANY;
use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};

use super::Check;
use super::arguments::{Arguments, Data};
use super::ledger::digest;
use super::notes::Note;
use super::report::{Kind, Mistake, Site};
use crate::p2p::Op;
use crate::{MessageId, RequestId, Source, Status};

/// An envelope: the context, the source and the tag. A receive's may have wildcards.
pub(super) type Key = (u64, i32, i32);
/// A receive's envelope, and its place in the order of posting.
pub(super) type Posting = (Key, u64);

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Announcement {
    /// Among all of its sender's.
    number: u64,
    signature: Signature,
    digest: Option<u64>,
}

struct Expected {
    site: Site,
    announcement: Announcement,
    is_buffered: bool,
}

#[derive(Clone)]
pub(super) struct Outgoing {
    pub to: Peer,
    key: Key,
    data: Data,
}

#[derive(Clone)]
pub(super) enum Incoming {
    Matching(Key, Data),
    Claimed(MessageId, Data),
}

struct Posted {
    site: Site,
    /// `None` for a blocking receive.
    request: Option<RequestId>,
    data: Data,
    /// What a matched probe has set aside for it.
    claimed: Option<Expected>,
}

#[derive(Default)]
pub(super) struct Messages {
    expected: FxHashMap<Key, VecDeque<Expected>>,
    posted: BTreeMap<Posting, Posted>,
    /// With the site of the probe.
    claimed: FxHashMap<MessageId, (Site, Expected)>,
    count: u64,
    /// The peers that have had announcements, and those that get no more.
    listeners: FxHashSet<Peer>,
    retracted: FxHashSet<Peer>,
    /// This rank cannot tell any more which announcement is whose.
    is_lost: bool,
}

/// No message has this envelope.
const CLAIMED: Key = (u64::MAX, ANY, ANY);

fn sends(announcement: &Announcement, (_, _, tag): Key) -> String {
    format!("sends {} with tag {tag}", announcement.signature)
}

fn misfit(expected: &Expected, posted: &Posted) -> Option<Mistake> {
    let (sent, Data { datatype, buffer, .. }) = (expected.announcement.signature, &posted.data);
    let what = match sent.bytes > buffer.len() {
        true => "a message is longer than its receive",
        false if datatype.signature(sent.bytes).fits(&sent) => return None,
        false => "a message is received as other types than it was sent",
    };
    let mistake = Mistake::new(Kind::TypeMismatch, what).with(&expected.site, format_args!("sends {sent}"));
    Some(mistake.with(&posted.site, format_args!("receives {}", posted.data.signature())))
}

fn buffered(site: &Site, announcement: &Announcement, key: Key) -> Mistake {
    let what =
        "a send has ended only because MPI buffered it, and the job would deadlock with a longer message";
    Mistake::new(Kind::BufferedSend, what).with(site, sends(announcement, key))
}

impl Check<'_> {
    pub fn outgoing(&self, arguments: &Arguments) -> Option<Outgoing> {
        let comm = self.engine.comms.find(arguments.comm?)?;
        let to = comm.members.remote.get(usize::try_from(arguments.rank?).ok()?)?;
        let key = (comm.context.get().0, comm.rank as i32, arguments.send_tag);
        Some(Outgoing { to, key, data: arguments.send.data(self.engine)? })
    }

    pub fn incoming(&self, arguments: &Arguments) -> Option<Incoming> {
        let data = || arguments.receive.data(self.engine);
        if let Some(message) = arguments.message {
            return Some(Incoming::Claimed(message, data().filter(|_| message != MessageId::NO_PROC)?));
        }
        let source = match arguments.source? {
            Source::Rank(rank) => rank,
            Source::Any => ANY,
            Source::Null => return None,
        };
        let context = self.engine.comms.find(arguments.comm?)?.context.get().0;
        Some(Incoming::Matching((context, source, arguments.receive_tag.unwrap_or(ANY)), data()?))
    }

    /// Call it just before the message is sent.
    pub fn announce(&mut self, site: &Site, send: &Outgoing, digest: Option<u64>) -> Option<Announcement> {
        let messages = &mut self.own.messages;
        if messages.retracted.contains(&send.to) || self.engine.p2p.transports.is_of_other_job(send.to) {
            return None;
        }
        messages.listeners.insert(send.to);
        messages.count += 1;
        let announcement = Announcement { number: messages.count, signature: send.data.signature(), digest };
        let site = self.introduce(send.to, site);
        self.send_note(send.to, &Note::Message { site, key: send.key, announcement });
        Some(announcement)
    }

    /// The receiver reports it, since only it can tell this from a message that is never received.
    pub fn tell_of_buffering(&mut self, site: &Site, send: &Outgoing, announcement: Announcement) {
        if !self.own.messages.retracted.contains(&send.to) {
            self.send_note(send.to, &Note::Buffered { site: site.number, key: send.key, announcement });
        }
    }

    pub fn retract_from(&mut self, peer: Peer) {
        if self.own.messages.retracted.insert(peer) && self.own.messages.listeners.remove(&peer) {
            self.send_note(peer, &Note::Retraction);
        }
    }

    pub fn retract_from_all(&mut self) {
        Vec::from_iter(self.own.messages.listeners.clone())
            .into_iter()
            .for_each(|peer| self.retract_from(peer));
    }

    pub fn stop_comparing_messages(&mut self) {
        let messages = &mut self.own.messages;
        (messages.expected, messages.posted, messages.claimed) = Default::default();
        messages.is_lost = true;
    }

    pub fn expect_message(&mut self, site: Site, key: Key, announcement: Announcement) {
        if !self.own.messages.is_lost {
            let queue = self.own.messages.expected.entry(key).or_default();
            queue.push_back(Expected { site, announcement, is_buffered: false });
        }
    }

    pub fn hear_of_buffering(&mut self, site: Site, key: Key, announcement: Announcement) {
        let mut queue = self.own.messages.expected.get_mut(&key).into_iter().flatten();
        match queue.find(|expected| expected.announcement.number == announcement.number) {
            Some(expected) => expected.is_buffered = true,
            None => self.report(buffered(&site, &announcement, key)),
        }
    }

    pub fn forget_messages_of(&mut self, peer: Peer) {
        self.own.messages.expected.retain(|_, queue| queue[0].site.rank != peer.0);
    }

    pub fn post(&mut self, site: &Site, receive: &Incoming) -> Option<Posting> {
        let messages = &mut self.own.messages;
        let (key, data, claimed) = match receive {
            _ if messages.is_lost => return None,
            Incoming::Matching(key, data) => (*key, data, None),
            Incoming::Claimed(message, data) => (CLAIMED, data, Some(messages.claimed.remove(message)?.1)),
        };
        messages.count += 1;
        let posted = Posted { site: site.clone(), request: None, data: data.clone(), claimed };
        messages.posted.insert((key, messages.count), posted);
        Some((key, messages.count))
    }

    pub fn name_request(&mut self, posting: Posting, request: RequestId) {
        self.own.messages.posted.entry(posting).and_modify(|posted| posted.request = Some(request));
    }

    /// The announcement of the message that a receive or a probe has matched. `order` is its place among the posted.
    fn take_expected(&mut self, context: u64, order: u64, status: &Status) -> Option<Expected> {
        let (Source::Rank(source), Some(tag), false) = (status.source, status.tag, status.cancelled) else {
            return None;
        };
        let (key, mut earlier) = ((context, source, tag), 0);
        for pattern in [key, (context, ANY, tag), (context, source, ANY), (context, ANY, ANY)] {
            let posted = self.own.messages.posted.range((pattern, 0)..(pattern, order));
            // Each of these has matched, or else it would have taken this message.
            let requests = posted.filter_map(|(_, posted)| self.engine.p2p.request(posted.request?).ok());
            let took_alike = requests.map(|request| match request.op {
                Op::Receive(_) => {
                    Some((request.status.source, request.status.tag) == (status.source, status.tag))
                }
                // `MPI_Isendrecv` has no status until its receive has ended.
                _ => (pattern == key).then_some(!request.status.cancelled),
            });
            let Some(count) = took_alike.map(|alike| alike.map(usize::from)).sum::<Option<usize>>() else {
                self.stop_comparing_messages();
                return None;
            };
            earlier += count;
        }
        let queue = self.own.messages.expected.get_mut(&key)?;
        let expected = queue.remove(earlier);
        if queue.is_empty() {
            self.own.messages.expected.remove(&key);
        }
        expected
    }

    /// Receives that end in one call come here in the order of their posting. `may_read` says that the program has had
    /// the chance to touch the buffer, and that the buffer is still there.
    pub fn receive(&mut self, posting: Posting, status: &Status, may_read: bool) {
        let Some(mut posted) = self.own.messages.posted.remove(&posting) else { return };
        let ((context, ..), order) = posting;
        let Some(expected) = posted.claimed.take().or_else(|| self.take_expected(context, order, status))
        else {
            return;
        };
        let Expected { site, announcement, is_buffered } = &expected;
        if *is_buffered {
            let mistake = buffered(site, announcement, (context, ANY, status.tag.unwrap_or(ANY)));
            self.report(mistake.with(&posted.site, "receives it, but only afterwards"));
        }
        if let Some(mistake) = misfit(&expected, &posted) {
            return self.report(mistake);
        }
        let received = || digest(&posted.data.buffer.part(0, announcement.signature.bytes));
        if may_read && announcement.digest.is_some_and(|sent| received().is_some_and(|here| here != sent)) {
            let what = "the program or another receive changed a message's buffer, at either end, while MPI was still using it";
            let mistake = Mistake::new(Kind::BufferChanged, what).with(site, "sends it");
            self.report(mistake.with(&posted.site, "has ended with other data than was sent"));
        }
    }

    pub fn claim(&mut self, site: &Site, arguments: &Arguments, message: MessageId, status: &Status) {
        let context = arguments.comm.and_then(|comm| Some(self.engine.comms.find(comm)?.context.get().0));
        if let Some(expected) = context.and_then(|context| self.take_expected(context, u64::MAX, status)) {
            self.own.messages.claimed.insert(message, (site.clone(), expected));
        }
    }

    /// For a receive that has failed for its length: a posted one that the next message for it does not fit.
    pub fn find_misfit(&self) -> Option<Mistake> {
        let Messages { posted, expected, .. } = &self.own.messages;
        posted.iter().find_map(|(&((context, source, tag), _), posted)| {
            let accepts =
                |key: &Key| key.0 == context && [ANY, key.1].contains(&source) && [ANY, key.2].contains(&tag);
            let mut candidates = expected.iter().filter(|(key, _)| accepts(key)).map(|(_, queue)| &queue[0]);
            let only = posted.claimed.as_ref().or(candidates.next().filter(|_| candidates.next().is_none()));
            misfit(only?, posted)
        })
    }

    /// For `MPI_Finalize`, once every rank is there.
    pub fn report_unreceived(&mut self) {
        let Messages { expected, claimed, posted, .. } = std::mem::take(&mut self.own.messages);
        let lost = || Mistake::new(Kind::UnreceivedMessage, "a message to this rank was never received");
        for (probe, expected) in claimed.into_values() {
            let mistake =
                lost().with(&expected.site, format_args!("sends {}", expected.announcement.signature));
            self.report(mistake.with(&probe, "has matched it, but no MPI_Mrecv has followed"));
        }
        // A receive that was never ended may have had any of them, and has been reported itself.
        let mut left = Vec::from_iter(expected.into_iter().filter(|_| posted.is_empty()));
        left.sort_by_key(|(key, _)| *key);
        for (key, queue) in left {
            self.report(lost().with(&queue[0].site, sends(&queue[0].announcement, key)));
        }
    }
}
