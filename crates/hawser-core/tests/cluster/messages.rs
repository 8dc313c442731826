//! Point-to-point messages.

use hawser_core::{Mode, Pattern, Source};
use hawser_net::sim::for_each_seed;

use super::*;

#[test]
fn messages_match_in_order_and_arrive_whole() {
    for_each_seed(1000, |seed| {
        let (mut cluster, mut rng) = (Cluster::new(seed, true), fastrand::Rng::with_seed(seed));
        let (mut sends, mut receives, mut unposted, mut sent) =
            (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        // Most schedules are short, so that a hundred thousand of them take minutes.
        let (ranks, messages) = (cluster.engines.len(), if seed % 17 == 0 { 80 } else { 12 });
        for tag in 0..messages {
            let (from, to, length) = (rng.usize(..ranks), rng.usize(..ranks), random_length(&mut rng));
            sent.push(random_bytes(&mut rng, length));
            unposted.push((from, to, length));
            // Some receives are posted before their message is sent, and some long after.
            if rng.u8(..8) == 0 || tag == messages - 1 {
                for (from, rank, length) in unposted.drain(..) {
                    let into = cluster.buffer(vec![0; length]);
                    let pattern = Pattern { comm: WORLD, source: Source::Rank(from as i32), tag: None };
                    let request = cluster.engines[rank].p2p().start_receive(pattern, into.clone()).unwrap();
                    receives.push(Pending { rank, request, buffers: vec![into] });
                }
            }
            let data = cluster.buffer(sent[tag as usize].clone());
            let mode = if rng.u8(..5) == 0 { Mode::Synchronous } else { Mode::Standard };
            let request = cluster.engines[from]
                .p2p()
                .start_send(WORLD, Some(to as i32), tag, data.clone(), mode)
                .unwrap();
            sends.push(Pending { rank: from, request, buffers: vec![data] });
            (0..rng.u8(..6)).for_each(|_| _ = cluster.step());
        }
        receives.append(&mut sends);
        for (((completion, received), sent), tag) in cluster.wait_all(&receives).iter().zip(&sent).zip(0..) {
            assert_eq!((completion.status.tag, completion.status.bytes), (Some(tag), sent.len()));
            assert!(received == sent, "message {tag} was damaged");
        }
        cluster.finish()
    });
}
