//! The fast paths stay short. They are judged by instructions and system calls, which noise does not change.

use std::collections::BTreeMap;
use std::fs;

use hawser_tests::{Abi, Job, Scratch, cannot_run, compile, have, mpirun, prefix, repository};

/// The most instructions for one operation on 8 bytes, the caller's loop included: at most a fifth above today's.
const BUDGETS: [(&str, u64); 9] = [
    ("allreduce", 590),
    ("fetch", 295),
    ("irecv", 555),
    ("isend", 270),
    ("match", 4000),
    ("post", 240),
    ("put", 270),
    ("recv", 260),
    ("send", 210),
];

/// The fewest instructions that an operation of each case took, and what the job printed.
fn count(ranks: u32, abi: Abi, arguments: &[&str]) -> (BTreeMap<String, u64>, String) {
    let scratch = Scratch::default();
    let callgrind = ["valgrind", "-q", "--tool=callgrind", "--separate-threads=yes"];
    let job = mpirun(ranks).args(callgrind).arg(compile("engine/counted", abi)).args(arguments);
    let outcome = job.directory(scratch.path()).deadline(300).run();
    let mut counts = BTreeMap::new();
    for dump in fs::read_dir(scratch.path()).unwrap() {
        let dump = fs::read_to_string(dump.unwrap().path()).unwrap();
        let is_main_thread = dump.contains("\nthread: 1\n");
        let field = |name| dump.lines().find_map(|line| line.strip_prefix(name));
        if let Some((case, operations)) =
            field("desc: Trigger: Client Request: ").and_then(|name| name.split_once(' '))
            && is_main_thread
        {
            let each =
                field("totals: ").unwrap().parse::<u64>().unwrap() / operations.parse::<u64>().unwrap();
            counts.entry(case.into()).and_modify(|least: &mut u64| *least = each.min(*least)).or_insert(each);
        }
    }
    (counts, outcome.succeeded().into())
}

#[test]
fn short_calls_keep_to_their_instructions_on_every_abi() {
    if fs::read_to_string(repository().join("build/profile")).unwrap().trim() != "release" {
        return cannot_run("instruction counts", "the staged build is not a release");
    }
    for abi in [Abi::Standard, Abi::OpenMpi, Abi::Mpich]
        .into_iter()
        .filter(|_| have("instruction counts", &["valgrind"]))
    {
        let (counts, _) = count(2, abi, &[]);
        println!("{abi:?}: {counts:?}");
        for (case, budget) in BUDGETS {
            assert!((budget / 2..=budget).contains(&counts[case]), "{case} on {abi:?}: {counts:?}");
        }
    }
}

#[test]
fn ten_times_the_requests_communicators_and_blocks_cost_no_more_each() {
    if have("instruction counts", &["valgrind"]) {
        // Both fill a table that doubles to the same degree.
        let [(few, few_bytes), (many, many_bytes)] = ["1000", "16000"].map(|n| count(1, Abi::Standard, &[n]));
        for case in ["requests", "communicators", "blocks"] {
            assert!(many[case] <= few[case] * 5 / 4, "instructions: {few:?}, then {many:?}");
        }
        // Some of these are trees, whose depth grows by two fifths. A list would cost sixteen times as much.
        for case in ["cancelling", "freeing", "disconnecting", "attributes", "info"] {
            assert!(many[case] <= few[case] * 3 / 2, "instructions: {few:?}, then {many:?}");
        }
        let bytes =
            |text: &str| Vec::from_iter(text.split_whitespace().map(|word| word.parse::<u64>().unwrap()));
        let is_linear = |(few, many): (u64, u64)| (1..=few * 5 / 4).contains(&many);
        let linear = bytes(&few_bytes).into_iter().zip(bytes(&many_bytes)).filter(|&pair| is_linear(pair));
        assert_eq!(linear.count(), 3, "bytes: {few_bytes}, then {many_bytes}");
    }
}

/// These move one element at a time. Counts of instructions miss them, since callgrind runs no AVX-512.
#[test]
#[cfg(target_arch = "x86_64")]
fn no_loop_is_compiled_into_gathers_or_scatters() {
    let library = prefix().join("lib/libmpi_abi.so.1");
    let listing = Job::new("objdump").args(["-d", "--no-show-raw-insn", "--no-addresses"]).arg(library);
    let listing = listing.deadline(180).run();
    let instructions =
        listing.succeeded().lines().filter_map(|line| line.strip_prefix('\t')?.split(' ').next());
    let (slow, others): (Vec<_>, Vec<_>) =
        instructions.partition(|name| name.contains("gather") || name.contains("scatter"));
    assert!(others.contains(&"ret"), "the listing was not understood");
    assert_eq!(slow.first(), None, "and {} in all", slow.len());
}

#[test]
fn over_tcp_a_lone_message_leaves_at_once_a_burst_together_and_acknowledgements_ride_along() {
    let scratch = Scratch::default();
    let job = mpirun(2).env("HAWSER_TRANSPORTS", "tcp").arg(compile("engine/writes", Abi::Standard));
    assert_eq!(job.arg(scratch.path().join("arrived")).deadline(180).run().healthy(), "1\n64\n3\n");
}
