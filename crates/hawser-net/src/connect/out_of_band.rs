//! The out-of-band channel: short TCP connections between ranks, for heartbeats and hang reports.
//!
//! They open with the same handshake as a path, but bypass [`Network`](crate::Network). So one that fails is no
//! link fault, and fails no peer.

use std::io;
use std::net::TcpStream;
use std::sync::Arc;
use std::time::Instant;

use hawser_proto::Peer;

use super::Shared;
use super::handshake::{self, Service, TIMEOUT};
use super::stream::HandshakeStream;
use crate::executor::{no_answer, oneshot, timeout};
use crate::rail::PeerStatus;

pub(super) type Handler = Box<dyn Fn(TcpStream) + Send + Sync>;

#[derive(Clone)]
pub struct OutOfBand(pub(super) Arc<Shared>);

impl OutOfBand {
    /// `ConnectionRefused` means that the rank is dead: an address that used to reach it refuses, and no witness
    /// says that it lives. Asking the witnesses can take a little beyond the deadline. `WouldBlock` means that its kernel
    /// has answered and it has not, as when it is stopped.
    pub fn connect(&self, rank: Peer, deadline: Instant) -> io::Result<TcpStream> {
        self.begin_connect(rank, Vec::new(), deadline)()
    }

    /// The same in the background, and then sends `opening`. The closure waits for the connection.
    pub fn begin_connect(
        &self,
        rank: Peer,
        opening: Vec<u8>,
        deadline: Instant,
    ) -> impl FnOnce() -> io::Result<TcpStream> + use<> {
        let (shared, (sender, outcome)) = (Arc::clone(&self.0), oneshot());
        self.0
            .executor
            .spawn(async move { sender.send(shared.connect_out_of_band(rank, &opening, deadline).await) });
        || outcome.wait().unwrap_or_else(|| Err(io::Error::other("the network has been closed")))
    }

    /// Passes each incoming connection to `handler`, one at a time, on a thread that does nothing else.
    pub fn serve_with(&self, handler: impl Fn(TcpStream) + Send + Sync + 'static) {
        _ = self.0.handler.set(Box::new(handler));
    }
}

impl Shared {
    async fn connect_out_of_band(
        self: &Arc<Self>,
        peer: Peer,
        opening: &[u8],
        deadline: Instant,
    ) -> io::Result<TcpStream> {
        let left = || deadline.saturating_duration_since(Instant::now());
        let client =
            self.client(peer, 0, &timeout(left(), self.address_of(peer)).await.ok_or_else(no_answer)??);
        let silence =
            || if client.responses().accepted { io::ErrorKind::WouldBlock.into() } else { no_answer() };
        match timeout(left(), client.ask(Service::OutOfBand)).await.ok_or_else(silence)? {
            Ok((mut stream, _)) => {
                stream.send(()).await?;
                stream.write(opening).await?;
                let socket = stream.into_tcp()?;
                handshake::prepare(&socket).and(Ok(socket))
            }
            Err(error) if client.peer_status(false).await == PeerStatus::Dead => {
                Err(io::Error::new(io::ErrorKind::ConnectionRefused, error))
            }
            Err(error) => Err(io::Error::other(error)),
        }
    }

    pub(super) async fn serve_out_of_band(self: &Arc<Self>, mut stream: HandshakeStream) -> io::Result<()> {
        stream.receive::<()>().await?;
        // A client that is stopped before it sends its query must not block the serving thread.
        timeout(TIMEOUT, stream.readable()).await.ok_or_else(no_answer)?;
        let socket = stream.into_tcp()?;
        handshake::prepare(&socket)?;
        let shared = Arc::clone(self);
        self.out_of_band_worker
            .run(0, move || shared.handler.get().map(|answer| answer(socket)).ok_or_else(no_answer))
            .await
    }
}
