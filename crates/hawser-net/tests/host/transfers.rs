//! Long data arrives whole by each way, and needs only the cores that the way says.

use hawser_data::UserBuf;
use hawser_net::Notice;
use hawser_net::shm::Segment;
use hawser_net::transport::{Frame, Handler, OfferKind, Transports};
use hawser_proto::{Error, Peer};

const BYTES: usize = (5 << 20) + 123;
const SENDER: usize = 0;
const RECEIVER: usize = 1;

#[derive(Default)]
struct Ends(usize);

impl Handler for Ends {
    fn frame(&mut self, _: Peer, _: Frame<'_>) -> bool {
        unreachable!("no message is sent")
    }

    fn offer_done(&mut self, _: u64) {
        self.0 += 1;
    }

    fn pull_done(&mut self, _: u64) {
        self.0 += 1;
    }

    fn notice(&mut self, _: Notice) {}
    fn peer_failed(&mut self, _: Peer, _: Error) {}
}

struct Transfer {
    ranks: Vec<Transports>,
    ends: [Ends; 2],
    buffers: [UserBuf; 2],
}

impl Transfer {
    /// Says for the sender and the receiver whether its buffer lies in its arena.
    fn start(is_mappable: [bool; 2], kind: OfferKind) -> Self {
        let mut ranks = crate::host(Segment::simulated(2).unwrap());
        let buffers = [SENDER, RECEIVER].map(|rank| {
            let start = match is_mappable[rank] {
                true => ranks[rank].arena().unwrap().allocate(BYTES).unwrap().as_ptr(),
                false => vec![0; BYTES].leak().as_mut_ptr(),
            };
            // SAFETY: the memory is that long, and is never freed.
            unsafe { UserBuf::from_raw(start, BYTES) }
        });
        buffers[SENDER].write_at(0, &Vec::from_iter((0..BYTES).map(|index| 1 + (index % 251) as u8)));
        let offer = ranks[SENDER].offer(Peer(1), buffers[SENDER].clone(), kind, 0);
        assert!(!ranks[RECEIVER].pull(Peer(0), offer, buffers[RECEIVER].clone(), None, 0));
        Self { ranks, ends: Default::default(), buffers }
    }

    /// Returns how many bytes are in place once the rank has nothing more to do.
    fn run_only(&mut self, rank: usize) -> usize {
        while self.ranks[rank].poll(&mut self.ends[rank]) {}
        let [sent, received] = self.buffers.each_ref().map(UserBuf::to_vec);
        sent.iter().zip(&received).filter(|(sent, received)| sent == received).count()
    }

    fn ends(&self) -> [usize; 2] {
        self.ends.each_ref().map(|ends| ends.0)
    }
}

#[test]
fn a_receiver_does_not_wait_for_the_help_that_it_has_asked_for() {
    for is_mappable in [[true, true], [true, false], [false, true], [false, false]] {
        let mut transfer = Transfer::start(is_mappable, OfferKind::Plain);
        assert_eq!((transfer.run_only(RECEIVER), transfer.ends()), (BYTES, [0, 1]), "{is_mappable:?}");
        // The program has its buffer back, so the late sender must leave it alone.
        transfer.buffers[RECEIVER].write_at(0, &vec![0; BYTES]);
        assert_eq!((transfer.run_only(SENDER), transfer.ends()), (0, [1, 1]), "{is_mappable:?}");
    }
}

#[test]
fn a_sender_that_polls_copies_what_the_receiver_has_not_got_to() {
    for is_mappable in [[true, true], [true, false], [false, true], [false, false]] {
        let mut transfer = Transfer::start(is_mappable, OfferKind::Plain);
        // The receiver has claimed its next chunk already.
        assert_eq!((transfer.run_only(SENDER), transfer.ends()), (BYTES - (256 << 10), [0, 0]));
        assert_eq!((transfer.run_only(RECEIVER), transfer.ends()), (BYTES, [0, 1]));
        assert_eq!((transfer.run_only(SENDER), transfer.ends()), (BYTES, [1, 1]));
    }
}

#[test]
fn data_that_cannot_be_read_is_written_straight_into_an_arena() {
    let mut transfer = Transfer::start([false, true], OfferKind::Movable);
    assert_eq!((transfer.run_only(SENDER), transfer.ends()), (BYTES, [0, 0]));
    [RECEIVER, SENDER].into_iter().for_each(|rank| _ = transfer.run_only(rank));
    assert_eq!(transfer.ends(), [1, 1]);
}
