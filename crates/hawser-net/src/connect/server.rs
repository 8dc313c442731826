//! The accepting end of the handshake.

use std::io;
use std::net::TcpStream;
use std::os::fd::AsFd;
use std::sync::Arc;

use hawser_proto::Peer;

use super::handshake::{self, Hello, Refusal, Reply, Service, Transcript};
use super::stream::HandshakeStream;
use super::{ProcessName, Shared};
use crate::executor::{no_answer, unless};
use crate::lane::Lane;
use crate::rail::ConnectorEvent;
use crate::verbs::{Connection, Pairing, QueuePairInfo};

impl Shared {
    /// Errors need no handling here: the dialling end sees them too, and it is the one that retries.
    pub(super) async fn answer(
        self: Arc<Self>,
        stream: TcpStream,
        transcript: Transcript,
        hello: Hello,
    ) -> io::Result<()> {
        let (mut stream, from) = (HandshakeStream::new(stream, transcript)?, Peer(hello.from));
        let dialler = self
            .processes
            .peer_named(ProcessName { job: hello.job, rank: from.rank().0 })
            .on_lane(from.lane());
        self.learn(dialler, stream.receive_update(hello.update_bytes).await?);
        stream.receive_padding(hello.padding_bytes).await?;
        let is_for_path = matches!(hello.service, Service::Tcp { .. } | Service::Rdma(..));
        let place = is_for_path.then(|| self.places.try_take(dialler)).flatten();
        let is_full = is_for_path && place.is_none();
        let verdict = match hello.service {
            _ if is_full => Err(io::ErrorKind::ResourceBusy.into()),
            Service::Rdma(pairing, far) => {
                // A peer that hangs up has chosen another route.
                let answer =
                    unless(stream.readable(), self.answer_rdma(pairing.reversed(), far, hello.nonce));
                answer.await.ok_or_else(no_answer)?.map(Some)
            }
            Service::Tcp { .. } if !self.inventory().address.tcp => {
                Err(io::Error::other("TCP is turned off there"))
            }
            Service::Witness { rank } if !self.can_reach(rank).await => Err(no_answer()),
            _ => Ok(None),
        };
        let answer = match &verdict {
            Ok(rdma) => Ok(rdma.as_ref().map(|(_, connection)| connection.identity)),
            Err(_) if is_full => Err(Refusal::Full),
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
        self.verified_ips().insert(stream.socket.peer_addr()?.ip().to_canonical());
        let path = match (hello.service, rdma) {
            (_, Some((port, connection))) => {
                let connection = connection.accept(stream.socket.as_fd()).await?;
                stream.receive::<()>().await?;
                self.rdma_path(dialler, hello.incarnation, port, connection)
            }
            (Service::Tcp { small_packets }, _) => {
                stream.receive::<()>().await?;
                self.tcp_path(dialler, hello.incarnation, stream.socket, small_packets)?
            }
            (Service::OutOfBand, _) => return self.serve_out_of_band(stream).await,
            _ => return Ok(()),
        };
        self.report(ConnectorEvent::Accepted(path, place.expect("without one it was refused")));
        // Fetched now, while the launcher is in reach. If it is not, a dial will ask again.
        self.address_of(dialler).await.map(drop)
    }

    async fn answer_rdma(
        &self,
        pairing: Pairing,
        far: QueuePairInfo,
        nonce: u128,
    ) -> io::Result<(usize, Connection)> {
        let index = usize::from(pairing.near.port);
        Ok((index, self.begin_connection(index)?.answer(pairing, &self.fabric, far, nonce).await?))
    }
}
