//! Buffers in GPU memory: on a test driver of each vendor, and on the real driver if this machine has a GPU.

use std::fs;
use std::path::{Path, PathBuf};

use hawser_tests::{
    Abi, Cluster, Cut, Job, Outcome, Scratch, TestDriver, compile_with, mpirun, prefix, repository, tool,
};

const VENDORS: [TestDriver; 2] = [TestDriver::Cuda, TestDriver::Rocm6];
/// The bytes of one message of `traffic`.
const MESSAGE: u64 = 4 << 20;
const ROUNDS: u64 = 3;

fn program(name: &str, abi: Abi) -> PathBuf {
    compile_with(&format!("gpu/{name}"), abi, &["-Wno-deprecated-declarations", "-ldl"])
}

fn every_driver(scratch: &Scratch) -> Vec<PathBuf> {
    let real = [("/dev/nvidia0", "libcuda.so.1"), ("/dev/kfd", "/opt/rocm/lib/libamdhip64.so")];
    let real = real.into_iter().filter(|(device, _)| Path::new(device).exists()).map(|(_, name)| name.into());
    VENDORS.iter().map(|vendor| vendor.build(scratch.path())).chain(real).collect()
}

#[track_caller]
fn passes(job: Job, scratch: &Scratch) {
    let outcome = job.directory(scratch.path()).deadline(180).run();
    assert_eq!(outcome.healthy(), "passed\n", "{}", outcome.transcript);
}

fn passes_everywhere(name: &str) {
    let scratch = Scratch::default();
    for driver in every_driver(&scratch) {
        for (ranks, transports) in [(1, "shm"), (3, "shm"), (2, "tcp")] {
            let job = mpirun(ranks).env("HAWSER_TRANSPORTS", transports);
            passes(job.arg(program(name, Abi::Standard)).arg(&driver), &scratch);
        }
        println!("{name} passed on {driver:?}");
    }
}

#[test]
fn messages_arrive_whatever_their_mode_layout_and_memory() {
    passes_everywhere("messages");
}

#[test]
fn collectives_move_and_reduce_gpu_memory() {
    passes_everywhere("collectives");
}

#[test]
fn windows_and_origins_may_be_in_gpu_memory() {
    passes_everywhere("windows");
}

#[test]
fn files_are_read_and_written_from_gpu_memory() {
    passes_everywhere("files");
}

#[test]
fn the_peers_binaries_and_rocm_5_work_too() {
    let scratch = Scratch::default();
    for (abi, driver) in [(Abi::OpenMpi, TestDriver::Cuda), (Abi::Mpich, TestDriver::Rocm5)] {
        if abi.is_available() {
            passes(mpirun(2).arg(program("messages", abi)).arg(driver.build(scratch.path())), &scratch);
        }
    }
}

/// The number after `label` at the start of a line, or 0 if there is no such line.
fn figure(text: &str, label: &str) -> u64 {
    let rest = text.lines().find_map(|line| line.strip_prefix(label));
    rest.map_or(0, |rest| rest.split_whitespace().next().unwrap().parse().unwrap())
}

fn traffic(driver: &Path, variable: &str, value: &str) -> Outcome {
    let job = mpirun(2).env("HAWSER_REPORT", "1").env(variable, value).arg(program("traffic", Abi::Standard));
    job.arg(driver).arg(ROUNDS.to_string()).run()
}

#[test]
fn neighbours_copy_from_gpu_to_gpu_through_a_handle_that_is_opened_once() {
    let scratch = Scratch::default();
    for vendor in VENDORS.into_iter().chain([TestDriver::Rocm5]) {
        let outcome = traffic(&vendor.build(scratch.path()), "HAWSER_TRANSPORTS", "shm");
        assert_eq!(
            ["staged", "copies", "opens"].map(|label| figure(outcome.succeeded(), label)),
            [0, ROUNDS, 1]
        );
        assert_eq!(
            figure(&outcome.stderr, "hawser:   gpu-ipc:"),
            2 * ROUNDS * MESSAGE,
            "{}",
            outcome.transcript
        );
    }
}

#[test]
fn otherwise_each_byte_is_staged_once_in_long_copies_that_overlap() {
    let scratch = Scratch::default();
    for driver in VENDORS.map(|vendor| vendor.build(scratch.path())) {
        for (variable, value, opens) in
            [("HAWSER_GPU_IPC", "0", 0), ("TEST_GPU_APART", "1", 1), ("HAWSER_TRANSPORTS", "tcp", 0)]
        {
            let (outcome, bytes) = (traffic(&driver, variable, value), 2 * ROUNDS * MESSAGE);
            let counts = ["staged", "copies", "opens"].map(|label| figure(outcome.succeeded(), label));
            assert_eq!(counts, [bytes, bytes / (256 << 10), opens], "{}", outcome.transcript);
            assert!(figure(&outcome.stdout, "streams") >= 2, "{}", outcome.transcript);
            assert!(!outcome.stderr.contains("gpu-ipc"), "{}", outcome.transcript);
        }
    }
}

#[test]
fn memory_that_hip_did_not_allocate_is_staged_and_never_lent() {
    let scratch = Scratch::default();
    let outcome = traffic(&TestDriver::Rocm6.build(scratch.path()), "TEST_GPU_FOREIGN", "1");
    assert_eq!(figure(outcome.succeeded(), "staged"), 2 * ROUNDS * MESSAGE, "{}", outcome.transcript);
}

#[test]
fn gpu_traffic_outlives_a_cut_of_each_link() {
    let scratch = Scratch::default();
    for (driver, how) in every_driver(&scratch).into_iter().zip([Cut::Silent, Cut::Down].into_iter().cycle())
    {
        let Some(cluster) = Cluster::new("GPU buffers across a link fault", 2) else { return };
        let job = cluster.mpirun(1).args(["--mca", "btl_tcp_if_include", "data0,data1"]);
        let job = job.args(["sh", "-c", "exec \"$0\" \"$1\" 100000 stop 2>&1"]);
        let job = job.arg(program("traffic", Abi::Standard)).arg(driver);
        let mut job = job.directory(scratch.path()).deadline(180).start();
        let goes_on = || job.expect("checked a round", job.stdout().matches("checked a round").count() + 3);
        for link in ["data0", "data1"] {
            goes_on();
            cluster.cut(1, link, how);
            goes_on();
            cluster.heal(1, link);
        }
        let stop = scratch.file("stop", "");
        let outcome = job.wait();
        for words in ["traffic moved to data1 (TCP). Nothing was lost", "passed"] {
            assert!(outcome.succeeded().contains(words), "{words:?} is not in {}", outcome.transcript);
        }
        fs::remove_file(stop).unwrap();
    }
}

#[test]
fn the_test_drivers_memory_does_fault_when_taken_for_the_hosts() {
    let scratch = Scratch::default();
    for vendor in VENDORS {
        let job = mpirun(1).env("HAWSER_GPU", "0").arg(program("messages", Abi::Standard));
        job.arg(vendor.build(scratch.path())).run().failed(139, &["SIGSEGV"]);
    }
}

#[test]
fn a_copy_that_the_driver_refuses_ends_the_job_with_its_reason() {
    let scratch = Scratch::default();
    for (vendor, name) in VENDORS.into_iter().zip(["CUDA", "ROCm"]) {
        let job = mpirun(1).env("TEST_GPU_BROKEN", "1").arg(program("messages", Abi::Standard));
        let words = format!("cannot copy a buffer on {name} device 0: INVALID_VALUE (1)");
        job.arg(vendor.build(scratch.path())).run().failed(1, &[&words]);
    }
}

#[test]
fn every_way_of_asking_follows_the_setting() {
    let gpus = "cuda,cuda:device,cuda:host,cuda:managed,rocm,rocm:device,rocm:host,rocm:managed";
    for abi in Abi::available() {
        let asked = mpirun(1).args(["-memory-alloc-kinds", "cuda:device"]).arg(program("queries", abi)).run();
        assert_eq!(asked.healthy(), format!("1\nmpi,system,{gpus}\ncuda:device\npassed\n"));
        let off = mpirun(1).env("HAWSER_GPU", "0").arg(program("queries", abi)).run();
        assert_eq!(off.healthy(), "0\nmpi,system\nunset\npassed\n");
    }
    let facts = tool("ompi_info").arg("--parsable").run();
    assert!(facts.healthy().contains("mpi_built_with_cuda_support:value:true"));
}

#[test]
fn a_program_without_a_gpu_gets_no_driver_and_can_unload_its_libraries() {
    let scratch = Scratch::default();
    let [driver, _] = VENDORS.map(|vendor| vendor.build(scratch.path()));
    let plugin = scratch.path().join("plugin.so");
    fs::copy(driver, &plugin).unwrap();
    for abi in Abi::available() {
        passes(
            mpirun(2).env("LD_LIBRARY_PATH", scratch.path()).arg(program("plugins", abi)).arg(&plugin),
            &scratch,
        );
    }
}

#[test]
fn a_librarys_constructor_can_wait_for_another_threads_call() {
    let scratch = Scratch::default();
    let (source, library) =
        (repository().join("tests/programs/gpu/constructor.c"), scratch.path().join("library.so"));
    Job::new("cc")
        .args(["-Wall", "-Werror", "-DAS_LIBRARY", "-shared", "-fPIC", "-o"])
        .arg(&library)
        .arg(source)
        .run()
        .healthy();
    passes(mpirun(2).arg(program("constructor", Abi::Standard)).arg(&library), &scratch);
}

#[test]
fn a_late_driver_is_found_even_in_a_tree_that_lacks_the_bookmark() {
    let scratch = Scratch::default();
    let tree = scratch.path().join("tree");
    Job::new("cp").arg("-R").arg(prefix()).arg(&tree).run().healthy();
    fs::remove_file(tree.join("lib/hawser/libhawser-bookmark.so")).unwrap();
    if Abi::OpenMpi.is_available() {
        let job = Job::new(tree.join("bin/mpirun")).args(["--oversubscribe", "-n", "2"]);
        passes(
            job.arg(program("windows", Abi::OpenMpi)).arg(TestDriver::Cuda.build(scratch.path())),
            &scratch,
        );
    }
}
