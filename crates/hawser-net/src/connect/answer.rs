//! The answering end of the handshake.

use std::io;
use std::net::TcpStream;
use std::os::fd::AsFd;
use std::sync::Arc;

use hawser_proto::Peer;

use super::handshake::{self, Errand, Hello, Reply, Transcript};
use super::line::Line;
use super::{Local, ProcessName};
use crate::lane::Lane;
use crate::rail::Outcome;
use crate::tasks::{no_answer, unless};
use crate::verbs::{Connection, Identity, Pairing};

impl Local {
    /// Whatever goes wrong, the dialler sees it too, and it is the dialler who tries again.
    pub(super) async fn answer(
        self: Arc<Self>,
        stream: TcpStream,
        transcript: Transcript,
        hello: Hello,
    ) -> io::Result<()> {
        let (mut line, from) = (Line::new(stream, transcript)?, Peer(hello.from));
        let dialler = self
            .processes
            .peer_named(ProcessName { job: hello.job, rank: from.rank().0 })
            .on_lane(from.lane());
        self.learn(dialler, line.receive_news(hello.news_bytes).await?);
        line.receive_padding(hello.padding_bytes).await?;
        let verdict = match hello.errand {
            Errand::Rdma(pairing, far) => {
                // A dialler that hangs up has found another way.
                let answer = unless(line.readable(), self.answer_rdma(pairing.reversed(), far, hello.nonce));
                answer.await.ok_or_else(no_answer)?.map(Some)
            }
            Errand::Tcp { .. } if !self.inventory().address.tcp => {
                Err(io::Error::other("TCP is turned off there"))
            }
            Errand::Witness { rank } if !self.can_reach(rank).await => Err(no_answer()),
            _ => Ok(None),
        };
        let answer = match &verdict {
            Ok(rdma) => Ok(rdma.as_ref().map(|(_, connection)| connection.identity)),
            Err(error) => {
                let reason = error.to_string();
                Err(reason[..reason.floor_char_boundary(Reply::REASON_BYTES)].into())
            }
        };
        let news = self.inventory().address.news();
        line.send(Reply { nonce: handshake::nonce()?, answer, news_bytes: news.len() as u16 }).await?;
        line.send_news(&news).await?;
        line.send_padding(hello.padding_bytes).await?;
        let rdma = verdict?;
        self.answering().insert(line.stream.peer_addr()?.ip().to_canonical());
        let path = match (hello.errand, rdma) {
            (_, Some((port, connection))) => {
                let connection = connection.accept(line.stream.as_fd()).await?;
                line.receive::<()>().await?;
                self.rdma_path(dialler, hello.incarnation, port, connection)
            }
            (Errand::Tcp { small_packets }, _) => {
                line.receive::<()>().await?;
                self.tcp_path(dialler, hello.incarnation, line.stream, small_packets)?
            }
            (Errand::OutOfBand, _) => return self.answer_hotline(line).await,
            _ => return Ok(()),
        };
        self.report(Outcome::Accepted(path));
        // Fetched now, while the launcher is in reach. If it is not, a dial will ask again.
        self.address_of(dialler).await.map(drop)
    }

    async fn answer_rdma(
        &self,
        pairing: Pairing,
        far: Identity,
        nonce: u128,
    ) -> io::Result<(usize, Connection)> {
        let index = usize::from(pairing.near.port);
        Ok((index, self.begin_connection(index)?.answer(pairing, &self.fabric, far, nonce).await?))
    }
}
