//! What a program or a library asks of the loader.

use std::fs::File;
use std::path::{Path, PathBuf};

use elf::ElfStream;
use elf::abi::{DT_NEEDED, DT_RPATH, DT_RUNPATH};
use elf::endian::NativeEndian;

pub struct Binary {
    elf: ElfStream<NativeEndian, File>,
    pub needs: Vec<String>,
    /// Where it has the loader look for those.
    pub folders: Vec<PathBuf>,
    /// Then they come before the library path.
    pub has_rpath: bool,
}

impl Binary {
    pub fn open(file: &Path) -> Option<Binary> {
        // Opening a named pipe would wait for a writer.
        let mut elf = ElfStream::open_stream(File::open(file.is_file().then_some(file)?).ok()?).ok()?;
        let entries = Vec::from_iter(elf.dynamic().ok()?.iter().flat_map(|table| table.iter()));
        let names = elf.dynamic_symbol_table().ok()?.map(|(_, names)| names).unwrap_or_default();
        let tagged = |tags: &'static [i64]| {
            let entries = entries.iter().filter(|entry| tags.contains(&entry.d_tag));
            entries.filter_map(|entry| names.get(entry.d_val() as usize).ok())
        };
        let origin = file.parent()?.to_string_lossy();
        let folders = tagged(&[DT_RPATH, DT_RUNPATH]).flat_map(|list| list.split(':'));
        let folders = folders.map(|folder| folder.replace("$ORIGIN", &origin).into()).collect();
        let needs = tagged(&[DT_NEEDED]).map(String::from).collect();
        let has_rpath = entries.iter().any(|entry| entry.d_tag == DT_RPATH);
        Some(Binary { elf, needs, folders, has_rpath })
    }

    /// The names of its own symbols, each between null bytes.
    pub fn symbol_names(&mut self) -> Option<&[u8]> {
        let names = *self.elf.section_header_by_name(".strtab").ok()??;
        Some(self.elf.section_data(&names).ok()?.0)
    }
}
