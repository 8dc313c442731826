//! Pairs receives with messages in the standard's order (section 3.5): the oldest that fits wins.

mod queue;

use std::collections::VecDeque;

pub use queue::Place;
use queue::{By, Key, Queue};
use rustc_hash::FxHashMap;

use crate::envelope::{ANY, Envelope};

struct Posted<R> {
    /// Decides between candidates that different wildcards give.
    order: u64,
    receive: R,
}

/// The queues of one context.
struct Mailbox<R, M> {
    posted: Queue<Posted<R>>,
    posted_wildcards: usize,
    unexpected: Queue<M>,
}

/// Receives `R` that wait for a message, and messages `M` that wait for a receive.
///
/// A mailbox is made on first use, so a message may arrive before its communicator exists here.
pub struct Matcher<R, M> {
    /// The mailbox used last, and its context, stay out of the table.
    current: (u64, Box<Mailbox<R, M>>),
    others: FxHashMap<u64, Box<Mailbox<R, M>>>,
    /// Freed contexts whose mailboxes were not empty yet.
    closing: VecDeque<u64>,
    posts: u64,
    entries: usize,
}

impl<R, M> Default for Mailbox<R, M> {
    fn default() -> Self {
        Self { posted: Queue::default(), posted_wildcards: 0, unexpected: Queue::default() }
    }
}

impl<R, M> Default for Matcher<R, M> {
    fn default() -> Self {
        Self {
            current: Default::default(),
            others: Default::default(),
            closing: VecDeque::new(),
            posts: 0,
            entries: 0,
        }
    }
}

#[inline(always)]
fn key_of(envelope: &Envelope) -> Key {
    Key::new(envelope.source, envelope.tag)
}

#[inline(always)]
fn envelope_of(context: u64, key: Key) -> Envelope {
    let (source, tag) = key.source_and_tag();
    Envelope { context, source, tag }
}

#[inline(always)]
fn is_wild(pattern: &Envelope) -> bool {
    pattern.source == ANY || pattern.tag == ANY
}

impl<R, M> Mailbox<R, M> {
    #[inline(always)]
    fn find_message(&mut self, pattern: &Envelope) -> Option<Place> {
        if self.unexpected.is_empty() {
            return None;
        }
        let by = match (pattern.source, pattern.tag) {
            (ANY, ANY) => By::Arrival,
            (ANY, _) => By::Tag,
            (_, ANY) => By::Source,
            _ => By::Both,
        };
        let wanted = key_of(pattern).only(by);
        let found = self.unexpected.scan(|key| key.only(by) == wanted);
        found.unwrap_or_else(|| Some(self.unexpected.chain(by, wanted).next()?.0))
    }

    #[inline(never)]
    fn find_receive_by_index(&mut self, &Envelope { source, tag, .. }: &Envelope) -> Option<Place> {
        if self.posted_wildcards == 0 {
            return Some(self.posted.chain(By::Both, Key::new(source, tag)).next()?.0);
        }
        let candidates =
            [(source, tag), (ANY, tag), (source, ANY), (ANY, ANY)].into_iter().filter_map(|(source, tag)| {
                let (place, posted) = self.posted.chain(By::Both, Key::new(source, tag)).next()?;
                Some((place, posted.order))
            });
        Some(candidates.min_by_key(|&(_, order)| order)?.0)
    }

    #[inline(always)]
    fn remove_receive(&mut self, place: Place) -> R {
        let (key, posted) = self.posted.remove(place);
        self.posted_wildcards -= usize::from(is_wild(&envelope_of(0, key)));
        posted.receive
    }
}

impl<R, M> Matcher<R, M> {
    /// Whether nothing at all is queued.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.entries == 0
    }

    /// Whether nothing is queued in this context, so that the next message to arrive is the oldest.
    #[inline(always)]
    pub fn is_clear(&mut self, context: u64) -> bool {
        self.is_empty() || {
            let mailbox = self.mailbox(context);
            mailbox.posted.is_empty() && mailbox.unexpected.is_empty()
        }
    }

    #[inline(always)]
    pub fn has_no_messages(&mut self, context: u64) -> bool {
        self.mailbox(context).unexpected.is_empty()
    }

    #[inline(always)]
    fn mailbox(&mut self, context: u64) -> &mut Mailbox<R, M> {
        if self.current.0 != context {
            self.switch_to(context);
        }
        &mut self.current.1
    }

    #[inline(never)]
    fn switch_to(&mut self, context: u64) {
        let mailbox = self.others.remove(&context).unwrap_or_default();
        let (context, mailbox) = std::mem::replace(&mut self.current, (context, mailbox));
        self.others.insert(context, mailbox);
    }

    /// Those that may have something queued, in ascending order.
    pub fn contexts(&self) -> Vec<u64> {
        let mut contexts = Vec::from_iter(self.others.keys().copied().chain([self.current.0]));
        contexts.sort_unstable();
        contexts
    }

    /// Queues a receive for which [`Self::take_message`] found nothing.
    #[inline(always)]
    pub fn post(&mut self, pattern: &Envelope, receive: R) -> Place {
        (self.posts, self.entries) = (self.posts + 1, self.entries + 1);
        let order = self.posts;
        let mailbox = self.mailbox(pattern.context);
        mailbox.posted_wildcards += usize::from(is_wild(pattern));
        mailbox.posted.push(key_of(pattern), Posted { order, receive })
    }

    /// Queues a message for which [`Self::take_receive`] found nothing.
    #[inline]
    pub fn queue_unexpected(&mut self, envelope: &Envelope, message: M) -> Place {
        self.entries += 1;
        self.mailbox(envelope.context).unexpected.push(key_of(envelope), message)
    }

    #[inline(always)]
    pub fn take_receive(&mut self, message: &Envelope) -> Option<R> {
        let mailbox = self.mailbox(message.context);
        let found = mailbox.posted.scan(
            #[inline(always)]
            |key| envelope_of(message.context, key).accepts(message),
        );
        let place = found.unwrap_or_else(|| mailbox.find_receive_by_index(message))?;
        let receive = mailbox.remove_receive(place);
        self.entries -= 1;
        Some(receive)
    }

    #[inline(always)]
    pub fn take_message(&mut self, pattern: &Envelope) -> Option<(Envelope, M)> {
        self.take_message_if(pattern, |_| true)
    }

    /// Leaves the oldest that matches in its place, unless it `suits`.
    #[inline(always)]
    pub fn take_message_if(
        &mut self,
        pattern: &Envelope,
        suits: impl FnOnce(&M) -> bool,
    ) -> Option<(Envelope, M)> {
        let mailbox = self.mailbox(pattern.context);
        let place = mailbox.find_message(pattern).filter(|place| suits(mailbox.unexpected.get(*place).1))?;
        let (key, message) = mailbox.unexpected.remove(place);
        self.entries -= 1;
        Some((envelope_of(pattern.context, key), message))
    }

    pub fn peek_message(&mut self, pattern: &Envelope) -> Option<(Envelope, &M)> {
        let mailbox = self.mailbox(pattern.context);
        let place = mailbox.find_message(pattern)?;
        let (key, message) = mailbox.unexpected.get(place);
        Some((envelope_of(pattern.context, key), message))
    }

    /// Whether the receive that was posted at `place` is still unmatched.
    pub fn is_posted(&mut self, context: u64, place: Place, is_it: impl FnOnce(&R) -> bool) -> bool {
        self.mailbox(context).posted.occupant(place).is_some_and(|posted| is_it(&posted.receive))
    }

    /// Removes it if so.
    pub fn cancel_receive(
        &mut self,
        context: u64,
        place: Place,
        is_it: impl FnOnce(&R) -> bool,
    ) -> Option<R> {
        self.is_posted(context, place, is_it).then_some(())?;
        let mailbox = self.mailbox(context);
        let receive = mailbox.remove_receive(place);
        self.entries -= 1;
        Some(receive)
    }

    /// Removes the message that was queued at `place`, if it is still unmatched.
    pub fn cancel_message(
        &mut self,
        context: u64,
        place: Place,
        is_it: impl FnOnce(&M) -> bool,
    ) -> Option<M> {
        let unexpected = &mut self.mailbox(context).unexpected;
        unexpected.occupant(place).is_some_and(is_it).then_some(())?;
        let (_, message) = unexpected.remove(place);
        self.entries -= 1;
        Some(message)
    }

    /// Gives back a freed context's memory, now or once its pending receives have ended.
    pub fn close(&mut self, context: u64) {
        self.mailbox(0);
        self.closing.push_back(context);
        // Looking at two per call empties the list over time, at constant cost.
        for _ in 0..2 {
            let Some(context) = self.closing.pop_back() else { break };
            if self
                .others
                .get(&context)
                .is_some_and(|left| !left.posted.is_empty() || !left.unexpected.is_empty())
            {
                self.closing.push_front(context);
            } else {
                self.others.remove(&context);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn take_first(
        list: &mut Vec<(Envelope, u32)>,
        fits: impl Fn(&Envelope) -> bool,
    ) -> Option<(Envelope, u32)> {
        list.iter().position(|(envelope, _)| fits(envelope)).map(|at| list.remove(at))
    }

    #[test]
    fn matching_agrees_with_two_plain_lists_at_any_depth() {
        for seed in 0..60 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut matcher = Matcher::<u32, u32>::default();
            let (mut posted, mut unexpected, mut places) = (Vec::new(), Vec::new(), FxHashMap::default());
            let lowest = if seed % 3 == 0 { 0 } else { ANY };
            for id in 0..3000 {
                let (context, post_share) = (rng.u64(..2), [15, 85][id as usize / 300 % 2]);
                if rng.u8(..100) < post_share {
                    let pattern = Envelope { context, source: rng.i32(lowest..4), tag: rng.i32(lowest..8) };
                    let expected = take_first(&mut unexpected, |message| pattern.accepts(message));
                    assert_eq!(
                        matcher.peek_message(&pattern).map(|(envelope, &id)| (envelope, id)),
                        expected
                    );
                    assert_eq!(matcher.take_message(&pattern), expected, "seed {seed}");
                    if expected.is_none() {
                        places.insert(id, matcher.post(&pattern, id));
                        posted.push((pattern, id));
                    }
                } else {
                    let message = Envelope { context, source: rng.i32(0..4), tag: rng.i32(0..8) };
                    let expected = take_first(&mut posted, |pattern| pattern.accepts(&message));
                    assert_eq!(matcher.take_receive(&message), expected.map(|(_, id)| id), "seed {seed}");
                    if expected.is_none() {
                        places.insert(id, matcher.queue_unexpected(&message, id));
                        unexpected.push((message, id));
                    }
                }
                if id % 50 == 0 && !posted.is_empty() {
                    let (pattern, id) = posted.remove(rng.usize(..posted.len()));
                    for expected in [Some(id), None] {
                        assert_eq!(
                            matcher.cancel_receive(pattern.context, places[&id], |&other| other == id),
                            expected
                        );
                    }
                }
                if id % 50 == 25 && !unexpected.is_empty() {
                    let (message, id) = unexpected.remove(rng.usize(..unexpected.len()));
                    for expected in [Some(id), None] {
                        assert_eq!(
                            matcher.cancel_message(message.context, places[&id], |&other| other == id),
                            expected
                        );
                    }
                }
                assert_eq!(matcher.is_empty(), posted.is_empty() && unexpected.is_empty());
            }
        }
    }

    #[test]
    fn a_receive_outlives_its_freed_context() {
        let mut matcher = Matcher::<u32, u32>::default();
        let envelope = Envelope { context: 8, source: 1, tag: 2 };
        matcher.post(&envelope, 7);
        matcher.close(8);
        assert_eq!(matcher.take_receive(&envelope), Some(7));
        matcher.close(12);
        assert!(matcher.others.is_empty());
    }
}
