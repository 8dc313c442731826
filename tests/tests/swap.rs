//! A binary that is linked to a peer runs on Hawser however it finds its library, or else not at all.

use std::path::{Path, PathBuf};

use hawser_tests::{Abi, Job, Scratch, compile, compile_with, mpirun, repository};

/// The folder of Open MPI's `libmpi.so.40`, if it is installed.
fn open_mpi() -> Option<String> {
    Abi::OpenMpi.is_available().then(|| folder_of("/libmpi.so.40", &hello()))
}

fn folder_of(library: &str, program: &Path) -> String {
    let listing = Job::new("ldd").arg(program).run();
    listing.healthy().split_whitespace().find_map(|word| word.strip_suffix(library)).unwrap().into()
}

fn hello() -> PathBuf {
    compile("launch/hello", Abi::OpenMpi)
}

/// Unlike a RUNPATH, an RPATH comes before `LD_LIBRARY_PATH`.
fn hello_with_rpath(folder: &str, flags: &[&str]) -> PathBuf {
    compile_with(
        "launch/hello",
        Abi::OpenMpi,
        &[&[&*format!("-Wl,--disable-new-dtags,-rpath,{folder}")], flags].concat(),
    )
}

/// Builds with a compiler that knows nothing of Hawser.
fn build(scratch: &Scratch, compiler: &str, name: &str, flags: &[&str]) -> PathBuf {
    let (source, program) =
        (repository().join(format!("tests/programs/launch/{name}.c")), scratch.path().join(name));
    Job::new(compiler).args(["-Wall", "-Werror", "-o"]).arg(&program).arg(source).args(flags).run().healthy();
    program
}

#[track_caller]
fn runs_on_hawser(job: Job) {
    assert_eq!(job.run().sorted_lines(), ["0 of 2, sum 1, on Hawser", "1 of 2, sum 1, on Hawser"]);
}

#[test]
fn with_nothing_set_or_with_open_mpis_folder_on_the_library_path() {
    let Some(folder) = open_mpi() else { return };
    runs_on_hawser(mpirun(2).arg(hello()));
    runs_on_hawser(mpirun(2).env("LD_LIBRARY_PATH", &folder).args(["-x", "LD_LIBRARY_PATH"]).arg(hello()));
    runs_on_hawser(mpirun(2).args(["-x", "LD_PRELOAD=:libm.so.6", "--mca", "pml", "ucx"]).arg(hello()));
}

#[test]
fn with_an_rpath() {
    let Some(folder) = open_mpi() else { return };
    runs_on_hawser(mpirun(2).arg(hello_with_rpath(&folder, &[])));
}

#[test]
fn with_an_rpath_and_address_sanitizer() {
    let Some(folder) = open_mpi() else { return };
    runs_on_hawser(mpirun(2).arg(hello_with_rpath(&folder, &["-fsanitize=address"])));
}

#[test]
fn behind_a_script_that_resets_the_library_path() {
    let Some(folder) = open_mpi() else { return };
    for reset in ["unset LD_LIBRARY_PATH".into(), format!("export LD_LIBRARY_PATH={folder}")] {
        runs_on_hawser(mpirun(2).args(["bash", "-c", &format!("{reset}; \"$0\"; exit")]).arg(hello()));
    }
}

#[test]
fn the_child_of_a_swapped_rank_can_use_the_other_abi() {
    let Some(folder) = open_mpi() else { return };
    let child = format!("{:?}", compile("launch/hello", Abi::Standard));
    let outcome = mpirun(1).arg(hello_with_rpath(&folder, &[])).arg(child).run();
    assert_eq!(outcome.sorted_lines(), ["0 of 1, sum 0, on Hawser"; 2]);
}

#[test]
fn through_dlopen_of_open_mpi_or_of_a_library_that_needs_it() {
    let Some(folder) = open_mpi() else { return };
    let scratch = Scratch::default();
    let plugin = hello_with_rpath(&folder, &["-shared", "-fPIC"]);
    let runpath = format!("-Wl,--enable-new-dtags,-rpath,{}", plugin.parent().unwrap().display());
    let loader = build(&scratch, "cc", "loader", &[&runpath, "-ldl"]);
    runs_on_hawser(mpirun(2).arg(&loader).arg(format!("{folder}/libmpi.so.40")).arg(&plugin));
    runs_on_hawser(mpirun(2).arg(&loader).arg("libmpi.so").arg(&plugin));
    // By its bare name, the plug-in is found only if the guard's dlopen keeps the caller's RUNPATH.
    runs_on_hawser(mpirun(2).arg(&loader).arg("hello"));
}

#[test]
fn a_rank_that_still_loads_open_mpi_ends_the_job() {
    let Some(folder) = open_mpi() else { return };
    let scratch = Scratch::default();
    // The guard knows Open MPI by its file name, and must then catch it in MPI_Init.
    let renamed = scratch.path().join("librenamed.so");
    std::os::unix::fs::symlink(format!("{folder}/libmpi.so.40"), &renamed).unwrap();
    let preload = format!("LD_PRELOAD=$LD_PRELOAD:{:?} exec \"$0\"", renamed);
    // A launcher that is linked statically drops the guard unseen.
    let bare = build(&scratch, "cc", "bare", &["-static"]);
    for script in [preload, format!("exec {bare:?} PATH=/usr/bin:/bin \"$0\"")] {
        let outcome = mpirun(2).args(["bash", "-c", &script]).arg(hello()).run();
        outcome.failed(1, &["rank ", "loaded Open MPI"]);
        assert_eq!(outcome.stdout, "", "{script}");
    }
}

#[test]
fn behind_a_script_that_clears_the_environment() {
    let python = |call| format!("python3 -c 'import os, subprocess, sys; {call}' \"$0\"");
    let scripts = [
        "exec env -i \"$0\"".into(),
        "env -i sh -c \"$0; exit\"".into(),
        "exec -c \"$0\"".into(),
        "unset LD_PRELOAD LD_LIBRARY_PATH; \"$0\"; true".into(),
        "LD_PRELOAD=libm.so.6 LD_LIBRARY_PATH= \"$0\"".into(),
        python("subprocess.run(sys.argv[1], env={})"),
        python("os.waitpid(os.posix_spawn(sys.argv[1], sys.argv[1:], {}), 0)"),
        python("os.environ.clear(); os.system(sys.argv[1])"),
    ];
    for abi in [Abi::OpenMpi, Abi::Mpich].into_iter().filter(|abi| abi.is_available()) {
        for script in &scripts {
            runs_on_hawser(mpirun(2).args(["bash", "-c", script]).arg(compile("launch/hello", abi)));
        }
    }
}

#[test]
fn an_mpich_binary_is_swapped_in_the_same_ways() {
    if !Abi::Mpich.is_available() {
        return;
    }
    let (scratch, plain) = (Scratch::default(), compile("launch/hello", Abi::Mpich));
    let folder = folder_of("/libmpich.so.12", &plain);
    let rpath = format!("-Wl,--disable-new-dtags,-rpath,{folder}");
    runs_on_hawser(mpirun(2).arg(&plain));
    runs_on_hawser(mpirun(2).arg(compile_with("launch/hello", Abi::Mpich, &[&rpath])));
    runs_on_hawser(mpirun(2).args(["bash", "-c", "unset LD_LIBRARY_PATH; \"$0\"; exit"]).arg(&plain));

    let plugin = compile_with("launch/hello", Abi::Mpich, &[&rpath, "-shared", "-fPIC"]);
    let (loader, unversioned) =
        (build(&scratch, "cc", "loader", &["-ldl"]), scratch.path().join("libmpi.so"));
    std::os::unix::fs::symlink(format!("{folder}/libmpich.so.12"), &unversioned).unwrap();
    runs_on_hawser(mpirun(2).arg(&loader).arg(&plugin));
    runs_on_hawser(mpirun(2).arg(&loader).arg(unversioned).arg(&plugin));
}
