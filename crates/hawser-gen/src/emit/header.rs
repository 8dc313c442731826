//! Each ABI's `mpi.h`, and C prototypes.

use crate::Abi;
use crate::constant::{Constant, constants, error_classes, fault_constants, predefined};
use crate::kind::{HANDLES, HandleKind, Kind};
use crate::procedure::{Direction, Parameter, Procedure, Returns, Shape, extensions, procedures};

pub fn mpi_h(abi: Abi) -> String {
    let constants: Vec<_> =
        constants().into_iter().chain(error_classes().into_iter().map(|class| class.constant)).collect();
    let enumerations = ["MPI_T_cb_safety", "MPI_T_source_order"];
    let macros =
        constants.iter().filter(|each| !each.c.as_deref().is_some_and(|c| enumerations.contains(&c)));
    let mut defined: String = macros.filter_map(|constant| definition(constant, abi)).collect();
    if abi == Abi::OpenMpi {
        defined += &fault_definitions(abi, "MPI_");
    }
    for c in enumerations {
        let members = constants.iter().filter(|constant| constant.c.as_deref() == Some(c));
        let members: Vec<_> = members
            .filter_map(|each| Some(format!("    MPI_{} = {}", each.name, each.value(abi)?)))
            .collect();
        defined += &format!("\ntypedef enum {c} {{\n{}\n}} {c};\n", members.join(",\n"));
    }

    let mut procedures = procedures();
    procedures.retain(|procedure| abi != Abi::Standard || !procedure.is("removed"));
    let prototypes = |prefix| {
        let declared = procedures.iter().filter(|procedure| prefix == "PMPI" || procedure.is_public(abi));
        declared.map(|procedure| prototype(procedure, prefix)).collect::<String>()
    };
    let layouts = match abi {
        Abi::Standard => include_str!("../../table/header/standard.h.in"),
        Abi::OpenMpi => include_str!("../../table/header/openmpi.h.in"),
        Abi::Mpich => include_str!("../../table/header/mpich.h.in"),
    };
    include_str!("../../table/header/mpi.h.in")
        .replace("@LAYOUTS@\n", layouts)
        .replace("@ABI@", abi.name())
        .replace("@VERSION@", env!("CARGO_PKG_VERSION"))
        .replace("@HANDLES@\n", &HANDLES.iter().map(|kind| handles(kind, abi)).collect::<String>())
        .replace("@CONSTANTS@\n", &defined)
        .replace("@PROCEDURES@\n", &prototypes("MPI"))
        .replace("@PROFILING@\n", &prototypes("PMPI"))
        .replace("@EXTENSIONS@\n", &if abi == Abi::Mpich { mpichs_extensions() } else { String::new() })
}

fn mpichs_extensions() -> String {
    include_str!("../../table/header/mpich_extensions.h.in").to_owned() + &working_extensions(Abi::Mpich)
}

/// Open MPI declares its extensions in a header of their own. MPICH has them in `mpi.h`.
pub fn mpi_ext_h(abi: Abi) -> String {
    let mut declared = if abi == Abi::Mpich { String::new() } else { working_extensions(abi) };
    if abi == Abi::OpenMpi {
        declared.insert_str(0, "#define OMPI_HAVE_MPI_EXT_PCOLLREQ 1\n\n");
    }
    include_str!("../../table/header/mpi-ext.h.in").replace("@EXTENSIONS@\n", &declared)
}

/// Declares the extensions that work. Unsupported ones are left out, so that new code fails at compile time.
fn working_extensions(abi: Abi) -> String {
    let mut working = extensions(abi);
    working.retain(|procedure| procedure.prefix == "MPIX" && procedure.absent_feature().is_none());
    let prototypes = working.iter().flat_map(|each| ["MPIX", "PMPIX"].map(|prefix| prototype(each, prefix)));
    fault_definitions(abi, "MPIX_") + "\n" + &prototypes.collect::<String>()
}

fn fault_definitions(abi: Abi, prefix: &str) -> String {
    let named = fault_constants(abi).into_iter().filter(|(name, _)| name.starts_with(prefix));
    named.map(|(name, value)| format!("#define {name} {value}\n")).collect()
}

fn definition(constant: &Constant, abi: Abi) -> Option<String> {
    let value = match (constant.value(abi)?, &constant.c) {
        (value, Some(c)) if constant.is_address() => pointer(c, value),
        (value, Some(c)) => format!("HAWSER_CONVERT({c}, {value})"),
        // Build systems read the version with a regular expression, so only negative values get brackets.
        (value @ ..0, None) => format!("({value})"),
        (value, None) => value.to_string(),
    };
    Some(format!("#define MPI_{} {value}\n", constant.name))
}

fn pointer(c: &str, value: i32) -> String {
    if value == 0 { format!("HAWSER_NULL({c})") } else { format!("HAWSER_POINTER({c}, {value})") }
}

/// The tags of the structs are the peers', because C++ puts them in the names of functions.
fn handles(kind: &HandleKind, abi: Abi) -> String {
    let c = kind.c;
    let tag = match kind.name {
        "comm" => "communicator",
        "session" => "instance",
        name => name,
    };
    let mut text = match abi {
        Abi::Standard => format!("\ntypedef struct MPI_ABI_{c} *MPI_{c};\n"),
        Abi::OpenMpi => format!("\ntypedef struct ompi_{tag}_t *MPI_{c};\n"),
        Abi::Mpich if kind.name == "file" => "\ntypedef struct ADIOI_FileD *MPI_File;\n".to_owned(),
        Abi::Mpich => format!("\ntypedef int MPI_{c};\n"),
    };
    for handle in predefined().iter().filter(|handle| handle.kind == kind) {
        let (Some(name), Some(int)) = (handle.name, handle.int(abi)) else { continue };
        text += &match handle.openmpi_object.filter(|_| abi == Abi::OpenMpi) {
            Some(object) => format!(
                "extern struct ompi_predefined_{tag}_t {object};\n#define MPI_{name} HAWSER_OBJECT(MPI_{c}, {object})\n"
            ),
            None if abi == Abi::Mpich && kind.name != "file" => {
                format!("#define MPI_{name} HAWSER_CONVERT(MPI_{c}, {int:#x})\n")
            }
            None => format!("#define MPI_{name} {}\n", pointer(&format!("MPI_{c}"), int)),
        };
    }
    text
}

/// The declaration of `procedure` under a prefix such as `PMPI`, on a line of its own.
pub fn prototype(procedure: &Procedure, prefix: &str) -> String {
    let result = match procedure.returns {
        Returns::ErrorCode => "int".to_owned(),
        Returns::Double => "double".to_owned(),
        Returns::Value(kind) => c_type(kind, false),
    };
    let parameters: Vec<_> =
        procedure.parameters.iter().map(|each| declarator(each, procedure.large)).collect();
    let parameters = if parameters.is_empty() { "void".to_owned() } else { parameters.join(", ") };
    format!("{result} {prefix}_{}({parameters});\n", procedure.name)
}

fn declarator(parameter: &Parameter, large: bool) -> String {
    let (name, c) = (parameter.name, c_type(parameter.kind, large));
    let input = parameter.direction == Direction::In;
    let constant = if input { "const " } else { "" };
    match (parameter.kind, parameter.shape) {
        (Kind::Raw { .. } | Kind::Unused { .. }, _) => c.replace("{}", name),
        (Kind::Range, _) => format!("{c} {name}[][3]"),
        (Kind::Pointer | Kind::Callback { .. }, _) => format!("{c} *{name}"),
        // Not an array even when it is one: compilers warn when MPI_STATUSES_IGNORE is passed for an array.
        (Kind::Buffer | Kind::String | Kind::Status, _) => format!("{constant}{c} *{name}"),
        (_, Shape::Scalar) if input => format!("{c} {name}"),
        (_, Shape::Scalar) => format!("{c} *{name}"),
        _ => format!("{constant}{c} {name}[]"),
    }
}

fn c_type(kind: Kind, large: bool) -> String {
    match kind {
        Kind::Integer { c, .. } => c[usize::from(large)].to_owned(),
        Kind::Handle(handle) => format!("MPI_{}", handle.c),
        Kind::Buffer | Kind::Pointer => "void".to_owned(),
        Kind::String => "char".to_owned(),
        Kind::Status => "MPI_Status".to_owned(),
        Kind::Range => "int".to_owned(),
        Kind::Callback { typedef, large: true } if large => format!("{typedef}_c"),
        Kind::Callback { typedef: c, .. } | Kind::Raw { c, .. } | Kind::Unused { c, .. } => c.to_owned(),
    }
}
