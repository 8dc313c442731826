//! Patterns in which every rank talks to those 1, 2, 4, … places up and down the ring.

use super::blocks::starts_of;
use super::{Plan, Span, doublings};

impl Plan {
    /// The dissemination barrier.
    pub fn disseminate(&mut self) {
        for distance in doublings(self.size) {
            self.send(self.above(distance), Span::EMPTY);
            self.receive(self.below(distance), Span::EMPTY);
            self.wait();
        }
    }

    /// Bruck's allgather with no rotation: a run of blocks that passes the end travels as two messages.
    /// `start` gives the offset of a rank's block in `all`, and for the size the end of the last.
    pub(super) fn bruck_allgather(&mut self, all: Span, start: impl Fn(usize) -> usize) {
        let size = self.size;
        let run = |first: usize, count: usize| {
            let blocks = [first..size.min(first + count), 0..(first + count).saturating_sub(size)];
            blocks.map(|blocks| all.range(start(blocks.start)..start(blocks.end)))
        };
        for distance in doublings(size) {
            let (count, to, from) =
                (distance.min(size - distance), self.below(distance), self.above(distance));
            run(self.rank, count).into_iter().for_each(|data| self.send_any(to, data));
            run(from, count).into_iter().for_each(|into| self.receive_any(from, into));
            self.wait();
        }
    }

    /// Bruck's all-to-all: the block for the rank `d` places up moves on in the round of each digit of `d`.
    pub(super) fn bruck_alltoall(&mut self, outgoing: Span, incoming: Span, radix: usize) {
        let (rank, size, block) = (self.rank, self.size, incoming.len / self.size);
        let [held, leaving, arriving] = [(); 3].map(|()| self.scratch(incoming.len));
        self.pack(
            [rank * block..outgoing.len, 0..rank * block].map(|run| outgoing.range(run)).into_iter(),
            held,
        );
        for place in
            std::iter::successors(Some(1), |place| Some(place * radix)).take_while(|&place| place < size)
        {
            let distances = (place..size.min(place * radix)).step_by(place);
            let runs = move |distance: usize| {
                let firsts = (distance..size).step_by(place * radix);
                firsts.map(move |first| held.part(first * block, place.min(size - first) * block))
            };
            let starts = starts_of(distances.clone().map(|distance| runs(distance).map(|run| run.len).sum()));
            self.pack(distances.clone().flat_map(runs), leaving);
            for (distance, bytes) in distances.clone().zip(starts.windows(2)) {
                self.send(self.above(distance), leaving.range(bytes[0]..bytes[1]));
                self.receive(self.below(distance), arriving.range(bytes[0]..bytes[1]));
            }
            self.wait();
            self.unpack(arriving, distances.flat_map(runs));
        }
        self.unpack(
            held,
            (0..size).map(move |distance| incoming.part((rank + size - distance) % size * block, block)),
        );
    }
}
