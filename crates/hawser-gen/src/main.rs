//! Writes what the C compiler and the linker need into a directory, with a folder for each ABI.
#![forbid(unsafe_code)]

use std::path::PathBuf;
use std::{env, fs, io};

use hawser_gen::emit::{header, link};
use hawser_gen::fortran::{entries, interfaces, symbols};
use hawser_gen::{Abi, cxx};

fn main() -> io::Result<()> {
    let directory =
        PathBuf::from(env::args_os().nth(1).ok_or(io::Error::other("usage: hawser-gen DIRECTORY"))?);
    for abi in Abi::ALL {
        let folder = directory.join(abi.name());
        fs::create_dir_all(&folder)?;
        for (name, text) in [
            ("mpi.h", header::mpi_h(abi)),
            ("mpi-ext.h", header::mpi_ext_h(abi)),
            ("c.ld", link::aliases(abi)),
            ("c.map", link::exports(abi)),
            ("mpif.h", interfaces::mpif_h(abi)),
            ("modules.F90", interfaces::modules(abi)),
            ("fortran.c", entries::entries(abi) + &symbols::others(abi)),
            ("cxx.c", cxx::library(abi)),
            ("ilp64.c", entries::ilp64()),
        ] {
            // What has not changed keeps its date, so that make does not compile it again.
            if fs::read(folder.join(name)).ok().as_deref() != Some(text.as_bytes()) {
                fs::write(folder.join(name), text)?;
            }
        }
    }
    Ok(())
}
