//! Feeds arbitrary bytes to everything that parses a peer's. A panic or a stray write is a finding.

use std::time::Duration;

use hawser_data::UserBuf;
use hawser_proto::{Error, Peer};

use super::Script;
pub use crate::connect::parse_handshake as handshake;
pub use crate::datagram::fuzz::{KNOWN_STREAM, packets as datagrams};
use crate::{Notice, Sink};

const PEER: Peer = Peer(1);
const BYTES: usize = 300;
const UNTOUCHED: u8 = 0xa5;

#[derive(Default)]
struct Completions {
    tokens: Vec<u64>,
    failure: Option<Error>,
}

impl Sink for Completions {
    fn frame(&mut self, _: Peer, _: &[u8]) {}

    fn offer_done(&mut self, token: u64) {
        self.pull_done(token);
    }

    fn pull_done(&mut self, token: u64) {
        assert!(!self.tokens.contains(&token), "a transfer finished twice");
        self.tokens.push(token);
    }

    fn notice(&mut self, _: Notice) {}

    fn peer_failed(&mut self, _: Peer, error: Error) {
        assert!(self.failure.replace(error).is_none(), "a peer failed twice");
    }
}

/// Gives a network that has one offer and one pull open the rest of `input`, cut as its first byte says.
/// Returns the error with which the network fails the peer.
pub fn frames(input: &[u8]) -> Option<String> {
    let (&piece, bytes) = input.split_first()?;
    let mut memory = [UNTOUCHED; 3 * BYTES];
    let base = memory.as_mut_ptr();
    // SAFETY: the memory outlives the network, and is not looked at before that is dropped.
    let [offered, pulled] = [0, BYTES].map(|start| unsafe { UserBuf::from_raw(base.add(start), BYTES) });
    let (script, mut sink) = (Script::default(), Completions::default());
    let mut network = script.network();
    let offer = network.offer(PEER, offered, 1);
    network.pull(PEER, &offer, pulled, BYTES, 2);
    for piece in [&[][..]].into_iter().chain(bytes.chunks(usize::from(piece) + 1)) {
        script.say(PEER, piece.into());
        script.advance(Duration::from_millis(20));
        network.poll(&mut sink);
    }
    drop(network);
    assert!(
        memory[..BYTES].iter().chain(&memory[2 * BYTES..]).all(|&byte| byte == UNTOUCHED),
        "a stray write"
    );
    sink.failure.map(|error| error.to_string())
}
