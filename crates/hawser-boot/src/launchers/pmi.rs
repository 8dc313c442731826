//! PMI-1's lines of text, which hydra and `srun --mpi=pmi2` both take on an inherited socket.

use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::Mutex;
use std::time::Duration;

use data_encoding::HEXLOWER;
use hawser_sys::tcp::unacknowledged_bytes;

use super::external::{JobInfo, PmiClient, described_nodes};
use super::shared_socket::SharedSocket;
use crate::NodeMap;

const MAX_LINE_BYTES: usize = 64 << 10;
/// Launchers keep a whole line within the limit that they state for its value.
const LINE_OVERHEAD_BYTES: usize = 384;
const UNREAD_PAUSE: Duration = Duration::from_micros(200);

struct Pmi1Reply(String);

impl Pmi1Reply {
    /// Reads byte by byte, because the next line may be the reply to another thread.
    fn read(mut socket: &UnixStream) -> io::Result<Pmi1Reply> {
        let (mut line, mut byte) = (Vec::new(), [0]);
        while socket.read_exact(&mut byte).map(|()| byte != *b"\n" && line.len() < MAX_LINE_BYTES)? {
            line.extend(byte);
        }
        Ok(Pmi1Reply(String::from_utf8_lossy(&line).into()))
    }

    fn field(&self, name: &str) -> Option<&str> {
        self.0.split(' ').find_map(|word| word.strip_prefix(name)?.strip_prefix('='))
    }

    fn parse<T: std::str::FromStr>(&self, name: &str) -> io::Result<T> {
        let value = self.field(name).and_then(|value| value.parse().ok());
        value.ok_or_else(|| io::Error::other(format!("its reply {:?} lacks {name}", self.0)))
    }
}

pub(super) struct Pmi1Client {
    shared_socket: SharedSocket<Pmi1Reply>,
    /// Allows one `get` at a time, because a reply does not name its key.
    one_get: Mutex<()>,
    one_send: Mutex<()>,
    rank: u32,
    size: u32,
    store: String,
    piece_bytes: usize,
}

impl Pmi1Client {
    pub fn connect(socket: UnixStream, rank: u32, size: u32) -> io::Result<Pmi1Client> {
        let shared_socket = SharedSocket::new(socket, Pmi1Reply::read);
        let mut pmi = Pmi1Client {
            shared_socket,
            one_get: Mutex::default(),
            one_send: Mutex::default(),
            rank,
            size,
            store: String::new(),
            piece_bytes: 0,
        };
        pmi.ask("init pmi_version=1 pmi_subversion=1", "response_to_init")?;
        let room: usize = pmi.ask("get_maxes", "maxes")?.parse("vallen_max")?;
        pmi.piece_bytes = room.saturating_sub(LINE_OVERHEAD_BYTES).max(room / 2) / 2;
        pmi.store = pmi.ask("get_my_kvsname", "my_kvsname")?.parse("kvsname")?;
        Ok(pmi)
    }

    /// Slurm takes one command from each read and drops the rest, so a command waits until the last has been read.
    fn send(&self, command: &str) -> io::Result<()> {
        let _alone = self.one_send.lock().unwrap();
        while unacknowledged_bytes(self.shared_socket.socket.as_fd())? > 0 {
            std::thread::sleep(UNREAD_PAUSE);
        }
        self.shared_socket.send(format!("cmd={command}\n").as_bytes())
    }

    fn ask(&self, command: &str, answer: &str) -> io::Result<Pmi1Reply> {
        self.send(command)?;
        let reply = self.shared_socket.wait_for(|line| line.field("cmd") == Some(answer))?;
        match reply.field("rc") {
            None | Some("0") => Ok(reply),
            Some(_) => Err(io::Error::other(format!("it answered {:?}", reply.0))),
        }
    }

    fn get(&self, key: &str) -> io::Result<String> {
        let _alone = self.one_get.lock().unwrap();
        self.ask(&format!("get kvsname={} key={key}", self.store), "get_result")?.parse("value")
    }

    /// Builds the node map by exchanging host names, for a launcher that gives none.
    fn nodes_by_name(&self) -> io::Result<NodeMap> {
        self.publish_and_fence("hawser.host", hawser_sys::process::host_name().as_bytes())?;
        let mut numbers = std::collections::HashMap::new();
        let node = |rank| {
            let next = numbers.len() as u32;
            Ok(*numbers.entry(self.fetch(rank, "hawser.host")?).or_insert(next))
        };
        Ok(NodeMap::new(&(0..self.size).map(node).collect::<io::Result<Vec<_>>>()?))
    }
}

impl PmiClient for Pmi1Client {
    fn job_info(&self) -> io::Result<JobInfo> {
        let described = described_nodes(self.get("PMI_process_mapping").ok(), self.size);
        Ok(JobInfo {
            job: self.store.clone(),
            rank: self.rank,
            nodes: described.map_or_else(|| self.nodes_by_name(), Ok)?,
            universe_size: self.ask("get_universe_size", "universe_size")?.parse("size").ok(),
            app_number: self.ask("get_appnum", "appnum")?.parse("appnum").ok(),
        })
    }

    /// Splits `bytes` into values that fit the launcher's limit. Each but the last ends in `+`.
    fn publish_and_fence(&self, key: &str, bytes: &[u8]) -> io::Result<()> {
        let (pieces, Pmi1Client { store, rank, .. }) = (bytes.chunks(self.piece_bytes), self);
        let last = pieces.len() - 1;
        for (index, piece) in pieces.enumerate() {
            let (text, more) = (HEXLOWER.encode(piece), if index < last { "+" } else { "" });
            self.ask(
                &format!("put kvsname={store} key={key}.{rank}.{index} value={text}{more}"),
                "put_result",
            )?;
        }
        self.ask("barrier_in", "barrier_out").map(drop)
    }

    fn fetch(&self, rank: u32, key: &str) -> io::Result<Vec<u8>> {
        let mut text = String::new();
        for index in 0.. {
            let piece = self.get(&format!("{key}.{rank}.{index}"))?;
            text += piece.trim_end_matches('+');
            if !piece.ends_with('+') {
                break;
            }
        }
        HEXLOWER.decode(text.as_bytes()).map_err(io::Error::other)
    }

    fn abort(&self, status: i32) -> io::Result<()> {
        self.send(&format!("abort exitcode={status}"))
    }

    fn finalize(&self) -> io::Result<()> {
        self.ask("finalize", "finalize_ack").map(drop)
    }

    fn hangup_fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.shared_socket.socket.as_fd())
    }
}
