//! The wrappers build for the ABI of the site's libraries, and refuse a link that mixes two.

use std::path::PathBuf;

use hawser_tests::{Abi, Job, Scratch, build_folder, have, mpirun, prefix, repository, tool};

const LIBRARY: &str = "#include <mpi.h>\nint site_sum(MPI_Comm comm, int part) \
    { int sum; MPI_Allreduce(&part, &sum, 1, MPI_INT, MPI_SUM, comm); return sum; }";
const MAIN: &str = "#include <mpi.h>\nint site_sum(MPI_Comm, int);\nint main(void) \
    { MPI_Init(0, 0); int sum = site_sum(MPI_COMM_WORLD, 1); MPI_Finalize(); return sum != 2; }";

fn peers() -> impl Iterator<Item = &'static str> {
    let peers = [(Abi::OpenMpi, "openmpi"), (Abi::Mpich, "mpich")];
    peers.into_iter().filter(|(abi, _)| abi.is_available()).map(|(_, name)| name)
}

/// A folder whose `mpicc` is the peer's, with a library built by that in each form, and a program that needs it.
fn site(peer: &str) -> Scratch {
    let scratch = Scratch::default();
    scratch.script("mpicc", &format!("exec mpicc.{peer} \"$@\""));
    scratch.file("site.c", LIBRARY);
    scratch.file("main.c", MAIN);
    let build = "./mpicc -fPIC -O2 -c site.c && ar rc libstatic.a site.o && ./mpicc -shared -o libsite.so site.o && \
        cc -shared -o libbare.so site.o && \
        cc -shared -o libouter.so -xc /dev/null -Wl,--no-as-needed,-rpath,'$ORIGIN' -L. -lsite";
    shell(&scratch, build).run().healthy();
    scratch
}

/// `$0` is our `hawser`, and the scratch folder comes first on the path.
fn shell(scratch: &Scratch, script: &str) -> Job {
    let path = format!("{}:{}", scratch.path().display(), std::env::var("PATH").unwrap());
    let job = Job::new("bash").args(["-ec", script]).arg(prefix().join("bin/hawser"));
    job.env("PATH", path).directory(scratch.path())
}

fn program(scratch: &Scratch) -> PathBuf {
    scratch.path().join("a.out")
}

#[test]
fn after_hawser_env_the_wrappers_keep_the_abi_and_release_that_they_shadow() {
    let release = "echo OMPI_MINOR_VERSION OMPI_RELEASE_VERSION MPICH_NUMVERSION | mpicc -include mpi.h -E -P -xc - | tail -1";
    for peer in peers() {
        let scratch = site(peer);
        let theirs = shell(&scratch, release).run().healthy().to_owned();
        let mut ways = vec![r#"eval "$("$0" env)"; eval "$(hawser env)""#];
        if have("module files", &["modulecmd"]) {
            ways.push(r#"PATH= "$0" env --module >hawser; eval "$(modulecmd bash load ./hawser)""#);
        }
        for way in ways {
            let build = format!(
                "{way}; [ \"$(command -v mpicc)\" = \"$MPI_HOME/bin/mpicc\" ]; mpicc main.c libstatic.a; {release}"
            );
            assert_eq!(shell(&scratch, &build).run().healthy(), theirs);
            mpirun(2).arg(program(&scratch)).run().healthy();
            if have("pkg-config", &["pkg-config"]) {
                let flags = shell(&scratch, &format!("{way}; pkg-config --libs mpi-c")).run();
                assert!(flags.healthy().contains(&format!("-lhawser-{peer}")), "{}", flags.transcript);
            }
        }
    }
}

#[test]
fn an_option_a_variable_and_the_sites_file_choose_in_that_order() {
    if !Abi::Mpich.is_available() {
        return;
    }
    let scratch = Scratch::default();
    scratch.script("mpicc", "exec mpicc.mpich \"$@\"");
    scratch.file("site.conf", "HAWSER_ABI = openmpi\nHAWSER_CC = site-cc\n");
    let site = "export HAWSER_SITE_FILE=site.conf";
    let on = |options: &str| format!("eval \"$(\"$0\" env {options})\"");
    for (script, expected) in [
        (format!("{}; mpicc --showme:libs", on("")), "hawser-mpich"),
        (format!("{}; mpicc --showme:libs", on("--abi standard")), "mpi_abi"),
        (format!("{}; {site}; mpicc --showme:libs", on("")), "hawser-openmpi"),
        (format!("{site}; {}; mpicc --showme:libs", on("--abi=mpich")), "hawser-mpich"),
        (format!("{site}; {}; HAWSER_ABI=standard mpicc --showme:libs", on("")), "mpi_abi"),
        (format!("{}; mpicc --abi=openmpi --showme:libs", on("--abi=standard")), "hawser-openmpi"),
        (format!("{site}; {}; mpicc --showme:command", on("")), "site-cc"),
        ("PATH= \"$0\" env --print-abi".to_owned(), "standard"),
    ] {
        assert_eq!(shell(&scratch, &script).run().healthy().trim(), expected, "{script}");
    }
    tool("hawser").args(["env", "--abi=lam"]).run().failed(1, &["--abi", "lam"]);
}

#[test]
fn a_mixed_link_fails_with_the_cure_and_the_cure_works() {
    for peer in peers() {
        let scratch = site(peer);
        scratch.file("response", "-L . -l site");
        let mut inputs = vec!["-lsite", "-louter", "-Wl,-lsite", "@response", "-l:libsite.so"];
        if peer == "openmpi" || cfg!(target_arch = "x86_64") {
            inputs.extend(["site.o", "-lstatic", "libbare.so"]);
        }
        let link = |abi: &str, input: &str| {
            let job = tool("mpicc").env("HAWSER_ABI", abi).directory(scratch.path());
            job.args(["main.c", "-L.", input, "-Wl,-rpath,$ORIGIN"]).run()
        };
        for abi in ["standard", "openmpi", "mpich"].into_iter().filter(|abi| *abi != peer) {
            for input in &inputs {
                link(abi, input).failed(1, &["was built for", &format!("HAWSER_ABI={peer}")]);
            }
        }
        assert!(!program(&scratch).exists());
        link(peer, "-lsite").healthy();
        mpirun(2).arg(program(&scratch)).run().healthy();
    }
}

#[test]
fn objects_for_link_time_optimisation_and_mpichs_rarer_handles_are_judged_too() {
    let scratch = Scratch::default();
    scratch.file("main.c", MAIN);
    let refuses = |compiler: &str, source: &str, abi: &str| {
        scratch.file("site.c", format!("#include <mpi.h>\n{source}"));
        shell(&scratch, &format!("{compiler} -c site.c; rm -f libsite.a; gcc-ar rc libsite.a site.o"))
            .run()
            .healthy();
        for input in ["site.o", "libsite.a"] {
            let link = tool("mpicc").args(["-flto", "main.c", input]).directory(scratch.path()).run();
            link.failed(1, &[input, &format!("HAWSER_ABI={abi}")]);
        }
    };
    for peer in peers() {
        refuses(&format!("mpicc.{peer} -O2 -flto"), LIBRARY, peer);
        refuses(&format!("\"${{0%hawser}}mpicc\" --abi={peer} -O2 -flto"), LIBRARY, peer);
    }
    if Abi::Mpich.is_available() {
        for (options, source) in [
            ("-O2", "int f(MPI_Comm c, void *p) { return MPI_Bcast(p, 1, MPI_UINT64_T, 0, c); }"),
            ("-O2", "MPI_Datatype t = MPI_SHORT; int f(int *n) { return MPI_Type_size(t, n); }"),
            ("-O0", "int f(int *n) { MPI_Datatype t = MPI_SHORT; return MPI_Type_size(t, n); }"),
            ("-O2", "int f(MPI_Comm c) { return MPI_Comm_set_errhandler(c, MPI_ERRORS_RETURN); }"),
            ("-O2 -g", "int f(MPI_Comm c) { MPI_Status s; return MPI_Probe(0, 0, c, &s); }"),
        ] {
            refuses(&format!("mpicc.mpich {options}"), source, "mpich");
        }
    }
}

#[test]
fn under_cmake_a_mixed_link_fails_with_the_cure_and_the_cure_works() {
    for peer in peers().filter(|_| have("CMake", &["cmake", "make"])) {
        let scratch = site(peer);
        scratch.file(
            "CMakeLists.txt",
            "cmake_minimum_required(VERSION 3.10)\nproject(mixed C)\nfind_package(MPI REQUIRED)\n\
             add_executable(a.out main.c)\ntarget_link_libraries(a.out MPI::MPI_C ${CMAKE_SOURCE_DIR}/libsite.so)\n",
        );
        let build = |abi: &str| {
            let script =
                format!(r#"eval "$("$0" env --abi={abi})"; cmake -B {abi} .; MAKEFLAGS= make -C {abi}"#);
            shell(&scratch, &script).run()
        };
        build("standard").failed(2, &["libsite.so", &format!("HAWSER_ABI={peer}")]);
        build(peer).healthy();
        mpirun(2).arg(scratch.path().join(peer).join("a.out")).run().healthy();
    }
}

#[test]
fn the_flags_for_build_systems_suit_each_linker_with_and_without_link_time_optimisation() {
    let scratch = Scratch::default();
    scratch.file("main.c", format!("{LIBRARY}\n{MAIN}"));
    for linker in ["bfd", "gold", "mold"].into_iter().filter(|name| have("linkers", &[&format!("ld.{name}")]))
    {
        for options in ["", "-flto"] {
            let script = format!(
                r#"mpicc=${{0%hawser}}mpicc; cc -fuse-ld={linker} {options} main.c $($mpicc --showme:compile) $($mpicc --showme:link)"#
            );
            shell(&scratch, &script).run().healthy();
            mpirun(2).arg(program(&scratch)).run().healthy();
        }
    }
}

#[test]
fn only_what_the_linker_takes_is_judged() {
    for peer in peers() {
        let scratch = site(peer);
        let mpicc =
            |arguments: &str| tool("mpicc").args(arguments.split(' ')).directory(scratch.path()).run();
        mpicc("-c site.c -o own.o").healthy();
        Job::new("ar").args(["rc", "libsite.a", "own.o"]).directory(scratch.path()).run().healthy();
        mpicc("main.c -MD -MT site.o -L. -Wl,-Bstatic -lsite -Wl,-Bdynamic").healthy();
        mpirun(2).arg(program(&scratch)).run().healthy();
    }
}

#[test]
fn a_handle_of_mpichs_that_the_link_has_missed_names_the_cure() {
    let scratch = Scratch::default();
    let main = "#include <mpi.h>\nvolatile long world = 0x44000000;\nint main() { return MPI_Init(0, 0), MPI_Barrier((MPI_Comm)world); }";
    tool("mpicc").arg(scratch.file("main.c", main)).directory(scratch.path()).run().healthy();
    mpirun(1).arg(program(&scratch)).run().failed(5, &["HAWSER_ABI=mpich"]);
}

#[test]
fn our_own_objects_for_another_abi_are_refused() {
    let scratch = Scratch::default();
    let mut sources = vec![("mpicc", scratch.file("main.c", MAIN))];
    if have("Fortran", &["gfortran"]) {
        sources.push(("mpifort", repository().join("tests/programs/fortran/fixed_form.f")));
    }
    for (wrapper, source) in sources {
        for (built, linked) in [("standard", "openmpi"), ("openmpi", "mpich"), ("mpich", "standard")] {
            let job = |abi| {
                tool(wrapper)
                    .env("HAWSER_ABI", abi)
                    .env("XDG_CACHE_HOME", build_folder())
                    .directory(scratch.path())
            };
            job(built).args(["-c", "-o", "one.o"]).arg(&source).deadline(180).run().healthy();
            job(linked)
                .arg("one.o")
                .deadline(180)
                .run()
                .failed(1, &["one.o", &format!("HAWSER_ABI={built}")]);
        }
    }
}

#[test]
fn the_module_has_help_conflicts_with_another_hawser_and_unloads_cleanly() {
    if have("module files", &["modulecmd"]) {
        let scratch = Scratch::default();
        let script = r#"mkdir hawser; "$0" env --module | tee hawser/1 >hawser/2; export MODULEPATH=$PWD
            module() { eval "$(modulecmd bash "$@")"; }
            module help hawser/1 2>&1 | grep -c 'built for Open MPI or MPICH'
            module load hawser/1; module load --no-auto hawser/2 2>/dev/null || true; echo "$LOADEDMODULES"
            module unload hawser/1; echo "${MPI_HOME-}${HAWSER_DEFAULT_ABI-}${PKG_CONFIG_PATH-}""#;
        let outcome = shell(&scratch, &format!("unset PKG_CONFIG_PATH LOADEDMODULES; {script}")).run();
        assert_eq!(outcome.healthy(), "1\nhawser/1\n\n");
    }
}
