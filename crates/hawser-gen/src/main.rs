//! Writes what the link step needs into a directory: `mpi.h`, and two link scripts for each ABI.
#![forbid(unsafe_code)]

use std::path::PathBuf;
use std::{env, fs, io};

use hawser_gen::Abi;
use hawser_gen::emit::{header, link};

fn main() -> io::Result<()> {
    let directory =
        PathBuf::from(env::args_os().nth(1).ok_or(io::Error::other("usage: hawser-gen DIRECTORY"))?);
    fs::create_dir_all(&directory)?;
    fs::write(directory.join("mpi.h"), header::mpi_h())?;
    for abi in Abi::ALL {
        fs::write(directory.join(format!("{}.ld", abi.name())), link::aliases(abi))?;
        fs::write(directory.join(format!("{}.map", abi.name())), link::exports(abi))?;
    }
    Ok(())
}
