//! Feeds arbitrary bytes to everything that parses a peer's. A panic or a stray write is a finding.

use std::time::Duration;

use hawser_data::UserBuf;
use hawser_proto::Peer;

use super::Script;
pub use crate::connect::parse_handshake as handshake;
use crate::{Notice, Sink};

const PEER: Peer = Peer(1);
const BYTES: usize = 300;
const UNTOUCHED: u8 = 0xa5;

#[derive(Default)]
struct Completions(Vec<u64>);

impl Sink for Completions {
    fn frame(&mut self, _: Peer, _: &[u8]) {}

    fn offer_done(&mut self, token: u64) {
        self.pull_done(token);
    }

    fn pull_done(&mut self, token: u64) {
        assert!(!self.0.contains(&token), "a transfer finished twice");
        self.0.push(token);
    }

    fn notice(&mut self, _: Notice) {}
}

/// Gives a network that has one offer and one pull open the rest of `input`, cut as its first byte says.
/// Returns the error with which the network would end the job.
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
    let error = [&[][..]].into_iter().chain(bytes.chunks(usize::from(piece) + 1)).find_map(|piece| {
        script.say(PEER, piece.into());
        script.advance(Duration::from_millis(20));
        network.poll(&mut sink).err()
    });
    drop(network);
    assert!(
        memory[..BYTES].iter().chain(&memory[2 * BYTES..]).all(|&byte| byte == UNTOUCHED),
        "a stray write"
    );
    error.map(|error| error.to_string())
}
