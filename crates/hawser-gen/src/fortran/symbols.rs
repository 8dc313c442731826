//! What Fortran programs import beside MPI's procedures: the predefined callbacks, `MPI_SIZEOF`, and the
//! contents of the peers' modules under the names that gfortran gives them.

use super::entries::older_names;
use crate::Abi;
use crate::constant::predefined;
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
        all.push((format!("__mpi_f08_callbacks_MOD_{}", name.to_lowercase()), symbol.clone()));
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
        .map(|prefix| ["f08", "f08ts"].map(|end| format!("{prefix}_f_sync_reg_{end}_")));
    text += &export(older_names("F_sync_reg", abi).into_iter().chain(synchronisers.concat()), "f_sync_reg");
    text + &sizes(abi) + &comparisons(abi) + &module_data(abi)
}

fn sizes(abi: Abi) -> String {
    let mut text = String::new();
    for (name, mpichs, bytes) in SIZES {
        let mut names = vec![format!("hawser_sizeof_{name}_")];
        if abi == Abi::OpenMpi {
            for rank in (1..=15).map(|rank| format!("r{rank}")).chain(["scalar".to_owned()]) {
                names.extend(["mpi", "pmpi"].map(|prefix| format!("{prefix}_sizeof_{name}_{rank}_")));
            }
        }
        if abi == Abi::Mpich {
            let has_kind = name.ends_with(|last: char| last.is_ascii_digit());
            names.push(format!("__mpi_f08_types_MOD_mpi_sizeof_{}{name}", if has_kind { "x" } else { "" }));
            for name in mpichs {
                names.extend(["", "v"].map(|end| format!("__mpi_sizeofs_MOD_mpi_sizeof_{name}{end}")));
            }
        }
        text += &format!("SIZEOF(sizeof_{name}, {bytes})\n{}", export(names, &format!("sizeof_{name}")));
    }
    text
}

fn comparisons(abi: Abi) -> String {
    let mut text = String::new();
    for (function, short, long) in [("same", "eq", "eq"), ("different", "ne", "neq")] {
        for kind in HANDLES.iter().map(|kind| kind.name) {
            let theirs = match abi {
                Abi::Standard => Vec::new(),
                Abi::OpenMpi => ["mpi_f08_types", "mpi_types"]
                    .map(|module| format!("__{module}_MOD_ompi_{kind}_op_{short}"))
                    .into(),
                Abi::Mpich => vec![
                    format!("__mpi_constants_MOD_{kind}{long}"),
                    format!("__mpi_f08_types_MOD_mpi_{kind}_{long}"),
                    format!("__mpi_f08_types_MOD_mpi_{kind}_f08_{long}_f"),
                    format!("__mpi_f08_types_MOD_mpi_{kind}_f_{long}_f08"),
                ],
            };
            text += &export(theirs.into_iter().chain([format!("hawser_{kind}_{short}_")]), function);
        }
    }
    text
}

/// The named handles, and the tables with which gfortran passes a type as `class(*)`.
fn module_data(abi: Abi) -> String {
    let (modules, constants) = match abi {
        Abi::Standard => return String::new(),
        Abi::OpenMpi => (["mpi_f08_types", "mpi_types"], &["__mpi_f08_types_MOD", "ompi_f08"][..]),
        Abi::Mpich => (["mpi_f08_types", "mpi_constants"], &["__mpi_f08_compile_constants_MOD"][..]),
    };
    let mut text = String::new();
    for handle in predefined() {
        let (Some(name), Some(int)) = (handle.name, handle.int(abi)) else { continue };
        text.extend(
            constants
                .iter()
                .map(|prefix| format!("const int {prefix}_mpi_{} = {int};\n", name.to_lowercase())),
        );
    }
    let types = HANDLES.iter().map(|kind| (kind.name, "MPI_Fint")).chain([("status", "MPI_Status")]);
    for (number, (name, c)) in types.enumerate() {
        text.extend(
            modules.map(|module| format!("DERIVED_TYPE({module}, Mpi_{name}, {c}, {})\n", number + 1)),
        );
    }
    if abi == Abi::Mpich {
        // MPICH 4.0 had these three before the standard named them.
        for what in ["class", "code", "string"] {
            let names = ["mpi", "pmpir"].map(|prefix| format!("{prefix}_delete_error_{what}_f08_"));
            text += &export(names, &format!("f_remove_error_{what}"));
        }
        let conversions = ["f2f08", "f082f", "c2f08", "f082c"];
        text +=
            &export(conversions.map(|way| format!("__mpi_f08_types_MOD_mpi_status_{way}")), "f_status_f2f08");
    }
    text
}
