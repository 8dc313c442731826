//! A rank's inbox: the queue that all senders share who have no ring to it.
//!
//! Its memory is blocks of 64 cells, with a bit for each. A sender takes a run of cells with one atomic operation,
//! fills it, and pushes it on a stack with another. So nobody ever waits for a sender that stops half-way: it only
//! keeps its own cells. The reader takes the whole stack at once, and sorts it into a list for each sender.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use hawser_data::LINE;
use hawser_proto::envelope::{Envelope, FrameKind};

use super::rank_set::RankSet;
use super::ring::{Frame, INLINE_BYTES};
// The test `ordering` supplies its own.
use super::{AtomicU32, AtomicU64, CachePadded, Segment};

pub(super) const BLOCKS: usize = 16;
const CELLS_PER_BLOCK: usize = u64::BITS as usize;
/// A frame of more cells is long.
const SHORT_CELLS: usize = 16;
/// Short and long frames each have blocks that the other kind stays out of, and look from opposite ends. The first
/// free place is taken, so light traffic touches few pages.
const SHORT_BLOCKS: [usize; 11] = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10];
const LONG_BLOCKS: [usize; 11] = [14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4];
/// For one waiting sender at a time, so that others who refill the inbox at once cannot keep it out for good.
const RESERVED_BLOCK: usize = 15;

/// A cell's number, from 1. Zero is none.
type Cell = u16;

/// Starts a frame's first cell. A payload that is not inline follows it.
#[repr(C, align(64))]
struct Header {
    /// The frame below this one on the stack.
    older: Cell,
    from: u16,
    kind_and_len: u32,
    envelope: Envelope,
    inline: [u8; INLINE_BYTES],
}

/// All zeroes at first.
#[repr(C)]
pub(super) struct InboxHead {
    /// The top of the stack.
    pub newest: CachePadded<AtomicU32>,
    pub taken: CachePadded<[AtomicU64; BLOCKS]>,
    /// The rank that may use the reserved block.
    pub turn: AtomicU32,
    /// The ranks that have found no room since the reader last made some.
    waiting: RankSet,
}

const fn cell_bytes(max_payload: usize) -> usize {
    max_payload / CELLS_PER_BLOCK + LINE
}

/// The longest frame fits in one.
pub(super) const fn block_bytes(max_payload: usize) -> usize {
    CELLS_PER_BLOCK * cell_bytes(max_payload)
}

fn cells_for(segment: &Segment, len: usize) -> usize {
    assert!(len <= segment.max_payload());
    (size_of::<Header>() + len).div_ceil(cell_bytes(segment.max_payload()))
}

/// The block that `cell` is in, and its place there.
fn locate(cell: Cell) -> (usize, usize) {
    let index = usize::from(cell - 1);
    (index / CELLS_PER_BLOCK, index % CELLS_PER_BLOCK)
}

fn header(segment: &Segment, owner: usize, cell: Cell) -> *mut Header {
    let (block, place) = locate(cell);
    segment.inbox_block(owner, block).as_ptr().wrapping_add(place * cell_bytes(segment.max_payload())).cast()
}

fn payload(header: *mut Header, len: usize) -> *mut u8 {
    let offset = if len > INLINE_BYTES { size_of::<Header>() } else { std::mem::offset_of!(Header, inline) };
    header.cast::<u8>().wrapping_add(offset)
}

fn run_of(cells: usize, first: usize) -> u64 {
    ((1 << cells) - 1) << first
}

/// Where the first run of so many free cells starts.
fn find_run(taken: u64, cells: usize) -> Option<usize> {
    // Each bit that is left starts a run of `length`.
    let (mut starts, mut length) = (!taken, 1);
    while length < cells {
        let step = length.min(cells - length);
        (starts, length) = (starts & starts >> step, length + step);
    }
    (starts != 0).then(|| starts.trailing_zeros() as usize)
}

impl InboxHead {
    fn take_cells(&self, cells: usize, sender: usize) -> Option<Cell> {
        let take_in = |&block: &usize| {
            let with_run = |taken| Some(taken | run_of(cells, find_run(taken, cells)?));
            // Acquire pairs with the release in `Inbox::free_cells`.
            let before =
                self.taken[block].fetch_update(Ordering::Acquire, Ordering::Relaxed, with_run).ok()?;
            Some((block * CELLS_PER_BLOCK + find_run(before, cells)? + 1) as Cell)
        };
        let has_turn = || self.turn.load(Ordering::Relaxed) as usize == sender;
        let blocks = if cells <= SHORT_CELLS { &SHORT_BLOCKS } else { &LONG_BLOCKS };
        blocks.iter().find_map(take_in).or_else(|| has_turn().then(|| take_in(&RESERVED_BLOCK))?)
    }
}

/// Sends a frame whose `len` bytes `fill` writes, or returns false if the inbox of rank `to` is full.
pub(super) fn try_send(
    segment: &Segment,
    to: usize,
    kind: FrameKind,
    envelope: Envelope,
    len: usize,
    fill: impl FnOnce(&mut [u8]),
) -> bool {
    let (receiver, me) = (segment.presence(to), segment.me());
    let Some(cell) = receiver.inbox.take_cells(cells_for(segment, len), me) else {
        // If the reader has just made room and misses this, our first sleep is a short one.
        receiver.inbox.waiting.set(me, true);
        return false;
    };
    let header = header(segment, to, cell);
    // SAFETY: the cells lie within one block, and are ours until they are on the stack.
    unsafe {
        fill(std::slice::from_raw_parts_mut(payload(header, len), len));
        (*header).from = me as u16;
        (*header).kind_and_len = (len as u32) << 8 | kind as u32;
        (*header).envelope = envelope;
    }
    // Release pairs with the acquire in `Inbox::collect`.
    _ = receiver.inbox.newest.fetch_update(Ordering::Release, Ordering::Relaxed, |older| {
        // SAFETY: as above.
        unsafe { (*header).older = older as Cell };
        Some(cell.into())
    });
    receiver.wake();
    true
}

/// One sender's frames, oldest first.
#[derive(Clone, Copy, Default)]
struct List {
    first: Cell,
    last: Cell,
    is_in_line: bool,
}

/// The reading end.
pub(super) struct Inbox {
    lists: Box<[List]>,
    /// By cell: the next frame of its list.
    next: Box<[Cell]>,
    /// The senders whose lists may have frames.
    line: VecDeque<u16>,
    /// A block, and its cells that have been read but are not yet free.
    read: (usize, u64),
    segment: Arc<Segment>,
}

impl Inbox {
    /// # Safety
    /// The result is the only one that this rank makes.
    pub unsafe fn new(segment: Arc<Segment>) -> Self {
        Self {
            lists: vec![List::default(); segment.ranks()].into(),
            next: vec![0; BLOCKS * CELLS_PER_BLOCK + 1].into(),
            line: VecDeque::new(),
            read: (0, 0),
            segment,
        }
    }

    fn head(&self) -> &InboxHead {
        &self.segment.own_presence().inbox
    }

    /// For a cell that has come off the stack and has not been popped.
    fn header(&self, cell: Cell) -> &Header {
        // SAFETY: its sender is done with it, and no other takes it until we free it.
        unsafe { &*header(&self.segment, self.segment.me(), cell) }
    }

    #[inline]
    pub fn has_arrivals(&self) -> bool {
        self.head().newest.load(Ordering::Relaxed) != 0
    }

    /// Sorts what has arrived into the lists.
    #[inline]
    pub fn collect(&mut self) {
        if self.has_arrivals() {
            // Acquire pairs with the release of each push, since all later ones continue its release sequence.
            self.sort(self.head().newest.swap(0, Ordering::Acquire) as Cell);
        }
    }

    fn sort(&mut self, mut newest: Cell) {
        let mut oldest = 0;
        while newest != 0 {
            self.next[usize::from(newest)] = oldest;
            (oldest, newest) = (newest, self.header(newest).older);
        }
        while oldest != 0 {
            let (cell, from) = (oldest, usize::from(self.header(oldest).from));
            oldest = std::mem::take(&mut self.next[usize::from(cell)]);
            let list = &mut self.lists[from];
            *(if list.first == 0 { &mut list.first } else { &mut self.next[usize::from(list.last)] }) = cell;
            list.last = cell;
            self.put_in_line(from);
        }
    }

    /// Unless it is there, or has no frames.
    pub fn put_in_line(&mut self, from: usize) {
        let list = &mut self.lists[from];
        if list.first != 0 && !std::mem::replace(&mut list.is_in_line, true) {
            self.line.push_back(from as u16);
        }
    }

    #[inline]
    pub fn senders_in_line(&self) -> usize {
        self.line.len()
    }

    pub fn next_in_line(&mut self) -> Option<usize> {
        let from = usize::from(self.line.pop_front()?);
        self.lists[from].is_in_line = false;
        Some(from)
    }

    /// The sender's oldest frame among those collected.
    #[inline]
    pub fn front(&self, from: usize) -> Option<Frame<'_>> {
        let cell = Some(self.lists[from].first).filter(|&cell| cell != 0)?;
        let &Header { kind_and_len, envelope, .. } = self.header(cell);
        let (start, len) = (header(&self.segment, self.segment.me(), cell), (kind_and_len >> 8) as usize);
        // SAFETY: as in `header`. The sender has taken cells for this length.
        let payload = unsafe { std::slice::from_raw_parts(payload(start, len), len) };
        Some(Frame { kind: kind_and_len as u8, envelope, payload })
    }

    /// Drops the frame at the front. [`Self::make_room`] must follow, after any number of these.
    pub fn pop(&mut self, from: usize) {
        let cell = self.lists[from].first;
        let (cells, (block, place)) =
            (cells_for(&self.segment, (self.header(cell).kind_and_len >> 8) as usize), locate(cell));
        self.lists[from].first = self.next[usize::from(cell)];
        if block != self.read.0 {
            self.free_cells();
        }
        self.read = (block, self.read.1 | run_of(cells, place));
    }

    fn free_cells(&mut self) {
        let (block, cells) = std::mem::take(&mut self.read);
        if cells != 0 {
            self.head().taken[block].fetch_and(!cells, Ordering::Release);
        }
    }

    /// Frees what has been popped, wakes the senders that wait for room, and gives the next of them its turn.
    pub fn make_room(&mut self) {
        self.free_cells();
        let (InboxHead { turn, waiting, .. }, ranks) = (self.head(), self.segment.ranks());
        let last = turn.load(Ordering::Relaxed) as usize;
        if let Some(next) = waiting.iter(ranks).min_by_key(|&rank| (rank <= last, rank)) {
            turn.store(next as u32, Ordering::Relaxed);
            for rank in waiting.iter(ranks) {
                waiting.set(rank, false);
                self.segment.presence(rank).wake();
            }
        }
    }
}
