//! Short connections between ranks that bypass their channels, for questions about the job itself.
//!
//! One that fails is no link fault and ends no job. It opens with the same handshake as a path.

use std::io;
use std::net::TcpStream;
use std::sync::Arc;
use std::time::Instant;

use hawser_proto::Peer;

use super::Local;
use super::handshake::{self, Errand, TIMEOUT};
use super::line::Line;
use crate::rail::Presence;
use crate::tasks::{no_answer, promise, within};

pub(super) type Answerer = Box<dyn Fn(TcpStream) + Send + Sync>;

#[derive(Clone)]
pub struct OutOfBand(pub(super) Arc<Local>);

impl OutOfBand {
    /// `ConnectionRefused` comes only from an address that used to lead to the rank, and only if nobody says that
    /// the rank lives. Asking them can take a little beyond the deadline.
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
        let (local, (keeper, outcome)) = (Arc::clone(&self.0), promise());
        self.0.tasks.spawn(async move { keeper.keep(local.call_hotline(rank, &opening, deadline).await) });
        || outcome.wait().unwrap_or_else(|| Err(io::Error::other("the network has been closed")))
    }

    /// Has each call from now on answered, one at a time, on a thread that does nothing else.
    pub fn serve_with(&self, answerer: impl Fn(TcpStream) + Send + Sync + 'static) {
        _ = self.0.answerer.set(Box::new(answerer));
    }
}

impl Local {
    async fn call_hotline(
        self: &Arc<Self>,
        peer: Peer,
        opening: &[u8],
        deadline: Instant,
    ) -> io::Result<TcpStream> {
        let left = || deadline.saturating_duration_since(Instant::now());
        let call = self.call(peer, 0, &within(left(), self.address_of(peer)).await.ok_or_else(no_answer)??);
        match within(left(), call.ask(Errand::OutOfBand)).await.ok_or_else(no_answer)? {
            Ok((mut line, _)) => {
                line.send(()).await?;
                line.write(opening).await?;
                handshake::prepare(&line.stream).and(Ok(line.stream))
            }
            Err(error) if call.presence(false).await == Presence::Gone => {
                Err(io::Error::new(io::ErrorKind::ConnectionRefused, error))
            }
            Err(error) => Err(io::Error::other(error)),
        }
    }

    pub(super) async fn answer_hotline(self: &Arc<Self>, mut line: Line) -> io::Result<()> {
        line.receive::<()>().await?;
        // A caller that is stopped before its question must not keep the others waiting.
        within(TIMEOUT, line.readable()).await.ok_or_else(no_answer)?;
        handshake::prepare(&line.stream)?;
        let local = Arc::clone(self);
        self.operator
            .run(0, move || local.answerer.get().map(|answer| answer(line.stream)).ok_or_else(no_answer))
            .await
    }
}
