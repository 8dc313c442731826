//! The link scripts that turn the one archive into one ABI's shared library.

use crate::Abi;
use crate::constant::predefined;
use crate::fortran::symbols::in_c_library;
use crate::procedure::{extensions, procedures};

/// Open MPI's predefined attribute callbacks are functions, exported after `OMPI_C_MPI_` and an object's prefix.
const OPENMPI_CALLBACKS: [&str; 3] = ["NULL_COPY_FN", "DUP_FN", "NULL_DELETE_FN"];

/// Each exported function, with the symbol that it has in the archive.
fn functions(abi: Abi) -> Vec<(String, String)> {
    // How one of our libraries ends the job through another that is in the same process.
    let mut functions = vec![("Hawser_end_job".to_owned(), "hawser_end_job".to_owned())];
    functions.push(("Hawser_set_language".to_owned(), "hawser_set_language".to_owned()));
    if abi == Abi::Standard {
        // For the program of `hawser selftest`.
        functions.extend(
            ["end_failures", "fail_path", "name_path"]
                .map(|name| (format!("Hawser_{name}"), format!("hawser_{name}"))),
        );
    }
    for procedure in procedures().into_iter().chain(extensions(abi)) {
        let named = |prefix| (format!("{prefix}_{}", procedure.name), procedure.symbol(abi));
        functions.extend(procedure.prefixes(abi).into_iter().map(named));
    }
    if abi == Abi::OpenMpi {
        functions.push(("ompi_op_set_cxx_callback".to_owned(), "Hawser_set_cxx_function.openmpi".to_owned()));
        for callback in OPENMPI_CALLBACKS {
            let symbol = format!("hawser_{}", callback.to_lowercase());
            functions.extend(
                ["", "COMM_", "TYPE_", "WIN_"]
                    .map(|object| (format!("OMPI_C_MPI_{object}{callback}"), symbol.clone())),
            );
        }
    }
    if abi == Abi::Mpich {
        functions.push(("MPIR_Dup_fn".to_owned(), "hawser_dup_fn".to_owned()));
    }
    functions.extend(in_c_library(abi));
    functions
}

fn objects(abi: Abi) -> Vec<String> {
    let mut objects = Vec::new();
    if abi == Abi::OpenMpi {
        objects.extend(predefined().iter().filter_map(|handle| handle.openmpi_object).map(String::from));
        objects.dedup();
    }
    if abi == Abi::Mpich {
        objects.extend(["MPI_UNWEIGHTED", "MPI_WEIGHTS_EMPTY", "MPI_T_PVAR_ALL_HANDLES"].map(String::from));
    }
    objects
}

/// Pulls the entry points out of the archive, and gives each its `MPI_` and `PMPI_` names.
pub fn aliases(abi: Abi) -> String {
    let aliases =
        functions(abi).into_iter().map(|(name, symbol)| format!("EXTERN({symbol})\n{name} = {symbol};\n"));
    aliases.chain(objects(abi).iter().map(|object| format!("EXTERN({object})\n"))).collect()
}

/// What `fortran/in_c_library.c` defines under its own names.
const SENTINELS: &str = "MPI_F_* MPI_F08_STATUS* MPIR_F_* MPIR_F08_* mpi_fortran_* MPI_FORTRAN_* mpipriv* MPIPRIV* \
    mpifcmb* MPIFCMB* *mpi_f08_link_constants* mpirinitf_";

/// An unnamed version script: no ABI versions its symbols.
pub fn exports(abi: Abi) -> String {
    let names = functions(abi)
        .into_iter()
        .map(|(name, _)| name)
        .chain(objects(abi))
        .chain(SENTINELS.split(' ').map(String::from));
    let globals: String = names.map(|name| format!("    {name};\n")).collect();
    format!("{{\n  global:\n{globals}  local: *;\n}};\n")
}
