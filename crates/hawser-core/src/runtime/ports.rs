//! Ports, and the calls that connect two jobs through one (MPI 5.0, section 11.9).

use std::net::TcpStream;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use hawser_net::MpiPort;
use hawser_proto::{ErrorClass, Result, error};

use super::Mpi;
use crate::CommId;

static OPEN: Mutex<Vec<Arc<MpiPort>>> = Mutex::new(Vec::new());

fn open_ports() -> MutexGuard<'static, Vec<Arc<MpiPort>>> {
    OPEN.lock().expect("a panic ends the job")
}

fn find(name: &str) -> Result<Arc<MpiPort>> {
    let found = open_ports().iter().find(|port| port.name() == name).cloned();
    found.ok_or_else(|| error!(Port, "this process has no open port called {name:?}"))
}

pub fn open_port() -> Result<String> {
    let port = MpiPort::open(false).map_err(|failure| error!(Port, "cannot open a port: {failure}"))?;
    let name = port.name().into();
    open_ports().push(Arc::new(port));
    Ok(name)
}

pub fn close_port(name: &str) -> Result<()> {
    find(name).map(|_| open_ports().retain(|port| port.name() != name))
}

impl Mpi {
    /// `port` is called only at the root.
    pub fn accept(&mut self, comm: CommId, root: i32, port: impl Fn() -> Result<String>) -> Result<CommId> {
        self.bridge_by_stream(comm, root, ErrorClass::Port, || {
            let name = port()?;
            let still_open = || find(&name).map(drop).map_err(|_| std::io::Error::other("it was closed"));
            find(&name)?
                .accept(still_open)
                .map_err(|failure| error!(Port, "cannot accept on {name:?}: {failure}"))
        })
    }

    /// `port` is called only at the root, and gives a name and how long to wait for an answer.
    pub fn connect(
        &mut self,
        comm: CommId,
        root: i32,
        port: impl Fn() -> Result<(String, Option<Duration>)>,
    ) -> Result<CommId> {
        self.bridge_by_stream(comm, root, ErrorClass::Port, || {
            let (name, limit) = port()?;
            MpiPort::connect(&name, limit)
                .map_err(|failure| error!(Port, "cannot connect to {name:?}: {failure}"))
        })
    }

    /// `MPI_Comm_join`, over the program's own socket.
    pub fn join(&mut self, socket: std::os::fd::BorrowedFd) -> Result<CommId> {
        self.bridge_by_stream(CommId::SELF, 0, ErrorClass::Other, || {
            let copy = socket
                .try_clone_to_owned()
                .map_err(|failure| error!(Arg, "cannot use {socket:?}: {failure}"));
            copy.map(TcpStream::from)
        })
    }

    /// For `MPI_Comm_disconnect`. It waits for no other member, since programs often call it on one side only.
    pub fn disconnect(&mut self, comm: CommId) -> Result<()> {
        self.wait_for(|mpi| Ok((!mpi.comms.has_detached(comm)).then_some(())))?;
        self.p2p().disconnect(comm)
    }
}
