//! Tells which MPI ABI an object file, an archive or a shared library was built for.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use object::elf::{DT_NEEDED, DT_RPATH, DT_RUNPATH, DT_SONAME};
use object::read::archive::ArchiveFile;
use object::read::elf::{Dyn, ElfFile64};
use object::{Endianness, Object, ObjectSection, ObjectSymbol, ReadCache, ReadRef, SectionKind};

use super::target::Abi;

#[derive(Default)]
pub struct Provenance {
    /// `None` if it does not use MPI, or does not show which.
    pub abi: Option<Abi>,
    /// For a shared library: those that it needs, and its own folders to find them in.
    pub needed: Vec<PathBuf>,
    pub folders: Vec<PathBuf>,
}

/// `None` for a file of another kind, such as a source file.
pub fn of(path: &Path) -> Option<Provenance> {
    // Opening a named pipe would wait for a writer.
    let data = &ReadCache::new(File::open(path.is_file().then_some(path)?).ok()?);
    if let Ok(archive) = ArchiveFile::parse(data) {
        let abi = archive.members().map_while(Result::ok).find_map(|member| {
            let (offset, size) = member.file_range();
            by_contents(&ElfFile64::parse(data.range(offset, size)).ok()?)
        });
        return Some(Provenance { abi, ..Provenance::default() });
    }
    let file = ElfFile64::<Endianness, _>::parse(data).ok()?;
    let (sections, endian) = (file.elf_section_table(), file.endian());
    let mut found = Provenance::default();
    if let Some((entries, strings)) = sections.dynamic(endian, data).ok()? {
        let strings = sections.strings(endian, data, strings).ok()?;
        for entry in entries.iter().filter(|entry| entry.is_string(endian)) {
            let text = strings.get(entry.val32(endian)?).ok()?;
            match entry.tag32(endian)? {
                DT_SONAME => found.abi = found.abi.or(by_soname(text)),
                DT_NEEDED => {
                    found.abi = found.abi.or(by_soname(text));
                    found.needed.push(OsStr::from_bytes(text).into());
                }
                DT_RPATH | DT_RUNPATH => {
                    let origin = path.parent()?.to_string_lossy();
                    let list = String::from_utf8_lossy(text)
                        .replace("${ORIGIN}", &origin)
                        .replace("$ORIGIN", &origin);
                    found.folders.extend(std::env::split_paths(&list));
                }
                _ => {}
            }
        }
    }
    found.abi = found.abi.or_else(|| by_contents(&file));
    Some(found)
}

fn by_soname(name: &[u8]) -> Option<Abi> {
    let (stem, version) = str::from_utf8(name).ok()?.split_once(".so")?;
    match (stem, version) {
        ("libmpi_abi" | "libhawser-fortran", _) => Some(Abi::Standard),
        _ if stem.starts_with("libhawser-openmpi") => Some(Abi::OpenMpi),
        _ if stem.starts_with("libhawser-mpich") => Some(Abi::Mpich),
        (_, ".40") if stem.starts_with("libmpi") => Some(Abi::OpenMpi),
        (_, ".12") if stem.starts_with("libmpi") => Some(Abi::Mpich),
        _ => None,
    }
}

fn by_contents<'data, R: ReadRef<'data>>(file: &ElfFile64<'data, Endianness, R>) -> Option<Abi> {
    let symbols = || file.symbols().chain(file.dynamic_symbols());
    let is_mpi =
        |name: &str| ["MPI_", "PMPI_", "mpi_", "pmpi_", "ompi_"].iter().any(|start| name.starts_with(start));
    symbols().find(|symbol| symbol.is_undefined() && symbol.name().is_ok_and(is_mpi))?;
    let has = |part: &str| symbols().any(|symbol| symbol.name().is_ok_and(|name| name.contains(part)));
    if let Some(marked) = Abi::ALL.into_iter().find(|abi| has(&format!("hawser_abi_{}", abi.name()))) {
        return Some(marked);
    }
    if has("ompi_mpi_")
        || has("ompi_f08_")
        || has("mpi_fortran_argvs_null") && has("mpi_fortran_errcodes_ignore")
    {
        return Some(Abi::OpenMpi);
    }
    let code = file.sections().filter(|section| section.kind() == SectionKind::Text);
    let mut code = code.filter_map(|section| section.data().ok());
    (has("mpipriv1") || has("MPIR_F08_") || code.any(loads_mpich_handle)).then_some(Abi::Mpich)
}

/// MPICH's handles are ints, and leave no symbol. This looks for x86's move of a common one into a register.
fn loads_mpich_handle(code: &[u8]) -> bool {
    const WORLD: u32 = 0x4400_0000;
    const CHAR_BYTE_INT_LONG_FLOAT_DOUBLE: [u32; 6] =
        [0x4c00_0101, 0x4c00_010d, 0x4c00_0405, 0x4c00_0807, 0x4c00_040a, 0x4c00_080b];
    code.array_windows().any(|&[prefix, opcode, ref value @ ..]: &[u8; 6]| match u32::from_le_bytes(*value) {
        // A small offset looks like this one, so only the first, fifth and sixth arguments count.
        WORLD => matches!((prefix, opcode), (_, 0xbf) | (0x41, 0xb8 | 0xb9)),
        value => (0xb8..=0xbf).contains(&opcode) && CHAR_BYTE_INT_LONG_FLOAT_DOUBLE.contains(&value),
    })
}
