//! The calls that read and write: where each goes, who takes part, and whether the caller waits.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use hawser_proto::{Result, error};

use super::collective::Team;
use super::transfer::Transfer;
use super::{Data, File, Hints, Representation, locked};
use crate::runtime::{Driver, Thread, complete_for_worker, lock, note_polling};
use crate::{RequestId, Status};

/// Where an access goes.
#[derive(Clone, Copy, PartialEq)]
pub enum Positioning {
    /// In etypes from the start of the view.
    At(i64),
    /// At this rank's pointer.
    Own,
    /// At the shared pointer; in a collective call, in the order of the ranks.
    Shared,
}

#[derive(Clone, Copy)]
pub struct AccessKind {
    pub writes: bool,
    pub collective: bool,
    pub place: Positioning,
}

/// A program that reads this little, again and again, may be waiting for a flag that another rank will write.
const POLLED_BYTES: usize = 256;

fn status(bytes: usize) -> Status {
    Status { bytes, ..Status::EMPTY }
}

impl File {
    /// Makes the transfer, and moves the pointer past it. Invalid `data` fails a collective on every rank.
    fn prepare(
        &self,
        AccessKind { writes, collective, place }: AccessKind,
        data: Result<Data>,
    ) -> Result<Transfer> {
        let transfer = data.and_then(|data| {
            self.local.check_access(writes)?;
            if place != Positioning::Shared {
                self.check_random_access()?;
            }
            Transfer::new(self.view(), writes, self.is_atomic() && self.local.shares_locks, data)
        });
        let bytes = transfer.as_ref().map_or(0, |transfer| transfer.stored.len());
        match place {
            Positioning::At(offset) => transfer?.placed(self.view().position_of(offset)?),
            Positioning::Own => {
                let mut position = locked(&self.position);
                transfer?.placed(*position).inspect(|_| *position += bytes)
            }
            Positioning::Shared if collective => {
                let all = lock()?.gather_from_everyone(self.comm, bytes)?;
                let start = if self.rank == 0 { self.shared.advance(all.iter().sum())? } else { 0 };
                let [start] = Thread::Application.greatest(self.comm, [start as i64])?;
                transfer?.placed(start as usize + all[..self.rank].iter().sum::<usize>())
            }
            Positioning::Shared => transfer?.placed(self.shared.advance(bytes)?),
        }
    }

    /// In atomic mode, only for the program's threads.
    fn run_alone(&self, transfer: &Result<Transfer>) -> Result<usize> {
        let transfer = transfer.as_ref().map_err(Clone::clone)?;
        if self.is_atomic() && !self.local.shares_locks {
            return self.shared.in_turn(|| transfer.run_alone(&self.local));
        }
        transfer.run_alone(&self.local)
    }

    /// Returns the bytes that moved in the file. A collective has `hints`.
    fn perform(&self, thread: Thread, hints: Option<Hints>, transfer: &Result<Transfer>) -> Result<usize> {
        let Some(hints) = hints else { return self.run_alone(transfer) };
        let comm = if let Thread::Worker = thread { self.background } else { self.comm };
        let (rank, size, file, leaders) = (self.rank, self.size, &self.local, &self.leaders[..]);
        let (aggregators, alignment) = (self.aggregators(hints), self.alignment);
        Team { thread, comm, rank, size, file, leaders, hints, aggregators, alignment }
            .run(transfer.as_ref().map_err(Clone::clone))
    }

    pub fn access(&self, call: AccessKind, data: Result<Data>) -> Result<Status> {
        let transfer = self.prepare(call, data);
        let moved = match call.collective && self.is_atomic() {
            true => Thread::Application.agree(self.comm, self.run_alone(&transfer)),
            false => self.perform(Thread::Application, call.collective.then(|| self.hints()), &transfer),
        };
        let transfer = transfer?;
        if !call.writes && transfer.stored.len() <= POLLED_BYTES {
            note_polling();
        }
        if call.place == Positioning::Own {
            // The pointer ends up after what did move, unless another thread has used it meanwhile.
            let mut position = locked(&self.position);
            if *position == transfer.part().end {
                *position = transfer.start + moved.as_ref().unwrap_or(&0);
            }
        }
        transfer.finish(moved?).map(status)
    }

    pub fn start_access(self: &Arc<Self>, call: AccessKind, data: Result<Data>) -> Result<RequestId> {
        let transfer = self.prepare(call, data);
        // User code may run only on the program's threads, and a nonblocking call may not wait for other ranks.
        let runs_user_code = !call.writes && matches!(self.view().representation, Representation::Custom(_));
        // Programs expect what follows an atomic access to see it, even before its request has completed.
        if runs_user_code || self.is_atomic() && !call.collective {
            let (moved, transfer) = (self.run_alone(&transfer), transfer?);
            let outcome = moved.and_then(|moved| transfer.finish(moved));
            let mut mpi = lock()?;
            let request = mpi.p2p().start_external(self.comm, false)?;
            return mpi.p2p().complete_external(request, outcome.map(status)).and(Ok(request));
        }
        let request = transfer
            .as_ref()
            .map_err(Clone::clone)
            .and_then(|_| lock()?.p2p().start_external(self.comm, false));
        let (file, hints, to_complete) =
            (self.clone(), call.collective.then(|| self.hints()), request.clone().ok());
        let done = self.is_atomic().then(|| self.run_alone(&transfer));
        // A collective waits for other ranks, which an access of this rank alone must not queue behind.
        self.workers[usize::from(call.collective)].give(move || {
            let moved = match done {
                Some(moved) => Thread::Worker.agree(file.background, moved),
                None => file.perform(Thread::Worker, hints, &transfer),
            };
            let outcome = moved.and_then(|moved| transfer?.finish(moved));
            to_complete
                .into_iter()
                .for_each(|request| complete_for_worker(request, outcome.clone().map(status)));
        });
        request
    }

    /// The first half of a split collective.
    pub fn begin_access(self: &Arc<Self>, call: AccessKind, data: Result<Data>) -> Result<()> {
        if locked(&self.split).is_some() {
            return Err(error!(Io, "the file's last split collective has not been ended"));
        }
        let request = self.start_access(call, data)?;
        *locked(&self.split) = Some((call.writes, request));
        Ok(())
    }

    pub fn end_access(&self, writes: bool) -> Result<Status> {
        let begun = locked(&self.split).take_if(|(begun, _)| *begun == writes);
        let kind = if writes { "write" } else { "read" };
        let (_, request) = begun.ok_or_else(|| error!(Io, "no split collective {kind} has been begun"))?;
        let completion = lock()?.wait(request)?;
        completion.error.map_or(Ok(completion.status), Err)
    }

    pub fn is_atomic(&self) -> bool {
        // It changes only in a collective call, which no access may overlap.
        self.atomic.load(Ordering::Relaxed)
    }
}
