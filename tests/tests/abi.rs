//! Our three binary interfaces, against the headers and the library that define them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use hawser_gen::Abi::{Mpich, OpenMpi, Standard};
use hawser_gen::constant::predefined;
use hawser_gen::emit::header::prototype;
use hawser_gen::kind::HANDLES;
use hawser_gen::procedure::{extensions, procedures};
use hawser_tests::{
    Abi, Job, Scratch, compile, compile_with, exports, have, mpirun, prefix, reference, repository, tool,
};

fn our_header() -> PathBuf {
    prefix().join("include/mpi.h")
}

fn reference_header() -> Option<PathBuf> {
    reference("include/mpi_abi.h")
}

/// The header of each release of each peer that is here, with ours for the same ABI.
fn peer_headers() -> Vec<(hawser_gen::Abi, PathBuf, PathBuf)> {
    let debians_mpich = || {
        let shown = Job::new("mpicc.mpich").arg("-show").run();
        Path::new(shown.healthy().split_whitespace().find_map(|word| word.strip_prefix("-I")).unwrap())
            .join("mpi.h")
    };
    let headers = [
        (OpenMpi, Abi::OpenMpi.is_available().then(|| open_mpi("incdirs", "mpi.h"))),
        (OpenMpi, reference("openmpi/include/mpi.h")),
        (Mpich, Abi::Mpich.is_available().then(debians_mpich)),
        (Mpich, reference("include/mpi.h")),
    ];
    let ours = |abi: hawser_gen::Abi| prefix().join(format!("include/hawser/{}/mpi.h", abi.name()));
    headers.into_iter().filter_map(|(abi, theirs)| Some((abi, theirs?, ours(abi)))).collect()
}

fn open_mpi(what: &str, file: &str) -> PathBuf {
    let folders = Job::new("mpicc.openmpi").arg(format!("--showme:{what}")).run();
    let found = folders
        .healthy()
        .split_whitespace()
        .map(|folder| Path::new(folder).join(file))
        .find(|path| path.exists());
    found.unwrap_or_else(|| panic!("Open MPI has no {file}"))
}

fn library(abi: hawser_gen::Abi) -> PathBuf {
    match abi {
        Standard => prefix().join("lib/libmpi_abi.so.1"),
        peer => prefix().join(format!("lib/hawser/libhawser-{}.so", peer.name())),
    }
}

/// The words of a header that start with `MPI_`, macros included.
fn names_in(header: &Path) -> BTreeSet<String> {
    let text = Job::new("cc").args(["-E", "-P", "-dD", "-I"]).arg(header.parent().unwrap()).arg(header).run();
    let words = text.healthy().split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_');
    words.filter(|word| word.starts_with("MPI_")).map(String::from).collect()
}

/// Builds and runs a C program of `declarations` and `statements` that includes `header`.
fn run_c(header: &Path, declarations: &str, statements: &str, flags: &[&Path]) -> String {
    let scratch = Scratch::default();
    let includes = format!("#include <stddef.h>\n#include <stdio.h>\n#include {header:?}");
    let source =
        scratch.file("check.c", format!("{includes}\n{declarations}\nint main(void) {{\n{statements}}}\n"));
    let program = scratch.path().join("check");
    Job::new("cc")
        .args(["-Werror", "-Wno-deprecated-declarations", "-I"])
        .arg(header.parent().unwrap())
        .arg("-o")
        .arg(&program)
        .arg(source)
        .args(flags)
        .run()
        .healthy();
    Job::new(program).run().healthy().to_owned()
}

fn print(expression: &str) -> String {
    format!("printf(\"%s %lld\\n\", {expression:?}, (long long)({expression}));\n")
}

#[test]
fn mpi_h_has_every_constant_and_layout_of_the_standard_abi() {
    let Some(reference) = reference_header() else { return };
    let fields = ["MPI_SOURCE", "MPI_TAG", "MPI_ERROR"];
    let mut expressions: Vec<_> =
        names_in(&reference).into_iter().filter(|name| *name == name.to_uppercase()).collect();
    expressions.retain(|name| name != "MPI_H_ABI" && !fields.contains(&name.as_str()));
    assert!(expressions.len() > 300);
    // Pointers are as wide as the cast, and the size tells an int from a handle or an offset.
    expressions.extend(expressions.clone().iter().map(|name| format!("sizeof({name})")));
    expressions.extend(fields.map(|field| format!("offsetof(MPI_Status, {field})")));
    expressions.extend(["sizeof(MPI_Status)", "_Alignof(MPI_Status)"].map(String::from));
    let statements: String = expressions.iter().map(|expression| print(expression)).collect();
    let (ours, theirs) =
        (run_c(&our_header(), "", &statements, &[]), run_c(&reference, "", &statements, &[]));
    for (ours, theirs) in ours.lines().zip(theirs.lines()) {
        assert_eq!(ours, theirs);
    }
}

/// C lets a declaration be repeated only with the same type.
#[test]
fn mpi_h_declares_types_and_procedures_as_the_standard_abi_does() {
    let Some(reference) = reference_header() else { return };
    let ours = fs::read_to_string(our_header()).unwrap();
    let repeated = ours
        .lines()
        .filter(|line| line.ends_with(';') && !line.starts_with([' ', '}']) && !line.contains('{'));
    run_c(&reference, &repeated.collect::<Vec<_>>().join("\n"), "", &[]);

    let (ours, theirs) = (names_in(&our_header()), names_in(&reference));
    for procedure in procedures().into_iter().filter(|procedure| !procedure.is("removed")) {
        let name = format!("MPI_{}", procedure.name);
        assert!(
            theirs.contains(&name)
                || ["_c2f", "_f2c", "_f2f08", "_f082", "Session_set_info"]
                    .iter()
                    .any(|part| name.contains(part)),
            "{name} is not standard"
        );
    }
    let text = fs::read_to_string(&reference).unwrap();
    for line in text.lines().filter(|line| {
        line.starts_with("typedef") && !line.contains("MPIX_") && !line.contains("typedef MPI_ABI_")
    }) {
        let words = line.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_');
        assert!(
            words.filter(|word| word.starts_with("MPI_")).all(|word| ours.contains(word)),
            "mpi.h lacks {line}"
        );
    }
}

#[test]
fn mpi_h_is_clean_in_every_dialect() {
    let scratch = Scratch::default();
    let body = "int f(MPI_Request *r) { return MPI_Waitall(2, r, MPI_STATUSES_IGNORE) + MPI_Barrier(MPI_COMM_WORLD); }";
    let source = scratch.file("dialect.c", format!("#include <mpi.h>\n#include <mpi.h>\n{body}\n"));
    let cxx = if have("mpi.h in C++", &["g++"]) { &["c++98", "c++11", "c++20"][..] } else { &[] };
    for dialect in ["c89", "c99", "c11", "c17", "c2x"].iter().chain(cxx) {
        let language = if dialect.contains('+') { "-xc++" } else { "-xc" };
        let flags =
            [language, &format!("-std={dialect}"), "-pedantic", "-Wall", "-Wextra", "-Werror", "-O2", "-c"];
        tool("mpicc").args(flags).arg(&source).directory(scratch.path()).run().healthy();
    }
}

#[test]
fn every_constant_suits_cpp_that_forbids_old_casts_and_zero_pointers() {
    if !have("mpi.h in C++", &["g++"]) {
        return;
    }
    for folder in ["", "hawser/openmpi", "hawser/mpich"].map(|name| prefix().join("include").join(name)) {
        let header = fs::read_to_string(folder.join("mpi.h")).unwrap();
        let names = header.lines().filter_map(|line| line.strip_prefix("#define MPI_")?.split(' ').next());
        let uses: String = names.map(|name| format!("auto is_{name} = MPI_{name};\n")).collect();
        let warnings = ["-Wold-style-cast", "-Wzero-as-null-pointer-constant", "-Wall", "-Wextra", "-Werror"];
        let job = Job::new("g++").args(warnings).args(["-fsyntax-only", "-xc++", "-", "-I"]).arg(folder);
        job.input(format!("#include <mpi-ext.h>\n{uses}")).run().healthy();
    }
}

#[test]
fn constants_and_layouts_agree_with_each_peers_header() {
    for (abi, theirs, ours) in peer_headers() {
        let known = names_in(&theirs);
        let mut expressions: Vec<_> = names_in(&ours).intersection(&known).cloned().collect();
        let fields = ["MPI_SOURCE", "MPI_TAG", "MPI_ERROR"];
        // Releases differ in the version and in the datatypes that they were built without, Open MPI's header
        // makes the removed names an error, and the predefined callbacks are functions.
        let varies = [
            "VERSION",
            "MPI_LB",
            "MPI_UB",
            "_FN",
            "MPI_INTEGER16",
            "MPI_F_STATUS",
            "MPI_F08_",
            "HVECTOR_INTEGER",
            "HINDEXED_INTEGER",
            "STRUCT_INTEGER",
        ];
        expressions.retain(|name| {
            *name == name.to_uppercase()
                && !fields.contains(&&**name)
                && !varies.iter().any(|part| name.contains(part))
        });
        assert!(expressions.len() > 280, "{theirs:?}");
        expressions.extend(fields.map(|field| format!("offsetof(MPI_Status, {field})")));
        expressions.extend(
            HANDLES
                .iter()
                .map(|kind| format!("MPI_{}", kind.c))
                .chain(["MPI_Status".into()])
                .filter(|name| known.contains(name))
                .map(|name| format!("sizeof({name})")),
        );
        // An address is told by its distance from another object of the library.
        let handles: Vec<_> =
            predefined().iter().filter_map(|handle| Some(format!("MPI_{}", handle.name?))).collect();
        for expression in expressions.iter_mut().filter(|name| abi == OpenMpi && handles.contains(name)) {
            *expression = format!("(char *){expression} - (char *)MPI_COMM_WORLD");
        }
        let statements: String = expressions.iter().map(|expression| print(expression)).collect();
        let rpath = PathBuf::from(format!("-Wl,-rpath,{}", prefix().join("lib/hawser").display()));
        let library = library(abi);
        let flags = [&*library, &rpath, "-fPIC".as_ref()];
        let [ours, printed] = [&ours, &theirs].map(|header| run_c(header, "", &statements, &flags));
        let differences: Vec<_> =
            ours.lines().zip(printed.lines()).filter(|(ours, theirs)| ours != theirs).collect();
        assert_eq!(differences, [], "{theirs:?}");
    }
}

#[test]
fn prototypes_agree_with_each_peers_header() {
    for (_, theirs, _) in peer_headers() {
        let known = names_in(&theirs);
        let declared = procedures().into_iter().filter(|procedure| {
            !procedure.is("removed") && known.contains(&format!("MPI_{}", procedure.name))
        });
        // A peer may define one as a macro.
        let repeated =
            declared.map(|each| format!("#undef PMPI_{}\n{}", each.name, prototype(&each, "PMPI")));
        // The peers disagree about `const`, which is no part of an ABI.
        run_c(&theirs, &repeated.collect::<String>(), "", &["-Dconst=".as_ref()]);
    }
}

#[test]
fn fortran_handles_agree_with_open_mpis() {
    if Abi::OpenMpi.is_available() {
        let fortran = ["mpif-handles.h", "mpif-io-handles.h"]
            .map(|file| fs::read_to_string(open_mpi("incdirs", file)).unwrap())
            .concat();
        for handle in predefined() {
            let (Some(name), Some(int)) = (handle.name, handle.int(OpenMpi)) else { continue };
            let is_newer = ["SESSION_NULL", "ERRORS_ABORT", "COMPLEX4"].contains(&name);
            assert!(fortran.contains(&format!("(MPI_{name}={int})")) || is_newer, "MPI_{name} is not {int}");
        }
    }
}

#[test]
fn every_predefined_object_of_open_mpi_is_exported_at_its_size() {
    if !Abi::OpenMpi.is_available() {
        return;
    }
    let (ours, theirs) = (exports(&library(OpenMpi)), exports(&open_mpi("libdirs", "libmpi.so")));
    let header = fs::read_to_string(open_mpi("incdirs", "mpi.h")).unwrap();
    let declared = |name: &str| header.contains(&format!("_t {name};"));
    let objects: Vec<_> = theirs.iter().filter(|(name, _)| declared(name)).collect();
    assert!(objects.len() > 90);
    for (name, size) in objects {
        assert_eq!(ours.get(name), Some(size), "{name}");
    }
    for callback in theirs.keys().filter(|name| name.starts_with("OMPI_C_")) {
        assert!(ours.contains_key(callback), "{callback}");
    }
}

#[test]
fn the_libraries_export_each_procedure_twice_their_extensions_and_a_few_private_names() {
    for abi in hawser_gen::Abi::ALL {
        let mut exported = exports(&library(abi));
        for procedure in procedures() {
            for prefix in ["MPI", "PMPI"] {
                assert_eq!(
                    exported.remove(&format!("{prefix}_{}", procedure.name)).is_some(),
                    (abi, prefix) != (OpenMpi, "MPI") || !procedure.name.ends_with("_c"),
                    "{}",
                    procedure.name
                );
            }
        }
        for procedure in extensions(abi) {
            for name in procedure.prefixes(abi).iter().map(|prefix| format!("{prefix}_{}", procedure.name)) {
                assert!(exported.remove(&name).is_some(), "{name}");
            }
        }
        let is_fortrans = |name: &str| {
            let starts =
                ["mpi_", "pmpi_", "__mpi_f08_", "_QMmpi_f08_", "mpipriv", "mpifcmb", "mpir_f", "mpirinitf_"];
            starts.iter().any(|start| name.starts_with(start) || name.to_lowercase().starts_with(start))
                || name.contains("MPI_") && name == name.to_uppercase()
        };
        let open_mpis = |name: &str| abi == OpenMpi && name.to_lowercase().starts_with("ompi_");
        exported.retain(|name, _| !open_mpis(name) && !is_fortrans(name) && name != "MPIR_Dup_fn");
        let private: &[&str] = match abi {
            Standard => &[
                "Hawser_end_failures",
                "Hawser_end_job",
                "Hawser_fail_path",
                "Hawser_name_path",
                "Hawser_set_language",
            ],
            _ => &["Hawser_end_job", "Hawser_set_language"],
        };
        assert_eq!(exported.into_keys().collect::<Vec<_>>(), private);
    }
    assert_eq!(exports(&prefix().join("lib/hawser/openmpi/libmpi.so.40")), BTreeMap::new());
}

#[test]
fn a_profiler_sees_the_programs_calls_and_none_of_ours() {
    for abi in Abi::available() {
        let source = repository().join("tests/programs/mpi/profiler.c");
        let linked_in = compile_with("mpi/profiled", abi, &[source.to_str().unwrap()]);
        let preloaded =
            format!("LD_PRELOAD={}", compile_with("mpi/profiler", abi, &["-shared", "-fPIC"]).display());
        for job in
            [mpirun(2).arg(linked_in), mpirun(2).args(["-x", &preloaded]).arg(compile("mpi/profiled", abi))]
        {
            assert_eq!(job.run().sorted_lines(), ["0 sends, 1 barriers", "1 sends, 1 barriers", "passed"]);
        }
    }
}

#[test]
fn a_process_that_starts_two_abis_is_refused() {
    let program = compile_with("mpi/two_abis", Abi::Standard, &["-ldl"]);
    let outcome = mpirun(1).arg(program).arg(library(OpenMpi)).run();
    let refusal = "MPI_Init: this process mixes code built for the Open MPI ABI with code built for the MPI standard ABI";
    outcome.failed(16, &["rank 0", refusal]);
}
