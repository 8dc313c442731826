//! The three Fortran bindings, as built by our `mpifort` for each ABI and by the peers'.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use hawser_tests::{Abi, Job, Scratch, build_folder, compile_with, have, mpirun, prefix, repository, tool};

const BINDINGS: [u32; 3] = [77, 90, 2008];

#[derive(Clone, Copy, PartialEq)]
enum Builder {
    /// For the ABI named.
    Ours(&'static str),
    /// By the ending of Debian's wrappers.
    Peer(&'static str),
}

impl Builder {
    fn is_available(self) -> bool {
        match self {
            Builder::Ours(_) => have("Fortran", &["gfortran"]),
            Builder::Peer(peer) => {
                have("Fortran built by the peers", &["gfortran", &format!("mpifort.{peer}")])
            }
        }
    }

    fn wrapper(self, name: &str, scratch: &Scratch) -> Job {
        let job = match self {
            Builder::Ours(abi) => tool(name).env("HAWSER_ABI", abi).env("XDG_CACHE_HOME", build_folder()),
            Builder::Peer(peer) => Job::new(format!("{name}.{peer}")),
        };
        job.directory(scratch.path()).deadline(180)
    }

    /// The program has the C half linked in, and is left in `scratch`.
    fn build(self, scratch: &Scratch, name: &str, flags: &[&str]) -> PathBuf {
        self.wrapper("mpicc", scratch)
            .args(["-Wall", "-Werror", "-c"])
            .arg(source("other_language.c"))
            .run()
            .healthy();
        let mut job =
            self.wrapper("mpifort", scratch).arg(source(name)).args(["other_language.o", "-O1"]).args(flags);
        if self != Builder::Peer("mpich") {
            job = job.arg("-DHAS_C_PTR");
        }
        if matches!(self, Builder::Ours(_)) {
            job = job.arg("-DMPI_4");
        }
        // mpif.h has no interfaces, so gfortran compares calls with each other, and MPICH's `use mpi` has few.
        if flags.contains(&"-DBINDING=77") || self == Builder::Peer("mpich") {
            job = job.args(["-fallow-argument-mismatch", "-w"]);
        }
        job.run().healthy();
        scratch.path().join("a.out")
    }

    fn passes(self, name: &str, flags: &[&str]) {
        if self.is_available() {
            let scratch = Scratch::default();
            let program = self.build(&scratch, name, flags);
            assert_eq!(mpirun(3).arg(program).directory(scratch.path()).run().healthy(), "passed\n");
        }
    }

    fn passes_in_each_binding(self) {
        for binding in BINDINGS {
            self.passes("arguments.F90", &[&format!("-DBINDING={binding}")]);
        }
        for binding in [77, 2008] {
            self.passes("objects.F90", &[&format!("-DBINDING={binding}")]);
        }
    }
}

fn source(name: &str) -> PathBuf {
    repository().join("tests/programs/fortran").join(name)
}

#[test]
fn each_binding_runs_on_the_standard_abi() {
    Builder::Ours("standard").passes_in_each_binding();
}

#[test]
fn our_modules_serve_the_peers_abis() {
    Builder::Ours("openmpi").passes("arguments.F90", &["-DBINDING=2008"]);
    Builder::Ours("mpich").passes("arguments.F90", &["-DBINDING=90"]);
}

#[test]
fn each_binding_of_open_mpi_runs() {
    Builder::Peer("openmpi").passes_in_each_binding();
}

#[test]
fn each_binding_of_mpich_runs() {
    Builder::Peer("mpich").passes_in_each_binding();
}

#[test]
fn array_sections_act_as_if_they_were_contiguous() {
    for builder in [Builder::Ours("standard"), Builder::Ours("mpich"), Builder::Peer("mpich")] {
        builder.passes("sections.F90", &[]);
    }
}

#[test]
fn sentinels_are_known_under_each_name_mangling() {
    for (abi, binding, flag) in [
        ("standard", 77, "-fno-underscoring"),
        ("standard", 2008, "-fsecond-underscore"),
        ("openmpi", 90, "-ff2c"),
        ("mpich", 77, "-fno-underscoring"),
        ("mpich", 2008, "-fno-underscoring"),
    ] {
        Builder::Ours(abi).passes("sentinels.F90", &[&format!("-DBINDING={binding}"), flag]);
    }
}

#[test]
fn other_compilers_descriptors_and_modules_are_read_and_unknown_ones_end_the_job() {
    let program =
        compile_with("fortran/descriptors", Abi::Standard, &["--abi=mpich", "-lhawser-mpich-fortran"]);
    for layout in ["flang", "flang-20", "intel", "intel-offset"] {
        assert_eq!(mpirun(2).arg(&program).arg(layout).run().healthy(), "passed\n");
    }
    for layout in ["flang-future", "gfortran-7", "zeros"] {
        mpirun(1).arg(&program).arg(layout).run().failed(1, &["array descriptor", "rebuild"]);
    }
}

#[test]
#[ignore = "make conformance installs flang, and runs this"]
fn flang_passes_sections_through_its_own_descriptors() {
    let (builder, scratch) = (Builder::Ours("mpich"), Scratch::default());
    builder.wrapper("mpicc", &scratch).arg("-c").arg(source("other_language.c")).run().healthy();
    for name in ["sections.F90", "arguments.F90", "sentinels.F90"] {
        let job =
            builder.wrapper("mpifort", &scratch).args(["-fc=flang-22", "-w", "-DBINDING=2008", "-DMPI_4"]);
        job.arg(source(name)).arg("other_language.o").run().healthy();
        assert_eq!(mpirun(3).arg(scratch.path().join("a.out")).run().healthy(), "passed\n");
    }
}

/// Without its macro, gfortran is given what other compilers are.
#[test]
fn modules_are_built_once_for_a_compiler_however_many_ask_at_once() {
    if !have("Fortran", &["gfortran"]) {
        return;
    }
    let scratch = Scratch::default();
    let other = scratch.script("other", "echo \"$*\" >>\"$0.log\"; exec gfortran -U__GFORTRAN__ \"$@\"");
    let mpifort = |name| {
        let job = tool(name).env("OMPI_FC", &other).env("XDG_CACHE_HOME", scratch.path());
        job.directory(scratch.path()).deadline(180)
    };
    let fixed =
        |name| mpifort(name).args(["-Wall", "-Werror", "-o", name]).arg(source("fixed_form.f")).start();
    for mut build in ["mpifort", "mpif90", "mpif77"].map(fixed) {
        build.wait().healthy();
    }
    assert_eq!(mpirun(3).arg(scratch.path().join("mpif77")).run().healthy(), "6\n");
    let job = mpifort("mpifort").args(["-DBINDING=2008", "-DMPI_4"]);
    job.arg(source("arguments.F90")).arg(source("other_language.c")).run().healthy();
    assert_eq!(mpirun(2).arg(scratch.path().join("a.out")).run().healthy(), "passed\n");
    let log = std::fs::read_to_string(scratch.path().join("other.log")).unwrap();
    assert_eq!(log.matches("modules.F90").count(), 1, "{log}");

    let broken = scratch.script("broken", "echo 'no such syntax' >&2; exit 1");
    mpifort("mpifort")
        .env("OMPI_FC", broken)
        .arg("a.f90")
        .run()
        .failed(1, &["could not build the modules", "no such syntax"]);
}

/// The peer's Fortran library would otherwise be loaded, and fail to find the insides of its C library.
#[test]
fn a_peers_binary_or_plug_in_with_an_rpath_runs() {
    for peer in ["openmpi", "mpich"].map(Builder::Peer).into_iter().filter(|peer| peer.is_available()) {
        let scratch = Scratch::default();
        peer.wrapper("mpifort", &scratch).arg(source("fixed_form.f")).run().healthy();
        let listing = Job::new("ldd").arg(scratch.path().join("a.out")).run();
        let library = listing.healthy().split_whitespace().find(|word| word.contains("/libmpi")).unwrap();
        let rpath =
            format!("-Wl,--disable-new-dtags,-rpath,{}", Path::new(library).parent().unwrap().display());
        peer.wrapper("mpifort", &scratch).arg(source("fixed_form.f")).arg(&rpath).run().healthy();
        // A plug-in has an MPI_IN_PLACE of its own, which must still be the one that we know.
        let plug_in = ["-shared", "-fPIC", "-o", "plug-in.so", &rpath];
        peer.wrapper("mpifort", &scratch).arg(source("fixed_form.f")).args(plug_in).run().healthy();
        let loader =
            Job::new("cc").directory(scratch.path()).arg(repository().join("tests/programs/launch/loader.c"));
        loader.args(["-o", "loader", "-ldl"]).run().healthy();
        scratch.script("script", "./a.out");
        for command in [&["./a.out"][..], &["env", "./a.out"], &["./script"], &["./loader", "./plug-in.so"]] {
            assert_eq!(mpirun(2).args(command).directory(scratch.path()).run().healthy(), "3\n");
        }
    }
}

/// The integer constants of an `mpif.h`, whose text is given without blanks and in capitals.
fn parameters(text: &str) -> BTreeMap<&str, i64> {
    let definitions = text.split("PARAMETER(").filter_map(|rest| rest.split_once(')')?.0.split_once('='));
    let number = |value: &str| match value.strip_suffix("-1").filter(|rest| !rest.is_empty()) {
        Some(rest) => Some(rest.parse::<i64>().ok()? - 1),
        None => value.parse().ok(),
    };
    definitions.filter_map(|(name, value)| Some((name, number(value)?))).collect()
}

#[test]
fn mpif_h_agrees_with_the_peers() {
    for peer in ["openmpi", "mpich"].into_iter().filter(|peer| Builder::Peer(peer).is_available()) {
        let shown = Job::new(format!("mpicc.{peer}")).arg("-show").run();
        let folder = shown.healthy().split_whitespace().find_map(|word| word.strip_prefix("-I")).unwrap();
        let [ours, theirs] = [prefix().join("include/hawser").join(peer), folder.into()].map(|folder| {
            let files = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
            let headers =
                files.filter(|file| file.file_name().unwrap().to_string_lossy().starts_with("mpif"));
            headers
                .map(|file| std::fs::read_to_string(file).unwrap())
                .collect::<String>()
                .replace(' ', "")
                .to_uppercase()
        });
        let (ours, mut theirs) = (parameters(&ours), parameters(&theirs));
        // Releases differ in the version, and in the datatypes that they were built without.
        theirs.retain(|name, _| ours.contains_key(name) && !["MPI_VERSION", "MPI_INTEGER16"].contains(name));
        assert!(theirs.len() > 200, "{peer}");
        theirs.retain(|name, value| ours[name] != *value);
        assert_eq!(theirs, BTreeMap::new(), "{peer}");
    }
}
