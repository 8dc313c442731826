//! Fortran's view of the table of procedures, and what is generated from it.
//!
//! A [`FortranProcedure`] says what each of a procedure's arguments is to Fortran. [`entries`] writes the C functions
//! that all three Fortran interfaces call, [`interfaces`] declares them in `mpif.h` and the modules, and
//! [`symbols`] adds what programs built with the peers' modules import.

pub mod entries;
pub mod interfaces;
mod module_symbols;
pub mod symbols;

use crate::kind::{HandleKind, Kind};
use crate::procedure::{Direction, Parameter, Procedure, Returns, Shape, extensions, procedures};
use crate::{Abi, lines};

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// Of the C type named.
    Integer(&'static str),
    Logical,
    /// A default integer where C has an `MPI_Aint`, in the procedures of MPI-1.
    ShortAddress,
    /// A position in an array of requests, which counts from one.
    Index,
    /// The room in a string, which C counts with its terminator.
    Capacity,
    Weights,
    ErrorCodes,
    Range,
    /// A key that may be a predefined one.
    Keyval,
    Handle(&'static HandleKind),
    /// An integer array in the older interfaces, and a derived type in `mpi_f08`.
    Status,
    /// The same, as one type in every interface.
    StatusArray,
    StatusType,
    /// A buffer of any type and rank.
    Choice,
    String,
    Commands,
    Arguments,
    ArgumentLists,
    /// By its abstract interface.
    Callback(&'static str),
    /// An attribute or an extra state: an integer where C has a pointer.
    Value,
    /// Memory that MPI gives out.
    Address,
    /// The same, but only `mpi_f08` gets it.
    DetachedBuffer,
    /// Only C has it, and gets this in its place.
    Absent(&'static str),
}

#[derive(Clone, Copy)]
pub struct Argument {
    /// The standard's name, which a call can use as a keyword.
    pub name: &'static str,
    pub role: Role,
    pub direction: Direction,
    pub shape: Shape,
}

pub struct FortranProcedure {
    pub procedure: Procedure,
    /// In C's order.
    pub arguments: Vec<Argument>,
}

/// Their attributes are default integers.
const MPI_1_ATTRIBUTES: [&str; 5] = ["Keyval_create", "Keyval_free", "Attr_put", "Attr_get", "Attr_delete"];

pub fn bindings() -> Vec<FortranProcedure> {
    bind(procedures())
}

/// The only extensions that our modules declare.
fn fault_bindings(abi: Abi) -> Vec<FortranProcedure> {
    let mut bindings = extension_bindings(abi);
    bindings.retain(|binding| binding.procedure.module == "survivors");
    // The table makes an array of an agreement's flag only so that the body gets its address.
    bindings
        .iter_mut()
        .flat_map(|binding| &mut binding.arguments)
        .for_each(|each| each.shape = Shape::Scalar);
    bindings
}

fn extension_bindings(abi: Abi) -> Vec<FortranProcedure> {
    bind(extensions(abi))
}

fn bind(procedures: Vec<Procedure>) -> Vec<FortranProcedure> {
    let only_c = |name: &str| {
        name.starts_with("T_")
            || ["_c2f", "_f2c", "_c2f08", "_f082c", "_toint", "_fromint"]
                .iter()
                .any(|end| name.ends_with(end))
    };
    let bind = |procedure: Procedure| {
        let arguments = procedure.parameters.iter().map(|parameter| Argument {
            name: keyword(&procedure, parameter.name),
            role: role(&procedure, parameter),
            direction: parameter.direction,
            shape: parameter.shape,
        });
        FortranProcedure { arguments: arguments.collect(), procedure }
    };
    procedures
        .into_iter()
        .filter(|procedure| !only_c(&procedure.name) && !procedure.is("c_only"))
        .map(bind)
        .collect()
}

/// The name without the ending of a large-count form.
fn stem(procedure: &Procedure) -> &str {
    procedure.name.strip_suffix("_c").unwrap_or(&procedure.name)
}

fn keyword(procedure: &Procedure, name: &'static str) -> &'static str {
    let renamed = lines(include_str!("../../table/fortran/keywords.txt")).find_map(|line| {
        let mut words = line.split_whitespace();
        let (ours, keyword) = (words.next()?, words.next()?);
        (ours == name && words.any(|user| user == stem(procedure))).then_some(keyword)
    });
    renamed.unwrap_or(name)
}

fn role(procedure: &Procedure, parameter: &Parameter) -> Role {
    let Parameter { name, kind, direction, .. } = *parameter;
    let has = |wanted: fn(&Parameter) -> bool| procedure.parameters.iter().any(wanted);
    let has_requests = has(|each| {
        each.shape != Shape::Scalar && matches!(each.kind, Kind::Handle(handle) if handle.name == "request")
    });
    let returns_string = has(|each| matches!(each.kind, Kind::String) && each.direction == Direction::Out);
    match kind {
        Kind::Raw { name: "commands", .. } => Role::Commands,
        Kind::Raw { name: "arguments", .. } => Role::Arguments,
        Kind::Raw { name: "argument_lists", .. } => Role::ArgumentLists,
        Kind::Raw { name: "errcodes", .. } => Role::ErrorCodes,
        Kind::Raw { name: "weights" | "weights_out", .. } => Role::Weights,
        Kind::Unused { .. } if name == "level" => Role::Integer("int"),
        Kind::Integer { .. } if name == "argc" => Role::Absent("0"),
        Kind::Unused { .. } if name.starts_with("arg") => Role::Absent("NULL"),
        Kind::Integer { check: "flag", .. } => Role::Logical,
        Kind::Integer { c: ["MPI_Fint", _], .. } => Role::StatusArray,
        Kind::Integer { c: ["MPI_F08_status", _], .. } => Role::StatusType,
        Kind::Integer { c: ["MPI_Aint", _], .. } if procedure.is("removed") => Role::ShortAddress,
        Kind::Integer { .. }
            if has_requests && ["indx", "index", "indices"].iter().any(|end| name.ends_with(end)) =>
        {
            Role::Index
        }
        Kind::Integer { .. } if returns_string && direction == Direction::InOut => Role::Capacity,
        Kind::Integer { .. } if name.ends_with("keyval") && direction == Direction::In => Role::Keyval,
        Kind::Integer { c, .. } => Role::Integer(c[usize::from(procedure.large)]),
        Kind::Handle(handle) => Role::Handle(handle),
        Kind::Status => Role::Status,
        Kind::Range => Role::Range,
        Kind::String => Role::String,
        Kind::Buffer if name.starts_with("logical_") => Role::Logical,
        Kind::Buffer => Role::Choice,
        Kind::Callback { typedef, .. } => Role::Callback(typedef),
        Kind::Pointer if ["extra_state", "attribute_val"].contains(&name) => Role::Value,
        Kind::Pointer if direction == Direction::In => Role::Choice,
        Kind::Pointer if name == "buffer_addr" => Role::DetachedBuffer,
        Kind::Pointer => Role::Address,
        Kind::Raw { .. } | Kind::Unused { .. } => {
            panic!("Fortran has no role for {name} of MPI_{}", procedure.name)
        }
    }
}

impl Argument {
    fn is_handle(&self, kind: &str) -> bool {
        matches!(self.role, Role::Handle(handle) if handle.name == kind)
    }

    fn is_text(&self) -> bool {
        matches!(self.role, Role::String | Role::Commands | Role::Arguments | Role::ArgumentLists)
    }
}

impl FortranProcedure {
    fn stem(&self) -> &str {
        stem(&self.procedure)
    }

    /// Only `mpi_f08` has these.
    fn is_large(&self) -> bool {
        self.stem() != self.procedure.name
    }

    fn has_short_values(&self) -> bool {
        MPI_1_ATTRIBUTES.contains(&self.stem())
    }

    fn is_in_f08(&self) -> bool {
        !self.procedure.is("removed") && !self.has_short_values()
    }

    fn has_ierror(&self) -> bool {
        matches!(self.procedure.returns, Returns::ErrorCode) && self.stem() != "Pcontrol"
            || self.is_gpu_query()
    }

    /// MPICH makes subroutines of these, which leave the answer in `ierror`.
    fn is_gpu_query(&self) -> bool {
        self.procedure.module == "gpu_queries" && self.arguments.is_empty()
    }

    /// The arguments that Fortran passes, before `ierror`.
    fn passed(&self) -> impl Iterator<Item = &Argument> + Clone {
        self.arguments.iter().filter(|argument| !matches!(argument.role, Role::Absent(_)))
    }

    fn has(&self, role: Role) -> bool {
        self.arguments.iter().any(|argument| argument.role == role)
    }

    fn handle(&self, kind: &str) -> Option<&Argument> {
        self.arguments.iter().find(|argument| argument.is_handle(kind))
    }

    fn new_request(&self) -> Option<&Argument> {
        self.handle("request").filter(|request| request.direction == Direction::Out)
    }

    /// Whether MPI goes on using a buffer after the call, with no request that says until when.
    fn keeps_buffers(&self) -> bool {
        let name = self.stem();
        self.handle("win").is_some()
            || name.contains("attach")
            || ["_begin", "_end"].iter().any(|end| name.ends_with(end))
    }
}
