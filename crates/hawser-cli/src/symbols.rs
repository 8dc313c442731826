//! Names the function and the line at an address of a program or library.

use std::collections::HashMap;

use addr2line::Loader;
use hawser_gen::Abi;
use object::read::elf::ElfFile64;
use object::{Endianness, Object, ObjectSymbol};

use crate::binary::open_regular;

/// C++ templates can have names of many kilobytes.
const MAX_NAME_CHARACTERS: usize = 200;

pub struct Symbols {
    loader: Loader,
    /// Where each symbol ends, by where it starts.
    extents: HashMap<u64, u64>,
    /// The MPI procedures of Hawser's libraries, by where they start.
    procedures: HashMap<u64, String>,
}

/// Our entry points are called `MPI_Send.standard`, `MPI_Send.standard.general` and the like.
fn procedure_of(symbol: &str) -> Option<&str> {
    let mut parts = symbol.split('.');
    let (name, abi) = (parts.next()?, parts.next()?);
    Abi::ALL.iter().any(|known| known.name() == abi).then_some(name)
}

impl Symbols {
    pub fn of(file: &str) -> Option<Self> {
        let data = open_regular(file.as_ref())?;
        let program = ElfFile64::<Endianness, _>::parse(&data).ok()?;
        let symbols = program.symbols().chain(program.dynamic_symbols());
        let mut extents = Vec::from_iter(
            symbols.map(|symbol| (symbol.address(), symbol.address().saturating_add(symbol.size()))),
        );
        // Of the symbols at one address, the largest wins.
        extents.sort_unstable();
        let procedures = program
            .symbols()
            .filter_map(|symbol| Some((symbol.address(), procedure_of(symbol.name().ok()?)?.into())))
            .collect();
        Some(Self { loader: Loader::new(file).ok()?, extents: extents.into_iter().collect(), procedures })
    }

    /// The innermost function, which may have been inlined, and its line if the file has debug information.
    /// `address` is the linker's.
    pub fn name(&self, address: u64) -> Option<String> {
        let symbol = self.loader.find_symbol_info(address);
        // In a stripped file, the nearest symbol below an address may be another function's.
        let symbol =
            symbol.filter(|symbol| self.extents.get(&symbol.address()).is_some_and(|end| address < *end));
        // What has been inlined into a procedure means nothing to a user.
        if let Some(procedure) = symbol.as_ref().and_then(|symbol| self.procedures.get(&symbol.address())) {
            return Some(procedure.clone());
        }
        let frame = self.loader.find_frames(address).ok().and_then(|mut frames| frames.next().ok()?);
        let debugged = frame.as_ref().and_then(|frame| frame.function.as_ref()?.demangle().ok());
        let function = debugged.or_else(|| Some(addr2line::demangle_auto(symbol?.name().into(), None)))?;
        let line = frame
            .as_ref()
            .and_then(|frame| frame.location.as_ref())
            .and_then(|at| Some(format!(" at {}:{}", at.file?, at.line?)));
        Some(function.chars().take(MAX_NAME_CHARACTERS).chain(line.unwrap_or_default().chars()).collect())
    }
}
