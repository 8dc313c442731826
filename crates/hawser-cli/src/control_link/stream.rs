//! The numbered stream of control messages between `mpirun` and one daemon, apart from any connection.
//!
//! Messages are cut into the frames of a [`Channel`], which keeps each until the other end's process has
//! acknowledged it. Frames may arrive on several paths and more than once, and each message comes out once.

use std::io;

use hawser_boot::wire;
use hawser_proto::channel::{Admit, Channel, Frame, Piece};
use hawser_proto::frame::{HEADER_BYTES, Header, Kind, MAX_BODY, Violation};
use serde::Serialize;
use serde::de::DeserializeOwned;
use zerocopy::TryFromBytes;

use crate::control::MAX_MESSAGE_BYTES;
use crate::framed::Decoder;

#[derive(Default)]
pub struct MessageStream {
    channel: Channel<()>,
    /// Messages gather here, so that those of one turn share frames.
    unnumbered: Vec<u8>,
    decoder: Decoder,
}

impl MessageStream {
    pub fn send(&mut self, message: &impl Serialize) {
        self.unnumbered.extend(wire::frame(message));
    }

    pub fn take<Message: DeserializeOwned>(&mut self) -> io::Result<Option<Message>> {
        self.decoder.take(MAX_MESSAGE_BYTES)
    }

    /// Whether the other end has all that was sent.
    pub fn is_delivered(&self) -> bool {
        self.unnumbered.is_empty() && self.channel.is_drained()
    }

    /// What the path in use should carry next.
    pub fn next_frame(&mut self) -> Option<Vec<u8>> {
        for body in std::mem::take(&mut self.unnumbered).chunks(MAX_BODY) {
            let bytes = [&[0; HEADER_BYTES], body].concat();
            self.channel.push(Kind::Message, Frame { bytes, bulk: None });
        }
        let Piece::Bytes(frame) = self.channel.unwritten().next()? else { unreachable!("no frame has bulk") };
        let frame = frame.to_vec();
        self.channel.wrote(frame.len());
        Some(frame)
    }

    /// Goes back to the oldest frame that is not acknowledged, for another path.
    pub fn restart(&mut self) {
        self.channel.restart();
    }

    /// Returns whether the frame acknowledged something new.
    pub fn accept(&mut self, frame: &[u8]) -> Result<bool, Violation> {
        let (header, body) = Header::try_read_from_prefix(frame).map_err(|_| Violation::Malformed)?;
        if self.channel.admit(&header)? == Admit::Deliver {
            // Every frame is answered, so that a slow path is not taken for a silent one.
            self.channel.accept(&Header { ack_now: true, ..header });
            self.decoder.extend(body);
        }
        Ok(std::iter::from_fn(|| self.channel.release()).count() > 0)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    #[test]
    fn messages_arrive_once_and_in_order_however_paths_stall_and_come_back() {
        const MESSAGES: usize = 40;
        let message = |number: usize| vec![number as u8; number.pow(3) * 7 % (3 * MAX_BODY)];
        for seed in 0..50 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut ends = [MessageStream::default(), MessageStream::default()];
            let mut paths: [[VecDeque<Vec<u8>>; 3]; 2] = Default::default();
            let (mut current, mut sent, mut received) = ([0; 2], [0; 2], [0; 2]);
            let mut steps = 0..100_000;
            while received != [MESSAGES; 2] || !ends.iter().all(MessageStream::is_delivered) {
                steps.next().unwrap_or_else(|| panic!("seed {seed} does not finish"));
                let (from, path) = (random.usize(..2), random.usize(..3));
                match random.u32(..40) {
                    0 => {
                        if random.bool() {
                            paths[from][current[from]].clear();
                        }
                        current[from] = path;
                        ends[from].restart();
                    }
                    1..5 if sent[from] < MESSAGES => {
                        ends[from].send(&message(sent[from]));
                        sent[from] += 1;
                    }
                    1..15 => paths[from][current[from]].extend(ends[from].next_frame()),
                    _ => {
                        let Some(frame) = paths[from][path].pop_front() else { continue };
                        ends[1 - from].accept(&frame).unwrap();
                        while let Some(arrived) = ends[1 - from].take::<Vec<u8>>().unwrap() {
                            assert!(arrived == message(received[from]), "seed {seed}");
                            received[from] += 1;
                        }
                    }
                }
            }
        }
    }
}
