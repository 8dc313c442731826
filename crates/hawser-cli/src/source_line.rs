//! `hawser source-line FILE ADDRESS`: names the function and the line of a call, for a rank that is checked.

use std::path::Path;
use std::process::ExitCode;

use anyhow::{Result, bail};
use hawser_diagnose::printable;

use crate::symbols::Symbols;

pub fn main(arguments: &[String]) -> Result<ExitCode> {
    let [file, address] = arguments else { bail!("hawser source-line needs a file and an address") };
    let address = address.parse()?;
    let name = Symbols::of(file).and_then(|symbols| symbols.name(address)).unwrap_or(format!("{address:#x}"));
    let file = Path::new(file).file_name().unwrap_or_default();
    crate::show(printable(&format!("{name} in {}", file.display())).into_owned())
}
