//! A socket under arbitrary packets, opened up to a fuzzer.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::packet::{HEADER_BYTES, WINDOW, set_checksum};
use super::{Destination, Device, Prepared, Report, Resolution, Sleep, Socket};
use crate::rail::IoVec;

/// The one stream that the socket has.
pub const KNOWN_STREAM: u64 = 1;
const PACKET_BYTES: usize = 256;

#[derive(Default)]
struct Wire {
    incoming: Option<Vec<u8>>,
    sent: usize,
}

struct Fed(Arc<Mutex<Wire>>);

impl Device for Fed {
    fn is_reliable(&self) -> bool {
        false
    }

    fn resolve(&mut self, _: &[u8], _: Option<Prepared>) -> io::Result<Resolution> {
        unreachable!("nothing is accepted")
    }

    fn send(&mut self, _: Destination, packet: &[u8]) -> bool {
        assert!((HEADER_BYTES..=PACKET_BYTES).contains(&packet.len()));
        self.0.lock().expect("a panic ends the run").sent += 1;
        true
    }

    fn poll(&mut self, report: &mut dyn FnMut(Report<'_>)) -> bool {
        let packet = self.0.lock().expect("a panic ends the run").incoming.take();
        packet.map(|packet| report(Report::Packet(&packet))).is_some()
    }

    fn arm(&mut self) -> Sleep {
        Sleep::UntilEvent
    }
}

/// `input` is packets, each after a byte that gives its length. One that does not name the known stream must change
/// nothing and get no answer. The others may spoil that stream, but within the bounds on its memory.
pub fn packets(mut input: &[u8]) {
    let wire = Arc::new(Mutex::new(Wire::default()));
    let socket = Socket::new(Box::new(Fed(Arc::clone(&wire)))).expect("it has no descriptor");
    let (mut table, mut now) = (socket.lock(), Duration::ZERO);
    table.listen([7; 32]);
    table.insert(KNOWN_STREAM, Some(Destination { index: 0, detail: 0, packet_bytes: PACKET_BYTES as u32 }));
    let sent = || wire.lock().expect("a panic ends the run").sent;
    while let Some(&length) = input.split_off_first() {
        let packet = input.split_off(..usize::from(length).min(input.len())).expect("it is that long");
        // SAFETY: it is a slice.
        _ = unsafe { table.write(KNOWN_STREAM, &[IoVec::of(&[0; 1000])]) };
        table.poll(None);
        let before = sent();
        // Few would get past the checksum by chance.
        let mut mended = packet.to_vec();
        mended.first_chunk_mut().filter(|_| length % 32 != 0).into_iter().for_each(set_checksum);
        wire.lock().expect("a panic ends the run").incoming = Some(mended);
        table.poll(None);
        assert!(table.arrivals.is_empty(), "a stream was opened without the secret");
        assert!(
            packet.starts_with(&KNOWN_STREAM.to_ne_bytes()) || sent() == before,
            "a stranger got an answer"
        );
        now += Duration::from_millis(u64::from(length % 8));
        table.tick(now);
        let kept = table.with(KNOWN_STREAM, |entry, _| {
            entry.stream.receiver.read(usize::from(length % 2) * 100, |_| ());
            entry.stream.bytes_kept()
        });
        assert!(kept.is_ok_and(|bytes| bytes <= 2 * WINDOW as usize * PACKET_BYTES));
        _ = table.check(KNOWN_STREAM);
    }
}
