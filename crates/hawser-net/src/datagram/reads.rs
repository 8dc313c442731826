//! The RDMA reads of a socket's paths, which are reported in order however the device finishes them.
//!
//! A device with no connections cannot stop one peer's reads. So when a path closes under some, its fence waits for
//! them. If they do not end soon, all reads are aborted, and those of the other paths start again.

use std::collections::VecDeque;
use std::time::Duration;

use hawser_proto::Peer;
use rustc_hash::FxHashMap;

use super::{Destination, Reader};
use crate::rail::{Events, IoVec, RemoteMemory};

const READS_PER_PATH: usize = 16;
/// Over all paths. The device's completion queue holds as many.
pub(crate) const MOST_READS: usize = 512;
/// Short, so that a stall shows in what has completed.
const READ_BYTES: usize = 1 << 20;
const FENCE_TIMEOUT: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, PartialEq)]
enum State {
    Unposted,
    Posted,
    Finished,
    Failed,
}

struct Read {
    id: u64,
    from: Destination,
    remote: RemoteMemory,
    local: usize,
    length: usize,
    key: u64,
    state: State,
}

#[derive(Default)]
pub(super) struct Reads {
    paths: FxHashMap<Peer, VecDeque<Read>>,
    /// The peer of each that is posted, also of those whose paths have closed.
    posted: FxHashMap<u64, Peer>,
    /// Peers whose fences wait, each with its reads.
    fences: Vec<(Peer, Vec<u64>)>,
    fence_deadline: Option<Duration>,
    has_unposted: bool,
    last_id: u64,
}

impl Reads {
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.paths.is_empty() && self.fences.is_empty()
    }

    /// The oldest that the path waits for.
    pub fn oldest(&self, peer: Peer) -> Option<u64> {
        Some(self.paths.get(&peer)?.front()?.id)
    }

    /// Returns how much of it there is room for.
    ///
    /// # Safety
    /// As for [`Rdma::start`](crate::rail::Rdma::start).
    pub unsafe fn start(
        &mut self,
        reader: &mut dyn Reader,
        (peer, from): (Peer, Destination),
        remote: RemoteMemory,
        local: IoVec,
        key: u64,
    ) -> usize {
        let (queue, mut started) = (self.paths.entry(peer).or_default(), 0);
        while started < local.length && queue.len() < READS_PER_PATH {
            let length = (local.length - started).min(READ_BYTES).min(reader.longest_read());
            self.last_id += 1;
            let (remote, local) = (remote.plus(started), local.start.expose_provenance() + started);
            queue.push_back(Read {
                id: self.last_id,
                from,
                remote,
                local,
                length,
                key,
                state: State::Unposted,
            });
            started += length;
        }
        // One that fails is tried again by the next poll, which can report that.
        self.has_unposted |= !Self::post(reader, peer, queue, &mut self.posted).unwrap_or(false);
        started
    }

    /// Returns whether all have been.
    fn post(
        reader: &mut dyn Reader,
        peer: Peer,
        queue: &mut VecDeque<Read>,
        posted: &mut FxHashMap<u64, Peer>,
    ) -> std::io::Result<bool> {
        for read in queue.iter_mut().filter(|read| read.state == State::Unposted) {
            let local =
                IoVec { start: std::ptr::with_exposed_provenance_mut(read.local), length: read.length };
            // SAFETY: the memory is kept until the read has been reported, or its path fenced.
            let mut post = || unsafe { reader.read(read.id, read.from, read.remote, local, read.key) };
            if posted.len() >= MOST_READS || !post()? {
                return Ok(false);
            }
            read.state = State::Posted;
            posted.insert(read.id, peer);
        }
        Ok(true)
    }

    pub fn poll(&mut self, reader: &mut dyn Reader, events: &mut dyn Events) -> bool {
        let mut happened = reader.poll_reads(&mut |id, outcome| {
            let Some(peer) = self.posted.remove(&id) else { return };
            let Some(queue) = self.paths.get_mut(&peer) else { return };
            let Some(read) = queue.iter_mut().find(|read| read.id == id) else { return };
            read.state = outcome
                .map_err(|cause| events.failed(peer, cause))
                .map_or(State::Failed, |()| State::Finished);
            while let Some(read) = queue.pop_front_if(|read| read.state == State::Finished) {
                events.transferred(peer, read.length);
            }
            if queue.is_empty() {
                self.paths.remove(&peer);
            }
        });
        if std::mem::take(&mut self.has_unposted) {
            for (&peer, queue) in &mut self.paths {
                let outcome = Self::post(reader, peer, queue, &mut self.posted);
                self.has_unposted |= outcome.map_err(|cause| events.failed(peer, cause)) == Ok(false);
            }
        }
        if !self.fences.is_empty() {
            if events.now() >= *self.fence_deadline.get_or_insert_with(|| events.now() + FENCE_TIMEOUT) {
                self.abort(reader);
            }
            for (peer, _) in
                self.fences.extract_if(.., |(_, reads)| reads.iter().all(|id| !self.posted.contains_key(id)))
            {
                happened = true;
                events.fenced(peer);
            }
            self.fence_deadline.take_if(|_| self.fences.is_empty());
        }
        happened
    }

    /// For a path that has closed. Returns whether none of its reads can land any more.
    pub fn close(&mut self, peer: Peer) -> bool {
        let open = self.paths.remove(&peer).into_iter().flatten().filter(|read| read.state == State::Posted);
        let open = Vec::from_iter(open.map(|read| read.id));
        if open.is_empty() {
            return true;
        }
        match self.fences.iter_mut().find(|fence| fence.0 == peer) {
            Some((_, earlier)) => earlier.extend(open),
            None => self.fences.push((peer, open)),
        }
        false
    }

    /// Ends every fence now. The next poll reports them.
    pub fn abort(&mut self, reader: &mut dyn Reader) {
        if self.fences.iter().flat_map(|fence| &fence.1).any(|id| self.posted.contains_key(id)) {
            reader.abort_reads();
            self.posted.clear();
            let posted = self.paths.values_mut().flatten().filter(|read| read.state == State::Posted);
            posted.for_each(|read| read.state = State::Unposted);
            self.has_unposted = true;
        }
    }
}
