//! Spares the firmware one of two first dials that cross, as nearly all do in an all-to-all.
//!
//! A dial waits for a queue pair that the peer is already connecting. If both ends have begun, they would keep only the
//! path with the higher incarnation. So the end that dials with that one puts off its answer to the other, and the
//! other gives up its own dial once it has the path. A dial that has yet to begin when the peer makes a path never does,
//! since it would replace that path under its traffic.

use std::sync::{Mutex, MutexGuard};

use hawser_proto::Peer;
use rustc_hash::FxHashMap;

use crate::executor::{Receiver, Sender, oneshot, unless};

#[derive(Default)]
pub(super) struct Crossings(Mutex<Table>);

#[derive(Default)]
struct Table {
    /// First dials that have been asked for and have not begun, each with whether the peer has made a path since.
    coming: FxHashMap<Peer, bool>,
    /// Those of links that have no path and suspect no route. A link has at most one.
    dials: FxHashMap<Peer, FirstDial>,
    /// Each tells whether the latest answer to that peer has made a path.
    answers: FxHashMap<Peer, Receiver<()>>,
}

struct FirstDial {
    incarnation: u32,
    /// Dropping it cancels the dial.
    keep_going: Option<Sender<()>>,
    /// Answers that are put off, and are told if it makes a path.
    waiting: Vec<Sender<()>>,
}

/// An answer to a peer's dial, for a connection or for datagrams, that is under way.
pub(super) struct Answer<'a> {
    crossings: &'a Crossings,
    peer: Peer,
    incarnation: u32,
    made_path: Option<Sender<()>>,
}

impl Crossings {
    fn table(&self) -> MutexGuard<'_, Table> {
        self.0.lock().expect("no thread panics with the lock")
    }

    /// For a first dial, at the moment that the network asks for it. `has_path` tells of one that the network has yet to see.
    pub fn expect_dial(&self, peer: Peer, has_path: impl FnOnce() -> bool) {
        let mut table = self.table();
        table.coming.insert(peer, has_path());
    }

    /// For one that has ended, perhaps before it began.
    pub fn forget_dial(&self, peer: Peer) {
        self.table().coming.remove(&peer);
    }

    /// Runs a first dial, which may give a path. `None` if the peer has made one instead.
    pub async fn dial<E, P>(
        &self,
        peer: Peer,
        incarnation: u32,
        dial: impl Future<Output = (E, Option<P>)>,
    ) -> Option<(E, Option<P>)> {
        if self.table().coming.remove(&peer) == Some(true) {
            return None;
        }
        let answer = self.table().answers.remove(&peer);
        if let Some(made_path) = answer
            && made_path.await.is_some()
        {
            return None;
        }
        let (keep_going, cancelled) = oneshot();
        let entry = FirstDial { incarnation, keep_going: Some(keep_going), waiting: Vec::new() };
        self.table().dials.insert(peer, entry);
        let outcome = unless(cancelled, dial).await;
        let entry = self.table().dials.remove(&peer).filter(|_| matches!(outcome, Some((_, Some(_)))));
        entry.into_iter().flat_map(|dial| dial.waiting).for_each(|answer| answer.send(()));
        outcome
    }

    /// `None` if a dial of ours has made a path that outranks the peer's. It waits for one that may.
    pub async fn begin_answer(&self, peer: Peer, incarnation: u32) -> Option<Answer<'_>> {
        let (sender, is_needless) = oneshot();
        match self.table().dials.get_mut(&peer).filter(|ours| ours.incarnation > incarnation) {
            Some(ours) => ours.waiting.push(sender),
            None => drop(sender),
        }
        is_needless.await.is_none().then(|| {
            let (made_path, outcome) = oneshot();
            self.table().answers.insert(peer, outcome);
            Answer { crossings: self, peer, incarnation, made_path: Some(made_path) }
        })
    }
}

impl Answer<'_> {
    pub fn has_made_path(mut self) {
        self.made_path.take().into_iter().for_each(|waiting_dial| waiting_dial.send(()));
        let mut table = self.crossings.table();
        table.coming.entry(self.peer).and_modify(|has_path| *has_path = true);
        if let Some(ours) = table.dials.get_mut(&self.peer).filter(|ours| ours.incarnation < self.incarnation)
        {
            ours.keep_going = None;
        }
    }
}

impl Drop for Answer<'_> {
    fn drop(&mut self) {
        self.crossings.table().answers.remove(&self.peer);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::executor::block_on;

    /// Whether our dial runs, which outranks the peer's.
    fn dials(was_reported: bool, is_answered_meanwhile: bool) -> bool {
        let crossings = Arc::new(Crossings::default());
        crossings.expect_dial(Peer(1), || was_reported);
        block_on(async move {
            if is_answered_meanwhile {
                crossings.begin_answer(Peer(1), 2).await.unwrap().has_made_path();
            }
            crossings.dial(Peer(1), 3, async { ((), Some(())) }).await.is_some()
        })
    }

    #[test]
    fn a_dial_does_not_begin_once_the_peer_has_made_a_path() {
        assert_eq!([dials(false, false), dials(true, false), dials(false, true)], [true, false, false]);
    }
}
