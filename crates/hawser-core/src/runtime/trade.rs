//! The exchange of two groups' leaders over a bare connection, before any channel joins them.
//!
//! Nothing here could ask for damaged bytes again. So the message goes in blocks with checksums, and each block several
//! times over.

use std::io::{self, Read, Write};
use std::net::TcpStream;

use hawser_proto::checksum::{crc, damaged};

/// Longer than most packets, so that one packet seldom holds two copies of a byte.
const BLOCK_BYTES: usize = 2048;
const COPIES: usize = 3;
const SUM_BYTES: usize = size_of::<u32>();

fn encode(bytes: &[u8]) -> Vec<u8> {
    let mut plain = [&(bytes.len() as u64).to_le_bytes(), bytes].concat();
    plain.resize(plain.len().next_multiple_of(BLOCK_BYTES), 0);
    let copies = |block: &[u8]| [block, &crc(block).to_le_bytes()].concat().repeat(COPIES);
    plain.chunks(BLOCK_BYTES).flat_map(copies).collect()
}

fn read_block(stream: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut copies = [[0; BLOCK_BYTES + SUM_BYTES]; COPIES];
    stream.read_exact(copies.as_flattened_mut())?;
    let mut copies = copies.iter().map(|copy| copy.split_at(BLOCK_BYTES));
    Ok(copies.find(|(block, sum)| crc(block).to_le_bytes() == **sum).ok_or_else(damaged)?.0.into())
}

fn decode(mut stream: impl Read) -> io::Result<Vec<u8>> {
    let first = read_block(&mut stream)?;
    let (length, start) = first.split_first_chunk().expect("a block is longer");
    let (length, mut bytes) = (u64::from_le_bytes(*length) as usize, start.to_vec());
    while bytes.len() < length {
        bytes.extend(read_block(&mut stream)?);
    }
    bytes.truncate(length);
    Ok(bytes)
}

/// Both ends write at once, so neither may wait for its write to end before it reads.
pub(super) fn trade_over(stream: &TcpStream, bytes: &[u8]) -> io::Result<Vec<u8>> {
    let (mut writer, encoded) = (stream.try_clone()?, encode(bytes));
    // Were the write to fail, the other end would hang up, and the read would say so.
    let writing =
        hawser_sys::thread::spawn_without_signals("hawser-trade", move || _ = writer.write_all(&encoded))?;
    let theirs = decode(stream)?;
    writing.join().expect("a panic ends the job");
    Ok(theirs)
}

#[cfg(test)]
mod tests {
    use hawser_proto::checksum::is_damage;

    use super::*;

    #[test]
    fn changed_bytes_are_mended_or_else_refused() {
        for length in [0, 1, BLOCK_BYTES - 8, 3 * BLOCK_BYTES] {
            let message = Vec::from_iter((0..length).map(|index| index as u8));
            let mut encoded = encode(&message);
            for copy in 0..COPIES {
                let mut unread = &encoded[..];
                assert_eq!((decode(&mut unread).unwrap(), unread.len()), (message.clone(), 0));
                encoded
                    .iter_mut()
                    .skip(copy * (BLOCK_BYTES + SUM_BYTES))
                    .step_by(COPIES * (BLOCK_BYTES + SUM_BYTES))
                    .for_each(|byte| *byte ^= 1);
            }
            assert!(is_damage(&decode(&encoded[..]).unwrap_err()));
        }
    }
}
