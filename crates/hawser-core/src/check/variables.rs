//! Buffers that do not fit the variables they are in, by the debug information of a C or C++ program.
//!
//! It knows the variables of the calling function and the static ones of its file. Each site is looked at once.

use std::fmt::Display;

use hawser_data::{Constructor, Datatype, Number, NumberClass};
use rustc_hash::FxHashSet;

use super::Check;
use super::arguments::Data;
use super::report::{Kind, Mistake, Site, ask_helper};
use crate::profile::{CallingFrame, calling_frame};

/// Each takes a process, and some milliseconds.
const MAX_LOOKUPS: usize = 64;

#[derive(Default)]
pub(super) struct Variables {
    sites: FxHashSet<u32>,
    lookups: usize,
    /// The files that have no debug information.
    stripped: FxHashSet<String>,
}

struct Variable<'a> {
    start: usize,
    bytes: usize,
    /// Of all its elements, if they are numbers of more than a byte.
    number: Option<Number>,
    name: &'a str,
}

/// Reads a line of `hawser variables`.
fn parse<'a>(line: &'a str, frame: &CallingFrame) -> Option<Variable<'a>> {
    let [base, offset, bytes, class, width, name] = line.splitn(6, ' ').collect::<Vec<_>>()[..] else {
        return None;
    };
    let base = if base == "stack" { frame.top? } else { frame.load_bias };
    let classes =
        [("signed", NumberClass::Signed), ("unsigned", NumberClass::Unsigned), ("float", NumberClass::Float)];
    let (class, width) = (classes.into_iter().find(|(known, _)| *known == class), width.parse().ok()?);
    let number = class.map(|(_, class)| Number { class, bytes: width });
    Some(Variable {
        start: base.wrapping_add_signed(offset.parse().ok()?),
        bytes: bytes.parse().ok()?,
        number,
        name,
    })
}

/// A datatype with displacements of its own may reach from one variable to others.
fn stays_in_one_variable(datatype: &Datatype) -> bool {
    match datatype.constructor() {
        Constructor::Named(_) => true,
        Constructor::Dup { inner } | Constructor::Contiguous { inner, .. } => stays_in_one_variable(inner),
        Constructor::Vector { inner, stride, .. } => *stride >= 0 && stays_in_one_variable(inner),
        _ => false,
    }
}

impl Variable<'_> {
    fn objection(&self, data: &Data) -> Option<(&'static str, String)> {
        let Data { address, datatype, buffer } = data;
        let reach = (buffer.len() / datatype.size() - 1).saturating_mul(datatype.extent() as usize);
        let reach = reach.saturating_add(datatype.true_extent() as usize);
        let (room, name) = (self.start + self.bytes - address.addr(), self.name);
        let deed = |fact: &dyn Display| format!("has {} in `{name}`, which {fact}", data.signature());
        match (self.number, datatype.sole_primitive().and_then(|primitive| primitive.number())) {
            (Some(declared), Some(given)) if declared != given => {
                let class = match declared.class {
                    NumberClass::Signed => "signed integers",
                    NumberClass::Unsigned => "unsigned integers",
                    NumberClass::Float => "floating-point numbers",
                };
                let fact = format_args!("holds {class} of {} bytes", declared.bytes);
                Some(("a datatype is not that of its buffer", deed(&fact)))
            }
            _ if reach > room => Some((
                "a buffer is shorter than its count and datatype say",
                deed(&format_args!("has room for {room} bytes")),
            )),
            _ => None,
        }
    }
}

impl Check<'_> {
    /// Call it from within the call that `site` stands for, and before any buffer is read.
    pub fn compare_with_variables<'a>(
        &mut self,
        site: &Site,
        buffers: impl Iterator<Item = &'a Data>,
    ) -> Option<()> {
        let (own, (file, address)) = (&mut self.own.variables, site.place.as_ref()?);
        let mut buffers = buffers
            .filter(|data| !data.buffer.is_empty() && stays_in_one_variable(&data.datatype))
            .peekable();
        if own.lookups == MAX_LOOKUPS
            || buffers.peek().is_none()
            || !own.sites.insert(site.number)
            || own.stripped.contains(file)
        {
            return None;
        }
        own.lookups += 1;
        let Some(answer) = ask_helper(&["variables", file, &address.to_string()]) else {
            own.stripped.insert(file.clone());
            return None;
        };
        let frame = calling_frame()?;
        let variables = Vec::from_iter(answer.lines().filter_map(|line| parse(line, &frame)));
        for data in buffers {
            let around =
                variables.iter().filter(|each| data.address.addr().wrapping_sub(each.start) < each.bytes);
            // A compiler may give several variables one place, and then one that fits is enough.
            let objections: Option<Vec<_>> = around.map(|variable| variable.objection(data)).collect();
            if let Some((what, deed)) = objections.and_then(|mut all| all.pop()) {
                self.report(Mistake::new(Kind::BufferMismatch, what).with(site, deed));
            }
        }
        Some(())
    }
}
