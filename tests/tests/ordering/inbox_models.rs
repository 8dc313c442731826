//! The inbox, a pair's moves between it and a ring, and the shared slots.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use hawser_proto::envelope::{Envelope, FrameKind};
use zerocopy::IntoBytes;

use crate::explore;
use crate::receivers::Receivers;
use crate::ring::Frame;
use crate::senders::Senders;
use crate::shm_parts::{Segment, Shadows};
use crate::slots::{SLOTS_PER_RANK, Slots};

const LEN: usize = 100;

struct Rank {
    senders: Senders,
    receivers: Receivers,
    slots: Slots,
    shadows: Shadows,
    /// By peer.
    sent: [i32; 3],
    taken: [i32; 3],
}

#[allow(clippy::arc_with_non_send_sync, reason = "loom's threads are all one")]
fn host() -> [Rank; 3] {
    let shadows = Shadows::default();
    Segment::leak().map(|segment| {
        let segment = Arc::new(segment);
        let presence = segment.own_presence();
        for atomic in [&presence.inbox.newest, &presence.inbox.turn, &presence.polled_rings] {
            atomic.load(Ordering::Relaxed);
        }
        presence.inbox.taken[0].load(Ordering::Relaxed);
        // SAFETY: these are the rank's only ones.
        let (senders, receivers, slots) =
            unsafe { (Senders::new(segment.clone()), Receivers::new(segment.clone()), Slots::new(segment)) };
        Rank { senders, receivers, slots, shadows: shadows.clone(), sent: [0; 3], taken: [0; 3] }
    })
}

impl Rank {
    fn send(&mut self, to: usize) {
        let tag = self.sent[to];
        let fill = |payload: &mut [u8]| self.shadows.write(payload, tag);
        assert!(self.senders.try_send(
            to,
            FrameKind::Eager,
            Envelope { context: 0, source: 0, tag },
            LEN,
            fill
        ));
        self.sent[to] += 1;
    }

    fn poll(&mut self) -> bool {
        self.receivers.poll(|from, frame| {
            assert_eq!(frame.envelope.tag, self.taken[from]);
            self.shadows.check(frame.payload, frame.envelope.tag, LEN);
            self.taken[from] += 1;
            true
        })
    }

    fn finish(&mut self) -> [i32; 3] {
        while self.poll() {}
        self.taken
    }
}

/// Rank 0's ring has been to rank 1 and back, so that all its atomics have been used.
fn host_with_used_ring() -> [Rank; 3] {
    let [mut sender, mut first, second] = host();
    for _ in 0..2 {
        assert!(sender.senders.open_ring(1) && sender.senders.close_ring(0));
        first.finish();
    }
    [sender, first, second]
}

#[test]
fn the_frames_of_two_senders_are_whole() {
    explore(|| {
        let [mut reader, senders @ ..] = host();
        let threads = senders.map(|mut sender| loom::thread::spawn(move || sender.send(0)));
        reader.poll();
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        assert_eq!(reader.finish(), [0, 1, 1]);
    });
}

#[test]
fn a_cell_is_written_again_only_after_it_was_read() {
    explore(|| {
        let [mut reader, mut sender, _] = host();
        sender.send(0);
        let thread = loom::thread::spawn(move || (0..2).for_each(|_| sender.send(0)));
        reader.poll();
        reader.poll();
        thread.join().unwrap();
        assert_eq!(reader.finish(), [0, 3, 0]);
    });
}

#[test]
fn a_pair_keeps_its_order_on_moving_to_a_ring() {
    explore(|| {
        let [mut sender, mut reader, _] = host_with_used_ring();
        let thread = loom::thread::spawn(move || {
            sender.send(1);
            assert!(sender.senders.open_ring(1));
            sender.send(1);
        });
        reader.poll();
        reader.poll();
        thread.join().unwrap();
        assert_eq!(reader.finish(), [2, 0, 0]);
    });
}

#[test]
fn a_pair_keeps_its_order_on_moving_back_and_the_ring_goes_on_only_once_it_was_read() {
    explore(|| {
        let [mut sender, mut first, mut second] = host_with_used_ring();
        assert!(sender.senders.open_ring(1));
        first.finish();
        let thread = loom::thread::spawn(move || {
            sender.send(1);
            assert!(sender.senders.close_ring(0));
            sender.send(1);
            sender.senders.open_ring(2);
            sender.send(2);
        });
        first.poll();
        thread.join().unwrap();
        assert_eq!([first.finish(), second.finish()], [[2, 0, 0], [1, 0, 0]]);
    });
}

#[test]
fn a_shared_slot_is_written_again_only_after_all_have_read_it() {
    explore(|| {
        let [mut owner, readers @ ..] = host();
        let mut write =
            move |number| owner.slots.write(2, LEN, |payload| owner.shadows.write(payload, number));
        let ticket = Vec::from_iter((0..SLOTS_PER_RANK).map(|_| write(1).unwrap()))[0];
        let read = move |reader: Rank| {
            let frame = Frame { kind: 0, envelope: Envelope::default(), payload: ticket.as_bytes() };
            // SAFETY: the slot counts this reader, which is done with it before the release.
            reader.shadows.check(unsafe { reader.slots.read(0, &frame) }.0.payload, 1, LEN);
            reader.slots.release(0, ticket, 1);
        };
        let threads = readers.map(|reader| loom::thread::spawn(move || read(reader)));
        let early = write(2);
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        assert_ne!(early.is_some(), write(3).is_some());
    });
}
