//! What Fortran programs import beside MPI's procedures: the predefined callbacks, `MPI_SIZEOF` and the
//! comparison of handles.

use std::collections::BTreeSet;

use super::entries::older_names;
use super::module_symbols::{self, in_module};
use crate::Abi;
use crate::kind::HANDLES;

/// The ways in which compilers spell an external name.
pub(super) fn spellings(name: &str) -> [String; 4] {
    let lower = name.to_lowercase();
    [name.to_uppercase(), format!("{lower}_"), format!("{lower}__"), lower]
}

pub(super) fn export(names: impl IntoIterator<Item = String>, target: &str) -> String {
    names.into_iter().map(|name| format!("EXPORT({name}, {target})\n")).collect()
}

/// The predefined callbacks, each with the function of `fortran/in_c_library.c` that it is.
pub(super) fn callbacks() -> Vec<(String, String)> {
    let mut all = Vec::new();
    for object in ["", "COMM_", "TYPE_", "WIN_"] {
        for name in ["NULL_COPY_FN", "DUP_FN", "NULL_DELETE_FN"] {
            let language = if (object, name) == ("", "DUP_FN") { "fortran77" } else { "fortran" };
            all.push((format!("MPI_{object}{name}"), format!("hawser_{language}_{}", name.to_lowercase())));
        }
    }
    let conversions = ["MPI_CONVERSION_FN_NULL", "MPI_CONVERSION_FN_NULL_C"];
    all.extend(conversions.map(|name| (name.to_owned(), "hawser_fortran_conversion_fn_null".to_owned())));
    all
}

/// The Fortran functions that the C library exports, each with its symbol.
pub fn in_c_library(abi: Abi) -> Vec<(String, String)> {
    let mut all = Vec::new();
    for (name, symbol) in callbacks() {
        all.extend(spellings(&name).map(|spelling| (spelling, symbol.clone())));
        all.extend(in_module("mpi_f08_callbacks", &name.to_lowercase()).map(|name| (name, symbol.clone())));
        if abi == Abi::Mpich {
            all.extend(spellings(&format!("P{name}")).map(|spelling| (spelling, symbol.clone())));
        }
    }
    if abi == Abi::OpenMpi {
        all.push(("mpi_conversion_fn_null_f".to_owned(), "hawser_fortran_conversion_fn_null".to_owned()));
        for name in ["wtime_f90", "wtick_f90", "aint_add_f90", "aint_diff_f90"] {
            all.extend(
                spellings(&format!("mpi_{name}"))
                    .map(|spelling| (spelling, format!("hawser_fortran_{name}"))),
            );
        }
    }
    all
}

/// The types of `MPI_SIZEOF`: Open MPI's name for each, MPICH's names, and its size.
pub(super) const SIZES: [(&str, &[&str], usize); 12] = [
    ("character", &["ch", "ch1"], 1),
    ("logical", &["l", "l4"], 4),
    ("int8", &["i1"], 1),
    ("int16", &["i2"], 2),
    ("int32", &["i", "i4"], 4),
    ("int64", &["i8"], 8),
    ("real32", &["r", "r4"], 4),
    ("real64", &["d", "r8"], 8),
    ("real128", &[], 16),
    ("complex32", &["cx", "cx8"], 8),
    ("complex64", &["cx16"], 16),
    ("complex128", &[], 32),
];

/// C source for the Fortran library.
pub fn others(abi: Abi) -> String {
    let mut text = String::from(include_str!("../../table/fortran/others.c.in"));
    let synchronisers = ["mpi", "pmpi", "pmpir"]
        .map(|prefix| ["f08", "f08ts"].map(|end| format!("{prefix}_f_sync_reg_{end}")));
    let synchronisers = synchronisers.as_flattened().iter().flat_map(|name| spellings(name));
    text += &export(older_names("MPI_F_sync_reg", abi).into_iter().chain(synchronisers), "f_sync_reg");
    text + &converts(abi) + &sizes(abi) + &comparisons(abi) + &module_symbols::of_peer(abi)
}

/// Tests for `MPI_CONVERSION_FN_NULL` under every spelling, since a non-PIE program gives each alias an address of its
/// own.
fn converts(abi: Abi) -> String {
    let mut names = in_c_library(abi);
    names.retain(|(_, symbol)| symbol.ends_with("conversion_fn_null"));
    let (mut declarations, mut tests) = (String::new(), String::new());
    for (number, (name, _)) in names.iter().enumerate() {
        declarations += &format!("void no_conversion_{number}(void) __asm__({name:?});\n");
        tests += &format!(" && function != no_conversion_{number}");
    }
    format!("{declarations}int converts(void *function) {{ return 1{tests}; }}\n")
}

fn sizes(abi: Abi) -> String {
    let mut text = String::new();
    for (name, mpichs, bytes) in SIZES {
        let mut names = Vec::from(spellings(&format!("hawser_sizeof_{name}")));
        if abi == Abi::OpenMpi {
            for rank in (1..=15).map(|rank| format!("r{rank}")).chain(["scalar".to_owned()]) {
                names.extend(
                    ["mpi", "pmpi"]
                        .map(|prefix| spellings(&format!("{prefix}_sizeof_{name}_{rank}")))
                        .concat(),
                );
            }
        }
        if abi == Abi::Mpich {
            let has_kind = name.ends_with(|last: char| last.is_ascii_digit());
            names.extend(in_module(
                "mpi_f08_types",
                &format!("mpi_sizeof_{}{name}", if has_kind { "x" } else { "" }),
            ));
            for name in mpichs {
                names.extend(
                    ["", "v"]
                        .map(|end| in_module("mpi_sizeofs", &format!("mpi_sizeof_{name}{end}")))
                        .concat(),
                );
            }
        }
        text += &format!("SIZEOF(sizeof_{name}, {bytes})\n{}", export(names, &format!("sizeof_{name}")));
    }
    text
}

fn comparisons(abi: Abi) -> String {
    let mut text = String::new();
    for (function, short, long) in [("same", "eq", "eq"), ("different", "ne", "neq")] {
        let streams = (abi == Abi::Mpich).then_some(("mpix", "stream"));
        for (prefix, kind) in HANDLES.iter().map(|kind| ("mpi", kind.name)).chain(streams) {
            let mut names = BTreeSet::from(spellings(&format!("hawser_{kind}_{short}")));
            if abi == Abi::OpenMpi {
                for module in ["mpi_f08_types", "mpi_types"] {
                    names.extend(in_module(module, &format!("ompi_{kind}_op_{short}")));
                }
            }
            if abi == Abi::Mpich {
                names.extend(in_module("mpi_constants", &format!("{kind}{long}")));
                // Intel MPI and MPICH 3 have the short spelling where a handle meets an integer.
                let mixed = [short, long].map(|word| [format!("f08_{word}_f"), format!("f_{word}_f08")]);
                for ending in mixed.concat().into_iter().chain([long.to_owned()]) {
                    names.extend(in_module("mpi_f08_types", &format!("{prefix}_{kind}_{ending}")));
                }
            }
            text += &export(names, function);
        }
    }
    text
}
