//! The wrappers build for each ABI, build systems find Hawser through them, and the peers' C++ binaries run.

use std::path::{Path, PathBuf};

use hawser_tests::{Job, Scratch, build_folder, have, mpirun, prefix, repository, tool};

fn program(name: &str) -> PathBuf {
    repository().join("tests/programs").join(name)
}

#[track_caller]
fn greets(program: &Path) {
    assert_eq!(
        mpirun(2).arg(program).run().sorted_lines(),
        ["0 of 2, sum 1, on Hawser", "1 of 2, sum 1, on Hawser"]
    );
}

#[track_caller]
fn sums(program: &Path) {
    assert_eq!(mpirun(2).arg(program).run().healthy(), "3\n");
}

/// A command that has Hawser first on its path, as after `module load`.
fn with_hawser(command: &str, scratch: &Scratch) -> Job {
    let path = format!("{}:{}", prefix().join("bin").display(), std::env::var("PATH").unwrap());
    let job = Job::new(command).env("PATH", path).env("XDG_CACHE_HOME", build_folder());
    job.directory(scratch.path()).deadline(300)
}

#[test]
fn new_code_links_with_a_library_that_a_peer_built() {
    for peer in ["openmpi", "mpich"] {
        let theirs = format!("mpicxx.{peer}");
        if !have("C++ built by the peers", &["g++", &theirs]) {
            continue;
        }
        let scratch = Scratch::default();
        // C++ puts the types of the parameters in the function's name.
        let declaration = "#include <mpi.h>\nint ranks(MPI_Comm comm, MPI_Datatype, MPI_Status *, MPI_File, MPI_Aint, MPI_Offset)";
        let library =
            scratch.file("old.cc", format!("{declaration} {{ int n; MPI_Comm_size(comm, &n); return n; }}"));
        let main = format!(
            "#include <mpi-ext.h>\n{declaration};\nint main() {{ MPI_Init(0, 0); \
             int n = ranks(MPI_COMM_WORLD, MPI_INT, 0, MPI_FILE_NULL, 0, 0); MPI_Finalize(); return n != 2; }}"
        );
        let build = Job::new(theirs).directory(scratch.path()).args(["-shared", "-fPIC", "-o"]);
        build.arg(scratch.path().join("libold.so")).arg(library).run().healthy();
        let build =
            tool("mpicxx").directory(scratch.path()).args([&format!("--abi={peer}"), "-Wall", "-Werror"]);
        build.arg(scratch.file("new.cc", main)).arg(scratch.path().join("libold.so")).run().healthy();
        mpirun(2).arg(scratch.path().join("a.out")).run().healthy();
    }
    tool("mpicc").args(["--abi=lam", "a.c"]).run().failed(1, &["--abi", "lam", "standard, openmpi or mpich"]);
}

#[test]
fn a_peers_cpp_binary_runs_with_the_peers_cpp_library_on_its_rpath() {
    for peer in ["mpicxx.openmpi", "mpicxx.mpich"] {
        if have("C++ built by the peers", &["g++", peer]) {
            let scratch = Scratch::default();
            let folder = Job::new("cc").arg("-print-file-name=libmpi.so.40").run();
            let folder = Path::new(folder.healthy()).parent().unwrap().display().to_string();
            for rpath in [String::new(), format!(",--disable-new-dtags,-rpath,{folder}")] {
                let build =
                    Job::new(peer).directory(scratch.path()).arg(format!("-Wl,--no-as-needed{rpath}"));
                build.args(["-w", "-xc++"]).arg(program("launch/hello.c")).run().healthy();
                greets(&scratch.path().join("a.out"));
            }
        }
    }
}

#[test]
fn a_binary_or_plug_in_that_uses_a_peers_cpp_bindings_runs() {
    for peer in ["mpicxx.openmpi", "mpicxx.mpich"] {
        if have("C++ built by the peers", &["g++", peer]) {
            let scratch = Scratch::default();
            let build = |compiler| Job::new(compiler).directory(scratch.path());
            build(peer).args(["-w", "-fPIC", "-c"]).arg(program("mpi/bindings.cc")).run().healthy();
            build(peer).arg("bindings.o").run().healthy();
            sums(&scratch.path().join("a.out"));
            // This program has no C++ of its own.
            build(peer).args(["-shared", "bindings.o", "-o", "plug-in.so"]).run().healthy();
            build("cc").arg(program("launch/loader.c")).args(["-o", "loader", "-ldl"]).run().healthy();
            let job = mpirun(2).args(["./loader", "./plug-in.so"]).directory(scratch.path());
            assert_eq!(job.run().healthy(), "3\n");
        }
    }
}

#[test]
fn the_peers_variables_and_options_name_the_compiler() {
    let shown = |job: Job| job.arg("--showme:command").run().healthy().to_owned();
    assert_eq!(shown(tool("mpicc").env("OMPI_CC", "ccache gcc")), "ccache gcc\n");
    assert_eq!(shown(tool("mpic++").env("MPICH_CXX", "icpx").env("OMPI_CXX", "")), "icpx\n");
    assert_eq!(shown(tool("mpif90").env("OMPI_FC", "no-a").env("HAWSER_FC", "no-b")), "no-b\n");
    assert_eq!(shown(tool("mpicc").env("HAWSER_CC", "gcc").arg("-cc=clang")), "clang\n");
    tool("mpicc").env("OMPI_CC", "mpicc").arg("a.c").run().failed(1, &["OMPI_CC", "MPI wrapper"]);
    tool("mpicc").arg("--showme:all").run().failed(1, &["--showme:all", "incdirs"]);
}

#[test]
fn every_query_and_option_of_the_peers_wrappers_is_taken() {
    let scratch = Scratch::default();
    let mpicc = |words: &str| tool("mpicc").args(words.split(' ')).directory(scratch.path());
    let shown = |words: &str| mpicc(words).run().healthy().to_owned();
    for (query, same) in [
        ("-show-compile-info", "--showme:compile"),
        ("-show-link-info", "-showme:link"),
        ("--showme:libs_static", "--showme:libs"),
        ("--showme:libdirs_static", "--showme:libdirs"),
        ("-help", "--showme:help"),
        ("--show --openmpi:linkall -lpmpi a.c", "-link_info a.c"),
        ("-nativelinking -show a.c", "-compile_info a.c"),
        ("-show -mpi-abi", "-show --abi=standard"),
    ] {
        assert_eq!(shown(query), shown(same));
    }
    assert!(shown("-help").contains("--showme:PART"));
    assert!(mpicc("--abi=mpich -v").run().succeeded().starts_with("Hawser version "));
    assert!(shown("-profile=tau -show").ends_with(" -ltau -lmpi_abi\n"));
    scratch.file("traced.conf", "PROFILE_PRELIB=-lpre\nPROFILE_POSTLIB='-lpost -lm'\n");
    assert!(shown("-profile=traced -show").ends_with(" -lpre -lmpi_abi -lpost -lm\n"));
    let flagged =
        mpicc("-show").env("OMPI_CFLAGS", "-O3").env("OMPI_LIBS", "-lmpi -lm").env("OMPI_MPICC", "icx").run();
    let line = flagged.healthy();
    assert!(
        line.starts_with("icx ") && line.contains(" -O3 ") && line.ends_with(" -lmpi_abi -lm\n"),
        "{line}"
    );

    let built = mpicc("-echo -static-mpi -config=gcc").arg(program("launch/hello.c")).run();
    built.succeeded();
    let starts = ["hawser: -static-mpi is ignored", "hawser: -config=gcc is ignored", "cc -I"];
    assert_eq!(built.stderr.lines().zip(starts).filter(|(line, start)| line.starts_with(start)).count(), 3);
    greets(&scratch.path().join("a.out"));
    mpicc("-static a.c").run().failed(1, &["no static library"]);
}

#[test]
fn cmake_finds_each_language() {
    if !have("CMake", &["cmake", "make", "g++", "gfortran"]) {
        return;
    }
    let scratch = Scratch::default();
    std::fs::copy(program("launch/hello.c"), scratch.path().join("hello.cc")).unwrap();
    let project = format!(
        "cmake_minimum_required(VERSION 3.10)\nproject(found C CXX Fortran)\nfind_package(MPI 5.0 REQUIRED)\n\
         if(NOT MPI_Fortran_HAVE_F77_HEADER OR NOT MPI_Fortran_HAVE_F90_MODULE OR NOT MPI_Fortran_HAVE_F08_MODULE)\n\
         message(FATAL_ERROR \"a binding is missing\")\nendif()\n\
         add_executable(c {:?})\nadd_executable(cxx hello.cc)\nadd_executable(fortran {:?})\n\
         target_link_libraries(c MPI::MPI_C)\ntarget_link_libraries(cxx MPI::MPI_CXX)\n\
         target_link_libraries(fortran MPI::MPI_Fortran)\n",
        program("launch/hello.c"),
        program("fortran/fixed_form.f"),
    );
    scratch.file("CMakeLists.txt", project);
    with_hawser("cmake", &scratch).arg(".").run().healthy();
    with_hawser("cmake", &scratch).env("MAKEFLAGS", "").args(["--build", "."]).run().healthy();
    greets(&scratch.path().join("c"));
    greets(&scratch.path().join("cxx"));
    sums(&scratch.path().join("fortran"));
}

#[test]
fn meson_finds_c_and_fortran() {
    if !have("Meson", &["meson", "ninja", "gfortran"]) {
        return;
    }
    let scratch = Scratch::default();
    let target = |name, source| {
        let dependency = format!("dependency('mpi', language: '{name}', method: 'config-tool')");
        format!("executable('{name}', '{}', dependencies: {dependency})\n", program(source).display())
    };
    let targets = target("c", "launch/hello.c") + &target("fortran", "fortran/fixed_form.f");
    scratch.file("meson.build", format!("project('found', 'c', 'fortran')\n{targets}"));
    with_hawser("meson", &scratch).args(["setup", "out"]).run().healthy();
    with_hawser("ninja", &scratch).args(["-C", "out"]).run().healthy();
    greets(&scratch.path().join("out/c"));
    sums(&scratch.path().join("out/fortran"));
}

#[test]
fn autoconfs_usual_checks_pass() {
    if !have("Autoconf", &["autoconf", "gfortran"]) {
        return;
    }
    let scratch = Scratch::default();
    let checks = "AC_INIT([found], [1])\nAC_PROG_CC([mpicc])\nAC_PROG_FC([mpif90])\n\
        AC_CHECK_HEADER([mpi.h], [], [AC_MSG_ERROR([no header])])\n\
        AC_CHECK_FUNC([MPI_Init], [], [AC_MSG_ERROR([no MPI_Init])])\n\
        AC_CHECK_FUNC([MPI_Comm_f2c], [], [AC_MSG_ERROR([no MPI_Comm_f2c])])\n\
        AC_LANG([Fortran])\n\
        AC_LINK_IFELSE([AC_LANG_CALL([], [MPI_INIT])], [], [AC_MSG_ERROR([no MPI_INIT])])\n\
        AC_COMPILE_IFELSE([AC_LANG_PROGRAM([], [      use mpi])], [], [AC_MSG_ERROR([no module])])\n";
    scratch.file("configure.ac", checks);
    with_hawser("autoconf", &scratch).run().succeeded();
    with_hawser("sh", &scratch).args(["configure", "CC=mpicc", "FC=mpif90"]).run().healthy();
}

#[test]
fn pkg_config_gives_the_flags_of_each_abi() {
    if !have("pkg-config", &["pkg-config", "gfortran"]) {
        return;
    }
    let scratch = Scratch::default();
    let build = |compiler: &str, package: &str, source: &str| {
        let job = with_hawser("sh", &scratch).env("PKG_CONFIG_PATH", prefix().join("lib/pkgconfig"));
        let command = format!("{compiler} \"$0\" $(pkg-config --cflags --libs {package})");
        job.args(["-c", &command]).arg(program(source)).run().healthy();
        scratch.path().join("a.out")
    };
    for package in ["mpi", "hawser-openmpi", "hawser-mpich"] {
        greets(&build("cc", package, "launch/hello.c"));
        sums(&build("gfortran", &format!("{package}-fort"), "fortran/fixed_form.f"));
    }
}
