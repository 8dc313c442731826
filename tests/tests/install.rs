//! The compiler wrappers, and the tree as `make install` leaves it.

use hawser_tests::{Abi, Job, Scratch, compile, have, prefix, repository, tool};

#[test]
fn the_wrapper_behaves_like_the_compiler_in_every_mode() {
    let scratch = Scratch::default();
    let source = repository().join("tests/programs/launch/hello.c");
    let mpicc = || tool("mpicc").directory(scratch.path());
    assert!(
        mpicc()
            .arg("-E")
            .arg(&source)
            .run()
            .healthy()
            .contains(prefix().join("include/mpi.h").to_str().unwrap())
    );
    mpicc().args(["-Werror", "-c"]).arg(&source).run().healthy();
    mpicc().arg("hello.o").run().healthy();
    assert_eq!(Job::new(scratch.path().join("a.out")).run().healthy(), "0 of 1, sum 0, on Hawser\n");
    for arguments in [&["-v"][..], &["--version"], &[]] {
        let (ours, plain) = (mpicc().args(arguments).run(), Job::new("cc").args(arguments).run());
        assert_eq!((ours.status, ours.stdout, ours.stderr), (plain.status, plain.stdout, plain.stderr));
    }
    mpicc().env("HAWSER_CC", "no-such-cc").arg("hello.o").run().failed(1, &["no-such-cc", "HAWSER_CC"]);
}

#[test]
fn show_prints_a_command_that_works_and_links_only_when_asked() {
    let scratch = Scratch::default();
    let shown =
        tool("mpicc").args(["-show", "-o", "my program"]).arg(repository().join("examples/pi.c")).run();
    Job::new("sh").args(["-c", shown.healthy()]).directory(scratch.path()).run().healthy();
    assert!(Job::new(scratch.path().join("my program")).run().healthy().contains("pi is 3.1415926536"));
    assert!(tool("mpicc").arg("-show").run().healthy().contains("-lmpi_abi"));
    assert!(!tool("mpicc").args(["-show", "-c", "a.c"]).run().healthy().contains("-lmpi_abi"));
}

#[test]
fn mpicxx_builds_cpp() {
    if have("mpicxx", &["c++"]) {
        let scratch = Scratch::default();
        let text = "#include <iostream>\n#include <mpi.h>\n\
                    int main() { int n; MPI_Init(0, 0); MPI_Comm_size(MPI_COMM_WORLD, &n); std::cout << n; MPI_Finalize(); }";
        tool("mpicxx")
            .args(["-Wall", "-Werror"])
            .arg(scratch.file("a.cc", text))
            .directory(scratch.path())
            .run()
            .healthy();
        assert_eq!(Job::new(scratch.path().join("a.out")).run().healthy(), "1");
    }
}

#[test]
fn an_installed_tree_works_after_a_move_to_an_awkward_path() {
    let scratch = Scratch::default();
    let (installed, moved) = (scratch.path().join("installed"), scratch.path().join("it's moved, $far"));
    let make =
        Job::new("make").env("MAKEFLAGS", "").args(["--assume-old=all", "install"]).directory(repository());
    make.arg(format!("PREFIX={}", installed.display())).run().healthy();
    let build = |tree: &std::path::Path, name: &str| {
        let program = scratch.path().join(name);
        Job::new(tree.join("bin/mpicc"))
            .arg(repository().join("tests/programs/launch/hello.c"))
            .arg("-o")
            .arg(&program)
            .run()
            .healthy();
        program
    };
    let mut programs = vec![build(&installed, "before")];
    std::fs::rename(&installed, &moved).unwrap();
    programs.push(build(&moved, "after"));
    programs.extend(Abi::OpenMpi.is_available().then(|| compile("launch/hello", Abi::OpenMpi)));
    for program in programs {
        let job =
            Job::new(moved.join("bin/mpirun")).args(["-H", "localhost,a", "--agent"]).arg(scratch.agent());
        let outcome = job
            .arg(program)
            .arg("grep -q \"it's moved.*/lib/.*\\.so\" /proc/$PPID/maps && ! grep /prefix/ /proc/$PPID/maps")
            .run();
        assert_eq!(outcome.sorted_lines(), ["0 of 2, sum 1, on Hawser", "1 of 2, sum 1, on Hawser"]);
    }
}
