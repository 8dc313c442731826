//! Allgather, and reduce-scatter, which is its mirror image.
//!
//! Each host's part of the [`Stream`] is cut into segments, and each of those into lanes. One segment of all hosts lies
//! in working memory lane by lane, and within a lane host by host, so that every transfer is of one piece.

use std::ops::Range;
use std::rc::Rc;

use super::bisection::{rank_in_seat, seat_of};
use super::blocks::{Spans, Stream, starts_of};
use super::cost::{self, HOST};
use super::host_tree::FLAT_RANKS;
use super::lanes::{Lanes, Load};
use super::{Blocks, Layout, Merge, Operands, Plan, Span, Step, WORD, fingerprint, log, overlap};

const STAGES: usize = 3;
/// Lanes do not cut a host's part of a segment into less than this.
const MIN_PART_BYTES: usize = 2 << 10;
/// The same where one segment holds all. In one lane that can be the program's buffer, so more cost a pass over it.
const MIN_PART_OF_WHOLE_BYTES: usize = 8 << 10;
/// From here a copy of its own costs more than a round for each block.
const LONG_BLOCK_BYTES: usize = 8 << 10;

#[derive(Clone)]
struct Parts {
    stream: Stream,
    lanes: Lanes,
    segments: usize,
    /// The hosts in the order in which a lane holds them, each with the length of its parts.
    hosts: Rc<[(usize, usize)]>,
}

impl Parts {
    fn new(stream: Stream, unit: usize, order: impl Iterator<Item = usize>) -> Self {
        let (layout, total) = (&stream.layout, stream.start(stream.layout.size()));
        let segments = cost::segments(layout.hosts(), total);
        let load = Load { len: total / segments, unit, is_pipelined: segments > 1 };
        let least = if segments == 1 { MIN_PART_OF_WHOLE_BYTES } else { MIN_PART_BYTES };
        let lanes = Lanes::new(layout, load, load.len / layout.hosts() / least.max(unit));
        // As with `Segments`, the number of segments shows in their length.
        let surplus = (segments - 1) % 61;
        let part_bytes =
            |host| ((stream.bytes_on(host).len() / unit).div_ceil(segments * lanes.count) + surplus) * unit;
        Self { hosts: order.map(|host| (host, part_bytes(host))).collect(), stream, lanes, segments }
    }

    /// The stream's bytes that a lane of a segment has from the host in `place`.
    fn part(&self, segment: usize, lane: usize, place: usize) -> Range<usize> {
        let ((host, len), number) = (self.hosts[place], segment * self.lanes.count + lane);
        let Range { start, end } = self.stream.bytes_on(host);
        end.min(start + number * len)..end.min(start + (number + 1) * len)
    }

    /// Where each host's part starts within a lane.
    fn starts_in(&self, segment: usize, lane: usize) -> Rc<[usize]> {
        starts_of((0..self.hosts.len()).map(|place| self.part(segment, lane, place).len()))
    }

    /// `room` as the lanes of a segment.
    fn lanes_in(&self, room: Span, segment: usize) -> Blocks {
        let lengths = (0..self.lanes.count).map(|lane| self.starts_in(segment, lane)[self.hosts.len()]);
        Blocks::cut(room, lengths)
    }

    /// Where a segment lies in the ranks' blocks.
    fn spans(&self, segment: usize) -> impl Spans + use<> {
        let (parts, hosts) = (self.clone(), self.hosts.len());
        (0..self.lanes.count * hosts)
            .flat_map(move |at| parts.stream.spans(parts.part(segment, at / hosts, at % hosts)))
    }

    /// If the blocks differ in length, checks that the next rank of the host, and the next host, think so alike.
    fn compare_lengths(&self, plan: &mut Plan) {
        let (layout, blocks) = (&self.stream.layout, &self.stream.blocks);
        let lengths = (0..layout.size()).map(|rank| blocks.get(rank).len);
        if matches!(blocks, Blocks::Even { .. }) || lengths.clone().all(|len| len == blocks.get(0).len) {
            return;
        }
        let (fingerprint, mut heard) = (fingerprint(lengths), Vec::new());
        let own = plan.store([fingerprint].into_iter());
        let mut compare = |plan: &mut Plan| {
            if plan.size > 1 {
                let found = plan.scratch(WORD);
                plan.send(plan.below(1), own);
                plan.receive(plan.above(1), found);
                heard.push(found);
            }
        };
        plan.within_host(layout, &mut compare);
        self.lanes.across(plan, |plan, _| compare(plan));
        plan.wait();
        heard.into_iter().for_each(|found| plan.push(Step::Expect { fingerprint, found }));
    }

    /// Room for the segments that are under way. None is longer than the first.
    fn rooms(&self, plan: &mut Plan) -> Vec<Span> {
        let len = self.lanes_in(Span::EMPTY, 0).start(self.lanes.count);
        (0..self.segments.min(STAGES)).map(|_| plan.scratch(len)).collect()
    }

    /// Shows `pass` what this rank has to do with this host's part of a segment: a leader with a range of the segment,
    /// and a rank with a range of its block.
    fn for_each_piece(
        &self,
        lanes: &Blocks,
        segment: usize,
        place: usize,
        mut pass: impl FnMut((usize, Span), usize, Range<usize>),
    ) {
        let (layout, own_lane) = (&self.stream.layout, self.lanes.own());
        let first = layout.positions(layout.host..layout.host + 1).start;
        for lane in 0..self.lanes.count {
            let (part, leads) = (self.part(segment, lane, place), own_lane == Some(lane));
            let offset = if leads { self.starts_in(segment, lane)[place] } else { 0 };
            for index in if leads { 0..layout.neighbours() } else { layout.index..layout.index + 1 } {
                let block = self.stream.bytes_of(first + index..first + index + 1);
                let common = overlap(&part, &block);
                if !common.is_empty() {
                    let in_lane = lanes.get(lane).part(offset + common.start - part.start, common.len());
                    let in_block = common.start - block.start..common.end - block.start;
                    pass((self.lanes.leader(lane), in_lane), layout.neighbour(index), in_block);
                }
            }
        }
    }
}

impl Plan {
    pub fn allgather(&mut self, layout: &Rc<Layout>, mine: Span, all: Blocks) {
        let (size, own) = (layout.size(), all.get(layout.own_rank()));
        if layout.hosts() == 1 && size <= FLAT_RANKS {
            return self.exchange_directly(layout, move |_| mine, move |rank| all.get(rank));
        }
        self.copy(mine, own);
        let is_long = all.start(size) / size >= LONG_BLOCK_BYTES;
        match all.whole() {
            Some(whole) if layout.hosts() == 1 && is_long => {
                self.within_host(layout, |plan| plan.bruck_allgather(whole, |rank| all.start(rank)))
            }
            None if layout.hosts() == 1 && is_long => {
                self.within_host(layout, |plan| plan.ring_allgather(&all))
            }
            _ => self.allgather_in_lanes(Parts::new(Stream::new(layout, all), 1, 0..layout.hosts()), own),
        }
    }

    fn ring_allgather(&mut self, all: &Blocks) {
        for round in 0..self.size - 1 {
            self.send_any(self.above(1), all.get(self.below(round)));
            self.receive_any(self.below(1), all.get(self.below(round + 1)));
            self.wait();
        }
    }

    fn allgather_in_lanes(&mut self, parts: Parts, own: Span) {
        parts.compare_lengths(self);
        let rooms = if parts.segments == 1 { vec![self.room_for(parts.spans(0))] } else { parts.rooms(self) };
        self.pipeline(parts.segments, STAGES, move |plan, stage, segment| {
            let (room, layout) = (rooms[segment % STAGES], &parts.stream.layout);
            let lanes = parts.lanes_in(room, segment);
            match stage {
                0 => parts.for_each_piece(&lanes, segment, layout.host, |leader, rank, range| {
                    let piece = if rank == plan.rank { own.range(range) } else { Span::EMPTY };
                    plan.pass((rank, piece), leader)
                }),
                1 => parts.lanes.across(plan, |plan, lane| {
                    let all = lanes.get(lane);
                    plan.allgather_unevenly(all, &Blocks::Cut { all, starts: parts.starts_in(segment, lane) })
                }),
                _ => {
                    let filled = room.part(0, lanes.start(parts.lanes.count));
                    parts.lanes.spread(plan, filled, |lane| lanes.start(lane), None);
                    plan.wait();
                    plan.unpack(filled, parts.spans(segment));
                }
            }
        });
    }

    /// Each rank gets its one of `shares`, which cut up the input. `output` may be the start of the input.
    pub fn reduce_scatter(&mut self, layout: &Rc<Layout>, operands: Operands, shares: Blocks, output: Span) {
        let (Operands { input, unit, commutes }, layout) = (operands, operands.layout(layout));
        // In place, the input is still being read while results arrive.
        let result = if output.buffer == input.buffer && output.offset == input.offset {
            self.scratch(output.len)
        } else {
            output
        };
        let size = layout.size();
        if layout.hosts() > 1 {
            let order = (0..layout.hosts()).map(|seat| rank_in_seat(0..layout.hosts(), seat));
            self.reduce_scatter_in_lanes(Parts::new(Stream::new(layout, shares), unit, order), unit, result);
        } else if commutes && HOST.time(size - 1, 0, input.len) <= HOST.time(log(size), 0, 2 * input.len) {
            self.within_host(layout, |plan| plan.reduce_scatter_pairwise(&shares, result));
        } else {
            self.within_host(layout, |plan| plan.reduce_scatter_by_halving(shares, result));
        }
        if result != output {
            self.then(move |plan| plan.copy(result, output));
        }
    }

    fn reduce_scatter_pairwise(&mut self, shares: &Blocks, into: Span) {
        let (theirs, mut own) = (self.scratch(into.len), shares.get(self.rank));
        for distance in 1..self.size {
            let (to, from) = (self.above(distance), self.below(distance));
            let merge = Some(Merge { from, theirs, own, into, own_is_left: true }).filter(|_| into.len > 0);
            self.send_any(to, shares.get(to));
            merge.into_iter().for_each(|merge| self.begin_merge(merge));
            self.wait();
            merge.into_iter().for_each(|merge| self.end_merge(merge));
            own = into;
        }
        self.copy(own, into);
    }

    fn reduce_scatter_by_halving(&mut self, shares: Blocks, into: Span) {
        let size = self.size;
        let by_seat = (0..size).map(move |seat| shares.get(rank_in_seat(0..size, seat)));
        let (input, starts) = (self.packed(by_seat.clone()), starts_of(by_seat.map(|share| share.len)));
        let (work, seat) = (self.scratch(input.len), seat_of(0..size, self.rank));
        let sums = self.halve(input, work, size, |seat| starts[seat]);
        self.copy(sums.range(starts[seat]..starts[seat + 1]), into);
    }

    fn reduce_scatter_in_lanes(&mut self, parts: Parts, unit: usize, into: Span) {
        parts.compare_lengths(self);
        let (rooms, hosts) = (parts.rooms(self), parts.hosts.len());
        self.pipeline(parts.segments, STAGES, move |plan, stage, segment| {
            let lanes = parts.lanes_in(rooms[segment % STAGES], segment);
            match stage {
                0 => {
                    let work = rooms[segment % STAGES].part(0, lanes.start(parts.lanes.count));
                    plan.pack(parts.spans(segment), work);
                    parts.lanes.reduce(plan, work, work, |lane| lanes.start(lane));
                }
                1 => parts.lanes.across(plan, |plan, lane| {
                    let (all, starts) = (lanes.get(lane), parts.starts_in(segment, lane));
                    plan.halve_unevenly(all, &Blocks::Cut { all, starts }, unit);
                }),
                _ => parts.for_each_piece(
                    &lanes,
                    segment,
                    seat_of(0..hosts, parts.stream.layout.host),
                    |leader, rank, range| {
                        let piece = if rank == plan.rank { into.range(range) } else { Span::EMPTY };
                        plan.pass(leader, (rank, piece))
                    },
                ),
            }
        });
    }
}
