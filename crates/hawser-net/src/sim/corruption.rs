//! Changes bytes on the simulated wires.

use super::Fault;
use super::world::World;

const PACKET_BYTES: usize = 1500;
/// On a rail with [`Fault::Corrupts`], one packet in so many has a byte changed.
const PACKETS_PER_CHANGE: u32 = 100;
/// The same among seeded faults. There as many again have it changed near their start, where the headers are.
const PACKETS_PER_SEEDED_CHANGE: u32 = 200;
const HEADERS_BYTES: usize = 64;

impl World {
    /// Perhaps changes some of the `length` bytes that are crossing from that end to the other.
    ///
    /// # Safety
    /// They are writable during the call.
    pub(super) unsafe fn corrupt(&mut self, end: usize, bytes: *mut u8, length: usize) {
        let is_lasting = self.rail_faults[self.ends[end].rail] == Some(Fault::Corrupts);
        let spans: &[_] = match () {
            () if is_lasting => &[(PACKETS_PER_CHANGE, PACKET_BYTES)],
            () if self.faulty && self.corrupts => {
                &[(PACKETS_PER_SEEDED_CHANGE, PACKET_BYTES), (PACKETS_PER_SEEDED_CHANGE, HEADERS_BYTES)]
            }
            () => return,
        };
        for packet in (0..length).step_by(PACKET_BYTES) {
            for &(chances, span) in spans {
                if self.one_in(chances) {
                    let at = packet + self.rng.usize(..span.min(length - packet));
                    // SAFETY: that is one of the caller's bytes.
                    unsafe { *bytes.add(at) ^= self.rng.u8(1..) };
                    self.changed_bytes += 1;
                }
            }
        }
    }
}
