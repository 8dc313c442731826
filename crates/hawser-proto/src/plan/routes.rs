//! The part of an all-to-all that crosses the network.
//!
//! What one host has for another is a few *parcels*, each for some of the ranks there. A parcel has one *carrier* at
//! each end: the one collects it from its host's ranks and sends it, and the other hands it out. Carriers take turns,
//! so a rank has at most one partner on each host, and on a large job partners on only a few hosts. Where that would
//! still be too many, parcels are relayed by a third host.
//!
//! The hosts are served in *rounds*, a batch at a time. Long blocks go in slices, which are pipelined. A parcel
//! with few blocks has longer slices.

use std::collections::BTreeSet;
use std::ops::Range;
use std::rc::Rc;

use super::blocks::Spans;
use super::cost::{HOST, NETWORK, Time};
use super::pieces::PIECE_CONSTANT_BYTES;
use super::{Blocks, Layout, Plan, Span, Step, WORD, fingerprint};

/// Above this many partners for a rank, parcels are relayed.
pub(super) const MAX_PARTNERS: usize = 128;
/// Hosts get several parcels only while a rank has no more partners than this.
const USUAL_PARTNERS: usize = 32;
/// A rank's contribution to a parcel is this long before there are more parcels.
const CONTRIBUTION_BYTES: usize = 8 << 10;
/// The most in one slice of a parcel, unless slices would be shorter than a cache line.
const PARCEL_BYTES: usize = 1 << 20;
const MIN_SLICE_BYTES: usize = 64;
/// What a carrier has in one batch: bytes, and messages from its host's ranks.
const BATCH_BYTES: usize = 2 << 20;
const BATCH_MESSAGES: usize = 512;
const EAGER_BLOCK_BYTES: usize = 64 << 10;
/// Like a slice it is no round number, so that a parcel which is shorter than expected does not end with a whole one.
const EAGER_MESSAGE_BYTES: usize = 64 * 251;

#[derive(Clone)]
pub(super) struct Routes {
    pub layout: Rc<Layout>,
    /// The usual length of a block.
    block_bytes: usize,
    /// In a `v` form, the longest block that the routes take between this host and each other.
    longest: Option<Rc<[usize]>>,
    /// For each pair of hosts.
    parcels: usize,
    /// Of each block in a full parcel.
    slice_bytes: usize,
    /// What the blocks of an emptier parcel share for a slice.
    room_bytes: usize,
    batch_rounds: usize,
    /// If parcels are relayed, the second hop is a multiple of this many hosts long.
    relay_stride: Option<usize>,
}

/// A parcel that leaves this host, and the one of the same number that comes to it.
#[derive(Clone, Copy)]
struct Trip {
    part: usize,
    to: usize,
    from: usize,
    /// Says who the carriers are.
    turn: usize,
    /// If they are relayed: the host that gets ours first, and that from which one passes through this host.
    relay: Option<(usize, usize)>,
    /// How this rank slices its blocks in the parcel that leaves, and in that which comes.
    slice_bytes: [usize; 2],
}

const WHOLE: Range<usize> = 0..usize::MAX;

fn slice(bytes: usize, number: usize) -> Range<usize> {
    number * bytes..(number + 1) * bytes
}

/// The lengths of the blocks in a parcel, by sender and then by receiver.
#[derive(Clone)]
struct Contents {
    senders: usize,
    receivers: usize,
    /// Just one if they are all alike.
    lengths: Rc<[usize]>,
    slice_bytes: usize,
}

impl Contents {
    /// Every carrier of a parcel has its lengths, and so slices it alike.
    fn listed(routes: &Routes, (senders, receivers): (usize, usize), lengths: Rc<[usize]>) -> Self {
        let blocks = lengths.iter().filter(|&&len| len > 0).count().max(1);
        let slice_bytes = (routes.room_bytes / blocks).max(routes.slice_bytes) | 1;
        Self { senders, receivers, lengths, slice_bytes }
    }

    fn slices(&self) -> usize {
        self.longest().div_ceil(self.slice_bytes)
    }

    fn longest(&self) -> usize {
        self.lengths.iter().copied().max().unwrap_or(0)
    }

    /// A slice of each block, end to end from the start of `room`.
    fn blocks(&self, room: Span, number: usize) -> Blocks {
        let slice = slice(self.slice_bytes, number);
        let sliced = |len: &usize| slice.end.min(*len).saturating_sub(slice.start);
        match &*self.lengths {
            [len] => Blocks::Even { all: room, len: sliced(len) },
            lengths => Blocks::cut(room, lengths.iter().map(sliced)),
        }
    }

    /// What ends the first slice, if the lengths are listed.
    fn fingerprint(&self, number: usize) -> Option<usize> {
        let is_due = number == 0 && self.lengths.len() > 1 && self.longest() > 0;
        is_due.then(|| fingerprint(self.lengths.iter().copied()))
    }

    fn bytes(&self, number: usize) -> usize {
        self.blocks(Span::EMPTY, number).start(self.senders * self.receivers)
            + self.fingerprint(number).map_or(0, |_| WORD)
    }
}

/// The call's blocks, with their routes.
#[derive(Clone)]
struct Exchange {
    routes: Routes,
    outgoing: Blocks,
    incoming: Blocks,
}

impl Routes {
    pub fn are_relayed(layout: &Layout) -> bool {
        layout.hosts() * layout.hosts() > MAX_PARTNERS * layout.size()
    }

    /// `longest` is `None` if the blocks are all alike.
    pub fn new(layout: &Rc<Layout>, block_bytes: usize, longest: Option<Rc<[usize]>>) -> Self {
        let (hosts, most, is_relayed) = (layout.hosts(), layout.most, Self::are_relayed(layout));
        let allowed = (USUAL_PARTNERS * layout.size() / hosts / hosts).min(layout.fewest);
        let parcels = (most * block_bytes / CONTRIBUTION_BYTES).min(allowed).max(1);
        let blocks = most * most.div_ceil(parcels);
        let slice_bytes = (PARCEL_BYTES / blocks).max(MIN_SLICE_BYTES) | 1;
        // Lists of lengths count too.
        let carried = BATCH_BYTES / (blocks * block_bytes.clamp(2 * WORD, slice_bytes));
        let listed = longest.as_ref().map_or(usize::MAX, |_| PIECE_CONSTANT_BYTES / (2 * blocks * WORD));
        let carried = carried.min(listed).min(BATCH_MESSAGES / most).clamp(1, USUAL_PARTNERS);
        let batch_rounds = match is_relayed {
            // The way there and the way back share a batch, so that it works in place.
            true => (carried * layout.fewest).next_multiple_of(2),
            false => (carried * most / parcels).max(1),
        };
        let relay_stride = is_relayed.then(|| hosts.isqrt());
        let room_bytes = PARCEL_BYTES.min(BATCH_BYTES / carried);
        Self {
            layout: layout.clone(),
            block_bytes,
            longest,
            parcels,
            slice_bytes,
            room_bytes,
            batch_rounds,
            relay_stride,
        }
    }

    /// The longest block that the routes take to and from `host`.
    pub fn longest(&self, host: usize) -> usize {
        self.longest.as_ref().map_or(usize::MAX, |longest| longest[host])
    }

    pub fn modelled_time(&self) -> Time {
        let (layout, hops) = (&self.layout, 1 + usize::from(self.relay_stride.is_some()));
        let (batches, parcels) = (layout.hosts().div_ceil(self.batch_rounds), layout.hosts() * self.parcels);
        let bytes = layout.size() * self.block_bytes;
        hops * NETWORK.time(batches, parcels / layout.most, layout.most * bytes)
            + 2 * HOST.time(batches, parcels, 2 * bytes)
    }

    fn trips(&self, batch: usize) -> Vec<Trip> {
        let (hosts, host) = (self.layout.hosts(), self.layout.host);
        let rounds = batch * self.batch_rounds..hosts.min((batch + 1) * self.batch_rounds);
        let (above, below) =
            (|distance| (host + distance) % hosts, |distance| (host + hosts - distance) % hosts);
        let trips =
            rounds.flat_map(|round| (0..self.parcels).map(move |part| (round, part))).map(|(round, part)| {
                let Some(stride) = self.relay_stride else {
                    let other = (round + hosts - host) % hosts;
                    return Trip {
                        part,
                        to: other,
                        from: other,
                        turn: round * self.parcels + part,
                        relay: None,
                        slice_bytes: [self.slice_bytes; 2],
                    };
                };
                let distance = match round {
                    _ if round == hosts - 1 => 0,
                    _ if round % 2 == 0 => round / 2 + 1,
                    _ => hosts - 1 - round / 2,
                };
                let hop = distance % stride;
                let relay = (0 < hop && hop < distance).then(|| (above(hop), below(hop)));
                Trip {
                    part,
                    to: above(distance),
                    from: below(distance),
                    turn: round % self.layout.fewest,
                    relay,
                    slice_bytes: [self.slice_bytes; 2],
                }
            });
        trips.filter(|trip| trip.to != host).collect()
    }

    /// Blocks that would have gone eagerly still do. On a busy link, a rendezvous waits behind the data of all the
    /// host's other carriers.
    fn messages(&self, parcel: Span) -> impl Iterator<Item = Span> + use<> {
        let most = if self.block_bytes <= EAGER_BLOCK_BYTES { EAGER_MESSAGE_BYTES } else { usize::MAX };
        (0..parcel.len).step_by(most).map(move |offset| parcel.part(offset, most.min(parcel.len - offset)))
    }

    /// The plan's number for a trip's carrier on `host`.
    fn carrier(&self, trip: &Trip, host: usize) -> usize {
        self.layout.member(host, trip.turn % self.layout.ranks_on(host))
    }

    /// The indices of the ranks on `host` that a trip's parcel is for.
    fn receivers(&self, trip: &Trip, host: usize) -> impl ExactSizeIterator<Item = usize> + Clone + use<> {
        (trip.part..self.layout.ranks_on(host)).step_by(self.parcels)
    }

    /// The hosts between which a parcel passes through this one, and that from which ours comes in the second hop.
    fn passing(&self, trip: &Trip) -> Option<(usize, usize, usize)> {
        let (hosts, host, (first, source)) = (self.layout.hosts(), self.layout.host, trip.relay?);
        let second = (trip.to + hosts - first) % hosts;
        Some((source, (host + second) % hosts, (host + hosts - second) % hosts))
    }

    pub fn plan(self, plan: &mut Plan, outgoing: Blocks, incoming: Blocks) {
        let batches = self.layout.hosts().div_ceil(self.batch_rounds);
        let exchange = Exchange { routes: self, outgoing, incoming };
        plan.for_each(0..batches, move |plan, batch| exchange.clone().plan_batch(plan, batch));
    }
}

/// A trip whose carrier this rank is.
struct Carried {
    trip: Trip,
    /// Of the parcel that leaves, that which comes, and that which passes through.
    contents: [Contents; 3],
}

impl Exchange {
    /// A slice of the blocks that this rank has in `blocks` for these ranks of `host`.
    fn spans<I>(&self, blocks: &Blocks, host: usize, indices: I, slice: &Range<usize>) -> impl Spans + use<I>
    where
        I: Iterator<Item = usize> + Clone + 'static,
    {
        let (layout, blocks, slice) = (self.routes.layout.clone(), blocks.clone(), slice.clone());
        let longest = self.routes.longest(host);
        indices.map(move |index| match blocks.get(layout.rank_on(host, index)) {
            block if block.len > longest => Span::EMPTY,
            block => block.range(slice.start..slice.end.min(block.len)),
        })
    }

    fn leaving(&self, trip: &Trip, slice: &Range<usize>) -> impl Spans + use<> {
        self.spans(&self.outgoing, trip.to, self.routes.receivers(trip, trip.to), slice)
    }

    /// `None` if the trip brings this rank nothing.
    fn arriving(&self, trip: &Trip, slice: &Range<usize>) -> Option<impl Spans + use<>> {
        let Routes { layout, parcels, .. } = &self.routes;
        (layout.index % parcels == trip.part)
            .then(|| self.spans(&self.incoming, trip.from, 0..layout.ranks_on(trip.from), slice))
    }

    /// The senders and receivers of each of a trip's [`Carried::contents`].
    fn shapes(&self, trip: &Trip) -> [(usize, usize); 3] {
        let (routes, host) = (&self.routes, self.routes.layout.host);
        let shape = |from, to| (routes.layout.ranks_on(from), routes.receivers(trip, to).len());
        [
            shape(host, trip.to),
            shape(trip.from, host),
            routes.passing(trip).map_or((0, 0), |(from, to, _)| shape(from, to)),
        ]
    }

    fn plan_batch(self, plan: &mut Plan, batch: usize) {
        let (trips, host) = (self.routes.trips(batch), self.routes.layout.host);
        let own =
            Vec::from_iter(trips.iter().copied().filter(|trip| self.routes.carrier(trip, host) == plan.rank));
        if self.routes.longest.is_none() {
            let (lengths, slice_bytes) = (Rc::from([self.routes.block_bytes]), self.routes.slice_bytes);
            let contents = |(senders, receivers)| Contents {
                senders,
                receivers,
                lengths: Rc::clone(&lengths),
                slice_bytes,
            };
            let carried = own
                .into_iter()
                .map(|trip| Carried { trip, contents: self.shapes(&trip).map(contents) })
                .collect();
            return self.plan_slices(plan, trips, carried);
        }
        let lists = self.exchange_lengths(plan, &trips, &own);
        plan.after_reading(lists, move |plan, lists| {
            let mut lists = &lists[..];
            let carried = Vec::from_iter(own.into_iter().map(|trip| {
                let mut contents = self.shapes(&trip).map(|(senders, receivers)| {
                    let lengths = lists.split_off(..senders * receivers).expect("the lists are whole").into();
                    Contents::listed(&self.routes, (senders, receivers), lengths)
                });
                // Each receiver has listed its own.
                let Contents { senders, receivers, lengths, .. } = &mut contents[1];
                *lengths = (0..lengths.len())
                    .map(|at| lengths[at % *receivers * *senders + at / *receivers])
                    .collect();
                Carried { trip, contents }
            }));
            self.exchange_slice_bytes(plan, trips, carried);
        });
    }

    /// The longest block that this rank has in each of a trip's parcels.
    fn longest_in(&self, trip: &Trip) -> [usize; 2] {
        let arriving = self.arriving(trip, &WHOLE).into_iter().flatten().map(|block| block.len);
        [self.leaving(trip, &WHOLE).map(|block| block.len).max(), arriving.max()].map(|len| len.unwrap_or(0))
    }

    /// Carriers say how long their slices are, but only to ranks with a block that the shortest would not hold.
    fn exchange_slice_bytes(self, plan: &mut Plan, mut trips: Vec<Trip>, carried: Vec<Carried>) {
        let (routes, layout) = (&self.routes, &self.routes.layout);
        let (answers, mut asked, mut own) =
            (plan.scratch(2 * trips.len() * WORD), Vec::new(), carried.iter());
        for (number, trip) in trips.iter().enumerate() {
            let carrier = routes.carrier(trip, layout.host);
            if carrier != plan.rank {
                let longest = self.longest_in(trip);
                for side in (0..2).filter(|&side| longest[side] > routes.slice_bytes) {
                    plan.receive(carrier, answers.part(asked.len() * WORD, WORD));
                    asked.push((number, side));
                }
                continue;
            }
            let contents = &own.next().expect("each of its trips has contents").contents;
            for (side, Contents { receivers, lengths, slice_bytes, .. }) in contents[..2].iter().enumerate() {
                let long = (0..lengths.len()).filter(|&at| lengths[at] > routes.slice_bytes);
                let index =
                    |at| if side == 0 { at / receivers } else { trip.part + at % receivers * routes.parcels };
                let askers = BTreeSet::from_iter(long.map(index).filter(|&index| index != layout.index));
                if !askers.is_empty() {
                    let answer = plan.store([*slice_bytes].into_iter());
                    askers.into_iter().for_each(|index| plan.send(layout.neighbour(index), answer));
                }
            }
        }
        plan.after_reading(answers.part(0, asked.len() * WORD), move |plan, answers| {
            for ((number, side), answer) in asked.into_iter().zip(answers) {
                trips[number].slice_bytes[side] = answer;
            }
            self.plan_slices(plan, trips, carried)
        });
    }

    /// Tells the carriers the lengths of their parcels' blocks. Returns where this rank will have its own.
    fn exchange_lengths(&self, plan: &mut Plan, trips: &[Trip], own: &[Trip]) -> Span {
        let (routes, layout) = (&self.routes, &self.routes.layout);
        let sizes = own
            .iter()
            .flat_map(|trip| self.shapes(trip))
            .map(|(senders, receivers)| senders * receivers * WORD);
        let whole = plan.scratch(sizes.clone().sum());
        let (lists, mut number) = (Blocks::cut(whole, sizes), 0);
        for trip in trips {
            let carrier = routes.carrier(trip, layout.host);
            let leaving = plan.store(self.leaving(trip, &WHOLE).map(|block| block.len));
            let arriving = self
                .arriving(trip, &WHOLE)
                .map_or(Span::EMPTY, |blocks| plan.store(blocks.map(|block| block.len)));
            if carrier != plan.rank {
                plan.send(carrier, leaving);
                plan.send_any(carrier, arriving);
                continue;
            }
            let [(senders, _), (_, receivers), _] = self.shapes(trip);
            let (rows, columns) = (
                Blocks::even(lists.get(3 * number), senders),
                Blocks::even(lists.get(3 * number + 1), receivers),
            );
            (0..senders)
                .for_each(|index| plan.pass((layout.neighbour(index), leaving), (carrier, rows.get(index))));
            for (column, index) in routes.receivers(trip, layout.host).enumerate() {
                plan.pass((layout.neighbour(index), arriving), (carrier, columns.get(column)));
            }
            number += 1;
        }
        plan.wait();
        for (number, trip) in own.iter().enumerate() {
            if let Some((first, source)) = trip.relay {
                plan.send(routes.carrier(trip, first), lists.get(3 * number));
                plan.receive(routes.carrier(trip, source), lists.get(3 * number + 2));
            }
        }
        whole
    }

    /// Ranks may differ in their numbers of slices, since one that a rank leaves out has nothing of its own in it.
    fn plan_slices(self, plan: &mut Plan, mut trips: Vec<Trip>, carried: Vec<Carried>) {
        let of_others = carried.iter().flat_map(|carried| &carried.contents).map(Contents::slices);
        let mut slices = of_others.max().unwrap_or(0);
        match self.routes.longest {
            None => slices = self.routes.block_bytes.div_ceil(self.routes.slice_bytes),
            Some(_) => trips.retain(|trip| {
                // A carrier's own blocks count with its parcels.
                let is_carrier = self.routes.carrier(trip, self.routes.layout.host) == plan.rank;
                let longest = if is_carrier { [0; 2] } else { self.longest_in(trip) };
                slices = (0..2)
                    .map(|side| longest[side].div_ceil(trip.slice_bytes[side]))
                    .fold(slices, usize::max);
                longest != [0; 2]
            }),
        }
        // A slice stays in a room for two stages.
        let rooms = Vec::from_iter(carried.iter().map(|Carried { contents, .. }| {
            let mut room =
                |which: usize, is_needed| plan.scratch(if is_needed { contents[which].bytes(0) } else { 0 });
            [true, slices > 1].map(|is_needed| [room(0, is_needed), room(1, is_needed)])
        }));
        plan.pipeline(slices, 3, move |plan, stage, number| {
            let parcels = carried.iter().zip(&rooms).map(|(carried, rooms)| (carried, rooms[number % 2]));
            match stage {
                0 => self.collect(plan, &trips, parcels, number),
                1 => self.carry(plan, parcels, number),
                _ => self.hand_out(plan, &trips, parcels, number),
            }
        });
    }

    fn collect<'a>(&self, plan: &mut Plan, trips: &[Trip], parcels: impl Parcels<'a>, number: usize) {
        let layout = &self.routes.layout;
        for trip in trips {
            let carrier = self.routes.carrier(trip, layout.host);
            if carrier != plan.rank {
                let data = plan.packed(self.leaving(trip, &slice(trip.slice_bytes[0], number)));
                plan.send_any(carrier, data);
            }
        }
        for (Carried { trip, contents: [contents, ..] }, [room, _]) in parcels {
            let blocks = contents.blocks(room, number);
            if let Some(fingerprint) = contents.fingerprint(number) {
                let stored = plan.store([fingerprint].into_iter());
                plan.copy(stored, room.part(contents.bytes(number) - WORD, WORD));
            }
            for index in 0..contents.senders {
                let row = room.range(
                    blocks.start(index * contents.receivers)..blocks.start((index + 1) * contents.receivers),
                );
                match index == layout.index {
                    true => plan.pack(self.leaving(trip, &slice(contents.slice_bytes, number)), row),
                    false => plan.receive_any(layout.neighbour(index), row),
                }
            }
        }
    }

    fn carry<'a>(&self, plan: &mut Plan, parcels: impl Parcels<'a>, number: usize) {
        let send =
            |plan: &mut Plan, to, data| self.routes.messages(data).for_each(|data| plan.send(to, data));
        let receive = |plan: &mut Plan, from, into| {
            self.routes.messages(into).for_each(|into| plan.receive(from, into))
        };
        let mut second_hops = Vec::new();
        for (Carried { trip, contents }, [leaving, arriving]) in parcels {
            let carrier = |host| self.routes.carrier(trip, host);
            let (leaving, arriving) =
                (leaving.part(0, contents[0].bytes(number)), arriving.part(0, contents[1].bytes(number)));
            send(plan, carrier(trip.relay.map_or(trip.to, |relay| relay.0)), leaving);
            let Some((source, onward, last)) = self.routes.passing(trip) else {
                receive(plan, carrier(trip.from), arriving);
                continue;
            };
            let passing = plan.scratch(contents[2].bytes(number));
            receive(plan, carrier(source), passing);
            second_hops.push((carrier(onward), passing, carrier(last), arriving));
        }
        plan.wait();
        for (to, passing, from, arriving) in second_hops {
            send(plan, to, passing);
            receive(plan, from, arriving);
        }
    }

    fn hand_out<'a>(&self, plan: &mut Plan, trips: &[Trip], parcels: impl Parcels<'a>, number: usize) {
        let (layout, mut landed) = (&self.routes.layout, Vec::new());
        for trip in trips {
            let carrier = self.routes.carrier(trip, layout.host);
            if let Some(blocks) =
                self.arriving(trip, &slice(trip.slice_bytes[1], number)).filter(|_| carrier != plan.rank)
            {
                let room = plan.room_for(blocks.clone());
                plan.receive_any(carrier, room);
                landed.push((room, blocks));
            }
        }
        for (Carried { trip, contents: [_, contents, _] }, [_, room]) in parcels {
            if let Some(fingerprint) = contents.fingerprint(number) {
                plan.push(Step::Expect {
                    fingerprint,
                    found: room.part(contents.bytes(number) - WORD, WORD),
                });
            }
            let (blocks, &Contents { senders, receivers, .. }) = (contents.blocks(room, number), contents);
            for (column, index) in self.routes.receivers(trip, layout.host).enumerate() {
                let blocks = blocks.clone();
                let data =
                    plan.packed((0..senders).map(move |sender| blocks.get(sender * receivers + column)));
                match self
                    .arriving(trip, &slice(contents.slice_bytes, number))
                    .filter(|_| index == layout.index)
                {
                    Some(own) => landed.push((data, own)),
                    None => plan.send_any(layout.neighbour(index), data),
                }
            }
        }
        plan.wait();
        landed.into_iter().for_each(|(room, blocks)| plan.unpack(room, blocks));
    }
}

/// Each with room for a slice of the parcel that leaves, and of that which comes.
trait Parcels<'a>: Iterator<Item = (&'a Carried, [Span; 2])> {}

impl<'a, I: Iterator<Item = (&'a Carried, [Span; 2])>> Parcels<'a> for I {}
