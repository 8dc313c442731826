//! One-sided updates.

use std::cell::RefCell;
use std::future::poll_fn;
use std::task::{Context, Poll, Waker};

use hawser_core::{Access, Action, Exposure, LockKind, Shape, TypeId, WinId};
use hawser_data::{BuiltinOp, Constructor, Datatype, Primitive};
use hawser_net::sim::for_each_seed;
use hawser_proto::Result;

use super::*;

/// One rank's one-sided calls, which wait as the runtime's do while the other ranks go on.
struct Origin<'a> {
    cluster: &'a RefCell<Cluster>,
    rank: usize,
    window: WinId,
}

impl Origin<'_> {
    async fn until(&self, mut done: impl FnMut(&mut Engine) -> Result<bool>) {
        let mut look = || done(&mut self.cluster.borrow_mut().engines[self.rank]).unwrap();
        poll_fn(|_| if look() { Poll::Ready(()) } else { Poll::Pending }).await;
    }

    async fn flush(&self, rank: i32, remotely: bool) {
        let ticket =
            self.cluster.borrow_mut().engines[self.rank].start_flush(self.window, Some(rank), remotely);
        let ticket = ticket.unwrap();
        self.until(|engine| ticket.map_or(Ok(true), |ticket| engine.is_flushed(ticket))).await;
    }

    /// Acts on as many words as `words` has, and returns them as they are once the buffer is free.
    async fn access(
        &self,
        (rank, displacement, datatype): (i32, isize, TypeId),
        words: &[u64],
        action: fn(UserBuf) -> Action,
    ) -> Vec<u64> {
        let buffer =
            self.cluster.borrow_mut().buffer(words.iter().flat_map(|word| word.to_ne_bytes()).collect());
        let (window, count, action) = (self.window, words.len(), action(buffer.clone()));
        let access = Access { window, rank, displacement, count, datatype, action, wants_request: false };
        self.until(|engine| Ok(engine.try_access(&access)?.is_some())).await;
        self.flush(rank, false).await;
        let after = words_of(&buffer);
        buffer.write_at(0, &vec![POISON; buffer.len()]);
        after
    }

    /// Takes a ticket from the target's first word. Then it adds one to each of the next `length` words twice: by
    /// an accumulate, and by a get and a put. Returns the ticket.
    async fn visit(&self, rank: i32, length: usize, datatype: TypeId) -> u64 {
        let (window, data) = (self.window, (rank, 1, datatype));
        let add = |operand| Action::Accumulate { op: BuiltinOp::Sum, operand, result: None };
        let fetch_add = |both: UserBuf| Action::Accumulate {
            op: BuiltinOp::Sum,
            operand: both.clone(),
            result: Some(both),
        };
        self.until(|engine| {
            engine
                .open_lock(window, rank, LockKind::Exclusive, true)
                .and(engine.ask_for_lock(window, rank, LockKind::Exclusive))
                .and(Ok(true))
        })
        .await;
        let ticket = self.access((rank, 0, TypeId::of(Primitive::Uint64)), &[1], fetch_add).await[0];
        self.access(data, &vec![1; length], add).await;
        self.flush(rank, true).await;
        let seen = self.access(data, &vec![0; length], Action::Get).await;
        assert!(seen == vec![2 * ticket + 1; length], "an earlier update was lost, repeated or late");
        self.access(data, &vec![2 * ticket + 2; length], Action::Put).await;
        self.until(|engine| engine.close_lock(window, Some(rank)).and(Ok(true))).await;
        self.until(|engine| engine.try_release(window, rank)).await;
        self.flush(rank, true).await;
        ticket
    }
}

fn words_of(buffer: &UserBuf) -> Vec<u64> {
    buffer.to_vec().as_chunks().0.iter().map(|word| u64::from_ne_bytes(*word)).collect()
}

#[test]
fn one_sided_updates_run_exactly_once() {
    const VISITS: usize = 3;
    for_each_seed(200, |seed| {
        let (mut cluster, mut rng) = (Cluster::new(seed, true), fastrand::Rng::with_seed(seed));
        let (ranks, length, stride) =
            (cluster.engines.len(), 1 + random_length(&mut rng) / 16, rng.usize(1..3));
        let shape = Shape { bytes: 8 * (1 + length * stride), unit: 8 };
        let parts = Vec::from_iter((0..ranks).map(|_| cluster.buffer(vec![0; shape.bytes])));
        let duplicate = |(rank, engine): (usize, &mut Engine)| {
            let (comm, request) = engine.start_duplicate(WORLD).unwrap();
            (comm, Pending { rank, request, buffers: Vec::new() })
        };
        let (comms, pending): (Vec<_>, Vec<_>) =
            cluster.engines.iter_mut().enumerate().map(duplicate).unzip();
        cluster.wait_all(&pending);
        let spaced = Constructor::Resized {
            lower_bound: 0,
            extent: 8 * stride as isize,
            inner: Primitive::Uint64.into(),
        };
        let prepare = |(rank, engine): (usize, &mut Engine)| {
            let datatype = engine.add_type(Datatype::new(spaced.clone()).unwrap());
            engine.commit_type(datatype).unwrap();
            // SAFETY: the cluster keeps the memory.
            let exposure = unsafe { Exposure::private(parts[rank].contiguous().unwrap(), ()) };
            (engine.add_window(comms[rank], vec![shape], exposure).unwrap(), datatype)
        };
        let windows = Vec::from_iter(cluster.engines.iter_mut().enumerate().map(prepare));

        let (cluster, tickets) = (RefCell::new(cluster), RefCell::new(vec![Vec::new(); ranks]));
        let program = |rank: usize| {
            let (targets, (window, datatype)) = ([(); VISITS].map(|()| rng.usize(..ranks)), windows[rank]);
            let (origin, tickets) = (Origin { cluster: &cluster, rank, window }, &tickets);
            Box::pin(async move {
                for target in targets {
                    let ticket = origin.visit(target as i32, length, datatype).await;
                    tickets.borrow_mut()[target].push(ticket);
                }
            })
        };
        let mut programs = Vec::from_iter((0..ranks).map(program));
        while !programs.is_empty() {
            programs.retain_mut(|program| {
                program.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending()
            });
            cluster.borrow_mut().step();
        }
        drop(programs);

        let mut cluster = cluster.into_inner();
        for (rank, mut tickets) in tickets.into_inner().into_iter().enumerate() {
            let loans = cluster.engines[rank].start_reclaim(windows[rank].0).unwrap();
            while loans.is_some_and(|ticket| !cluster.engines[rank].is_flushed(ticket).unwrap()) {
                cluster.engines[rank].network().unwrap().request_acks();
                cluster.step();
            }
            let visits = tickets.len() as u64;
            tickets.sort_unstable();
            assert!(tickets.into_iter().eq(0..visits));
            let data = (0..length * stride).map(|index| if index % stride == 0 { 2 * visits } else { 0 });
            assert!(words_of(&parts[rank]).into_iter().eq([visits].into_iter().chain(data)));
            parts[rank].write_at(0, &vec![POISON; shape.bytes]);
        }
        cluster.finish()
    });
}
