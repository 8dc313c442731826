//! A value that one rank of a node makes for all of them under PMI and PMIx, such as their secret.
//!
//! Those offer no way to agree on a value short of a fence, and `MPI_Session_init` must not wait for one. So the
//! first rank to start on a node makes the value, and hands it to the others over a Unix socket. The kernel vouches
//! for the user at each end.

use std::io::{self, ErrorKind, Write};
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::{Duration, Instant};

use hawser_sys::process::peer_of;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::wire;

/// How long the name may be bound with nobody listening. The first rank does one right after the other.
const LISTEN_TIMEOUT: Duration = Duration::from_secs(30);
const RETRY_PAUSE: Duration = Duration::from_millis(2);

/// Each of the node's `ranks` calls this once, with the same `name`.
pub(super) fn share<T: Serialize + DeserializeOwned>(
    name: &SocketAddr,
    ranks: usize,
    make: impl FnOnce() -> io::Result<T>,
) -> io::Result<T> {
    if ranks == 1 {
        return make();
    }
    match UnixListener::bind_addr(name) {
        Err(error) if error.kind() == ErrorKind::AddrInUse => fetch(name),
        listener => {
            let (listener, value) = (listener?, make()?);
            let frame = wire::frame(&value);
            hawser_sys::thread::spawn_small("hawser-share", move || serve(&listener, &frame, ranks - 1))?;
            Ok(value)
        }
    }
}

/// Its thread takes no signals, so a caller that has gone raises no `SIGPIPE`.
fn serve(listener: &UnixListener, frame: &[u8], mut waiting: usize) {
    while waiting > 0 {
        match listener.accept() {
            Ok((mut caller, _)) if peer_of(&caller).is_ok_and(|peer| peer.is_our_users) => {
                waiting -= usize::from(caller.write_all(frame).is_ok())
            }
            Ok(_) => {}
            Err(_) => std::thread::sleep(RETRY_PAUSE),
        }
    }
}

fn fetch<T: DeserializeOwned>(name: &SocketAddr) -> io::Result<T> {
    let started = Instant::now();
    let server = loop {
        match UnixStream::connect_addr(name) {
            Err(_) if started.elapsed() < LISTEN_TIMEOUT => std::thread::sleep(RETRY_PAUSE),
            server => break server?,
        }
    };
    if !peer_of(&server)?.is_our_users {
        return Err(io::Error::other("another user holds the job's socket on this host"));
    }
    wire::read(server)
}
