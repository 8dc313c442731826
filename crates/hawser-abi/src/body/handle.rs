//! Handles as integers, for Fortran and for other languages' bindings.

use std::ffi::c_int;

use crate::abi::Abi;
use crate::handle::{Handle, Kind};

pub fn to_int<A: Abi, K: Kind>(handle: Handle<A, K>) -> c_int {
    handle.to_int()
}

pub fn from_int<A: Abi, K: Kind>(int: c_int) -> Handle<A, K> {
    Handle::from_int(int)
}
