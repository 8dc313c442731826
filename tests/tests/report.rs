//! `--profile` and `hawser report` on real jobs. The judging of made-up profiles is tested in `hawser-diagnose`.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use hawser_records::profile::RankProfile;
use hawser_tests::{
    Abi, Cluster, Cut, Job, Scratch, Slurm, compile, have, mpirun, prefix, repository, tool, wait_until,
};
use rustix::process::{Signal, kill_process};
use serde_json::Value;

const GROUP: &str = "profiles";
const MPI4PY: &str = "/usr/lib/python3/dist-packages/mpi4py";

/// Each finding's id, and the start of its place.
type Expected = &'static [(&'static str, &'static str)];

/// The argument that plants each cause, the number of hosts, and of ranks on each.
const CAUSES: [(&str, u32, u32, Expected); 8] = [
    ("none", 2, 2, &[]),
    ("work", 2, 2, &[("load-imbalance", "rank 3")]),
    ("host", 2, 2, &[("slow-host", "node1")]),
    ("cores", 1, 2, &[("shared-cores", "ranks 0-1")]),
    ("tiny", 1, 2, &[("tiny-messages", "")]),
    ("files", 2, 1, &[("file-io", "ranks 0-1")]),
    ("failover", 2, 1, &[("link-failover", "node")]),
    // It comes last, since the link stays slow.
    ("path", 2, 1, &[("slow-path", "node")]),
];

fn slow() -> PathBuf {
    compile("profile/slow", Abi::Standard)
}

fn report(folder: &Path) -> Job {
    tool("hawser").arg("report").arg(folder)
}

#[track_caller]
fn json(folder: &Path) -> Value {
    let outcome = report(folder).arg("--json").run();
    let all: Value = serde_json::from_str(&outcome.stdout).expect(&outcome.transcript);
    assert_eq!((outcome.status, &*outcome.stderr), (i32::from(!findings(&all).is_empty()), ""));
    all
}

fn findings(all: &Value) -> Vec<(&str, &str)> {
    let findings = all["findings"].as_array().unwrap().iter();
    findings.map(|one| (one["id"].as_str().unwrap(), one["where"].as_str().unwrap())).collect()
}

/// The ranks' files, as far as they have been written.
fn profiles(folder: &Path) -> Vec<RankProfile> {
    let jobs = fs::read_dir(folder).unwrap().flatten().filter_map(|job| fs::read_dir(job.path()).ok());
    let files =
        jobs.flatten().map(|file| file.unwrap().path()).filter(|file| file.extension().unwrap() == "json");
    let mut all = Vec::from_iter(files.map(|file| RankProfile::parse(&fs::read(file).unwrap()).unwrap()));
    all.sort_by_key(|profile| profile.rank);
    all
}

/// The findings, less a true one that no test has planted: on a busy machine, the kernel does keep ranks from their CPUs.
fn planted<'a>(all: &'a Value, folder: &Path) -> Vec<(&'a str, &'a str)> {
    let was_busy = profiles(folder).iter().any(|rank| rank.run_queue_ns >= rank.elapsed_ns / 5);
    findings(all).into_iter().filter(|(id, _)| !(was_busy && *id == "shared-cores")).collect()
}

fn profiled(ranks: u32, folder: &Scratch) -> Job {
    mpirun(ranks).arg("--profile").arg(folder.path())
}

/// `launch` takes the number of hosts, and of ranks on each.
fn each_cause_is_named_and_nothing_else(cluster: &Cluster, launch: impl Fn(u32, u32) -> Job) {
    let script = repository().join("tests/programs/profile/slow.py");
    let mut programs = vec![vec![slow()]];
    programs.extend(have(GROUP, &[MPI4PY]).then(|| vec!["/usr/bin/python3".into(), script]));
    for (cause, hosts, ranks, expected) in CAUSES {
        if cause == "path" {
            cluster.limit_rate("data0", 20);
        }
        for program in &programs {
            let (scratch, devices) =
                (Scratch::default(), if cause == "failover" { "data0,data1" } else { "data0" });
            let job = launch(hosts, ranks).env("HAWSER_PROFILE", "profile").env("HAWSER_DEVICES", devices);
            let mut job = job.args(program).arg(cause).directory(scratch.path()).deadline(180).start();
            if cause == "failover" {
                job.expect("connected", 1);
                cluster.cut(1, "data0", Cut::Silent);
                assert!(wait_until(Duration::from_secs(60), || job.stderr().contains("moved to data1")));
                cluster.heal(1, "data0");
                scratch.file("stop", "");
            }
            job.wait_for_all().succeeded();
            let folder = scratch.path().join("profile");
            let all = json(&folder);
            let found = if cause == "cores" { findings(&all) } else { planted(&all, &folder) };
            let agree = |(found, expected): (&(&str, &str), &(&str, &str))| {
                found.0 == expected.0 && found.1.starts_with(expected.1)
            };
            assert!(
                found.len() == expected.len() && found.iter().zip(expected).all(agree),
                "{program:?} {cause}: {all:#}"
            );
        }
    }
}

#[test]
fn each_cause_is_named_and_nothing_else_under_mpirun() {
    let Some(cluster) = Cluster::new(GROUP, 2) else { return };
    each_cause_is_named_and_nothing_else(&cluster, |hosts, ranks| {
        cluster.mpirun(ranks).args(["-n", &(hosts * ranks).to_string()])
    });
}

#[test]
fn each_cause_is_named_and_nothing_else_under_srun() {
    let Some(slurm) = Slurm::start(GROUP, 2) else { return };
    each_cause_is_named_and_nothing_else(&slurm.cluster, |hosts, ranks| {
        slurm.shell(&format!("srun --mpi=pmi2 -N {hosts} --ntasks-per-node {ranks} \"$@\""))
    });
}

#[test]
fn a_chain_of_waits_is_followed_to_its_source_and_sites_have_their_lines() {
    let source = fs::read_to_string(repository().join("tests/programs/profile/slow.c")).unwrap();
    for (ranks, cause, chain, call) in [
        (4, "chain", "rank 0 waits for rank 1, which waits for rank 2, which waits for rank 3", "MPI_Wait"),
        (2, "polling", "rank 0 waits for rank 1\n", "MPI_Test"),
    ] {
        let folder = Scratch::default();
        profiled(ranks, &folder).arg(slow()).arg(cause).run().healthy();
        let text = report(folder.path()).run().stdout;
        assert!(text.starts_with(&format!("warning: load-imbalance at rank {}\n", ranks - 1)), "{text}");
        let line = 1 + source.lines().position(|line| line.contains(&format!("{call}("))).unwrap();
        let top = text.lines().skip_while(|line| !line.starts_with("share")).nth(1).unwrap();
        assert!(
            text.contains(chain) && top.contains(call) && top.ends_with(&format!("slow.c:{line} in slow")),
            "{text}"
        );
    }
}

#[test]
fn calls_and_bytes_are_exact_on_every_abi_and_a_longer_run_takes_no_more_room() {
    for (abi, rounds) in Abi::available().into_iter().map(|abi| (abi, 10)).chain([(Abi::Standard, 5000)]) {
        let folder = Scratch::default();
        let job = profiled(2, &folder).args(["--profile-trace", "20"]).arg(compile("profile/slow", abi));
        job.args(["count", &rounds.to_string()]).run().healthy();
        let profiles = profiles(folder.path());
        assert_eq!(profiles.len(), 2);
        for profile in profiles {
            let sites =
                Vec::from_iter(profile.sites.iter().map(|site| (&*site.call, site.calls, site.bytes)));
            assert_eq!(sites, [("MPI_Sendrecv", rounds, 24 * rounds), ("MPI_Finalize", 1, 0)]);
            let peer = profile.peers.iter().find(|peer| peer.rank == Some(1 - profile.rank)).unwrap();
            assert_eq!((peer.messages, peer.bytes, profile.is_complete), (rounds, 24 * rounds, true));
            assert_eq!(profile.trace.len() as u64, rounds.min(20));
        }
    }
}

#[test]
fn a_fortran_programs_sites_are_its_own_lines() {
    if !have(GROUP, &["gfortran"]) {
        return;
    }
    let folder = Scratch::default();
    let source = "program two\nuse mpi\ninteger :: e, i\ncall MPI_Init(e)\ndo i = 1, 30\n\
        call MPI_Barrier(MPI_COMM_WORLD, e)\nif (i > 10) call MPI_Barrier(MPI_COMM_WORLD, e)\nend do\n\
        call MPI_Finalize(e)\nend\n";
    let compiler = tool("mpifort").args(["-g", "-o", "two"]).arg(folder.file("two.f90", source));
    compiler.directory(folder.path()).deadline(180).run().healthy();
    profiled(2, &folder).arg(folder.path().join("two")).run().healthy();
    let all = json(folder.path());
    for (line, calls) in [("two.f90:6 in two", 60), ("two.f90:7 in two", 40)] {
        let is_it = |site: &Value| site["place"].as_str().unwrap().ends_with(line) && site["calls"] == calls;
        assert!(all["sites"].as_array().unwrap().iter().any(is_it), "{all:#}");
    }
}

#[test]
fn a_job_whose_every_process_is_killed_leaves_a_profile() {
    let folder = Scratch::default();
    let mut job = profiled(2, &folder).arg(slow()).arg("endless").start();
    let has_run = |profile: &&RankProfile| profile.elapsed_ns > 700_000_000;
    assert!(
        wait_until(Duration::from_secs(60), || profiles(folder.path()).iter().filter(has_run).count() == 2)
    );
    job.processes().into_iter().for_each(|process| _ = kill_process(process, Signal::KILL));
    job.wait_for_all();
    let all = json(folder.path());
    assert_eq!(planted(&all, folder.path()), [("load-imbalance", "rank 1")]);
    assert!(all["notes"][0].as_str().unwrap().starts_with("The job did not finish"), "{all:#}");
}

#[test]
fn nobody_is_accused_in_even_runs_of_lammps_and_hpcc() {
    let (melt, input) =
        ("/usr/share/lammps/examples/melt/in.melt", "/usr/share/doc/hpcc/examples/_hpccinf.txt");
    if !have(GROUP, &["lmp", "hpcc", melt, input]) {
        return;
    }
    for (ranks, command) in [(2, &["lmp", "-in", melt][..]), (4, &["hpcc"])] {
        let folder = Scratch::default();
        folder.file("hpccinf.txt", fs::read(input).unwrap());
        profiled(ranks, &folder).args(command).directory(folder.path()).deadline(600).run().healthy();
        let all = json(folder.path());
        assert_eq!(planted(&all, folder.path()), [], "{all:#}");
        assert!(all["sites"].as_array().unwrap().len() > 5, "{all:#}");
    }
}

#[test]
fn the_latest_job_is_reported_and_a_rebuilt_program_gets_no_lines() {
    let folder = Scratch::default();
    let program = folder.path().join("slow");
    Job::new("cp").arg(slow()).arg(&program).run().healthy();
    for rounds in ["1", "7"] {
        profiled(2, &folder).arg(&program).args(["count", rounds]).run().healthy();
    }
    let all = json(folder.path());
    assert!(all["notes"][0].as_str().unwrap().starts_with("This is the latest of 2 jobs"), "{all:#}");
    assert!(all["sites"].as_array().unwrap().iter().any(|site| site["calls"] == 14), "{all:#}");
    Job::new("touch").args(["-d", "1 hour ago"]).arg(&program).run().healthy();
    let outcome = report(folder.path()).run();
    assert!(outcome.stderr.contains("has changed since the run") && !outcome.stdout.contains("slow.c"));
}

#[test]
fn what_cannot_be_done_is_named() {
    let folder = Scratch::default();
    let under_a_file = folder.file("file", "").join("profile");
    let job = mpirun(2).arg("--profile").arg(under_a_file).arg(slow()).arg("none");
    job.run().failed(16, &["cannot write a profile", "HAWSER_PROFILE", "Not a directory"]);
    profiled(1, &folder).args(["--profile-trace", "all", "true"]).run().failed(1, &["HAWSER_PROFILE_TRACE"]);
    report(folder.path()).run().failed(2, &["holds no profile"]);
    report("/absent".as_ref()).run().failed(2, &["/absent", "No such file"]);
    profiled(2, &folder).arg(slow()).args(["count", "1"]).run().healthy();
    report(folder.path()).args(["--trace", "/absent/trace"]).run().failed(2, &["--profile-trace"]);
    report(folder.path()).args(["--html", "/absent/page"]).run().failed(2, &["cannot write /absent/page"]);
    folder.file("0.json", r#"{"version": 99}"#);
    report(folder.path()).run().failed(2, &["0.json", "version 99", "later Hawser"]);
}

/// Runs a script of `browse.py`'s, which leaves its pictures in `build/tests`.
fn browse(arguments: &[&Path]) -> String {
    let job = Job::new(prefix().join("../browser/bin/python"))
        .arg(repository().join("tests/programs/profile/browse.py"));
    job.args(arguments).directory(repository().join("build/tests")).deadline(300).run().succeeded().into()
}

#[test]
#[ignore = "make browser runs it, with Chromium"]
fn the_page_loads_in_chromium_wide_and_narrow_with_names_as_text() {
    const HOSTILE: &str = "<img src=x onerror=alert(1)>";
    let folder = Scratch::default();
    profiled(4, &folder).arg(slow()).arg("chain").run().healthy();
    let seeds = profiles(folder.path());
    for (name, ranks) in [("small", 4), ("large", 10_000), ("hostile", 4)] {
        let copy = Scratch::default();
        for rank in 0..ranks {
            // The real job's last rank is the late one, and here the middle one.
            let is_late = rank == if ranks == 4 { 3 } else { ranks / 2 };
            let seed = &seeds[if is_late { 3 } else { rank as usize % 3 }];
            let mut profile =
                RankProfile { rank, ranks, host: format!("node{}", rank / 128), ..seed.clone() };
            let moved = |peer: u32| (rank + ranks + peer - seed.rank) % ranks;
            profile.peers.iter_mut().for_each(|peer| peer.rank = peer.rank.map(moved));
            if name != "small" && rank == 0 {
                let time = std::time::UNIX_EPOCH + Duration::from_nanos(seed.start_ns + seed.elapsed_ns / 3);
                let (host, far_host) = ("node0".into(), if ranks == 4 { HOSTILE } else { "node9" }.into());
                profile.events.push(hawser_records::event::LinkEvent {
                    time: hawser_records::event::stamp(time),
                    event: hawser_records::event::Change::FailedOver,
                    port: "mlx5_0:1".into(),
                    moved_to: "mlx5_1:1".into(),
                    cause: "port is down".into(),
                    host,
                    far_host,
                    ..Default::default()
                });
            }
            if name == "hostile" {
                (profile.host, profile.program, profile.sites[0].call) =
                    (HOSTILE.into(), HOSTILE.into(), HOSTILE.into());
            }
            profile
                .write(
                    &mut fs::File::create(copy.path().join(format!("{rank}.json")))
                        .map(std::io::BufWriter::new)
                        .unwrap(),
                )
                .unwrap();
        }
        let page = copy.path().join(format!("{name}.html"));
        assert_eq!(report(copy.path()).arg("--html").arg(&page).run().status, 1);
        let text = browse(&["page".as_ref(), &page]);
        let late = if ranks == 4 { "load-imbalance at rank 3" } else { "load-imbalance at rank 5000" };
        for words in [late, "Time by rank", "Who sends to whom", "Link events", "slow.c:"] {
            assert!(text.contains(words), "{words:?} is not in {text}");
        }
        assert_eq!(text.contains(HOSTILE), name == "hostile");
    }
}

#[test]
#[ignore = "make browser runs it, with Chromium and Perfetto's own parser"]
fn perfetto_reads_the_trace() {
    let folder = Scratch::default();
    profiled(2, &folder).args(["--profile-trace", "50"]).arg(slow()).args(["count", "80"]).run().healthy();
    let trace = folder.path().join("trace.json");
    assert!(report(folder.path()).arg("--trace").arg(&trace).run().status < 2);
    let host = &profiles(folder.path())[0].host;
    let expected =
        format!("rank 0 on {host}: 50 MPI_Sendrecv\nrank 1 on {host}: 50 MPI_Sendrecv\n0 errors\n");
    assert_eq!(browse(&["trace".as_ref(), &trace]), expected);
}
