//! The handshake's and the address's parsers, opened up to a fuzzer.

use super::address::{self, Address};
use super::handshake::{BLOCK_BYTES, Hello, Reply, Transcript};
use crate::verbs::{pairings, stripes};

/// Tries `input` as an unauthenticated block, as the body of a sealed one, and as a published address.
pub fn parse_handshake(input: &[u8]) {
    let transcript = || Transcript::new([7; 32]);
    let mut block = [0; BLOCK_BYTES];
    block.iter_mut().zip(input).for_each(|(byte, given)| *byte = *given);
    assert!(transcript().open::<Hello>(&block).is_none(), "a block opened without the secret");

    // An array's bytes are encoded as they are, so this seals any body.
    let body: [[u8; 32]; 5] = block.as_chunks().0[..5].try_into().expect("a block holds a body");
    let sealed = transcript().seal(&body);
    if let Some(hello) = transcript().open::<Hello>(&sealed) {
        let again: Hello =
            transcript().open(&transcript().seal(&hello)).expect("what was parsed can be sent");
        assert_eq!((again.from, again.nonce), (hello.from, hello.nonce));
    }
    transcript().open::<Reply>(&sealed);

    if let Ok(theirs) = Address::decode(input) {
        assert!(!address::to_dial(&[], &theirs.ips).is_empty());
        let pairs = pairings(&theirs.rdma, &theirs.rdma, true);
        for pair in pairs.iter().chain(&stripes(&pairs, &theirs.rdma, &theirs.rdma)) {
            assert!(usize::from(pair.pairing.near.port) < theirs.rdma.len());
        }
    }
}
