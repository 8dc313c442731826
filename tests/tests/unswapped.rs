//! Programs that stay on their own MPI: they run as one job, or not at all, and never as many jobs of one rank.

use std::path::{Path, PathBuf};

use hawser_tests::{
    Abi, Cluster, Job, Outcome, Scratch, compile, compile_with, have, mpirun, prefix, repository,
};

const GROUP: &str = "programs that stay on their own MPI";

fn library_of(program: &Path, name: &str) -> PathBuf {
    let listing = Job::new("ldd").arg(program).run();
    listing.healthy().split_whitespace().find(|word| word.ends_with(&format!("/{name}"))).unwrap().into()
}

/// `launch/NAME`, linked to a copy of the peer's library that has `soname`, which is as long as its own.
fn linked_to_copy(scratch: &Scratch, name: &str, abi: Abi, soname: &str) -> PathBuf {
    let (compiler, own) =
        if abi == Abi::Mpich { ("mpicc.mpich", "libmpich.so.12") } else { ("mpicc.openmpi", "libmpi.so.40") };
    let (copy, program) = (scratch.path().join(soname), scratch.path().join(name));
    let rename = format!("LC_ALL=C sed 's/{own}/{soname}/g' \"$0\" >\"$1\"");
    if !copy.exists() {
        let original = library_of(&compile("launch/hello", abi), own);
        Job::new("sh").args(["-c", &rename]).args([&original, &copy]).run().healthy();
    }
    let source = repository().join(format!("tests/programs/launch/{name}.c"));
    let link =
        Job::new(compiler).args(["-Wl,--as-needed,-rpath,$ORIGIN", "-o"]).args([&program, &source, &copy]);
    link.run().healthy();
    program
}

#[track_caller]
fn is_one_job(outcome: &Outcome, ranks: u32, library: &str) {
    // MPICH writes a line and its end apart.
    let said = |rank| format!("{rank} of {ranks}, sum {}, on {library}", ranks * (ranks - 1) / 2);
    assert!((0..ranks).all(|rank| outcome.succeeded().contains(&said(rank))), "{}", outcome.transcript);
}

#[track_caller]
fn runs_on_mpich(job: Job, ranks: u32) {
    let outcome = job.run();
    is_one_job(&outcome, ranks, "MPICH");
    outcome.failed(0, &["run as one job on their own MPI"]);
    assert_eq!(outcome.stderr.lines().count(), 1, "{}", outcome.transcript);
}

#[test]
fn an_mpich_of_another_name_runs_as_one_job_with_one_line_of_notice() {
    if !Abi::Mpich.is_available() {
        return;
    }
    let scratch = Scratch::default();
    let build = |name| linked_to_copy(&scratch, name, Abi::Mpich, "libother.so.12");
    let (hello, ours) = (build("hello"), compile("launch/hello", Abi::Standard));
    runs_on_mpich(mpirun(3).arg(&hello), 3);
    runs_on_mpich(mpirun(2).args(["env", "-i"]).arg(&hello), 2);
    runs_on_mpich(mpirun(2).args(["sh", "-c", "\"$1\" && \"$0\" && \"$1\""]).args([&hello, &ours]), 2);
    mpirun(2).arg("-q").arg(build("names")).run().healthy();
    mpirun(1)
        .arg(&ours)
        .args([":", "-n", "1"])
        .arg(&hello)
        .run()
        .failed(1, &["rank 1", "cannot form one job"]);
    // What a rank starts is a job of its own.
    is_one_job(&mpirun(2).arg(&ours).arg(format!("{hello:?}")).run(), 1, "MPICH");

    let mishap = build("mishap");
    mpirun(2).arg("-q").arg(&mishap).arg("abort").run().failed(7, &["rank 1", "error code 7"]);
    mpirun(2)
        .arg("-q")
        .arg(&mishap)
        .arg("exit-0")
        .run()
        .failed(1, &["rank 1", "without calling MPI_Finalize"]);
    if let Some(cluster) = Cluster::new(GROUP, 2) {
        runs_on_mpich(cluster.mpirun(2).args(["-x", "UCX_NET_DEVICES=data0"]).arg(&hello), 4);
    }
}

#[test]
fn so_does_a_static_mpich_or_an_older_one() {
    if !Abi::Mpich.is_available() {
        return;
    }
    let scratch = Scratch::default();
    runs_on_mpich(mpirun(2).arg(linked_to_copy(&scratch, "hello", Abi::Mpich, "libmpich.so.10")), 2);
    let archive =
        library_of(&compile("launch/hello", Abi::Mpich), "libmpich.so.12").with_file_name("libmpich.a");
    let (source, program) =
        (repository().join("tests/programs/launch/hello.c"), scratch.path().join("static"));
    let link = Job::new("mpicc.mpich").args(["-Wl,--as-needed", "-o"]).args([&program, &source, &archive]);
    link.args(["-l:libhwloc.so.15", "-l:libucp.so.0", "-l:libucs.so.0", "-lm"]).run().succeeded();
    runs_on_mpich(mpirun(2).arg(&program), 2);
    runs_on_mpich(mpirun(2).arg("env").arg(&program), 2);
    mpirun(2)
        .arg(compile("launch/raw_exec", Abi::Standard))
        .arg(program)
        .run()
        .failed(1, &["another MPI", "alone"]);
}

#[test]
fn an_mpich_that_speaks_only_pmix_ends_the_job_and_other_clients_of_pmix_do_not() {
    if !Abi::OpenMpi.is_available() {
        return;
    }
    let run = |name| {
        let flags = [&format!("-DNAME={name:?}"), "-l:libpmix.so.2"];
        mpirun(2).arg(compile_with("launch/pmix_client", Abi::Standard, &flags)).run()
    };
    run("MPICH").failed(1, &["another MPI", "would have run alone"]);
    assert_eq!(run("Tool").succeeded().lines().count(), 2);
}

#[test]
fn a_wrapper_that_clears_the_environment_past_the_c_library_ends_the_job() {
    let (scratch, wrapper) = (Scratch::default(), compile("launch/raw_exec", Abi::Standard));
    let run = |program: &Path| mpirun(2).arg(&wrapper).arg(program).run();
    is_one_job(&run(&compile("launch/hello", Abi::Standard)), 2, "Hawser");
    // This MPI is done at once, well before the daemon would look for it unprompted.
    scratch.file("mpi.c", "int MPI_Init(void) { return 0; }");
    scratch.file("main.c", "int MPI_Init(void); int main(void) { return MPI_Init(); }");
    let build = "name=libmpi_aocc.so.12; cc -shared -o $name -Wl,-soname,$name mpi.c && cc -o quick main.c $name -Wl,--disable-new-dtags,-rpath,$PWD";
    Job::new("sh").args(["-c", build]).directory(scratch.path()).run().healthy();
    let quick = scratch.path().join("quick");
    run(&quick).failed(1, &["another MPI", "alone"]);
    let script = scratch.script("script", &format!("{wrapper:?} {quick:?}"));
    mpirun(2).arg(script).run().failed(1, &["another MPI", "alone"]);
    for innocent in ["cksum", "ldd"] {
        mpirun(2).arg(innocent).arg(&quick).run().healthy();
    }
    if Abi::Mpich.is_available() {
        let hello = compile("launch/hello", Abi::Mpich);
        run(&hello).failed(1, &["MPICH", "alone"]);
        is_one_job(&mpirun(2).arg("env").arg(hello).run(), 2, "Hawser");
    }
}

#[test]
fn crays_names_for_mpich_are_swapped() {
    if !Abi::Mpich.is_available() {
        return;
    }
    let (scratch, folder) = (Scratch::default(), prefix().join("lib/hawser/mpich"));
    let (source, program) =
        (repository().join("tests/programs/launch/hello.c"), scratch.path().join("hello"));
    let link = Job::new("mpicc.mpich").arg("-o").args([&program, &source]).arg("-Wl,--no-as-needed");
    let names = ["libmpi_gnu_91.so.12", "libmpi_cray.so.12", "libmpifort_cray.so.12"];
    link.args(names.map(|name| folder.join(name))).run().healthy();
    is_one_job(&mpirun(2).arg(program).run(), 2, "Hawser");
}

#[test]
fn what_is_not_pmi_1_ends_the_job_with_its_cause() {
    for (line, cause) in [
        ("cmd=init pmi_version=2 pmi_subversion=0", "needs PMI-2"),
        ("mcmd=spawn", "can spawn processes only"),
        ("hello", "\"hello\" to PMI_FD"),
    ] {
        mpirun(1).args(["bash", "-c", "echo $0 >&$PMI_FD; exec sleep 60", line]).run().failed(1, &[cause]);
    }
}

#[test]
fn a_lookup_and_a_barrier_that_overlap_are_both_answered() {
    // `cat` writes the two requests at once, so the second is read before the first can be answered.
    let script = r#"cat >&$PMI_FD <<<"$0"; head -2 <&$PMI_FD; echo cmd=finalize >&$PMI_FD; read -u $PMI_FD"#;
    for requests in ["cmd=get key=absent\ncmd=barrier_in", "cmd=barrier_in\ncmd=get key=absent"] {
        let outcome = mpirun(1).args(["bash", "-c", script, requests]).run();
        let mut replies = Vec::from_iter(outcome.stdout.lines());
        replies.sort_unstable();
        assert_eq!(replies, ["cmd=barrier_out", "cmd=get_result rc=-1 msg=key_not_found value=unknown"]);
        assert_eq!(outcome.status, 0, "{}", outcome.stderr);
    }
}

#[test]
fn a_program_under_its_own_launcher_runs_and_one_setting_leaves_any_alone() {
    let Some(cluster) = Cluster::new(GROUP, 1).filter(|_| have(GROUP, &["mpirun.mpich", "mpirun.openmpi"]))
    else {
        return;
    };
    let open_mpi = "mpirun.openmpi --allow-run-as-root --oversubscribe -q -n 2";
    for (abi, older, launcher, library) in [
        (Abi::OpenMpi, "libmpi.so.20", open_mpi, "Open M"),
        (Abi::Mpich, "libmpich.so.10", "mpirun.mpich -n 2", "MPICH"),
    ] {
        let scratch = Scratch::default();
        let (usual, older) = (compile("launch/hello", abi), linked_to_copy(&scratch, "hello", abi, older));
        let run = |line: String, program: &Path, ranks, library| {
            let shell = cluster.on(0, "bash").arg("-c").arg(format!("eval \"$(\"$0\" env)\"; {line} \"$1\""));
            let outcome = shell.arg(prefix().join("bin/hawser")).arg(program).start().wait_for_all();
            is_one_job(&outcome, ranks, library);
            assert!(!outcome.stderr.contains("hawser: "), "{}", outcome.transcript);
        };
        run(launcher.into(), &older, 2, library);
        run(String::new(), &older, 1, library);
        run(format!("mpirun -n 1 {launcher}"), &older, 2, library);
        run(format!("mpirun -n 1 {launcher}"), &usual, 2, "Hawser");
        run(format!("mpirun -n 1 env -i PATH=/usr/bin {launcher}"), &usual, 2, library);
        run(format!("HAWSER_SWAP=0 {launcher}"), &usual, 2, library);
        run("HAWSER_SWAP=0".into(), &usual, 1, library);
        run("mpirun -n 1 -x HAWSER_SWAP=off".into(), &usual, 1, library);
    }
}
