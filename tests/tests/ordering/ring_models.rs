use hawser_proto::envelope::{Envelope, FrameKind};

use crate::explore;
use crate::ring::{Receiver, Sender};
use crate::shm_parts::{RING_BYTES, Segment, Shadows};

impl Shadows {
    fn send(&self, sender: &mut Sender, number: &mut i32, len: usize) -> bool {
        let envelope = Envelope { context: 0, source: 0, tag: *number };
        let sent = sender.try_send(FrameKind::Eager, envelope, len, |payload| self.write(payload, *number));
        *number += i32::from(sent);
        sent
    }

    fn take(&self, receiver: &mut Receiver, number: &mut i32, len: usize) -> bool {
        let taken = receiver.peek(|frame| {
            assert_eq!(frame.envelope.tag, *number);
            self.check(frame.payload, *number, len);
            Some(())
        });
        *number += i32::from(taken.is_some());
        taken.is_some()
    }
}

/// After one lap alone, and with `waiting` frames in the ring, each end makes so many tries beside the other.
fn race(len: usize, waiting: usize, sends: usize, takes: usize) {
    let ([segment, ..], shadows, mut sent, mut taken) = (Segment::leak(), Shadows::default(), 0, 0);
    // SAFETY: the segment is never freed, and these are its only ends.
    let (mut sender, mut receiver) = unsafe { (Sender::new(&segment, 0, 1), Receiver::new(&segment, 0, 0)) };
    for _ in 0..256 {
        assert!(shadows.send(&mut sender, &mut sent, len) && shadows.take(&mut receiver, &mut taken, len));
    }
    assert!((0..waiting).all(|_| shadows.send(&mut sender, &mut sent, len)));
    let theirs = shadows.clone();
    let writer = loom::thread::spawn(move || {
        (0..sends).for_each(|_| _ = theirs.send(&mut sender, &mut sent, len));
        sent
    });
    (0..takes).for_each(|_| _ = shadows.take(&mut receiver, &mut taken, len));
    let sent = writer.join().unwrap();
    while shadows.take(&mut receiver, &mut taken, len) {}
    assert_eq!(taken, sent);
}

#[test]
fn a_frame_is_whole_once_its_stamp_shows() {
    explore(|| race(8, 0, 2, 3));
    explore(|| race(RING_BYTES / 4, 0, 2, 3));
}

#[test]
fn a_slot_is_written_again_only_after_it_was_read() {
    explore(|| race(8, 256, 2, 33));
}

#[test]
fn so_are_the_bytes_of_a_long_payload() {
    explore(|| race(RING_BYTES / 4, 4, 2, 2));
}
