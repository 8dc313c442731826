//! Random bytes that are good for secrets.

use std::fs::File;
use std::io::{self, Read};

/// Reads the device, since `getrandom` is newer than Linux 3.10.
pub fn random_bytes<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    File::open("/dev/urandom")?.read_exact(&mut bytes)?;
    Ok(bytes)
}
