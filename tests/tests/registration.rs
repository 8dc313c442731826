//! How host and GPU memory is registered, by the counters of the model fabric. It cannot show pinning: `lab.rs` does.

use hawser_tests::{Abi, Job, Model, Outcome, Scratch, TestDriver, cannot_run, compile, compile_with};

const GROUP: &str = "registration on the model fabric";
const USUAL_MEMLOCK: [&str; 2] = ["--memlock", "8192"];

fn one_rail(options: &[&str]) -> Option<Model> {
    Model::new(GROUP, 2, "mlx5-ib", &[&["--rails", "1"], options].concat())
}

fn blocks(job: Job, arguments: &str) -> Outcome {
    job.arg(compile("engine/blocks", Abi::Standard)).args(arguments.split(' ')).run()
}

/// One of node0's counters, as the program has printed them after its `first` or its `last` pass.
fn count(outcome: &Outcome, when: &str, name: &str) -> u64 {
    let start = format!("{when} node0 mlx5_0:1 {name} ");
    let value = outcome.stdout.lines().find_map(|line| line.strip_prefix(&start));
    value.expect(&outcome.transcript).parse().unwrap()
}

#[test]
fn thousands_of_blocks_are_registered_in_their_first_pass_only_and_end_as_few_regions() {
    let Some(model) = one_rail(&[]) else { return };
    let outcome = blocks(model.mpirun(1), "1000 64 3");
    outcome.healthy();
    let last = |name| count(&outcome, "last", name);
    assert_eq!(last("registrations"), count(&outcome, "first", "registrations"));
    assert!(
        last("reads") >= 3000 && last("registrations") - last("deregistrations") <= 30,
        "{}",
        outcome.transcript
    );
    assert!(last("registered_bytes") < 8 * (2000 << 16), "{}", outcome.transcript);
}

#[test]
fn only_the_buffers_of_transfers_are_relaxed_and_a_window_that_cannot_be_locked_leaves_them_registered() {
    for options in [&[][..], &USUAL_MEMLOCK] {
        let Some(model) = one_rail(options) else { return };
        let outcome = blocks(model.mpirun(1), "1 256 2 window");
        outcome.succeeded();
        assert_eq!(["first", "last"].map(|when| count(&outcome, when, "relaxed_registrations")), [2, 2]);
        assert!(count(&outcome, "first", "registrations") > 2, "the rail's own memory is strictly ordered");
    }
}

#[test]
fn on_an_old_kernel_a_window_takes_no_stack_or_heap_from_a_forked_child() {
    let Some(model) = one_rail(&["--old-kernel"]) else { return };
    let outcome = model.mpirun(1).arg(compile("engine/fork_with_window", Abi::Standard)).run();
    assert_eq!(outcome.healthy(), "passed\n");
    assert!(model.counts().total("doorbells") > 40);
}

#[test]
fn the_usual_memlock_is_told_of_only_once_it_costs_something() {
    let Some(model) = one_rail(&USUAL_MEMLOCK) else { return };
    blocks(model.mpirun(1), "4 256 20").healthy();
    for (arguments, cost) in [("1 9000 2", "so some are copied"), ("1 2200 40", "registered again and again")]
    {
        let outcome = blocks(model.mpirun(1), arguments);
        outcome.succeeded();
        let [line] = outcome.stderr.lines().collect::<Vec<_>>()[..] else { panic!("{}", outcome.stderr) };
        assert!(line.contains("memlock limit of 8192 KiB") && line.contains(cost), "{line}");
    }
}

#[test]
fn kept_registrations_make_way_for_queue_pairs() {
    let Some(model) = one_rail(&USUAL_MEMLOCK) else { return };
    let mpirun = model.on(0, hawser_tests::prefix().join("bin/mpirun"));
    let job = mpirun.args(["--oversubscribe", "-H", "node0:1,node1:48", "-x", "HAWSER_REPORT=1"]);
    let outcome = blocks(job.deadline(120), "1 2000 1 crowd");
    outcome.succeeded();
    assert!(!outcome.stderr.contains("tcp") && !outcome.stderr.contains("memlock"), "{}", outcome.stderr);
    assert!(model.counts().of_host(0, "pairs_created") >= 48);
}

#[test]
fn memory_from_mpi_is_registered_once_for_as_long_as_it_lives() {
    // A short block is kept when it is freed, and a long one goes back to the kernel.
    for (arguments, expected) in [("1 2000 4 renew", [2, 2]), ("1 33000 3 renew", [2, 6])] {
        let Some(model) = one_rail(&[]) else { return };
        // Only a rank with a neighbour has an arena.
        let outcome = blocks(model.mpirun(2).args(["--map-by", "node"]), arguments);
        outcome.healthy();
        assert_eq!(["first", "last"].map(|when| count(&outcome, when, "relaxed_registrations")), expected);
    }
}

#[test]
fn much_freed_memory_is_deregistered_while_the_program_is_outside_mpi() {
    let Some(model) = one_rail(&[]) else { return };
    blocks(model.mpirun(1), "1 135000 1 free").healthy();
}

/// How many bytes rank 0 has staged. The program itself checks that freed allocations are let go.
fn staged_on(model: &Model, driver: TestDriver, more: &[&str]) -> u64 {
    let (scratch, program) = (Scratch::default(), compile_with("gpu/registered", Abi::Standard, &["-ldl"]));
    let outcome = model.mpirun(1).arg(program).arg(driver.build(scratch.path())).args(more).run();
    outcome.healthy().lines().find_map(|line| line.strip_prefix("staged ")).unwrap().parse().unwrap()
}

fn kernel_lends_rocm_dma_bufs() -> bool {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let lacks = std::fs::read_to_string(format!("/boot/config-{release}")).is_ok_and(|config| {
        ["PCI_P2PDMA", "DMABUF_MOVE_NOTIFY"].iter().any(|name| config.contains(&format!("{name} is not set")))
    });
    if lacks {
        cannot_run("ROCm's dma-buf", "this kernel is built without it");
    }
    !lacks
}

#[test]
fn each_gpu_allocation_is_registered_once_by_dma_buf_or_else_by_peer_memory_and_needs_no_userfaultfd() {
    use TestDriver::*;
    let rocm = kernel_lends_rocm_dma_bufs().then_some((Rocm6, "dmabuf", 6));
    for (driver, way, by_dma_buf) in
        [(Cuda, "both", 6), (Cuda, "peermem", 0), (Rocm5, "both", 0)].into_iter().chain(rocm)
    {
        let Some(model) = one_rail(&["--gpu-memory", way]) else { return };
        assert_eq!(staged_on(&model, driver, &["no-userfaultfd"]), 0, "{driver:?} {way}");
        let found = ["gpu_registrations", "dmabuf_registrations"].map(|name| model.counts().of_host(0, name));
        assert_eq!(found, [6, by_dma_buf], "{driver:?} {way}");
    }
}

#[test]
fn a_gpu_allocation_that_is_refused_is_staged_and_the_others_are_not() {
    const REFUSED_BYTES: u64 = 3 << 20;
    let Some(model) = one_rail(&["--gpu-memory", "peermem", "--refuse-gpu", &REFUSED_BYTES.to_string()])
    else {
        return;
    };
    // Three times each way, less its guard.
    assert_eq!(staged_on(&model, TestDriver::Cuda, &[]), 6 * (REFUSED_BYTES - 4));
    let counts = model.counts();
    assert_eq!(counts.of_host(0, "gpu_registrations"), 4);
    // Two for dma-buf, which is not asked for again, and for each of the two allocations its whole and a half.
    assert!(counts.of_host(0, "refused_registrations") <= 6, "{counts:?}");
}
