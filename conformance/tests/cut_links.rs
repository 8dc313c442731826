//! Debian's Quantum ESPRESSO and GROMACS print their usual figures on 4 hosts of 8 ranks, while links are cut.
//!
//! The hosts are network namespaces with two rails. The figures are those of one rank on Debian's Open MPI.

use std::fs;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::Duration;

use hawser_tests::{Cluster, Cut, NETWORKS, Scratch, have, mpirun};

const GROUP: &str = "applications while links are cut";
const HOSTS: usize = 4;
const RANKS_PER_HOST: u32 = 8;
const RAILS: [&str; 2] = [NETWORKS[1], NETWORKS[2]];
const LINKS: usize = HOSTS * RAILS.len();
/// Long enough for a silent cut to be noticed.
const OUTAGE: Duration = Duration::from_secs(3);
const RESPITE: Duration = Duration::from_secs(1);

/// Cuts one link after another until `stop` loses its sender, and counts the cuts that have ended.
fn keep_cutting(cluster: &Cluster, stop: Receiver<()>, cuts: &AtomicUsize) {
    let goes_on_for = |time| stop.recv_timeout(time) == Err(RecvTimeoutError::Timeout);
    for cut in (0..).take_while(|_| goes_on_for(RESPITE)) {
        // One round reaches every link, and the next cuts each in the other way.
        let (host, rail) = (cut % HOSTS, RAILS[(cut + cut / HOSTS) % 2]);
        cluster.cut(host, rail, [Cut::Down, Cut::Silent][(cut / 2 + cut / LINKS) % 2]);
        // Relaxed: nothing else is passed with the count.
        cuts.fetch_add(goes_on_for(OUTAGE).into(), Ordering::Relaxed);
        cluster.heal(host, rail);
    }
}

/// Runs `command` as often as it takes for every link to be cut, and gives `check` what it prints each time.
fn run_while_cutting(cluster: &Cluster, scratch: &Scratch, command: &[&str], check: impl Fn(&str)) {
    let settings = ["HAWSER_REPORT=1", "OMP_NUM_THREADS=1", "OPENBLAS_NUM_THREADS=1", "GMX_MAXBACKUP=-1"];
    let (cuts, mut notices, mut runs) = (&AtomicUsize::new(0), String::new(), 0);
    std::thread::scope(|scope| {
        let (_cutting, stop) = channel();
        let cutter = scope.spawn(move || keep_cutting(cluster, stop, cuts));
        while cuts.load(Ordering::Relaxed) < LINKS && !cutter.is_finished() {
            let job = cluster.mpirun(RANKS_PER_HOST).args(["--mca", "btl_tcp_if_include", &RAILS.join(",")]);
            let job = job.args(settings.iter().flat_map(|setting| ["-x", setting])).args(command);
            let outcome = job.directory(scratch.path()).deadline(900).run();
            check(outcome.succeeded());
            notices += &outcome.stderr;
            runs += 1;
        }
    });
    let moves = RAILS.map(|rail| format!("traffic moved to {rail} (TCP). Nothing was lost"));
    assert!(moves.iter().all(|words| notices.contains(words)), "{notices}");
    println!("{}: runs {runs}, cuts {cuts:?}", command[0]);
}

#[test]
#[ignore = "takes minutes: `make conformance` runs it"]
fn quantum_espresso_finds_the_known_energy_of_eight_silicon_atoms() {
    const PSEUDOPOTENTIALS: &str = "/usr/share/espresso/pseudo";
    let cluster = have(GROUP, &["pw.x", PSEUDOPOTENTIALS]).then(|| Cluster::new(GROUP, HOSTS));
    let Some(cluster) = cluster.flatten() else { return };
    let scratch = Scratch::default();
    scratch.file("si.in", include_str!("../inputs/silicon.in"));
    // With no pools, each FFT is an all-to-all among all the ranks.
    run_while_cutting(&cluster, &scratch, &["pw.x", "-npool", "1", "-in", "si.in"], |printed| {
        let words = Vec::from_iter(printed.split_whitespace()).join(" ");
        for expected in
            ["running on 32 processors", "distributed on 4 nodes", "! total energy = -63.33070553 Ry"]
        {
            assert!(words.contains(expected), "{expected:?} is not in {printed}");
        }
    });
}

#[test]
#[ignore = "takes minutes: `make conformance` runs it"]
fn gromacs_finds_the_known_potentials_of_water() {
    const WATER: &str = "/usr/share/gromacs/top/spc216.gro";
    let cluster = have(GROUP, &["gmx_mpi_d", WATER]).then(|| Cluster::new(GROUP, HOSTS));
    let Some(cluster) = cluster.flatten() else { return };
    let scratch = Scratch::default();
    scratch.file("topol.top", include_str!("../inputs/water.top"));
    scratch.file("grompp.mdp", include_str!("../inputs/water.mdp"));
    // Eight boxes make one that 32 ranks can divide.
    for tool in [&["genconf", "-f", WATER, "-nbox", "2", "2", "2", "-o", "conf.gro"][..], &["grompp"]] {
        mpirun(1).arg("gmx_mpi_d").args(tool).directory(scratch.path()).run().succeeded();
    }
    // Tuning would change the cut-off and the grid, and with them the figures.
    let command = ["gmx_mpi_d", "mdrun", "-ntomp", "1", "-npme", "8", "-notunepme"];
    run_while_cutting(&cluster, &scratch, &command, |_| {
        let log = fs::read_to_string(scratch.path().join("md.log")).unwrap();
        // The columns are 15 wide, with each figure under its name. The last table has averages.
        let potentials =
            Vec::from_iter(log.lines().zip(log.lines().skip(1)).filter_map(|(names, figures)| {
                let end = names.find("  Potential")? + "  Potential".len();
                Some(figures[end - 15..end].trim())
            }));
        assert!(
            log.contains("Using 32 MPI processes")
                && potentials.starts_with(&["-7.87477e+04", "-8.60361e+04", "-8.63538e+04"]),
            "{log}"
        );
    });
}
