//! One stream: cuts bytes into packets, and joins its two halves, since each packet acknowledges the other way's.

use std::time::Duration;

use zerocopy::TryFromBytes;

use super::packet::{HEADER_BYTES, Header, Kind};
use super::receiver::{Owed, Receiver};
use super::sender::Sender;
use super::{Destination, Device};
use crate::rail::IoVec;

pub(super) struct Stream {
    id: u64,
    /// `None` until the dialler's address has been resolved.
    pub to: Option<Destination>,
    pub is_reliable: bool,
    pub sender: Sender,
    pub receiver: Receiver,
    /// How many packets have come. It wraps.
    pub heard: u32,
}

impl Stream {
    pub fn new(id: u64, to: Option<Destination>, is_reliable: bool) -> Self {
        Self {
            id,
            to,
            is_reliable,
            sender: Sender::new(is_reliable),
            receiver: Receiver::default(),
            heard: 0,
        }
    }

    /// Whether the peer is known to have its end.
    pub fn is_accepted(&self) -> bool {
        self.heard > 0 || self.receiver.taken > 0
    }

    pub fn bytes_kept(&self) -> usize {
        self.sender.retained_bytes + self.receiver.held_bytes
    }

    fn header(&self, kind: Kind) -> Header {
        let (number, Receiver { taken, held, .. }) = (self.sender.next_number(), &self.receiver);
        Header { stream: self.id, number, taken: *taken, held: *held, kind }
    }

    /// Sends at most `most_packets` packets of `iovecs`, and returns how many bytes that took. `scratch` is reused.
    ///
    /// # Safety
    /// The buffers must be readable during the call.
    #[inline]
    pub unsafe fn write(
        &mut self,
        device: &mut dyn Device,
        iovecs: &[IoVec],
        most_packets: usize,
        scratch: &mut Vec<u8>,
    ) -> usize {
        let Some(to) = self.to else { return 0 };
        let (all, mut taken) = (iovecs.iter().map(|iovec| iovec.length).sum::<usize>(), 0);
        let (mut rest, mut piece) = (iovecs.iter(), IoVec::EMPTY);
        for allowed in (1..=most_packets).rev() {
            let room = self.sender.room().min(allowed);
            if taken == all || room == 0 {
                break;
            }
            let length = (HEADER_BYTES + all - taken).min(to.packet_bytes as usize);
            scratch.clear();
            scratch.reserve_exact(length);
            scratch
                .extend(self.header(if room == 1 { Kind::UrgentData } else { Kind::Data }).with_checksum());
            while scratch.len() < length {
                if piece.length == 0 {
                    piece = *rest.next().expect("their lengths were added up");
                }
                let bytes = piece.length.min(length - scratch.len());
                // SAFETY: the caller vouches for the source, and there is room for `length`.
                unsafe {
                    scratch.as_mut_ptr().add(scratch.len()).copy_from_nonoverlapping(piece.start, bytes);
                    scratch.set_len(scratch.len() + bytes);
                }
                piece = IoVec { start: piece.start.wrapping_add(bytes), length: piece.length - bytes };
            }
            taken += length - HEADER_BYTES;
            self.send_new(device, to, scratch);
        }
        taken
    }

    pub fn open(&mut self, device: &mut dyn Device, opening: &[u8]) {
        let to = self.to.expect("a dialler knows whom it dials");
        self.send_new(device, to, &mut [&self.header(Kind::Open).with_checksum(), opening].concat());
    }

    #[inline]
    fn send_new(&mut self, device: &mut dyn Device, to: Destination, packet: &mut Vec<u8>) {
        let is_sent = device.send(to, packet);
        if is_sent {
            self.receiver.acknowledged();
        }
        self.sender.push(packet, is_sent);
    }

    /// Sends a packet that has no number, and is never sent again.
    pub fn signal(&mut self, device: &mut dyn Device, kind: Kind) {
        if self.to.is_some_and(|to| device.send(to, &self.header(kind).with_checksum())) {
            self.receiver.acknowledged();
        }
    }

    /// Returns whether the payload is the stream's next bytes, for a reader that `is_ready`. Otherwise it is kept if it
    /// is new, and if that is needed or there is `room`.
    #[inline]
    pub fn receive(&mut self, header: Header, payload: &[u8], is_ready: bool, has_room: bool) -> bool {
        self.heard = self.heard.wrapping_add(1);
        self.sender.acknowledge(header.taken, header.held);
        match header.kind {
            Kind::Ack | Kind::Reset => return false,
            Kind::Open | Kind::Ping | Kind::UrgentData => self.receiver.owe(Owed::Now),
            // The sender has no timer that a late acknowledgement could set off, and asks when it wants to know.
            Kind::Data if self.is_reliable => {}
            Kind::Data => self.receiver.owe(Owed::Later),
        }
        if matches!(header.kind, Kind::Open | Kind::Ping) {
            return false;
        }
        let is_next = is_ready && self.receiver.take_directly(header.number);
        if !is_next {
            self.receiver.hold(header.number, payload, has_room || self.is_reliable);
        }
        is_next
    }

    #[inline]
    pub fn has_output(&self) -> bool {
        (self.sender.can_resend() || self.receiver.owed == Owed::Now) && self.to.is_some()
    }

    #[inline]
    pub fn needs_timer(&self) -> bool {
        self.sender.needs_timer() || self.receiver.owed != Owed::Nothing
    }

    /// Sends what is lost or owed, as far as the device has room.
    pub fn flush(&mut self, device: &mut dyn Device) {
        let (Some(to), latest) = (self.to, self.header(Kind::UrgentData)) else { return };
        self.sender.resend(|packet| {
            let (first, _) = Header::try_read_from_prefix(packet).expect("it is ours");
            let kind = if first.kind == Kind::Open { Kind::Open } else { latest.kind };
            packet[..HEADER_BYTES]
                .copy_from_slice(&Header { number: first.number, kind, ..latest }.with_checksum());
            device.send(to, packet)
        });
        if self.receiver.owed == Owed::Now {
            self.signal(device, Kind::Ack);
        }
    }

    /// Returns when the next is due. [`Self::flush`] follows.
    pub fn tick(&mut self, now: Duration, slack: Duration) -> Option<Duration> {
        let due = self.sender.tick(now, slack);
        match self.receiver.owed {
            Owed::Later => {
                self.receiver.owed = Owed::AtNextTick;
                return Some(now);
            }
            Owed::AtNextTick => self.receiver.owed = Owed::Now,
            Owed::Nothing | Owed::Now => {}
        }
        due
    }
}
