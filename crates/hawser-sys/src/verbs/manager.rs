//! The connection manager, librdmacm, without which iWARP's queue pairs cannot connect.
//!
//! It only makes the connection. The queue pair is our own, and the kernel finds it by its number.

use std::ffi::CStr;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::null_mut;
use std::time::Instant;
use std::{io, mem};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::SocketAddrAny;

use super::ffi::*;
use super::library::ManagerLibrary;
use super::{QueuePair, check, created};

/// The manager picks ports without knowing those of the host's TCP, which a device may share.
const PORTS_TO_TRY: usize = 8;

/// One end of a connection, or a listener for one. Dropping it ends the connection.
pub struct CmId {
    library: &'static ManagerLibrary,
    channel: *mut rdma_event_channel,
    id: *mut rdma_cm_id,
}

// SAFETY: librdmacm objects may be used from any thread.
unsafe impl Send for CmId {}

/// The parameters of a connection, which both ends give alike.
#[derive(Clone, Copy)]
pub struct ConnectParams {
    pub max_reads: u8,
    /// Sent as private data, to tell the expected client from any other.
    pub password: [u8; 16],
    pub deadline: Instant,
}

impl CmId {
    fn bound(address: IpAddr) -> io::Result<Self> {
        let library = ManagerLibrary::get().ok_or_else(|| io::Error::other("librdmacm.so.1 is missing"))?;
        // SAFETY: the id is made on a live channel, `drop` copes with one not made, and the address is read in the call.
        unsafe {
            let channel = created((library.rdma_create_event_channel)())?;
            let mut end = Self { library, channel, id: null_mut() };
            rustix::io::ioctl_fionbio(&end, true)?;
            check((library.rdma_create_id)(channel, &mut end.id, null_mut(), RDMA_PS_TCP))?;
            check((library.rdma_bind_addr)(end.id, raw((address, 0)).as_ptr().cast()))?;
            Ok(end)
        }
    }

    /// The name of the RDMA device that has this local address.
    pub(super) fn device_at(address: IpAddr) -> Option<String> {
        let end = Self::bound(address).ok()?;
        // SAFETY: the id is live, its context if any lives as long, and the name is terminated.
        unsafe {
            Some(CStr::from_ptr((*(*end.id).verbs.as_ref()?.device).name.as_ptr()).to_string_lossy().into())
        }
    }

    /// Returns the listener and its port.
    pub fn listen(address: IpAddr) -> io::Result<(Self, u16)> {
        at_a_free_port(|| {
            let end = Self::bound(address)?;
            // SAFETY: the id is live.
            let port = unsafe {
                check((end.library.rdma_listen)(end.id, 1))?;
                u16::from_be((end.library.rdma_get_src_port)(end.id))
            };
            Ok((end, port))
        })
    }

    /// Connects `pair` to the caller that knows the password. It stops waiting once `alarm` is readable.
    pub fn accept(
        mut self,
        pair: &mut QueuePair,
        params: ConnectParams,
        alarm: BorrowedFd,
    ) -> io::Result<()> {
        let caller = loop {
            let (caller, password) =
                self.wait_for(RDMA_CM_EVENT_CONNECT_REQUEST, params.deadline, Some(alarm))?;
            if password.starts_with(&params.password) {
                break caller;
            }
            // SAFETY: a request's id is new and ours. Destroying it refuses the caller.
            unsafe { (self.library.rdma_destroy_id)(caller) };
        };
        // SAFETY: both ids are live, the listener's is not used again, and the parameters are read in the call.
        unsafe {
            (self.library.rdma_destroy_id)(mem::replace(&mut self.id, caller));
            check((self.library.rdma_accept)(self.id, &mut parameters(pair, &params)))?;
        }
        self.wait_for(RDMA_CM_EVENT_ESTABLISHED, params.deadline, None)?;
        pair.cm_id = Some(self);
        Ok(())
    }

    /// Whatever the deadline, Soft-iWARP can block here for as long as TCP tries to connect: two minutes.
    pub fn dial(from: IpAddr, to: SocketAddr, pair: &mut QueuePair, params: ConnectParams) -> io::Result<()> {
        let milliseconds =
            params.deadline.saturating_duration_since(Instant::now()).as_millis().max(1) as i32;
        let end = at_a_free_port(|| {
            let end = Self::bound(from)?;
            // SAFETY: the id is live, and the address and the parameters are read in the calls.
            unsafe {
                check((end.library.rdma_resolve_addr)(
                    end.id,
                    null_mut(),
                    raw(to).as_ptr().cast(),
                    milliseconds,
                ))?;
                end.wait_for(RDMA_CM_EVENT_ADDR_RESOLVED, params.deadline, None)?;
                check((end.library.rdma_resolve_route)(end.id, milliseconds))?;
                end.wait_for(RDMA_CM_EVENT_ROUTE_RESOLVED, params.deadline, None)?;
                check((end.library.rdma_connect)(end.id, &mut parameters(pair, &params)))?;
            }
            Ok(end)
        })?;
        end.wait_for(RDMA_CM_EVENT_ESTABLISHED, params.deadline, None)?;
        pair.cm_id = Some(end);
        Ok(())
    }

    /// The next event must be `wanted`. Returns its id and, for a request, what the caller has sent.
    fn wait_for(
        &self,
        wanted: u32,
        deadline: Instant,
        alarm: Option<BorrowedFd>,
    ) -> io::Result<(*mut rdma_cm_id, Vec<u8>)> {
        let mut event = null_mut();
        // SAFETY: the channel is live, and does not block.
        while let Err(error) = check(unsafe { (self.library.rdma_get_cm_event)(self.channel, &mut event) }) {
            if error.kind() != io::ErrorKind::WouldBlock {
                return Err(error);
            }
            let descriptors = [self.as_fd()].into_iter().chain(alarm);
            let mut watched =
                Vec::from_iter(descriptors.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)));
            let left = Timespec::try_from(deadline.saturating_duration_since(Instant::now())).ok();
            rustix::io::retry_on_intr(|| poll(&mut watched, left.as_ref()))?;
            if watched[0].revents().is_empty() {
                return Err(io::Error::other("no answer"));
            }
        }
        // SAFETY: the event and the bytes that it points to are valid until it is acknowledged, here.
        let (rdma_cm_event { id, event: kind, status, .. }, sent) = unsafe {
            let copy = *event;
            let has_bytes = copy.event == RDMA_CM_EVENT_CONNECT_REQUEST && !copy.conn.private_data.is_null();
            let sent = has_bytes.then(|| {
                std::slice::from_raw_parts(copy.conn.private_data, copy.conn.private_data_len.into()).to_vec()
            });
            (self.library.rdma_ack_cm_event)(event);
            (copy, sent.unwrap_or_default())
        };
        match status {
            ..0 => Err(io::Error::from_raw_os_error(-status)),
            _ if kind == wanted => Ok((id, sent)),
            _ => Err(io::Error::other(format!(
                "the connection manager gave event {kind} in place of {wanted}"
            ))),
        }
    }
}

impl AsFd for CmId {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel and its descriptor live as long as `self`.
        unsafe { BorrowedFd::borrow_raw((*self.channel).fd) }
    }
}

impl Drop for CmId {
    fn drop(&mut self) {
        // SAFETY: all events were acknowledged, and neither object is used again.
        unsafe {
            if !self.id.is_null() {
                (self.library.rdma_destroy_id)(self.id);
            }
            (self.library.rdma_destroy_event_channel)(self.channel);
        }
    }
}

fn raw(address: impl Into<SocketAddr>) -> SocketAddrAny {
    address.into().into()
}

/// They point into `params`.
fn parameters(pair: &QueuePair, params: &ConnectParams) -> rdma_conn_param {
    rdma_conn_param {
        private_data: params.password.as_ptr(),
        private_data_len: params.password.len() as u8,
        responder_resources: params.max_reads,
        initiator_depth: params.max_reads,
        unused: [0; 4],
        qp_num: pair.number(),
    }
}

fn at_a_free_port<T>(attempt: impl Fn() -> io::Result<T>) -> io::Result<T> {
    let is_taken = |outcome: &io::Result<T>| {
        outcome.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse)
    };
    (1..PORTS_TO_TRY).map(|_| attempt()).find(|outcome| !is_taken(outcome)).unwrap_or_else(attempt)
}
