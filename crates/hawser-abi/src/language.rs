//! The language of a caller, for the procedures whose meaning depends on it (MPI 5.0, section 19.3).
//!
//! The Fortran layer announces itself just before it calls such a procedure's C entry point, and withdraws
//! just after. A body takes the announcement before any callback can run, so a callback starts out as C.

use std::cell::Cell;
use std::ffi::c_int;

/// `fortran/marshal.h` has the same numbers.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(C)]
pub enum Language {
    #[default]
    C = 0,
    Fortran = 1,
    /// The attribute procedures of MPI-1, whose values are default integers.
    Fortran77 = 2,
}

thread_local! {
    static CALLER: Cell<Language> = const { Cell::new(Language::C) };
}

impl Language {
    pub fn take() -> Self {
        CALLER.take()
    }
}

#[unsafe(no_mangle)]
extern "C" fn hawser_set_language(language: c_int) {
    let mut known = [Language::Fortran, Language::Fortran77].into_iter();
    CALLER.set(known.find(|&known| known as c_int == language).unwrap_or_default());
}
