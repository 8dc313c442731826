//! What the checkers of two ranks tell each other.
//!
//! A note travels in the channel to its peer, outside matching and flow control. So it has arrived by the time that
//! any later message from its sender has.

use std::ops::Range;
use std::sync::Arc;

use hawser_proto::Peer;
use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};

use super::Check;
use super::collectives::{Meeting, Share};
use super::conflicts::Era;
use super::ledger::Use;
use super::messages::{Announcement, Key};
use super::report::{Caller, Site};

/// Sites go by their numbers.
#[derive(Serialize, Deserialize)]
pub(super) enum Note {
    /// Comes before the first use of its number.
    Site(Caller),
    Message {
        site: u32,
        key: Key,
        announcement: Announcement,
    },
    /// That message's send could only end from a copy.
    Buffered {
        site: u32,
        key: Key,
        announcement: Announcement,
    },
    /// The sender's announcements may not fit its messages, and it makes no more.
    Retraction,
    Collective {
        site: u32,
        meeting: Meeting,
        share: Share,
    },
    Accesses {
        window: u64,
        era: Era,
        accesses: Vec<(u32, Use, Range<usize>)>,
    },
}

#[derive(Default)]
pub(super) struct Post {
    introduced: FxHashSet<(Peer, u32)>,
    sites: FxHashMap<(Peer, u32), Site>,
    /// The notes of which more pieces follow.
    partial: FxHashMap<Peer, Vec<u8>>,
}

impl Check<'_> {
    pub fn send_note(&mut self, to: Peer, note: &Note) {
        self.engine.p2p.send_note(to, postcard::to_allocvec(note).expect("a note can be encoded"));
    }

    /// The number by which `peer` knows `site`.
    pub fn introduce(&mut self, peer: Peer, site: &Site) -> u32 {
        if self.own.post.introduced.insert((peer, site.number)) {
            self.send_note(peer, &Note::Site(Caller::clone(site)));
        }
        site.number
    }

    /// Acts on the notes that polls have brought in.
    pub fn read_notes(&mut self) {
        while let Some((from, piece, is_last)) = self.engine.p2p.state.notes.pop_front() {
            let whole = match self.own.post.partial.remove(&from) {
                Some(mut start) => {
                    start.extend(piece);
                    start
                }
                None => piece,
            };
            if is_last {
                self.read_note(from, postcard::from_bytes(&whole).expect("ranks write notes alike"));
            } else {
                self.own.post.partial.insert(from, whole);
            }
        }
    }

    fn read_note(&mut self, from: Peer, note: Note) {
        let known = |site: u32| self.own.post.sites[&(from, site)].clone();
        match note {
            Note::Site(caller) => _ = self.own.post.sites.insert((from, caller.number), Arc::new(caller)),
            Note::Message { site, key, announcement } => self.expect_message(known(site), key, announcement),
            Note::Buffered { site, key, announcement } => {
                self.hear_of_buffering(known(site), key, announcement)
            }
            Note::Retraction => self.forget_messages_of(from),
            Note::Collective { site, meeting, share } => self.meet(from, meeting, known(site), share),
            // It would miss the ends of exposure epochs.
            Note::Accesses { .. } if self.own.has_lost_track => {}
            Note::Accesses { window, era, accesses } => {
                let accesses = accesses.into_iter().map(|(site, usage, range)| (known(site), usage, range));
                self.compare_accesses(window, era, Vec::from_iter(accesses));
            }
        }
    }
}
