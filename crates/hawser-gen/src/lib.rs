//! The table of MPI procedures, constants and predefined handles, and what is generated from it.
//!
//! The facts live in `table/*.txt`. [`procedure`] and [`constant`] read them, [`kind`] says what each kind
//! of parameter is in C and in Rust, and [`emit`] writes the entry points, `mpi.h` and the link scripts.
//! [`fortran`] derives the Fortran bindings from the same rows, and [`cxx`] the peers' C++ libraries.
//! The table is part of the source, so a malformed row is a panic that quotes it.
#![forbid(unsafe_code)]

pub mod constant;
pub mod cxx;
pub mod emit;
pub mod fortran;
pub mod kind;
pub mod procedure;

/// A binary interface. Its position here is its column in the tables.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Abi {
    #[default]
    Standard,
    OpenMpi,
    Mpich,
}

impl Abi {
    pub const ALL: [Abi; 3] = [Abi::Standard, Abi::OpenMpi, Abi::Mpich];

    /// As messages name it.
    pub fn description(self) -> &'static str {
        match self {
            Abi::Standard => "the standard ABI",
            Abi::OpenMpi => "Open MPI's ABI",
            Abi::Mpich => "MPICH's ABI",
        }
    }

    /// The name in symbols and file names.
    pub fn name(self) -> &'static str {
        match self {
            Abi::Standard => "standard",
            Abi::OpenMpi => "openmpi",
            Abi::Mpich => "mpich",
        }
    }
}

/// The lines of a table that are neither blank nor comments.
fn lines(table: &'static str) -> impl Iterator<Item = &'static str> {
    table.lines().filter(|line| !line.is_empty() && !line.starts_with('#'))
}

/// The same, with each indented line joined to the one before.
fn rows(tables: &[&'static str]) -> Vec<&'static str> {
    let mut rows: Vec<String> = Vec::new();
    for line in tables.iter().flat_map(|table| lines(table)) {
        match rows.last_mut().filter(|_| line.starts_with(' ')) {
            Some(row) => row.push_str(line),
            None => rows.push(line.to_owned()),
        }
    }
    // Leaked so that a joined row can lend its words as the other tables do; a generator lives briefly.
    rows.into_iter().map(|row| &*row.leak()).collect()
}
