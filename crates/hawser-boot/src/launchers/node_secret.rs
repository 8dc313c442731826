//! The secret that a node's ranks share under PMI and PMIx.
//!
//! Those offer no way to agree on a value short of a fence, and `MPI_Session_init` must not wait for one. So the
//! first rank to start on a node draws the secret, and hands it to the others over a Unix socket. The kernel vouches
//! for the user at each end.

use std::io::{self, ErrorKind, Read};
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::{Duration, Instant};

use hawser_sys::process::peer_of;
use hawser_sys::random::random_bytes;
use rustix::net::{SendFlags, send};

use super::Secret;

/// How long the name may be bound with nobody listening. The first rank does one right after the other.
const LISTEN_TIMEOUT: Duration = Duration::from_secs(30);
const RETRY_PAUSE: Duration = Duration::from_millis(2);

/// Each of the node's `ranks` calls this once, with the same `name`.
pub(super) fn agree(name: &SocketAddr, ranks: usize) -> io::Result<Secret> {
    let secret = random_bytes()?;
    if ranks == 1 {
        return Ok(secret);
    }
    match UnixListener::bind_addr(name) {
        Err(error) if error.kind() == ErrorKind::AddrInUse => fetch(name),
        listener => {
            let listener = listener?;
            hawser_sys::thread::spawn_small("hawser-secret", move || serve(&listener, &secret, ranks - 1))?;
            Ok(secret)
        }
    }
}

fn serve(listener: &UnixListener, secret: &Secret, mut waiting: usize) {
    while waiting > 0 {
        match listener.accept() {
            Ok((caller, _)) if peer_of(&caller).is_ok_and(|peer| peer.is_our_users) => {
                waiting -= usize::from(send(&caller, secret, SendFlags::NOSIGNAL).is_ok())
            }
            Ok(_) => {}
            Err(_) => std::thread::sleep(RETRY_PAUSE),
        }
    }
}

fn fetch(name: &SocketAddr) -> io::Result<Secret> {
    let started = Instant::now();
    let mut server = loop {
        match UnixStream::connect_addr(name) {
            Err(_) if started.elapsed() < LISTEN_TIMEOUT => std::thread::sleep(RETRY_PAUSE),
            server => break server?,
        }
    };
    if !peer_of(&server)?.is_our_users {
        return Err(io::Error::other("another user holds the job's socket on this host"));
    }
    let mut secret = Secret::default();
    server.read_exact(&mut secret).and(Ok(secret))
}
