//! Tells which MPI ABI an object file, an archive or a shared library was built for.
//!
//! A shared library names its MPI. Hawser's `mpi.h` leaves a symbol in each object, and Open MPI's handles are
//! symbols too. What remains is searched for [MPICH's handles](super::mpich_handles).

use std::ffi::OsString;
use std::path::Path;
use std::process::{Command, Stdio};

use memchr::memmem;
use object::read::archive::ArchiveFile;
use object::read::elf::ElfFile64;
use object::{Endianness, Object, ObjectSection, ObjectSymbol, ReadRef};

use super::mpich_handles;
use super::target::Abi;
use crate::binary::{Binary, open_regular};

const LLVM_BITCODE: &[u8] = b"BC\xc0\xde";
/// In GCC's objects for link-time optimisation, this section lists the symbols.
const GCC_LTO_SYMBOLS: &str = ".gnu.lto_.symtab";

/// `None` if it does not use MPI, or does not show which. `compiler` is the one that links.
pub fn abi_of(path: &Path, compiler: &[OsString]) -> Option<Abi> {
    let data = &open_regular(path)?;
    if let Ok(archive) = ArchiveFile::parse(data) {
        return archive.members().map_while(Result::ok).find_map(|member| {
            let (offset, size) = member.file_range();
            of_object(data.range(offset, size), compiler)
        });
    }
    let by_name = |file: Binary| file.soname.iter().chain(&file.needs).find_map(|name| by_soname(name));
    Binary::open(path).and_then(by_name).or_else(|| of_object(data, compiler))
}

fn by_soname(name: &str) -> Option<Abi> {
    let (stem, version) = name.split_once(".so")?;
    match (stem, version) {
        ("libmpi_abi" | "libhawser-fortran", _) => Some(Abi::Standard),
        _ if stem.starts_with("libhawser-openmpi") => Some(Abi::OpenMpi),
        _ if stem.starts_with("libhawser-mpich") => Some(Abi::Mpich),
        (_, ".40") if stem.starts_with("libmpi") => Some(Abi::OpenMpi),
        (_, ".12") if stem.starts_with("libmpi") => Some(Abi::Mpich),
        _ => None,
    }
}

fn by_symbols(has: impl Fn(&str) -> bool) -> Option<Abi> {
    let marked = Abi::ALL.into_iter().find(|abi| has(&format!("hawser_abi_{}", abi.name())));
    let is_open_mpis = || {
        has("ompi_mpi_")
            || has("ompi_f08_")
            || has("mpi_fortran_argvs_null") && has("mpi_fortran_errcodes_ignore")
    };
    marked
        .or_else(|| is_open_mpis().then_some(Abi::OpenMpi))
        .or_else(|| (has("mpipriv1") || has("MPIR_F08_")).then_some(Abi::Mpich))
}

fn of_object<'data>(data: impl ReadRef<'data>, compiler: &[OsString]) -> Option<Abi> {
    let whole = || data.read_bytes_at(0, data.len().ok()?).ok();
    if data.read_bytes_at(0, LLVM_BITCODE.len() as u64) == Ok(LLVM_BITCODE) {
        let is_clang = compiler[0].to_string_lossy().contains("clang");
        let compiler = if is_clang { compiler } else { &["clang".into()] };
        return of_lto_object(whole()?, whole, compiler, &["-c", "-x", "ir"]);
    }
    let file = ElfFile64::<Endianness, _>::parse(data).ok()?;
    let lto_symbols =
        file.sections().find(|section| section.name().is_ok_and(|name| name.starts_with(GCC_LTO_SYMBOLS)));
    match lto_symbols {
        Some(names) => {
            let options = ["-r", "-nostdlib", "-flto", "-flinker-output=nolto-rel"];
            of_lto_object(names.data().ok()?, whole, compiler, &options)
        }
        None => of_machine_code(&file),
    }
}

/// `names` holds those of its global symbols. If they do not tell, `options` have the compiler finish its work.
fn of_lto_object<'data>(
    names: &[u8],
    whole: impl Fn() -> Option<&'data [u8]>,
    compiler: &[OsString],
    options: &[&str],
) -> Option<Abi> {
    let has = |part: &str| memmem::find(names, part.as_bytes()).is_some();
    (has("MPI_") || has("mpi_")).then_some(())?;
    by_symbols(has).or_else(|| {
        let folder = tempfile::tempdir().ok()?;
        let [input, output] = ["lto.o", "code.o"].map(|name| folder.path().join(name));
        std::fs::write(&input, whole()?).ok()?;
        let mut command = Command::new(&compiler[0]);
        command.args(&compiler[1..]).args(options).arg(input).arg("-o").arg(&output);
        command.stdin(Stdio::null()).output().ok()?;
        of_machine_code(&ElfFile64::parse(&open_regular(&output)?).ok()?)
    })
}

fn of_machine_code<'data, R: ReadRef<'data>>(file: &ElfFile64<'data, Endianness, R>) -> Option<Abi> {
    let symbols = || file.symbols().chain(file.dynamic_symbols());
    let is_mpi =
        |name: &str| ["MPI_", "PMPI_", "mpi_", "pmpi_", "ompi_"].iter().any(|start| name.starts_with(start));
    symbols().find(|symbol| symbol.is_undefined() && symbol.name().is_ok_and(is_mpi))?;
    by_symbols(|part| symbols().any(|symbol| symbol.name().is_ok_and(|name| name.contains(part))))
        .or_else(|| mpich_handles::are_in(file).then_some(Abi::Mpich))
}
