//! A block for each rank, and packing several into one message.

use std::ops::Range;
use std::rc::Rc;

use super::{Layout, Plan, Span, Step};

/// More copies than this make one step.
const LISTED_COPIES: usize = 4;

pub type Copies = Box<dyn Iterator<Item = (Span, Span)>>;

/// Spans that travel end to end. They are listed again whenever they are needed, and never stored.
pub(super) trait Spans: Iterator<Item = Span> + Clone + 'static {}

impl<I: Iterator<Item = Span> + Clone + 'static> Spans for I {}

#[derive(Clone)]
pub enum Blocks {
    /// End to end, and all of one length.
    Even { all: Span, len: usize },
    /// End to end. `starts` has one more entry than there are blocks.
    Cut { all: Span, starts: Rc<[usize]> },
    /// Each fills a buffer, from `first` on. `starts` is as if they lay end to end.
    Apart { first: usize, starts: Rc<[usize]> },
}

pub(super) fn starts_of(lengths: impl Iterator<Item = usize>) -> Rc<[usize]> {
    let mut end = 0;
    let ends = lengths.map(|len| {
        end += len;
        end
    });
    std::iter::once(0).chain(ends).collect()
}

impl Blocks {
    pub fn even(all: Span, count: usize) -> Self {
        Self::Even { all, len: all.len / count }
    }

    pub fn cut(all: Span, lengths: impl Iterator<Item = usize>) -> Self {
        Self::Cut { all, starts: starts_of(lengths) }
    }

    pub fn apart(first: usize, lengths: impl Iterator<Item = usize>) -> Self {
        Self::Apart { first, starts: starts_of(lengths) }
    }

    #[inline]
    pub(super) fn start(&self, index: usize) -> usize {
        match self {
            Self::Even { len, .. } => index * len,
            Self::Cut { starts, .. } | Self::Apart { starts, .. } => starts[index],
        }
    }

    #[inline]
    pub fn get(&self, index: usize) -> Span {
        let (start, end) = (self.start(index), self.start(index + 1));
        match *self {
            Self::Even { all, .. } | Self::Cut { all, .. } => all.part(start, end - start),
            Self::Apart { first, .. } => Span { buffer: first + index, offset: 0, len: end - start },
        }
    }

    pub(super) fn whole(&self) -> Option<Span> {
        match *self {
            Self::Even { all, .. } | Self::Cut { all, .. } => Some(all),
            Self::Apart { .. } => None,
        }
    }
}

/// The ranks' blocks as one row of bytes, host by host.
#[derive(Clone)]
pub(super) struct Stream {
    pub layout: Rc<Layout>,
    pub blocks: Blocks,
    /// Where each position's block starts, unless `blocks` can tell.
    starts: Option<Rc<[usize]>>,
}

impl Stream {
    pub fn new(layout: &Rc<Layout>, blocks: Blocks) -> Self {
        let is_plain = layout.is_in_order() || matches!(blocks, Blocks::Even { .. });
        let lengths = (0..layout.size()).map(|position| blocks.get(layout.rank_at(position)).len);
        Self { starts: (!is_plain).then(|| starts_of(lengths)), layout: layout.clone(), blocks }
    }

    pub fn start(&self, position: usize) -> usize {
        self.starts.as_ref().map_or_else(|| self.blocks.start(position), |starts| starts[position])
    }

    pub fn bytes_of(&self, positions: Range<usize>) -> Range<usize> {
        self.start(positions.start)..self.start(positions.end)
    }

    pub fn bytes_on(&self, host: usize) -> Range<usize> {
        self.bytes_of(self.layout.positions(host..host + 1))
    }

    /// The last position that starts at `offset` or before.
    fn position_at(&self, offset: usize) -> usize {
        let steps = super::doublings(self.layout.size()).rev();
        steps.fold(0, |at, step| {
            if at + step < self.layout.size() && self.start(at + step) <= offset { at + step } else { at }
        })
    }

    /// Where a range of the stream lies.
    pub fn spans(&self, mut range: Range<usize>) -> impl Spans + use<> {
        let (stream, whole) = (self.clone(), self.blocks.whole().filter(|_| self.layout.is_in_order()));
        let mut position = if whole.is_some() { 0 } else { self.position_at(range.start) };
        std::iter::from_fn(move || {
            if range.is_empty() {
                return None;
            }
            if let Some(whole) = whole {
                return Some(whole.range(std::mem::take(&mut range)));
            }
            let (start, end) = (stream.start(position), stream.start(position + 1).min(range.end));
            let span =
                stream.blocks.get(stream.layout.rank_at(position)).range(range.start - start..end - start);
            (position, range.start) = (position + 1, end);
            Some(span)
        })
    }
}

/// Leaves out the empty ones, and joins those that touch.
fn joined(spans: impl Spans) -> impl Spans {
    let mut spans = spans.filter(|span| span.len > 0).peekable();
    std::iter::from_fn(move || {
        let mut whole = spans.next()?;
        while let Some(next) =
            spans.next_if(|next| next.buffer == whole.buffer && next.offset == whole.offset + whole.len)
        {
            whole.len += next.len;
        }
        Some(whole)
    })
}

impl Plan {
    /// Room for `spans` in one piece: their own, if they are that.
    pub(super) fn room_for(&mut self, spans: impl Spans) -> Span {
        let mut spans = joined(spans);
        match (spans.next(), spans.map(|span| span.len).sum()) {
            (first, 0) => first.unwrap_or(Span::EMPTY),
            (first, rest) => self.scratch(first.map_or(0, |first| first.len) + rest),
        }
    }

    /// Gives the bytes of `spans` in one piece.
    pub(super) fn packed(&mut self, spans: impl Spans) -> Span {
        let room = self.room_for(spans.clone());
        self.pack(spans, room);
        room
    }

    pub(super) fn pack(&mut self, spans: impl Spans, into: Span) {
        self.copy_each(spans, into, |span, packed| (span, packed));
    }

    pub(super) fn unpack(&mut self, from: Span, spans: impl Spans) {
        self.copy_each(spans, from, |span, packed| (packed, span));
    }

    fn copy_each(&mut self, spans: impl Spans, packed: Span, direct: fn(Span, Span) -> (Span, Span)) {
        let mut end = 0;
        let copies = joined(spans).map(move |span| {
            end += span.len;
            direct(span, packed.part(end - span.len, span.len))
        });
        if copies.clone().nth(LISTED_COPIES).is_none() {
            return copies.for_each(|(from, into)| self.copy(from, into));
        }
        self.push(Step::Copies(self.copies.len()));
        self.copies.push(Box::new(move || Box::new(copies.clone())));
    }
}
