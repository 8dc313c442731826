//! Checksums, mostly between two network namespaces whose links change a byte in 1 % of their packets.

use hawser_tests::{Abi, Cluster, Job, Model, Scratch, compile, have, tool};

const GROUP: &str = "links that change bytes";
/// In a packet that starts with a frame: the header's kind, lengths, number, acknowledgement and sums; the envelope; and
/// short data. The last three are within long data.
const OFFSETS: [usize; 14] = [0, 3, 5, 8, 16, 25, 29, 32, 36, 44, 60, 300, 800, 1400];

fn cluster(offsets: &[usize]) -> Option<Cluster> {
    let cluster = have(GROUP, &["nft"]).then(|| Cluster::new(GROUP, 2))??;
    (0..2).for_each(|host| cluster.corrupt(host, "data0", offsets));
    Some(cluster)
}

fn over(cluster: &Cluster, devices: &str) -> Job {
    cluster.mpirun(1).env("HAWSER_DEVICES", devices).env("HAWSER_REPORT", "1").deadline(300)
}

#[test]
fn traffic_over_the_only_link_is_right_and_the_link_is_named_once() {
    let Some(cluster) = cluster(&OFFSETS) else { return };
    let outcome = over(&cluster, "data0").arg(compile("checked", Abi::Standard)).run();
    assert_eq!(outcome.succeeded(), "all is right\n");
    let told = Vec::from_iter(outcome.stderr.lines().filter(|line| line.contains("A checksum caught it")));
    let names = |(near, far)| {
        told[0].contains(&format!("node{near} received damaged data from node{far} over data0 (TCP)."))
    };
    assert!(told.len() == 1 && [(0, 1), (1, 0)].into_iter().any(names), "{}", outcome.transcript);
    assert!(outcome.stderr.contains(" frames arrived damaged"), "{}", outcome.transcript);
    let explained = tool("hawser").args(["explain", "--json", "-"]).input(&outcome.stderr).run();
    assert!(explained.stdout.contains("link-corruption"), "{}", explained.transcript);
}

/// Only data is changed here, since a changed header could as well hang the job.
#[test]
fn without_checksums_the_same_link_delivers_wrong_data() {
    let Some(cluster) = cluster(&[800]) else { return };
    let job = over(&cluster, "data0").env("HAWSER_CHECKSUMS", "off");
    let outcome = job.arg(compile("checked", Abi::Standard)).run();
    assert!(outcome.status == 3 && outcome.stderr.contains("a wrong word"), "{}", outcome.transcript);
}

#[test]
fn a_link_that_keeps_changing_bytes_is_left_for_another() {
    let Some(cluster) = cluster(&[800]) else { return };
    let scratch = Scratch::default();
    let job = over(&cluster, "data0,data1").args(["sh", "-c", "exec \"$0\" 300 stop 2>&1"]);
    let mut job = job.arg(compile("soak", Abi::Standard)).directory(scratch.path()).start();
    job.expect("over data0 (TCP) (it changes bytes); traffic moved to data1 (TCP)", 1);
    scratch.file("stop", "");
    let outcome = job.wait();
    assert!(outcome.succeeded().contains("the job outlived"), "{}", outcome.transcript);
}

#[test]
fn checksums_on_sound_rdma_connections_find_nothing_and_send_nothing_twice() {
    let Some(model) = Model::new(GROUP, 2, "mlx5-ib", &[]) else { return };
    let job = model.mpirun(1).env("HAWSER_CHECKSUMS", "all").env("HAWSER_REPORT", "1").deadline(300);
    let outcome = job.arg(compile("checked", Abi::Standard)).run();
    assert_eq!(outcome.succeeded(), "all is right\n");
    assert!(!outcome.stderr.contains("damaged"), "{}", outcome.transcript);
    // What is read with a wrong sum is sent again, which would add 4 MiB to the 8 that the program moves.
    let sent = outcome
        .stderr
        .lines()
        .filter_map(|line| line.strip_prefix("hawser:   rdma ")?.split(' ').nth(1)?.parse::<u64>().ok());
    assert!((7 << 20..10 << 20).contains(&sent.sum::<u64>()), "{}", outcome.transcript);
}
