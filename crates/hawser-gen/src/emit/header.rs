//! `mpi.h` for the standard ABI, and C prototypes.

use crate::Abi;
use crate::constant::{constants, error_classes, predefined};
use crate::kind::{HANDLES, Kind};
use crate::procedure::{Direction, Parameter, Procedure, Returns, Shape, procedures};

pub fn mpi_h() -> String {
    let mut handles = String::new();
    let predefined = predefined();
    for kind in &HANDLES {
        handles += &format!("\ntypedef struct MPI_ABI_{0} *MPI_{0};\n", kind.c);
        for handle in predefined.iter().filter(|handle| handle.kind == kind) {
            if let (Some(name), Some(value)) = (handle.name, handle.standard) {
                handles += &format!("#define MPI_{name} ((MPI_{}){value:#x})\n", kind.c);
            }
        }
    }

    let integers = constants().into_iter().chain(error_classes().into_iter().map(|class| class.constant));
    let integers: String = integers
        .filter_map(|constant| {
            let value = constant.value(Abi::Standard)?;
            // Build systems read the version with a regular expression, so only negative values get brackets.
            let value = if value < 0 { format!("({value})") } else { value.to_string() };
            Some(format!("#define MPI_{} {value}\n", constant.name))
        })
        .collect();

    let procedures = procedures(Abi::Standard);
    let prototypes =
        |prefix| procedures.iter().map(|procedure| prototype(procedure, prefix)).collect::<String>();
    include_str!("../../table/mpi.h.in")
        .replace("@VERSION@", env!("CARGO_PKG_VERSION"))
        .replace("@HANDLES@\n", &handles)
        .replace("@CONSTANTS@\n", &integers)
        .replace("@PROCEDURES@\n", &prototypes("MPI"))
        .replace("@PROFILING@\n", &prototypes("PMPI"))
}

/// The declaration of `procedure` under the prefix `MPI` or `PMPI`, on a line of its own.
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
        (Kind::Unused { .. }, _) => c.replace("{}", name),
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
        Kind::Callback { typedef: c, .. } | Kind::Unused { c, .. } => c.to_owned(),
    }
}
