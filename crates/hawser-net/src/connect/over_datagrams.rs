//! Handshakes that travel as datagrams: those that make a path of their own stream, and those of an RDMA connection
//! for which TCP does not get through.
//!
//! No kernel or adapter answers a datagram for a peer that is stopped. So when a stream stays silent, the dialler asks
//! the peer over TCP whether it polls, and blames the route only once it does, or TCP is silent too. A peer whose
//! socket has been swamped during that silence says that it is full, and is dialled again later.

use std::hash::BuildHasher;
use std::io;
use std::net::IpAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hawser_proto::Peer;
use rustc_hash::FxBuildHasher;

use super::Shared;
use super::client::{CONNECT_TIMEOUT, Client, Effort};
use super::handshake::{self, Hello, Reply, Service, Transcript};
use super::happy_eyeballs::Stopwatch;
use super::sockets::{SocketPair, ud_pairs};
use super::stream::{Carrier, HandshakeStream};
use crate::datagram::{Conversation, Destination, StreamRef};
use crate::executor::{BoxedAttempt, first_success, no_answer, sleep, timeout, unless};
use crate::rail::{NewPath, PathStatus};
use crate::route::Route;
use crate::verbs::pairings;

/// How often a silent stream is checked. That of a first dial is less often.
const SLICE: Duration = Duration::from_millis(50);
/// After how much silence the peer is asked whether it polls. At a job's start many are slow to.
const ASK_AFTER: Duration = Duration::from_millis(100);
const ASK_AFTER_AT_FIRST: Duration = Duration::from_millis(800);
/// What is added to a silence for the question's own journey.
const TRAVEL_TIME: Duration = Duration::from_millis(200);
/// Silence that does not count, while other streams to the same port move.
const CONGESTED_PATIENCE: Duration = Duration::from_secs(5);
/// How long TCP has to itself, to carry the handshake of an RDMA connection.
const TCP_HEAD_START: Duration = Duration::from_millis(100);
const MOST_CARRIERS: usize = 4;
/// A trial sends this much, and the route fails it with so many losses.
const TRIAL: (u16, u32) = (u16::MAX, 2);

/// What tells the streams of one remote port from others.
pub(super) fn port_key(host: &str, port: &str) -> u64 {
    FxBuildHasher.hash_one((host, port))
}

impl Client {
    async fn open_stream(&self, pair: SocketPair) -> io::Result<Conversation> {
        let socket = self.ours.socket(pair.near)?;
        let [far_address, own_address] = pair.addresses(&self.ours.address, &self.theirs);
        let to = self.shared.resolve(&socket, &far_address).await?;
        let conversation = socket.open(handshake::nonce()? as u64, to, &self.secret, &own_address)?;
        conversation.set_far_port(port_key(&self.theirs.host, &self.theirs.sockets[pair.far].name));
        Ok(conversation)
    }

    /// The hello and the reply of a stream that is to become a path.
    pub(super) async fn greet_over(
        &self,
        pair: SocketPair,
        effort: Effort,
        watch: &Stopwatch,
    ) -> io::Result<(HandshakeStream, Reply)> {
        watch.extend_grace();
        let conversation = self.open_stream(pair).await?;
        let (stream, mut silence) = (StreamRef::clone(&conversation), None);
        // A hop that drops full-sized packets shows soon enough, so a first dial spares every peer the padding.
        let padding_bytes = match effort {
            Effort::First => 0,
            Effort::Recovery | Effort::Failback => stream.payload_bytes() as u16,
            Effort::Trial => TRIAL.0,
        };
        let carrier = Carrier::Datagrams { conversation, socket: pair.near, is_watched: true };
        let exchange = self.exchange(carrier, Service::Datagrams, handshake::nonce()?, padding_bytes, watch);
        let watchdog =
            async { silence = Some(self.await_silence(&stream, pair.far as u8, effort, watch).await) };
        let outcome =
            unless(watchdog, exchange).await.unwrap_or_else(|| Err(silence.unwrap_or_else(no_answer)))?;
        self.responses().accepted = true;
        if effort == Effort::Trial && stream.losses() >= TRIAL.1 {
            return Err(io::Error::other("it loses packets"));
        }
        Ok(outcome)
    }

    /// Returns once the stream's route has failed. The `watch` counts only the silence that nothing else explains, and in
    /// checks, since on a busy host these come late.
    async fn await_silence(
        &self,
        stream: &StreamRef,
        socket: u8,
        effort: Effort,
        watch: &Stopwatch,
    ) -> io::Error {
        let (slice, ask_after) =
            if effort == Effort::First { (4 * SLICE, ASK_AFTER_AT_FIRST) } else { (SLICE, ASK_AFTER) };
        let (mut silence, mut excused, mut has_asked) = (Duration::ZERO, Duration::ZERO, false);
        let mut moved_at = Instant::now();
        while silence < CONNECT_TIMEOUT {
            watch.pause();
            sleep(slice).await;
            // Our own rank may be busy under the engine's lock.
            if !(silence + excused).is_zero() {
                self.shared.await_poll().await;
            }
            match stream.check() {
                // The exchange has seen why, or will.
                Err(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => {}
                Err(cause) => return cause,
                Ok(PathStatus::Congested) if excused < CONGESTED_PATIENCE => excused += slice,
                Ok(PathStatus::Stuck | PathStatus::Congested) => {
                    silence += slice;
                    watch.add(slice);
                }
                Ok(PathStatus::Moving | PathStatus::Idle) => {
                    (silence, has_asked, moved_at) = (Duration::ZERO, false, Instant::now())
                }
            }
            if silence >= ask_after && !std::mem::replace(&mut has_asked, true) {
                let began = Instant::now();
                let silent_ms = (began - moved_at + TRAVEL_TIME).as_millis().try_into().unwrap_or(u16::MAX);
                let polls = match self
                    .ask_with(Service::Poll { socket, silent_ms }, watch)
                    .await
                    .map(|(_, reply)| self.answer_in(reply))
                {
                    Ok(Err(is_swamped)) => return is_swamped,
                    outcome => outcome.is_ok(),
                };
                (silence, excused) =
                    (if polls { ASK_AFTER } else { silence + began.elapsed() }, Duration::ZERO);
            }
        }
        no_answer()
    }

    /// A way for the handshake of an RDMA connection, with its address if that is TCP.
    pub(super) async fn find_carrier(&self, ips: &[IpAddr]) -> io::Result<(Carrier, Option<IpAddr>)> {
        let mut over_tcp = pin!(async {
            self.connect(ips, false).await.map(|(stream, ip)| (Carrier::Tcp(stream), Some(ip)))
        });
        let early = match timeout(TCP_HEAD_START, &mut over_tcp).await {
            Some(Ok(carrier)) => return Ok(carrier),
            early => early,
        };
        let over_tcp = async {
            match early {
                Some(failure) => failure,
                None => over_tcp.await,
            }
        };
        let over_datagrams = |pair: SocketPair| async move {
            let conversation = self.open_stream(pair).await?;
            timeout(CONNECT_TIMEOUT, conversation.delivered()).await.ok_or_else(no_answer)??;
            self.responses().accepted = true;
            Ok((Carrier::Datagrams { conversation, socket: pair.near, is_watched: false }, None))
        };
        let ours = &self.ours.address;
        let pairs = ud_pairs(ours, &self.theirs, &pairings(&ours.rdma, &self.theirs.rdma, true));
        let others = pairs
            .into_iter()
            .take(MOST_CARRIERS)
            .map(|pair| Box::pin(over_datagrams(pair)) as BoxedAttempt<'_, _>);
        first_success([Box::pin(over_tcp) as BoxedAttempt<'_, _>].into_iter().chain(others).collect()).await
    }
}

impl Shared {
    /// A backlog from before the silence, such as the traffic that a fault has cut, does not explain it.
    pub(super) async fn is_swamped_after_poll(&self, socket: usize, silent_ms: u16) -> bool {
        let since = self.epoch.elapsed().saturating_sub(Duration::from_millis(silent_ms.into()));
        self.await_poll().await;
        let socket = self.inventory().sockets.get(socket).cloned().flatten();
        socket.is_some_and(|socket| socket.lock().was_swamped_since(since))
    }

    /// For a stream that has just been opened to that socket.
    pub(super) async fn answer_stream(
        self: Arc<Self>,
        conversation: Conversation,
        socket: usize,
        to: Destination,
    ) -> io::Result<()> {
        conversation.answer_to(to)?;
        let carrier = Carrier::Datagrams { conversation, socket, is_watched: false };
        let mut stream = HandshakeStream::new(carrier, Transcript::new(self.processes.secret))?;
        stream.await_peer().await?;
        let hello: Hello = stream.receive().await?;
        if hello.to == self.me.0 { self.answer(stream, hello).await } else { Ok(()) }
    }

    /// Makes a path of the stream. `far_port` is the name of the peer's socket.
    pub(super) fn datagram_path(
        &self,
        peer: Peer,
        incarnation: u32,
        stream: HandshakeStream,
        far_port: &str,
    ) -> io::Result<NewPath> {
        let Carrier::Datagrams { conversation, socket, .. } = stream.carrier else {
            return Err(handshake::not_authenticated());
        };
        let (rail, ours) = (self.rail_for(socket)?, self.inventory());
        let near = &ours.address.sockets[socket];
        let (route, device) = (Route::datagrams(near.kind, &near.name, far_port), near.name.clone());
        Ok(NewPath { peer, incarnation, rail, connection: Box::new(conversation), route, device })
    }
}
