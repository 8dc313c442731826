//! One-sided updates.

use hawser_core::blocking::Origin;
use hawser_core::{Access, Action, LockKind, Shape, TypeId, WinId, WindowMemory};
use hawser_data::{BuiltinOp, Constructor, Datatype, Primitive};
use hawser_net::sim::for_each_seed;
use hawser_proto::Result;

use super::program::{Mpi, lend};
use super::*;

const WORD: TypeId = TypeId::of(Primitive::Uint64);

/// A window of a ticket counter and then `length` words, `stride` apart.
pub struct Counters {
    window: WinId,
    length: usize,
    stride: usize,
    datatype: TypeId,
    /// Empty if the library has allocated the memory.
    memory: Vec<u64>,
}

impl Counters {
    pub fn create(
        mpi: &mut Mpi,
        comm: CommId,
        length: usize,
        stride: usize,
        is_allocated: bool,
    ) -> Result<Self> {
        let shape = Shape { bytes: 8 * (1 + length * stride), unit: 8 };
        let mut memory = vec![0; if is_allocated { 0 } else { shape.bytes / 8 }];
        let origin = match is_allocated {
            true => Origin::Allocated,
            // SAFETY: `free` keeps the memory until the window has gone.
            false => Origin::Given(unsafe { WindowMemory::private(memory.as_mut_ptr().cast(), ()) }),
        };
        let spaced = Constructor::Resized {
            lower_bound: 0,
            extent: 8 * stride as isize,
            inner: Primitive::Uint64.into(),
        };
        let datatype = mpi.types.add(Datatype::new(spaced)?);
        mpi.types.commit(datatype)?;
        Ok(Self { window: mpi.create_window(comm, Ok(shape), origin)?, length, stride, datatype, memory })
    }

    /// Acts on as many words as there are, and returns them as they are once the buffer is free.
    fn access(
        &self,
        mpi: &mut Mpi,
        (rank, displacement, datatype): (i32, isize, TypeId),
        mut words: Vec<u64>,
        action: fn(UserBuf) -> Action,
    ) -> Result<Vec<u64>> {
        let (window, count, action) = (self.window, words.len(), action(lend(&mut words)));
        mpi.access(&Access { window, rank, displacement, count, datatype, action, wants_request: false })?;
        mpi.flush_window(window, Some(rank), false)?;
        let after = words.clone();
        // A transfer that still used the buffer would now carry this.
        std::hint::black_box(&mut words).fill(u64::MAX);
        Ok(after)
    }

    /// Takes a ticket from the target's counter. Then it adds one to each word twice: by an accumulate, and by a get
    /// and a put. Returns the ticket.
    pub fn visit(&self, mpi: &mut Mpi, rank: i32) -> Result<u64> {
        let (data, length) = ((rank, 1, self.datatype), self.length);
        let add = |operand| Action::Accumulate { op: BuiltinOp::Sum, operand, result: None };
        let fetch_add = |both: UserBuf| Action::Accumulate {
            op: BuiltinOp::Sum,
            operand: both.clone(),
            result: Some(both),
        };
        mpi.lock_window(self.window, rank, LockKind::Exclusive, true)?;
        let ticket = self.access(mpi, (rank, 0, WORD), vec![1], fetch_add)?[0];
        self.access(mpi, data, vec![1; length], add)?;
        mpi.flush_window(self.window, Some(rank), true)?;
        let seen = self.access(mpi, data, vec![0; length], Action::Get)?;
        assert!(seen == vec![2 * ticket + 1; length], "an earlier update was lost, repeated or late");
        self.access(mpi, data, vec![2 * ticket + 2; length], Action::Put)?;
        mpi.unlock_window(self.window, Some(rank)).and(Ok(ticket))
    }

    /// Checks this rank's part once all visits have ended, and returns how many it has had.
    pub fn free(self, mpi: &mut Mpi, rank: i32) -> Result<u64> {
        mpi.quiesce_window(self.window)?;
        let (shape, base) = mpi.rma().window_part(self.window, rank)?;
        // SAFETY: it is this rank's part, which nobody touches any more.
        let words = unsafe { std::slice::from_raw_parts(base.unwrap().cast::<u64>(), shape.bytes / 8) };
        let expected = (0..self.length * self.stride)
            .map(|index| if index % self.stride == 0 { 2 * words[0] } else { 0 });
        assert!(words[1..].iter().copied().eq(expected));
        let visits = words[0];
        mpi.free_window(self.window)?;
        drop(self.memory);
        Ok(visits)
    }
}

/// A rank's tickets, with their targets, and how many it has handed out itself.
pub type Tickets = (Vec<(usize, u64)>, u64);

pub fn check_tickets(ranks: &[Tickets]) {
    for (rank, &(_, visits)) in ranks.iter().enumerate() {
        let taken = ranks.iter().flat_map(|(tickets, _)| tickets).filter(|&&(target, _)| target == rank);
        let mut tickets = Vec::from_iter(taken.map(|&(_, ticket)| ticket));
        tickets.sort_unstable();
        assert!(tickets.into_iter().eq(0..visits));
    }
}

#[test]
fn one_sided_updates_run_exactly_once() {
    for_each_seed(200, |seed| {
        let (mut cluster, mut rng) = (Cluster::new(seed, true), fastrand::Rng::with_seed(seed));
        let (ranks, length, stride) =
            (cluster.engines.len(), 1 + random_length(&mut rng) / 16, rng.usize(1..3));
        let targets = Vec::from_iter((0..ranks).map(|_| [(); 3].map(|()| rng.usize(..ranks))));
        check_tickets(&cluster.run(|mpi, rank| {
            let counters = Counters::create(mpi, WORLD, length, stride, seed % 2 == 0)?;
            let visit = |&target: &usize| Ok((target, counters.visit(mpi, target as i32)?));
            let tickets = targets[rank].iter().map(visit).collect::<Result<_>>()?;
            Ok((tickets, counters.free(mpi, rank as i32)?))
        }));
        cluster.finish()
    });
}
