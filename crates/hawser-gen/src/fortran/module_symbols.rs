//! The contents of the peers' modules, under the names that each compiler gives them.

use super::symbols::{export, spellings};
use crate::Abi;
use crate::constant::predefined;
use crate::kind::HANDLES;

/// A module's procedure, as gfortran, Intel's compilers, flang and nvfortran name it.
pub(super) fn in_module(module: &str, name: &str) -> [String; 4] {
    [
        format!("__{module}_MOD_{name}"),
        format!("{module}_mp_{name}_"),
        format!("_QM{module}P{name}"),
        format!("{module}_{name}_"),
    ]
}

/// A named constant. nvfortran has no symbol for one.
fn constant_in_module(module: &str, name: &str) -> [String; 3] {
    [format!("__{module}_MOD_{name}"), format!("{module}_mp_{name}_"), format!("_QM{module}EC{name}")]
}

/// C source for the Fortran library.
pub(super) fn of_peer(abi: Abi) -> String {
    match abi {
        Abi::Standard => String::new(),
        Abi::OpenMpi => {
            let types = derived_types(&["mpi_f08_types", "mpi_types"], "mpi_f08_types", false);
            named_handles(abi) + &types + &open_mpis_procedures()
        }
        Abi::Mpich => {
            let types = derived_types(&["mpi_f08_types", "mpi_constants"], "mpi_c_interface_types", true);
            named_handles(abi) + &types + &mpichs_procedures()
        }
    }
}

fn named_handles(abi: Abi) -> String {
    let mut text = String::new();
    for handle in predefined() {
        let (Some(name), Some(int)) = (handle.name, handle.int(abi)) else { continue };
        let name = format!("mpi_{}", name.to_lowercase());
        let mut symbols = Vec::new();
        if abi == Abi::Mpich {
            symbols.extend(constant_in_module("mpi_f08_compile_constants", &name));
        } else {
            // Open MPI has second names for some.
            let other = match name.as_str() {
                "mpi_cxx_float_complex" => Some("mpi_cxx_complex"),
                name => name.strip_suffix("_t"),
            };
            for name in other.into_iter().chain([name.as_str()]) {
                symbols.extend(constant_in_module("mpi_f08_types", name));
                symbols.push(format!("ompi_f08_{name}"));
            }
        }
        text.extend(symbols.iter().map(|symbol| format!("const int {symbol} = {int};\n")));
    }
    text
}

/// The tables with which gfortran passes a type as `class(*)`. Those of C's pointers lie in the first module that
/// uses them.
fn derived_types(modules: &[&str], of_pointers: &str, has_streams: bool) -> String {
    let handles = HANDLES.iter().map(|kind| format!("Mpi_{}", kind.name));
    let handles = handles.chain(has_streams.then(|| "Mpix_stream".to_owned())).map(|name| (name, "MPI_Fint"));
    let mut text = String::new();
    for (number, (name, c)) in handles.chain([("Mpi_status".to_owned(), "MPI_Status")]).enumerate() {
        let table = |module| format!("DERIVED_TYPE({module}, {module}_{name}, {c}, {})\n", number + 1);
        text.extend(modules.iter().map(table));
    }
    for (name, hash) in [("C_ptr", 100), ("C_funptr", 101)] {
        text += &format!("DERIVED_TYPE({of_pointers}, __iso_c_binding_{name}, MPI_Aint, {hash})\n");
    }
    text
}

fn open_mpis_procedures() -> String {
    export(["ompi", "pompi"].map(|prefix| format!("{prefix}_buffer_detach_f08")), "f_buffer_detach")
        // Open MPI 5 misspells this one.
        + &export(spellings("pmpi_ineighbor_alltoallv_init_f08"), "f_neighbor_alltoallv_init")
}

fn mpichs_procedures() -> String {
    let mut text = String::new();
    // MPICH 4.0 had these three before the standard named them.
    for what in ["class", "code", "string"] {
        let names = ["mpi", "pmpir"].map(|prefix| spellings(&format!("{prefix}_delete_error_{what}_f08")));
        text += &export(names.concat(), &format!("f_remove_error_{what}"));
    }
    let mut of_types = |name: String, function| text += &export(in_module("mpi_f08_types", &name), function);
    for prefix in ["mpi", "pmpi"] {
        for way in ["f2f08", "f082f", "c2f08", "f082c"] {
            of_types(format!("{prefix}_status_{way}"), "f_status_f2f08");
        }
        for kind in HANDLES.iter().map(|kind| kind.name).chain(["type"]) {
            for way in ["c2f", "f2c"] {
                of_types(format!("{prefix}_{kind}_{way}"), "same_handle");
            }
        }
    }
    for way in ["c_assign_f08", "f08_assign_c", "c_assgn_f08", "f08_assgn_c", "c_assgn_f", "f_assgn_c"] {
        of_types(format!("mpi_status_{way}"), "assign_status");
    }
    text
}
