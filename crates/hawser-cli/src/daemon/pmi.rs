//! A PMI-1 service, on which an MPICH that could not be swapped runs as one job.
//!
//! Each rank inherits a socket, and sends one line at a time. Values and barriers travel as ours do.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use hawser_boot::wire::PMI_KEY_PREFIX;

use super::outbox::Outbox;
use super::store::{Lookup, Store};
use crate::control::{Launch, Phase, WHOLE_JOB};
use crate::report::Update;

const MAX_VALUE_BYTES: usize = 1024;
const MAX_LINE_BYTES: usize = 4 * MAX_VALUE_BYTES;
/// Above the numbers that scripts redirect, and those that a launcher inside the job is likely to give.
const LOWEST_DESCRIPTOR: i32 = 100;

/// The PMI request that `mpirun`'s next reply completes.
enum Awaited {
    Value,
    Port,
    /// A published name is read back, to know that `mpirun` has it. This is the reply to send then.
    Echo(&'static str),
}

pub struct PmiServer {
    rank: u32,
    app: u32,
    /// `None` once every process of the rank has closed its end.
    socket: Option<UnixStream>,
    unread: Vec<u8>,
    awaited: Option<Awaited>,
    /// Apart from `awaited`, because one thread may look a value up while another waits in a barrier.
    is_in_barrier: bool,
    is_in_use: bool,
    is_identified: bool,
}

/// What the service needs of its daemon.
pub struct ServerContext<'a> {
    pub outbox: &'a mut Outbox,
    pub store: &'a mut Store,
    pub launch: &'a Launch,
    pub phase: &'a mut Phase,
    /// Hawser's own library has joined as this rank.
    pub is_taken: bool,
}

impl PmiServer {
    /// Also returns the end for the rank, which is not closed on `exec`.
    pub fn open(rank: u32, app: u32) -> io::Result<(PmiServer, OwnedFd)> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        let theirs = rustix::io::fcntl_dupfd_cloexec(&theirs, LOWEST_DESCRIPTOR).unwrap_or(theirs.into());
        rustix::io::fcntl_setfd(&theirs, rustix::io::FdFlags::empty())?;
        let (socket, unread) = (Some(ours), Vec::new());
        Ok((
            PmiServer {
                rank,
                app,
                socket,
                unread,
                awaited: None,
                is_in_barrier: false,
                is_in_use: false,
                is_identified: false,
            },
            theirs,
        ))
    }

    pub fn socket(&self) -> Option<BorrowedFd<'_>> {
        self.socket.as_ref().map(AsFd::as_fd)
    }

    /// Whether a program has begun and not finished, and may still be there.
    pub fn is_in_use(&self) -> bool {
        self.is_in_use && self.socket.is_some()
    }

    /// Handles all that has been sent.
    pub fn serve(&mut self, mut context: ServerContext) {
        let mut bytes = [0; MAX_LINE_BYTES];
        while let Some(mut socket) = self.socket.as_ref() {
            match socket.read(&mut bytes) {
                Ok(count @ 1..) => self.unread.extend(&bytes[..count]),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                Ok(0) | Err(_) => self.socket = None,
            }
            while let Some(end) = self.unread.iter().position(|byte| *byte == b'\n') {
                let line = Vec::from_iter(self.unread.drain(..=end));
                self.handle(String::from_utf8_lossy(&line).trim_end(), &mut context);
            }
            if self.unread.len() > MAX_LINE_BYTES {
                self.give_up(context.outbox, "it wrote something other than PMI-1 to PMI_FD");
            }
        }
    }

    fn handle(&mut self, line: &str, context: &mut ServerContext) {
        let field = |name: &str| line.split(' ').find_map(|word| word.strip_prefix(name)?.strip_prefix('='));
        let text = |name| field(name).unwrap_or_default();
        let rank = self.rank;
        let name = |port| Update::Name { asker: rank, service: text("service").into(), port };
        if matches!(text("cmd"), "put" | "barrier_in" | "finalize")
            && !std::mem::replace(&mut self.is_identified, true)
            // Our library comes this way when a container lets only PMI's variables through.
            && !text("key").starts_with(PMI_KEY_PREFIX)
        {
            context.outbox.send(Update::Unswapped);
        }
        match text("cmd") {
            "init" if context.is_taken => self.reply("response_to_init pmi_version=1 pmi_subversion=1 rc=-1"),
            "init" if text("pmi_version") != "1" => self.give_up(
                context.outbox,
                "its MPI cannot be swapped for Hawser and needs PMI-2, which mpirun does not offer; \
                 use that MPI's own launcher",
            ),
            "init" => {
                (*context.phase, self.is_in_use) = (Phase::Initialized, true);
                self.reply("response_to_init pmi_version=1 pmi_subversion=1 rc=0");
            }
            "get_maxes" => {
                self.reply(&format!("maxes kvsname_max=256 keylen_max=64 vallen_max={MAX_VALUE_BYTES}"))
            }
            "get_my_kvsname" => self.reply(&format!("my_kvsname kvsname={}", context.launch.job_name)),
            "get_appnum" => self.reply(&format!("appnum appnum={}", self.app)),
            "get_universe_size" => {
                self.reply(&format!("universe_size size={}", context.launch.universe_size))
            }
            "put" => {
                let (key, value) = (text("key").to_owned(), Vec::from(text("value")));
                context.store.put(WHOLE_JOB, key.clone(), value.clone());
                context.outbox.send(Update::Put { rank: WHOLE_JOB, key, value: value.into() });
                self.reply("put_result rc=0 msg=success");
            }
            // Without it, MPICH compares the hosts' names.
            "get" if text("key") == "PMI_process_mapping" => {
                let map =
                    Some(context.launch.nodes.to_string()).filter(|map| map.len() < MAX_VALUE_BYTES / 2);
                self.reply_with_value(map.as_ref().map(String::as_bytes));
            }
            "get" => match context.store.get(rank, WHOLE_JOB, text("key")) {
                Lookup::Known(value) => self.reply_with_value(value.as_deref()),
                Lookup::Asked => self.awaited = Some(Awaited::Value),
            },
            "barrier_in" => {
                // A session may start MPI again after MPI_Finalize.
                (*context.phase, self.is_in_use) = (Phase::Initialized, true);
                self.is_in_barrier = true;
                context.outbox.arrive(rank, true, true);
            }
            command @ ("publish_name" | "unpublish_name") => {
                let reply = if command == "publish_name" { "publish_result" } else { "unpublish_result" };
                self.awaited = Some(Awaited::Echo(reply));
                context.outbox.send(name(Some(text("port").into())));
            }
            "lookup_name" => {
                self.awaited = Some(Awaited::Port);
                context.outbox.send(name(None));
            }
            "finalize" => {
                (*context.phase, self.is_in_use) = (Phase::Finalized, false);
                self.reply("finalize_ack");
            }
            "abort" => {
                let status = text("exitcode").parse().unwrap_or(1);
                let cause = format!("its MPI aborted the job with error code {status}");
                context.outbox.send(Update::Abort { rank, status, cause });
            }
            _ if field("mcmd") == Some("spawn") => self.give_up(
                context.outbox,
                "its MPI cannot be swapped for Hawser, and can spawn processes only under its own launcher",
            ),
            _ => self.give_up(context.outbox, &format!("it sent {line:.80?} to PMI_FD, which is not PMI-1")),
        }
    }

    pub fn take_value(&mut self, value: Option<&[u8]>) {
        match (self.awaited.take(), value) {
            (Some(Awaited::Value), _) => self.reply_with_value(value),
            (Some(Awaited::Port), Some(port @ [_, ..])) => self.reply(&format!(
                "lookup_result port={} info=ok rc=0 msg=success",
                String::from_utf8_lossy(port)
            )),
            (Some(Awaited::Port), _) => self.reply("lookup_result rc=1 msg=service_not_found"),
            (Some(Awaited::Echo(reply)), _) => self.reply(&format!("{reply} info=ok rc=0 msg=success")),
            (None, _) => {}
        }
    }

    pub fn pass_barrier(&mut self) {
        if std::mem::take(&mut self.is_in_barrier) {
            self.reply("barrier_out");
        }
    }

    fn reply_with_value(&mut self, value: Option<&[u8]>) {
        self.reply(&match value {
            Some(value) => format!("get_result rc=0 msg=success value={}", String::from_utf8_lossy(value)),
            None => "get_result rc=-1 msg=key_not_found value=unknown".into(),
        })
    }

    /// A client reads each reply before it asks again, so the socket has room.
    fn reply(&mut self, words: &str) {
        self.socket.take_if(|socket| socket.write_all(format!("cmd={words}\n").as_bytes()).is_err());
    }

    fn give_up(&mut self, outbox: &mut Outbox, cause: &str) {
        outbox.send(Update::Abort { rank: self.rank, status: 1, cause: cause.into() });
        self.unread.clear();
    }
}
