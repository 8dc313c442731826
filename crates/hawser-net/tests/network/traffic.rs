//! The contract of `Network`, as a rank that checks it while it exchanges seeded traffic with all others.
//!
//! Frames arrive whole, in order and once; pulls bring the right bytes and touch no others; each
//! completion is reported once; and a buffer is neither read nor written after its completion.

use std::ops::Range;

use hawser_data::{Constructor, Datatype, Primitive, UserBuf};
use hawser_net::{Network, Notice, Offer, PathEvent, Sink};
use hawser_proto::{Error, Peer};
use zerocopy::{FromBytes, IntoBytes};

const POISON: u8 = 0xee;
/// A scattered buffer uses this many bytes out of every `BLOCK + 1`.
const BLOCK: usize = 63;

#[derive(Clone, Copy)]
pub struct Plan {
    pub seed: u64,
    pub ranks: usize,
    /// From each rank to each other.
    pub messages: usize,
    /// The longest transfer is about two to this power.
    pub size_bits: u32,
}

/// What both ends derive from the plan.
struct Message {
    content: Vec<u8>,
    offered: bool,
    pulled_bytes: usize,
    scattered_source: bool,
    scattered_target: bool,
}

impl Plan {
    fn message(&self, from: Peer, to: Peer, index: usize) -> Message {
        let mut rng =
            fastrand::Rng::with_seed(self.seed << 40 ^ u64::from(from.0 << 8 | to.0) << 24 ^ index as u64);
        let offered = rng.u8(..3) == 0;
        let bits = if offered && rng.bool() { rng.u32(17..=self.size_bits) } else { rng.u32(..17) };
        let length = rng.usize(..1 << bits);
        let mut content = vec![0; if offered { length } else { length.min(Network::MAX_BODY) }];
        rng.fill(&mut content);
        let pulled_bytes = [0, rng.usize(..=length), length][rng.usize(..8).min(2)];
        Message {
            content,
            offered,
            pulled_bytes,
            scattered_source: rng.u8(..4) == 0,
            scattered_target: rng.u8(..4) == 0,
        }
    }
}

struct Buffer {
    peer: Peer,
    memory: Vec<u8>,
    view: UserBuf,
    /// For a pull, what it must bring.
    expected: Vec<u8>,
    done: bool,
}

impl Buffer {
    fn new(peer: Peer, length: usize, scattered: bool) -> Self {
        let count = length.div_ceil(BLOCK);
        let mut memory = vec![POISON; count * (BLOCK + 1)];
        let inner = Datatype::new(Constructor::Named(Primitive::Byte)).unwrap();
        let stride = (BLOCK + usize::from(scattered)) as isize;
        let datatype = Datatype::new(Constructor::Vector { count, length: BLOCK, stride, inner }).unwrap();
        // SAFETY: the memory is long enough, and is kept until after the network is dropped.
        let view = unsafe { UserBuf::new(memory.as_mut_ptr(), 1, &datatype) }.unwrap().part(0, length);
        Self { peer, memory, view, expected: Vec::new(), done: false }
    }

    /// A late read would now send poison, and a late write will be seen.
    fn complete(&mut self, used: Range<usize>) {
        assert!(!std::mem::replace(&mut self.done, true), "a completion was reported twice");
        self.view.write_at(used.start, &vec![POISON; used.len()]);
    }
}

pub struct Rank {
    pub network: Network,
    books: Books,
    next_to_send: Vec<usize>,
}

struct Books {
    me: Peer,
    plan: Plan,
    next_to_receive: Vec<usize>,
    to_pull: Vec<(Peer, Offer, Message)>,
    buffers: Vec<Buffer>,
    outstanding: usize,
    changes: Vec<PathEvent>,
    /// Those that [`Rank::work`] has yet to return.
    failures: Vec<(Peer, Error)>,
    has_failed: Vec<bool>,
}

impl Books {
    fn keep(&mut self, buffer: Buffer) -> u64 {
        self.buffers.push(buffer);
        self.outstanding += 1;
        self.buffers.len() as u64 - 1
    }

    /// Takes back the buffers of a peer that has failed, and counts them.
    fn forget(&mut self, peer: Peer) -> usize {
        assert!(!std::mem::replace(&mut self.has_failed[peer.index()], true), "a peer failed twice");
        self.to_pull.retain(|(from, ..)| *from != peer);
        let open = self.buffers.iter_mut().filter(|buffer| buffer.peer == peer && !buffer.done);
        let count = open.map(|buffer| buffer.complete(0..buffer.view.len())).count();
        self.outstanding -= count;
        count
    }
}

impl Sink for Books {
    fn peer_failed(&mut self, peer: Peer, error: Error) {
        self.forget(peer);
        self.failures.push((peer, error));
    }

    fn notice(&mut self, notice: Notice) {
        if let Notice::Link { change, .. } = notice {
            self.changes.push(change);
        }
    }

    fn frame(&mut self, from: Peer, bytes: &[u8]) {
        assert!(!self.has_failed[from.index()], "a frame came from a failed peer");
        let (index, rest) = usize::read_from_prefix(bytes).unwrap();
        assert_eq!(index, self.next_to_receive[from.index()], "a frame came out of order");
        self.next_to_receive[from.index()] += 1;
        let message = self.plan.message(from, self.me, index);
        if message.offered {
            self.to_pull.push((from, Offer::read_from_bytes(rest).unwrap(), message));
        } else {
            assert!(rest == message.content, "a frame was damaged");
        }
    }

    fn offer_done(&mut self, token: u64) {
        let buffer = &mut self.buffers[token as usize];
        buffer.complete(0..buffer.view.len());
        self.outstanding -= 1;
    }

    fn pull_done(&mut self, token: u64) {
        let buffer = &mut self.buffers[token as usize];
        let expected = std::mem::take(&mut buffer.expected);
        assert!(buffer.view.part(0, expected.len()).to_vec() == expected, "a pull brought the wrong bytes");
        buffer.complete(0..expected.len());
        self.outstanding -= 1;
    }
}

impl Rank {
    pub fn new(me: Peer, plan: Plan, network: Network) -> Self {
        let mut progress = vec![0; plan.ranks];
        progress[me.index()] = plan.messages;
        let books = Books {
            me,
            plan,
            next_to_receive: progress.clone(),
            to_pull: Vec::new(),
            buffers: Vec::new(),
            outstanding: 0,
            changes: Vec::new(),
            failures: Vec::new(),
            has_failed: vec![false; plan.ranks],
        };
        Self { network, books, next_to_send: progress }
    }

    /// Sends up to `burst` messages to each peer, polls, and pulls. Returns whether anything happened.
    pub fn work(&mut self, burst: usize) -> Result<bool, (Peer, Error)> {
        let mut happened = false;
        for to in 0..self.books.plan.ranks {
            happened |= (0..burst).take_while(|_| self.send_next(Peer(to as u32))).count() > 0;
        }
        happened |= self.network.poll(&mut self.books);
        while let Some((from, offer, mut message)) = self.books.to_pull.pop() {
            let mut buffer = Buffer::new(from, message.content.len(), message.scattered_target);
            message.content.truncate(message.pulled_bytes);
            buffer.expected = message.content;
            let into = buffer.view.clone();
            self.network.pull(from, &offer, into, message.pulled_bytes, self.books.keep(buffer));
        }
        self.books.failures.pop().map_or(Ok(happened), Err)
    }

    fn send_next(&mut self, to: Peer) -> bool {
        let index = self.next_to_send[to.index()];
        if index == self.books.plan.messages {
            return false;
        }
        let message = self.books.plan.message(self.books.me, to, index);
        let buffer = Buffer::new(to, message.content.len(), message.scattered_source);
        buffer.view.write_at(0, &message.content);
        let sent = if message.offered {
            let offer = self.network.offer(to, buffer.view.clone(), self.books.buffers.len() as u64);
            if !index.is_multiple_of(3) {
                self.network.grant_early(&offer);
            }
            let sent = self.network.send(to, &[index.as_bytes(), offer.as_bytes()].concat(), None);
            let token = sent.map(|()| self.books.keep(buffer)).inspect_err(|_| self.network.withdraw(&offer));
            token.map(|token| {
                if self.books.has_failed[to.index()] {
                    self.books.offer_done(token)
                }
            })
        } else {
            self.network.send(to, index.as_bytes(), Some(&buffer.view))
        };
        self.next_to_send[to.index()] += usize::from(sent.is_ok());
        sent.is_ok()
    }

    /// Returns how many transfers with `peer` were open.
    pub fn fail_peer(&mut self, peer: Peer) -> usize {
        self.network.fail_peer(peer);
        self.books.forget(peer)
    }

    /// How many messages have arrived.
    pub fn progress(&self) -> usize {
        self.books.next_to_receive.iter().sum()
    }

    /// What the user would have been told since the last call.
    pub fn take_changes(&mut self) -> Vec<PathEvent> {
        std::mem::take(&mut self.books.changes)
    }

    pub fn is_finished(&self) -> bool {
        let Books { plan, next_to_receive, has_failed, .. } = &self.books;
        self.next_to_send.iter().all(|&count| count == plan.messages)
            && next_to_receive
                .iter()
                .zip(has_failed)
                .all(|(&count, &failed)| count == plan.messages || failed)
            && self.books.outstanding == 0
            && self.network.is_drained()
    }

    pub fn check_nothing_was_written_late(&self) {
        for buffer in &self.books.buffers {
            assert!(
                buffer.memory == vec![POISON; buffer.memory.len()],
                "a buffer was written late, or outside its bytes"
            );
        }
    }

    /// The transports and devices that have carried something from this rank, sorted.
    pub fn devices(&self) -> Vec<String> {
        let usage = self.network.usage();
        let mut devices =
            Vec::from_iter(usage.iter().map(|usage| format!("{} {}", usage.transport, usage.device)));
        devices.sort();
        devices
    }
}
