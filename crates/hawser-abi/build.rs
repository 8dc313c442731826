//! Generates each ABI's entry points and facts from the table.

use std::path::PathBuf;
use std::{env, fs, io};

use hawser_gen::Abi;
use hawser_gen::emit::{entries, facts};

fn main() -> io::Result<()> {
    let directory = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    fs::write(directory.join("facts.rs"), facts::facts_trait())?;
    for abi in Abi::ALL {
        fs::write(directory.join(format!("{}.rs", abi.name())), facts::facts(abi) + &entries::entries(abi))?;
    }
    println!("cargo::rerun-if-changed=build.rs");
    Ok(())
}
