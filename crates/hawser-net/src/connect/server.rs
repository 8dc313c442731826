//! The accepting end of the handshake.

use std::io;
use std::sync::Arc;

use hawser_proto::Peer;

use super::crossing::Answer;
use super::handshake::{self, Hello, Refusal, Reply, Service};
use super::set_up::Doubt;
use super::stream::HandshakeStream;
use super::{ProcessName, Shared};
use crate::executor::{no_answer, unless};
use crate::lane::Lane;
use crate::rail::ConnectorEvent;

impl Shared {
    /// Errors need no handling here: the dialling end sees them too, and it is the one that retries.
    pub(super) async fn answer(self: Arc<Self>, mut stream: HandshakeStream, hello: Hello) -> io::Result<()> {
        let from = Peer(hello.from);
        let dialler = self
            .processes
            .peer_named(ProcessName { job: hello.job, rank: from.rank().0 })
            .on_lane(from.lane());
        self.learn(dialler, stream.receive_update(hello.update_bytes).await?);
        stream.receive_padding(hello.padding_bytes).await?;
        let crossing = match hello.service {
            Service::Rdma { .. } | Service::Datagrams => {
                let begin = self.crossings.begin_answer(dialler, hello.incarnation);
                Some(unless(stream.readable(), begin).await.ok_or_else(no_answer)?)
            }
            _ => None,
        };
        let place = match hello.service {
            _ if matches!(crossing, Some(None)) => Some(None),
            Service::Rdma { is_promotion: true, .. } => Some(self.places.try_take_for_promotion(dialler)),
            Service::Poll { socket, silent_ms }
                if self.is_swamped_after_poll(socket.into(), silent_ms).await =>
            {
                Some(None)
            }
            Service::Rdma { .. } | Service::Tcp { .. } => Some(self.places.try_take(dialler)),
            _ => None,
        };
        let is_full = matches!(place, Some(None));
        let verdict = match hello.service {
            _ if is_full => Err(io::ErrorKind::ResourceBusy.into()),
            Service::Witness { rank } if !self.can_reach(rank).await => Err(no_answer()),
            _ => self.prepare_path(&hello, &mut stream).await,
        };
        let answer = match &verdict {
            Ok(rdma) => Ok(rdma.as_ref().map(|(_, connection)| connection.identity)),
            Err(_) if is_full => Err(Refusal::Full),
            Err(error) if error.kind() == io::ErrorKind::OutOfMemory => Err(Refusal::OutOfMemory),
            Err(error) => {
                let reason = error.to_string();
                Err(Refusal::Failed(reason[..reason.floor_char_boundary(Reply::REASON_BYTES)].into()))
            }
        };
        let update = self.inventory().address.update();
        stream.send(Reply { nonce: handshake::nonce()?, answer, update_bytes: update.len() as u16 }).await?;
        stream.send_update(&update).await?;
        stream.send_padding(hello.padding_bytes).await?;
        let rdma = verdict?;
        if let Some(socket) = stream.tcp() {
            self.verified_ips().insert(socket.peer_addr()?.ip().to_canonical());
        }
        if matches!(hello.service, Service::OutOfBand) {
            return self.serve_out_of_band(stream).await;
        }
        let Some(path) = self.await_confirmation(dialler, &hello, stream, rdma).await? else { return Ok(()) };
        self.report(ConnectorEvent::Accepted(path, place.flatten()));
        crossing.flatten().into_iter().for_each(Answer::has_made_path);
        // Fetched now, while the launcher is in reach. If it is not, a dial will ask again.
        self.address_of(dialler).await.map(drop)
    }
}

impl Doubt for HandshakeStream {
    async fn set(&mut self, is_in_doubt: bool) -> io::Result<()> {
        self.send(Reply { nonce: 0, answer: Err(Refusal::NotYet { is_in_doubt }), update_bytes: 0 }).await
    }
}
