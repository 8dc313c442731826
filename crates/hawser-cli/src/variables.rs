//! `hawser variables FILE ADDRESS`: lists the variables of C or C++ that have fixed places during a call, for a rank that
//! is checked. It prints nothing for a file with no debug information.
//!
//! A line is `BASE OFFSET BYTES CLASS WIDTH NAME`. The base is `stack`, which is the calling function's canonical frame
//! address, or `static`. The class is `signed`, `unsigned`, `float` or `other`, and the width is that of one element.

use std::borrow::Cow;
use std::process::ExitCode;

use addr2line::gimli::{
    self, AttributeValue, EndianSlice, EntriesTreeNode, NativeEndian, Operation, UnitRef,
};
use anyhow::{Context, Result, bail};
use hawser_diagnose::printable;
use object::read::elf::ElfFile64;
use object::{Endianness, Object, ObjectSection};

use crate::binary::open_regular;

/// More than this would take too long, for each site of each rank.
const MAX_INFORMATION_BYTES: u64 = 16 << 20;
/// Of types and of scopes.
const MAX_DEPTH: usize = 64;

type Bytes<'a> = EndianSlice<'a, NativeEndian>;
type Entry<'a, 'b> = gimli::DebuggingInformationEntry<'b, 'b, Bytes<'a>>;

struct Shape {
    bytes: u64,
    class: &'static str,
    width: u64,
}

struct Lister<'a, 'b> {
    unit: UnitRef<'b, Bytes<'a>>,
    address: u64,
    /// Optimised C++ gives the places of variables to temporaries too, and does not describe those.
    has_temporaries: bool,
    lines: String,
}

impl<'a> Lister<'a, '_> {
    /// An inlined function's variables have their names and types in the abstract one.
    fn attribute(&self, entry: &Entry<'a, '_>, name: gimli::DwAt) -> Option<AttributeValue<Bytes<'a>>> {
        entry.attr_value(name).ok()?.or_else(|| {
            match entry.attr_value(gimli::DW_AT_abstract_origin).ok()?? {
                AttributeValue::UnitRef(origin) => self.unit.entry(origin).ok()?.attr_value(name).ok()?,
                _ => None,
            }
        })
    }

    fn sole_operation(&self, entry: &Entry<'a, '_>, name: gimli::DwAt) -> Option<Operation<Bytes<'a>>> {
        let mut operations = entry.attr_value(name).ok()??.exprloc_value()?.operations(self.unit.encoding());
        operations.next().ok()?.filter(|_| matches!(operations.next(), Ok(None)))
    }

    fn type_of(&self, typed: &Entry<'a, '_>, depth: usize) -> Option<Shape> {
        let AttributeValue::UnitRef(offset) = self.attribute(typed, gimli::DW_AT_type)? else { return None };
        let (entry, depth) = (self.unit.entry(offset).ok()?, depth.checked_sub(1)?);
        let number = |entry: &Entry, name| entry.attr(name).ok()??.udata_value();
        match entry.tag() {
            gimli::DW_TAG_typedef | gimli::DW_TAG_const_type | gimli::DW_TAG_volatile_type => {
                self.type_of(&entry, depth)
            }
            gimli::DW_TAG_array_type => {
                let (mut shape, mut tree) =
                    (self.type_of(&entry, depth)?, self.unit.entries_tree(Some(offset)).ok()?);
                let mut dimensions = tree.root().ok()?.children();
                while let Some(dimension) = dimensions.next().ok()? {
                    let last = number(dimension.entry(), gimli::DW_AT_upper_bound)
                        .and_then(|last| last.checked_add(1));
                    shape.bytes =
                        shape.bytes.checked_mul(number(dimension.entry(), gimli::DW_AT_count).or(last)?)?;
                }
                Some(shape)
            }
            _ => {
                let bytes = number(&entry, gimli::DW_AT_byte_size)?;
                let class = match entry.attr_value(gimli::DW_AT_encoding).ok()? {
                    _ if entry.tag() != gimli::DW_TAG_base_type || bytes == 1 => "other",
                    Some(AttributeValue::Encoding(gimli::DW_ATE_signed)) => "signed",
                    Some(AttributeValue::Encoding(gimli::DW_ATE_unsigned)) => "unsigned",

                    Some(AttributeValue::Encoding(gimli::DW_ATE_float)) => "float",
                    _ => "other",
                };
                Some(Shape { bytes, class, width: bytes })
            }
        }
    }

    /// `frame_base` is how far the function's frame base lies from its canonical frame address.
    fn describe(&self, entry: &Entry<'a, '_>, frame_base: Option<i64>) -> Option<String> {
        let (base, offset) = match self.sole_operation(entry, gimli::DW_AT_location)? {
            Operation::FrameOffset { offset } => ("stack", offset.checked_add(frame_base?)?),
            Operation::Address { address } => ("static", address.try_into().ok()?),
            _ => return None,
        };
        // One that cannot be told may share its place with others, so it must fit any buffer.
        let unknown = (base == "stack").then_some(Shape { bytes: u32::MAX.into(), class: "other", width: 0 });
        let Shape { bytes, class, width } = self.type_of(entry, MAX_DEPTH).or(unknown)?;
        // A static structure may end in an array whose length only its initialiser gives.
        (base == "stack" || class != "other" || width == 1).then_some(())?;
        let name = self.unit.attr_string(self.attribute(entry, gimli::DW_AT_name)?).ok()?.to_string_lossy();
        Some(format!("{base} {offset} {bytes} {class} {width} {}\n", printable(&name)))
    }

    fn covers(&self, entry: &Entry<'a, '_>) -> gimli::Result<bool> {
        let mut ranges = self.unit.die_ranges(entry)?;
        while let Some(range) = ranges.next()? {
            if (range.begin..range.end).contains(&self.address) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn list(
        &mut self,
        scope: EntriesTreeNode<Bytes<'a>>,
        frame_base: Option<i64>,
        depth: usize,
    ) -> gimli::Result<()> {
        let mut children = scope.children();
        while let Some(child) = children.next()?.filter(|_| depth > 0) {
            let entry = child.entry();
            match entry.tag() {
                gimli::DW_TAG_variable | gimli::DW_TAG_formal_parameter => {
                    let line = self.describe(entry, frame_base);
                    self.lines.extend(line);
                }
                gimli::DW_TAG_namespace => self.list(child, None, depth - 1)?,
                gimli::DW_TAG_lexical_block | gimli::DW_TAG_inlined_subroutine if self.covers(entry)? => {
                    self.list(child, frame_base, depth - 1)?
                }
                gimli::DW_TAG_subprogram if self.covers(entry)? => {
                    let frame_base = match self.sole_operation(entry, gimli::DW_AT_frame_base) {
                        Some(Operation::CallFrameCFA) => Some(0),
                        // It points to its own saved value, just below the return address.
                        Some(Operation::Register { register: gimli::X86_64::RBP }) => Some(-16),
                        _ => None,
                    };
                    self.list(child, frame_base.filter(|_| !self.has_temporaries), depth - 1)?
                }
                _ => {}
            }
        }
        Ok(())
    }
}

/// Fortran lets a program lay one variable over others.
fn is_c_or_cxx(language: Option<AttributeValue<Bytes>>) -> bool {
    let Some(AttributeValue::Language(language)) = language else { return false };
    let name = language.static_string().unwrap_or_default().trim_start_matches("DW_LANG_");
    name.strip_prefix('C').is_some_and(|rest| !rest.starts_with(|next: char| next.is_ascii_alphabetic()))
}

/// Only GCC records its options.
fn may_have_temporaries(producer: &str, unit: &Entry) -> gimli::Result<bool> {
    let Some(AttributeValue::Language(language)) = unit.attr_value(gimli::DW_AT_language)? else {
        return Ok(true);
    };
    let level = producer.split(' ').rfind(|word| word.starts_with("-O"));
    let is_unoptimised =
        producer.starts_with("GNU") && producer.contains(" -g") && level.is_none_or(|level| level == "-O0");
    Ok(language.static_string().is_some_and(|name| name.contains("plus_plus")) && !is_unoptimised)
}

pub fn main(arguments: &[String]) -> Result<ExitCode> {
    let [file, address] = arguments else { bail!("hawser variables needs a file and an address") };
    let (address, data) =
        (address.parse()?, open_regular(file.as_ref()).with_context(|| format!("cannot read {file}"))?);
    let program = ElfFile64::<Endianness, _>::parse(&data)?;
    if program.section_by_name(".debug_info").is_none_or(|section| section.size() > MAX_INFORMATION_BYTES) {
        return Ok(ExitCode::SUCCESS);
    }
    let sections = gimli::DwarfSections::load(|id| {
        program.section_by_name(id.name()).map_or(Ok(Cow::default()), |section| section.uncompressed_data())
    })?;
    let dwarf = sections.borrow(|bytes| EndianSlice::new(bytes, NativeEndian));
    let (mut headers, mut lines) = (dwarf.units(), String::new());
    while let Some(header) = headers.next()? {
        let unit = dwarf.unit(header)?;
        let (mut lister, mut tree) = (
            Lister { unit: unit.unit_ref(&dwarf), address, has_temporaries: false, lines },
            unit.entries_tree(None)?,
        );
        let root = tree.root()?;
        if is_c_or_cxx(root.entry().attr_value(gimli::DW_AT_language)?) && lister.covers(root.entry())? {
            let producer =
                root.entry().attr_value(gimli::DW_AT_producer)?.map(|name| lister.unit.attr_string(name));
            lister.has_temporaries = may_have_temporaries(
                &producer.transpose()?.map(|name| name.to_string_lossy()).unwrap_or_default(),
                root.entry(),
            )?;
            lister.list(root, None, MAX_DEPTH)?;
        }
        lines = lister.lines;
    }
    // The empty line shows that there is debug information.
    crate::show(lines + "\n")
}
