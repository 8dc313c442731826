//! The predefined attribute callbacks, for the ABIs in which they are functions. The link script exports
//! them under the peers' names. None looks at its handle, so one serves every kind.

use std::ffi::{c_int, c_void};

type Address = *mut c_void;

#[unsafe(no_mangle)]
extern "C" fn hawser_null_copy_fn(
    _: Address,
    _: c_int,
    _: Address,
    _: Address,
    _: Address,
    keep: &mut c_int,
) -> c_int {
    *keep = 0;
    0
}

#[unsafe(no_mangle)]
extern "C" fn hawser_dup_fn(
    _: Address,
    _: c_int,
    _: Address,
    value: Address,
    copy: &mut Address,
    keep: &mut c_int,
) -> c_int {
    (*copy, *keep) = (value, 1);
    0
}

#[unsafe(no_mangle)]
extern "C" fn hawser_null_delete_fn(_: Address, _: c_int, _: Address, _: Address) -> c_int {
    0
}
