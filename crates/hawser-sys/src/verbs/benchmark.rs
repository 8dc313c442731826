//! What an adapter grants, and what its slow calls cost, for `hawser selftest`. No packet is sent.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Destination, Device, PortAttributes, QueuePair, Queues, Rights};

const DEPTH: usize = 64;
/// No adapter is known to take more.
const MOST_INLINE_BYTES: usize = 1024;
/// Each measurement ends after this long, or this many calls, so that other jobs on the adapter hardly notice.
const LONGEST: Duration = Duration::from_millis(200);
const MOST_CALLS: u32 = 100;

/// The device's own figures, for all processes together.
pub struct Limits {
    pub queue_pairs: u32,
    pub queue_depth: u32,
    pub completions: u32,
    pub shared_receive_queues: u32,
    pub regions: u32,
    pub reads_in_flight: u32,
}

/// The mean time of `call`.
fn time(mut call: impl FnMut() -> io::Result<()>) -> io::Result<Duration> {
    let (began, mut calls) = (Instant::now(), 0);
    while calls == 0 || calls < MOST_CALLS && began.elapsed() < LONGEST {
        call()?;
        calls += 1;
    }
    Ok(began.elapsed() / calls)
}

impl Device {
    pub fn limits(&self) -> Limits {
        let (all, count) = (&self.attributes, |limit: i32| limit.max(0) as u32);
        Limits {
            queue_pairs: count(all.max_qp),
            queue_depth: count(all.max_qp_wr),
            completions: count(all.max_cqe),
            shared_receive_queues: count(all.max_srq),
            regions: count(all.max_mr),
            reads_in_flight: self.max_reads().into(),
        }
    }

    fn pair_maker(self: &Arc<Self>) -> io::Result<impl Fn(usize) -> io::Result<QueuePair>> {
        let queues = Arc::new(Queues::new(Arc::clone(self), 2 * DEPTH, 0)?);
        Ok(move |inline_bytes| QueuePair::new(Arc::clone(&queues), DEPTH, inline_bytes, 1))
    }

    /// The longest message that a send can carry in its request. It cannot be queried, only tried.
    pub fn most_inline_bytes(self: &Arc<Self>) -> io::Result<usize> {
        let (make, mut granted, mut refused) = (self.pair_maker()?, 0, MOST_INLINE_BYTES + 1);
        while refused - granted > 1 {
            let asked = granted.midpoint(refused);
            *(if make(asked)?.max_inline() >= asked { &mut granted } else { &mut refused }) = asked;
        }
        Ok(granted)
    }

    /// To make a queue pair, connect it to itself and destroy it. On iWARP it is not connected.
    pub fn time_queue_pair(self: &Arc<Self>, port: &PortAttributes) -> io::Result<Duration> {
        let make = self.pair_maker()?;
        let gid = port.gids.last().filter(|_| port.ethernet || port.needs_grh);
        time(|| {
            let pair = make(0)?;
            if port.iwarp {
                return pair.prepare_for_receives(1);
            }
            pair.connect(&Destination {
                vector: super::AddressVector {
                    port: port.number,
                    lid: port.lid,
                    global: gid.map(|entry| (entry.index, entry.gid)),
                    service_level: 0,
                    traffic_class: 0,
                },
                partition_index: port.partition_keys.first().map_or(0, |(index, _)| *index),
                mtu_bytes: port.mtu_bytes,
                max_reads: 1,
                queue_pair: pair.number(),
                packet_number: 0,
                retry_timeout: None,
                retry_count: None,
                ece: None,
            })
        })
    }

    /// To register so much memory, which is already in use, and to deregister it.
    pub fn time_registration(self: &Arc<Self>, bytes: usize) -> io::Result<Duration> {
        let mut memory = vec![1u8; bytes];
        // SAFETY: each region is dropped at once, before the memory.
        time(|| unsafe { self.register_buffer(memory.as_mut_ptr(), bytes, Rights::DeviceWrites) }.map(drop))
    }
}
