//! One method of the C++ bindings, as a C function derived from its procedure.

use std::collections::BTreeSet;

use super::mangle::{self, Type};
use crate::kind::{HandleKind, Kind};
use crate::lines;
use crate::procedure::{Direction, Parameter, Procedure, Shape};

pub struct Method {
    /// `MPI` for a function of no class.
    pub class: &'static str,
    pub name: &'static str,
    /// Whether this is the overload with a status or error codes.
    pub is_long: bool,
}

/// The C type of what a class holds, after `MPI_`.
fn held_by(class: &str) -> &str {
    match class {
        "Prequest" | "Grequest" => "Request",
        _ if class.ends_with("comm") => "Comm",
        _ => class,
    }
}

fn class_of(parameter: &Parameter) -> Option<&'static str> {
    match parameter.kind {
        Kind::Handle(HandleKind { c, .. }) => Some(c),
        Kind::Status => Some("Status"),
        _ => None,
    }
}

/// The output parameter that becomes the method's return value: its flag, or else its only output.
fn result_of(procedure: &Procedure) -> Option<&Parameter> {
    let mut outputs = Vec::from_iter(procedure.parameters.iter().filter(|parameter| {
        parameter.direction == Direction::Out && !matches!(parameter.kind, Kind::Status | Kind::Buffer)
    }));
    if outputs.len() > 1 {
        outputs.retain(|output| output.name == "flag");
    }
    outputs.pop().filter(|output| output.shape == Shape::Scalar && !matches!(output.kind, Kind::String))
}

/// The C type and the C++ type of an integer. `offset` is the code of `MPI_Offset`.
fn integer(kind: Kind, offset: char) -> (&'static str, Type) {
    match kind {
        Kind::Integer { check: "flag", .. } => ("_Bool", Type::Builtin('b')),
        Kind::Integer { c: ["MPI_Aint", _], .. } => ("MPI_Aint", Type::Builtin('l')),
        Kind::Integer { c: ["MPI_Offset", _], .. } => ("MPI_Offset", Type::Builtin(offset)),
        _ => ("int", Type::Builtin('i')),
    }
}

fn cxx_type(parameter: &Parameter, offset: char) -> Type {
    let is_input = parameter.direction == Direction::In;
    let (pointer, reference): (&[_], &[_]) =
        if is_input { (&["P", "K"], &["R", "K"]) } else { (&["P"], &["R"]) };
    match (parameter.kind, class_of(parameter)) {
        (_, Some(class)) => Type::Class(class).behind(reference),
        (Kind::Buffer | Kind::Pointer, _) => Type::Builtin('v').behind(pointer),
        (Kind::String, _) => Type::Builtin('c').behind(pointer),
        (Kind::Range, _) => Type::Builtin('i').behind(&["P", "A3_", "K"]),
        (Kind::Raw { name: "errcodes", .. }, _) => Type::Builtin('i').behind(&["P"]),
        (Kind::Raw { .. }, _) => Type::Builtin('c').behind(&["P", "P", "K"]),
        (kind, _) if parameter.shape != Shape::Scalar => integer(kind, offset).1.behind(pointer),
        (kind, _) => integer(kind, offset).1.behind(if is_input { &[] } else { reference }),
    }
}

impl Method {
    pub fn function(&self) -> String {
        format!(
            "{}_{}{}",
            self.class.replace("MPI", "plain"),
            self.name,
            if self.is_long { "_long" } else { "" }
        )
    }

    /// The name of its procedure, and the class of a communicator that it returns.
    fn row(&self) -> Option<(&'static str, Option<&'static str>)> {
        lines(include_str!("../../table/cxx/methods.txt")).find_map(|line| {
            let mut words = line.split_whitespace();
            (words.next()?.split_once("::")? == (self.class, self.name))
                .then(|| Some((words.next()?, words.next())))?
        })
    }

    fn procedure<'a>(&self, procedures: &'a [Procedure]) -> &'a Procedure {
        let stripped = self.name.trim_start_matches("Get_").trim_start_matches("Create_");
        let prefixes = match self.class {
            "Datatype" => ["Type_"; 2].map(String::from),
            "MPI" => Default::default(),
            class => [class.trim_end_matches("comm"), held_by(class)].map(|prefix| format!("{prefix}_")),
        };
        let derived =
            prefixes.iter().flat_map(|prefix| [self.name, stripped].map(|name| format!("{prefix}{name}")));
        let mut names =
            self.row().map(|(name, _)| name.to_owned()).into_iter().chain(derived).chain([self.name.into()]);
        names
            .find_map(|name| procedures.iter().find(|procedure| procedure.name.eq_ignore_ascii_case(&name)))
            .unwrap_or_else(|| panic!("no procedure is known for {}::{}", self.class, self.name))
    }

    /// Its definition and exports, or its declaration if `cxx/` has it.
    pub fn source(&self, procedures: &[Procedure]) -> String {
        let function = self.function();
        if self.row().is_some_and(|(name, _)| name == "own") {
            return format!("void {function}(void);\n");
        }
        let procedure = self.procedure(procedures);
        let this = procedure.parameters.iter().find(|parameter| {
            parameter.direction != Direction::Out && class_of(parameter) == Some(held_by(self.class))
        });
        let result = result_of(procedure);
        let (mut declared, mut passed, mut arguments) = (Vec::new(), Vec::new(), Vec::new());
        declared.extend(this.map(|this| format!("void *{}", this.name)));
        for parameter in &procedure.parameters {
            let Parameter { name, kind, direction, shape, .. } = *parameter;
            let is = |other: Option<&Parameter>| other.is_some_and(|other| other.name == name);
            let is_optional = matches!((kind, direction), (Kind::Status, Direction::Out))
                || matches!(kind, Kind::Raw { name: "errcodes", .. });
            let is_value = direction == Direction::In && shape == Shape::Scalar;
            arguments.push(match (kind, class_of(parameter)) {
                _ if is(result) => "&made".to_owned(),
                (Kind::Status, _) if is_optional && !self.is_long => "MPI_STATUS_IGNORE".to_owned(),
                _ if is_optional && !self.is_long => "MPI_ERRCODES_IGNORE".to_owned(),
                (Kind::Status, _) => format!("&HELD(Status, {name})"),
                (_, Some(class)) => format!("{}HELD({class}, {name})", if is_value { "" } else { "&" }),
                _ => name.to_owned(),
            });
            if !is(this) && !is(result) && (self.is_long || !is_optional) {
                let c = if is_value && matches!(kind, Kind::Integer { .. }) {
                    integer(kind, 'l').0
                } else {
                    "void *"
                };
                declared.push(format!("{c} {name}"));
                passed.push(parameter);
            }
        }

        // Only these three classes have error handlers.
        let owner = match (this, held_by(self.class)) {
            (Some(this), class @ ("Comm" | "File" | "Win")) => {
                format!("{class}, HELD({class}, {})", this.name)
            }
            _ => "Comm, MPI_COMM_WORLD".to_owned(),
        };
        let call = format!("CHECK({owner}, MPI_{}({}));\n", procedure.name, arguments.join(", "));
        let declared = if declared.is_empty() { "void".to_owned() } else { declared.join(", ") };
        let mut text = match result.map(|result| (result.kind, class_of(result))) {
            None => format!("void {function}({declared}) {{\n{call}}}\n"),
            Some((_, Some(held))) => {
                let class = match held {
                    "Comm" => self.row().and_then(|(_, class)| class).unwrap_or(self.class),
                    "Request" if self.name.ends_with("_init") => "Prequest",
                    _ => held,
                };
                let (declared, null) =
                    (declared.strip_suffix("void").unwrap_or(&declared), held.to_uppercase());
                format!(
                    "RETURNS_OBJECT({function}{}{declared}) {{\nMPI_{held} made = MPI_{null}_NULL;\n{call}\
                     return CONSTRUCT(RESULT, {class}, {held}, made);\n}}\n",
                    if declared.is_empty() { "" } else { ", " }
                )
            }
            Some((kind, None)) => {
                let returned = if matches!(kind, Kind::Pointer) { "void *" } else { integer(kind, 'l').0 };
                let c = returned.replace("_Bool", "int");
                format!("{returned} {function}({declared}) {{\n{c} made = 0;\n{call}return made;\n}}\n")
            }
        };
        // Releases differ in which methods are const, and in the type of an offset.
        let mut names = BTreeSet::new();
        for (is_const, offset) in [(false, 'l'), (false, 'x'), (this.is_some(), 'l'), (this.is_some(), 'x')] {
            let types = Vec::from_iter(passed.iter().map(|parameter| cxx_type(parameter, offset)));
            names.insert(mangle::function(
                Some(self.class).filter(|class| *class != "MPI"),
                self.name,
                is_const,
                &types,
            ));
        }
        text.extend(names.iter().map(|name| format!("EXPORT({name}, {function})\n")));
        text
    }
}
