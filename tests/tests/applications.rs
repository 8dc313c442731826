//! Debian's MPI applications, unmodified, print the figures that they print on Open MPI.

use std::fs;
use std::sync::Mutex;

use hawser_tests::{Abi, Outcome, Scratch, compile_with, have, mpirun};

const TRANSPORTS: [&str; 2] = ["shm", "tcp"];

/// Runs `command` in `scratch`, and checks that Hawser alone carried it, over `transport` alone.
fn run(ranks: u32, transport: &str, scratch: &Scratch, command: &[&str]) -> Outcome {
    // Each of these keeps every core busy.
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = ONE_AT_A_TIME.lock();
    let mut job = mpirun(ranks).args(["-x", "LD_DEBUG=libs", "-x", "LD_DEBUG_OUTPUT=loaded"]).args(command);
    if transport != "shm" {
        job = job.env("HAWSER_TRANSPORTS", transport);
    }
    // The last digits depend on the BLAS. The figures are the reference one's, whichever the system prefers.
    let folders =
        ["blas", "lapack"].map(|name| format!("/usr/lib/{}-linux-gnu/{name}", std::env::consts::ARCH));
    let job =
        job.env("HAWSER_REPORT", "1").env("OMP_NUM_THREADS", "1").env("LD_LIBRARY_PATH", folders.join(":"));
    let outcome = job.directory(scratch.path()).deadline(300).run();
    outcome.succeeded();

    let files = fs::read_dir(scratch.path()).unwrap().map(|entry| entry.unwrap().path());
    let logs: String = files
        .filter(|file| file.file_stem().unwrap() == "loaded")
        .map(|log| fs::read_to_string(log).unwrap())
        .collect();
    let loaded: Vec<&str> =
        logs.lines().filter_map(|line| Some(line.split_once("calling init: ")?.1)).collect();
    assert_eq!(loaded.iter().filter(|file| file.ends_with("/libhawser-openmpi.so")).count(), ranks as usize);
    let is_open_mpi = |file: &&&str| {
        file.contains("/libopen-") || file.contains("/libmpi") && !file.contains("/lib/hawser/")
    };
    assert_eq!(loaded.iter().find(is_open_mpi), None);
    let mut algebra = loaded.iter().filter(|file| file.contains("/libblas.") || file.contains("/liblapack."));
    let other = algebra.find(|file| !folders.iter().any(|folder| file.starts_with(folder)));
    assert_eq!(other, None, "install libblas3 and liblapack3");

    let (_, report) = outcome.stderr.split_once("hawser: ").expect("a report");
    assert_eq!(
        TRANSPORTS.map(|name| report.contains(name)),
        TRANSPORTS.map(|name| name == transport),
        "{report}"
    );
    outcome
}

#[test]
fn lammps_melts_to_the_known_energy() {
    const INPUT: &str = "/usr/share/lammps/examples/melt/in.melt";
    if have("LAMMPS", &["lmp", INPUT]) {
        for transport in TRANSPORTS {
            let outcome = run(2, transport, &Scratch::default(), &["lmp", "-in", INPUT, "-log", "none"]);
            let words = outcome.stdout.split_whitespace().collect::<Vec<_>>().join(" ");
            assert!(
                words.contains(" 250 1.6645597 -4.7774327 0 -2.2812174 5.7526089 "),
                "{}",
                outcome.transcript
            );
            assert!(words.contains("on 2 procs for 250 steps"), "{}", outcome.transcript);
        }
    }
}

#[test]
fn hpcc_passes_with_the_known_residuals() {
    const INPUT: &str = "/usr/share/doc/hpcc/examples/_hpccinf.txt";
    if have("HPC Challenge", &["hpcc", INPUT]) {
        for transport in TRANSPORTS {
            let scratch = Scratch::default();
            scratch.file("hpccinf.txt", fs::read(INPUT).unwrap());
            run(4, transport, &scratch, &["hpcc"]);
            let results = fs::read_to_string(scratch.path().join("hpccoutf.txt")).unwrap();
            for figure in [
                "\nSuccess=1\n",
                "\nCommWorldProcs=4\n",
                " 0.0072510 ...... PASSED\n",
                "\nPTRANS_residual=0\n",
                "\nMPIRandomAccess_Errors=0\n",
                "\nMPIFFT_maxErr=1.29948e-15\n",
            ] {
                assert!(results.contains(figure), "over {transport}, {figure:?} is not in {results}");
            }
        }
    }
}

#[test]
fn netpipe_finds_every_message_intact() {
    if have("NetPIPE", &["NPopenmpi"]) {
        for transport in TRANSPORTS {
            let outcome = run(2, transport, &Scratch::default(), &["NPopenmpi", "-i", "-u", "65536"]);
            let passes = (outcome.stdout + &outcome.stderr).matches("Integrity check passed").count();
            assert_eq!(passes, 28, "{}", outcome.transcript);
        }
    }
}

#[test]
fn quantum_espresso_finds_the_known_energy_of_silicon() {
    const PSEUDOPOTENTIALS: &str = "/usr/share/espresso/pseudo";
    if have("Quantum ESPRESSO", &["pw.x", PSEUDOPOTENTIALS]) {
        let input = format!(
            "&control pseudo_dir='{PSEUDOPOTENTIALS}', outdir='./o'\n/\n\
             &system ibrav=2, celldm(1)=10.2, nat=2, ntyp=1, ecutwfc=18\n/\n&electrons conv_thr=1e-10\n/\n\
             ATOMIC_SPECIES\nSi 28.086 Si.pz-vbc.UPF\nATOMIC_POSITIONS alat\nSi 0 0 0\nSi .25 .25 .25\n\
             K_POINTS automatic\n4 4 4 1 1 1\n"
        );
        let scratch = Scratch::default();
        scratch.file("si.in", input);
        let outcome = run(2, "shm", &scratch, &["pw.x", "-in", "si.in"]);
        let words = outcome.stdout.split_whitespace().collect::<Vec<_>>().join(" ");
        assert!(words.contains("! total energy = -15.84452726 Ry"), "{}", outcome.transcript);
    }
}

#[test]
fn scalapack_passes_its_tests_of_lu_factorization() {
    let folder = format!("/usr/lib/{}-linux-gnu/scalapack/openmpi-tests", std::env::consts::ARCH);
    let program = format!("{folder}/xdlu");
    if have("ScaLAPACK", &[&program]) {
        let scratch = Scratch::default();
        scratch.file("LU.dat", fs::read(format!("{folder}/LU.dat")).unwrap());
        let mend = compile_with("engine/pdlacon", Abi::Standard, &["-shared", "-fPIC", "-Wl,--as-needed"]);
        let outcome = run(4, "shm", &scratch, &["-x", &format!("LD_PRELOAD={}", mend.display()), &program]);
        for line in [" 240 tests completed and passed", " 0 tests completed and failed"] {
            assert!(outcome.stdout.contains(line), "{}", outcome.transcript);
        }
    }
}
