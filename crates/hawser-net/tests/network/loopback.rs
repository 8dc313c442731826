//! The contract over real TCP on the loopback interface, with a thread for each rank.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use hawser_net::{Directory, Endpoint, EndpointConfig, ProcessTable};
use hawser_proto::Peer;

use crate::traffic::{Plan, Rank};

const SECRET: [u8; 32] = *b"only this job's ranks know this.";
const DEADLINE: Duration = Duration::from_secs(60);

struct Published(Vec<Vec<u8>>);

impl Directory for Published {
    fn address(&self, peer: Peer) -> io::Result<Vec<u8>> {
        Ok(self.0[peer.index()].clone())
    }

    fn same_node(&self, _: Peer) -> bool {
        true
    }
}

fn open(rank: usize, tcp: bool) -> Endpoint {
    let host = format!("host{rank}");
    Endpoint::open(EndpointConfig {
        fabric: Default::default(),
        ports: hawser_boot::PortRange(0..=0),
        me: Peer(rank as u32),
        local_rank: 0,
        host,
        transports: hawser_boot::Transports { tcp, ..Default::default() },
        remote_peers: 0,
        devices: Default::default(),
        single_node: true,
        checksums: hawser_boot::Checksums::Auto,
        patience: DEADLINE,
    })
    .unwrap()
}

fn start(plan: Plan, endpoints: Vec<Endpoint>, addresses: Vec<Vec<u8>>) -> Vec<Rank> {
    let directory = Arc::new(Published(addresses));
    let start = |(rank, endpoint): (u32, Endpoint)| {
        Rank::new(
            Peer(rank),
            plan,
            endpoint.start(Arc::new(ProcessTable::new(SECRET, 1 << 20)), directory.clone()).unwrap(),
        )
    };
    (0..).zip(endpoints).map(start).collect()
}

fn job(plan: Plan) -> (Vec<Rank>, Vec<u16>) {
    let endpoints = Vec::from_iter((0..plan.ranks).map(|rank| open(rank, true)));
    let (addresses, ports) = endpoints.iter().map(|endpoint| (endpoint.address(), endpoint.port())).unzip();
    (start(plan, endpoints, addresses), ports)
}

/// Sleeps as the network says, but with none of the test's own timeouts to hide a missed wake-up.
fn sleep(rank: &mut Rank, limit: Duration) {
    assert!(rank.network.sleep(limit) || limit < DEADLINE, "a rank with work to do was never woken");
}

/// Runs all ranks to the end. One goes to sleep after `spins` idle polls.
fn run(ranks: &mut [Rank], spins: usize) {
    // Relaxed: the count carries no data with it.
    let (unfinished, started) = (&AtomicUsize::new(ranks.len()), Instant::now());
    let until = move |rank: &mut Rank, limit, done: &dyn Fn(&Rank) -> bool| {
        let mut idle = 0;
        while !done(rank) {
            assert!(started.elapsed() < DEADLINE, "the job hangs");
            idle = if rank.work(4).unwrap() { 0 } else { idle + 1 };
            if idle > spins && !done(rank) {
                sleep(rank, limit);
            }
        }
    };
    thread::scope(|scope| {
        for rank in &mut *ranks {
            scope.spawn(move || {
                until(rank, DEADLINE, &Rank::is_finished);
                unfinished.fetch_sub(1, Ordering::Relaxed);
                until(rank, Duration::from_millis(10), &|_| unfinished.load(Ordering::Relaxed) == 0);
            });
        }
    });
    ranks.iter().for_each(Rank::check_nothing_was_written_late);
}

fn connect(port: u16) -> TcpStream {
    let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).unwrap();
    stream.set_read_timeout(Some(DEADLINE)).unwrap();
    stream
}

/// Asserts that the other end hangs up without a word.
fn expect_rebuff(mut stream: TcpStream) {
    match stream.read(&mut [0]) {
        Ok(bytes) => assert_eq!(bytes, 0, "a stranger got an answer"),
        Err(error) => assert_eq!(error.kind(), io::ErrorKind::ConnectionReset),
    }
}

/// `endpoint`'s address, with the port of `listener` in place of its own.
fn address_via(endpoint: &Endpoint, listener: &TcpListener) -> Vec<u8> {
    let address = endpoint.address();
    let ((host, _), rest): ((String, u16), _) = postcard::take_from_bytes(&address).unwrap();
    [&postcard::to_allocvec(&(host, listener.local_addr().unwrap().port())).unwrap(), rest].concat()
}

/// Polls a rank until `listener` is dialled.
fn await_dial(rank: &mut Rank, listener: &TcpListener) -> TcpStream {
    listener.set_nonblocking(true).unwrap();
    let started = Instant::now();
    loop {
        rank.work(1).unwrap();
        if let Ok((stream, _)) = listener.accept() {
            stream.set_read_timeout(Some(DEADLINE)).unwrap();
            return stream;
        }
        assert!(started.elapsed() < DEADLINE, "no dial came");
        sleep(rank, Duration::from_millis(1));
    }
}

#[test]
fn the_contract_holds_among_ranks_that_sleep_when_idle() {
    let (mut ranks, _) = job(Plan { seed: 1, ranks: 6, messages: 60, size_bits: 22 });
    run(&mut ranks, 0);
    ranks.iter().for_each(|rank| assert_eq!(rank.devices(), ["tcp lo"]));
}

#[test]
fn the_contract_holds_among_ranks_that_spin() {
    run(&mut job(Plan { seed: 2, ranks: 2, messages: 600, size_bits: 23 }).0, 2000);
    run(&mut job(Plan { seed: 3, ranks: 5, messages: 100, size_bits: 18 }).0, 200);
}

#[test]
fn connections_that_break_at_any_byte_are_replaced_without_loss() {
    let endpoints = vec![open(0, true), open(1, true)];
    let relays = [(); 2].map(|()| TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap());
    let addresses =
        endpoints.iter().zip(&relays).map(|(endpoint, relay)| address_via(endpoint, relay)).collect();
    let relayed = Arc::new(AtomicUsize::new(0));
    for (relay, port) in relays.into_iter().zip(endpoints.iter().map(Endpoint::port)) {
        let relayed = Arc::clone(&relayed);
        thread::spawn(move || {
            let mut rng = fastrand::Rng::with_seed(7);
            for near in relay.incoming().take(1000).flatten() {
                let Ok(far) = TcpStream::connect((Ipv4Addr::LOCALHOST, port)) else { return };
                // Relaxed: only the final count is read, long after.
                relayed.fetch_add(1, Ordering::Relaxed);
                for (from, mut to) in [(near.try_clone().unwrap(), far.try_clone().unwrap()), (far, near)] {
                    // Some break in the handshake or soon after; the others outlast the longest frame.
                    let quota = if rng.u8(..6) == 0 { rng.u64(..1000) } else { rng.u64(3 << 19..3 << 20) };
                    thread::spawn(move || {
                        (io::copy(&mut from.take(quota), &mut to), to.shutdown(Shutdown::Both))
                    });
                }
            }
        });
    }
    run(&mut start(Plan { seed: 4, ranks: 2, messages: 200, size_bits: 21 }, endpoints, addresses), 0);
    assert!(relayed.load(Ordering::Relaxed) > 5);
}

#[test]
fn garbage_silence_and_a_crowd_of_strangers_do_not_disturb_a_job() {
    let (mut ranks, ports) = job(Plan { seed: 5, ranks: 2, messages: 50, size_bits: 18 });
    let mut silent = Vec::from_iter((0..200).map(|index| connect(ports[index % 2])));
    let mut rng = fastrand::Rng::with_seed(5);
    for length in [0, 1, 191, 192, 193, 100_000] {
        let mut stream = connect(ports[0]);
        // The listener may hang up before all of it is written.
        _ = stream.write_all(&Vec::from_iter((0..length).map(|_| rng.u8(..))));
        _ = stream.shutdown(Shutdown::Write);
        expect_rebuff(stream);
    }
    run(&mut ranks, 0);
    expect_rebuff(silent.remove(0));
}

#[test]
fn a_dial_shows_no_secret_takes_no_impostor_and_opens_no_other_listener() {
    let plan = Plan { seed: 6, ranks: 2, messages: 1, size_bits: 18 };
    let impostor = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let (dialler, other_job) = (open(0, true), open(1, true));
    let (own_port, other_port) = (dialler.port(), other_job.port());
    let addresses = vec![dialler.address(), address_via(&other_job, &impostor)];
    let _other_job = other_job
        .start(Arc::new(ProcessTable::new([0; 32], 1 << 20)), Arc::new(Published(Vec::new())))
        .unwrap();
    let rank = &mut start(plan, vec![dialler], addresses)[0];

    let mut stream = await_dial(rank, &impostor);
    let mut hello = [0; 192];
    stream.read_exact(&mut hello).unwrap();
    assert!(!hello.windows(8).any(|window| SECRET.windows(8).any(|part| part == window)));
    stream.write_all(&hello).unwrap();
    expect_rebuff(stream);
    for port in [own_port, other_port] {
        let mut stream = connect(port);
        stream.write_all(&hello).unwrap();
        expect_rebuff(stream);
    }
    await_dial(rank, &impostor);
    assert_eq!(rank.network.usage(), []);
}

/// An endpoint that has not started is like a stopped rank: its kernel accepts, and nothing answers.
#[test]
fn a_crowd_of_stopped_peers_holds_up_no_dial_to_another() {
    let mut endpoints = Vec::from_iter((0..200).map(|rank| open(rank, true)));
    let (addresses, _stopped) = (endpoints.iter().map(Endpoint::address).collect(), endpoints.split_off(2));
    let mut ranks = start(Plan { seed: 8, ranks: 2, messages: 1, size_bits: 18 }, endpoints, addresses);
    (2..200).for_each(|peer| ranks[0].network.send(Peer(peer), &[0], None).unwrap());
    ranks[0].network.send(Peer(1), &[0], None).unwrap();
    let is_connected = || {
        ranks[0].work(0).unwrap();
        !ranks[0].network.usage().is_empty()
    };
    assert!(hawser_tests::wait_until(DEADLINE, is_connected));
}

#[test]
fn with_tcp_off_and_no_rdma_the_error_comes_at_once_and_says_why() {
    let endpoints = vec![open(0, false), open(1, false)];
    let addresses = endpoints.iter().map(Endpoint::address).collect();
    let rank = &mut start(Plan { seed: 7, ranks: 2, messages: 1, size_bits: 18 }, endpoints, addresses)[0];
    let (_, error) =
        (0..10).find_map(|_| rank.work(1).inspect(|_| sleep(rank, DEADLINE)).err()).expect("no error came");
    for words in
        ["rank 1 on host1", "no usable transport", "TCP is turned off", "host0 has no usable RDMA port"]
    {
        assert!(error.to_string().contains(words), "{words:?} is not in: {error}");
    }
    assert_eq!(rank.network.usage(), []);
}

/// Most dials find their peer full at first.
#[test]
fn the_contract_holds_with_one_connection_for_eleven_peers() {
    let (mut ranks, _) = job(Plan { seed: 9, ranks: 12, messages: 4, size_bits: 18 });
    ranks.iter_mut().for_each(|rank| rank.network.limit_connections(std::num::NonZeroUsize::MIN));
    run(&mut ranks, 0);
    assert!(ranks.iter_mut().all(|rank| rank.take_changes().is_empty()));
}
