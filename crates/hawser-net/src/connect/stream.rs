//! A TCP connection or a stream of datagrams during its handshake, with async reads and writes.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::os::fd::AsFd;
use std::pin::Pin;
use std::time::Duration;

use rustix::event::PollFlags;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::handshake::{self, BLOCK_BYTES, TIMEOUT, Transcript, UPDATE_BYTES_PER_BLOCK};
use crate::datagram::{Conversation, StreamRef};
use crate::executor::{no_answer, ready, timeout};
use crate::rail::PathStatus;

/// Allows for a confirmation that is lost twice.
const RECEIPT_TIMEOUT: Duration = Duration::from_secs(1);

/// How long a peer may leave datagrams unanswered, and how often it is asked.
const LONGEST_SILENCE: Duration = Duration::from_secs(10);
const PING_EVERY: Duration = Duration::from_millis(250);

pub(super) enum Carrier {
    Tcp(TcpStream),
    Datagrams {
        conversation: Conversation,
        /// The index of its socket.
        socket: usize,
        /// Its owner decides how long the peer may be silent.
        is_watched: bool,
    },
}

pub(super) struct HandshakeStream {
    pub carrier: Carrier,
    transcript: Transcript,
}

impl HandshakeStream {
    pub fn new(carrier: Carrier, transcript: Transcript) -> io::Result<Self> {
        if let Carrier::Tcp(socket) = &carrier {
            socket.set_nonblocking(true)?;
            socket.set_nodelay(true)?;
        }
        Ok(Self { carrier, transcript })
    }

    pub fn tcp(&self) -> Option<&TcpStream> {
        if let Carrier::Tcp(socket) = &self.carrier { Some(socket) } else { None }
    }

    pub fn into_tcp(self) -> io::Result<TcpStream> {
        if let Carrier::Tcp(socket) = self.carrier {
            Ok(socket)
        } else {
            Err(io::Error::other("that needs TCP"))
        }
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
        match &self.carrier {
            Carrier::Tcp(socket) => _ = ready(&[socket.as_fd()], PollFlags::IN).await,
            Carrier::Datagrams { conversation, .. } => conversation.readable().await,
        }
    }

    /// The same, for use while the stream is being written to.
    pub fn readable_apart(&self) -> io::Result<Pin<Box<dyn Future<Output = ()> + Send>>> {
        Ok(match &self.carrier {
            Carrier::Tcp(socket) => {
                let socket = socket.try_clone()?;
                Box::pin(async move { _ = ready(&[socket.as_fd()], PollFlags::IN).await })
            }
            Carrier::Datagrams { conversation, .. } => {
                let stream = StreamRef::clone(conversation);
                Box::pin(async move { stream.readable().await })
            }
        })
    }

    /// Waits for the other end to speak. Over TCP that is for as long as its kernel answers: a stopped process is no fault.
    pub async fn await_peer(&self) -> io::Result<()> {
        match &self.carrier {
            Carrier::Tcp(socket) => {
                handshake::set_keepalive(socket, true)?;
                self.readable().await;
                return handshake::set_keepalive(socket, false);
            }
            Carrier::Datagrams { is_watched: true, .. } => self.readable().await,
            Carrier::Datagrams { conversation, .. } => {
                let mut silence = Duration::ZERO;
                while timeout(PING_EVERY, self.readable()).await.is_none() {
                    silence = if conversation.check()? == PathStatus::Moving {
                        Duration::ZERO
                    } else {
                        silence + PING_EVERY
                    };
                    (silence < LONGEST_SILENCE).then_some(()).ok_or_else(no_answer)?;
                }
            }
        }
        Ok(())
    }

    /// Waits until the confirmation of an RDMA path has arrived. If it were lost the peer would never use its queue
    /// pair, whose adapter would acknowledge our messages all the same, so no liveness check would notice.
    pub async fn await_receipt(&self) -> io::Result<()> {
        let has_arrived = match &self.carrier {
            Carrier::Tcp(socket) => {
                // The peer hangs up once it has read it. If the peer is stopped, its kernel's acknowledgement is enough.
                timeout(RECEIPT_TIMEOUT, self.readable()).await;
                hawser_sys::tcp::send_queue(socket)?.bytes == 0
            }
            Carrier::Datagrams { conversation, .. } => {
                matches!(timeout(RECEIPT_TIMEOUT, conversation.delivered()).await, Some(Ok(())))
            }
        };
        has_arrived.then_some(()).ok_or_else(|| io::Error::other("the handshake was cut off"))
    }

    pub async fn write(&self, mut bytes: &[u8]) -> io::Result<()> {
        let mut socket = match &self.carrier {
            Carrier::Tcp(socket) => socket,
            Carrier::Datagrams { conversation, is_watched, .. } => {
                return in_time(*is_watched, conversation.write(bytes)).await;
            }
        };
        while !bytes.is_empty() {
            bytes = &bytes[when_ready(socket, PollFlags::OUT, move || socket.write(bytes)).await?..];
        }
        Ok(())
    }

    async fn read(&self, bytes: &mut [u8]) -> io::Result<()> {
        let mut socket = match &self.carrier {
            Carrier::Tcp(socket) => socket,
            Carrier::Datagrams { conversation, is_watched, .. } => {
                return in_time(*is_watched, conversation.read(bytes)).await;
            }
        };
        let mut filled = 0;
        while filled < bytes.len() {
            let rest = &mut bytes[filled..];
            filled += when_ready(socket, PollFlags::IN, move || socket.read(rest)).await?;
        }
        Ok(())
    }
}

async fn in_time(is_watched: bool, transfer: impl Future<Output = io::Result<()>>) -> io::Result<()> {
    let outcome = if is_watched { Some(transfer.await) } else { timeout(TIMEOUT, transfer).await };
    outcome.unwrap_or(Err(io::ErrorKind::WouldBlock.into())).map_err(handshake::explain)
}

/// Returns how many bytes `transfer` has moved, which is at least one.
async fn when_ready(
    socket: &TcpStream,
    events: PollFlags,
    mut transfer: impl FnMut() -> io::Result<usize>,
) -> io::Result<usize> {
    loop {
        match transfer() {
            Ok(0) => return Err(handshake::explain(io::ErrorKind::UnexpectedEof.into())),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                let descriptors = [socket.as_fd()];
                timeout(TIMEOUT, ready(&descriptors, events))
                    .await
                    .ok_or_else(|| handshake::explain(error))?;
            }
            outcome => return outcome,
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
            .map(|socket| HandshakeStream::new(Carrier::Tcp(socket), Transcript::new([1; 32])).unwrap())
    }

    #[test]
    fn a_confirmation_counts_only_once_the_far_kernel_has_it() {
        block_on(async {
            let [mut near, _stopped] = connected();
            near.send(()).await.unwrap();
            near.await_receipt().await.unwrap();
            while near.tcp().unwrap().write(&[0; 1 << 16]).is_ok() {}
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
