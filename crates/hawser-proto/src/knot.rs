//! Finding out whether a send that flow control has throttled could wait for ever.
//!
//! It could if every rank that its rank waits for, directly or through others, waits too: a knot in the wait-for
//! graph. The rank asks them all, and each answers only while it waits, so a search that meets a rank at work
//! just stalls. Answers are given at different times, so it takes two rounds with no change between them.
//!
//! Some waits cannot be judged: one that the asker or a rank at work could end, or that of a rank which computes
//! between its polls. Such a search only becomes *suspicious*.

use std::collections::{BTreeMap, VecDeque};

use zerocopy::{FromBytes, IntoBytes};

use crate::Peer;

/// A rank that waits for more than this many says that it waits for all.
pub const MAX_AWAITED: usize = 1024;
/// Questions open at once. Each may cost a connection, and one rank at work makes the rest needless.
const MAX_OPEN: usize = 8;

#[derive(Clone, Debug, PartialEq)]
pub struct Wait {
    /// Changes whenever the rank takes in anything.
    pub mark: u64,
    /// Bytes that it holds for messages which have no receive yet.
    pub buffered: u64,
    /// How many ranks have asked it since its queue was last short.
    pub askers: u64,
    /// It waits for a send that is throttled.
    pub is_throttled: bool,
    /// False if the rank may get on without any of them.
    pub is_sure: bool,
    /// Ranks of the job; `None` for any of them.
    pub on: Option<Vec<Peer>>,
}

impl Wait {
    pub fn encode(&self) -> Vec<u8> {
        let head = [
            self.mark,
            self.buffered,
            self.askers,
            self.is_throttled.into(),
            self.is_sure.into(),
            self.on.is_some().into(),
        ];
        let peers = self.on.iter().flatten().flat_map(|peer| peer.0.to_ne_bytes());
        head.as_bytes().iter().copied().chain(peers).collect()
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let ([mark, buffered, askers, is_throttled, is_sure, is_listed], rest) =
            <[u64; 6]>::read_from_prefix(bytes).ok()?;
        let peers = rest.as_chunks().0.iter().map(|peer| Peer(u32::from_ne_bytes(*peer)));
        Some(Self {
            mark,
            buffered,
            askers,
            is_throttled: is_throttled != 0,
            is_sure: is_sure != 0,
            on: (is_listed != 0).then(|| peers.collect()),
        })
    }
}

/// Whether a rank with a search of its own leaves `asker` unanswered. Its search covers part of the asker's, so
/// one of them is enough. Scattering the order keeps a ring of searches from taking quadratic work.
pub fn outranks(me: Peer, asker: Peer) -> bool {
    let weight = |Peer(rank): Peer| rank.wrapping_mul(0x9e37_79b1);
    weight(me) > weight(asker)
}

#[derive(Debug, PartialEq)]
pub enum Step {
    Ask(Peer),
    AwaitAnswers,
    /// A rank has moved on between its answers.
    NoKnot,
    /// With the others whose sends are throttled, and the most that any member has buffered.
    Knot {
        throttled: Vec<Peer>,
        buffered: u64,
    },
}

pub struct Search {
    me: Peer,
    ranks: u32,
    /// With the mark of each that has answered, and whether it is throttled.
    members: BTreeMap<Peer, Option<(u64, bool)>>,
    has_everyone: bool,
    unasked: VecDeque<Peer>,
    open: usize,
    buffered: u64,
    askers: u64,
    /// This round has found nobody new.
    is_repeat: bool,
    has_moved: bool,
    /// Some rank waits for this one, and some rank is not sure that it waits.
    leads_back: bool,
    has_doubt: bool,
}

impl Search {
    /// For rank `me` of a job of `ranks`, which is in `wait`.
    pub fn new(me: Peer, ranks: u32, wait: Wait) -> Self {
        let mut search = Self {
            me,
            ranks,
            members: BTreeMap::new(),
            has_everyone: false,
            unasked: VecDeque::new(),
            open: 0,
            askers: 0,
            buffered: 0,
            is_repeat: false,
            has_moved: false,
            leads_back: false,
            has_doubt: false,
        };
        search.widen(wait);
        search
    }

    fn widen(&mut self, Wait { on, buffered, askers, .. }: Wait) {
        self.askers = self.askers.max(askers);
        self.buffered = self.buffered.max(buffered);
        let peers = match on {
            Some(peers) => peers,
            None if std::mem::replace(&mut self.has_everyone, true) => return,
            None => (0..self.ranks).map(Peer).collect(),
        };
        for peer in peers {
            if peer != self.me && !self.members.contains_key(&peer) {
                self.members.insert(peer, None);
                self.unasked.push_back(peer);
                self.is_repeat = false;
            }
        }
    }

    pub fn hear(&mut self, from: Peer, wait: Wait) {
        self.open -= 1;
        let before = self.members.insert(from, Some((wait.mark, wait.is_throttled))).flatten();
        self.has_moved |= before.is_some_and(|(mark, _)| mark != wait.mark);
        self.leads_back |= wait.on.as_ref().is_none_or(|on| on.contains(&self.me));
        self.has_doubt |= !wait.is_sure;
        self.widen(wait);
    }

    /// If it may be a knot for all that is known: how many ranks may suspect it too, and the most that any has buffered.
    pub fn suspicion(&self) -> Option<(usize, u64)> {
        (self.leads_back || self.has_doubt && self.open == 0)
            .then_some((self.members.len().max(self.askers as usize), self.buffered))
    }

    pub fn step(&mut self) -> Step {
        if self.has_moved {
            return Step::NoKnot;
        }
        if self.open == 0 && self.unasked.is_empty() && !std::mem::replace(&mut self.is_repeat, true) {
            self.unasked.extend(self.members.keys());
        }
        if self.open < MAX_OPEN
            && let Some(peer) = self.unasked.pop_front()
        {
            self.open += 1;
            return Step::Ask(peer);
        }
        if self.open > 0 || self.has_doubt {
            return Step::AwaitAnswers;
        }
        let throttled =
            self.members.iter().filter(|(_, answer)| answer.is_some_and(|(_, is_throttled)| is_throttled));
        Step::Knot { throttled: throttled.map(|(&peer, _)| peer).collect(), buffered: self.buffered }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn waiting(mark: u64, on: Option<&[u32]>) -> Wait {
        Wait {
            mark,
            buffered: 0,
            askers: 0,
            is_throttled: false,
            is_sure: true,
            on: on.map(|on| on.iter().copied().map(Peer).collect()),
        }
    }

    /// How rank 0's search ends or stalls. `answer` gives `None` for a rank at work.
    fn search(ranks: u32, mut answer: impl FnMut(u32) -> Option<Wait>) -> Step {
        let mut search = Search::new(Peer(0), ranks, answer(0).unwrap());
        loop {
            let step = search.step();
            let Step::Ask(peer) = step else { return step };
            if let Some(wait) = answer(peer.0) {
                search.hear(peer, Wait::decode(&wait.encode()).unwrap());
            }
        }
    }

    #[test]
    fn a_knot_is_found_exactly_when_no_rank_at_work_can_be_reached() {
        for seed in 0..2000 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let ranks = rng.u32(1..30);
            let waits = Vec::from_iter((0..ranks).map(|rank| {
                let on = Vec::from_iter((0..rng.u8(1..3)).map(|_| rng.u32(..ranks)));
                let wait = Wait { is_throttled: rng.bool(), ..waiting(7, (rng.u8(..20) > 0).then_some(&on)) };
                (rank == 0 || rng.u8(..12) > 0).then_some(wait)
            }));
            let mut reached = std::collections::BTreeSet::from([0]);
            for _ in 0..ranks {
                for wait in reached.clone().into_iter().filter_map(|rank| waits[rank as usize].clone()) {
                    reached.extend(
                        wait.on.map_or(Vec::from_iter(0..ranks), |on| on.iter().map(|peer| peer.0).collect()),
                    );
                }
            }
            let is_throttled = |rank: &u32| *rank > 0 && waits[*rank as usize].as_ref().unwrap().is_throttled;
            let expected = match reached.iter().all(|&rank| waits[rank as usize].is_some()) {
                true => Step::Knot {
                    throttled: reached.into_iter().filter(is_throttled).map(Peer).collect(),
                    buffered: 0,
                },
                false => Step::AwaitAnswers,
            };
            assert_eq!(search(ranks, |rank| waits[rank as usize].clone()), expected, "seed {seed}");
        }
    }

    #[test]
    fn two_ranks_that_wait_for_each_other_in_turns_are_no_knot() {
        let mut marks = 0..;
        let answer = |rank| Some(waiting(marks.next()?, Some(&[if rank == 1 { 2 } else { 1 }])));
        assert_eq!(search(3, answer), Step::NoKnot);
    }
}
