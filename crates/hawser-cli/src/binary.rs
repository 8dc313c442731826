//! What an ELF program or library asks of the loader.

use std::fs::File;
use std::path::{Path, PathBuf};

use object::elf::{DT_NEEDED, DT_RPATH, DT_RUNPATH, DT_SONAME, FileHeader64};
use object::read::elf::{Dyn, FileHeader, SectionHeader};
use object::{Endianness, ReadCache};

/// How the names of MPICH's libraries begin, and those of Intel MPI, MVAPICH and Cray's MPI.
const MPICH_LIBRARIES: [&str; 7] = [
    "libmpich",
    "libmpi.so.12",
    "libmpifort.so.12",
    "libmpicxx.so.12",
    "libmpi_gnu",
    "libmpi_intel",
    "libmpi_cray",
];

pub struct Binary {
    data: ReadCache<File>,
    pub soname: Option<String>,
    pub needs: Vec<String>,
    /// Its `RPATH` and `RUNPATH`.
    pub folders: Vec<PathBuf>,
    /// Its folders come before `LD_LIBRARY_PATH`.
    pub has_rpath: bool,
}

/// `None` for anything but a regular file: opening a named pipe would wait for a writer.
pub fn open_regular(file: &Path) -> Option<ReadCache<File>> {
    Some(ReadCache::new(File::open(file.is_file().then_some(file)?).ok()?))
}

impl Binary {
    pub fn open(file: &Path) -> Option<Binary> {
        let data = open_regular(file)?;
        let header = FileHeader64::<Endianness>::parse(&data).ok()?;
        let (endian, origin) = (header.endian().ok()?, file.parent()?.to_string_lossy());
        let sections = header.sections(endian, &data).ok()?;
        let (mut soname, mut needs, mut folders, mut has_rpath) = (None, Vec::new(), Vec::new(), false);
        if let Some((entries, strings)) = sections.dynamic(endian, &data).ok()? {
            let strings = sections.strings(endian, &data, strings).ok()?;
            for entry in entries.iter().filter(|entry| entry.is_string(endian)) {
                let text = String::from_utf8_lossy(strings.get(entry.val32(endian)?).ok()?).into_owned();
                match entry.tag32(endian)? {
                    DT_SONAME => soname = Some(text),
                    DT_NEEDED => needs.push(text),
                    tag @ (DT_RPATH | DT_RUNPATH) => {
                        has_rpath |= tag == DT_RPATH;
                        let list = text.replace("${ORIGIN}", &origin).replace("$ORIGIN", &origin);
                        folders.extend(std::env::split_paths(&list));
                    }
                    _ => {}
                }
            }
        }
        Some(Binary { data, soname, needs, folders, has_rpath })
    }

    /// Where the loader finds a library that this needs, given these folders from `LD_LIBRARY_PATH`.
    pub fn find_library(&self, name: &str, given: &[PathBuf]) -> Option<PathBuf> {
        let system = [format!("/usr/lib/{}-linux-gnu", std::env::consts::ARCH).into(), "/usr/lib64".into()];
        let folders = self.folders.iter().chain(given).chain(&system);
        folders.map(|folder| folder.join(name)).find(|file| file.is_file())
    }

    /// The names of the MPI libraries that it needs, other than Hawser's own names.
    pub fn mpi_libraries(&self) -> impl Iterator<Item = &String> {
        let starts = || MPICH_LIBRARIES.into_iter().chain(["libmpi.so", "libmpi_"]);
        self.needs.iter().filter(move |name| starts().any(|start| name.starts_with(start)))
    }

    /// `None` if it needs no MPI that we know.
    pub fn needs_mpich(&self) -> Option<bool> {
        let is_mpichs = |name: &String| MPICH_LIBRARIES.iter().any(|start| name.starts_with(start));
        self.mpi_libraries().map(is_mpichs).max()
    }

    /// Whether MPICH is linked into it statically.
    pub fn holds_mpich(&self) -> bool {
        self.symbol_names().is_some_and(|names| memchr::memmem::find(names, b"\0MPIR_Process\0").is_some())
    }

    fn symbol_names(&self) -> Option<&[u8]> {
        let header = FileHeader64::<Endianness>::parse(&self.data).ok()?;
        let endian = header.endian().ok()?;
        let (_, names) = header.sections(endian, &self.data).ok()?.section_by_name(endian, b".strtab")?;
        names.data(endian, &self.data).ok()
    }
}
