//! What only the inside can stage. `tests/host` has the rest.

use super::*;

#[test]
fn a_sender_that_stops_in_mid_write_holds_up_no_other() {
    let segments = Vec::from_iter(Segment::simulated(17).unwrap().into_iter().map(Arc::new));
    // SAFETY: it is the rank's only one.
    let mut receivers = unsafe { Receivers::new(segments[0].clone()) };
    let mut taken = [0; 3];
    let mut poll = || {
        receivers.poll(|from, frame| {
            assert!(frame.payload == [from as u8; 5000]);
            taken[from] += 1;
            true
        })
    };
    let send = |from: usize, fill: &mut dyn FnMut(&mut [u8])| {
        assert!(inbox::try_send(&segments[from], 0, FrameKind::Eager, Envelope::default(), 5000, fill));
    };
    send(1, &mut |payload| {
        payload[..100].fill(1);
        // Many times what the inbox holds.
        for _ in 0..2000 {
            send(2, &mut |payload| payload.fill(2));
            assert!(poll());
        }
        payload[100..].fill(1);
    });
    poll();
    assert_eq!(taken, [0, 1, 2000]);
}

#[test]
fn room_in_an_inbox_wakes_the_sender_that_sleeps_for_it() {
    let segments = Vec::from_iter(Segment::simulated(17).unwrap().into_iter().map(Arc::new));
    // SAFETY: it is the rank's only one.
    let mut receivers = unsafe { Receivers::new(segments[0].clone()) };
    let [reader, sender] = [0, 1].map(|rank| segments[rank].own_presence());
    let tickets = [reader, sender].map(Presence::prepare_to_sleep);
    while inbox::try_send(&segments[1], 0, FrameKind::Eager, Envelope::default(), 0, |_| {}) {}
    assert!(reader.prepare_to_sleep() != tickets[0] && sender.prepare_to_sleep() == tickets[1]);
    receivers.poll(|_, _| false);
    assert_ne!(sender.prepare_to_sleep(), tickets[1]);
}
