//! The values that a daemon knows: those of its own ranks, and those that it has fetched since the last fence.
//!
//! A question is for all that a node's ranks have put under one key, and is sent once however many ranks and child
//! daemons wait for it. No I/O happens here.

use std::collections::HashMap;

use hawser_boot::wire::{ALL_RANKS, SLOTS_KEY};
use hawser_net::wire_up::Secret;

use super::uplink::ChildId;
use crate::control::{Launch, WHOLE_JOB};
use crate::report::{Answer, Question, Topic, Values};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Asker {
    /// With the rank whose value it needs.
    Rank {
        number: u32,
        owner: u32,
    },
    Child(ChildId),
}

#[derive(Debug, PartialEq)]
pub enum Lookup {
    Known(Option<Vec<u8>>),
    /// The asker will be among those that [`Store::learn`] returns.
    Asked,
}

#[derive(Default)]
pub struct Store {
    fences: u32,
    seed: Secret,
    /// By rank.
    nodes: Vec<u32>,
    own: HashMap<(u32, String), Vec<u8>>,
    fetched: HashMap<Topic, Values>,
    waiting: HashMap<Topic, Vec<Asker>>,
    unasked: Vec<Question>,
}

impl Store {
    pub fn start(&mut self, launch: &Launch) {
        (self.seed, self.nodes) = (launch.seed, launch.nodes.nodes());
        self.own.extend(launch.slots.clone().map(|slots| ((0, SLOTS_KEY.into()), slots)));
    }

    pub fn fences(&self) -> u32 {
        self.fences
    }

    /// The same on every host, and new after each fence.
    pub fn secret(&self) -> Secret {
        hmac_sha256::HMAC::mac(self.fences.to_le_bytes(), self.seed)
    }

    pub fn pass_fence(&mut self) {
        self.fences += 1;
        self.fetched.retain(|topic, _| topic.fences >= self.fences);
        // Another host may have put the same key.
        self.own.retain(|(owner, _), _| *owner != WHOLE_JOB);
    }

    pub fn put(&mut self, owner: u32, key: String, value: Vec<u8>) {
        self.own.insert((owner, key), value);
    }

    pub fn get(&mut self, asker: u32, owner: u32, key: &str) -> Lookup {
        let own = self.own.get(&(owner, key.into()));
        match self.nodes.get(owner as usize).copied().or((owner == WHOLE_JOB).then_some(owner)) {
            Some(node) if own.is_none() && node != self.nodes[asker as usize] => {
                self.fetch(asker, node, owner, key, None)
            }
            _ => Lookup::Known(own.cloned()),
        }
    }

    pub fn propose(&mut self, asker: u32, key: &str, value: Vec<u8>) -> Lookup {
        self.fetch(asker, ALL_RANKS, ALL_RANKS, key, Some(value))
    }

    fn fetch(&mut self, number: u32, node: u32, owner: u32, key: &str, proposal: Option<Vec<u8>>) -> Lookup {
        let topic = Topic { fences: self.fences, node, key: key.into() };
        let values = self.ask(Asker::Rank { number, owner }, Question { topic, rank: owner, proposal });
        values.map_or(Lookup::Asked, |values| Lookup::Known(Some(values[&owner].to_vec())))
    }

    /// The topic's values, if the one that is needed is among them.
    pub fn ask(&mut self, asker: Asker, question: Question) -> Option<&Values> {
        let known = self.fetched.get(&question.topic).filter(|values| values.contains_key(&question.rank));
        if known.is_none() {
            let waiting = self.waiting.entry(question.topic.clone()).or_default();
            self.unasked.extend(waiting.is_empty().then_some(question));
            waiting.push(asker);
        }
        known
    }

    pub fn take_questions(&mut self) -> Vec<Question> {
        std::mem::take(&mut self.unasked)
    }

    /// Returns those who have waited for it.
    pub fn learn(&mut self, Answer { topic, values }: &Answer) -> Vec<Asker> {
        if topic.fences >= self.fences {
            self.fetched.entry(topic.clone()).or_default().extend(values.clone());
        }
        self.waiting.remove(topic).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hosts_values_are_fetched_once_between_two_fences_and_a_missing_one_again() {
        let mut store = Store { nodes: vec![0, 0, 1, 1, 1], ..Store::default() };
        store.put(1, "key".into(), vec![1]);
        assert_eq!(
            [1, 0, 9].map(|owner| store.get(0, owner, "key")),
            [Some(vec![1]), None, None].map(Lookup::Known)
        );
        assert_eq!([store.get(0, 2, "key"), store.get(1, 3, "key")], [Lookup::Asked, Lookup::Asked]);
        let [Question { topic, .. }] = store.take_questions().try_into().unwrap();
        let values = [2, 3].map(|rank| (rank, vec![rank as u8].into())).into();
        assert_eq!(store.learn(&Answer { topic, values }).len(), 2);
        assert_eq!(store.get(1, 2, "key"), Lookup::Known(Some(vec![2])));
        assert_eq!(store.get(1, 4, "key"), Lookup::Asked);
        let secret = store.secret();
        store.pass_fence();
        assert_eq!((store.get(1, 2, "key"), store.take_questions().len()), (Lookup::Asked, 2));
        assert_ne!(store.secret(), secret);
    }
}
