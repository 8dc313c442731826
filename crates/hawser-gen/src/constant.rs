//! Reads the tables of integer constants, error classes and predefined handles.

use crate::kind::{HANDLES, HandleKind};
use crate::{Abi, lines};

/// Names here and below leave out the `MPI_` prefix.
pub struct Constant {
    pub name: &'static str,
    values: [Option<i32>; Abi::ALL.len()],
    /// The C type, unless that is `int`.
    pub c: Option<String>,
}

impl Constant {
    pub fn value(&self, abi: Abi) -> Option<i32> {
        self.values[abi as usize]
    }

    pub fn is_address(&self) -> bool {
        self.c.as_ref().is_some_and(|c| c.ends_with('*') || c.ends_with("_handle"))
    }
}

pub struct ErrorClass {
    pub constant: Constant,
    pub text: String,
}

pub struct Predefined {
    pub kind: &'static HandleKind,
    /// Open MPI exports a few objects that its header does not name.
    pub name: Option<&'static str>,
    pub standard: Option<i32>,
    pub mpich: Option<i32>,
    pub openmpi_object: Option<&'static str>,
    pub openmpi_fortran: Option<i32>,
    /// The engine's name for it. The null handles have none, and nor do those that Hawser does not support.
    pub meaning: Option<&'static str>,
}

impl Predefined {
    /// What Fortran calls it, if the ABI has it. Outside Open MPI's ABI, that is its value in C too.
    pub fn int(&self, abi: Abi) -> Option<i32> {
        match abi {
            Abi::Standard => self.standard,
            Abi::OpenMpi => self.openmpi_fortran,
            Abi::Mpich => self.mpich,
        }
    }
}

pub fn constants() -> Vec<Constant> {
    let typed = |line: &'static str| {
        let mut words = line.split_whitespace();
        let constant = constant(&mut words);
        Constant { c: Some(words.collect::<Vec<_>>().join(" ")).filter(|c| !c.is_empty()), ..constant }
    };
    lines(include_str!("../table/constants.txt")).map(typed).collect()
}

pub fn error_classes() -> Vec<ErrorClass> {
    read_classes(include_str!("../table/errors.txt"))
}

/// Those of fault tolerance, which are an extension.
pub fn fault_classes() -> Vec<ErrorClass> {
    read_classes(include_str!("../table/fault_errors.txt"))
}

/// The whole names that `abi` gives those, each with its value.
pub fn fault_constants(abi: Abi) -> Vec<(String, i32)> {
    let prefixes: &[&str] = if abi == Abi::OpenMpi { &["MPI", "MPIX"] } else { &["MPIX"] };
    let named = |ErrorClass { constant, .. }| {
        let value = constant.value(abi).expect("every ABI has them");
        prefixes.iter().map(move |prefix| (format!("{prefix}_{}", constant.name), value))
    };
    fault_classes().into_iter().flat_map(named).collect()
}

fn read_classes(table: &'static str) -> Vec<ErrorClass> {
    let class = |line: &'static str| {
        let mut words = line.split_whitespace();
        ErrorClass { constant: constant(&mut words), text: words.collect::<Vec<_>>().join(" ") }
    };
    lines(table).map(class).collect()
}

pub fn predefined() -> Vec<Predefined> {
    let handle = |line: &'static str| {
        let [kind, name, standard, mpich, object, fortran, meaning] =
            line.split_whitespace().collect::<Vec<_>>()[..]
        else {
            panic!("a handle has seven columns: {line}");
        };
        Predefined {
            kind: HANDLES
                .iter()
                .find(|known| known.name == kind)
                .unwrap_or_else(|| panic!("unknown kind: {line}")),
            name: present(name),
            standard: number(standard),
            mpich: number(mpich),
            openmpi_object: present(object),
            openmpi_fortran: number(fortran),
            meaning: present(meaning),
        }
    };
    lines(include_str!("../table/handles.txt")).map(handle).collect()
}

fn constant(words: &mut impl Iterator<Item = &'static str>) -> Constant {
    let name = words.next().expect("lines are not blank");
    let values =
        Abi::ALL.map(|abi| number(words.next().unwrap_or_else(|| panic!("{name} has no {abi:?} column"))));
    Constant { name, values, c: None }
}

fn present(word: &str) -> Option<&str> {
    (word != "-").then_some(word)
}

fn number(word: &str) -> Option<i32> {
    let parsed = match present(word)?.strip_prefix("0x") {
        Some(digits) => u32::from_str_radix(digits, 16).map(u32::cast_signed),
        None => word.parse(),
    };
    Some(parsed.unwrap_or_else(|_| panic!("{word} is not a number")))
}
