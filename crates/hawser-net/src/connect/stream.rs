//! A TCP connection during its handshake, with async reads and writes.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::os::fd::AsFd;
use std::time::Duration;

use rustix::event::PollFlags;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::handshake::{self, BLOCK_BYTES, TIMEOUT, Transcript, UPDATE_BYTES_PER_BLOCK};
use crate::executor::{ready, timeout};

/// Allows for a confirmation that is lost twice.
const RECEIPT_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) struct HandshakeStream {
    pub socket: TcpStream,
    transcript: Transcript,
}

impl HandshakeStream {
    pub fn new(socket: TcpStream, transcript: Transcript) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        socket.set_nodelay(true)?;
        Ok(Self { socket, transcript })
    }

    pub async fn send(&mut self, message: impl Serialize) -> io::Result<()> {
        let block = self.transcript.seal(&message);
        self.write(&block).await
    }

    pub async fn receive<M: DeserializeOwned>(&mut self) -> io::Result<M> {
        let mut block = [0; BLOCK_BYTES];
        self.read(&mut block).await?;
        self.transcript.open(&block).ok_or_else(handshake::not_authenticated)
    }

    pub async fn send_update(&mut self, update: &[u8]) -> io::Result<()> {
        for part in update.chunks(UPDATE_BYTES_PER_BLOCK) {
            self.send(part).await?;
        }
        Ok(())
    }

    pub async fn receive_update(&mut self, bytes: u16) -> io::Result<Vec<u8>> {
        let mut update = Vec::new();
        for _ in 0..usize::from(bytes).div_ceil(UPDATE_BYTES_PER_BLOCK) {
            update.extend(self.receive::<Vec<u8>>().await?);
        }
        Ok(update)
    }

    /// Fills a packet, to test the route's MTU.
    pub async fn send_padding(&self, bytes: u16) -> io::Result<()> {
        self.write(&vec![0; bytes.into()]).await
    }

    pub async fn receive_padding(&self, bytes: u16) -> io::Result<()> {
        self.read(&mut vec![0; bytes.into()]).await
    }

    /// Until the other end has spoken or hung up.
    pub async fn readable(&self) {
        ready(&[self.socket.as_fd()], PollFlags::IN).await;
    }

    /// Waits for the other end to speak, for as long as its kernel answers: a stopped process is no fault.
    pub async fn await_peer(&self) -> io::Result<()> {
        handshake::set_keepalive(&self.socket, true)?;
        self.readable().await;
        handshake::set_keepalive(&self.socket, false)
    }

    /// Waits until the confirmation of an RDMA path has arrived. If it were lost the peer would never use its queue
    /// pair, whose adapter would acknowledge our messages all the same, so no liveness check would notice.
    pub async fn await_receipt(&self) -> io::Result<()> {
        // The peer hangs up once it has read it. If the peer is stopped, its kernel's acknowledgement is enough.
        timeout(RECEIPT_TIMEOUT, self.readable()).await;
        match hawser_sys::tcp::send_queue(&self.socket)?.bytes {
            0 => Ok(()),
            _ => Err(io::Error::other("the handshake was cut off")),
        }
    }

    pub async fn write(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            bytes = &bytes[self.when_ready(PollFlags::OUT, || (&self.socket).write(bytes)).await?..];
        }
        Ok(())
    }

    async fn read(&self, bytes: &mut [u8]) -> io::Result<()> {
        let mut filled = 0;
        while filled < bytes.len() {
            filled += self.when_ready(PollFlags::IN, || (&self.socket).read(&mut bytes[filled..])).await?;
        }
        Ok(())
    }

    /// Returns how many bytes `transfer` has moved, which is at least one.
    async fn when_ready(
        &self,
        events: PollFlags,
        mut transfer: impl FnMut() -> io::Result<usize>,
    ) -> io::Result<usize> {
        loop {
            match transfer() {
                Ok(0) => return Err(handshake::explain(io::ErrorKind::UnexpectedEof.into())),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    let descriptors = [self.socket.as_fd()];
                    timeout(TIMEOUT, ready(&descriptors, events))
                        .await
                        .ok_or_else(|| handshake::explain(error))?;
                }
                outcome => return outcome,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, TcpListener};

    use super::*;
    use crate::executor::block_on;

    fn connected() -> [HandshakeStream; 2] {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        [TcpStream::connect(listener.local_addr().unwrap()).unwrap(), listener.accept().unwrap().0]
            .map(|socket| HandshakeStream::new(socket, Transcript::new([1; 32])).unwrap())
    }

    #[test]
    fn a_confirmation_counts_only_once_the_far_kernel_has_it() {
        block_on(async {
            let [mut near, _stopped] = connected();
            near.send(()).await.unwrap();
            near.await_receipt().await.unwrap();
            while near.socket.write(&[0; 1 << 16]).is_ok() {}
            assert!(near.await_receipt().await.is_err());
        });
    }

    #[test]
    fn an_address_update_of_any_length_arrives_whole() {
        block_on(async {
            let [mut near, mut far] = connected();
            for length in [0, 1, UPDATE_BYTES_PER_BLOCK, UPDATE_BYTES_PER_BLOCK + 1, 1000] {
                let update = Vec::from_iter((0..length).map(|index| index as u8));
                near.send_update(&update).await.unwrap();
                assert_eq!(far.receive_update(length as u16).await.unwrap(), update);
            }
        });
    }
}
