//! The accepting end of the handshake.

use std::io;
use std::net::TcpStream;
use std::os::fd::AsFd;
use std::sync::Arc;

use hawser_proto::Peer;
use rustix::event::PollFlags;

use super::crossing::Answer;
use super::handshake::{self, Hello, Refusal, Reply, Service, Transcript};
use super::set_up::Doubt;
use super::stream::HandshakeStream;
use super::{ProcessName, Shared};
use crate::executor::{no_answer, ready, unless};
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
        let crossing = match hello.service {
            Service::Rdma(..) => {
                let begin = self.crossings.begin_answer(dialler, hello.incarnation);
                Some(unless(stream.readable(), begin).await.ok_or_else(no_answer)?)
            }
            _ => None,
        };
        let is_needless = matches!(crossing, Some(None));
        let place = (is_for_path && !is_needless).then(|| self.places.try_take(dialler)).flatten();
        let is_full = is_for_path && place.is_none();
        let verdict = match hello.service {
            _ if is_full => Err(io::ErrorKind::ResourceBusy.into()),
            Service::Rdma(pairing, far) => {
                // A peer that hangs up has chosen another route.
                let socket = stream.socket.try_clone()?;
                let answer = self.answer_rdma(pairing.reversed(), far, hello.nonce, &mut stream);
                unless(ready(&[socket.as_fd()], PollFlags::IN), answer).await.ok_or_else(no_answer)?.map(Some)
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
        self.verified_ips().insert(stream.socket.peer_addr()?.ip().to_canonical());
        let path = match (hello.service, rdma) {
            (_, Some((port, connection))) => {
                let connection = connection.accept(stream.socket.as_fd()).await?;
                // The dialler may be far back in the queue for its own adapter.
                stream.await_peer().await?;
                let far_port: String = stream.receive().await?;
                self.rdma_path(dialler, hello.incarnation, port, &far_port, connection)
            }
            (Service::Tcp { small_packets }, _) => {
                stream.receive::<()>().await?;
                self.tcp_path(dialler, hello.incarnation, stream.socket, small_packets)?
            }
            (Service::OutOfBand, _) => return self.serve_out_of_band(stream).await,
            _ => return Ok(()),
        };
        self.report(ConnectorEvent::Accepted(path, place.expect("without one it was refused")));
        crossing.flatten().into_iter().for_each(Answer::has_made_path);
        // Fetched now, while the launcher is in reach. If it is not, a dial will ask again.
        self.address_of(dialler).await.map(drop)
    }

    async fn answer_rdma(
        &self,
        pairing: Pairing,
        far: QueuePairInfo,
        nonce: u128,
        dialler: &mut HandshakeStream,
    ) -> io::Result<(usize, Connection)> {
        let call = self.begin_connection(pairing.near.port).await?.answer(pairing, &self.fabric, far, nonce);
        Ok((pairing.near.port.into(), self.connect_pair(pairing, call, dialler).await?))
    }
}

impl Doubt for HandshakeStream {
    async fn set(&mut self, is_in_doubt: bool) -> io::Result<()> {
        self.send(Reply { nonce: 0, answer: Err(Refusal::NotYet { is_in_doubt }), update_bytes: 0 }).await
    }
}
