//! `hawser backtrace "FD PID ADDRESS..."`: names the functions and lines at a process's addresses.
//!
//! A crashing rank runs this. It cannot allocate, so it passes everything in one argument, with a descriptor to write
//! to.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use object::read::elf::ElfFile64;
use object::{Endianness, Object, ObjectSegment};

use crate::binary::open_regular;
use crate::symbols::Symbols;

struct Mapping<'a> {
    addresses: std::ops::Range<u64>,
    offset: u64,
    file: &'a str,
}

fn hexadecimal(text: &str) -> Option<u64> {
    u64::from_str_radix(text.trim_start_matches("0x"), 16).ok()
}

pub fn main(arguments: &[String]) -> Result<ExitCode> {
    let words = Vec::from_iter(arguments.iter().flat_map(|argument| argument.split(' ')));
    let [fd, pid, addresses @ ..] = &words[..] else {
        bail!("hawser backtrace needs a descriptor, a process and addresses");
    };
    let mut out = File::options().write(true).open(format!("/proc/self/fd/{}", fd.parse::<u32>()?))?;
    let maps = fs::read(format!("/proc/{}/maps", pid.parse::<u32>()?))
        .with_context(|| format!("cannot read the map of process {pid}"))?;
    let maps = String::from_utf8_lossy(&maps);
    let mappings = Vec::from_iter(maps.lines().filter_map(|line| {
        let fields = Vec::from_iter(line.split(' '));
        let (start, end) = fields.first()?.split_once('-')?;
        Some(Mapping {
            addresses: hexadecimal(start)?..hexadecimal(end)?,
            offset: hexadecimal(fields.get(2)?)?,
            file: &line[line.find('/')?..],
        })
    }));
    let mut files = HashMap::new();
    for (index, word) in addresses.iter().enumerate() {
        let address = hexadecimal(word).with_context(|| format!("{word:?} is not an address"))?;
        let line = mappings.iter().find(|mapping| mapping.addresses.contains(&address)).and_then(|mapping| {
            let linked = linked_address(mapping.file, address - mapping.addresses.start + mapping.offset)?;
            let symbols = files.entry(mapping.file).or_insert_with(|| Symbols::of(mapping.file));
            let place = symbols.as_ref().and_then(|symbols| symbols.name(linked));
            let place = place.unwrap_or(format!("{linked:#x}"));
            Some(format!("{place} in {}", Path::new(mapping.file).file_name()?.display()))
        });
        writeln!(out, "#{index} {}", hawser_diagnose::printable(line.as_deref().unwrap_or(word)))?;
    }
    Ok(ExitCode::SUCCESS)
}

/// The address that the linker gave to this byte of the file.
fn linked_address(file: &str, offset: u64) -> Option<u64> {
    let data = open_regular(file.as_ref())?;
    ElfFile64::<Endianness, _>::parse(&data).ok()?.segments().find_map(|segment| {
        let (start, bytes) = segment.file_range();
        (start..start + bytes).contains(&offset).then(|| offset - start + segment.address())
    })
}
