//! A Lustre file's stripes, through the two requests of `lustre_user.h` that need no library.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

/// `O_LOV_DELAY_CREATE`: a file that is created with these flags has no stripes yet. Elsewhere they do nothing.
pub const DELAY_STRIPES: i32 = libc::O_NOCTTY | libc::O_ASYNC;

const LL_IOC_LOV_SETSTRIPE: u32 = 0x4008_669a;
const LL_IOC_LOV_GETSTRIPE: u32 = 0x4008_669b;
const MAGIC_V1: u32 = 0x0bd1_0bd0;
/// It adds the name of a pool.
const MAGIC_V3: u32 = 0x0bd3_0bd0;
const MAX_STRIPES: u16 = 2000;
/// As a count, every server; as the first server, any.
const EVERY_OR_ANY: u16 = u16::MAX;
const UNIT_STEP: u64 = 64 << 10;
/// The pool's name, and the record of each stripe's object.
const TAIL_BYTES: usize = 16 + 24 * MAX_STRIPES as usize;

/// What is `None` is left to the folder's default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Striping {
    /// A negative one is all servers.
    pub count: Option<i64>,
    pub unit_bytes: Option<u64>,
    pub first_server: Option<u16>,
}

/// `struct lov_user_md_v1`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Layout {
    magic: u32,
    _pattern: u32,
    _object: [u64; 2],
    stripe_size: u32,
    stripe_count: u16,
    stripe_offset: u16,
}

fn request(file: BorrowedFd<'_>, number: u32, layout: Layout) -> io::Result<Layout> {
    let mut bytes = [layout.as_bytes(), &vec![0; TAIL_BYTES]].concat();
    // SAFETY: there is room for a layout with the most stripes that a file can have.
    match unsafe { libc::ioctl(file.as_raw_fd(), number as _, bytes.as_mut_ptr()) } {
        0 => Ok(Layout::read_from_prefix(&bytes).expect("the bytes start with a layout").0),
        _ => Err(io::Error::last_os_error()),
    }
}

/// For a file that was created with [`DELAY_STRIPES`]. Values are brought to the nearest that Lustre takes.
pub fn set_striping(file: BorrowedFd<'_>, wanted: Striping) -> io::Result<()> {
    let unit = wanted.unit_bytes.unwrap_or(0).min((1 << 32) - UNIT_STEP).next_multiple_of(UNIT_STEP);
    let count = wanted.count.unwrap_or(0).min(MAX_STRIPES.into());
    let layout = Layout {
        magic: MAGIC_V1,
        stripe_size: unit as u32,
        stripe_count: count.try_into().unwrap_or(EVERY_OR_ANY),
        stripe_offset: wanted.first_server.unwrap_or(EVERY_OR_ANY),
        ..Layout::new_zeroed()
    };
    request(file, LL_IOC_LOV_SETSTRIPE, layout).map(drop)
}

/// The number of stripes, and their unit in bytes.
pub fn striping(file: BorrowedFd<'_>) -> Option<(u16, u32)> {
    let room = Layout { magic: MAGIC_V1, stripe_count: MAX_STRIPES, ..Layout::new_zeroed() };
    let layout = request(file, LL_IOC_LOV_GETSTRIPE, room).ok()?;
    ([MAGIC_V1, MAGIC_V3].contains(&layout.magic) && layout.stripe_size > 0)
        .then_some((layout.stripe_count, layout.stripe_size))
}
